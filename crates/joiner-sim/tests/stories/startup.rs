//! Nodes that never join, or never become usable.

use joiner_api::keys;
use joiner_model::Kind;
use joiner_sim::{Action, NodeFaults};
use joiner_testkit::*;
use serde_json::json;

use crate::*;

fn never_join() -> NodeFaults {
    NodeFaults { never_join: true, ..NodeFaults::default() }
}

fn gpu_pool() -> Value {
    pool("default", &[types(&["g4dn.xlarge"])])
}

fn without_devices(only_next: Option<usize>) -> Action {
    Action::Nodes(NodeFaults { lacks_devices: true, only_next, ..NodeFaults::default() })
}

#[test]
fn a_node_that_never_initializes_goes_though_a_pod_is_on_it() {
    let documents = [gpu_pool(), with_gpus("job", 1, 1), deployment("small", 0, "200m", "128Mi")];
    let run = settles(&documents, vec![(0, without_devices(Some(1))), (60, scale("small", 1))], 1500);
    assert_eq!((run.at(1100).nodes, run.at(1100).running_pods, run.0.figures.evictions), (1, 2, 1));
}

#[test]
fn while_no_node_initializes_the_pods_that_run_stay_where_they_are() {
    let documents = [gpu_pool(), with_gpus("job", 1, 1), deployment("small", 0, "200m", "128Mi")];
    let run = play(scenario(&documents, vec![(0, without_devices(None)), (60, scale("small", 1))], 3 * 3600));
    assert!(run.0.figures.evictions == 0 && run.0.figures.moments.iter().all(|moment| moment.nodes <= 3));
    assert_eq!(run.condition_of(Kind::NodeClaim, "Drifted").unwrap().reason, "InitializationTimeout");
}

#[test]
fn a_zone_whose_nodes_never_join_is_tried_last_and_stops_no_other() {
    let bad_zone = Action::Nodes(NodeFaults { only_zone: Some("us-east-1a".into()), ..never_join() });
    let pinned = one_per_node("pinned", 2).pod("nodeSelector", json!({keys::ZONE: "us-east-1a"}));
    let web = deployment("web", 0, "7", "1Gi").pod("affinity", affinity("podAntiAffinity", "web", keys::HOSTNAME));
    let run = play(scenario(&[general_pool(&[]), pinned, web], vec![(0, bad_zone), (920, scale("web", 6))], 1000));
    assert_eq!(run.end().running_pods, 6);
    assert!(run.condition_of(Kind::NodePool, "NodesAsPredicted").unwrap().message.contains("us-east-1a"));
}

#[test]
fn a_family_whose_nodes_never_join_is_tried_last_after_two_failures() {
    let bad_family = Action::Nodes(NodeFaults { only_types: Some("c6a.*".into()), ..never_join() });
    let documents = [pool("default", &[types(&["c6a.large", "m5.large"])]), deployment("web", 1, "1", "1Gi")];
    let run = play(scenario(&documents, vec![(0, bad_family)], 2000));
    assert_eq!(run.launched("instance-type"), ["c6a.large", "c6a.large", "m5.large"]);
}

#[test]
fn a_pool_whose_nodes_never_join_is_tried_last_for_half_an_hour_or_until_a_retry() {
    let last_launch = |more: Vec<(u64, Action)>, seconds| {
        let preferred = pool("preferred", &[types(&["c6a.large"])]).with("/spec/weight", 10);
        let documents = [preferred, pool("fallback", &[types(&["m5.large"])]), one_per_node("web", 1)];
        let timeline = vec![
            (0, Action::Nodes(NodeFaults { only_next: Some(2), ..never_join() })),
            (seconds - 100, scale("web", 2)),
        ];
        let run = play(scenario(&documents, [timeline, more].concat(), seconds));
        assert_eq!(run.launched("instance-type")[..3], ["c6a.large", "c6a.large", "m5.large"]);
        run.launched("instance-type")[3].to_owned()
    };
    assert_eq!(last_launch(vec![], 3600), "m5.large");
    assert_eq!(last_launch(vec![], 3800), "c6a.large");
    assert_eq!(last_launch(vec![(2000, retry(Kind::NodePool))], 2200), "c6a.large");
}

#[test]
fn the_only_pool_never_stops_launching() {
    let timeline = vec![(0, Action::Nodes(never_join())), (2 * 3600, Action::Nodes(NodeFaults::default()))];
    let run = settles(&[general_pool(&[]), deployment("web", 1, "1", "1Gi")], timeline, 3 * 3600);
    assert!(run.times_of("launched nodeclaim").windows(2).all(|pair| pair[1] - pair[0] < 920));
}

#[test]
fn a_lifetime_of_nothing_still_lets_each_node_work_for_a_minute() {
    for lifetime in ["0s", "10s"] {
        let documents = [general_pool(&[]).pod("expireAfter", lifetime), deployment("web", 1, "1", "1Gi")];
        let run = play(scenario(&documents, vec![], 600));
        assert!((5..=7).contains(&run.0.figures.launches) && run.at(60).running_pods == 1);
        assert!(run.condition_of(Kind::NodePool, "SettingsApplied").unwrap().message.contains("expireAfter"));
    }
}

#[test]
fn a_moment_of_not_being_ready_does_not_cost_a_lodger_its_node() {
    let ready = |status: &str, at: &str| {
        let condition = json!({"type": "Ready", "status": status, "lastTransitionTime": at});
        Action::Edit(Kind::Node, Key::default(), json!({"status": {"conditions": [condition]}}))
    };
    let documents = [gpu_pool(), with_gpus("job", 1, 1), deployment("small", 0, "200m", "128Mi")];
    let timeline = vec![
        (0, without_devices(None)),
        (60, scale("small", 1)),
        (1200, ready("False", "2026-01-05T00:20:00Z")),
        (1220, ready("True", "2026-01-05T00:20:20Z")),
    ];
    assert_eq!(play(scenario(&documents, timeline, 1500)).0.figures.evictions, 0);
}

#[test]
fn replacing_ahead_of_a_lifetime_of_nothing_also_lets_each_node_work_for_a_minute() {
    let pool = annotated(general_pool(&[]).pod("expireAfter", "0s"), "expire-ahead", "1h");
    let run = play(scenario(&[pool, deployment("web", 1, "1", "1Gi")], vec![], 600));
    assert!((5..=7).contains(&run.0.figures.launches), "{}", run.0.figures.launches);
}
