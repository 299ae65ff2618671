//! Surge: a Deployment's new pod is Ready before the old one is evicted.
//!
//! The old pod is *released*: it loses the label by which its ReplicaSet owns it, and gets the Deployment as its owner.
//! The ReplicaSet makes a successor, while Services go on sending traffic to the old pod. The Deployment is never
//! written to, so no autoscaler or GitOps tool sees a change. This happens only on a node that is being deleted, so
//! whichever controller finishes the drain removes the old pod.

use std::time::Duration;

use joiner_api::{NodeClaim, Time, keys};
use joiner_model::{Kind, Node, Owner, Phase, Pod, Release, Selector, Surge};
use serde_json::{Value, json};

use crate::agenda::{Task, minutes, seconds};
use crate::{Engine, KubeCall, KubeReply, Report};

const HASH_LABEL: &str = "pod-template-hash";
/// Kubernetes' default for `progressDeadlineSeconds`.
const DEFAULT_PROGRESS_DEADLINE: Duration = minutes(10);
/// Deployments that are to have no progress deadline have one of 68 years.
const MAX_WAIT: Duration = minutes(60);
/// How long pods are evicted as usual, after the API server has refused what a surge needs.
const REFUSAL_LIFETIME: Duration = minutes(10);

/// A recent read of a Deployment or ReplicaSet: `Null` if it does not exist, and `None` until the answer is in.
pub(super) struct Lookup {
    asked: Time,
    answer: Option<Value>,
}

/// What bounds the surges of one drain.
#[derive(Clone, Copy)]
pub(super) struct Patience {
    drain_began: Time,
    is_waived: bool,
}

impl Patience {
    pub fn of(now: Time, node: &Node, claim: Option<&NodeClaim>) -> Self {
        let drain_began = match claim {
            Some(claim) => claim.status.conditions.get("Drained").map(|drained| drained.last_transition_time),
            None => node.metadata.deletion_timestamp,
        };
        Self { drain_began: drain_began.unwrap_or(now), is_waived: claim.is_some_and(super::is_impatient) }
    }
}

/// How long a surge may wait before the release, and again after it.
fn progress_deadline(deployment: Option<&Value>) -> Duration {
    let own = deployment.and_then(|found| found["spec"]["progressDeadlineSeconds"].as_u64()).map(seconds);
    own.unwrap_or(DEFAULT_PROGRESS_DEADLINE).min(MAX_WAIT)
}

fn is_serving(pod: &Pod) -> bool {
    pod.phase == Phase::Running && !pod.unready && pod.deleted.is_none()
}

/// A Deployment names its ReplicaSets after itself and a hash.
fn deployment_of(replica_set: &str) -> Option<&str> {
    replica_set.rsplit_once('-').map(|(deployment, _)| deployment)
}

fn allows_surge(deployment: &Value) -> bool {
    let strategy = &deployment["spec"]["strategy"];
    let max_surge = &strategy["rollingUpdate"]["maxSurge"];
    strategy["type"] == "RollingUpdate" && *max_surge != 0 && *max_surge != "0%"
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

/// GitOps tools prune what carries their label and has no owner, so the pod is never left without one.
fn release_patch(pod: &Pod, replica_set: &str, deployment: &Value, ready_pods: usize, now: Time) -> Value {
    let meta = &deployment["metadata"];
    let owner = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": meta["name"], "uid": meta["uid"]});
    json!({"metadata": {
        "resourceVersion": pod.resource_version,
        "labels": {HASH_LABEL: null},
        "annotations": {
            Surge::RELEASED: replica_set,
            Surge::READY_PODS: ready_pods.to_string(),
            Surge::RELEASED_AT: now.to_string(),
        },
        "ownerReferences": [owner],
    }})
}

impl Engine {
    fn look_up(&mut self, plural: &str, namespace: &str, name: &str) -> Option<Value> {
        if !keys::is_object_name(name) {
            return Some(Value::Null);
        }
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
                    KubeReply::Rejected { code: 403, .. } => engine.stop_surging("read Deployments and ReplicaSets"),
                    _ => {}
                }
            });
        }
        known
    }

    fn stop_surging(&mut self, missing_right: &str) {
        self.terminations.surges_refused_until = self.now + REFUSAL_LIFETIME;
        let detail = format!("the role may not {missing_right}, so pods that ask for a surge are evicted as usual");
        self.remind(Report::error("not surging pods").detail(detail));
    }

    /// Takes the next step of the pod's surge. Returns why it must not be evicted yet.
    pub(super) fn advance_surge(&mut self, pod: &Pod, patience: Patience, task: &Task) -> Option<String> {
        let replica_set = match (&pod.surge, &pod.owner) {
            (Surge::Released(release), _) => release.replica_set.as_str(),
            // Two pods cannot share a volume with one writer, and a pod that serves nobody is no loss.
            (Surge::Wanted, Owner::ReplicaSet(set)) if pod.volumes.is_empty() && is_serving(pod) => set,
            _ => return None,
        };
        let is_refused = pod.surge == Surge::Wanted && self.now < self.terminations.surges_refused_until;
        if patience.is_waived || is_refused {
            return None;
        }
        let deployment = self.look_up("deployments", &pod.spec.namespace, deployment_of(replica_set)?);
        let began = match &pod.surge {
            Surge::Released(release) => release.at.unwrap_or(patience.drain_began),
            _ => self.begin_surge(pod),
        };
        let until = began + progress_deadline(deployment.as_ref());
        if self.now >= until {
            let report = Report::error("gave up a surge").about_pod(pod).event("SurgeTimedOut");
            self.remind(report.detail("no successor was Ready in time, so the pod is evicted as usual"));
            return None;
        }
        let awaited = match (&pod.surge, deployment) {
            (Surge::Released(release), _) => self.lacks_successor(pod, release).then_some("its successor to be Ready"),
            (_, Some(deployment)) => self.release(pod, replica_set, &deployment),
            (_, None) => Some("its Deployment to be read"),
        }?;
        self.agenda.at(self.now + seconds(1), task.clone());
        Some(format!("the surge of pod {}, which waits for {awaited} until {until} at the latest", pod.key))
    }

    /// Returns when the pod's turn came, which can be long after the drain began.
    fn begin_surge(&mut self, pod: &Pod) -> Time {
        let began = &mut self.terminations.surges_began;
        if !began.contains_key(&pod.uid) {
            began.retain(|_, (key, _)| self.cluster.pods.contains_key(key));
        }
        began.entry(pod.uid.clone()).or_insert((pod.key.clone(), self.now)).1
    }

    /// Whether another replica serves while this one is gone. Of those on nodes that are leaving, the one with the last
    /// name stays, so that no two rely on each other.
    fn has_stand_in(&self, pod: &Pod) -> bool {
        let is_staying = |other: &Pod| {
            let node = other.node.as_deref().and_then(|name| self.cluster.nodes.get(&name.into()));
            node.is_some_and(|node| !self.is_leaving(node))
        };
        self.cluster.pods.values().any(|other| {
            let is_sibling = other.owner == pod.owner && other.spec.namespace == pod.spec.namespace;
            is_sibling && is_serving(other) && (other.key > pod.key || is_staying(other))
        })
    }

    /// Releases the pod if its Deployment and its rules allow that. Returns what it waits for.
    fn release(&mut self, pod: &Pod, replica_set: &str, deployment: &Value) -> Option<&'static str> {
        if !allows_surge(deployment) || !pod.labels.contains_key(HASH_LABEL) {
            return None;
        }
        // The other replicas serve meanwhile. With its new node there, this one is gone only for as long as it starts.
        if would_displace_successor(pod) && deployment["spec"]["replicas"] != 1 {
            if !self.has_stand_in(pod) {
                return Some("another replica to be Ready");
            }
            return (!self.has_room_elsewhere(pod)).then_some("a node with room for its successor");
        }
        let ready_pods = self.pods_to_restore(&pod.spec.namespace, replica_set);
        let body = release_patch(pod, replica_set, deployment, ready_pods, self.now);
        let call = KubeCall::Patch { kind: Kind::Pod, key: pod.key.clone(), status: false, body };
        self.write_then(Kind::Pod, &pod.key, call, |engine, reply| {
            if matches!(reply, KubeReply::Rejected { code: 403, .. }) {
                engine.stop_surging("patch pods");
            }
        });
        Some("its release from its ReplicaSet")
    }

    fn has_room_elsewhere(&self, pod: &Pod) -> bool {
        let own_claim = pod.node.as_deref().and_then(|node| self.claim_of_host(node));
        let is_planned_for = own_claim.is_some_and(|claim| self.disruption.is_removing(&claim.metadata.name));
        match self.provisioning.promises.claim_of(&pod.key) {
            Some(claim) => self.cluster.claims.get(claim).is_some_and(|claim| self.is_open(claim)),
            None => is_planned_for || self.provisioning.with_room.contains(&pod.key),
        }
    }

    fn ready_pods(&self, namespace: &str, replica_set: &str) -> usize {
        let is_member = |pod: &Pod| {
            matches!(&pod.owner, Owner::ReplicaSet(owner) if **owner == *replica_set) && pod.spec.namespace == namespace
        };
        self.cluster.pods.values().filter(|pod| is_member(pod) && is_serving(pod)).count()
    }

    /// How many of the ReplicaSet's pods were Ready before the first of those that are released now left it.
    fn pods_to_restore(&self, namespace: &str, replica_set: &str) -> usize {
        let recorded = self.cluster.pods.values().filter_map(|pod| match &pod.surge {
            Surge::Released(release) if release.replica_set == replica_set && pod.spec.namespace == namespace => {
                release.ready_pods
            }
            _ => None,
        });
        recorded.fold(self.ready_pods(namespace, replica_set), usize::max)
    }

    fn lacks_successor(&mut self, pod: &Pod, release: &Release) -> bool {
        let found = self.look_up("replicasets", &pod.spec.namespace, &release.replica_set);
        let replicas = found.map(|found| found["spec"]["replicas"].as_u64().unwrap_or(0) as usize);
        let wanted = [replicas, release.ready_pods].into_iter().flatten().min();
        wanted.is_none_or(|wanted| self.ready_pods(&pod.spec.namespace, &release.replica_set) < wanted)
    }

    /// Deletes a released pod whose ReplicaSet wants none any more, as that would have done. A PodDisruptionBudget with no
    /// other pods would refuse its eviction for ever. Returns whether it is such a pod.
    pub(super) fn delete_if_unwanted(&mut self, pod: &Pod) -> bool {
        let Surge::Released(release) = &pod.surge else { return false };
        let found = self.look_up("replicasets", &pod.spec.namespace, &release.replica_set);
        let is_unwanted = found.is_some_and(|found| found.is_null() || found["spec"]["replicas"] == 0);
        if is_unwanted {
            let call = KubeCall::Delete {
                kind: Kind::Pod,
                key: pod.key.clone(),
                uid: pod.uid.to_string(),
                grace_seconds: None,
            };
            let detail = format!("ReplicaSet {} wants no pods", release.replica_set);
            let report = Report::info("deleted surged pod").about_pod(pod).detail(detail);
            self.write(Kind::Pod, &pod.key, call, vec![report.into()]);
        }
        is_unwanted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_released_pod_belongs_to_its_deployment_which_does_not_control_it() {
        let deployment = json!({"metadata": {"name": "web", "uid": "1234"}});
        let patch = release_patch(&Pod::default(), "web-7d9f", &deployment, 2, Time(0));
        let owner = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web", "uid": "1234"});
        assert_eq!(patch["metadata"]["ownerReferences"], json!([owner]));
    }
}
