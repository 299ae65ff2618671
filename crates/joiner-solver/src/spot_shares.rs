//! Counts a pool's spot CPUs by instance type and zone. The cloud takes all instances of one such offering back at
//! once, so none should have much of the pool.

use std::collections::BTreeMap;

use joiner_api::keys;
use joiner_model::{CapacityType, OfferingId, Pool, Snapshot};

/// From this many spot nodes on, a pool keeps each type and zone under a third of their CPUs.
const MIN_SPOT_NODES: usize = 8;
/// That may add this share to the price of the spot nodes.
pub const DIVERSITY_BUDGET: f64 = 0.05;

pub struct SpotShares<'a> {
    pool: &'a Pool,
    nodes: usize,
    pub cpu: i64,
    by_offering: BTreeMap<(&'a str, &'a str), i64>,
}

impl<'a> SpotShares<'a> {
    /// Counts the pool's hosts, but for those that are closed or `leaving`.
    pub fn of(snapshot: &'a Snapshot, pool: usize, leaving: &[usize]) -> Self {
        let mut shares = Self { pool: &snapshot.pools[pool], nodes: 0, cpu: 0, by_offering: BTreeMap::new() };
        for (index, host) in snapshot.hosts.iter().enumerate() {
            let label = |key: &str| host.labels.get(key).map_or("", String::as_str);
            let is_own =
                label(keys::POOL) == shares.pool.name && label(keys::CAPACITY_TYPE) == CapacityType::Spot.label();
            if is_own && !host.closed && !leaving.contains(&index) {
                let known = shares.pool.catalog.named(label(keys::INSTANCE_TYPE));
                let cpu = known.map_or(host.allocatable.cpu, |instance_type| instance_type.capacity.cpu);
                shares.nodes += 1;
                shares.cpu += cpu;
                *shares.by_offering.entry((label(keys::INSTANCE_TYPE), label(keys::ZONE))).or_default() += cpu;
            }
        }
        shares
    }

    fn key(&self, id: OfferingId) -> (&'a str, &'a str) {
        (&self.pool.catalog.instance_type(id).name, self.pool.catalog.zone_name(id))
    }

    /// Adds a planned node to the pool's total, before its offering is certain.
    pub fn add_to_total(&mut self, id: OfferingId) {
        if self.pool.catalog.is_spot(id) {
            self.nodes += 1;
            self.cpu += self.pool.catalog.instance_type(id).capacity.cpu;
        }
    }

    pub fn add_to_offering(&mut self, id: OfferingId) {
        if self.pool.catalog.is_spot(id) {
            *self.by_offering.entry(self.key(id)).or_default() += self.pool.catalog.instance_type(id).capacity.cpu;
        }
    }

    /// Whether the offering is spot, in a pool that is large enough to be spread.
    pub fn applies_to(&self, id: OfferingId) -> bool {
        self.nodes >= MIN_SPOT_NODES && self.pool.catalog.is_spot(id)
    }

    /// Whether a further node would give the offering a third or more of the pool's spot CPUs.
    pub fn is_concentrated(&self, id: OfferingId) -> bool {
        let own = self.pool.catalog.instance_type(id).capacity.cpu;
        self.applies_to(id) && self.by_offering.get(&self.key(id)).is_some_and(|cpu| 3 * (cpu + own) >= self.cpu)
    }
}
