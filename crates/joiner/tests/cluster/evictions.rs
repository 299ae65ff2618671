//! Random pods and PodDisruptionBudgets against the real eviction API. `JOINER_CASES=2000` widens the run.

use fastrand::Rng;
use futures::StreamExt;
use joiner_model::{Decoder, EvictionVerdict, Kind, Object, SupportingObjects};
use joiner_testkit::*;
use serde_json::{Value, json};

use crate::plane::ControlPlane;

fn pick<T: Clone>(rng: &mut Rng, options: &[T]) -> T {
    options[rng.usize(..options.len())].clone()
}

/// Creates the object, and returns it as it is stored once it has the status.
async fn store(plane: &ControlPlane, object: Value, status: Value) -> Value {
    let path = format!("{}/{}/status", ControlPlane::path(&object), object["metadata"]["name"].as_str().unwrap());
    plane.create(&object).await;
    plane.api.json("PATCH", &path, Some(&json!({"status": status}))).await.unwrap()
}

async fn random_budget(plane: &ControlPlane, rng: &mut Rng, name: &str, namespace: &str) -> Value {
    let selector =
        pick(rng, &[selector("web"), selector("web"), selector("web"), selector("db"), json!({}), Value::Null]);
    let policy = pick(rng, &[Value::Null, json!("IfHealthyBudget"), json!("AlwaysAllow")]);
    let budget = (disruption_budget(name, 1).with("/metadata/namespace", namespace))
        .with("/spec/selector", selector)
        .with("/spec/unhealthyPodEvictionPolicy", policy);
    let status = json!({
        "observedGeneration": pick(rng, &[0, 1, 1, 1]),
        "disruptionsAllowed": pick(rng, &[0, 0, 1]),
        "currentHealthy": rng.u8(..3),
        "desiredHealthy": rng.u8(..3),
        "expectedPods": 2,
    });
    store(plane, budget, status).await
}

async fn random_pod(plane: &ControlPlane, rng: &mut Rng, namespace: &str) -> Value {
    let pod = (deployment("web", 1, "1", "1Gi")["spec"]["template"].clone().with("/kind", "Pod"))
        .with("/metadata/name", "web")
        .with("/metadata/namespace", namespace)
        .with("/spec/nodeName", "node");
    let phase = pick(rng, &["Running", "Running", "Running", "Running", "Running", "Pending", "Succeeded", "Failed"]);
    let ready = pick(rng, &["True", "True", "False", "Unknown"]);
    store(plane, pod, json!({"phase": phase, "conditions": [{"type": "Ready", "status": ready}]})).await
}

/// Returns the status code that Joiner expects, and the one that the API server answers with.
async fn run_case(plane: &ControlPlane, seed: u64) -> (u16, u16) {
    let rng = &mut Rng::with_seed(seed);
    let namespace = format!("case-{seed}");
    plane.create(&json!({"kind": "Namespace", "metadata": {"name": namespace}})).await;
    let mut decoder = Decoder::default();
    let mut objects = SupportingObjects::default();
    for index in 0..pick(rng, &[0, 1, 1, 1, 1, 2, 2]) {
        let budget = random_budget(plane, rng, &format!("budget-{index}"), &namespace).await;
        let (key, object) = decoder.decode(Kind::PodDisruptionBudget, &budget).unwrap();
        objects.insert(key, object);
    }
    let Ok((_, Object::Pod(pod))) = decoder.decode(Kind::Pod, &random_pod(plane, rng, &namespace).await) else {
        panic!("the pod of seed {seed} does not decode");
    };
    let expected = match objects.eviction_verdict(&pod) {
        EvictionVerdict::Allowed => 201,
        EvictionVerdict::Refused(..) => 429,
        EvictionVerdict::TwoBudgets(_) => 500,
    };
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "web"}});
    let answer =
        plane.api.json("POST", &format!("/api/v1/namespaces/{namespace}/pods/web/eviction"), Some(&eviction)).await;
    (expected, answer.map_or_else(|error| error.code.unwrap(), |_| 201))
}

#[tokio::test]
async fn the_api_server_agrees_with_every_verdict_on_an_eviction() {
    let count: u64 = std::env::var("JOINER_CASES").map_or(200, |text| text.parse().unwrap());
    let Some(plane) = ControlPlane::start(false).await else { return };
    let codes: Vec<(u16, u16)> =
        futures::stream::iter(0..count).map(|seed| run_case(&plane, seed)).buffered(8).collect().await;
    let disagreements: Vec<_> = codes.iter().enumerate().filter(|(_, (expected, actual))| expected != actual).collect();
    assert_eq!(disagreements, [], "each entry has the seed, Joiner's code and the API server's");
    let counts = [201, 429, 500].map(|code| codes.iter().filter(|(_, actual)| *actual == code).count());
    println!("{count} cases: allowed, refused and under two budgets: {counts:?}");
    assert!(!counts.contains(&0));
}
