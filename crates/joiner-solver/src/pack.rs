//! Construction: each new node is the size, filled for trial, whose pods are worth the most for its price.

use std::cmp::Reverse;

use fastrand::Rng;
use rustc_hash::FxHashMap;

use crate::fill::Queues;
use crate::layout::{Item, Layout};
use crate::prices::marginal_prices;
use crate::problem::Problem;
use crate::shapes::{ShapeId, Tier};
use crate::sites::SiteId;
use crate::space::{Vector, Weights, add, dot, extended_mask, fits};
use crate::{absorb, breadth};

/// How many sizes each estimate puts forward for a trial fill.
const TRIALS: usize = 2;

/// What a pod that is hard to place counts for beside an easy one of its size, which fits any gap later.
fn urgency(tier: Tier) -> f64 {
    match tier {
        Tier::Loose => 1.15,
        Tier::Anchor => 1.05,
        Tier::Filler => 1.0,
    }
}

/// Tries every pool, heaviest first, before it gives up a preference.
pub fn by_preference_and_weight(layout: &mut Layout, shapes: &[ShapeId], mut appraiser: Option<&mut Appraiser>) {
    let problem = layout.problem;
    let mut weights: Vec<i32> = problem.snapshot.pools.iter().map(|pool| pool.weight).collect();
    weights.sort_by_key(|weight| Reverse(*weight));
    weights.dedup();
    for level in 0..shapes.iter().map(|shape| problem.shapes[*shape].variants.len()).max().unwrap_or(0) {
        for weight in &weights {
            let levels: Vec<(ShapeId, usize)> =
                layout.waiting(shapes).into_iter().map(|shape| (shape, level)).collect();
            absorb::into_gaps(layout, &levels, *weight);
            pack(layout, &levels, *weight, appraiser.as_deref_mut().unwrap_or(&mut Appraiser::default()), None);
        }
    }
}

/// Pods that may go to the same sites and need the same kinds of resource share their prices.
type Class = (usize, u64);

fn class_of(problem: &Problem, shape: ShapeId, level: usize) -> Class {
    let shape = &problem.shapes[shape];
    (shape.variant(level).sites, extended_mask(&shape.need))
}

#[derive(Default)]
pub struct Appraiser {
    /// The prices, and the worth of the demand that they were found for.
    known: FxHashMap<Class, (Weights, f64)>,
    /// Whether to keep prices when the demand changes.
    pub is_frozen: bool,
}

impl Appraiser {
    fn update(&mut self, layout: &mut Layout, class: Class, demand: &[i64], weight: Option<i32>) {
        if self.known.get(&class).is_some_and(|(prices, worth)| self.is_frozen || dot(prices, demand) > 0.9 * worth) {
            return;
        }
        let problem = layout.problem;
        let sites =
            problem.new_sites(class.0).filter(|site| weight.is_none_or(|weight| problem.weight(*site) == weight));
        let prices = marginal_prices(demand, sites.flat_map(|site| &problem.sites[site].sizes));
        layout.work += 500;
        let worth = dot(&prices, demand);
        self.known.insert(class, (prices, worth));
    }

    /// Prices these pods as one demand, on the pools of one weight or on all.
    pub fn appraise(&mut self, layout: &mut Layout, items: impl Iterator<Item = Item>, weight: Option<i32>) {
        for (class, demand) in demands(layout.problem, items) {
            self.update(layout, class, &demand, weight);
        }
    }

    pub fn worth(&self, problem: &Problem, item: &Item) -> f64 {
        let prices = self.known.get(&class_of(problem, item.shape, item.level));
        prices.map_or(0.0, |(prices, _)| dot(prices, &problem.shapes[item.shape].need) * item.count as f64)
    }
}

fn demands(problem: &Problem, items: impl Iterator<Item = Item>) -> Vec<(Class, Vector)> {
    let mut found = std::collections::BTreeMap::new();
    for item in items {
        let total = found.entry(class_of(problem, item.shape, item.level)).or_insert_with(|| problem.space.zero());
        add(total, &problem.shapes[item.shape].need, item.count as i64);
    }
    found.into_iter().collect()
}

/// Opens nodes in pools of one weight until no more of these pods can be placed. With `rng`, the choices vary.
pub fn pack(
    layout: &mut Layout,
    levels: &[(ShapeId, usize)],
    weight: i32,
    appraiser: &mut Appraiser,
    rng: Option<&mut Rng>,
) {
    let problem = layout.problem;
    let has_site = |(shape, level): &(ShapeId, usize)| {
        let shape = &problem.shapes[*shape];
        let mut sites = problem.new_sites(shape.variant(*level).sites).filter(|site| problem.weight(*site) == weight);
        sites.any(|site| problem.sites[site].sizes.iter().rev().any(|size| fits(&shape.need, &size.room)))
    };
    let mut seeds: Vec<(ShapeId, usize)> =
        levels.iter().copied().filter(|each| layout.left[each.0] > 0 && has_site(each)).collect();
    let demand = demands(problem, seeds.iter().map(|&(shape, level)| Item { shape, level, count: layout.left[shape] }));
    for (class, demand) in &demand {
        appraiser.update(layout, *class, demand, Some(weight));
    }
    // The pods with the fewest choices start nodes, and the others fill them up.
    seeds.sort_by_cached_key(|&(shape, level)| {
        let (sites, scarce) = class_of(problem, shape, level);
        let worth = appraiser.worth(problem, &Item { shape, level, count: 1 });
        (scarce == 0, problem.new_sites(sites).count(), problem.shapes[shape].tier, Reverse(worth.to_bits()))
    });
    let mut packer = Packer { queues: Queues::new(layout, &seeds), layout, appraiser, rng, demand, weight };
    if let Some(rng) = &mut packer.rng
        && rng.bool()
    {
        rng.shuffle(&mut seeds);
    }
    // A pod that waits for another gets its turn again.
    loop {
        let before = packer.layout.bins.len();
        for &(seed, level) in &seeds {
            while packer.layout.left[seed] > 0 && packer.add_node(seed, level) {}
        }
        if packer.layout.bins.len() == before {
            return;
        }
    }
}

struct Packer<'p, 'a> {
    layout: &'p mut Layout<'a>,
    appraiser: &'p mut Appraiser,
    rng: Option<&'p mut Rng>,
    queues: Queues,
    demand: Vec<(Class, Vector)>,
    weight: i32,
}

/// All that waits for one site, and its mean prices.
struct SiteDemand {
    site: SiteId,
    demand: Vector,
    prices: Weights,
}

struct Trial {
    site: SiteId,
    size: usize,
    items: Vec<Item>,
    used: Vector,
    spare: Vector,
    score: f64,
}

impl Packer<'_, '_> {
    fn add_node(&mut self, seed: ShapeId, level: usize) -> bool {
        let problem = self.layout.problem;
        let shape = &problem.shapes[seed];
        let variant = problem.shapes[seed].variant(level);
        let mut sites: Vec<SiteId> =
            problem.new_sites(variant.sites).filter(|site| problem.weight(*site) == self.weight).collect();
        sites.retain(|site| {
            self.layout.first_size(*site, seed).is_some()
                && self.layout.obstacle_at(*site, seed, variant.checks.iter()).is_none()
        });
        if sites.is_empty() {
            return false;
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
            && let Some(probe) = picks.first().and_then(|&(site_demand, size)| {
                self.trial(&site_demands[site_demand], size, (seed, level), &[shape.tier])
            })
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
        let tiers: &[Tier] = if shape.tier == Tier::Loose {
            &[Tier::Anchor, Tier::Loose, Tier::Filler]
        } else {
            &[Tier::Anchor, Tier::Filler]
        };
        let mut best: Option<Trial> = None;
        for (index, &(site_demand, size)) in picks.iter().enumerate() {
            if !picks[..index].contains(&(site_demand, size))
                && let Some(trial) = self.trial(&site_demands[site_demand], size, (seed, level), tiers)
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
        for (class, wanted) in
            self.demand.iter().filter(|(class, wanted)| wanted[2] > 0 && problem.site_sets[class.0].contains(site))
        {
            self.appraiser.update(self.layout, *class, wanted, Some(self.weight));
            add(&mut demand, wanted, 1);
            let prices = &self.appraiser.known[class].0;
            for ((worth, price), wanted) in worth.iter_mut().zip(prices).zip(wanted) {
                *worth += price * *wanted as f64;
            }
        }
        let prices = worth.iter().zip(&demand).map(|(worth, demand)| worth / (*demand).max(1) as f64).collect();
        SiteDemand { site, demand, prices }
    }

    /// The sizes, as (index of the site, size), with the highest estimated worth for their cost; one for each distinct room.
    fn best_sizes(
        &mut self,
        site_demands: &[SiteDemand],
        seed: ShapeId,
        count: usize,
        estimate: impl Fn(&SiteDemand, &[i64]) -> f64,
    ) -> Vec<(usize, usize)> {
        let problem = self.layout.problem;
        let need = &problem.shapes[seed].need;
        let mut best: Vec<(f64, &Vector, (usize, usize))> = Vec::new();
        for (at, site_demand) in site_demands.iter().enumerate() {
            let sizes = &problem.sites[site_demand.site].sizes;
            self.layout.work += sizes.len() / 2;
            for (index, size) in sizes.iter().enumerate().filter(|(_, size)| fits(need, &size.room)) {
                let noise = self.rng.as_mut().map_or(1.0, |rng| 1.0 + 0.08 * rng.f64());
                let score = estimate(site_demand, &size.room) / size.cost.max(1e-9) * noise;
                let is_rival = score > 0.0 && (best.len() < count || score > best[count - 1].0);
                if is_rival
                    && self.layout.can_afford(site_demand.site, size)
                    && !best.iter().any(|other| *other.1 == size.room && other.0 >= score)
                {
                    best.retain(|other| *other.1 != size.room);
                    best.insert(best.partition_point(|other| other.0 >= score), (score, &size.room, (at, index)));
                    best.truncate(count);
                }
            }
        }
        best.into_iter().map(|(.., pick)| pick).collect()
    }

    fn trial(
        &mut self,
        site_demand: &SiteDemand,
        size: usize,
        (seed, level): (ShapeId, usize),
        tiers: &[Tier],
    ) -> Option<Trial> {
        let problem = self.layout.problem;
        let bin = self.layout.open(site_demand.site, size);
        self.layout.place(bin, Item { shape: seed, level, count: 1 });
        self.queues.fill(self.layout, bin, tiers, &site_demand.demand);
        let is_broad = breadth::thin_out(self.layout, bin);
        self.layout.shrink(bin);
        let size = self.layout.bins[bin].size;
        let cost = self.layout.size(bin).cost;
        let used = self.layout.bins[bin].used.clone();
        let spare = self.layout.bins[bin].spare.clone();
        let items = self.layout.undo_open();
        let worth: f64 = items
            .iter()
            .map(|item| self.appraiser.worth(problem, item) * urgency(problem.shapes[item.shape].tier))
            .sum();
        let noise = self.rng.as_mut().map_or(1.0, |rng| 1.0 + 0.3 * rng.f64().powi(4));
        // Loose pods waste a little on every node, so fewer nodes are worth a slightly higher price.
        let bulk = if problem.shapes[seed].tier == Tier::Loose { cost.powf(0.01) } else { 1.0 };
        is_broad.then(|| Trial {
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
            if let Ok(at) =
                self.demand.binary_search_by_key(&class_of(problem, item.shape, item.level), |(class, _)| *class)
            {
                add(&mut self.demand[at].1, &problem.shapes[item.shape].need, -(item.count as i64));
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
