//! Says which pods a workload's controller deletes when it scales in or rolls out. `workloads` makes their successors.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_api::Time;
use joiner_manifests::Workload;
use joiner_model::{Key, Phase, Pod};
use serde_json::Value;

use crate::store::Store;
use crate::surge::HASH_LABEL;
use crate::workloads::Replicas;
use crate::world::World;

/// Both limits of a Deployment's rolling update default to this share of its replicas.
const DEFAULT_SHARE: f64 = 0.25;

pub struct RolloutLimits {
    pub max_surge: usize,
    max_unavailable: usize,
}

/// Reads a count or a percentage, as a number of pods that is not rounded yet.
fn pod_count(written: &Value, replicas: usize) -> f64 {
    let percent = written.as_str().and_then(|text| text.strip_suffix('%')?.parse::<f64>().ok());
    written.as_f64().unwrap_or(percent.map_or(DEFAULT_SHARE, |percent| percent / 100.0) * replicas as f64)
}

fn is_available(pod: &Pod) -> bool {
    pod.phase == Phase::Running && !pod.unready
}

/// The ReplicaSet controller compares ages in nanoseconds by their binary logarithm, so that near ones tie.
fn age_class(since: Time, now: Time) -> u32 {
    now.since(since).as_nanos().max(1).ilog2()
}

impl Replicas {
    pub fn rollout_limits(&self) -> RolloutLimits {
        let (strategy, replicas) = (&self.workload.strategy, self.workload.replicas);
        if self.is_stateful() {
            return RolloutLimits { max_surge: 0, max_unavailable: 1 };
        }
        if strategy["type"] == "Recreate" {
            return RolloutLimits { max_surge: 0, max_unavailable: replicas };
        }
        let max_surge = (pod_count(&strategy["rollingUpdate"]["maxSurge"], replicas).ceil() as usize).min(replicas);
        let max_unavailable = pod_count(&strategy["rollingUpdate"]["maxUnavailable"], replicas).floor() as usize;
        RolloutLimits { max_surge, max_unavailable: max_unavailable.max(usize::from(max_surge == 0)) }
    }

    pub fn pods_to_delete(&self, store: &Store, rng: &mut fastrand::Rng) -> Vec<Arc<Pod>> {
        let wanted = self.workload.replicas;
        if self.outdated.is_empty() && self.pods.len() <= wanted {
            return Vec::new();
        }
        let (mut outdated, mut current): (Vec<_>, Vec<_>) =
            self.in_order_of_deletion(store, rng).into_iter().partition(|pod| self.outdated.contains(&pod.key));
        // As the Deployment controller does, this counts every outdated pod, and those new ones that are available.
        let counted = outdated.len() + current.iter().filter(|pod| is_available(pod)).count();
        outdated.truncate(counted.saturating_sub(wanted.saturating_sub(self.rollout_limits().max_unavailable)));
        current.truncate(current.len().saturating_sub(wanted));
        [outdated, current].concat()
    }

    /// A StatefulSet deletes its highest ordinals first. A ReplicaSet begins with the pods that have no node or are
    /// not Ready, and goes on by deletion cost, by the most siblings on the node, and by youth.
    fn in_order_of_deletion(&self, store: &Store, rng: &mut fastrand::Rng) -> Vec<Arc<Pod>> {
        let mut pods: Vec<Arc<Pod>> = self.pods.iter().filter_map(|key| store.pod(key)).cloned().collect();
        if self.is_stateful() {
            pods.sort_by_key(|pod| Reverse((pod.key.name().len(), pod.key.clone())));
            return pods;
        }
        let mut siblings: BTreeMap<Option<Arc<str>>, usize> = BTreeMap::new();
        for pod in &pods {
            *siblings.entry(pod.node.clone()).or_default() += 1;
        }
        // The real controller breaks ties by UID, which is random.
        rng.shuffle(&mut pods);
        pods.sort_by_key(|pod| {
            let health = (pod.node.is_some(), pod.phase == Phase::Running, is_available(pod));
            let age = age_class(pod.started.unwrap_or(pod.created), store.now);
            (health, pod.deletion_cost.unwrap_or(0), Reverse(siblings[&pod.node]), age)
        });
        pods
    }
}

impl World {
    /// Creates the workload, or rolls it out with a new template.
    pub fn apply_workload(&mut self, workload: &Workload) {
        let key = &workload.template.key;
        let applied = Replicas::new(workload.clone(), &self.scenario.settings);
        match self.replicas.iter_mut().find(|each| each.workload.template.key == *key) {
            Some(existing) => {
                existing.workload = applied.workload;
                self.begin_rollout(key);
            }
            None => self.replicas.push(applied),
        }
    }

    pub fn begin_rollout(&mut self, workload: &Key) {
        for each in self.replicas.iter_mut().filter(|each| each.workload.template.key == *workload) {
            each.revision += 1;
            each.outdated.clone_from(&each.pods);
            Arc::make_mut(&mut each.workload.template.labels).insert(HASH_LABEL.into(), each.revision.to_string());
        }
    }
}
