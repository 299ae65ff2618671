//! Makes planned nodes larger for the pods that are expected to arrive while they boot.
//!
//! A node that is sized for the pods of one second fits them badly, and the next pods wait for a boot of their own.
//! Expected pods never add a node, and never take room or limits from a pod that exists.

use joiner_model::ExpectedPods;

use crate::alternatives;
use crate::layout::{BinId, Layout};
use crate::sites::Size;
use crate::space::{Vector, add, fits, times_beside};

/// Room for an expected pod is worth this many times the least that it can cost. Without it, the pod would wait, and
/// get a node that fits it worse.
const WORTH_OF_ROOM: f64 = 1.5;
/// This bounds what a wrong guess can cost.
const MAX_ENLARGED: usize = 3;

pub fn enlarge_nodes(layout: &mut Layout) {
    let problem = layout.problem;
    for expected in &problem.snapshot.expected {
        let need = problem.space.vector(&expected.pod.spec.requests, |_| 0);
        let mut bins: Vec<BinId> = layout.new_bins();
        bins.retain(|bin| suits(layout, *bin, expected));
        if bins.is_empty() {
            continue;
        }
        let hosts = (0..problem.host_count()).filter(|host| problem.snapshot.hosts[*host].admits(&expected.pod));
        let room: usize = hosts.chain(bins.iter().copied()).map(|bin| free_places(layout, bin, &need)).sum();
        let mut missing = expected.count.saturating_sub(room);
        // The smallest nodes waste the most.
        bins.sort_by(|a, b| layout.size(*a).cost.total_cmp(&layout.size(*b).cost));
        for bin in bins.into_iter().take(MAX_ENLARGED) {
            missing = missing.saturating_sub(enlarge(layout, bin, &need, missing));
        }
    }
}

/// Whether the node was planned for pods like the expected ones. Accelerators are too scarce to be held on a guess,
/// and a reservation or a commitment is for one size.
fn suits(layout: &Layout, bin: BinId, expected: &ExpectedPods) -> bool {
    let problem = layout.problem;
    let mut pods = layout.bins[bin].items.iter().map(|item| problem.shapes[item.shape].sample);
    let site = layout.bins[bin].site;
    problem.pool_variant(site).is_some_and(|pool_variant| pool_variant.pool.takes_expected_pods)
        && !problem.sites[site].is_accelerated
        && layout.size(bin).stock.is_none()
        && pods.any(|pod| pod.spec.uses_same_nodes(&expected.pod.spec))
}

fn free_places(layout: &Layout, bin: BinId, need: &[i64]) -> usize {
    times_beside(need, &layout.bins[bin].used, &layout.size(bin).room)
}

/// Gives the node the size that is best for up to `wanted` more pods. Returns how many places that adds.
fn enlarge(layout: &mut Layout, bin: BinId, need: &[i64], wanted: usize) -> usize {
    let Some(size) = best_size(layout, bin, need, wanted) else { return 0 };
    let (old_size, old_spare) = (layout.bins[bin].size, layout.bins[bin].spare.clone());
    let before = free_places(layout, bin, need);
    layout.resize(bin, size);
    let places = free_places(layout, bin, need).min(before + wanted);
    // The room counts as used, so that no smaller type is listed as an alternative.
    let mut spare = old_spare.clone();
    add(&mut spare, need, places as i64);
    layout.set_spare(bin, spare);
    if !alternatives::meets_min_values(layout, bin) {
        layout.set_spare(bin, old_spare);
        layout.resize(bin, old_size);
        return 0;
    }
    layout.bins[bin].expected_pods += places;
    places - before
}

/// The size whose further places are worth more than they cost by the most, if there is one.
fn best_size(layout: &Layout, bin: BinId, need: &[i64], wanted: usize) -> Option<usize> {
    let problem = layout.problem;
    let (site, used) = (layout.bins[bin].site, &layout.bins[bin].used);
    let pool_variant = problem.pool_variant(site)?;
    let offerings = &pool_variant.pool.catalog.offerings;
    let now = layout.size(bin);
    // Near a limit, what is left must stay free for pods that exist.
    let is_far_from_limits = |size: &Size| {
        let twice: Vector = size.charge.iter().map(|amount| amount.saturating_mul(2)).collect();
        fits(&twice, &layout.headroom.by_pool[pool_variant.pool_index])
    };
    let sizes = || {
        problem.sites[site].sizes.iter().enumerate().filter(|(_, size)| {
            size.stock.is_none() && offerings[size.offering].capacity_type == offerings[now.offering].capacity_type
        })
    };
    let zero = problem.space.zero();
    let cost_of_place = |size: &Size| size.cost / times_beside(need, &zero, &size.room) as f64;
    let worth = WORTH_OF_ROOM * sizes().map(|(_, size)| cost_of_place(size)).fold(f64::INFINITY, f64::min);
    let before = free_places(layout, bin, need);
    let mut best = (0.0, None);
    for (index, size) in sizes().filter(|(_, size)| fits(used, &size.room) && is_far_from_limits(size)) {
        let added = times_beside(need, used, &size.room).saturating_sub(before).min(wanted);
        let gain = worth * added as f64 - (size.cost - now.cost);
        if added > 0 && gain > best.0 {
            best = (gain, Some(index));
        }
    }
    best.1
}
