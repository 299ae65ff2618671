//! Picks the alternative that each planned node should be launched as first, where the cheapest is not the best.
//!
//! Left to itself, the cloud puts every node in its cheapest offering. Then one zone holds whole workloads, and one
//! spot reclaim takes much of a pool. The other alternatives stay on the claim, for when the first choice fails.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use joiner_api::keys;
use joiner_model::{CapacityType, Host, OfferingId, PlannedNode, Pod, Pool, ReplicatedWorkload, Snapshot};
use rustc_hash::FxHashMap;

/// A node may cost this much more in a zone that spreads its replicas.
const ZONE_TOLERANCE: f64 = 1.02;
/// From this many spot nodes on, a pool keeps each type and zone under a third of their CPUs.
const MIN_SPOT_NODES: usize = 8;
/// That may add this share to the price of the spot nodes that are being planned.
const DIVERSITY_BUDGET: f64 = 0.05;

/// One workload's replicas, counted by zone.
#[derive(Default)]
struct Replicas<'a> {
    total: usize,
    by_zone: BTreeMap<&'a str, usize>,
}

/// The spot nodes of one pool, with their CPUs by instance type and zone.
#[derive(Default)]
struct SpotNodes<'a> {
    count: usize,
    cpu: i64,
    by_offering: BTreeMap<(&'a str, &'a str), i64>,
    /// What is left to spend on diversity, in dollars an hour.
    budget: f64,
}

struct Chooser<'a> {
    snapshot: &'a Snapshot,
    workloads: FxHashMap<ReplicatedWorkload<'a>, Replicas<'a>>,
    /// These are indexed by pool.
    spot_nodes: Vec<SpotNodes<'a>>,
}

/// The planned node's replicas, counted by workload.
type OwnReplicas<'a> = BTreeMap<ReplicatedWorkload<'a>, usize>;

/// `on_hosts` pairs those of the snapshot's pods that are not on a planned node with their hosts. The `leaving` hosts
/// do not count.
pub fn choose(
    snapshot: &Snapshot,
    on_hosts: impl Iterator<Item = (usize, usize)>,
    leaving: &[usize],
    nodes: &mut [PlannedNode],
) {
    if nodes.is_empty() {
        return;
    }
    let spot_nodes = snapshot.pools.iter().map(|_| SpotNodes::default()).collect();
    let mut chooser = Chooser { snapshot, workloads: FxHashMap::default(), spot_nodes };
    let own: Vec<OwnReplicas> = nodes.iter().map(|node| chooser.count_planned(node)).collect();
    for (_, host) in snapshot.hosts.iter().enumerate().filter(|(index, _)| !leaving.contains(index)) {
        chooser.count_host(host);
    }
    for (pod, host) in on_hosts {
        chooser.count_resident(&snapshot.pods[pod], &snapshot.hosts[host]);
    }
    // The largest nodes have the fewest alternatives, so they choose first.
    let mut order: Vec<usize> = (0..nodes.len()).collect();
    order.sort_by_key(|index| Reverse(nodes[*index].requests.cpu));
    for index in order {
        chooser.choose_for(&mut nodes[index], &own[index]);
    }
}

fn zone_of(pool: &Pool, id: OfferingId) -> &str {
    &pool.catalog.zones[pool.catalog.offerings[id].zone].name
}

fn is_spot(pool: &Pool, id: OfferingId) -> bool {
    pool.catalog.offerings[id].capacity_type == CapacityType::Spot
}

fn weighed_price(pool: &Pool, id: OfferingId) -> f64 {
    pool.catalog.offerings[id].price * pool.catalog.risk_factor(id)
}

impl<'a> Chooser<'a> {
    fn count_planned(&mut self, node: &PlannedNode) -> OwnReplicas<'a> {
        let pool = &self.snapshot.pools[node.pool];
        if is_spot(pool, node.offering) {
            let spot_nodes = &mut self.spot_nodes[node.pool];
            spot_nodes.count += 1;
            spot_nodes.cpu += pool.catalog.instance_type(node.offering).capacity.cpu;
            spot_nodes.budget += DIVERSITY_BUDGET * node.price;
        }
        let mut own = OwnReplicas::new();
        let pods = node.pods.iter().filter(|_| !self.snapshot.choice.packs_replicas);
        for workload in pods.filter_map(|pod| self.snapshot.pods[*pod].replica_of()) {
            *own.entry(workload).or_default() += 1;
            self.workloads.entry(workload).or_default().total += 1;
        }
        own
    }

    fn count_host(&mut self, host: &'a Host) {
        for pod in &host.pods {
            self.count_resident(pod, host);
        }
        let label = |key: &str| host.labels.get(key).map_or("", String::as_str);
        if label(keys::CAPACITY_TYPE) == CapacityType::Spot.label()
            && !host.closed
            && let Some(index) = self.snapshot.pools.iter().position(|pool| pool.name == label(keys::POOL))
        {
            let known = self.snapshot.pools[index].catalog.named(label(keys::INSTANCE_TYPE));
            let cpu = known.map_or(host.allocatable.cpu, |instance_type| instance_type.capacity.cpu);
            let spot_nodes = &mut self.spot_nodes[index];
            spot_nodes.count += 1;
            spot_nodes.cpu += cpu;
            *spot_nodes.by_offering.entry((label(keys::INSTANCE_TYPE), label(keys::ZONE))).or_default() += cpu;
        }
    }

    /// Only the workloads that have a pod on a planned node are counted.
    fn count_resident(&mut self, pod: &'a Pod, host: &'a Host) {
        if !self.workloads.is_empty()
            && pod.is_active()
            && let Some(replicas) = pod.replica_of().and_then(|workload| self.workloads.get_mut(&workload))
        {
            replicas.total += 1;
            *replicas.by_zone.entry(host.labels.get(keys::ZONE).map_or("", String::as_str)).or_default() += 1;
        }
    }

    /// The alternatives of the node's own capacity type that nothing speaks against, best priced first.
    fn candidates(&self, node: &PlannedNode) -> Vec<OfferingId> {
        let pool = &self.snapshot.pools[node.pool];
        let mut found = node.alternatives.clone();
        found.retain(|id| {
            pool.catalog.offerings[*id].capacity_type == pool.catalog.offerings[node.offering].capacity_type
                && pool.discouraged.iter().all(|set| !set.contains(*id))
                && !self.snapshot.unproven_zones.iter().any(|zone| zone == zone_of(pool, *id))
        });
        found.sort_by(|a, b| weighed_price(pool, *a).total_cmp(&weighed_price(pool, *b)));
        found
    }

    /// How much the node would crowd its workloads into the zone. The power makes a whole workload count the most.
    fn crowding(&self, own: &OwnReplicas, zone: &str) -> f64 {
        let of_workload = |(workload, count): (&ReplicatedWorkload, &usize)| {
            let replicas = &self.workloads[workload];
            let there = replicas.by_zone.get(zone).copied().unwrap_or(0);
            let weight = |pods: usize| (pods as f64 / replicas.total as f64).powi(4);
            weight(there + count) - weight(there)
        };
        own.iter().map(of_workload).sum()
    }

    /// Whether one more node would give the offering a third or more of its pool's spot CPUs.
    fn is_concentrated(&self, pool_index: usize, id: OfferingId) -> bool {
        let (pool, spot_nodes) = (&self.snapshot.pools[pool_index], &self.spot_nodes[pool_index]);
        let instance_type = pool.catalog.instance_type(id);
        let there = spot_nodes.by_offering.get(&(instance_type.name.as_str(), zone_of(pool, id)));
        spot_nodes.count >= MIN_SPOT_NODES
            && is_spot(pool, id)
            && there.is_some_and(|cpu| 3 * (cpu + instance_type.capacity.cpu) >= spot_nodes.cpu)
    }

    fn best_offering(&self, node: &PlannedNode, own: &OwnReplicas) -> Option<OfferingId> {
        let pool = &self.snapshot.pools[node.pool];
        let mut candidates = self.candidates(node);
        let max_price = node.price + self.spot_nodes[node.pool].budget;
        let is_diverse = |id: &OfferingId| !self.is_concentrated(node.pool, *id);
        let is_affordable = |id: &OfferingId| pool.catalog.offerings[*id].price <= max_price;
        if !is_diverse(candidates.first()?) && candidates.iter().any(|id| is_diverse(id) && is_affordable(id)) {
            candidates.retain(|id| is_diverse(id) && is_affordable(id));
        }
        let best = candidates[0];
        candidates.retain(|id| {
            weighed_price(pool, *id) <= weighed_price(pool, best) * ZONE_TOLERANCE
                && (is_diverse(id) || !is_diverse(&best))
        });
        let mut crowding: BTreeMap<&str, f64> = BTreeMap::new();
        for zone in candidates.iter().map(|id| zone_of(pool, *id)) {
            crowding.entry(zone).or_insert_with(|| self.crowding(own, zone));
        }
        candidates.into_iter().min_by(|a, b| crowding[zone_of(pool, *a)].total_cmp(&crowding[zone_of(pool, *b)]))
    }

    /// Whether it matters that the launch takes this offering, and not just the cheapest.
    fn matters(&self, node: &PlannedNode, own: &OwnReplicas, id: OfferingId) -> bool {
        let pool = &self.snapshot.pools[node.pool];
        let has_replicas_elsewhere = own.iter().any(|(workload, count)| self.workloads[workload].total > *count);
        let has_other_zones = node.alternatives.iter().any(|other| zone_of(pool, *other) != zone_of(pool, id));
        let is_riskier = |other: &OfferingId| {
            pool.catalog.offerings[*other].price < pool.catalog.offerings[id].price
                && pool.catalog.risk_factor(*other) > pool.catalog.risk_factor(id)
        };
        has_replicas_elsewhere && has_other_zones
            || is_spot(pool, id) && self.spot_nodes[node.pool].count >= MIN_SPOT_NODES
            || node.alternatives.iter().any(is_riskier)
    }

    fn choose_for(&mut self, node: &mut PlannedNode, own: &OwnReplicas<'a>) {
        let pool = &self.snapshot.pools[node.pool];
        let is_paid_for = node.commitment.is_some() || pool.catalog.reservation(node.offering).is_some();
        let choice = self.best_offering(node, own).filter(|id| !is_paid_for && self.matters(node, own, *id));
        if let Some(id) = choice {
            let price = pool.catalog.offerings[id].price;
            if is_spot(pool, id) {
                self.spot_nodes[node.pool].budget -= price - node.price;
            }
            node.alternatives
                .sort_by(|a, b| pool.catalog.offerings[*a].price.total_cmp(&pool.catalog.offerings[*b].price));
            node.alternatives.sort_by_key(|other| *other != id);
            node.offering = id;
            node.price = price;
            node.has_first_choice = true;
        }
        let zone = zone_of(pool, node.offering);
        for (workload, count) in own {
            *self.workloads.entry(*workload).or_default().by_zone.entry(zone).or_default() += count;
        }
        if is_spot(pool, node.offering) {
            let instance_type = pool.catalog.instance_type(node.offering);
            let by_offering = &mut self.spot_nodes[node.pool].by_offering;
            *by_offering.entry((&instance_type.name, zone)).or_default() += instance_type.capacity.cpu;
        }
    }
}
