//! Gets the pods off a node that is being deleted: ordinary pods first, then those of DaemonSets, and critical ones
//! last. `nodes` calls it for the step `Drain`.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{NodeClaim, Time};
use joiner_model::{EvictionVerdict, Kind, Node, Pod, Surge};

use super::surge::{OWNER_REFRESH, Surges};
use crate::actions::protections::{report_invalid_protection, report_timed_protection};
use crate::objects::claims::{skips_waits, termination_deadline};
use crate::objects::surges::is_serving;
use crate::outbox::Outbox;
use crate::outbox::pending::{ObjectVersion, WritePurpose};
use crate::outbox::queue::Task;
use crate::protocol::{KubeCall, KubeReply};
use crate::report::{Report, count, some_of};
use crate::time::seconds;
use crate::view::View;

/// The largest pods must come back first, while there is still room for them in one piece. So a planned drain waits
/// half a second for each halving of size, which is long enough for a successor to be bound.
fn head_start_of_larger_pods(pod: &Pod) -> Duration {
    let size = pod.spec.requests.cpu + pod.spec.requests.memory / (1 << 22);
    let halvings = (32_000.0 / size.clamp(125, 32_000) as f64).log2();
    Duration::from_millis(125) * (4.0 * halvings) as u32
}

/// Returns when the drain began. The time is kept in the claim's condition `Drained`, so that it outlives the process.
pub fn drain_began(node: &Node, claim: Option<&NodeClaim>, now: Time) -> Time {
    let began = match claim {
        Some(claim) => claim.status.conditions.get("Drained").map(|drained| drained.last_transition_time),
        None => node.metadata.deletion_timestamp,
    };
    began.unwrap_or(now)
}

/// A pod that cannot be read holds up the drain until the node's deadline.
fn unreadable_pods(node: &Node, deadline: Option<Time>, view: View) -> BTreeSet<String> {
    if deadline.is_some_and(|deadline| deadline <= view.now) {
        return BTreeSet::new();
    }
    view.cluster.unreadable_on(Kind::Pod, &node.metadata.name).map(ToString::to_string).collect()
}

pub fn has_pods_to_wait_for(node: &Node, deadline: Option<Time>, view: View) -> bool {
    view.cluster.pods_on(&node.metadata.name).any(|pod| view.is_waited_for(pod))
        || !unreadable_pods(node, deadline, view).is_empty()
}

/// Evicts what may go now, and returns what blocks the drain, if anything does.
pub(super) fn drain(
    node: &Node,
    claim: Option<&NodeClaim>,
    surges: &mut Surges,
    view: View,
    out: &mut Outbox,
) -> Option<String> {
    let deadline = claim.and_then(termination_deadline);
    let mut blockers = unreadable_pods(node, deadline, view);
    if let Some(deadline) = deadline.filter(|_| !blockers.is_empty()) {
        out.enqueue_at(deadline, Task::node(node));
    }
    let mut pods: Vec<&Arc<Pod>> =
        view.cluster.pods_on(&node.metadata.name).filter(|pod| view.is_waited_for(pod)).collect();
    pods.sort_by_key(|pod| head_start_of_larger_pods(pod));
    let first_tier = pods.iter().map(|pod| drain_tier(pod)).min();
    let command_began = claim.and_then(|claim| view.in_flight.removals.of(&claim.metadata.name)?.draining_since);
    for pod in pods {
        let grace = seconds(pod.spec.grace_seconds.max(0).unsigned_abs());
        if let Some(deadline) = deadline
            && !out.wait_until(deadline - grace, Task::node(node))
        {
            delete_for_deadline(pod, deadline, view.now, out);
        } else if pod.deleted.is_none()
            && Some(drain_tier(pod)) == first_tier
            && !command_began
                .is_some_and(|began| out.wait_until(began + head_start_of_larger_pods(pod), Task::node(node)))
        {
            blockers.extend(evict_unless_protected(pod, node, claim, surges, view, out));
        }
        if let Some(stuck) = view.stuck_from(pod) {
            out.enqueue_at(stuck, Task::node(node));
        }
    }
    if blockers.is_empty() {
        return None;
    }
    let message = format!("blocked by {}", some_of(blockers));
    out.report_throttled(Report::error("drain is blocked").about_node(node).event("FailedDraining").detail(&message));
    Some(message)
}

/// The pods of a tier are evicted only once those of all lower tiers are gone, since those may need them.
fn drain_tier(pod: &Pod) -> u8 {
    match (pod.spec.critical, pod.is_daemon()) {
        (false, false) => 0,
        (false, true) => 1,
        (true, false) => 2,
        (true, true) => 3,
    }
}

/// Evicts the pod if it may go, and returns what keeps it where it is.
fn evict_unless_protected(
    pod: &Arc<Pod>,
    node: &Node,
    claim: Option<&NodeClaim>,
    surges: &mut Surges,
    view: View,
    out: &mut Outbox,
) -> Option<String> {
    report_timed_protection(pod, view.now, out);
    match pod.protected_until() {
        Ok(Some(until)) if view.now < until => {
            out.enqueue_at(until, Task::node(node));
            return Some(format!("do-not-disrupt on pod {}", pod.key));
        }
        Ok(_) => {}
        Err(value) => report_invalid_protection(pod, value, out),
    }
    // The reading of a released pod's ReplicaSet must stay recent, however long each eviction takes.
    if matches!(pod.surge, Surge::Released(_)) {
        out.enqueue_after(OWNER_REFRESH, Task::node(node));
    }
    if surges.delete_if_unwanted(pod, view.now, out) {
        return None;
    }
    if !claim.is_some_and(skips_waits)
        && let Some(blocker) = surges.advance(pod, drain_began(node, claim, view.now), view, out)
    {
        out.enqueue_after(seconds(1), Task::node(node));
        return Some(blocker);
    }
    let reason = claim.and_then(|claim| claim.status.conditions.get("DisruptionReason"));
    let reason = reason.map_or("Forceful Termination", |found| &found.reason).to_owned();
    // Such a pod gets no surge only because it serves nobody, which may have changed a moment ago.
    let is_version_bound = pod.surge == Surge::Wanted && !is_serving(pod);
    let resource_version = is_version_bound.then(|| pod.resource_version.to_string());
    let call = KubeCall::Evict { key: pod.key.clone(), uid: pod.uid.to_string(), resource_version };
    out.write(ObjectVersion::of_pod(pod), call, WritePurpose::Evict { pod: pod.clone(), reason });
    let budgets = match view.cluster.supporting().eviction_verdict(pod) {
        EvictionVerdict::Allowed => return None,
        EvictionVerdict::Refused(name, _) => name.to_string(),
        EvictionVerdict::TwoBudgets(names) => some_of(names),
    };
    Some(format!("PodDisruptionBudget {budgets}"))
}

pub fn on_eviction(pod: &Pod, reason: &str, reply: &KubeReply, out: &mut Outbox) {
    let code = match reply {
        KubeReply::Done(_) | KubeReply::Document(_) => 200,
        KubeReply::Rejected { code, .. } => *code,
        KubeReply::Unknown(_) => 500,
    };
    out.emit(count("karpenter_pods_eviction_requests_total", &[("code", &code.to_string())]));
    match reply {
        KubeReply::Done(_) => {
            out.emit(count("karpenter_pods_drained_total", &[("reason", reason)]));
            out.emit(
                Report::debug("evicted pod").about_pod(pod).event("Evicted").detail(format!("Evicted pod: {reason}")),
            );
        }
        KubeReply::Rejected { code: 401 | 403, message } => {
            out.report_throttled(Report::error("may not evict pods").detail(message))
        }
        _ => {}
    }
}

fn delete_for_deadline(pod: &Pod, deadline: Time, now: Time, out: &mut Outbox) {
    if pod.deleted.is_some_and(|ends| ends <= deadline.max(now) + seconds(2)) {
        return;
    }
    // A grace period of 0 would let a StatefulSet start a pod of the same name while this pod still runs.
    let grace = deadline.since(now).as_secs().max(1);
    let report = Report::info("deleted pod for its node's deadline").about_pod(pod).event("Disrupted");
    out.delete_pod(
        pod,
        Some(grace as i64),
        report.detail(format!("its node terminates at {deadline}; it has {grace} s to stop")),
    );
}
