//! Kubernetes' built-in controllers: replicas, disruption budgets, and pods starting and stopping. They take a turn
//! shortly after the store changes, just before `scheduler` does.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{Taint, Time};
use joiner_engine::KubeReply;
use joiner_manifests::Workload;
use joiner_model::{BudgetCounts, DisruptionBudget, EvictionVerdict, Key, Kind, Object, Owner, Phase, Pod, Surge};

use crate::events::Event;
use crate::surge::{is_released, with_replica_set};
use crate::world::World;

pub struct Replicas {
    pub workload: Workload,
    pub pods: BTreeSet<Key>,
    /// Those of the pods that a rollout has yet to replace.
    pub outdated: BTreeSet<Key>,
    pub revision: usize,
    /// For a Job that finishes, how long each of its pods must run.
    pub runs_for: Option<Duration>,
    next_ordinal: usize,
    /// How many of its next pods will never become Ready.
    unready_to_come: usize,
}

impl Replicas {
    pub fn new(workload: Workload, settings: &joiner_engine::Settings) -> Self {
        Self {
            workload: with_replica_set(workload, settings),
            pods: BTreeSet::new(),
            outdated: BTreeSet::new(),
            revision: 1,
            runs_for: None,
            next_ordinal: 0,
            unready_to_come: 0,
        }
    }

    /// Whether each pod has a name that its successor takes over.
    pub fn is_stateful(&self) -> bool {
        self.workload.template.owner == Owner::StatefulSet || self.workload.kind == "Pod"
    }

    fn lacks_pods(&self) -> bool {
        let wanted = self.workload.replicas;
        self.pods.len() - self.outdated.len() < wanted
            && (self.outdated.is_empty() || self.pods.len() < wanted + self.rollout_limits().max_surge)
    }
}

/// What has gone since the built-in controllers' last turn. It spares them a scan of every pod on each turn.
#[derive(Default)]
pub struct Losses {
    /// The pods that were deleted or released.
    pods: Vec<Key>,
    has_lost_node: bool,
}

impl Losses {
    pub fn note_pod(&mut self, key: Key) {
        self.pods.push(key);
    }

    pub fn note_node(&mut self) {
        self.has_lost_node = true;
    }
}

/// Whether the pod counts towards its workload's size.
pub fn is_replica(pod: &Pod) -> bool {
    pod.deleted.is_none() && !is_released(pod)
}

impl World {
    pub fn run_controllers(&mut self) {
        self.store.collect_garbage();
        self.admit_jobs();
        let losses = std::mem::take(&mut self.losses);
        let mut orphans: Vec<Key> = Vec::new();
        if losses.has_lost_node {
            for pod in self.store.pods() {
                if pod.node.as_deref().is_some_and(|node| !self.scheduler.hosts.contains_key(node)) {
                    orphans.push(pod.key.clone());
                }
            }
        }
        for pod in &orphans {
            self.store.set(Kind::Pod, pod, None);
        }
        for key in losses.pods.iter().chain(&orphans) {
            if !self.store.pod(key).is_some_and(|pod| is_replica(pod)) {
                for each in &mut self.replicas {
                    each.pods.remove(key);
                    each.outdated.remove(key);
                }
            }
        }
        for index in 0..self.replicas.len() {
            self.keep_replicas(index);
        }
        self.taint_cordoned_nodes();
        self.run_daemon_sets();
        self.update_budgets();
    }

    fn keep_replicas(&mut self, index: usize) {
        let is_stateful = self.replicas[index].is_stateful();
        for ordinal in 0..self.replicas[index].workload.replicas {
            let replicas = &mut self.replicas[index];
            if !replicas.lacks_pods() {
                break;
            }
            replicas.next_ordinal += 1;
            let pod = replicas.workload.pod(if is_stateful { ordinal } else { replicas.next_ordinal });
            if self.store.pod(&pod.key).is_none() {
                let unready = replicas.unready_to_come > 0;
                replicas.unready_to_come -= usize::from(unready);
                self.make_volume_claims(self.replicas[index].workload.claims_of(&pod));
                let pod = self.with_claims(Pod { phase: Phase::Pending, unready, ..pod });
                self.replicas[index].pods.insert(self.store.put_pod(pod).key.clone());
            }
        }
        for pod in self.replicas[index].pods_to_delete(&self.store, &mut self.rng) {
            self.stop_pod(&pod, None);
        }
    }

    /// So many of the workload's pods never become Ready: those that it has first, and then new ones.
    pub fn make_unready(&mut self, workload: &Key, count: usize) {
        let Some(replicas) = self.replicas.iter_mut().find(|each| each.workload.template.key == *workload) else {
            return;
        };
        let present = replicas.pods.iter().filter_map(|key| self.store.pod(key));
        let chosen: Vec<Arc<Pod>> = present.filter(|pod| !pod.unready).take(count).cloned().collect();
        replicas.unready_to_come = count - chosen.len();
        for pod in chosen {
            self.store.put_pod(Pod { unready: true, ..Pod::clone(&pod) });
        }
    }

    /// What the disruption controller counts. A pod that a surge has released is Ready, but belongs to no scale.
    fn count_for(&self, key: &Key, budget: &DisruptionBudget) -> BudgetCounts {
        let is_covered = |pod: &Pod| pod.spec.namespace == key.namespace() && budget.selector.matches(&pod.labels);
        let covered = || self.replicas.iter().filter(|each| is_covered(&each.workload.template));
        let expected: usize = covered().map(|each| each.workload.replicas).sum();
        let mut pods: Vec<&Arc<Pod>> =
            covered().flat_map(|each| &each.pods).filter_map(|key| self.store.pod(key)).collect();
        if covered().any(|each| each.workload.template.surge == Surge::Wanted) {
            pods.extend(self.store.pods().filter(|pod| is_released(pod) && is_covered(pod)));
        }
        let healthy = pods.iter().filter(|pod| pod.phase == Phase::Running && !pod.unready && pod.deleted.is_none());
        budget.count(expected as i32, healthy.count() as i32)
    }

    /// Each PodDisruptionBudget, with its present counts.
    fn budgets(&self) -> Vec<(Key, DisruptionBudget)> {
        let mut budgets = Vec::new();
        for (_, key, object, _) in &self.scenario.manifests.others {
            if let Object::Budget(budget) = object {
                let counts = self.count_for(key, budget);
                budgets.push((key.clone(), DisruptionBudget { counts, is_stale: false, ..*budget.clone() }));
            }
        }
        budgets
    }

    fn update_budgets(&mut self) {
        for (key, budget) in self.budgets() {
            if !matches!(self.store.get(Kind::PodDisruptionBudget, &key), Some(Object::Budget(stored)) if **stored == budget)
            {
                self.store.set(Kind::PodDisruptionBudget, &key, Some(Object::Budget(budget.into())));
            }
        }
    }

    /// Whether a PodDisruptionBudget refuses the pod's eviction.
    pub fn is_held_by_budget(&self, pod: &Pod) -> bool {
        let budgets = self.budgets();
        let covering = budgets
            .iter()
            .filter(|(key, budget)| key.namespace() == pod.spec.namespace && budget.selector.matches(&pod.labels));
        EvictionVerdict::of(pod, covering.map(|(key, budget)| (key, budget))) != EvictionVerdict::Allowed
    }

    pub fn evict(&mut self, pod: &Arc<Pod>) -> KubeReply {
        if pod.deleted.is_none() {
            if self.is_held_by_budget(pod) {
                return KubeReply::Rejected {
                    code: 429,
                    message: "the eviction would violate the pod's disruption budget".into(),
                };
            }
            self.check(|checker, world| checker.see_eviction(world, pod));
            self.check_surge(pod);
            if !pod.is_daemon() {
                self.outcome.evicted_at.push(self.elapsed());
            }
            self.stop_pod(pod, None);
        }
        KubeReply::Done(Vec::new())
    }

    pub fn stop_pod(&mut self, pod: &Pod, grace_seconds: Option<i64>) {
        if pod.node.is_none() {
            return self.store.set(Kind::Pod, &pod.key, None);
        }
        let grace = Duration::from_secs(grace_seconds.unwrap_or(pod.spec.grace_seconds).max(0).unsigned_abs());
        // The API server never extends a grace period that has begun.
        let deleted = (self.store.now + grace).min(pod.deleted.unwrap_or(Time::NEVER));
        self.store.put_pod(Pod { deleted: Some(deleted), ..pod.clone() });
        self.after(Duration::from_secs(1), Event::PodStops(pod.key.clone(), pod.uid.clone()));
    }

    pub fn start_pod(&mut self, key: &Key, uid: &str) {
        if let Some(pod) = self.live_pod(key, uid) {
            let running =
                self.start_on_image(Pod { phase: Phase::Running, started: Some(self.store.now), ..Pod::clone(&pod) });
            self.store.put_pod(running);
            self.advertise_devices(&pod);
            self.time_job(&pod);
        } else if self.store.pod(key).is_some_and(|pod| *pod.uid == *uid && pod.deleted.is_none()) {
            // The kubelet starts the pod if its machine comes back, as from a reboot.
            self.after(Duration::from_secs(10), Event::PodStarts(key.clone(), uid.into()));
        }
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
