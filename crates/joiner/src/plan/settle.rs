//! Carries out round after round of launches and moves on a copy of the cluster, until nothing is left to do. A first round
//! replaces drifted nodes one by one, and only later ones pack them again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_api::aws::AWS;
use joiner_api::{NodeClaim, keys};
use joiner_engine::Preview;
use joiner_manifests::Manifests;
use joiner_model::{Host, Key, Node, Phase, Placement, PlannedNode, Pod, Snapshot};
use serde::Serialize;

use super::Bill;
use crate::input::Inputs;
use crate::output::rounded;
use crate::scene::{Scene, claim_for, fill_buffers};

const MAX_ROUNDS: usize = 60;

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Settled {
    #[serde(flatten)]
    pub bill: Bill,
    pub evictions: usize,
    /// The names of the nodes of today that go.
    pub removes: Vec<String>,
    pub pending_pods: usize,
    /// It is false if there were still moves after the last round that was tried.
    pub is_final: bool,
    /// The pods as they end up.
    #[serde(skip)]
    pub pods: Vec<Arc<Pod>>,
}

/// The objects that rounds change, by their names.
struct Layout {
    nodes: BTreeMap<String, Arc<Node>>,
    /// Each claim is under the name of its node.
    claims: BTreeMap<String, Arc<NodeClaim>>,
    pods: BTreeMap<Key, Arc<Pod>>,
    launches: usize,
    evictions: usize,
}

impl Layout {
    /// What is on its way out is taken to be gone, and what has no node yet is planned again.
    fn of(preview: &Preview) -> Self {
        let cluster = preview.cluster();
        let with_claim = cluster
            .nodes()
            .values()
            .filter_map(|node| Some((node.metadata.name.clone(), cluster.claim_of(node)?.clone())));
        let active = cluster.pods().iter().filter(|(_, pod)| pod.is_active());
        let mut layout = Self {
            nodes: cluster.nodes().values().map(|node| (node.metadata.name.clone(), node.clone())).collect(),
            claims: with_claim.collect(),
            pods: active.map(|(key, pod)| (key.clone(), pod.clone())).collect(),
            launches: 0,
            evictions: 0,
        };
        let is_doomed = |claim: &NodeClaim| {
            claim.metadata.is_deleting() || !claim.pool().is_empty() && cluster.pool_of(claim).is_none()
        };
        let doomed = layout.claims.iter().filter(|(_, claim)| is_doomed(claim)).map(|(name, _)| name.clone());
        layout.remove(&doomed.collect());
        layout
    }

    fn remove(&mut self, names: &BTreeSet<String>) {
        self.nodes.retain(|name, _| !names.contains(name));
        self.claims.retain(|name, _| !names.contains(name));
        let is_displaced = |pod: &Pod| pod.node.as_deref().is_some_and(|node| names.contains(node));
        self.pods.retain(|_, pod| !(is_displaced(pod) && pod.belongs_to_node()));
        for pod in self.pods.values_mut().filter(|pod| is_displaced(pod)) {
            *pod = Arc::new(Pod { node: None, nominated: None, phase: Phase::Unschedulable, ..Pod::clone(pod) });
            self.evictions += 1;
        }
    }

    fn bind(&mut self, pod: &Pod, node: &str) {
        if !pod.is_buffer_unit() {
            let bound = Pod { node: Some(node.into()), nominated: None, phase: Phase::Running, ..pod.clone() };
            self.pods.insert(pod.key.clone(), bound.into());
        }
    }

    fn launch(&mut self, snapshot: &Snapshot, planned: &PlannedNode, manifests: &Manifests) {
        self.launches += 1;
        let name = format!("new-node-{:05}", self.launches);
        let pool = &snapshot.pools[planned.pool];
        let instance_type = pool.catalog.instance_type(planned.offering);
        let mut node = Node { taints: pool.taints.clone(), ready: true, ..Node::default() };
        node.capacity.clone_from(&instance_type.capacity);
        node.allocatable.clone_from(&instance_type.allocatable);
        node.metadata.name.clone_from(&name);
        node.metadata.labels =
            pool.catalog.labels(planned.offering).into_iter().chain(planned.labels.clone()).collect();
        let own = [
            (keys::HOSTNAME, name.as_str()),
            (keys::POOL, &pool.name),
            (keys::REGISTERED, "true"),
            (keys::INITIALIZED, "true"),
        ];
        node.metadata.labels.extend(own.map(|(key, value)| (key.into(), value.into())));
        let Some(mut claim) = claim_for(&mut node, manifests) else { return };
        node.metadata.labels.insert(AWS.class.label.into(), claim.spec.node_class_ref.name.clone());
        Arc::make_mut(&mut claim).status.capacity = node.capacity.quantities();
        let node = Arc::new(node);
        let host = Host {
            name: name.clone(),
            labels: node.metadata.labels.clone(),
            taints: node.taints.clone(),
            ..Host::default()
        };
        for daemon in snapshot.daemons.iter().filter(|daemon| host.admits(daemon)) {
            let key = Key::new(daemon.key.namespace(), &format!("{}-{name}", daemon.key.name()));
            self.bind(&Pod { key, ..Pod::clone(daemon) }, &name);
        }
        for index in &planned.pods {
            self.bind(&snapshot.pods[*index], &name);
        }
        self.nodes.insert(name.clone(), node);
        self.claims.insert(name, claim);
    }

    /// Resizes static pools, or else gives pending pods their nodes. Returns whether there was anything to do.
    fn provision(&mut self, preview: &mut Preview, manifests: &Manifests) -> bool {
        let (statics, surplus) = preview.resize_static_pools();
        if !surplus.is_empty() || statics.iter().any(|each| !each.nodes.is_empty()) {
            self.remove(&surplus.into_iter().collect());
            for plan in &statics {
                plan.nodes.iter().for_each(|node| {
                    self.launch(&plan.snapshot, &PlannedNode { pods: Vec::new(), ..node.clone() }, manifests)
                });
            }
            return true;
        }
        let snapshot = preview.snapshot();
        let plan = joiner_solver::solve(&snapshot, preview.options());
        let mut has_changed = !plan.nodes.is_empty();
        for (pod, placement) in snapshot.pods.iter().zip(&plan.placements) {
            if let Placement::Host(host) = placement {
                self.bind(pod, &snapshot.hosts[*host].name);
                has_changed |= !pod.is_buffer_unit();
            }
        }
        for node in &plan.nodes {
            self.launch(&snapshot, node, manifests);
        }
        preview.carry_out(&snapshot, &plan);
        has_changed
    }

    /// Carries out a round of moves. Returns `None` if there are none, and otherwise whether any node had to go.
    fn disrupt(&mut self, preview: &Preview, manifests: &Manifests) -> Option<bool> {
        let round = preview.disruption_preview();
        let snapshot = &round.input.snapshot;
        let removed = || round.moves.iter().flat_map(|each| &each.removes).map(|index| &round.input.candidates[*index]);
        self.remove(&removed().map(|candidate| snapshot.hosts[candidate.host].name.clone()).collect());
        for node in round.moves.iter().flat_map(|each| &each.launches) {
            self.launch(snapshot, node, manifests);
        }
        (!round.moves.is_empty()).then(|| removed().any(|candidate| candidate.is_outdated))
    }

    fn measure(&self, preview: &Preview, original: &[String]) -> Settled {
        let usd_per_hour = rounded(self.nodes.values().filter_map(|node| preview.price(node)).sum());
        Settled {
            bill: Bill { nodes: self.nodes.len(), usd_per_hour },
            evictions: self.evictions,
            removes: original.iter().filter(|name| !self.nodes.contains_key(*name)).cloned().collect(),
            pending_pods: self.pods.values().filter(|pod| pod.needs_node()).count(),
            is_final: true,
            pods: self.pods.values().cloned().collect(),
        }
    }
}

pub fn settle(scene: &Scene, inputs: &Inputs) -> anyhow::Result<Settled> {
    let first = scene.preview(inputs)?;
    let original: Vec<String> = first.cluster().nodes().keys().map(ToString::to_string).collect();
    let mut layout = Layout::of(&first);
    let mut inputs = inputs.with(inputs.manifests.clone());
    inputs.manifests.workloads.clear();
    // The state before the last moves, if those were only to save money.
    let mut to_beat: Option<Settled> = None;
    let mut rounds = 0;
    loop {
        let manifests = &mut inputs.manifests;
        manifests.nodes = layout.nodes.values().cloned().collect();
        manifests.claims = layout.claims.values().cloned().collect();
        manifests.pods = layout.pods.values().cloned().collect();
        let mut preview = scene.preview(&inputs)?;
        fill_buffers(&mut preview, &inputs.manifests);
        rounds += 1;
        if rounds > MAX_ROUNDS {
            return Ok(Settled { is_final: false, ..layout.measure(&preview, &original) });
        }
        if layout.provision(&mut preview, &inputs.manifests) {
            continue;
        }
        let state = layout.measure(&preview, &original);
        if let Some(earlier) = to_beat.filter(|earlier| earlier.bill.usd_per_hour <= state.bill.usd_per_hour) {
            return Ok(earlier);
        }
        match layout.disrupt(&preview, &inputs.manifests) {
            None => return Ok(state),
            Some(had_to_go) => to_beat = (!had_to_go).then_some(state),
        }
    }
}
