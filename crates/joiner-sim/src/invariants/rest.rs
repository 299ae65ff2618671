//! What must hold at the end of a run that is required to come to rest.
//!
//! Where a fault lasts to the end, Joiner must keep probing what it avoids. So a launch that such a fault spoils is no
//! sign of restlessness, and until it must have been given up, its claim and the taints of its command may be there.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use joiner_api::aws::AWS;
use joiner_api::{CapacityBuffer, DisruptionReason, NodeClaim, NodePool, Time, keys};
use joiner_engine::names;
use joiner_model::{Key, Kind, Node, Object, Phase, Pod, Resources};

use super::budgets::do_others_use_up_budget;
use super::disruption::is_pinned;
use super::ledger::{ClaimRequest, Launch, Ledger, instance_of};
use super::liveness::{FAILED_BOOT, could_launch_for, is_all_healthy};
use super::{Invariant, Violation};
use crate::images::ImageFault;
use crate::notices::BROKEN;
use crate::reboots::GPU_CONDITION;
use crate::surge::is_released;
use crate::world::World;

const HELD_UNTIL: &str = "joiner.dev/held-until";
const DUE_TO_GO: &str = "joiner.dev/due-to-go";
const START_AFTER_BOOT: Duration = Duration::from_secs(30);
const SUCCESSOR_LAUNCHED_WITHIN: Duration = Duration::from_secs(15);

struct Inspection<'a> {
    world: &'a World,
    ledger: &'a Ledger,
    is_capped: bool,
    found: Vec<Violation>,
}

pub fn judge(world: &World, ledger: &Ledger, rest: Duration) -> Vec<Violation> {
    let is_capped = !ledger.configs.current().caps.is_empty();
    let mut inspection = Inspection { world, ledger, is_capped, found: Vec::new() };
    inspection.check_instances();
    inspection.check_nodes();
    inspection.check_pods();
    inspection.check_static_pools();
    inspection.check_buffers();
    inspection.check_repair();
    inspection.check_images();
    if world.store.now < inspection.last_activity() + rest {
        inspection.report(Invariant::Restless, "nodes are still being launched or drained".into());
    }
    inspection.found
}

/// The pod that a buffer keeps room for, and at least how many. `None` if its limits may make that fewer.
fn units(world: &World, buffer: &CapacityBuffer) -> Option<(Pod, i64)> {
    let spec = Some(&buffer.spec).filter(|spec| spec.limits.is_empty())?;
    let replicas = i64::from(spec.replicas.unwrap_or(0));
    let key = |name: &str| Key::new(&buffer.metadata.namespace, name);
    if let Some(reference) = &spec.pod_template_ref {
        let Object::Template(template) = world.store.get(Kind::PodTemplate, &key(&reference.name))? else {
            return None;
        };
        return Some((template.pod(std::iter::empty()), replicas));
    }
    let reference = spec.scalable_ref.as_ref()?;
    // The simulated API server also finds a workload by its name alone.
    let mut workloads = world.replicas.iter().map(|each| &each.workload);
    let workload = workloads.find(|each| each.template.key == key(&reference.name))?;
    let share = workload.replicas as i64 * i64::from(spec.percentage.unwrap_or(0)) / 100;
    Some((workload.template.clone(), replicas.max(share)))
}

pub fn has_sibling_on_bad_image(world: &World, pod: &Pod) -> bool {
    let is_on_bad_image = |other: &Pod| other.node.as_deref().and_then(|node| world.image_fault_of(node)).is_some();
    world.outcome.figures.pods_on_bad_image > 0
        && world.store.pods().any(|other| other.workload() == pod.workload() && is_on_bad_image(other))
}

fn has_hard_spread(pod: &Pod) -> bool {
    pod.spec.spreads.iter().any(|spread| spread.required)
}

/// How many more such pods the nodes have the resources for.
fn room_for(world: &World, pod: &Pod) -> i64 {
    let mut room = 0;
    for host in world.scheduler.hosts.values().filter(|host| host.admits(pod)) {
        let used: Resources = host.pods.iter().map(|other| &other.spec.requests).sum();
        let times =
            pod.spec.requests.iter().map(|(name, amount)| (host.allocatable.get(name) - used.get(name)) / amount);
        room += times.min().unwrap_or(0).max(0);
    }
    room
}

impl Inspection<'_> {
    fn report(&mut self, invariant: Invariant, detail: String) {
        self.found.push(self.world.violation(invariant, detail));
    }

    /// A drain may wait for ever for a protected pod, or for one whose siblings a cap or a lasting fault keeps pending.
    /// The liveness check says whether they are right to be pending.
    fn is_drain_blocked(&self, instance: &str) -> bool {
        let store = &self.world.store;
        let may_be_pending = self.is_capped || !is_all_healthy(self.ledger.configs.current());
        let may_stay = |pod: &Arc<Pod>| {
            pod.is_protected(store.now)
                || self.is_held_by_bad_image(pod)
                || may_be_pending && store.pods().any(|other| other.node.is_none() && other.spec == pod.spec)
        };
        let node = self.world.node_of_instance.get(instance).and_then(|key| store.node(key));
        node.is_some_and(|node| node.metadata.is_deleting() && self.world.pods_on(&node).iter().any(may_stay))
    }

    /// Pods that fail on a bad image use up their workload's PodDisruptionBudget, and only a user can delete those.
    fn is_held_by_bad_image(&self, pod: &Pod) -> bool {
        self.world.is_held_by_budget(pod) && has_sibling_on_bad_image(self.world, pod)
    }

    /// A node that never initializes is replaced like a drifted one. So it stays if one of its pods may not be evicted,
    /// if other nodes use up the budget, or if a cap or a lasting fault leaves its pods no other place.
    fn is_kept_by_its_pods(&self, claim: &NodeClaim) -> bool {
        let may_lack_room = self.is_capped || !is_all_healthy(self.ledger.configs.current());
        let is_kept = |node: Arc<Node>| {
            is_pinned(self.world, &node)
                || do_others_use_up_budget(self.world, self.ledger, &node, DisruptionReason::Drifted)
                || may_lack_room && self.world.pods_on(&node).iter().any(|pod| pod.is_reschedulable())
        };
        claim.status.conditions.is_true("Drifted") && self.world.node_of(claim).is_some_and(is_kept)
    }

    /// A drifted node that needs a replacement in a faulty zone must be tried again now and then, so the replacements
    /// that are asked for with that one are part of the probe.
    fn is_beside_probe(&self, own: &ClaimRequest) -> bool {
        let second = Duration::from_secs(1);
        let is_simultaneous =
            |other: &ClaimRequest| own.horizon < other.horizon + second && other.horizon < own.horizon + second;
        self.world.store.claims().any(|claim| claim.status.conditions.is_true("Drifted"))
            && self.ledger.claim_requests.values().any(|other| is_simultaneous(other) && self.is_probe(other))
    }

    /// When a pod was last evicted, or a sound node launched.
    fn last_activity(&self) -> Time {
        let requests = &self.ledger.claim_requests;
        let is_beside_probe =
            |launch: &Launch| requests.get(&launch.claim).is_some_and(|own| self.is_beside_probe(own));
        let is_for_late_eviction = |launch: &Launch| {
            let mut evictions = self.ledger.late_evictions.iter();
            evictions.any(|at| (*at - SUCCESSOR_LAUNCHED_WITHIN..*at + SUCCESSOR_LAUNCHED_WITHIN).contains(&launch.at))
        };
        let sound = self
            .ledger
            .launches
            .values()
            .filter(|launch| !launch.is_spoiled && !is_beside_probe(launch) && !is_for_late_eviction(launch));
        sound.map(|launch| launch.at).fold(self.ledger.last_eviction, Ord::max)
    }

    fn is_probe(&self, request: &ClaimRequest) -> bool {
        let launch = request.instance.as_ref().and_then(|id| self.ledger.launches.get(id));
        !is_all_healthy(self.ledger.configs.current()) && launch.is_none_or(|launch| launch.is_spoiled)
    }

    fn is_recent_probe(&self, request: &ClaimRequest) -> bool {
        self.is_probe(request)
            && self.world.store.now < request.horizon + self.world.scenario.longest_boot() + FAILED_BOOT
    }

    fn is_probing(&self, claim: &NodeClaim) -> bool {
        let Some(request) = self.ledger.claim_requests.get(&claim.metadata.name) else { return false };
        let may_be_booting =
            self.world.store.now < request.horizon + self.world.scenario.longest_boot() + START_AFTER_BOOT;
        self.is_recent_probe(request) || may_be_booting && self.is_beside_probe(request)
    }

    fn check_instances(&mut self) {
        let world = self.world;
        let live: BTreeSet<String> = world.aws.account().live().map(|each| each.facts.id.clone()).collect();
        for id in live.difference(&world.foreign_instances) {
            let claims = world.store.claims().filter(|claim| instance_of(claim) == id).count();
            if claims > 1 || claims == 0 && !self.is_drain_blocked(id) {
                self.report(Invariant::Leaked, format!("{id} is not recorded by exactly one claim"));
            }
        }
        for claim in world.store.claims() {
            let id = instance_of(claim);
            let is_at_rest = if claim.metadata.is_deleting() {
                self.is_drain_blocked(id)
            } else {
                claim.is_initialized() || self.is_kept_by_its_pods(claim)
            };
            if !self.is_probing(claim) && (!is_at_rest || !live.contains(id)) {
                self.report(Invariant::Stuck, claim.metadata.name.clone());
            }
        }
    }

    fn check_nodes(&mut self) {
        if self.ledger.claim_requests.values().any(|request| self.is_recent_probe(request)) {
            return;
        }
        let is_joiners = |key: &str| key.starts_with("karpenter.sh/") || key.starts_with("joiner.dev/");
        for node in self.world.store.nodes().filter(|node| !node.metadata.is_deleting()) {
            let name = &node.metadata.name;
            // A node that has halted a rollout keeps its soft taint for as long as it stays.
            let is_warning = |key: &str| key == DUE_TO_GO && self.world.image_fault_of(name).is_some();
            if let Some(taint) = node.taints.iter().find(|taint| is_joiners(&taint.key) && !is_warning(&taint.key)) {
                self.report(Invariant::Tainted, format!("{name} has {taint}"));
            }
            let is_cordoned = node.cordoned && !self.ledger.cordoned_by_user.contains(&Key::from(&node.metadata));
            if is_cordoned || node.metadata.annotation(HELD_UNTIL).is_some() {
                self.report(Invariant::Tainted, format!("{name} is still held"));
            }
        }
    }

    fn check_pods(&mut self) {
        let store = &self.world.store;
        for pod in store.pods().filter(|pod| is_released(pod)) {
            let node = pod.node.as_deref().and_then(|name| store.node(&name.into()));
            if !node.is_some_and(|node| node.metadata.is_deleting()) {
                self.report(Invariant::Surge, format!("{} has no owner", pod.key));
            }
        }
        // Where limits, caps or a lasting fault bind, it takes the liveness check to tell which pods may wait.
        let has_free_pool = !self.is_capped
            && is_all_healthy(self.ledger.configs.current())
            && store.pools().any(|pool| pool.spec.limits.is_empty() && pool.spec.replicas.is_none());
        let is_waiting = |pod: &&Arc<Pod>| {
            !pod.is_daemon() && pod.phase != Phase::Running && (has_free_pool || pod.nominated.is_some())
        };
        let waiting: Vec<&Arc<Pod>> = store.pods().filter(is_waiting).collect();
        if let [first, more @ ..] = &waiting[..] {
            self.report(Invariant::Waiting, format!("{} and {} more are not running", first.key, more.len()));
        }
    }

    fn check_static_pools(&mut self) {
        let world = self.world;
        for pool in world.store.pools().filter(|_| world.scenario.settings.features.static_pools) {
            let Some(replicas) = pool.spec.replicas else { continue };
            let name = &pool.metadata.name;
            let is_own = |claim: &&Arc<NodeClaim>| claim.pool() == name && !claim.metadata.is_deleting();
            let nodes = world.store.claims().filter(is_own).count() as i64;
            let probes = world.store.claims().filter(is_own).filter(|claim| self.is_probing(claim)).count() as i64;
            if nodes - probes > replicas || nodes < replicas && !self.is_capped {
                self.report(Invariant::StaticPool, format!("{name} has {nodes} of {replicas} nodes"));
            }
        }
    }

    fn check_buffers(&mut self) {
        if self.is_capped || !self.world.scenario.settings.features.buffers {
            return;
        }
        for (key, object) in self.world.store.all(Kind::CapacityBuffer) {
            let Object::Buffer(buffer) = object else { continue };
            let verdict = buffer.status.conditions.get("Provisioning").map(|condition| condition.reason.as_str());
            let units = units(self.world, buffer);

            // A hard spread can have no room while one of its zones launches nothing.
            if units.as_ref().is_some_and(|(pod, _)| has_hard_spread(pod))
                && !is_all_healthy(self.ledger.configs.current())
            {
                continue;
            }
            let lacks_room = units.is_some_and(|(pod, count)| room_for(self.world, &pod) < count);
            if lacks_room || matches!(verdict, None | Some("RequiresNewCapacity")) {
                self.report(Invariant::Buffer, format!("{key} has no room"));
            }
        }
    }

    /// Voluntary repair waits while no node can be launched for one of the node's pods. It leaves a node whose pool is gone to
    /// its drain, as Karpenter does.
    fn may_put_off_repair(&self, node: &Node) -> bool {
        let is_own = |pool: &NodePool| node.metadata.label(keys::POOL) == Some(&pool.metadata.name);
        if !self.world.store.pools().any(|pool| is_own(pool) && !pool.metadata.is_deleting()) {
            return self.is_drain_blocked((AWS.instance_id)(&node.provider_id));
        }
        if !node.metadata.is_deleting()
            && do_others_use_up_budget(self.world, self.ledger, node, DisruptionReason::Unhealthy)
        {
            return true;
        }
        // Each pod of a hard spread may have a place by itself, while together they need a zone that launches nothing.
        let is_faulty = !is_all_healthy(self.ledger.configs.current());
        let has_no_place = |pod: &Arc<Pod>| {
            pod.is_reschedulable()
                && (is_faulty && has_hard_spread(pod) || !could_launch_for(self.world, self.ledger, pod))
        };
        self.world.pods_on(node).iter().any(has_no_place)
    }

    /// A node that a class no longer names the image of stays only if something keeps it, or its pods have no other place.
    fn check_images(&mut self) {
        let world = self.world;
        if self.is_capped || !is_all_healthy(self.ledger.configs.current()) {
            return;
        }
        for claim in world.store.claims().filter(|claim| ImageFault::of(&claim.status.image_id).is_some()) {
            let is_free =
                world.node_of(claim).is_some_and(|node| !is_pinned(world, &node) && !node.metadata.is_deleting());
            if is_free
                && !self.is_halted_by_failed_boot(claim.pool())
                && !world.is_named_by_a_class(&claim.status.image_id)
                && !self.is_kept_by_blocked_drain(claim)
            {
                self.report(Invariant::Rollout, format!("{} still runs a bad image", claim.metadata.name));
            }
        }
    }

    /// A canary that never starts halts even the rollout of a sound image, until a user resumes it.
    fn is_halted_by_failed_boot(&self, pool: &str) -> bool {
        let conditions = self.world.store.get(Kind::NodePool, &pool.into()).and_then(Object::conditions);
        let progress = conditions.and_then(|conditions| conditions.get(names::ROLLOUT_PROGRESSING));
        !self.ledger.failed_boots.is_empty() && progress.is_some_and(|progress| progress.reason == "NodesFailedToStart")
    }

    /// A drain that is blocked uses up its pool's budget, and keeps a node that its pods are expected on.
    fn is_kept_by_blocked_drain(&self, claim: &NodeClaim) -> bool {
        let world = self.world;
        let draining = world.store.nodes().filter(|node| node.metadata.is_deleting());
        let host = world.scheduler.hosts.get(claim.status.node_name.as_str());
        let has_room_here =
            |pod: &Arc<Pod>| pod.is_reschedulable() && host.is_some_and(|host| world.scheduler.fits(pod, host));
        world
            .node_of(claim)
            .is_some_and(|node| do_others_use_up_budget(world, self.ledger, &node, DisruptionReason::Drifted))
            || draining.flat_map(|node| world.pods_on(node)).any(has_room_here)
    }

    /// With more than one unhealthy node, the threshold may rightly stop repair.
    fn check_repair(&mut self) {
        let is_broken =
            |node: &&Arc<Node>| [BROKEN, GPU_CONDITION].iter().any(|kind| node.conditions.get(kind).is_some());
        let broken: Vec<_> = self.world.store.nodes().filter(is_broken).collect();
        if let ([node], Some(_)) = (&broken[..], &self.world.scenario.settings.repair) {
            let is_voluntary = !self.world.scenario.has_legacy_repair();
            if is_voluntary && self.may_put_off_repair(node) {
                return;
            }
            // Only a claim can carry the deadline of a repair, so an orphan's drain waits like any other.
            let is_orphan = self.world.store.claims().all(|claim| claim.status.provider_id != node.provider_id);
            if is_orphan && self.is_drain_blocked((AWS.instance_id)(&node.provider_id)) {
                return;
            }
            self.report(Invariant::Repair, format!("{} is still there", node.metadata.name));
        }
    }
}
