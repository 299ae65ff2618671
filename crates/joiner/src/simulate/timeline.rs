//! Reads the timeline file, which says what happens to the cluster and when, into the simulator's actions.
//! `docs/simulate.md` describes each field.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{anyhow, bail};
use joiner_api::admission::{self, Problem};
use joiner_api::{NodePool, parse_duration};
use joiner_manifests::Manifests;
use joiner_model::Key;
use joiner_sim::{Action, CloudFaults, Reserved, merge};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::input::Source;
use crate::output::counted;

/// Each field but `at` is one thing that happens.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Entry {
    at: String,
    /// Replicas, by `name` or `namespace/name`.
    #[serde(default)]
    scale: BTreeMap<String, u16>,
    /// The workloads whose pods are replaced.
    #[serde(default)]
    rollout: Vec<String>,
    #[serde(default)]
    start_jobs: Vec<Job>,
    /// Merge patches, by the pool's name.
    #[serde(default)]
    edit_pool: BTreeMap<String, Value>,
    delete_pool: Option<String>,
    /// Whole manifests.
    #[serde(default)]
    apply: Vec<Value>,
    /// How many spot instances get a rebalance recommendation.
    rebalance: Option<u16>,
    break_nodes: Option<u16>,
    sold_out: Option<Vec<String>>,
    deny: Option<Vec<String>>,
    allow_only: Option<Vec<String>>,
    spot_quota: Option<usize>,
    new_image: Option<bool>,
    lose_instance: Option<bool>,
    /// How many spot instances get their warning.
    spot_warnings: Option<u16>,
    /// How many instances start to fail their status checks.
    fail_status_checks: Option<u16>,
    /// The zones that are shifted away from.
    shift_away: Option<Vec<String>>,
    reservations: Option<Vec<Reservation>>,
    pause: Option<bool>,
    /// How long the controller stays down.
    crash: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Reservation {
    id: String,
    instance_type: String,
    zone: String,
    count: u16,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Job {
    /// The workload whose pod template the Job has.
    from: String,
    pods: Option<u16>,
    runs_for: String,
}

pub struct Step {
    pub at: Duration,
    pub action: Action,
    pub description: String,
}

fn span(field: &str, text: &str) -> Result<Duration, Problem> {
    parse_duration(text)
        .filter(|span| *span <= super::MAX_DURATION)
        .ok_or(Problem::new(field, format!("{text:?} is no duration of up to a year; write it like 90s, 5m or 1h30m")))
}

/// What the entries so far have made of the pools and the cloud.
struct State<'a> {
    manifests: &'a Manifests,
    pools: Vec<NodePool>,
    cloud_faults: CloudFaults,
    last: Duration,
}

impl State<'_> {
    fn pool(&mut self, field: &str, name: &str) -> Result<&mut NodePool, Problem> {
        let known: Vec<String> = self.pools.iter().map(|pool| pool.metadata.name.clone()).collect();
        self.pools
            .iter_mut()
            .find(|pool| pool.metadata.name == name)
            .ok_or(Problem::new(field, format!("there is no NodePool {name}; name one of {}", known.join(", "))))
    }

    fn workload(&self, field: String, name: &str) -> Result<&Key, Problem> {
        let keys = || self.manifests.workloads.iter().map(|workload| &workload.template.key);
        let hint = match keys().filter(|key| key.name() == name || key.to_string() == name).collect::<Vec<_>>()[..] {
            [key] => return Ok(key),
            [] => admission::nearest(name, keys().map(|key| key.name()))
                .map_or("name a Deployment, StatefulSet or Job".into(), |near| format!("did you mean {near}?")),
            _ => "write it as namespace/name".into(),
        };
        Err(Problem::new(field, format!("no single workload has this name; {hint}")))
    }

    /// What the entry does to workloads.
    fn workload_steps(&self, entry: &Entry) -> Result<Vec<(Action, String)>, Problem> {
        let mut found = Vec::new();
        for (name, replicas) in &entry.scale {
            let key = self.workload(format!("scale.{name}"), name)?;
            let action = Action::Scale { workload: key.clone(), replicas: (*replicas).into() };
            found.push((action, format!("{key} is scaled to {replicas}")));
        }
        for (index, name) in entry.rollout.iter().enumerate() {
            let key = self.workload(format!("rollout[{index}]"), name)?;
            found.push((Action::Rollout(key.clone()), format!("{key} is rolled out")));
        }
        for (index, job) in entry.start_jobs.iter().enumerate() {
            let key = self.workload(format!("startJobs[{index}].from"), &job.from)?;
            let runs_for = span(&format!("startJobs[{index}].runsFor"), &job.runs_for)?;
            let pods = job.pods.unwrap_or(1).into();
            let description = format!("a Job starts {} like {key}, for {}", counted(pods, "pod"), job.runs_for);
            found.push((Action::StartJob { template: key.clone(), pods, runs_for }, description));
        }
        Ok(found)
    }

    fn edit(&mut self, name: &str, patch: &Value) -> Result<(Action, String), Problem> {
        let field = format!("editPool.{name}");
        let pool = self.pool(&field, name)?;
        let mut document = json!({"apiVersion": joiner_api::keys::API_VERSION, "kind": "NodePool", "metadata": pool.metadata, "spec": pool.spec});
        merge(&mut document, patch);
        let first = |problems: Vec<(usize, Problem)>| {
            Problem::new(format!("{field}.{}", problems[0].1.field), &problems[0].1.message)
        };
        *pool = Manifests::read(&[document], None)
            .map_err(first)?
            .pools
            .pop()
            .ok_or(Problem::new(&field, "the patch changes the kind; leave that out"))?;
        Ok((Action::ApplyPool(Box::new(pool.clone())), format!("NodePool {name} is edited")))
    }

    fn apply(index: usize, manifest: &Value) -> Result<(Action, String), Problem> {
        const KINDS: [&str; 5] = ["DaemonSet", "Namespace", "NodeOverlay", "CapacityBuffer", "PodTemplate"];
        let within = |problem: &Problem| Problem::new(format!("apply[{index}].{}", problem.field), &problem.message);
        let Some(kind) = manifest["kind"].as_str().filter(|kind| KINDS.contains(kind)) else {
            return Err(within(&Problem::new("kind", format!("use one of {}", KINDS.join(", ")))));
        };
        if let Some(typo) = crate::input::typos::find(manifest).first() {
            return Err(within(typo));
        }
        let read = Manifests::read(std::slice::from_ref(manifest), None).map_err(|problems| within(&problems[0].1))?;
        let name = manifest["metadata"]["name"].as_str().unwrap_or_default();
        Ok((Action::Apply(Box::new(read)), format!("{kind} {name} is applied")))
    }

    fn steps(&mut self, value: &Value) -> Result<Vec<Step>, Problem> {
        let entry: Entry = serde_path_to_error::deserialize(value)
            .map_err(|error| Problem::new(error.path().to_string().trim_matches('.'), error.inner().to_string()))?;
        let at = span("at", &entry.at)?;
        if at < std::mem::replace(&mut self.last, at) {
            return Err(Problem::new("at", "this is earlier than the entry before it; put the entries in order"));
        }
        let mut found = self.workload_steps(&entry)?;
        for (name, patch) in &entry.edit_pool {
            found.push(self.edit(name, patch)?);
        }
        for (index, manifest) in entry.apply.iter().enumerate() {
            found.push(Self::apply(index, manifest)?);
        }
        if let Some(count) = entry.rebalance {
            let description = format!("EC2 recommends a rebalance of up to {count} spot instances");
            found.push((Action::Rebalance(count.into()), description));
        }
        if let Some(count) = entry.break_nodes {
            found.push((Action::BreakNodes(count.into()), format!("up to {count} nodes report KernelReady=False")));
        }
        if let Some(name) = entry.delete_pool {
            self.pool("deletePool", &name)?;
            found.push((Action::DeletePool(name.clone()), format!("NodePool {name} is deleted")));
        }
        let cloud_faults = &mut self.cloud_faults;
        let mut fault_changes = Vec::new();
        for (patterns, slot, verb) in [
            (entry.sold_out, &mut cloud_faults.sold_out, "sold out"),
            (entry.deny, &mut cloud_faults.denied, "denied by a policy"),
            (entry.shift_away, &mut cloud_faults.shifted, "closed by a zonal shift"),
            (entry.allow_only, &mut cloud_faults.allowed, "on a policy's allow-list"),
        ] {
            if let Some(patterns) = patterns {
                fault_changes.push(format!(
                    "{verb}: {}",
                    if patterns.is_empty() { "nothing".into() } else { patterns.join(", ") }
                ));
                *slot = patterns;
            }
        }
        if let Some(quota) = entry.spot_quota {
            cloud_faults.spot_quota = Some(quota);
            fault_changes.push(format!("the spot quota is {quota} instances"));
        }
        for description in fault_changes {
            found.push((Action::Cloud(cloud_faults.clone()), description));
        }
        if entry.new_image == Some(true) {
            found.push((Action::NewImage, "a new image is rolled out".into()));
        }
        if entry.lose_instance == Some(true) {
            found.push((Action::LoseInstance, "an instance vanishes".into()));
        }
        if let Some(count) = entry.spot_warnings {
            found.push((Action::SpotWarnings(count.into()), format!("EC2 warns up to {count} spot instances")));
        }
        if let Some(count) = entry.fail_status_checks {
            let description = format!("up to {count} instances fail their status checks");
            found.push((Action::FailStatusChecks(count.into()), description));
        }
        if let Some(all) = entry.reservations {
            let description =
                format!("{} instances are reserved", all.iter().map(|each| u64::from(each.count)).sum::<u64>());
            let reserved = |Reservation { id, instance_type, zone, count }| Reserved {
                id,
                instance_type,
                zone,
                count: count.into(),
                lasts: None,
            };
            found.push((Action::Reserve(all.into_iter().map(reserved).collect()), description));
        }
        if let Some(is_on) = entry.pause {
            found.push((Action::Pause(is_on), format!("disruption is {}", if is_on { "paused" } else { "resumed" })));
        }
        if let Some(text) = entry.crash {
            found.push((
                Action::Crash { down_for: span("crash", &text)? },
                format!("the controller crashes, and is down for {text}"),
            ));
        }
        Ok(found.into_iter().map(|(action, description)| Step { at, action, description }).collect())
    }
}

pub fn read(path: &Path, manifests: &Manifests) -> anyhow::Result<Vec<Step>> {
    steps(Source::read(path)?, manifests)
}

fn steps(source: Source, manifests: &Manifests) -> anyhow::Result<Vec<Step>> {
    let source = source.parsed()?;
    let documents: Vec<_> = source.documents().take(2).collect();
    let entries: Option<Vec<Value>> = match documents[..] {
        [only] => serde_json::from_str(only.get()).ok(),
        _ => None,
    };
    let Some(entries) = entries else {
        bail!("{}: a timeline is one list, of entries such as `- {{at: 5m, scale: {{web: 20}}}}`", source.name)
    };
    let mut state =
        State { manifests, pools: manifests.pools.clone(), cloud_faults: CloudFaults::default(), last: Duration::ZERO };
    let mut steps = Vec::new();
    for (index, entry) in entries.iter().enumerate() {
        steps.extend(
            state.steps(entry).map_err(|problem| anyhow!(source.locate(0, &format!("[{index}]."), "", &problem)))?,
        );
    }
    Ok(steps)
}

#[cfg(test)]
mod tests {
    use joiner_testkit::{deployment, manifests, mutations, pool};

    use super::*;

    #[test]
    fn a_damaged_timeline_is_refused_by_name_or_read_in_order() {
        let known = manifests(&[pool("batch", &[]), deployment("web", 1, "1", "1Gi")]);
        let samples = [
            "- {at: 1m, scale: {web: 3}, spotQuota: 5}\n- {at: 1h, crash: 30s, soldOut: ['*/spot']}",
            "- {at: 1m, rollout: [web], startJobs: [{from: web, pods: 2, runsFor: 5m}]}",
            "- at: 90s\n  editPool: {batch: {spec: {limits: {cpu: 64}}}}\n- at: 2m\n  deletePool: batch",
        ];
        let mut accepted = 0;
        for text in mutations(&samples, 1500) {
            match steps(Source::new("timeline".into(), text.clone()), &known) {
                Ok(steps) => {
                    assert!(steps.is_sorted_by_key(|step| step.at), "{text}");
                    accepted += 1;
                }
                Err(error) => assert!(error.to_string().starts_with("timeline"), "{text}: {error}"),
            }
        }
        assert!(accepted > 20);
    }
}
