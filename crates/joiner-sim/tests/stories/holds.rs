//! New nodes are held shut for a moment. That must never keep out what they need.

use joiner_api::{Taint, TaintEffect};
use joiner_model::{Kind, Object};
use joiner_sim::{Action, NodeFaults, Scenario};
use joiner_testkit::*;
use serde_json::json;

use crate::*;

fn plain_daemon(cpu: &str) -> Value {
    daemon_set("agent", cpu, "64Mi").pod("tolerations", json!([]))
}

/// Two pods that differ, so that their nodes are opened together.
fn two_gpu_jobs() -> Vec<Value> {
    let larger = with_gpus("two", 1, 1).with("/spec/template/spec/containers/0/resources/requests/cpu", "2");
    vec![pool("default", &[types(&["g5.xlarge"])]), with_gpus("one", 1, 1), larger]
}

fn is_held(run: &Run) -> bool {
    run.0.nodes.iter().any(|node| node.cordoned || node.taints.iter().any(joiner_engine::names::is_hold))
}

#[test]
fn a_device_plugin_gets_onto_nodes_that_are_held() {
    let documents = [two_gpu_jobs(), vec![plain_daemon("0")]].concat();
    let run = play(Scenario { device_plugin: Some("agent".into()), ..scenario(&documents, vec![], 300) });
    assert!(run.end().running_pods == 2 && run.longest_wait() < 50.0 && run.0.figures.launches == 2);
}

#[test]
fn a_hold_ends_after_45_seconds_or_at_a_retry_or_a_restart_though_no_node_initializes() {
    let is_held_at = |seconds, mut timeline: Vec<(u64, Action)>| {
        timeline.push((0, Action::Nodes(NodeFaults { lacks_devices: true, ..NodeFaults::default() })));
        let documents = [two_gpu_jobs(), vec![plain_daemon("0")]].concat();
        let boot = (Duration::from_secs(30), Duration::from_secs(30));
        is_held(&play(Scenario { boot, ..scenario(&documents, timeline, seconds) }))
    };
    assert!(is_held_at(70, vec![]) && !is_held_at(80, vec![]));
    assert!(!is_held_at(45, vec![(40, retry(Kind::NodePool))]));
    assert!(!is_held_at(45, vec![(40, crash(1))]));
}

#[test]
fn pods_never_take_the_room_that_was_planned_for_a_daemon_set() {
    for (seed, may_steer) in [(1, true), (2, true), (3, false), (4, false)] {
        let documents =
            [pool("default", &[types(&["m5.large"])]), plain_daemon("500m"), deployment("web", 12, "450m", "128Mi")];
        let run = play(Scenario { seed, may_steer, ..scenario(&documents, vec![], 120) });
        let is_placed = |object: &Object| matches!(object, Object::Pod(pod) if pod.is_daemon() && pod.node.is_some());
        let placed = run.0.objects.iter().filter(|(.., object)| is_placed(object)).count();
        assert_eq!((placed, run.end().nodes, run.end().running_pods), (4, 4, 12), "seed {seed}");
    }
}

#[test]
fn a_node_waits_ten_seconds_for_a_daemon_set_whose_pod_does_not_come() {
    let documents = [pool("default", &[types(&["m5.large"])]), deployment("web", 1, "1", "1Gi")];
    let Some((.., set, _)) = manifests(&[plain_daemon("100m")]).others.pop() else { panic!("no DaemonSet") };
    // Only the API server knows of it, so no pod is ever made.
    let timeline = vec![(0, Action::Put(Kind::DaemonSet, Key::new("default", "agent"), Some(set)))];
    let wait = |timeline| settles(&documents, timeline, 200).longest_wait();
    let delay = wait(timeline) - wait(vec![]);
    assert!((9.0..11.0).contains(&delay), "{delay}");
}

#[test]
fn a_cordon_of_a_users_is_never_lifted() {
    let cordon = Action::Edit(Kind::Node, Key::default(), json!({"spec": {"unschedulable": true}}));
    let documents = [pool("default", &[types(&["m5.large"])]), plain_daemon("100m"), deployment("web", 1, "1", "1Gi")];
    assert!(is_held(&play(scenario(&documents, vec![(100, cordon), (150, crash(5))], 400))));
}

#[test]
fn a_taint_that_an_agent_lifts_within_three_minutes_costs_no_second_node() {
    let node_faults = NodeFaults {
        extra_taint: Some(Taint::new("agent", TaintEffect::NoSchedule)),
        extra_taint_for: Some(Duration::from_secs(150)),
        ..NodeFaults::default()
    };
    let run =
        settles(&[general_pool(&[]), deployment("web", 1, "1", "1Gi")], vec![(0, Action::Nodes(node_faults))], 600);
    assert_eq!(run.0.figures.launches, 1);
}

#[test]
fn a_node_waits_for_a_daemon_set_that_tolerates_the_hold_but_cannot_come_before_it() {
    let documents = [pool("default", &[types(&["m5.large"])]), deployment("web", 1, "1", "1Gi")];
    let wait = |tolerations: Value| {
        let agent = plain_daemon("100m").pod("tolerations", tolerations);
        let Some((.., set, _)) = manifests(&[agent]).others.pop() else { panic!("no DaemonSet") };
        let timeline = vec![(0, Action::Put(Kind::DaemonSet, Key::new("default", "agent"), Some(set)))];
        settles(&documents, timeline, 200).longest_wait()
    };
    let delay = wait(json!([{"operator": "Exists", "effect": "NoSchedule"}])) - wait(json!([{"operator": "Exists"}]));
    assert!((9.0..11.0).contains(&delay), "{delay}");
}
