//! Inputs that are too large, or that try to pass for output.

use joiner_testkit::*;
use serde_json::json;

use crate::*;

fn refusal(documents: &[Value]) -> String {
    joiner("plan -", lines_of(documents)).unwrap_err()
}

#[test]
fn too_many_volume_claims_are_refused() {
    let template =
        |index: usize| json!({"metadata": {"name": format!("data-{index}")}, "spec": claim_spec("gp3", "1Gi")});
    let set = stateful(deployment("db", 200_000, "1", "1Gi"), "gp3", "1Gi");
    let error = refusal(&[
        general_pool(&[]),
        set.with("/spec/volumeClaimTemplates", (0..20).map(template).collect::<Vec<_>>()),
    ]);
    assert!(error.contains("db") && error.contains("200000"), "{error}");
}

#[test]
fn a_static_pool_larger_than_any_cluster_is_refused() {
    let error = refusal(&[general_pool(&[]).with("/spec/replicas", 2_000_000_000)]);
    assert!(error.contains("spec.replicas") && error.contains("5000"), "{error}");
}

#[test]
fn a_negative_request_is_refused() {
    let error = refusal(&[general_pool(&[]), deployment("web", 1, "-1", "1Gi")]);
    assert!(error.contains("requests") && error.contains("below zero"), "{error}");
}

#[test]
fn a_pattern_with_many_stars_means_what_one_with_few_does() {
    let folder = Folder::with(&[("app.json", &lines_of(&[general_pool(&[]), web()]))]);
    let launches = |pattern: &str| {
        folder.write("day.yaml", format!("- {{at: 0s, soldOut: ['{pattern}']}}"));
        folder.json("simulate app.json --timeline day.yaml --duration 5m")["usdTotal"].clone()
    };
    let stars = "*".repeat(40);
    assert_eq!(launches(&format!("{stars}demand")), 0.0);
    assert_eq!(launches(&format!("{stars}spot")), launches("*spot"));
}

#[test]
fn a_line_break_in_a_name_forges_no_line() {
    let hostile = deployment("x", 1, "900", "1Gi").with("/metadata/name", "x\nBill: $0.01 an hour");
    let input = lines_of(&[general_pool(&[]), web(), hostile]);
    for line in ["plan -", "plan - -o wide", "simulate - --duration 10m", "status -f -"] {
        let text = joiner(line, &input).unwrap();
        assert!(text.contains("Bill: $0.01") && !text.contains("\nBill: $0.01"), "{text}");
    }
}
