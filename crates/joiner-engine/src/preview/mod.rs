//! A [`Preview`] is the engine's view of a cluster at one moment, for tools that only ask questions. It uses the same
//! `view` and `actions` as the controllers, and sends nothing.

mod provisioning_requests;
mod rollouts;

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_api::{DisruptionReason, NodeClaim, NodeClass, NodePool, Status, Time};
use joiner_model::{Catalog, Key, Kind, Node, Object, Phase, Placement, Plan, Pod, PodTemplate, Resources, Snapshot};
use joiner_solver::Options;

use self::rollouts::set_permits;
use crate::actions::assignments::select_pods_to_place;
use crate::actions::buffers::update_units;
use crate::actions::catalogs::{read_cluster_options, rebuild_overlays, refresh_pool_states};
use crate::actions::drafts::draft_claim;
use crate::blocker::Blocker;
use crate::objects::budgets::pool_problem;
use crate::objects::pools::NO_STATIC_POOLS;
use crate::options::pool::PoolOptions;
use crate::outbox::Outbox;
use crate::settings::Settings;
use crate::settings::repair::RepairMethod;
use crate::state::State;
use crate::state::cluster::Cluster;
use crate::state::supply::classes::ClassState;
use crate::view::static_pools::StaticPlan;
use crate::view::unknown_fields::{describe_unknown, unknown_fix};
use crate::view::usage::{CapUsage, Coverage};
use crate::view::verdicts::DisruptionPreview;

pub use self::provisioning_requests::{RequestOutcome, RequestPlan};
pub use self::rollouts::RolloutPreview;

/// Kubernetes supports no more nodes than this.
const MAX_STATIC_NODES: usize = 5000;

/// A preview knows what is stored in the cluster, and nothing that a running controller keeps in memory.
pub struct Preview {
    state: State,
    /// Nothing that is put here is ever sent.
    out: Outbox,
    coverage: Coverage,
    /// The claims that were there before the preview drafted any.
    given_claims: BTreeSet<Key>,
}

impl Preview {
    pub fn new(
        settings: Settings,
        now: Time,
        objects: impl IntoIterator<Item = (Key, Object)>,
        catalog_of: impl Fn(&NodeClass) -> Option<Arc<Catalog>>,
    ) -> Self {
        let mut out = Outbox::new(&settings, now, 0);
        let mut state = State::new(Settings { is_shadow: true, ..settings }, now);
        for (key, object) in objects {
            if let Object::Class(class) = &object
                && let Some(catalog) = catalog_of(class)
            {
                state.supply.insert_class(&key, ClassState::assumed(class, catalog));
            }
            let object = match object {
                Object::Pod(pod) => Object::Pod(state.default_spreads.apply(pod)),
                other => other,
            };
            state.cluster.load(key, object, &state.settings);
        }
        refresh_pool_states(&mut state, &mut out);
        read_cluster_options(&mut state, &mut out);
        rebuild_overlays(&mut state, &mut out);
        mark_opt_in_drift(&mut state);
        set_permits(&mut state);
        let given_claims = state.cluster.claims().keys().cloned().collect();
        Self { coverage: state.view().coverage(), given_claims, state, out }
    }

    /// Gives each buffer its units, with `workloads` for those that refer to one. Returns what keeps any from that.
    pub fn resolve_buffers(&mut self, workloads: &[(Key, Arc<PodTemplate>)]) -> Vec<String> {
        let mut problems = Vec::new();
        for (key, buffer) in self.state.cluster.buffers().clone() {
            if let Some(own) = &buffer.spec.scalable_ref {
                let found = workloads.iter().find(|(name, _)| *name == Key::new(key.namespace(), &own.name));
                self.state
                    .in_flight
                    .buffers
                    .entry(&key)
                    .note_workload(own.clone(), found.map(|(_, template)| template.clone()));
            }
            if let Some(Err(problem)) = update_units(&key, &buffer.spec, &mut self.state, &mut self.out) {
                problems.push(format!("CapacityBuffer {key} keeps no room: {}", problem.message));
            }
        }
        problems
    }

    /// Brings static pools to their replicas. Returns what that launches, and the nodes that it removes.
    pub fn resize_static_pools(&mut self) -> (Vec<StaticPlan>, Vec<String>) {
        let state = &mut self.state;
        let mut plans = Vec::new();
        let mut removed = Vec::new();
        for (key, pool) in state.cluster.pools().clone() {
            let Some(replicas) = state.view().replicas(&pool) else { continue };
            for claim in state.view().surplus(&pool) {
                let mut deleted = NodeClaim::clone(&claim);
                deleted.metadata.deletion_timestamp = Some(state.now);
                state.cluster.set_claim(&(&claim.metadata).into(), Some(deleted.into()));
                removed.push(claim.status.node_name.clone());
            }
            let missing = replicas.saturating_sub(state.view().staying_claims(key.name()).count());
            let plan = state.view().plan_static(&pool, missing.min(MAX_STATIC_NODES), None);
            for node in &plan.nodes {
                draft_claim(&plan.snapshot, node, "provisioned", state, &mut self.out);
            }
            plans.push(plan);
        }
        (plans, removed)
    }

    /// The settings, overlays and objects that are not applied, and why.
    pub fn problems(&self) -> Vec<String> {
        let view = self.state.view();
        let mut problems = Vec::new();
        for problem in &view.supply.options().problems {
            problems.push(format!("On the namespace kube-system, {problem}"));
        }
        for (name, pool) in view.cluster.pools() {
            for problem in PoolOptions::of(pool).problems() {
                problems.push(format!("In NodePool {name}, {problem}"));
            }
        }
        for (name, problem) in view.supply.overlays.rejected() {
            problems.push(format!("NodeOverlay {name} is not applied: {}", problem.message));
        }
        let pools = view.cluster.pools().values().map(|pool| (Kind::NodePool, &pool.metadata));
        let classes = view.cluster.classes().values().map(|class| (view.class_kind(), &class.metadata));
        for (kind, meta) in pools.chain(classes) {
            let fields = view.unknown_fields(kind, meta);
            if !fields.is_empty() {
                let effects = describe_unknown(kind, &fields);
                problems.push(format!("In {kind} {}, {effects}. To mend this, {}", meta.name, unknown_fix(&fields)));
            }
        }
        problems.extend(view.cluster.unreadable().values().map(ToString::to_string));
        problems
    }

    pub fn caps(&self) -> Vec<CapUsage> {
        self.state.view().cap_usage()
    }

    /// Says what node repair will do with the node, if it is unhealthy.
    pub fn repair(&self, node: &Node) -> Option<String> {
        let view = self.state.view();
        let policy = view.settings.repair.as_ref()?;
        let claim = view.cluster.claim_of(node)?;
        let fault = view.fault_of(claim, node)?;
        let (condition, due) = (&fault.condition, fault.due().max(view.now));
        let action = match view.repair_method(claim) {
            RepairMethod::Legacy => "forced out at",
            RepairMethod::Voluntary if view.is_rebooted_for(claim, &fault) => {
                "rebooted, within its pool's budgets, from"
            }
            RepairMethod::Voluntary => "replaced, within its pool's budgets, from",
        };
        Some(match view.repair_blocker(policy, claim) {
            Some(blocker) => format!("its condition {condition} is unhealthy, but it is not repaired: {blocker}"),
            None => format!("its condition {condition} is unhealthy, so it is {action} {due}"),
        })
    }

    pub fn cluster(&self) -> &Cluster {
        &self.state.cluster
    }

    /// Whether the claim is only one that the preview would launch.
    pub fn has_drafted(&self, claim: &NodeClaim) -> bool {
        !self.given_claims.contains(&Key::from(&claim.metadata))
    }

    pub fn now(&self) -> Time {
        self.state.now
    }

    pub fn options(&self) -> Options {
        self.state.settings.solver
    }

    /// The snapshot's pods are those that need a place: the pending ones, those on nodes that are leaving, and buffers'
    /// units.
    pub fn snapshot(&mut self) -> Snapshot {
        let waiting = self.state.view().waiting_pods();
        let mut pods = select_pods_to_place(waiting, &mut self.state, &mut self.out);
        pods.extend(self.state.in_flight.buffers.units().cloned());
        self.state.view().snapshot(pods)
    }

    /// Binds the pods that a plan puts on existing nodes, and forgets those that it gives new ones.
    pub fn carry_out(&mut self, snapshot: &Snapshot, plan: &Plan) {
        for (pod, placement) in snapshot.pods.iter().zip(&plan.placements) {
            match *placement {
                Placement::Host(host) if pod.is_buffer_unit() => {
                    self.state.in_flight.buffers.place(&snapshot.hosts[host].name, pod.clone())
                }
                Placement::Host(host) => {
                    let node = Some(snapshot.hosts[host].name.as_str().into());
                    self.state
                        .cluster
                        .set_pod(&pod.key, Some(Arc::new(Pod { node, phase: Phase::Running, ..Pod::clone(pod) })));
                }
                Placement::New(_) => _ = self.state.cluster.set_pod(&pod.key, None),
                Placement::Refused(_) => {}
            }
        }
    }

    pub fn disruption_preview(&self) -> DisruptionPreview {
        self.state.view().disruption_preview()
    }

    /// What the node costs in dollars an hour. A node of no pool is priced too, if some class knows its type.
    pub fn price(&self, node: &Node) -> Option<f64> {
        let view = self.state.view();
        view.cluster.claim_of(node).and_then(|claim| view.bill_of(claim, &self.coverage)).or_else(|| {
            let machine = node.offering_key(view.provider())?;
            let mut catalogs = view.supply.classes().values().filter_map(ClassState::catalog);
            catalogs.find_map(|catalog| Some(catalog.offerings[catalog.find(&machine)?].price))
        })
    }

    /// What the claim's instance costs in dollars an hour, whether or not it has a node.
    pub fn price_of_claim(&self, claim: &NodeClaim) -> Option<f64> {
        self.state.view().bill_of(claim, &self.coverage).filter(|_| claim.is_launched())
    }

    /// All that would keep the node from going, each on its own. A verdict has only the first.
    pub fn blockers(&self, node: &Node) -> Vec<Blocker> {
        self.state.view().all_blockers(node)
    }

    pub fn usage(&self, pool: &NodePool) -> Resources {
        self.state.view().usage(&pool.metadata.name)
    }

    /// Why the pool launches nothing for pods.
    pub fn launch_problem(&self, pool: &NodePool) -> Option<String> {
        let role = if self.state.settings.features.static_pools { "it is static" } else { NO_STATIC_POOLS };
        self.state.view().class_for_launch(pool).err().or(pool.spec.replicas.map(|_| role.into()))
    }

    /// How many more of the pool's nodes may be disrupted now, for each reason; or why none may.
    pub fn allowances(&self, pool: &NodePool) -> Result<[(DisruptionReason, usize); 3], String> {
        let view = self.state.view();
        if view.is_paused() {
            return Err(Blocker::Paused.to_string());
        }
        match pool_problem(pool, view.now) {
            Some(problem) => Err(problem),
            None => Ok(view.available_disruptions(pool)),
        }
    }
}

/// Marks the claims as a controller would, so that a preview shows what a new opt-in setting leads to.
fn mark_opt_in_drift(state: &mut State) {
    let excess_spot = state.view().excess_spot();
    state.in_flight.candidates.set_excess_spot(excess_spot);
    let claims: Vec<_> = state.cluster.claims().iter().map(|(key, claim)| (key.clone(), claim.clone())).collect();
    for (key, claim) in claims {
        let reason = state.cluster.pool_of(&claim).and_then(|pool| state.view().opt_in_drift(&claim, pool));
        if let Some(reason) = reason.filter(|_| !claim.status.conditions.is_true("Drifted")) {
            let mut drifted = NodeClaim::clone(&claim);
            drifted.status.conditions.set(&claim.metadata, state.now, "Drifted", Status::True, reason, reason);
            state.cluster.set_claim(&key, Some(drifted.into()));
        }
    }
}
