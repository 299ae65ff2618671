//! Random cases against the real kube-scheduler. `JOINER_CASES=2000` widens the run.
//!
//! The planned nodes are created, and each pod in turn is offered its planned node alone, by requesting a resource
//! that only that node has. It must bind. A refused pod is then offered nodes that could have been launched, and must
//! not. Cases share a control plane, each with its own names and topology keys.
//!
//! The test stands in for the controllers of storage: it publishes the disks of new nodes, and binds the claims that the
//! scheduler has decided on.

use crate::plane::{ControlPlane, eventually};
use futures::StreamExt;
use joiner_api::keys;
use joiner_model::{Host, Placement, Snapshot};
use joiner_solver::{Options, solve};
use joiner_testkit::*;
use serde_json::{Value, json};

const CASES_PER_CONTROL_PLANE: u64 = 125;
const STORAGE_KINDS: [&str; 4] = ["CSINode", "CSIDriver", "CSIStorageCapacity", "StorageClass"];

struct Case<'a> {
    plane: &'a ControlPlane,
    seed: u64,
    documents: Vec<Value>,
}

impl Case<'_> {
    fn own(&self, name: &str) -> String {
        format!("{name}-{}", self.seed)
    }

    fn own_key(&self, key: &str) -> String {
        format!("case{}.test/{}", self.seed, key.replace('/', "."))
    }

    fn isolate(&self, value: &mut Value) {
        match value {
            Value::Array(items) => {
                for item in items {
                    self.isolate(item);
                }
            }
            Value::Object(fields) => {
                fields.retain(|_, field| !field.is_null());
                for (name, field) in fields {
                    match (name.as_str(), field.as_str()) {
                        ("topologyKey", Some(key)) => *field = json!(self.own_key(key)),
                        ("provisioner", Some(CASE_DRIVER)) => *field = json!(self.own(CASE_DRIVER)),
                        ("storageClassName", Some("")) => {}
                        ("namespace" | "nodeName" | "volumeName" | "storageClassName", Some(text)) => {
                            *field = json!(self.own(text))
                        }
                        _ => self.isolate(field),
                    }
                }
            }
            _ => {}
        }
    }

    async fn create(&self, mut object: Value) -> Value {
        self.isolate(&mut object);
        if object["metadata"]["namespace"].is_null() {
            object["metadata"]["name"] = json!(self.own(object["metadata"]["name"].as_str().unwrap()));
        }
        let is_storage = STORAGE_KINDS.iter().any(|kind| object["kind"] == *kind);
        object["apiVersion"] = json!(if is_storage { "storage.k8s.io/v1" } else { "v1" });
        if object["kind"] != "PersistentVolume" {
            return self.plane.create(&object).await;
        }
        let volume = self.plane.create(&object.with("/metadata/labels/case", self.seed.to_string())).await;
        self.patch(&volume, "/status", json!({"status": {"phase": "Available"}})).await;
        volume
    }

    fn path_of(object: &Value) -> String {
        format!("{}/{}", ControlPlane::path(object), object["metadata"]["name"].as_str().unwrap())
    }

    async fn patch(&self, object: &Value, subresource: &str, body: Value) {
        self.plane.api.json("PATCH", &(Self::path_of(object) + subresource), Some(&body)).await.unwrap();
    }

    /// Gives a new node the local volumes and the capacity that Joiner expects of it.
    async fn publish_storage(&self, snapshot: &Snapshot, host: &Host) {
        let storage = &snapshot.storage;
        for (class, details) in &storage.classes {
            let class = class.name();
            if details.driver == joiner_model::NO_PROVISIONER {
                for disk in 0..snapshot.volumes_of_new_node(class) {
                    self.create(volume(
                        &format!("{class}-{}-{disk}", host.name),
                        class,
                        "1Ti",
                        keys::HOSTNAME,
                        &host.name,
                    ))
                    .await;
                }
            }
            if storage.capacities_of(class).is_some_and(|all| !all.iter().any(|each| each.nodes.matches(&host.labels)))
            {
                self.create(storage_capacity(class, "1Ti", keys::HOSTNAME, &host.name)).await;
            }
        }
    }

    /// Makes the claim of the pod's ephemeral volume, unless it has none.
    async fn make_claim(&self, pod: &Value) -> Option<Value> {
        let spec = pod["spec"]["volumes"][0]["ephemeral"]["volumeClaimTemplate"].get("spec")?;
        let meta = &pod["metadata"];
        let owner =
            json!({"apiVersion": "v1", "kind": "Pod", "name": meta["name"], "uid": meta["uid"], "controller": true});
        let name = format!("{}-scratch", meta["name"].as_str().unwrap());
        let metadata = json!({"name": name, "namespace": meta["namespace"], "ownerReferences": [owner]});
        Some(
            self.plane
                .create(
                    &json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}),
                )
                .await,
        )
    }

    /// Binds each claim for which the scheduler has chosen a volume, or a node to provision one for.
    async fn bind_claims(&self) {
        let api = &self.plane.api;
        let claims =
            api.items(&format!("/api/v1/namespaces/{}/persistentvolumeclaims", self.own("default"))).await.unwrap();
        let path = format!("/api/v1/persistentvolumes?labelSelector=case%3D{}", self.seed);
        let volumes = api.json("GET", &path, None).await.unwrap();
        for claim in claims.into_iter().filter(|claim| claim["spec"]["volumeName"].is_null()) {
            let meta = &claim["metadata"];
            let mut volumes = volumes["items"].as_array().unwrap().iter();
            let volume = match volumes.find(|volume| volume["spec"]["claimRef"]["uid"] == meta["uid"]) {
                Some(volume) => volume.clone(),
                None if meta["annotations"]["volume.kubernetes.io/selected-node"].is_string() => {
                    let name = meta["name"].as_str().unwrap();
                    let class = self.document("StorageClass", &name[..1]);
                    let driver = class["provisioner"].as_str().unwrap();
                    self.create(
                        ebs_volume(name, "").with("/spec/nodeAffinity", Value::Null).with("/spec/csi/driver", driver),
                    )
                    .await
                }
                None => continue,
            };
            let bound = json!({"metadata": {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}, "spec": {"volumeName": volume["metadata"]["name"]}});
            self.patch(&claim.with("/kind", "PersistentVolumeClaim"), "", bound).await;
        }
    }

    fn document(&self, kind: &str, name: &str) -> Value {
        self.documents.iter().find(|each| each["kind"] == kind && each["metadata"]["name"] == name).unwrap().clone()
    }

    /// With the DaemonSet pods that it has or will get.
    async fn add_node(&self, snapshot: &Snapshot, host: &Host) {
        if host.is_new {
            self.publish_storage(snapshot, host).await;
        }
        let mut labels = host.labels.clone();
        labels.insert("failure-domain.beta.kubernetes.io/zone".into(), host.labels[keys::ZONE].clone());
        let isolated: Vec<_> = labels.iter().map(|(key, value)| (self.own_key(key), value.clone())).collect();
        labels.extend(isolated);
        let room = json!(host.allocatable.quantities()).with(&format!("/pin.test~1{}", self.own(&host.name)), 100);
        self.create(json!({"kind": "Node", "metadata": {"name": host.name, "labels": *labels}, "spec": {"taints": host.taints}, "status": {"capacity": room, "allocatable": room}})).await;
        for daemon in host.pods.iter().filter(|pod| pod.is_daemon()) {
            let pod = self.document("DaemonSet", daemon.key.name())["spec"]["template"]
                .clone()
                .with("/kind", "Pod")
                .with("/spec/nodeName", host.name.as_str());
            self.create(
                pod.with("/metadata/name", format!("{}-{}", daemon.key.name(), host.name))
                    .with("/metadata/namespace", "default"),
            )
            .await;
        }
    }

    /// Whether the scheduler binds the pod. With `is_patient`, a refusal may just come from a stale cache.
    async fn binds(&self, pod: Value, host: &str, is_patient: bool) -> Result<(), String> {
        let pod = self
            .create(pod.with(&format!("/spec/containers/0/resources/limits/pin.test~1{}", self.own(host)), 1))
            .await;
        let path = Self::path_of(&pod);
        let began = std::time::Instant::now();
        let own_claim = self.make_claim(&pod).await;
        // The scheduler may have tried the pod before it knew of its claim.
        let is_premature = |message: &str| own_claim.is_some() && message.contains("ephemeral volume controller");
        let verdict = eventually("the scheduler has tried the pod", async || {
            if pod["spec"]["volumes"].is_array() {
                self.bind_claims().await;
            }
            let pod = self.plane.api.json("GET", &path, None).await.unwrap();
            let refusal = pod["status"]["conditions"][0]["message"]
                .as_str()
                .filter(|message| !is_patient && !is_premature(message) || began.elapsed().as_secs() > 30);
            if pod["spec"]["nodeName"].is_string() {
                Some(Ok(()))
            } else {
                refusal.map(|message| Err(message.to_owned()))
            }
        })
        .await;
        if verdict.is_err() || !is_patient {
            self.plane.api.json("DELETE", &path, Some(&json!({"gracePeriodSeconds": 0}))).await.unwrap();
            if let Some(claim) = &own_claim {
                self.patch(claim, "", json!({"metadata": {"finalizers": null}})).await;
                self.plane.api.json("DELETE", &Self::path_of(claim), None).await.unwrap();
            }
        }
        verdict
    }

    /// Returns how many bindings and refusals were confirmed.
    async fn run(&self, snapshot: &Snapshot) -> Result<(usize, usize), String> {
        let plan = solve(snapshot, Options::default());
        let hosts = joiner_check::hosts_of(snapshot, &plan);
        for name in ["default", "other"] {
            self.create(json!({"kind": "Namespace", "metadata": {"name": name}})).await;
        }
        for host in &hosts {
            self.add_node(snapshot, host).await;
        }
        let is_given = |each: &&Value| {
            let kind = each["kind"].as_str().unwrap();
            STORAGE_KINDS.contains(&kind)
                || kind.starts_with("PersistentVolume")
                || each["spec"]["nodeName"].is_string()
        };
        for document in self.documents.iter().filter(is_given) {
            self.create(document.clone()).await;
        }
        for &index in &plan.order {
            let (name, host) = match plan.placements[index] {
                Placement::Host(host) => (snapshot.pods[index].key.name(), &hosts[host].name),
                Placement::New(node) => (snapshot.pods[index].key.name(), &hosts[snapshot.hosts.len() + node].name),
                Placement::Refused(_) => unreachable!(),
            };
            self.binds(self.document("Pod", name), host, true)
                .await
                .map_err(|why| format!("{name} was not bound to {host}: {why}"))?;
        }
        let Some(refused) = plan.placements.iter().position(|place| matches!(place, Placement::Refused(_))) else {
            return Ok((plan.order.len(), 0));
        };
        let candidates =
            fastrand::Rng::with_seed(self.seed).choose_multiple(joiner_check::candidates(snapshot, &plan), 3);
        for (index, candidate) in candidates.iter().enumerate() {
            let mut host = Host { name: format!("candidate-{index}"), ..candidate.clone() };
            host.labels.insert("kubernetes.io/hostname".into(), host.name.clone());
            self.add_node(snapshot, &host).await;
            // Once this is bound, the scheduler knows the node, and a refusal means something.
            let canary = json!({"kind": "Pod", "metadata": {"name": host.name, "namespace": "other"}, "spec": {"containers": [{"name": "main", "image": "pause"}], "tolerations": [{"operator": "Exists"}]}});
            self.binds(canary, &host.name, true).await?;
            let name = snapshot.pods[refused].key.name();
            if self.binds(self.document("Pod", name), &host.name, false).await.is_ok() {
                return Err(format!("{name} was refused, but binds to {:?}", host.labels));
            }
            self.plane.api.json("DELETE", &format!("/api/v1/nodes/{}", self.own(&host.name)), None).await.unwrap();
        }
        Ok((plan.order.len(), candidates.len()))
    }
}

#[tokio::test]
async fn kube_scheduler_agrees_with_every_plan() {
    let count: u64 = std::env::var("JOINER_CASES").map_or(80, |text| text.parse().unwrap());
    let catalog = catalog(|name| CASE_TYPES.contains(&name));
    let (mut bound, mut refused, mut disagreements) = (0, 0, Vec::new());
    for first in (0..count).step_by(CASES_PER_CONTROL_PLANE as usize) {
        let Some(plane) = ControlPlane::start(false).await else { return };
        let run = async |seed| {
            let case = Case { plane: &plane, seed, documents: random_case(seed) };
            case.run(&snapshot_of(&manifests(&case.documents), |_| catalog.clone()))
                .await
                .map_err(|why| format!("seed {seed}: {why}"))
        };
        for result in futures::stream::iter(first..count.min(first + CASES_PER_CONTROL_PLANE))
            .map(run)
            .buffer_unordered(8)
            .collect::<Vec<_>>()
            .await
        {
            match result {
                Ok((bindings, refusals)) => (bound, refused) = (bound + bindings, refused + refusals),
                Err(why) => disagreements.push(why),
            }
        }
    }
    println!("{count} cases: {bound} bindings and {refused} refusals confirmed");
    assert!(disagreements.is_empty() && bound > 0 && refused > 0, "{disagreements:#?}");
}
