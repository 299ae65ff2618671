//! A cluster's objects as `kubectl get -o json` would give them.

use joiner_api::aws::AWS;
use joiner_api::{NodePool, Template, keys};
use joiner_solver::{Options, solve};
use serde_json::{Value, json};

use crate::{With, class, snapshot};

/// When everything was created.
pub const CREATED: &str = "2026-01-05T00:00:00Z";

pub struct StoredMachine {
    pub node: Value,
    pub claim: Value,
    pub pods: Vec<Value>,
}

#[derive(Default)]
pub struct Stored {
    pub machines: Vec<StoredMachine>,
    pub others: Vec<Value>,
}

pub fn condition(kind: &str, status: &str, reason: &str, message: &str) -> Value {
    json!({"type": kind, "status": status, "reason": reason, "message": message, "lastTransitionTime": CREATED})
}

/// A Deployment's pod, running on a node or else unschedulable, with what admission and the kubelet add.
pub fn stored_pod(deployment: &Value, ordinal: usize, node: Option<&str>) -> Value {
    let app = deployment["metadata"]["name"].as_str().unwrap_or_default();
    let template = &deployment["spec"]["template"];
    let patience = |state: &str| json!({"key": format!("node.kubernetes.io/{state}"), "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300});
    let own = template["spec"]["tolerations"].as_array().into_iter().flatten().cloned();
    let status = match node {
        Some(_) => {
            json!({"phase": "Running", "startTime": CREATED, "conditions": [{"type": "Ready", "status": "True"}]})
        }
        None => {
            json!({"phase": "Pending", "conditions": [condition("PodScheduled", "False", "Unschedulable", "no node")]})
        }
    };
    (template.clone().with("/kind", "Pod").with("/status", status).with("/spec/nodeName", node))
        .with("/spec/tolerations", own.chain(["not-ready", "unreachable"].map(patience)).collect::<Value>())
        .with("/metadata/name", format!("{app}-7d9f-{ordinal}"))
        .with("/metadata/namespace", deployment["metadata"]["namespace"].clone())
        .with("/metadata/labels/pod-template-hash", "7d9f")
        .with(
            "/metadata/ownerReferences",
            json!([{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": format!("{app}-7d9f")}]),
        )
}

impl StoredMachine {
    /// An initialised node of a pool, on demand, with its claim.
    pub fn new(name: &str, pool: &Value, instance_type: &str, zone: &str) -> Self {
        static CATALOG: std::sync::LazyLock<std::sync::Arc<joiner_model::Catalog>> =
            std::sync::LazyLock::new(|| crate::catalog(|_| true));
        let pool: NodePool = serde_json::from_value(pool.clone()).expect("it is a pool");
        let machine = joiner_model::OfferingKey {
            instance_type: instance_type.into(),
            zone: zone.into(),
            capacity_type: joiner_model::CapacityType::OnDemand,
            reservation: None,
        };
        let offering = CATALOG.find(&machine).expect("it is on offer");
        let mut labels = CATALOG.labels(offering);
        labels.extend(pool.node_labels(&AWS).into_iter().chain([(keys::HOSTNAME.into(), name.into())]));
        let size = CATALOG.instance_type(offering);
        let id = format!("aws:///{zone}/i-{name}");
        let room = json!({"capacity": size.capacity.quantities(), "allocatable": size.allocatable.quantities()});
        let node = json!({
            "kind": "Node",
            "metadata": {"name": name, "labels": labels},
            "spec": {"providerID": id, "taints": pool.spec.template.spec.taints()},
            "status": room.clone().with("/conditions", json!([condition("Ready", "True", "KubeletReady", "")])),
        });
        let hashes =
            json!({keys::POOL_HASH: pool.spec.template.drift_hash(), keys::POOL_HASH_VERSION: Template::HASH_VERSION});
        let conditions = ["Launched", "Registered", "Initialized"].map(|kind| condition(kind, "True", kind, ""));
        let claim = json!({
            "kind": "NodeClaim",
            "metadata": {"name": format!("claim-{name}"), "labels": labels, "annotations": hashes},
            "spec": {"nodeClassRef": pool.class_ref(), "requirements": [], "expireAfter": "720h"},
            "status": room.with("/providerID", id).with("/nodeName", name).with("/conditions", json!(conditions)),
        });
        Self { node, claim, pods: Vec::new() }
    }

    pub fn running(mut self, deployment: &Value, ordinals: std::ops::Range<usize>) -> Self {
        self.pods
            .extend(ordinals.map(|ordinal| stored_pod(deployment, ordinal, self.node["metadata"]["name"].as_str())));
        self
    }
}

impl Stored {
    /// The cluster that the solver builds for Deployments and pools.
    pub fn planned(documents: &[Value]) -> Self {
        let problem = snapshot(documents);
        let named = |kind: &str, name: &str| {
            documents
                .iter()
                .find(|each| each["kind"] == kind && each["metadata"]["name"] == name)
                .expect("it was planned from")
        };
        let built = |(index, node): (usize, &joiner_model::PlannedNode)| {
            let pool = &problem.pools[node.pool];
            let machine = problem.pools[node.pool].catalog.offering_key(node.offering);
            let empty = StoredMachine::new(
                &format!("node-{index}"),
                named("NodePool", &pool.name),
                &machine.instance_type,
                &machine.zone,
            );
            node.pods.iter().fold(empty, |machine, pod| {
                machine.running(named("Deployment", &problem.pods[*pod].labels["app"]), *pod..pod + 1)
            })
        };
        let others = documents.iter().filter(|each| each["kind"] != "Deployment").cloned().chain([class()]).collect();
        Self { machines: solve(&problem, Options::default()).nodes.iter().enumerate().map(built).collect(), others }
    }

    pub fn export(&self) -> Value {
        let of_machines = self.machines.iter().flat_map(|each| [&each.node, &each.claim].into_iter().chain(&each.pods));
        let stored =
            |object: &Value| object.clone().with("/metadata/uid", "uid").with("/metadata/creationTimestamp", CREATED);
        json!({"apiVersion": "v1", "kind": "List", "items": self.others.iter().chain(of_machines).map(stored).collect::<Value>()})
    }
}
