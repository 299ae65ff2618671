//! The drift hashes. They must equal Karpenter's bit for bit: a different value replaces every node.
//!
//! The record and field names in this file are hash input.

use serde_json::{Map, Value};

use crate::nodeclass::{BlockDevice, BlockDeviceMapping, ClassSpec, EnclaveOptions, KubeletConfiguration, MaxPods};
use crate::{Labels, NodePool, Quantity, Taint, Template, parse_duration};

/// Computes the 64-bit FNV-1 hash (not FNV-1a).
pub fn fnv(bytes: &[u8]) -> u64 {
    bytes.iter().fold(14_695_981_039_346_656_037, |hash, byte| hash.wrapping_mul(1_099_511_628_211) ^ u64::from(*byte))
}

fn word(value: u64) -> u64 {
    fnv(&value.to_le_bytes())
}

fn text(value: &str) -> u64 {
    fnv(value.as_bytes())
}

fn pair(first: u64, second: u64) -> u64 {
    fnv(&[first.to_le_bytes(), second.to_le_bytes()].concat())
}

fn list<T>(items: &Option<Vec<T>>, hash: impl Fn(&T) -> u64) -> Option<u64> {
    items.as_ref().map(|items| items.iter().fold(0, |sum, item| sum ^ hash(item)))
}

fn map(entries: &Option<Labels>, hash: impl Fn(&str) -> u64) -> Option<u64> {
    entries.as_ref().map(|entries| word(entries.iter().fold(0, |sum, (key, value)| sum ^ pair(text(key), hash(value)))))
}

fn record(name: &str, fields: &[(&str, Option<u64>)]) -> u64 {
    fields
        .iter()
        .fold(text(name), |hash, (field, value)| value.map_or(hash, |value| word(hash ^ pair(text(field), value))))
}

fn filled(value: &str) -> Option<u64> {
    (!value.is_empty()).then(|| text(value))
}

fn string(value: &Option<String>) -> Option<u64> {
    value.as_deref().map(text)
}

fn flag(value: Option<bool>) -> Option<u64> {
    value.map(|value| fnv(&[value.into()]))
}

fn int32(value: Option<i32>) -> Option<u64> {
    value.map(|value| fnv(&value.to_le_bytes()))
}

fn int64(value: Option<i64>) -> Option<u64> {
    value.map(|value| fnv(&value.to_le_bytes()))
}

fn nanos(duration: &str) -> Option<i64> {
    parse_duration(duration).map(|span| span.as_nanos() as i64)
}

fn duration(value: &str) -> u64 {
    record("Duration", &[("Duration", int64(nanos(value).filter(|nanos| *nanos != 0)))])
}

fn taint(taint: &Taint) -> u64 {
    let added = int64(taint.time_added.map(|time| time.0));
    record(
        "Taint",
        &[
            ("Key", filled(&taint.key)),
            ("Value", filled(&taint.value)),
            ("Effect", filled(taint.effect.as_str())),
            ("TimeAdded", added),
        ],
    )
}

impl Template {
    pub const HASH_VERSION: &str = "v3";

    /// The value of `karpenter.sh/nodepool-hash`, provided that [`Self::hash_is_portable`].
    pub fn drift_hash(&self) -> String {
        let meta = &self.metadata;
        let spec = &self.spec;
        let class = &self.spec.node_class_ref;
        let meta_fields = [("Labels", map(&meta.labels, text)), ("Annotations", map(&meta.annotations, text))];
        let meta = meta_fields.iter().any(|(_, value)| value.is_some()).then(|| record("ObjectMeta", &meta_fields));
        let class = [("Kind", filled(&class.kind)), ("Name", filled(&class.name)), ("Group", filled(&class.group))];
        let expiry = int64(nanos(spec.expire_after.as_deref().unwrap_or("720h")));
        let spec = record(
            "NodeClaimTemplateSpec",
            &[
                ("Taints", list(&spec.taints, taint)),
                ("StartupTaints", list(&spec.startup_taints, taint)),
                ("NodeClassRef", Some(record("NodeClassReference", &class))),
                ("TerminationGracePeriod", spec.termination_grace_period.as_deref().map(duration)),
                ("ExpireAfter", expiry.map(|expiry| record("NillableDuration", &[("Duration", Some(expiry))]))),
            ],
        );
        record("NodeClaimTemplate", &[("ObjectMeta", meta), ("Spec", Some(spec))]).to_string()
    }
}

impl NodePool {
    /// Whether Karpenter's hash of the template can be reproduced. That of a taint's `timeAdded` depends on its time
    /// zone, and that of an unknown field is not known either.
    pub fn hash_is_portable(&self) -> bool {
        let spec = &self.spec.template.spec;
        spec.taints().iter().chain(spec.startup_taints()).all(|taint| taint.time_added.is_none())
            && self.metadata.unknown_fields.iter().all(|field| !field.path.starts_with("spec.template"))
    }
}

/// The JSON as Go writes it, with sorted keys and with the characters of HTML escaped.
fn go_json(fields: &Map<String, Value>) -> String {
    let mut sorted = Value::Object(fields.clone());
    sorted.sort_all_objects();
    let escape = |text: String, letter: char| text.replace(letter, &format!("\\u{:04x}", u32::from(letter)));
    ['<', '>', '&', '\u{2028}', '\u{2029}'].into_iter().fold(sorted.to_string(), escape)
}

/// Version 5 has no place for expressions and other fields. They are added only where a class has them, so that an edit
/// of them drifts its nodes.
fn kubelet(configuration: &KubeletConfiguration) -> u64 {
    let kubelet = configuration.common();
    let mut others = configuration.others();
    if let Some(MaxPods::Expression(expression)) = &kubelet.max_pods {
        others.insert("maxPods".into(), expression.as_str().into());
    }
    record(
        "KubeletConfiguration",
        &[
            ("ClusterDNS", list(&kubelet.cluster_dns, |address| text(address))),
            ("MaxPods", int32(kubelet.max_pods_count())),
            ("PodsPerCore", int32(kubelet.pods_per_core)),
            ("SystemReserved", map(&kubelet.system_reserved, text)),
            ("KubeReserved", map(&kubelet.kube_reserved, text)),
            ("EvictionHard", map(&kubelet.eviction_hard, text)),
            ("EvictionSoft", map(&kubelet.eviction_soft, text)),
            ("EvictionSoftGracePeriod", map(&kubelet.eviction_soft_grace_period, duration)),
            ("EvictionMaxPodGracePeriod", int32(kubelet.eviction_max_pod_grace_period)),
            ("ImageGCHighThresholdPercent", int32(kubelet.image_gc_high_threshold_percent)),
            ("ImageGCLowThresholdPercent", int32(kubelet.image_gc_low_threshold_percent)),
            ("CPUCFSQuota", flag(kubelet.cpu_cfs_quota)),
            ("Others", (!others.is_empty()).then(|| text(&go_json(&others)))),
        ],
    )
}

fn volume(ebs: &BlockDevice) -> u64 {
    let canonical = |size: &str| Quantity::parse(size).unwrap_or_default().spelled(size.ends_with('i'));
    record(
        "BlockDevice",
        &[
            ("DeleteOnTermination", flag(ebs.delete_on_termination)),
            ("Encrypted", flag(ebs.encrypted)),
            ("IOPS", int64(ebs.iops)),
            ("KMSKeyID", string(&ebs.kms_key_id)),
            ("SnapshotID", string(&ebs.snapshot_id)),
            ("Throughput", int64(ebs.throughput)),
            ("VolumeInitializationRate", int32(ebs.volume_initialization_rate)),
            ("VolumeSize", string(&ebs.volume_size.as_deref().map(canonical))),
            ("VolumeType", string(&ebs.volume_type)),
        ],
    )
}

fn mapping(mapping: &BlockDeviceMapping) -> u64 {
    let root = flag(mapping.root_volume.then_some(true));
    let fields =
        [("DeviceName", string(&mapping.device_name)), ("EBS", mapping.ebs.as_ref().map(volume)), ("RootVolume", root)];
    record("BlockDeviceMapping", &fields)
}

impl ClassSpec {
    /// The version of Karpenter 1.14's hash.
    pub const HASH_VERSION: &str = "v5";
    /// The version of Karpenter 1.15's hash.
    pub const NEWER_HASH_VERSION: &str = "v6";

    /// The value of `karpenter.k8s.aws/ec2nodeclass-hash` at [`Self::HASH_VERSION`]. `ca_bundle` is the base64 text that
    /// nodes are given.
    pub fn drift_hash(&self, ca_bundle: &str) -> String {
        // Version 5 has no place for enclaves, so only turning them on changes it.
        let enclaves = self.enclave_options.as_ref().filter(|each| each.enabled);
        self.hash_with(self.kubelet.as_ref().map(kubelet), enclaves, ca_bundle).to_string()
    }

    /// The same at [`Self::NEWER_HASH_VERSION`], which takes the kubelet's settings as JSON, beside the spec.
    pub fn newer_drift_hash(&self, ca_bundle: &str) -> String {
        let fields = self.kubelet.as_ref().map(KubeletConfiguration::fields).filter(|fields| !fields.is_empty());
        (self.hash_with(None, self.enclave_options.as_ref(), ca_bundle) ^ text(&fields.map_or("null".into(), go_json)))
            .to_string()
    }

    fn hash_with(&self, kubelet: Option<u64>, enclaves: Option<&EnclaveOptions>, ca_bundle: &str) -> u64 {
        let index = |value: i32| int32((value != 0).then_some(value));
        let group = self
            .placement_group_selector
            .as_ref()
            .map(|group| record("PlacementGroupSelector", &[("Name", string(&group.name)), ("ID", string(&group.id))]));
        let interfaces = list(&self.network_interfaces, |each| {
            let fields = [
                ("NetworkCardIndex", index(each.network_card_index)),
                ("DeviceIndex", index(each.device_index)),
                ("InterfaceType", filled(&each.interface_type)),
            ];
            record("NetworkInterface", &fields)
        });
        let options = &self.metadata_options;
        let metadata = [
            ("HTTPEndpoint", Some(text(&options.http_endpoint))),
            ("HTTPProtocolIPv6", Some(text(&options.http_protocol_ipv6))),
            ("HTTPPutResponseHopLimit", int64(Some(options.http_put_response_hop_limit))),
            ("HTTPTokens", Some(text(&options.http_tokens))),
        ];
        let tracking = self.connection_tracking.as_ref().map(|timeouts| {
            let fields = [
                ("TCPEstablishedTimeout", int32(timeouts.tcp_established_timeout)),
                ("UDPStreamTimeout", int32(timeouts.udp_stream_timeout)),
                ("UDPTimeout", int32(timeouts.udp_timeout)),
            ];
            record("ConnectionTracking", &fields)
        });
        let cpu = self.cpu_options.as_ref();
        let cpu = cpu.map(|cpu| record("CPUOptions", &[("NestedVirtualization", string(&cpu.nested_virtualization))]));
        let enclaves =
            enclaves.map(|each| record("EnclaveOptions", &[("Enabled", flag(each.enabled.then_some(true)))]));
        let spec = record(
            "EC2NodeClassSpec",
            &[
                ("PlacementGroupSelector", group),
                ("AssociatePublicIPAddress", flag(self.associate_public_ip_address)),
                ("UserData", string(&self.user_data)),
                ("Role", self.role.as_deref().and_then(filled)),
                ("InstanceProfile", string(&self.instance_profile)),
                ("Tags", map(&self.tags, text)),
                ("Kubelet", kubelet),
                ("BlockDeviceMappings", list(&self.block_device_mappings, mapping)),
                ("InstanceStorePolicy", string(&self.instance_store_policy)),
                ("NetworkInterfaces", interfaces),
                ("DetailedMonitoring", flag(self.detailed_monitoring)),
                ("MetadataOptions", Some(record("MetadataOptions", &metadata))),
                ("EnclaveOptions", enclaves),
                ("ConnectionTracking", tracking),
                ("Context", string(&self.context)),
                ("CPUOptions", cpu),
            ],
        );
        spec ^ text(self.family().as_str()) ^ text(ca_bundle)
    }
}
