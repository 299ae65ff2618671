//! Pending pods become claims. When the batch closes, a *pass* sends a snapshot to the solver, and `commit` turns the
//! plan into drafts and assignments. In shadow mode, `shadow` only reports the plan.

mod commit;
mod shadow;

use std::sync::Arc;
use std::time::Duration;

use joiner_api::Time;
use joiner_solver::Options;

use self::commit::{commit_plan, is_plan_current};
use self::shadow::ShadowProvisioning;
use crate::actions::assignments::{select_pods_to_place, withdraw_void_assignments};
use crate::outbox::Outbox;
use crate::outbox::pending::SolverPending;
use crate::outbox::queue::Task;
use crate::protocol::{Answer, Question};
use crate::report::{Report, timing};
use crate::state::State;
use crate::time::seconds;
use crate::view::snapshot::PlanEpoch;

/// How often pods that are still waiting are looked at again.
const REPEAT: Duration = seconds(10);

/// Answers that are on their way would change the plan, but they may hold it up only for this long.
const WAIT_FOR_CLASSES: Duration = seconds(30);
const WAIT_FOR_LAUNCHES: Duration = seconds(2);
const WAIT_FOR_BOOKINGS: Duration = seconds(5);

#[derive(Default)]
pub struct ProvisioningController {
    shadow: ShadowProvisioning,
}

impl ProvisioningController {
    pub fn reconcile(&mut self, state: &mut State, out: &mut Outbox) {
        let view = state.view();
        let Some(due) = out.next_pass().filter(|_| view.in_flight.passes.running().is_none()) else { return };
        if out.wait_until(due, Task::Provision) {
            return;
        }
        let awaits_classes = view.classes_are_loading() && view.now < due + WAIT_FOR_CLASSES;
        let awaits_launches = view.in_flight.launches.is_imminent() && view.now < due + WAIT_FOR_LAUNCHES;
        let awaits_bookings = view.bookings_are_unsettled() && view.now < due + WAIT_FOR_BOOKINGS;
        if awaits_classes || awaits_launches || awaits_bookings {
            return out.enqueue_after(seconds(1) / 4, Task::Provision);
        }
        out.note_pass();
        if state.settings.is_shadow {
            self.shadow.begin_pass(state, out);
        } else {
            begin_pass(state, out);
        }
    }

    pub fn on_shadow_plan(&mut self, answer: Answer, state: &mut State, out: &mut Outbox) {
        state.in_flight.passes.end();
        out.enqueue(Task::Provision);
        if let Answer::Plan(snapshot, plan) = answer {
            self.shadow.report_plan(&snapshot, &plan, out);
        }
    }
}

fn begin_pass(state: &mut State, out: &mut Outbox) {
    withdraw_void_assignments(state);
    let waiting = state.view().waiting_pods();
    if !waiting.is_empty() {
        out.provision_within(REPEAT);
    }
    let pods = select_pods_to_place(waiting, state, out);
    if pods.is_empty() {
        return state.in_flight.passes.note_idle_pass();
    }
    let mut snapshot = state.view().snapshot(pods);
    state.view().expect_pods(&mut snapshot);
    for pool in snapshot.pools.iter().filter(|pool| pool.available.is_clear()) {
        rest_if_all_denied(&pool.name, state, out);
    }
    state.view().discount_failing_zones(&mut snapshot);
    snapshot.may_defer_nodes = state.view().may_defer_nodes(&snapshot);
    state.in_flight.passes.begin(snapshot.pods.len(), state.now);
    let options =
        Options { is_steered: state.in_flight.nominations.can_nominate(snapshot.pods.len()), ..state.settings.solver };
    let pending = SolverPending::Provisioning { epoch: state.view().plan_epoch(), began: state.now };
    out.ask_solver(Question::Schedule(Arc::new(snapshot), options), pending);
}

/// This is for a pool that has no offering left.
fn rest_if_all_denied(pool: &str, state: &mut State, out: &mut Outbox) {
    let exclusions = &mut state.supply.pool_mut(pool).exclusions;
    if !exclusions.is_all_denied() {
        return;
    }
    let message = exclusions.rest_after_blanket_denial(state.now);
    if let Some(pool) = state.cluster.pool_named(pool) {
        out.emit(Report::error("not authorised to launch").about_pool(pool).event("Unauthorized").detail(message));
    }
    out.exclusions_changed(pool);
}

pub fn on_plan(epoch: &PlanEpoch, began: Time, answer: Answer, state: &mut State, out: &mut Outbox) {
    state.in_flight.passes.end();
    out.enqueue(Task::Provision);
    let took = state.now.since(began);
    out.emit(timing("karpenter_scheduler_scheduling_duration_seconds", &[("controller", "provisioner")], took));
    let Answer::Plan(snapshot, plan) = answer else {
        let report = Report::error("a scheduling pass failed");
        return out.report_throttled(report.detail("this is a bug in Joiner; the pass will be repeated"));
    };
    if is_plan_current(&snapshot, &plan, epoch, state.view()) {
        commit_plan(&snapshot, &plan, took, state, out);
    } else {
        out.provision_at_once();
    }
}
