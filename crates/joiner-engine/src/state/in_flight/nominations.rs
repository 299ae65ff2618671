//! Records whether Joiner may nominate pods to nodes, and which nominations by others it believes.
//! `controllers::steering` makes Joiner's own.
//!
//! The scheduler nominates a pod when it preempts others for it, and such a pod needs no new node. But a nomination may
//! also be one that an earlier Joiner process left behind, so it is believed only for a while.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use joiner_api::Time;
use joiner_model::Key;

use crate::state::cluster::Cluster;
use crate::time::seconds;

/// A preemption whose victims are gone ends in a binding well within this.
const PREEMPTION_PATIENCE: Duration = seconds(15);

/// The scheduler goes through a node's nominees each time that it tries the node, which in a larger plan takes minutes.
const MAX_NOMINEES: usize = 5000;

#[derive(Default)]
pub struct Nominations {
    /// Whether the role may patch `pods/status`. It is `None` until the API server has said.
    is_allowed: Option<bool>,
    /// The nominations that this process did not make, by pod.
    foreign: BTreeMap<Key, ForeignNomination>,
    /// Joiner's nominations that are to be taken back: the node, by pod.
    stale: BTreeMap<Key, Arc<str>>,
}

struct ForeignNomination {
    node: Arc<str>,
    /// When it was first seen, or last seen to have victims.
    active: Time,
    is_believed: bool,
}

impl Nominations {
    pub fn is_allowed(&self) -> bool {
        self.is_allowed == Some(true)
    }

    /// Returns whether that is a change.
    pub fn set_allowed(&mut self, is_allowed: bool) -> bool {
        self.is_allowed.replace(is_allowed) != Some(is_allowed)
    }

    pub fn can_nominate(&self, pods: usize) -> bool {
        self.is_allowed() && pods <= MAX_NOMINEES
    }

    /// The pods that the scheduler is making room for on a node.
    pub fn preempting<'a>(&'a self, node: &'a str) -> impl Iterator<Item = &'a Key> {
        self.foreign.iter().filter(move |(_, each)| each.is_believed && *each.node == *node).map(|(pod, _)| pod)
    }

    pub fn is_preempting(&self, pod: &Key) -> bool {
        self.foreign.get(pod).is_some_and(|nomination| nomination.is_believed)
    }

    pub fn note_foreign(&mut self, pod: &Key, node: &Arc<str>, has_victims: bool, now: Time) {
        let fresh = || ForeignNomination { node: node.clone(), active: now, is_believed: true };
        let known = self.foreign.entry(pod.clone()).or_insert_with(fresh);
        if has_victims || known.node != *node {
            *known = fresh();
        }
        known.is_believed = now < known.active + PREEMPTION_PATIENCE;
    }

    pub fn forget_foreign(&mut self, pod: &Key) {
        self.foreign.remove(pod);
    }

    pub fn stale(&self) -> &BTreeMap<Key, Arc<str>> {
        &self.stale
    }

    pub fn mark_stale(&mut self, pod: &Key, node: Arc<str>) {
        self.stale.insert(pod.clone(), node);
    }

    pub fn unmark_stale(&mut self, pod: &Key) {
        self.stale.remove(pod);
    }

    /// Forgets the pods that are no longer pending, and the stale nominations that are gone or name another node.
    pub fn forget_settled(&mut self, cluster: &Cluster) {
        self.foreign.retain(|pod, _| cluster.is_pending(pod));
        self.stale.retain(|pod, node| {
            cluster.is_pending(pod) && cluster.pods().get(pod).is_some_and(|pod| pod.nominated.as_ref() == Some(node))
        });
    }
}
