//! What the engine cannot see: objects that do not decode, and kinds whose watch is broken. Either stops the deletions
//! that it could concern, and no launch.

use std::sync::Arc;

use joiner_api::{Conditions, NodeClaim, Status};
use joiner_model::{Key, Kind, Pod, Unreadable};
use serde::Serialize;

use crate::agenda::{Task, minutes};
use crate::metrics::Gauges;
use crate::{Blocker, Engine, Report};

const ADVICE: &str = "nothing that it could concern is deleted; correct that field, or upgrade Joiner";

/// All that is known of an unreadable object's status. A merge patch leaves the rest of it alone.
#[derive(PartialEq, Serialize)]
struct KnownStatus {
    conditions: Conditions,
}

/// Whether the engine writes to objects of the kind. For the other kinds, the last readable version stays in use.
fn is_written(kind: Kind) -> bool {
    matches!(kind, Kind::Pod | Kind::Node) || has_ready_condition(kind) || kind == Kind::CapacityBuffer
}

fn has_ready_condition(kind: Kind) -> bool {
    matches!(kind, Kind::NodeClaim | Kind::NodePool | Kind::EC2NodeClass | Kind::NodeOverlay)
}

fn is_part_of(object: &Unreadable, claim: &NodeClaim) -> bool {
    match object.kind {
        Kind::Pod => object.node.as_ref() == Some(&claim.status.node_name),
        Kind::Node | Kind::NodeClaim => object.provider_id.as_ref() == Some(&claim.status.provider_id),
        Kind::NodePool => object.metadata.name == claim.pool(),
        Kind::EC2NodeClass => object.metadata.name == claim.spec.node_class_ref.name,
        _ => false,
    }
}

/// Whether the object could protect the pod, or bear on where else it can run.
fn bears_on(object: &Unreadable, pod: &Pod) -> bool {
    let is_neighbour = object.metadata.namespace == pod.spec.namespace;
    match object.kind {
        Kind::Pod | Kind::Node | Kind::NodeClaim | Kind::NodePool | Kind::EC2NodeClass | Kind::VolumeAttachment => {
            false
        }
        Kind::PodDisruptionBudget => is_neighbour,
        Kind::Namespace => object.metadata.name == pod.spec.namespace,
        Kind::PersistentVolumeClaim => is_neighbour && pod.volumes.contains(&object.metadata.name),
        Kind::PersistentVolume | Kind::StorageClass | Kind::CSINode => !pod.volumes.is_empty(),
        Kind::DeviceClass | Kind::ResourceClaim | Kind::ResourceClaimTemplate | Kind::ResourceSlice => {
            !pod.device_claims.is_empty()
        }
        // These decide what a replacement holds and costs.
        Kind::DaemonSet | Kind::LimitRange | Kind::NodeOverlay | Kind::CapacityBuffer | Kind::PodTemplate => true,
    }
}

/// Whether the object could keep even an empty node: by the pause, or by a buffer's room.
fn bears_on_all(object: &Unreadable) -> bool {
    match object.kind {
        Kind::Namespace => object.metadata.name == "kube-system",
        kind => matches!(kind, Kind::CapacityBuffer | Kind::PodTemplate),
    }
}

impl Engine {
    /// Records whether the object is unreadable now.
    pub(crate) fn store_unreadable(&mut self, kind: Kind, key: &Key, object: Option<Arc<Unreadable>>) {
        let old = self.cluster.set_unreadable(kind, key, object.clone());
        let gist = |object: &Arc<Unreadable>| (object.node.clone(), object.provider_id.clone(), object.error.clone());
        if object.is_some() {
            self.agenda.now(Task::Unreadable);
        }
        if old.as_ref().map(gist) != object.as_ref().map(gist) {
            for claim in self.cluster.claims.keys().cloned().collect::<Vec<Key>>() {
                self.touch(Kind::NodeClaim, &claim);
            }
            for node in old.iter().chain(&object).filter_map(|each| each.node.as_deref()) {
                self.agenda.now(Task::Node(node.into()));
            }
            self.cluster_changed();
        }
    }

    /// Stores an object that does not decode.
    pub(crate) fn mark_unreadable(&mut self, key: &Key, object: Arc<Unreadable>) {
        if is_written(object.kind) && !self.cluster.unreadable.contains_key(&(object.kind, key.clone())) {
            self.store(object.kind, key, None);
        }
        self.store_unreadable(object.kind, key, Some(object).filter(|object| !object.is_foreign));
    }

    pub(crate) fn report_unreadable(&mut self) {
        for object in self.cluster.unreadable.values().cloned().collect::<Vec<_>>() {
            let (meta, message) = (&object.metadata, format!("{object}; {ADVICE}"));
            let report = Report::error("object cannot be read").about(object.kind, meta).event("Unreadable");
            self.remind(report.detail(&message));
            // Conditions that could not be read must not be overwritten.
            if has_ready_condition(object.kind)
                && let Some(conditions) = &object.conditions
            {
                let old = KnownStatus { conditions: conditions.clone() };
                let mut new = KnownStatus { conditions: conditions.clone() };
                new.conditions.set(meta, self.now, "Ready", Status::False, "Unreadable", &message);
                self.save(object.kind, (meta, &old), (meta, &new), Vec::new());
            }
            self.agenda.at(self.now + minutes(2), Task::Unreadable);
        }
    }

    /// The claim's own node, pool, class or pod, if that is unreadable. Then no deadline of Joiner's deletes the claim.
    pub(crate) fn unreadable_part_of(&self, claim: &NodeClaim) -> Option<&Arc<Unreadable>> {
        self.cluster.unreadable.values().find(|object| is_part_of(object, claim))
    }

    /// Why too little is known to delete the claim by choice.
    pub(crate) fn doubt_about(&self, claim: &NodeClaim) -> Option<Blocker> {
        let concerns = |object: &&Arc<Unreadable>| {
            let mut pods = self.cluster.pods_on(&claim.status.node_name);
            is_part_of(object, claim)
                || bears_on_all(object)
                || pods.any(|pod| pod.is_reschedulable() && bears_on(object, pod))
        };
        let unreadable = self.cluster.unreadable.values().find(concerns);
        let unwatched = self.unwatched.first().map(|kind| Blocker::Unwatched(*kind));
        unwatched.or(unreadable.map(|object| Blocker::Unreadable(object.to_string())))
    }

    /// Whether a claim may exist that the engine does not know.
    pub(crate) fn are_claims_in_doubt(&self) -> bool {
        self.unwatched.contains(&Kind::NodeClaim)
            || self.cluster.unreadable.keys().any(|(kind, _)| *kind == Kind::NodeClaim)
    }

    /// Whether the collector could mistake an instance or an instance profile for unused, or miss the pause.
    pub(crate) fn is_collection_in_doubt(&self) -> bool {
        let concerns = |object: &Arc<Unreadable>| {
            matches!(object.kind, Kind::NodeClaim | Kind::EC2NodeClass)
                || object.kind == Kind::Namespace && bears_on_all(object)
        };
        !self.unwatched.is_empty() || self.cluster.unreadable.values().any(concerns)
    }

    pub(crate) fn unreadable_gauges(&self, gauge: Gauges) {
        for kind in self.settings.features.kinds() {
            let count = self.cluster.unreadable.keys().filter(|(own, _)| *own == kind).count();
            gauge("joiner_unreadable_objects", &[("kind", kind.as_str())], count as f64);
        }
    }
}
