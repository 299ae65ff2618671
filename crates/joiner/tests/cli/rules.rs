//! Which nodes a plan launches for requirements, topology and what a node must hold.

use joiner_api::keys::{CAPACITY_TYPE, OS, ZONE};
use joiner_testkit::*;
use serde_json::{Value, json};

use crate::*;

const REQUIRED_TERMS: &str = "affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms";

fn small(app: &str, replicas: usize) -> Value {
    deployment(app, replicas, "100m", "128Mi")
}

fn with_terms(workload: Value, tests: &[Value]) -> Value {
    workload.pod(REQUIRED_TERMS, tests.iter().map(|test| json!({"matchExpressions": [test]})).collect::<Value>())
}

fn setting(name: &str) -> Value {
    json!({"kind": "Namespace", "metadata": {"name": "kube-system", "annotations": {format!("joiner.dev/{name}"): "true"}}})
}

#[test]
fn one_pods_rule_over_zones_refuses_no_other_pod_under_min_values() {
    let pool = general_pool(&[test(ZONE, "Exists", &[]).with("/minValues", 2)]);
    let hard = spread("other", ZONE, 1);
    let rules = [
        ("topologySpreadConstraints", json!([hard.clone().with("/whenUnsatisfiable", "ScheduleAnyway")]), 3),
        ("topologySpreadConstraints", json!([hard]), 2),
        ("affinity", affinity("podAntiAffinity", "plain", ZONE), 2),
    ];
    for (field, rule, placed) in rules {
        let plan = Planned::of(&[pool.clone(), small("plain", 2), small("other", 1).pod(field, rule.clone())]);
        let pods = plan.0["nodes"].as_array().unwrap().iter().flat_map(|node| node["pods"].as_array().unwrap());
        assert_eq!(pods.count(), placed, "{rule}");
    }
}

#[test]
fn an_alias_of_the_zone_is_a_topology_key() {
    let pool = general_pool(&[test(ZONE, "In", &["us-east-1a", "us-east-1b"])]);
    let apart =
        small("web", 2).pod("affinity", affinity("podAntiAffinity", "web", "failure-domain.beta.kubernetes.io/zone"));
    let spreading =
        small("web", 2).pod("topologySpreadConstraints", json!([spread("web", "topology.ebs.csi.aws.com/zone", 1)]));
    for web in [apart, spreading] {
        assert_eq!(Planned::of(&[pool.clone(), web]).launches("zone"), ["us-east-1a", "us-east-1b"]);
    }
}

#[test]
fn pods_that_can_agree_on_open_labels_share_a_node() {
    let pool = general_pool(&[test("team", "In", &["red", "green", "blue"]), test("tier", "Exists", &[])]);
    let nodes_for = |tests: &[Value]| {
        let pods = tests
            .iter()
            .enumerate()
            .map(|(index, test)| with_terms(small(&format!("app{index}"), 1), std::slice::from_ref(test)));
        Planned::of(&pods.chain([pool.clone()]).collect::<Vec<_>>()).launches("zone").len()
    };
    assert_eq!(
        nodes_for(&[
            test("team", "In", &["green", "blue"]),
            test("team", "NotIn", &["green"]),
            test("tier", "In", &["db"])
        ]),
        1
    );
    assert_eq!(
        nodes_for(&[test("team", "In", &["red"]), test("team", "In", &["blue"]), test("tier", "Gt", &["3"])]),
        2
    );
}

#[test]
fn a_daemon_set_that_wants_a_device_keeps_no_pod_off_a_node() {
    let pool = pool("default", &[types(&["m5.large", "m5.xlarge"])]);
    let agent = daemon_set("agent", "1", "64Mi").pod("containers/0/resources/limits", json!({"example.com/tun": 1}));
    let plan = Planned::of(&[pool, agent, deployment("web", 1, "1", "1Gi")]);
    assert_eq!(plan.launches("instanceType"), ["m5.xlarge"]);
    assert_eq!(plan.0["nodes"][0]["requests"].get("example.com/tun"), None);
}

#[test]
fn daemon_sets_that_fill_every_type_are_named() {
    let plan =
        Planned::of(&[pool("default", &[types(&["m5.large"])]), daemon_set("glutton", "3", "64Mi"), small("web", 1)]);
    assert!(plan.0["unplaced"].to_string().contains("DaemonSets default/glutton"), "{}", plan.0["unplaced"]);
}

#[test]
fn a_runtime_class_adds_its_overhead_selector_and_tolerations() {
    let runtime = json!({
        "kind": "RuntimeClass",
        "metadata": {"name": "sandbox"},
        "overhead": {"podFixed": {"cpu": "2"}},
        "scheduling": {"nodeSelector": {ZONE: "us-east-1c"}, "tolerations": [{"key": "sandbox"}]},
    });
    let pool = pool("default", &[types(&["m5.large", "m5.xlarge", "m5.2xlarge"])])
        .with("/spec/template/spec/taints", json!([{"key": "sandbox", "effect": "NoSchedule"}]));
    let [agent, web] =
        [daemon_set("agent", "10m", "64Mi"), small("web", 1)].map(|each| each.pod("runtimeClassName", "sandbox"));
    let plan = Planned::of(&[agent, web, pool, runtime]);
    assert_eq!([plan.launches("instanceType"), plan.launches("zone")], [["m5.2xlarge"], ["us-east-1c"]]);
}

fn windows_pool() -> [Value; 2] {
    let class = class().with("/metadata/name", "windows").with("/spec/amiSelectorTerms/0/alias", "windows2022@latest");
    [
        pool("windows", &[types(&["c5.large"])])
            .with("/spec/template/spec/nodeClassRef/name", "windows")
            .with("/spec/weight", 10),
        class,
    ]
}

#[test]
fn a_windows_node_holds_as_many_pods_as_it_has_addresses() {
    let plan =
        Planned::of(&[&windows_pool()[..], &[small("site", 10).pod("nodeSelector", json!({OS: "windows"}))]].concat());
    assert_eq!(plan.launches("zone").len(), 2);
    assert!(plan.0["notes"].to_string().contains("Linux price"));
}

#[test]
fn only_a_pod_that_asks_for_windows_gets_it_beside_a_linux_pool() {
    let pools_for = |web: Value, has_linux: bool| {
        let linux = has_linux.then(|| pool("linux", &[types(&["m5.xlarge"])]));
        Planned::of(&windows_pool().into_iter().chain(linux).chain([web]).collect::<Vec<_>>()).launches("nodePool")
    };
    assert_eq!(pools_for(small("web", 1), true), ["linux"]);
    assert_eq!(pools_for(small("web", 1).pod("os/name", "windows"), true), ["windows"]);
    assert_eq!(pools_for(small("web", 1), false), ["windows"]);
    assert_eq!(pools_for(small("web", 1).pod("os/name", "linux"), false), [""; 0]);
}

#[test]
fn terms_that_differ_in_capacity_type_are_tried_in_order_unless_made_equal() {
    let web = with_terms(small("web", 1), &["on-demand", "spot"].map(|kind| test(CAPACITY_TYPE, "In", &[kind])));
    let both = general_pool(&[test(CAPACITY_TYPE, "In", &["on-demand", "spot"])]);
    let only_spot = general_pool(&[test(CAPACITY_TYPE, "In", &["spot"])]);
    assert_eq!(Planned::of(&[both.clone(), web.clone()]).launches("capacityType"), ["on-demand"]);
    assert_eq!(Planned::of(&[only_spot, web.clone()]).launches("capacityType"), ["spot"]);
    assert_eq!(Planned::of(&[both, web, setting("equal-affinity-terms")]).launches("capacityType"), ["spot"]);
}

#[test]
fn a_plain_pod_gets_an_accelerator_only_if_nothing_else_fits_or_a_setting_allows_it() {
    let mixed = pool("default", &[types(&["g4dn.xlarge", "m5.4xlarge"])]);
    let web = deployment("web", 1, "3", "1Gi");
    let types_for = |documents: &[Value]| Planned::of(documents).launches("instanceType");
    assert_eq!(types_for(&[mixed.clone(), web.clone()]), ["m5.4xlarge"]);
    assert_eq!(types_for(&[pool("default", &[types(&["g4dn.xlarge", "m5.large"])]), web.clone()]), ["g4dn.xlarge"]);
    assert_eq!(types_for(&[mixed.clone(), web, setting("accelerators-for-any-pod")]), ["g4dn.xlarge"]);
    let trainer = small("trainer", 1).pod("containers/0/resources/limits", json!({"nvidia.com/gpu": 1}));
    assert_eq!(types_for(&[mixed, trainer, small("web", 2)]), ["g4dn.xlarge"]);
}

#[test]
fn a_device_that_a_daemon_set_wants_forces_no_type() {
    let pool = pool("default", &[types(&["m5.large", "c5n.18xlarge"])]);
    let agent =
        daemon_set("agent", "100m", "64Mi").pod("containers/0/resources/limits", json!({"vpc.amazonaws.com/efa": 1}));
    assert_eq!(Planned::of(&[pool, agent, small("web", 1)]).launches("instanceType"), ["m5.large"]);
}

#[test]
fn a_pod_that_runs_on_linux_is_never_moved_to_windows() {
    let linux = pool("linux", &[types(&["m5.4xlarge"])]);
    let node = written_node("old", &linux, "m5.4xlarge", &[(&small("web", 1), 0..1)]);
    let closed = linux.with("/spec/template/spec/taints", json!([{"key": "closed", "effect": "NoSchedule"}]));
    assert_eq!(Planned::of(&[&windows_pool()[..], &node, &[closed]].concat()).moves().len(), 0);
}
