//! Records which pods are assigned to which starting claims.
//!
//! A pod keeps its assignment from pass to pass. Solving again from nothing might not find the same tight packing, and
//! would buy nodes that are not needed. `actions::assignments` makes and ends them.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::Key;
use rustc_hash::FxHashMap;

use super::shrink_if_sparse;
use crate::state::cluster::Cluster;

#[derive(Default)]
pub struct Assignments {
    claim_by_pod: FxHashMap<Key, Key>,
    pods_by_claim: BTreeMap<Key, BTreeSet<Key>>,
    /// The claims whose annotation `joiner.dev/pods` this process wrote or has read.
    adopted: BTreeSet<Key>,
}

impl Assignments {
    pub fn has(&self, pod: &Key) -> bool {
        self.claim_by_pod.contains_key(pod)
    }

    pub fn claim_of(&self, pod: &Key) -> Option<&Key> {
        self.claim_by_pod.get(pod)
    }

    pub fn pods_of(&self, claim: &Key) -> impl Iterator<Item = &Key> + use<'_> {
        self.pods_by_claim.get(claim).into_iter().flatten()
    }

    pub fn has_pods_for(&self, claim: &Key) -> bool {
        self.pods_by_claim.contains_key(claim)
    }

    pub fn pod_count(&self) -> usize {
        self.claim_by_pod.len()
    }

    /// The claims that have pods, in the order of their keys.
    pub fn claims(&self) -> impl ExactSizeIterator<Item = &Key> {
        self.pods_by_claim.keys()
    }

    pub fn assign(&mut self, pod: &Key, claim: &Key) {
        self.withdraw(pod);
        self.claim_by_pod.insert(pod.clone(), claim.clone());
        self.pods_by_claim.entry(claim.clone()).or_default().insert(pod.clone());
        self.adopt(claim);
    }

    /// Returns the claim that the pod was assigned to.
    pub fn withdraw(&mut self, pod: &Key) -> Option<Key> {
        let claim = self.claim_by_pod.remove(pod)?;
        shrink_if_sparse(&mut self.claim_by_pod);
        if let Some(pods) = self.pods_by_claim.get_mut(&claim) {
            pods.remove(pod);
            if pods.is_empty() {
                self.pods_by_claim.remove(&claim);
            }
        }
        Some(claim)
    }

    pub fn is_adopted(&self, claim: &Key) -> bool {
        self.adopted.contains(claim)
    }

    pub fn adopt(&mut self, claim: &Key) {
        self.adopted.insert(claim.clone());
    }

    pub fn forget_missing_claims(&mut self, cluster: &Cluster) {
        self.adopted.retain(|claim| cluster.claims().contains_key(claim));
    }
}
