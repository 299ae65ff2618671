//! Explains why a pod is pending. It solves for the pending pods, and asks the solver for a remedy if this one is
//! refused.

use std::sync::Arc;

use joiner_engine::{Preview, RequestPlan};
use joiner_model::{DeviceProblem, Key, Obstacle, Placement, Plan, Pod, Refusal, Snapshot, VolumeProblem};
use joiner_solver::Remedy;

use super::{Explanation, missing};
use crate::activity::Activity;
use crate::output::{Line, Tone, roughly};
use crate::provisioning_requests::RequestRow;
use crate::status::{awaited, exclusions};

/// Whether the key names the pod's workload.
fn belongs_to(pod: &Pod, key: &Key) -> bool {
    let ordinal = pod.key.name().strip_prefix(key.name()).and_then(|rest| rest.strip_prefix('-'));
    let is_numbered = ordinal.is_some_and(|ordinal| ordinal.parse::<u64>().is_ok());
    pod.key.namespace() == key.namespace() && pod.workload().map_or(is_numbered, |(_, name)| name == key.name())
}

fn destination(snapshot: &Snapshot, plan: &Plan, pod: usize) -> String {
    match plan.placements[pod] {
        Placement::New(node) => {
            let node = &plan.nodes[node];
            let pool = &snapshot.pools[node.pool];
            format!(
                "a new {} of NodePool {}, at ${:.4} an hour",
                pool.catalog.offering_key(node.offering),
                pool.name,
                node.price
            )
        }
        Placement::Host(host) => format!("room on {}", snapshot.hosts[host].name),
        Placement::Refused(_) => "no node".into(),
    }
}

pub fn explain(
    preview: &mut Preview,
    activity: &Activity,
    requests: &[RequestPlan],
    key: &Key,
) -> anyhow::Result<Explanation> {
    let snapshot = preview.snapshot();
    let cluster = preview.cluster();
    let plan = joiner_solver::solve(&snapshot, preview.options());
    let is_meant = |pod: &Pod| if cluster.pods().contains_key(key) { pod.key == *key } else { belongs_to(pod, key) };
    let waiting = (0..snapshot.pods.len()).filter(|index| is_meant(&snapshot.pods[*index]));
    let Some(index) = waiting.min_by_key(|index| !matches!(plan.placements[*index], Placement::Refused(_))) else {
        let pod = cluster.pods().values().filter(|pod| is_meant(pod)).min_by_key(|pod| (pod.node.is_some(), &pod.key));
        let namesakes =
            || cluster.pods().values().filter(|pod| pod.key.name().starts_with(key.name())).map(|pod| &pod.key).min();
        return pod.map(|pod| consuming(preview, requests, pod).unwrap_or_else(|| not_waiting(pod))).ok_or_else(|| {
            match namesakes() {
                Some(other) => anyhow::anyhow!("there is no pod {key}; did you mean {other}?"),
                None => missing("pod", &key.to_string(), cluster.pods().keys()),
            }
        });
    };
    let pod = &snapshot.pods[index].key;
    let place = destination(&snapshot, &plan, index);
    let events = activity.warnings_about("Pod", pod).into_iter().map(|event| Line::new(Tone::Bad, event));
    Ok(match plan.placements[index] {
        Placement::Refused(refusal) => refused(preview, &snapshot, index, &plan.refusals[refusal]),
        Placement::New(node) => {
            let pool = cluster.pools().get(snapshot.pools[plan.nodes[node].pool].name.as_str());
            let obstacles = pool.map(|pool| activity.obstacles(preview, pool)).unwrap_or_default();
            let causes: Vec<Line> =
                obstacles.into_iter().map(|text| Line::new(Tone::Bad, text)).chain(events).collect();
            needs_node(activity, &snapshot.pods[index], causes, &place)
        }
        Placement::Host(host) => {
            let name = Key::from(snapshot.hosts[host].name.as_str());
            let claim = cluster.nodes().get(&name).map_or(cluster.claims().get(&name), |node| cluster.claim_of(node));
            let mut lines = vec![Line::plain(match claim.filter(|claim| !claim.is_launched()) {
                Some(_) => format!("Pod {pod} waits for NodeClaim {name}, which has no instance yet."),
                None => format!("Pod {pod} has {place}, so it needs no launch."),
            })];
            if let Some(wait) = claim.and_then(|claim| awaited(claim)) {
                lines.push(Line::new(Tone::Pending, format!("Waits: {wait}.")));
            }
            let pool = claim.filter(|claim| !claim.is_initialized()).and_then(|claim| cluster.pool_of(claim));
            let obstacles = pool.map(|pool| activity.obstacles(preview, pool)).unwrap_or_default();
            lines.extend(obstacles.into_iter().map(|text| Line::new(Tone::Bad, text)).chain(events));
            Explanation::new("HasRoom", lines)
        }
    })
}

/// The plan's node is promised only if the cluster shows nothing in its way.
fn needs_node(activity: &Activity, pod: &Pod, causes: Vec<Line>, place: &str) -> Explanation {
    let (key, wait) = (&pod.key, activity.overdue(pod));
    let has_outage = activity.outage().is_some();
    if causes.is_empty() && wait.is_none() && !has_outage {
        return Explanation::new(
            "NeedsNode",
            [Line::plain(format!("Pod {key} fits no existing node, and gets {place}."))],
        );
    }
    let waited = wait.map_or(String::new(), |wait| format!(" It has waited {}.", roughly(wait)));
    let mut lines =
        vec![Line::plain(format!("Pod {key} fits no existing node, and no node is on its way for it.{waited}"))];
    if causes.is_empty() && !has_outage {
        lines.push(Line::new(Tone::Bad, "No Event or condition says why. `joiner doctor` checks the controller."));
    }
    lines.extend(causes);
    lines.push(Line::plain(format!("With nothing in the way it would get {place}.")));
    Explanation::new("NeedsNode", lines)
}

fn consuming(preview: &Preview, requests: &[RequestPlan], pod: &Pod) -> Option<Explanation> {
    let wait = preview.consumer_wait(pod).filter(|_| pod.needs_node())?;
    let mut lines = vec![Line::plain(format!("Pod {} gets no node of its own: {wait}.", pod.key))];
    let is_own = |each: &&RequestPlan| pod.spec.provisioning_request == Some(Key::from(&each.request.metadata));
    lines.extend(requests.iter().find(is_own).map(|found| RequestRow::new(found).line()));
    Some(Explanation::new("ProvisioningRequest", lines))
}

fn not_waiting(pod: &Arc<Pod>) -> Explanation {
    let (code, state) = match &pod.node {
        Some(node) => ("Bound", format!("is on node {node}; `joiner explain node {node}` says what becomes of that")),
        None if pod.deleted.is_some() => ("Ignored", "is being deleted".into()),
        None if pod.belongs_to_node() => {
            ("Ignored", "belongs to a DaemonSet, and no node is launched for such a pod".into())
        }
        None if pod.nominated.is_some() => {
            ("Preempting", "has been nominated to a node, where the scheduler is making room".into())
        }
        None => (
            "Ignored",
            "has not been found unschedulable: it is new, has a scheduling gate, or its scheduler is not running"
                .into(),
        ),
    };
    Explanation::new(code, [Line::plain(format!("Pod {} {state}.", pod.key))])
}

/// Returns the advice for a refusal that no change to the pod or to a pool was found to lift.
fn advice(refusal: &Refusal) -> &'static str {
    match refusal {
        Refusal::NoPool => "apply a NodePool, or mend one",
        Refusal::Volume(_, VolumeProblem::ClaimMissing) => "create the claim",
        Refusal::Volume(_, VolumeProblem::VolumeMissing) => "restore the volume, or make the claim anew",
        Refusal::Volume(_, VolumeProblem::ClassMissing) => "create the StorageClass, or name one that exists",
        Refusal::Volume(_, VolumeProblem::NotBound) => {
            "see why it is not bound, or use a class with WaitForFirstConsumer"
        }
        Refusal::Volume(_, VolumeProblem::NoProvisioner) => {
            "add a PersistentVolume that suits the claim, or use a StorageClass with a provisioner"
        }
        Refusal::Volume(_, VolumeProblem::AutoModeDriver) => "use a StorageClass of the driver ebs.csi.aws.com",
        Refusal::Volume(_, VolumeProblem::InUse) => "remove the other pod, or give this one its own claim",
        Refusal::Pools(pools) if pools.iter().any(|(_, obstacle)| *obstacle == Obstacle::VolumeTopology) => {
            "give a pool's EC2NodeClass a subnet in the volume's zone"
        }
        Refusal::Devices(DeviceProblem::ClaimMissing(_)) => "create the claim, or its template",
        Refusal::Devices(DeviceProblem::ClassMissing(_)) => "create the DeviceClass, or name one that exists",
        Refusal::Devices(DeviceProblem::NoneFree) => {
            "free some devices, or add nodes that have them with a static pool"
        }
        Refusal::Devices(_) => "rewrite the claim's request",
        Refusal::Pools(_) | Refusal::Unsupported | Refusal::LowPriority { .. } => {
            "no small change to the pod or to a pool was found"
        }
    }
}

fn refused(preview: &Preview, snapshot: &Snapshot, pod: usize, refusal: &Refusal) -> Explanation {
    let key = &snapshot.pods[pod].key;
    let remedy = joiner_solver::remedy(snapshot, preview.options(), pod, refusal);
    let mut answer = Explanation::new(refusal.code(), []);
    let mut other_pools = Vec::new();
    if let Refusal::Pools(pools) = refusal {
        let mut pools = pools.clone();
        pools.sort_by_key(|(name, _)| remedy.as_ref().is_none_or(|remedy| snapshot.pools[remedy.pool].name != *name));
        answer.code = Refusal::Pools(pools.clone()).code().into();
        answer.lines.push(Line::plain(format!("Pod {key} gets no node.")));
        if let Some((name, obstacle)) = pools.first() {
            answer.lines.push(Line::plain(format!("Closest is NodePool {name}: {obstacle}.")));
        }
        for (name, obstacle) in pools.iter().skip(1) {
            other_pools.push(Line::plain(format!("  NodePool {name}: {obstacle}")));
        }
    } else {
        answer.lines.push(Line::plain(format!("Pod {key} gets no node: {refusal}.")));
    }
    match &remedy {
        Some(Remedy { changes, plan, .. }) => {
            answer.fix = changes.iter().map(ToString::to_string).collect();
            answer.lines.push(Line::new(Tone::Good, format!("Fix: {}.", answer.fix.join(", and "))));
            let place = destination(snapshot, plan, pod);
            answer.lines.push(Line::plain(format!("Solved again with that, it gets {place}.")));
        }
        None => answer.lines.push(Line::new(Tone::Good, format!("Fix: {}.", advice(refusal)))),
    }
    if matches!(refusal, Refusal::Pools(_) | Refusal::NoPool) {
        for pool in preview.cluster().pools().values() {
            let avoided = exclusions(pool).map(|text| format!("it also has exclusions: {text}"));
            if let Some(problem) = preview.launch_problem(pool).or(avoided) {
                other_pools.push(Line::plain(format!("  NodePool {}: {problem}", pool.metadata.name)));
            }
        }
    }
    answer.lines.extend(other_pools);
    answer
}
