//! Says what the eviction API would answer for a pod, now or once a surge has given it a successor.

use std::time::Duration;

use joiner_api::NodeClaim;
use joiner_model::{EvictionVerdict, Key, Pod};

use crate::objects::surges::replica_set_to_leave;
use crate::time::minutes;
use crate::view::View;

/// A drain that has evicted nothing for this long is not about to.
const STALLED_AFTER: Duration = minutes(30);

impl View<'_> {
    /// The pod's ReplicaSet, if a PodDisruptionBudget refuses the pod's eviction and a surge would change that.
    pub fn surge_to_leave(&self, pod: &Pod) -> Option<Key> {
        let replica_set = replica_set_to_leave(pod)?;
        let verdict = self.cluster.supporting().eviction_verdict(pod);
        let would_help = matches!(verdict, EvictionVerdict::Refused(_, budget) if budget.allows_after_surge());
        would_help.then(|| Key::new(&pod.spec.namespace, replica_set))
    }

    /// What a drain would be told in the end. A shadow may try no patch, so it takes a surge to be possible.
    pub fn eviction_verdict<'p>(&'p self, pod: &'p Pod) -> EvictionVerdict<'p> {
        let can_surge = |set: Key| self.settings.is_shadow || self.in_flight.surge_checks.can_surge(&set);
        if self.surge_to_leave(pod).is_some_and(can_surge) {
            return EvictionVerdict::Allowed;
        }
        self.cluster.supporting().eviction_verdict(pod)
    }

    /// Whether no wait will get the pod past its PodDisruptionBudgets, or a long one has not.
    ///
    /// If only the workload's size stands in the way and the claim has a `terminationGracePeriod`, the pod is taken to
    /// move, so that it has a place by the deadline.
    pub fn is_pinned_by_budget(&self, pod: &Pod) -> bool {
        let budget = match self.eviction_verdict(pod) {
            EvictionVerdict::Allowed => return false,
            EvictionVerdict::TwoBudgets(_) => return true,
            EvictionVerdict::Refused(_, budget) => budget,
        };
        let claim = pod.node.as_deref().and_then(|node| self.claim_of_host(node));
        let has_deadline = claim.is_some_and(|claim| claim.spec.termination_grace_period.is_some());
        let is_hopeless = budget.never_allows() || claim.is_some_and(|claim| self.is_drain_stalled(claim));
        budget.wants_all() || is_hopeless && !has_deadline
    }

    fn is_drain_stalled(&self, claim: &NodeClaim) -> bool {
        let Some(deleted) = claim.metadata.deletion_timestamp else { return false };
        let last_change = self.in_flight.candidates.last_pod_event(&claim.status.node_name).unwrap_or(deleted);
        self.now >= deleted.max(last_change) + STALLED_AFTER
    }
}
