//! Watches each node's health. It forces an unhealthy node out under legacy repair, and otherwise leaves it to
//! disruption. Either way it gives the drain its deadline. `view::repair` says what keeps a node.

use std::time::Duration;

use joiner_api::{NodeClaim, Time, keys};
use joiner_model::{Key, Kind, Node};

use crate::objects::claims::termination_deadline;
use crate::outbox::Outbox;
use crate::outbox::queue::Task;
use crate::report::Report;
use crate::settings::repair::{Fault, RepairMethod, USUAL_GRACE};
use crate::time::minutes;
use crate::view::View;
use crate::view::gauges::disruptions::count_unhealthy;

pub fn reconcile(key: &Key, view: View, out: &mut Outbox) {
    let (Some(policy), Some(node)) = (&view.settings.repair, view.cluster.nodes().get(key)) else { return };
    let Some(claim) = view.cluster.claim_of(node) else { return };
    let fault = view.fault_of(claim, node);
    // A deadline is set only once the claim is being deleted. Left on a claim whose node recovers, it would force a
    // later, ordinary drain.
    let deleted = claim.metadata.deletion_timestamp;
    if view.is_being_repaired(claim) {
        let grace = fault.map_or(policy.grace.unwrap_or(USUAL_GRACE), |fault| fault.grace);
        let grace = grace.min(claim.termination_grace_period().unwrap_or(Duration::MAX));
        if let Some(deleted) = deleted {
            bring_deadline_forward(claim, deleted + grace, out);
        }
        return;
    }
    let Some(fault) = fault.filter(|fault| !out.wait_until(fault.due(), Task::node(node))) else { return };
    let method = view.repair_method(claim);
    let deadline = deleted.map(|deleted| deleted.max(fault.due()) + fault.grace);
    if deadline.is_some_and(|deadline| has_deadline_by(claim, deadline)) {
        return;
    }
    match (view.repair_blocker(policy, claim), deadline) {
        (Some(blocker), _) => report_blocked(node, claim, blocker, view, out),
        (None, Some(deadline)) => bring_deadline_forward(claim, deadline, out),
        (None, None) if method == RepairMethod::Legacy => delete_unhealthy(claim, &fault, view, out),
        (None, None) => out.cluster_changed(view),
    }
}

fn has_deadline_by(claim: &NodeClaim, deadline: Time) -> bool {
    termination_deadline(claim).is_some_and(|set| set <= deadline)
}

fn bring_deadline_forward(claim: &NodeClaim, deadline: Time, out: &mut Outbox) {
    if !has_deadline_by(claim, deadline) {
        let mut next = claim.clone();
        next.metadata.annotations.insert(keys::TERMINATION_DEADLINE.into(), deadline.to_string());
        out.save_claim(claim, &next, Vec::new());
    }
}

fn report_blocked(node: &Node, claim: &NodeClaim, blocker: String, view: View, out: &mut Outbox) {
    let report = Report::error("unhealthy node must wait").event("NodeRepairBlocked").detail(blocker);
    out.report_throttled(view.about_claim_and_node(claim, report));
    out.enqueue_after(minutes(1), Task::node(node));
}

fn delete_unhealthy(claim: &NodeClaim, fault: &Fault, view: View, out: &mut Outbox) {
    let detail = format!("its node's condition {} has been unhealthy for too long", fault.condition);
    let report = Report::error("deleting unhealthy nodeclaim").event("NodeRepair").detail(detail);
    let mut on_success =
        vec![view.about_claim_and_node(claim, report).into(), count_unhealthy(claim, &fault.condition)];
    on_success.extend(view.count_disruption(claim, "unhealthy"));
    out.delete(Kind::NodeClaim, &claim.metadata, on_success);
}
