//! The manifests and flags of Karpenter 1.15, and of a made-up later release.

use joiner_testkit::*;
use serde_json::{Value, json};

use crate::{joiner, run};

fn list(documents: &[Value]) -> String {
    json!({"apiVersion": "v1", "kind": "List", "items": documents}).to_string()
}

fn with_class(class: Value) -> String {
    list(&[class, pool("default", &[types(&["m6i.large"])]), deployment("web", 8, "10m", "10Mi")])
}

#[test]
fn a_plan_counts_on_the_value_of_an_expression_and_refuses_one_that_cannot_work() {
    let with_max_pods = |expression: &str| with_class(class().with("/spec/kubelet/maxPods", expression));
    assert!(joiner("plan -", with_max_pods("vcpus")).unwrap().contains("4 new nodes for 8 pods"));
    for (flags, expression, complaint) in [
        ("", "cpus * 2", "names cpus, which does not exist"),
        ("", "vcpus *", "neither an amount nor a CEL expression"),
        (" --aws-feature-gates NodeClassCEL=false", "vcpus", "NodeClassCEL=true"),
    ] {
        let error = joiner(&format!("plan -{flags}"), with_max_pods(expression)).unwrap_err();
        assert!(error.contains("EC2NodeClass default") && error.contains("spec.kubelet.maxPods"), "{error}");
        assert!(error.contains(complaint), "{error}");
    }
}

#[test]
fn an_unknown_field_is_a_mistake_in_a_manifest_unless_its_object_lets_joiner_do_without_it() {
    let newer = class().with("/spec/hibernation/enabled", true);
    assert!(joiner("plan -", with_class(newer.clone())).unwrap_err().contains("spec.hibernation: no such field"));
    let excused = newer.with("/metadata/annotations/joiner.dev~1ignore-fields", "hibernation");
    assert!(joiner("plan -", with_class(excused)).unwrap().contains("1 new node"));
}

#[test]
fn an_unknown_gate_gets_a_warning_and_a_misspelt_one_an_error() {
    for flag in ["--feature-gates", "--aws-feature-gates"] {
        let output = run(&format!("plan - {flag} TerminateFirstExpiry=true"), with_class(class()));
        let warning = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success() && warning.contains("the gate TerminateFirstExpiry is unknown"), "{warning}");
    }
    let error = joiner("plan - --feature-gates NodeRepiar=true", with_class(class())).unwrap_err();
    assert!(error.contains("did you mean NodeRepair?"), "{error}");
}

#[test]
fn a_plan_follows_the_schedulers_default_spread_and_names_a_mistake_in_it() {
    let plan = |constraint: Value| {
        let config = json!({"podTopologySpread": {"defaultConstraints": [constraint]}});
        joiner(&format!("plan - --scheduler-config {config}"), with_class(class()))
    };
    let by_host = json!({"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "DoNotSchedule"});
    assert!(plan(by_host.clone().with("/minDomains", 8)).unwrap().contains("8 new nodes for 8 pods"));
    let error = plan(by_host.with("/maxSkew", 0)).unwrap_err();
    assert!(error.contains("defaultConstraints[0]: set maxSkew"), "{error}");
}
