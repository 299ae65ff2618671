//! Owns the finalizers of claims and nodes. Neither is removed while an instance may still be running.
//!
//! Deleting either of the two deletes the other. `steps` has the state machine of each, and `claims` and `nodes` gather
//! the facts and carry out the steps. `drain` gets the pods off a node, with `surge` for those that ask for one. Before
//! an instance is terminated, `live_checks` asks the API server itself, since the watch may be behind.

mod claims;
pub mod drain;
mod live_checks;
mod nodes;
mod steps;
mod surge;

use joiner_api::{NodeClaim, Status, Time};
use joiner_model::Key;

use self::live_checks::{LiveNodeCheck, LivePodChecks};
use self::surge::Surges;
use crate::actions::instances::{request_instance_state, request_termination};
use crate::outbox::Outbox;
use crate::protocol::KubeReply;
use crate::state::State;
use crate::view::View;

#[derive(Default)]
pub struct TerminationController {
    pod_checks: LivePodChecks,
    node_check: LiveNodeCheck,
    surges: Surges,
}

impl TerminationController {
    pub fn on_pods(&mut self, node: Key, deadline: Option<Time>, reply: &KubeReply, view: View, out: &mut Outbox) {
        self.pod_checks.on_reply(node, deadline, reply, view, out);
    }

    pub fn on_nodes(&mut self, reply: &KubeReply, view: View, out: &mut Outbox) {
        self.node_check.on_reply(reply, view, out);
    }

    pub fn on_surge_owner(&mut self, path: &str, reply: KubeReply, now: Time, out: &mut Outbox) {
        self.surges.on_owner(path, reply, now, out);
    }

    pub fn on_pod_released(&mut self, reply: &KubeReply, now: Time, out: &mut Outbox) {
        self.surges.on_release(reply, now, out);
    }

    pub fn retry_surges(&mut self) {
        self.surges.retry();
    }
}

/// Asks for the termination of the claim's instance, and notes on `next` once that has begun.
fn terminate_instance(claim: &NodeClaim, next: &mut NodeClaim, state: &mut State, out: &mut Outbox) {
    let provider_id = &claim.status.provider_id;
    // A zonal shift means that the zone is impaired, and nothing there is touched.
    if state.view().is_shifted(claim) {
        request_instance_state(provider_id, Some(claim), state, out);
    } else {
        request_termination(provider_id, Some(claim), state, out);
    }
    if state.in_flight.terminations.is_shutting_down(provider_id) {
        next.status.conditions.set_true(&claim.metadata, state.now, "InstanceTerminating");
    } else if state.in_flight.terminations.is_unlisted(provider_id)
        && !claim.status.conditions.is_true("InstanceTerminating")
    {
        let message =
            format!("{} does not list {provider_id}, which may be too young to show", state.provider().compute_service);
        next.status.conditions.set(
            &claim.metadata,
            state.now,
            "InstanceTerminating",
            Status::Unknown,
            "InstanceNotListed",
            &message,
        );
    }
}
