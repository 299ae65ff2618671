//! Decodes nodes, namespaces and policy objects, with one function for each kind that `Decoder` dispatches.

use std::sync::Arc;

use joiner_api::{Meta, Quantities, Taint};
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};

use super::terms::{WireSelector, selector};
use super::{WireCondition, condition, or_default};
use crate::{BudgetCounts, DisruptionBudget, Key, LimitRange, Node, Object, PodCount};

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
    #[serde(rename_all = "camelCase", default)]
    struct Status {
        capacity: Quantities,
        allocatable: Quantities,
        conditions: Vec<WireCondition>,
        node_info: NodeInfo,
    }
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct NodeInfo {
        #[serde(rename = "bootID")]
        boot_id: String,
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
        boot_id: status.node_info.boot_id,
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
        max_unavailable: Option<PodCount>,
        min_available: Option<PodCount>,
        unhealthy_pod_eviction_policy: String,
    }
    #[derive(Default, Deserialize)]
    #[serde(rename_all = "camelCase", default)]
    struct Status {
        /// The API server leaves this out until the controller has counted once.
        #[serde(default)]
        observed_generation: i64,
        #[serde(flatten)]
        counts: BudgetCounts,
    }
    let Wire::<Spec, Status> { metadata, spec, status } = Wire::deserialize(source)?;
    let budget = DisruptionBudget {
        selector: selector(spec.selector),
        min_available: spec.min_available,
        max_unavailable: spec.max_unavailable,
        evicts_unready: spec.unhealthy_pod_eviction_policy == "AlwaysAllow",
        counts: status.counts,
        is_stale: status.observed_generation < metadata.generation,
    };
    Ok(((&metadata).into(), Object::Budget(Box::new(budget))))
}
