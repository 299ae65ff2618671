//! Decodes claims, volumes and the other objects of storage, with one function for each kind that `Decoder` dispatches.

use joiner_api::{Meta, Operator, Quantities, Quantity, Requirement, keys};
use serde::{Deserialize, Deserializer};

use super::or_default;
use super::others::{Decoded, Wire};
use super::terms::{WireNodeSelector, WireSelector, selector};
use crate::{
    Attachment, Key, NodeRule, Object, Selector, StorageCapacity, StorageClass, Volume, VolumeClaim, VolumeRequest,
};

const CLASS_ANNOTATION: &str = "volume.beta.kubernetes.io/storage-class";

fn bytes(amounts: &Quantities) -> i64 {
    amounts.get("storage").map_or(0, |amount| amount.units())
}

/// A PersistentVolumeClaim, or the template of one.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct WireClaim {
    metadata: Meta,
    spec: ClaimSpec,
    status: ClaimStatus,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct ClaimSpec {
    volume_name: String,
    storage_class_name: Option<String>,
    access_modes: Vec<String>,
    volume_mode: String,
    selector: Option<WireSelector>,
    resources: super::requests::Requirements,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ClaimStatus {
    phase: String,
}

impl From<WireClaim> for VolumeClaim {
    fn from(WireClaim { metadata, spec, status }: WireClaim) -> Self {
        let request = VolumeRequest {
            class: metadata.annotation(CLASS_ANNOTATION).map(Into::into).or(spec.storage_class_name),
            bytes: bytes(&spec.resources.requests),
            access_modes: spec.access_modes,
            is_block: spec.volume_mode == "Block",
            selector: spec.selector.map(|wire| selector(Some(wire))),
        };
        Self {
            request,
            volume: spec.volume_name,
            is_bound: metadata.annotation("pv.kubernetes.io/bind-completed").is_some(),
            is_unusable: metadata.is_deleting() || status.phase == "Lost",
            selected_node: metadata.annotation("volume.kubernetes.io/selected-node").map(Into::into),
        }
    }
}

pub(super) fn claim<'de, D: Deserializer<'de>>(source: D) -> Decoded<D::Error> {
    let wire = WireClaim::deserialize(source)?;
    Ok(((&wire.metadata).into(), Object::VolumeClaim(Box::new(wire.into()))))
}

pub(super) fn volume<'de, D: Deserializer<'de>>(source: D) -> Decoded<D::Error> {
    #[derive(Default, Deserialize)]
    #[serde(rename_all = "camelCase", default)]
    struct Spec {
        node_affinity: Affinity,
        storage_class_name: String,
        capacity: Quantities,
        access_modes: Vec<String>,
        volume_mode: String,
        claim_ref: Option<ClaimRef>,
        #[serde(flatten)]
        source: joiner_api::csi::VolumeSource,
    }
    #[derive(Default, Deserialize)]
    struct Affinity {
        required: Option<WireNodeSelector>,
    }
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct ClaimRef {
        namespace: String,
        name: String,
    }
    let Wire::<Spec> { metadata, spec, .. } = Wire::deserialize(source)?;
    let key = Key::from(&metadata);
    let volume = Volume {
        nodes: spec.node_affinity.required.map(NodeRule::from).or_else(|| zones_by_label(&metadata)),
        driver: spec.source.driver(),
        class: metadata.annotation(CLASS_ANNOTATION).map_or(spec.storage_class_name, Into::into),
        bytes: bytes(&spec.capacity),
        access_modes: spec.access_modes,
        is_block: spec.volume_mode == "Block",
        claim: spec.claim_ref.map(|claim| Key::new(&claim.namespace, &claim.name)),
        is_deleting: metadata.is_deleting(),
        labels: metadata.labels,
    };
    Ok((key, Object::Volume(Box::new(volume))))
}

/// An old volume has its zones in a label, which kube-scheduler's VolumeZone plugin still enforces.
fn zones_by_label(meta: &Meta) -> Option<NodeRule> {
    let zones = meta.label(keys::ZONE).or(meta.label("failure-domain.beta.kubernetes.io/zone"))?;
    Some(NodeRule { terms: vec![vec![Requirement::new(keys::ZONE, Operator::In, zones.split("__"))]] })
}

pub(super) fn class<'de, D: Deserializer<'de>>(source: D) -> Decoded<D::Error> {
    #[derive(Default, Deserialize)]
    #[serde(rename_all = "camelCase", default)]
    struct Class {
        metadata: Meta,
        provisioner: String,
        volume_binding_mode: String,
        allowed_topologies: Vec<Term>,
    }
    #[derive(Default, Deserialize)]
    #[serde(rename_all = "camelCase", default)]
    struct Term {
        match_label_expressions: Vec<Expression>,
    }
    #[derive(Deserialize)]
    struct Expression {
        key: String,
        values: Vec<String>,
    }
    let wire = Class::deserialize(source)?;
    let test = |each: Expression| Requirement::new(&each.key, Operator::In, each.values).canonical();
    let terms: Vec<Vec<Requirement>> = wire
        .allowed_topologies
        .into_iter()
        .map(|term| term.match_label_expressions.into_iter().map(test).collect())
        .collect();
    let default_marks =
        ["storageclass.kubernetes.io/is-default-class", "storageclass.beta.kubernetes.io/is-default-class"];
    let class = StorageClass {
        nodes: (!terms.is_empty()).then_some(NodeRule { terms }),
        driver: joiner_api::csi::driver_of_provisioner(wire.provisioner),
        waits_for_pod: wire.volume_binding_mode == "WaitForFirstConsumer",
        is_default: default_marks.iter().any(|key| wire.metadata.annotation(key) == Some("true")),
        created: wire.metadata.created(),
    };
    Ok(((&wire.metadata).into(), Object::StorageClass(class)))
}

pub(super) fn driver<'de, D: Deserializer<'de>>(source: D) -> Decoded<D::Error> {
    #[derive(Default, Deserialize)]
    #[serde(rename_all = "camelCase", default)]
    struct Spec {
        storage_capacity: bool,
    }
    let Wire::<Spec> { metadata, spec, .. } = Wire::deserialize(source)?;
    Ok(((&metadata).into(), Object::StorageDriver { publishes_capacity: spec.storage_capacity }))
}

pub(super) fn capacity<'de, D: Deserializer<'de>>(source: D) -> Decoded<D::Error> {
    #[derive(Default, Deserialize)]
    #[serde(rename_all = "camelCase", default)]
    struct Capacity {
        metadata: Meta,
        storage_class_name: String,
        node_topology: Option<WireSelector>,
        capacity: Option<Quantity>,
        maximum_volume_size: Option<Quantity>,
    }
    let wire = Capacity::deserialize(source)?;
    let tests = selector(wire.node_topology).0;
    let capacity = StorageCapacity {
        class: wire.storage_class_name,
        nodes: Selector(tests.map(|tests| tests.into_iter().map(Requirement::canonical).collect())),
        bytes: wire.maximum_volume_size.or(wire.capacity).map_or(0, |amount| amount.units()),
    };
    Ok(((&wire.metadata).into(), Object::StorageCapacity(capacity)))
}

pub(super) fn attach_limits<'de, D: Deserializer<'de>>(source: D) -> Decoded<D::Error> {
    #[derive(Default, Deserialize)]
    struct Spec {
        #[serde(default, deserialize_with = "or_default")]
        drivers: Vec<Driver>,
    }
    #[derive(Deserialize)]
    struct Driver {
        name: String,
        allocatable: Option<Allocatable>,
    }
    #[derive(Deserialize)]
    struct Allocatable {
        count: Option<i64>,
    }
    let wire = Wire::<Spec>::deserialize(source)?;
    let limits = wire.spec.drivers.into_iter().filter_map(|driver| Some((driver.name, driver.allocatable?.count?)));
    Ok(((&wire.metadata).into(), Object::AttachLimits(limits.collect())))
}

pub(super) fn attachment<'de, D: Deserializer<'de>>(source: D) -> Decoded<D::Error> {
    #[derive(Default, Deserialize)]
    #[serde(rename_all = "camelCase", default)]
    struct Spec {
        node_name: String,
        source: Source,
    }
    #[derive(Default, Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Source {
        persistent_volume_name: Option<String>,
    }
    let Wire::<Spec> { metadata, spec, .. } = Wire::deserialize(source)?;
    Ok((
        (&metadata).into(),
        Object::Attachment(Attachment { node: spec.node_name, volume: spec.source.persistent_volume_name }),
    ))
}
