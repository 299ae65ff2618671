//! The current value of every counter, and the checks on them.
//!
//! kube-scheduler keeps a spread even after every single pod, but nodes are packed one after another. So a pod may
//! run ahead in one domain on the promise that enough pods are still waiting to raise the others.

use fixedbitset::FixedBitSet;
use rustc_hash::FxHashMap;

use crate::counters::{Check, CounterId, HOST_KEY};
use crate::problem::Problem;
use crate::shapes::Shape;
use crate::sites::SiteId;

/// Which domains a spread may promise to fill.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// Those where a node for the pod could be launched.
    Hoped,
    /// Only those where it also passes its affinity now.
    Checked,
    /// None: kube-scheduler's own rule.
    Present,
}

/// A bin and its site.
#[derive(Clone, Copy)]
pub struct Spot {
    pub bin: usize,
    pub site: SiteId,
}

#[derive(Clone, Copy, Default)]
struct Count {
    all: i32,
    /// Those of them that this plan placed under the counter's own spread.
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
    /// Nodes by field and domain; for the hostname, all under domain 0.
    present: Vec<Vec<i32>>,
    /// For each spread counter, the domains that a new node could be launched in.
    pub reachable: Vec<FixedBitSet>,
    pub promises: bool,
}

impl<'a> Tally<'a> {
    pub fn new(problem: &'a Problem<'a>) -> Self {
        let counters = problem.counters.rows.len();
        let mut waiting = vec![0; counters];
        for shape in &problem.shapes {
            for counter in &shape.balances {
                waiting[*counter] += shape.pods.len() as i32;
            }
        }
        let floor = |counter: CounterId| {
            let field = problem.counters.field_of(counter).filter(|_| problem.counters.key_of(counter) == HOST_KEY)?;
            let mut lowest: Option<i32> = None;
            for site in problem.field_sites[field].ones().rev() {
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
            present: problem
                .counters
                .field_keys
                .iter()
                .map(|key| vec![0; problem.domain_counts[*key].max(1)])
                .collect(),
            reachable: vec![FixedBitSet::new(); counters],
            promises: false,
        }
    }

    pub fn domain(&self, counter: CounterId, spot: Spot) -> Option<u32> {
        let counters = &self.problem.counters;
        if counters.field_of(counter).is_some_and(|field| !self.problem.field_sites[field].contains(spot.site)) {
            return None;
        }
        match counters.key_of(counter) {
            HOST_KEY => Some(spot.bin as u32),
            key => self.problem.sites[spot.site].domains[key],
        }
    }

    fn count(&self, counter: CounterId, domain: u32) -> Count {
        self.counts[counter].get(&domain).copied().unwrap_or_default()
    }

    fn add(&mut self, counter: CounterId, spot: Spot, all: i32, promised: i32) {
        if let Some(domain) = self.domain(counter, spot) {
            let count = self.counts[counter].entry(domain).or_default();
            *count = Count { all: count.all + all, promised: count.promised + promised };
            self.totals[counter] += all;
        }
    }

    /// Counts a node in (`change` 1) or out (-1), with the pods that come with it.
    pub fn add_node(&mut self, spot: Spot, change: i32) {
        let problem = self.problem;
        let site = &problem.sites[spot.site];
        for counter in &site.residents {
            self.add(*counter, spot, change, 0);
        }
        for (index, key) in problem.counters.field_keys.iter().enumerate() {
            if let Some(domain) = site.domains[*key].filter(|_| problem.field_sites[index].contains(spot.site)) {
                self.present[index][domain as usize] += change;
            }
        }
    }

    pub fn add_pods(&mut self, shape: &Shape, spot: Spot, change: i32) {
        for counter in &shape.counted_by {
            let promised = if shape.balances.contains(counter) { change } else { 0 };
            self.add(*counter, spot, change, promised);
            self.waiting[*counter] -= promised;
        }
    }

    pub fn forget_promises(&mut self) {
        self.waiting.fill(0);
        for count in self.counts.iter_mut().flat_map(FxHashMap::values_mut) {
            count.promised = 0;
        }
    }

    pub fn passes(&self, check: &Check, shape: &Shape, spot: Spot) -> bool {
        let holds_any =
            |counter: &CounterId| self.domain(*counter, spot).map(|domain| self.count(*counter, domain).all > 0);
        match check {
            Check::Avoid(counter) => holds_any(counter) != Some(true),
            Check::Join(counters) => {
                let is_first =
                    counters.iter().all(|counter| self.totals[*counter] == 0 && shape.counted_by.contains(counter));
                counters.iter().all(|counter| holds_any(counter).is_some_and(|holds| holds || is_first))
            }
            Check::Spread { counter, field, max_skew, min_domains } => {
                self.domain(*counter, spot).is_some_and(|domain| {
                    let own = i32::from(shape.counted_by.contains(counter));
                    let lowest_allowed = self.count(*counter, domain).all + own - max_skew;
                    if self.problem.counters.key_of(*counter) == HOST_KEY {
                        let nodes_to_come = if self.promises { self.waiting[*counter] - own } else { 0 };
                        let has_enough = (self.present[*field][0] + nodes_to_come) as usize >= *min_domains;
                        return lowest_allowed <= if has_enough { self.floors[*counter] } else { 0 };
                    }
                    self.can_level(*counter, *field, (domain, own), lowest_allowed, (*max_skew, *min_domains))
                })
            }
        }
    }

    /// Whether every domain holds, or can be made to hold, `level` pods after one more is added to `domain`.
    fn can_level(
        &self,
        counter: CounterId,
        field: usize,
        (domain, own): (u32, i32),
        mut level: i32,
        (max_skew, min_domains): (i32, usize),
    ) -> bool {
        let promises = self.promises && own == 1;
        let can_raise = |index: usize| promises && self.reachable[counter].contains(index);
        let domains =
            || (0..self.present[field].len()).filter(|index| self.present[field][*index] > 0 || can_raise(*index));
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
