//! Random cases against the real kube-scheduler. `JOINER_CASES=2000` widens the run.
//!
//! The planned nodes are created, and each pod in turn is offered its planned node alone, by requesting a resource
//! that only that node has. It must bind. A refused pod is then offered nodes that could have been launched, and must
//! not. Cases share a control plane, each with its own names and topology keys.

use crate::plane::{ControlPlane, eventually};
use futures::StreamExt;
use joiner_model::{Host, Placement, Snapshot};
use joiner_solver::{Options, solve};
use joiner_testkit::*;
use serde_json::{Value, json};

const CASES_PER_CONTROL_PLANE: u64 = 125;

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
                        ("namespace" | "nodeName" | "volumeName", Some(text)) => *field = json!(self.own(text)),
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
        object["apiVersion"] = json!(if object["kind"] == "CSINode" { "storage.k8s.io/v1" } else { "v1" });
        self.plane.create(&object).await;
        object
    }

    fn document(&self, kind: &str, name: &str) -> Value {
        self.documents.iter().find(|each| each["kind"] == kind && each["metadata"]["name"] == name).unwrap().clone()
    }

    /// With the DaemonSet pods that it has or will get.
    async fn add_node(&self, host: &Host) {
        let mut labels = host.labels.clone();
        labels.extend(host.labels.iter().map(|(key, value)| (self.own_key(key), value.clone())));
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
        let (path, began) = (
            format!("{}/{}", ControlPlane::path(&pod), pod["metadata"]["name"].as_str().unwrap()),
            std::time::Instant::now(),
        );
        let verdict = eventually("the scheduler has tried the pod", async || {
            let pod = self.plane.api.json("GET", &path, None).await.unwrap();
            let refusal = pod["status"]["conditions"][0]["message"]
                .as_str()
                .filter(|_| !is_patient || began.elapsed().as_secs() > 30);
            if pod["spec"]["nodeName"].is_string() {
                Some(Ok(()))
            } else {
                refusal.map(|message| Err(message.to_owned()))
            }
        })
        .await;
        if verdict.is_err() || !is_patient {
            self.plane.api.json("DELETE", &path, Some(&json!({"gracePeriodSeconds": 0}))).await.unwrap();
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
            self.add_node(host).await;
        }
        let is_given = |each: &&Value| {
            ["CSINode", "PersistentVolume", "PersistentVolumeClaim"].contains(&each["kind"].as_str().unwrap())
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
            self.add_node(&host).await;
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
