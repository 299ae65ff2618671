//! Says how many of a pool's nodes may be disrupted now. `objects::budgets` reads the budgets, and this module counts
//! the nodes against them.

use joiner_api::{DisruptionReason, NodePool};

use crate::objects::budgets::allowance;
use crate::view::View;

pub const REASONS: [DisruptionReason; 3] =
    [DisruptionReason::Underutilized, DisruptionReason::Empty, DisruptionReason::Drifted];

#[derive(Clone, Copy, Hash)]
pub struct BudgetStatus {
    /// How many nodes the percentages refer to.
    pub size: usize,
    /// How many nodes are leaving or not ready.
    pub in_use: usize,
    /// How many may be in use, for each of the [`REASONS`].
    allowances: [usize; 3],
}

impl BudgetStatus {
    pub fn allowance(&self, reason: DisruptionReason) -> usize {
        self.allowances[reason as usize]
    }

    pub fn available(&self, reason: DisruptionReason) -> usize {
        self.allowance(reason).saturating_sub(self.in_use)
    }
}

impl View<'_> {
    pub fn budget_status(&self, pool: &NodePool) -> BudgetStatus {
        let claims = self
            .cluster
            .claims_in(&pool.metadata.name)
            .filter(|claim| claim.is_initialized() || self.is_overdue(claim))
            .filter(|claim| !claim.status.conditions.is_true("InstanceTerminating"));
        let nodes: Vec<_> = claims.filter_map(|claim| self.cluster.node_of(claim)).collect();
        let in_use = nodes.iter().filter(|node| !node.ready || self.is_leaving(node)).count();
        BudgetStatus {
            size: nodes.len(),
            in_use,
            allowances: REASONS.map(|reason| allowance(pool, reason, nodes.len(), self.now).unwrap_or(0)),
        }
    }

    /// How many more of the pool's nodes may go, for each reason.
    pub fn available_disruptions(&self, pool: &NodePool) -> [(DisruptionReason, usize); 3] {
        let budget = self.budget_status(pool);
        REASONS.map(|reason| (reason, budget.available(reason).min(budget.size)))
    }
}
