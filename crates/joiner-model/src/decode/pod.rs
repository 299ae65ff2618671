//! Decodes pods and pod templates. It leaves requests to `requests`, and affinity and spreads to `terms`.

use joiner_api::{Labels, Meta, Quantities, Time, keys};
use serde::Deserialize;

use super::requests::{PodResources, Requirements, Role};
use super::storage::WireClaim;
use super::terms::{WireNodeAffinity, WirePodAffinity, WireSpread};
use super::{Decoder, Shared, WireCondition, condition};
use crate::{
    ClaimRef, EphemeralVolume, HostPort, Key, LimitRange, Owner, Phase, Pod, PodMetricsInfo, PodTemplate, Release,
    Resources, SchedulingSpec, Surge, Toleration,
};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct WirePod {
    metadata: Meta,
    spec: WireSpec,
    status: WireStatus,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct WireSpec {
    node_name: String,
    containers: Vec<WireContainer>,
    init_containers: Vec<WireContainer>,
    resources: Requirements,
    overhead: Quantities,
    priority: i32,
    priority_class_name: String,
    preemption_policy: Option<String>,
    node_selector: Labels,
    affinity: WireAffinity,
    tolerations: Vec<Toleration>,
    topology_spread_constraints: Vec<WireSpread>,
    volumes: Vec<WireVolume>,
    resource_claims: Vec<WireDeviceClaim>,
    host_network: bool,
    termination_grace_period_seconds: Option<i64>,
    os: Option<WireOs>,
}

#[derive(Deserialize)]
struct WireOs {
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct WireAffinity {
    node_affinity: WireNodeAffinity,
    pod_affinity: WirePodAffinity,
    pod_anti_affinity: WirePodAffinity,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct WireContainer {
    name: String,
    resources: Requirements,
    ports: Vec<WirePort>,
    restart_policy: String,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct WirePort {
    container_port: i32,
    host_port: i32,
    #[serde(rename = "hostIP")]
    host_ip: String,
    protocol: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct WireVolume {
    name: String,
    persistent_volume_claim: Option<WireClaimSource>,
    ephemeral: Option<WireEphemeral>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WireEphemeral {
    /// Older snapshots leave it out.
    volume_claim_template: Option<WireClaim>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WireClaimSource {
    claim_name: String,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct WireDeviceClaim {
    name: String,
    resource_claim_name: Option<String>,
    resource_claim_template_name: String,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct WireStatus {
    phase: String,
    resource_claim_statuses: Vec<WireDeviceClaim>,
    nominated_node_name: String,
    start_time: Option<Time>,
    conditions: Vec<WireCondition>,
    container_statuses: Vec<WireContainerStatus>,
    init_container_statuses: Vec<WireContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct WireContainerStatus {
    name: String,
    resources: Option<Requirements>,
    allocated_resources: Quantities,
    restart_count: u32,
}

impl WireStatus {
    fn phase(&self) -> Phase {
        match self.phase.as_str() {
            "Running" => Phase::Running,
            "Succeeded" | "Failed" => Phase::Finished,
            _ if condition(&self.conditions, "PodScheduled").is_some_and(|each| each.reason == "Unschedulable") => {
                Phase::Unschedulable
            }
            _ => Phase::Pending,
        }
    }

    fn restarts(&self) -> u16 {
        let containers = self.container_statuses.iter().chain(&self.init_container_statuses);
        let most = containers.map(|each| each.restart_count).max().unwrap_or(0);
        u16::try_from(most).unwrap_or(u16::MAX)
    }

    /// Resolves one of the pod's resource claims. Returns `None` if the status says that the pod needs no such claim.
    fn device_claim(&self, wanted: WireDeviceClaim) -> Option<ClaimRef> {
        match self.resource_claim_statuses.iter().find(|made| made.name == wanted.name) {
            Some(made) => made.resource_claim_name.clone().map(ClaimRef::Named),
            None => Some(
                wanted
                    .resource_claim_name
                    .map_or(ClaimRef::FromTemplate(wanted.resource_claim_template_name), ClaimRef::Named),
            ),
        }
    }

    /// During a resize a container holds the most of what it wants, has and was granted.
    fn resized(&self, container: &str, mut wanted: Quantities) -> Quantities {
        let found =
            self.container_statuses.iter().chain(&self.init_container_statuses).find(|each| each.name == container);
        let Some((granted, actual)) =
            found.and_then(|each| Some((&each.allocated_resources, each.resources.as_ref()?)))
        else {
            return wanted;
        };
        if condition(&self.conditions, "PodResizePending").is_some_and(|each| each.reason == "Infeasible") {
            wanted.clear();
        }
        for (name, amount) in actual.requests.iter().chain(granted) {
            let held = wanted.entry(name.clone()).or_default();
            *held = (*held).max(*amount);
        }
        wanted
    }
}

impl WirePod {
    /// The containers' requests, and the host ports of those that keep running.
    fn containers(&self) -> (PodResources, Vec<HostPort>) {
        let spec = &self.spec;
        let mut resources =
            PodResources { pod_level: spec.resources.clone(), overhead: spec.overhead.clone(), containers: Vec::new() };
        let mut ports = Vec::new();
        let init = spec
            .init_containers
            .iter()
            .map(|each| (if each.restart_policy == "Always" { Role::Sidecar } else { Role::Init }, each));
        for (role, container) in init.chain(spec.containers.iter().map(|each| (Role::Main, each))) {
            resources
                .containers
                .push((role, self.status.resized(&container.name, container.resources.clone().effective())));
            for wire in container.ports.iter().filter(|_| role != Role::Init) {
                let port = if spec.host_network && wire.host_port == 0 { wire.container_port } else { wire.host_port };
                let ip = if ["0.0.0.0", "::"].contains(&wire.host_ip.as_str()) {
                    String::new()
                } else {
                    wire.host_ip.clone()
                };
                if port > 0 {
                    ports.push(HostPort { port, ip, protocol: wire.protocol.clone().unwrap_or("TCP".into()) });
                }
            }
        }
        (resources, ports)
    }

    fn metrics_info(&self) -> PodMetricsInfo {
        let meta = &self.metadata;
        let mut limits = Resources::default();
        let sidecars = self.spec.init_containers.iter().filter(|each| each.restart_policy == "Always");
        for each in self.spec.containers.iter().chain(sidecars) {
            limits += &Resources::from(&each.resources.limits);
        }
        let owner = meta.owner_references.first();
        let owner_path =
            owner.map(|owner| crate::pod::owner_path(&owner.api_version, &meta.namespace, &owner.kind, &owner.name));
        PodMetricsInfo { limits, owner_path: owner_path.unwrap_or_default(), phase: self.status.phase.clone() }
    }

    pub fn into_model<'a>(self, decoder: &mut Decoder, ranges: impl Iterator<Item = &'a LimitRange>) -> Pod {
        let (resources, ports) = self.containers();
        let metrics_info = decoder.metrics_info.share(self.metrics_info());
        let WirePod { metadata: mut meta, spec, status } = self;
        let (nodes, preferred_nodes) = spec.affinity.node_affinity.into_model(&spec.node_selector);
        let shared = SchedulingSpec {
            namespace: meta.namespace.clone(),
            requests: resources.with_defaults(ranges).total(),
            priority: spec.priority,
            never_preempts: spec.preemption_policy.as_deref() == Some("Never"),
            nodes,
            preferred_nodes,
            tolerations: spec.tolerations,
            ports,
            spreads: spec.topology_spread_constraints.into_iter().map(|each| each.into_model(&meta.labels)).collect(),
            affinity: spec.affinity.pod_affinity.into_model(&meta.namespace, &meta.labels),
            anti_affinity: spec.affinity.pod_anti_affinity.into_model(&meta.namespace, &meta.labels),
            critical: ["system-cluster-critical", "system-node-critical"].contains(&spec.priority_class_name.as_str()),
            grace_seconds: spec.termination_grace_period_seconds.unwrap_or(30),
            os: spec.os.map(|os| os.name),
            provisioning_request: consumed_request(&meta),
        };
        let mut volumes: Vec<String> = Vec::new();
        let mut ephemeral_volumes = Vec::new();
        for WireVolume { name, persistent_volume_claim, ephemeral } in spec.volumes {
            volumes.extend(persistent_volume_claim.map(|source| source.claim_name));
            if let Some(WireEphemeral { volume_claim_template }) = ephemeral {
                volumes.push(format!("{}-{name}", meta.name));
                ephemeral_volumes
                    .extend(volume_claim_template.map(|wire| EphemeralVolume { name, template: wire.into() }));
            }
        }
        volumes.sort();
        volumes.dedup();
        let owner = owner(&meta, &mut decoder.names);
        let mut named = |name: String| (!name.is_empty()).then(|| decoder.names.share(name));
        Pod {
            key: Key::from(&meta),
            created: meta.created(),
            owner,
            spec: decoder.specs.share(shared),
            volumes,
            ephemeral_volumes: ephemeral_volumes.into(),
            device_claims: spec.resource_claims.into_iter().filter_map(|wanted| status.device_claim(wanted)).collect(),
            node: named(spec.node_name),
            phase: status.phase(),
            unready: condition(&status.conditions, "Ready").is_some_and(|ready| ready.status != "True"),
            restarts: status.restarts(),
            nominated: named(status.nominated_node_name),
            started: status.start_time,
            deleted: meta.deletion_timestamp,
            do_not_disrupt: meta.annotations.remove(keys::DO_NOT_DISRUPT).map(Into::into),
            unknown_protection: meta.unknown_protection().map(Into::into),
            disruption_cost: meta.annotation(keys::DISRUPTION_COST).and_then(|text| text.parse().ok()),
            deletion_cost: meta.annotation(keys::POD_DELETION_COST).and_then(|text| text.parse().ok()),
            surge: surge(&meta),
            metrics_info,
            uid: meta.uid.into(),
            resource_version: meta.resource_version.into(),
            labels: decoder.labels.share(meta.labels),
        }
    }
}

fn consumed_request(meta: &Meta) -> Option<Key> {
    let name = keys::CONSUME_REQUEST.iter().find_map(|key| meta.annotation(key))?;
    keys::is_object_name(name).then(|| Key::new(&meta.namespace, name))
}

fn surge(meta: &Meta) -> Surge {
    // Whoever mistyped the value still wanted no outage.
    if meta.annotation(Surge::WANTED).is_none_or(|value| value == "false") {
        return Surge::Off;
    }
    match meta.annotation(Surge::RELEASED).filter(|set| could_have_left(meta, set)) {
        Some(set) => {
            let ready_pods = meta.annotation(Surge::READY_PODS).and_then(|count| count.parse().ok());
            let at = meta.annotation(Surge::RELEASED_AT).and_then(joiner_api::Time::parse);
            Surge::Released(Release { replica_set: set.into(), ready_pods, at }.into())
        }
        None => Surge::Wanted,
    }
}

/// A released pod may be deleted with no eviction, so an annotation that was copied or made up must not be believed.
fn could_have_left(meta: &Meta, set: &str) -> bool {
    /// The API server cuts `generateName` to this length.
    const MAX_PREFIX: usize = 58;
    let prefix: String = format!("{set}-").chars().take(MAX_PREFIX).collect();
    let is_controlled =
        meta.owner_references.iter().any(|owner| owner.controller == Some(true) || owner.kind == "ReplicaSet");
    keys::is_object_name(set) && meta.name.starts_with(&prefix) && !is_controlled
}

fn owner(meta: &Meta, names: &mut Shared<str>) -> Owner {
    let known =
        meta.owner_references.iter().find_map(|owner| match (owner.api_version.as_str(), owner.kind.as_str()) {
            ("apps/v1", "DaemonSet") => Some(Owner::DaemonSet(names.share(owner.name.as_str()))),
            ("apps/v1", "StatefulSet") => Some(Owner::StatefulSet),
            ("apps/v1", "ReplicaSet") => Some(Owner::ReplicaSet(names.share(owner.name.as_str()))),
            ("v1", "Node") => Some(Owner::Node),
            _ => None,
        });
    known.unwrap_or_default()
}

/// A PodTemplate has its template at the top, and a workload in its spec.
#[derive(Deserialize)]
pub(super) struct WireTemplate {
    metadata: Meta,
    template: Option<WirePod>,
    #[serde(default)]
    spec: WireWorkload,
}

#[derive(Default, Deserialize)]
struct WireWorkload {
    replicas: Option<usize>,
    template: WirePod,
}

impl WireTemplate {
    pub fn into_model(self, decoder: &mut Decoder) -> PodTemplate {
        let mut wire = self.template.unwrap_or(self.spec.template);
        wire.metadata.name = self.metadata.name;
        wire.metadata.namespace = self.metadata.namespace;
        PodTemplate {
            replicas: self.spec.replicas.unwrap_or(1),
            generation: self.metadata.generation,
            resources: Some(wire.containers().0),
            host_network: wire.spec.host_network,
            template: wire.into_model(decoder, [].into_iter()),
        }
    }
}
