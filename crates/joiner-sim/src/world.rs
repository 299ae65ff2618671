//! Owns [`World`], which holds every part of the simulation, and the loop that runs it in virtual time. The loop hands
//! each event to the module that models it, and then tells the other parts what has changed in the store.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use joiner_api::aws::AWS;
use joiner_api::{NodeClaim, Time};
use joiner_model::{Key, Kind, Node, Object, Phase, Pod};
use serde_json::{Value, json};

use crate::availability::Availability;
use crate::billing::Meter;
use crate::controller::{Controller, ControllerId};
use crate::daemons::pinned_node;
use crate::delays::ControllerDelays;
use crate::events::{Event, EventQueue};
use crate::invariants::{AUDIT_PERIOD, Checker};
use crate::job_queue::JobQueue;
use crate::network::{Network, Request};
use crate::scheduler::Scheduler;
use crate::store::Store;
use crate::workloads::{Losses, Replicas, is_replica};
use crate::{FakeAws, Moment, NodeFaults, Outcome, Sabotage, Scenario};

/// Monday 5 January 2026, 00:00 UTC.
pub const EPOCH: Time = Time(1_767_571_200_000);
const MOMENTS: u32 = 240;
/// A trace has the gauges of only some moments, since there are thousands of them.
const MOMENTS_PER_SCRAPE: usize = 30;
/// The time for the consolidation that may follow a drain.
const SETTLING_TIME: Duration = Duration::from_mins(10);
const MAX_OVERTIME: Duration = Duration::from_hours(1);

pub struct World {
    pub scenario: Scenario,
    pub store: Store,
    pub aws: Arc<FakeAws>,
    pub scheduler: Scheduler,
    pub controllers: BTreeMap<ControllerId, Controller>,
    pub network: Network,
    pub replicas: Vec<Replicas>,
    pub jobs_started: usize,
    pub job_queue: JobQueue,
    /// For each class, the patch that undoes the last change of its image.
    pub image_reverts: BTreeMap<Key, Value>,
    pub losses: Losses,
    pub daemons: Vec<Arc<Pod>>,
    /// The nodes that have changed, or whose DaemonSets' pods have, since the DaemonSet controller's last turn.
    pub nodes_for_daemon_sets: BTreeSet<Arc<str>>,
    pub node_of_instance: BTreeMap<String, Key>,
    pub node_faults: NodeFaults,
    /// The pools whose claims the API server refuses to delete.
    pub undeletable_pools: Vec<String>,
    /// The nodes that the API server refuses to update.
    pub unwritable_nodes: Vec<String>,
    /// The patch that each node's device plugin will make once it runs.
    pub hidden_devices: BTreeMap<Key, Value>,
    pub options: joiner_engine::ClusterOptions,
    /// Faults draw from `fault_rng` and all else from `rng`, so that one more fault does not change every boot time.
    pub rng: fastrand::Rng,
    pub fault_rng: fastrand::Rng,
    pub delays: ControllerDelays,
    /// The instances that are not Joiner's.
    pub foreign_instances: BTreeSet<String>,
    /// The checker is taken out while it looks at the world, and is otherwise always there.
    pub checker: Option<Box<Checker>>,
    /// How long each pod waited to be bound.
    pub waits: Vec<Duration>,
    pub outcome: Outcome,
    events: EventQueue,
    is_reconcile_due: bool,
    meter: Meter,
    availability: Availability,
}

/// Runs a scenario, and tells `progress` now and then how much of it has passed.
pub fn simulate(scenario: Scenario, progress: &mut dyn FnMut(Duration)) -> Outcome {
    let mut world = World::new(scenario);
    while let Some((now, event)) = world.events.pop_until(world.end()) {
        world.store.now = now;
        let may_change_bill = matches!(event, Event::Act(_) | Event::Measure | Event::Reclaim(_))
            || matches!(&event, Event::Serve(.., request) if matches!(**request, Request::Cloud(..)));
        if matches!(event, Event::Measure) {
            progress(world.elapsed());
        }
        world.handle(event);
        world.publish();
        if may_change_bill {
            world.run_meter();
        }
    }
    let end = world.end();
    world.check(Checker::see_end);
    world.outcome.violations = world.checker.take().unwrap_or_default().violations;
    world.outcome.figures.violations = world.outcome.violations.iter().map(ToString::to_string).collect();
    let account = world.aws.account();
    world.outcome.templates = account.templates.values().map(|stored| stored.template.clone()).collect();
    world.outcome.profiles = account.profiles.keys().cloned().collect();
    world.outcome.messages = account.queue.len();
    world.outcome.nodes = world.store.nodes().cloned().collect();
    world.outcome.objects = world.store.objects();
    drop(account);
    world.waits.sort();
    let figures = &mut world.outcome.figures;
    world.availability.finish(end, world.store.pods().map(|pod| &**pod), figures);
    let waits = &world.waits;
    figures.evictions = world.outcome.evicted_at.len();
    figures.median_wait_seconds = waits.get(waits.len() / 2).map_or(0.0, Duration::as_secs_f64);
    figures.longest_wait_seconds = waits.last().map_or(0.0, Duration::as_secs_f64);
    world.outcome
}

impl World {
    fn new(scenario: Scenario) -> Self {
        let manifests = scenario.manifests.clone();
        let mut rng = fastrand::Rng::with_seed(scenario.seed);
        let mut world = Self {
            aws: Arc::new(FakeAws::new(scenario.region.clone(), "i-", 0)),
            replicas: manifests.workloads.into_iter().map(|each| Replicas::new(each, &scenario.settings)).collect(),
            scenario,
            store: Store::default(),
            scheduler: Scheduler::default(),
            controllers: BTreeMap::new(),
            network: Network::default(),
            jobs_started: 0,
            job_queue: JobQueue::new(),
            image_reverts: BTreeMap::new(),
            losses: Losses::default(),
            daemons: manifests.supporting.daemons(),
            nodes_for_daemon_sets: BTreeSet::new(),
            node_of_instance: BTreeMap::new(),
            node_faults: NodeFaults::default(),
            undeletable_pools: Vec::new(),
            unwritable_nodes: Vec::new(),
            hidden_devices: BTreeMap::new(),
            options: Default::default(),
            fault_rng: rng.fork(),
            rng,
            delays: ControllerDelays::default(),
            foreign_instances: BTreeSet::new(),
            checker: Some(Box::default()),
            waits: Vec::new(),
            outcome: Outcome::default(),
            events: EventQueue::default(),
            is_reconcile_due: false,
            meter: Meter::new(EPOCH),
            availability: Availability::default(),
        };
        world.store.now = EPOCH;
        world.outcome.trace = world.scenario.trace.take();
        if world.outcome.trace.is_some() {
            world.aws.log_requests();
        }
        world.scheduler.context.storage = manifests.supporting.storage;
        world.scheduler.context.namespaces = manifests.supporting.namespaces;
        let mut account = world.aws.account();
        account.now = Some(EPOCH);
        account.forgets_tokens = world.scenario.sabotage == Some(Sabotage::LaunchToken);
        drop(account);
        world.add_foreign_instances();
        world.scheduler.devices = joiner_model::Devices::clone(&manifests.supporting.devices);
        for other in &manifests.others {
            world.apply_other(other);
        }
        for class in &manifests.classes {
            let document = json!({"metadata": {"name": class.metadata.name, "annotations": class.metadata.annotations}, "spec": class.spec});
            world.store.create(Kind::NodeClass(&AWS), &(&class.metadata).into(), document);
        }
        for pool in &manifests.pools {
            world.apply_pool(pool);
        }
        for (offset, action) in world.scenario.timeline.clone() {
            world.after(offset, Event::Act(action.into()));
        }
        for index in 1..=MOMENTS {
            world.after(world.scenario.duration * index / MOMENTS, Event::Measure);
        }
        world.check(Checker::see_config);
        world.after(AUDIT_PERIOD, Event::Audit);
        world.after(crate::spot_market::DRAW_PERIOD, Event::DrawSpotReclaims);
        world.after(Duration::ZERO, Event::Start);
        world.after(Duration::ZERO, Event::Reconcile);
        world.publish();
        world
    }

    pub fn elapsed(&self) -> Duration {
        self.store.now.since(EPOCH)
    }

    pub fn node_of(&self, claim: &NodeClaim) -> Option<Arc<Node>> {
        self.store.node(&claim.status.node_name.as_str().into())
    }

    pub fn pods_on(&self, node: &Node) -> &[Arc<Pod>] {
        self.scheduler.hosts.get(node.metadata.name.as_str()).map_or(&[], |host| &host.pods)
    }

    pub fn at(&mut self, when: Time, event: Event) {
        self.events.push(when.max(self.store.now), event);
    }

    pub fn after(&mut self, delay: Duration, event: Event) {
        self.at(self.store.now + delay, event);
    }

    pub fn reconcile_soon(&mut self) {
        if !std::mem::replace(&mut self.is_reconcile_due, true) {
            self.after(Duration::from_millis(100), Event::Reconcile);
        }
    }

    /// When the run ends. One that must come to rest goes on while pods on a bad image draw out a drain, since the
    /// cluster cannot settle before that is over.
    fn end(&self) -> Time {
        let planned = EPOCH + self.scenario.duration;
        let last_late_eviction = self.checker.as_ref().and_then(|checker| checker.last_late_eviction());
        match last_late_eviction.zip(self.scenario.rests_for) {
            Some((at, rest)) => (at + SETTLING_TIME + rest).clamp(planned, planned + MAX_OVERTIME),
            None => planned,
        }
    }

    /// Tells the checker, the scheduler and the watches of the store's changes.
    pub fn publish(&mut self) {
        let changes = std::mem::take(&mut self.store.changes);
        for change in &changes {
            self.check(|checker, world| checker.see_change(world, change));
            let pod =
                |object: &Option<Object>| if let Some(Object::Pod(pod)) = object { Some(pod.clone()) } else { None };
            match (change.kind, &change.new) {
                (Kind::Pod, _) => {
                    let old = pod(&change.old);
                    let new = pod(&change.new);
                    if !new.as_deref().is_some_and(is_replica) {
                        self.losses.note_pod(change.key.clone());
                    }
                    self.availability.see_pod(old.as_deref(), new.as_deref(), self.store.now);
                    self.scheduler.see_pod(old.as_ref(), new.as_ref());
                    self.nodes_for_daemon_sets.extend(old.as_deref().and_then(pinned_node).map(Arc::from));
                    if let (Some(gone), None) = (old, new) {
                        self.release_devices(&gone);
                        self.release_volumes(&gone);
                    }
                }
                (Kind::Node, Some(Object::Node(node))) => {
                    self.scheduler.see_node(change.key.name(), Some(node));
                    self.nodes_for_daemon_sets.insert(change.key.name().into());
                    if node.ready && node.taints.iter().any(|taint| self.is_startup_taint(taint)) {
                        self.after(Duration::from_secs(1), Event::BecomeReady(change.key.clone()));
                    }
                }
                (Kind::Node, _) => {
                    self.losses.note_node();
                    self.scheduler.see_node(change.key.name(), None);
                }
                _ => {}
            }
            if matches!(change.kind, Kind::Pod | Kind::Node | Kind::ProvisioningRequest)
                || change.old.is_none()
                || change.new.is_none()
            {
                self.reconcile_soon();
            }
            self.notify_controllers(change);
        }
        if let Some(last) = changes.last() {
            self.maybe_restart_watch(last.kind);
        }
        if !self.store.changes.is_empty() {
            self.publish();
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Act(action) => {
                self.act(*action);
                self.check(Checker::see_config);
            }
            Event::Start if self.controllers.is_empty() => self.start_controller(),
            Event::Start => {}
            Event::Stop(id) => drop(self.controllers.remove(&id)),
            Event::Reconnect(id) => self.reconnect(id),
            Event::Wake(id) => self.wake(id),
            Event::Deliver(id, input) => self.deliver(id, input),
            Event::Serve(id, request_id, request) => self.serve(id, request_id, *request),
            Event::Join(id) => self.join(&id),
            Event::BecomeReady(node) => self.become_ready(&node),
            Event::Reclaim(id) => self.reclaim(&id),
            Event::DrawSpotReclaims => self.draw_spot_reclaims(),
            Event::Vanish(id) => self.vanish(&id),
            Event::EditNode(node, patch) => drop(self.store.edit(Kind::Node, &node, &patch)),
            Event::LiftTaint(node, taint) => self.lift_taint(&node, &taint),
            Event::PublishDisks { node, bytes } => self.publish_disks(&node, bytes),
            Event::PublishSlice { node, spec } => self.publish_slice(&node, spec),
            Event::Detach { volume, node } => self.detach(&volume, &node),
            Event::PodStarts(key, uid) => self.start_pod(&key, &uid),
            Event::PodFinishes(key, uid) => self.finish_pod(&key, &uid),
            Event::PodCrashes(key, uid) => self.crash_pod(&key, &uid),
            Event::PodRestarts(key, uid) => self.restart_pod(&key, &uid),
            Event::PodStops(key, uid) => {
                if self.live_pod(&key, &uid).is_some() {
                    self.store.set(Kind::Pod, &key, None);
                }
            }
            Event::Reconcile => {
                self.is_reconcile_due = false;
                self.run_controllers();
                self.publish();
                self.schedule();
            }
            Event::Measure => self.measure(),
            Event::Audit => {
                self.check(Checker::audit);
                self.after(AUDIT_PERIOD, Event::Audit);
            }
        }
    }

    fn run_meter(&mut self) {
        let usd_per_hour = self.hourly_bill();
        self.outcome.figures.usd_total += self.meter.change_rate(usd_per_hour, self.store.now);
    }

    fn measure(&mut self) {
        self.run_meter();
        self.availability.sample_exposure(self.scheduler.hosts.values());
        let pods = || self.store.pods().filter(|pod| pod.is_active() && !pod.belongs_to_node());
        let running_pods = pods().filter(|pod| pod.phase == Phase::Running).count();
        let nodes = self.aws.account().live().filter(|each| each.price > 0.0).count();
        let moment = Moment {
            seconds: self.elapsed().as_secs(),
            usd_per_hour: self.meter.usd_per_hour(),
            nodes,
            running_pods,
            pending_pods: pods().count() - running_pods,
        };
        if running_pods >= self.outcome.peak.0.running_pods {
            self.outcome.peak = (moment.clone(), self.scheduler.hosts.values().cloned().collect());
        }
        self.outcome.figures.moments.push(moment);
        if self.outcome.figures.moments.len().is_multiple_of(MOMENTS_PER_SCRAPE) {
            self.trace_gauges();
        }
    }
}
