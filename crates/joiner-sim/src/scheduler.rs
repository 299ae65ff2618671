//! Models kube-scheduler: its filters (from `joiner-check`), its handling of nominations, and its default scores. It
//! owns the view of nodes and waiting pods, which `world` updates with each change in the store.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::Arc;

use joiner_api::{Taint, TaintEffect, keys};
use joiner_check::Filters;
use joiner_engine::names;
use joiner_model::{Host, Key, Node, Phase, Pod, Resources, Snapshot, nodes_to_score, tolerates};

use crate::daemons::pinned_node;
use crate::events::Event;
use crate::residents::Residents;
use crate::world::World;

#[derive(Default)]
pub struct Scheduler {
    pub hosts: BTreeMap<Arc<str>, Host>,
    /// It has the same keys as `hosts`.
    loads: BTreeMap<Arc<str>, Load>,
    /// How many hosts each zone has.
    zones: BTreeMap<Option<String>, usize>,
    /// The search for feasible hosts begins after this one, at which the last search stopped early.
    last_tried: Arc<str>,
    pub residents: Residents,
    /// The pods that wait for a node, by priority and then in the order of their creation.
    pub queue: BTreeMap<(i64, u64), Key>,
    nominees: BTreeMap<Arc<str>, Vec<Arc<Pod>>>,
    /// Storage and namespaces, for the filters.
    pub context: Snapshot,
    pub devices: joiner_model::Devices,
}

/// What every attempt to bind a pod asks of every host.
#[derive(Default)]
struct Load {
    requested: Resources,
    zone: Option<String>,
}

impl Load {
    fn has_room(&self, pod: &Pod, host: &Host) -> bool {
        let requests = &pod.spec.requests;
        // Most hosts fail the first test, which is much quicker than those by name.
        (requests.cpu == 0 || self.requested.cpu + requests.cpu <= host.allocatable.cpu)
            && requests.iter().all(|(name, amount)| self.requested.get(name) + amount <= host.allocatable.get(name))
    }
}

fn place_in_queue(pod: &Pod) -> (i64, u64) {
    (-i64::from(pod.spec.priority), pod.uid.parse().unwrap_or(0))
}

pub fn unschedulable_taint() -> Taint {
    Taint::new("node.kubernetes.io/unschedulable", TaintEffect::NoSchedule)
}

/// Whether a hold, which is a taint or a cordon, keeps the pod off the host.
fn is_held_against(host: &Host, pod: &Pod) -> bool {
    let mut holds = host.taints.iter().filter(|taint| names::is_hold(taint) || taint.same_as(&unschedulable_taint()));
    holds.any(|hold| !tolerates(&pod.spec.tolerations, hold))
}

impl Scheduler {
    pub fn see_node(&mut self, name: &str, node: Option<&Arc<Node>>) {
        if let Some(load) = self.loads.get(name)
            && let Entry::Occupied(mut hosts) = self.zones.entry(load.zone.clone())
        {
            *hosts.get_mut() -= 1;
            if *hosts.get() == 0 {
                hosts.remove();
            }
        }
        let Some(node) = node else {
            for pod in self.hosts.remove(name).unwrap_or_default().pods {
                self.residents.remove(&pod, name);
            }
            return drop(self.loads.remove(name));
        };
        let zone = node.metadata.labels.get(keys::ZONE).cloned();
        *self.zones.entry(zone.clone()).or_default() += 1;
        self.loads.entry(name.into()).or_default().zone = zone;
        let host = self.hosts.entry(name.into()).or_default();
        host.name = name.into();
        host.labels = node.metadata.labels.clone();
        host.taints = node.taints.clone();
        host.allocatable = node.allocatable.clone();
        // A cordon keeps out the pods that do not tolerate this taint, even before the node has it.
        if node.cordoned && !host.taints.contains(&unschedulable_taint()) {
            host.taints.push(unschedulable_taint());
        }
    }

    pub fn see_pod(&mut self, old: Option<&Arc<Pod>>, new: Option<&Arc<Pod>>) {
        if let Some(old) = old {
            self.remove_pod(old);
        }
        if let Some(new) = new {
            self.add_pod(new);
        }
        for node in old.into_iter().chain(new).filter_map(|pod| pod.node.as_ref()) {
            if let (Some(host), Some(load)) = (self.hosts.get(node), self.loads.get_mut(node)) {
                load.requested = host.pods.iter().map(|pod| &pod.spec.requests).sum();
            }
        }
    }

    fn remove_pod(&mut self, pod: &Pod) {
        self.queue.remove(&place_in_queue(pod));
        if let Some(node) = &pod.node {
            let Some(host) = self.hosts.get_mut(node) else { return };
            for gone in host.pods.extract_if(.., |other| other.key == pod.key) {
                self.residents.remove(&gone, node);
            }
        } else if let Some(nominees) = pod.nominated.as_ref().and_then(|node| self.nominees.get_mut(node)) {
            nominees.retain(|other| other.key != pod.key);
        }
    }

    fn add_pod(&mut self, pod: &Arc<Pod>) {
        if let Some(node) = &pod.node {
            let Some(host) = self.hosts.get_mut(node) else { return };
            host.pods.push(pod.clone());
            self.residents.add(pod, node);
        } else {
            self.queue.insert(place_in_queue(pod), pod.key.clone());
            if let Some(node) = &pod.nominated {
                self.nominees.entry(node.clone()).or_default().push(pod.clone());
            }
        }
    }

    /// The pod's filters, with the `crowded` host in place of the one of its name.
    fn filters<'a>(&'a self, pod: &'a Pod, crowded: Option<&'a Host>) -> Filters<'a> {
        let bearing = self.residents.nodes_that_bear_on(pod);
        let with_pods = |host: &'a Host| match crowded.filter(|crowded| crowded.name == host.name) {
            Some(crowded) => (crowded, &crowded.pods[..]),
            None if bearing.contains(host.name.as_str()) => (host, &host.pods[..]),
            None => (host, &[][..]),
        };
        // Only spreads and volumes depend on the other hosts too.
        if crowded.is_none() && pod.spec.spreads.is_empty() && pod.volumes.is_empty() {
            return Filters::new(&self.context, pod, bearing.iter().map(|name| &self.hosts[*name]));
        }
        Filters::counting(&self.context, pod, self.hosts.values().map(with_pods))
    }

    pub fn fits(&self, pod: &Pod, host: &Host) -> bool {
        self.passes(pod, &self.filters(pod, None), host)
    }

    /// A pod must pass both with and without the node's other nominees.
    fn passes(&self, pod: &Pod, filters: &Filters, host: &Host) -> bool {
        if filters.objection(host).is_some()
            || !pod.device_claims.is_empty() && crate::devices::grants(&self.devices, pod, host).is_none()
        {
            return false;
        }
        let nominees = self.nominees.get(host.name.as_str()).into_iter().flatten();
        let competitors: Vec<Arc<Pod>> = nominees
            .filter(|other| other.key != pod.key && other.spec.priority >= pod.spec.priority)
            .cloned()
            .collect();
        if competitors.is_empty() {
            return true;
        }
        let has_rules = !pod.spec.spreads.is_empty() || !pod.spec.anti_affinity.is_empty();
        let has_siblings = has_rules && competitors.iter().any(|other| other.labels == pod.labels);
        let crowded = Host { pods: [&host.pods[..], &competitors].concat(), ..host.clone() };
        if !has_siblings {
            return filters.objection(&crowded).is_none();
        }
        self.filters(pod, Some(&crowded)).objection(&crowded).is_none()
    }

    /// The hosts that pass the pod's filters. In a large cluster the search stops once it has found enough.
    fn feasible_hosts(&self, pod: &Pod) -> Vec<(&Host, &Load)> {
        let filters = LazyCell::new(|| self.filters(pod, None));
        let is_feasible = |(host, load): &(&Host, &Load)| {
            load.has_room(pod, host) && pod.spec.repelled_by(&host.taints).is_none() && self.passes(pod, &filters, host)
        };
        let ranges = [(Excluded(&*self.last_tried), Unbounded), (Unbounded, Included(&*self.last_tried))];
        let hosts = ranges
            .into_iter()
            .flat_map(|range| self.hosts.range::<str, _>(range).zip(self.loads.range::<str, _>(range)));
        hosts
            .map(|((_, host), (_, load))| (host, load))
            .filter(is_feasible)
            .take(nodes_to_score(self.hosts.len()))
            .collect()
    }

    fn choose(&mut self, pod: &Pod, rng: &mut fastrand::Rng) -> Option<Arc<str>> {
        if let Some(nominated) = &pod.nominated
            && self.hosts.get(nominated).is_some_and(|host| self.fits(pod, host))
        {
            return Some(nominated.clone());
        }
        let mut open = self.feasible_hosts(pod);
        if open.is_empty() {
            return None;
        }
        let last_tried = open.get(nodes_to_score(self.hosts.len()) - 1).map(|(host, _)| host.name.as_str().into());
        rng.shuffle(&mut open);
        let crowding: Vec<f64> = self.crowding(pod, &open);
        let (least, most) =
            crowding.iter().fold((f64::MAX, 0.0_f64), |(least, most), each| (least.min(*each), most.max(*each)));
        let scores = open
            .iter()
            .zip(crowding)
            .map(|((host, load), crowding)| (score(pod, host, load) + 2.0 * (most + least - crowding) / most, host));
        let best = scores.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, host)| host.name.as_str().into());
        if let Some(last_tried) = last_tried {
            self.last_tried = last_tried;
        }
        best
    }

    /// The default spread over hosts and zones, for a replica that has no constraints of its own.
    fn crowding(&self, pod: &Pod, feasible: &[(&Host, &Load)]) -> Vec<f64> {
        let is_spread = pod.spec.spreads.is_empty() && pod.replica_of().is_some();
        let by_node: BTreeMap<&str, usize> = self.residents.siblings_of(pod).filter(|_| is_spread).collect();
        let mut by_zone: BTreeMap<&Option<String>, usize> = self.zones.keys().map(|zone| (zone, 0)).collect();
        for (node, siblings) in &by_node {
            *by_zone.entry(&self.loads[*node].zone).or_default() += siblings;
        }
        let [node_weight, zone_weight] = [feasible.len(), by_zone.len()].map(|domains| (domains as f64 + 2.0).ln());
        let of_host = |(host, load): &(&Host, &Load)| {
            let siblings = by_node.get(host.name.as_str()).copied().unwrap_or(0);
            siblings as f64 * node_weight + by_zone[&load.zone] as f64 * zone_weight + 6.0
        };
        feasible.iter().map(of_host).collect()
    }
}

/// LeastAllocated, BalancedAllocation, NodeAffinity and TaintToleration, each from 0 to its weight.
fn score(pod: &Pod, host: &Host, load: &Load) -> f64 {
    let used = |pick: fn(&Resources) -> i64| {
        (pick(&load.requested) + pick(&pod.spec.requests)) as f64 / pick(&host.allocatable).max(1) as f64
    };
    let cpu = used(|all| all.cpu);
    let memory = used(|all| all.memory);
    let preferences = &pod.spec.preferred_nodes;
    let met: i32 = preferences
        .iter()
        .filter(|(_, term)| term.iter().all(|test| test.matches(&host.labels)))
        .map(|(weight, _)| weight)
        .sum();
    let affinity = f64::from(met) / f64::from(preferences.iter().map(|(weight, _)| weight).sum::<i32>().max(1));
    let is_discouraged = host
        .taints
        .iter()
        .any(|taint| taint.effect == TaintEffect::PreferNoSchedule && !tolerates(&pod.spec.tolerations, taint));
    (1.0 - (cpu + memory) / 2.0)
        + (1.0 - (cpu - memory).abs() / 2.0)
        + 2.0 * affinity
        + if is_discouraged { 0.0 } else { 3.0 }
}

impl World {
    pub fn bind(&mut self, pod: &Pod, node: Arc<str>) {
        self.allocate_devices(pod, &node);
        self.attach_volumes(pod, &node);
        self.store.put_pod(Pod { node: Some(node), nominated: None, phase: Phase::Pending, ..pod.clone() });
        self.after(self.scenario.pod_start, Event::PodStarts(pod.key.clone(), pod.uid.clone()));
    }

    /// Tries every waiting pod once.
    pub fn schedule(&mut self) {
        // Until something is bound, a pod fails if an identical one has just failed.
        let mut unschedulable: Vec<Arc<Pod>> = Vec::new();
        for key in self.scheduler.queue.values().cloned().collect::<Vec<_>>() {
            let Some(pod) = self.store.pod(&key).cloned() else { continue };
            if let Some(node) = pinned_node(&pod) {
                self.schedule_daemon(&pod, node);
                self.publish();
                continue;
            }
            let is_like = |other: &Arc<Pod>| {
                Arc::ptr_eq(&other.spec, &pod.spec)
                    && Arc::ptr_eq(&other.labels, &pod.labels)
                    && other.volumes == pod.volumes
                    && other.device_claims == pod.device_claims
            };
            // A nominee is not woken until Joiner opens its node. It then fails on any other taint like any pod.
            let nominated = pod.nominated.as_ref().and_then(|name| self.scheduler.hosts.get(name));
            if nominated.is_some_and(|host| is_held_against(host, &pod))
                || pod.nominated.is_none()
                    && pod.phase == Phase::Unschedulable
                    && unschedulable.last().is_some_and(is_like)
            {
                continue;
            }
            let with_defaults = self.scenario.default_spreads.apply(pod.clone());
            if let Some(node) = self.scheduler.choose(&with_defaults, &mut self.rng) {
                self.waits.push(self.store.now.since(pod.created));
                self.outcome.bindings.push((self.elapsed(), key, node.clone()));
                self.bind(&pod, node);
                unschedulable.clear();
            } else {
                let preemption = self.scheduler.preemption_for(&pod);
                if preemption.is_none() {
                    unschedulable.push(pod.clone());
                }
                self.preempt(&pod, preemption);
            }
            self.publish();
        }
    }
}
