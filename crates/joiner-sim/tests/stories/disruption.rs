//! Consolidation, drift and expiry, and the guards that keep a node.

use std::time::Duration;

use joiner_api::keys::{CAPACITY_TYPE, INSTANCE_TYPE, POOL, ZONE};
use joiner_model::Key;
use joiner_sim::{Action, CloudFaults, Scenario};
use joiner_testkit::*;
use serde_json::{Value, json};

use crate::{Run, apply, play, scale, scenario, settles};

fn eager(pool: Value) -> Value {
    pool.with("/spec/disruption", json!({"consolidateAfter": "0s", "budgets": [{"nodes": "100%"}]}))
}

fn annotated(pool: Value, name: &str, value: &str) -> Value {
    pool.with(&format!("/metadata/annotations/joiner.dev~1{name}"), value)
}

/// One node for 15 pods, of which 3 are left after two minutes.
fn shrinking(pool: Value, more: &[Value], mut timeline: Vec<(u64, Action)>) -> Run {
    timeline.push((120, scale("web", 3)));
    settles(&[&[pool, deployment("web", 15, "1", "1Gi")], more].concat(), timeline, 1200)
}

#[test]
fn a_half_empty_node_is_replaced_before_its_pods_are_evicted() {
    let run = shrinking(eager(general_pool(&[])), &[], vec![]);
    assert_eq!((run.launched("instance-type"), run.0.figures.evictions), (vec!["c6a.4xlarge", "c6a.xlarge"], 3));
    assert!(run.0.figures.moments.iter().filter(|moment| moment.seconds > 100).all(|moment| moment.pending_pods == 0));
}

#[test]
fn each_guard_keeps_the_node() {
    let pool = || eager(general_pool(&[]));
    let guarded_pools = [
        pool().with("/spec/disruption/consolidationPolicy", "WhenEmpty"),
        pool().with("/spec/disruption/consolidateAfter", "1h"),
        pool().with("/spec/disruption/budgets", json!([{"nodes": "0", "reasons": ["Underutilized"]}])),
        pool().with("/spec/disruption/budgets", json!([{"nodes": "0", "schedule": "0 0 * * *", "duration": "1h"}])),
        pool().with("/spec/disruption/budgets", json!([{"nodes": "5", "schedule": "99 0 * * *", "duration": "1h"}])),
        annotated(pool(), "min-saving", "80%"),
        annotated(pool(), "min-saving", "lots"),
        annotated(pool(), "max-moves-per-hour", "0"),
        eager(general_pool(&[test(CAPACITY_TYPE, "In", &["spot"])])),
    ];
    for pool in guarded_pools {
        assert_eq!(shrinking(pool.clone(), &[], vec![]).0.figures.evictions, 0, "{pool}");
    }
    assert_eq!(shrinking(pool(), &[], vec![(1, Action::Pause(true))]).0.figures.evictions, 0);
    let pinned = shrinking(pool(), &[disruption_budget("web", 0)], vec![]);
    assert!(pinned.0.figures.launches == 1 && pinned.said("PodDisruptionBudget default/web allows no eviction"));
    for value in ["true", "soon"] {
        let protected = deployment("job", 1, "100m", "128Mi")
            .with("/spec/template/metadata/annotations/karpenter.sh~1do-not-disrupt", value);
        assert_eq!(shrinking(pool(), &[protected], vec![]).0.figures.evictions, 0);
    }
}

#[test]
fn spot_replaces_spot_only_behind_its_gate() {
    let mut gated = scenario(
        &[eager(general_pool(&[test(CAPACITY_TYPE, "In", &["spot"])])), deployment("web", 15, "1", "1Gi")],
        vec![(120, scale("web", 3))],
        600,
    );
    gated.settings.spot_to_spot = true;
    assert_eq!(play(gated).0.figures.evictions, 3);
}

#[test]
fn consolidate_after_counts_on_through_a_restart() {
    let pool = eager(general_pool(&[])).with("/spec/disruption/consolidateAfter", "10m");
    let run = shrinking(pool, &[], vec![(600, Action::Crash { down_for: Duration::from_secs(5) })]);
    assert!((720..820).contains(&run.0.evicted_at[0].as_secs()));
}

#[test]
fn a_merge_is_found_behind_nodes_that_cannot_move() {
    let pool = |names: &[&str]| eager(pool("default", &[types(names)]));
    let fixed = deployment("fixed", 3, "14", "1Gi").pod("nodeSelector", json!({"karpenter.sh/nodepool": "other"}));
    let other = pool(&["m5.4xlarge"]).with("/metadata/name", "other");
    let pair = deployment("pair", 2, "3", "25Gi").pod("nodeSelector", json!({"karpenter.sh/nodepool": "default"}));
    let run = settles(
        &[pool(&["m7g.2xlarge"]), other, fixed, pair],
        vec![(120, apply(&pool(&["m7g.2xlarge", "r7g.2xlarge"])))],
        600,
    );
    assert_eq!((run.at(100).nodes, run.end().nodes, run.0.figures.evictions), (5, 4, 2));
}

#[test]
fn a_dear_node_is_split_into_cheaper_ones() {
    let pool = |names: &[&str]| eager(pool("default", &[types(names)]));
    let documents = [pool(&["c6a.2xlarge"]), deployment("web", 3, "1500m", "1Gi")];
    let run = settles(&documents, vec![(120, apply(&pool(&["c6a.large", "c6a.xlarge", "c6a.2xlarge"])))], 600);
    assert!(run.end().nodes > 1 && run.end().usd_per_hour < 0.8 * run.at(100).usd_per_hour);
}

#[test]
fn a_new_image_moves_each_pod_once_within_its_budget() {
    let run = settles(
        &[general_pool(&[]), one_per_node("web", 10), disruption_budget("web", 1)],
        vec![(120, Action::NewImage)],
        1500,
    );
    assert_eq!((run.0.figures.launches, run.0.figures.evictions, run.end().nodes), (20, 10, 10));
}

#[test]
fn a_command_is_rolled_back_when_its_replacement_fails_or_the_controller_dies() {
    let sold_out = Action::Cloud(CloudFaults { sold_out: vec!["*".into()], ..CloudFaults::default() });
    let run = play(scenario(
        &[general_pool(&[]), one_per_node("web", 2)],
        vec![(100, sold_out), (120, Action::NewImage)],
        600,
    ));
    assert!(run.said("a replacement could not be launched") && run.0.figures.evictions == 0);
    let timeline = vec![
        (120, Action::NewImage),
        (130, Action::Crash { down_for: Duration::from_secs(5) }),
        (131, Action::Pause(true)),
    ];
    assert_eq!(settles(&[general_pool(&[]), one_per_node("web", 2)], timeline, 600).0.figures.evictions, 0);
}

#[test]
fn expiry_is_on_time_and_a_deadline_overrides_protection() {
    let pool = general_pool(&[]).pod("expireAfter", "10m").pod("terminationGracePeriod", "5m");
    let job = deployment("job", 1, "1", "1Gi")
        .with("/spec/template/metadata/annotations/karpenter.sh~1do-not-disrupt", "true");
    let run = play(scenario(&[pool, job], vec![], 1100));
    let deleted = run.0.journal.iter().find(|(_, report)| report.message.starts_with("deleted pod")).unwrap().0;
    assert!((869..873).contains(&deleted.as_secs()) && run.said("blocked by do-not-disrupt on pod default/job"));
}

#[test]
fn gentle_expiry_replaces_nodes_one_by_one_with_no_wait() {
    let pool = annotated(general_pool(&[]).pod("expireAfter", "4h"), "expire-ahead", "1h");
    let run = settles(&[pool, one_per_node("web", 5)], vec![], 5 * 3600);
    assert!(
        run.0.figures.evictions == 5
            && !run.said("expired")
            && run.0.evicted_at.iter().all(|at| at.as_secs() > 3 * 3600)
    );
}

#[test]
fn a_week_of_steady_load_has_no_eviction_once_settled() {
    let documents = [workloads::services(150), vec![general_pool(&[up_to(8)])]].concat();
    let run =
        play(Scenario { rests_for: Some(Duration::from_secs(167 * 3600)), ..scenario(&documents, vec![], 168 * 3600) });
    assert_eq!(run.end().running_pods, 150);
}

#[test]
fn a_single_replica_with_surge_runs_throughout_a_drift_and_a_crash() {
    let fewest_running = |annotation: &str, strategy: &str| {
        let web = deployment("web", 1, "1", "1Gi")
            .with("/spec/template/metadata/annotations/joiner.dev~1surge", annotation)
            .with("/spec/strategy/type", strategy);
        let timeline = vec![(60, Action::NewImage), (100, Action::Crash { down_for: Duration::from_secs(5) })];
        let run = play(scenario(&[general_pool(&[]), web], timeline, 180));
        assert_eq!((run.0.figures.evictions, run.end().running_pods), (1, 1));
        run.0.figures.moments.iter().filter(|moment| moment.seconds > 55).map(|moment| moment.running_pods).min()
    };
    assert_eq!(fewest_running("true", "RollingUpdate"), Some(1));
    assert_eq!(fewest_running("false", "RollingUpdate"), Some(0));
    assert_eq!(fewest_running("true", "Recreate"), Some(0));
}

#[test]
fn drifted_nodes_whose_pods_have_no_place_do_not_hide_those_behind_them() {
    let pool = |label: &str| {
        let pool = pool("default", &[types(&["m6i.large"])]).with("/spec/template/metadata/labels/revision", label);
        pool.with("/spec/disruption/budgets", json!([{"nodes": "2"}]))
            .with("/spec/disruption/consolidateAfter", "Never")
    };
    let tied = deployment("tied", 520, "1500m", "1Gi").pod("nodeSelector", json!({"revision": "1"}));
    let free = deployment("free", 0, "1500m", "1Gi");
    // The first edit makes the tied pods' nodes drift, so they are first in line when the second makes the others.
    let timeline = vec![(100, apply(&pool("2"))), (110, scale("free", 2)), (200, apply(&pool("3")))];
    let run = play(scenario(&[pool("1"), tied, free], timeline, 330));
    assert_eq!((run.0.figures.evictions, run.end().pending_pods), (2, 0));
}

#[test]
fn an_empty_node_stays_while_a_command_counts_on_its_room() {
    let pool_of = |names: &[&str]| {
        eager(pool("default", &[types(names)])).with("/spec/disruption/consolidationPolicy", "WhenEmpty")
    };
    let small = deployment("small", 0, "1", "1Gi").pod("nodeSelector", json!({INSTANCE_TYPE: "m5.large"}));
    let timeline = vec![
        (50, apply(&pool_of(&["m5.large", "m5.xlarge"]))),
        (50, scale("small", 1)),
        (150, scale("small", 0)),
        (152, apply(&pool_of(&["m5.large"]))),
    ];
    let run = settles(&[pool_of(&["m5.xlarge"]), deployment("web", 2, "1500m", "1Gi"), small], timeline, 900);
    assert!(!run.said("abandoned disruption"));
    assert_eq!(run.launched("instance-type"), ["m5.xlarge", "m5.large", "m5.large"]);
}

fn one_at_a_time() -> Value {
    pool("default", &[types(&["m5.large", "m5.2xlarge"])])
        .with("/spec/disruption", json!({"consolidateAfter": "0s", "budgets": [{"nodes": "1"}]}))
}

#[test]
fn a_node_that_cannot_be_tainted_leaves_the_budget_to_the_others() {
    let documents = [one_at_a_time(), one_per_node("web", 3), deployment("big", 3, "6", "1Gi")];
    let nodes = play(scenario(&documents, vec![], 100)).0.nodes;
    assert_eq!(nodes.len(), 3);

    for node in nodes {
        let timeline =
            vec![(100, Action::DenyNodeUpdates { node: node.metadata.name.clone() }), (120, scale("big", 0))];
        let run = play(scenario(&documents, timeline, 600));
        assert_eq!(run.launched("instance-type")[3..], ["m5.large", "m5.large"], "{}", node.metadata.name);
        assert!(run.said("writes to it are failing"));
    }
}

#[test]
fn a_drifted_node_that_cannot_be_tainted_is_tried_once_an_hour() {
    let documents = [one_at_a_time(), one_per_node("web", 3)];
    let nodes = play(scenario(&documents, vec![], 100)).0.nodes;
    assert_eq!(nodes.len(), 3);

    for node in nodes {
        let timeline =
            vec![(100, Action::DenyNodeUpdates { node: node.metadata.name.clone() }), (120, Action::NewImage)];
        let run = play(scenario(&documents, timeline, 4800));
        let abandoned = run.times_of("abandoned disruption");
        assert!(matches!(abandoned[..], [first, second] if first < 900 && second > first + 3600), "{abandoned:?}");
        assert!(run.times_of("deleted node").iter().filter(|at| **at < 900).count() >= 2);
    }
}

#[test]
fn an_empty_on_demand_node_that_stays_counts_towards_the_share_when_a_spot_node_must_go() {
    let mixed =
        pool("default", &[types(&["m5.large", "m6i.large"]), test(CAPACITY_TYPE, "In", &["spot", "on-demand"])])
            .with("/spec/disruption/consolidateAfter", "Never");
    let mixed = annotated(annotated(mixed, "min-on-demand", "50%"), "replace-on-rebalance", "true");
    let on = |app, replicas, capacity_type: &str| {
        deployment(app, replicas, "1500m", "1Gi").pod("nodeSelector", json!({CAPACITY_TYPE: capacity_type}))
    };
    let timeline = vec![(60, scale("web", 1)), (200, scale("base", 0)), (300, Action::Rebalance(1))];
    let run = play(scenario(&[mixed, on("base", 1, "on-demand"), on("web", 0, "spot")], timeline, 600));
    assert_eq!(run.launched("capacity-type"), ["on-demand", "spot", "spot"]);
}

/// A drain is blocked from 200 s on, and an empty node waits for its pod. Two more nodes run `web` and `big`.
fn beside_a_blocked_drain(later: Vec<(u64, Action)>, seconds: u64) -> Run {
    let documents = [
        pool("default", &[types(&["m6i.large", "m6i.xlarge"]), test(ZONE, "In", &["us-east-1a"])])
            .with("/spec/disruption/budgets", json!([{"nodes": "100%"}])),
        deployment("blocked", 2, "3", "1Gi"),
        disruption_budget("blocked", 1),
        deployment("web", 0, "1", "1Gi"),
        deployment("big", 0, "2500m", "1Gi"),
    ];
    let mut timeline = vec![
        (0, Action::UnreadyPods { workload: Key::new("default", "blocked"), count: 2 }),
        (60, scale("web", 1)),
        (60, scale("big", 1)),
        (200, Action::DeleteNode),
    ];
    timeline.extend(later);
    play(scenario(&documents, timeline, seconds))
}

fn has_soft_taint(run: &Run) -> bool {
    run.0.nodes.iter().flat_map(|node| &node.taints).any(|taint| taint.key == "joiner.dev/due-to-go")
}

#[test]
fn a_consolidated_pod_stays_off_the_empty_node_that_waits_for_a_blocked_drain() {
    let run = beside_a_blocked_drain(vec![(1000, scale("big", 0))], 1500);
    assert_eq!(run.launched("instance-type"), ["m6i.xlarge", "m6i.xlarge", "m6i.xlarge", "m6i.xlarge", "m6i.large"]);
    assert_eq!(run.0.figures.evictions, 1);
    assert!(!has_soft_taint(&run));
}

#[test]
fn during_a_pause_the_node_that_waits_for_a_blocked_drain_gets_no_taint() {
    let other = [
        pool("other", &[types(&["m6i.large"])]),
        deployment("job", 1, "1", "1Gi")
            .pod("nodeSelector", json!({POOL: "other"}))
            .with("/spec/template/metadata/annotations/karpenter.sh~1do-not-disrupt", "true"),
    ];
    for is_paused in [false, true] {
        let timeline = vec![
            (300, Action::Apply(Box::new(manifests(&other)))),
            (900, Action::Pause(is_paused)),
            (1000, Action::DeletePool("other".into())),
        ];
        let run = beside_a_blocked_drain(timeline, 1200);
        assert_eq!(has_soft_taint(&run), !is_paused);
    }
}

#[test]
fn no_pod_is_evicted_into_room_that_a_daemon_set_created_during_the_search_will_take() {
    let documents = [
        pool("default", &[types(&["m6i.large"])]),
        deployment("web", 1, "900m", "1Gi"),
        deployment("filler", 1, "900m", "1Gi"),
    ];
    let emptying = || scenario(&documents, vec![(100, scale("web", 2)), (200, scale("filler", 0))], 900);
    let undisturbed = play(emptying());
    assert_eq!(undisturbed.0.figures.evictions, 1);
    let (decided, _) = undisturbed.0.journal.iter().find(|(_, report)| report.message == "disrupting node(s)").unwrap();
    // The watch shows the DaemonSet after 10 ms, and the search takes 2 ms.
    for lead in [0, 11, 13] {
        let mut scenario = emptying();
        let agent = Action::Apply(Box::new(manifests(&[daemon_set("agent", "200m", "100Mi")])));
        scenario.timeline.push((*decided - Duration::from_millis(lead), agent));
        assert_eq!(play(scenario).0.figures.evictions, 0, "{lead} ms before the decision");
    }
}
