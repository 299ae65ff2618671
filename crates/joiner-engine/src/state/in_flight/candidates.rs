//! Holds the claims that disruption wants to remove, before any command takes them. `controllers::disruption` chooses
//! them, and those that a command has taken are in `removals`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{DisruptionReason, NodeClaim, Time};
use joiner_model::{Key, Pod};

use crate::state::cluster::Cluster;
use crate::time::{minutes, seconds};

/// A claim must have been a candidate for this long. A passing lull in a workload is no reason to remove its node.
const VALIDATION_DELAY: Duration = seconds(15);
/// A claim whose move had to wait is tried after the others for this long.
const HOLD_UP_MEMORY: Duration = minutes(10);

#[derive(Default)]
pub struct Candidates {
    /// Since when each claim has been a candidate.
    since: BTreeMap<Key, Time>,
    /// The claims whose nodes carry the soft taint, so that evicted pods do not land where they must leave again.
    marked: BTreeSet<Key>,
    /// The claims whose nodes carry that taint because their pool could do without them, so that they empty by
    /// themselves.
    surplus: BTreeSet<Key>,
    /// The spot claims that are to be replaced, because their pool has too small a share on demand.
    excess_spot: BTreeSet<Key>,
    /// When a move of each claim last had to wait.
    held_up: BTreeMap<Key, Time>,
    /// When each node last gained or lost a pod. That is stored on its claim only every few seconds.
    pod_events: BTreeMap<Key, Time>,
    /// For each node, the last pod to leave each of its local volumes, and when. The inner key is that of the claim.
    left_local_volumes: BTreeMap<Key, BTreeMap<Key, (Arc<Pod>, Time)>>,
    /// How many nodes the last round could have disrupted, for each reason.
    eligible: [usize; 4],
    shadow: ShadowRemoval,
    /// For each pool, on how many nodes the last pass found pods with an outdated deletion cost.
    outdated_costs: BTreeMap<String, usize>,
}

/// What Joiner would remove, if it were not in shadow mode.
#[derive(Default)]
pub struct ShadowRemoval {
    pub nodes: Vec<String>,
    /// The saving is in dollars an hour.
    pub saving: f64,
}

impl Candidates {
    pub fn since(&self) -> &BTreeMap<Key, Time> {
        &self.since
    }

    pub fn is_validated(&self, claim: &Key, now: Time) -> bool {
        self.since.get(claim).is_some_and(|since| now >= *since + VALIDATION_DELAY)
    }

    /// When the next candidate will have waited long enough.
    pub fn next_validation(&self, now: Time) -> Option<Time> {
        self.since.values().map(|since| *since + VALIDATION_DELAY).filter(|when| *when > now).min()
    }

    /// A claim that was a candidate before keeps its time.
    pub fn replace<'a>(&mut self, claims: impl Iterator<Item = &'a Key>, now: Time) {
        self.since = claims.map(|claim| (claim.clone(), self.since.get(claim).copied().unwrap_or(now))).collect();
    }

    pub fn restore(&mut self, claim: Key, since: Time) {
        self.since.insert(claim, since);
    }

    pub fn forget(&mut self, claim: &Key) {
        self.since.remove(claim);
        self.marked.remove(claim);
        self.surplus.remove(claim);
    }

    pub fn marked(&self) -> &BTreeSet<Key> {
        &self.marked
    }

    /// Returns the claims that gain or lose their mark.
    pub fn set_marked(&mut self, claims: BTreeSet<Key>) -> BTreeSet<Key> {
        let changed = &self.marked ^ &claims;
        self.marked = claims;
        changed
    }

    /// Whether the claim's node should have the soft taint, for either reason.
    pub fn is_marked(&self, claim: &Key) -> bool {
        self.marked.contains(claim) || self.surplus.contains(claim)
    }

    /// Returns the claims for which that is a change.
    pub fn set_surplus(&mut self, claims: BTreeSet<Key>) -> BTreeSet<Key> {
        let changed = &self.surplus ^ &claims;
        self.surplus = claims;
        changed
    }

    pub fn is_excess_spot(&self, claim: &NodeClaim) -> bool {
        self.excess_spot.contains(&Key::from(&claim.metadata))
    }

    /// Returns the claims for which that is a change.
    pub fn set_excess_spot(&mut self, claims: BTreeSet<Key>) -> BTreeSet<Key> {
        let changed = &self.excess_spot ^ &claims;
        self.excess_spot = claims;
        changed
    }

    pub fn last_held_up(&self, claim: &Key) -> Option<Time> {
        self.held_up.get(claim).copied()
    }

    /// Returns whether that is news.
    pub fn note_held_up(&mut self, claim: Key, now: Time) -> bool {
        self.held_up.insert(claim, now).is_none()
    }

    pub fn expire_hold_ups(&mut self, now: Time) {
        self.held_up.retain(|_, at| now < *at + HOLD_UP_MEMORY);
    }

    pub fn last_pod_event(&self, node: &str) -> Option<Time> {
        self.pod_events.get(node).copied()
    }

    pub fn note_pod_event(&mut self, node: &str, now: Time) {
        self.pod_events.insert(node.into(), now);
    }

    pub fn left_local_volume(&self, node: &str) -> impl Iterator<Item = &(Arc<Pod>, Time)> + use<'_> {
        self.left_local_volumes.get(node).into_iter().flat_map(BTreeMap::values)
    }

    pub fn note_left_local_volume(&mut self, node: &str, claim: Key, pod: Arc<Pod>, now: Time) {
        self.left_local_volumes.entry(node.into()).or_default().insert(claim, (pod, now));
    }

    pub fn forget_missing_nodes(&mut self, cluster: &Cluster) {
        self.left_local_volumes.retain(|node, _| cluster.nodes().contains_key(node));
        self.pod_events.retain(|node, _| cluster.nodes().contains_key(node));
    }

    pub fn eligible(&self, reason: DisruptionReason) -> usize {
        self.eligible[reason as usize]
    }

    pub fn set_eligible(&mut self, reason: DisruptionReason, nodes: usize) {
        self.eligible[reason as usize] = nodes;
    }

    pub fn outdated_costs(&self) -> &BTreeMap<String, usize> {
        &self.outdated_costs
    }

    pub fn set_outdated_costs(&mut self, nodes_by_pool: BTreeMap<String, usize>) {
        self.outdated_costs = nodes_by_pool;
    }

    pub fn shadow_removal(&self) -> &ShadowRemoval {
        &self.shadow
    }

    pub fn set_shadow_removal(&mut self, removal: ShadowRemoval) {
        self.shadow = removal;
    }
}
