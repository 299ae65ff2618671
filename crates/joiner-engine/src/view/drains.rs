//! Says which pods, volumes and instances `controllers::termination` must still wait for.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{NodeClaim, Time};
use joiner_model::{EvictionVerdict, Key, Kind, Node, Pod};

use crate::objects::pods::{is_evicted_by_drain, spreads_widely};
use crate::time::{minutes, seconds};
use crate::view::View;

/// A pod this long past its grace period has a dead kubelet, and is not waited for.
const STUCK_AFTER: Duration = minutes(1);

/// A drain that has lasted this long is blocked, and may stay so.
const LONG_DRAIN: Duration = minutes(10);

/// A claim that is being deleted waits this long after its launch for an instance that has no Ready node to be listed.
const UNLISTED_PATIENCE: Duration = minutes(1);
/// Another process may have recorded the launch by a clock that is behind. So a claim that has never had a node also waits
/// this long by the present clock, in which most instances join.
const JOIN_PATIENCE: Duration = seconds(45);

fn launch_time(claim: &NodeClaim) -> Time {
    claim.status.conditions.true_since("Launched").unwrap_or_default()
}

impl View<'_> {
    /// Whether a drain must see the pod go.
    pub fn is_waited_for(&self, pod: &Pod) -> bool {
        is_evicted_by_drain(pod) && pod.deleted.is_none_or(|deleted| self.now <= deleted + STUCK_AFTER)
    }

    /// When a drain stops waiting for a pod that is being deleted.
    pub fn stuck_from(&self, pod: &Pod) -> Option<Time> {
        pod.deleted.map(|deleted| deleted + STUCK_AFTER + seconds(1))
    }

    pub fn is_in_long_drain(&self, pod: &Pod) -> bool {
        self.cluster.node_of_pod(pod).is_some_and(|node| self.has_drained_for_long(node))
    }

    fn has_drained_for_long(&self, node: &Node) -> bool {
        node.metadata.deletion_timestamp.is_some_and(|began| self.now > began + LONG_DRAIN)
    }

    /// The claims of the empty nodes that wait for the pods of long drains, while other pods are about to move.
    /// kube-scheduler would send those to such a node first, and the pods that it is kept for would then need another.
    /// There are none during a pause, which must leave no taint of Joiner's for another autoscaler to find.
    pub fn claims_to_keep_empty(&self) -> Vec<Key> {
        let kept = self.in_flight.passes.kept_for_long_drains();
        let begins_to_leave = |node: &Arc<Node>| self.is_about_to_leave(node) && !self.has_drained_for_long(node);
        let are_pods_about_to_move =
            || !self.in_flight.candidates.marked().is_empty() || self.cluster.nodes().values().any(begins_to_leave);
        if kept.is_empty() || self.is_paused() || !are_pods_about_to_move() {
            return Vec::new();
        }
        let is_kept_empty = |node: &&Key| {
            self.in_flight.passes.expects_pod(node, self.now) && !self.cluster.has_workload_on(node.name())
        };
        let claims = kept.iter().filter(is_kept_empty).filter_map(|node| self.claim_of_host(node.name()));
        claims.map(|claim| Key::from(&claim.metadata)).collect()
    }

    /// Whether the pod's PodDisruptionBudget has long waited for a pending pod of the same hard spread. The scheduler counts
    /// the pod in its present zone until then, which may be what lets the other one run.
    pub(super) fn awaits_pod_of_its_spread(&self, pod: &Pod) -> bool {
        spreads_widely(pod)
            && self.is_in_long_drain(pod)
            && !matches!(self.eviction_verdict(pod), EvictionVerdict::Allowed)
            && self.cluster.pending_pods().any(|other| other.spec == pod.spec)
    }

    /// The node's VolumeAttachments that will detach if given time.
    pub fn attached_volumes(&self, node: &Node) -> Vec<Key> {
        let supporting = self.cluster.supporting();
        let staying = self.cluster.pods_on(&node.metadata.name).filter(|pod| !self.is_waited_for(pod));
        let in_use: BTreeSet<&str> = staying.flat_map(|pod| supporting.storage.volume_names(pod)).collect();
        let here = supporting.attachments.iter().filter(|(_, each)| each.node == node.metadata.name);
        let unreadable = self.cluster.unreadable_on(Kind::VolumeAttachment, &node.metadata.name);
        here.filter(|(_, each)| each.volume.as_deref().is_some_and(|volume| !in_use.contains(volume)))
            .map(|(key, _)| key.clone())
            .chain(unreadable.map(|attachment| Key::from(&attachment.metadata)))
            .collect()
    }

    /// When the cloud must have listed the claim's instance, if that exists.
    pub fn listed_by(&self, claim: &NodeClaim) -> Time {
        launch_time(claim) + 2 * self.provider().timings.visibility_lag
    }

    /// Whether a list that was asked for well after the claim's launch lacks its instance.
    pub fn is_unlisted(&self, claim: &NodeClaim) -> bool {
        let instances = &self.supply.instances;
        claim.is_launched()
            && instances.asked_at() >= launch_time(claim) + UNLISTED_PATIENCE / 2
            && instances.get(&claim.status.provider_id).is_none()
    }

    /// A Ready node shows that an unlisted instance exists. Without one, its claim is not kept for the whole time that
    /// the cloud may take: the instance is terminated all the same if it shows later.
    pub fn is_instance_gone(&self, provider_id: &str, claim: Option<&NodeClaim>) -> bool {
        let missing_until = match claim {
            Some(claim) if self.cluster.nodes_with(provider_id).any(|node| node.ready) => self.listed_by(claim),
            Some(claim) => self.listed_by(claim).min(self.end_of_patience(provider_id, claim)),
            None => Time::default(),
        };
        self.in_flight.terminations.is_gone(provider_id, missing_until)
    }

    fn end_of_patience(&self, provider_id: &str, claim: &NodeClaim) -> Time {
        let followed_since = self.in_flight.terminations.followed_since(provider_id).filter(|_| !claim.is_registered());
        (launch_time(claim) + UNLISTED_PATIENCE).max(followed_since.unwrap_or_default() + JOIN_PATIENCE)
    }

    /// Whether a claim that is not being deleted has the same instance. A copied claim's instance belongs to the
    /// original.
    pub fn is_instance_shared(&self, claim: &NodeClaim) -> bool {
        self.cluster.claims_with(&claim.status.provider_id).any(|other| !other.metadata.is_deleting())
    }
}
