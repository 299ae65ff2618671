//! Clusters whose pods keep coming and going.

use std::sync::Arc;

use joiner_ec2::{Region, SpotAdvice};
use joiner_engine::names;
use joiner_testkit::*;

use crate::*;

fn protected(app: &str, cpu: &str, memory: &str) -> Value {
    deployment(app, 0, cpu, memory).with("/spec/template/metadata/annotations/karpenter.sh~1do-not-disrupt", "true")
}

/// Plays the story as it is, and with `joiner.dev/ignore-arrivals`.
fn with_and_without(documents: &[Value], timeline: &[(u64, Action)], seconds: u64) -> [Run; 2] {
    ["false", "true"].map(|ignores| {
        let documents = [documents, &[cluster_settings(&[("ignore-arrivals", ignores)])]].concat();
        play(scenario(&documents, timeline.to_vec(), seconds))
    })
}

fn enlarged_claims(run: &Run) -> usize {
    let claims = run.0.objects.iter().filter_map(|(.., object)| object.metadata());
    claims.filter(|meta| meta.annotation(names::EXPECTED_PODS).is_some()).count()
}

fn marked_nodes(run: &Run) -> usize {
    run.0.nodes.iter().filter(|node| node.taints.contains(&names::due_taint())).count()
}

fn only_when_empty(pool: Value) -> Value {
    pool.with("/spec/disruption", json!({"consolidationPolicy": "WhenEmpty", "consolidateAfter": "30s"}))
}

fn stream(every: usize, until: u64, runs_for: u64) -> Vec<(u64, Action)> {
    (0..until).step_by(every).map(|second| (second, job("work", runs_for))).collect()
}

#[test]
fn a_stream_of_jobs_gets_fewer_and_fuller_nodes_and_waits_less() {
    let documents = [general_pool(&[]), protected("work", "8", "30Gi")];
    let [sized, plain] = with_and_without(&documents, &stream(4, 480, 3000), 600).map(|run| run.0.figures);
    assert!(sized.usd_total < 0.8 * plain.usd_total, "{} against {}", sized.usd_total, plain.usd_total);
    assert!(sized.pod_seconds_pending < 0.8 * plain.pod_seconds_pending);
    assert!(3 * sized.launches < plain.launches);
}

#[test]
fn one_burst_is_no_reason_to_expect_another() {
    let documents = [general_pool(&[]), deployment("web", 0, "1", "2Gi")];
    let timeline = vec![(60, scale("web", 20)), (64, scale("web", 40)), (70, scale("web", 60))];
    assert_eq!(enlarged_claims(&settles(&documents, timeline, 300)), 0);
}

#[test]
fn pods_are_expected_for_80_seconds_at_most_or_until_a_retry() {
    let documents = [general_pool(&[]), protected("work", "8", "30Gi"), protected("late", "100", "30Gi")];
    let enlarged = |more: Vec<(u64, Action)>| {
        enlarged_claims(&play(scenario(&documents, [stream(1, 100, 3000), more].concat(), 300)))
    };
    let of_the_stream = enlarged(Vec::new());
    assert_eq!(enlarged(vec![(103, job("late", 3000))]), of_the_stream + 1);
    assert_eq!(enlarged(vec![(102, retry(Kind::NodePool)), (103, job("late", 3000))]), of_the_stream);
    assert_eq!(enlarged(vec![(180, job("late", 3000))]), of_the_stream);
}

/// A peak fills twelve nodes, and then a trickle of jobs needs three.
fn peak_and_trickle() -> ([Value; 2], Vec<(u64, Action)>) {
    let pool = pool("default", &[types(&["c6a.4xlarge"])]).with("/spec/disruption/consolidateAfter", "30s");
    let peak = (0..84).map(|index| (0, job("work", 60 + 4 * index)));
    ([pool, protected("work", "2", "2Gi")], peak.chain(stream(20, 1800, 300)).collect())
}

#[test]
fn surplus_nodes_empty_by_themselves_though_their_pods_are_protected() {
    let (documents, timeline) = peak_and_trickle();
    let [marking, plain] = with_and_without(&documents, &timeline, 1800);
    assert!(marking.end().nodes <= 4 && plain.end().nodes >= 10, "{:?} {:?}", marking.end(), plain.end());
    assert_eq!(marking.0.figures.evictions, 0);
}

#[test]
fn surplus_nodes_lose_their_taint_once_pods_stop_ending_or_on_a_retry() {
    let documents = [only_when_empty(pool("default", &[types(&["c6a.4xlarge"])])), deployment("web", 56, "2", "2Gi")];
    let shrinking = vec![(100, scale("web", 52)), (130, scale("web", 46)), (160, scale("web", 40))];
    let marked = |more: Vec<(u64, Action)>, seconds: u64| {
        marked_nodes(&play(scenario(&documents, [shrinking.clone(), more].concat(), seconds)))
    };
    assert_eq!(marked(Vec::new(), 155), 0);
    assert_eq!(marked(Vec::new(), 700), 2);
    assert_eq!(marked(Vec::new(), 830), 0);
    assert_eq!(marked(vec![(300, retry(Kind::NodePool))], 320), 0);
    assert_eq!(marked(vec![(300, Action::Pause(true))], 320), 0);
}

#[test]
fn a_small_saving_waits_for_up_to_half_an_hour_while_demand_moves() {
    let allowing = |names: &[&str]| pool("default", &[types(names)]).with("/spec/disruption/consolidateAfter", "0s");
    let documents = [allowing(&["m6i.4xlarge"]), deployment("web", 12, "1", "1Gi")];
    let cheaper = (400, apply(&allowing(&["m6i.4xlarge", "c6a.4xlarge"])));
    let moving = vec![(100, scale("web", 10)), (200, scale("web", 14)), (300, scale("web", 12)), cheaper.clone()];
    let moved_at = |timeline: Vec<(u64, Action)>| settles(&documents, timeline, 2700).times_of("disrupting node(s)")[0];
    assert!(moved_at(vec![cheaper]) < 440);
    assert!((1800..2200).contains(&moved_at(moving.clone())));
    assert!(moved_at([moving, vec![(500, retry(Kind::NodePool))]].concat()) < 540);
}

fn spot_region(rate_of: impl Fn(&str) -> f64) -> Arc<Region> {
    let mut region = Region::clone(&REGION);
    for facts in &mut region.types {
        facts.spot_advice = Some(SpotAdvice { savings: None, interruption_rate: rate_of(&facts.name) });
    }
    Arc::new(region)
}

fn spot_pool(names: &[&str]) -> Value {
    pool("default", &[types(names), test("karpenter.sh/capacity-type", "In", &["spot"])])
}

#[test]
fn a_reclaim_takes_one_type_and_zone_and_so_under_a_third_of_the_pool() {
    let documents = [spot_pool(&["c6a.large", "c5a.large"]), one_per_node("web", 12)];
    let plain = scenario(&documents, Vec::new(), 12 * 3600);
    let run = play(Scenario { region: spot_region(|_| 1.0 - 1e-15), ..plain });
    let notices = run.times_of("received an interruption notice");
    assert_eq!(notices.len(), run.0.figures.spot_interruptions);
    assert_eq!(notices.chunk_by(|a, b| a == b).map(<[u64]>::len).max(), Some(3), "{notices:?}");
}

#[test]
fn the_safer_spot_type_is_launched_unless_the_feed_cannot_be_read() {
    let documents = [spot_pool(&["c6a.xlarge", "c6i.xlarge"]), deployment("web", 1, "3", "1Gi")];
    let region = spot_region(|name| if name == "c6a.xlarge" { 0.3 } else { 0.025 });
    for (is_down, expected) in [(false, "c6i.xlarge"), (true, "c6a.xlarge")] {
        let down_services = is_down.then(|| "spot-advisor".into()).into_iter().collect();
        let faults = Action::Cloud(joiner_sim::CloudFaults { down_services, ..Default::default() });
        let run = play(Scenario { region: region.clone(), ..scenario(&documents, vec![(0, faults)], 120) });
        assert_eq!(run.launched("instance-type"), [expected]);
        assert_eq!(run.said("spot interruption rates are out of date or missing"), is_down);
    }
}

#[test]
fn pods_that_cannot_run_are_no_reason_to_expect_more() {
    let stuck = deployment("work", 0, "4", "8Gi").pod("volumes", mount("missing"));
    let timeline = [stream(2, 100, 3000), vec![(100, scale("web", 1))]].concat();
    let run = play(scenario(&[general_pool(&[]), stuck, deployment("web", 0, "1", "1Gi")], timeline, 120));
    assert_eq!((run.0.figures.launches, enlarged_claims(&run)), (1, 0));
}

#[test]
fn a_pool_that_could_not_shed_the_room_gets_none_for_expected_pods() {
    let steps = vec![(10, scale("web", 100)), (55, scale("web", 200))];
    for (pool, is_enlarged) in [(general_pool(&[]), true), (only_when_empty(general_pool(&[])), false)] {
        let run = play(scenario(&[pool, deployment("web", 0, "1", "1Gi")], steps.clone(), 70));
        assert_eq!(enlarged_claims(&run) > 0, is_enlarged);
    }
}

#[test]
fn rollouts_in_a_pool_with_room_to_spare_keep_their_replicas_apart() {
    let pool = pool("default", &[types(&["c6a.4xlarge"])]);
    let frozen = pool.clone().with("/spec/disruption", json!({"consolidateAfter": "0s", "budgets": [{"nodes": "0"}]}));
    let services = || (0..6).map(|index| deployment(&format!("svc-{index}"), 3, "500m", "512Mi"));
    let rollouts =
        (0..6).map(|index| (120 + 60 * index, Action::Rollout(Key::new("default", &format!("svc-{index}")))));
    let timeline: Vec<(u64, Action)> = rollouts.collect();
    for pool in [frozen, only_when_empty(pool)] {
        let documents: Vec<Value> = services().chain([pool, one_per_node("apart", 5)]).collect();
        let together = (Duration::from_secs(30), Duration::from_secs(30));
        let run = play(Scenario { boot: together, ..scenario(&documents, timeline.clone(), 600) });
        assert!(marked_nodes(&run) == 0 && run.0.figures.on_one_node < 0.1, "{}", run.0.figures.on_one_node);
    }
}

#[test]
fn consolidation_keeps_the_nodes_that_were_bought_to_spread_spot() {
    let pool = spot_pool(&["c6a.2xlarge", "c6i.2xlarge"]).with("/spec/disruption/consolidateAfter", "0s");
    let mut scenario = scenario(&[pool, deployment("web", 12, "7", "8Gi")], Vec::new(), 600);
    scenario.settings.spot_to_spot = true;
    let run = play(scenario);
    assert!(run.launched("instance-type").contains(&"c6i.2xlarge"));
    assert_eq!(run.0.figures.evictions, 0);
}
