//! Node repair: replacing first under budgets, rebooting, and the legacy way of forcing a node out.

use joiner_api::{KarpenterVersion, Status, keys};
use joiner_engine::RepairPolicy;
use joiner_sim::{CloudFaults, NodeFaults};
use joiner_testkit::*;

use crate::*;

const BROKEN_AT: u64 = 200;
/// A node that `BreakNodes` hits is tolerated for 30 minutes, and one with a known GPU error for 10.
const DUE: u64 = BROKEN_AT + 1800;
const GPU_DUE: u64 = BROKEN_AT + 600;
const TRANSIENT_XID: u32 = 63;
const FATAL_XID: u32 = 79;

/// Five nodes with one pod each, so that one unhealthy node is within the threshold.
fn five_nodes(pool: Value, more: &[Value], timeline: Vec<(u64, Action)>, seconds: u64) -> Scenario {
    let mut scenario = scenario(&[&[pool, one_per_node("web", 5)], more].concat(), timeline, seconds);
    scenario.settings.repair = Some(RepairPolicy::default());
    scenario
}

fn with_broken_node(pool: Value, more: &[Value], seconds: u64) -> Scenario {
    five_nodes(pool, more, vec![(BROKEN_AT, Action::BreakNodes(1))], seconds)
}

fn rebooting(timeline: Vec<(u64, Action)>, seconds: u64) -> Run {
    let mut scenario = five_nodes(general_pool(&[]), &[], timeline, seconds);
    scenario.aws_gates.reboots = true;
    play_traced(scenario)
}

fn with_budgets(budgets: Value) -> Value {
    general_pool(&[]).with("/spec/disruption/budgets", budgets)
}

impl Run {
    fn has_unhealthy_node(&self) -> bool {
        self.0.nodes.iter().any(|node| RepairPolicy::default().is_unhealthy(node))
    }

    fn reboots(&self) -> usize {
        self.traced(&["RebootInstances"])
    }
}

#[test]
fn an_unhealthy_node_is_replaced_before_its_pods_are_evicted() {
    let run = play_traced(with_broken_node(general_pool(&[]), &[], DUE + 300));
    assert_eq!((run.0.figures.launches, run.0.figures.evictions, run.has_unhealthy_node()), (6, 1, false));
    assert!(run.0.evicted_at[0].as_secs() > DUE + 30 && run.at(DUE + 30).running_pods == 5);
    for metric in ["nodeclaims_created_total", "nodeclaims_disrupted_total", "pods_disruption_initiated_total"] {
        assert_eq!(run.traced(&["counter karpenter_", metric, "reason=unhealthy"]), 1, "{metric}");
    }
    assert_eq!(run.traced(&["nodeclaims_unhealthy_disrupted_total", "termination_mode=graceful"]), 1);
}

#[test]
fn a_budget_for_unhealthy_nodes_stops_repair_and_nothing_else() {
    let pool = with_budgets(json!([{"nodes": "0", "reasons": ["Unhealthy"]}]));
    let timeline = vec![(BROKEN_AT, Action::BreakNodes(1)), (DUE + 300, scale("web", 0))];
    let run = play(five_nodes(pool, &[], timeline, DUE + 900));
    assert_eq!((run.at(DUE + 290).nodes, run.0.figures.launches, run.end().nodes), (5, 5, 0));
    assert!(run.has_event("NodeRepairBlocked"));
}

#[test]
fn a_budget_for_other_reasons_does_not_stop_repair() {
    let pool = with_budgets(json!([{"nodes": "0", "reasons": ["Drifted", "Underutilized", "Empty"]}]));
    assert!(!play(with_broken_node(pool, &[], DUE + 300)).has_unhealthy_node());
}

#[test]
fn a_pod_disruption_budget_holds_the_drain_for_ten_minutes_and_no_longer() {
    let run = play(with_broken_node(general_pool(&[]), &[disruption_budget("web", 0)], DUE + 900));
    assert_eq!((run.at(DUE + 580).nodes, run.end().nodes, run.end().running_pods), (6, 5, 5));
    assert!(run.0.figures.evictions == 0 && !run.has_unhealthy_node());
}

#[test]
fn do_not_repair_keeps_a_node_and_do_not_disrupt_does_not() {
    let is_kept = |annotation: &str, is_legacy: bool| {
        let pool = general_pool(&[]).with("/spec/template/metadata/annotations", json!({annotation: "true"}));
        let mut scenario = with_broken_node(pool, &[], DUE + 300);
        scenario.settings.repair = Some(RepairPolicy { is_legacy: Some(is_legacy), ..RepairPolicy::default() });
        play(scenario).has_unhealthy_node()
    };
    for is_legacy in [false, true] {
        assert!(is_kept(keys::DO_NOT_REPAIR, is_legacy) && !is_kept(keys::DO_NOT_DISRUPT, is_legacy));
    }
}

#[test]
fn a_node_whose_pods_have_no_other_place_stays_and_says_why() {
    let lower_limit = (100, apply(&general_pool(&[]).with("/spec/limits/nodes", 4)));
    let run =
        play(five_nodes(general_pool(&[]), &[], vec![lower_limit, (BROKEN_AT, Action::BreakNodes(1))], DUE + 600));
    assert!(run.has_unhealthy_node() && run.0.figures.evictions == 0 && run.said("would find no other node"));
}

#[test]
fn under_the_defaults_of_1_14_repair_ignores_budgets_until_one_names_it() {
    let is_kept = |budget: Value| {
        let mut scenario = with_broken_node(with_budgets(json!([budget])), &[], DUE + 300);
        scenario.settings.karpenter_version = KarpenterVersion::V1_14;
        play(scenario).has_unhealthy_node()
    };
    assert!(!is_kept(json!({"nodes": "0"})) && is_kept(json!({"nodes": "0", "reasons": ["Unhealthy"]})));
}

#[test]
fn a_restart_in_the_middle_of_a_repair_still_ends_its_drain() {
    for crash_at in [DUE + 5, DUE + 60, DUE + 300] {
        let timeline = vec![(BROKEN_AT, Action::BreakNodes(1)), (crash_at, crash(20))];
        let run = play(five_nodes(general_pool(&[]), &[disruption_budget("web", 0)], timeline, DUE + 1500));
        assert!(!run.has_unhealthy_node() && run.end().nodes == 5, "{crash_at}");
    }
}

#[test]
fn a_gpu_error_that_a_reboot_clears_gets_a_reboot_and_any_other_a_new_node() {
    let run = rebooting(vec![(BROKEN_AT, Action::GpuError(TRANSIENT_XID))], GPU_DUE + 1200);
    assert_eq!((run.reboots(), run.end().nodes, run.end().running_pods), (1, 5, 5));
    assert!(!run.has_unhealthy_node() && run.0.nodes.iter().all(|node| node.taints.is_empty()));
    assert_eq!(run.traced(&["karpenter_nodes_reboots_total", "result=succeeded"]), 1);

    let run = rebooting(vec![(BROKEN_AT, Action::GpuError(FATAL_XID))], GPU_DUE + 300);
    assert_eq!((run.reboots(), run.0.figures.launches, run.has_unhealthy_node()), (0, 6, false));
}

#[test]
fn without_the_gate_no_node_is_rebooted() {
    let timeline = vec![(BROKEN_AT, Action::GpuError(TRANSIENT_XID))];
    let run = play_traced(five_nodes(general_pool(&[]), &[], timeline, GPU_DUE + 300));
    assert_eq!((run.reboots(), run.0.figures.launches, run.has_unhealthy_node()), (0, 6, false));
}

#[test]
fn a_node_that_needs_a_third_reboot_is_replaced_even_across_a_restart() {
    let pool = general_pool(&[]).with("/spec/disruption/consolidateAfter", "Never");
    let errors = [200, 1200, 2200].map(|at| (at, Action::GpuError(TRANSIENT_XID)));
    let mut scenario = five_nodes(pool, &[], [&errors[..], &[(2100, crash(10))]].concat(), 3300);
    scenario.aws_gates.reboots = true;
    let run = play_traced(scenario);
    assert_eq!((run.reboots(), run.has_unhealthy_node(), run.end().running_pods), (2, false, 5));
}

#[test]
fn a_node_that_cannot_be_rebooted_or_does_not_come_back_is_deleted() {
    let error = (BROKEN_AT, Action::GpuError(TRANSIENT_XID));
    let denied = Action::Cloud(CloudFaults { forbidden: vec!["RebootInstances".into()], ..CloudFaults::default() });
    let stays_away = Action::Nodes(NodeFaults { never_join: true, ..NodeFaults::default() });
    let mended = (GPU_DUE + 120, Action::Nodes(NodeFaults::default()));
    for (fault, result) in [(denied, "result=provider_error"), (stays_away, "result=recovery_timeout")] {
        let run = rebooting(vec![error.clone(), (300, fault), mended.clone()], GPU_DUE + 2400);
        assert_eq!(run.traced(&["karpenter_nodes_reboots_total", result]), 1, "{result}");
        assert!(run.0.nodes.iter().all(|node| node.ready && node.taints.is_empty()) && run.end().running_pods == 5);
    }
}

#[test]
fn a_restart_at_any_moment_of_a_reboot_leaves_no_node_shut() {
    for crash_at in GPU_DUE..GPU_DUE + 12 {
        let timeline = vec![(BROKEN_AT, Action::GpuError(TRANSIENT_XID)), (crash_at, crash(20))];
        let run = rebooting(timeline, GPU_DUE + 900);
        assert!((1..=2).contains(&run.reboots()) && !run.has_unhealthy_node(), "{crash_at}");
        assert!(run.0.nodes.iter().all(|node| node.taints.is_empty()) && run.end().running_pods == 5, "{crash_at}");
    }
}

#[test]
fn a_node_that_turns_unhealthy_while_its_drain_is_held_gets_a_deadline() {
    let timeline = vec![(100, Action::DeleteNode), (BROKEN_AT, Action::GpuError(FATAL_XID))];
    let run = play(five_nodes(general_pool(&[]), &[disruption_budget("web", 0)], timeline, GPU_DUE + 600));
    assert!(run.times_of("deleted node")[0] > GPU_DUE + 240 && !run.has_unhealthy_node());
}

#[test]
fn a_reboot_that_karpenter_has_issued_is_not_taken_for_a_failed_start() {
    let down = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
    let up = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}], "nodeInfo": {"bootID": "new"}}});
    let at = |seconds: u64| joiner_sim::EPOCH + Duration::from_secs(seconds);
    let conditions = json!([
        {"type": "Launched", "status": "True", "lastTransitionTime": at(2)},
        {"type": "Registered", "status": "True", "lastTransitionTime": at(40)},
        {"type": "Initialized", "status": "Unknown", "reason": "Rebooting", "lastTransitionTime": at(2005)},
        {"type": "Rebooting", "status": "True", "reason": "RebootIssued", "lastTransitionTime": at(2005)},
    ]);
    let issued =
        json!({"metadata": {"annotations": {keys::PRE_BOOT_ID: "i-00003"}}, "status": {"conditions": conditions}});
    let timeline = vec![
        (2000, crash(20)),
        (2005, edit_all(Kind::NodeClaim, issued)),
        (2005, edit_all(Kind::Node, down)),
        (2300, edit_all(Kind::Node, up)),
    ];
    let mut scenario = scenario(&[general_pool(&[]), one_per_node("web", 1)], timeline, 2600);
    scenario.settings.repair = Some(RepairPolicy::default());
    let run = play(scenario);
    assert_eq!((run.0.figures.launches, run.0.nodes[0].taints.len()), (1, 0));
    assert_eq!(run.condition_of(Kind::NodeClaim, "Rebooting").unwrap().reason, "RebootSucceeded");
    assert_eq!(run.condition_of(Kind::NodeClaim, "Ready").unwrap().status, Status::True);
}

#[test]
fn a_failed_reboot_of_a_node_that_must_be_kept_ends_and_says_so() {
    let keep = edit_all(Kind::Node, json!({"metadata": {"annotations": {keys::DO_NOT_REPAIR: "true"}}}));
    let stays_away = Action::Nodes(NodeFaults { never_join: true, ..NodeFaults::default() });
    let timeline = vec![
        (BROKEN_AT, Action::GpuError(TRANSIENT_XID)),
        (300, stays_away),
        (GPU_DUE + 120, Action::Nodes(NodeFaults::default())),
        (GPU_DUE + 120, keep),
    ];
    let run = rebooting(timeline, GPU_DUE + 1800);
    assert_eq!(run.condition_of(Kind::NodeClaim, "Rebooting").unwrap().reason, "RebootFailed");
    assert!(run.has_event("RebootFailed") && run.0.nodes.iter().any(|node| !node.ready && node.taints.is_empty()));
}

#[test]
fn reboots_that_a_pause_cancels_do_not_count() {
    let mut timeline = vec![(BROKEN_AT, Action::GpuError(TRANSIENT_XID))];
    // After a reboot has ended in any way, the fault is tolerated for ten minutes again.
    for at in [GPU_DUE + 100, GPU_DUE + 800] {
        timeline.extend([(at, Action::Pause(true)), (at + 30, Action::Pause(false))]);
    }
    let mut scenario = five_nodes(general_pool(&[]), &[disruption_budget("web", 0)], timeline, GPU_DUE + 2100);
    scenario.aws_gates.reboots = true;
    let run = play_traced(scenario);
    assert_eq!((run.times_of("disrupting node(s)").len(), run.reboots(), run.0.figures.launches), (3, 1, 5));
}

#[test]
fn a_status_check_that_fails_during_a_reboot_forces_nothing_out() {
    let timeline = vec![(BROKEN_AT, Action::GpuError(TRANSIENT_XID)), (GPU_DUE + 30, Action::FailStatusChecks(1))];
    let documents = [general_pool(&[]), one_per_node("web", 1)];
    let boot = (Duration::from_secs(400), Duration::from_secs(400));
    let timeline = timeline.into_iter().map(|(at, action)| (at + 400, action)).collect();
    let mut scenario = Scenario { boot, ..scenario(&documents, timeline, GPU_DUE + 780) };
    scenario.settings.repair = Some(RepairPolicy::default());
    scenario.aws_gates.reboots = true;
    let run = play_traced(scenario);
    assert!(run.reboots() == 1 && !run.said("deleting interrupted nodeclaim"));
}

#[test]
fn a_node_whose_pod_asks_for_surge_is_replaced_and_not_rebooted() {
    let web = one_per_node("web", 1).with("/spec/template/metadata/annotations/joiner.dev~1surge", "true");
    let timeline = vec![(BROKEN_AT, Action::GpuError(TRANSIENT_XID))];
    let mut scenario = scenario(&[general_pool(&[]), web], timeline, GPU_DUE + 300);
    scenario.settings.repair = Some(RepairPolicy::default());
    scenario.aws_gates.reboots = true;
    let run = play_traced(scenario);
    assert_eq!((run.reboots(), run.has_unhealthy_node(), run.0.figures.outage_seconds), (0, false, 0.0));
}
