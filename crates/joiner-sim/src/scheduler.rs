//! Models kube-scheduler: its filters (from `joiner-check`), its handling of nominations, and its default scores. It
//! owns the view of nodes and waiting pods, which `world` updates with each change in the store.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_api::{Taint, TaintEffect, keys};
use joiner_check::Filters;
use joiner_model::{Host, Key, Node, Phase, Pod, Resources, Snapshot, tolerates};

use crate::daemons::pinned_node;
use crate::events::Event;
use crate::world::World;

#[derive(Default)]
pub struct Scheduler {
    pub hosts: BTreeMap<Arc<str>, Host>,
    /// The pods that wait for a node, by priority and then in the order of their creation.
    pub queue: BTreeMap<(i64, u64), Key>,
    nominees: BTreeMap<Arc<str>, Vec<Arc<Pod>>>,
    /// Storage and namespaces, for the filters.
    pub context: Snapshot,
    pub devices: joiner_model::Devices,
}

fn place_in_queue(pod: &Pod) -> (i64, u64) {
    (-i64::from(pod.spec.priority), pod.uid.parse().unwrap_or(0))
}

pub fn unschedulable_taint() -> Taint {
    Taint::new("node.kubernetes.io/unschedulable", TaintEffect::NoSchedule)
}

impl Scheduler {
    pub fn see_node(&mut self, name: &str, node: Option<&Arc<Node>>) {
        let Some(node) = node else { return drop(self.hosts.remove(name)) };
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
            self.queue.remove(&place_in_queue(old));
            if let Some(pods) = self.pods_beside(old) {
                pods.retain(|pod| pod.key != old.key);
            }
        }
        if let Some(new) = new {
            if new.node.is_none() {
                self.queue.insert(place_in_queue(new), new.key.clone());
            }
            if let Some(pods) = self.pods_beside(new) {
                pods.push(new.clone());
            }
        }
    }

    /// Returns the pods of the node that this pod is bound or nominated to.
    fn pods_beside(&mut self, pod: &Pod) -> Option<&mut Vec<Arc<Pod>>> {
        match &pod.node {
            Some(node) => self.hosts.get_mut(node).map(|host| &mut host.pods),
            None => Some(self.nominees.entry(pod.nominated.clone()?).or_default()),
        }
    }

    pub fn fits(&self, pod: &Pod, host: &Host) -> bool {
        self.passes(pod, &Filters::new(&self.context, pod, self.hosts.values()), host)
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
        let hosts = self.hosts.values().map(|each| if each.name == host.name { &crowded } else { each });
        Filters::new(&self.context, pod, hosts).objection(&crowded).is_none()
    }

    fn choose(&self, pod: &Pod, rng: &mut fastrand::Rng) -> Option<Arc<str>> {
        let mut open: Vec<&Host> =
            self.hosts.values().filter(|host| pod.spec.repelled_by(&host.taints).is_none()).collect();
        if open.is_empty() {
            return None;
        }
        let filters = Filters::new(&self.context, pod, self.hosts.values());
        if let Some(nominated) = pod
            .nominated
            .as_ref()
            .filter(|name| self.hosts.get(*name).is_some_and(|host| self.passes(pod, &filters, host)))
        {
            return Some(nominated.clone());
        }
        open.retain(|host| self.passes(pod, &filters, host));
        rng.shuffle(&mut open);
        let crowding: Vec<f64> = self.crowding(pod, &open);
        let (least, most) =
            crowding.iter().fold((f64::MAX, 0.0_f64), |(least, most), each| (least.min(*each), most.max(*each)));
        let scores = open
            .iter()
            .zip(crowding)
            .map(|(host, crowding)| (score(pod, host) + 2.0 * (most + least - crowding) / most, host));
        scores.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, host)| host.name.as_str().into())
    }

    /// The default spread over hosts and zones, for a replica that has no constraints of its own.
    fn crowding(&self, pod: &Pod, feasible: &[&Host]) -> Vec<f64> {
        let is_spread = pod.spec.spreads.is_empty() && pod.replica_of().is_some();
        let siblings = |host: &Host| {
            host.pods.iter().filter(|other| is_spread && Arc::ptr_eq(&other.labels, &pod.labels)).count() as f64
        };
        let mut by_zone: BTreeMap<Option<&String>, f64> = BTreeMap::new();
        for host in self.hosts.values() {
            *by_zone.entry(host.labels.get(keys::ZONE)).or_default() += siblings(host);
        }
        let weight = |domains: usize| (domains as f64 + 2.0).ln();
        feasible
            .iter()
            .map(|host| {
                siblings(host) * weight(feasible.len())
                    + by_zone[&host.labels.get(keys::ZONE)] * weight(by_zone.len())
                    + 6.0
            })
            .collect()
    }
}

/// LeastAllocated, BalancedAllocation, NodeAffinity and TaintToleration, each from 0 to its weight.
fn score(pod: &Pod, host: &Host) -> f64 {
    let used = |pick: fn(&Resources) -> i64| {
        (host.pods.iter().map(|each| pick(&each.spec.requests)).sum::<i64>() + pick(&pod.spec.requests)) as f64
            / pick(&host.allocatable).max(1) as f64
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
            // A nominee is not woken until its node opens.
            let nominated = pod.nominated.as_ref().and_then(|name| self.scheduler.hosts.get(name));
            if nominated.is_some_and(|host| pod.spec.repelled_by(&host.taints).is_some())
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
