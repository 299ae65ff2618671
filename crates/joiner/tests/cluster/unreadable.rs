//! An object that the API server accepts and Joiner cannot decode, as when the CRDs are newer than Joiner.

use joiner_testkit::*;
use serde_json::json;

use crate::controller::{CLAIMS, CLASSES, POOLS};
use crate::plane::{ControlPlane, eventually};

const POOL_CRD: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/nodepools.karpenter.sh";
const FIELD: &str = "spec.template.spec";

#[tokio::test]
async fn an_unreadable_pool_is_named_by_every_command_and_keeps_its_nodes() {
    let Some(plane) = ControlPlane::with_crds().await else { return };
    let mut crd = plane.api.json("GET", POOL_CRD, None).await.unwrap();
    let required =
        "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/template/properties/spec/required";
    crd.pointer_mut(required).unwrap().as_array_mut().unwrap().retain(|field| field != "requirements");
    plane.patch(POOL_CRD, json!({"spec": crd["spec"]})).await;
    for object in [class(), general_pool(&[]).with("/spec/disruption/consolidateAfter", "0s"), one_per_node("web", 1)] {
        plane.create(&object).await;
    }
    let _joiner = plane.start_joiner();
    plane.running(1).await;

    let pool = format!("{POOLS}/default");
    let newer = json!({"spec": {"template": {"spec": {"requirements": null}}}});
    eventually("the new CRD is served", async || plane.api.json("PATCH", &pool, Some(&newer)).await.ok()).await;
    plane.patch("/apis/apps/v1/namespaces/default/deployments/web", json!({"spec": {"replicas": 0}})).await;
    plane.running(0).await;

    let ask = |line: &str| {
        let output = plane.joiner(line).output().unwrap();
        (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    };
    for line in ["doctor", "teardown --yes"] {
        let (has_succeeded, text) = ask(line);
        assert!(!has_succeeded && text.contains(&format!("NodePool default cannot be read ({FIELD}: ")), "{text}");
        assert!(!text.contains("has lost its NodePool") && !text.contains("there is no NodePool"), "{text}");
    }
    for line in ["status", "plan --live", "explain nodepool default"] {
        let text = ask(line).1;
        assert!(text.contains("NodePool default") && text.contains(FIELD), "{line}: {text}");
    }
    assert!(ask("snapshot").1.contains("NodePool"));
    for path in [POOLS, CLASSES, CLAIMS] {
        assert!(plane.list(path).await[0]["metadata"]["deletionTimestamp"].is_null(), "{path}");
    }

    plane.patch(&pool, json!({"spec": general_pool(&[])["spec"]})).await;
    plane.has_logged("joiner", "deleted nodeclaim").await;
    assert!(ask("doctor").1.contains("every object can be read"));
}
