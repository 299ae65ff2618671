//! Holds the current value of every counter that `counters` defines, and evaluates the checks on them. The `Layout`
//! updates it as pods and nodes come and go.
//!
//! kube-scheduler keeps a spread even after every single pod, but nodes are packed one after another. So a pod may run
//! ahead in one domain on the *promise* that enough pods are still waiting to raise the others. `settle` checks
//! afterwards that the promises were kept.

use fixedbitset::FixedBitSet;
use rustc_hash::FxHashMap;

use crate::counters::{Check, CounterId, HOST_KEY, SpreadCheck};
use crate::problem::Problem;
use crate::shapes::Shape;
use crate::sites::SiteId;

/// Which domains a spread may promise to fill.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Domains {
    /// Any domain counts in which a node for the pod could be launched.
    Launchable,
    /// A launchable domain counts only if the pod also meets its affinity there now.
    LaunchableWithAffinity,
    /// No promise is made, and only domains that have a node count. This is kube-scheduler's own rule.
    Existing,
}

/// A bin and its site.
#[derive(Clone, Copy)]
pub struct BinAt {
    pub bin: usize,
    pub site: SiteId,
}

#[derive(Clone, Copy, Default)]
struct Count {
    all: i32,
    /// How many of those pods this plan placed under the counter's own spread.
    promised: i32,
}

pub struct Tally<'a> {
    problem: &'a Problem<'a>,
    counts: Vec<FxHashMap<u32, Count>>,
    totals: Vec<i32>,
    /// For each spread counter, the pods that can still raise a domain.
    waiting: Vec<i32>,
    /// For each hostname spread, a count that no node is below.
    floors: Vec<i32>,
    /// The number of nodes in each spread scope and domain. A hostname scope counts all of them under domain 0.
    node_counts: Vec<Vec<i32>>,
    /// For each spread counter, the domains that a new node could be launched in.
    pub launchable_domains: Vec<FixedBitSet>,
    /// Whether a spread may run ahead on a promise.
    pub promises: bool,
}

impl<'a> Tally<'a> {
    pub fn new(problem: &'a Problem<'a>) -> Self {
        let counters = problem.counters.rows.len();
        let mut waiting = vec![0; counters];
        for shape in &problem.shapes {
            for counter in &shape.own_spreads {
                waiting[*counter] += shape.pods.len() as i32;
            }
        }
        let floor = |counter: CounterId| {
            let scope = problem.counters.scope_of(counter).filter(|_| problem.counters.key_of(counter) == HOST_KEY)?;
            let mut lowest: Option<i32> = None;
            for site in problem.scope_sites[scope].ones().rev() {
                let count = problem.sites[site].residents.iter().filter(|each| **each == counter).count() as i32;
                lowest = Some(lowest.map_or(count, |lowest| lowest.min(count)));
                if lowest == Some(0) {
                    break;
                }
            }
            lowest
        };
        Self {
            problem,
            counts: vec![FxHashMap::default(); counters],
            totals: vec![0; counters],
            waiting,
            floors: (0..counters).map(|counter| floor(counter).unwrap_or(0)).collect(),
            node_counts: problem
                .counters
                .scope_keys
                .iter()
                .map(|key| vec![0; problem.domain_counts[*key].max(1)])
                .collect(),
            launchable_domains: vec![FixedBitSet::new(); counters],
            promises: false,
        }
    }

    pub fn domain(&self, counter: CounterId, at: BinAt) -> Option<u32> {
        let counters = &self.problem.counters;
        if counters.scope_of(counter).is_some_and(|scope| !self.problem.scope_sites[scope].contains(at.site)) {
            return None;
        }
        match counters.key_of(counter) {
            HOST_KEY => Some(at.bin as u32),
            key => self.problem.sites[at.site].domains[key],
        }
    }

    /// How many of the counter's pods are in the bin's domain.
    pub fn pods_near(&self, counter: CounterId, at: BinAt) -> i32 {
        self.domain(counter, at).map_or(0, |domain| self.count(counter, domain).all)
    }

    fn count(&self, counter: CounterId, domain: u32) -> Count {
        self.counts[counter].get(&domain).copied().unwrap_or_default()
    }

    fn add(&mut self, counter: CounterId, at: BinAt, all: i32, promised: i32) {
        if let Some(domain) = self.domain(counter, at) {
            let count = self.counts[counter].entry(domain).or_default();
            *count = Count { all: count.all + all, promised: count.promised + promised };
            self.totals[counter] += all;
        }
    }

    /// Counts a node in (`change` 1) or out (-1), with the pods that come with it.
    pub fn add_node(&mut self, at: BinAt, change: i32) {
        let problem = self.problem;
        let site = &problem.sites[at.site];
        for counter in &site.residents {
            self.add(*counter, at, change, 0);
        }
        for (index, key) in problem.counters.scope_keys.iter().enumerate() {
            if let Some(domain) = site.domains[*key].filter(|_| problem.scope_sites[index].contains(at.site)) {
                self.node_counts[index][domain as usize] += change;
            }
        }
    }

    pub fn add_pods(&mut self, shape: &Shape, at: BinAt, change: i32) {
        for counter in &shape.counted_by {
            let promised = if shape.own_spreads.contains(counter) { change } else { 0 };
            self.add(*counter, at, change, promised);
            self.waiting[*counter] -= promised;
        }
    }

    pub fn forget_promises(&mut self) {
        self.waiting.fill(0);
        for count in self.counts.iter_mut().flat_map(FxHashMap::values_mut) {
            count.promised = 0;
        }
    }

    pub fn passes(&self, check: &Check, shape: &Shape, at: BinAt) -> bool {
        let holds_any =
            |counter: &CounterId| self.domain(*counter, at).map(|domain| self.count(*counter, domain).all > 0);
        match check {
            Check::Avoid(counter) => holds_any(counter) != Some(true),
            Check::Affinity(counters) => {
                let is_first =
                    counters.iter().all(|counter| self.totals[*counter] == 0 && shape.counted_by.contains(counter));
                counters.iter().all(|counter| holds_any(counter).is_some_and(|holds| holds || is_first))
            }
            Check::Spread(spread) => self.passes_spread(spread, shape, at),
        }
    }

    fn passes_spread(&self, spread: &SpreadCheck, shape: &Shape, at: BinAt) -> bool {
        let counter = spread.counter;
        let Some(domain) = self.domain(counter, at) else { return false };
        let own = i32::from(shape.counted_by.contains(&counter));
        let lowest_allowed = self.count(counter, domain).all + own - spread.max_skew;
        if self.problem.counters.key_of(counter) == HOST_KEY {
            let nodes_to_come = if self.promises { self.waiting[counter] - own } else { 0 };
            let has_enough = (self.node_counts[spread.scope][0] + nodes_to_come) as usize >= spread.min_domains;
            let lowest = if has_enough { self.floors[counter] } else { 0 };
            return lowest_allowed <= lowest;
        }
        self.can_level(spread, domain, own, lowest_allowed)
    }

    /// Whether every domain holds, or can be made to hold, `level` pods after one more is added to `domain`.
    /// `own` is 1 if the spread counts that pod, and 0 if it does not.
    fn can_level(&self, spread: &SpreadCheck, domain: u32, own: i32, mut level: i32) -> bool {
        let SpreadCheck { counter, scope, max_skew, min_domains } = *spread;
        let promises = self.promises && own == 1;
        let can_raise = |index: usize| promises && self.launchable_domains[counter].contains(index);
        let domains = || {
            (0..self.node_counts[scope].len()).filter(|index| self.node_counts[scope][*index] > 0 || can_raise(*index))
        };
        if promises {
            let owed = domains().map(|index| self.count(counter, index as u32)).filter(|count| count.promised > 0);
            level = owed.fold(level, |level, count| level.max(count.all - max_skew));
        }
        if level <= 0 {
            return true;
        }
        let mut shortfall = 0;
        let mut seen = 0;
        for index in domains() {
            let is_target = index as u32 == domain;
            let lacks = (level - self.count(counter, index as u32).all - if is_target { own } else { 0 }).max(0);
            if lacks > 0 && !(can_raise(index) || promises && is_target) {
                return false;
            }
            shortfall += lacks;
            seen += 1;
        }
        seen >= min_domains && (shortfall == 0 || shortfall < self.waiting[counter])
    }
}
