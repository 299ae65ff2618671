//! Finds room for waiting pods in the bins that a layout already has, and grows planned nodes if need be.
//!
//! Opening nodes is the job of `pack`. Only [`one_by_one`] opens any, for the pods that packing has left over.

use std::cmp::Reverse;

use crate::alternatives;
use crate::layout::{Arrival, BinId, Growth, Item, Layout, REQUIRED_ONLY, ShapeLevel};
use crate::shapes::ShapeId;
use crate::space::fits_beside;

/// Places pods on existing hosts, and returns whether it placed any. Preferences are ignored, because the scheduler
/// binds a pod wherever its required rules allow.
pub fn onto_hosts(layout: &mut Layout, shapes: &[ShapeId]) -> bool {
    let hosts: Vec<BinId> = (0..layout.problem.host_count()).collect();
    let levels: Vec<ShapeLevel> =
        shapes.iter().map(|shape| ShapeLevel { shape: *shape, level: REQUIRED_ONLY }).collect();
    let mut placed_any = false;
    while !first_fit(layout, &levels, &hosts).is_empty() {
        placed_any = true;
    }
    placed_any
}

/// Uses free room on the planned nodes of pools of at least this weight. Returns what each bin got.
pub fn into_gaps(layout: &mut Layout, levels: &[ShapeLevel], weight: i32) -> Vec<Arrival> {
    let mut bins = layout.new_bins();
    bins.retain(|bin| layout.problem.weight(layout.bins[*bin].site) >= weight);
    first_fit(layout, levels, &bins)
}

/// Puts the waiting pods of each shape into the first of `bins` that take them. Returns what each bin got.
pub fn first_fit(layout: &mut Layout, levels: &[ShapeLevel], bins: &[BinId]) -> Vec<Arrival> {
    let problem = layout.problem;
    let waiting = levels.iter().filter(|each| layout.unplaced[each.shape] > 0);
    let needs = waiting.map(|each| problem.shapes[each.shape].need.clone());
    let Some(min_need) = needs.reduce(|a, b| a.iter().zip(&b).map(|(a, b)| *a.min(b)).collect()) else {
        return Vec::new();
    };
    let roomy: Vec<BinId> = bins
        .iter()
        .copied()
        .filter(|bin| {
            !layout.bins[*bin].is_cordoned && fits_beside(&min_need, &layout.bins[*bin].used, &layout.size(*bin).room)
        })
        .collect();
    layout.steps += (bins.len() + roomy.len() * levels.len()) / 4;
    let mut arrivals = Vec::new();
    for &ShapeLevel { shape, level } in levels {
        for &bin in &roomy {
            if layout.unplaced[shape] == 0 {
                break;
            }
            let count = layout.place_up_to(bin, shape, level, usize::MAX);
            if count > 0 && alternatives::meets_min_values(layout, bin) {
                arrivals.push(Arrival { bin, item: Item { shape, level, count } });
            } else {
                layout.undo_place(bin, count);
            }
        }
    }
    arrivals
}

/// Makes planned nodes larger for pods that can have no node of their own, because of a limit or an affinity.
pub fn with_growth(layout: &mut Layout, shapes: &[ShapeId]) -> bool {
    let bins = layout.new_bins();
    let mut placed_any = false;
    for shape in layout.waiting(shapes) {
        while layout.unplaced[shape] > 0 && grow_for(layout, shape, &bins) {
            placed_any = true;
        }
    }
    placed_any
}

fn grow_for(layout: &mut Layout, shape: ShapeId, bins: &[BinId]) -> bool {
    let problem = layout.problem;
    let mut options: Vec<Growth> = Vec::new();
    for &bin in bins.iter().filter(|bin| layout.suits(shape, REQUIRED_ONLY, **bin)) {
        options.extend(layout.growth(bin, &problem.shapes[shape].need));
    }
    options.sort_by(|a, b| a.extra_cost.total_cmp(&b.extra_cost));
    for Growth { bin, size, .. } in options {
        let old_size = layout.bins[bin].size;
        layout.resize(bin, size);
        layout.place(bin, Item { shape, level: REQUIRED_ONLY, count: 1 });
        if alternatives::meets_min_values(layout, bin) {
            return true;
        }
        layout.undo_place(bin, 1);
        layout.resize(bin, old_size);
    }
    false
}

/// Places the remaining pods one at a time, and returns whether it placed any. This is slow but thorough: afterwards no
/// single new node would take a waiting pod.
pub fn one_by_one(layout: &mut Layout, shapes: &[ShapeId]) -> bool {
    let mut placed_any = false;
    while onto_hosts(layout, shapes)
        || with_growth(layout, shapes)
        || layout.waiting(shapes).into_iter().any(|shape| open_for(layout, shape))
    {
        placed_any = true;
    }
    placed_any
}

/// Opens a node for one pod, in the pool of the highest weight, without accelerators if it can, and then at the
/// lowest cost.
fn open_for(layout: &mut Layout, shape: ShapeId) -> bool {
    let problem = layout.problem;
    let sites = problem.new_sites(problem.shapes[shape].required().sites);
    let mut options: Vec<(usize, usize)> =
        sites.filter_map(|site| Some((site, layout.first_size(site, shape)?))).collect();
    let cost = |(site, size): &(usize, usize)| problem.sites[*site].sizes[*size].cost;
    let rank = |site: usize| (Reverse(problem.weight(site)), problem.sites[site].is_accelerated);
    options.sort_by(|a, b| rank(a.0).cmp(&rank(b.0)).then(cost(a).total_cmp(&cost(b))));
    for (site, size) in options {
        let bin = layout.open(site, size);
        if layout.place_up_to(bin, shape, REQUIRED_ONLY, 1) == 1 && alternatives::meets_min_values(layout, bin) {
            return true;
        }
        layout.undo_open();
    }
    false
}
