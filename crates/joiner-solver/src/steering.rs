//! Decides how to pack the pods of spreads that have several pods to a zone.
//!
//! kube-scheduler counts a node's nominees against each other's skew, so such pods can be nominated only if each has
//! another node. Where the plan will have enough nodes anyway, that costs nothing. Otherwise the pods are *unsteerable*,
//! and `fill` leaves them room to spare.

use fixedbitset::FixedBitSet;
use rustc_hash::FxHashMap;

use crate::problem::Problem;
use crate::shapes::{Shape, ShapeId, Tier};
use crate::space::{CPU, MEMORY, add};

/// With fewer such pods than this, they are packed like any others.
const MANY_PODS: usize = 50;

/// Marks each such spread's shape as one to a node, or as unsteerable. A few pods, or pods that are all alike, find
/// their places anyway and are not marked.
pub fn mark_spreads(problem: &mut Problem) {
    let spreads: Vec<ShapeId> =
        (0..problem.shapes.len()).filter(|id| has_several_to_a_domain(problem, &problem.shapes[*id])).collect();
    if spreads.len() < 2 || spreads.iter().map(|id| problem.shapes[*id].pods.len()).sum::<usize>() < MANY_PODS {
        return;
    }
    let mut nodes_by_sites: FxHashMap<usize, usize> = FxHashMap::default();
    for id in spreads {
        let sites = problem.shapes[id].required().sites;
        let nodes = *nodes_by_sites.entry(sites).or_insert_with(|| fewest_new_nodes(problem, sites));
        let shape = &mut problem.shapes[id];
        shape.is_kept_apart = problem.options.is_steered && shape.pods.len() <= nodes;
        shape.tier = if shape.is_kept_apart { Tier::Anchor } else { Tier::Unsteerable };
    }
}

fn has_several_to_a_domain(problem: &Problem, shape: &Shape) -> bool {
    let mut keys = shape.required().checks.iter().map(|check| problem.counters.key_of(check.counters()[0]));
    shape.launchable && shape.tier == Tier::Filler && keys.any(|key| shape.pods.len() > problem.domain_counts[key])
}

/// How many nodes the plan must at least launch at this set of sites, for the pods that have no other.
fn fewest_new_nodes(problem: &Problem, sites: usize) -> usize {
    let own: &FixedBitSet = &problem.site_sets[sites];
    let is_confined: Vec<bool> =
        (0..problem.site_sets.len()).map(|other| problem.new_sites(other).all(|site| own.contains(site))).collect();
    let mut lacking = problem.space.zero();
    for shape in problem.shapes.iter().filter(|shape| shape.launchable && is_confined[shape.required().sites]) {
        add(&mut lacking, &shape.need, shape.pods.len() as i64);
    }
    for host in own.ones().take_while(|site| *site < problem.host_count()) {
        add(&mut lacking, &problem.sites[host].sizes[0].room, -1);
    }
    let nodes_for = |resource: usize| {
        let sizes = problem.new_sites(sites).flat_map(|site| &problem.sites[site].sizes);
        let largest = sizes.map(|size| size.room[resource]).max().unwrap_or(0);
        lacking[resource].max(0) / largest.max(1)
    };
    nodes_for(CPU).max(nodes_for(MEMORY)) as usize
}
