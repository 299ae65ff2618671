//! Node repair: a node that has been unhealthy for too long is forced out, unless so many are that the fault may lie
//! elsewhere.

use std::time::Duration;

use joiner_api::{NodeClaim, Status, Time, keys};
use joiner_model::{Kind, Node};

use crate::agenda::{Task, minutes};
use crate::report::{claim_label, count, count_disruption};
use crate::{Engine, Report};

#[derive(Clone, Debug, PartialEq)]
pub struct RepairPolicy {
    /// A node condition, its unhealthy status, and for how long that is tolerated.
    pub tolerations: Vec<(String, Status, Duration)>,
    /// With more than this percentage of a pool's nodes unhealthy, none is repaired.
    pub threshold: usize,
    /// How long pods get to leave by the usual rules.
    pub grace: Duration,
}

impl RepairPolicy {
    /// The condition that makes the node due for repair first, and when.
    pub fn due(&self, node: &Node) -> Option<(Time, &str)> {
        let lapsing = self.tolerations.iter().filter_map(|(kind, status, span)| {
            let found = node.conditions.get(kind).filter(|found| found.status == *status)?;
            Some((found.last_transition_time + *span, kind.as_str()))
        });
        lapsing.min()
    }
}

fn snake_case(name: &str) -> String {
    let letters = name
        .char_indices()
        .flat_map(|(at, c)| [(at > 0 && c.is_uppercase()).then_some('_'), Some(c.to_ascii_lowercase())]);
    letters.flatten().collect()
}

impl Engine {
    /// Why a node that is due for repair stays.
    pub(crate) fn repair_blocker(&self, policy: &RepairPolicy, claim: &NodeClaim) -> Option<String> {
        let is_peer = |node: &&std::sync::Arc<Node>| {
            claim.pool().is_empty() || node.metadata.label(keys::POOL) == Some(claim.pool())
        };
        let peers = || self.cluster.nodes.values().filter(is_peer);
        let (all, unhealthy) = (peers().count(), peers().filter(|node| policy.due(node).is_some()).count());
        if self.is_paused() {
            Some(crate::Blocker::Paused.to_string())
        } else if let Some(doubt) = self.doubt_about(claim) {
            Some(doubt.to_string())
        } else if self.is_shifted(claim) {
            Some(crate::Blocker::ZonalShift.to_string())
        } else {
            (unhealthy > (all * policy.threshold).div_ceil(100))
                .then(|| format!("{unhealthy} of {all} nodes are unhealthy, which is over {}%", policy.threshold))
        }
    }

    /// The deadline is set only once the claim is being deleted. Left on one whose node recovers, it would force a later,
    /// ordinary drain.
    pub(crate) fn repair(&mut self, node: &Node, claim: &NodeClaim) {
        let Some((due, condition)) = self.settings.repair.as_ref().and_then(|policy| policy.due(node)) else { return };
        let (condition, task) = (condition.to_owned(), Task::Node((&node.metadata).into()));
        let Some(policy) = self.settings.repair.clone().filter(|_| self.is_due(due, task.clone())) else { return };
        let deadline = claim.metadata.deletion_timestamp.map(|deleted| deleted.max(due) + policy.grace);
        if deadline.is_some() && crate::termination::deadline(claim).is_some_and(|set| Some(set) <= deadline) {
            return;
        }
        if let Some(blocker) = self.repair_blocker(&policy, claim) {
            let report = Report::error("unhealthy node must wait").about(Kind::Node, &node.metadata);
            self.remind(report.event("NodeRepairBlocked").detail(blocker));
            self.agenda.at(self.now + minutes(1), task);
        } else if let Some(deadline) = deadline {
            let mut next = claim.clone();
            next.metadata.annotations.insert(keys::TERMINATION_DEADLINE.into(), deadline.to_string());
            self.save_claim(claim, &next, Vec::new());
        } else {
            let report = Report::error("deleting unhealthy nodeclaim").event("NodeRepair");
            let labels = [
                ("condition", &*snake_case(&condition)),
                ("nodepool", claim.pool()),
                ("capacity_type", claim_label(claim, keys::CAPACITY_TYPE)),
                ("image_id", &claim.status.image_id),
            ];
            let news = vec![
                self.about_node_of(
                    claim,
                    report.detail(format!("its node's condition {condition} has been unhealthy for too long")),
                )
                .into(),
                count("karpenter_nodeclaims_unhealthy_disrupted_total", &labels),
                count_disruption(claim, "unhealthy"),
            ];
            self.delete(Kind::NodeClaim, &claim.metadata, news);
        }
    }
}
