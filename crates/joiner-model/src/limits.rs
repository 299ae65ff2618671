//! Defines what bounds launches beyond a pool's own `limits`: the cluster's caps and the on-demand share. It also
//! defines commitments, the discounts that all pools share.
//!
//! Caps and the share appear as named limits in `Pool::headroom`, and [`charge`] says what a node takes of each.

use joiner_api::Requirement;

use crate::{CapacityType, Resources};

/// The names, among a pool's limits, of the caps on the whole cluster.
pub const CLUSTER_NODES: &str = "the cluster's nodes";
pub const CLUSTER_CPU: &str = "the cluster's cpu";
pub const CLUSTER_PRICE: &str = "the cluster's dollars an hour";
/// The name of the limit that keeps a pool's share of on-demand capacity.
pub const SPOT_CPU: &str = "spot cpu";

pub fn is_cap(limit: &str) -> bool {
    [CLUSTER_NODES, CLUSTER_CPU, CLUSTER_PRICE].contains(&limit)
}

/// Converts dollars to a whole number of millionths.
pub fn microdollars(dollars: f64) -> i64 {
    ((dollars * 1e6).round() as i64).min(Resources::MAX)
}

/// An amount of a cap, in the unit that users write it in.
pub fn shown(cap: &str, amount: i64) -> f64 {
    match cap {
        CLUSTER_CPU => amount as f64 / 1e3,
        CLUSTER_PRICE => amount as f64 / 1e6,
        _ => amount as f64,
    }
}

/// What limits count of one node.
#[derive(Clone, Debug, Default)]
pub struct Footprint {
    pub capacity: Resources,
    pub price: f64,
    pub is_spot: bool,
}

pub fn charge(limit: &str, capacity: &Resources, price: f64, is_spot: bool) -> i64 {
    match limit {
        "nodes" | CLUSTER_NODES => 1,
        CLUSTER_CPU => capacity.cpu,
        CLUSTER_PRICE => microdollars(price),
        SPOT_CPU => capacity.cpu * i64::from(is_spot),
        resource => capacity.get(resource),
    }
}

impl Footprint {
    pub fn charge(&self, limit: &str) -> i64 {
        charge(limit, &self.capacity, self.price, self.is_spot)
    }
}

/// A pool's processors by capacity type, in thousandths, and the least share of them that must not be spot.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mix {
    pub min_on_demand: f64,
    pub on_demand: i64,
    pub spot: i64,
}

impl Mix {
    pub fn add(&mut self, cpu: i64, is_spot: bool) {
        if is_spot {
            self.spot += cpu;
        } else {
            self.on_demand += cpu;
        }
    }

    /// How many more processors may be spot; negative if too many are.
    pub fn spot_room(self) -> i64 {
        ((self.on_demand as f64 * (1.0 / self.min_on_demand - 1.0) + 0.5) as i64).min(Resources::MAX) - self.spot
    }
}

/// A Savings Plan or Reserved Instances: a discount on a quantity of on-demand capacity, which is paid for in any case.
#[derive(Clone, Debug, PartialEq)]
pub struct Commitment {
    /// The commitment covers the offerings whose labels meet these requirements.
    pub covers: Vec<Requirement>,
    /// The cap that counts in the same unit as the quantity.
    pub unit: &'static str,
    /// The committed amount. In a snapshot it is what existing nodes leave, and negative if they exceed it.
    pub quantity: i64,
    /// The discount is a share of the price.
    pub discount: f64,
}

impl Commitment {
    /// In decisions, what is paid for anyway counts for this share of its price, so that it is not wasted either.
    pub const TOKEN_SHARE: f64 = 0.001;

    /// How much of the quantity an offering takes, if it is covered.
    pub fn amount(&self, catalog: &crate::Catalog, id: crate::OfferingId) -> Option<i64> {
        let offering = &catalog.offerings[id];
        let is_covered = offering.capacity_type == CapacityType::OnDemand
            && self.covers.iter().all(|test| test.admits(catalog.label(id, &test.key)));
        let capacity = &catalog.instance_type(id).capacity;
        is_covered.then(|| charge(self.unit, capacity, offering.price - catalog.node_cost, false).max(1))
    }
}
