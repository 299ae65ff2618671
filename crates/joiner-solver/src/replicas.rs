//! Exchanges pods between planned nodes, so that no node holds all or most of a workload's replicas.
//!
//! kube-scheduler spreads replicas by default, but it scores no node for a pod that is nominated. So the plan has to.
//! Only pods that no rule ties to other pods are moved, which keeps every rule as it was settled.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use joiner_model::ReplicatedWorkload;
use rustc_hash::FxHashMap;

use crate::alternatives;
use crate::layout::{BinId, Layout, ShapeLevel};
use crate::settle::PlacedPod;
use crate::space::{Vector, add, fits};

/// Where no exchange works, nodes may grow by this share of the plan's cost.
const GROWTH_BUDGET: f64 = 0.02;
/// A pod is offered to this many other nodes at most.
const MAX_DESTINATIONS: usize = 12;
const MAX_STEPS: usize = 3_000_000;

/// An index into the workloads of the plan.
type WorkloadId = usize;
/// An index into the placed pods.
type PodId = usize;

/// How many replicas of one workload each bin has, those that already run included.
#[derive(Default)]
struct Replicas {
    total: usize,
    by_bin: BTreeMap<BinId, usize>,
}

impl Replicas {
    fn on(&self, bin: BinId) -> usize {
        self.by_bin.get(&bin).copied().unwrap_or(0)
    }

    fn add(&mut self, bin: BinId) {
        self.total += 1;
        *self.by_bin.entry(bin).or_default() += 1;
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Goal {
    /// No node holds every replica. This is worth a larger node.
    NotAll,
    /// No node holds over half of them.
    NotMost,
}

struct Spreader<'s, 'a> {
    layout: &'s mut Layout<'a>,
    placed: &'s mut [PlacedPod],
    workload_of: Vec<Option<WorkloadId>>,
    workloads: Vec<Replicas>,
    /// The pods of each planned node that may move.
    movable: BTreeMap<BinId, Vec<PodId>>,
    /// What is left for larger nodes, in dollars an hour.
    budget: f64,
    steps: usize,
}

pub fn spread_over_nodes(layout: &mut Layout, placed: &mut [PlacedPod]) {
    let problem = layout.problem;
    // Pods that are not nominated are spread by the scheduler.
    if !problem.options.is_steered || problem.snapshot.choice.packs_replicas || layout.new_bins().len() < 2 {
        return;
    }
    let mut spreader = Spreader::new(layout, placed);
    for (goal, may_grow) in [(Goal::NotAll, false), (Goal::NotAll, true), (Goal::NotMost, false)] {
        spreader.pursue(goal, may_grow);
    }
}

impl<'s, 'a> Spreader<'s, 'a> {
    fn new(layout: &'s mut Layout<'a>, placed: &'s mut [PlacedPod]) -> Self {
        let problem = layout.problem;
        let mut ids: FxHashMap<ReplicatedWorkload, WorkloadId> = FxHashMap::default();
        let mut workloads: Vec<Replicas> = Vec::new();
        let mut workload_of = Vec::new();
        let mut movable: BTreeMap<BinId, Vec<PodId>> = layout.new_bins().iter().map(|bin| (*bin, Vec::new())).collect();
        for (index, each) in placed.iter().enumerate() {
            let id = problem.snapshot.pods[each.pod].replica_of().map(|workload| {
                *ids.entry(workload).or_insert_with(|| {
                    workloads.push(Replicas::default());
                    workloads.len() - 1
                })
            });
            if let Some(id) = id {
                workloads[id].add(each.bin);
            }
            workload_of.push(id);
            let shape = &problem.shapes[each.shape];
            let is_free = shape.relaxation(each.level).checks.is_empty()
                && shape.counted_by.is_empty()
                && shape.shared_volumes.is_empty();
            if let Some(pods) = movable.get_mut(&each.bin).filter(|_| is_free) {
                pods.push(index);
            }
        }
        for (bin, host) in problem.snapshot.hosts.iter().enumerate().filter(|_| !ids.is_empty()) {
            for pod in host.pods.iter().filter(|pod| pod.is_active()) {
                if let Some(id) = pod.replica_of().and_then(|workload| ids.get(&workload)) {
                    workloads[*id].add(bin);
                }
            }
        }
        let budget = GROWTH_BUDGET * movable.keys().map(|bin| layout.size(*bin).cost).sum::<f64>();
        Self { layout, placed, workload_of, workloads, movable, budget, steps: 0 }
    }

    /// Goes through the largest pods first, since small ones are easier to exchange.
    fn pursue(&mut self, goal: Goal, may_grow: bool) {
        let mut pods: Vec<PodId> = self.movable.values().flatten().copied().collect();
        pods.sort_by_key(|pod| self.placed[*pod].shape);
        let mut has_failed = vec![false; self.workloads.len()];
        for pod in pods {
            let Some(id) = self.workload_of[pod].filter(|id| !has_failed[*id]) else { continue };
            let (here, total) = (self.workloads[id].on(self.placed[pod].bin), self.workloads[id].total);
            let is_crowded = here > 1 && if goal == Goal::NotAll { here == total } else { 2 * here > total };
            if is_crowded && self.steps < MAX_STEPS {
                has_failed[id] = !self.move_away(pod, id, may_grow);
            }
        }
    }

    fn move_away(&mut self, pod: PodId, id: WorkloadId, may_grow: bool) -> bool {
        let from = self.placed[pod].bin;
        let replicas = &self.workloads[id];
        // Each workload starts its search at another node, so that the same two are not paired each time.
        let bins = self.movable.keys().copied().cycle().skip(id % self.movable.len()).take(self.movable.len());
        let suitable = bins.filter(|to| replicas.on(*to) + 1 < replicas.on(from) && self.may_go(pod, *to));
        let mut destinations: Vec<BinId> = suitable.take(MAX_DESTINATIONS).collect();
        destinations.sort_by_key(|to| replicas.on(*to));
        self.steps += self.movable.len() / 4;
        if may_grow {
            return self.grow_for(pod, &destinations);
        }
        destinations.into_iter().any(|to| self.make_way(pod, to).is_some_and(|others| self.exchange(pod, to, &others)))
    }

    fn need(&self, pod: PodId) -> &'a Vector {
        &self.layout.problem.shapes[self.placed[pod].shape].need
    }

    /// A pod stays in its pool and capacity type, and no node with accelerators takes part.
    fn may_go(&self, pod: PodId, to: BinId) -> bool {
        let PlacedPod { shape, level, bin, .. } = self.placed[pod];
        let [here, there] = [bin, to].map(|bin| &self.layout.problem.sites[self.layout.bins[bin].site]);
        here.pool_variant == there.pool_variant
            && !here.is_accelerated
            && !there.is_accelerated
            && self.layout.is_spot(bin) == self.layout.is_spot(to)
            && self.layout.suits(shape, level, to)
    }

    fn free_room(&self, bin: BinId) -> Vector {
        let mut free = self.layout.size(bin).room.clone();
        add(&mut free, &self.layout.bins[bin].used, -1);
        free
    }

    /// Finds pods of `to` that would make room there for the pod, and fit into the room that it leaves.
    fn make_way(&mut self, pod: PodId, to: BinId) -> Option<Vec<PodId>> {
        let from = self.placed[pod].bin;
        let (mut room_here, mut room_there) = (self.free_room(from), self.free_room(to));
        add(&mut room_here, self.need(pod), 1);
        add(&mut room_there, self.need(pod), -1);
        let mut chosen: Vec<PodId> = Vec::new();
        while room_there.iter().any(|amount| *amount < 0) {
            self.steps += self.movable[&to].len();
            let lacking: Vector = room_there.iter().map(|amount| -amount).collect();
            let candidates = self.movable[&to].iter().copied().filter(|other| {
                fits(self.need(*other), &room_here)
                    && !chosen.contains(other)
                    && self.workload_of[*other]
                        .is_none_or(|id| Some(id) != self.workload_of[pod] && self.is_harmless(id, &chosen, to, from))
                    && self.may_go(*other, from)
            });
            let scored = candidates.map(|other| (usefulness(self.need(other), &lacking, &room_here), other));
            let (_, best) = scored.filter(|(score, _)| *score > 0.0).max_by(|a, b| a.0.total_cmp(&b.0))?;
            add(&mut room_here, self.need(best), -1);
            add(&mut room_there, self.need(best), 1);
            chosen.push(best);
        }
        Some(chosen)
    }

    /// Whether one more of the workload's pods can move, after the `chosen` ones, and leave it no worse spread.
    fn is_harmless(&self, id: WorkloadId, chosen: &[PodId], from: BinId, to: BinId) -> bool {
        let replicas = &self.workloads[id];
        let moving = 1 + chosen.iter().filter(|pod| self.workload_of[**pod] == Some(id)).count();
        let after = replicas.on(to) + moving;
        after <= replicas.on(from) || 2 * after <= replicas.total
    }

    /// Moves the pod to `to`, and the `others` from there to its node. It is undone if that breaks a `minValues`.
    fn exchange(&mut self, pod: PodId, to: BinId, others: &[PodId]) -> bool {
        let from = self.placed[pod].bin;
        self.relocate(&[pod], to);
        self.relocate(others, from);
        let is_sound = [from, to].iter().all(|bin| alternatives::meets_min_values(self.layout, *bin));
        if !is_sound {
            self.relocate(others, to);
            self.relocate(&[pod], from);
        }
        is_sound
    }

    /// Moves the pod to the node that costs the least to enlarge for it, within the budget.
    fn grow_for(&mut self, pod: PodId, destinations: &[BinId]) -> bool {
        let options = destinations.iter().filter_map(|to| self.layout.growth(*to, self.need(pod)));
        let affordable = options.filter(|growth| growth.extra_cost <= self.budget);
        let Some(growth) = affordable.max_by_key(|growth| Reverse(growth.extra_cost.max(0.0).to_bits())) else {
            return false;
        };
        let (old_size, was_spot) = (self.layout.bins[growth.bin].size, self.layout.is_spot(growth.bin));
        self.layout.resize(growth.bin, growth.size);
        if self.layout.is_spot(growth.bin) != was_spot || !self.exchange(pod, growth.bin, &[]) {
            self.layout.resize(growth.bin, old_size);
            return false;
        }
        self.budget -= growth.extra_cost;
        true
    }

    fn relocate(&mut self, pods: &[PodId], to: BinId) {
        for &pod in pods {
            let PlacedPod { shape, level, bin: from, .. } = self.placed[pod];
            self.layout.move_pod(ShapeLevel { shape, level }, from, to);
            self.placed[pod].bin = to;
            self.movable.entry(from).or_default().retain(|other| *other != pod);
            self.movable.entry(to).or_default().push(pod);
            if let Some(id) = self.workload_of[pod] {
                *self.workloads[id].by_bin.entry(from).or_default() -= 1;
                *self.workloads[id].by_bin.entry(to).or_default() += 1;
            }
        }
    }
}

/// Scores a pod by the share of the `lacking` room that it frees, against the share of the other `room` that it takes.
/// One that frees all of it comes first.
fn usefulness(need: &[i64], lacking: &[i64], room: &[i64]) -> f64 {
    let share = |(part, whole): (&i64, &i64)| (*whole > 0).then(|| *part as f64 / *whole as f64);
    let freed = need.iter().zip(lacking).filter_map(share).fold(1.0, f64::min);
    let taken = need.iter().zip(room).filter_map(share).fold(1e-9, f64::max);
    if freed >= 1.0 { 1e9 - taken } else { freed.powf(1.1) / taken }
}
