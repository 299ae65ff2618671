//! Replays a layout pod by pod under kube-scheduler's exact rules, with all of its nodes there from the start.
//!
//! While packing, `tally` lets a spread run ahead on the promise of pods to come. This step takes out whatever cannot
//! be bound, so a broken promise never reaches a plan.

use std::collections::BTreeMap;

use crate::layout::{Arrival, BinId, Item, Layout, REQUIRED_ONLY};
use crate::problem::Problem;
use crate::shapes::ShapeId;

/// Pods of one shape that are bound to one bin in a row.
pub type Binding = Arrival;

/// One pod, and the bin that it goes to.
#[derive(Clone, Copy)]
pub struct PlacedPod {
    /// An index into the snapshot's pods.
    pub pod: usize,
    pub shape: ShapeId,
    pub level: usize,
    pub bin: BinId,
}

/// Gives each binding its pods, the oldest of each shape first, and keeps the order.
pub fn name_pods(problem: &Problem, bindings: &[Binding]) -> Vec<PlacedPod> {
    let mut waiting: Vec<_> = problem.shapes.iter().map(|shape| shape.pods.iter()).collect();
    let mut placed = Vec::new();
    for &Arrival { bin, item: Item { shape, level, count } } in bindings {
        placed.extend(waiting[shape].by_ref().take(count).map(|&pod| PlacedPod { pod, shape, level, bin }));
    }
    placed
}

/// Returns an order in which everything that stays can be bound.
pub fn settle(layout: &mut Layout) -> Vec<Binding> {
    layout.tally.promises = false;
    loop {
        let (bindings, all_bound) = replay(layout);
        let mut lost_a_node = false;
        for bin in layout.new_bins() {
            if layout.bins[bin].items.is_empty() {
                layout.set_open(bin, false);
                lost_a_node = true;
            } else if !all_bound {
                layout.shrink(bin);
            }
        }
        // A node that goes takes a domain and its DaemonSet pods with it.
        if !lost_a_node {
            return bindings;
        }
    }
}

/// Empties every bin and binds the pods again. Also returns whether all of them could be bound.
fn replay(layout: &mut Layout) -> (Vec<Binding>, bool) {
    let problem = layout.problem;
    // Pods with rules go first: those without can only spoil their counts.
    let mut unbound: BTreeMap<(bool, ShapeId), Vec<Arrival>> = BTreeMap::new();
    for bin in 0..layout.bins.len() {
        for item in layout.empty(bin) {
            let has_no_rules = problem.shapes[item.shape].required().checks.is_empty();
            unbound.entry((has_no_rules, item.shape)).or_default().push(Arrival { bin, item });
        }
    }
    let mut bindings = Vec::new();
    let mut free_pods_may_go = false;
    loop {
        let before = bindings.len();
        for (_, places) in unbound.iter_mut().filter(|((has_no_rules, _), _)| free_pods_may_go || !has_no_rules) {
            while bind_some(layout, places, &mut bindings) {}
        }
        unbound.retain(|_, places| !places.is_empty());
        if bindings.len() == before {
            if free_pods_may_go {
                return (bindings, unbound.is_empty());
            }
            free_pods_may_go = true;
        }
    }
}

fn bind_some(layout: &mut Layout, places: &mut Vec<Arrival>, bindings: &mut Vec<Binding>) -> bool {
    let before = bindings.len();
    for Arrival { bin, item } in places.iter_mut() {
        let has_no_rules = layout.problem.shapes[item.shape].required().checks.is_empty();
        let count = if has_no_rules { item.count } else { 1 };
        while item.count > 0 && layout.suits(item.shape, REQUIRED_ONLY, *bin) {
            layout.place(*bin, Item { count, ..*item });
            item.count -= count;
            bindings.push(Binding { bin: *bin, item: Item { count, ..*item } });
        }
    }
    places.retain(|arrival| arrival.item.count > 0);
    bindings.len() > before
}
