//! The loop: it stores what is observed, works out which tasks that concerns, and runs them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_api::Time;
use joiner_model::{Key, Kind, Object, Owner};
use rustc_hash::FxHashMap;

use crate::agenda::{Agenda, Task, minutes};
use crate::buffers::Buffers;
use crate::classes::ClassState;
use crate::cloud::{CloudCall, CloudResult};
use crate::cluster::Cluster;
use crate::collect::Collector;
use crate::disruption::Disruption;
use crate::interruption::Interruptions;
use crate::launch::Launches;
use crate::metrics::PodClocks;
use crate::options::ClusterOptions;
use crate::overlays::Overlays;
use crate::overshoot::Overshoot;
use crate::polls::{Poll, Topic};
use crate::pools::PoolState;
use crate::protocol::{Product, Work};
use crate::provision::Provisioning;
use crate::shadow::Shadow;
use crate::termination::Terminations;
use crate::writes::Writes;
use crate::{Effect, Input, KubeCall, KubeReply, Reply, RequestId, Settings, SolverJob};

type Handler<T> = Box<dyn FnOnce(&mut Engine, T) + Send>;

/// What to do with the reply to a request.
pub(crate) enum Sequel {
    Kube(Handler<KubeReply>),
    Cloud(Handler<CloudResult>),
    Solved(Handler<Product>),
}

pub struct Engine {
    pub(crate) now: Time,
    pub(crate) started: Time,
    pub(crate) settings: Settings,
    pub(crate) rng: fastrand::Rng,
    pub(crate) agenda: Agenda,
    pub(crate) effects: Vec<Effect>,
    pub(crate) reminded: FxHashMap<(&'static str, Option<Key>), Time>,
    pub(crate) cluster: Cluster,
    pub(crate) writes: Writes,
    pub(crate) classes: BTreeMap<Key, ClassState>,
    pub(crate) pools: BTreeMap<Key, PoolState>,
    pub(crate) options: ClusterOptions,
    pub(crate) overlays: Overlays,
    pub(crate) overshoot: Overshoot,
    pub(crate) buffers: Buffers,
    pub(crate) provisioning: Provisioning,
    pub(crate) launches: Launches,
    pub(crate) terminations: Terminations,
    pub(crate) collector: Collector,
    pub(crate) disruption: Disruption,
    pub(crate) interruptions: Interruptions,
    pub(crate) polls: BTreeMap<Topic, Poll>,
    /// The IDs of the zones that a zonal shift has closed.
    pub(crate) shifted: BTreeSet<String>,
    pub(crate) shifts_read: Time,
    pub(crate) pod_clocks: PodClocks,
    pub(crate) shadow: Shadow,
    /// How often each controller's tasks have run since this was last taken.
    runs: BTreeMap<&'static str, u64>,
    unlisted: BTreeSet<Kind>,
    /// The kinds whose watch is broken.
    pub(crate) unwatched: BTreeSet<Kind>,
    /// Whether the process is about to exit.
    pub(crate) is_stopping: bool,
    sequels: FxHashMap<RequestId, Sequel>,
    tickets: u64,
}

impl Engine {
    /// `seed` makes claim names and launch tokens, so no two engines may share one.
    pub fn new(settings: Settings, now: Time, seed: u64) -> Self {
        let mut engine = Self {
            now,
            started: now,
            unlisted: settings.features.kinds().collect(),
            unwatched: BTreeSet::new(),
            is_stopping: false,
            settings,
            rng: fastrand::Rng::with_seed(seed),
            agenda: Agenda::default(),
            effects: Vec::new(),
            reminded: FxHashMap::default(),
            cluster: Cluster::default(),
            writes: Writes::default(),
            classes: BTreeMap::new(),
            pools: BTreeMap::new(),
            options: ClusterOptions::default(),
            overlays: Overlays::default(),
            overshoot: Overshoot::default(),
            buffers: Buffers::default(),
            provisioning: Provisioning::default(),
            launches: Launches::default(),
            terminations: Terminations::default(),
            collector: Collector::default(),
            disruption: Disruption::default(),
            interruptions: Interruptions::default(),
            polls: BTreeMap::new(),
            shifted: BTreeSet::new(),
            shifts_read: now,
            pod_clocks: PodClocks::default(),
            shadow: Shadow::default(),
            runs: BTreeMap::new(),
            sequels: FxHashMap::default(),
            tickets: 0,
        };
        [Task::Steer, Task::Collect, Task::Disrupt]
            .into_iter()
            .chain(Topic::ALL.map(Task::Poll))
            .for_each(|task| engine.agenda.now(task));
        engine
    }

    /// Whether every kind has been listed. Until then the engine does nothing.
    pub fn is_synced(&self) -> bool {
        self.unlisted.is_empty()
    }

    pub fn handle(&mut self, now: Time, input: Input) {
        self.now = self.now.max(now);
        match input {
            Input::Listing(kind) => self.writes.list_begins(kind),
            Input::Listed(kind, objects) => self.replace_all(kind, objects),
            Input::Changed(kind, key, object) => self.observe(kind, &key, Some(object), None),
            Input::Removed(kind, key, version) => self.observe(kind, &key, None, Some(version)),
            Input::Unwatched(kind, is_broken) => self.note_watch(kind, is_broken),
            Input::Replied(request_id, reply) => match (self.sequels.remove(&request_id), reply) {
                (Some(Sequel::Kube(sequel)), Reply::Kube(reply)) => sequel(self, reply),
                (Some(Sequel::Cloud(sequel)), Reply::Cloud(result)) => sequel(self, result),
                (Some(Sequel::Solved(sequel)), Reply::Solved(outcome)) => sequel(self, outcome.0),
                _ => {}
            },
        }
    }

    fn note_watch(&mut self, kind: Kind, is_broken: bool) {
        let has_changed = if is_broken { self.unwatched.insert(kind) } else { self.unwatched.remove(&kind) };
        if has_changed {
            self.cluster_changed();
        }
    }

    /// Prepares for the end of the process: no new plan or command is begun, and the nodes that are held are opened.
    pub fn stop(&mut self) {
        self.is_stopping = true;
        for key in self.cluster.nodes.keys() {
            self.agenda.now(Task::Node(key.clone()));
        }
    }

    /// Whether, after [`Engine::stop`], no launch is half done and no node is held.
    pub fn is_stopped(&self) -> bool {
        let is_held = |node: &Arc<joiner_model::Node>| crate::names::is_held(node) && !self.is_leaving(node);
        let is_unrecorded = self.launches.progress.values().any(|progress| progress.instance.is_some());
        let is_busy = self.launches.is_imminent() || is_unrecorded || self.cluster.nodes.values().any(is_held);
        self.is_stopping && (!is_busy || !self.is_synced() || self.settings.is_shadow)
    }

    /// Runs what is due. Returns the effects, and when to call again if nothing happens before.
    pub fn poll(&mut self, now: Time) -> (Vec<Effect>, Option<Time>) {
        self.now = self.now.max(now);
        if !self.is_synced() {
            return (Vec::new(), None);
        }
        self.agenda.ring(self.now);
        while let Some(task) = self.agenda.pop() {
            let (controller, first_effect) = (task.controller(), self.effects.len());
            *self.runs.entry(controller).or_default() += 1;
            if self.overlays.is_stale {
                self.apply_overlays();
            }
            match task {
                _ if self.settings.is_shadow && !task.runs_in_shadow() => {}
                Task::Provision | Task::Units | Task::Disrupt if self.is_stopping => {}
                Task::Lease(node) => self.collect_lease(&node),
                Task::Retry(kind, key) => self.retry_write(kind, &key),
                Task::Class(key) => self.tend_class(&key),
                Task::Claim(key) => self.tend_claim(&key),
                Task::Node(key) => self.tend_node(&key),
                Task::Pool(key) => self.tend_pool(&key),
                Task::Lessons(pool) => self.review_lessons(&pool),
                Task::Unreadable => self.report_unreadable(),
                Task::Shifts => self.expire_shifts(),
                Task::Poll(topic) => self.ask_about(topic),
                Task::Acknowledge => self.acknowledge_messages(),
                Task::Exclusions => self.tend_exclusions(),
                Task::Options => self.report_options(),
                Task::Overlay(key) => self.tend_overlay(&key),
                Task::Buffer(key) => self.tend_buffer(&key),
                Task::Units => self.place_units(),
                Task::Launch => self.launch(),
                Task::Steer => self.steer(),
                Task::Provision => self.provision(),
                Task::Inspect => self.inspect_instances(),
                Task::Collect => self.collect(),
                Task::Disrupt => self.disrupt(),
            }
            for effect in &mut self.effects[first_effect..] {
                if let Effect::Report(report) = effect {
                    report.controller = Some(controller);
                }
            }
        }
        (std::mem::take(&mut self.effects), self.agenda.next_timer())
    }

    /// How often the tasks of each of Karpenter's controllers have run since the last call.
    pub fn take_runs(&mut self) -> BTreeMap<&'static str, u64> {
        std::mem::take(&mut self.runs)
    }

    fn request_id(&mut self, sequel: Sequel) -> RequestId {
        self.tickets += 1;
        self.sequels.insert(RequestId(self.tickets), sequel);
        RequestId(self.tickets)
    }

    pub(crate) fn ask_kube(&mut self, call: KubeCall, sequel: impl FnOnce(&mut Engine, KubeReply) + Send + 'static) {
        let request_id = self.request_id(Sequel::Kube(Box::new(sequel)));
        self.emit(Effect::Kube(request_id, call));
    }

    pub(crate) fn ask_cloud(
        &mut self,
        call: CloudCall,
        sequel: impl FnOnce(&mut Engine, CloudResult) + Send + 'static,
    ) {
        let request_id = self.request_id(Sequel::Cloud(Box::new(sequel)));
        self.emit(Effect::Cloud(request_id, call));
    }

    pub(crate) fn compute(&mut self, work: Work, sequel: impl FnOnce(&mut Engine, Product) + Send + 'static) {
        let request_id = self.request_id(Sequel::Solved(Box::new(sequel)));
        self.emit(Effect::Solve(request_id, SolverJob(work)));
    }

    /// Whether the moment has come. If not, the task runs again when it does.
    pub(crate) fn is_due(&mut self, when: Time, task: Task) -> bool {
        if when > self.now {
            self.agenda.at(when, task);
        }
        when <= self.now
    }

    fn replace_all(&mut self, kind: Kind, objects: Vec<(Key, Object)>) {
        self.writes.list_ends(kind);
        let mut unlisted = self.cluster.keys(kind);
        objects.iter().for_each(|(key, _)| _ = unlisted.remove(key));
        for key in &unlisted {
            self.observe(kind, key, None, Some(0));
        }
        for (key, object) in objects {
            self.observe(kind, &key, Some(object), None);
        }
        if self.unlisted.remove(&kind) && self.is_synced() {
            self.refresh_pool_states();
        }
    }

    fn observe(&mut self, kind: Kind, key: &Key, object: Option<Object>, removed_at: Option<u64>) {
        let version = removed_at.or(object.as_ref().and_then(Object::version));
        let is_known = object.as_ref().is_some_and(|object| {
            version.is_some() && version == self.cluster.version(kind, key)
                || self.cluster.supporting.has(key, object) && self.cluster.unreadable.is_empty()
        });
        if !self.writes.is_outdated(kind, key, version) && !is_known {
            self.store(kind, key, object);
        }
    }

    pub(crate) fn store(&mut self, kind: Kind, key: &Key, object: Option<Object>) {
        if let Some(Object::Unreadable(object)) = object {
            return self.mark_unreadable(key, object);
        }
        if !self.cluster.unreadable.is_empty() {
            self.store_unreadable(kind, key, None);
        }
        self.touch(kind, key);
        self.note_transitions(kind, self.cluster.whole(kind, key).as_ref(), object.as_ref());
        match (kind, object) {
            (_, Some(Object::Pod(pod))) => self.store_pod(key, Some(pod)),
            (Kind::Pod, None) => self.store_pod(key, None),
            (_, Some(Object::Node(node))) => self.store_node(key, Some(node)),
            (Kind::Node, None) => self.store_node(key, None),
            (_, Some(Object::Claim(claim))) if claim.spec.node_class_ref.is_managed() => {
                self.store_claim(key, Some(claim))
            }
            (Kind::NodeClaim, _) => self.store_claim(key, None),
            (_, Some(Object::Pool(pool))) if pool.class_ref().is_managed() => self.store_pool(key, Some(pool)),
            (Kind::NodePool, _) => self.store_pool(key, None),
            (_, Some(Object::Class(class))) => drop(self.cluster.set_class(key, Some(class))),
            (Kind::EC2NodeClass, None) => drop(self.cluster.set_class(key, None)),
            (_, Some(Object::Overlay(overlay))) => {
                let old = self.cluster.overlays.insert(key.clone(), overlay.clone());
                if old.is_none_or(|old| old.spec != overlay.spec) {
                    self.terms_changed();
                }
            }
            (Kind::NodeOverlay, None) => {
                self.cluster.overlays.remove(key);
                self.terms_changed();
            }
            (_, Some(Object::Buffer(buffer))) => drop(self.cluster.buffers.insert(key.clone(), buffer)),
            (Kind::CapacityBuffer, None) => drop(self.cluster.buffers.remove(key)),
            (_, Some(object)) => self.cluster.supporting.insert(key.clone(), object),
            (_, None) => self.cluster.supporting.remove(kind, key),
        }
        if matches!(kind, Kind::NodePool | Kind::EC2NodeClass) && self.is_synced() {
            self.refresh_pool_states();
        }
        self.touch(kind, key);
    }

    fn store_pod(&mut self, key: &Key, pod: Option<Arc<joiner_model::Pod>>) {
        let old = self.cluster.set_pod(key, pod.clone());
        let static_pod = pod.as_ref().filter(|pod| old.is_none() && pod.owner == Owner::Node);
        if let Some(claim) = static_pod.and_then(|pod| self.claim_of_host(pod.node.as_deref()?)).cloned() {
            self.review_lessons_soon(claim.pool());
        }
        self.time_pod(key, old.as_deref(), pod.as_deref());
        self.provisioning_sees_pod(old.as_deref(), pod.as_deref());
        self.disruption_sees_pod(old.as_deref(), pod.as_deref());
    }

    fn store_node(&mut self, key: &Key, node: Option<Arc<joiner_model::Node>>) {
        let old = self.cluster.set_node(key, node.clone());
        if let Some(node) = &node
            && old.as_ref().is_some_and(|old| old.metadata.labels != node.metadata.labels)
            && let Some(pool) = node.metadata.label(joiner_api::keys::POOL)
        {
            self.review_lessons_soon(pool);
        }
        let bearing = |node: &Arc<joiner_model::Node>| {
            (node.ready, node.cordoned, node.metadata.is_deleting(), node.taints.clone(), node.allocatable.clone())
        };
        if old.as_ref().map(bearing) != node.as_ref().map(bearing) {
            self.steer_shortly();
            self.cluster_changed();
        }
        if node.is_none() && self.settings.collects_node_leases && old.as_ref().is_some_and(|old| old.is_managed()) {
            self.agenda.at(self.now + minutes(1), Task::Lease(key.clone()));
        }
        let takes_pods = |node: &Arc<joiner_model::Node>| node.ready && !node.cordoned && !node.metadata.is_deleting();
        self.disruption.room_changes +=
            u64::from(old.as_ref().is_some_and(takes_pods) && !node.as_ref().is_some_and(takes_pods));
        if node.is_some_and(|node| node.metadata.is_deleting()) && !old.is_some_and(|old| old.metadata.is_deleting()) {
            self.provision_soon();
        }
    }

    /// Runs the tasks that act on an object, or wait for it.
    pub(crate) fn touch(&mut self, kind: Kind, key: &Key) {
        let (cluster, agenda) = (&self.cluster, &mut self.agenda);
        match kind {
            Kind::Pod => {
                let node = cluster.pods.get(key).and_then(|pod| cluster.nodes.get(&pod.node.as_deref()?.into()));
                node.into_iter()
                    .filter(|node| node.metadata.is_deleting() || crate::names::is_held(node))
                    .for_each(|node| agenda.now(Task::Node((&node.metadata).into())));
            }
            Kind::Node => {
                agenda.now(Task::Node(key.clone()));
                let claims = cluster.nodes.get(key).into_iter().flat_map(|node| cluster.claims_with(&node.provider_id));
                claims.for_each(|claim| agenda.now(Task::Claim((&claim.metadata).into())));
            }
            Kind::NodeClaim => {
                agenda.now(Task::Claim(key.clone()));
                let Some(claim) = cluster.claims.get(key) else { return };
                cluster
                    .nodes_with(&claim.status.provider_id)
                    .for_each(|node| agenda.now(Task::Node((&node.metadata).into())));
                if !claim.is_launched() {
                    agenda.now(Task::Launch);
                }
            }
            Kind::NodePool => agenda.now(Task::Pool(key.clone())),
            Kind::EC2NodeClass => agenda.now(Task::Class(key.clone())),
            Kind::VolumeAttachment => {
                cluster
                    .supporting
                    .attachments
                    .get(key)
                    .into_iter()
                    .for_each(|each| agenda.now(Task::Node(each.node.as_str().into())));
            }
            Kind::NodeOverlay => agenda.now(Task::Overlay(key.clone())),
            Kind::CapacityBuffer => agenda.now(Task::Buffer(key.clone())),
            Kind::PodTemplate => {
                let neighbours = cluster.buffers.keys().filter(|buffer| buffer.namespace() == key.namespace());
                neighbours.for_each(|buffer| agenda.now(Task::Buffer(buffer.clone())));
            }
            Kind::ResourceSlice => {
                let starting = cluster.claims.iter().filter(|(_, claim)| !claim.is_initialized());
                starting.for_each(|(claim, _)| agenda.now(Task::Claim(claim.clone())));
                self.cluster_changed();
            }
            Kind::DaemonSet => {
                let pools =
                    cluster.pools.iter().filter(|(_, pool)| crate::options::PoolOptions::of(pool).replaces_for_daemons);
                let claims = pools.flat_map(|(pool, _)| cluster.claims_in(pool.name()));
                claims.for_each(|claim| agenda.now(Task::Claim((&claim.metadata).into())));
                self.cluster_changed();
            }
            Kind::Namespace => {
                self.read_options();
                self.cluster_changed();
            }
            Kind::PodDisruptionBudget | Kind::ResourceClaim => self.cluster_changed(),
            _ => {}
        }
    }
}
