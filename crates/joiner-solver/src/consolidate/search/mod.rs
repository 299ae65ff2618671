//! Chooses which sets of candidates to try, and in what order.
//!
//! All trials share one layout, in which every pod starts where it is now. `trial` tries one set and keeps or undoes
//! it, `keepers` says which nodes to try last, and `spreads` holds two checks that the layout cannot make.

mod keepers;
mod spreads;
mod trial;

use std::collections::BTreeMap;

use fastrand::Rng;
use joiner_model::limits::Mix;

use super::{Allowance, ConsolidationInput, Move};
use crate::absorb;
use crate::layout::{BinId, Item, Layout};
use crate::prices::ResourcePrices;
use crate::problem::Problem;
use crate::shapes::ShapeId;

/// A move removes at most this many nodes. Larger sets gain little, and one new pod would invalidate a whole set.
const MAX_SET_SIZE: usize = 8;
const RANDOM_SETS: usize = 150;
const BASE_STEPS: usize = 3_000_000;
const STEPS_PER_POD: usize = 300;
/// What the search has decided about a candidate.
#[derive(Clone, Copy, PartialEq)]
enum State {
    Undecided,
    /// The end state does without the node, so it takes no pods.
    Due,
    /// The node takes pods of another move, or holds a pod that cannot move.
    Staying,
    Removed,
}

/// What a move may launch.
#[derive(Clone, Copy, PartialEq)]
enum Replacement {
    Nothing,
    /// The new nodes must save money, unless the old ones are outdated.
    Cheaper,
    /// The new nodes may cost anything, but must be in pools of more than this weight.
    Preferred(i32),
}

/// A candidate, and how well its node is used.
#[derive(Clone, Copy)]
struct Ranked {
    /// An index into the input's candidates.
    index: usize,
    /// The worth of the node's pods, divided by the node's price.
    efficiency: f64,
}

/// A pod that would move if its candidate were removed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct MovablePod {
    shape: ShapeId,
    /// An index into the snapshot's pods.
    pod: usize,
}

/// One pass of the search, with the moves that it has accepted so far.
pub struct Search<'a> {
    input: &'a ConsolidationInput,
    layout: Layout<'a>,
    resource_prices: ResourcePrices,
    states: Vec<State>,
    /// The candidates that are not worth keeping come first, and then the others, each from the least efficient.
    ranking: Vec<Ranked>,
    /// Hosts in the order in which they are filled: those likeliest to stay first.
    destinations: Vec<BinId>,
    /// The candidate of each host that has one.
    candidate_at: BTreeMap<BinId, usize>,
    /// For each candidate, its pods by shape.
    pods: Vec<Vec<MovablePod>>,
    /// What is left of the allowances. It is `None` in the pass that looks for the end state, which ignores them.
    allowances: Option<Vec<Allowance>>,
    /// Each pool's mix after the moves so far. A move to start now counts only if it leaves less room for spot.
    mixes: Vec<Option<Mix>>,
    step_limit: usize,
    pub moves: Vec<Move>,
}

impl<'a> Search<'a> {
    /// With `due` from the end state, the search is for moves to start now.
    pub fn new(problem: &'a Problem<'a>, input: &'a ConsolidationInput, due: Option<&[usize]>) -> Self {
        let mut layout = Layout::new(problem);
        let mut shape_of = vec![None; input.snapshot.pods.len()];
        for (id, shape) in problem.shapes.iter().enumerate() {
            for pod in &shape.pods {
                shape_of[*pod] = Some(id);
            }
        }
        let mut pods: Vec<Vec<MovablePod>> = Vec::new();
        let mut states = Vec::new();
        for candidate in &input.candidates {
            let mut own: Vec<MovablePod> = candidate
                .pods
                .iter()
                .filter_map(|pod| Some(MovablePod { shape: shape_of[*pod]?, pod: *pod }))
                .collect();
            own.sort_unstable();
            for MovablePod { shape, .. } in &own {
                layout.place(candidate.host, Item { shape: *shape, level: 0, count: 1 });
            }
            states.push(if own.len() < candidate.pods.len() { State::Staying } else { State::Undecided });
            layout.bins[candidate.host].is_cordoned = candidate.is_outdated;
            pods.push(own);
        }
        for &index in due.unwrap_or_default() {
            states[index] = State::Due;
            layout.bins[input.candidates[index].host].is_cordoned = true;
        }
        let all: Vec<ShapeId> = (0..problem.shapes.len()).collect();
        absorb::onto_hosts(&mut layout, &all);
        layout.forget_waiting();

        let mut resource_prices = ResourcePrices::default();
        let items: Vec<Item> =
            layout.bins.iter().flat_map(|bin| &bin.items).map(|item| Item { level: 0, ..*item }).collect();
        resource_prices.price_items(&mut layout, items.into_iter(), None);
        resource_prices.is_frozen = true;
        let rank = |(index, candidate): (usize, &super::Candidate)| {
            let worth: f64 =
                layout.bins[candidate.host].items.iter().map(|item| resource_prices.worth(problem, item)).sum();
            // A bias towards the last search's choice keeps successive searches from changing their minds.
            let bias = if candidate.is_wanted { 0.8 } else { 1.0 };
            Ranked { index, efficiency: worth / candidate.price.max(1e-9) * bias }
        };
        let mut ranking: Vec<Ranked> = input.candidates.iter().enumerate().map(rank).collect();
        let kept = keepers::shares_to_keep(&layout, &input.candidates);
        let is_kept = |each: &Ranked| kept[each.index] > 0.5;
        ranking.sort_by(|a, b| is_kept(a).cmp(&is_kept(b)).then(a.efficiency.total_cmp(&b.efficiency)));
        let candidate_at: BTreeMap<BinId, usize> =
            input.candidates.iter().enumerate().map(|(index, each)| (each.host, index)).collect();
        let fixed = (0..problem.host_count()).filter(|host| !candidate_at.contains_key(host));
        let destinations = fixed.chain(ranking.iter().rev().map(|each| input.candidates[each.index].host)).collect();
        let step_limit = layout.steps + BASE_STEPS + STEPS_PER_POD * input.snapshot.pods.len();
        let allowances = due.map(|_| input.allowances.clone());
        Self {
            input,
            layout,
            resource_prices,
            states,
            ranking,
            destinations,
            candidate_at,
            pods,
            allowances,
            mixes: input.snapshot.pools.iter().map(|pool| pool.mix).collect(),
            step_limit,
            moves: Vec::new(),
        }
    }

    pub fn is_due(&self, index: usize) -> bool {
        matches!(self.states[index], State::Due | State::Removed)
    }

    /// Tries to start a move of the end state. The nodes that this leaves are free to stay or to join another set.
    pub fn try_planned(&mut self, set: &[usize]) {
        let is_outdated = self.input.candidates[set[0]].is_outdated;
        let affordable = (1..=set.len()).rev().find(|count| self.is_allowed(&set[..*count])).unwrap_or(0);
        let set = if is_outdated { &set[..affordable] } else { set };
        let preferred = if let [only] = set {
            self.input.candidates[*only].returns_above.map(Replacement::Preferred)
        } else {
            None
        };
        if affordable == 0 || !self.is_allowed(set) {
            return;
        }
        for replacement in [Replacement::Cheaper].into_iter().chain(preferred) {
            if self.try_removing(set, replacement) {
                break;
            }
        }
        for &index in set {
            if self.states[index] != State::Removed {
                self.states[index] = State::Undecided;
                self.layout.bins[self.input.candidates[index].host].is_cordoned = is_outdated;
            }
        }
    }

    /// Tries the undecided candidates, outdated ones first. Plain removals come before replacements, because they move
    /// the fewest pods for what they save.
    pub fn explore(&mut self) {
        let candidates = &self.input.candidates;
        let mut outdated: Vec<usize> = (0..candidates.len()).filter(|index| candidates[*index].is_outdated).collect();
        outdated.sort_by_key(|index| candidates[*index].allowance);
        for of_pool in outdated.chunk_by(|a, b| candidates[*a].allowance == candidates[*b].allowance) {
            let allowance = self.input.allowances[candidates[of_pool[0]].allowance];
            for set in of_pool.chunks(allowance.to_update.clamp(1, MAX_SET_SIZE)) {
                if !self.try_undecided(set, Replacement::Cheaper) && set.len() > 1 {
                    for index in set {
                        self.try_undecided(&[*index], Replacement::Cheaper);
                    }
                }
            }
        }
        if self.allowances.is_none() {
            let is_optional = |set: &&Vec<usize>| set.iter().all(|index| !candidates[*index].is_outdated);
            for set in self.input.planned_moves.iter().filter(is_optional) {
                self.try_undecided(set, Replacement::Cheaper);
            }
        }
        let optional: Vec<Ranked> =
            self.ranking.iter().copied().filter(|each| !candidates[each.index].is_outdated).collect();
        for Ranked { index, .. } in &optional {
            self.try_undecided(&[*index], Replacement::Nothing);
        }

        // A node whose pods are worth its price cannot be improved on, except by a reservation or a commitment.
        let limit = if self.has_reserved_room() { 1000.0 } else { 0.98 };
        let mut wasteful: Vec<usize> =
            optional.iter().filter(|each| each.efficiency < limit).map(|each| each.index).collect();
        wasteful.sort_by_key(|index| candidates[*index].allowance);
        for size in [MAX_SET_SIZE, 4, 3, 2] {
            wasteful.retain(|index| self.states[*index] == State::Undecided);
            for of_pool in wasteful.chunk_by(|a, b| candidates[*a].allowance == candidates[*b].allowance) {
                for set in of_pool.chunks_exact(size) {
                    self.try_undecided(set, Replacement::Cheaper);
                }
            }
        }
        for index in &wasteful {
            self.try_undecided(&[*index], Replacement::Cheaper);
        }
        for &Ranked { index, .. } in &optional {
            if let Some(weight) = candidates[index].returns_above {
                self.try_undecided(&[index], Replacement::Preferred(weight));
            }
        }
        if self.moves.is_empty() {
            self.try_at_random(wasteful);
        }
    }

    /// Tries to merge random sets of nodes. This is slow, so it runs only when nothing else was found.
    fn try_at_random(&mut self, mut wasteful: Vec<usize>) {
        let mut rng = Rng::with_seed(1);
        for _ in 0..(wasteful.len() * wasteful.len()).min(RANDOM_SETS) {
            wasteful.retain(|index| self.states[*index] == State::Undecided);
            let size = rng.usize(2..=4);
            let set = rng.choose_multiple(wasteful.iter().copied(), size);
            if set.len() > 1 {
                self.try_undecided(&set, Replacement::Cheaper);
            }
        }
    }

    fn has_reserved_room(&self) -> bool {
        self.layout.headroom.stocks.iter().any(|left| *left > 0)
    }

    fn try_undecided(&mut self, set: &[usize], replacement: Replacement) -> bool {
        self.layout.steps < self.step_limit
            && set.iter().all(|index| self.states[*index] == State::Undecided)
            && self.is_allowed(set)
            && self.try_removing(set, replacement)
    }

    fn is_allowed(&self, set: &[usize]) -> bool {
        let candidates = || set.iter().map(|index| &self.input.candidates[*index]);
        candidates().all(|candidate| {
            let allowed = match &self.allowances {
                None if candidate.is_outdated => usize::MAX,
                None => self.input.allowances[candidate.allowance].at_most,
                Some(left) if candidate.is_outdated => left[candidate.allowance].to_update,
                Some(left) => left[candidate.allowance].to_save,
            };
            candidates().filter(|other| other.allowance == candidate.allowance).count() <= allowed
        })
    }
}
