//! Picks the alternative that each planned node should be launched as first, where the cheapest is not the best.
//!
//! Left to itself, the cloud puts every node in its cheapest offering. Then one zone holds whole workloads, and one
//! spot reclaim takes much of a pool. The other alternatives stay on the claim, for when the first choice fails.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_api::keys;
use joiner_model::{Host, OfferingId, PlannedNode, Pod, ReplicatedWorkload, Snapshot};
use rustc_hash::FxHashMap;

use crate::spot_shares::{DIVERSITY_BUDGET, SpotShares};

/// A node may cost this much more in a zone that spreads its replicas.
const ZONE_TOLERANCE: f64 = 1.02;

/// One workload's replicas, counted by zone.
#[derive(Default)]
struct Replicas<'a> {
    total: usize,
    by_zone: BTreeMap<&'a str, usize>,
}

/// A planned node's replicas, counted by workload.
type OwnReplicas<'a> = BTreeMap<ReplicatedWorkload<'a>, usize>;

struct Chooser<'a> {
    snapshot: &'a Snapshot,
    /// Only the workloads that have a pod on a planned node are counted.
    workloads: FxHashMap<ReplicatedWorkload<'a>, Replicas<'a>>,
    /// These are kept by the index of each pool that has a planned node.
    spot_shares: BTreeMap<usize, SpotShares<'a>>,
    /// What is left to spend on spreading spot, in dollars an hour.
    budget: f64,
}

/// `on_hosts` pairs those of the snapshot's pods that are not on a planned node with their hosts. The `leaving` hosts
/// do not count. Spreading spot may cost `extra_budget` dollars an hour more than usual.
pub fn choose(
    snapshot: &Snapshot,
    on_hosts: impl Iterator<Item = (usize, usize)>,
    leaving: &[usize],
    extra_budget: f64,
    nodes: &mut [PlannedNode],
) {
    let mut chooser =
        Chooser { snapshot, workloads: FxHashMap::default(), spot_shares: BTreeMap::new(), budget: extra_budget };
    let own: Vec<OwnReplicas> = nodes.iter().map(|node| chooser.count_planned(node, leaving)).collect();
    if !chooser.workloads.is_empty() {
        let staying = snapshot.hosts.iter().enumerate().filter(|(index, _)| !leaving.contains(index));
        let residents = staying.flat_map(|(_, host)| host.pods.iter().map(move |pod| (pod, host)));
        chooser
            .count_residents(residents.chain(on_hosts.map(|(pod, host)| (&snapshot.pods[pod], &snapshot.hosts[host]))));
    }
    // The largest nodes have the fewest alternatives, so they choose first.
    let mut order: Vec<usize> = (0..nodes.len()).collect();
    order.sort_by_key(|index| Reverse(nodes[*index].requests.cpu));
    for index in order {
        chooser.choose_for(&mut nodes[index], &own[index]);
    }
}

impl<'a> Chooser<'a> {
    fn count_planned(&mut self, node: &PlannedNode, leaving: &[usize]) -> OwnReplicas<'a> {
        let snapshot = self.snapshot;
        let shares = self.spot_shares.entry(node.pool).or_insert_with(|| SpotShares::of(snapshot, node.pool, leaving));
        shares.add_to_total(node.offering);
        if snapshot.pools[node.pool].catalog.is_spot(node.offering) {
            self.budget += DIVERSITY_BUDGET * node.price;
        }
        let mut own = OwnReplicas::new();
        let pods = node.pods.iter().filter(|_| !snapshot.choice.packs_replicas);
        for workload in pods.filter_map(|pod| snapshot.pods[*pod].replica_of()) {
            *own.entry(workload).or_default() += 1;
            self.workloads.entry(workload).or_default().total += 1;
        }
        own
    }

    fn count_residents(&mut self, residents: impl Iterator<Item = (&'a Arc<Pod>, &'a Host)>) {
        // Finding a pod's workload takes long, and replicas share all that it is found from.
        let mut known = FxHashMap::default();
        for (pod, host) in residents.filter(|(pod, _)| pod.is_active() && !pod.is_buffer_unit()) {
            let likeness = (Arc::as_ptr(&pod.spec), Arc::as_ptr(&pod.labels), Arc::as_ptr(&pod.metrics_info));
            let workload = known
                .entry(likeness)
                .or_insert_with(|| pod.replica_of().filter(|workload| self.workloads.contains_key(workload)));
            if let Some(replicas) = workload.and_then(|workload| self.workloads.get_mut(&workload)) {
                replicas.total += 1;
                *replicas.by_zone.entry(host.labels.get(keys::ZONE).map_or("", String::as_str)).or_default() += 1;
            }
        }
    }

    /// The alternatives of the node's own capacity type that nothing speaks against, best priced first.
    fn candidates(&self, node: &PlannedNode) -> Vec<OfferingId> {
        let pool = &self.snapshot.pools[node.pool];
        let catalog = &pool.catalog;
        let mut found = node.alternatives.clone();
        found.retain(|id| {
            catalog.offerings[*id].capacity_type == catalog.offerings[node.offering].capacity_type
                && pool.discouraged.iter().all(|set| !set.contains(*id))
                && !self.snapshot.unproven_zones.iter().any(|zone| zone == catalog.zone_name(*id))
        });
        found.sort_by(|a, b| catalog.weighed_price(*a).total_cmp(&catalog.weighed_price(*b)));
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

    /// Spot's spread decides first, as far as the budget goes. Among offerings of a near price, the zone then does.
    fn best_offering(&self, node: &PlannedNode, own: &OwnReplicas) -> Option<OfferingId> {
        let catalog = &self.snapshot.pools[node.pool].catalog;
        let mut candidates = self.candidates(node);
        let cheapest = *candidates.first()?;
        let max_price = node.price.max(catalog.offerings[cheapest].price) + self.budget.max(0.0);
        let is_diverse = |id: &OfferingId| {
            !self.spot_shares[&node.pool].is_concentrated(*id)
                && (!catalog.is_spot(*id) || catalog.offerings[*id].price <= max_price)
        };
        if candidates.iter().any(is_diverse) {
            candidates.retain(is_diverse);
        }
        let near_price = ZONE_TOLERANCE * catalog.weighed_price(candidates[0]);
        candidates.retain(|id| catalog.weighed_price(*id) <= near_price);
        let mut crowding: BTreeMap<&str, f64> = BTreeMap::new();
        for zone in candidates.iter().map(|id| catalog.zone_name(*id)) {
            crowding.entry(zone).or_insert_with(|| self.crowding(own, zone));
        }
        candidates
            .into_iter()
            .min_by(|a, b| crowding[catalog.zone_name(*a)].total_cmp(&crowding[catalog.zone_name(*b)]))
    }

    /// Whether it matters that the launch takes this offering, and not just the cheapest.
    fn matters(&self, node: &PlannedNode, own: &OwnReplicas, id: OfferingId) -> bool {
        let catalog = &self.snapshot.pools[node.pool].catalog;
        let has_replicas_elsewhere = own.iter().any(|(workload, count)| self.workloads[workload].total > *count);
        let has_other_zones = node.alternatives.iter().any(|other| catalog.zone_name(*other) != catalog.zone_name(id));
        let is_cheaper_and_riskier = |other: &OfferingId| {
            catalog.offerings[*other].price <= catalog.offerings[id].price
                && catalog.risk_factor(*other) > catalog.risk_factor(id)
        };
        has_replicas_elsewhere && has_other_zones
            || self.spot_shares[&node.pool].applies_to(id)
            || node.alternatives.iter().any(is_cheaper_and_riskier)
    }

    fn choose_for(&mut self, node: &mut PlannedNode, own: &OwnReplicas<'a>) {
        let catalog = &self.snapshot.pools[node.pool].catalog;
        let is_paid_for = node.commitment.is_some() || catalog.reservation(node.offering).is_some();
        let choice = self.best_offering(node, own).filter(|id| !is_paid_for && self.matters(node, own, *id));
        if let Some(id) = choice {
            let price = catalog.offerings[id].price;
            if catalog.is_spot(id) {
                self.budget -= price - node.price;
            }
            node.alternatives.sort_by(|a, b| catalog.offerings[*a].price.total_cmp(&catalog.offerings[*b].price));
            node.alternatives.sort_by_key(|other| *other != id);
            node.offering = id;
            node.price = price;
            node.has_first_choice = true;
        }
        let zone = catalog.zone_name(node.offering);
        for (workload, count) in own {
            *self.workloads.entry(*workload).or_default().by_zone.entry(zone).or_default() += count;
        }
        if let Some(shares) = self.spot_shares.get_mut(&node.pool) {
            shares.add_to_offering(node.offering);
        }
    }
}
