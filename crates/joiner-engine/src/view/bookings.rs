//! Works out the pods that a ProvisioningRequest still awaits, and where they have room. `actions::bookings` stores
//! that.

use std::sync::Arc;

use joiner_api::{Labels, NodeClaim, ProvisioningRequest};
use joiner_model::{Host, Key, Owner, Phase, Pod, PodTemplate, Resources, Snapshot, Toleration};

use crate::objects::claims::planned_pods;
use crate::objects::provisioning_requests::{RequestClass, RequestStage, is_of_current_attempt, request_of};
use crate::state::in_flight::bookings::{AwaitedPods, Booking, Places};
use crate::view::View;

/// The pod set that a consuming pod belongs to. Nothing on the pod says so, and admission may have changed its requests.
fn pod_set_of(pod: &Pod, sets: &[AwaitedPods]) -> Option<usize> {
    let is_alike = |set: &AwaitedPods| set.pod.spec.requests == pod.spec.requests;
    let unfilled = sets.iter().enumerate().filter(|(_, set)| set.count > 0);
    if sets.iter().any(is_alike) {
        unfilled.filter(|(_, set)| is_alike(set)).map(|(index, _)| index).next()
    } else {
        let distance = |set: &AwaitedPods| (set.pod.spec.requests.size() - pod.spec.requests.size()).abs();
        unfilled.min_by(|(_, a), (_, b)| distance(a).total_cmp(&distance(b))).map(|(index, _)| index)
    }
}

/// Takes each pod off the count of its set. A pod that replaces another of a full set counts for nothing.
fn take_off<'a>(sets: &mut [AwaitedPods], pods: impl Iterator<Item = &'a Arc<Pod>>) {
    for pod in pods {
        if let Some(index) = pod_set_of(pod, sets) {
            sets[index].count -= 1;
        }
    }
}

/// The pod sets of the pods that a claim was planned for.
fn planned_sets(claim: &NodeClaim, sets: &[AwaitedPods], left: &[usize]) -> Vec<usize> {
    let mut planned = planned_pods(claim);
    let mut found = Vec::new();
    for (index, set) in sets.iter().enumerate() {
        if let Some(count) = planned.get_mut(&set.pod.fingerprint()) {
            let taken = left[index].min(*count);
            *count -= taken;
            found.extend(std::iter::repeat_n(index, taken));
        }
    }
    found
}

/// Whether the pod's ports or anti-affinity keep it off the node of another pod of its namespace.
fn excludes(pod: &Pod, other: &Pod) -> bool {
    let mut required = pod.spec.anti_affinity.iter().filter(|term| term.weight.is_none());
    required.any(|term| term.selects(&other.spec.namespace, &Labels::new(), &other.labels))
        || pod.spec.ports.iter().any(|port| other.spec.ports.iter().any(|taken| port.clashes_with(taken)))
}

/// As for kube-scheduler, a resource that is overdrawn stops only the pods that request it.
fn has_room(host: &Host, load: &Resources, pod: &Pod) -> bool {
    let mut requested = pod.spec.requests.iter().filter(|(_, amount)| *amount > 0);
    requested.all(|(name, amount)| amount <= host.allocatable.get(name).saturating_sub(load.get(name)))
}

/// Managed clusters run the admission plugin ExtendedResourceToleration, so Jobs often leave these tolerations out.
fn tolerate_own_devices(pod: &mut Pod) {
    let spec = Arc::make_mut(&mut pod.spec);
    for name in spec.requests.extended().keys().filter(|name| name.contains('/')) {
        spec.tolerations.push(Toleration {
            key: name.clone(),
            operator: "Exists".into(),
            value: String::new(),
            effect: "NoSchedule".into(),
        });
    }
}

impl<'a> View<'a> {
    /// The error names a PodTemplate that is missing.
    fn pod_sets(&self, request: &ProvisioningRequest) -> Result<Vec<AwaitedPods>, String> {
        let key = Key::from(&request.metadata);
        let mut sets = Vec::new();
        for (index, set) in request.spec.pod_sets.iter().enumerate() {
            let name = &set.pod_template_ref.name;
            let Some(template) = self.cluster.supporting().templates.get(&Key::new(key.namespace(), name)) else {
                return Err(format!("spec.podSets[{index}].podTemplateRef: there is no PodTemplate {name}"));
            };
            sets.push(AwaitedPods { pod: self.planned_pod(&key, template), count: set.count.max(0) as usize });
        }
        Ok(sets)
    }

    /// Whether every pod of each of the request's pod sets has been seen on a node.
    pub fn have_all_pods_been_bound(&self, request: &ProvisioningRequest, booking: &Booking) -> bool {
        let Ok(mut sets) = self.pod_sets(request) else { return false };
        take_off(&mut sets, booking.bound_pods());
        sets.iter().all(|set| set.count == 0)
    }

    /// The request's pod sets, less the pods that have arrived. The error names a PodTemplate that is missing.
    pub fn awaited_pods(&self, request: &ProvisioningRequest) -> Result<Vec<AwaitedPods>, String> {
        let mut sets = self.pod_sets(request)?;
        // A pod that the scheduler has turned down is planned for like any other, and needs its room back for that.
        let has_arrived = |pod: &&Arc<Pod>| pod.node.is_some() || pod.needs_node() && self.consumer_wait(pod).is_none();
        take_off(&mut sets, self.cluster.consumers_of(&(&request.metadata).into()).filter(has_arrived));
        Ok(sets)
    }

    fn planned_pod(&self, request: &Key, template: &PodTemplate) -> Arc<Pod> {
        let mut pod = template.pod(self.cluster.supporting().limit_ranges_in(request.namespace()));
        tolerate_own_devices(&mut pod);
        // The claim of an ephemeral volume is made only with its pod.
        let unmade: Vec<String> = pod.ephemeral_volumes.iter().map(|volume| pod.claim_name(volume)).collect();
        pod.volumes.retain(|name| !unmade.contains(name));
        Arc::new(Pod {
            key: request.clone(),
            owner: Owner::ProvisioningRequest,
            phase: Phase::Unschedulable,
            node: None,
            ephemeral_volumes: Box::default(),
            do_not_disrupt: None,
            ..pod
        })
    }

    /// Puts each pod back in its place while it fits, since a fresh solve might not find the same packing. The
    /// request's own claims say what they were planned for, so their room outlasts the process.
    pub fn kept_places(&self, request: &ProvisioningRequest, sets: &[AwaitedPods]) -> Places {
        let key = Key::from(&request.metadata);
        let mut known = self.in_flight.bookings.get(&key).map(|booking| booking.places().clone()).unwrap_or_default();
        let mut own = self.claims_of_attempt(request);
        own.sort_by_key(|claim| !claim.is_initialized());
        let mut hosts: Vec<(String, Option<Vec<usize>>)> = Vec::new();
        for claim in own {
            hosts.push((claim.metadata.name.clone(), known.remove(&claim.metadata.name)));
        }
        hosts.extend(known.into_iter().map(|(name, booked)| (name, Some(booked))));

        let daemons = self.daemons();
        let mut left: Vec<usize> = sets.iter().map(|set| set.count).collect();
        let mut places = Places::new();
        for (name, booked) in hosts {
            let Some(mut host) = self.bookable_host(&name).filter(|host| !host.closed && !self.is_down(host)) else {
                continue;
            };
            self.overlook_new_taints(&mut host);
            let from_claim = || Some(planned_sets(self.cluster.claims().get(name.as_str())?, sets, &left));
            let others = self.in_flight.bookings.on(&name).filter(|(other, _)| **other != key).map(|(_, pod)| pod);
            let to_come = daemons.iter().filter(|daemon| host.is_new && host.awaits(daemon));
            let mut load: Resources = host.pods.iter().chain(others).chain(to_come).map(|pod| &pod.spec.requests).sum();
            for index in booked.or_else(from_claim).unwrap_or_default() {
                let Some(AwaitedPods { pod, .. }) = sets.get(index).filter(|_| left[index] > 0) else { continue };
                let mut consumers =
                    host.pods.iter().filter(|other| other.spec.provisioning_request.as_ref() == Some(&key));
                let is_taken = consumers.any(|consumer| excludes(pod, consumer));
                if !is_taken && host.admits(pod) && has_room(&host, &load, pod) {
                    load += &pod.spec.requests;
                    left[index] -= 1;
                    places.entry(name.clone()).or_default().push(index);
                }
            }
        }
        places
    }

    /// The host that has this name in a booking, with no booked room on it.
    fn bookable_host(&self, name: &str) -> Option<Host> {
        match self.cluster.claims().get(name) {
            Some(claim) => self.host_of_claim(claim),
            // A node that has since turned out to be a claim's must not have its room booked under both names.
            None => {
                let node = self.cluster.node_named(name).filter(|node| self.cluster.claim_of(node).is_none());
                node.map(|node| self.host_of_node(node))
            }
        }
    }

    /// Whether the host's node has started and is not Ready. A pod that tolerates every taint would be admitted to it.
    fn is_down(&self, host: &Host) -> bool {
        self.cluster
            .node_named(&host.name)
            .is_some_and(|node| !node.ready && self.cluster.claim_of(node).is_none_or(|claim| claim.is_initialized()))
    }

    /// The name under which room is booked on a snapshot's host.
    pub fn booking_name(&self, host: &Host) -> String {
        self.claim_of_host(&host.name).map_or(&host.name, |claim| &claim.metadata.name).clone()
    }

    /// How many of the booking's hosts could not take their pods now, even if they were opened.
    pub fn unready_hosts(&self, booking: &Booking) -> usize {
        let is_ready = |name: &str, sets: &[usize]| {
            let is_initialized = self.cluster.claims().get(name).is_none_or(|claim| claim.is_initialized());
            let Some(host) = self.bookable_host(name).filter(|_| is_initialized) else { return false };
            self.cluster.node_named(&host.name).is_some_and(|node| node.ready)
                && sets.iter().all(|set| host.admits(&booking.pod_sets()[*set].pod))
        };
        booking.places().iter().filter(|(name, sets)| !is_ready(name, sets)).count()
    }

    /// A snapshot of the booking's pods that have no room, in the order of [`Booking::unplaced`].
    pub fn booking_snapshot(&self, request: &ProvisioningRequest, booking: &Booking) -> Snapshot {
        let key = Key::from(&request.metadata);
        let numbered = |(ordinal, set): (usize, usize)| {
            let name = format!("{key}#{ordinal}");
            Arc::new(Pod { key: name.as_str().into(), uid: name.into(), ..Pod::clone(&booking.pod_sets()[set].pod) })
        };
        let mut snapshot = self.snapshot(booking.unplaced().into_iter().enumerate().map(numbered).collect());
        // A template has not been through admission, so its priority is not known.
        snapshot.min_priority = None;
        let may_launch = RequestClass::of(request) == Ok(RequestClass::AtomicScaleUp)
            && RequestStage::of(request) == RequestStage::Pending;
        if !may_launch {
            snapshot.pools.clear();
        }
        for host in &mut snapshot.hosts {
            host.closed |= self.is_down(host);
            let Some(claim) = self.claim_of_host(&host.name).filter(|_| !self.is_down(host)) else { continue };
            if request_of(claim).as_ref() == Some(&key) && is_of_current_attempt(claim, request) {
                host.closed = self.bare_host_of_claim(claim).is_none_or(|bare| bare.closed);
            }
            if may_launch {
                self.overlook_new_taints(host);
            } else {
                host.closed |= !claim.is_initialized();
            }
        }
        snapshot
    }

    /// A request that has room booked on the claim's node, or whose first pods wait there for the rest.
    pub fn request_booked_on(&self, claim: &NodeClaim) -> Option<Key> {
        let bookings = &self.in_flight.bookings;
        // Most clusters have no booking, and must not pay for a look at every pod.
        bookings.iter().next()?;
        let consumed =
            self.cluster.pods_on(&claim.status.node_name).filter_map(|pod| pod.spec.provisioning_request.as_ref());
        let unfinished = consumed.filter(|request| bookings.get(request).is_some());
        bookings.on(&claim.metadata.name).map(|(request, _)| request).chain(unfinished).next().cloned()
    }

    /// Whether some node may have room booked that this process does not know of yet.
    pub fn bookings_are_unsettled(&self) -> bool {
        self.in_flight.bookings.iter().any(|(key, booking)| {
            let request = self.cluster.provisioning_requests().get(key);
            request.is_some_and(|request| matches!(RequestStage::of(request), RequestStage::Booked { .. }))
                && booking.last_plan().is_none()
                && !booking.unplaced().is_empty()
        })
    }
}

#[cfg(test)]
mod tests {
    use joiner_model::SchedulingSpec;

    use super::*;

    fn pod_of(cpu: i64) -> Arc<Pod> {
        let mut spec = SchedulingSpec::default();
        spec.requests.cpu = cpu;
        Arc::new(Pod { spec: Arc::new(spec), ..Pod::default() })
    }

    #[test]
    fn a_pod_that_is_made_again_does_not_count_for_another_pod_set() {
        let (driver, worker) = (pod_of(500), pod_of(8000));
        let mut sets = [AwaitedPods { pod: driver.clone(), count: 1 }, AwaitedPods { pod: worker, count: 1 }];
        take_off(&mut sets, [&driver, &driver].into_iter());
        assert_eq!(sets.map(|set| set.count), [0, 1]);
    }
}
