//! Says what local volumes mean for a node: whether it has brought them, and whether their data keeps it.

use std::sync::Arc;
use std::time::Duration;

use joiner_api::{NodeClaim, Time};
use joiner_model::{Node, Pod, Unbound};

use crate::blocker::Blocker;
use crate::objects::claims::planned_pods;
use crate::time::minutes;
use crate::view::View;
use crate::view::hosts::{RepelledPod, VOLUMES_APPEAR_WITHIN};

/// A pod that is restarted, or scaled away for a moment, finds its local volume if it is back within this time.
const LOCAL_VOLUME_KEPT_FOR: Duration = minutes(10);
/// Nodes that brought no volume stop further launches for this long, if they stay.
const MISSING_VOLUMES_COUNT_FOR: Duration = minutes(24 * 60);

impl View<'_> {
    /// Finds a pod whose data is on the node's own disk, among these and those that have just left it.
    pub fn local_volume(&self, node: &Node, pods: &[Arc<Pod>]) -> Option<Blocker> {
        let storage = &self.cluster.supporting().storage;
        let may_return = |(pod, left): &&(Arc<Pod>, Time)| {
            self.now < *left + LOCAL_VOLUME_KEPT_FOR || self.cluster.pods().contains_key(&pod.key)
        };
        let departed = self.in_flight.candidates.left_local_volume(&node.metadata.name).filter(may_return);
        let mut users = pods.iter().filter(|pod| pod.is_reschedulable()).chain(departed.map(|(pod, _)| pod));
        users.find_map(|pod| Some(Blocker::LocalVolume { claim: storage.local_claim(pod)?, pod: pod.key.clone() }))
    }

    /// An assigned pod that needs a ready-made volume, if the claim's initialized node has none that is free.
    pub fn pod_without_volume(&self, claim: &Arc<NodeClaim>) -> Option<RepelledPod> {
        let since = claim.status.conditions.true_since("Initialized")?;
        let node = self.cluster.node_of(claim)?;
        let storage = &self.cluster.supporting().storage;
        let is_missing = |wanted: Unbound| {
            let free = storage.free_volumes(wanted);
            !free.iter().any(|(_, volume)| volume.is_reachable_from(&node.metadata.name, &node.metadata.labels))
        };
        let lacks_volume =
            |pod: &&Arc<Pod>| storage.needs(pod).flatten().filter_map(|needs| needs.ready_made()).any(is_missing);
        let pod = self.assigned_pods(&(&claim.metadata).into()).find(lacks_volume)?;
        Some(RepelledPod { since, claim: claim.clone(), node: node.clone(), pod: pod.clone() })
    }

    /// The class whose volume the pod waits for, if two or more nodes that were launched for such pods stand, and none
    /// of them has any.
    pub fn class_that_brings_no_volumes<'p>(&'p self, pod: &'p Pod) -> Option<&'p str> {
        let storage = &self.cluster.supporting().storage;
        let mut wanted = storage.needs(pod).flatten().filter_map(|needs| needs.ready_made());
        let class = wanted.find(|claim| storage.free_volumes(*claim).is_empty())?.class;
        let fingerprint = pod.fingerprint();
        let has_none = |node: &Arc<Node>| {
            let mut volumes = storage.volumes_of(class);
            !volumes.any(|volume| volume.is_reachable_from(&node.metadata.name, &node.metadata.labels))
        };
        let launched =
            self.cluster.claims().values().filter(|claim| {
                self.shows_what_new_nodes_bring(claim) && planned_pods(claim).contains_key(&fingerprint)
            });
        let nodes: Vec<&Arc<Node>> = launched.filter_map(|claim| self.cluster.node_of(claim)).collect();
        (nodes.len() >= 2 && nodes.into_iter().all(has_none)).then_some(class)
    }

    /// Whether the claim has had time to publish its volumes, and nothing suggests that the next would differ.
    fn shows_what_new_nodes_bring(&self, claim: &NodeClaim) -> bool {
        let conditions = &claim.status.conditions;
        let Some(since) = conditions.true_since("Initialized") else { return false };
        (since + VOLUMES_APPEAR_WITHIN..since + MISSING_VOLUMES_COUNT_FOR).contains(&self.now)
            && self.is_staying(claim)
            && conditions.true_since("Drifted").is_none()
            && claim.metadata.created() >= self.in_flight.unused_launches.cleared_at()
    }
}
