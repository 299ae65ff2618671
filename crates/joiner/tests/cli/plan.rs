use joiner_testkit::*;
use serde_json::{Value, json};

use crate::*;

#[test]
fn a_plan_shows_nodes_the_bill_and_refusals() {
    let huge = WEB.replace("web", "huge").replace("cpu: 1", "cpu: 900");
    insta::assert_snapshot!(joiner(&format!("plan {POOLS} -"), format!("{WEB}---\n{huge}")).unwrap());
}

#[test]
fn the_example_is_planned_whole_and_spot_is_labelled_an_estimate() {
    let plan = json("plan examples/shop", "");
    let pods: usize = plan["nodes"].as_array().unwrap().iter().map(|node| node["pods"].as_array().unwrap().len()).sum();
    assert_eq!((pods, &plan["prices"]["spotIsEstimate"]), (59, &Value::Bool(true)));
    assert!(joiner("plan examples/shop", "").unwrap().contains("Spot is an estimate"));
}

#[test]
fn names_cannot_drive_the_terminal() {
    let output =
        joiner(&format!("plan {POOLS} -"), WEB.replace("web", "\"\\e[2Jweb\"").replace("cpu: 1", "cpu: 900")).unwrap();
    assert!(output.contains("web-0") && !output.contains('\u{1b}'));
}

#[test]
fn existing_nodes_get_a_consolidation() {
    let cluster = "kind: Node
metadata:
  name: big
  labels: {karpenter.sh/nodepool: services, node.kubernetes.io/instance-type: m5.4xlarge, topology.kubernetes.io/zone: us-east-1a, karpenter.sh/capacity-type: on-demand}
status: {allocatable: {cpu: 15, memory: 60Gi, pods: 200}}
---
kind: Pod
metadata: {name: small}
spec: {nodeName: big, containers: [{resources: {requests: {cpu: 1, memory: 2Gi}}}]}
";
    insta::assert_snapshot!(joiner(&format!("plan {POOLS} -"), cluster).unwrap());
}

/// The exit code, and the output.
fn what_if(changes: &[Value]) -> (i32, String) {
    let documents: Vec<String> = changes.iter().map(Value::to_string).chain([taken(&settled())]).collect();
    let output = run("plan - --detailed-exitcode", documents.join("\n"));
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn a_change_is_shown_as_a_diff() {
    let arm = pool(
        "default",
        &[test("kubernetes.io/arch", "In", &["arm64"]), test("karpenter.k8s.aws/instance-category", "In", &["c", "m"])],
    );
    let changes = [
        ("more replicas", web().with("/spec/replicas", 9)),
        ("fewer replicas", web().with("/spec/replicas", 2)),
        ("larger pods", deployment("web", 6, "3", "1Gi")),
        ("a new label on the pool", general_pool(&[]).with("/spec/template/metadata/labels/team", "a")),
        ("another architecture", arm),
        ("other user data", class().with("/spec/userData", "#!/bin/sh")),
        ("another image", class().with("/spec/amiSelectorTerms/0/alias", "al2023@v20260101")),
    ];
    let shown = changes.map(|(title, change)| {
        let (code, output) = what_if(&[change]);
        assert_eq!(code, 2, "{title}: {output}");
        format!("# {title}\n{output}")
    });
    insta::assert_snapshot!(shown.join("\n"));
}

#[test]
fn manifests_that_are_already_applied_change_nothing() {
    let (code, output) = what_if(&[class(), general_pool(&[]), web().with("/spec/replicas", Value::Null)]);
    assert!(code == 0 && output.starts_with("No node would be launched or removed."), "{output}");
    assert_eq!(what_if(&[web().with("/spec/replicas", "many")]).0, 1);
    assert_eq!(run("plan --detailed-exitcode --no-such-flag", "").status.code(), Some(1));
}

#[test]
fn an_export_with_workloads_and_their_pods_counts_each_pod_once() {
    let mut cluster = settled();
    let set = web()
        .with("/kind", "ReplicaSet")
        .with("/metadata/ownerReferences", json!([{"kind": "Deployment", "name": "web"}]));
    cluster.others.extend([web(), set, json!({"kind": "NodePool", "metadata": {"name": "broken"}, "spec": 7})]);
    let plan = json("plan -", cluster.export().to_string());
    assert_eq!(
        (&plan["hasEffect"], &plan["podsOnExistingNodes"], &plan["after"]["nodes"]),
        (&json!(false), &json!(0), &json!(3))
    );
}

#[test]
fn a_cluster_in_another_region_is_priced_by_the_built_in_catalogue_and_says_so() {
    let output = joiner("plan -", taken(&settled()).replace("us-east-1", "eu-west-2")).unwrap();
    assert!(
        output.contains("$0.4590 an hour for 3 nodes now")
            && output.contains("standing in for the cluster's own zones"),
        "{output}"
    );
}

#[test]
fn yaml_output_holds_what_json_does() {
    let yaml: Value = serde_saphyr::from_str(&joiner("plan examples/shop -o yaml", "").unwrap()).unwrap();
    assert_eq!(yaml, json("plan examples/shop", ""));
}
