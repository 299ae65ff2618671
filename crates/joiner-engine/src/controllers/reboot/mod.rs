//! Carries out each reboot that repair has asked for: it drains the node, has the cloud reboot it, and deletes its claim
//! if it does not come back. `steps` has the state machine, and `node_taints` keeps the taint.

mod steps;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{NodeClaim, Status, Time, format_duration, keys, parse_duration};
use joiner_model::{Key, Kind, Node, Pod, tolerates};

use self::steps::{Call, Failure, RebootFacts, RebootStep};
use crate::cloud::{Cause, CloudCall, CloudResult};
use crate::names;
use crate::objects::reboots::{ISSUED, REBOOTING, REQUESTED, has_booted_anew, recent_reboots};
use crate::outbox::Outbox;
use crate::outbox::pending::{CloudPending, ObjectVersion, WritePurpose};
use crate::outbox::queue::Task;
use crate::protocol::{Effect, KubeCall};
use crate::report::{Report, count, timing};
use crate::state::State;
use crate::state::in_flight::reboots::RebootRequest;
use crate::time::seconds;
use crate::view::View;
use crate::view::gauges::disruptions::count_unhealthy;

const RETRY: Duration = seconds(15);

#[derive(Default)]
pub struct RebootController {
    /// The state of each claim's call to the cloud, and the message of its last error.
    calls: BTreeMap<Key, (Call, String)>,
}

impl RebootController {
    pub fn reconcile(&mut self, key: &Key, state: &mut State, out: &mut Outbox) {
        let Some(claim) = state.cluster.claims().get(key).filter(|claim| !claim.metadata.is_deleting()).cloned() else {
            self.calls.remove(key);
            return;
        };
        let Some(condition) = claim.status.conditions.get(REBOOTING).filter(|shown| shown.status == Status::True)
        else {
            self.calls.remove(key);
            return match state.in_flight.reboots.request_for(key.name()) {
                Some(request) => record_request(&claim, request, out),
                None => remove_annotations(&claim, out),
            };
        };
        state.in_flight.reboots.forget(key);
        let view = state.view();
        let node = view.cluster.node_of(&claim);
        let since = condition.last_transition_time;
        let grace = claim.metadata.annotation(keys::REBOOT_GRACE_PERIOD).and_then(parse_duration);
        let (call, error) = self.calls.get(key).cloned().unwrap_or_default();
        let facts = RebootFacts {
            since,
            is_issued: condition.reason == ISSUED,
            is_blocked: node.is_none() || view.reboot_blocker(&claim).is_some(),
            is_tainted: node.is_some_and(|node| node.taints.contains(&names::rebooting_taint())),
            has_pods: pods_to_evict(&claim, view).next().is_some(),
            drain_deadline: grace.map_or(Time::NEVER, |grace| since + grace),
            has_recorded_boot_id: claim.metadata.annotation(keys::PRE_BOOT_ID).is_some(),
            has_booted_anew: node.is_some_and(|node| has_booted_anew(&claim, node)),
            is_ready: node.is_some_and(|node| node.ready),
            call,
        };
        match facts.next(view.now) {
            RebootStep::AwaitChange => {}
            RebootStep::Wait { until } => out.enqueue_at(until, Task::claim(&claim)),
            RebootStep::Cancel => cancel(&claim, since, view, out),
            RebootStep::Drain => evict_pods(&claim, view, out),
            RebootStep::RecordBootId => record_boot_id(&claim, node, out),
            RebootStep::Issue => self.issue(&claim, call, view.now, out),
            RebootStep::MarkIssued => {
                let report = view.about_claim_and_node(&claim, Report::info("rebooting node").event(ISSUED));
                let on_success = vec![report.detail(&condition.message).into()];
                set_condition(&claim, (Status::True, ISSUED, &condition.message), view.now, on_success, out);
            }
            RebootStep::Succeed => succeed(&claim, since, view, out),
            RebootStep::Fail(failure) => fail(&claim, failure, &error, view, out),
        }
    }

    fn issue(&mut self, claim: &NodeClaim, last_call: Call, now: Time, out: &mut Outbox) {
        let key = Key::from(&claim.metadata);
        let first_sent = if let Call::Failed { first_sent, .. } = last_call { first_sent } else { now };
        self.calls.insert(key.clone(), (Call::InFlight, String::new()));
        let call = CloudCall::Reboot { provider_id: claim.status.provider_id.clone() };
        out.ask_cloud(call, CloudPending::Reboot { claim: key, first_sent });
    }

    pub fn on_reply(&mut self, claim: Key, first_sent: Time, result: CloudResult, now: Time, out: &mut Outbox) {
        let Some(call) = self.calls.get_mut(&claim) else { return };
        *call = match result {
            Ok(_) => (Call::Accepted, String::new()),
            Err(error) if matches!(error.failure.cause, Cause::ActionDenied | Cause::TypeDenied) => {
                (Call::Refused, error.failure.message)
            }
            Err(error) => (Call::Failed { first_sent, retry_at: now + RETRY }, error.failure.message),
        };
        out.enqueue(Task::Claim(claim));
    }
}

/// The annotations are written first, and the condition when the task runs again.
fn record_request(claim: &NodeClaim, RebootRequest { fault, at }: &RebootRequest, out: &mut Outbox) {
    let mut reboots = recent_reboots(claim, *at);
    if !reboots.contains(at) {
        reboots.push(*at);
    }
    let grace = fault.grace.min(claim.termination_grace_period().unwrap_or(Duration::MAX));
    let mut next = with_reboots(claim, &reboots);
    let annotations = &mut next.metadata.annotations;
    annotations.insert(keys::REBOOT_GRACE_PERIOD.into(), format_duration(grace));
    annotations.remove(keys::PRE_BOOT_ID);
    let message = format!("rebooting for {}/{}", fault.condition, fault.reason);
    next.status.conditions.set(&claim.metadata, *at, REBOOTING, Status::True, REQUESTED, &message);
    out.save_claim(claim, &next, Vec::new());
}

/// A reboot that never happened does not count towards the node's replacement.
fn cancel(claim: &NodeClaim, requested: Time, view: View, out: &mut Outbox) {
    let mut reboots = recent_reboots(claim, view.now);
    reboots.retain(|at| *at != requested);
    if !out.save_claim(claim, &with_reboots(claim, &reboots), Vec::new()) {
        let why = view.reboot_blocker(claim).unwrap_or("its node is gone".into());
        set_condition(claim, (Status::False, "RebootCancelled", &why), view.now, Vec::new(), out);
    }
}

fn with_reboots(claim: &NodeClaim, reboots: &[Time]) -> NodeClaim {
    let mut next = claim.clone();
    let listed: Vec<String> = reboots.iter().map(Time::to_string).collect();
    next.metadata.annotations.insert(names::REBOOTS.into(), listed.join(","));
    next
}

fn remove_annotations(claim: &NodeClaim, out: &mut Outbox) {
    let of_reboot = |key: &str| [keys::PRE_BOOT_ID, keys::REBOOT_GRACE_PERIOD].contains(&key);
    if claim.metadata.annotations.keys().any(|key| of_reboot(key)) {
        let mut next = claim.clone();
        next.metadata.annotations.retain(|key, _| !of_reboot(key));
        out.save_claim(claim, &next, Vec::new());
    }
}

fn record_boot_id(claim: &NodeClaim, node: Option<&Arc<Node>>, out: &mut Outbox) {
    let mut next = claim.clone();
    next.metadata
        .annotations
        .insert(keys::PRE_BOOT_ID.into(), node.map(|node| node.boot_id.clone()).unwrap_or_default());
    out.save_claim(claim, &next, Vec::new());
}

/// The condition's time starts afresh, since each stage has a timeout of its own.
fn set_condition(
    claim: &NodeClaim,
    (status, reason, message): (Status, &str, &str),
    now: Time,
    on_success: Vec<Effect>,
    out: &mut Outbox,
) {
    let mut next = claim.clone();
    next.status.conditions.remove(REBOOTING);
    next.status.conditions.set(&claim.metadata, now, REBOOTING, status, reason, message);
    out.save_claim(claim, &next, on_success);
}

/// The pods of DaemonSets, and any that tolerate the taint, would only come back.
fn pods_to_evict<'a>(claim: &NodeClaim, view: View<'a>) -> impl Iterator<Item = &'a Arc<Pod>> + use<'a> {
    let pods = view.cluster.pods_on(&claim.status.node_name);
    pods.filter(|pod| !pod.belongs_to_node() && !tolerates(&pod.spec.tolerations, &names::rebooting_taint()))
}

/// A pod that may not be evicted stays, and restarts with its node.
fn evict_pods(claim: &NodeClaim, view: View, out: &mut Outbox) {
    for pod in pods_to_evict(claim, view).filter(|pod| pod.is_active() && !pod.is_protected(view.now)) {
        let call = KubeCall::Evict { key: pod.key.clone(), uid: pod.uid.to_string(), resource_version: None };
        out.write(
            ObjectVersion::of_pod(pod),
            call,
            WritePurpose::Evict { pod: pod.clone(), reason: "Unhealthy".into() },
        );
    }
    out.enqueue_after(seconds(1), Task::claim(claim));
}

fn count_outcome(claim: &NodeClaim, result: &str, now: Time) -> Vec<Effect> {
    let requested = recent_reboots(claim, now).pop().or(claim.status.conditions.true_since(REBOOTING)).unwrap_or(now);
    vec![
        count("karpenter_nodes_reboots_total", &[("result", result)]),
        timing("karpenter_nodes_reboot_duration_seconds", &[("result", result)], now.since(requested)),
    ]
}

fn succeed(claim: &NodeClaim, issued: Time, view: View, out: &mut Outbox) {
    let message = "the node has booted anew, and is Ready";
    let report = Report::info("rebooted node").event("RebootObserved").detail(message);
    let mut on_success = count_outcome(claim, "succeeded", view.now);
    on_success.push(timing("karpenter_nodes_reboot_recovery_duration_seconds", &[], view.now.since(issued)));
    on_success.push(view.about_claim_and_node(claim, report).into());
    set_condition(claim, (Status::False, "RebootSucceeded", message), view.now, on_success, out);
    out.cluster_changed(view);
}

/// The node has been drained, so it goes without waiting for a replacement.
fn fail(claim: &NodeClaim, failure: Failure, error: &str, view: View, out: &mut Outbox) {
    let (result, detail) = match failure {
        Failure::ProviderError => {
            ("provider_error", format!("{} did not reboot it: {error}", view.provider().compute_service))
        }
        Failure::RecoveryTimeout => ("recovery_timeout", "its node did not come back within 20 minutes".into()),
    };
    let mut on_success = count_outcome(claim, result, view.now);
    if let Some(blocker) = view.own_repair_blocker(claim) {
        let detail = format!("{detail}, and it stays because {blocker}");
        let report = Report::error("reboot failed").event("RebootFailed").detail(&detail);
        on_success.push(view.about_claim_and_node(claim, report).into());
        return set_condition(claim, (Status::False, "RebootFailed", &detail), view.now, on_success, out);
    }
    let report = Report::error("deleting nodeclaim whose reboot failed").event("RebootFailed").detail(detail);
    on_success.push(view.about_claim_and_node(claim, report).into());
    on_success.extend(view.count_disruption(claim, "unhealthy"));
    let fault = view.cluster.node_of(claim).and_then(|node| view.fault_of(claim, node));
    on_success.extend(fault.map(|fault| count_unhealthy(claim, &fault.condition)));
    out.delete(Kind::NodeClaim, &claim.metadata, on_success);
}
