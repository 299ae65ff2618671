//! Gives a scenario of the campaign some of the optional features.

use std::time::Duration;

use fastrand::Rng;
use joiner_api::{Status, keys};
use joiner_engine::{RepairPolicy, names};
use joiner_model::Features;
use serde_json::{Value, json};

use super::{FAULTY_SECONDS, pool, read};
use crate::{Action, Scenario};

fn template(cpu: &str) -> Value {
    json!({"spec": {"containers": [{"name": "main", "resources": {"requests": {"cpu": cpu}}}]}})
}

fn system(annotations: Value) -> Value {
    json!({"kind": "Namespace", "metadata": {"name": "kube-system", "annotations": annotations}})
}

fn static_pool(rng: &mut Rng) -> Value {
    let mut fixed = pool("fixed", &mut Rng::with_seed(rng.u64(..3)));
    fixed["spec"]["replicas"] = json!(rng.u8(..4));
    fixed
}

fn overlay(rng: &mut Rng) -> Value {
    let family = json!({"key": keys::FAMILY, "operator": "In", "values": [rng.choice(["c6i", "m6a", "r6a"])]});
    let spec = json!({"requirements": [family], "priceAdjustment": rng.choice(["-60%", "+0.2"]), "capacity": {"example.com/slot": 2}});
    json!({"apiVersion": keys::OVERLAY_API_VERSION, "kind": "NodeOverlay", "metadata": {"name": "prices"}, "spec": spec})
}

fn buffer(rng: &mut Rng) -> Value {
    let spec = if rng.bool() {
        json!({"podTemplateRef": {"name": "spare"}, "replicas": rng.u8(..5)})
    } else {
        json!({"scalableRef": {"kind": "Deployment", "name": "app0"}, "percentage": 50})
    };
    json!({"apiVersion": keys::BUFFER_API_VERSION, "kind": "CapacityBuffer", "metadata": {"name": "spare"}, "spec": spec})
}

/// Eight devices that one zone reaches, and a workload whose pods take one each.
fn devices(rng: &mut Rng) -> Vec<Value> {
    let zone = json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": keys::ZONE, "operator": "In", "values": ["us-east-1b"]}]}]});
    let all: Vec<Value> = (0..8).map(|index| json!({"name": format!("port-{index}")})).collect();
    let slice = json!({"driver": "example.com", "pool": {"name": "ports", "resourceSliceCount": 1}, "nodeSelector": zone, "devices": all});
    let request = json!({"devices": {"requests": [{"name": "port", "exactly": {"deviceClassName": "port"}}]}});
    let mut pod = template("1");
    pod["spec"]["resourceClaims"] = json!([{"name": "port", "resourceClaimTemplateName": "port"}]);
    let named = |kind: &str, spec: Value| json!({"kind": kind, "metadata": {"name": "port"}, "spec": spec});
    vec![
        named("DeviceClass", json!({"selectors": [{"cel": {"expression": "device.driver == 'example.com'"}}]})),
        named("ResourceSlice", slice),
        named("ResourceClaimTemplate", json!({"spec": request})),
        named("Deployment", json!({"replicas": rng.u8(1..4), "template": pod})),
    ]
}

fn cluster_settings(rng: &mut Rng) -> Value {
    let all = [
        (names::MAX_NODES, "5"),
        (names::MAX_CPU, "40"),
        (names::MAX_BILL, "1.5"),
        (names::NODE_COST, "0.05"),
        (names::MIN_PRIORITY, "0"),
        (names::COMMITMENTS, "family=m6i cpus=8 discount=30%; usd-per-hour=0.1 discount=20%"),
    ];
    system(all.into_iter().filter(|_| rng.u8(..4) == 0).map(|(key, value)| (key.to_owned(), json!(value))).collect())
}

pub fn add_to(scenario: &mut Scenario, rng: &mut Rng) {
    let settings = cluster_settings(rng);
    let caps = [names::MAX_NODES, names::MAX_CPU, names::MAX_BILL];
    if caps.iter().any(|cap| settings["metadata"]["annotations"].get(cap).is_some()) {
        // Under a cap, a late move can make room for pods that have waited. Demand is then unsteady for half an hour
        // more, and small savings are made only after that.
        scenario.duration += Duration::from_mins(30);
    }
    let mut documents =
        vec![settings, json!({"kind": "PodTemplate", "metadata": {"name": "spare"}, "template": template("2")})];
    let mut actions = Vec::new();
    let changing: [fn(&mut Rng) -> Value; 3] = [static_pool, overlay, buffer];
    for make in changing {
        if rng.u8(..3) == 0 {
            documents.push(make(rng));
            actions.push(Action::Apply(Box::new(read(&[make(rng)]))));
        }
    }
    if rng.u8(..4) == 0 {
        documents.extend(devices(rng));
    }
    let mut agent = template("900m");
    agent["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
    let larger = read(&[json!({"kind": "DaemonSet", "metadata": {"name": "agent"}, "spec": {"template": agent}})]);
    let faults = [Action::Apply(Box::new(larger)), Action::BreakNodes(1), Action::Rebalance(2)];
    actions.extend(faults.into_iter().filter(|_| rng.bool()));
    scenario
        .timeline
        .extend(actions.into_iter().map(|action| (Duration::from_secs(rng.u64(..FAULTY_SECONDS * 3 / 4)), action)));

    let options = [
        (names::MIN_ON_DEMAND, "40%"),
        (names::AVOID_INTERRUPTED, "10m"),
        (names::REPLACE_ON_REBALANCE, "true"),
        (names::RETURN_TO_PREFERRED, "true"),
        (names::REPLACE_FOR_DAEMONS, "true"),
    ];
    let chosen = options.into_iter().filter(|_| rng.bool()).map(|(key, value)| (key.into(), value.into()));
    let manifests = &mut scenario.manifests;
    let more = read(&documents);
    manifests.pools[0].metadata.annotations.extend(chosen);
    manifests.pools.extend(more.pools);
    manifests.workloads.extend(more.workloads);
    manifests.others.extend(more.others);
    manifests.supporting.devices = more.supporting.devices;
    let tolerations = vec![(crate::notices::BROKEN.into(), Status::False, Duration::from_secs(60))];
    let policy = RepairPolicy { tolerations: Some(tolerations), is_legacy: Some(true), ..RepairPolicy::default() };
    scenario.settings.repair = Some(policy);
    scenario.settings.features = Features::ALL;
}
