//! Opens new nodes for waiting pods, one at a time.
//!
//! For each node it estimates which sizes look best, has `fill` fill each of them for trial, and keeps the one whose
//! pods are worth the most for its cost. `prices` says what pods are worth.

use std::cmp::Reverse;

use fastrand::Rng;

use crate::fill::{Admission, Queues};
use crate::layout::{Item, Layout, ShapeLevel};
use crate::prices::{ClassDemand, PriceClass, ResourcePrices, demand_by_class};
use crate::shapes::{ShapeId, Tier};
use crate::sites::SiteId;
use crate::space::{PODS, Vector, Weights, add, dot, fits};
use crate::{absorb, alternatives};

/// How many sizes each estimate puts forward for a trial fill.
const TRIALS: usize = 2;

/// What a pod that is hard to place counts for beside an easy one of its size, which fits any gap later.
fn urgency(tier: Tier) -> f64 {
    match tier {
        Tier::Unsteerable => 1.15,
        Tier::Anchor => 1.05,
        Tier::Filler => 1.0,
    }
}

/// Packs the waiting pods of these shapes. It tries every pool, highest weight first, before it gives up a preference.
pub fn by_preference_and_weight(
    layout: &mut Layout,
    shapes: &[ShapeId],
    mut resource_prices: Option<&mut ResourcePrices>,
) {
    let problem = layout.problem;
    let mut weights: Vec<i32> = problem.snapshot.pools.iter().map(|pool| pool.weight).collect();
    weights.sort_by_key(|weight| Reverse(*weight));
    weights.dedup();
    for level in 0..shapes.iter().map(|shape| problem.shapes[*shape].relaxations.len()).max().unwrap_or(0) {
        for weight in &weights {
            let levels: Vec<ShapeLevel> =
                layout.waiting(shapes).into_iter().map(|shape| ShapeLevel { shape, level }).collect();
            absorb::into_gaps(layout, &levels, *weight);
            pack(
                layout,
                &levels,
                *weight,
                resource_prices.as_deref_mut().unwrap_or(&mut ResourcePrices::default()),
                None,
            );
        }
    }
}

/// Opens nodes in pools of one weight until no more of these pods can be placed. With `rng`, the choices vary.
pub fn pack(
    layout: &mut Layout,
    levels: &[ShapeLevel],
    weight: i32,
    resource_prices: &mut ResourcePrices,
    rng: Option<&mut Rng>,
) {
    let problem = layout.problem;
    let has_site = |ShapeLevel { shape, level }: &ShapeLevel| {
        let shape = &problem.shapes[*shape];
        let mut sites =
            problem.new_sites(shape.relaxation(*level).sites).filter(|site| problem.weight(*site) == weight);
        sites.any(|site| problem.sites[site].sizes.iter().rev().any(|size| fits(&shape.need, &size.room)))
    };
    let mut seeds: Vec<ShapeLevel> =
        levels.iter().copied().filter(|each| layout.unplaced[each.shape] > 0 && has_site(each)).collect();
    let demand = demand_by_class(
        problem,
        seeds.iter().map(|&ShapeLevel { shape, level }| Item { shape, level, count: layout.unplaced[shape] }),
    );
    for ClassDemand { class, demand } in &demand {
        resource_prices.update(layout, *class, demand, Some(weight));
    }
    // The pods with the fewest choices start nodes, and the others fill them up.
    seeds.sort_by_cached_key(|&ShapeLevel { shape, level }| {
        let class = PriceClass::of(problem, shape, level);
        let worth = resource_prices.worth(problem, &Item { shape, level, count: 1 });
        (
            class.extended_resources == 0,
            problem.new_sites(class.sites).count(),
            problem.shapes[shape].tier,
            Reverse(worth.to_bits()),
        )
    });
    let mut packer = Packer { queues: Queues::new(layout, &seeds), layout, resource_prices, rng, demand, weight };
    if let Some(rng) = &mut packer.rng
        && rng.bool()
    {
        rng.shuffle(&mut seeds);
    }
    // A pod that waits for another gets its turn again.
    loop {
        let before = packer.layout.bins.len();
        for &ShapeLevel { shape: seed, level } in &seeds {
            while packer.layout.unplaced[seed] > 0 && packer.add_node(seed, level) {}
        }
        if packer.layout.bins.len() == before {
            return;
        }
    }
}

struct Packer<'p, 'a> {
    layout: &'p mut Layout<'a>,
    resource_prices: &'p mut ResourcePrices,
    rng: Option<&'p mut Rng>,
    queues: Queues,
    demand: Vec<ClassDemand>,
    weight: i32,
}

/// The summed requests of the waiting pods that may go to one site, and their mean prices.
struct SiteDemand {
    site: SiteId,
    demand: Vector,
    prices: Weights,
}

/// A size that is worth a trial fill.
#[derive(Clone, Copy, PartialEq)]
struct Pick {
    /// An index into the site demands that were searched.
    site_demand: usize,
    /// An index into that site's sizes.
    size: usize,
}

/// A pick with its estimated worth for its cost.
struct Estimate<'a> {
    pick: Pick,
    room: &'a Vector,
    score: f64,
}

/// A node that was filled and taken back again, kept so that it can be opened for good.
struct Trial {
    site: SiteId,
    size: usize,
    items: Vec<Item>,
    used: Vector,
    spare: Vector,
    score: f64,
}

impl Packer<'_, '_> {
    /// Opens the best node for a pod of the `seed` shape and fills it. Returns false if no node can take that pod.
    fn add_node(&mut self, seed: ShapeId, level: usize) -> bool {
        let problem = self.layout.problem;
        let shape = &problem.shapes[seed];
        let relaxation = problem.shapes[seed].relaxation(level);
        let mut sites: Vec<SiteId> =
            problem.new_sites(relaxation.sites).filter(|site| problem.weight(*site) == self.weight).collect();
        sites.retain(|site| {
            self.layout.first_size(*site, seed).is_some()
                && self.layout.obstacle_at(*site, seed, relaxation.checks.iter()).is_none()
        });
        if sites.is_empty() {
            return false;
        }
        // Accelerators have a small quota, which a pod that can do without them must not use up.
        if sites.iter().any(|site| !problem.sites[*site].is_accelerated) {
            sites.retain(|site| !problem.sites[*site].is_accelerated);
        }
        // Equal sites take turns, which spreads nodes over zones.
        let turn = self.layout.bins.len() % sites.len();
        sites.rotate_left(turn);
        let site_demands: Vec<SiteDemand> = sites.into_iter().map(|site| self.site_demand(site)).collect();

        let count = if self.rng.is_some() { TRIALS + 1 } else { TRIALS };
        let mut picks = self.best_sizes(&site_demands, seed, count, |site_demand, room| {
            capped_worth(&site_demand.prices, room, &site_demand.demand)
        });
        picks.extend(self.best_sizes(&site_demands, seed, count, proportional_worth));
        if shape.tier != Tier::Filler
            && let Some(first) = picks.first()
            && let Some(probe) = self.trial(&site_demands[first.site_demand], first.size, seed, level, &[shape.tier])
        {
            picks.extend(self.best_sizes(&site_demands, seed, count, |site_demand, room| {
                capped_worth(&site_demand.prices, room, &probe.used)
            }));
        }
        picks.extend(self.best_sizes(
            &site_demands,
            seed,
            1,
            |site_demand, room| if fits(&site_demand.demand, room) { 1.0 } else { 0.0 },
        ));
        if self.rng.is_some() {
            picks.extend(self.best_sizes(&site_demands, seed, 1, |_, _| 1.0));
        }
        let tiers: &[Tier] = if shape.tier == Tier::Unsteerable {
            &[Tier::Anchor, Tier::Unsteerable, Tier::Filler]
        } else {
            &[Tier::Anchor, Tier::Filler]
        };
        let mut best: Option<Trial> = None;
        for (index, pick) in picks.iter().enumerate() {
            if !picks[..index].contains(pick)
                && let Some(trial) = self.trial(&site_demands[pick.site_demand], pick.size, seed, level, tiers)
                && best.as_ref().is_none_or(|best| trial.score > best.score * (1.0 + 1e-9))
            {
                best = Some(trial);
            }
        }
        let Some(best) = best else { return false };
        self.commit(best);
        true
    }

    fn site_demand(&mut self, site: SiteId) -> SiteDemand {
        let problem = self.layout.problem;
        let mut demand = problem.space.zero();
        let mut worth = Weights::from_elem(0.0, demand.len());
        for ClassDemand { class, demand: wanted } in &self.demand {
            if wanted[PODS] <= 0 || !problem.site_sets[class.sites].contains(site) {
                continue;
            }
            self.resource_prices.update(self.layout, *class, wanted, Some(self.weight));
            add(&mut demand, wanted, 1);
            let prices = self.resource_prices.per_unit(*class);
            for ((worth, price), wanted) in worth.iter_mut().zip(prices).zip(wanted) {
                *worth += price * *wanted as f64;
            }
        }
        let prices = worth.iter().zip(&demand).map(|(worth, demand)| worth / (*demand).max(1) as f64).collect();
        SiteDemand { site, demand, prices }
    }

    /// The `count` sizes with the highest estimated worth for their cost. No two of them have the same room.
    fn best_sizes(
        &mut self,
        site_demands: &[SiteDemand],
        seed: ShapeId,
        count: usize,
        estimate: impl Fn(&SiteDemand, &[i64]) -> f64,
    ) -> Vec<Pick> {
        let problem = self.layout.problem;
        let need = &problem.shapes[seed].need;
        let mut best: Vec<Estimate> = Vec::new();
        for (at, site_demand) in site_demands.iter().enumerate() {
            let sizes = &problem.sites[site_demand.site].sizes;
            self.layout.steps += sizes.len() / 2;
            for (index, size) in sizes.iter().enumerate().filter(|(_, size)| fits(need, &size.room)) {
                let noise = self.rng.as_mut().map_or(1.0, |rng| 1.0 + 0.08 * rng.f64());
                let score = estimate(site_demand, &size.room) / size.cost.max(1e-9) * noise;
                let is_rival = score > 0.0 && (best.len() < count || score > best[count - 1].score);
                if is_rival
                    && self.layout.can_afford(site_demand.site, size)
                    && !best.iter().any(|other| *other.room == size.room && other.score >= score)
                {
                    best.retain(|other| *other.room != size.room);
                    best.insert(
                        best.partition_point(|other| other.score >= score),
                        Estimate { pick: Pick { site_demand: at, size: index }, room: &size.room, score },
                    );
                    best.truncate(count);
                }
            }
        }
        best.into_iter().map(|estimate| estimate.pick).collect()
    }

    fn trial(
        &mut self,
        site_demand: &SiteDemand,
        size: usize,
        seed: ShapeId,
        level: usize,
        tiers: &[Tier],
    ) -> Option<Trial> {
        let problem = self.layout.problem;
        let bin = self.layout.open(site_demand.site, size);
        self.layout.place(bin, Item { shape: seed, level, count: 1 });
        // The pods that need accelerators decide the size of such a node, and others only fill its gaps.
        if problem.sites[site_demand.site].is_accelerated && problem.shapes[seed].needs_accelerator {
            self.queues.fill(self.layout, bin, tiers, &site_demand.demand, Admission::NeedsAccelerator);
            self.layout.shrink(bin);
        }
        self.queues.fill(self.layout, bin, tiers, &site_demand.demand, Admission::All);
        let meets_min_values = alternatives::thin_out(self.layout, bin);
        self.layout.shrink(bin);
        let size = self.layout.bins[bin].size;
        let cost = self.layout.size(bin).cost;
        let used = self.layout.bins[bin].used.clone();
        let spare = self.layout.bins[bin].spare.clone();
        let items = self.layout.undo_open();
        let worth: f64 = items
            .iter()
            .map(|item| self.resource_prices.worth(problem, item) * urgency(problem.shapes[item.shape].tier))
            .sum();
        let noise = self.rng.as_mut().map_or(1.0, |rng| 1.0 + 0.3 * rng.f64().powi(4));
        // Unsteerable pods waste a little on every node, so fewer nodes are worth a slightly higher price.
        let bulk = if problem.shapes[seed].tier == Tier::Unsteerable { cost.powf(0.01) } else { 1.0 };
        meets_min_values.then(|| Trial {
            site: site_demand.site,
            size,
            items,
            used,
            spare,
            score: worth / cost.max(1e-9) * bulk * noise,
        })
    }

    fn commit(&mut self, trial: Trial) {
        let problem = self.layout.problem;
        let bin = self.layout.open(trial.site, trial.size);
        self.layout.set_spare(bin, trial.spare);
        for item in trial.items {
            self.layout.place(bin, item);
            let class = PriceClass::of(problem, item.shape, item.level);
            if let Ok(at) = self.demand.binary_search_by_key(&class, |each| each.class) {
                add(&mut self.demand[at].demand, &problem.shapes[item.shape].need, -(item.count as i64));
            }
        }
        self.queues.drop_finished(self.layout);
    }
}

/// The worth of a room if every resource in it could be used, as far as there is demand for it.
fn capped_worth(prices: &[f64], room: &[i64], demand: &[i64]) -> f64 {
    prices.iter().zip(room).zip(demand).map(|((price, room), demand)| price * *room.min(demand) as f64).sum()
}

/// The worth of a room filled with a fair sample of the demand.
fn proportional_worth(site_demand: &SiteDemand, room: &[i64]) -> f64 {
    let shares = room
        .iter()
        .zip(&site_demand.demand)
        .filter(|(_, demand)| **demand > 0)
        .map(|(room, demand)| *room as f64 / *demand as f64);
    dot(&site_demand.prices, &site_demand.demand) * shares.fold(1.0, f64::min)
}
