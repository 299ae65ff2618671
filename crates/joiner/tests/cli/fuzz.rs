//! Damaged input must be read or refused, and never panic. Timelines and queue messages are fuzzed beside their
//! parsers.

use joiner_api::{Quantity, format_duration, parse_duration};
use joiner_manifests::Manifests;
use joiner_testkit::*;
use serde_json::{Value, json};

#[test]
fn a_quantity_that_is_read_survives_being_written() {
    let read = mutations(&["1", "250m", "1.5Gi", "12e3", "0.1n", "-3Ki", "8Ei"], 20_000)
        .filter_map(|text| Some((Quantity::parse(&text)?, text)));
    let count = read
        .inspect(|(amount, text)| assert_eq!(Quantity::parse(&amount.to_string()), Some(*amount), "{text}"))
        .count();
    assert!(count > 1000);
}

#[test]
fn a_duration_that_is_read_survives_being_written() {
    let read = mutations(&["1h30m", "500ms", "720h", "1.5s", "0s", "3us"], 20_000)
        .filter_map(|text| Some((parse_duration(&text)?, text)));
    let seconds = |span: std::time::Duration| span.as_secs();
    let count = read
        .inspect(|(span, text)| {
            assert_eq!(parse_duration(&format_duration(*span)).map(seconds), Some(seconds(*span)), "{text}")
        })
        .count();
    assert!(count > 1000);
}

#[test]
fn whatever_selectors_are_read_can_be_planned_for() {
    let nodes = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{"matchExpressions": [test("karpenter.k8s.aws/instance-cpu", "Gt", &["1"])]}]}});
    let rules = [
        json!({"affinity": {"nodeAffinity": nodes}}),
        json!({"affinity": affinity("podAntiAffinity", "web", "kubernetes.io/hostname")}),
        json!({"topologySpreadConstraints": [spread("web", "topology.kubernetes.io/zone", 1).with("/minDomains", 2)]}),
        json!({"tolerations": [{"key": "a", "operator": "Gt", "value": "1"}], "nodeSelector": {"kubernetes.io/arch": "amd64"}}),
    ]
    .map(|each| each.to_string());
    let (types, mut planned) = (catalog(|name| CASE_TYPES.contains(&name)), 0);
    for text in mutations(&rules.each_ref().map(String::as_str), 3000) {
        let Ok(Value::Object(fields)) = serde_json::from_str(&text) else { continue };
        let mut workload = deployment("web", 3, "1", "1Gi");
        workload["spec"]["template"]["spec"].as_object_mut().unwrap().extend(fields);
        let Ok(manifests) = Manifests::read(&[pool("default", &[]), workload], None) else { continue };
        let snapshot = snapshot_of(&manifests, |_| types.clone());
        let plan = joiner_solver::solve(&snapshot, Default::default());
        assert_eq!(joiner_check::judge(&snapshot, &plan).err(), None, "{text}");
        planned += 1;
    }
    assert!(planned > 200);
}
