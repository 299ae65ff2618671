//! Forces out a node that has been unhealthy for too long, unless so many are that the fault may lie elsewhere.
//! `view::repair` says what keeps a node, and the termination controller drains it.

use joiner_api::{NodeClaim, keys};
use joiner_model::{Key, Kind};

use crate::objects::claims::termination_deadline;
use crate::outbox::Outbox;
use crate::outbox::queue::Task;
use crate::report::{Report, claim_label, count, count_disruption};
use crate::time::minutes;
use crate::view::View;

pub fn reconcile(key: &Key, view: View, out: &mut Outbox) {
    let (Some(policy), Some(node)) = (&view.settings.repair, view.cluster.nodes().get(key)) else { return };
    let (Some(claim), Some((due, condition))) = (view.cluster.claim_of(node), policy.due(node)) else { return };
    if out.wait_until(due, Task::node(node)) {
        return;
    }
    // The deadline is set only once the claim is being deleted. Left on a claim whose node recovers, it would force a
    // later, ordinary drain.
    let deadline = claim.metadata.deletion_timestamp.map(|deleted| deleted.max(due) + policy.grace);
    if deadline.zip(termination_deadline(claim)).is_some_and(|(wanted, set)| set <= wanted) {
        return;
    }
    if let Some(blocker) = view.repair_blocker(policy, claim) {
        out.report_throttled(
            Report::error("unhealthy node must wait").about_node(node).event("NodeRepairBlocked").detail(blocker),
        );
        out.enqueue_after(minutes(1), Task::node(node));
    } else if let Some(deadline) = deadline {
        let mut next = NodeClaim::clone(claim);
        next.metadata.annotations.insert(keys::TERMINATION_DEADLINE.into(), deadline.to_string());
        out.save_claim(claim, &next, Vec::new());
    } else {
        delete_unhealthy(claim, condition, view, out);
    }
}

fn delete_unhealthy(claim: &NodeClaim, condition: &str, view: View, out: &mut Outbox) {
    let detail = format!("its node's condition {condition} has been unhealthy for too long");
    let report = Report::error("deleting unhealthy nodeclaim").event("NodeRepair").detail(detail);
    let labels = [
        ("condition", &*snake_case(condition)),
        ("nodepool", claim.pool()),
        ("capacity_type", claim_label(claim, keys::CAPACITY_TYPE)),
        ("image_id", &claim.status.image_id),
    ];
    let on_success = vec![
        view.about_claim_and_node(claim, report).into(),
        count("karpenter_nodeclaims_unhealthy_disrupted_total", &labels),
        count_disruption(claim, "unhealthy"),
    ];
    out.delete(Kind::NodeClaim, &claim.metadata, on_success);
}

fn snake_case(name: &str) -> String {
    let mut snake = String::new();
    for letter in name.chars() {
        if letter.is_uppercase() && !snake.is_empty() {
            snake.push('_');
        }
        snake.push(letter.to_ascii_lowercase());
    }
    snake
}
