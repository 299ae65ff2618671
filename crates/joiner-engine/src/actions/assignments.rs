//! Ties pods to the starting claims that were planned for them, and unties them again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{NodeClaim, Time};
use joiner_model::{Key, Pod, Resources};

use crate::actions::corrections::learn_from_refusal;
use crate::names;
use crate::objects::claims::planned_pods;
use crate::objects::pods::spreads_widely;
use crate::objects::provisioning_requests::request_of;
use crate::outbox::Outbox;
use crate::outbox::queue::Task;
use crate::report::Report;
use crate::state::State;
use crate::state::in_flight::unused_launches::UnusedStreak;
use crate::time::{minutes, seconds};
use crate::view::View;
use crate::view::provisioning_requests::ConsumerWait;

/// Beyond so many assignments none gets an Event, which would be dropped anyway.
const MAX_ANNOUNCED: usize = 2000;
/// With no pod of a plan bound for this long, the scheduler is done with the plan.
pub const BINDINGS_OVER_AFTER: Duration = seconds(3);

pub fn assign_pod(pod: &Pod, claim: &Key, state: &mut State, out: &mut Outbox) {
    if pod.node.is_none() {
        state.in_flight.arrivals.note_pending(pod, state.now);
    }
    let assignments = &mut state.in_flight.assignments;
    assignments.assign(&pod.key, claim);
    out.enqueue(Task::Steer);
    if pod.node.is_none() && assignments.pod_count() <= MAX_ANNOUNCED {
        let report = Report::debug("planned pod").about_pod(pod).event("Nominated");
        out.emit(report.detail(format!("Pod should schedule on: nodeclaim/{claim}")));
    }
}

/// Makes the claims of one plan a launch group. They are steered if it matters which pod lands where.
pub fn group_claims(claims: Vec<Key>, state: &mut State) {
    let view = state.view();
    let pods: Vec<&Arc<Pod>> =
        claims.iter().flat_map(|claim| view.assigned_pods(claim)).filter(|pod| pod.node.is_none()).collect();
    // Pods that are all alike, and of one workload, fill the nodes the same way in any order.
    let is_like_first = |pod: &Pod| Arc::ptr_eq(&pod.spec, &pods[0].spec) && pod.replica_of() == pods[0].replica_of();
    let order_matters = pods.iter().any(|pod| !is_like_first(pod) || !pod.spec.spreads.is_empty());
    let is_steered = view.settings.steering && claims.len() > 1 && order_matters;
    let pod_count = pods.len();
    state.in_flight.launch_groups.add(claims, pod_count, is_steered);
}

/// Ends a pod's assignment when the pod is bound or goes.
pub fn follow_assigned_pod(old: &Pod, new: Option<&Pod>, state: &mut State, out: &mut Outbox) {
    let in_flight = &mut state.in_flight;
    let was_bound = old.node.is_none() && new.is_some_and(|pod| pod.node.is_some());
    if was_bound {
        in_flight.unused_launches.note_binding(old);
    }
    if !in_flight.assignments.has(&old.key) {
        return;
    }
    if let Some(pod) = new.filter(|pod| pod.uid == old.uid && pod.node == old.node && pod.is_reschedulable()) {
        if pod.nominated != old.nominated {
            out.steer_after_nomination();
        }
    } else if let Some(claim) = in_flight.assignments.withdraw(&old.key)
        && was_bound
    {
        in_flight.launch_groups.note_binding(&claim, state.now);
        out.enqueue_after(BINDINGS_OVER_AFTER, Task::Steer);
    }
}

/// Withdraws the assignments whose claim has failed, or whose pod no longer needs a place.
pub fn withdraw_void_assignments(state: &mut State) {
    let view = state.view();
    let needs_place = |pod: &Pod| view.cluster.node_of_pod(pod).is_none_or(|node| view.is_leaving(node));
    let mut void: Vec<Key> = Vec::new();
    for key in view.in_flight.assignments.claims() {
        let claim = view.cluster.claims().get(key);
        let is_sound = claim.is_some_and(|claim| !claim.metadata.is_deleting() && !view.is_overdue(claim));
        let is_lost_probe = claim.is_some_and(|claim| view.is_lost_probe(claim));
        let should_wait = |pod: &Pod| needs_place(pod) && !(is_lost_probe && pod.node.is_none() && spreads_widely(pod));
        for pod in view.in_flight.assignments.pods_of(key) {
            if !is_sound || !view.cluster.pods().get(pod).is_some_and(|pod| should_wait(pod)) {
                void.push(pod.clone());
            }
        }
    }
    for pod in &void {
        state.in_flight.assignments.withdraw(pod);
    }
    state.in_flight.assignments.forget_missing_claims(&state.cluster);
    state.in_flight.unused_launches.expire(state.now);
}

/// Ends a claim's assignments once the scheduler has had its chance, and learns from the pods that it did not bind.
/// Returns those pods.
pub fn release_assignments(key: &Key, state: &mut State, out: &mut Outbox) -> Vec<Arc<Pod>> {
    let unbound: Vec<Arc<Pod>> = state.view().assigned_pods(key).filter(|pod| pod.needs_node()).cloned().collect();
    for pod in state.in_flight.assignments.pods_of(key).cloned().collect::<Vec<Key>>() {
        state.in_flight.assignments.withdraw(&pod);
    }
    let Some(claim) = state.cluster.claims().get(key).cloned() else { return unbound };
    let Some(node) = state.cluster.node_of(&claim).cloned() else { return unbound };
    let is_unused = !state.cluster.has_workload_on(&node.metadata.name);
    let planned = planned_pods(&claim);
    let one_of_each: BTreeMap<u32, &Arc<Pod>> = unbound.iter().map(|pod| (pod.fingerprint(), pod)).collect();
    for (fingerprint, pod) in one_of_each {
        if planned.contains_key(&fingerprint) {
            let cause = learn_from_refusal(&claim, &node, pod, state, out);
            if is_unused {
                state.in_flight.unused_launches.note_launch(pod, state.now, claim.metadata.created(), cause);
            }
        }
    }
    unbound
}

/// Of the waiting `pods`, keeps those that a pass should plan for. The others have a place coming, or must wait.
pub fn select_pods_to_place(mut pods: Vec<Arc<Pod>>, state: &mut State, out: &mut Outbox) -> Vec<Arc<Pod>> {
    pods.retain(|pod| !state.in_flight.assignments.has(&pod.key));
    pods.retain(|pod| !is_left_to_request(pod, state.view(), out));
    for pod in &pods {
        review_foreign_nomination(pod, state);
    }
    pods.retain(|pod| !state.in_flight.nominations.is_preempting(&pod.key));
    adopt_assignments(&pods, state, out);
    let mut selected = Vec::new();
    for pod in pods.into_iter().filter(|pod| !state.in_flight.assignments.has(&pod.key)) {
        let streak = state.in_flight.unused_launches.of(&pod);
        if let Some(class) = state.view().class_that_brings_no_volumes(&pod) {
            report_missing_volumes(&pod, class, out);
        } else if let Some((streak, until)) = streak.and_then(|streak| Some((streak, streak.paused_until(state.now)?)))
        {
            report_pause(&pod, streak, until, out);
        } else {
            selected.push(pod);
        }
    }
    selected
}

/// Whether the pod waits for a ProvisioningRequest. If it does so in vain, it gets an Event.
fn is_left_to_request(pod: &Pod, view: View, out: &mut Outbox) -> bool {
    let wait = view.consumer_wait(pod);
    if let Some(failure @ ConsumerWait::Failed(_)) = &wait {
        let report = Report::error("could not schedule pod").about_pod(pod).event("FailedScheduling");
        out.report_throttled(report.field("reason", "ProvisioningRequest").detail(failure));
    }
    wait.is_some()
}

fn report_pause(pod: &Pod, streak: &UnusedStreak, until: Time, out: &mut Outbox) {
    let cause = streak.cause().unwrap_or("see the scheduler's own FailedScheduling event for its reason");
    let detail = format!(
        "the scheduler refused the last {} nodes launched for it, so no more are before {until}: {cause}",
        streak.launches()
    );
    report_futile_launches(pod, detail, out);
}

fn report_missing_volumes(pod: &Pod, class: &str, out: &mut Outbox) {
    let detail = format!(
        "no volume of StorageClass {class} appeared on two nodes launched for it, so no more are for a day: mend the \
         provisioner, then delete those nodes or put {} on their NodePool",
        names::RETRY
    );
    report_futile_launches(pod, detail, out);
}

fn report_futile_launches(pod: &Pod, detail: String, out: &mut Outbox) {
    let report = Report::error("could not schedule pod").about_pod(pod).event("FailedScheduling");
    out.report_throttled(report.field("reason", "FutileLaunches").detail(detail));
}

/// Follows the nomination of a pod that has no assignment.
fn review_foreign_nomination(pod: &Pod, state: &mut State) {
    let is_stale = state.in_flight.nominations.stale().contains_key(&pod.key);
    let Some(node) = pod.nominated.as_ref().filter(|_| pod.node.is_none() && !is_stale) else {
        return state.in_flight.nominations.forget_foreign(&pod.key);
    };
    let has_victims = state.view().has_victims(pod);
    state.in_flight.nominations.note_foreign(&pod.key, node, has_victims, state.now);
}

/// After a restart, gives pods the places that the claims of an earlier process recorded for pods like them.
fn adopt_assignments(pods: &[Arc<Pod>], state: &mut State, out: &mut Outbox) {
    let view = state.view();
    let is_unread = |(key, claim): &(&Key, &Arc<NodeClaim>)| {
        let is_recent =
            claim.status.conditions.true_since("Initialized").is_none_or(|since| view.now < since + minutes(1));
        is_recent
            && request_of(claim).is_none()
            && !view.in_flight.assignments.is_adopted(key)
            && !claim.metadata.is_deleting()
            && !view.is_overdue(claim)
    };
    let unread: Vec<Arc<NodeClaim>> =
        view.cluster.claims().iter().filter(is_unread).map(|(_, claim)| claim.clone()).collect();
    if unread.is_empty() {
        return;
    }
    let mut by_fingerprint: BTreeMap<u32, Vec<Arc<Pod>>> = BTreeMap::new();
    for pod in pods {
        by_fingerprint.entry(pod.fingerprint()).or_default().push(pod.clone());
    }
    for claim in &unread {
        adopt_claim(claim, &mut by_fingerprint, state, out);
    }
    let starting = unread.iter().filter(|claim| !claim.is_registered()).map(|claim| Key::from(&claim.metadata));
    group_claims(starting.collect(), state);
}

/// Takes out of `waiting` the pods that the claim was planned for and does not have yet.
fn adopt_claim(claim: &NodeClaim, waiting: &mut BTreeMap<u32, Vec<Arc<Pod>>>, state: &mut State, out: &mut Outbox) {
    let key = Key::from(&claim.metadata);
    state.in_flight.assignments.adopt(&key);
    let host = state.view().bare_host_of_claim(claim).unwrap_or_default();
    let mut missing = planned_pods(claim);
    for pod in &host.pods {
        if let Some(count) = missing.get_mut(&pod.fingerprint()) {
            *count = count.saturating_sub(1);
        }
    }
    let mut used: Resources = host.pods.iter().map(|pod| &pod.spec.requests).sum();
    for (fingerprint, count) in missing {
        let alike = waiting.entry(fingerprint).or_default();
        for pod in alike.split_off(alike.len().saturating_sub(count)) {
            used += &pod.spec.requests;
            if used.fits_in(&host.allocatable) || !claim.is_launched() {
                assign_pod(&pod, &key, state, out);
            }
        }
    }
}
