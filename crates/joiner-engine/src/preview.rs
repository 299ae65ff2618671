//! The engine's view of a cluster at one moment, for tools that only ask questions.

use std::sync::Arc;

use joiner_api::{DisruptionReason, Ec2NodeClass, NodeClaim, NodePool, Status, Time};
use joiner_model::{
    Catalog, Key, Node, Object, Phase, Placement, Plan, Pod, PodTemplate, Resources, Snapshot, Workload, limits,
};

use crate::classes::ClassState;
use crate::cluster::Cluster;
use crate::disruption::{DisruptionPreview, pool_problem};
use crate::usage::Coverage;
use crate::{Engine, Settings, StaticPlan};

/// Kubernetes supports no more.
const MAX_STATIC_NODES: usize = 5000;

/// It knows what is stored in the cluster, and nothing that a running controller keeps in memory.
pub struct Preview(Engine, Coverage);

impl Preview {
    pub fn new(
        settings: Settings,
        now: Time,
        objects: impl IntoIterator<Item = (Key, Object)>,
        catalog_of: impl Fn(&Ec2NodeClass) -> Arc<Catalog>,
    ) -> Self {
        let mut engine = Engine::new(Settings { is_shadow: true, ..settings }, now, 0);
        let cluster = &mut engine.cluster;
        for (key, object) in objects {
            match object {
                Object::Pod(pod) => drop(cluster.set_pod(&key, Some(pod))),
                Object::Node(node) => drop(cluster.set_node(&key, Some(node))),
                Object::Claim(claim) if claim.spec.node_class_ref.is_managed() => {
                    drop(cluster.set_claim(&key, Some(claim)))
                }
                Object::Pool(pool) if pool.class_ref().is_managed() => drop(cluster.set_pool(&key, Some(pool))),
                Object::Class(class) => {
                    engine.classes.insert(key.clone(), ClassState::assumed(&class, catalog_of(&class)));
                    cluster.set_class(&key, Some(class));
                }
                Object::Overlay(overlay) if engine.settings.features.overlays => {
                    drop(cluster.overlays.insert(key, overlay))
                }
                Object::Buffer(buffer) if engine.settings.features.buffers => drop(cluster.buffers.insert(key, buffer)),
                Object::Unreadable(object) => drop(cluster.set_unreadable(object.kind, &key, Some(object))),
                other => cluster.supporting.insert(key, other),
            }
        }
        engine.refresh_pool_states();
        engine.read_options();
        engine.apply_overlays();
        engine.choose_excess_spot();
        for (key, claim) in
            engine.cluster.claims.clone().iter().filter(|(_, claim)| !claim.status.conditions.is_true("Drifted"))
        {
            if let Some(reason) = engine.cluster.pool_of(claim).and_then(|pool| engine.elective_drift(claim, pool)) {
                let mut drifted = NodeClaim::clone(claim);
                drifted.status.conditions.set(&claim.metadata, now, "Drifted", Status::True, reason, reason);
                engine.cluster.set_claim(key, Some(drifted.into()));
            }
        }
        let coverage = engine.coverage();
        Self(engine, coverage)
    }

    /// Gives each buffer its units, with `workloads` for those that refer to one. Returns what keeps any from that.
    pub fn resolve_buffers(&mut self, workloads: &[Workload]) -> Vec<String> {
        let buffers = self.0.cluster.buffers.clone();
        let resolve = |(key, buffer): (Key, Arc<joiner_api::CapacityBuffer>)| {
            if let Some(own) = &buffer.spec.scalable_ref {
                let found = workloads.iter().find(|each| each.template.key == Key::new(key.namespace(), &own.name));
                let template =
                    found.map(|found| PodTemplate::of_admitted(found.template.clone(), found.replicas).into());
                self.0.note_workload(&key, own.clone(), template);
            }
            let (_, message) = self.0.make_units(&key, &buffer.spec)?.err()?;
            Some(format!("CapacityBuffer {key} keeps no room: {message}"))
        };
        buffers.into_iter().filter_map(resolve).collect()
    }

    /// Brings static pools to their replicas. Returns what that launches, and the nodes that it removes.
    pub fn resize_static_pools(&mut self) -> (Vec<StaticPlan>, Vec<String>) {
        let (engine, mut plans, mut removed) = (&mut self.0, Vec::new(), Vec::new());
        for pool in engine.cluster.pools.clone().values() {
            let Some(replicas) = engine.replicas(pool) else { continue };
            for claim in engine.surplus(pool) {
                let mut deleted = NodeClaim::clone(&claim);
                deleted.metadata.deletion_timestamp = Some(engine.now);
                engine.cluster.set_claim(&(&claim.metadata).into(), Some(deleted.into()));
                removed.push(claim.status.node_name.clone());
            }
            let missing = replicas.saturating_sub(engine.staying_claims(pool).len());
            let plan = engine.plan_static(pool, missing.min(MAX_STATIC_NODES), None);
            plan.nodes.iter().for_each(|node| drop(engine.draft_claim(&plan.snapshot, node, "provisioned")));
            plans.push(plan);
        }
        (plans, removed)
    }

    /// The settings and overlays that are not applied, and why.
    pub fn problems(&self) -> Vec<String> {
        let of_pools = self.0.cluster.pools.keys().flat_map(|name| {
            self.0
                .pool_options(name.name())
                .problems()
                .into_iter()
                .map(move |problem| format!("In NodePool {name}, {problem}"))
        });
        let of_cluster =
            self.0.options.problems.iter().map(|problem| format!("On the namespace kube-system, {problem}"));
        let unreadable = self.0.cluster.unreadable.values().map(ToString::to_string);
        of_cluster.chain(of_pools).chain(self.0.overlays.problems()).chain(unreadable).collect()
    }

    /// Each cap's name, its use and its value.
    pub fn caps(&self) -> Vec<(&'static str, f64, f64)> {
        let caps = self.0.options.caps.iter().zip(self.0.cap_headroom());
        caps.map(|((name, most), (_, left))| (*name, limits::shown(name, most - left), limits::shown(name, *most)))
            .collect()
    }

    /// What node repair has in store for the node.
    pub fn repair(&self, node: &Node) -> Option<String> {
        let (policy, claim) = (self.0.settings.repair.as_ref()?, self.0.cluster.claim_of(node)?);
        let (due, condition) = policy.due(node)?;
        Some(match self.0.repair_blocker(policy, claim) {
            Some(blocker) => format!("its condition {condition} is unhealthy, but it is not repaired: {blocker}"),
            None => format!("its condition {condition} is unhealthy, so it is forced out at {}", due.max(self.0.now)),
        })
    }

    pub fn cluster(&self) -> &Cluster {
        &self.0.cluster
    }

    pub fn now(&self) -> Time {
        self.0.now
    }

    pub fn options(&self) -> joiner_solver::Options {
        self.0.settings.solver
    }

    /// With the pods that need a place: those that are pending, those on nodes that are leaving, and buffers' units.
    pub fn snapshot(&mut self) -> Snapshot {
        let (mut pods, _) = self.0.pods_to_place();
        pods.extend(self.0.buffers.units().cloned());
        self.0.snapshot(pods)
    }

    /// Binds the pods that a plan puts on existing nodes, and forgets those that it gives new ones.
    pub fn carry_out(&mut self, snapshot: &Snapshot, plan: &Plan) {
        for (pod, placement) in snapshot.pods.iter().zip(&plan.placements) {
            let bound = match *placement {
                Placement::Host(host) if pod.is_buffer_unit() => {
                    self.0.buffers.hold(&snapshot.hosts[host].name, pod.clone());
                    continue;
                }
                Placement::Host(host) => {
                    let node = Some(snapshot.hosts[host].name.as_str().into());
                    Some(Arc::new(Pod { node, phase: Phase::Running, ..Pod::clone(pod) }))
                }
                Placement::New(_) => None,
                Placement::Refused(_) => continue,
            };
            self.0.cluster.set_pod(&pod.key, bound);
        }
    }

    pub fn disruption_preview(&mut self) -> DisruptionPreview {
        self.0.disruption_preview()
    }

    /// Dollars an hour. A node of no pool is priced too, if some class knows its type.
    pub fn price(&self, node: &Node) -> Option<f64> {
        self.0.cluster.claim_of(node).and_then(|claim| self.0.bill_of(claim, &self.1)).or_else(|| {
            let machine = node.offering_key()?;
            let mut catalogs = self.0.classes.values().filter_map(|state| Some(&state.resolved()?.catalog));
            catalogs.find_map(|catalog| Some(catalog.offerings[catalog.find(&machine)?].price))
        })
    }

    pub fn usage(&self, pool: &NodePool) -> Resources {
        self.0.usage(&pool.metadata.name, false)
    }

    /// Why the pool launches nothing for pods.
    pub fn launch_problem(&self, pool: &NodePool) -> Option<String> {
        let role = if self.0.settings.features.static_pools { "it is static" } else { crate::pools::NO_STATIC_POOLS };
        self.0.class_for_launch(pool).err().or(pool.spec.replicas.map(|_| role.into()))
    }

    /// How many more of the pool's nodes may be disrupted now, for each reason; or why none may.
    pub fn allowances(&self, pool: &NodePool) -> Result<[(DisruptionReason, usize); 3], String> {
        if self.0.is_paused() {
            return Err(crate::Blocker::Paused.to_string());
        }
        pool_problem(pool, self.0.now).map_or_else(|| Ok(self.0.available_disruptions(pool)), Err)
    }
}
