//! Says when a node may be terminated before its replacement is launched, because that needs the node's own place.

use joiner_api::{NodeClaim, NodePool};
use joiner_model::Snapshot;

use crate::objects::claims::reservation_of;
use crate::view::View;
use crate::view::candidates::Eligible;

impl View<'_> {
    /// Whether the gate for the node's reason is on, and it holds a place of which there is no other.
    pub fn holds_its_successors_place(&self, node: &Eligible, pool: &NodePool) -> bool {
        self.settings.terminates_first_for.contains(&node.reason)
            && (self.is_in_full_reservation(&node.claim) || self.is_at_node_limit(pool))
    }

    pub fn is_in_full_reservation(&self, claim: &NodeClaim) -> bool {
        reservation_of(claim, self.provider()).is_some_and(|id| self.free_reservations().get(id) == Some(&0))
    }

    /// Whether the pool is static, and has as many nodes as its limit allows.
    pub fn is_at_node_limit(&self, pool: &NodePool) -> bool {
        let nodes = self.cluster.claims_in(&pool.metadata.name).count() as i64;
        pool.spec.replicas.is_some() && pool.spec.limits.get("nodes").is_some_and(|limit| nodes >= limit.units())
    }

    /// Whether all of the pool's nodes are up, and none is on its way out. Until then a place may be about to free itself,
    /// or the last nodes that went first have yet to be replaced.
    pub fn is_pool_whole(&self, pool: &NodePool) -> bool {
        let claims = || self.cluster.claims_in(&pool.metadata.name);
        claims().all(|claim| self.is_open(claim) && self.is_staying(claim) && !self.is_rebooting(claim))
            && self.replicas(pool).is_none_or(|replicas| claims().count() >= replicas)
    }

    /// Lets a plan count on the claim's place in its reservation.
    pub fn release_reservation(&self, claim: &NodeClaim, snapshot: &mut Snapshot) {
        if let Some(free) = reservation_of(claim, self.provider()).and_then(|id| snapshot.reservations.get_mut(id)) {
            *free += 1;
        }
    }
}
