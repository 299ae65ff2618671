//! Records the scheduling pass that is under way, and what the last one found. `controllers::provisioning` runs the
//! passes, and `outbox::schedule` times them.

use std::collections::{BTreeMap, BTreeSet};

use joiner_api::Time;
use joiner_model::Key;

#[derive(Default)]
pub struct Passes {
    epoch: u64,
    running: Option<RunningPass>,
    last: PassSummary,
    /// The pods on nodes that are leaving for which the last pass found room on an open node.
    with_room: BTreeSet<Key>,
    /// The nodes that a pod is expected to land on, and until when that keeps each from disruption.
    expecting_until: BTreeMap<Key, Time>,
    /// The open nodes on which the last pass found room for pods whose drain has long been blocked.
    kept_for_long_drains: BTreeSet<Key>,
}

#[derive(Clone, Copy)]
pub struct RunningPass {
    pub pods: usize,
    pub began: Time,
}

#[derive(Clone, Copy, Default)]
pub struct PassSummary {
    /// How many pods no pool could take.
    pub unschedulable: usize,
    /// How many pods were tried on no pool.
    pub ignored: usize,
    /// Whether a limit or a cap kept some pod from a node.
    pub is_at_limit: bool,
}

impl Passes {
    /// The epoch goes up whenever room or limits are handed out. A plan from an earlier one could hand them out again.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub fn outdate_plans(&mut self) {
        self.epoch += 1;
    }

    pub fn running(&self) -> Option<RunningPass> {
        self.running
    }

    pub fn begin(&mut self, pods: usize, now: Time) {
        self.running = Some(RunningPass { pods, began: now });
    }

    pub fn end(&mut self) {
        self.running = None;
    }

    pub fn last(&self) -> PassSummary {
        self.last
    }

    pub fn note_idle_pass(&mut self) {
        self.last = PassSummary::default();
    }

    /// Begins to record a new plan, whose pods are then given to the methods below.
    pub fn note_plan(&mut self, summary: PassSummary, now: Time) {
        self.last = summary;
        self.with_room.clear();
        self.kept_for_long_drains.clear();
        self.expecting_until.retain(|_, until| *until > now);
    }

    pub fn expect_pod_on(&mut self, node: &str, until: Time) {
        self.expecting_until.insert(node.into(), until);
    }

    pub fn expects_pod(&self, node: &Key, now: Time) -> bool {
        self.expecting_until.get(node).is_some_and(|until| now < *until)
    }

    pub fn keep_for_long_drain(&mut self, node: &str) {
        self.kept_for_long_drains.insert(node.into());
    }

    pub fn kept_for_long_drains(&self) -> &BTreeSet<Key> {
        &self.kept_for_long_drains
    }

    pub fn note_room_for(&mut self, pod: &Key) {
        self.with_room.insert(pod.clone());
    }

    pub fn found_room_for(&self, pod: &Key) -> bool {
        self.with_room.contains(pod)
    }
}
