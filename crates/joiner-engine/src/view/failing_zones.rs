//! Keeps a zone that fails again and again from costing nodes in the other zones.
//!
//! The scheduler binds the pods of a hard spread only while every zone keeps up. So a node that is planned for such
//! pods in a sound zone stays empty if the node that is planned for them in a failing zone never works.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{NodeClaim, Requirement, keys};
use joiner_model::{Host, PlannedNode, Pod, Snapshot};

use crate::objects::pods::spreads_widely;
use crate::time::minutes;
use crate::view::View;

const PROBE_JOINS_WITHIN: Duration = minutes(4);

impl View<'_> {
    /// Whether the pool's next node in the zone will most likely fail, at its launch or at its start.
    fn is_zone_failing(&self, pool: &str, zone: &str) -> bool {
        let pool = self.supply.pool(pool);
        pool.is_some_and(|pool| {
            pool.exclusions.is_zone_failing(zone, self.now) || pool.startups.failing_zone() == Some(zone)
        })
    }

    pub fn is_in_failing_zone(&self, snapshot: &Snapshot, node: &PlannedNode) -> bool {
        self.is_zone_failing(&snapshot.pools[node.pool].name, node.zone(snapshot))
    }

    /// The zones that have failed some pool in the last hours, and have not launched for it since.
    pub fn unproven_zones(&self) -> Vec<String> {
        let pools = self.cluster.pools().keys().filter_map(|pool| self.supply.pool(pool.name()));
        let zones =
            pools.flat_map(|pool| pool.exclusions.unproven_zones(self.now).chain(pool.startups.unproven_zones()));
        zones.map(String::from).collect()
    }

    /// Whether the claim tries a zone whose last nodes failed to start, and has had time to bring a node but has not.
    /// The scheduler may know nothing of that zone, so the pods of a hard spread may well be able to run without it.
    pub fn is_lost_probe(&self, claim: &NodeClaim) -> bool {
        let failing = self.supply.pool(claim.pool()).and_then(|pool| pool.startups.failing_zone());
        failing.is_some_and(|zone| claim.metadata.label(keys::ZONE) == Some(zone))
            && self.cluster.node_of(claim).is_none()
            && self.now >= claim.metadata.created() + PROBE_JOINS_WITHIN
    }

    /// Whether a claim is about to be launched in a zone where its pool's last request came to nothing.
    pub fn is_trying_doubtful_zone(&self) -> bool {
        self.cluster.unlaunched_claims().any(|claim| {
            let (Some(pool), Some((catalog, id))) = (self.supply.pool(claim.pool()), self.offering_of(claim)) else {
                return false;
            };
            pool.exclusions.is_zone_doubtful(catalog.zone_name(id), self.now)
        })
    }

    /// The claims that are starting in a zone where their pool's last nodes failed to.
    fn doubtful_claims(&self) -> Vec<&Arc<NodeClaim>> {
        let mut found = Vec::new();
        for pool in self.cluster.pools().keys() {
            let Some(zone) = self.supply.pool(pool.name()).and_then(|pool| pool.startups.failing_zone()) else {
                continue;
            };
            let is_starting_there = |claim: &&Arc<NodeClaim>| {
                !claim.is_initialized() && self.is_staying(claim) && claim.metadata.label(keys::ZONE) == Some(zone)
            };
            found.extend(self.cluster.claims_in(pool.name()).filter(is_starting_there));
        }
        found
    }

    /// While a claim tries a failing zone, a plan for hard spreads counts neither on that claim nor on more in the
    /// zone. The other pods of such a spread then get the nodes that the scheduler will let them use now.
    pub fn discount_failing_zones(&self, snapshot: &mut Snapshot) {
        if !snapshot.pods.iter().any(|pod| spreads_widely(pod)) {
            return;
        }
        let mut names: BTreeSet<&str> = BTreeSet::new();
        let mut zones: BTreeSet<(&str, &str)> = BTreeSet::new();
        let mut joined = Vec::new();
        for claim in self.doubtful_claims() {
            let node = self.cluster.node_of(claim);
            names.insert(node.map_or(&claim.metadata.name, |node| &node.metadata.name));
            zones.insert((claim.pool(), claim.metadata.label(keys::ZONE).unwrap_or_default()));
            // The scheduler counts the zone of any node that exists, and this one may be about to.
            let host = match node {
                Some(node) => Some(self.host_of_node(node)),
                None => self.bare_host_of_claim(claim).filter(|_| !self.is_lost_probe(claim)),
            };
            joined.extend(host.map(|host| Host { closed: true, ..host }));
        }
        snapshot.hosts.retain(|host| !names.contains(host.name.as_str()));
        snapshot.hosts.extend(joined);
        for (name, zone) in zones {
            if let Some(pool) = snapshot.pools.iter_mut().find(|pool| pool.name == name) {
                pool.available.difference_with(&pool.catalog.passing(&Requirement::equals(keys::ZONE, zone)));
            }
        }
    }

    /// For each planned node, whether it is only for workloads that also need a new node in a zone that may fail.
    /// Such a node is left to a later pass, which knows how that launch went.
    pub fn waits_on_failing_zone(&self, snapshot: &Snapshot, nodes: &[PlannedNode]) -> Vec<bool> {
        let may_fail = |node: &PlannedNode| {
            let pool = self.supply.pool(&snapshot.pools[node.pool].name);
            pool.is_some_and(|pool| pool.exclusions.is_zone_doubtful(node.zone(snapshot), self.now))
                || self.is_in_failing_zone(snapshot, node)
        };
        let mut at_risk: Vec<&Arc<Pod>> = Vec::new();
        for node in nodes.iter().filter(|node| may_fail(node)) {
            at_risk.extend(node.pods.iter().map(|pod| &snapshot.pods[*pod]));
        }
        let spread = at_risk.into_iter().filter(|pod| spreads_widely(pod));
        let workloads: BTreeSet<_> = spread.map(|pod| Arc::as_ptr(&pod.spec)).collect();
        let is_held_up = |pod: &usize| workloads.contains(&Arc::as_ptr(&snapshot.pods[*pod].spec));
        let waits = |node: &PlannedNode| !may_fail(node) && node.pods.iter().all(is_held_up);
        nodes.iter().map(waits).collect()
    }
}
