//! Gets a ProvisioningRequest room for all of its pods, or for none.
//!
//! An *attempt* launches the nodes of one plan (`planning`), and keeps them shut until the last is ready. If some
//! cannot be had, the attempt ends and its claims are deleted. `steps` has the rules, and `status` writes each step to
//! the request.
//!
//! An attempt ends with one write to the request's status. Which claims are to go follows from that status, so a crash
//! at any point leaves none behind.

mod planning;
mod status;
mod steps;

use std::sync::Arc;
use std::time::Duration;

use joiner_api::{NodeClaim, ProvisioningRequest, Time};
use joiner_model::{Key, Kind, Pod};

use self::planning::Planner;
use self::steps::{Facts, Step};
use crate::actions::bookings::{end_booking, review_booking};
use crate::actions::claims::delete_claim;
use crate::actions::corrections::learn_from_refusal;
use crate::names;
use crate::objects::claims::{is_draft, planned_pods};
use crate::objects::provisioning_requests::{
    ACCEPTED, Attempts, Parameters, RequestClass, RequestStage, is_of_current_attempt,
};
use crate::outbox::Outbox;
use crate::outbox::queue::Task;
use crate::report::Report;
use crate::state::State;
use crate::state::in_flight::bookings::Booking;
use crate::time::{minutes, seconds};
use crate::view::View;

/// Other pods may take the room, and nothing wakes a request for that.
const REVIEW_PERIOD: Duration = seconds(5);
/// The next attempt waits at most this long for the instances of the last to stop.
const GIVE_BACK_TIME: Duration = minutes(1);

/// A node can lose its devices or its readiness for a moment, and scarce capacity may not be had again.
const RECOVERY_TIME: Duration = minutes(1);

#[derive(Default)]
pub struct ProvisioningRequestController {
    pub planner: Planner,
}

impl ProvisioningRequestController {
    pub fn reconcile(&mut self, key: &Key, state: &mut State, out: &mut Outbox) {
        self.planner.withdraw(key);
        let request = state.cluster.provisioning_requests().get(key).cloned();
        match request.filter(|request| RequestClass::of(request).is_ok()) {
            Some(request) => self.advance(&request, state, out),
            None => end_booking(key, state, out),
        }
        release_claims(key, state.view(), out);
    }

    fn advance(&mut self, request: &ProvisioningRequest, state: &mut State, out: &mut Outbox) {
        let key = Key::from(&request.metadata);
        let missing_template = review_booking(request, state, out).err();
        note_troubles(request, missing_template.is_some(), state, out);
        let view = state.view();
        let Some(booking) = view.in_flight.bookings.get(&key) else { return };
        let facts = gather_facts(request, booking, missing_template, view);
        let step = facts.next(view.now);
        status::write_step(request, booking, &facts, &step, view, out);
        let mut unwanted = Vec::new();
        match step {
            Step::Rest => return,
            Step::Plan(_) | Step::KeepRoom if facts.has_unplaced_pods => self.planner.ask_for(&key, booking, out),
            // A status that cannot be written must not keep the nodes.
            Step::GiveBack { .. } | Step::Fail(_) if out.has_failed_write(Kind::ProvisioningRequest, &key) => {
                unwanted = view.claims_of_attempt(request);
            }
            _ => {}
        }
        if step == Step::Provision || matches!(step, Step::Plan(_) | Step::AwaitNodes) && !facts.may_node_recover {
            unwanted = claims_without_pods(request, booking, view);
        }
        for claim in unwanted.into_iter().filter(|claim| view.is_unused(claim)) {
            give_back(claim, &key, view, out);
        }
        out.enqueue_after(REVIEW_PERIOD, Task::ProvisioningRequest(key.clone()));
        if let Some(deadline) = facts.attempt_deadline {
            out.wait_until(deadline, Task::ProvisioningRequest(key));
        }
    }
}

/// Notes since when a template has been missing or a node unfit, and learns from the nodes that stay unfit.
fn note_troubles(request: &ProvisioningRequest, lacks_template: bool, state: &mut State, out: &mut Outbox) {
    let key = Key::from(&request.metadata);
    let Some(booking) = state.in_flight.bookings.get(&key) else { return };
    let unfit: Vec<Arc<NodeClaim>> = claims_without_pods(request, booking, state.view()).into_iter().cloned().collect();
    let Some(booking) = state.in_flight.bookings.get_mut(&key) else { return };
    booking.note_templates(lacks_template, state.now);
    booking.note_unfit(unfit.iter().map(|claim| claim.metadata.name.clone()), state.now);
    if may_node_recover(booking, state.now) {
        return;
    }
    let pods: Vec<Arc<Pod>> = booking.pod_sets().iter().map(|set| set.pod.clone()).collect();
    for claim in &unfit {
        let planned = planned_pods(claim);
        let pod = pods.iter().find(|pod| planned.contains_key(&pod.fingerprint()));
        if let Some((node, pod)) = state.cluster.node_of(claim).cloned().zip(pod) {
            learn_from_refusal(claim, &node, pod, state, out);
        }
    }
}

fn may_node_recover(booking: &Booking, now: Time) -> bool {
    booking.unfit_since().values().any(|since| now < *since + RECOVERY_TIME)
}

fn gather_facts(
    request: &ProvisioningRequest,
    booking: &Booking,
    missing_template: Option<String>,
    view: View,
) -> Facts {
    let key = Key::from(&request.metadata);
    let is_stopping = |claim: &Arc<NodeClaim>| {
        let is_recent = claim.metadata.deletion_timestamp.is_some_and(|deleted| view.now < deleted + GIVE_BACK_TIME);
        !is_of_current_attempt(claim, request)
            && (is_recent || !claim.metadata.is_deleting() && view.is_left_over(claim))
            && !claim.status.conditions.is_true("InstanceTerminating")
    };
    let all_pods: i64 = request.spec.pod_sets.iter().map(|set| i64::from(set.count)).sum();
    let has_waiting_pod = view.cluster.consumers_of(&key).any(|pod| pod.node.is_none());
    let bound_pods = view.cluster.consumers_of(&key).filter(|pod| pod.node.is_some()).count();
    Facts {
        stage: RequestStage::of(request),
        is_accepted: request.status.conditions.is_true(ACCEPTED),
        created: request.metadata.created(),
        parameters: Parameters::of(request),
        missing_template: booking.template_missing_since().zip(missing_template),
        attempts: Attempts::of(request),
        attempt_deadline: view.attempt_deadline(request),
        has_unplaced_pods: !booking.unplaced().is_empty(),
        shortfall: booking.shortfall().map(Into::into),
        unready_hosts: view.unready_hosts(booking),
        are_nodes_unfit: 2 * claims_without_pods(request, booking, view).len() > view.claims_of_attempt(request).len(),
        may_node_recover: may_node_recover(booking, view.now),
        is_giving_back: view.cluster.claims_for(&key).any(is_stopping),
        is_consumed: bound_pods as i64 >= all_pods
            || !has_waiting_pod && view.have_all_pods_been_bound(request, booking),
    }
}

/// The attempt's nodes that have started, and have no room booked on them.
fn claims_without_pods<'a>(
    request: &ProvisioningRequest,
    booking: &Booking,
    view: View<'a>,
) -> Vec<&'a Arc<NodeClaim>> {
    let mut claims = view.claims_of_attempt(request);
    claims.retain(|claim| {
        let has_started = claim.is_initialized() || view.is_overdue(claim);
        has_started && view.is_unused(claim) && !booking.places().contains_key(&claim.metadata.name)
    });
    claims
}

/// Deletes the claims of the attempts that have ended, and has the nodes opened that need wait no longer.
fn release_claims(request: &Key, view: View, out: &mut Outbox) {
    for claim in view.cluster.claims_for(request).filter(|claim| !claim.metadata.is_deleting()) {
        if view.is_left_over(claim) {
            give_back(claim, request, view, out);
            out.enqueue_after(REVIEW_PERIOD, Task::ProvisioningRequest(request.clone()));
        } else if let Some(node) = view.cluster.node_of(claim).filter(|node| names::is_held(node))
            && !view.is_kept_shut(claim)
        {
            out.enqueue(Task::node(node));
        }
    }
}

fn give_back(claim: &NodeClaim, request: &Key, view: View, out: &mut Outbox) {
    if !is_draft(claim) {
        let report = Report::debug("giving back nodeclaim").event("GivenBack");
        let report = report.detail(format!("ProvisioningRequest {request} has no use for it"));
        delete_claim(claim, "provisioning_request", report, view, out);
    }
}
