//! Says what it costs to move pods, and from which nodes a ReplicaSet that scales in should remove its pods first.

use std::sync::Arc;

use joiner_api::{DisruptionReason, NodeClaim, NodePool};
use joiner_model::{Owner, Pod};

use crate::options::pool::PoolOptions;
use crate::view::View;

/// The deletion cost that the pods of one node should have. A ReplicaSet removes the lowest first, and takes none as 0.
pub struct NodeRank<'a> {
    pub claim: &'a Arc<NodeClaim>,
    pub cost: Option<i32>,
}

/// The cost of the pods on a node that is leaving.
pub const LEAVING: i32 = i32::MIN;

/// A node that a scale-in could help to empty.
struct Prospect<'a> {
    claim: &'a Arc<NodeClaim>,
    reason: DisruptionReason,
    /// Its price for each unit of its disruption cost.
    gain: f64,
}

fn best_first(prospects: &mut [Prospect]) {
    let is_optional = |each: &Prospect| each.reason != DisruptionReason::Drifted;
    prospects.sort_by(|a, b| is_optional(a).cmp(&is_optional(b)).then(b.gain.total_cmp(&a.gain)));
}

impl<'a> View<'a> {
    /// What it costs to evict a node's pods. A pod with no priority and no annotation counts as one.
    pub fn disruption_cost<'p>(&self, pods: impl Iterator<Item = &'p Arc<Pod>>) -> f64 {
        let cost = |pod: &Arc<Pod>| {
            // While Joiner writes the deletion costs, they say nothing of what the user wants.
            let stated = pod.disruption_cost.or(pod.deletion_cost.filter(|_| !self.settings.manages_deletion_costs));
            let annotated = f64::from(stated.unwrap_or(0)) / f64::from(1 << 27);
            (1.0 + annotated + f64::from(pod.spec.priority) / f64::from(1 << 25)).clamp(0.0, 10.0)
        };
        1.0 + pods.filter(|pod| pod.is_reschedulable()).map(cost).sum::<f64>()
    }

    /// Every claim with a node, from the lowest cost to none.
    pub fn node_ranks(&self) -> Vec<NodeRank<'a>> {
        let mut prospects: Vec<Prospect> =
            self.cluster.pools().values().flat_map(|pool| self.prospects(pool)).collect();
        best_first(&mut prospects);
        let costs = (-(prospects.len() as i32)..0).zip(&prospects);
        let costs: std::collections::BTreeMap<&str, i32> =
            costs.map(|(cost, each)| (&*each.claim.metadata.name, cost)).collect();
        let rank = |claim: &'a Arc<NodeClaim>| {
            let node = self.cluster.node_of(claim)?;
            let cost = if self.is_leaving(node) { Some(LEAVING) } else { costs.get(&*claim.metadata.name).copied() };
            Some(NodeRank { claim, cost })
        };
        let mut ranks: Vec<NodeRank> = self.cluster.claims().values().filter_map(rank).collect();
        ranks.sort_by_key(|rank| rank.cost.unwrap_or(0));
        ranks
    }

    /// As many of the pool's best prospects as its budgets would let go.
    fn prospects(&self, pool: &NodePool) -> Vec<Prospect<'a>> {
        if self.is_paused() || pool.spec.replicas.is_some() || PoolOptions::for_disruption(pool).is_err() {
            return Vec::new();
        }
        let mut prospects: Vec<Prospect> =
            self.cluster.claims_in(&pool.metadata.name).filter_map(|claim| self.prospect(claim)).collect();
        best_first(&mut prospects);
        let budget = self.budget_status(pool);
        let mut taken = 0;
        prospects.retain(|each| {
            let is_allowed = taken < budget.available(each.reason);
            taken += usize::from(is_allowed);
            is_allowed
        });
        prospects
    }

    fn prospect(&self, claim: &'a Arc<NodeClaim>) -> Option<Prospect<'a>> {
        let node = self.settled_node(claim).ok()?;
        let is_drifted = claim.status.conditions.is_true("Drifted");
        let reason = if is_drifted { DisruptionReason::Drifted } else { DisruptionReason::Underutilized };
        let pods: Vec<Arc<Pod>> = self.cluster.pods_on(&node.metadata.name).cloned().collect();
        let is_kept = !is_drifted && self.quiet_from(claim).is_none()
            || self.doubt_about(claim).is_some()
            || self.protection(claim, &node, &pods, reason).is_some()
            || self.exhausted_budget(claim, &pods, reason).is_some();
        if is_kept || !pods.iter().any(|pod| has_managed_cost(pod)) {
            return None;
        }
        Some(Prospect { claim, reason, gain: self.price_of(claim)? / self.disruption_cost(pods.iter()) })
    }
}

/// Only a ReplicaSet reads the deletion costs of its pods.
pub fn has_managed_cost(pod: &Pod) -> bool {
    matches!(pod.owner, Owner::ReplicaSet(_)) && pod.is_active()
}
