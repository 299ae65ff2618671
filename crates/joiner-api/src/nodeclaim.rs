//! The NodeClaim resource, which records one node from its launch to its termination.
//!
//! Doc comments on its types become descriptions in the CRD that `crd` generates.

use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::schema::{self, not_empty, rules};
use crate::{Conditions, Meta, ProviderInfo, Quantities, Requirement, Taint, Time, keys, parse_duration};

/// A request for one machine, and the record of that machine until it is gone.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodeClaim {
    #[schemars(skip)]
    pub metadata: Meta,
    pub spec: ClaimSpec,
    #[serde(default)]
    pub status: ClaimStatus,
}

/// What the machine must be like. It cannot be edited.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules(&[("self == oldSelf", "a NodeClaim's spec cannot change")])))]
pub struct ClaimSpec {
    /// Tests that the node's labels must all pass.
    #[schemars(length(max = 100))]
    #[schemars(extend("x-kubernetes-list-type" = "atomic", "x-kubernetes-validations" = schema::requirement_rules()))]
    pub requirements: Arc<Vec<Requirement>>,
    pub node_class_ref: ClassRef,
    /// Taints that the node keeps.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "atomic"))]
    pub taints: Vec<Taint>,
    /// Taints that an agent on the node lifts once it is ready.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "atomic"))]
    pub startup_taints: Vec<Taint>,
    /// The longest a drain may take before the remaining pods are deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = schema::DURATION))]
    pub termination_grace_period: Option<String>,
    /// The age at which the node is removed, or Never.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = schema::DURATION_OR_NEVER), extend("x-default" = "720h"))]
    pub expire_after: Option<String>,
    #[serde(default)]
    pub resources: ClaimResources,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClaimResources {
    /// The least that the node must have allocatable.
    #[serde(default)]
    pub requests: Quantities,
}

/// The node class that says how to launch the machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClassRef {
    #[schemars(regex(pattern = "^[^/]*$"), extend("x-kubernetes-validations" = not_empty()))]
    pub group: String,
    #[schemars(extend("x-kubernetes-validations" = not_empty()))]
    pub kind: String,
    #[schemars(extend("x-kubernetes-validations" = not_empty()))]
    pub name: String,
}

/// What became of the request.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct ClaimStatus {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub node_name: String,
    /// The machine's identity in the cloud, as in the Node's spec.
    #[serde(rename = "providerID", skip_serializing_if = "String::is_empty")]
    pub provider_id: String,
    #[serde(rename = "imageID", skip_serializing_if = "String::is_empty")]
    pub image_id: String,
    /// The capacity expected at launch.
    #[serde(skip_serializing_if = "Quantities::is_empty")]
    pub capacity: Quantities,
    /// The room for pods expected at launch.
    #[serde(skip_serializing_if = "Quantities::is_empty")]
    pub allocatable: Quantities,
    /// When a pod last came to the node or left it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_pod_event_time: Option<Time>,
    pub conditions: Conditions,
}

impl ClassRef {
    /// Objects that refer to any other kind of class belong to another controller.
    pub fn is_managed(&self, provider: &ProviderInfo) -> bool {
        self.group == provider.class.group() && self.kind == provider.class.kind
    }
}

impl NodeClaim {
    /// The NodePool's name; empty for a standalone claim.
    pub fn pool(&self) -> &str {
        self.metadata.label(keys::POOL).unwrap_or_default()
    }

    pub fn is_launched(&self) -> bool {
        !self.status.provider_id.is_empty()
    }

    pub fn is_registered(&self) -> bool {
        self.status.conditions.is_true("Registered")
    }

    pub fn is_initialized(&self) -> bool {
        self.status.conditions.is_true("Initialized")
    }

    pub fn termination_grace_period(&self) -> Option<Duration> {
        parse_duration(self.spec.termination_grace_period.as_deref()?)
    }
}
