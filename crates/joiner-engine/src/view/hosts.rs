//! Says where each node, claim and pod stands, and how the solver sees them. A *host* is a node or a claim as it will
//! be once it has started. It is named after its node, or after its claim until there is a node.

use std::sync::Arc;
use std::time::Duration;

use joiner_api::{NodeClaim, Taint, Time, keys};
use joiner_model::{Allocator, Host, Key, Kind, Node, NodeRule, Pod, Resources, is_ephemeral};

use crate::cloud::Notice;
use crate::names;
use crate::objects::claims::{
    TAINT_PATIENCE, device_drivers, initialization_deadline, is_startup_taint, termination_deadline, undeclared_taints,
};
use crate::time::minutes;
use crate::view::View;

/// A node gets this long after its initialization to publish its local volumes and its storage capacity.
pub const VOLUMES_APPEAR_WITHIN: Duration = minutes(3);

/// A pod that an undeclared taint, or the lack of a volume, keeps off the node that it is assigned to.
pub struct RepelledPod {
    pub since: Time,
    pub claim: Arc<NodeClaim>,
    pub node: Arc<Node>,
    pub pod: Arc<Pod>,
}

impl<'a> View<'a> {
    /// Whether the node is being deleted, or a command is about to delete it.
    pub fn is_leaving(&self, node: &Node) -> bool {
        node.metadata.is_deleting() || self.cluster.claim_of(node).is_some_and(|claim| !self.is_staying(claim))
    }

    /// Whether the node is leaving, or will be once a request to delete its claim gets through. Until then it still
    /// counts against the limits.
    pub fn is_about_to_leave(&self, node: &Node) -> bool {
        self.is_leaving(node) || self.cluster.claim_of(node).is_some_and(|claim| self.is_taken_back(claim))
    }

    pub fn is_staying(&self, claim: &NodeClaim) -> bool {
        !claim.metadata.is_deleting() && !self.in_flight.removals.is_removing(&claim.metadata.name)
    }

    /// Whether the claim has been registered for too long without being initialized.
    pub fn is_overdue(&self, claim: &NodeClaim) -> bool {
        !claim.is_initialized() && initialization_deadline(claim).is_some_and(|deadline| self.now >= deadline)
    }

    /// Whether pods can be bound to the claim's node.
    pub fn is_open(&self, claim: &NodeClaim) -> bool {
        claim.is_initialized() && self.cluster.node_of(claim).is_some_and(|node| !names::is_held(node))
    }

    /// Whether the claim's node has opened, and still works.
    pub fn takes_pods(&self, claim: &NodeClaim) -> bool {
        let is_ready = self.cluster.node_of(claim).is_some_and(|node| node.ready);
        self.is_open(claim) && is_ready && !self.is_being_deleted(claim)
    }

    /// Deleting the claim or its node deletes the other, but either may show that first.
    pub fn is_being_deleted(&self, claim: &NodeClaim) -> bool {
        claim.metadata.is_deleting() || self.cluster.node_of(claim).is_some_and(|node| node.metadata.is_deleting())
    }

    /// Whether a pod on a node that is going away will need room elsewhere any time soon.
    pub fn will_move(&self, pod: &Pod) -> bool {
        let is_pinned =
            || pod.is_protected(self.now) || self.is_pinned_by_budget(pod) || self.awaits_pod_of_its_spread(pod);
        pod.is_reschedulable() && (pod.deleted.is_some() || !is_pinned() || self.is_on_doomed_node(pod))
    }

    /// Whether the pod's node is about to go whatever protects the pod.
    fn is_on_doomed_node(&self, pod: &Pod) -> bool {
        let Some(claim) = pod.node.as_deref().and_then(|node| self.claim_of_host(node)) else { return false };
        termination_deadline(claim).is_some_and(|deadline| deadline <= self.now)
            || self.is_being_repaired(claim) && !self.is_staying(claim)
            || self.in_flight.interruptions.notice_of(claim).is_some_and(Notice::is_imminent)
    }

    /// Whether pods of a lower priority are leaving the node that this pod is nominated to.
    pub fn has_victims(&self, pod: &Pod) -> bool {
        let mut neighbours = self.cluster.pods_on(pod.nominated.as_deref().unwrap_or_default());
        neighbours.any(|other| other.deleted.is_some() && other.spec.priority < pod.spec.priority)
    }

    pub fn assigned_pods(&self, claim: &Key) -> impl Iterator<Item = &'a Arc<Pod>> + use<'a> {
        let pods = self.cluster.pods();
        self.in_flight.assignments.pods_of(claim).filter_map(|key| pods.get(key))
    }

    /// Whether a workload runs on the claim's node, or a pod is assigned to the claim.
    pub(super) fn has_or_awaits_pods(&self, claim: &NodeClaim) -> bool {
        self.cluster.has_workload_on(&claim.status.node_name)
            || self.in_flight.assignments.has_pods_for(&(&claim.metadata).into())
    }

    pub fn repelled_pod(&self, claim: &Arc<NodeClaim>) -> Option<RepelledPod> {
        let node = self.cluster.node_of(claim).filter(|node| claim.is_registered() && node.ready)?;
        let taints: Vec<Taint> = undeclared_taints(claim, node).cloned().collect();
        if taints.is_empty() {
            return None;
        }
        let pod = self.assigned_pods(&(&claim.metadata).into()).find(|pod| pod.spec.repelled_by(&taints).is_some())?;
        Some(RepelledPod { since: node.metadata.created(), claim: claim.clone(), node: node.clone(), pod: pod.clone() })
    }

    /// Whether the claim's node has turned out too small for its assigned pods, or other pods have taken their room.
    pub fn is_overbooked(&self, claim: &Key) -> bool {
        let host = self.cluster.claims().get(claim).and_then(|claim| self.host_of_claim(claim)).unwrap_or_default();
        !host.pods.iter().map(|pod| &pod.spec.requests).sum::<Resources>().fits_in(&host.allocatable)
    }

    /// Whether the claim's node would be too small for its assigned pods even if no other workload had come to it.
    pub fn is_too_small(&self, claim: &Key) -> bool {
        let host = self.cluster.claims().get(claim).and_then(|claim| self.host_of_claim(claim)).unwrap_or_default();
        let is_intruder = |pod: &Pod| pod.is_reschedulable() && pod.node.as_deref() == Some(&host.name);
        let own = host.pods.iter().filter(|pod| !is_intruder(pod));
        !own.map(|pod| &pod.spec.requests).sum::<Resources>().fits_in(&host.allocatable)
    }

    /// Whether the devices that the claim's node has really published are too few for its assigned pods. It was planned
    /// with those that its type was expected to have.
    pub fn lacks_devices(&self, claim: &Key) -> bool {
        let claim = self.cluster.claims().get(claim).filter(|claim| device_drivers(claim).next().is_some());
        let Some(host) = claim.and_then(|claim| self.host_of_claim(claim)) else { return false };
        let mut allocator = Allocator::new(&self.cluster.supporting().devices);
        let mut admits = |rules: &[&NodeRule]| rules.iter().all(|rule| rule.matches(&host.name, &host.labels));
        let mut arriving = host.pods.iter().filter(|pod| pod.node.as_deref() != Some(&host.name));
        // A pod keeps the devices that it can take along, and otherwise needs others.
        arriving.any(|pod| {
            [false, true]
                .into_iter()
                .all(|is_freed| allocator.allocate(pod, Some(&host.name), &|_| is_freed, &mut admits).is_err())
        })
    }

    /// Whether a pod that has arrived on the claim's node may keep its assigned pods away, whatever room is left.
    pub fn has_rival_pods(&self, claim: &Key) -> bool {
        let Some(node) = self.cluster.claims().get(claim).map(|claim| &claim.status.node_name) else { return false };
        let is_exclusive = |pod: &Arc<Pod>| !pod.spec.anti_affinity.is_empty() || !pod.spec.ports.is_empty();
        let arrived = self.cluster.pods_on(node).filter(|pod| pod.is_reschedulable());
        self.cluster.has_workload_on(node) && arrived.chain(self.assigned_pods(claim)).any(is_exclusive)
    }

    /// The hosts with the room that is booked on them. Those that are still starting come last.
    pub fn hosts(&self) -> Vec<Host> {
        let cluster = &self.cluster;
        let with_bookings = |mut host: Host, name: &str| {
            host.pods.extend(self.in_flight.bookings.on(name).map(|(_, pod)| pod.clone()));
            host
        };
        let mut hosts: Vec<(bool, Host)> = Vec::new();
        for node in cluster.nodes().values().filter(|node| cluster.claim_of(node).is_none()) {
            hosts.push((false, with_bookings(self.host_of_node(node), &node.metadata.name)));
        }
        for claim in cluster.claims().values() {
            let Some(mut host) = self.host_of_claim(claim) else { continue };
            host.closed |= self.is_kept_shut(claim) || self.is_taken_back(claim);
            hosts.push((!claim.is_initialized(), with_bookings(host, &claim.metadata.name)));
        }
        hosts.sort_by_key(|(is_starting, _)| *is_starting);
        hosts.into_iter().map(|(_, host)| host).collect()
    }

    pub fn host_of_node(&self, node: &Arc<Node>) -> Host {
        let (name, is_leaving) = (&node.metadata.name, self.is_leaving(node));
        let mut taints: Vec<Taint> = node.taints.clone();
        taints.retain(|taint| {
            !names::is_hold(taint) && taint.key != names::DUE_TAINT && !taint.same_as(&names::cordon_taint())
        });
        if node.cordoned && !names::is_held_by_cordon(node) {
            taints.push(names::cordon_taint());
        }
        // A pod with an assignment counts where it is going. A bound pod has one only while its node is leaving.
        let stays =
            |pod: &&Arc<Pod>| !(is_leaving && (self.in_flight.assignments.has(&pod.key) || self.will_move(pod)));
        let preempting = self.in_flight.nominations.preempting(name).filter_map(|key| self.cluster.pods().get(key));
        Host {
            name: name.clone(),
            labels: node.metadata.labels.clone(),
            taints,
            allocatable: node.allocatable.clone(),
            attach_limits: self.cluster.supporting().attach_limits.get(name.as_str()).cloned().unwrap_or_default(),
            pods: self.cluster.pods_on(name).filter(stays).chain(preempting).cloned().collect(),
            closed: is_leaving || self.cluster.unreadable_on(Kind::Pod, name).next().is_some(),
            is_new: false,
        }
    }

    /// The claim's host, without the pods that are assigned to it.
    pub fn bare_host_of_claim(&self, claim: &NodeClaim) -> Option<Host> {
        let mut host = match self.cluster.node_of(claim) {
            Some(node) => self.host_of_node(node),
            None if claim.is_registered() || claim.metadata.is_deleting() => return None,
            None => Host { name: claim.metadata.name.clone(), ..Host::default() },
        };
        if !claim.is_initialized() {
            self.complete_starting_host(claim, &mut host);
        }
        let initialized = claim.status.conditions.true_since("Initialized");
        host.is_new = initialized.is_none_or(|since| self.now < since + VOLUMES_APPEAR_WITHIN);
        Some(host)
    }

    /// Gives the host the room, labels and taints that it is expected to have once it has started.
    fn complete_starting_host(&self, claim: &NodeClaim, host: &mut Host) {
        let mut expected = Resources::from(&claim.status.allocatable);
        if let Some((catalog, id)) = self.offering_of(claim) {
            expected = self.as_launched(claim, &catalog.instance_type(id).allocatable);
            if !claim.is_launched() {
                host.labels.extend(catalog.labels(id));
            }
            if host.attach_limits.is_empty() {
                host.attach_limits = catalog.attach_limits(id);
            }
        }
        for (name, amount) in host.allocatable.iter() {
            expected.set(name, amount);
        }
        host.allocatable = expected;
        host.labels.extend(claim.metadata.labels.clone());
        host.labels.entry(keys::HOSTNAME.into()).or_insert_with(|| host.name.clone());
        host.labels.extend([keys::REGISTERED, keys::INITIALIZED].map(|key| (key.into(), "true".into())));
        if !claim.is_registered() {
            host.taints.clone_from(&claim.spec.taints);
        }
        host.taints.retain(|taint| !is_ephemeral(taint) && !is_startup_taint(claim, taint));
        host.closed |= self.is_overdue(claim);
    }

    /// An agent may yet lift a new node's undeclared taint. Until that is unlikely, the node keeps the room of buffers
    /// and requests, or it would be removed as empty and launched again.
    pub(super) fn overlook_new_taints(&self, host: &mut Host) {
        let Some(node) = self.cluster.node_named(&host.name) else { return };
        let is_new = self.now < node.metadata.created() + TAINT_PATIENCE;
        if let Some(claim) = self.cluster.claim_of(node).filter(|_| is_new) {
            host.taints.retain(|taint| undeclared_taints(claim, node).all(|undeclared| undeclared != taint));
        }
    }

    pub(super) fn host_of_claim(&self, claim: &NodeClaim) -> Option<Host> {
        let mut host = self.bare_host_of_claim(claim)?;
        host.pods.extend(self.assigned_pods(&(&claim.metadata).into()).cloned());
        Some(host)
    }

    pub fn claim_of_host(&self, host: &str) -> Option<&'a Arc<NodeClaim>> {
        match self.cluster.nodes().get(host) {
            Some(node) => self.cluster.claim_of(node),
            None => self.cluster.claims().get(host),
        }
    }
}
