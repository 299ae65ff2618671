//! Says which nodes are unhealthy, how each is to be repaired, and what keeps it from that. `controllers::repair`,
//! disruption and the preview ask it.

use std::sync::Arc;

use joiner_api::{DisruptionReason, KarpenterVersion, NodeClaim, NodePool, keys};
use joiner_model::{Node, Pod, Surge};

use crate::blocker::Blocker;
use crate::objects::budgets::{blocking_budget, pool_problem};
use crate::objects::reboots::{MAX_REBOOTS, REBOOTING, last_reboot_ended, recent_reboots};
use crate::settings::repair::{Fault, RepairMethod, RepairPolicy};
use crate::view::View;
use crate::view::candidates::Eligible;

fn has_budget_for_repair(pool: &NodePool) -> bool {
    let mut reasons = pool.spec.disruption.budgets.iter().flat_map(|budget| budget.reasons.iter().flatten());
    reasons.any(|reason| *reason == DisruptionReason::Unhealthy)
}

impl View<'_> {
    /// Where Karpenter 1.14's defaults apply, repair stays as it was until something asks for what only 1.15 has.
    pub fn repair_method(&self, claim: &NodeClaim) -> RepairMethod {
        let (settings, policy) = (self.settings, self.settings.repair.as_ref());
        let asks_for_more = || {
            policy.is_some_and(|policy| policy.may_reboot)
                || settings.terminates_first_for.contains(&DisruptionReason::Unhealthy)
                || self.cluster.pool_of(claim).is_some_and(|pool| has_budget_for_repair(pool))
        };
        let by_default = || settings.karpenter_version == KarpenterVersion::V1_14 && !asks_for_more();
        if policy.and_then(|policy| policy.is_legacy).unwrap_or_else(by_default) {
            RepairMethod::Legacy
        } else {
            RepairMethod::Voluntary
        }
    }

    /// Whether repair is on, and the node has a fault, tolerated or not.
    pub fn is_unhealthy(&self, node: &Node) -> bool {
        self.settings.repair.as_ref().is_some_and(|policy| policy.is_unhealthy(node))
    }

    /// The fault that decides what becomes of the node. Of those that are due, one that needs a new node comes first.
    pub fn fault_of(&self, claim: &NodeClaim, node: &Node) -> Option<Fault> {
        let mut faults = self.settings.repair.as_ref()?.faults(node, self.repair_method(claim));
        // An agent may be slow to clear a condition after a reboot.
        for fault in &mut faults {
            fault.since = fault.since.max(last_reboot_ended(claim).unwrap_or_default());
        }
        faults.into_iter().min_by_key(|fault| (fault.due().max(self.now), fault.is_cleared_by_reboot, fault.due()))
    }

    pub fn is_rebooted_for(&self, claim: &NodeClaim, fault: &Fault) -> bool {
        self.settings.repair.as_ref().is_some_and(|policy| policy.may_reboot)
            && fault.is_cleared_by_reboot
            && recent_reboots(claim, self.now).len() < MAX_REBOOTS
            && !self.has_surging_pod(claim)
    }

    /// Such a pod must have its successor first, which only the drain of a replaced node sees to.
    fn has_surging_pod(&self, claim: &NodeClaim) -> bool {
        self.cluster.pods_on(&claim.status.node_name).any(|pod| pod.surge != Surge::Off)
    }

    /// Why a reboot that has been asked for must not go on. The watch may have been late to show a pod.
    pub fn reboot_blocker(&self, claim: &NodeClaim) -> Option<String> {
        self.own_repair_blocker(claim)
            .or_else(|| self.has_surging_pod(claim).then(|| "one of its pods asks for surge".into()))
    }

    pub fn is_rebooting(&self, claim: &NodeClaim) -> bool {
        claim.status.conditions.is_true(REBOOTING) || self.in_flight.reboots.request_for(&claim.metadata.name).is_some()
    }

    /// Whether the claim's node is being replaced or rebooted for its health, by this process or an earlier one.
    pub fn is_being_repaired(&self, claim: &NodeClaim) -> bool {
        let unhealthy = DisruptionReason::Unhealthy;
        self.in_flight.removals.of(&claim.metadata.name).is_some_and(|removal| removal.reason == unhealthy)
            || claim.status.conditions.get("DisruptionReason").is_some_and(|shown| shown.reason == unhealthy.as_str())
            || self.is_rebooting(claim)
    }

    /// Why a node that is due for repair stays.
    pub fn repair_blocker(&self, policy: &RepairPolicy, claim: &NodeClaim) -> Option<String> {
        self.own_repair_blocker(claim).or_else(|| self.widespread_fault(policy, claim.pool())).or_else(|| {
            match (self.repair_method(claim), self.cluster.pool_of(claim)) {
                (RepairMethod::Legacy, _) => None,
                (RepairMethod::Voluntary, None) => Some(Blocker::NoPool(claim.pool().into()).to_string()),
                (RepairMethod::Voluntary, Some(pool)) => pool_problem(pool, self.now)
                    .map(Blocker::BadSettings)
                    .or_else(|| blocking_budget(pool, DisruptionReason::Unhealthy, self.now))
                    .map(|blocker| blocker.to_string()),
            }
        })
    }

    /// What keeps this one node from any repair, however its pool stands.
    pub fn own_repair_blocker(&self, claim: &NodeClaim) -> Option<String> {
        let node = self.cluster.node_of(claim).map(|node| &node.metadata);
        // Whoever mistyped the value still wanted the node kept.
        let mut values =
            node.into_iter().chain([&claim.metadata]).filter_map(|meta| meta.annotation(keys::DO_NOT_REPAIR));
        if values.any(|value| value != "false") {
            Some(format!("it has the annotation {}", keys::DO_NOT_REPAIR))
        } else if self.is_paused() {
            Some(Blocker::Paused.to_string())
        } else if let Some(doubt) = self.doubt_about(claim) {
            Some(doubt.to_string())
        } else if self.is_unwritable(claim) {
            Some(Blocker::Unwritable.to_string())
        } else {
            self.is_shifted(claim).then(|| Blocker::ZonalShift.to_string())
        }
    }

    /// Says so if too many nodes are unhealthy for the fault to lie with them. With no pool, all nodes count.
    fn widespread_fault(&self, policy: &RepairPolicy, pool: &str) -> Option<String> {
        let is_peer = |node: &&Arc<Node>| pool.is_empty() || node.metadata.label(keys::POOL) == Some(pool);
        let peers = || self.cluster.nodes().values().filter(is_peer);
        let (all, unhealthy) = (peers().count(), peers().filter(|node| policy.is_unhealthy(node)).count());
        (unhealthy > (all * policy.threshold).div_ceil(100))
            .then(|| format!("{unhealthy} of {all} nodes are unhealthy, which is over {}%", policy.threshold))
    }

    /// The pool's nodes that disruption may repair now, budgets aside, with the longest overdue first.
    pub fn nodes_to_repair(&self, pool: &NodePool) -> Vec<(Eligible, Fault)> {
        let Some(policy) = &self.settings.repair else { return Vec::new() };
        let name = &pool.metadata.name;
        let mut due: Vec<_> = self.cluster.claims_in(name).filter_map(|claim| self.repairable(claim)).collect();
        if due.is_empty() || self.widespread_fault(policy, name).is_some() {
            return Vec::new();
        }
        due.sort_by_key(|(node, _)| node.since);
        due
    }

    /// Neither `do-not-disrupt` nor a PodDisruptionBudget keeps such a node, since its drain has a deadline.
    fn repairable(&self, claim: &Arc<NodeClaim>) -> Option<(Eligible, Fault)> {
        let fault = self.fault_of(claim, self.cluster.node_of(claim)?).filter(|fault| fault.due() <= self.now)?;
        let node = self.settled_node(claim).ok()?;
        let is_backing_off = self.in_flight.backoffs.of_claim(&(&claim.metadata).into(), self.now).is_some();
        if self.repair_method(claim) == RepairMethod::Legacy
            || is_backing_off
            || self.own_repair_blocker(claim).is_some()
        {
            return None;
        }
        let running = self.cluster.pods_on(&node.metadata.name).filter(|pod| pod.is_reschedulable());
        let pods: Vec<Arc<Pod>> = running.chain(self.units_on(claim)).cloned().collect();
        Some((
            Eligible { claim: claim.clone(), node, reason: DisruptionReason::Unhealthy, pods, since: fault.due() },
            fault,
        ))
    }
}
