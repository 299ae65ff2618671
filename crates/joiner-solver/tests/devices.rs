//! Dynamic resource allocation, one case for each kind of request.

use joiner_api::keys;
use joiner_model::{Plan, Snapshot};
use joiner_solver::{Options, solve};
use joiner_testkit::*;
use serde_json::{Value, json};

const ZONE: &str = "us-east-1b";

fn plan(documents: &[Value], claims: [Value; 2]) -> (Snapshot, Plan) {
    let snapshot = snapshot(&[documents, &claims, &[device_class(), general_pool(&[up_to(8)])]].concat());
    let plan = solve(&snapshot, Options::default());
    (snapshot, plan)
}

fn placed(devices: Vec<Value>, exactly: Value) -> usize {
    plan(&[slice("all", ZONE, devices)], claiming("web", 9, exactly)).1.order.len()
}

fn numbered(count: usize, more: impl Fn(usize) -> Value) -> Vec<Value> {
    (0..count).map(|index| more(index).with("/name", format!("device-{index}"))).collect()
}

fn selecting(expression: &str) -> Value {
    json!({"selectors": [{"cel": {"expression": expression}}]})
}

#[test]
fn no_device_is_given_twice_and_nodes_go_where_the_devices_are() {
    let (snapshot, plan) =
        plan(&[slice("all", ZONE, numbered(5, |_| json!({})))], claiming("web", 9, json!({"count": 2})));
    assert_eq!((plan.order.len(), plan.refusals[0].code()), (2, "Devices"));
    let offerings = plan.nodes.iter().flat_map(|node| &node.alternatives);
    assert!(offerings.into_iter().all(|id| snapshot.pools[0].catalog.label(*id, keys::ZONE) == Some(ZONE)));
    assert_eq!(placed(numbered(5, |_| json!({})), json!({"allocationMode": "All"})), 1);
}

#[test]
fn selectors_read_attributes_capacities_and_versions() {
    let device = |index: usize| {
        let attributes = json!({"index": {"int": index}, "other.io/firmware": {"version": format!("1.{index}.0")}});
        json!({"attributes": attributes, "capacity": {"memory": {"value": format!("{}Gi", 10 * index)}}})
    };
    for (expression, count) in [
        ("device.attributes['example.com'].index < 2", 2),
        ("device.capacity['example.com'].memory.compareTo(quantity('30Gi')) >= 0", 3),
        ("device.attributes['other.io'].firmware.isGreaterThan(semver('1.4.0'))", 1),
        ("has(device.attributes['unknown.io'].index)", 0),
        ("cel.bind(own, device.attributes['example.com'], own.index in [1, 2] || own.index > 3)", 4),
    ] {
        let (_, plan) = plan(&[slice("all", ZONE, numbered(6, device))], claiming("web", 9, selecting(expression)));
        assert!(plan.order.len() == count && !plan.refusals[0].to_string().contains("fails"), "{expression}: {plan:?}");
    }
}

#[test]
fn what_cannot_be_evaluated_refuses_only_its_own_pods() {
    let constraints = json!([{"distinctAttribute": "example.com/bus"}]);
    let [template, workload] = claiming("web", 1, json!({}));
    let mut cases =
        vec![([template.with("/spec/spec/devices/constraints", constraints), workload], "distinctAttribute")];
    let nested = "(".repeat(4000) + "true" + &")".repeat(4000);
    let deep = "[".repeat(399) + &"]".repeat(399);
    let long = "1+".repeat(399) + "1";
    let expressions =
        ["device.", "device.attributes['example.com'].missing", "1 + 1", "a.B{c: 1}", &nested, &deep, &long];
    cases.extend(expressions.map(|expression| (claiming("web", 1, selecting(expression)), "fails")));
    for (claims, complaint) in cases {
        let (_, plan) =
            plan(&[slice("all", ZONE, numbered(1, |_| json!({}))), deployment("plain", 1, "1", "1Gi")], claims);
        assert!(plan.order.len() == 1 && plan.refusals[0].to_string().contains(complaint), "{:?}", plan.refusals);
    }
}

#[test]
fn devices_of_one_claim_agree_on_an_attribute() {
    let [template, workload] = claiming("web", 9, json!({"count": 2}));
    let template = template.with("/spec/spec/devices/constraints", json!([{"matchAttribute": "example.com/bus"}]));
    let devices = numbered(6, |index| json!({"attributes": {"bus": {"int": index % 4}}}));
    assert_eq!(plan(&[slice("all", ZONE, devices)], [template, workload]).1.order.len(), 2);
}

#[test]
fn a_divisible_device_is_shared_in_the_steps_of_its_policy() {
    let policy = json!({"default": "5G", "validRange": {"min": "1G", "step": "1G"}});
    let link = || {
        numbered(
            1,
            |_| json!({"allowMultipleAllocations": true, "capacity": {"bandwidth": {"value": "10G", "requestPolicy": policy}}}),
        )
    };
    assert_eq!(placed(link(), json!({"capacity": {"requests": {"bandwidth": "2100M"}}})), 3);
    assert_eq!(placed(link(), json!({})), 2);
}

#[test]
fn partitions_share_their_counters() {
    let part = |_| json!({"consumesCounters": [{"counterSet": "card", "counters": {"memory": {"value": "20Gi"}}}]});
    let card = json!([{"name": "card", "counters": {"memory": {"value": "70Gi"}}}]);
    let all = slice("all", ZONE, numbered(7, part)).with("/spec/sharedCounters", card);
    assert_eq!(plan(&[all], claiming("web", 9, json!({}))).1.order.len(), 3);
}

#[test]
fn only_a_pools_newest_complete_generation_counts() {
    let old = slice("all", ZONE, numbered(5, |_| json!({})));
    let new =
        slice("all", ZONE, numbered(2, |_| json!({}))).with("/metadata/name", "new").with("/spec/pool/generation", 2);
    let count = |new: Value| plan(&[old.clone(), new], claiming("web", 9, json!({}))).1.order.len();
    assert_eq!((count(new.clone()), count(new.with("/spec/pool/resourceSliceCount", 2))), (2, 0));
}

#[test]
fn a_nodes_own_devices_serve_only_that_node_and_allocated_ones_stay_taken() {
    let node = json!({"kind": "Node", "metadata": {"name": "gpu"}, "status": {"allocatable": {"cpu": 8, "memory": "32Gi", "pods": 99}}});
    let own = slice("all", ZONE, numbered(3, |_| json!({})))
        .with("/spec/nodeSelector", Value::Null)
        .with("/spec/nodeName", "gpu");
    let result = json!({"driver": DRIVER, "pool": "all", "device": "device-1"});
    let taken = json!({"kind": "ResourceClaim", "metadata": {"name": "taken"}, "status": {"allocation": {"devices": {"results": [result]}}}});
    let (_, plan) = plan(&[node, own, taken], claiming("web", 9, json!({})));
    assert_eq!((plan.order.len(), plan.nodes.len()), (2, 0));
}
