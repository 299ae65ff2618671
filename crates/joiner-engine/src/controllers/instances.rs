//! Reads and terminates the instances that are followed until they are gone, many to a request. Other controllers ask
//! for that through `actions::instances`.

use joiner_api::Time;
use joiner_model::Kind;

use crate::cloud::{CloudCall, CloudReply, CloudResult, InstanceQuery, InstanceState};
use crate::outbox::Outbox;
use crate::outbox::pending::{CloudPending, KubePending};
use crate::outbox::queue::Task;
use crate::protocol::KubeCall;
use crate::report::{Report, count};
use crate::state::State;
use crate::view::View;

#[derive(Default)]
pub struct InstanceController {
    is_asking: bool,
}

impl InstanceController {
    pub fn reconcile(&mut self, state: &mut State, out: &mut Outbox) {
        if self.is_asking {
            return;
        }
        state.in_flight.terminations.spare_orphans(&state.cluster);
        let queries = state.in_flight.terminations.take_due_reads(state.now);
        if let Some(when) = state.in_flight.terminations.next_read() {
            out.enqueue_at(when, Task::ReadInstances);
        }
        if !queries.is_empty() {
            self.is_asking = true;
            out.ask_cloud(
                CloudCall::Inspect(queries.clone()),
                CloudPending::InstanceStates { queries, asked_at: state.now },
            );
        }
    }

    pub fn on_reply(
        &mut self,
        queries: &[InstanceQuery],
        asked_at: Time,
        result: CloudResult,
        state: &mut State,
        out: &mut Outbox,
    ) {
        self.is_asking = false;
        out.enqueue(Task::ReadInstances);
        match result {
            Ok(CloudReply::InstanceStates { states, refusals }) => {
                for (provider_id, reason) in refusals {
                    report_refusal(&provider_id, &reason, state.view(), out);
                }
                confirm_that_orphans_have_no_node(&states, state.view(), out);
                for (provider_id, instance_state) in states {
                    let is_followed = state.in_flight.terminations.note_state(&provider_id, instance_state, asked_at);
                    if is_followed && instance_state == InstanceState::Foreign {
                        report_foreign(&provider_id, state.view(), out);
                    }
                }
            }
            Ok(_) => {}
            Err(error) => {
                out.report_throttled(Report::error("could not terminate instances").detail(error.failure.message))
            }
        }
        for InstanceQuery { provider_id, terminate } in queries {
            if *terminate && state.in_flight.terminations.has_survived(provider_id, asked_at) {
                count_failed_termination(provider_id, state.view(), out);
            }
            state.in_flight.terminations.count_read(provider_id);
            if state.in_flight.terminations.is_pursued(provider_id)
                && let Some(next) = state.in_flight.terminations.plan_read(provider_id, state.now)
            {
                out.enqueue_at(next, Task::ReadInstances);
            }
            out.enqueue_claims(state.cluster.claims_with(provider_id));
            for node in state.cluster.nodes_with(provider_id) {
                out.enqueue(Task::node(node));
            }
        }
    }
}

/// An instance that shows up after its claim has gone may have a node that the watch has yet to show. Garbage collection
/// terminates it if the API server lists none.
fn confirm_that_orphans_have_no_node(states: &[(String, InstanceState)], view: View, out: &mut Outbox) {
    let has_shown_up = |(id, state): &&(String, InstanceState)| {
        *state == InstanceState::Running
            && view.in_flight.terminations.is_pursued(id)
            && view.cluster.claims_with(id).next().is_none()
    };
    let orphans: Vec<String> = states.iter().filter(has_shown_up).map(|(id, _)| id.clone()).collect();
    if !orphans.is_empty() {
        out.ask_kube(KubeCall::List { kind: Kind::Node, node: None }, KubePending::NodesForOrphans(orphans));
    }
}

fn report_refusal(provider_id: &str, reason: &str, view: View, out: &mut Outbox) {
    let report = Report::error("could not terminate instance").detail(format!("{provider_id}: {reason}"));
    match view.cluster.claims_with(provider_id).next() {
        Some(claim) => out.report_throttled(report.about_claim(claim).event("TerminationRefused")),
        None => out.report_throttled(report),
    }
}

fn report_foreign(provider_id: &str, view: View, out: &mut Outbox) {
    if let Some(claim) = view.cluster.claims_with(provider_id).next() {
        let report = Report::error("instance is not this cluster's").about_claim(claim).event("ForeignInstance");
        out.emit(report.detail(format!("{provider_id} lacks this cluster's tags, and is left running")));
    }
}

fn count_failed_termination(provider_id: &str, view: View, out: &mut Outbox) {
    let zone = (view.provider().zone_of)(provider_id);
    let labels = [("zone", zone), ("zone_id", view.zone_id(zone))];
    out.emit(count("karpenter_cloudprovider_instance_termination_failures_total", &labels));
}
