//! Remembers which pods have come and gone lately. From that it says which pods are about to come, and how steady the
//! demand is.
//!
//! A pod arrives when it gets a node of a pool, so pods that cannot run count for nothing. Only a pod of a workload that
//! consolidation has just moved arrives while it is pending. One burst is one sample, so nothing is expected before pods
//! have arrived in several windows in a row.

use std::collections::{BTreeMap, VecDeque};
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{Time, keys};
use joiner_model::{ExpectedPods, Key, NODE_NAME, Pod, Resources, SchedulingSpec};
use rustc_hash::{FxBuildHasher, FxHashSet};

use crate::time::{minutes, seconds};

/// Each window is about as long as a node takes to boot.
const LONG_WINDOWS: Windows = Windows { count: 2, length: seconds(40) };
/// These notice a steady stream of pods before the long ones can.
const SHORT_WINDOWS: Windows = Windows { count: 3, length: seconds(8) };
/// Where pods end as fast as they come, a node still gets room for this share of a boot's arrivals. They fit one large
/// node better than many small ones.
const TURNOVER_SHARE: f64 = 0.7;
/// The steadiness of demand is judged over this long.
const MEMORY: Duration = minutes(30);
/// In that, changes within this long count as one step.
const STEP: Duration = seconds(25);
/// A pool's pods come and go if they have ended in so many steps of the memory, the last of them this recently.
const TURNOVER_STEPS: usize = 3;
const TURNOVER_PAUSE: Duration = minutes(10);
/// Pods of further groups are not counted, which bounds the memory and the work of each question.
const MAX_GROUPS: usize = 100;
/// Changes this close together are stored as one.
const GRAIN: Duration = seconds(2);

#[derive(Clone, Copy)]
struct Windows {
    count: usize,
    length: Duration,
}

#[derive(Default)]
pub struct Arrivals {
    /// Pods that can use the same nodes are counted together, under a hash of their selectors and tolerations.
    groups: BTreeMap<u64, Group>,
    /// The pods that have been counted and are not bound yet.
    pending: FxHashSet<Key>,
    /// For each pool, the last few steps in which pods have ended on its nodes with no drain. The oldest comes first.
    endings: BTreeMap<String, VecDeque<Time>>,
}

struct Group {
    sample: Arc<SchedulingSpec>,
    /// The oldest comes first.
    history: VecDeque<(Time, Changes)>,
}

#[derive(Clone, Default)]
struct Changes {
    arrived: Resources,
    /// The size of the pods that have ended.
    departed: f64,
}

impl Changes {
    fn growth(&self) -> f64 {
        self.arrived.size() - self.departed
    }
}

/// The pod's group, if spare room on a new node would be of use to more pods like it. Devices are too dear to hold on
/// a guess.
fn group_of(pod: &Pod) -> Option<u64> {
    let spec = &pod.spec;
    let names_a_node =
        spec.nodes.terms.iter().flatten().any(|test| test.key == keys::HOSTNAME || test.key == NODE_NAME);
    let shares_nodes = !pod.belongs_to_node()
        && !names_a_node
        && !spec.is_one_per_node()
        && pod.device_claims.is_empty()
        && spec.requests.extended().is_empty();
    shares_nodes.then(|| FxBuildHasher.hash_one((&spec.nodes, &spec.tolerations, &spec.os)))
}

impl Arrivals {
    /// A pending pod has been given a node that is still starting, or replaces a pod that consolidation has evicted.
    pub fn note_pending(&mut self, pod: &Pod, now: Time) {
        if self.pending.insert(pod.key.clone()) {
            self.note_arrival(pod, now);
        }
    }

    /// A pod has been bound to a pool's node.
    pub fn note_binding(&mut self, pod: &Pod, now: Time) {
        if !self.pending.remove(&pod.key) {
            self.note_arrival(pod, now);
        }
    }

    /// A pending pod has been deleted, or bound to a node of no pool.
    pub fn note_withdrawal(&mut self, pod: &Pod, now: Time) {
        if self.pending.remove(&pod.key) {
            self.note_departure(pod, now);
        }
    }

    fn note_arrival(&mut self, pod: &Pod, now: Time) {
        if let Some(changes) = self.latest_changes(pod, now) {
            changes.arrived += &pod.spec.requests;
        }
    }

    pub fn note_departure(&mut self, pod: &Pod, now: Time) {
        if let Some(changes) = self.latest_changes(pod, now) {
            changes.departed += pod.spec.requests.size();
        }
    }

    /// A pod has left one of the pool's nodes for a reason of its own.
    pub fn note_ending(&mut self, pool: &str, now: Time) {
        let steps = self.endings.entry(pool.into()).or_default();
        if steps.back().is_none_or(|began| now >= *began + STEP) {
            steps.push_back(now);
        }
        if steps.len() > TURNOVER_STEPS {
            steps.pop_front();
        }
    }

    pub fn has_turnover(&self, pool: &str, now: Time) -> bool {
        self.endings.get(pool).is_some_and(|steps| {
            steps.len() == TURNOVER_STEPS && now < steps[0] + MEMORY && now < steps[TURNOVER_STEPS - 1] + TURNOVER_PAUSE
        })
    }

    fn latest_changes(&mut self, pod: &Pod, now: Time) -> Option<&mut Changes> {
        let id = group_of(pod).filter(|id| self.groups.len() < MAX_GROUPS || self.groups.contains_key(id))?;
        let group =
            self.groups.entry(id).or_insert_with(|| Group { sample: pod.spec.clone(), history: VecDeque::new() });
        if group.history.back().is_none_or(|(since, _)| now >= *since + GRAIN) {
            group.history.push_back((now, Changes::default()));
        }
        group.history.back_mut().map(|(_, changes)| changes)
    }

    pub fn expire(&mut self, now: Time) {
        self.groups.retain(|_, group| {
            group.history.retain(|(at, _)| now < *at + MEMORY);
            !group.history.is_empty()
        });
        self.endings.retain(|_, steps| steps.back().is_some_and(|last| now < *last + MEMORY));
    }

    pub fn clear(&mut self) {
        self.groups.clear();
        self.endings.clear();
    }

    /// The pods that a new node should have room for. It pays to size one for those that will come, even if others end
    /// meanwhile. The `waiting` pods count as the latest arrivals, which alone are no evidence.
    pub fn expected_for_launch(&self, waiting: &[Arc<Pod>], now: Time) -> Vec<ExpectedPods> {
        let mut uncounted: BTreeMap<u64, Resources> = BTreeMap::new();
        for pod in waiting.iter().filter(|pod| pod.node.is_none() && !self.pending.contains(&pod.key)) {
            if let Some(id) = group_of(pod) {
                *uncounted.entry(id).or_default() += &pod.spec.requests;
            }
        }
        let of_group = |(id, group): (&u64, &Group)| {
            group.expected(&uncounted.get(id).cloned().unwrap_or_default(), TURNOVER_SHARE, now)
        };
        self.groups.iter().filter_map(of_group).collect()
    }

    /// The pods by which demand is about to grow.
    pub fn expected_growth(&self, now: Time) -> Vec<ExpectedPods> {
        self.groups.values().filter_map(|group| group.expected(&Resources::default(), 0.0, now)).collect()
    }

    /// The difference between the highest and the lowest demand of the pods that `matters` picks, as a size.
    pub fn swing(&self, matters: impl Fn(&SchedulingSpec) -> bool) -> f64 {
        self.groups.values().filter(|group| matters(&group.sample)).map(Group::swing).sum()
    }
}

impl Group {
    fn by_window(&self, windows: Windows, now: Time) -> Vec<Changes> {
        let mut all = vec![Changes::default(); windows.count];
        for (at, changes) in self.history.iter().rev() {
            let Some(sum) = all.get_mut(now.since(*at).div_duration_f64(windows.length) as usize) else { break };
            sum.arrived += &changes.arrived;
            sum.departed += changes.departed;
        }
        all
    }

    fn expected(&self, waiting: &Resources, turnover_share: f64, now: Time) -> Option<ExpectedPods> {
        let (mut long, mut short) = (self.by_window(LONG_WINDOWS, now), self.by_window(SHORT_WINDOWS, now));
        let arrived: Resources = long.iter().map(|changes| &changes.arrived).sum();
        long[0].arrived += waiting;
        short[0].arrived += waiting;
        let least = |all: &[Changes], figure: fn(&Changes) -> f64| all.iter().map(figure).fold(f64::MAX, f64::min);
        let size = least(&long, Changes::growth)
            .max(LONG_WINDOWS.length.div_duration_f64(SHORT_WINDOWS.length) * least(&short, Changes::growth))
            .max(turnover_share * least(&long, |changes| changes.arrived.size()));
        let mut requests = Resources::default();
        for (name, amount) in arrived.iter() {
            requests.set(name, amount / arrived.pods.max(1));
        }
        let count = ((size / requests.size()) as usize).min(arrived.pods as usize * 2);
        let SchedulingSpec { nodes, tolerations, os, .. } = SchedulingSpec::clone(&self.sample);
        let spec = SchedulingSpec { requests, nodes, tolerations, os, ..SchedulingSpec::default() };
        (count > 0).then(|| ExpectedPods { pod: Arc::new(Pod { spec: spec.into(), ..Pod::default() }), count })
    }

    /// The largest step is left out, since one change does not show that more will follow.
    fn swing(&self) -> f64 {
        let mut steps: Vec<(Time, f64)> = Vec::new();
        for (at, changes) in &self.history {
            match steps.last_mut().filter(|(began, _)| *at < *began + STEP) {
                Some((_, growth)) => *growth += changes.growth(),
                None => steps.push((*at, changes.growth())),
            }
        }
        let largest = steps.iter().max_by(|a, b| a.1.abs().total_cmp(&b.1.abs())).map(|(began, _)| *began);
        let (mut level, mut lowest, mut highest) = (0.0, 0.0_f64, 0.0_f64);
        for (_, growth) in steps.iter().filter(|(began, _)| Some(*began) != largest) {
            level += growth;
            lowest = lowest.min(level);
            highest = highest.max(level);
        }
        highest - lowest
    }
}
