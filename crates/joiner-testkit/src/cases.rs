//! Small random clusters that mix every scheduling rule.

use fastrand::Rng;
use joiner_api::keys::{ARCH, CAPACITY_TYPE, HOSTNAME, INSTANCE_TYPE, ZONE};
use serde_json::{Value, json};

use crate::storage::*;
use crate::{With, daemon_set, deployment, pool, selector, test};

/// The catalogue that the cases are meant for.
pub const CASE_TYPES: [&str; 6] = ["c6a.large", "c6a.2xlarge", "m6g.large", "m6g.xlarge", "r6a.xlarge", "g4dn.xlarge"];
const ZONES: [&str; 3] = ["us-east-1a", "us-east-1b", "us-east-1c"];
const APPS: [&str; 4] = ["a", "b", "c", "agent0"];
const RACK: &str = "example.com/rack";
const TIER: &str = "example.com/tier";
const OLD_ZONE: &str = "failure-domain.beta.kubernetes.io/zone";
/// The driver that publishes its capacity.
pub const CASE_DRIVER: &str = "lvm";

struct Dice(Rng);

impl Dice {
    fn one_in(&mut self, count: u8) -> bool {
        self.0.u8(..count) == 0
    }

    fn pick<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.0.usize(..options.len())].clone()
    }

    fn some_of(&mut self, options: &[&'static str]) -> Vec<&'static str> {
        let count = self.0.usize(1..=options.len());
        self.0.choose_multiple(options.iter().copied(), count)
    }

    fn up_to(&mut self, most: usize, mut make: impl FnMut(&mut Self) -> Value) -> Vec<Value> {
        (0..self.0.usize(1..=most)).map(|_| make(self)).collect()
    }

    fn topology_key(&mut self) -> &'static str {
        self.pick(&[ZONE, ZONE, OLD_ZONE, HOSTNAME, HOSTNAME, HOSTNAME, RACK, CAPACITY_TYPE])
    }

    fn node_test(&mut self) -> Value {
        match self.0.u8(..11) {
            0..3 => test(self.pick(&[ZONE, ZONE, OLD_ZONE]), self.pick(&["In", "NotIn"]), &self.some_of(&ZONES)),
            3 => test(ARCH, "In", &[self.pick(&["amd64", "arm64"])]),
            4 => test(RACK, self.pick(&["In", "NotIn"]), &self.some_of(&["1", "2"])),
            5 => test(RACK, self.pick(&["Exists", "DoesNotExist"]), &[]),
            6 => test("karpenter.k8s.aws/instance-cpu", self.pick(&["Gt", "Lt"]), &["3"]),
            7 | 8 => test(TIER, self.pick(&["In", "In", "NotIn"]), &self.some_of(&["web", "db"])),
            9 => test(CAPACITY_TYPE, "In", &[self.pick(&["on-demand", "spot"])]),
            _ => test(INSTANCE_TYPE, "In", &self.some_of(&CASE_TYPES)),
        }
    }

    fn node_terms(&mut self) -> Value {
        json!({"nodeSelectorTerms": self.up_to(2, |rng| json!({"matchExpressions": rng.up_to(2, Self::node_test)}))})
    }

    fn taint(&mut self) -> Value {
        json!({"key": "dedicated", "value": self.pick(&["x", "y"]), "effect": self.pick(&["NoSchedule", "NoSchedule", "PreferNoSchedule"])})
    }

    /// Draws a label selector, which is usually about the pod's own app.
    fn pods_like(&mut self, app: &str) -> Value {
        match self.0.u8(..6) {
            0 => selector(self.pick(&APPS)),
            1 => json!({"matchExpressions": [test("app", "In", &self.some_of(&APPS))]}),
            _ => selector(app),
        }
    }

    fn pod_term(&mut self, app: &str) -> Value {
        let term = json!({"topologyKey": self.topology_key(), "labelSelector": self.pods_like(app)});
        if self.one_in(4) { term.with("/namespaceSelector", json!({})) } else { term }
    }

    fn spread(&mut self, app: &str, key: &str) -> Value {
        let is_hard = !self.one_in(4);
        let spread = json!({
            "topologyKey": key,
            "maxSkew": self.pick(&[1, 1, 2]),
            "whenUnsatisfiable": if is_hard { "DoNotSchedule" } else { "ScheduleAnyway" },
            "labelSelector": self.pods_like(app),
            "nodeAffinityPolicy": self.pick(&["Honor", "Ignore"]),
            "nodeTaintsPolicy": self.pick(&["Honor", "Ignore"]),
        });
        let spread = if self.one_in(5) { spread.with("/matchLabelKeys", json!(["revision"])) } else { spread };
        if is_hard && self.one_in(5) { spread.with("/minDomains", self.0.u8(2..5)) } else { spread }
    }

    fn pod_rules(&mut self, mut workload: Value, app: &str) -> Value {
        const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
        const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";
        for _ in 0..self.0.usize(..4) {
            let weight = self.0.u8(1..100);
            let (field, value) = match self.0.u8(..14) {
                0 | 1 => (format!("affinity/nodeAffinity/{REQUIRED}"), self.node_terms()),
                2 => (
                    format!("affinity/nodeAffinity/{PREFERRED}"),
                    json!([{"weight": weight, "preference": {"matchExpressions": [self.node_test()]}}]),
                ),
                3 | 4 => (format!("affinity/podAffinity/{REQUIRED}"), self.up_to(2, |rng| rng.pod_term(app)).into()),
                5 | 6 => (format!("affinity/podAntiAffinity/{REQUIRED}"), json!([self.pod_term(app)])),
                7 => (
                    format!("affinity/{}/{PREFERRED}", self.pick(&["podAffinity", "podAntiAffinity"])),
                    json!([{"weight": weight, "podAffinityTerm": self.pod_term(app)}]),
                ),
                8..11 => {
                    let keys: std::collections::BTreeSet<&str> =
                        (0..self.0.usize(1..3)).map(|_| self.topology_key()).collect();
                    ("topologySpreadConstraints".into(), keys.into_iter().map(|key| self.spread(app, key)).collect())
                }
                11 => (
                    "containers/0/ports".into(),
                    json!([{"containerPort": 80, "hostPort": self.pick(&[80, 443]), "hostIP": self.pick(&["", "10.0.0.1", "10.0.0.2"])}]),
                ),
                12 => ("containers/0/resources/limits".into(), json!({"nvidia.com/gpu": 1})),
                _ => (
                    "initContainers".into(),
                    json!([{"name": "init", "image": "pause", "restartPolicy": self.one_in(2).then_some("Always"), "resources": {"requests": {"cpu": "700m"}}}]),
                ),
            };
            workload = workload.pod(&field, value);
        }
        if self.one_in(2) {
            workload.pod("tolerations", json!([{"key": "dedicated", "value": self.pick(&["x", "y"])}]))
        } else {
            workload
        }
    }

    fn workload(&mut self, app: &str) -> Value {
        let plain =
            deployment(app, 1, self.pick(&["100m", "500m", "900m", "1500m", "3"]), self.pick(&["128Mi", "1Gi", "5Gi"]));
        let labelled = plain.with("/spec/template/metadata/labels/revision", self.pick(&["1", "2"]));
        self.pod_rules(labelled, app)
    }

    fn pool(&mut self, name: &str) -> Value {
        let mut requirements = vec![test(CAPACITY_TYPE, "In", &self.some_of(&["on-demand", "spot"]))];
        if self.one_in(3) {
            requirements.push(test(ZONE, "In", &self.some_of(&ZONES)));
        }
        if self.one_in(2) {
            requirements.push({
                self.pick(&[test(RACK, "In", &["1", "2"]), test(RACK, "In", &["2"]), test(RACK, "Exists", &[])])
            });
        }
        if self.one_in(2) {
            requirements.push(self.pick(&[test(TIER, "In", &["web", "db", "batch"]), test(TIER, "Exists", &[])]));
        }
        if self.one_in(5) {
            requirements.push(test(self.pick(&[INSTANCE_TYPE, ZONE]), "Exists", &[]).with("/minValues", 2));
        }
        let mut pool = pool(name, &requirements);
        let extras = [
            ("/spec/template/spec/taints", json!([self.taint()])),
            ("/spec/weight", json!(10)),
            ("/spec/limits", self.pick(&[json!({"cpu": 6}), json!({"nodes": 2})])),
        ];
        for (pointer, value) in extras {
            pool = if self.one_in(4) { pool.with(pointer, value) } else { pool };
        }
        pool
    }

    fn node(&mut self, name: &str) -> Value {
        let mut labels = json!({HOSTNAME: name, ARCH: "amd64", ZONE: self.pick(&ZONES)});
        if self.one_in(2) {
            labels[RACK] = json!(self.pick(&["1", "3"]));
        }
        let room = json!({"cpu": self.pick(&["1", "4"]), "memory": "8Gi", "pods": self.pick(&["4", "20"])});
        let taints: Vec<Value> = self.one_in(4).then(|| self.taint()).into_iter().collect();
        json!({"kind": "Node", "metadata": {"name": name, "labels": labels}, "spec": {"taints": taints}, "status": {"capacity": room, "allocatable": room}})
    }

    /// A bound volume that only some nodes can reach, and its claim.
    fn bound_volume(&mut self, name: &str) -> [Value; 2] {
        let modes = json!([self.pick(&["ReadWriteOnce", "ReadWriteOnce", "ReadWriteOncePod"])]);
        let zones = self.up_to(2, |rng| json!({"matchExpressions": [test(ZONE, "In", &[rng.pick(&ZONES)])]}));
        let volume = ebs_volume(name, "").with("/spec/nodeAffinity/required/nodeSelectorTerms", zones);
        [volume, bound_claim(name, name)].map(|each| each.with("/spec/accessModes", modes.clone()))
    }

    /// A class with the app's name, and the volumes or the capacity that it has so far.
    fn storage(&mut self, app: &str, nodes: &[String]) -> Vec<Value> {
        let size = |rng: &mut Self| rng.pick(&["5Gi", "50Gi", "50Gi"]);
        let mut all = Vec::new();
        match self.0.u8(..5) {
            0 => {
                let zones = json!([{"matchLabelExpressions": [{"key": ZONE, "values": self.some_of(&ZONES)}]}]);
                all.push(storage_class(app, joiner_api::csi::EBS_DRIVER).with("/allowedTopologies", zones));
            }
            1 => {
                all.push(ready_made_class(app));
                for node in nodes {
                    for disk in 0..self.0.usize(..3) {
                        all.push(volume(&format!("{app}-{node}-{disk}"), app, size(self), HOSTNAME, node));
                    }
                }
            }
            2 => {
                all.push(ready_made_class(app));
                let zone = self.pick(&ZONES);
                for index in 0..self.0.usize(1..4) {
                    all.push(volume(&format!("{app}-share-{index}"), app, size(self), ZONE, zone));
                }
            }
            3 => {
                all.push(storage_class(app, CASE_DRIVER));
                all.extend(nodes.iter().map(|node| storage_capacity(app, size(self), HOSTNAME, node)));
            }
            _ => {
                all.push(storage_class(app, CASE_DRIVER));
                all.extend(self.some_of(&ZONES).into_iter().map(|zone| storage_capacity(app, size(self), ZONE, zone)));
            }
        }
        all
    }

    /// Gives the app's pods volumes of one kind, and returns the objects behind those.
    fn add_volumes(&mut self, app: &str, pods: &mut [Value], nodes: &[String]) -> Vec<Value> {
        let kind = self.0.u8(..6);
        let mut all = match kind {
            0 => Vec::new(),
            1 => self.bound_volume(app).to_vec(),
            _ => self.storage(app, nodes),
        };
        for (index, pod) in pods.iter_mut().enumerate() {
            let name = format!("{app}-{index}");
            pod["metadata"]["namespace"] = json!("default");
            pod["spec"]["volumes"] = match kind {
                0 => {
                    all.extend(self.bound_volume(&name));
                    mount(&name)
                }
                1 => mount(app),
                2 => scratch(app, "10Gi"),
                _ => {
                    all.push(volume_claim(&name, app, "10Gi"));
                    mount(&name)
                }
            };
        }
        all
    }
}

fn pod_of(workload: &Value, name: &str, namespace: &str) -> Value {
    workload["spec"]["template"]
        .clone()
        .with("/kind", "Pod")
        .with("/metadata/name", name)
        .with("/metadata/namespace", namespace)
}

/// NodePools, DaemonSets, Nodes with Pods on them, volumes, and bare Pods that are pending.
pub fn random_case(seed: u64) -> Vec<Value> {
    let rng = &mut Dice(Rng::with_seed(seed));
    let mut all: Vec<Value> = (0..rng.0.usize(1..=3)).map(|index| rng.pool(&format!("pool{index}"))).collect();
    for index in 0..rng.0.usize(..3) {
        let daemon = daemon_set(&format!("agent{index}"), rng.pick(&["50m", "400m"]), "64Mi");
        all.push(match rng.0.u8(..5) {
            0 => daemon.pod("affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution", rng.node_terms()),
            1 => daemon.pod("containers/0/ports", json!([{"containerPort": 80, "hostPort": 80}])),
            2 => daemon.pod("tolerations", json!([])),
            _ => daemon,
        });
    }
    all.push(driver_with_capacity(CASE_DRIVER));
    let nodes: Vec<String> = (0..rng.0.usize(..3)).map(|index| format!("old-{index}")).collect();
    for node in &nodes {
        all.push(rng.node(node));
        all.push(json!({"kind": "CSINode", "metadata": {"name": node}, "spec": {"drivers": [{"name": "ebs.csi.aws.com", "nodeID": node, "allocatable": {"count": 1}}]}}));
        for index in 0..rng.0.usize(..3) {
            let app = rng.pick(&APPS);
            all.push(
                pod_of(&rng.workload(app), &format!("{node}-{index}"), rng.pick(&["default", "default", "other"]))
                    .with("/spec/nodeName", node.as_str()),
            );
        }
    }
    for app in &APPS[..rng.0.usize(1..=3)] {
        let workload = rng.workload(app);
        let namespace = if rng.one_in(8) { "other" } else { "default" };
        let mut pods: Vec<Value> =
            (0..rng.0.usize(1..=5)).map(|index| pod_of(&workload, &format!("{app}-{index}"), namespace)).collect();
        if rng.one_in(3) {
            all.extend(rng.add_volumes(app, &mut pods, &nodes));
        }
        all.extend(pods);
    }
    all
}
