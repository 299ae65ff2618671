//! A *surge* gets a Deployment's new pod Ready before `drain` evicts the old one.
//!
//! The old pod is *released*: it loses the label by which its ReplicaSet owns it, and gets the Deployment as its owner.
//! The ReplicaSet makes a successor, while Services go on sending traffic to the old pod. The Deployment is never
//! written to, so no autoscaler or GitOps tool sees a change. This happens only on a node that is being deleted, so
//! whichever controller finishes the drain removes the old pod.

use std::collections::BTreeMap;
use std::time::Duration;

use joiner_api::Time;
use joiner_model::{Key, Kind, Owner, Pod, Release, Surge};
use serde_json::{Value, json};

use crate::objects::surges::{
    HASH_LABEL, allows_surge, can_release, deployment_of, is_serving, owner_path, replica_set_to_leave,
};
use crate::outbox::Outbox;
use crate::outbox::pending::{KubePending, ObjectVersion, WritePurpose};
use crate::protocol::{KubeCall, KubeReply};
use crate::report::Report;
use crate::time::{minutes, seconds};
use crate::view::View;

/// Kubernetes' default for `progressDeadlineSeconds`.
const DEFAULT_PROGRESS_DEADLINE: Duration = minutes(10);

/// This caps the wait, since a Deployment that is to have no progress deadline has one of 68 years.
const MAX_WAIT: Duration = minutes(60);

/// How long pods are evicted as usual, after the API server has refused what a surge needs.
const REFUSAL_LIFETIME: Duration = minutes(10);

/// A Deployment or a ReplicaSet is read again after this long, and an answer is dropped after a minute.
pub const OWNER_REFRESH: Duration = seconds(5);

/// A ReplicaSet's replicas decide whether a pod may go, and may have been raised since an older answer.
const MAX_REPLICA_SET_AGE: Duration = seconds(15);

#[derive(Default)]
pub struct Surges {
    /// The Deployments and ReplicaSets that were read lately, by path.
    owners: BTreeMap<String, OwnerRead>,
    /// Until when pods are evicted as usual, after the API server has refused what a surge needs.
    refused_until: Time,
    /// The pods that wait to be released, by UID, and since when.
    waiting: BTreeMap<Box<str>, (Key, Time)>,
}

#[derive(Default)]
struct OwnerRead {
    asked_at: Time,
    /// It is `None` until the first answer is in, and `Null` if there is no such object.
    answer: Option<Value>,
    answered_at: Time,
}

impl Surges {
    pub fn retry(&mut self) {
        self.refused_until = Time::default();
    }

    /// Takes the next step of the pod's surge, and returns why the pod must not be evicted yet.
    pub fn advance(&mut self, pod: &Pod, drain_began: Time, view: View, out: &mut Outbox) -> Option<String> {
        let replica_set = match &pod.surge {
            Surge::Released(release) => release.replica_set.as_str(),
            _ if view.now < self.refused_until => return None,
            _ => replica_set_to_leave(pod)?,
        };
        let deployment = self.fetch_owner("deployments", pod, deployment_of(replica_set)?, view.now, out);
        let began = match &pod.surge {
            Surge::Released(release) => release.at.unwrap_or(drain_began),
            _ => self.note_waiting(pod, view),
        };
        let until = began + progress_deadline(deployment.as_ref());
        if view.now >= until {
            let report = Report::error("gave up a surge").about_pod(pod).event("SurgeTimedOut");
            out.report_throttled(report.detail("no successor was Ready in time, so the pod is evicted as usual"));
            return None;
        }
        let awaited = match (&pod.surge, deployment) {
            (Surge::Released(release), _) => {
                let set = self.fetch_replica_set(pod, replica_set, view.now, out);
                lacks_successor(pod, release, set.as_ref(), view).then_some("its successor to be Ready")?
            }
            (_, Some(deployment)) => release_if_allowed(pod, replica_set, &deployment, view, out)?,
            (_, None) => "its Deployment to be read",
        };
        Some(format!("the surge of pod {}, which waits for {awaited} until {until} at the latest", pod.key))
    }

    /// Deletes a released pod whose ReplicaSet wants none any more, as the ReplicaSet would have done. A
    /// PodDisruptionBudget with no other pods would refuse its eviction for ever. Returns whether it is such a pod.
    pub fn delete_if_unwanted(&mut self, pod: &Pod, now: Time, out: &mut Outbox) -> bool {
        let Surge::Released(release) = &pod.surge else { return false };
        let set = self.fetch_replica_set(pod, &release.replica_set, now, out);
        let is_unwanted = set.is_some_and(|set| set.is_null() || set["spec"]["replicas"] == 0);
        if is_unwanted {
            let detail = format!("ReplicaSet {} wants no pods", release.replica_set);
            out.delete_pod(pod, None, Report::info("deleted surged pod").about_pod(pod).detail(detail));
        }
        is_unwanted
    }

    /// Returns when the pod's turn came, which can be long after the drain began.
    fn note_waiting(&mut self, pod: &Pod, view: View) -> Time {
        if !self.waiting.contains_key(&pod.uid) {
            self.waiting.retain(|_, (key, _)| view.cluster.pods().contains_key(key));
        }
        self.waiting.entry(pod.uid.clone()).or_insert((pod.key.clone(), view.now)).1
    }

    /// Reads the ReplicaSet if that is due, and returns the last answer if it is recent.
    fn fetch_replica_set(&mut self, pod: &Pod, name: &str, now: Time, out: &mut Outbox) -> Option<Value> {
        let answer = self.fetch_owner("replicasets", pod, name, now, out);
        let read = owner_path("replicasets", pod, name).and_then(|path| self.owners.get(&path));
        answer.filter(|_| read.is_none_or(|read| now < read.answered_at + MAX_REPLICA_SET_AGE))
    }

    /// Reads an object in the pod's namespace if that is due, and returns the last answer.
    fn fetch_owner(&mut self, plural: &str, pod: &Pod, name: &str, now: Time, out: &mut Outbox) -> Option<Value> {
        let Some(path) = owner_path(plural, pod, name) else { return Some(Value::Null) };
        self.owners.retain(|_, read| now < read.asked_at + minutes(1));
        let known = self.owners.get(&path).and_then(|read| read.answer.clone());
        if self.owners.get(&path).is_none_or(|read| now >= read.asked_at + OWNER_REFRESH) {
            self.owners.entry(path.clone()).or_default().asked_at = now;
            out.ask_kube(KubeCall::Read(path.clone()), KubePending::SurgeOwner { path });
        }
        known
    }

    pub fn on_owner(&mut self, path: &str, reply: KubeReply, now: Time, out: &mut Outbox) {
        let Some(read) = self.owners.get_mut(path) else { return };
        read.answer = Some(match reply {
            KubeReply::Document(document) => document,
            KubeReply::Rejected { code: 404, .. } => Value::Null,
            KubeReply::Rejected { code: 403, .. } => return self.pause("read Deployments and ReplicaSets", now, out),
            _ => return,
        });
        read.answered_at = now;
    }

    pub fn on_release(&mut self, reply: &KubeReply, now: Time, out: &mut Outbox) {
        if reply.is_forbidden() {
            self.pause("patch pods", now, out);
        }
    }

    fn pause(&mut self, missing_right: &str, now: Time, out: &mut Outbox) {
        self.refused_until = now + REFUSAL_LIFETIME;
        let detail = format!("the role may not {missing_right}, so pods that ask for a surge are evicted as usual");
        out.report_throttled(Report::error("not surging pods").detail(detail));
    }
}

/// Releases the pod if its Deployment and its rules allow that, and returns what the pod waits for.
fn release_if_allowed(
    pod: &Pod,
    replica_set: &str,
    deployment: &Value,
    view: View,
    out: &mut Outbox,
) -> Option<&'static str> {
    if !allows_surge(pod, deployment) {
        return None;
    }
    // The other replicas serve meanwhile. With its new node there, this one is gone only for as long as it starts.
    if !can_release(pod, deployment) {
        if !has_stand_in(pod, view) {
            return Some("another replica to be Ready");
        }
        return (!has_room_elsewhere(pod, view)).then_some("a node with room for its successor");
    }
    let ready_pods = pods_to_restore(&pod.spec.namespace, replica_set, view);
    let body = release_patch(pod, replica_set, deployment, ready_pods, view.now);
    let call = KubeCall::Patch { kind: Kind::Pod, key: pod.key.clone(), status: false, body };
    out.write(ObjectVersion::of_pod(pod), call, WritePurpose::ReleasePod);
    Some("its release from its ReplicaSet")
}

/// How long a surge may wait before the release, and again after it.
fn progress_deadline(deployment: Option<&Value>) -> Duration {
    let own = deployment.and_then(|found| found["spec"]["progressDeadlineSeconds"].as_u64()).map(seconds);
    own.unwrap_or(DEFAULT_PROGRESS_DEADLINE).min(MAX_WAIT)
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

/// Whether another replica serves while this one is gone. Of those on nodes that are leaving, the one with the last
/// name stays, so that no two rely on each other.
fn has_stand_in(pod: &Pod, view: View) -> bool {
    let is_staying = |other: &Pod| view.cluster.node_of_pod(other).is_some_and(|node| !view.is_leaving(node));
    view.cluster.pods().values().any(|other| {
        let is_sibling = other.owner == pod.owner && other.spec.namespace == pod.spec.namespace;
        is_sibling && is_serving(other) && (other.key > pod.key || is_staying(other))
    })
}

fn has_room_elsewhere(pod: &Pod, view: View) -> bool {
    if let Some(claim) = view.in_flight.assignments.claim_of(&pod.key) {
        return view.cluster.claims().get(claim).is_some_and(|claim| view.is_open(claim));
    }
    let own_claim = pod.node.as_deref().and_then(|node| view.claim_of_host(node));
    let is_planned_for = own_claim.is_some_and(|claim| view.in_flight.removals.is_removing(&claim.metadata.name));
    is_planned_for || view.in_flight.passes.found_room_for(&pod.key)
}

fn ready_pods(namespace: &str, replica_set: &str, view: View) -> usize {
    let is_member = |pod: &Pod| {
        matches!(&pod.owner, Owner::ReplicaSet(owner) if **owner == *replica_set) && pod.spec.namespace == namespace
    };
    view.cluster.pods().values().filter(|pod| is_member(pod) && is_serving(pod)).count()
}

/// How many of the ReplicaSet's pods were Ready before the first of those that are released now left it.
fn pods_to_restore(namespace: &str, replica_set: &str, view: View) -> usize {
    let recorded = view.cluster.pods().values().filter_map(|pod| match &pod.surge {
        Surge::Released(release) if release.replica_set == replica_set && pod.spec.namespace == namespace => {
            release.ready_pods
        }
        _ => None,
    });
    recorded.fold(ready_pods(namespace, replica_set, view), usize::max)
}

fn lacks_successor(pod: &Pod, release: &Release, replica_set: Option<&Value>, view: View) -> bool {
    let replicas = replica_set.map(|set| set["spec"]["replicas"].as_u64().unwrap_or(0) as usize);
    let wanted = [replicas, release.ready_pods].into_iter().flatten().min();
    wanted.is_none_or(|wanted| ready_pods(&pod.spec.namespace, &release.replica_set, view) < wanted)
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
