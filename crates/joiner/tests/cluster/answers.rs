//! The commands that only read, on a live cluster.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use joiner_testkit::*;
use serde_json::{Value, json};

use crate::plane::{ControlPlane, eventually};

#[tokio::test]
async fn a_reader_gets_answers_and_writes_nothing() {
    let Some(plane) = ControlPlane::with_crds().await else { return };
    let _joiner = plane.start_joiner();
    for object in [class(), general_pool(&[]), one_per_node("web", 2)] {
        plane.create(&object).await;
    }
    plane.running(2).await;
    let (group, name) = ("rbac.authorization.k8s.io", json!({"name": "reader"}));
    let kinds = ["pods", "nodes", "nodepools", "nodeclaims", "ec2nodeclasses"];
    let subject = json!({"kind": "ServiceAccount", "name": "reader", "namespace": "people"});
    for object in [
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "people"}}),
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "reader", "namespace": "people"}}),
        json!({"apiVersion": format!("{group}/v1"), "kind": "ClusterRole", "metadata": name, "rules": [{"apiGroups": ["*"], "resources": kinds, "verbs": ["list", "watch"]}]}),
        json!({"apiVersion": format!("{group}/v1"), "kind": "ClusterRoleBinding", "metadata": name, "subjects": [subject], "roleRef": {"apiGroup": group, "kind": "ClusterRole", "name": "reader"}}),
    ] {
        plane.create(&object).await;
    }
    let file = plane.log_in("people", "reader").await;
    let ask = |line: &str| {
        let output = plane.joiner(&format!("{line} --kubeconfig {file}")).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    };
    let status = eventually("the role applies", async || Some(ask("status")).filter(|(code, _)| *code == 0)).await.1;
    assert!(status.contains("2 nodes and 2 pods") && status.contains("you may not list DaemonSet objects"), "{status}");

    plane.write("same.json", json!({"kind": "List", "items": [class(), general_pool(&[]), one_per_node("web", 2)]}));
    plane.write("label.json", general_pool(&[]).with("/spec/template/metadata/labels/team", "a"));
    let (same, changed) = (ask("plan same.json --detailed-exitcode"), ask("plan label.json --detailed-exitcode"));
    assert!(same.0 == 0 && changed.0 == 2 && changed.1.matches("NodePoolDrifted").count() == 2, "{same:?} {changed:?}");

    let mut watch =
        Process(plane.joiner(&format!("status --watch --kubeconfig {file}")).stdout(Stdio::piped()).spawn().unwrap());
    let mut view = BufReader::new(watch.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(view.any(|line| line.contains("2 nodes and 2 pods")));
    plane.create(&deployment("huge", 1, "900", "1Gi")).await;
    assert!(view.any(|line| line.contains("1 pod pending")));

    let is_refusal = |event: &Value| {
        event["reason"] == "FailedScheduling" && event["message"].as_str().unwrap().contains("NodePool")
    };
    let event =
        eventually("the controller says why", async || plane.list("/api/v1/events").await.into_iter().find(is_refusal))
            .await;
    let reason = event["message"].as_str().unwrap().split_once("NodePool").unwrap().1;
    assert!(ask("explain pod huge").1.contains(reason));
    assert!(plane.audit("people").iter().all(|event| ["list", "watch"].contains(&event["verb"].as_str().unwrap())));
}

#[tokio::test]
async fn the_answers_lead_with_the_controllers_events_and_with_its_death() {
    let Some(plane) = ControlPlane::with_crds().await else { return };
    let ask = |line: &str| String::from_utf8(plane.joiner(line).output().unwrap().stdout).unwrap();
    let joiner = plane.start_with(&[], &[general_pool(&[]), one_per_node("web", 1)]).await;
    plane.running(1).await;
    plane.create(&deployment("huge", 1, "900", "1Gi")).await;
    let has_event = |snapshot: &String| snapshot.contains("FailedScheduling");
    eventually("a snapshot has the controller's Event", async || Some(ask("snapshot")).filter(has_event)).await;
    assert!(!ask("status").contains("No controller"));

    plane.write("base.json", general_pool(&[]));
    plane.write("head.json", general_pool(&[]).with("/metadata/name", "renamed"));
    assert_eq!(plane.joiner("check --base base.json --head head.json").output().unwrap().status.code(), Some(3));
    assert!(ask("savings --for 2s --every 1s").contains("The snapshots cover only"));

    drop(joiner);
    plane.create(&deployment("late", 1, "30", "1Gi")).await;
    let has_outage = |status: &String| status.starts_with("Warning: No controller is running");
    eventually("the lease runs out", async || Some(ask("status")).filter(has_outage)).await;
    assert!(ask("explain pod late").starts_with("No controller is running"));
    assert!(ask("doctor").contains("no controller holds the lease"));
}
