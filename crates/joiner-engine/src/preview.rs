//! The engine's view of a cluster at one moment, for tools that only ask questions.

use std::sync::Arc;

use joiner_api::{DisruptionReason, Ec2NodeClass, NodePool, Time};
use joiner_model::{Catalog, Key, Node, Object, Phase, Placement, Plan, Pod, Resources, Snapshot};

use crate::classes::ClassState;
use crate::cluster::Cluster;
use crate::disruption::{Outlook, pool_problem};
use crate::{Engine, Settings};

/// It knows what is stored in the cluster, and nothing that a running controller keeps in memory.
pub struct Preview(Engine);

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
                other => cluster.surroundings.insert(key, other),
            }
        }
        Self(engine)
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

    /// With the pods that need a place: those that are pending, and those on nodes that are leaving.
    pub fn snapshot(&mut self) -> Snapshot {
        let (pods, _) = self.0.pods_to_place();
        self.0.snapshot(pods)
    }

    /// Binds the pods that a plan puts on existing nodes, and forgets those that it gives new ones.
    pub fn carry_out(&mut self, snapshot: &Snapshot, plan: &Plan) {
        for (pod, placement) in snapshot.pods.iter().zip(&plan.placements) {
            let bound = match *placement {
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

    pub fn outlook(&mut self) -> Outlook {
        self.0.outlook()
    }

    /// Dollars an hour. A node of no pool is priced too, if some class knows its type.
    pub fn price(&self, node: &Node) -> Option<f64> {
        self.0.cluster.claim_of(node).and_then(|claim| self.0.price_of(claim)).or_else(|| {
            let machine = node.machine()?;
            let mut catalogs = self.0.classes.values().filter_map(|state| Some(&state.resolved()?.catalog));
            catalogs.find_map(|catalog| Some(catalog.offerings[catalog.find(&machine)?].price))
        })
    }

    pub fn usage(&self, pool: &NodePool) -> Resources {
        self.0.usage(&pool.metadata.name, false)
    }

    /// Why the pool launches nothing.
    pub fn launch_problem(&self, pool: &NodePool) -> Option<String> {
        let idle =
            [(pool.metadata.is_deleting(), "it is being deleted"), (pool.spec.replicas.is_some(), "it is static")];
        idle.into_iter()
            .find_map(|(applies, text)| applies.then(|| text.into()))
            .or_else(|| pool.problems().first().map(ToString::to_string))
            .or_else(|| Some(self.0.usable_class(&pool.class_ref().name).err()?.message))
    }

    /// How many more of the pool's nodes may be disrupted now, for each reason; or why none may.
    pub fn allowances(&self, pool: &NodePool) -> Result<[(DisruptionReason, usize); 3], String> {
        if self.0.is_paused() {
            return Err(crate::Blocker::Paused.to_string());
        }
        pool_problem(pool, self.0.now).map_or_else(|| Ok(self.0.available_disruptions(pool)), Err)
    }
}
