//! The part of the [`Reader`] that reads Pods, and whatever makes pods.

use std::sync::Arc;
use std::time::Duration;

use joiner_api::admission::Problem;
use joiner_api::parse_duration;
use joiner_model::{Key, Kind, Object, Owner, Phase, VolumeClaim};
use serde_json::{Value, json};

use crate::reader::{reject, text, tracked};
use crate::{Reader, Schedule, Workload};

/// These limits make a typo in `replicas` an error, not an hour of swapping.
pub const MAX_REPLICAS: u64 = 200_000;
const MAX_VOLUMES: usize = 200_000;
/// This annotation on a CronJob says how long a run takes.
const RUNS_FOR: &str = "joiner.dev/runs-for";

fn schedule_of(cron_job: &Value) -> Result<Schedule, Vec<Problem>> {
    let job = &cron_job["spec"]["jobTemplate"]["spec"];
    let deadline = job["activeDeadlineSeconds"].as_u64().or(job["template"]["spec"]["activeDeadlineSeconds"].as_u64());
    let unreadable = || vec![Problem::new(format!("metadata.annotations.{RUNS_FOR}"), "write a duration such as 10m")];
    let stated = cron_job["metadata"]["annotations"].get(RUNS_FOR);
    let stated = stated.map(|value| value.as_str().and_then(parse_duration).ok_or_else(unreadable)).transpose()?;
    Ok(Schedule {
        cron: text(cron_job, "/spec/schedule").into(),
        runs_for: stated.or(deadline.map(Duration::from_secs)),
    })
}

impl Reader {
    /// A cluster's own such objects are not read, since their pods speak for them.
    pub(crate) fn add_operated(&mut self, kind: &str, key: &Key, document: &Value) -> Result<(), Vec<Problem>> {
        let Some(entry) = self.options.operators.find(text(document, "/apiVersion"), kind) else { return Ok(()) };
        for pods in entry.expand(document).map_err(|problem| vec![problem])? {
            let workload = json!({"spec": {"replicas": pods.replicas, "template": pods.template}});
            let in_object = |problem: Problem| {
                let field = problem.field.trim_start_matches("spec.").trim_start_matches("template.spec.");
                Problem::new("spec", format!("in the pods {}, {field}: {}", pods.name, problem.message))
            };
            let known = self.found.workloads.len();
            self.add_workload("StatefulSet".into(), &Key::new(key.namespace(), &pods.name), workload, false)
                .map_err(|problems| problems.into_iter().map(in_object).collect::<Vec<_>>())?;
            for workload in self.found.workloads.iter_mut().skip(known) {
                let most = pods.max_replicas.filter(|_| self.options.replicas.is_none());
                workload.range = most.map(|most| workload.replicas..=most as usize);
                workload.is_operated = true;
                if workload.replicas > 0
                    && workload.template.spec.requests.cpu == 0
                    && workload.template.spec.requests.memory == 0
                {
                    self.found
                        .assumptions
                        .insert(format!("The pods {} of {kind} {key} request nothing, as far as it says.", pods.name));
                }
            }
        }
        Ok(())
    }

    /// An Argo Rollout takes over the template of the Deployment that it refers to, which then has no pods of its own.
    fn add_rollout_of_deployment(&mut self, key: &Key, spec: &Value) -> Result<(), Vec<Problem>> {
        let source = Key::new(key.namespace(), text(spec, "/workloadRef/name"));
        let mut workloads = self.found.workloads.iter_mut();
        let Some(deployment) = workloads.find(|each| each.kind == "Deployment" && each.template.key == source) else {
            self.found
                .unpriced
                .entry("Rollout whose workloadRef is missing".into())
                .or_default()
                .push(key.name().into());
            return Ok(());
        };
        let mut rollout =
            Workload { kind: "Rollout".into(), keeps_its_size: spec.get("replicas").is_none(), ..deployment.clone() };
        deployment.replicas = 0;
        deployment.keeps_its_size = false;
        let Some(count) = spec.get("replicas").map_or(Some(1), Value::as_u64).filter(|count| *count <= MAX_REPLICAS)
        else {
            return reject("spec.replicas", format!("write a whole number from 0 to {MAX_REPLICAS}"));
        };
        rollout.replicas = self.options.replicas.unwrap_or(count as usize);
        rollout.template.key = key.clone();
        rollout.template.set_workload("apps/v1", "ReplicaSet", key.name());
        self.found.workloads.push(rollout);
        Ok(())
    }

    pub(crate) fn add_workload(
        &mut self,
        kind: String,
        key: &Key,
        mut document: Value,
        is_stored: bool,
    ) -> Result<(), Vec<Problem>> {
        // A stored workload with an owner is counted through that owner, and a stored CronJob through its Jobs.
        if kind != "Pod" && is_stored && (kind == "CronJob" || document["metadata"].get("ownerReferences").is_some()) {
            return Ok(());
        }
        if kind == "Rollout" && document["spec"].get("workloadRef").is_some() {
            return self.add_rollout_of_deployment(key, &document["spec"]);
        }
        let schedule = (kind == "CronJob").then(|| schedule_of(&document)).transpose()?;
        let is_suspended = document["spec"]["suspend"] == true;
        let outer = if kind == "CronJob" { "spec.jobTemplate." } else { "" };
        if kind == "CronJob" {
            document = document.pointer_mut("/spec/jobTemplate").map(Value::take).unwrap_or_default();
        }
        let (prefix, mut template) = match kind.as_str() {
            "Pod" => (String::new(), document.take()),
            _ => (
                format!("{outer}spec.template."),
                document.pointer_mut("/spec/template").map(Value::take).unwrap_or_default(),
            ),
        };
        if template.pointer("/spec/containers/0").is_none() || !template.get("metadata").is_none_or(Value::is_object) {
            return reject(format!("{prefix}spec.containers"), "the pod has no containers; list at least one here");
        }
        template["metadata"]["name"] = json!(key.name());
        template["metadata"]["namespace"] = json!(key.namespace());
        self.admission.set_priority(&mut template["spec"]);
        let is_admitted = is_stored && kind == "Pod";
        if !is_admitted {
            self.admission.admit(&mut template["spec"]);
            if let Some(name) = self.admission.missing_runtime(&template["spec"]) {
                self.found
                    .assumptions
                    .insert(format!("RuntimeClass {name} is not among the manifests, so its overhead is not counted."));
            }
        }
        if !self.found.supporting.namespaces.contains_key(key.namespace()) {
            self.add_other(Kind::Namespace, json!({"metadata": {"name": key.namespace()}}))?;
        }
        let ranges = self.found.supporting.limit_ranges_in(key.namespace()).filter(|_| !is_admitted);
        let mut pod = tracked(&template, &prefix, |source| self.decoder.pod(source, ranges))?;
        if pod.phase == Phase::Finished || is_admitted || pod.node.is_some() && kind == "Pod" {
            // With no status, it runs on its node or is yet to be tried by the scheduler.
            if pod.metrics_info.phase.is_empty() {
                pod.phase = if pod.node.is_some() { Phase::Running } else { Phase::Unschedulable };
            }
            if pod.phase != Phase::Finished {
                self.found.pods.push(Arc::new(pod));
            }
            return Ok(());
        }
        let field = if kind.ends_with("Job") { "parallelism" } else { "replicas" };
        let written = document["spec"].get(field);
        let Some(count) = written.map_or(Some(1), Value::as_u64).filter(|count| *count <= MAX_REPLICAS) else {
            return reject(format!("{outer}spec.{field}"), format!("write a whole number from 0 to {MAX_REPLICAS}"));
        };
        let is_over = is_suspended || document["status"].get("completionTime").is_some();
        let max_count = if is_over { 0 } else { document["spec"]["completions"].as_u64().unwrap_or(u64::MAX) };
        let count = self.options.replicas.filter(|_| kind != "Pod").unwrap_or(count.min(max_count) as usize);
        self.pending += count;
        if self.pending as u64 > 2 * MAX_REPLICAS {
            return reject(
                format!("{outer}spec.{field}"),
                format!("the workloads have over {} pods in all; plan fewer", 2 * MAX_REPLICAS),
            );
        }
        let keeps_its_size = written.is_none() && self.options.replicas.is_none() && field == "replicas";
        if kind == "StatefulSet" {
            pod.owner = Owner::StatefulSet;
        }
        if kind != "Pod" {
            let owner = if kind == "Rollout" { "ReplicaSet" } else { &kind };
            pod.set_workload(if kind.ends_with("Job") { "batch/v1" } else { "apps/v1" }, owner, key.name());
        }
        let claim_templates = self.claim_templates(&document)?;
        self.volumes += count * (claim_templates.len() + pod.ephemeral_volumes.len());
        if self.volumes > MAX_VOLUMES {
            return reject(
                format!("{outer}spec.{field}"),
                format!("the workloads' pods have over {MAX_VOLUMES} volumes in all; plan fewer"),
            );
        }
        let workload = Workload {
            kind,
            schedule,
            replicas: count,
            template: pod,
            strategy: document["spec"]["strategy"].clone(),
            progress_deadline: document["spec"]["progressDeadlineSeconds"].clone(),
            claim_templates,
            keeps_its_size,
            is_stored,
            ..Workload::default()
        };
        if !workload.template.belongs_to_node() {
            self.found.workloads.push(workload);
        }
        Ok(())
    }

    /// Reads a StatefulSet's templates of claims, each with its name.
    fn claim_templates(&mut self, workload: &Value) -> Result<Vec<(String, VolumeClaim)>, Vec<Problem>> {
        let mut found = Vec::new();
        for (index, template) in workload["spec"]["volumeClaimTemplates"].as_array().into_iter().flatten().enumerate() {
            let prefix = format!("spec.volumeClaimTemplates[{index}].");
            let decoded =
                tracked(template, &prefix, |source| self.decoder.decode(Kind::PersistentVolumeClaim, source))?;
            if let (key, Object::VolumeClaim(claim)) = decoded {
                found.push((key.name().to_owned(), *claim));
            }
        }
        Ok(found)
    }
}
