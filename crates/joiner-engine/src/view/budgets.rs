//! Says how many of a pool's nodes may be disrupted now. `objects::budgets` reads the budgets, and this module counts
//! the nodes against them.

use joiner_api::{DisruptionReason, NodeClaim, NodePool};
use joiner_model::Node;

use crate::objects::budgets::allowance;
use crate::view::View;

pub const REASONS: [DisruptionReason; 4] =
    [DisruptionReason::Underutilized, DisruptionReason::Empty, DisruptionReason::Drifted, DisruptionReason::Unhealthy];

#[derive(Clone, Copy, Hash)]
pub struct BudgetStatus {
    /// How many nodes the percentages refer to.
    pub size: usize,
    /// How many nodes are leaving, rebooting or not ready.
    pub in_use: usize,
    /// How many of those are leaving or rebooting.
    disrupted: usize,
    /// How many may be in use, for each of the [`REASONS`].
    allowances: [usize; 4],
    /// How many more drifted nodes the wave of a staged rollout may replace, while that has room.
    left_of_wave: Option<usize>,
}

impl BudgetStatus {
    pub fn allowance(&self, reason: DisruptionReason) -> usize {
        self.allowances[reason as usize]
    }

    /// Nodes that are merely not ready do not count against repair, which is what removes them.
    pub fn in_use_for(&self, reason: DisruptionReason) -> usize {
        if reason == DisruptionReason::Unhealthy { self.disrupted } else { self.in_use }
    }

    pub fn available(&self, reason: DisruptionReason) -> usize {
        let left_of_wave = self.left_of_wave.filter(|_| reason == DisruptionReason::Drifted);
        self.allowance(reason).saturating_sub(self.in_use_for(reason)).min(left_of_wave.unwrap_or(usize::MAX))
    }

    /// Counts a node whose disruption begins. One that is not ready is in use already.
    pub fn take(&mut self, node: &Node) {
        self.in_use += usize::from(node.ready);
        self.disrupted += 1;
        self.left_of_wave = self.left_of_wave.map(|left| left.saturating_sub(1));
    }
}

impl View<'_> {
    pub fn budget_status(&self, pool: &NodePool) -> BudgetStatus {
        let claims = self
            .cluster
            .claims_in(&pool.metadata.name)
            .filter(|claim| claim.is_initialized() || self.is_overdue(claim))
            .filter(|claim| !claim.status.conditions.is_true("InstanceTerminating"));
        let nodes: Vec<_> = claims.filter_map(|claim| Some((claim, self.cluster.node_of(claim)?))).collect();
        let is_disrupted = |claim: &NodeClaim, node: &Node| self.is_about_to_leave(node) || self.is_rebooting(claim);
        BudgetStatus {
            size: nodes.len(),
            left_of_wave: self.left_of_wave(&pool.metadata.name),
            in_use: nodes.iter().filter(|(claim, node)| !node.ready || is_disrupted(claim, node)).count(),
            disrupted: nodes.iter().filter(|(claim, node)| is_disrupted(claim, node)).count(),
            allowances: REASONS.map(|reason| allowance(pool, reason, nodes.len(), self.now).unwrap_or(0)),
        }
    }

    /// How many more of the pool's nodes may go, for each reason but repair.
    pub fn available_disruptions(&self, pool: &NodePool) -> [(DisruptionReason, usize); 3] {
        let budget = self.budget_status(pool);
        [DisruptionReason::Underutilized, DisruptionReason::Empty, DisruptionReason::Drifted]
            .map(|reason| (reason, budget.available(reason).min(budget.size)))
    }
}
