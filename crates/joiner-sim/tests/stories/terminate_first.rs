//! Nodes that go before their replacements, because those need their places in a reservation or in a pool's limit.

use joiner_api::{DisruptionReason, keys};
use joiner_engine::RepairPolicy;
use joiner_model::Features;
use joiner_sim::Reserved;
use joiner_testkit::*;

use crate::*;

fn reserve(count: i64) -> Action {
    let (instance_type, zone) = ("m5.large".into(), "us-east-1a".into());
    Action::Reserve(vec![Reserved { id: "cr-a".into(), instance_type, zone, count, lasts: None }])
}

fn reserved_pool(capacity_types: &[&str]) -> Vec<Value> {
    let class = class().with("/spec/capacityReservationSelectorTerms", json!([{"tags": {"team": "a"}}]));
    vec![class, pool("default", &[test(keys::CAPACITY_TYPE, "In", capacity_types)]), one_per_node("web", 3)]
}

fn static_pool_at_its_limit() -> Vec<Value> {
    let pool = pool("fixed", &[types(&["m5.large"])]).with("/spec/replicas", 3).with("/spec/limits/nodes", 3);
    vec![pool, one_per_node("web", 3)]
}

fn with_gates(reasons: &[DisruptionReason], documents: &[Value], timeline: Vec<(u64, Action)>, seconds: u64) -> Run {
    let mut scenario = scenario(documents, [vec![(0, reserve(3))], timeline].concat(), seconds);
    scenario.settings.features = Features::ALL;
    scenario.settings.repair = Some(RepairPolicy::default());
    scenario.settings.terminates_first_for = reasons.to_vec();
    play_traced(scenario)
}

fn fewest_running_pods(run: &Run) -> usize {
    let moments = run.0.figures.moments.iter().filter(|moment| moment.seconds > 150);
    moments.map(|moment| moment.running_pods).min().unwrap()
}

#[test]
fn drift_goes_ahead_in_a_full_reservation_or_a_full_static_pool_only_with_its_gate() {
    for (documents, why) in
        [(reserved_pool(&["reserved"]), "no-reserved-capacity"), (static_pool_at_its_limit(), "static-at-limit")]
    {
        let drift = |reason| with_gates(&[reason], &documents, vec![(200, Action::NewImage)], 1500);
        assert_eq!(drift(DisruptionReason::Unhealthy).0.figures.launches, 3, "{why}");
        let run = drift(DisruptionReason::Drifted);
        assert_eq!((run.0.figures.launches, fewest_running_pods(&run), run.end().running_pods), (6, 2, 3), "{why}");
        assert_eq!(run.traced(&["terminate_first_decisions_total", why]), 3);
    }
}

#[test]
fn repair_goes_ahead_there_only_with_its_own_gate() {
    for documents in [reserved_pool(&["reserved"]), static_pool_at_its_limit()] {
        let repair = |reason| with_gates(&[reason], &documents, vec![(200, Action::BreakNodes(1))], 2600);
        assert_eq!(repair(DisruptionReason::Drifted).0.figures.launches, 3);
        let run = repair(DisruptionReason::Unhealthy);
        assert_eq!((run.0.figures.launches, run.end().running_pods), (4, 3));
    }
}

#[test]
fn a_pool_that_can_launch_elsewhere_still_replaces_first() {
    let documents = reserved_pool(&["reserved", "on-demand"]);
    let run = with_gates(&[DisruptionReason::Drifted], &documents, vec![(200, Action::NewImage)], 900);
    assert!(run.0.figures.launches >= 6 && run.traced(&["terminate_first_decisions_total"]) == 0);
}

#[test]
fn no_more_nodes_go_first_while_the_last_one_cannot_be_replaced() {
    let never_joins = || Action::Nodes(joiner_sim::NodeFaults { never_join: true, ..Default::default() });
    let sold_out = || Action::Cloud(joiner_sim::CloudFaults { sold_out: vec!["*".into()], ..Default::default() });
    for documents in [reserved_pool(&["reserved"]), static_pool_at_its_limit()] {
        for fault in [never_joins(), sold_out()] {
            let timeline = vec![(190, fault), (200, Action::NewImage), (1000, crash(10))];
            assert_eq!(with_gates(&[DisruptionReason::Drifted], &documents, timeline, 3600).end().running_pods, 2);
        }
    }
}
