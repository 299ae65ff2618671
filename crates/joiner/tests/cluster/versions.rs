//! Clusters with the CRDs and the objects of Karpenter 1.14, of 1.15, and of a made-up later release.

use joiner_testkit::*;
use serde_json::{Value, json};

use crate::controller::{CLAIMS, CLASSES, POOLS, condition, http_get};
use crate::plane::{ControlPlane, eventually};

const POOL_CRD: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/nodepools.karpenter.sh";
const SCHEMA: &str = "/spec/versions/0/schema/openAPIV3Schema";
const DISRUPTION: &str = "/properties/spec/properties/disruption/properties";
const HASH_VERSION: &str = "karpenter.k8s.aws/ec2nodeclass-hash-version";

impl ControlPlane {
    /// Makes the NodePool CRD another project's, with this change to its schema.
    async fn install_pool_crd(&self, pointer: &str, value: Value) {
        let crd = self.api.json("GET", POOL_CRD, None).await.unwrap();
        let crd = crd.with(&format!("{SCHEMA}/description"), "Another's").with(&format!("{SCHEMA}{pointer}"), value);
        self.patch(POOL_CRD, json!({"spec": crd["spec"]})).await;
        let document = async || self.api.json("GET", "/openapi/v3/apis/karpenter.sh/v1", None).await.ok();
        eventually("the CRD is published", async || {
            document().await.filter(|all| all.to_string().contains("Another's"))
        })
        .await;
    }
}

#[tokio::test]
async fn the_release_that_is_followed_decides_the_hash_and_the_labels_of_metrics() {
    let reasons = format!("{DISRUPTION}/budgets/items/properties/reasons/items/enum");
    let newer_gates = "TerminateFirstDrift=false,WarmPools=true";
    for (crd_reasons, gates, hash_version) in [
        (Some(json!(["Drifted"])), newer_gates, "v5"),
        (Some(json!(["Drifted", "Unhealthy"])), "", "v6"),
        (None, "", "v5"),
        (None, newer_gates, "v6"),
    ] {
        let Some(plane) = ControlPlane::with_crds().await else { return };
        if let Some(known) = crd_reasons {
            plane.install_pool_crd(&reasons, known).await;
        }
        let joiner = plane.start_with(&[("FEATURE_GATES", gates)], &[general_pool(&[]), one_per_node("web", 1)]).await;
        plane.running(1).await;
        assert_eq!(plane.list(CLASSES).await[0]["metadata"]["annotations"][HASH_VERSION], hash_version);
        let metrics = http_get(joiner.metrics, "/metrics");
        let has = |text: &str| metrics.contains(text);
        assert!(has(r#"allowed_disruptions{nodepool="default",reason="Drifted"}"#));
        for newer in [r#"allowed_disruptions{nodepool="default",reason="drifted"}"#, "dynamic_resources="] {
            assert_eq!(has(newer), hash_version == "v6", "{newer}");
        }
        assert_eq!(plane.log().contains(r#""gate":"WarmPools""#), gates == newer_gates);
    }
}

#[tokio::test]
async fn a_field_of_a_later_release_is_named_by_every_command_and_keeps_the_pools_nodes() {
    let Some(plane) = ControlPlane::with_crds().await else { return };
    plane.install_pool_crd(&format!("{DISRUPTION}/minimumAge"), json!({"type": "string"})).await;
    let pool = general_pool(&[]).with("/spec/disruption", json!({"minimumAge": "24h", "consolidateAfter": "0s"}));
    plane.create(&pool).await;
    let ask = |line: &str| {
        let output = plane.joiner(line).output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    assert!(ask("doctor").contains("NodePool default: Joiner does not know the field spec.disruption.minimumAge"));

    let _joiner = plane.start_with(&[], &[one_per_node("web", 1)]).await;
    plane.running(1).await;
    plane.patch("/apis/apps/v1/namespaces/default/deployments/web", json!({"spec": {"replicas": 0}})).await;
    plane.running(0).await;
    let stored = plane.list(POOLS).await.remove(0);
    assert_eq!(stored["spec"]["disruption"]["minimumAge"], "24h");
    assert_eq!(condition(&stored, "AllFieldsKnown")["status"], "False");
    assert!(plane.list("/api/v1/events").await.iter().any(|event| event["reason"] == "UnknownField"));
    let node = plane.list(CLAIMS).await[0]["status"]["nodeName"].as_str().unwrap().to_owned();
    for line in ["status", "plan --live", "snapshot --anonymize", &format!("explain node {node}")] {
        assert!(ask(line).contains("spec.disruption.minimumAge"), "{line}: {}", ask(line));
    }

    let leave = json!({"metadata": {"annotations": {"joiner.dev/ignore-fields": "minimumAge"}}});
    plane.patch(&format!("{POOLS}/default"), leave).await;
    plane.has_logged("joiner", "deleted nodeclaim").await;
}
