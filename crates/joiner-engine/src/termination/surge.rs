//! Surge: a Deployment's new pod is Ready before the old one is evicted.
//!
//! The old pod loses the label by which its ReplicaSet owns it. The ReplicaSet makes a successor, while Services go on
//! sending traffic to the old pod. The Deployment is never written to, so no autoscaler or GitOps tool sees a change.
//! This happens only on a node that is being deleted, so whichever controller finishes the drain removes the old pod.

use joiner_api::Time;
use joiner_model::{Key, Kind, Owner, Phase, Pod, Surge};
use serde_json::{Value, json};

use crate::agenda::{Task, minutes, seconds};
use crate::{Engine, KubeCall, KubeReply, Report};

const HASH_LABEL: &str = "pod-template-hash";

/// A recent read of a Deployment or ReplicaSet: `Null` if it does not exist, and `None` until the answer is in.
pub(super) struct Lookup {
    asked: Time,
    answer: Option<Value>,
}

impl Engine {
    fn look_up(&mut self, plural: &str, namespace: &str, name: &str) -> Option<Value> {
        let (now, path) = (self.now, format!("/apis/apps/v1/namespaces/{namespace}/{plural}/{name}"));
        let lookups = &mut self.terminations.lookups;
        lookups.retain(|_, lookup| now < lookup.asked + minutes(1));
        let known = lookups.get(&path).and_then(|lookup| lookup.answer.clone());
        if lookups.get(&path).is_none_or(|lookup| now >= lookup.asked + seconds(5)) {
            lookups.insert(path.clone(), Lookup { asked: now, answer: known.clone() });
            self.ask_kube(KubeCall::Read(path.clone()), move |engine, reply| {
                let Some(lookup) = engine.terminations.lookups.get_mut(&path) else { return };
                match reply {
                    KubeReply::Document(document) => lookup.answer = Some(document),
                    KubeReply::Rejected { code: 404, .. } => lookup.answer = Some(Value::Null),
                    _ => {}
                }
            });
        }
        known
    }

    /// Why a pod that asked for surge must not be evicted yet.
    pub(super) fn surge_blocker(&mut self, pod: &Pod, task: &Task) -> Option<String> {
        let blocker = match (&pod.surge, &pod.owner) {
            (Surge::Released(set), _) => self.missing_successor(pod, set),
            // Two pods cannot share a volume with one writer.
            (Surge::Wanted, Owner::ReplicaSet(set)) if pod.volumes.is_empty() && !self.terminations.may_not_surge => {
                self.release(pod, set)
            }
            _ => None,
        }?;
        self.agenda.at(self.now + seconds(1), task.clone());
        Some(blocker)
    }

    fn release(&mut self, pod: &Pod, set: &str) -> Option<String> {
        let deployment = set.strip_suffix(pod.labels.get(HASH_LABEL)?.as_str())?.strip_suffix('-')?;
        let blocker = Some(format!("the surge of pod {}, which is starting", pod.key));
        let Some(deployment) = self.look_up("deployments", &pod.spec.namespace, deployment) else { return blocker };
        if deployment["spec"]["strategy"]["type"] != "RollingUpdate" {
            return None;
        }
        let body = json!({"metadata": {"resourceVersion": pod.resource_version, "labels": {HASH_LABEL: null}, "annotations": {Surge::RELEASED: set}}});
        self.write_then(
            Kind::Pod,
            &pod.key,
            KubeCall::Patch { kind: Kind::Pod, key: pod.key.clone(), status: false, body },
            |engine, reply| {
                if matches!(reply, KubeReply::Rejected { code: 403, .. })
                    && !std::mem::replace(&mut engine.terminations.may_not_surge, true)
                {
                    engine.emit(
                        Report::error("not surging pods")
                            .detail("the role may not patch pods, so they are evicted as usual"),
                    );
                }
            },
        );
        blocker
    }

    /// Deletes a released pod whose ReplicaSet wants none any more, as that would have done. A PodDisruptionBudget with no
    /// other pods would refuse its eviction for ever. Returns whether it is such a pod.
    pub(super) fn delete_if_unwanted(&mut self, pod: &Pod) -> bool {
        let Surge::Released(set) = &pod.surge else { return false };
        let found = self.look_up("replicasets", &pod.spec.namespace, set);
        let is_unwanted = found.is_some_and(|found| found.is_null() || found["spec"]["replicas"] == 0);
        if is_unwanted {
            let call = KubeCall::Delete {
                kind: Kind::Pod,
                key: pod.key.clone(),
                uid: pod.uid.to_string(),
                grace_seconds: None,
            };
            let report =
                Report::info("deleted surged pod").about_pod(pod).detail(format!("ReplicaSet {set} wants no pods"));
            self.write(Kind::Pod, &pod.key, call, vec![report.into()]);
        }
        is_unwanted
    }

    fn missing_successor(&mut self, pod: &Pod, set: &str) -> Option<String> {
        let wanted = self
            .look_up("replicasets", &pod.spec.namespace, set)
            .map(|found| found["spec"]["replicas"].as_u64().unwrap_or(0));
        let is_sibling = |other: &Pod| {
            matches!(&other.owner, Owner::ReplicaSet(owner) if **owner == *set)
                && other.spec.namespace == pod.spec.namespace
        };
        let is_serving = |other: &Pod| {
            other.phase == Phase::Running
                && !other.unready
                && other.deleted.is_none()
                && !matches!(other.surge, Surge::Released(_))
        };
        let ready = self.cluster.pods.values().filter(|other| is_sibling(other) && is_serving(other)).count();
        let set = Key::new(&pod.spec.namespace, set);
        wanted
            .is_none_or(|wanted| (ready as u64) < wanted)
            .then(|| format!("the surge of pod {}, until all pods of ReplicaSet {set} are Ready", pod.key))
    }
}
