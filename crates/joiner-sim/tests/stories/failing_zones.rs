//! A zone that keeps failing costs nothing in the other zones, and no plan counts on it.

use joiner_api::keys;
use joiner_model::Features;
use joiner_sim::NodeFaults;
use joiner_testkit::*;

use crate::*;

fn three_zones() -> Value {
    let zones = test(keys::ZONE, "In", &["us-east-1a", "us-east-1b", "us-east-1c"]);
    pool("default", &[types(&["m5.large"]), zones])
}

/// Each pod has an m5.large to itself.
fn spread_web(replicas: usize, cpu: &str) -> Value {
    deployment("web", replicas, cpu, "1Gi").pod("topologySpreadConstraints", json!([spread("web", keys::ZONE, 1)]))
}

fn no_node_joins_in_one_zone() -> Action {
    Action::Nodes(NodeFaults { only_zone: Some("us-east-1a".into()), never_join: true, ..NodeFaults::default() })
}

#[test]
fn a_buffer_gets_room_that_exists_and_none_on_a_claim_that_tries_a_failing_zone() {
    let full = deployment("filler", 0, "900m", "1Gi");
    let spare = buffer(json!({"podTemplateRef": {"name": "spare"}, "replicas": 1}));
    let add_buffer = Action::Apply(Box::new(manifests(&[pod_template("spare", "500m"), spare])));
    let timeline =
        vec![(100, no_node_joins_in_one_zone()), (100, scale("web", 6)), (200, scale("filler", 5)), (1100, add_buffer)];
    let mut scenario = scenario(&[three_zones(), spread_web(3, "1"), full], timeline, 1250);
    scenario.settings.features = Features::ALL;
    let run = play(scenario);
    let verdict = run.condition_of(Kind::CapacityBuffer, "Provisioning").map(|condition| condition.reason.as_str());
    assert_eq!((run.0.nodes.len(), verdict), (6, Some("FitsExistingCapacity")));
}

#[test]
fn a_static_pool_gets_its_replicas_in_the_zones_that_work() {
    let mut scenario =
        scenario(&[three_zones().with("/spec/replicas", 3)], vec![(0, no_node_joins_in_one_zone())], 1500);
    scenario.settings.features = Features::ALL;
    assert_eq!(play(scenario).0.nodes.len(), 3);
}

#[test]
fn a_pod_that_needs_no_zone_waits_for_no_claim_that_tries_a_failing_one_for_a_spread() {
    let never_ready = NodeFaults { only_zone: Some("us-east-1a".into()), never_ready: true, ..NodeFaults::default() };
    let documents = [three_zones(), spread_web(3, "1"), deployment("plain", 3, "900m", "1Gi")];
    let timeline = vec![(100, Action::Nodes(never_ready)), (100, scale("web", 6)), (101, scale("plain", 6))];
    let run = play(scenario(&documents, timeline, 1400));
    let is_waiting = |object: &Object| matches!(object, Object::Pod(pod) if pod.node.is_none());
    let waiting = run.0.objects.iter().filter(|(.., object)| is_waiting(object));
    assert!(waiting.map(|(_, key, _)| key.name()).all(|name| name.starts_with("web")));
}

#[test]
fn a_drifted_node_whose_move_waits_for_a_failing_zone_holds_up_no_other() {
    let pool_of = |names: &[&str]| {
        pool("default", &[types(names), test(keys::ZONE, "In", &["us-east-1a", "us-east-1b"])])
            .with("/spec/disruption", json!({"consolidateAfter": "Never", "budgets": [{"nodes": "1"}]}))
    };
    let in_zone =
        |app, replicas, cpu, zone| deployment(app, replicas, cpu, "1Gi").pod("nodeSelector", json!({keys::ZONE: zone}));
    let documents = [
        pool_of(&["m5.xlarge"]),
        in_zone("stuck", 2, "1500m", "us-east-1a"),
        in_zone("free", 0, "1500m", "us-east-1b"),
    ];
    let timeline = vec![
        (100, no_node_joins_in_one_zone()),
        (100, apply(&pool_of(&["m5.large"]))),
        (200, scale("free", 4)),
        (1300, Action::NewImage),
    ];
    let run = play(scenario(&documents, timeline, 1900));
    let is_drifted = |object: &Object| object.conditions().is_some_and(|conditions| conditions.is_true("Drifted"));
    assert_eq!(run.0.objects.iter().filter(|(.., object)| is_drifted(object)).count(), 1);
}

#[test]
fn no_running_pod_is_consolidated_while_pods_of_its_spread_wait_for_a_failing_zone() {
    let pool_in =
        |zones: &[&str]| pool("default", &[types(&["m5.large", "m5.2xlarge"]), test(keys::ZONE, "In", zones)]);
    let in_zone =
        |app, replicas, cpu, zone| deployment(app, replicas, cpu, "1Gi").pod("nodeSelector", json!({keys::ZONE: zone}));
    let documents = [
        pool_in(&["us-east-1b", "us-east-1c"]),
        spread_web(6, "500m"),
        in_zone("filler", 1, "4", "us-east-1b"),
        in_zone("pinned", 0, "1800m", "us-east-1a"),
    ];
    // Once the third zone has a node, the scheduler lets no evicted pod back into the first two.
    let timeline = vec![
        (100, apply(&pool_in(&["us-east-1a", "us-east-1b", "us-east-1c"]))),
        (100, scale("pinned", 1)),
        (200, no_node_joins_in_one_zone()),
        (200, scale("web", 9)),
        (1150, scale("filler", 0)),
    ];
    let run = play(scenario(&documents, timeline, 3600));
    assert_eq!((run.0.figures.evictions, run.end().running_pods), (0, 7));
}
