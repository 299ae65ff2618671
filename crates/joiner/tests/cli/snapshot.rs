use joiner_testkit::*;
use serde_json::{Value, json};

use crate::*;

/// Wherever "secret" stands, no snapshot may show it; wherever "acme" does, no anonymous one.
fn private_cluster() -> Stored {
    let pool = general_pool(&[])
        .with("/metadata/name", "acme-pool")
        .with("/spec/template/metadata", json!({"labels": {"acme.com/team": "acme"}, "annotations": {"a": "secret"}}));
    let container = json!({"name": "acme", "image": "secret", "command": ["secret"], "args": ["secret"], "env": [{"name": "A", "value": "secret"}], "resources": {"requests": {"cpu": 1, "acme.com/widget": 0}}});
    let workload = (deployment("acme", 1, "1", "1Gi").with("/metadata/namespace", "acme").pod("containers/0", container))
        .pod("volumes", json!([{"name": "a", "secret": {"secretName": "secret"}}, {"name": "acme", "ephemeral": {"volumeClaimTemplate": {"a": "secret"}}}]))
        .pod("tolerations", json!([{"key": "acme", "value": "acme"}]))
        .with("/spec/template/metadata/annotations/kubectl.kubernetes.io~1last-applied-configuration", "secret");
    let class = class().with("/spec/userData", "secret").with("/spec/role", "secret").with("/spec/tags/a", "secret");
    let others = vec![pool.clone(), class, json!({"kind": "Secret", "metadata": {"name": "secret"}})];
    Stored {
        machines: vec![StoredMachine::new("acme-node", &pool, "c6a.large", "us-east-1a").running(&workload, 0..1)],
        others,
    }
}

#[test]
fn a_snapshot_holds_no_secret_and_an_anonymous_one_no_name() {
    let named = taken(&private_cluster());
    let anonymous = joiner("snapshot --anonymize -f -", &named).unwrap();
    assert!(named.contains("acme") && !named.contains("secret") && !anonymous.contains("acme"), "{anonymous}");
    assert_eq!(joiner("snapshot -f -", &named).unwrap(), named);
    insta::assert_snapshot!(named + &anonymous);
}

#[test]
fn random_clusters_get_the_same_plan_from_an_export_and_from_either_snapshot() {
    let without_names = |plan: &Value| {
        let count = |list: &Value| list.as_array().map(Vec::len);
        let node =
            |node: &Value| json!([node["instanceType"], node["zone"], node["capacityType"], count(&node["pods"])]);
        let each = |list: &Value, of: &dyn Fn(&Value) -> Value| {
            list.as_array().into_iter().flatten().map(of).collect::<Value>()
        };
        let refused: usize =
            plan["unplaced"].as_array().unwrap().iter().filter_map(|group| count(&group["pods"])).sum();
        json!([each(&plan["nodes"], &node), plan["after"], plan["podsOnExistingNodes"], refused])
    };
    for seed in 0..25 {
        let as_stored = |each: Value| {
            if each["kind"] != "Deployment" {
                return vec![each];
            }
            let replicas = each["spec"]["replicas"].as_u64().unwrap() as usize;
            (0..replicas).map(|ordinal| stored_pod(&each, ordinal, None)).collect()
        };
        let cluster = Stored {
            others: random_case(seed).into_iter().flat_map(as_stored).chain([class()]).collect(),
            machines: settled().machines,
        };
        let (named, expected) = (taken(&cluster), json("plan -", cluster.export().to_string()));
        let (plan, anonymous) =
            (json("plan -", &named), json("plan -", joiner("snapshot --anonymize -f -", &named).unwrap()));
        for part in ["nodes", "unplaced", "consolidation"] {
            assert_eq!(plan[part], expected[part], "seed {seed}");
        }
        assert_eq!(without_names(&anonymous), without_names(&expected), "seed {seed}");
    }
}
