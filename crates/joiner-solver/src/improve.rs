//! Improves a packed layout by local search: it takes a few planned nodes apart, has `absorb` and `pack` place their
//! pods anew, and keeps the result if it is cheaper.
//!
//! Nodes with unsteerable pods are left alone, and pods stay in pools of the same weight.

use fastrand::Rng;

use crate::absorb;
use crate::layout::{Arrival, Bin, BinId, Item, Layout, ShapeLevel};
use crate::pack::pack;
use crate::prices::ResourcePrices;
use crate::shapes::Tier;

const BASE_STEPS: usize = 400_000;
const STEPS_PER_POD: usize = 60;

pub fn improve(layout: &mut Layout) {
    let mut weights: Vec<i32> =
        layout.new_bins().iter().map(|bin| layout.problem.weight(layout.bins[*bin].site)).collect();
    weights.sort_unstable();
    weights.dedup();
    for weight in weights {
        improve_pools(layout, weight);
    }
}

fn improve_pools(layout: &mut Layout, weight: i32) {
    let problem = layout.problem;
    let is_unsteerable = |item: &Item| problem.shapes[item.shape].tier == Tier::Unsteerable;
    let may_change = |bin: &Bin| problem.weight(bin.site) == weight && !bin.items.iter().any(is_unsteerable);
    let of_weight = |layout: &Layout| -> Vec<BinId> {
        layout.new_bins().into_iter().filter(|bin| may_change(&layout.bins[*bin])).collect()
    };
    let items: Vec<Item> = of_weight(layout).iter().flat_map(|bin| layout.bins[*bin].items.clone()).collect();
    let pods: usize = items.iter().map(|item| item.count).sum();
    let mut resource_prices = ResourcePrices::default();
    resource_prices.price_items(layout, items.into_iter(), Some(weight));
    resource_prices.is_frozen = true;

    let step_limit = layout.steps + BASE_STEPS + STEPS_PER_POD * pods;
    let max_failures = (16 * pods.saturating_sub(1)).min(400);
    let mut rng = Rng::with_seed(1);
    let mut failures = 0;
    let mut ranked: Vec<(f64, BinId)> = Vec::new();
    while layout.steps < step_limit && failures < max_failures {
        if failures == 0 {
            let waste = |bin: BinId| {
                layout.size(bin).cost
                    - layout.bins[bin].items.iter().map(|item| resource_prices.worth(problem, item)).sum::<f64>()
            };
            ranked =
                of_weight(layout).into_iter().map(|bin| (waste(bin) / layout.size(bin).cost.max(1e-9), bin)).collect();
            ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
            layout.steps += pods / 4;
        }
        // The last repacking may have moved every pod into the gaps of other nodes.
        if ranked.is_empty() {
            return;
        }
        // Squaring the draw favours the most wasteful nodes, which come first.
        let mut chosen: Vec<BinId> =
            (0..rng.usize(2..=5)).map(|_| ranked[(rng.f64().powi(2) * ranked.len() as f64) as usize].1).collect();
        chosen.sort_unstable();
        chosen.dedup();
        failures = if repack(layout, &chosen, weight, &mut resource_prices, &mut rng) { 0 } else { failures + 1 };
    }
}

fn repack(
    layout: &mut Layout,
    chosen: &[BinId],
    weight: i32,
    resource_prices: &mut ResourcePrices,
    rng: &mut Rng,
) -> bool {
    let mut levels: Vec<ShapeLevel> = chosen
        .iter()
        .flat_map(|bin| &layout.bins[*bin].items)
        .map(|item| ShapeLevel { shape: item.shape, level: item.level })
        .collect();
    levels.sort_unstable();
    levels.dedup();
    // Pods that already wait, or that were placed at two levels of relaxation, would blur the comparison.
    if levels.iter().any(|each| layout.unplaced[each.shape] > 0)
        || levels.windows(2).any(|pair| pair[0].shape == pair[1].shape)
    {
        return false;
    }
    let old_cost: f64 = chosen.iter().map(|bin| layout.size(*bin).cost).sum();
    let contents: Vec<Vec<Item>> = chosen.iter().map(|bin| layout.empty(*bin)).collect();
    for bin in chosen {
        layout.set_open(*bin, false);
    }
    let first_new = layout.bins.len();
    let absorbed = absorb::into_gaps(layout, &levels, weight);
    pack(layout, &levels, weight, resource_prices, Some(rng));

    let new_cost: f64 = (first_new..layout.bins.len()).map(|bin| layout.size(bin).cost).sum();
    let is_simpler = layout.bins.len() - first_new < chosen.len() && new_cost < old_cost + 1e-9;
    if (is_simpler || new_cost < old_cost - 1e-9)
        && levels.iter().all(|each| layout.unplaced[each.shape] == 0)
        && layout.affinities_hold(&levels.iter().map(|each| each.shape).collect::<Vec<_>>())
    {
        return true;
    }
    while layout.bins.len() > first_new {
        layout.undo_open();
    }
    for Arrival { bin, item } in absorbed.into_iter().rev() {
        layout.undo_place(bin, item.count);
    }
    for (bin, items) in chosen.iter().zip(contents) {
        layout.set_open(*bin, true);
        for item in items {
            layout.place(*bin, item);
        }
    }
    false
}
