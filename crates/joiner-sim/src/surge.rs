//! What surge needs of the cluster: Deployments and ReplicaSets to read, and pods that can leave their ReplicaSet.

use std::sync::Arc;
use std::time::Duration;

use joiner_api::keys;
use joiner_engine::Settings;
use joiner_manifests::Workload;
use joiner_model::{Owner, Phase, Pod, Release, Surge};
use serde_json::{Value, json};

use crate::workloads::Replicas;
use crate::world::{EPOCH, World};
use crate::{Action, Invariant};

pub const HASH_LABEL: &str = "pod-template-hash";
const HASH: &str = "1";

pub fn is_released(pod: &Pod) -> bool {
    matches!(pod.surge, Surge::Released(_))
}

/// A Deployment is given a ReplicaSet only where that matters: for surge, and for deletion costs.
pub fn with_replica_set(mut workload: Workload, settings: &Settings) -> Workload {
    let template = &mut workload.template;
    if workload.kind == "Deployment" && (template.surge == Surge::Wanted || settings.manages_deletion_costs) {
        template.owner = Owner::ReplicaSet(format!("{}-{HASH}", template.key.name()).into());
        Arc::make_mut(&mut template.labels).insert(HASH_LABEL.into(), HASH.into());
    }
    workload
}

/// A pod that loses its hash label loses its owner.
pub fn patched(pod: &Pod, patch: &Value) -> Pod {
    let mut pod = pod.clone();
    let meta = &patch["metadata"];
    if meta["labels"].get(HASH_LABEL).is_some_and(Value::is_null) {
        Arc::make_mut(&mut pod.labels).remove(HASH_LABEL);
        pod.owner = Owner::Other;
    }
    if let Some(cost) = meta["annotations"].get(keys::POD_DELETION_COST) {
        pod.deletion_cost = cost.as_str().and_then(|cost| cost.parse().ok());
    }
    if let Some(set) = meta["annotations"][Surge::RELEASED].as_str() {
        let ready_pods = meta["annotations"][Surge::READY_PODS].as_str().and_then(|count| count.parse().ok());
        let at = meta["annotations"][Surge::RELEASED_AT].as_str().and_then(joiner_api::Time::parse);
        pod.surge = Surge::Released(Release { replica_set: set.into(), ready_pods, at }.into());
    }
    pod
}

/// Whether the pod is of a kind for which a surge is promised.
fn can_surge(workload: &Workload, pod: &Pod) -> bool {
    let max_surge = &workload.strategy["rollingUpdate"]["maxSurge"];
    let has_domains = pod.spec.spreads.iter().any(|spread| spread.required)
        || pod.spec.anti_affinity.iter().any(|term| term.weight.is_none() && term.key != keys::HOSTNAME);
    workload.strategy["type"] != "Recreate"
        && *max_surge != 0
        && *max_surge != "0%"
        && pod.volumes.is_empty()
        && pod.phase == Phase::Running
        && !pod.unready
        && !(has_domains && workload.replicas > 1)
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
        let mut strategy = json!({"type": "RollingUpdate"});
        if workload.strategy.is_object() {
            crate::merge(&mut strategy, &workload.strategy);
        }
        let spec = json!({"replicas": workload.replicas, "strategy": strategy, "progressDeadlineSeconds": workload.progress_deadline});
        Some(json!({"metadata": {"name": workload.template.key.name(), "uid": "1"}, "spec": spec}))
    }

    /// Whether it is a released pod whose workload has been scaled to nothing since it was made.
    pub fn has_outlived_its_set(&self, pod: &Pod) -> bool {
        let Surge::Released(release) = &pod.surge else { return false };
        let own = self.replica_set(&pod.spec.namespace, &release.replica_set).map(|set| &set.workload.template.key);
        self.scenario.timeline.iter().any(|(at, action)| {
            matches!(action, Action::Scale { workload, replicas: 0 } if Some(workload) == own)
                && (pod.created..=self.store.now).contains(&(EPOCH + *at))
        })
    }

    /// Whether the drain has lasted past the Deployment's progress deadline, or a user has asked it not to wait.
    fn has_surge_lapsed(&self, workload: &Workload, pod: &Pod) -> bool {
        let Some(node) = pod.node.as_deref().and_then(|node| self.store.node(&node.into())) else { return false };
        let deadline = Duration::from_secs(workload.progress_deadline.as_u64().unwrap_or(600));
        // A controller goes by its own clock, and by times that are cut to the second.
        let now = self.store.now + 2 * self.scenario.faults.clock_skew + Duration::from_secs(1);
        let mut claims = self.store.claims().filter(|claim| claim.status.node_name == node.metadata.name);
        node.metadata.deletion_timestamp.is_some_and(|deleted| now >= deleted + deadline)
            || claims.any(|claim| claim.metadata.annotation(joiner_engine::names::RETRY).is_some())
    }

    /// Called as a pod is evicted. While faults last, a successor may have died unseen.
    pub fn check_surge(&mut self, pod: &Pod) {
        let set = match (&pod.surge, &pod.owner) {
            (Surge::Released(release), _) => release.replica_set.as_str(),
            (Surge::Wanted, Owner::ReplicaSet(set)) => set,
            _ => return,
        };
        let Some(set) = self.replica_set(&pod.spec.namespace, set) else { return };
        let has_successor = || {
            let mut others = set.pods.iter().filter(|key| **key != pod.key).filter_map(|key| self.store.pod(key));
            others.any(|other| other.phase == Phase::Running)
        };
        let is_promised =
            self.scenario.may_steer && can_surge(&set.workload, pod) && !self.has_surge_lapsed(&set.workload, pod);
        if is_promised && set.workload.replicas > 0 && (!is_released(pod) || self.is_calm() && !has_successor()) {
            self.violate(Invariant::Surge, format!("{} was evicted before its successor ran", pod.key));
        }
    }
}
