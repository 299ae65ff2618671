//! The solver's answer to a [`crate::Snapshot`]: the nodes to launch, and a place or a [`Refusal`] for each pod.

use joiner_api::{Labels, Requirement};

use crate::{OfferingId, Refusal, Resources, Snapshot};

/// Where each pod of a [`crate::Snapshot`] goes. Indices refer to that snapshot.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    pub nodes: Vec<PlannedNode>,
    /// The placement of each of the snapshot's pods, in the same order.
    pub placements: Vec<Placement>,
    pub refusals: Vec<Refusal>,
    /// The placed pods, in an order in which kube-scheduler can bind them all.
    pub order: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// An index into the snapshot's hosts.
    Host(usize),
    /// An index into the plan's nodes.
    New(usize),
    /// An index into the plan's refusals.
    Refused(usize),
}

#[derive(Clone, Debug, PartialEq)]
pub struct PlannedNode {
    pub pool: usize,
    /// The offering that the node was sized for.
    pub offering: OfferingId,
    /// The price in dollars an hour, after any discount.
    pub price: f64,
    /// An index into the snapshot's commitments.
    pub commitment: Option<usize>,
    /// Every offering that may be launched in its place, itself first, then the others by price.
    pub alternatives: Vec<OfferingId>,
    /// The pool's labels, with a value chosen for each custom label that the pool leaves open.
    pub labels: Labels,
    /// What the NodeClaim asks for.
    pub requirements: Vec<Requirement>,
    pub min_values_relaxed: bool,
    /// The requests of its pods and DaemonSet pods.
    pub requests: Resources,
    pub pods: Vec<usize>,
    /// The DRA drivers whose devices on this node its pods need.
    pub device_drivers: Vec<String>,
    /// Whether `offering` was chosen for more than its price, so that a launch should try its zone first, and nothing
    /// cheaper.
    pub has_first_choice: bool,
    /// How many pods that are expected to arrive it was made larger for.
    pub expected_pods: usize,
}

impl PlannedNode {
    /// The zone of the offering that it was sized for.
    pub fn zone<'a>(&self, snapshot: &'a Snapshot) -> &'a str {
        snapshot.pools[self.pool].catalog.zone_name(self.offering)
    }
}

impl Plan {
    /// What the new nodes cost, in dollars an hour.
    pub fn price(&self) -> f64 {
        self.nodes.iter().fold(0.0, |sum, node| sum + node.price)
    }
}
