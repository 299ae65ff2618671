//! The built-in controllers: replicas, DaemonSets, disruption budgets, and pods starting and stopping.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use joiner_api::Taint;
use joiner_engine::KubeReply;
use joiner_model::{DisruptionBudget, Key, Kind, Object, Owner, Phase, Pod, Workload};
use serde_json::Value;

use crate::surge::is_released;
use crate::world::{Event, World};

pub struct Replicas {
    pub workload: Workload,
    pub pods: BTreeSet<Key>,
    pub next_ordinal: usize,
}

/// Whether it counts towards its workload's size.
pub fn is_replica(pod: &Pod) -> bool {
    pod.deleted.is_none() && !is_released(pod)
}

/// A count, or a percentage of `total` rounded up.
fn scaled(value: &Value, total: usize) -> Option<usize> {
    let percent = || value.as_str()?.strip_suffix('%')?.parse::<usize>().ok();
    value.as_u64().map(|count| count as usize).or_else(|| Some((total * percent()?.min(100)).div_ceil(100)))
}

impl World {
    pub fn run_controllers(&mut self) {
        self.store.collect_garbage();
        let homeless: Vec<Key> = self
            .store
            .pods()
            .take(if std::mem::take(&mut self.has_lost_node) { usize::MAX } else { 0 })
            .filter(|pod| pod.node.as_deref().is_some_and(|node| !self.scheduler.hosts.contains_key(node)))
            .map(|pod| pod.key.clone())
            .collect();
        homeless.iter().for_each(|pod| self.store.set(Kind::Pod, pod, None));
        for key in std::mem::take(&mut self.lost_pods).iter().chain(&homeless) {
            if !self.store.pod(key).is_some_and(|pod| is_replica(pod)) {
                self.replicas.iter_mut().for_each(|each| _ = each.pods.remove(key));
            }
        }
        (0..self.replicas.len()).for_each(|index| self.keep_replicas(index));
        self.run_daemon_sets();
        self.update_budgets();
    }

    fn keep_replicas(&mut self, index: usize) {
        let workload = &self.replicas[index].workload;
        let is_stateful = workload.template.owner == Owner::StatefulSet || workload.kind == "Pod";
        for ordinal in 0..workload.replicas {
            let replicas = &mut self.replicas[index];
            if replicas.pods.len() >= replicas.workload.replicas {
                break;
            }
            replicas.next_ordinal += 1;
            let pod = replicas.workload.pod(if is_stateful { ordinal } else { replicas.next_ordinal });
            if self.store.pod(&pod.key).is_none() {
                let pod = self.with_claims(Pod { phase: Phase::Pending, ..pod });
                self.replicas[index].pods.insert(self.store.put_pod(pod).key.clone());
            }
        }
        let (store, replicas) = (&self.store, &self.replicas[index]);
        // As a ReplicaSet does: unscheduled pods go first, then those with the most siblings on their node.
        let mut surplus: Vec<Arc<Pod>> = Vec::new();
        if replicas.pods.len() > replicas.workload.replicas {
            surplus.extend(replicas.pods.iter().filter_map(|key| store.pod(key)).cloned());
            let mut siblings: BTreeMap<Option<Arc<str>>, usize> = BTreeMap::new();
            surplus.iter().for_each(|pod| *siblings.entry(pod.node.clone()).or_default() += 1);
            self.dice.shuffle(&mut surplus);
            surplus.sort_by_key(|pod| (pod.node.is_some(), std::cmp::Reverse(siblings[&pod.node])));
            surplus.truncate(replicas.pods.len() - replicas.workload.replicas);
        }
        surplus.iter().for_each(|pod| self.stop_pod(pod, None));
    }

    /// A DaemonSet's pod that does not fit is left out, where a real one would be pending.
    fn run_daemon_sets(&mut self) {
        let mut missing = Vec::new();
        for (name, host) in &self.scheduler.hosts {
            let mut load: Option<joiner_model::Resources> = None;
            for daemon in self.daemons.iter().filter(|daemon| host.awaits(daemon)) {
                let load = load.get_or_insert_with(|| host.pods.iter().map(|pod| &pod.spec.requests).sum());
                *load += &daemon.spec.requests;
                if !load.fits_in(&host.allocatable) {
                    break;
                }
                let key = Key::new(daemon.key.namespace(), &format!("{}-{name}", daemon.key.name()));
                missing.push(Pod { key, node: Some(name.clone()), phase: Phase::Running, ..Pod::clone(daemon) });
            }
        }
        missing.into_iter().for_each(|pod| drop(self.store.put_pod(pod)));
    }

    fn allowed_disruptions(&self, key: &Key, budget: &DisruptionBudget, spec: &Value) -> i32 {
        let is_covered = |pod: &Pod| pod.spec.namespace == key.namespace() && budget.selector.matches(&pod.labels);
        let covered = || self.replicas.iter().filter(|each| is_covered(&each.workload.template));
        let expected: usize = covered().map(|each| each.workload.replicas).sum();
        let healthy = covered()
            .flat_map(|each| &each.pods)
            .filter_map(|key| self.store.pod(key))
            .filter(|pod| pod.phase == Phase::Running && pod.deleted.is_none());
        let wanted = scaled(&spec["minAvailable"], expected)
            .or_else(|| Some(expected.saturating_sub(scaled(&spec["maxUnavailable"], expected)?)));
        healthy.count().saturating_sub(wanted.unwrap_or(0)) as i32
    }

    fn budgets(&self) -> Vec<(Key, DisruptionBudget)> {
        let current = |(_, key, object, document): &(Kind, Key, Object, Value)| match object {
            Object::Budget(budget) => Some((
                key.clone(),
                DisruptionBudget {
                    allowed: self.allowed_disruptions(key, budget, &document["spec"]),
                    ..budget.clone()
                },
            )),
            _ => None,
        };
        self.scenario.manifests.others.iter().filter_map(current).collect()
    }

    fn update_budgets(&mut self) {
        for (key, budget) in self.budgets() {
            if !matches!(self.store.get(Kind::PodDisruptionBudget, &key), Some(Object::Budget(stored)) if *stored == budget)
            {
                self.store.set(Kind::PodDisruptionBudget, &key, Some(Object::Budget(budget)));
            }
        }
    }

    pub fn evict(&mut self, pod: &Arc<Pod>) -> KubeReply {
        let is_in_the_way = |(key, budget): &(Key, DisruptionBudget)| {
            key.namespace() == pod.spec.namespace && budget.selector.matches(&pod.labels) && budget.allowed < 1
        };
        if pod.deleted.is_none() {
            if pod.phase == Phase::Running && self.budgets().iter().any(is_in_the_way) {
                return KubeReply::Rejected {
                    code: 429,
                    message: "the eviction would violate the pod's disruption budget".into(),
                };
            }
            self.check_eviction(pod);
            self.check_surge(pod);
            self.outcome.evicted_at.extend((!pod.is_daemon()).then(|| self.elapsed()));
            self.stop_pod(pod, None);
        }
        KubeReply::Done(Vec::new())
    }

    pub fn stop_pod(&mut self, pod: &Pod, grace_seconds: Option<i64>) {
        if pod.node.is_none() {
            return self.store.set(Kind::Pod, &pod.key, None);
        }
        let grace = Duration::from_secs(grace_seconds.unwrap_or(pod.spec.grace_seconds).max(0).unsigned_abs());
        self.store.put_pod(Pod { deleted: Some(self.store.now + grace), ..pod.clone() });
        self.after(Duration::from_secs(1), Event::PodStops(pod.key.clone(), pod.uid.clone()));
    }

    /// A pod on a dead machine neither starts nor stops.
    pub fn live_pod(&self, key: &Key, uid: &str) -> Option<Arc<Pod>> {
        let is_alive = |pod: &&Arc<Pod>| {
            pod.node
                .as_deref()
                .and_then(|node| self.store.node(&node.into()))
                .is_some_and(|node| node.ready || node.taints.iter().any(is_starting))
        };
        self.store.pod(key).filter(|pod| *pod.uid == *uid).filter(is_alive).cloned()
    }
}

fn is_starting(taint: &Taint) -> bool {
    taint.key == "node.kubernetes.io/not-ready"
}
