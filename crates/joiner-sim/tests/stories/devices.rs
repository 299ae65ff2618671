//! Nodes that are launched for the GPUs and network adapters which their own DRA drivers will publish.

use joiner_api::keys;
use joiner_ec2::AwsGates;
use joiner_sim::NodeFaults;
use joiner_testkit::*;

use crate::*;

const SHARING: &str = "/metadata/annotations/karpenter.k8s.aws~1nvidia-consumable-capacity";

fn device_class(name: &str, driver: &str) -> Value {
    let selectors = json!([{"cel": {"expression": format!("device.driver == '{driver}'")}}]);
    joiner_testkit::device_class().with("/metadata/name", name).with("/spec/selectors", selectors)
}

fn gpus(count: usize) -> Value {
    json!({"name": "gpu", "exactly": {"deviceClassName": "gpu", "count": count}})
}

fn claims(class: Value, devices: Value, replicas: usize, timeline: Vec<(u64, Action)>, seconds: u64) -> Scenario {
    let [template, workload] = claiming("train", replicas, json!({}));
    let documents = [
        class,
        pool("default", &[test(keys::ARCH, "In", &["amd64"])]),
        device_class("gpu", "gpu.nvidia.com"),
        device_class("efa", "dra.net"),
        template.with("/spec/spec/devices", devices),
        workload,
    ];
    let mut scenario = Scenario { aws_gates: AwsGates::FOR_OBJECTS, ..scenario(&documents, timeline, seconds) };
    scenario.settings.features.devices = true;
    scenario
}

#[test]
fn a_claim_on_a_gpu_launches_one_node_that_has_it_and_the_node_goes_with_its_pod() {
    let timeline = vec![(0, crash(0)), (45, crash(5)), (400, scale("train", 0))];
    let run = play(claims(class(), json!({"requests": [gpus(1)]}), 1, timeline, 900));
    assert_eq!((run.at(390).running_pods, run.0.figures.launches, run.end().nodes), (1, 1, 0));
    assert!(run.launched("instance-type")[0].starts_with('g'));
}

#[test]
fn without_the_gate_nothing_is_launched_for_such_a_claim() {
    let scenario = claims(class(), json!({"requests": [gpus(1)]}), 1, Vec::new(), 200);
    assert_eq!(play(Scenario { aws_gates: AwsGates::default(), ..scenario }).0.figures.launches, 0);
}

#[test]
fn many_claims_get_just_enough_gpus_in_one_round() {
    let run = play(claims(class(), json!({"requests": [gpus(2)]}), 5, Vec::new(), 600));
    let devices: i64 = run.0.nodes.iter().map(|node| node.capacity.get("nvidia.com/gpu")).sum();
    assert_eq!((run.end().running_pods, devices, run.0.figures.evictions), (5, 12, 0));
    assert!(run.longest_wait() < 90.0 && run.0.figures.launches == run.0.nodes.len());
}

#[test]
fn a_gpu_and_an_adapter_on_one_pcie_root_get_a_node_with_both() {
    let efa = json!({"name": "efa", "exactly": {"deviceClassName": "efa"}});
    let constraints = json!([{"matchAttribute": "resource.kubernetes.io/pcieRoot"}]);
    let run =
        play(claims(class(), json!({"requests": [gpus(1), efa], "constraints": constraints}), 1, Vec::new(), 300));
    assert_eq!((run.end().running_pods, run.0.figures.launches), (1, 1));
    assert!(
        run.0
            .templates
            .iter()
            .any(|template| template.interfaces.iter().any(|each| each.kind.as_deref() == Some("efa")))
    );
}

#[test]
fn the_first_alternative_that_some_type_has_is_launched_for() {
    let product = |name: &str| {
        let expression = format!("device.attributes['gpu.nvidia.com'].productName == '{name}'");
        json!({"name": name.to_lowercase().replace(' ', "-"), "deviceClassName": "gpu", "selectors": [{"cel": {"expression": expression}}]})
    };
    let request = json!({"name": "gpu", "firstAvailable": [product("Imaginary"), product("NVIDIA A10G")]});
    let run = play(claims(class(), json!({"requests": [request]}), 1, Vec::new(), 300));
    assert_eq!((run.launched("instance-type"), run.end().running_pods), (vec!["g5.xlarge"], 1));
}

#[test]
fn pods_share_a_gpu_as_the_class_says() {
    let gpus_for_six_pods = |class: Value| {
        let run = play(claims(class, json!({"requests": [gpus(1)]}), 6, Vec::new(), 600));
        assert_eq!((run.end().running_pods, run.0.figures.launches), (6, run.0.nodes.len()));
        run.0.nodes.iter().map(|node| node.capacity.get("nvidia.com/gpu")).sum::<i64>()
    };
    assert_eq!([gpus_for_six_pods(class()), gpus_for_six_pods(class().with(SHARING, "2"))], [6, 3]);
}

#[test]
fn a_node_whose_driver_never_starts_is_given_up_and_no_others_pile_up_meanwhile() {
    let no_driver = Action::Nodes(NodeFaults { lacks_devices: true, only_next: Some(1), ..NodeFaults::default() });
    let run = play(claims(class(), json!({"requests": [gpus(1)]}), 1, vec![(0, no_driver)], 1800));
    assert_eq!((run.0.figures.launches, run.end().nodes, run.end().running_pods), (2, 1, 1));
}

#[test]
fn a_drifted_node_with_a_claimed_gpu_is_replaced() {
    let run = play(claims(class(), json!({"requests": [gpus(1)]}), 1, vec![(200, Action::NewImage)], 900));
    assert_eq!((run.0.figures.launches, run.end().nodes, run.end().running_pods), (2, 1, 1));
}

#[test]
fn no_pod_is_moved_to_a_replacement_whose_gpu_is_not_shared_after_all() {
    let class_says_shared = Action::EditClasses(json!({}).with(SHARING, "4"));
    let drivers_do_not = Action::Nodes(NodeFaults { shares_no_gpus: true, ..NodeFaults::default() });
    let all_at_once = edit_all(Kind::NodePool, json!({"spec": {"disruption": {"budgets": [{"nodes": "100%"}]}}}));
    let timeline = vec![(0, drivers_do_not), (100, all_at_once), (200, class_says_shared)];
    let run = play(claims(class(), json!({"requests": [gpus(1)]}), 3, timeline, 1500));
    assert!(run.0.figures.launches > 3 && run.said("the room for its pods has been taken"));
    assert!(
        run.longest_wait() < 70.0
            && run.0.figures.moments.iter().all(|moment| moment.seconds < 200 || moment.nodes >= 3)
    );
}
