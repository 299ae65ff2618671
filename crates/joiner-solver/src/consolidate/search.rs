//! Tries sets of candidates on one layout, in which every pod starts where it is now.

use std::collections::BTreeMap;

use fastrand::Rng;
use joiner_model::limits::Mix;
use joiner_model::{Market, PlannedNode};

use super::rehearsal::{self, Arrival};
use super::{Allowance, Move, Survey};
use crate::budget::Stock;
use crate::layout::{BinId, Item, Layout, REQUIRED_ONLY};
use crate::pack::{self, Appraiser};
use crate::problem::Problem;
use crate::shapes::ShapeId;
use crate::space::{MEMORY, Vector};
use crate::tally::Reach;
use crate::{absorb, report};

/// Larger sets gain little, and one late arrival would void them whole.
const LARGEST_SET: usize = 8;
const RANDOM_SETS: usize = 150;
const BASE_WORK: usize = 3_000_000;
const WORK_PER_POD: usize = 300;
/// Fewer cheaper types than this, and one spot node would be replaced again and again down the price list.
const SPOT_TO_SPOT_TYPES: usize = 15;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Undecided,
    Due,
    /// It is given pods, or holds one that cannot move.
    Staying,
    Removed,
}

/// What a move may launch.
#[derive(Clone, Copy, PartialEq)]
enum Scope {
    Nothing,
    /// Nodes that save money, unless the old ones are outdated.
    Cheaper,
    /// Nodes at any price, but only in pools of more than this weight.
    Preferred(i32),
}

pub struct Search<'a> {
    survey: &'a Survey,
    layout: Layout<'a>,
    appraiser: Appraiser,
    states: Vec<State>,
    /// Candidates by the worth of their pods for their price, lowest first.
    ranking: Vec<(f64, usize)>,
    /// Hosts in the order in which they are filled: those likeliest to stay first.
    destinations: Vec<BinId>,
    candidate_at: BTreeMap<BinId, usize>,
    /// For each candidate, its pods by shape.
    pods: Vec<Vec<(ShapeId, usize)>>,
    /// `None` when looking for the end state.
    allowances: Option<Vec<Allowance>>,
    /// By pool, after the moves so far.
    mixes: Vec<Option<Mix>>,
    deadline: usize,
    pub moves: Vec<Move>,
}

impl<'a> Search<'a> {
    /// With `due` from the end state, the search is for moves to start now.
    pub fn new(problem: &'a Problem<'a>, survey: &'a Survey, due: Option<&[usize]>) -> Self {
        let mut layout = Layout::new(problem);
        let mut shape_of = vec![None; survey.snapshot.pods.len()];
        problem
            .shapes
            .iter()
            .enumerate()
            .for_each(|(id, shape)| shape.pods.iter().for_each(|pod| shape_of[*pod] = Some(id)));
        let mut pods: Vec<Vec<(ShapeId, usize)>> = Vec::new();
        let mut states = Vec::new();
        for candidate in &survey.candidates {
            let mut own: Vec<(ShapeId, usize)> =
                candidate.pods.iter().filter_map(|pod| Some((shape_of[*pod]?, *pod))).collect();
            own.sort_unstable();
            own.iter().for_each(|(shape, _)| layout.place(candidate.host, Item { shape: *shape, level: 0, count: 1 }));
            states.push(if own.len() < candidate.pods.len() { State::Staying } else { State::Undecided });
            layout.bins[candidate.host].is_shut = candidate.is_outdated;
            pods.push(own);
        }
        for &index in due.unwrap_or_default() {
            (states[index], layout.bins[survey.candidates[index].host].is_shut) = (State::Due, true);
        }
        let all: Vec<ShapeId> = (0..problem.shapes.len()).collect();
        absorb::onto_hosts(&mut layout, &all);
        layout.forget_waiting();

        let mut appraiser = Appraiser::default();
        let items: Vec<Item> =
            layout.bins.iter().flat_map(|bin| &bin.items).map(|item| Item { level: 0, ..*item }).collect();
        appraiser.appraise(&mut layout, items.into_iter(), None);
        appraiser.is_frozen = true;
        let rank = |(index, candidate): (usize, &super::Candidate)| {
            let worth: f64 = layout.bins[candidate.host].items.iter().map(|item| appraiser.worth(problem, item)).sum();
            // A lean towards the last search's choice keeps successive searches on one course.
            (worth / candidate.price.max(1e-9) * if candidate.is_wanted { 0.8 } else { 1.0 }, index)
        };
        let mut ranking: Vec<(f64, usize)> = survey.candidates.iter().enumerate().map(rank).collect();
        ranking.sort_by(|a, b| a.0.total_cmp(&b.0));
        let candidate_at: BTreeMap<BinId, usize> =
            survey.candidates.iter().enumerate().map(|(index, each)| (each.host, index)).collect();
        let fixed = (0..problem.host_count()).filter(|host| !candidate_at.contains_key(host));
        let destinations = fixed.chain(ranking.iter().rev().map(|(_, index)| survey.candidates[*index].host)).collect();
        let deadline = layout.work + BASE_WORK + WORK_PER_POD * survey.snapshot.pods.len();
        let allowances = due.map(|_| survey.allowances.clone());
        Self {
            survey,
            layout,
            appraiser,
            states,
            ranking,
            destinations,
            candidate_at,
            pods,
            allowances,
            mixes: survey.snapshot.pools.iter().map(|pool| pool.mix).collect(),
            deadline,
            moves: Vec::new(),
        }
    }

    pub fn is_due(&self, index: usize) -> bool {
        matches!(self.states[index], State::Due | State::Removed)
    }

    /// A move of the end state. If it fails the rehearsal, its nodes are free to stay or to join another set.
    pub fn try_planned(&mut self, set: &[usize]) {
        let is_outdated = self.survey.candidates[set[0]].is_outdated;
        let affordable = (1..=set.len()).rev().find(|count| self.is_allowed(&set[..*count])).unwrap_or(0);
        let set = if is_outdated { &set[..affordable] } else { set };
        let home =
            if let [only] = set { self.survey.candidates[*only].returns_above.map(Scope::Preferred) } else { None };
        let mut scopes = [Scope::Cheaper].into_iter().chain(home);
        if affordable > 0 && self.is_allowed(set) && !scopes.any(|scope| self.try_removing(set, scope)) {
            for &index in set {
                (self.states[index], self.layout.bins[self.survey.candidates[index].host].is_shut) =
                    (State::Undecided, is_outdated);
            }
        }
    }

    /// Removals come before replacements, as they move the fewest pods for what they save.
    pub fn explore(&mut self) {
        let candidates = &self.survey.candidates;
        let mut outdated: Vec<usize> = (0..candidates.len()).filter(|index| candidates[*index].is_outdated).collect();
        outdated.sort_by_key(|index| candidates[*index].allowance);
        for of_pool in outdated.chunk_by(|a, b| candidates[*a].allowance == candidates[*b].allowance) {
            for set in
                of_pool.chunks(self.survey.allowances[candidates[of_pool[0]].allowance].to_update.clamp(1, LARGEST_SET))
            {
                if !self.try_undecided(set, Scope::Cheaper) && set.len() > 1 {
                    set.iter().for_each(|index| _ = self.try_undecided(&[*index], Scope::Cheaper));
                }
            }
        }
        if self.allowances.is_none() {
            let is_optional = |set: &&Vec<usize>| set.iter().all(|index| !candidates[*index].is_outdated);
            self.survey.course.iter().filter(is_optional).for_each(|set| _ = self.try_undecided(set, Scope::Cheaper));
        }
        let optional: Vec<(f64, usize)> =
            self.ranking.iter().copied().filter(|(_, index)| !candidates[*index].is_outdated).collect();
        optional.iter().for_each(|(_, index)| _ = self.try_undecided(&[*index], Scope::Nothing));

        // A node whose pods are worth its price cannot be improved on, except by a reservation or a commitment.
        let limit = if self.has_reserved_room() { 1000.0 } else { 0.98 };
        let mut wasteful: Vec<usize> =
            optional.iter().filter(|(worth, _)| *worth < limit).map(|(_, index)| *index).collect();
        wasteful.sort_by_key(|index| candidates[*index].allowance);
        for size in [LARGEST_SET, 4, 3, 2] {
            wasteful.retain(|index| self.states[*index] == State::Undecided);
            for of_pool in wasteful.chunk_by(|a, b| candidates[*a].allowance == candidates[*b].allowance) {
                of_pool.chunks_exact(size).for_each(|set| _ = self.try_undecided(set, Scope::Cheaper));
            }
        }
        wasteful.iter().for_each(|index| _ = self.try_undecided(&[*index], Scope::Cheaper));
        for (index, weight) in
            optional.iter().filter_map(|(_, index)| Some((*index, candidates[*index].returns_above?)))
        {
            self.try_undecided(&[index], Scope::Preferred(weight));
        }
        if self.moves.is_empty() {
            self.try_at_random(wasteful);
        }
    }

    /// The slow way to a merge, kept for when there is nothing else to do.
    fn try_at_random(&mut self, mut wasteful: Vec<usize>) {
        let mut dice = Rng::with_seed(1);
        for _ in 0..(wasteful.len() * wasteful.len()).min(RANDOM_SETS) {
            wasteful.retain(|index| self.states[*index] == State::Undecided);
            let size = dice.usize(2..=4);
            let set = dice.choose_multiple(wasteful.iter().copied(), size);
            if set.len() > 1 {
                self.try_undecided(&set, Scope::Cheaper);
            }
        }
    }

    fn has_reserved_room(&self) -> bool {
        self.layout.budget.stocks.iter().any(|left| *left > 0)
    }

    fn try_undecided(&mut self, set: &[usize], scope: Scope) -> bool {
        self.layout.work < self.deadline
            && set.iter().all(|index| self.states[*index] == State::Undecided)
            && self.is_allowed(set)
            && self.try_removing(set, scope)
    }

    fn is_allowed(&self, set: &[usize]) -> bool {
        let candidates = || set.iter().map(|index| &self.survey.candidates[*index]);
        candidates().all(|candidate| {
            let most = match &self.allowances {
                None if candidate.is_outdated => usize::MAX,
                None => self.survey.allowances[candidate.allowance].at_most,
                Some(left) if candidate.is_outdated => left[candidate.allowance].to_update,
                Some(left) => left[candidate.allowance].to_save,
            };
            candidates().filter(|other| other.allowance == candidate.allowance).count() <= most
        })
    }

    /// Gives the pools' limits what these candidates take of them, or with `sign` -1 takes it back.
    fn refund(&mut self, set: &[usize], sign: i64) {
        for candidate in set.iter().map(|index| &self.survey.candidates[*index]) {
            let snapshot = &self.survey.snapshot;
            let limits = snapshot.pools.get(candidate.pool.unwrap_or(0)).into_iter().flat_map(|pool| &pool.headroom);
            let charge: Vector = limits.map(|(name, _)| candidate.footprint.charge(name)).collect();
            self.layout.budget.take(candidate.pool, &charge, -sign);
            let stock =
                candidate.commitment.map(|(at, amount)| Stock { index: snapshot.reservations.len() + at, amount });
            self.layout.budget.take_stock(stock, -sign);
        }
    }

    /// Each pool's mix once these candidates are gone and these nodes have come.
    fn mixes_after(&self, set: &[usize], launches: &[PlannedNode]) -> Vec<Option<Mix>> {
        let mut mixes = self.mixes.clone();
        for candidate in set.iter().map(|index| &self.survey.candidates[*index]) {
            let own = candidate.pool.and_then(|pool| mixes[pool].as_mut());
            own.into_iter().for_each(|mix| mix.add(-candidate.footprint.capacity.cpu, candidate.footprint.is_spot));
        }
        for node in launches {
            let pool = &self.survey.snapshot.pools[node.pool];
            mixes[node.pool].iter_mut().for_each(|mix| crate::mix::add_worst_case(mix, pool, node));
        }
        mixes
    }

    fn try_removing(&mut self, set: &[usize], scope: Scope) -> bool {
        let barred = if self.survey.candidates[set[0]].is_outdated { &[][..] } else { &self.survey.restless };
        let were_open: Vec<BinId> = barred.iter().copied().filter(|host| !self.layout.bins[*host].is_shut).collect();
        were_open.iter().for_each(|host| self.layout.bins[*host].is_shut = true);
        let is_removed = self.try_moving(set, scope);
        were_open.iter().for_each(|host| self.layout.bins[*host].is_shut = false);
        is_removed
    }

    fn try_moving(&mut self, set: &[usize], scope: Scope) -> bool {
        let hosts: Vec<BinId> = set.iter().map(|index| self.survey.candidates[*index].host).collect();
        // The nodes stay in the topology, as they do for the scheduler while they drain.
        let before: Vec<(bool, Vec<Item>)> = hosts
            .iter()
            .map(|host| (std::mem::replace(&mut self.layout.bins[*host].is_shut, true), self.layout.empty(*host)))
            .collect();
        let mut shapes: Vec<ShapeId> = before.iter().flat_map(|(_, items)| items).map(|item| item.shape).collect();
        shapes.sort_unstable();
        shapes.dedup();
        self.refund(set, 1);
        let first_new = self.layout.bins.len();
        let worthwhile =
            |each: &super::Candidate| if each.is_outdated { f64::INFINITY } else { each.price - each.toll };
        let budget = match scope {
            Scope::Nothing => None,
            Scope::Cheaper => Some(set.iter().map(|index| worthwhile(&self.survey.candidates[*index])).sum()),
            Scope::Preferred(_) => Some(f64::INFINITY),
        };
        for (mix, headroom) in self.mixes_after(set, &[]).into_iter().zip(&mut self.layout.budget.headroom) {
            mix.into_iter().for_each(|mix| crate::mix::limit_spot(headroom, mix.spot_room()));
        }
        let mut arrivals = self.rehouse(&shapes, budget);
        let found = self.judge(set, scope, &shapes, first_new, &mut arrivals);
        if let Some(found) = found {
            self.accept(found, first_new, &arrivals);
            return true;
        }
        rehearsal::take_back(&mut self.layout, &mut arrivals);
        while self.layout.bins.len() > first_new {
            self.layout.undo_open();
        }
        self.refund(set, -1);
        for (host, (was_shut, items)) in hosts.into_iter().zip(before) {
            self.layout.bins[host].is_shut = was_shut;
            items.into_iter().for_each(|item| self.layout.place(host, item));
        }
        false
    }

    /// A move must not cost a pod a preference that a node could meet, or provisioning's work would be undone.
    /// Without a `budget`, no node is launched.
    fn rehouse(&mut self, shapes: &[ShapeId], budget: Option<f64>) -> Vec<Arrival> {
        let (first_new, has_reserved_room, layout) =
            (self.layout.bins.len(), self.has_reserved_room(), &mut self.layout);
        let at = |level: usize| -> Vec<(ShapeId, usize)> { shapes.iter().map(|shape| (*shape, level)).collect() };
        layout.survey(shapes, Reach::Hoped);
        let mut arrivals = absorb::first_fit(layout, &at(0), &self.destinations);
        // Only reserved nodes cost less than their pods are worth.
        let homeless = shapes.iter().map(|shape| Item { shape: *shape, level: 0, count: layout.left[*shape] });
        let worth: f64 = homeless.map(|item| self.appraiser.worth(layout.problem, &item)).sum();
        if budget.is_some_and(|budget| has_reserved_room || worth < budget) {
            pack::by_preference_and_weight(layout, shapes, Some(&mut self.appraiser));
            arrivals.extend(absorb::first_fit(layout, &at(REQUIRED_ONLY), &self.destinations));
            arrivals.extend(
                layout
                    .bins
                    .iter()
                    .enumerate()
                    .skip(first_new)
                    .flat_map(|(bin, new)| new.items.iter().map(move |item| (bin, *item))),
            );
        }
        arrivals
    }

    fn judge(
        &mut self,
        set: &[usize],
        scope: Scope,
        shapes: &[ShapeId],
        first_new: BinId,
        arrivals: &mut Vec<Arrival>,
    ) -> Option<Move> {
        let removed = || set.iter().map(|index| &self.survey.candidates[*index]);
        let (layout, is_outdated) = (&mut self.layout, self.survey.candidates[set[0]].is_outdated);
        let is_priceless = is_outdated || matches!(scope, Scope::Preferred(_));
        let lightest = layout.bins[first_new..].iter().map(|bin| layout.problem.weight(bin.site)).min();
        if matches!(scope, Scope::Preferred(own) if lightest <= Some(own)) {
            return None;
        }
        let (old_cost, toll): (f64, f64) =
            (removed().map(|each| each.price).sum(), removed().map(|each| each.toll).sum());
        let new_cost: f64 = (first_new..layout.bins.len()).map(|bin| layout.size(bin).cost).sum();
        let is_dear = first_new < layout.bins.len() && new_cost >= old_cost - toll.max(1e-9) || old_cost < toll;
        if is_dear && !is_priceless || shapes.iter().any(|shape| layout.left[*shape] > 0) {
            return None;
        }
        layout.tally.promises = false;
        let budget = if is_priceless { 1.2 * new_cost } else { old_cost - toll.max(1e-9) };
        let rehearsed =
            self.allowances.as_ref().and_then(|_| rehearsal::make_hold(layout, arrivals, first_new, budget));
        if self.allowances.is_some() && rehearsed.is_none() && !(is_outdated && rehearsal::can_follow(layout, arrivals))
        {
            return None;
        }
        let new_cost: f64 = (first_new..layout.bins.len()).map(|bin| layout.size(bin).cost).sum();
        // Whichever alternatives EC2 picks, the move must still save.
        let markup = if is_priceless { f64::INFINITY } else { (old_cost - toll.max(1e-9)) / new_cost.max(1e-9) };
        let mut waiting: BTreeMap<ShapeId, Vec<usize>> = BTreeMap::new();
        set.iter()
            .flat_map(|index| &self.pods[*index])
            .for_each(|(shape, pod)| waiting.entry(*shape).or_default().push(*pod));
        let mut spare = layout.budget.clone();
        let mut launches = Vec::new();
        for bin in first_new..layout.bins.len() {
            // A smaller type might hold the planned pods, but it was not rehearsed.
            let free = layout.size(bin).room.iter().zip(&layout.bins[bin].used).enumerate();
            let kept_free: Vector =
                free.map(|(index, (room, used))| if index <= MEMORY { (room - used) * 3 / 4 } else { 0 }).collect();
            layout.set_spare(bin, kept_free);
            let roomy = report::node(layout, bin, &mut spare, markup);
            layout.set_spare(bin, layout.problem.space.zero());
            let mut node = roomy.filter(|node| !node.min_values_relaxed)?;
            for item in &layout.bins[bin].items {
                let pods = waiting.entry(item.shape).or_default();
                node.pods.extend(pods.drain(pods.len().saturating_sub(item.count)..));
            }
            node.pods.iter().for_each(|pod| node.requests += &self.survey.snapshot.pods[*pod].spec.requests);
            launches.push(node);
        }
        let swaps_spot = !is_priceless && removed().all(|each| each.footprint.is_spot);
        if swaps_spot && !launches.iter().all(|node| self.may_replace_spot(node, set.len())) {
            return None;
        }
        let worsens = |(before, after): (&Option<Mix>, Option<Mix>)| {
            before.zip(after).is_some_and(|(before, after)| after.spot_room() < before.spot_room().min(0))
        };
        if !is_outdated && self.mixes.iter().zip(self.mixes_after(set, &launches)).any(worsens) {
            return None;
        }
        let layout = &mut self.layout;
        if let Some(rehearsed) = rehearsed {
            rehearsal::replace(layout, arrivals, rehearsed);
        }
        let added =
            |bin: BinId| if layout.size(bin).stock.is_some() { layout.size(bin).cost } else { layout.size(bin).price };
        let saving = old_cost - (first_new..layout.bins.len()).map(added).sum::<f64>();
        layout.joins_hold(shapes).then(|| {
            layout.budget = spare;
            Move { removes: set.to_vec(), launches, saving }
        })
    }

    fn may_replace_spot(&self, node: &PlannedNode, replaced: usize) -> bool {
        let offerings = &self.survey.snapshot.pools[node.pool].catalog.offerings;
        let types: std::collections::BTreeSet<usize> =
            node.alternatives.iter().map(|id| offerings[*id].instance_type).collect();
        offerings[node.offering].market != Market::Spot
            || self.survey.spot_to_spot && (replaced > 1 || types.len() >= SPOT_TO_SPOT_TYPES)
    }

    fn accept(&mut self, found: Move, first_new: BinId, arrivals: &[Arrival]) {
        for index in arrivals.iter().filter_map(|(bin, _)| self.candidate_at.get(bin)) {
            self.states[*index] = State::Staying;
        }
        // No other move may depend on this one.
        self.layout.bins[first_new..].iter_mut().for_each(|bin| bin.is_shut = true);
        for &index in &found.removes {
            self.states[index] = State::Removed;
            if let Some(left) = self.allowances.as_mut().map(|all| &mut all[self.survey.candidates[index].allowance]) {
                (left.to_save, left.to_update) = (left.to_save.saturating_sub(1), left.to_update.saturating_sub(1));
            }
        }
        // It may be called off, so what it frees of the limits is not for others to spend.
        self.refund(&found.removes, -1);
        self.mixes = self.mixes_after(&found.removes, &found.launches);
        self.moves.push(found);
    }
}
