//! What surge needs of the cluster: Deployments and ReplicaSets to read, and pods that can leave their ReplicaSet.

use std::sync::Arc;

use joiner_model::{Owner, Phase, Pod, Surge, Workload};
use serde_json::{Value, json};

use crate::workloads::Replicas;
use crate::world::{EPOCH, World};
use crate::{Action, Invariant};

const HASH_LABEL: &str = "pod-template-hash";
const HASH: &str = "1";

pub fn is_released(pod: &Pod) -> bool {
    matches!(pod.surge, Surge::Released(_))
}

/// Only a Deployment that asks for surge is given a ReplicaSet.
pub fn with_replica_set(mut workload: Workload) -> Workload {
    let template = &mut workload.template;
    if workload.kind == "Deployment" && template.surge == Surge::Wanted {
        template.owner = Owner::ReplicaSet(format!("{}-{HASH}", template.key.name()).into());
        Arc::make_mut(&mut template.labels).insert(HASH_LABEL.into(), HASH.into());
    }
    workload
}

/// A pod that loses its hash label loses its owner.
pub fn patched(pod: &Pod, patch: &Value) -> Pod {
    let (mut pod, meta) = (pod.clone(), &patch["metadata"]);
    if meta["labels"].get(HASH_LABEL).is_some_and(Value::is_null) {
        Arc::make_mut(&mut pod.labels).remove(HASH_LABEL);
        pod.owner = Owner::Other;
    }
    if let Some(set) = meta["annotations"][Surge::RELEASED].as_str() {
        pod.surge = Surge::Released(set.into());
    }
    pod
}

impl World {
    fn replica_set(&self, namespace: &str, name: &str) -> Option<&Replicas> {
        self.replicas.iter().find(|each| {
            let template = &each.workload.template;
            template.key.namespace() == namespace && template.owner == Owner::ReplicaSet(name.into())
        })
    }

    pub fn read_owner(&self, path: &str) -> Option<Value> {
        let workload = match path.rsplit('/').collect::<Vec<_>>()[..] {
            [name, "deployments", namespace, ..] => &self.replica_set(namespace, &format!("{name}-{HASH}"))?.workload,
            [name, "replicasets", namespace, ..] => &self.replica_set(namespace, name)?.workload,
            _ => return None,
        };
        let strategy = if workload.is_recreated { "Recreate" } else { "RollingUpdate" };
        Some(json!({"spec": {"replicas": workload.replicas, "strategy": {"type": strategy}}}))
    }

    /// Whether it is a released pod whose workload has been scaled to nothing since it was made.
    pub fn has_outlived_its_set(&self, pod: &Pod) -> bool {
        let Surge::Released(set) = &pod.surge else { return false };
        let own = self.replica_set(&pod.spec.namespace, set).map(|set| &set.workload.template.key);
        self.scenario.timeline.iter().any(|(at, action)| {
            matches!(action, Action::Scale { workload, replicas: 0 } if Some(workload) == own)
                && (pod.created..=self.store.now).contains(&(EPOCH + *at))
        })
    }

    /// Called as a pod is evicted. While faults last, a successor may have died unseen.
    pub fn check_surge(&mut self, pod: &Pod) {
        let set = match (&pod.surge, &pod.owner) {
            (Surge::Released(set), _) | (Surge::Wanted, Owner::ReplicaSet(set)) => set,
            _ => return,
        };
        let Some(set) = self.replica_set(&pod.spec.namespace, set) else { return };
        let has_successor = || {
            let mut others = set.pods.iter().filter(|key| **key != pod.key).filter_map(|key| self.store.pod(key));
            others.any(|other| other.phase == Phase::Running)
        };
        let is_promised = self.scenario.may_steer && !set.workload.is_recreated && pod.volumes.is_empty();
        if is_promised && set.workload.replicas > 0 && (!is_released(pod) || self.is_calm() && !has_successor()) {
            self.violate(Invariant::Surge, format!("{} was evicted before its successor ran", pod.key));
        }
    }
}
