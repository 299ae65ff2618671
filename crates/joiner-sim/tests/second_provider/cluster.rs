//! The least of Kubernetes that lets the engine run on the tiny cloud: an API server, kubelets, a scheduler, and one
//! workload whose pods each request one processor.

use std::time::Duration;

use futures::executor::block_on;
use joiner_api::{Time, keys};
use joiner_engine::cloud::Cloud;
use joiner_engine::{Effect, Engine, Input, KubeCall, KubeReply, Reply, Settings};
use joiner_model::{Key, Kind, Node, Object};
use joiner_sim::Store;
use serde_json::json;

use crate::cloud::{TINY, TinyCloud, capacity};

const STEP: Duration = Duration::from_millis(250);

pub struct Cluster {
    pub store: Store,
    pub cloud: TinyCloud,
    pub replicas: usize,
    /// The text of all that the engine has written, reported and measured.
    pub said: String,
    engine: Engine,
    pods_created: usize,
}

impl Cluster {
    /// It has a class and a pool named `default`.
    pub fn new() -> Self {
        let mut store = Store::default();
        store.now = Time(1_767_571_200_000);
        let metadata = json!({"name": "default"});
        store.create(Kind::NodeClass(&TINY), &"default".into(), json!({"metadata": metadata, "spec": {"disk": 10}}));
        let class_ref = json!({"group": "tiny.example", "kind": "TinyClass", "name": "default"});
        let spec = json!({
            "template": {"spec": {"nodeClassRef": class_ref, "requirements": []}},
            "disruption": {"consolidationPolicy": "WhenEmptyOrUnderutilized", "consolidateAfter": "30s"},
        });
        store.create(Kind::NodePool, &"default".into(), json!({"metadata": metadata, "spec": spec}));
        let settings = Settings::new(&TINY);
        let mut engine = Engine::new(settings.clone(), store.now, 0);
        for kind in settings.features.kinds(&TINY) {
            engine.handle(store.now, Input::Listed(kind, Vec::new()));
        }
        Self { store, cloud: TinyCloud::new(), replicas: 0, said: String::new(), engine, pods_created: 0 }
    }

    pub fn run_for_minutes(&mut self, minutes: u64) {
        let end = self.store.now + Duration::from_mins(minutes);
        while self.store.now < end {
            self.store.now = self.store.now + STEP;
            self.scale_workload();
            self.join_nodes();
            self.bind_pods();
            self.deliver_changes();
            for effect in self.engine.poll(self.store.now).0 {
                self.carry_out(effect);
            }
        }
        self.engine.gauges(&mut |name, labels, _| self.said += &format!("{name} {labels:?}\n"));
    }

    fn deliver_changes(&mut self) {
        for change in std::mem::take(&mut self.store.changes) {
            let input = match change.new {
                Some(object) => Input::Changed(change.kind, change.key, object),
                None => Input::Removed(change.kind, change.key, change.version),
            };
            self.engine.handle(self.store.now, input);
        }
    }

    fn carry_out(&mut self, effect: Effect) {
        let now = self.store.now;
        let (id, reply) = match effect {
            Effect::Kube(id, call) => {
                self.said += &format!("{call:?}\n");
                (id, Reply::Kube(self.answer(call)))
            }
            Effect::Cloud(id, call) => (id, Reply::Cloud(block_on(self.cloud.execute(call, now)))),
            Effect::Solve(id, job) => (id, Reply::Solved(job.run())),
            Effect::Report(_) | Effect::Record(_) => return self.said += &format!("{effect:?}\n"),
        };
        self.engine.handle(now, Input::Replied(id, reply));
    }

    fn answer(&mut self, call: KubeCall) -> KubeReply {
        let rejected = |code| KubeReply::Rejected { code, message: String::new() };
        let (key, object) = match call {
            KubeCall::Get { kind, key } => (key.clone(), self.store.get(kind, &key).cloned()),
            KubeCall::List { kind, node } => {
                let is_wanted = |object: &Object| match (object, &node) {
                    (Object::Pod(pod), Some(node)) => pod.node.as_deref() == Some(node.name()),
                    _ => true,
                };
                let found = self.store.all(kind).filter(|(_, object)| is_wanted(object));
                return KubeReply::Done(found.map(|(key, object)| (key.clone(), object.clone())).collect());
            }
            KubeCall::CreateClaim(claim) => {
                (claim.key(), self.store.create(Kind::NodeClaim, &claim.key(), claim.body()))
            }
            KubeCall::Patch { kind, key, body, .. } => {
                let version = self.store.get(kind, &key).and_then(Object::version);
                if version.is_some_and(|version| body["metadata"]["resourceVersion"] != version.to_string().as_str()) {
                    return rejected(409);
                }
                (key.clone(), self.store.edit(kind, &key, &body))
            }
            KubeCall::Delete { kind, key, .. } => (key.clone(), self.store.delete(kind, &key)),
            KubeCall::Evict { key, .. } => {
                self.store.set(Kind::Pod, &key, None);
                return KubeReply::Done(Vec::new());
            }
            _ => return rejected(403),
        };
        object.map_or(rejected(404), |object| KubeReply::Done(vec![(key, object)]))
    }

    fn scale_workload(&mut self) {
        let pods = self.store.keys(Kind::Pod);
        for surplus in pods.iter().skip(self.replicas) {
            self.store.set(Kind::Pod, surplus, None);
        }
        for _ in pods.len()..self.replicas {
            self.pods_created += 1;
            let name = format!("web-{:03}", self.pods_created);
            let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "controller": true});
            let unschedulable = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
            let pod = json!({
                "metadata": {"name": name, "namespace": "default", "ownerReferences": [owner]},
                "spec": {"containers": [{"name": "web", "resources": {"requests": {"cpu": "1"}}}]},
                "status": {"phase": "Pending", "conditions": [unschedulable]},
            });
            self.store.create(Kind::Pod, &Key::new("default", &name), pod).unwrap();
        }
    }

    fn join_nodes(&mut self) {
        for machine in self.cloud.running() {
            if self.store.nodes().any(|node| node.provider_id == machine.provider_id) {
                continue;
            }
            let name = machine.provider_id.replace(':', "-");
            let room = capacity(&machine.machine.instance_type).quantities();
            let unregistered = json!({"key": keys::UNREGISTERED_TAINT, "effect": "NoExecute"});
            let node = json!({
                "metadata": {"name": name, "labels": {keys::HOSTNAME: name}},
                "spec": {"providerID": machine.provider_id, "taints": [unregistered]},
                "status": {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]},
            });
            self.store.create(Kind::Node, &name.as_str().into(), node).unwrap();
        }
    }

    fn bind_pods(&mut self) {
        for pod in self.store.pods().filter(|pod| pod.node.is_none()).cloned().collect::<Vec<_>>() {
            let has_room = |node: &Node| {
                let bound = self.store.pods().filter(|other| other.node.as_deref() == Some(&node.metadata.name));
                (bound.count() as i64) < node.allocatable.cpu / 1000
            };
            let found = self.store.nodes().find(|node| pod.spec.repelled_by(&node.taints).is_none() && has_room(node));
            let Some(name) = found.map(|node| node.metadata.name.clone()) else { continue };
            let status = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
            self.store.edit(Kind::Pod, &pod.key, &json!({"spec": {"nodeName": name}, "status": status}));
        }
    }
}
