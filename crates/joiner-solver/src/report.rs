//! Turns a settled layout into a [`Plan`].
//!
//! It lists the pods in the order that `settle` found, and writes each planned node's requirements from its
//! `alternatives`. Consolidation uses [`node`] for its launches too.

use std::collections::BTreeSet;

use joiner_api::{Operator, Requirement, keys};
use joiner_model::{Catalog, OfferingId, Placement, Plan, PlannedNode};

use crate::alternatives::Breadth;
use crate::headroom::Headroom;
use crate::layout::{BinId, Layout};
use crate::new_devices::DeviceDimension;
use crate::pool_variants::PoolVariant;
use crate::settle::PlacedPod;
use crate::sites::charge;
use crate::space::{Dimension, Vector};
use crate::{alternatives, explain};

pub fn plan(mut layout: Layout, placed: &[PlacedPod]) -> Plan {
    let problem = layout.problem;
    let pods = &layout.problem.snapshot.pods;
    let mut plan = Plan { placements: vec![Placement::Refused(0); pods.len()], ..Plan::default() };
    for (id, shape) in problem.shapes.iter().enumerate() {
        if layout.unplaced[id] > 0 {
            let refused = &shape.pods[shape.pods.len() - layout.unplaced[id]..];
            for pod in refused {
                plan.placements[*pod] = Placement::Refused(plan.refusals.len());
            }
            plan.refusals.push(explain::refusal(&mut layout, id));
        }
    }
    for (pod, refusal) in &problem.refused {
        plan.placements[*pod] = Placement::Refused(plan.refusals.len());
        plan.refusals.push(refusal.clone());
    }
    let mut places: Vec<Placement> = (0..layout.bins.len()).map(Placement::Host).collect();
    let mut headroom = layout.headroom.clone();
    for bin in layout.new_bins() {
        places[bin] = Placement::New(plan.nodes.len());
        plan.nodes.extend(node(&layout, bin, &mut headroom, f64::INFINITY, Breadth::NearInPrice));
    }
    for &PlacedPod { pod, bin, .. } in placed {
        plan.placements[pod] = places[bin];
        plan.order.push(pod);
        if let Placement::New(node) = places[bin] {
            plan.nodes[node].pods.push(pod);
            plan.nodes[node].requests += &pods[pod].spec.requests;
        }
    }
    plan
}

/// Describes a planned node without its pods, or returns `None` for a host. No alternative costs more than `markup`
/// times the node's price. Whatever the largest alternative needs beyond the planned size is taken from `headroom`.
pub fn node(
    layout: &Layout,
    bin: BinId,
    headroom: &mut Headroom,
    markup: f64,
    breadth: Breadth,
) -> Option<PlannedNode> {
    let pool_variant = layout.problem.pool_variant(layout.bins[bin].site)?;
    let size = layout.size(bin);
    let mut alternatives =
        alternatives::for_bin(layout, bin, pool_variant, Some(&headroom.by_pool[pool_variant.pool_index]), breadth);
    alternatives
        .retain(|id| *id == size.offering || pool_variant.pool.catalog.offerings[*id].price <= size.cost * markup);
    let charges = alternatives.iter().map(|id| charge(pool_variant, *id));
    let largest: Vector =
        charges.fold(size.charge.clone(), |largest, each| largest.iter().zip(&each).map(|(a, b)| *a.max(b)).collect());
    headroom.take(Some(pool_variant.pool_index), &size.charge, -1);
    headroom.take(Some(pool_variant.pool_index), &largest, 1);
    let (requirements, min_values_relaxed) = requirements(pool_variant, &alternatives);
    Some(PlannedNode {
        pool: pool_variant.pool_index,
        offering: size.offering,
        price: size.price,
        commitment: size.stock.and_then(|stock| stock.index.checked_sub(layout.problem.snapshot.reservations.len())),
        device_drivers: device_drivers(layout, bin, &pool_variant.pool.catalog, &alternatives),
        alternatives,
        labels: pool_variant.labels.clone(),
        requirements,
        min_values_relaxed: min_values_relaxed && size.stock.is_none(),
        requests: layout.problem.sites[layout.bins[bin].site].daemon_requests.clone(),
        pods: Vec::new(),
        has_first_choice: false,
        expected_pods: layout.bins[bin].expected_pods,
    })
}

/// The drivers whose devices the node's pods take, whichever of its alternatives it is launched as.
fn device_drivers(layout: &Layout, bin: BinId, catalog: &Catalog, alternatives: &[OfferingId]) -> Vec<String> {
    let space = &layout.problem.space;
    let mut drivers: Option<BTreeSet<&String>> = None;
    for id in alternatives {
        let mut on_this_type = BTreeSet::new();
        for (dimension, used) in space.dimensions.iter().zip(&layout.bins[bin].used) {
            if let (Dimension::Devices(DeviceDimension::Demand(demand)), 1..) = (dimension, used) {
                on_this_type.extend(space.new_devices.drivers(*demand, catalog.instance_type(*id)));
            }
        }
        drivers = Some(drivers.map_or(on_this_type.clone(), |so_far| &so_far & &on_this_type));
    }
    drivers.unwrap_or_default().into_iter().cloned().collect()
}

/// The requirements of the node's claim, and whether a `minValues` had to be lowered.
fn requirements(pool_variant: &PoolVariant, alternatives: &[OfferingId]) -> (Vec<Requirement>, bool) {
    const LISTED: [&str; 3] = [keys::CAPACITY_TYPE, keys::INSTANCE_TYPE, keys::ZONE];
    let pool = pool_variant.pool;
    let catalog = &pool_variant.pool.catalog;
    let listed = LISTED.map(|key| {
        Requirement::new(
            key,
            Operator::In,
            alternatives.iter().filter_map(|id| catalog.label(*id, key)).collect::<BTreeSet<_>>(),
        )
    });
    let chosen = pool_variant
        .labels
        .iter()
        .filter(|(key, _)| !catalog.defines(key))
        .map(|(key, value)| Requirement::equals(key, value));
    let reservation = alternatives.first().and_then(|id| catalog.reservation(*id));
    let held = reservation
        .zip(catalog.provider.labels.reservation_id())
        .map(|(reservation, key)| Requirement::equals(key, &reservation.id));
    // In a cloud without zones, offerings have no such label.
    let listed = listed.into_iter().filter(|test| test.key != keys::ZONE || !test.values.is_empty());
    let mut all: Vec<Requirement> = listed.chain(chosen).chain(held).collect();
    let settled = all.len();
    let mut is_relaxed = false;
    for test in &pool.requirements {
        let at = all[..settled].iter().position(|known| known.key == test.key).unwrap_or_else(|| {
            all.push(Requirement { min_values: None, ..test.clone() });
            all.len() - 1
        });
        if let Some(wanted) = test.min_values.filter(|_| catalog.decides(&test.key) && reservation.is_none()) {
            let reached = alternatives::distinct_values(pool_variant, alternatives, &test.key).clamp(1, wanted);
            all[at].min_values = all[at].min_values.max(Some(reached));
            is_relaxed |= reached < wanted;
        }
    }
    for test in &mut all {
        test.values.sort();
    }
    all.sort();
    all.dedup();
    (all, is_relaxed)
}
