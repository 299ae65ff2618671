//! Checks that a plan still holds, and turns it into drafts, assignments and reports.

use std::sync::Arc;
use std::time::Duration;

use joiner_api::{Operator, Requirement, keys};
use joiner_model::{Key, Obstacle, Placement, Plan, Pod, Refusal, Snapshot};

use crate::actions::assignments::{assign_pod, group_claims};
use crate::actions::drafts::{charge_launch_to_move, draft_claim};
use crate::actions::timings::time_decision;
use crate::objects::pods::spreads_widely;
use crate::outbox::Outbox;
use crate::report::{Report, some_of};
use crate::state::State;
use crate::state::cluster::Cluster;
use crate::state::in_flight::passes::PassSummary;
use crate::time::seconds;
use crate::view::View;
use crate::view::snapshot::PlanEpoch;

/// A plan is made again if more than one in so many of the pods for its new nodes no longer wait.
const TOLERATED_ONE_IN: usize = 20;

fn pods_for_new_nodes<'a>(snapshot: &'a Snapshot, plan: &'a Plan) -> impl Iterator<Item = &'a Arc<Pod>> {
    plan.nodes.iter().flat_map(|node| &node.pods).map(|pod| &snapshot.pods[*pod])
}

fn still_waits(pod: &Pod, cluster: &Cluster) -> bool {
    cluster.pods().get(&pod.key).is_some_and(|now| now.uid == pod.uid && now.node == pod.node && now.is_reschedulable())
}

pub fn is_plan_current(snapshot: &Snapshot, plan: &Plan, epoch: &PlanEpoch, view: View) -> bool {
    let settled = pods_for_new_nodes(snapshot, plan).filter(|pod| !still_waits(pod, view.cluster)).count();
    view.plan_epoch() == *epoch && settled * TOLERATED_ONE_IN <= pods_for_new_nodes(snapshot, plan).count()
}

pub fn commit_plan(snapshot: &Snapshot, plan: &Plan, took: Duration, state: &mut State, out: &mut Outbox) {
    state.in_flight.passes.note_plan(summarize(plan), state.now);
    for (pod, placement) in snapshot.pods.iter().zip(&plan.placements) {
        time_decision(pod, !matches!(placement, Placement::Refused(_)), state, out);
        match *placement {
            Placement::Host(host) if still_waits(pod, &state.cluster) => {
                expect_on_host(pod, &snapshot.hosts[host].name, state, out)
            }
            Placement::Refused(refusal) => report_refusal(pod, &plan.refusals[refusal], state.view(), out),
            _ => {}
        }
    }
    if plan.nodes.is_empty() {
        return;
    }
    report_plan(snapshot, plan, took, out);
    let mut claims = Vec::new();
    let waits = state.view().waits_on_failing_zone(snapshot, &plan.nodes);
    for (node, _) in plan.nodes.iter().zip(waits).filter(|(_, waits)| !waits) {
        let Some(claim) = draft_claim(snapshot, node, "provisioned", state, out) else { continue };
        let mut pods: Vec<&Arc<Pod>> =
            node.pods.iter().map(|pod| &snapshot.pods[*pod]).filter(|pod| still_waits(pod, &state.cluster)).collect();
        if state.view().is_probe_for_spread(snapshot, node) {
            pods.retain(|pod| spreads_widely(pod));
        }
        charge_launch_to_move(pods.iter().copied(), node.price, state, out);
        for pod in pods {
            assign_pod(pod, &claim, state, out);
        }
        claims.push(claim);
    }
    group_claims(claims, state);
}

fn summarize(plan: &Plan) -> PassSummary {
    let is_at_limit = plan.refusals.iter().any(|refusal| refusal.code() == "Limit");
    let mut summary = PassSummary { is_at_limit, ..PassSummary::default() };
    for placement in &plan.placements {
        let Placement::Refused(refusal) = placement else { continue };
        match plan.refusals[*refusal] {
            Refusal::Unsupported | Refusal::Volume(..) | Refusal::LowPriority { .. } => summary.ignored += 1,
            _ => summary.unschedulable += 1,
        }
    }
    summary
}

/// A pod is assigned to a host that is still starting. An open node is only kept from disruption until the pod is
/// bound.
fn expect_on_host(pod: &Pod, host: &str, state: &mut State, out: &mut Outbox) {
    let view = state.view();
    if let Some(claim) = view.claim_of_host(host).filter(|claim| !view.is_open(claim)) {
        let claim = Key::from(&claim.metadata);
        state.in_flight.passes.outdate_plans();
        return assign_pod(pod, &claim, state, out);
    }
    // A drain may be blocked for ever, and must not keep an outdated node for that long.
    let is_drifted = view.claim_of_host(host).is_some_and(|claim| claim.status.conditions.is_true("Drifted"));
    let is_in_long_drain = view.is_in_long_drain(pod);
    if is_in_long_drain {
        state.in_flight.passes.keep_for_long_drain(host);
    }
    if !(is_drifted && is_in_long_drain) {
        state.in_flight.passes.expect_pod_on(host, state.now + (2 * state.settings.batch_max).max(seconds(20)));
    }
    if pod.node.is_some() {
        state.in_flight.passes.note_room_for(&pod.key);
    } else {
        let report = Report::debug("pod fits an existing node").about_pod(pod).event("Nominated");
        out.report_throttled(report.detail(format!("Pod should schedule on: node/{host}")));
    }
}

fn report_plan(snapshot: &Snapshot, plan: &Plan, took: Duration, out: &mut Outbox) {
    let pods = || pods_for_new_nodes(snapshot, plan);
    out.emit(
        Report::info("found provisionable pod(s)")
            .field("Pods", some_of(pods().map(|pod| &pod.key)))
            .field("duration", format!("{took:?}")),
    );
    out.emit(
        Report::info("computed new nodeclaim(s) to fit pod(s)")
            .field("nodeclaims", plan.nodes.len())
            .field("pods", pods().count())
            .field("usd-per-hour", format!("{:.4}", plan.price())),
    );
}

fn report_refusal(pod: &Pod, refusal: &Refusal, view: View, out: &mut Outbox) {
    if let Refusal::Pools(pools) = refusal {
        let without_types = pools.iter().filter(|(_, obstacle)| *obstacle == Obstacle::NoInstanceType);
        for pool in without_types.filter_map(|(name, _)| view.cluster.pool_named(name)) {
            let report = Report::error("nodepool requirements filtered out all instance types").about_pool(pool);
            out.report_throttled(report.event("NoCompatibleInstanceTypes").detail(Obstacle::NoInstanceType));
        }
    }
    if *refusal != Refusal::NoPool && !shuns_all_pools(pod) {
        let report = Report::error("could not schedule pod").about_pod(pod).event("FailedScheduling");
        out.report_throttled(report.field("reason", refusal.code()).detail(refusal));
    }
}

/// Such a pod, the controller's own for one, is not meant for any pool.
fn shuns_all_pools(pod: &Pod) -> bool {
    let shuns_pools = |test: &Requirement| test.key == keys::POOL && test.operator == Operator::DoesNotExist;
    let terms = &pod.spec.nodes.terms;
    !terms.is_empty() && terms.iter().all(|term| term.iter().any(shuns_pools))
}
