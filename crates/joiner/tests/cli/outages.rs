//! What `status` and `explain` say when the cluster shows that things are not as they should be.

use joiner_testkit::*;
use serde_json::json;

use crate::*;

fn lease(renewed: &str) -> Value {
    json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease",
        "metadata": {"name": "karpenter-leader-election", "namespace": "kube-system", "uid": "lease"},
        "spec": {"holderIdentity": "joiner-0", "leaseDurationSeconds": 15, "renewTime": renewed}})
}

fn warning(pod: &str, at: &str, message: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Event", "metadata": {"name": at, "namespace": "default", "uid": at},
        "involvedObject": {"kind": "Pod", "namespace": "default", "name": pod},
        "type": "Warning", "reason": "FailedScheduling", "message": message, "lastTimestamp": at})
}

fn with_pending_pod() -> Stored {
    let mut cluster = settled();
    cluster.others.push(stored_pod(&web(), 6, None));
    cluster
}

/// Only a snapshot of a live cluster has leases and Events, so they are added to this one.
fn answers(cluster: &Stored, activity: &[Value]) -> [String; 2] {
    let mut snapshot: Value = serde_json::from_str(&taken(cluster)).unwrap();
    snapshot["items"].as_array_mut().unwrap().extend_from_slice(activity);
    ["explain pod web-7d9f-6 -f -", "status -f -"].map(|line| joiner(line, snapshot.to_string()).unwrap())
}

#[test]
fn a_lease_that_has_run_out_leads_every_answer() {
    for text in answers(&with_pending_pod(), &[lease("2026-01-05T09:40:00.000000Z")]) {
        let first = text.lines().next().unwrap();
        assert!(first.contains("No controller is running") && first.contains("20m ago, by joiner-0"), "{text}");
        assert!(!text.contains("and gets") && !text.contains("can launch for it"), "{text}");
    }
    for text in answers(&with_pending_pod(), &[lease("2026-01-05T09:59:58.000000Z")]) {
        assert!(!text.contains("No controller"), "{text}");
    }
}

#[test]
fn no_node_is_promised_while_the_pool_is_sold_out() {
    let mut cluster = with_pending_pod();
    let events = [
        warning("web-7d9f-6", "2026-01-05T09:58:00Z", "every offering is sold out"),
        warning("web-7d9f-6", "2026-01-05T07:00:00Z", "an old story"),
    ];
    let excluded = condition("AllOfferingsUsable", "False", "InsufficientCapacity", "c6a.large in us-east-1a");
    cluster.others[1] = general_pool(&[]).with("/status/conditions", json!([excluded]));
    for text in answers(&cluster, &events) {
        assert!(text.contains("has exclusions: c6a.large") && text.contains("every offering is sold out"), "{text}");
        assert!(["and gets", "can launch for it", "old story"].iter().all(|words| !text.contains(words)), "{text}");
    }
}

#[test]
fn a_node_is_found_by_its_instance_and_every_blocker_is_named() {
    let mut cluster = settled();
    cluster.machines[0].node["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"] = json!("true");
    cluster.machines[0].pods[0]["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"] = json!("true");
    cluster.others.push(disruption_budget("web", 0));
    let provider_id = cluster.machines[0].node["spec"]["providerID"].as_str().unwrap();
    let instance = provider_id.rsplit('/').next().unwrap();
    let answer = json(&format!("explain node {instance} -f -"), taken(&cluster));
    assert_eq!(answer["blockers"], json!(["NodeProtected", "PodProtected", "DisruptionBudget"]));
}

#[test]
fn an_instance_that_has_not_joined_is_part_of_the_bill() {
    let status = json("status -f -", taken(&status::eventful()));
    assert_eq!(status["unjoined"], json!({"nodes": 1, "usdPerHour": 0.0765}));
    assert_eq!((&status["usdPerHour"], &status["pools"][0]["usdPerHour"]), (&json!(0.5355), &json!(0.5355)));
}
