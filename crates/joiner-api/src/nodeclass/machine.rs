//! Settings of the instance itself.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::schema::rules;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BlockDeviceMapping {
    pub device_name: Option<String>,
    pub ebs: Option<BlockDevice>,
    /// Marks the volume that holds pod storage.
    #[serde(default)]
    pub root_volume: bool,
}

/// An EBS volume, created with the instance.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules(&[
    ("has(self.volumeSize) || has(self.snapshotID)", "set volumeSize or snapshotID"),
    (
        "has(self.snapshotID) && size(self.snapshotID) > 0 || !has(self.volumeInitializationRate)",
        "volumeInitializationRate needs a snapshotID",
    ),
])))]
pub struct BlockDevice {
    pub delete_on_termination: Option<bool>,
    pub encrypted: Option<bool>,
    pub iops: Option<i64>,
    #[serde(rename = "kmsKeyID")]
    pub kms_key_id: Option<String>,
    #[serde(rename = "snapshotID")]
    pub snapshot_id: Option<String>,
    /// In MiB a second.
    pub throughput: Option<i64>,
    /// How fast the snapshot is copied in, in MiB a second.
    #[schemars(range(min = 100, max = 300))]
    pub volume_initialization_rate: Option<i32>,
    /// A whole number of Gi, G, Ti or T.
    #[schemars(regex(pattern = VOLUME_SIZE))]
    pub volume_size: Option<String>,
    #[schemars(extend("enum" = ["standard", "io1", "io2", "gp2", "sc1", "st1", "gp3"]))]
    pub volume_type: Option<String>,
}

// The gaps (18Ti, 19Ti, 28Ti...) and the bare unit match Karpenter's CRD, so that either CRD holds the other's objects.
pub(crate) const VOLUME_SIZE: &str = concat!(
    r"^(([1-9]\d{0,3}|[1-4]\d{4}|5[0-8]\d{3}|59000)Gi|([1-9]\d{0,3}|[1-5]\d{4}|6[0-3]\d{3}|64000)G",
    r"|([1-9]|[1-5][0-7]|58)?Ti|([1-9]|[1-5]\d|6[0-4])?T)$"
);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NetworkInterface {
    #[schemars(range(min = 0))]
    pub network_card_index: i32,
    #[schemars(range(min = 0))]
    pub device_index: i32,
    #[schemars(extend("enum" = ["interface", "efa-only"]))]
    pub interface_type: String,
}

impl NetworkInterface {
    pub fn is_efa_only(&self) -> bool {
        self.interface_type == "efa-only"
    }
}

pub(super) fn interface_rules() -> Value {
    rules(&[
        (
            "size(self) == 0 || self.exists(n, n.interfaceType == 'interface' && n.networkCardIndex + n.deviceIndex == 0)",
            "list the primary interface: card 0, device 0, type interface",
        ),
        (
            "self.all(n, self.exists_one(m, m.networkCardIndex == n.networkCardIndex && m.deviceIndex == n.deviceIndex))",
            "two interfaces cannot share a card and a device index",
        ),
        (
            "self.all(n, n.interfaceType == 'interface' \
             || self.exists_one(m, m.networkCardIndex == n.networkCardIndex && m.interfaceType == 'efa-only'))",
            "a card takes at most one efa-only interface",
        ),
    ])
}

/// Access to the instance metadata service.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct MetadataOptions {
    #[schemars(extend("enum" = ["enabled", "disabled"], "x-default" = "enabled"))]
    pub http_endpoint: String,
    #[serde(rename = "httpProtocolIPv6")]
    #[schemars(extend("enum" = ["enabled", "disabled"], "x-default" = "disabled"))]
    pub http_protocol_ipv6: String,
    /// At 1, only pods on the host network reach the service.
    #[schemars(range(min = 1, max = 64), extend("x-default" = 1))]
    pub http_put_response_hop_limit: i64,
    #[schemars(extend("enum" = ["required", "optional"], "x-default" = "required"))]
    pub http_tokens: String,
}

impl Default for MetadataOptions {
    fn default() -> Self {
        Self {
            http_endpoint: "enabled".into(),
            http_protocol_ipv6: "disabled".into(),
            http_put_response_hop_limit: 1,
            http_tokens: "required".into(),
        }
    }
}

/// Idle timeouts of tracked connections, in seconds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules(&[
    ("has(self.udpTimeout) || has(self.udpStreamTimeout) || has(self.tcpEstablishedTimeout)", "set at least one timeout"),
])))]
pub struct ConnectionTracking {
    #[schemars(range(min = 60, max = 432_000))]
    pub tcp_established_timeout: Option<i32>,
    #[schemars(range(min = 60, max = 180))]
    pub udp_stream_timeout: Option<i32>,
    #[schemars(range(min = 30, max = 60))]
    pub udp_timeout: Option<i32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CpuOptions {
    #[schemars(extend("enum" = ["enabled", "disabled"]))]
    pub nested_virtualization: Option<String>,
}

/// AWS Nitro Enclaves.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EnclaveOptions {
    /// Whether instances can run enclaves. Only the instance types that support them are then launched.
    pub enabled: bool,
}
