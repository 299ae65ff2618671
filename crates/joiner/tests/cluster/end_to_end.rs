//! `joiner run --simulated-cloud` on a real control plane.

use joiner_testkit::*;
use serde_json::{Value, json};

use crate::controller::{CLAIMS, POOLS, condition, http_get};
use crate::plane::{ControlPlane, eventually};

#[tokio::test]
async fn pending_pods_run_and_a_teardown_leaves_nothing() {
    let Some(plane) = ControlPlane::with_crds().await else { return };
    let twice = json!([{"key": "k", "effect": "NoSchedule"}, {"key": "k", "value": "v", "effect": "NoSchedule"}]);
    let pool = general_pool(&[up_to(8)]).with("/spec/disruption/consolidateAfter", "Never");
    for object in [
        class(),
        pool,
        general_pool(&[]).with("/metadata/name", "broken").pod("taints", twice),
        deployment("hungry", 6, "3", "2Gi"),
        deployment("roomy", 6, "500m", "14Gi"),
        one_per_node("apart", 3),
    ] {
        plane.create(&object).await;
    }
    eventually("the pods are pending", async || {
        (plane
            .list("/api/v1/pods")
            .await
            .iter()
            .filter(|pod| condition(pod, "PodScheduled")["status"] == "False")
            .count()
            == 15)
            .then_some(())
    })
    .await;
    let joiner = plane.start_joiner();
    plane.running(15).await;
    let claims = plane.list(CLAIMS).await;
    assert_eq!(plane.log().matches("computed new nodeclaim(s)").count(), 1, "the first plan did not come true");
    assert!(claims.iter().all(|claim| condition(claim, "Ready")["status"] == "True"));
    assert!(plane.list("/api/v1/nodes").await.iter().all(|node| node["spec"]["taints"].is_null()));
    let broken = plane.api.json("GET", &format!("{POOLS}/broken"), None).await.unwrap();
    assert!(condition(&broken, "ValidationSucceeded")["message"].as_str().unwrap().contains("taints[1]"));
    assert!(http_get(joiner.probes, "/readyz").contains("200 OK"));
    let metrics = http_get(joiner.metrics, "/metrics");
    for series in [
        "karpenter_nodeclaims_created_total{reason=\"provisioned\",nodepool=\"default\"",
        "karpenter_nodes_total_pod_requests{node_name=\"node-simulated",
        "karpenter_pods_state{name=\"apart-",
        "karpenter_pods_bound_duration_seconds_count 15",
        "karpenter_cloudprovider_instance_type_offering_price_estimate{instance_type=\"m5.large\",capacity_type=\"on-demand\",zone=\"us-east-1a\"} 0.096",
        "operator_nodeclaim_status_condition_transitions_total{",
        "leader_election_master_status{name=\"karpenter-leader-election\"} 1",
    ] {
        assert!(metrics.contains(series), "{series} is missing");
    }
    for name in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(metrics.contains(&format!("# HELP {name} ")), "{name} has no definition");
    }

    // A second process takes the lease and the machines over, and removes them.
    drop(joiner);
    let _joiner = plane.start_joiner();
    for path in [format!("{POOLS}/default"), "/apis/karpenter.k8s.aws/v1/ec2nodeclasses/default".into()] {
        plane.api.json("DELETE", &path, None).await.unwrap();
    }
    for path in [CLAIMS, "/api/v1/nodes", "/apis/karpenter.k8s.aws/v1/ec2nodeclasses"] {
        eventually("nothing is left", async || plane.list(path).await.is_empty().then_some(())).await;
    }
    assert_eq!(plane.log().matches("launched nodeclaim").count(), claims.len());
}

#[tokio::test]
async fn a_protected_pod_that_lands_as_the_node_is_tainted_survives() {
    let Some(plane) = ControlPlane::with_crds().await else { return };
    for object in [class(), general_pool(&[]), deployment("web", 1, "500m", "512Mi")] {
        plane.create(&object).await;
    }
    let _joiner = plane.start_joiner();
    let node = plane.running(1).await[0]["spec"]["nodeName"].as_str().unwrap().to_owned();
    let is_tainted = async || {
        plane.api.json("GET", &format!("/api/v1/nodes/{node}"), None).await.unwrap()["spec"]
            .to_string()
            .contains("karpenter.sh/disrupted")
    };
    plane
        .patch(&format!("{POOLS}/default"), json!({"spec": {"template": {"metadata": {"labels": {"revision": "2"}}}}}))
        .await;
    eventually("the drifted node is tainted", async || is_tainted().await.then_some(())).await;
    // As by a scheduler that has not seen the taint yet.
    let metadata =
        json!({"name": "job", "namespace": "default", "annotations": {"karpenter.sh/do-not-disrupt": "true"}});
    plane.create(&json!({"kind": "Pod", "apiVersion": "v1", "metadata": metadata, "spec": {"nodeName": node, "containers": [{"name": "main", "image": "pause"}]}})).await;
    eventually("the taint is lifted", async || (!is_tainted().await).then_some(())).await;
    assert!(
        plane.running(2).await.iter().all(|pod| pod["spec"]["nodeName"] == *node)
            && plane.log().contains("abandoned disruption")
    );
}

#[tokio::test]
async fn a_cluster_with_real_nodes_is_refused() {
    let Some(plane) = ControlPlane::with_crds().await else { return };
    plane.create(&json!({"kind": "Node", "apiVersion": "v1", "metadata": {"name": "real", "labels": {"karpenter.sh/nodepool": "default"}}, "spec": {"providerID": "aws:///z/i-0123"}})).await;
    let mut joiner = plane.start_joiner();
    let status = eventually("it exits", async || joiner.process.0.try_wait().unwrap()).await;
    assert!(!status.success() && plane.log().contains("the managed node real"));
}

#[tokio::test]
async fn the_crds_and_the_offline_check_refuse_the_same_mistakes() {
    let Some(plane) = ControlPlane::with_crds().await else { return };
    let pool = || general_pool(&[]);
    let mistakes = [
        general_pool(&[test("kubernetes.io/hostname", "In", &["a"])]),
        general_pool(&[test("karpenter.sh/made-up", "Exists", &[])]),
        general_pool(&[test("team", "In", &[])]),
        general_pool(&[test("team", "Gt", &["x"])]),
        general_pool(&[test("team", "In", &["a"]).with("/minValues", 2)]),
        pool().with("/spec/weight", 0),
        pool().with("/spec/weight", 1).with("/spec/replicas", 1),
        pool().pod("expireAfter", "30d"),
        pool().with("/spec/disruption", json!({"consolidateAfter": "0s", "budgets": [{"nodes": "101%"}]})),
        pool().with(
            "/spec/disruption",
            json!({"consolidateAfter": "0s", "budgets": [{"nodes": "1", "schedule": "@daily"}]}),
        ),
        class().with("/spec/instanceProfile", "both"),
        class().with("/spec/tags", json!({"karpenter.sh/nodepool": "x"})),
        class().with("/spec/amiSelectorTerms", json!([{"id": "ami-1"}])),
    ];
    for object in mistakes {
        assert_eq!(plane.try_create(&object).await.map_err(|error| error.code).err(), Some(Some(422)), "{object}");
        assert!(joiner_manifests::Manifests::read(std::slice::from_ref(&object), None).is_err(), "{object}");
    }
    assert_eq!(plane.create(&pool()).await["spec"]["disruption"]["budgets"], json!([{"nodes": "10%"}]));
}

#[tokio::test]
async fn a_single_replica_with_surge_always_has_a_ready_endpoint_through_a_drift() {
    let Some(plane) = ControlPlane::with_crds().await else { return };
    let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web", "namespace": "default"}, "spec": {"selector": {"app": "web"}, "ports": [{"port": 80}]}});
    let web =
        deployment("web", 1, "500m", "512Mi").with("/spec/template/metadata/annotations/joiner.dev~1surge", "true");
    for object in [class(), general_pool(&[]), service, web] {
        plane.create(&object).await;
    }
    let _joiner = plane.start_joiner();
    let old = plane.running(1).await.remove(0);
    let slices =
        "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices?labelSelector=kubernetes.io/service-name%3Dweb";
    let is_served = |slice: &Value| {
        slice["endpoints"].as_array().is_some_and(|all| all.iter().any(|each| each["conditions"]["ready"] == true))
    };
    let before =
        eventually("the Service has an endpoint", async || plane.list(slices).await.into_iter().find(is_served)).await;
    plane
        .patch(&format!("{POOLS}/default"), json!({"spec": {"template": {"metadata": {"labels": {"revision": "2"}}}}}))
        .await;
    eventually("the old node is gone", async || plane.log().contains("deleted nodeclaim").then_some(())).await;
    assert_ne!(plane.running(1).await[0]["spec"]["nodeName"], old["spec"]["nodeName"]);

    // A watch from before the drift replays every state that the endpoints were in.
    let replay = format!(
        "{slices}&watch=true&timeoutSeconds=1&resourceVersion={}",
        before["metadata"]["resourceVersion"].as_str().unwrap()
    );
    let bytes = plane.api.send(http::Method::GET, &replay, None).await.unwrap();
    let states: Vec<Value> = serde_json::Deserializer::from_slice(&bytes)
        .into_iter::<Value>()
        .map(|event| event.unwrap()["object"].take())
        .collect();
    assert!(states.len() >= 2 && states.iter().all(is_served), "{states:#?}");
    let deployment = plane.api.json("GET", "/apis/apps/v1/namespaces/default/deployments/web", None).await.unwrap();
    assert_eq!(deployment["metadata"]["generation"], 1);
}
