//! Drift in stages, and rollouts that halt themselves.

use std::collections::BTreeMap;

use joiner_api::keys;
use joiner_engine::{Preview, Settings, names};
use joiner_sim::{CloudFaults, EPOCH, ImageFault, NodeFaults};
use joiner_testkit::*;

use crate::*;

const HALTED: &str = "rollout has halted";
const COMPLETE: &str = "rollout is complete";
const CRASHING: Action = Action::BadImage(ImageFault::PodsCrash);
const QUICK: [(&str, &str); 2] = [("bake", "3m"), ("ready-timeout", "2m")];

fn plain_pool() -> Value {
    let zones = test(keys::ZONE, "In", &["us-east-1a", "us-east-1b", "us-east-1c"]);
    pool("default", &[types(&["m6i.large"]), zones])
}

fn quick_pool() -> Value {
    staged(plain_pool(), &QUICK)
}

/// Each pod fills an m6i.large.
fn web(replicas: usize) -> Value {
    deployment("web", replicas, "1500m", "1Gi")
}

/// A class whose terms find whichever image is newest.
fn floating_class() -> Value {
    class().with("/spec/amiSelectorTerms", json!([{"name": "nodes-*"}])).with("/spec/amiFamily", "AL2023")
}

fn resume() -> Action {
    edit_all(Kind::NodePool, json!({"metadata": {"annotations": {names::ROLLOUT_RESUME: "1"}}}))
}

fn unready(app: &str, count: usize) -> Action {
    Action::UnreadyPods { workload: Key::new("default", app), count }
}

impl Run {
    fn claims(&self) -> impl Iterator<Item = &joiner_api::NodeClaim> {
        self.0
            .objects
            .iter()
            .filter_map(|(.., object)| if let Object::Claim(claim) = object { Some(&**claim) } else { None })
    }

    fn bad_nodes(&self) -> usize {
        self.claims().filter(|claim| ImageFault::of(&claim.status.image_id).is_some()).count()
    }

    fn drifted_nodes(&self) -> usize {
        self.claims().filter(|claim| claim.status.conditions.is_true("Drifted")).count()
    }

    fn rollout_reason(&self) -> &str {
        self.condition_of(Kind::NodePool, names::ROLLOUT_PROGRESSING).map_or("", |found| &found.reason)
    }

    /// How many nodes were removed in each stage, told apart by the pauses between them.
    fn stages(&self) -> Vec<usize> {
        self.times_of("deleted nodeclaim").chunk_by(|a, b| b - a < 180).map(<[_]>::len).collect()
    }
}

#[test]
fn a_bad_image_on_100_nodes_stops_at_the_canary_where_it_would_have_taken_all() {
    for fault in [ImageFault::PodsCrash, ImageFault::PodsCrashSlowly, ImageFault::PodsStayUnready] {
        let timeline = vec![(300, Action::BadImage(fault))];
        let run = play_traced(scenario(&[staged(plain_pool(), &[]), web(100)], timeline, 3600));
        assert_eq!((run.0.figures.pods_on_bad_image, run.bad_nodes(), run.drifted_nodes()), (1, 1, 99));
        assert!(run.has_event("RolloutHalted") && run.said("deployment default/web was Ready on the old nodes"));
        assert_eq!((run.rollout_reason(), run.times_of(HALTED).len()), ("WorkloadsNotReady", 1));
        assert!(run.traced(&["joiner_rollout_halted", "WorkloadsNotReady"]) > 0);
    }
    let unstaged = play(scenario(&[plain_pool(), web(100)], vec![(300, CRASHING)], 3600));
    assert_eq!(unstaged.bad_nodes(), 100);
}

#[test]
fn a_sound_image_goes_through_a_canary_and_waves_in_about_the_time_that_a_plan_says() {
    let documents = [staged(plain_pool(), &[("bake", "5m")]), web(40)];
    let run = settles(&documents, vec![(300, Action::NewImage)], 3600);
    assert_eq!((run.stages(), run.drifted_nodes(), run.rollout_reason()), (vec![1, 10, 10, 10, 9], 0, ""));

    let begun = play(scenario(&documents, vec![(299, Action::Pause(true)), (300, Action::NewImage)], 310));
    let objects = begun.0.objects.iter().map(|(_, key, object)| (key.clone(), object.clone()));
    let preview =
        Preview::new(Settings::new(&AWS), EPOCH + Duration::from_secs(310), objects, |_| Some(catalog(|_| true)));
    let pool = preview.cluster().pool_named("default").unwrap();
    let estimate = preview.rollout(pool).unwrap().estimate.unwrap().duration.unwrap().as_secs();
    let actual = run.times_of(COMPLETE)[0] - 300;
    assert!(estimate.abs_diff(actual) < actual / 10, "{estimate} s were estimated, and it took {actual} s");
}

fn spread_web() -> Value {
    web(9).pod("topologySpreadConstraints", json!([spread("web", keys::ZONE, 1)]))
}

#[test]
fn by_zone_no_wave_has_nodes_of_two_zones() {
    let pool = staged(quick_pool(), &[("by-zone", "true"), ("wave", "100%")])
        .with("/spec/disruption/budgets", json!([{"nodes": "100%"}]));
    let run = settles(&[pool, spread_web()], vec![(300, Action::NewImage)], 2400);
    let mut zones = run.launched("zone")[10..].to_vec();
    zones.dedup();
    assert_eq!(
        (zones, run.stages().len(), run.drifted_nodes()),
        (vec!["us-east-1a", "us-east-1b", "us-east-1c"], 4, 0)
    );
}

#[test]
fn a_zone_whose_node_is_protected_does_not_hold_up_the_others_for_ever() {
    let pinned = deployment("pinned", 1, "1500m", "1Gi")
        .with("/spec/template/metadata/annotations", json!({keys::DO_NOT_DISRUPT: "true"}))
        .pod("nodeSelector", json!({keys::ZONE: "us-east-1a"}));
    let pool = staged(quick_pool(), &[("by-zone", "true"), ("wave", "100%")]);
    let run = play(scenario(&[pool, spread_web(), pinned], vec![(300, Action::NewImage)], 3600));
    assert_eq!(run.drifted_nodes(), 1);
}

#[test]
fn a_workload_with_one_replica_halts_it_even_across_a_restart() {
    let apps = ["a", "b", "c"].map(|app| deployment(app, 1, "1500m", "1Gi"));
    let run = play(scenario(&[&[quick_pool()][..], &apps].concat(), vec![(300, CRASHING), (360, crash(20))], 1800));
    assert_eq!((run.bad_nodes(), run.rollout_reason()), (1, "WorkloadsNotReady"));
}

#[test]
fn a_workload_that_was_already_broken_does_not_count() {
    // Each successor is as broken as the pod that it replaces.
    for timeline in [vec![(0, unready("web", 100))], vec![(0, unready("web", 1)), (299, unready("web", 1))]] {
        let timeline = [timeline, vec![(300, Action::NewImage)]].concat();
        let run = play(scenario(&[quick_pool(), web(4)], timeline, 2400));
        assert_eq!((run.times_of(HALTED).len(), run.drifted_nodes()), (0, 0));
    }
}

#[test]
fn a_workload_that_breaks_on_old_and_new_nodes_alike_does_not_count() {
    let run = play(scenario(&[quick_pool(), web(4)], vec![(300, Action::NewImage), (400, unready("web", 100))], 2400));
    assert_eq!((run.times_of(HALTED).len(), run.drifted_nodes()), (0, 0));
}

#[test]
fn a_canary_that_never_joins_halts_it_with_no_pod_moved() {
    let lost = Action::Nodes(NodeFaults { never_join: true, ..NodeFaults::default() });
    let run = play(scenario(&[quick_pool(), web(4)], vec![(290, lost), (300, Action::NewImage)], 7200));
    assert_eq!((run.rollout_reason(), run.0.figures.launches, run.0.figures.evictions), ("NodesFailedToStart", 5, 0));
}

#[test]
fn a_halt_outlasts_restarts_and_keeps_even_empty_old_nodes() {
    let timeline = vec![(300, CRASHING), (700, crash(20)), (800, scale("web", 1)), (900, crash(20))];
    let run = play(scenario(&[quick_pool(), web(6)], timeline, 2400));
    assert_eq!((run.drifted_nodes(), run.times_of(HALTED).len(), run.rollout_reason()), (5, 1, "WorkloadsNotReady"));
}

#[test]
fn reverting_the_change_rolls_the_canaries_back_with_no_bake() {
    let pool = staged(plain_pool(), &[("canary", "3"), ("ready-timeout", "2m")])
        .with("/spec/disruption/budgets", json!([{"nodes": "3"}]));
    let run = settles(&[pool, web(10)], vec![(300, CRASHING), (900, Action::RevertImage)], 1200);
    assert_eq!((run.0.figures.pods_on_bad_image, run.0.figures.launches, run.bad_nodes()), (3, 16, 0));
    assert!(run.has_event("RollingBack") && run.times_of(COMPLETE)[0] < 1000 && run.rollout_reason().is_empty());
}

#[test]
fn a_further_image_is_tried_on_the_failed_canary_first() {
    let still_bad = play(scenario(&[quick_pool(), web(6)], vec![(300, CRASHING), (900, CRASHING)], 2400));
    assert_eq!((still_bad.bad_nodes(), still_bad.times_of(HALTED).len()), (1, 2));
    let mended = settles(&[quick_pool(), web(6)], vec![(300, CRASHING), (900, Action::NewImage)], 2700);
    assert_eq!((mended.0.figures.launches, mended.drifted_nodes()), (13, 0));
}

#[test]
fn an_edit_that_leaves_the_canary_as_it_is_does_not_end_the_halt() {
    let wider = staged(pool("default", &[types(&["m6i.large", "m6i.xlarge"])]), &QUICK);
    let run = play(scenario(&[quick_pool(), web(6)], vec![(300, CRASHING), (900, apply(&wider))], 2400));
    assert_eq!((run.bad_nodes(), run.times_of(HALTED).len(), run.rollout_reason()), (1, 1, "WorkloadsNotReady"));
}

#[test]
fn a_resume_lets_one_more_wave_go_and_an_earlier_one_resumes_nothing() {
    let bad_nodes =
        |at| play(scenario(&[quick_pool(), web(8)], vec![(300, CRASHING), (at, resume())], 3600)).bad_nodes();
    assert_eq!((bad_nodes(900), bad_nodes(320)), (3, 1));
}

#[test]
fn a_resume_finishes_a_rollout_that_a_faulty_machine_has_halted() {
    let lost = Action::Nodes(NodeFaults { only_next: Some(1), never_join: true, ..NodeFaults::default() });
    let run = settles(&[quick_pool(), web(4)], vec![(290, lost), (300, Action::NewImage), (1500, resume())], 3600);
    assert_eq!((run.times_of(HALTED).len(), run.times_of(COMPLETE).len(), run.drifted_nodes()), (1, 1, 0));
}

#[test]
fn while_halted_new_nodes_get_the_last_good_image_only_where_the_terms_allow_it() {
    let published = Action::PublishImage(Some(ImageFault::PodsCrash));
    let grown = |change: Action, more: Vec<(u64, Action)>| {
        let timeline = [vec![(300, change), (800, crash(10)), (1000, scale("web", 9))], more].concat();
        let run = play(scenario(&[floating_class(), quick_pool(), web(6)], timeline, 1500));
        assert_eq!((run.end().running_pods, run.rollout_reason()), (9, "WorkloadsNotReady"));
        run.bad_nodes()
    };
    assert_eq!(grown(published.clone(), Vec::new()), 1);
    assert_eq!(grown(published, vec![(900, Action::DeregisterFirstImages)]), 4);
    assert_eq!(grown(CRASHING, Vec::new()), 4);
}

#[test]
fn a_record_that_cannot_be_read_or_a_mistyped_setting_lets_no_node_go() {
    let annotations = [
        json!({names::ROLLOUT_STATE: "{\"version\": 2"}),
        json!({names::ROLLOUT_CANARY: null, "joiner.dev/rollout-canery": "1"}),
        json!({names::ROLLOUT_CANARY: null}),
        json!({names::ROLLOUT_BAKE: "soon"}),
    ];
    for patch in annotations {
        let edit = edit_all(Kind::NodePool, json!({"metadata": {"annotations": patch}}));
        for crash_at in [699, 800] {
            let timeline = vec![(300, CRASHING), (700, edit.clone()), (crash_at, crash(5))];
            let run = play(scenario(&[quick_pool(), web(6)], timeline, 2400));
            assert_eq!((run.bad_nodes(), run.times_of("rollout has begun").len()), (1, 1), "{patch}");
        }
    }
}

#[test]
fn removing_the_settings_ends_the_stages_and_leaves_nothing_on_the_pool() {
    let removed: BTreeMap<&str, Value> =
        [names::ROLLOUT_CANARY, names::ROLLOUT_BAKE, names::ROLLOUT_READY_TIMEOUT].map(|key| (key, Value::Null)).into();
    let edit = edit_all(Kind::NodePool, json!({"metadata": {"annotations": removed}}));
    let run = settles(&[quick_pool(), web(6)], vec![(300, Action::NewImage), (400, edit)], 900);
    let pool = run.0.objects.iter().find(|(kind, ..)| *kind == Kind::NodePool).unwrap().2.metadata().unwrap();
    assert_eq!((run.drifted_nodes(), run.rollout_reason(), pool.annotation(names::ROLLOUT_STATE)), (0, "", None));
}

#[test]
fn a_static_pool_stops_at_its_canary_too() {
    let documents = [quick_pool().with("/spec/replicas", 5), daemon_set("agent", "100m", "64Mi")];
    let mut scenario = scenario(&documents, vec![(300, CRASHING)], 1800);
    scenario.settings.features.static_pools = true;
    let run = play(scenario);
    assert!(run.bad_nodes() == 1 && run.said("daemonset default/agent was Ready"));
}

#[test]
fn a_canary_that_another_pool_of_the_class_launches_is_watched_too() {
    let preferred = pool("preferred", &[types(&["m6a.large"])]).with("/spec/weight", 10);
    let run = play(scenario(&[quick_pool(), web(6)], vec![(300, CRASHING), (299, apply(&preferred))], 2400));
    assert_eq!(run.launched("instance-type").last(), Some(&"m6a.large"));
    assert_eq!((run.bad_nodes(), run.times_of(HALTED).len()), (1, 1));
}

#[test]
fn a_halt_whose_node_has_gone_outlasts_an_edit_that_changes_nothing_in_the_boot() {
    let lost = Action::Nodes(NodeFaults { never_join: true, ..NodeFaults::default() });
    let wider = staged(pool("default", &[types(&["m6i.large", "m6i.xlarge"])]), &QUICK);
    let timeline = vec![(290, lost), (300, Action::NewImage), (1500, apply(&wider))];
    let run = play(scenario(&[quick_pool(), web(4)], timeline, 3600));
    assert_eq!((run.rollout_reason(), run.0.figures.launches), ("NodesFailedToStart", 5));
}

#[test]
fn a_protected_node_keeps_no_rollout_open_to_later_halts() {
    let pinned = deployment("pinned", 1, "1500m", "1Gi")
        .with("/spec/template/metadata/annotations", json!({keys::DO_NOT_DISRUPT: "true"}));
    let documents = [staged(quick_pool(), &[("wave", "100%")]), web(3), pinned];
    let timeline = vec![(300, Action::NewImage), (3000, unready("web", 100))];
    let run = play(scenario(&documents, timeline.clone(), 3600));
    assert_eq!((run.rollout_reason(), run.drifted_nodes(), run.times_of(HALTED).len()), ("Finishing", 1, 0));
    let run = play(scenario(&documents, [timeline, vec![(3600, scale("pinned", 0))]].concat(), 3900));
    assert_eq!((run.rollout_reason(), run.drifted_nodes()), ("", 0));
}

#[test]
fn a_canary_that_is_lost_late_in_its_bake_is_followed_by_a_whole_bake() {
    let documents = [staged(plain_pool(), &[]), web(8)];
    let first = play(scenario(&documents, vec![(300, CRASHING)], 500));
    let canary = first.claims().find(|claim| ImageFault::of(&claim.status.image_id).is_some()).unwrap();
    let expired = json!({"spec": {"expireAfter": "620s"}});
    let lost = Action::Edit(Kind::NodeClaim, (&canary.metadata).into(), expired);
    let run = play(scenario(&documents, vec![(300, CRASHING), (500, lost)], 3600));
    assert_eq!((run.0.figures.launches, run.bad_nodes(), run.times_of(HALTED).len()), (10, 1, 1));
}

#[test]
fn the_last_good_image_follows_an_edit_of_the_terms_that_finds_the_same_images() {
    let terms = Action::EditClasses(json!({"spec": {"amiSelectorTerms": [{"name": "node*"}]}}));
    let published = Action::PublishImage(Some(ImageFault::PodsCrash));
    let timeline = vec![(300, terms), (600, published), (1300, scale("web", 9))];
    let run = play(scenario(&[floating_class(), quick_pool(), web(6)], timeline, 1800));
    assert_eq!((run.end().running_pods, run.bad_nodes()), (9, 1));
}

#[test]
fn consolidation_does_not_take_a_canary_whose_pods_are_failing() {
    // The cheaper type comes back while the canary bakes.
    let removed_nodes = |image: Action| {
        let pool = staged(
            pool("default", &[types(&["c6a.large", "m6i.large"])]),
            &[("bake", "20m"), ("ready-timeout", "20m")],
        );
        let sold_out = Action::Cloud(CloudFaults { sold_out: vec!["c6a.*".into()], ..CloudFaults::default() });
        let timeline = vec![(0, sold_out), (300, image), (400, Action::Cloud(CloudFaults::default()))];
        play(scenario(&[pool, web(3)], timeline, 1400)).times_of("deleted node").len()
    };
    assert!(removed_nodes(Action::NewImage) > 1);
    assert_eq!(removed_nodes(CRASHING), 1);
}

#[test]
fn a_rebalance_takes_no_bad_image_past_the_canary_while_the_class_is_impaired() {
    let spot = pool("default", &[types(&["m6i.large"]), test(keys::CAPACITY_TYPE, "In", &["spot"])]);
    let pool = annotated(staged(spot, &QUICK), "replace-on-rebalance", "true")
        .with("/spec/disruption/budgets", json!([{"nodes": "100%"}]));
    let reserving = class().with("/spec/capacityReservationSelectorTerms", json!([{"instanceMatchCriteria": "open"}]));
    let forbidden = vec!["DescribeCapacityReservations".into()];
    let timeline = vec![
        (400, Action::Cloud(CloudFaults { forbidden, ..CloudFaults::default() })),
        (410, CRASHING),
        (450, Action::Rebalance(4)),
    ];
    let run = play(scenario(&[pool, reserving, web(4)], timeline, 900));
    assert!(run.said("class is impaired") && run.said("raised risk"));
    assert_eq!(run.0.figures.pods_on_bad_image, 0);
}

#[test]
fn old_nodes_that_have_the_untried_image_already_are_no_measure_for_the_canary() {
    let frozen = plain_pool().with("/spec/disruption/budgets", json!([{"nodes": "0"}]));
    let edited = quick_pool()
        .with("/spec/template/metadata/labels/tier", "web")
        .with("/spec/disruption/budgets", json!([{"nodes": "100%"}]));
    let timeline = vec![(300, CRASHING), (600, scale("web", 12)), (1200, apply(&edited))];
    let run = play(scenario(&[frozen, web(4)], timeline, 3000));
    assert_eq!((run.rollout_reason(), run.bad_nodes()), ("WorkloadsNotReady", 9));
}
