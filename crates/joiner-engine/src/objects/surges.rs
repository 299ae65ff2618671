//! Reads from a pod and its Deployment whether the pod can surge. `controllers::termination` carries a surge out, and
//! `controllers::disruption` asks beforehand whether one would satisfy a PodDisruptionBudget.

use joiner_api::keys;
use joiner_model::{Owner, Phase, Pod, Selector, Surge};
use serde_json::Value;

pub const HASH_LABEL: &str = "pod-template-hash";

/// The ReplicaSet that the pod would leave, if it asks for a surge and can have one. Two pods cannot share a volume with
/// one writer, and a pod that serves nobody is no loss.
pub fn replica_set_to_leave(pod: &Pod) -> Option<&str> {
    match (&pod.surge, &pod.owner) {
        (Surge::Wanted, Owner::ReplicaSet(set)) if pod.volumes.is_empty() && is_serving(pod) => Some(set),
        _ => None,
    }
}

/// The API path of a Deployment or a ReplicaSet in the pod's namespace, unless the name is none that an object can have.
pub fn owner_path(plural: &str, pod: &Pod, name: &str) -> Option<String> {
    keys::is_object_name(name).then(|| format!("/apis/apps/v1/namespaces/{}/{plural}/{name}", pod.spec.namespace))
}

/// Whether the pod gets a successor while it still runs.
pub fn can_release(pod: &Pod, deployment: &Value) -> bool {
    allows_surge(pod, deployment) && (!would_displace_successor(pod) || deployment["spec"]["replicas"] == 1)
}

pub fn is_serving(pod: &Pod) -> bool {
    pod.phase == Phase::Running && !pod.unready && pod.deleted.is_none()
}

/// A Deployment names its ReplicaSets after itself and a hash.
pub fn deployment_of(replica_set: &str) -> Option<&str> {
    replica_set.rsplit_once('-').map(|(deployment, _)| deployment)
}

pub fn allows_surge(pod: &Pod, deployment: &Value) -> bool {
    let strategy = &deployment["spec"]["strategy"];
    let max_surge = &strategy["rollingUpdate"]["maxSurge"];
    strategy["type"] == "RollingUpdate" && *max_surge != 0 && *max_surge != "0%" && pod.labels.contains_key(HASH_LABEL)
}

/// Whether the scheduler would count the released pod against its own successor, and so send that to the wrong domain.
fn would_displace_successor(pod: &Pod) -> bool {
    let mut labels = (*pod.labels).clone();
    labels.remove(HASH_LABEL);
    let counts_it = |selector: &Selector| selector.matches(&labels);
    pod.spec.spreads.iter().any(|spread| spread.required && counts_it(&spread.selector))
        || pod
            .spec
            .anti_affinity
            .iter()
            .any(|term| term.weight.is_none() && term.key != keys::HOSTNAME && counts_it(&term.selector))
}
