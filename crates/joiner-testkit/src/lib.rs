//! Manifests for tests and benchmarks, as the JSON that a user's YAML would give.

mod cases;
mod controls;
mod features;
mod mutations;
mod programs;
mod storage;
mod stored;
pub mod workloads;

use std::sync::{Arc, LazyLock};

use joiner_api::{Ec2NodeClass, NodePool, keys};
use joiner_ec2::{Overheads, Region};
use joiner_manifests::Manifests;
use joiner_model::{Catalog, Host, Node, Pool, Resources, Snapshot};
use serde_json::{Value, json};

pub use crate::cases::{CASE_DRIVER, CASE_TYPES, random_case};
pub use crate::controls::add_random_controls;
pub use crate::features::*;
pub use crate::mutations::mutations;
pub use crate::programs::{Process, free_port, installed, moto};
pub use crate::storage::*;
pub use crate::stored::{CREATED, Stored, StoredMachine, condition, stored_pod};

/// The built-in catalogue, with estimated spot prices.
pub static REGION: LazyLock<Arc<Region>> = LazyLock::new(|| {
    let mut region = Region::built_in();
    region.estimate_spot_prices();
    Arc::new(region)
});

pub fn catalog(keep: impl Fn(&str) -> bool) -> Arc<Catalog> {
    let types = REGION.types.iter().filter(|facts| keep(&facts.name)).cloned().collect();
    let region = Region {
        types,
        zones: REGION.zones.clone(),
        region: REGION.region.clone(),
        prices_dated: String::new(),
        format: REGION.format,
    };
    Arc::new(joiner_ec2::catalog(&region, &Ec2NodeClass::plain("default").spec, None, Overheads::default()))
}

pub fn manifests(documents: &[Value]) -> Manifests {
    Manifests::read(documents, None).unwrap_or_else(|problems| panic!("invalid test manifests: {problems:?}"))
}

/// Builds a snapshot with every workload's pods pending, and the nodes just as they are written.
pub fn snapshot_of(all: &Manifests, catalog_for: impl Fn(&NodePool) -> Arc<Catalog>) -> Snapshot {
    let host = |node: &Arc<Node>| Host {
        name: node.metadata.name.clone(),
        labels: node.metadata.labels.clone(),
        taints: node.taints.clone(),
        allocatable: node.allocatable.clone(),
        attach_limits: all.supporting.attach_limits.get(node.metadata.name.as_str()).cloned().unwrap_or_default(),
        pods: all.pods.iter().filter(|pod| pod.node.as_deref() == Some(&node.metadata.name)).cloned().collect(),
        closed: node.cordoned || node.metadata.is_deleting(),
        is_new: false,
    };
    let pool = |pool: &NodePool| {
        let is_own = |node: &&Arc<Node>| node.metadata.label(joiner_api::keys::POOL) == Some(&pool.metadata.name);
        let mut usage: Resources = all.nodes.iter().filter(is_own).map(|node| &node.capacity).sum();
        usage.set("nodes", all.nodes.iter().filter(is_own).count() as i64);
        Pool::new(pool, catalog_for(pool), &usage)
    };
    Snapshot {
        pods: all
            .workloads
            .iter()
            .flat_map(|workload| (0..workload.replicas).map(|ordinal| Arc::new(workload.pod(ordinal))))
            .collect(),
        hosts: all.nodes.iter().map(host).collect(),
        pools: all.pools.iter().filter(|pool| pool.spec.replicas.is_none()).map(pool).collect(),
        daemons: all.supporting.daemons(),
        devices: Some(all.supporting.devices.clone()),
        storage: all.supporting.storage.clone(),
        namespaces: all.supporting.namespaces.clone(),
        ..Snapshot::default()
    }
}

/// Builds a snapshot in which every pool has the whole catalogue.
pub fn snapshot(documents: &[Value]) -> Snapshot {
    static WHOLE: LazyLock<Arc<Catalog>> = LazyLock::new(|| catalog(|_| true));
    snapshot_of(&manifests(documents), |_| WHOLE.clone())
}

/// Edits by JSON pointer, making the objects on the way.
pub trait With {
    fn with(self, pointer: &str, value: impl Into<Value>) -> Value;

    /// Sets a field of a workload's pod spec.
    fn pod(self, field: &str, value: impl Into<Value>) -> Value
    where
        Self: Sized,
    {
        self.with(&format!("/spec/template/spec/{field}"), value)
    }
}

impl With for Value {
    fn with(mut self, pointer: &str, value: impl Into<Value>) -> Value {
        let steps = pointer.split('/').skip(1).map(|step| step.replace("~1", "/"));
        let slot = steps.fold(&mut self, |parent, step| match step.parse::<usize>() {
            Ok(index) => &mut parent[index],
            Err(_) => &mut parent[step],
        });
        *slot = value.into();
        self
    }
}

pub fn test(key: &str, operator: &str, values: &[&str]) -> Value {
    json!({"key": key, "operator": operator, "values": values})
}

pub fn types(names: &[&str]) -> Value {
    test(keys::INSTANCE_TYPE, "In", names)
}

/// Builds a NodePool. It is on demand, unless a requirement names the capacity type.
pub fn pool(name: &str, requirements: &[Value]) -> Value {
    let capacity_type = requirements
        .iter()
        .all(|each| each["key"] != keys::CAPACITY_TYPE)
        .then(|| test(keys::CAPACITY_TYPE, "In", &["on-demand"]));
    let requirements: Vec<Value> = requirements.iter().cloned().chain(capacity_type).collect();
    let spec = json!({"nodeClassRef": {"group": keys::CLASS_GROUP, "kind": keys::CLASS_KIND, "name": "default"}, "requirements": requirements});
    json!({"apiVersion": keys::API_VERSION, "kind": "NodePool", "metadata": {"name": name}, "spec": {"template": {"spec": spec}}})
}

/// The c, m and r families above generation 2 on amd64, with more requirements.
pub fn general_pool(more: &[Value]) -> Value {
    let general = [
        test("karpenter.k8s.aws/instance-category", "In", &["c", "m", "r"]),
        test("karpenter.k8s.aws/instance-generation", "Gt", &["2"]),
        test(keys::ARCH, "In", &["amd64"]),
    ];
    pool("default", &[&general, more].concat())
}

pub fn up_to(cpus: usize) -> Value {
    test("karpenter.k8s.aws/instance-cpu", "Lt", &[&(cpus + 1).to_string()])
}

pub fn class() -> Value {
    let terms = json!([{"tags": {"karpenter.sh/discovery": "test"}}]);
    let spec = json!({"role": "nodes", "amiSelectorTerms": [{"alias": "al2023@latest"}], "subnetSelectorTerms": terms, "securityGroupSelectorTerms": terms});
    json!({"apiVersion": keys::CLASS_API_VERSION, "kind": keys::CLASS_KIND, "metadata": {"name": "default"}, "spec": spec})
}

pub fn selector(app: &str) -> Value {
    json!({"matchLabels": {"app": app}})
}

pub fn deployment(app: &str, replicas: usize, cpu: &str, memory: &str) -> Value {
    let container =
        json!({"name": "main", "image": "pause", "resources": {"requests": {"cpu": cpu, "memory": memory}}});
    let template = json!({"metadata": {"labels": {"app": app}}, "spec": {"containers": [container]}});
    let spec = json!({"replicas": replicas, "selector": selector(app), "template": template});
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": app, "namespace": "default"}, "spec": spec})
}

pub fn daemon_set(app: &str, cpu: &str, memory: &str) -> Value {
    deployment(app, 0, cpu, memory)
        .with("/kind", "DaemonSet")
        .with("/spec/replicas", Value::Null)
        .pod("tolerations", json!([{"operator": "Exists"}]))
}

pub fn spread(app: &str, key: &str, max_skew: usize) -> Value {
    json!({"topologyKey": key, "maxSkew": max_skew, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": selector(app)})
}

/// Builds an affinity to the pods of `app`. `kind` is `podAffinity` or `podAntiAffinity`.
pub fn affinity(kind: &str, app: &str, key: &str) -> Value {
    json!({kind: {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": key, "labelSelector": selector(app)}]}})
}

pub fn one_per_node(app: &str, replicas: usize) -> Value {
    deployment(app, replicas, "1", "2Gi").pod("affinity", affinity("podAntiAffinity", app, keys::HOSTNAME))
}

pub fn disruption_budget(app: &str, max_unavailable: usize) -> Value {
    let spec = json!({"selector": selector(app), "maxUnavailable": max_unavailable});
    json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": app, "namespace": "default"}, "spec": spec})
}
