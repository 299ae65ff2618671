//! A *launch group* is the claims of one plan, which open to pods together. `controllers::steering` decides when.

use std::collections::BTreeSet;

use joiner_api::Time;
use joiner_model::Key;
use rustc_hash::FxHashMap;

use super::assignments::Assignments;
use crate::state::cluster::Cluster;

/// The scheduler clears a nomination whenever it fails to place the pod, so each pod may need several.
const MAX_NOMINATIONS: u8 = 3;

#[derive(Default)]
pub struct LaunchGroups(Vec<LaunchGroup>);

pub struct LaunchGroup {
    claims: BTreeSet<Key>,
    /// How many pending pods were assigned to the claims.
    pods: usize,
    /// Whether the group's nodes are kept shut to pods.
    is_holding: bool,
    first_ready: Option<Time>,
    last_binding: Option<Time>,
    /// How often each pod has been nominated.
    nominations: FxHashMap<Key, u8>,
}

impl LaunchGroups {
    pub fn add(&mut self, claims: Vec<Key>, pods: usize, is_holding: bool) {
        let claims = claims.into_iter().collect();
        let nominations = FxHashMap::default();
        self.0.push(LaunchGroup { claims, pods, is_holding, first_ready: None, last_binding: None, nominations });
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn get(&self, index: usize) -> &LaunchGroup {
        &self.0[index]
    }

    pub fn get_mut(&mut self, index: usize) -> &mut LaunchGroup {
        &mut self.0[index]
    }

    /// Whether the claim's node must wait for the rest of its group.
    pub fn is_holding(&self, claim: &Key) -> bool {
        self.0.iter().any(|group| group.is_holding && group.claims.contains(claim))
    }

    /// When a pod of the claim's group was last bound.
    pub fn last_binding(&self, claim: &Key) -> Option<Time> {
        self.0.iter().find(|group| group.claims.contains(claim))?.last_binding
    }

    pub fn note_binding(&mut self, claim: &Key, now: Time) {
        for group in self.0.iter_mut().filter(|group| group.claims.contains(claim)) {
            group.last_binding = Some(now);
        }
    }

    pub fn drop_deleted_claims(&mut self, cluster: &Cluster) {
        for group in &mut self.0 {
            group.claims.retain(|key| cluster.claims().get(key).is_some_and(|claim| !claim.metadata.is_deleting()));
        }
    }

    /// A group is over once it holds no node, and no pod is assigned to it any more.
    pub fn drop_finished(&mut self, assignments: &Assignments) {
        self.0.retain(|group| group.claims.iter().any(|claim| group.is_holding || assignments.has_pods_for(claim)));
    }
}

impl LaunchGroup {
    pub fn claims(&self) -> &BTreeSet<Key> {
        &self.claims
    }

    pub fn pods(&self) -> usize {
        self.pods
    }

    pub fn is_holding(&self) -> bool {
        self.is_holding
    }

    pub fn open(&mut self) {
        self.is_holding = false;
    }

    /// When the group's first node was initialized.
    pub fn first_ready(&self) -> Option<Time> {
        self.first_ready
    }

    pub fn note_ready_node(&mut self, now: Time) {
        self.first_ready.get_or_insert(now);
    }

    /// How many pods have been up for a nomination.
    pub fn nominees(&self) -> usize {
        self.nominations.len()
    }

    pub fn add_nominee(&mut self, pod: &Key) {
        self.nominations.entry(pod.clone()).or_default();
    }

    pub fn nominations_of(&self, pod: &Key) -> u8 {
        self.nominations.get(pod).copied().unwrap_or(0)
    }

    pub fn may_nominate(&self, pod: &Key) -> bool {
        self.nominations_of(pod) < MAX_NOMINATIONS
    }

    pub fn note_nomination(&mut self, pod: &Key) {
        *self.nominations.entry(pod.clone()).or_default() += 1;
    }
}
