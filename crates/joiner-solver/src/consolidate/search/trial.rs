//! Tries one set of candidates for a [`Search`]: takes their pods off, finds them places, and evaluates the result.
//!
//! An accepted move stays in the layout, so that later trials see it. A rejected one is undone.

use std::collections::BTreeMap;

use joiner_model::limits::Mix;
use joiner_model::{CapacityType, PlannedNode};

use super::{MovablePod, Replacement, Search, State};
use crate::alternatives::Breadth;
use crate::consolidate::rehearsal;
use crate::consolidate::{Candidate, Move};
use crate::headroom::Stock;
use crate::layout::{Arrival, BinId, Item, REQUIRED_ONLY, ShapeLevel};
use crate::shapes::ShapeId;
use crate::space::{MEMORY, Vector};
use crate::spot_shares::{DIVERSITY_BUDGET, SpotShares};
use crate::tally::Domains;
use crate::{absorb, pack, report};

/// One spot node is replaced only if this many cheaper types suit, and by one of the cheapest so many. Otherwise it
/// would be replaced again and again down the price list.
const SPOT_TO_SPOT_TYPES: usize = 15;

/// The state of a candidate's host before a trial, which is restored if the trial fails.
struct EmptiedHost {
    host: BinId,
    was_cordoned: bool,
    items: Vec<Item>,
}

/// A set of candidates whose pods have been taken off and given new places, as far as there were any.
struct Trial {
    emptied: Vec<EmptiedHost>,
    shapes: Vec<ShapeId>,
    /// The bins from this one on are the trial's new nodes.
    first_new: BinId,
    arrivals: Vec<Arrival>,
}

impl Search<'_> {
    /// Gives the pools' limits what these candidates take of them, or with `sign` -1 takes it back.
    fn refund(&mut self, set: &[usize], sign: i64) {
        for candidate in set.iter().map(|index| &self.input.candidates[*index]) {
            let snapshot = &self.input.snapshot;
            let limits = snapshot.pools.get(candidate.pool.unwrap_or(0)).into_iter().flat_map(|pool| &pool.headroom);
            let charge: Vector = limits.map(|(name, _)| candidate.footprint.charge(name)).collect();
            self.layout.headroom.take(candidate.pool, &charge, -sign);
            let stock =
                candidate.commitment.map(|(at, amount)| Stock { index: snapshot.reservations.len() + at, amount });
            self.layout.headroom.take_stock(stock, -sign);
        }
    }

    /// Each pool's mix once these candidates are gone and these nodes have come.
    fn mixes_after(&self, set: &[usize], launches: &[PlannedNode]) -> Vec<Option<Mix>> {
        let mut mixes = self.mixes.clone();
        for candidate in set.iter().map(|index| &self.input.candidates[*index]) {
            let own = candidate.pool.and_then(|pool| mixes[pool].as_mut());
            if let Some(mix) = own {
                mix.add(-candidate.footprint.capacity.cpu, candidate.footprint.is_spot);
            }
        }
        for node in launches {
            let pool = &self.input.snapshot.pools[node.pool];
            if let Some(mix) = &mut mixes[node.pool] {
                crate::mix::add_worst_case(mix, pool, node);
            }
        }
        mixes
    }

    /// Returns whether a move of the set, or of a part of it, was accepted. Hosts whose pods changed lately take pods
    /// only from outdated nodes.
    pub(super) fn try_removing(&mut self, set: &[usize], replacement: Replacement) -> bool {
        let barred = if self.input.candidates[set[0]].is_outdated { &[][..] } else { &self.input.recently_changed };
        let newly_cordoned: Vec<BinId> =
            barred.iter().copied().filter(|host| !self.layout.bins[*host].is_cordoned).collect();
        for host in &newly_cordoned {
            self.layout.bins[*host].is_cordoned = true;
        }
        let needs_review = set.len() > 1 && !self.input.candidates[set[0]].is_outdated;
        let set = if needs_review { self.without_bystanders(set) } else { Some(set.to_vec()) };
        let is_removed = set.is_some_and(|set| self.try_moving(&set, replacement));
        for host in &newly_cordoned {
            self.layout.bins[*host].is_cordoned = false;
        }
        is_removed
    }

    /// Leaves out each node that adds less to the set's saving than its own disruption is worth. Returns `None` if the
    /// whole set saves too little.
    fn without_bystanders(&mut self, set: &[usize]) -> Option<Vec<usize>> {
        let candidates = &self.input.candidates;
        let min_saving: f64 = set.iter().map(|index| candidates[*index].min_saving).sum();
        let mut saving = self.estimate_saving(set).filter(|saving| *saving >= min_saving)?;
        let mut kept = set.to_vec();
        // Sets list their best used nodes last.
        for index in set.iter().rev() {
            let rest: Vec<usize> = kept.iter().copied().filter(|other| other != index).collect();
            if !rest.is_empty()
                && let Some(saving_without) = self.estimate_saving(&rest)
                && saving - saving_without < candidates[*index].min_saving.max(1e-9)
            {
                kept = rest;
                saving = saving_without;
            }
        }
        Some(kept)
    }

    /// What removing the set would save if no gate stood in the way, or `None` if its pods would not all get a place.
    fn estimate_saving(&mut self, set: &[usize]) -> Option<f64> {
        let trial = self.begin_trial(set, Replacement::Cheaper);
        let layout = &self.layout;
        let old_cost: f64 = set.iter().map(|index| self.input.candidates[*index].price).sum();
        let new_cost: f64 = (trial.first_new..layout.bins.len()).map(|bin| layout.size(bin).cost).sum();
        let is_complete = trial.shapes.iter().all(|shape| layout.unplaced[*shape] == 0);
        self.undo_trial(set, trial);
        is_complete.then_some(old_cost - new_cost)
    }

    fn try_moving(&mut self, set: &[usize], replacement: Replacement) -> bool {
        let mut trial = self.begin_trial(set, replacement);
        let Some(found) = self.evaluate(set, replacement, &trial.shapes, trial.first_new, &mut trial.arrivals) else {
            self.undo_trial(set, trial);
            return false;
        };
        self.accept(found, trial.first_new, &trial.arrivals);
        true
    }

    fn begin_trial(&mut self, set: &[usize], replacement: Replacement) -> Trial {
        // The nodes stay in the topology, as they do for the scheduler while they drain.
        let mut before: Vec<EmptiedHost> = Vec::new();
        for index in set {
            let host = self.input.candidates[*index].host;
            let was_cordoned = std::mem::replace(&mut self.layout.bins[host].is_cordoned, true);
            before.push(EmptiedHost { host, was_cordoned, items: self.layout.empty(host) });
        }
        let mut shapes: Vec<ShapeId> =
            before.iter().flat_map(|emptied| &emptied.items).map(|item| item.shape).collect();
        shapes.sort_unstable();
        shapes.dedup();
        self.refund(set, 1);
        let first_new = self.layout.bins.len();
        let max_cost_for =
            |each: &Candidate| if each.is_outdated { f64::INFINITY } else { each.price - each.min_saving };
        let max_cost = match replacement {
            Replacement::Nothing => None,
            Replacement::Cheaper => Some(set.iter().map(|index| max_cost_for(&self.input.candidates[*index])).sum()),
            Replacement::Preferred(_) => Some(f64::INFINITY),
        };
        for (mix, headroom) in self.mixes_after(set, &[]).into_iter().zip(&mut self.layout.headroom.by_pool) {
            if let Some(mix) = mix {
                crate::mix::limit_spot(headroom, mix.spot_room());
            }
        }
        let arrivals = self.reschedule(&shapes, max_cost);
        Trial { emptied: before, shapes, first_new, arrivals }
    }

    fn undo_trial(&mut self, set: &[usize], mut trial: Trial) {
        rehearsal::take_back(&mut self.layout, &mut trial.arrivals);
        while self.layout.bins.len() > trial.first_new {
            self.layout.undo_open();
        }
        self.refund(set, -1);
        for EmptiedHost { host, was_cordoned, items } in trial.emptied {
            self.layout.bins[host].is_cordoned = was_cordoned;
            for item in items {
                self.layout.place(host, item);
            }
        }
    }

    /// A move must not cost a pod a preference that it has now, or provisioning's work would be undone.
    /// Without a `max_cost`, no node is launched.
    fn reschedule(&mut self, shapes: &[ShapeId], max_cost: Option<f64>) -> Vec<Arrival> {
        let first_new = self.layout.bins.len();
        let has_reserved_room = self.has_reserved_room();
        let layout = &mut self.layout;
        let at = |level: usize| -> Vec<ShapeLevel> {
            shapes.iter().map(|shape| ShapeLevel { shape: *shape, level }).collect()
        };
        layout.find_launchable_domains(shapes, Domains::Launchable);
        let mut arrivals = absorb::first_fit(layout, &at(0), &self.destinations);
        // Only reserved nodes cost less than their pods are worth.
        let displaced = shapes.iter().map(|shape| Item { shape: *shape, level: 0, count: layout.unplaced[*shape] });
        let worth: f64 = displaced.map(|item| self.resource_prices.worth(layout.problem, &item)).sum();
        if max_cost.is_some_and(|max_cost| has_reserved_room || worth < max_cost) {
            pack::by_preference_and_weight(layout, shapes, Some(&mut self.resource_prices));
            arrivals.extend(absorb::first_fit(layout, &at(REQUIRED_ONLY), &self.destinations));
            // Under a limit on nodes, the sizes that are cheapest for their pods may leave some over.
            if max_cost == Some(f64::INFINITY) {
                absorb::with_growth(layout, shapes);
            }
            for (bin, new) in layout.bins.iter().enumerate().skip(first_new) {
                for item in &new.items {
                    arrivals.push(Arrival { bin, item: *item });
                }
            }
        }
        arrivals
    }

    /// Returns the move, if every pod has a place and the move is worth making and safe.
    fn evaluate(
        &mut self,
        set: &[usize],
        replacement: Replacement,
        shapes: &[ShapeId],
        first_new: BinId,
        arrivals: &mut Vec<Arrival>,
    ) -> Option<Move> {
        let removed = || set.iter().map(|index| &self.input.candidates[*index]);
        let layout = &mut self.layout;
        let is_outdated = self.input.candidates[set[0]].is_outdated;
        let at_any_price = is_outdated || matches!(replacement, Replacement::Preferred(_));
        let min_weight = layout.bins[first_new..].iter().map(|bin| layout.problem.weight(bin.site)).min();
        if matches!(replacement, Replacement::Preferred(own) if min_weight <= Some(own)) {
            return None;
        }
        let old_cost: f64 = removed().map(|each| each.price).sum();
        let min_saving: f64 = removed().map(|each| each.min_saving).sum();
        let new_cost: f64 = (first_new..layout.bins.len()).map(|bin| layout.size(bin).cost).sum();
        let saves_too_little =
            first_new < layout.bins.len() && new_cost >= old_cost - min_saving.max(1e-9) || old_cost < min_saving;
        if saves_too_little && !at_any_price || shapes.iter().any(|shape| layout.unplaced[*shape] > 0) {
            return None;
        }
        layout.tally.promises = false;
        let max_cost = if at_any_price { 1.2 * new_cost } else { old_cost - min_saving.max(1e-9) };
        // Only the moves that would start now are rehearsed.
        let mut rehearsed = None;
        if self.allowances.is_some() {
            rehearsed = rehearsal::enlarge_until_sound(layout, arrivals, first_new, max_cost);
            if rehearsed.is_none() && !(is_outdated && rehearsal::can_bind_as_planned(layout, arrivals)) {
                return None;
            }
        }
        let new_cost: f64 = (first_new..layout.bins.len()).map(|bin| layout.size(bin).cost).sum();
        // Whichever alternatives the cloud picks, the move must still save.
        let markup = if at_any_price { f64::INFINITY } else { (old_cost - min_saving.max(1e-9)) / new_cost.max(1e-9) };
        let mut waiting: BTreeMap<ShapeId, Vec<usize>> = BTreeMap::new();
        for MovablePod { shape, pod } in set.iter().flat_map(|index| &self.pods[*index]) {
            waiting.entry(*shape).or_default().push(*pod);
        }
        let mut headroom = layout.headroom.clone();
        let spot_nodes = if at_any_price { 0 } else { removed().filter(|each| each.footprint.is_spot).count() };
        let mut launches = Vec::new();
        for bin in first_new..layout.bins.len() {
            // A smaller type might hold the planned pods, but it was not rehearsed.
            let free = layout.size(bin).room.iter().zip(&layout.bins[bin].used).enumerate();
            let kept_free: Vector =
                free.map(|(index, (room, used))| if index <= MEMORY { (room - used) * 3 / 4 } else { 0 }).collect();
            layout.set_spare(bin, kept_free);
            let breadth = if spot_nodes == 1 && layout.is_spot(bin) {
                Breadth::Cheapest(SPOT_TO_SPOT_TYPES)
            } else {
                Breadth::NearInPrice
            };
            let roomy = report::node(layout, bin, &mut headroom, markup, breadth);
            layout.set_spare(bin, layout.problem.space.zero());
            let mut node = roomy.filter(|node| !node.min_values_relaxed)?;
            for item in &layout.bins[bin].items {
                let pods = waiting.entry(item.shape).or_default();
                node.pods.extend(pods.drain(pods.len().saturating_sub(item.count)..));
            }
            for pod in &node.pods {
                node.requests += &self.input.snapshot.pods[*pod].spec.requests;
            }
            launches.push(node);
        }
        if spot_nodes > 0 && !launches.iter().all(|node| self.may_replace_spot(node, spot_nodes)) {
            return None;
        }
        // A node that only expected pods need would be bought on a guess.
        if !is_outdated && launches.iter().any(|node| node.pods.is_empty()) {
            return None;
        }
        if spot_nodes > 0 && self.concentrates_spot(set, &launches, old_cost - new_cost) {
            return None;
        }
        // One failed launch would waste the others.
        let has_no_choice = is_outdated && set.len() == 1;
        if !has_no_choice && launches.len() > 1 && launches.iter().any(|node| self.is_unproven(node)) {
            return None;
        }
        if !is_outdated && launches.iter().any(|node| self.is_unlikely_to_start(node)) {
            return None;
        }
        if self.miscounts_a_spread(set) || self.adds_a_domain_for_others(&launches) {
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
        if !layout.affinities_hold(shapes) {
            return None;
        }
        layout.headroom = headroom;
        let hosts = self.input.snapshot.hosts.len();
        let destinations = arrivals.iter().map(|arrival| arrival.bin).filter(|bin| *bin < hosts).collect();
        Some(Move { removes: set.to_vec(), launches, destinations, saving })
    }

    /// Whether a replacement must go to a spot offering that has much of its pool already, for less than spreading spot
    /// may cost. Such a move would undo what a launch has paid for.
    fn concentrates_spot(&self, set: &[usize], launches: &[PlannedNode], saving: f64) -> bool {
        let snapshot = &self.input.snapshot;
        let leaving: Vec<usize> = set.iter().map(|index| self.input.candidates[*index].host).collect();
        launches.iter().any(|node| {
            let mut shares = SpotShares::of(snapshot, node.pool, &leaving);
            for launch in launches.iter().filter(|launch| launch.pool == node.pool) {
                shares.add_to_total(launch.offering);
            }
            let own_cpu = snapshot.pools[node.pool].catalog.instance_type(node.offering).capacity.cpu;
            let pool_price = node.price * shares.cpu as f64 / own_cpu.max(1) as f64;
            saving < DIVERSITY_BUDGET * pool_price && node.alternatives.iter().all(|id| shares.is_concentrated(*id))
        })
    }

    fn is_unproven(&self, node: &PlannedNode) -> bool {
        self.input.snapshot.unproven_zones.iter().any(|zone| zone == node.zone(&self.input.snapshot))
    }

    fn is_unlikely_to_start(&self, node: &PlannedNode) -> bool {
        self.input.zones_of_failed_starts.iter().any(|zone| zone == node.zone(&self.input.snapshot))
    }

    fn may_replace_spot(&self, node: &PlannedNode, replaced: usize) -> bool {
        let offerings = &self.input.snapshot.pools[node.pool].catalog.offerings;
        let types: std::collections::BTreeSet<usize> =
            node.alternatives.iter().map(|id| offerings[*id].instance_type).collect();
        offerings[node.offering].capacity_type != CapacityType::Spot
            || self.input.spot_to_spot && (replaced > 1 || types.len() >= SPOT_TO_SPOT_TYPES)
    }

    fn accept(&mut self, found: Move, first_new: BinId, arrivals: &[Arrival]) {
        for index in arrivals.iter().filter_map(|arrival| self.candidate_at.get(&arrival.bin)) {
            self.states[*index] = State::Staying;
        }
        // No other move may depend on this one.
        for bin in &mut self.layout.bins[first_new..] {
            bin.is_cordoned = true;
        }
        for &index in &found.removes {
            self.states[index] = State::Removed;
            if let Some(left) = self.allowances.as_mut().map(|all| &mut all[self.input.candidates[index].allowance]) {
                left.to_save = left.to_save.saturating_sub(1);
                left.to_update = left.to_update.saturating_sub(1);
            }
        }
        // The move may be aborted, so other moves must not spend what it frees of the limits.
        self.refund(&found.removes, -1);
        for (after, mix) in self.mixes_after(&found.removes, &found.launches).into_iter().zip(&mut self.mixes) {
            // Nor may a move that starts now count on the room for spot that another one makes.
            let makes_room = after.map(Mix::spot_room) > mix.map(Mix::spot_room);
            if !makes_room || self.allowances.is_none() {
                *mix = after;
            }
        }
        self.moves.push(found);
    }
}
