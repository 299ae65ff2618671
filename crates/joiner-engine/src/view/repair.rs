//! Says what keeps an unhealthy node from being repaired. `controllers::repair` and the preview both ask it.

use std::sync::Arc;

use joiner_api::{NodeClaim, keys};
use joiner_model::Node;

use crate::blocker::Blocker;
use crate::settings::RepairPolicy;
use crate::view::View;

impl View<'_> {
    /// Why a node that is due for repair stays.
    pub fn repair_blocker(&self, policy: &RepairPolicy, claim: &NodeClaim) -> Option<String> {
        let is_peer =
            |node: &&Arc<Node>| claim.pool().is_empty() || node.metadata.label(keys::POOL) == Some(claim.pool());
        let peers = || self.cluster.nodes().values().filter(is_peer);
        let (all, unhealthy) = (peers().count(), peers().filter(|node| policy.due(node).is_some()).count());
        if self.is_paused() {
            Some(Blocker::Paused.to_string())
        } else if let Some(doubt) = self.doubt_about(claim) {
            Some(doubt.to_string())
        } else if self.is_shifted(claim) {
            Some(Blocker::ZonalShift.to_string())
        } else {
            (unhealthy > (all * policy.threshold).div_ceil(100))
                .then(|| format!("{unhealthy} of {all} nodes are unhealthy, which is over {}%", policy.threshold))
        }
    }
}
