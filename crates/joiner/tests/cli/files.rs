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
    inputs.iter().for_each(|input| assert_eq!(nodes(input), expected, "{input}"));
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
