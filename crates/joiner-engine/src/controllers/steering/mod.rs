//! Makes a plan come true. Left alone, kube-scheduler scatters pods over whichever nodes open first. So each node of a
//! launch group is held shut until its own pods are nominated to it (`nominations`), and then opened (`opening`). Once
//! the scheduler has had its chance, the pods that are left are planned again. `steps` has the rules for each of these
//! moments.

pub mod nominations;
mod opening;
mod steps;

use std::collections::BTreeMap;
use std::time::Duration;

use joiner_api::Time;
use joiner_model::Key;

use self::nominations::{is_own_nomination, stop_nominating, take_back_stale_nominations};
use self::opening::advance_group;
use self::steps::BindingFacts;
use crate::actions::assignments::release_assignments;
use crate::objects::claims::undeclared_taints;
use crate::outbox::Outbox;
use crate::outbox::pending::KubePending;
use crate::outbox::queue::Task;
use crate::protocol::{KubeCall, KubeReply};
use crate::state::State;
use crate::time::{minutes, seconds};

const ACCESS_CHECK_PERIOD: Duration = minutes(10);

#[derive(Default)]
pub struct SteeringController {
    next_access_check: Time,
    /// Since when each claim that has assigned pods has been open to them.
    open_since: BTreeMap<Key, Time>,
}

impl SteeringController {
    pub fn reconcile(&mut self, state: &mut State, out: &mut Outbox) {
        if state.settings.steering && state.now >= self.next_access_check {
            self.next_access_check = state.now + ACCESS_CHECK_PERIOD;
            out.ask_kube(KubeCall::MaySteer, KubePending::SteeringAccess);
        }
        state.in_flight.launch_groups.drop_deleted_claims(&state.cluster);
        for index in 0..state.in_flight.launch_groups.count() {
            if state.in_flight.launch_groups.get(index).is_steered() {
                advance_group(index, state, out);
            }
        }
        state.in_flight.launch_groups.drop_finished(&state.in_flight.assignments);
        self.release_finished_claims(state, out);
        take_back_stale_nominations(state, out);
    }

    pub fn on_access(&mut self, reply: &KubeReply, state: &mut State, out: &mut Outbox) {
        match reply {
            // Only the loss of the right is reported, so it does not matter here whether this is a change.
            KubeReply::Done(_) => _ = state.in_flight.nominations.set_allowed(true),
            _ if reply.is_forbidden() => stop_nominating(state, out),
            _ => self.next_access_check = state.now + seconds(5),
        }
    }

    fn release_finished_claims(&mut self, state: &mut State, out: &mut Outbox) {
        self.open_since.retain(|claim, _| state.in_flight.assignments.has_pods_for(claim));
        for key in state.in_flight.assignments.claims().cloned().collect::<Vec<Key>>() {
            let view = state.view();
            // The pods of a replacement come only when its command drains them.
            let Some(claim) = view.cluster.claims().get(&key).filter(|_| !view.in_flight.removals.is_replacement(&key))
            else {
                continue;
            };
            // A taint that keeps out the pods may keep out what the node needs to initialize, too.
            if !view.is_open(claim) && view.repelled_pod(claim).is_none() {
                continue;
            }
            let tainted = view.cluster.node_of(claim).filter(|node| undeclared_taints(claim, node).next().is_some());
            let facts = BindingFacts {
                open_since: *self.open_since.entry(key.clone()).or_insert(view.now),
                last_binding: view.in_flight.launch_groups.last_binding(&key),
                assigned_pods: view.in_flight.assignments.pod_count(),
                tainted_since: tainted.map(|node| node.metadata.created()),
            };
            if !out.wait_until(facts.release_time(), Task::Steer) {
                release_claim(&key, state, out);
            }
        }
    }
}

/// The pods that are still pending lose their assignment and Joiner's nomination, and are planned again.
fn release_claim(claim: &Key, state: &mut State, out: &mut Outbox) {
    for pod in release_assignments(claim, state, out) {
        if let Some(node) = pod.nominated.clone().filter(|_| is_own_nomination(&pod, claim, state.view())) {
            state.in_flight.nominations.mark_stale(&pod.key, node);
        }
    }
    out.provision_at_once();
}
