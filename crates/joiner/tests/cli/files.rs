//! Files as people really have them.

use crate::*;

#[test]
fn files_from_windows_and_lists_read_the_same() {
    let bill = |input: Vec<u8>| json(&format!("plan {POOLS} -"), input)["usdPerHour"].clone();
    let wide: Vec<u8> =
        format!("\u{feff}{}", WEB.replace('\n', "\r\n")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let list = format!("kind: List\nitems:\n- {}", WEB.replace('\n', "\n  "));
    assert_eq!([bill(wide), bill(list.into())], [0.153, 0.153]);
}

#[test]
fn a_mistake_is_named_by_file_line_field_and_fix() {
    let pools = include_str!("../../../../examples/shop/nodepools.yaml");
    let inputs = [
        pools.replace("consolidateAfter: 1m", "consolidateAftr: 1m"),
        pools.replace("operator: Gt", "operator: Greater"),
        format!("{pools}---\n{}", WEB.replace("1Gi", "1GB")),
        format!("{pools}---\n{}", WEB.replace("replicas: 3", "replicas: -3")),
        format!("{pools}---\n{}", WEB.replace("Deployment", "Deploymnt")),
        WEB.replace("  replicas", "\treplicas"),
        WEB.replace("1Gi", "512m"),
        WEB.replace("requests", "requets"),
        WEB.replace("      containers", "      nodeselector: {a: b}\n      containers"),
        WEB.replace("replicas: 3", "replicas: {{ .Values.replicas }}"),
        format!("{{{{- if .Values.enabled }}}}\n{WEB}{{{{- end }}}}"),
        pools.replace("karpenter.sh/v1", "karpenter.sh/v1beta1"),
        "apiVersion: karpenter.sh/v1alpha5\nkind: Provisioner\nmetadata: {name: old}".into(),
        r#"{"apiVersion": "joiner.dev/v2", "kind": "Snapshot", "items": {}}"#.into(),
        WEB.to_owned(),
    ];
    insta::assert_snapshot!(inputs.map(|input| joiner("plan -", input).unwrap_err()).concat());
}

#[test]
fn every_way_to_write_a_workload_gives_the_same_plan() {
    let anchored = "# first\n---\n---\nkind: Deployment
x: &small {cpu: 1, memory: 9Gi}
metadata: {name: web}
spec: {replicas: 3, template: {spec: {containers: [{resources: {requests: {<<: *small, memory: 1Gi}}}]}}}\n---\n# last\n";
    let nested = WEB.split_once("spec:\n").unwrap().1.replace("replicas", "parallelism").replace("\n", "\n    ");
    let as_json = deployment("web", 3, "1", "1Gi").with("/spec/template/metadata", Value::Null);
    let spellings = [
        ("1000m", "1024Mi"),
        ("1.0", "1073741824"),
        ("\"1e0\"", "1073741824e0"),
        ("+1", "1048576Ki"),
        ("0.001k", "1.073741824G"),
    ];
    let mut inputs = vec![
        anchored.to_owned(),
        format!("\u{feff}{WEB}"),
        format!("kind: CronJob\nmetadata: {{name: web}}\nspec:\n  jobTemplate:\n    spec:\n    {nested}"),
        format!("---\n# Source: chart/a.yaml\nkind: ConfigMap\ndata: {{a: \"{{{{ x }}}}\"}}\nitems: 7\n---\n{WEB}"),
        as_json.to_string(),
        format!(
            "{:#}\n{}",
            serde_json::json!({"kind": "DeploymentList", "items": [as_json.with("/kind", Value::Null)]}),
            r#"{"kind": "List"}"#
        ),
    ];
    inputs.extend(spellings.map(|(cpu, memory)| WEB.replace("cpu: 1", &format!("cpu: {cpu}")).replace("1Gi", memory)));
    let nodes = |input: &str| json(&format!("plan {POOLS} -"), input)["nodes"].take();
    let expected = nodes(WEB);
    for input in &inputs {
        assert_eq!(nodes(input), expected, "{input}");
    }
}

#[test]
fn a_kustomize_folder_with_unexpanded_variables_is_read() {
    let folder = tempfile::tempdir().unwrap();
    let pools = include_str!("../../../../examples/shop/nodepools.yaml").replace("shop-nodes", "Node-${CLUSTER_NAME}");
    std::fs::create_dir_all(folder.path().join("a/b")).unwrap();
    for (name, text) in [
        ("kustomization.yaml", "resources: [a]"),
        ("a/pools.YML", &pools.replace("shop}", "\"${CLUSTER_NAME}\"}")),
        ("a/b/web.yaml", WEB),
    ] {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    assert_eq!(json(&format!("plan {}", folder.path().display()), "")["usdPerHour"], 0.153);
}

#[test]
fn a_file_past_a_limit_is_refused_by_name() {
    let levels =
        (1..12).map(|level| format!("l{level}: &l{level} [{}]\n", vec![format!("*l{}", level - 1); 9].join(",")));
    let long = "x".repeat(1 << 20);
    let inputs = [
        format!("{{\"a\":{}", "[".repeat(100_000)),
        format!("a: {}{}", "[".repeat(100), "]".repeat(100)),
        format!("l0: &l0 lol\n{}", levels.collect::<String>()),
        format!("[{}]", "0,".repeat(2 << 20)),
        "---\na: 1\n".repeat(1_000_001),
        format!("a: &a {long}\nitems:\n{}", "- *a\n".repeat(1000)),
        format!("{{\"kind\":\"Pod\",\"a\":\"{}\"}}", long.repeat(4)),
        format!("{{\"kind\":\"List\",\"items\":[{}0]}}", "0,".repeat(1_000_001)),
    ];
    insta::assert_snapshot!(inputs.map(|input| joiner("plan -", input).unwrap_err()).concat());
}

/// The error for a file that is read beside the example's pools.
fn refusal(input: impl AsRef<[u8]>) -> String {
    joiner(&format!("plan {POOLS} -"), input).unwrap_err()
}

#[test]
fn yaml_and_json_read_the_same_in_every_unicode_encoding() {
    let plan = |input: &[u8]| joiner(&format!("plan {POOLS} - -o json"), input).unwrap();
    for clean in [format!("# Größe 🙂\n{WEB}"), format!("{:#}", web())] {
        let expected = plan(clean.as_bytes());
        let marked = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
        let little: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for saved in [marked.as_bytes(), &little, &big] {
            assert_eq!(plan(saved), expected);
        }
    }
}

#[test]
fn text_in_another_encoding_is_refused_at_its_line() {
    let error = refusal(b"kind: Pod\n# Gr\xf6\xdfe\n");
    assert_eq!(error, "error: standard input:2: this is not UTF-8 text; save it as UTF-8\n");
}

#[test]
fn a_bad_indent_is_not_blamed_on_a_placeholder() {
    let rule = "kind: PrometheusRule\nannotations:\n  summary: Node {{ $labels.instance }} is down\n";
    for bad_line in [" severity: page", "   severity: page", " text: See {{ $labels.instance }}"] {
        let error = refusal(format!("{rule}{bad_line}\n"));
        assert!(error.starts_with("error: standard input:4: this is not valid YAML"), "{error}");
        assert!(error.contains("check the indentation") && !error.contains("template"), "{error}");
    }
}

#[test]
fn a_duplicate_key_is_called_that_whatever_its_name() {
    for key in ["Anchor", "alias replay", "name"] {
        let error = refusal(format!("kind: ConfigMap\ndata:\n  {key}: a\n  {key}: b\n"));
        assert_eq!(error, format!("error: standard input:4: duplicate key {key}; remove one of the two\n"));
    }
}

#[test]
fn a_long_scalar_that_is_repeated_under_a_merge_key_is_refused() {
    let long = "x".repeat(1 << 20);
    // The parser borrows a plain scalar from the text, and copies one that has an escape.
    for scalar in [long.clone(), format!("\"\\t{long}\"")] {
        let error = refusal(format!("a: &a {scalar}\nb:\n  <<:\n    c: [{}]\n", "*a, ".repeat(75_000)));
        assert!(error.starts_with("error: standard input:4: it is too large once its aliases"), "{error}");
    }
}

#[test]
fn merge_keys_may_be_many_but_not_deeply_nested() {
    let nested = |depth: usize| format!("{}{{cpu: 1}}{}", "{<<: ".repeat(depth), "}".repeat(depth));
    let workload = |depth: usize| WEB.replace("{cpu: 1, memory: 1Gi}", &nested(depth));
    let twice = format!("{}---\n{}", workload(3), workload(3).replace("web", "api"));
    joiner(&format!("plan {POOLS} -"), twice).unwrap();
    let expected = "error: standard input:9: merge keys are nested more than 3 deep; write the fields out\n";
    assert_eq!(refusal(workload(4)), expected);
}

#[test]
fn json_that_is_nested_too_deeply_is_refused_at_its_object() {
    let deep = format!("{}{}", "[".repeat(100_000), "]".repeat(100_000));
    let error = refusal(format!("{{\"kind\": \"List\", \"items\": [\n{{\"kind\": \"Pod\", \"spec\": {deep}}}]}}"));
    assert!(error.starts_with("error: standard input:2: this Pod cannot be read: recursion limit"), "{error}");
}

#[test]
fn a_list_may_be_larger_than_one_object() {
    let item = format!("- {{kind: ConfigMap, data: {{80: a, yes: {}}}}}\n", "x".repeat(1 << 20));
    let list = format!("kind: List\nitems:\n{}---\n{WEB}", item.repeat(4));
    assert_eq!(json(&format!("plan {POOLS} -"), list)["usdPerHour"], 0.153);
}
