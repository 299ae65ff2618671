//! Decodes nodes, namespaces, storage and policy objects, with one function for each kind that `Decoder` dispatches.

use std::sync::Arc;

use joiner_api::{Meta, Operator, Quantities, Requirement, Taint};
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::terms::{WireNodeSelector, WireSelector, selector};
use super::{WireCondition, condition, or_default};
use crate::storage::{StorageClass, Volume, VolumeClaim};
use crate::{Attachment, DisruptionBudget, Key, LimitRange, Node, NodeRule, Object};

#[derive(Deserialize)]
pub(super) struct Wire<Spec, Status = IgnoredAny> {
    pub metadata: Meta,
    #[serde(default)]
    pub spec: Spec,
    #[serde(default)]
    pub status: Status,
}

pub(super) type Decoded<E> = Result<(Key, Object), E>;

pub(super) fn node<'de, D: Deserializer<'de>>(source: D) -> Decoded<D::Error> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Spec {
        #[serde(rename = "providerID")]
        provider_id: String,
        taints: Vec<Taint>,
        unschedulable: bool,
    }
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Status {
        capacity: Quantities,
        allocatable: Quantities,
        conditions: Vec<WireCondition>,
    }
    let Wire::<Spec, Status> { metadata, spec, status } = Wire::deserialize(source)?;
    let mut conditions = joiner_api::Conditions::default();
    for each in &status.conditions {
        let known = [joiner_api::Status::True, joiner_api::Status::False]
            .into_iter()
            .find(|known| known.as_str() == each.status);
        let since = each.since.unwrap_or(metadata.created());
        conditions.set(&metadata, since, &each.kind, known.unwrap_or(joiner_api::Status::Unknown), &each.reason, "");
    }
    let node = Node {
        conditions,
        metadata,
        provider_id: spec.provider_id,
        taints: spec.taints,
        cordoned: spec.unschedulable,
        capacity: (&status.capacity).into(),
        allocatable: (&status.allocatable).into(),
        ready: condition(&status.conditions, "Ready").is_some_and(|ready| ready.status == "True"),
    };
    Ok(((&node.metadata).into(), Object::Node(Arc::new(node))))
}

pub(super) fn namespace<'de, D: Deserializer<'de>>(source: D) -> Decoded<D::Error> {
    let Wire::<IgnoredAny> { mut metadata, .. } = Wire::deserialize(source)?;
    metadata.labels.insert("kubernetes.io/metadata.name".into(), metadata.name.clone());
    Ok(((&metadata).into(), Object::Namespace(Arc::new(metadata))))
}

pub(super) fn limit_range<'de, D: Deserializer<'de>>(source: D) -> Decoded<D::Error> {
    #[derive(Default, Deserialize)]
    struct Spec {
        #[serde(default, deserialize_with = "or_default")]
        limits: Vec<Limit>,
    }
    #[derive(Default, Deserialize)]
    #[serde(rename_all = "camelCase", default)]
    struct Limit {
        r#type: String,
        default_request: Quantities,
        default: Quantities,
        max: Quantities,
        min: Quantities,
    }
    let wire = Wire::<Spec>::deserialize(source)?;
    // Later maps win, in the order in which the API server derives a missing defaultRequest.
    let containers = wire.spec.limits.into_iter().filter(|limit| limit.r#type == "Container");
    let default_requests =
        containers.flat_map(|limit| [limit.min, limit.max, limit.default, limit.default_request]).flatten().collect();
    Ok(((&wire.metadata).into(), Object::LimitRange(Arc::new(LimitRange { default_requests }))))
}

pub(super) fn budget<'de, D: Deserializer<'de>>(source: D) -> Decoded<D::Error> {
    #[derive(Default, Deserialize)]
    #[serde(rename_all = "camelCase", default)]
    struct Spec {
        selector: Option<WireSelector>,
        max_unavailable: Value,
        min_available: Value,
        unhealthy_pod_eviction_policy: String,
    }
    #[derive(Default, Deserialize)]
    #[serde(rename_all = "camelCase", default)]
    struct Status {
        disruptions_allowed: i32,
    }
    let Wire::<Spec, Status> { metadata, spec, status } = Wire::deserialize(source)?;
    let budget = DisruptionBudget {
        never_allows: spec.max_unavailable == 0 || spec.max_unavailable == "0%" || spec.min_available == "100%",
        selector: selector(spec.selector),
        allowed: status.disruptions_allowed,
        evicts_unready: spec.unhealthy_pod_eviction_policy == "AlwaysAllow",
    };
    Ok(((&metadata).into(), Object::Budget(budget)))
}

pub(super) fn volume_claim<'de, D: Deserializer<'de>>(source: D) -> Decoded<D::Error> {
    #[derive(Default, Deserialize)]
    #[serde(rename_all = "camelCase", default)]
    struct Spec {
        volume_name: String,
        storage_class_name: Option<String>,
        access_modes: Vec<String>,
    }
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Status {
        phase: String,
    }
    let Wire::<Spec, Status> { metadata, spec, status } = Wire::deserialize(source)?;
    let claim = VolumeClaim {
        volume: spec.volume_name,
        class: metadata
            .annotation("volume.beta.kubernetes.io/storage-class")
            .map(Into::into)
            .or(spec.storage_class_name),
        bound: metadata.annotation("pv.kubernetes.io/bind-completed").is_some(),
        unusable: metadata.is_deleting() || status.phase == "Lost",
        single_pod: spec.access_modes.iter().any(|mode| mode == "ReadWriteOncePod"),
    };
    Ok(((&metadata).into(), Object::VolumeClaim(claim)))
}

pub(super) fn volume<'de, D: Deserializer<'de>>(source: D) -> Decoded<D::Error> {
    #[derive(Default, Deserialize)]
    #[serde(rename_all = "camelCase", default)]
    struct Spec {
        node_affinity: Affinity,
        #[serde(flatten)]
        source: joiner_api::csi::VolumeSource,
    }
    #[derive(Default, Deserialize)]
    struct Affinity {
        required: Option<WireNodeSelector>,
    }
    let Wire::<Spec> { metadata, spec, .. } = Wire::deserialize(source)?;
    let volume = Volume {
        nodes: spec.node_affinity.required.map(NodeRule::from),
        driver: spec.source.driver(),
        deleting: metadata.is_deleting(),
    };
    Ok(((&metadata).into(), Object::Volume(volume)))
}

pub(super) fn storage_class<'de, D: Deserializer<'de>>(source: D) -> Decoded<D::Error> {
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
    let class = StorageClass {
        nodes: (!terms.is_empty()).then_some(NodeRule { terms }),
        driver: joiner_api::csi::driver_of_provisioner(wire.provisioner),
        waits_for_pod: wire.volume_binding_mode == "WaitForFirstConsumer",
        is_default: wire.metadata.annotation("storageclass.kubernetes.io/is-default-class") == Some("true"),
    };
    Ok(((&wire.metadata).into(), Object::StorageClass(class)))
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
