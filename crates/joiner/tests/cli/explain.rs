use joiner_api::keys;
use joiner_testkit::*;
use serde_json::{Value, json};

use crate::*;

/// Checks the code and the length, and returns the text under a title.
fn explained(question: &str, input: &str, code: &str) -> String {
    let line = format!("explain {question} -f -");
    let (text, found) = (joiner(&line, input).unwrap(), json(&line, input));
    assert!(found["code"] == code && text.lines().count() <= 10, "{code}, but {}:\n{text}", found["code"]);
    format!("# {code}\n{text}")
}

fn lines(documents: &[Value]) -> String {
    documents.iter().map(|each| format!("{each}\n")).collect()
}

#[test]
fn every_refusal_has_its_rule_and_its_fix() {
    let small = || pool("default", &[types(&["c6a.large", "r6a.large", "c6a.xlarge"])]);
    let in_one_zone = || pool("default", &[types(&["c6a.large"]), test(keys::ZONE, "In", &["us-east-1a"])]);
    let app = |cpu: &str, memory: &str| deployment("app", 1, cpu, memory);
    let (one, two) = (|| app("1", "1Gi"), || app("1", "1Gi").with("/spec/replicas", 2));
    let port = |workload: Value| workload.pod("containers/0/ports", json!([{"containerPort": 80, "hostPort": 80}]));
    let with_claim = || one().pod("volumes", json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]));
    let claim = json!({"kind": "PersistentVolumeClaim", "metadata": {"name": "data", "annotations": {"pv.kubernetes.io/bind-completed": "yes"}}, "spec": {"volumeName": "disk"}});
    let volume = json!({"kind": "PersistentVolume", "metadata": {"name": "disk"}, "spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [test(keys::ZONE, "In", &["us-east-1b"])]}]}}}});
    let tainted = |pool: Value| pool.pod("taints", json!([{"key": "team", "value": "a", "effect": "NoSchedule"}]));
    let cases = [
        ("NeedsNode", vec![small(), one()]),
        ("NoPool", vec![small().with("/spec/replicas", 0), one()]),
        ("NoInstanceType", vec![pool("default", &[types(&["c6a.large"]), test(keys::ARCH, "In", &["arm64"])]), one()]),
        ("Taint", vec![tainted(small()), one()]),
        ("Taint", vec![tainted(general_pool(&[])), one().pod("nodeSelector", json!({keys::ARCH: "arm64"}))]),
        ("Selector", vec![small(), one().pod("nodeSelector", json!({"team": "a"}))]),
        ("Selector", vec![small(), one().pod("nodeSelector", json!({keys::ZONE: "us-east-1z"}))]),
        ("TooLarge", vec![general_pool(&[]), one().pod("containers/0/resources/requests/nvidia.com~1gpu", 1)]),
        ("TooLarge", vec![general_pool(&[]), app("2000", "1Gi")]),
        ("TooLarge", vec![small(), app("3", "12Gi")]),
        ("Limit", vec![small().with("/spec/limits/cpu", 2), app("1500m", "1Gi").with("/spec/replicas", 4)]),
        ("MinValues", vec![small().pod("requirements/0/minValues", 3), app("3", "1Gi")]),
        ("HostPort", vec![small(), port(daemon_set("proxy", "10m", "10Mi")), port(one())]),
        (
            "Spread",
            vec![
                in_one_zone(),
                two().pod("topologySpreadConstraints", json!([spread("app", keys::ZONE, 1).with("/minDomains", 2)])),
            ],
        ),
        ("Affinity", vec![small(), one().pod("affinity", affinity("podAffinity", "absent", keys::ZONE))]),
        ("AntiAffinity", vec![in_one_zone(), two().pod("affinity", affinity("podAntiAffinity", "app", keys::ZONE))]),
        ("Volume", vec![small(), with_claim()]),
        ("VolumeTopology", vec![in_one_zone(), with_claim(), claim, volume]),
        ("Unsupported", vec![small(), one().pod("resourceClaims", json!([{"name": "gpu"}]))]),
        (
            "Taint",
            (0..9)
                .map(|index| tainted(small()).with("/metadata/name", format!("pool-{index}")))
                .chain([one()])
                .collect(),
        ),
    ];
    insta::assert_snapshot!(cases.map(|(code, documents)| explained("pod app", &lines(&documents), code)).join("\n"));
}

/// One node that is far too large for its pod.
fn wasteful() -> Stored {
    let machine = StoredMachine::new("big", &general_pool(&[]), "m5.4xlarge", "us-east-1a").running(&web(), 0..1);
    Stored { machines: vec![machine], others: vec![general_pool(&[]), class()] }
}

#[test]
fn every_blocker_is_named_with_its_end() {
    const DO_NOT_DISRUPT: &str = "/metadata/annotations/karpenter.sh~1do-not-disrupt";
    fn set(object: &mut Value, pointer: &str, value: impl Into<Value>) {
        *object = object.take().with(pointer, value);
    }
    fn mark(cluster: &mut Stored, kind: &str, status: &str, reason: &str, message: &str) {
        let all = cluster.machines[0].claim["status"]["conditions"].as_array_mut().unwrap();
        all.retain(|each| each["type"] != kind);
        all.push(condition(kind, status, reason, message));
    }
    type Edit = fn(&mut Stored);
    let cases: [(&str, Edit); 25] = [
        ("Underutilized", |_| {}),
        ("Empty", |cluster| cluster.machines[0].pods.clear()),
        ("Drifted", |cluster| mark(cluster, "Drifted", "True", "AMIDrift", "")),
        ("Unmanaged", |cluster| set(&mut cluster.machines[0].node, "/spec/providerID", "other")),
        ("NoPool", |cluster| drop(cluster.others.remove(0))),
        ("StaticPool", |cluster| set(&mut cluster.others[0], "/spec/replicas", 1)),
        ("BadSettings", |cluster| set(&mut cluster.others[0], "/metadata/annotations/joiner.dev~1min-saving", "lots")),
        ("Starting", |cluster| {
            mark(cluster, "Initialized", "Unknown", "StartupTaintsExist", "the taint cni is still there")
        }),
        ("Leaving", |cluster| {
            set(&mut cluster.machines[0].claim, "/metadata/deletionTimestamp", NOW);
            mark(cluster, "Drained", "Unknown", "Draining", "PodDisruptionBudget default/web");
        }),
        ("NeverConsolidated", |cluster| set(&mut cluster.others[0], "/spec/disruption/consolidateAfter", "Never")),
        ("NotEmpty", |cluster| {
            set(
                &mut cluster.others[0],
                "/spec/disruption",
                json!({"consolidateAfter": "0s", "consolidationPolicy": "WhenEmpty"}),
            );
        }),
        ("NotQuiet", |cluster| set(&mut cluster.others[0], "/spec/disruption/consolidateAfter", "12h")),
        ("NodeProtected", |cluster| set(&mut cluster.machines[0].node, DO_NOT_DISRUPT, "true")),
        ("PodProtected", |cluster| set(&mut cluster.machines[0].pods[0], DO_NOT_DISRUPT, "true")),
        ("PodProtected", |cluster| set(&mut cluster.machines[0].pods[0], DO_NOT_DISRUPT, "11h")),
        ("DisruptionBudget", |cluster| cluster.others.push(disruption_budget("web", 0))),
        ("DisruptionBudget", |cluster| {
            cluster.others.push(disruption_budget("web", 1).with("/status/disruptionsAllowed", 0))
        }),
        ("TwoDisruptionBudgets", |cluster| {
            cluster
                .others
                .extend([disruption_budget("web", 1), disruption_budget("web", 1).with("/metadata/name", "twin")]);
        }),
        ("PoolBudget", |cluster| {
            let shut = |schedule: &str| json!({"nodes": "0", "schedule": schedule, "duration": "8h"});
            let budgets = json!([{"nodes": "1"}, shut("0 9 * * mon-fri"), shut("0 15 * * *")]);
            set(&mut cluster.others[0], "/spec/disruption", json!({"consolidateAfter": "0s", "budgets": budgets}));
        }),
        ("BudgetInUse", |cluster| {
            let mut broken = StoredMachine::new("broken", &general_pool(&[]), "c6a.large", "us-east-1a");
            set(&mut broken.claim, "/metadata/deletionTimestamp", NOW);
            cluster.machines.push(broken);
        }),
        ("Paused", |cluster| {
            cluster.others.push(json!({"kind": "Namespace", "metadata": {"name": "kube-system", "labels": {"joiner.dev/paused": "true"}}}));
        }),
        ("NoPrice", |cluster| {
            set(&mut cluster.machines[0].claim, "/metadata/labels/node.kubernetes.io~1instance-type", "z9.large")
        }),
        ("NoRoom", |cluster| {
            mark(cluster, "Drifted", "True", "AMIDrift", "");
            set(&mut cluster.machines[0].pods[0], "/spec/nodeSelector/team", "gone");
        }),
        ("NoSaving", |cluster| {
            set(&mut cluster.machines[0].pods[0], "/spec/nodeSelector/node.kubernetes.io~1instance-type", "m5.4xlarge")
        }),
        ("NoSaving", |cluster| {
            set(&mut cluster.others[0], "/spec/template/spec/requirements/3/values/0", "spot");
            set(&mut cluster.machines[0].claim, "/metadata/labels/karpenter.sh~1capacity-type", "spot");
            set(&mut cluster.machines[0].node, "/metadata/labels/karpenter.sh~1capacity-type", "spot");
        }),
    ];
    let answers = cases.map(|(code, edit)| {
        let mut cluster = wasteful();
        edit(&mut cluster);
        explained("node big", &taken(&cluster), code)
    });
    insta::assert_snapshot!(answers.join("\n"));
}

#[test]
fn pools_claims_and_pods_that_wait_for_nothing() {
    let input = taken(&crate::status::eventful());
    let questions = [
        ("nodepool default", "Ready"),
        ("nodepool orphan", "NotReady"),
        ("nodeclaim claim-booting", "Starting"),
        ("nodeclaim claim-node-1", "NoSaving"),
        ("pod web", "HasRoom"),
        ("pod web-7d9f-0", "Bound"),
        ("po huge -n jobs", "TooLarge"),
    ];
    let mistakes = ["pod huge", "node nod-1", "nodepool zzz"]
        .map(|question| joiner(&format!("explain {question} -f -"), &input).unwrap_err());
    insta::assert_snapshot!(
        questions.map(|(question, code)| explained(question, &input, code)).join("\n") + "\n" + &mistakes.concat()
    );
}
