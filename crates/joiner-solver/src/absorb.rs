//! Finds room for pods in the bins that there are.

use crate::breadth;
use crate::layout::{BinId, Item, Layout, REQUIRED_ONLY};
use crate::shapes::ShapeId;
use crate::space::fits_beside;

/// The scheduler binds a pod wherever its required rules allow, so no preference is a reason to pass a host over.
pub fn onto_hosts(layout: &mut Layout, shapes: &[ShapeId]) -> bool {
    let hosts: Vec<BinId> = (0..layout.problem.host_count()).collect();
    let levels: Vec<(ShapeId, usize)> = shapes.iter().map(|shape| (*shape, REQUIRED_ONLY)).collect();
    let mut any = false;
    while !first_fit(layout, &levels, &hosts).is_empty() {
        any = true;
    }
    any
}

/// Uses free room on the planned nodes of pools of at least this weight. Returns what each bin got.
pub fn into_gaps(layout: &mut Layout, levels: &[(ShapeId, usize)], weight: i32) -> Vec<(BinId, Item)> {
    let mut bins = layout.new_bins();
    bins.retain(|bin| layout.problem.weight(layout.bins[*bin].site) >= weight);
    first_fit(layout, levels, &bins)
}

pub fn first_fit(layout: &mut Layout, levels: &[(ShapeId, usize)], bins: &[BinId]) -> Vec<(BinId, Item)> {
    let problem = layout.problem;
    let needs = levels
        .iter()
        .filter(|(shape, _)| layout.left[*shape] > 0)
        .map(|(shape, _)| problem.shapes[*shape].need.clone());
    let Some(least) = needs.reduce(|a, b| a.iter().zip(&b).map(|(a, b)| *a.min(b)).collect()) else {
        return Vec::new();
    };
    let roomy: Vec<BinId> = bins
        .iter()
        .copied()
        .filter(|bin| {
            !layout.bins[*bin].is_shut && fits_beside(&least, &layout.bins[*bin].used, &layout.size(*bin).room)
        })
        .collect();
    layout.work += (bins.len() + roomy.len() * levels.len()) / 4;
    let mut gains = Vec::new();
    for &(shape, level) in levels {
        for &bin in &roomy {
            if layout.left[shape] == 0 {
                break;
            }
            let count = layout.place_up_to(bin, shape, level, usize::MAX);
            if count > 0 && breadth::is_broad(layout, bin) {
                gains.push((bin, Item { shape, level, count }));
            } else {
                layout.undo_place(bin, count);
            }
        }
    }
    gains
}

/// Makes planned nodes larger for pods that can have no node of their own, because of a limit or an affinity.
pub fn with_growth(layout: &mut Layout, shapes: &[ShapeId]) -> bool {
    let bins = layout.new_bins();
    let mut any = false;
    for shape in layout.waiting(shapes) {
        while layout.left[shape] > 0 && grow_for(layout, shape, &bins) {
            any = true;
        }
    }
    any
}

fn grow_for(layout: &mut Layout, shape: ShapeId, bins: &[BinId]) -> bool {
    let problem = layout.problem;
    let mut offers: Vec<(f64, BinId, usize)> = Vec::new();
    for &bin in bins.iter().filter(|bin| layout.suits(shape, REQUIRED_ONLY, **bin)) {
        if let Some(size) = layout.cheapest_size(bin, &problem.shapes[shape].need) {
            offers.push((problem.sites[layout.bins[bin].site].sizes[size].cost - layout.size(bin).cost, bin, size));
        }
    }
    offers.sort_by(|a, b| a.0.total_cmp(&b.0));
    for (_, bin, size) in offers {
        let old_size = layout.bins[bin].size;
        layout.resize(bin, size);
        layout.place(bin, Item { shape, level: REQUIRED_ONLY, count: 1 });
        if breadth::is_broad(layout, bin) {
            return true;
        }
        layout.undo_place(bin, 1);
        layout.resize(bin, old_size);
    }
    false
}

/// The last resort, slow but thorough: after it, no single new node would take a waiting pod.
pub fn one_by_one(layout: &mut Layout, shapes: &[ShapeId]) -> bool {
    let mut any = false;
    while onto_hosts(layout, shapes)
        || with_growth(layout, shapes)
        || layout.waiting(shapes).into_iter().any(|shape| open_for(layout, shape))
    {
        any = true;
    }
    any
}

fn open_for(layout: &mut Layout, shape: ShapeId) -> bool {
    let problem = layout.problem;
    let sites = problem.new_sites(problem.shapes[shape].required().sites);
    let mut offers: Vec<(usize, usize)> =
        sites.filter_map(|site| Some((site, layout.first_size(site, shape)?))).collect();
    let cost = |(site, size): &(usize, usize)| problem.sites[*site].sizes[*size].cost;
    offers.sort_by(|a, b| problem.weight(b.0).cmp(&problem.weight(a.0)).then(cost(a).total_cmp(&cost(b))));
    for (site, size) in offers {
        let bin = layout.open(site, size);
        if layout.place_up_to(bin, shape, REQUIRED_ONLY, 1) == 1 && breadth::is_broad(layout, bin) {
            return true;
        }
        layout.undo_open();
    }
    false
}
