//! Tests a move by imitating kube-scheduler on the layout of a `search`.
//!
//! Evicted pods come back under new names and are bound at once, wherever kube-scheduler likes best. A move is sound
//! only if all of them find room that way.

use fastrand::Rng;
use joiner_model::nodes_to_score;
use rustc_hash::FxHashMap;

use crate::layout::{Arrival, BinId, Item, Layout, REQUIRED_ONLY};
use crate::shapes::ShapeId;
use crate::space::{CPU, MEMORY, Vector, dot, fits_beside};

const REHEARSALS: usize = 12;
/// A drain evicts the largest pods first. They come back in an order that strays up to this many doublings of size.
const DISORDER: f64 = 1.5;
/// Where every pod has this many nodes to choose from, the order does not matter, and two rehearsals will do.
const AMPLE_CHOICES: usize = 8;
const MAX_ENLARGEMENTS: usize = 4;

/// This much noise stands for the scores that are not modelled, and for the pods of other moves that arrive in between.
const SCORE_NOISE: f64 = 0.2;

/// Undoes the arrivals, newest first, and empties the list.
pub fn take_back(layout: &mut Layout, arrivals: &mut Vec<Arrival>) {
    for Arrival { bin, item } in arrivals.drain(..).rev() {
        layout.undo_place(bin, item.count);
    }
}

/// Undoes `arrivals` and places `others` instead.
pub fn replace(layout: &mut Layout, arrivals: &mut Vec<Arrival>, others: Vec<Arrival>) {
    take_back(layout, arrivals);
    for Arrival { bin, item } in &others {
        layout.place(*bin, *item);
    }
    *arrivals = others;
}

/// Enlarges the new nodes until the move is sound, as long as they cost less than `max_cost` together. The pods stay as
/// planned. Returns where the last rehearsal put them, or `None` if the move stays unsound.
pub fn enlarge_until_sound(
    layout: &mut Layout,
    arrivals: &mut Vec<Arrival>,
    first_new: BinId,
    max_cost: f64,
) -> Option<Vec<Arrival>> {
    let problem = layout.problem;
    let planned = arrivals.clone();
    let new_bins = first_new..layout.bins.len();
    for _ in 0..MAX_ENLARGEMENTS {
        let rehearsed = is_sound(layout, arrivals, first_new).then(|| arrivals.clone());
        replace(layout, arrivals, planned.clone());
        if rehearsed.is_some() {
            return rehearsed;
        }
        let enlargement = |bin: BinId| {
            let mut more = problem.space.zero();
            for index in 0..=MEMORY {
                more[index] = layout.size(bin).room[index] * 9 / 8 - layout.bins[bin].used[index];
            }
            layout.growth(bin, &more)
        };
        let cost: f64 = new_bins.clone().map(|bin| layout.size(bin).cost).sum();
        match new_bins.clone().filter_map(enlargement).min_by(|a, b| a.extra_cost.total_cmp(&b.extra_cost)) {
            Some(growth) if cost + growth.extra_cost < max_cost => layout.resize(growth.bin, growth.size),
            _ => break,
        }
    }
    for bin in new_bins {
        layout.shrink(bin);
    }
    None
}

/// Whether every pod finds room in every rehearsal. The pods are left where the last rehearsal put them.
fn is_sound(layout: &mut Layout, arrivals: &mut Vec<Arrival>, first_new: BinId) -> bool {
    let problem = layout.problem;
    let pods: Vec<ShapeId> =
        arrivals.iter().flat_map(|Arrival { item, .. }| std::iter::repeat_n(item.shape, item.count)).collect();
    take_back(layout, arrivals);
    let bins =
        (0..problem.host_count()).chain(first_new..layout.bins.len()).filter(|bin| !layout.bins[*bin].is_cordoned);
    let bins: Vec<BinId> = bins.collect();
    // Room only shrinks during a rehearsal, so a bin that cannot take a pod now need never be looked at again.
    let demand_of = |shape: ShapeId| (&problem.shapes[shape].need, problem.shapes[shape].required().sites);
    let mut roomy: FxHashMap<(&Vector, usize), Vec<BinId>> = FxHashMap::default();
    for &shape in &pods {
        let may_take = |bin: &BinId| {
            problem.admits(problem.shapes[shape].required(), layout.bins[*bin].site) && has_room(layout, shape, *bin)
        };
        roomy.entry(demand_of(shape)).or_insert_with(|| bins.iter().copied().filter(may_take).collect());
    }
    let mut rng = Rng::with_seed(1);
    for round in 0..REHEARSALS {
        take_back(layout, arrivals);
        let size =
            |shape: ShapeId| dot(&[1.0, 250.0 / f64::from(1 << 30)], &problem.shapes[shape].need).max(1.0).log2();
        let mut order: Vec<(f64, ShapeId)> =
            pods.iter().map(|shape| (size(*shape) + DISORDER * rng.f64(), *shape)).collect();
        order.sort_by(|a, b| b.0.total_cmp(&a.0));
        let mut fewest_choices = usize::MAX;
        // The scheduler comes back to a pod that had to wait for another.
        while !order.is_empty() {
            let before = order.len();
            order.retain(|(_, shape)| {
                let (arrival, choices) = bind(layout, *shape, &roomy[&demand_of(*shape)], &mut rng);
                fewest_choices = fewest_choices.min(choices);
                arrivals.extend(arrival);
                arrival.is_none()
            });
            if order.len() == before {
                return false;
            }
        }
        if round > 0 && fewest_choices >= AMPLE_CHOICES {
            break;
        }
    }
    true
}

fn has_room(layout: &Layout, shape: ShapeId, bin: BinId) -> bool {
    fits_beside(&layout.problem.shapes[shape].need, &layout.bins[bin].used, &layout.size(bin).room)
}

/// Binds one pod to the bin with the best score, if any takes it. Also returns how many bins it could have had.
fn bind(layout: &mut Layout, shape: ShapeId, bins: &[BinId], rng: &mut Rng) -> (Option<Arrival>, usize) {
    let enough = nodes_to_score(layout.problem.host_count());
    let start = if bins.len() > enough { rng.usize(..bins.len()) } else { 0 };
    let feasible = bins[start..]
        .iter()
        .chain(&bins[..start])
        .filter(|bin| has_room(layout, shape, **bin) && layout.suits(shape, REQUIRED_ONLY, **bin))
        .take(enough);
    let mut choices = 0;
    let best = feasible
        .inspect(|_| choices += 1)
        .map(|bin| (score(layout, *bin, shape) + SCORE_NOISE * rng.f64(), *bin))
        .max_by(|a, b| a.0.total_cmp(&b.0));
    let arrival = best.map(|(_, bin)| Arrival { bin, item: Item { shape, level: REQUIRED_ONLY, count: 1 } });
    layout.steps += bins.len() / 2;
    if let Some(Arrival { bin, item }) = arrival {
        layout.place(bin, item);
    }
    (arrival, choices)
}

/// Approximates kube-scheduler's default scores: LeastAllocated, BalancedAllocation, and the spread of a workload over
/// nodes.
fn score(layout: &Layout, bin: BinId, shape: ShapeId) -> f64 {
    let need = &layout.problem.shapes[shape].need;
    let is_sibling = |item: &&Item| item.shape == shape && layout.problem.shapes[shape].sample.spec.spreads.is_empty();
    let siblings: usize = layout.bins[bin].items.iter().filter(is_sibling).map(|item| item.count).sum();
    let problem = layout.problem;
    let size = layout.size(bin);
    let whole = match problem.pool_variant(layout.bins[bin].site) {
        Some(pool_variant) => &pool_variant.pool.catalog.instance_type(size.offering).allocatable,
        None => &problem.snapshot.hosts[bin].allocatable,
    };
    let free = |index: usize, whole: i64| {
        (size.room[index] - layout.bins[bin].used[index] - need[index]) as f64 / whole.max(1) as f64
    };
    let cpu = free(CPU, whole.cpu);
    let memory = free(MEMORY, whole.memory);
    (cpu + memory) / 2.0 - (cpu - memory).abs() / 2.0 - 0.3 * siblings as f64
}

/// Whether the pods could at least be bound as planned, in some order.
pub fn can_bind_as_planned(layout: &mut Layout, arrivals: &mut Vec<Arrival>) -> bool {
    let mut unbound = arrivals.clone();
    take_back(layout, arrivals);
    loop {
        let before = arrivals.len();
        for Arrival { bin, item } in &mut unbound {
            let count = layout.place_up_to(*bin, item.shape, REQUIRED_ONLY, item.count);
            item.count -= count;
            if count > 0 {
                arrivals.push(Arrival { bin: *bin, item: Item { count, ..*item } });
            }
        }
        if arrivals.len() == before {
            return unbound.iter().all(|Arrival { item, .. }| item.count == 0);
        }
    }
}
