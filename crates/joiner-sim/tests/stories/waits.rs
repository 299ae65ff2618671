//! The waits of a drain, and the pauses after a failed replacement.

use joiner_api::keys;
use joiner_model::Kind;
use joiner_sim::{Action, NodeFaults, Scenario};
use joiner_testkit::*;
use serde_json::json;

use crate::*;

fn surging(replicas: usize) -> Value {
    deployment("web", replicas, "200m", "128Mi").with("/spec/template/metadata/annotations/joiner.dev~1surge", "true")
}

fn unready(count: usize) -> Action {
    Action::UnreadyPods { workload: Key::new("default", "web"), count }
}

fn first_eviction(run: &Run) -> u64 {
    run.0.evicted_at[0].as_secs()
}

#[test]
fn the_wait_for_volumes_ends_after_five_minutes_or_when_asked() {
    let node_goes_at = |pool: Value, more: Vec<(u64, Action)>| {
        let timeline = [vec![(90, Action::StaleAttachment), (100, Action::DeleteNode)], more].concat();
        settles(&[pool, deployment("web", 1, "1", "1Gi")], timeline, 1200).times_of("deleted node")[0]
    };
    assert!((400..420).contains(&node_goes_at(general_pool(&[]), vec![(200, crash(5))])));
    assert!((400..420).contains(&node_goes_at(general_pool(&[]), vec![(95, Action::LoseClaims)])));
    assert!((700..720).contains(&node_goes_at(annotated(general_pool(&[]), "volume-detach-timeout", "10m"), vec![])));
    assert!((200..220).contains(&node_goes_at(general_pool(&[]), vec![(200, retry(Kind::NodeClaim))])));
}

#[test]
fn a_surge_keeps_a_hard_spread() {
    let zones = test(keys::ZONE, "In", &["us-east-1a", "us-east-1b"]);
    let rules = [
        ("topologySpreadConstraints", json!([spread("web", keys::ZONE, 1)])),
        ("affinity", affinity("podAntiAffinity", "web", keys::ZONE)),
    ];
    for (field, rule) in rules {
        let documents = [pool("default", &[types(&["m5.large"]), zones.clone()]), surging(2).pod(field, rule)];
        let run = settles(&documents, vec![(100, Action::DeleteNode)], 400);
        let zones: Vec<_> = run.0.nodes.iter().map(|node| node.metadata.label(keys::ZONE)).collect();
        assert!(zones.len() == 2 && zones[0] != zones[1] && run.0.figures.evictions == 1, "{field}");
    }
}

#[test]
fn a_surge_waits_only_for_its_own_successor() {
    let web = surging(1).pod("affinity", affinity("podAntiAffinity", "web", keys::HOSTNAME));
    let deletion = json!({"metadata": {"deletionTimestamp": "2026-01-05T00:03:20Z"}});
    let delete_second_node = Action::Edit(Kind::Node, "node-00004".into(), deletion);
    let timeline = vec![(60, unready(1)), (80, scale("web", 2)), (200, delete_second_node)];
    let run = play(scenario(&[general_pool(&[]), web], timeline, 400));
    assert!((230..260).contains(&first_eviction(&run)) && run.end().nodes == 2);
}

#[test]
fn a_surge_whose_successor_is_never_ready_ends_at_the_progress_deadline_or_when_asked() {
    let evicted_at = |web: Value, more: Vec<(u64, Action)>| {
        let timeline = vec![
            (90, Action::Nodes(NodeFaults { never_join: true, ..NodeFaults::default() })),
            (100, Action::DeleteNode),
        ];
        first_eviction(&play(scenario(&[general_pool(&[]), web], [timeline, more].concat(), 900)))
    };
    assert!((700..705).contains(&evicted_at(surging(1), vec![(300, crash(5))])));
    assert!((220..225).contains(&evicted_at(surging(1).with("/spec/progressDeadlineSeconds", 120), vec![])));
    assert!((300..305).contains(&evicted_at(surging(1), vec![(300, retry(Kind::NodeClaim))])));
}

#[test]
fn a_deployment_that_allows_no_surge_gets_none() {
    for none in [json!(0), json!("0%")] {
        let web = surging(1).with("/spec/strategy/rollingUpdate/maxSurge", none);
        let run = settles(&[general_pool(&[]), web], vec![(100, Action::DeleteNode)], 400);
        assert!(run.0.figures.moments.iter().all(|moment| moment.running_pods + moment.pending_pods <= 1));
    }
}

#[test]
fn one_failed_replacement_holds_back_only_its_own_node() {
    let one_fails = Action::Nodes(NodeFaults { never_join: true, only_next: Some(1), ..NodeFaults::default() });
    let run =
        settles(&[general_pool(&[]), one_per_node("web", 3)], vec![(100, one_fails), (120, Action::NewImage)], 1500);
    let abandoned = run.times_of("abandoned disruption");
    let begun = run.times_of("disrupting node(s)");
    assert!(begun[1] <= abandoned[0] + 2 && run.said("its replacement has failed"), "{begun:?}");
}

#[test]
fn replacements_that_keep_failing_pause_their_pool_for_at_most_15_minutes_or_until_a_retry() {
    let after = |more: Vec<(u64, Action)>, seconds| {
        let timeline = vec![
            (100, Action::Nodes(NodeFaults { never_join: true, ..NodeFaults::default() })),
            (120, Action::NewImage),
        ];
        play(scenario(&[general_pool(&[]), one_per_node("web", 10)], [timeline, more].concat(), seconds))
    };
    let run = after(vec![], 5 * 3600);
    let abandoned = run.times_of("abandoned disruption");
    let begun = run.times_of("disrupting node(s)");
    let pauses: Vec<u64> = abandoned.iter().zip(&begun[1..]).map(|(ended, next)| next - ended).collect();
    assert!((900..905).contains(pauses.iter().max().unwrap()), "{pauses:?}");
    let resting = abandoned[7] + 100;
    assert!(after(vec![], resting).condition_of(Kind::NodePool, "DisruptionProceeding").is_some());
    let retried = after(vec![(resting, retry(Kind::NodePool))], resting + 20);
    assert!(retried.times_of("disrupting node(s)").last() >= Some(&resting));
}

#[test]
fn commands_that_take_each_others_room_do_not_pause_a_rollout() {
    let pool = pool("default", &[types(&["m5.large"])])
        .with("/spec/limits/cpu", 92)
        .with("/spec/disruption", json!({"consolidateAfter": "0s", "budgets": [{"nodes": "20%"}]}));
    let mut documents = vec![pool];
    for app in ["a", "b"] {
        documents.extend([deployment(app, 20, "1500m", "128Mi"), disruption_budget(app, 4)]);
    }
    for seed in 1..4 {
        let boot = (Duration::from_secs(4), Duration::from_secs(8));
        let run = play(Scenario { seed, boot, ..scenario(&documents, vec![(60, Action::NewImage)], 600) });
        assert_eq!(run.times_of("deleted node").len(), run.0.figures.launches - 40);
        assert!(
            run.0.figures.evictions >= 40 && run.0.evicted_at.last() < Some(&Duration::from_secs(220)),
            "seed {seed}"
        );
    }
}

#[test]
fn a_zonal_shift_that_cannot_be_read_any_more_is_forgotten_after_half_an_hour() {
    let shift = || joiner_sim::CloudFaults { shifted: vec!["us-east-1a".into()], ..Default::default() };
    let outage = joiner_sim::CloudFaults { down_services: vec!["arc".into()], ..shift() };
    let pinned = one_per_node("web", 0).pod("nodeSelector", json!({keys::ZONE: "us-east-1a"}));
    let timeline = vec![(0, Action::Cloud(shift())), (100, Action::Cloud(outage)), (100, scale("web", 1))];
    let run = play(scenario(&[general_pool(&[]), pinned], timeline, 2100));
    assert!((1860..1920).contains(&run.times_of("launched nodeclaim")[0]));
}

#[test]
fn no_pod_is_evicted_to_a_replacement_that_a_taint_keeps_it_off() {
    let evicted_at = |lasts: Option<u64>| {
        let taint = joiner_api::Taint::new("agent", joiner_api::TaintEffect::NoSchedule);
        let node_faults = NodeFaults {
            extra_taint: Some(taint),
            extra_taint_for: lasts.map(Duration::from_secs),
            only_next: Some(1),
            ..NodeFaults::default()
        };
        let run = settles(
            &[general_pool(&[]), one_per_node("web", 1)],
            vec![(100, Action::Nodes(node_faults)), (120, Action::NewImage)],
            900,
        );
        assert!(run.longest_wait() < 45.0);
        first_eviction(&run)
    };
    assert!((210..230).contains(&evicted_at(Some(60))) && (380..420).contains(&evicted_at(None)));
}

#[test]
fn surges_are_tried_again_ten_minutes_after_a_refusal_or_when_asked() {
    let refusals = |more: Vec<(u64, Action)>| {
        let timeline = [100, 400, 800].map(|at| (at, Action::DeleteNode)).to_vec();
        let scenario = scenario(&[general_pool(&[]), surging(1)], [timeline, more].concat(), 1000);
        let times = play(Scenario { may_steer: false, ..scenario }).times_of("not surging pods");
        times.iter().map(|at| at / 100 * 100).collect::<Vec<u64>>()
    };
    assert_eq!(refusals(vec![]), [100, 800]);
    assert_eq!(refusals(vec![(300, retry(Kind::NodePool))]), [100, 400]);
}

/// Twice, consolidation moves a workload, which then needs another node. At 1,000 seconds it shrinks for good.
fn swinging(more: Vec<(u64, Action)>, seconds: u64) -> Run {
    let pool = general_pool(&[]).with("/spec/disruption", json!({"consolidateAfter": "0s"}));
    let sizes = [(120, 3), (240, 15), (500, 3), (620, 15), (1000, 3)].map(|(at, pods)| (at, scale("web", pods)));
    play(scenario(&[pool, deployment("web", 15, "1", "1Gi")], [sizes.to_vec(), more].concat(), seconds))
}

#[test]
fn a_missed_saving_pauses_consolidation_for_half_a_minute_or_until_a_retry() {
    let is_paused =
        |more, seconds| swinging(more, seconds).condition_of(Kind::NodePool, "DisruptionProceeding").is_some();
    assert!(is_paused(vec![], 265) && !is_paused(vec![], 280));
    assert!(!is_paused(vec![(255, retry(Kind::NodePool))], 265));
}

#[test]
fn a_stranded_workload_is_left_alone_for_six_hours_or_until_a_retry() {
    let last_blocked = |more| {
        let run = swinging(more, 23_000);
        let blocked = run.0.journal.iter().rfind(|(_, report)| report.detail.contains("has twice cost an extra node"));
        blocked.unwrap().0.as_secs()
    };
    // The Event is repeated every two minutes.
    let six_hours_later = 620 + 6 * 3600;
    assert!((six_hours_later - 130..six_hours_later + 10).contains(&last_blocked(vec![])));
    assert!((1870..2000).contains(&last_blocked(vec![(2000, retry(Kind::NodePool))])));
}

#[test]
fn spread_replicas_whose_nodes_go_together_are_never_down_together() {
    let zones = test(keys::ZONE, "In", &["us-east-1a", "us-east-1b"]);
    let web = surging(2).pod("topologySpreadConstraints", json!([spread("web", keys::ZONE, 1)]));
    let deletion = json!({"metadata": {"deletionTimestamp": "2026-01-05T00:01:40Z"}});
    let timeline = vec![(100, Action::Edit(Kind::Node, Key::default(), deletion))];
    let boot = (Duration::from_secs(30), Duration::from_secs(30));
    let run =
        play(Scenario { boot, ..scenario(&[pool("default", &[types(&["m5.large"]), zones]), web], timeline, 400) });
    let [first, second] = run.0.evicted_at[..] else { panic!("{:?}", run.0.evicted_at) };
    let mut successors = run.0.bindings.iter().filter(|(at, ..)| *at >= first);
    assert!(
        successors.next().is_some_and(|(bound, ..)| *bound + Duration::from_secs(1) < second),
        "{first:?} {second:?}"
    );
}

#[test]
fn a_surge_that_begins_late_in_a_drain_gets_its_whole_time() {
    let web = surging(1).with("/spec/template/metadata/annotations/karpenter.sh~1do-not-disrupt", "20m");
    let run = settles(&[general_pool(&[]), web], vec![(100, Action::DeleteNode)], 1800);
    assert!(run.0.figures.evictions == 1 && !run.said("gave up a surge"));
}
