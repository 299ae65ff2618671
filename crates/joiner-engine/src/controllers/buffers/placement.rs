//! Runs the pass that finds room for all buffers' units, and drafts claims for those that have none. The parent module
//! writes its verdicts to the buffers' status.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use joiner_model::{Key, Placement, Plan, PlannedNode, Pod, Snapshot};

use crate::actions::drafts::{charge_launch_to_move, draft_claim};
use crate::objects::pods::spreads_widely;
use crate::outbox::Outbox;
use crate::outbox::pending::SolverPending;
use crate::outbox::queue::Task;
use crate::protocol::{Answer, Question};
use crate::report::Report;
use crate::state::State;
use crate::state::in_flight::buffers::{UnitPlacements, UnitVerdict, buffer_of};
use crate::time::seconds;
use crate::view::View;
use crate::view::snapshot::PlanEpoch;

const WAIT_FOR_DOUBTFUL_LAUNCH: Duration = seconds(30);

pub fn place_units(view: View, out: &mut Outbox) {
    let Some(due) = out.next_unit_pass() else { return };
    if out.wait_until(due, Task::PlaceUnits) {
        return;
    }
    // Real pods go first, but a batch that never closes must not starve the buffers.
    let awaits_batch = out.is_batch_open() && view.now <= due + 2 * view.settings.batch_max;
    // A hard spread would count on that launch, and its nodes in the other zones would be of no use if it failed.
    let awaits_launch = view.now <= due + WAIT_FOR_DOUBTFUL_LAUNCH
        && view.in_flight.buffers.units().any(|unit| spreads_widely(unit))
        && view.is_trying_doubtful_zone();
    if view.in_flight.passes.running().is_some() || awaits_batch || awaits_launch || view.classes_are_loading() {
        return out.enqueue_after(seconds(1) / 2, Task::PlaceUnits);
    }
    out.note_unit_pass();
    let pending =
        SolverPending::Buffers { epoch: view.plan_epoch(), units: view.in_flight.buffers.units().cloned().collect() };
    out.ask_solver(Question::Schedule(Arc::new(view.unit_snapshot()), view.settings.solver), pending);
}

/// The `epoch` and the `units` are those that the plan was made for.
pub fn on_plan(epoch: &PlanEpoch, units: &[Arc<Pod>], answer: Answer, state: &mut State, out: &mut Outbox) {
    let is_current = state.view().plan_epoch() == *epoch && state.in_flight.buffers.units().eq(units);
    match answer {
        Answer::Plan(snapshot, plan) if is_current => commit_units(&snapshot, &plan, state, out),
        _ => out.place_units_soon(state.view()),
    }
}

fn commit_units(snapshot: &Snapshot, plan: &Plan, state: &mut State, out: &mut Outbox) {
    let before = state.in_flight.buffers.take_placements();
    for host in &snapshot.hosts {
        for unit in host.pods.iter().filter(|pod| pod.is_buffer_unit()) {
            state.in_flight.buffers.place(&host.name, unit.clone());
        }
    }
    note_unused_launches(snapshot, plan, &before, state);
    let mut claims: Vec<Option<Key>> = Vec::new();
    for (node, waits) in plan.nodes.iter().zip(state.view().waits_on_failing_zone(snapshot, &plan.nodes)) {
        claims.push(if waits { None } else { draft_for_units(snapshot, node, state, out) });
    }
    let drafted = claims.iter().flatten().count();
    if drafted > 0 {
        out.emit(
            Report::info("launching for buffers").detail(format!("{drafted} node(s), {:.4} USD an hour", plan.price())),
        );
    }
    let shortages = record_placements(snapshot, plan, &claims, state);
    let was_unsettled = state.view().buffers_are_unsettled();
    record_verdicts(shortages, state, out);
    if was_unsettled || before != *state.in_flight.buffers.placements() {
        out.cluster_changed(state.view());
    }
}

/// Counts a launch against a buffer if its unit needs a new node again, though no pod has taken its room.
fn note_unused_launches(snapshot: &Snapshot, plan: &Plan, before: &UnitPlacements, state: &mut State) {
    let needs_node: BTreeSet<&Key> =
        plan.nodes.iter().flat_map(|node| &node.pods).map(|unit| &snapshot.pods[*unit].key).collect();
    for (host, units) in before {
        let view = state.view();
        let Some(claim) = view.claim_of_host(host).filter(|claim| claim.is_launched() && view.is_staying(claim)) else {
            continue;
        };
        if view.cluster.node_of(claim).is_some_and(|node| view.cluster.has_workload_on(&node.metadata.name)) {
            continue;
        }
        let launched = claim.metadata.created();
        for unit in units.iter().filter(|unit| needs_node.contains(&unit.key)) {
            if let Some(buffer) = state.in_flight.buffers.get_mut(&buffer_of(unit)) {
                buffer.note_unused_launch(state.now, launched);
            }
        }
    }
}

/// No claim is drafted if all of the node's units belong to buffers that must wait.
fn draft_for_units(snapshot: &Snapshot, node: &PlannedNode, state: &mut State, out: &mut Outbox) -> Option<Key> {
    let units = || node.pods.iter().map(|unit| &snapshot.pods[*unit]);
    if units().all(|unit| state.in_flight.buffers.paused_until(unit, state.now).is_some()) {
        return None;
    }
    charge_launch_to_move(units(), node.price, state, out);
    draft_claim(snapshot, node, "provisioned", state, out)
}

/// Returns the buffers that lack room now, each with a message.
fn record_placements(
    snapshot: &Snapshot,
    plan: &Plan,
    claims: &[Option<Key>],
    state: &mut State,
) -> BTreeMap<Key, String> {
    let buffers = &mut state.in_flight.buffers;
    let mut shortages = BTreeMap::new();
    for (unit, placement) in snapshot.pods.iter().zip(&plan.placements) {
        match *placement {
            Placement::Host(host) => buffers.place(&snapshot.hosts[host].name, unit.clone()),
            Placement::New(node) => {
                if let Some(claim) = &claims[node] {
                    buffers.place(claim.name(), unit.clone());
                }
                let message = match buffers.paused_until(unit, state.now) {
                    Some(until) => {
                        format!("the last nodes launched for it were of no use, so no more are before {until}")
                    }
                    None => "nodes are being launched for it".into(),
                };
                shortages.entry(buffer_of(unit)).or_insert(message);
            }
            Placement::Refused(why) => {
                shortages.insert(buffer_of(unit), format!("a unit gets no node: {}", plan.refusals[why]));
            }
        }
    }
    shortages
}

fn record_verdicts(mut shortages: BTreeMap<Key, String>, state: &mut State, out: &mut Outbox) {
    for (key, known) in state.in_flight.buffers.iter_mut() {
        let needs_no_workload =
            state.cluster.buffers().get(key).is_some_and(|buffer| buffer.spec.scalable_ref.is_none());
        if needs_no_workload || !known.awaits_first_read() {
            known.set_verdict(shortages.remove(key).map_or(UnitVerdict::Fit, UnitVerdict::NeedCapacity));
        }
        out.enqueue(Task::Buffer(key.clone()));
    }
}
