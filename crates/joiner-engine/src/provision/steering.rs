//! Makes a plan come true. Left alone, kube-scheduler scatters pods over whichever nodes open first. So the nodes of a
//! plan are held shut, each pod is nominated to its node, and then all open together.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{NodeClaim, Time, keys};
use joiner_model::{Key, Kind, Node, Pod};
use rustc_hash::FxHashMap;
use serde_json::json;

use super::promises::read_counts;
use crate::agenda::{Task, minutes, seconds};
use crate::learning::{TAINT_PATIENCE, undeclared_taints};
use crate::{Engine, KubeCall, KubeReply, Report, names};

/// The longest that a ready node waits for the rest of its plan.
const HOLD_LIMIT: Duration = seconds(15);
/// With no pod of a plan bound for this long, the scheduler is done with it.
const QUIET: Duration = seconds(3);
/// The scheduler may be in its longest back-off when a node opens.
const FIRST_BINDING: Duration = seconds(12);
/// A preemption whose victims are gone ends in a binding well within this.
const PREEMPTION_PATIENCE: Duration = seconds(15);
/// The scheduler clears a nomination whenever it fails to place the pod.
const MAX_NOMINATIONS: u8 = 3;
/// The scheduler goes through a node's nominees each time that it tries the node, which in a larger plan takes minutes.
const MAX_NOMINEES: usize = 5000;

#[derive(Default)]
pub struct Steering {
    /// `None` until the API server has said.
    is_allowed: Option<bool>,
    next_access_check: Time,
    gates: Vec<Gate>,
    /// For each claim with promises whose node is open: since when.
    releases: BTreeMap<Key, Time>,
    /// Nominations that Joiner did not make.
    foreign: BTreeMap<Key, Nomination>,
    /// Pods whose nomination is to be taken back.
    stale: BTreeSet<Key>,
}

struct Nomination {
    node: Arc<str>,
    /// When it was first seen, or last seen to have victims.
    active: Time,
    is_believed: bool,
}

/// The claims of one plan.
#[derive(Default)]
struct Gate {
    claims: BTreeSet<Key>,
    pods: usize,
    holds: bool,
    first_ready: Option<Time>,
    opened: Option<Time>,
    last_binding: Option<Time>,
    nominations: FxHashMap<Key, u8>,
}

impl Steering {
    pub fn preempting<'a>(&'a self, node: &'a str) -> impl Iterator<Item = &'a Key> {
        self.foreign.iter().filter(move |(_, each)| each.is_believed && *each.node == *node).map(|(pod, _)| pod)
    }
}

/// Nominees count against each other's skew, so several of one spread on a node would refuse each other.
pub(super) fn spreads_widely(pod: &Pod) -> bool {
    pod.spec.spreads.iter().any(|spread| spread.required && spread.key != keys::HOSTNAME)
}

impl Engine {
    pub(super) fn can_nominate(&self, pods: usize) -> bool {
        self.provisioning.steering.is_allowed == Some(true) && pods <= MAX_NOMINEES
    }

    /// Each look goes through all the claims that have promises, so with many of them it waits for more changes.
    pub(crate) fn steer_shortly(&mut self) {
        let pause = Duration::from_millis(self.provisioning.promises.pods_by_claim.len() as u64 / 8);
        self.agenda.at(self.now + pause, Task::Steer);
    }

    pub(super) fn steer_soon(&mut self) {
        self.agenda.at(self.now + seconds(1) / 10, Task::Steer);
    }

    pub(super) fn open_together(&mut self, claims: Vec<Key>) {
        let promised = claims
            .iter()
            .flat_map(|claim| self.provisioning.promises.pods_of(claim))
            .filter_map(|key| self.cluster.pods.get(key));
        let pods: Vec<&Arc<Pod>> = promised.filter(|pod| pod.node.is_none()).collect();
        // Pods that are all alike fill the nodes the same way in any order.
        let order_matters =
            pods.iter().any(|pod| !Arc::ptr_eq(&pod.spec, &pods[0].spec) || !pod.spec.spreads.is_empty());
        let holds = self.settings.steering && claims.len() > 1 && order_matters;
        let gate = Gate { claims: claims.iter().cloned().collect(), pods: pods.len(), holds, ..Gate::default() };
        self.provisioning.steering.gates.push(gate);
    }

    pub(crate) fn is_gated(&self, claim: &Key) -> bool {
        self.provisioning
            .steering
            .gates
            .iter()
            .any(|gate| gate.holds && gate.opened.is_none() && gate.claims.contains(claim))
    }

    /// Whether pods can be bound to the claim's node.
    pub(crate) fn is_open(&self, claim: &NodeClaim) -> bool {
        claim.is_initialized() && self.cluster.node_of(claim).is_some_and(|node| !names::is_held(node))
    }

    pub(super) fn note_binding(&mut self, claim: &Key) {
        let gates = self.provisioning.steering.gates.iter_mut();
        gates.filter(|gate| gate.claims.contains(claim)).for_each(|gate| gate.last_binding = Some(self.now));
        self.agenda.at(self.now + QUIET, Task::Steer);
    }

    pub(crate) fn steer(&mut self) {
        self.check_access();
        let mut gates = std::mem::take(&mut self.provisioning.steering.gates);
        for gate in &mut gates {
            gate.claims.retain(|key| self.cluster.claims.get(key).is_some_and(|claim| !claim.metadata.is_deleting()));
            if gate.holds && gate.opened.is_none() {
                self.tend_gate(gate);
            }
        }
        gates.retain(|gate| {
            gate.holds && gate.opened.is_none() && !gate.claims.is_empty()
                || gate.claims.iter().any(|claim| self.provisioning.promises.pods_of(claim).next().is_some())
        });
        self.provisioning.steering.gates = gates;
        self.release_finished();
        self.take_back_nominations();
    }

    fn check_access(&mut self) {
        if !self.settings.steering || self.now < self.provisioning.steering.next_access_check {
            return;
        }
        self.provisioning.steering.next_access_check = self.now + minutes(10);
        self.ask_kube(KubeCall::MaySteer, |engine, reply| match reply {
            KubeReply::Done(_) => engine.provisioning.steering.is_allowed = Some(true),
            KubeReply::Rejected { code: 403, .. } => engine.stop_nominating(),
            _ => engine.provisioning.steering.next_access_check = engine.now + seconds(5),
        });
    }

    fn stop_nominating(&mut self) {
        if self.provisioning.steering.is_allowed.replace(false) != Some(false) {
            self.emit(
                Report::info("not steering pods")
                    .detail("the role may not patch pods/status, so some plans will need an extra node"),
            );
        }
    }

    fn tend_gate(&mut self, gate: &mut Gate) {
        let members: Vec<Arc<NodeClaim>> =
            gate.claims.iter().filter_map(|key| self.cluster.claims.get(key)).cloned().collect();
        let ready = members.iter().filter(|claim| claim.is_initialized()).count();
        if ready > 0 {
            gate.first_ready.get_or_insert(self.now);
        }
        let is_nominating = ready > 0 && self.can_nominate(gate.pods) && self.nominate_members(gate, &members);
        let is_late = gate.first_ready.is_some_and(|since| self.is_due(since + HOLD_LIMIT, Task::Steer));
        if is_late || ready == members.len() && !is_nominating {
            gate.opened = Some(self.now);
            self.emit(
                Report::info("opened nodes")
                    .field("ready", ready)
                    .field("planned", members.len())
                    .field("nominated-pods", gate.nominations.len()),
            );
            gate.claims.iter().for_each(|claim| self.touch(Kind::NodeClaim, claim));
        }
    }

    /// Returns whether some pod still awaits its first nomination. Repeats are not waited for: they mean that the
    /// scheduler is going through its queue, which it had better do with the nodes open.
    fn nominate_members(&mut self, gate: &mut Gate, members: &[Arc<NodeClaim>]) -> bool {
        let mut wanted: Vec<(Arc<Pod>, &NodeClaim)> = Vec::new();
        for claim in members {
            let promised = self
                .provisioning
                .promises
                .pods_of(&(&claim.metadata).into())
                .filter_map(|key| self.cluster.pods.get(key));
            wanted.extend(promised.filter(|pod| pod.node.is_none()).map(|pod| (pod.clone(), claim.as_ref())));
        }
        // A spread with at most one pod in each zone can be steered like any other workload.
        let mut seen = BTreeSet::new();
        let zoned = wanted
            .iter()
            .filter(|(pod, _)| spreads_widely(pod))
            .map(|(pod, claim)| (Arc::as_ptr(&pod.spec), claim.metadata.label(keys::ZONE)));
        let crowded: BTreeSet<_> = zoned.filter(|place| !seen.insert(*place)).map(|(spec, _)| spec).collect();
        let mut is_unfinished = false;
        for (pod, claim) in
            wanted.iter().filter(|(pod, claim)| claim.is_registered() && !crowded.contains(&Arc::as_ptr(&pod.spec)))
        {
            let tries = gate.nominations.entry(pod.key.clone()).or_default();
            if self.writes.is_busy(Kind::Pod, &pod.key) {
                is_unfinished |= pod.nominated.is_none() && *tries == 1;
            } else if pod.nominated.is_none() && *tries < MAX_NOMINATIONS {
                *tries += 1;
                is_unfinished |= *tries == 1;
                self.nominate(pod, Some(&claim.status.node_name));
            }
        }
        is_unfinished
    }

    /// The resource version keeps this from overwriting a nomination that preemption has just made.
    fn nominate(&mut self, pod: &Pod, node: Option<&str>) {
        let body =
            json!({"metadata": {"resourceVersion": pod.resource_version}, "status": {"nominatedNodeName": node}});
        self.write_then(
            Kind::Pod,
            &pod.key,
            KubeCall::Patch { kind: Kind::Pod, key: pod.key.clone(), status: true, body },
            |engine, reply| {
                if matches!(reply, KubeReply::Rejected { code: 403, .. }) {
                    engine.stop_nominating();
                }
                engine.steer_soon();
            },
        );
    }

    fn release_finished(&mut self) {
        let promised: Vec<Key> = self.provisioning.promises.pods_by_claim.keys().cloned().collect();
        self.provisioning.steering.releases.retain(|claim, _| promised.binary_search(claim).is_ok());
        for key in promised {
            let Some(claim) = self.cluster.claims.get(&key).filter(|_| !self.disruption.awaits(&key)) else { continue };
            // A taint that keeps out the pods may keep out what the node needs to initialize, too.
            if !self.is_open(claim) && self.repelled_pod(claim).is_none() {
                continue;
            }
            let is_repelled = |node: &Arc<Node>| undeclared_taints(claim, node).next().is_some();
            let patience = self
                .cluster
                .node_of(claim)
                .filter(|node| is_repelled(node))
                .map(|node| node.metadata.created() + TAINT_PATIENCE);
            let steering = &mut self.provisioning.steering;
            let opened = *steering.releases.entry(key.clone()).or_insert(self.now);
            let last_binding =
                steering.gates.iter().find(|gate| gate.claims.contains(&key)).and_then(|gate| gate.last_binding);
            let quiet = last_binding.map_or(opened + FIRST_BINDING, |last| last.max(opened) + QUIET);
            if self.is_due(quiet.max(patience.unwrap_or_default()), Task::Steer) {
                let left = self.release_promises(&key);
                let is_ours = |pod: &&Arc<Pod>| pod.nominated.is_some() && !self.has_victims(pod);
                let stale: Vec<Key> = left.iter().filter(is_ours).map(|pod| pod.key.clone()).collect();
                self.provisioning.steering.stale.extend(stale);
                self.provision_at_once();
            }
        }
    }

    fn has_victims(&self, pod: &Pod) -> bool {
        let mut neighbours = self.cluster.pods_on(pod.nominated.as_deref().unwrap_or_default());
        neighbours.any(|other| other.deleted.is_some() && other.spec.priority < pod.spec.priority)
    }

    /// Whether the scheduler is making room for a pod that has no promise. If its nomination turns out to be one of
    /// Joiner's from before a restart, that is taken back.
    pub(super) fn is_preempting(&mut self, pod: &Pod) -> bool {
        let has_victims = self.has_victims(pod);
        let steering = &mut self.provisioning.steering;
        let Some(node) = pod.nominated.as_ref().filter(|_| pod.node.is_none() && !steering.stale.contains(&pod.key))
        else {
            steering.foreign.remove(&pod.key);
            return false;
        };
        let claim = self.cluster.nodes.get(&(**node).into()).and_then(|node| self.cluster.claim_of(node));
        let was_planned_there = claim.is_some_and(|claim| read_counts(claim).contains_key(&pod.fingerprint()));
        let fresh = || Nomination { node: node.clone(), active: self.now, is_believed: true };
        let known = steering.foreign.entry(pod.key.clone()).or_insert_with(fresh);
        if has_victims || known.node != *node {
            *known = fresh();
        }
        known.is_believed = self.now < known.active + PREEMPTION_PATIENCE;
        if !known.is_believed && was_planned_there {
            steering.stale.insert(pod.key.clone());
            self.agenda.now(Task::Steer);
        }
        known.is_believed
    }

    fn take_back_nominations(&mut self) {
        let (cluster, steering) = (&self.cluster, &mut self.provisioning.steering);
        steering.foreign.retain(|pod, _| cluster.pending.contains(pod));
        steering.stale.retain(|pod| {
            cluster.pending.contains(pod) && cluster.pods.get(pod).is_some_and(|pod| pod.nominated.is_some())
        });
        let stale: Vec<Arc<Pod>> = steering
            .stale
            .iter()
            .filter(|_| steering.is_allowed == Some(true))
            .filter_map(|pod| cluster.pods.get(pod))
            .cloned()
            .collect();
        for pod in stale {
            if self.has_victims(&pod) {
                self.provisioning.steering.stale.remove(&pod.key);
            } else {
                self.nominate(&pod, None);
            }
        }
    }
}
