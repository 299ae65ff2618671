//! Keeps a zone that fails again and again from costing nodes in the other zones.
//!
//! The scheduler binds the pods of a hard spread only while every zone keeps up. So a node that is planned for such
//! pods in a sound zone stays empty if the node that is planned for them in a failing zone never works.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{NodeClaim, Operator, Requirement, keys};
use joiner_model::{Host, PlannedNode, Pod, Pool, Snapshot};

use crate::objects::pods::spreads_widely;
use crate::state::supply::startups::LIFETIME;
use crate::time::minutes;
use crate::view::View;

const PROBE_JOINS_WITHIN: Duration = minutes(4);

impl<'a> View<'a> {
    /// The zone in which the pool's nodes fail to start. If it knows of none, that is one in which those of another pool
    /// of its class do, unless a node of its own has lately worked there.
    fn zone_of_failed_starts(&self, pool: &str) -> Option<&'a str> {
        let supply = self.supply;
        let known_to = |pool: &str| supply.pool(pool)?.startups.failing_zone();
        let class = &self.cluster.pool_named(pool)?.class_ref().name;
        let works_in = |zone: &str| {
            let mut recent =
                self.cluster.claims_in(pool).filter(|claim| self.now < claim.metadata.created() + LIFETIME);
            recent.any(|claim| claim.is_initialized() && claim.metadata.label(keys::ZONE) == Some(zone))
        };
        let others = self.cluster.pools().values().filter(|other| other.class_ref().name == *class);
        known_to(pool)
            .or_else(|| others.filter_map(|other| known_to(&other.metadata.name)).find(|zone| !works_in(zone)))
    }

    /// Whether the pool's next node in the zone will most likely fail, at its launch or at its start.
    pub(super) fn is_zone_failing(&self, pool: &str, zone: &str) -> bool {
        self.supply.pool(pool).is_some_and(|pool| pool.exclusions.is_zone_failing(zone, self.now))
            || self.zone_of_failed_starts(pool) == Some(zone)
    }

    pub fn is_in_failing_zone(&self, snapshot: &Snapshot, node: &PlannedNode) -> bool {
        self.is_zone_failing(&snapshot.pools[node.pool].name, node.zone(snapshot))
    }

    /// The zones in which even a single node has failed to start in the last hours, with no working node since.
    pub(super) fn zones_of_last_failed_starts(&self) -> Vec<String> {
        let pools = self.cluster.pools().keys().filter_map(|pool| self.supply.pool(pool.name()));
        pools.filter_map(|pool| pool.startups.zone_of_last_failure()).map(String::from).collect()
    }

    /// The zones in which some pool's last nodes have failed to start.
    pub fn zones_of_failed_starts(&self) -> Vec<String> {
        let pools = self.cluster.pools().keys().filter_map(|pool| self.supply.pool(pool.name()));
        pools.flat_map(|pool| pool.startups.unproven_zones()).map(String::from).collect()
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
        self.now >= claim.metadata.created() + PROBE_JOINS_WITHIN
            && self.cluster.node_of(claim).is_none()
            && self
                .zone_of_failed_starts(claim.pool())
                .is_some_and(|zone| claim.metadata.label(keys::ZONE) == Some(zone))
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
    pub(super) fn doubtful_claims(&self) -> Vec<&Arc<NodeClaim>> {
        let mut found = Vec::new();
        let pools = || self.cluster.pools().keys().filter_map(|pool| self.supply.pool(pool.name()));
        if pools().all(|pool| pool.startups.failing_zone().is_none()) {
            return found;
        }
        for pool in self.cluster.pools().keys() {
            let Some(zone) = self.zone_of_failed_starts(pool.name()) else { continue };
            let is_starting_there = |claim: &&Arc<NodeClaim>| {
                !claim.is_initialized() && self.is_staying(claim) && claim.metadata.label(keys::ZONE) == Some(zone)
            };
            found.extend(self.cluster.claims_in(pool.name()).filter(is_starting_there));
        }
        found
    }

    /// Whether the pod shares a hard spread with a pod that is to move to a node in a failing zone. A plan for it counts
    /// on that move, which will most likely be called off.
    pub fn depends_on_doubtful_move(&self, pod: &Pod) -> bool {
        let moves_sibling = |claim: &Arc<NodeClaim>| {
            self.assigned_pods(&(&claim.metadata).into()).any(|other| other.node.is_some() && other.spec == pod.spec)
        };
        spreads_widely(pod) && self.doubtful_claims().into_iter().any(moves_sibling)
    }

    /// Whether the planned node is in a zone where nodes fail to start, and is there for a hard spread. Its other pods had
    /// better get a node elsewhere.
    pub fn is_probe_for_spread(&self, snapshot: &Snapshot, node: &PlannedNode) -> bool {
        node.pods.iter().any(|pod| spreads_widely(&snapshot.pods[*pod]))
            && self.zone_of_failed_starts(&snapshot.pools[node.pool].name) == Some(node.zone(snapshot))
    }

    /// While a claim tries a failing zone, and hard spreads are involved, the plan counts neither on that claim nor on more
    /// in the zone. The other pods then get the nodes that the scheduler will let them use now.
    pub fn discount_failing_zones(&self, snapshot: &mut Snapshot) {
        let claims = self.doubtful_claims();
        let assigned = claims.iter().flat_map(|claim| self.assigned_pods(&(&claim.metadata).into()));
        if snapshot.pods.iter().chain(assigned).any(|pod| spreads_widely(pod)) {
            self.discount(claims, snapshot);
        }
    }

    /// Does the same for buffers, which need room that exists. A replacement counts, as its old nodes stay if it fails.
    pub(super) fn discount_failing_zones_for_units(&self, snapshot: &mut Snapshot) {
        let mut claims = self.doubtful_claims();
        claims.retain(|claim| !self.in_flight.removals.is_replacement(&(&claim.metadata).into()));
        self.discount(claims, snapshot);
        self.close_absent_zones_to_units(snapshot);
    }

    /// The scheduler spreads pods only over the zones that have a node. A plan that counted an unproven zone as well would
    /// take the units off nodes that work, each time that it tried the zone.
    fn close_absent_zones_to_units(&self, snapshot: &mut Snapshot) {
        let units = || self.in_flight.buffers.units();
        let names_zone = |unit: &Arc<Pod>| unit.spec.nodes.terms.iter().flatten().any(|test| test.key == keys::ZONE);
        let has_node =
            |zone: &String| self.cluster.nodes().values().any(|node| node.metadata.label(keys::ZONE) == Some(zone));
        let absent: Vec<&String> = snapshot.unproven_zones.iter().filter(|zone| !has_node(zone)).collect();
        if absent.is_empty() || !units().any(|unit| spreads_widely(unit)) || units().any(names_zone) {
            return;
        }
        for pool in &mut snapshot.pools {
            let in_absent_zones = pool.catalog.passing(&Requirement::new(keys::ZONE, Operator::In, absent.clone()));
            if !pool.available.is_subset(&in_absent_zones) {
                pool.available.difference_with(&in_absent_zones);
            }
        }
    }

    fn discount(&self, claims: Vec<&Arc<NodeClaim>>, snapshot: &mut Snapshot) {
        let mut names: BTreeSet<&str> = BTreeSet::new();
        let mut zones: BTreeSet<(&str, &str)> = BTreeSet::new();
        let mut joined = Vec::new();
        for claim in claims {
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

    fn may_zone_fail(&self, pool: &str, zone: &str) -> bool {
        self.supply.pool(pool).is_some_and(|pool| pool.exclusions.is_zone_doubtful(zone, self.now))
            || self.is_zone_failing(pool, zone)
    }

    /// Whether `waits_on_failing_zone` may leave some nodes of the snapshot's plan to a later pass.
    pub fn may_defer_nodes(&self, snapshot: &Snapshot) -> bool {
        let has_doubtful_zone =
            |pool: &Pool| pool.catalog.zones.iter().any(|zone| self.may_zone_fail(&pool.name, &zone.name));
        snapshot.pools.iter().any(has_doubtful_zone) && snapshot.pods.iter().any(|pod| spreads_widely(pod))
    }

    /// For each planned node, whether it is only for workloads that also need a new node in a zone that may fail.
    /// Such a node is left to a later pass, which knows how that launch went.
    pub fn waits_on_failing_zone(&self, snapshot: &Snapshot, nodes: &[PlannedNode]) -> Vec<bool> {
        let may_fail = |node: &PlannedNode| self.may_zone_fail(&snapshot.pools[node.pool].name, node.zone(snapshot));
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
