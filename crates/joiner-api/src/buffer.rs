//! The CapacityBuffer resource, which asks for spare room for pods that do not exist yet.
//!
//! Doc comments on its types become descriptions in the CRD that `crd` generates.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::admission::Problem;
use crate::schema::rules;
use crate::{Conditions, Meta, Quantities};

const ONE_REFERENCE: &str = "set podTemplateRef or scalableRef, not both";
const NEEDS_SIZE: &str = "with podTemplateRef, set replicas or limits";

/// Spare room for pods that do not exist yet.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CapacityBuffer {
    #[schemars(skip)]
    pub metadata: Meta,
    pub spec: BufferSpec,
    #[serde(default)]
    pub status: BufferStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[schemars(extend("x-kubernetes-validations" = rules(&[
    ("!(has(self.podTemplateRef) && has(self.scalableRef))", ONE_REFERENCE),
    ("!has(self.podTemplateRef) || has(self.replicas) || has(self.limits)", NEEDS_SIZE),
])))]
pub struct BufferSpec {
    /// Copied to the status.
    #[schemars(extend("x-default" = "buffer.x-k8s.io/active-capacity"))]
    pub provisioning_strategy: Option<String>,
    /// The PodTemplate that each unit of room is for.
    pub pod_template_ref: Option<LocalRef>,
    /// The Deployment, StatefulSet or ReplicaSet whose pods the room is for.
    pub scalable_ref: Option<ScalableRef>,
    /// How many units to keep room for.
    #[schemars(range(min = 0))]
    pub replicas: Option<i32>,
    /// Units as a percentage of the workload's replicas. With `replicas`, the larger number applies.
    #[schemars(range(min = 0))]
    pub percentage: Option<i32>,
    /// The most that the units may request together.
    pub limits: Quantities,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LocalRef {
    #[schemars(length(min = 1))]
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ScalableRef {
    pub api_group: Option<String>,
    #[schemars(length(min = 1))]
    pub kind: String,
    #[schemars(length(min = 1))]
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct BufferStatus {
    pub pod_template_ref: Option<LocalRef>,
    pub pod_template_generation: Option<i64>,
    /// How many units it comes to.
    pub replicas: Option<i32>,
    pub provisioning_strategy: Option<String>,
    pub conditions: Conditions,
}

impl BufferSpec {
    /// What its schema's rules refuse.
    pub fn problems(&self) -> Vec<Problem> {
        match (&self.pod_template_ref, &self.scalable_ref) {
            (Some(_), Some(_)) => vec![Problem::new("spec.scalableRef", ONE_REFERENCE)],
            (Some(_), None) if self.replicas.is_none() && self.limits.is_empty() => {
                vec![Problem::new("spec.replicas", NEEDS_SIZE)]
            }
            _ => Vec::new(),
        }
    }
}
