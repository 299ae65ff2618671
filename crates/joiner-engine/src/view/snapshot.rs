//! Builds the question that is put to the solver, and says what must still hold when its answer comes.

use std::sync::Arc;

use joiner_api::{Meta, NodePool, Operator, Requirement, keys};
use joiner_model::limits::SPOT_CPU;
use joiner_model::{Devices, Node, Pod, Pool, Resources, Snapshot};

use crate::objects::claims::device_drivers;
use crate::view::View;

/// This is below any weight that a pool can have.
const LAST_RESORT_WEIGHT: i32 = -1;

/// A subnet with this many free addresses has enough for a node with a usual number of pods.
pub const ROOMY_SUBNET: i64 = 64;

/// What must not change between a snapshot and the commit of its plan.
#[derive(Debug, PartialEq)]
pub struct PlanEpoch {
    epoch: u64,
    pools: Vec<PoolRevision>,
}

#[derive(Debug, PartialEq)]
struct PoolRevision {
    uid: String,
    generation: i64,
    is_deleting: bool,
}

impl<'a> View<'a> {
    pub fn plan_epoch(&self) -> PlanEpoch {
        let revision = |meta: &Meta| PoolRevision {
            uid: meta.uid.clone(),
            generation: meta.generation,
            is_deleting: meta.is_deleting(),
        };
        let pools = self.cluster.pools().values().map(|pool| revision(&pool.metadata)).collect();
        PlanEpoch { epoch: self.in_flight.passes.epoch(), pools }
    }

    /// The pods that are pending, and those that must leave a node for which no command has planned.
    pub fn waiting_pods(&self) -> Vec<Arc<Pod>> {
        let is_planned_for = |node: &Node| {
            self.cluster.claim_of(node).is_some_and(|claim| self.in_flight.removals.is_removing(&claim.metadata.name))
        };
        let leaving = self.cluster.nodes().values().filter(|node| self.is_leaving(node) && !is_planned_for(node));
        let moving =
            leaving.flat_map(|node| self.cluster.pods_on(&node.metadata.name)).filter(|pod| self.will_move(pod));
        self.cluster.pending_pods().chain(moving).cloned().collect()
    }

    pub fn snapshot(&self, pods: Vec<Arc<Pod>>) -> Snapshot {
        let caps = self.cap_headroom();
        let dynamic = self.cluster.pools().values().filter(|pool| pool.spec.replicas.is_none());
        let pools = dynamic.filter_map(|pool| self.solver_pool(pool, &caps)).collect();
        Snapshot { pods, pools, hosts: self.hosts(), unproven_zones: self.unproven_zones(), ..self.empty_snapshot() }
    }

    /// A snapshot with no pods, hosts or pools.
    pub fn empty_snapshot(&self) -> Snapshot {
        let supporting = self.cluster.supporting();
        Snapshot {
            daemons: self.daemons(),
            reservations: self.free_reservations(),
            commitments: self.coverage().commitments,
            min_priority: self.supply.options().min_priority,
            choice: self.supply.options().choice,
            devices: self.settings.features.devices.then(|| self.devices()),
            storage: supporting.storage.clone(),
            namespaces: supporting.namespaces.clone(),
            ..Snapshot::default()
        }
    }

    /// The published devices, and those that starting nodes were launched for and have yet to publish.
    fn devices(&self) -> Arc<Devices> {
        let mut devices = self.cluster.supporting().devices.clone();
        for claim in self.cluster.claims().values().filter(|claim| !claim.is_initialized()) {
            let host = self.cluster.node_of(claim).map_or(&claim.metadata.name, |node| &node.metadata.name);
            for driver in device_drivers(claim) {
                if let Some((catalog, id)) = self.offering_of(claim).filter(|_| !devices.has_published(driver, host)) {
                    Arc::make_mut(&mut devices).expect(host, driver, &catalog.instance_type(id).devices);
                }
            }
        }
        devices
    }

    /// The pool as the solver sees it, if it can launch. The `caps` are what is left of the cluster's.
    pub fn solver_pool(&self, pool: &NodePool, caps: &[(String, i64)]) -> Option<Pool> {
        let name = &pool.metadata.name;
        let class = self.class_for_launch(pool).ok()?;
        let catalog = self.supply.overlays.catalog(name).unwrap_or(class.catalog);
        let usage = if pool.spec.limits.is_empty() { Resources::default() } else { self.worst_case_usage(name) };
        let mut usable = Pool::new(pool, catalog.clone(), &usage);
        usable.headroom.splice(..0, caps.iter().cloned());
        usable.mix = self.mix(name);
        if let Some(mix) = usable.mix {
            usable.headroom.push((SPOT_CPU.into(), mix.spot_room().max(0)));
        }
        self.remove_avoided(name, &class, catalog, &mut usable.available);
        if let Some(state) = self.supply.pool(name) {
            usable.taints.extend(state.corrections.taints.believed(self.now));
            usable.discouraged = state.startups.discouraged_offerings(catalog);
            if state.startups.is_pool_discouraged() {
                usable.weight = LAST_RESORT_WEIGHT;
            }
        }
        let crowded = catalog.zones.iter().filter(|zone| class.addresses_in(&zone.name) < ROOMY_SUBNET);
        let crowded = Requirement::new(keys::ZONE, Operator::In, crowded.map(|zone| &zone.name));
        if !crowded.values.is_empty() {
            usable.discouraged.push(catalog.passing(&crowded));
        }
        // Where all offerings are alike there is nothing to steer, and consolidation must see true prices.
        usable.discouraged.retain(|set| !usable.available.is_subset(set));
        Some(usable)
    }
}
