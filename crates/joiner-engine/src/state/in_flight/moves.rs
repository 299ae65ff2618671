//! Remembers the moves that consolidation has made lately, and the workloads that they left without a node.
//! `view::candidates` keeps such workloads from being moved again and again.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use joiner_api::Time;
use joiner_model::Pod;

use crate::objects::pods::WorkloadId;
use crate::time::minutes;

const MOVE_MEMORY: Duration = minutes(60);
const STRANDING_MEMORY: Duration = minutes(6 * 60);
/// A launch this soon after a move, for the same workload, is taken to be the move's fault.
const BLAME_TIME: Duration = minutes(2);

#[derive(Default)]
pub struct Moves {
    /// The oldest comes first.
    history: Vec<PastMove>,
    strandings: BTreeMap<WorkloadId, Strandings>,
}

/// A move that consolidation has made. Its savings are in dollars an hour.
#[derive(Clone)]
pub struct PastMove {
    pub at: Time,
    pub workloads: BTreeSet<WorkloadId>,
    pub pools: BTreeSet<String>,
    pub predicted: f64,
    pub achieved: f64,
}

/// The moves that have left a pod of one workload without a node.
#[derive(Default)]
struct Strandings {
    count: u32,
    last: Time,
}

impl PastMove {
    fn has_missed(&self) -> bool {
        self.achieved < self.predicted / 2.0
    }
}

impl Moves {
    pub fn record(&mut self, past: PastMove) {
        self.history.push(past);
    }

    /// How often the pod's workload has been moved within the hour.
    pub fn count_for(&self, pod: &Pod, now: Time) -> usize {
        let workload = WorkloadId::of(pod);
        self.history.iter().filter(|past| now < past.at + MOVE_MEMORY && past.workloads.contains(&workload)).count()
    }

    /// Whether the pod's workload has been moved so lately that the pod most likely replaces an evicted one.
    pub fn has_just_moved(&self, pod: &Pod, now: Time) -> bool {
        let mut recent = self.history.iter().rev().take_while(|past| now < past.at + BLAME_TIME);
        let workload = LazyCell::new(|| WorkloadId::of(pod));
        recent.any(|past| past.workloads.contains(&workload))
    }

    /// Whether moving the pod's workload has twice cost an extra node.
    pub fn keeps_stranding(&self, pod: &Pod) -> bool {
        !self.strandings.is_empty() && self.strandings.get(&WorkloadId::of(pod)).is_some_and(|each| each.count >= 2)
    }

    /// Charges the `price` of a node that is launched for these pods to the move that has just evicted them, if one
    /// has. Returns the move if it has thereby missed its saving.
    pub fn charge_launch<'a>(
        &mut self,
        pods: impl Iterator<Item = &'a Arc<Pod>>,
        price: f64,
        now: Time,
    ) -> Option<PastMove> {
        let mut recent = self.history.iter_mut().rev().take_while(|past| now < past.at + BLAME_TIME).peekable();
        let latest = recent.peek()?;
        let mut workloads = BTreeSet::new();
        for pod in pods {
            workloads.insert(WorkloadId::of(pod));
            // The scheduler does not see a unit, so any moved pod may have taken its room.
            if pod.is_buffer_unit() {
                workloads.extend(&latest.workloads);
            }
        }
        let past = recent.find(|past| !past.workloads.is_disjoint(&workloads))?;
        for workload in past.workloads.intersection(&workloads) {
            let strandings = self.strandings.entry(*workload).or_default();
            // The pods that one move strands count once.
            if strandings.last < past.at {
                strandings.count += 1;
            }
            strandings.last = now;
        }
        let had_missed = past.has_missed();
        past.achieved -= price;
        (past.has_missed() && !had_missed).then(|| past.clone())
    }

    pub fn forget_strandings_of(&mut self, pod: &Pod) {
        self.strandings.remove(&WorkloadId::of(pod));
    }

    pub fn expire(&mut self, now: Time) {
        self.strandings.retain(|_, each| now < each.last + STRANDING_MEMORY);
        self.history.retain(|past| now < past.at + MOVE_MEMORY);
    }
}
