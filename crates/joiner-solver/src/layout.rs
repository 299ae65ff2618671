//! Owns a solution in the making: the bins, and which pods are in them.
//!
//! Every step of the search changes a [`Layout`] through its methods, which keep the [`Tally`] and the [`Headroom`] up
//! to date. Every change has an exact inverse, so the search can try things in place.

use joiner_model::CapacityType;
use rustc_hash::FxHashMap;

use crate::counters::{Check, HOST_KEY};
use crate::headroom::Headroom;
use crate::problem::Problem;
use crate::shapes::{Shape, ShapeId, SharedVolume};
use crate::sites::{SiteId, Size};
use crate::space::{Vector, add, fits, fits_beside, times_beside};
use crate::tally::{BinAt, Domains, Tally};

pub type BinId = usize;

/// The level of a shape's last relaxation, which has no preference left.
pub const REQUIRED_ONLY: usize = usize::MAX;

/// Pods of one shape in one bin.
#[derive(Clone, Copy, Debug)]
pub struct Item {
    pub shape: ShapeId,
    /// The level of relaxation that the pods were placed at.
    pub level: usize,
    pub count: usize,
}

/// A shape, and how far its preferences are relaxed while it is being placed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ShapeLevel {
    pub shape: ShapeId,
    pub level: usize,
}

/// Pods that a trial has put into a bin. The trial keeps a list of these so that it can take them back.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub bin: BinId,
    pub item: Item,
}

/// An existing host or a planned node, with the pods that the layout gives it.
#[derive(Clone)]
pub struct Bin {
    pub site: SiteId,
    /// An index into the site's sizes.
    pub size: usize,
    /// The requests of the bin's items and the attachments of their shared volumes, plus `spare`.
    pub used: Vector,
    /// Room kept free for unsteerable pods that land on the wrong node, and for expected pods.
    pub spare: Vector,
    pub expected_pods: usize,
    pub items: Vec<Item>,
    /// Whether the node is part of the solution. A bin that is dropped stays in the list, so that IDs stay valid.
    pub is_open: bool,
    /// Whether the bin refuses further pods.
    pub is_cordoned: bool,
}

/// Another size for a planned node, and how much more that size costs.
pub struct Growth {
    pub bin: BinId,
    pub size: usize,
    pub extra_cost: f64,
}

/// An assignment of pods to hosts and planned nodes.
pub struct Layout<'a> {
    pub problem: &'a Problem<'a>,
    /// The hosts come first, under their own indices.
    pub bins: Vec<Bin>,
    /// For each shape, how many of its pods have no place.
    pub unplaced: Vec<usize>,
    pub headroom: Headroom,
    pub tally: Tally<'a>,
    /// How many of a bin's items use each shared volume, by the bin and the volume's ID.
    volume_users: FxHashMap<(BinId, usize), i32>,
    /// Steps taken so far. The search is bounded in these, not in time, so that it repeats exactly.
    pub steps: usize,
}

impl<'a> Layout<'a> {
    pub fn new(problem: &'a Problem<'a>) -> Self {
        let mut layout = Self {
            problem,
            bins: Vec::new(),
            unplaced: problem.shapes.iter().map(|shape| shape.pods.len()).collect(),
            headroom: problem.headroom.clone(),
            tally: Tally::new(problem),
            volume_users: FxHashMap::default(),
            steps: 0,
        };
        for host in 0..problem.host_count() {
            layout.open(host, 0);
        }
        layout
    }

    pub fn bin_at(&self, bin: BinId) -> BinAt {
        BinAt { bin, site: self.bins[bin].site }
    }

    pub fn size(&self, bin: BinId) -> &'a Size {
        &self.problem.sites[self.bins[bin].site].sizes[self.bins[bin].size]
    }

    /// Whether the bin is a planned spot node.
    pub fn is_spot(&self, bin: BinId) -> bool {
        self.problem.pool_variant(self.bins[bin].site).is_some_and(|pool_variant| {
            pool_variant.pool.catalog.offerings[self.size(bin).offering].capacity_type == CapacityType::Spot
        })
    }

    pub fn new_bins(&self) -> Vec<BinId> {
        (self.problem.host_count()..self.bins.len()).filter(|bin| self.bins[*bin].is_open).collect()
    }

    /// Those of the shapes that a new node might still help.
    pub fn waiting(&self, shapes: &[ShapeId]) -> Vec<ShapeId> {
        shapes
            .iter()
            .copied()
            .filter(|shape| self.unplaced[*shape] > 0 && self.problem.shapes[*shape].launchable)
            .collect()
    }

    /// Adds an empty bin, and charges it to the limits.
    pub fn open(&mut self, site: SiteId, size: usize) -> BinId {
        self.bins.push(Bin {
            site,
            size,
            used: self.problem.space.zero(),
            spare: self.problem.space.zero(),
            expected_pods: 0,
            items: Vec::new(),
            is_open: false,
            is_cordoned: false,
        });
        self.set_open(self.bins.len() - 1, true);
        self.bins.len() - 1
    }

    pub fn set_open(&mut self, bin: BinId, is_open: bool) {
        let change = if is_open { 1 } else { -1 };
        self.bins[bin].is_open = is_open;
        self.tally.add_node(self.bin_at(bin), change);
        self.charge(bin, i64::from(change));
    }

    fn charge(&mut self, bin: BinId, times: i64) {
        if let Some(pool_variant) = self.problem.pool_variant(self.bins[bin].site) {
            let size = self.size(bin);
            self.headroom.take(Some(pool_variant.pool_index), &size.charge, times);
            self.headroom.take_stock(size.stock, times);
        }
    }

    /// Takes back the newest bin and returns what it held.
    pub fn undo_open(&mut self) -> Vec<Item> {
        let bin = self.bins.len() - 1;
        let items = self.empty(bin);
        self.set_open(bin, false);
        self.bins.pop();
        items
    }

    pub fn set_spare(&mut self, bin: BinId, spare: Vector) {
        let bin = &mut self.bins[bin];
        add(&mut bin.used, &bin.spare, -1);
        add(&mut bin.used, &spare, 1);
        bin.spare = spare;
    }

    pub fn resize(&mut self, bin: BinId, size: usize) {
        self.charge(bin, -1);
        self.bins[bin].size = size;
        self.charge(bin, 1);
    }

    pub fn can_afford(&self, site: SiteId, size: &Size) -> bool {
        self.headroom.has(size.stock, None)
            && self
                .problem
                .pool_variant(site)
                .is_none_or(|pool_variant| fits(&size.charge, &self.headroom.by_pool[pool_variant.pool_index]))
    }

    /// The cheapest size within the pool's limits that holds the bin's pods and `more`.
    pub fn cheapest_size(&self, bin: BinId, more: &[i64]) -> Option<usize> {
        let Bin { site, used, .. } = &self.bins[bin];
        let mut headroom = self.headroom.by_pool[self.problem.pool_variant(*site)?.pool_index].clone();
        add(&mut headroom, &self.size(bin).charge, 1);
        self.problem.sites[*site].sizes.iter().position(|size| {
            fits_beside(more, used, &size.room)
                && fits(&size.charge, &headroom)
                && self.headroom.has(size.stock, self.size(bin).stock)
        })
    }

    /// The cheapest way to make a planned node hold `more` beside its pods.
    pub fn growth(&self, bin: BinId, more: &[i64]) -> Option<Growth> {
        let size = self.cheapest_size(bin, more)?;
        let extra_cost = self.problem.sites[self.bins[bin].site].sizes[size].cost - self.size(bin).cost;
        Some(Growth { bin, size, extra_cost })
    }

    /// Gives a planned node the cheapest size that holds its pods.
    pub fn shrink(&mut self, bin: BinId) {
        if let Some(size) = self.cheapest_size(bin, &self.problem.space.zero()) {
            self.resize(bin, size);
        }
    }

    /// The cheapest size of a site that could be launched now for one pod.
    pub fn first_size(&self, site: SiteId, shape: ShapeId) -> Option<usize> {
        let need = &self.problem.shapes[shape].need;
        self.problem.sites[site].sizes.iter().position(|size| fits(need, &size.room) && self.can_afford(site, size))
    }

    /// Whether a pod passes its rules in a bin, and its shared volumes can be attached. Its requests are not checked.
    pub fn suits(&self, id: ShapeId, level: usize, bin: BinId) -> bool {
        let shape = &self.problem.shapes[id];
        let at = self.bin_at(bin);
        let relaxation = shape.relaxation(level);
        !self.bins[bin].is_cordoned
            && self.problem.admits(relaxation, at.site)
            && relaxation.checks.iter().all(|check| self.tally.passes(check, shape, at))
            && self.can_attach_shared(shape, bin)
            && (level == REQUIRED_ONLY || !shape.is_kept_apart || !self.holds(bin, id))
    }

    fn holds(&self, bin: BinId, shape: ShapeId) -> bool {
        self.bins[bin].items.iter().any(|item| item.shape == shape)
    }

    fn is_attached(&self, volume: &SharedVolume, bin: BinId) -> bool {
        self.volume_users.get(&(bin, volume.id)).is_some_and(|users| *users > 0)
            || self.problem.sites[self.bins[bin].site].shared_volumes.contains(&volume.id)
    }

    /// Whether the bin has attachments for the pod's shared volumes, beside those for its own.
    fn can_attach_shared(&self, shape: &Shape, bin: BinId) -> bool {
        let missing = || shape.shared_volumes.iter().filter(|volume| !self.is_attached(volume, bin));
        missing().all(|&SharedVolume { dimension, .. }| {
            let more = missing().filter(|volume| volume.dimension == dimension).count() as i64;
            self.bins[bin].used[dimension] + shape.need[dimension] + more <= self.size(bin).room[dimension]
        })
    }

    /// The first of these checks that a pod would fail on a new node of the site.
    pub fn obstacle_at<'c>(
        &mut self,
        site: SiteId,
        shape: ShapeId,
        mut checks: impl Iterator<Item = &'c Check>,
    ) -> Option<&'c Check> {
        let at = BinAt { bin: self.bins.len(), site };
        self.tally.add_node(at, 1);
        let failed = checks.find(|check| !self.tally.passes(check, &self.problem.shapes[shape], at));
        self.tally.add_node(at, -1);
        failed
    }

    /// Adds pods to a bin without checking their room or their rules.
    pub fn place(&mut self, bin: BinId, item: Item) {
        self.account(bin, item, 1);
        match self.bins[bin].items.last_mut().filter(|last| (last.shape, last.level) == (item.shape, item.level)) {
            Some(last) => last.count += item.count,
            None => self.bins[bin].items.push(item),
        }
    }

    /// Places as many as fit and pass their rules, up to `max_count`, and returns their number.
    pub fn place_up_to(&mut self, bin: BinId, shape: ShapeId, level: usize, max_count: usize) -> usize {
        let details = &self.problem.shapes[shape];
        let max_count = max_count.min(self.unplaced[shape]).min(times_beside(
            &details.need,
            &self.bins[bin].used,
            &self.size(bin).room,
        ));
        let is_simple = details.relaxation(level).checks.is_empty() && details.shared_volumes.is_empty();
        let count = if is_simple { max_count } else { 1 };
        // The first pod's shared volumes can take attachments that `max_count` counted on.
        let has_room = |layout: &Self| fits_beside(&details.need, &layout.bins[bin].used, &layout.size(bin).room);
        let mut placed = 0;
        while placed < max_count
            && (details.shared_volumes.is_empty() || has_room(self))
            && self.suits(shape, level, bin)
        {
            self.place(bin, Item { shape, level, count });
            placed += count;
        }
        placed
    }

    /// Takes back the `count` pods that the bin got last.
    pub fn undo_place(&mut self, bin: BinId, mut count: usize) {
        while let Some(last) = self.bins[bin].items.pop_if(|_| count > 0) {
            let taken = count.min(last.count);
            self.account(bin, Item { count: taken, ..last }, -1);
            if taken < last.count {
                self.bins[bin].items.push(Item { count: last.count - taken, ..last });
            }
            count -= taken;
        }
    }

    /// Moves one pod between two bins without checking its room or its rules.
    pub fn move_pod(&mut self, ShapeLevel { shape, level }: ShapeLevel, from: BinId, to: BinId) {
        let items = &mut self.bins[from].items;
        let Some(at) = items.iter().position(|item| (item.shape, item.level) == (shape, level)) else { return };
        items[at].count -= 1;
        if items[at].count == 0 {
            items.remove(at);
        }
        self.account(from, Item { shape, level, count: 1 }, -1);
        self.place(to, Item { shape, level, count: 1 });
    }

    pub fn empty(&mut self, bin: BinId) -> Vec<Item> {
        let items = std::mem::take(&mut self.bins[bin].items);
        for item in &items {
            self.account(bin, *item, -1);
        }
        items
    }

    fn account(&mut self, bin: BinId, item: Item, sign: i32) {
        let shape = &self.problem.shapes[item.shape];
        let change = sign * item.count as i32;
        add(&mut self.bins[bin].used, &shape.need, i64::from(change));
        for volume in &shape.shared_volumes {
            let was_attached = self.is_attached(volume, bin);
            *self.volume_users.entry((bin, volume.id)).or_default() += change;
            self.bins[bin].used[volume.dimension] += i64::from(self.is_attached(volume, bin)) - i64::from(was_attached);
        }
        self.tally.add_pods(shape, self.bin_at(bin), change);
        self.unplaced[item.shape] = self.unplaced[item.shape].saturating_add_signed(-change as isize);
        self.steps += 1;
    }

    /// Finds the domains that the spreads of these shapes can count on.
    pub fn find_launchable_domains(&mut self, shapes: &[ShapeId], domains: Domains) {
        let problem = self.problem;
        self.tally.promises = domains != Domains::Existing;
        for launchable in &mut self.tally.launchable_domains {
            launchable.clear();
        }
        let is_wide = |counter: &&usize| problem.counters.key_of(**counter) != HOST_KEY;
        for &id in shapes.iter().filter(|id| problem.shapes[**id].own_spreads.iter().any(|counter| is_wide(&counter))) {
            let shape = &problem.shapes[id];
            let binds = |check: &&Check| {
                matches!(check, Check::Avoid(_))
                    || domains == Domains::LaunchableWithAffinity && matches!(check, Check::Affinity(_))
            };
            for site in problem.new_sites(shape.required().sites) {
                if self.first_size(site, id).is_none()
                    || self.obstacle_at(site, id, shape.required().checks.iter().filter(binds)).is_some()
                {
                    continue;
                }
                for counter in shape.own_spreads.iter().filter(is_wide) {
                    if let Some(domain) = self.tally.domain(*counter, BinAt { bin: 0, site }) {
                        self.tally.launchable_domains[*counter].grow_and_insert(domain as usize);
                    }
                }
            }
        }
    }

    /// Whether every pod's affinity is still met after pods of these shapes have moved.
    pub fn affinities_hold(&self, moved: &[ShapeId]) -> bool {
        let shapes = &self.problem.shapes;
        if !moved.iter().any(|shape| shapes[*shape].is_affinity_target) {
            return true;
        }
        let is_affected = |check: &&Check| match check {
            Check::Affinity(counters) => moved.iter().any(|shape| shapes[*shape].counted_by.contains(&counters[0])),
            _ => false,
        };
        for (bin, contents) in self.bins.iter().enumerate() {
            for item in &contents.items {
                let shape = &shapes[item.shape];
                let mut affected = shape.relaxation(item.level).checks.iter().filter(is_affected);
                if !affected.all(|check| self.tally.passes(check, shape, self.bin_at(bin))) {
                    return false;
                }
            }
        }
        true
    }

    /// Takes the layout as it stands for the starting point: no pod waits, and no promise is open.
    pub fn forget_waiting(&mut self) {
        self.unplaced.fill(0);
        self.tally.forget_promises();
    }

    /// Whether a pod that a new node could hold waits while one of a lower priority has a place.
    pub fn favours_lower_priority(&self) -> bool {
        let shapes = || self.problem.shapes.iter().zip(&self.unplaced);
        let waiting =
            shapes().filter(|(shape, left)| shape.launchable && **left > 0).map(|(shape, _)| shape.priority()).max();
        shapes().any(|(shape, left)| *left < shape.pods.len() && Some(shape.priority()) < waiting)
    }
}
