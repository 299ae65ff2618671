//! Converts between the engine's node classes, which it cannot read, and EC2NodeClasses. `provider` does so for each
//! call.

use joiner_api::nodeclass::ClassStatus;
use joiner_api::{Ec2NodeClass, Labels, NodeClass, NodeClassStatus, Taint};
use joiner_engine::cloud;
use joiner_model::{OfferingKey, Resources};
use serde_json::{Map, Value, json};

use crate::api::AwsResult;
use crate::errors::invalid;

/// The engine's [`cloud::LaunchSpec`], with its class decoded.
#[derive(Clone, Debug)]
pub(crate) struct LaunchSpec {
    /// Its status is the latest, and lists only the subnets to use, the best first.
    pub class: Ec2NodeClass,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    pub machines: Vec<OfferingKey>,
    pub is_ranked: bool,
    pub devices: Resources,
    pub min_values_relaxed: bool,
}

impl LaunchSpec {
    pub(crate) fn read(spec: cloud::LaunchSpec) -> AwsResult<Self> {
        let status = NodeClassStatus { resolved: spec.status.as_ref().clone(), ..NodeClassStatus::default() };
        let mut class = ec2_class(&NodeClass { status, ..spec.class.as_ref().clone() })?;
        let listed = &class.status.subnets;
        class.status.subnets =
            spec.subnets.iter().filter_map(|id| listed.iter().find(|subnet| subnet.id == *id)).cloned().collect();
        Ok(Self {
            class,
            labels: spec.labels,
            taints: spec.taints,
            machines: spec.machines,
            is_ranked: spec.is_ranked,
            devices: spec.devices,
            min_values_relaxed: spec.min_values_relaxed,
        })
    }
}

pub(crate) fn ec2_class(class: &NodeClass) -> AwsResult<Ec2NodeClass> {
    class.to_typed().map_err(|error| invalid("EC2NodeClass", error.to_string()))
}

/// The fields of the status, but for its conditions, which the engine keeps.
pub(crate) fn status_fields(status: &ClassStatus) -> Map<String, Value> {
    let Value::Object(mut fields) = json!(status) else { return Map::new() };
    fields.remove("conditions");
    fields
}
