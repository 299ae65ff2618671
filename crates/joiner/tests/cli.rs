//! The commands that need no cluster, run as a user runs them.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::Value;

const POOLS: &str = "examples/shop/nodepools.yaml";

/// The output if it succeeds, and the errors if not.
fn joiner(line: &str, input: impl AsRef<[u8]>) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_joiner"));
    command.args(line.split(' ')).current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."));
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_ref()).unwrap();
    let output = child.wait_with_output().unwrap();
    let text = |bytes: Vec<u8>| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn json(line: &str, input: impl AsRef<[u8]>) -> Value {
    serde_json::from_str(&joiner(&format!("{line} -o json"), input).unwrap()).unwrap()
}

const WEB: &str = "kind: Deployment
metadata: {name: web}
spec:
  replicas: 3
  template:
    spec:
      containers:
        - resources:
            requests: {cpu: 1, memory: 1Gi}
";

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
fn files_from_windows_and_lists_read_the_same() {
    let bill = |input: Vec<u8>| json(&format!("plan {POOLS} -"), input)["usdPerHour"].clone();
    let wide: Vec<u8> =
        format!("\u{feff}{}", WEB.replace('\n', "\r\n")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let list = format!("kind: List\nitems:\n- {}", WEB.replace('\n', "\n  "));
    assert_eq!([bill(wide), bill(list.into())], [0.153, 0.153]);
}

#[test]
fn a_mistake_is_named_by_file_line_field_and_fix() {
    let pools = include_str!("../../../examples/shop/nodepools.yaml");
    let inputs = [
        pools.replace("consolidateAfter: 1m", "consolidateAftr: 1m"),
        pools.replace("operator: Gt", "operator: Greater"),
        format!("{pools}---\n{}", WEB.replace("1Gi", "1GB")),
        format!("{pools}---\n{}", WEB.replace("replicas: 3", "replicas: -3")),
        format!("{pools}---\n{}", WEB.replace("Deployment", "Deploymnt")),
        WEB.replace("  replicas", "\treplicas"),
        WEB.to_owned(),
    ];
    insta::assert_snapshot!(inputs.map(|input| joiner("plan -", input).unwrap_err()).concat());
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
    assert!(
        joiner(&format!("plan {POOLS} -"), cluster)
            .unwrap()
            .contains("replace big with c6a.large: $0.6915 an hour, 1 eviction")
    );
}

#[test]
fn a_seed_repeats_a_simulation() {
    let run = |seed: u8| json(&format!("simulate examples/shop --timeline examples/sale-day.yaml --seed {seed}"), "");
    let (first, last) = (run(7), |run: &Value| run["moments"].as_array().unwrap().last().unwrap().clone());
    assert_eq!((last(&first)["pendingPods"].as_u64(), last(&first)["runningPods"].as_u64()), (Some(0), Some(55)));
    assert!(first == run(7) && first != run(8));
}

#[test]
fn a_mistake_in_a_timeline_is_named() {
    let timelines = [
        "- at: 1m\n  scale: {storefrnt: 3}",
        "- at: 1m\n- at: 5 minutes",
        "- at: 1m\n  soldout: []",
        "- at: 1m\n  editPool:\n    batch: {spec: {weight: 0}}",
    ];
    insta::assert_snapshot!(
        timelines.map(|timeline| joiner("simulate examples/shop --timeline -", timeline).unwrap_err()).concat()
    );
}
