//! A *launch group* is the claims of one plan, whose nodes stay shut until their pods are nominated.
//! `controllers::steering` decides when each opens.

use std::collections::{BTreeMap, BTreeSet};

use joiner_api::Time;
use joiner_model::Key;
use rustc_hash::FxHashMap;

use super::assignments::Assignments;
use crate::state::cluster::Cluster;

/// The scheduler clears a nomination whenever it fails to place the pod, so each pod may need several.
const MAX_NOMINATIONS: u8 = 3;

#[derive(Default)]
pub struct LaunchGroups(Vec<LaunchGroup>);

#[derive(Default)]
pub struct LaunchGroup {
    claims: BTreeSet<Key>,
    /// How many pending pods were assigned to the claims.
    pods: usize,
    /// The claims whose nodes are kept shut to pods.
    held: BTreeSet<Key>,
    /// Whether the pods are nominated.
    is_steered: bool,
    /// When each held claim was first seen to be initialized.
    ready_since: BTreeMap<Key, Time>,
    /// When the nominations for each claim began.
    nominating_since: BTreeMap<Key, Time>,
    last_binding: Option<Time>,
    /// How often each pod has been nominated.
    nominations: FxHashMap<Key, u8>,
}

impl LaunchGroups {
    pub fn add(&mut self, claims: Vec<Key>, pods: usize, is_steered: bool) {
        let claims: BTreeSet<Key> = claims.into_iter().collect();
        let held = if is_steered { claims.clone() } else { BTreeSet::new() };
        self.0.push(LaunchGroup { claims, pods, held, is_steered, ..LaunchGroup::default() });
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

    /// Whether the claim's node must stay shut.
    pub fn is_holding(&self, claim: &Key) -> bool {
        self.0.iter().any(|group| group.held.contains(claim))
    }

    /// Whether this process has nominated the pod.
    pub fn has_nominated(&self, pod: &Key) -> bool {
        self.0.iter().any(|group| group.nominations_of(pod) > 0)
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
            group.held.retain(|key| group.claims.contains(key));
        }
    }

    /// A group is over once it holds no node, and no pod is assigned to it any more.
    pub fn drop_finished(&mut self, assignments: &Assignments) {
        self.0
            .retain(|group| !group.held.is_empty() || group.claims.iter().any(|claim| assignments.has_pods_for(claim)));
    }
}

impl LaunchGroup {
    pub fn claims(&self) -> &BTreeSet<Key> {
        &self.claims
    }

    pub fn pods(&self) -> usize {
        self.pods
    }

    pub fn is_steered(&self) -> bool {
        self.is_steered
    }

    pub fn held(&self) -> &BTreeSet<Key> {
        &self.held
    }

    pub fn open(&mut self, claim: &Key) {
        self.held.remove(claim);
    }

    /// Returns since when the claim has been ready.
    pub fn note_ready(&mut self, claim: &Key, now: Time) -> Time {
        *self.ready_since.entry(claim.clone()).or_insert(now)
    }

    pub fn nominating_since(&self, claim: &Key) -> Option<Time> {
        self.nominating_since.get(claim).copied()
    }

    pub fn begin_nominating(&mut self, claim: &Key, now: Time) {
        self.nominating_since.entry(claim.clone()).or_insert(now);
    }

    /// How many pods have been nominated so far.
    pub fn nominees(&self) -> usize {
        self.nominations.len()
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
