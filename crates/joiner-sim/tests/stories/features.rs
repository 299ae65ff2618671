//! The features behind gates, and the opt-in controls.

use std::collections::BTreeMap;

use joiner_api::keys;
use joiner_model::Features;
use joiner_sim::CloudFaults;
use joiner_testkit::*;
use serde_json::json;

use crate::*;

fn with_gates(documents: &[Value], timeline: Vec<(u64, Action)>, seconds: u64) -> Run {
    let mut scenario = scenario(documents, timeline, seconds);
    scenario.settings.features = Features::ALL;
    play(scenario)
}

fn change(documents: &[Value]) -> Action {
    Action::Apply(Box::new(manifests(documents)))
}

fn by_label<'a>(run: &'a Run, key: &str) -> BTreeMap<&'a str, usize> {
    let mut counts = BTreeMap::new();
    for node in &run.0.nodes {
        *counts.entry(node.metadata.label(key).unwrap()).or_default() += 1;
    }
    counts
}

fn fixed(replicas: usize) -> Value {
    let zones = test(keys::ZONE, "In", &["us-east-1a", "us-east-1b", "us-east-1c"]);
    pool("fixed", &[types(&["m6i.large"]), zones]).with("/spec/replicas", replicas)
}

fn mixed_pool() -> Value {
    general_pool(&[up_to(4), test(keys::CAPACITY_TYPE, "In", &["spot", "on-demand"])])
}

#[test]
fn a_static_pool_stays_balanced_as_it_shrinks_and_drifts_one_node_at_a_time() {
    let timeline = vec![(200, apply(&fixed(6))), (300, Action::NewImage)];
    let run = with_gates(&[fixed(9), deployment("web", 2, "1", "1Gi")], timeline, 1200);
    assert_eq!((run.at(190).nodes, run.at(290).nodes, run.0.figures.launches), (9, 6, 15));
    assert!(run.0.figures.moments.iter().all(|moment| moment.seconds < 290 || (6..=7).contains(&moment.nodes)));
    assert_eq!(by_label(&run, keys::ZONE).into_values().collect::<Vec<_>>(), [2, 2, 2]);
}

#[test]
fn a_static_pool_keeps_to_its_limit_and_works_round_a_sold_out_zone() {
    let sold_out = CloudFaults { sold_out: vec!["*/us-east-1a/*".into()], ..CloudFaults::default() };
    let timeline = vec![(0, Action::Cloud(sold_out)), (200, Action::NewImage)];
    let run = with_gates(&[fixed(5).with("/spec/limits/nodes", 4)], timeline, 600);
    assert_eq!((run.0.figures.launches, by_label(&run, keys::ZONE).len()), (4, 2));
    assert!(run.said("limit on nodes") && play(scenario(&[fixed(5)], Vec::new(), 100)).launched("zone").is_empty());
}

#[test]
fn only_the_heaviest_overlay_applies_and_one_in_conflict_applies_nowhere() {
    let of = |name: &str, family: &[&str], spec: Value| overlay(name, &[test(keys::FAMILY, "In", family)], spec);
    let launched = |overlays: &[Value]| {
        let documents = [overlays, &[general_pool(&[up_to(4)]), deployment("web", 1, "1", "1Gi")]].concat();
        with_gates(&documents, Vec::new(), 60).launched("instance-type")[0].split('.').next().unwrap().to_owned()
    };
    let cheap = of("b", &["r5"], json!({"priceAdjustment": "-90%"}));
    assert_eq!(launched(std::slice::from_ref(&cheap)), "r5");
    assert_ne!(launched(&[cheap.clone(), of("a", &["r5"], json!({"price": "9", "weight": 1}))]), "r5");
    assert_eq!(launched(&[cheap, of("a", &["r5", "m5"], json!({"price": "0.001"}))]), "r5");
}

#[test]
fn real_pods_take_a_buffers_room_at_once_and_the_buffer_is_filled_again() {
    let spare = buffer(json!({"podTemplateRef": {"name": "spare"}, "replicas": 6}));
    let documents =
        [general_pool(&[up_to(8)]), pod_template("spare", "2"), spare.clone(), deployment("web", 0, "2", "1Gi")];
    let timeline = vec![(300, scale("web", 6)), (900, change(&[spare.with("/spec/replicas", 0)]))];
    let run = with_gates(&documents, timeline, 1500);
    assert!(run.longest_wait() < 1.0 && run.at(290).nodes > 0);
    assert!(
        run.at(890).usd_per_hour > 1.7 * run.at(290).usd_per_hour
            && run.end().usd_per_hour < 1.1 * run.at(290).usd_per_hour
    );
}

#[test]
fn a_buffer_gets_only_what_real_pods_leave_of_a_limit() {
    let spare = buffer(json!({"scalableRef": {"kind": "Deployment", "name": "web"}, "percentage": 100}));
    let limited = pool("default", &[types(&["m6i.large"])]).with("/spec/limits/nodes", 5);
    let run = with_gates(&[limited, spare, deployment("web", 4, "1500m", "1Gi")], Vec::new(), 300);
    assert!((run.end().nodes, run.end().running_pods) == (5, 4) && run.longest_wait() < 50.0);
}

#[test]
fn a_cap_holds_across_pools_and_one_that_cannot_be_read_is_never_unlimited() {
    let team =
        |name: &str| [pool(name, &[up_to(2)]), one_per_node(name, 4).pod("nodeSelector", json!({keys::POOL: name}))];
    let with = |name: &str, value: &str, timeline| {
        with_gates(&[&team("a")[..], &team("b"), &[cluster_settings(&[(name, value)])]].concat(), timeline, 400)
    };
    let garble = vec![(100, change(&[cluster_settings(&[("max-nodes", "5O")])]))];
    let run = with("max-nodes", "5", garble);
    assert!(run.end().nodes == 5 && run.said("joiner.dev/max-nodes is \"5O\""));
    assert_eq!(with("max-cpu", "6", Vec::new()).end().nodes, 3);
    assert!((0.01..=0.1).contains(&with("max-usd-per-hour", "0.1", Vec::new()).end().usd_per_hour));
    assert_eq!(
        (with("max-cpu", "lots", Vec::new()).end().nodes, with("max-node", "50", Vec::new()).end().nodes),
        (0, 0)
    );
}

#[test]
fn a_quota_goes_to_the_most_important_pods() {
    let spot = general_pool(&[up_to(16), test(keys::CAPACITY_TYPE, "In", &["spot"])]);
    let alone = |app: &str, cpu: &str| {
        deployment(app, 3, cpu, "1Gi").pod("affinity", affinity("podAntiAffinity", app, keys::HOSTNAME))
    };
    let urgent = alone("urgent", "15").pod("priority", 100);
    let batch = alone("batch", "1500m");
    for seed in 0..6 {
        let quota = vec![(0, Action::Cloud(CloudFaults { spot_quota: Some(3), ..CloudFaults::default() }))];
        let run = play(Scenario { seed, ..scenario(&[spot.clone(), urgent.clone(), batch.clone()], quota, 100) });
        assert!(run.0.nodes.len() == 3 && run.0.nodes.iter().all(|node| node.capacity.cpu == 16_000));
    }
}

#[test]
fn a_commitment_is_shared_by_pools_and_filled_again_after_a_drift() {
    let team =
        |name: &str| [pool(name, &[up_to(4)]), one_per_node(name, 3).pod("nodeSelector", json!({keys::POOL: name}))];
    let settings = cluster_settings(&[("commitments", "type=r5.large instances=4 discount=10%")]);
    let run = settles(&[&team("a")[..], &team("b"), &[settings]].concat(), vec![(200, Action::NewImage)], 1500);
    assert_eq!((by_label(&run, keys::INSTANCE_TYPE)["r5.large"], run.0.figures.launches), (4, 12));
}

#[test]
fn a_share_on_demand_is_kept_through_growth_and_consolidation_and_is_reached_when_asked_for_late() {
    let sharing = annotated(mixed_pool(), "min-on-demand", "30%");
    for (first, timeline) in
        [(sharing.clone(), vec![(300, scale("web", 25))]), (mixed_pool(), vec![(300, apply(&sharing))])]
    {
        let run = settles(&[first, deployment("web", 60, "1", "2Gi")], timeline, 2400);
        let cpus = |capacity_type: &str| -> i64 {
            let own = run.0.nodes.iter().filter(|node| node.metadata.label(keys::CAPACITY_TYPE) == Some(capacity_type));
            own.map(|node| node.capacity.cpu).sum()
        };
        let percent = 100 * cpus("on-demand") / (cpus("on-demand") + cpus("spot"));
        assert!((30..=50).contains(&percent), "{percent}%");
    }
}

#[test]
fn an_interrupted_offering_is_avoided_for_as_long_as_asked_even_across_a_restart() {
    let narrow = pool(
        "default",
        &[
            types(&["m6i.large", "r6i.xlarge"]),
            test(keys::ZONE, "In", &["us-east-1a"]),
            test(keys::CAPACITY_TYPE, "In", &["spot"]),
        ],
    );
    let last_type = |pool: Value| {
        let timeline = vec![
            (100, Action::SpotWarnings(1)),
            (400, Action::Crash { down_for: Duration::from_secs(5) }),
            (3000, scale("web", 2)),
        ];
        let pool = pool.with("/spec/disruption/consolidateAfter", "Never");
        settles(&[pool, one_per_node("web", 1)], timeline, 3300).launched("instance-type")[2].to_owned()
    };
    assert_eq!(
        [last_type(narrow.clone()), last_type(annotated(narrow, "avoid-interrupted-for", "6h"))],
        ["m6i.large", "r6i.xlarge"]
    );
}

#[test]
fn nothing_is_replaced_for_a_rebalance_or_a_daemon_set_unless_the_pool_asks() {
    let timeline = vec![(100, Action::Rebalance(9)), (200, change(&[daemon_set("agent", "1", "1Gi")]))];
    let run = with_gates(&[mixed_pool(), deployment("web", 4, "1900m", "1Gi")], timeline, 600);
    assert!(run.said("raised risk") && !run.said("disrupting node(s)"));
}

#[test]
fn launches_that_are_of_no_use_to_a_buffer_pause_for_at_most_15_minutes() {
    let spare = buffer(json!({"podTemplateRef": {"name": "spare"}, "replicas": 1}));
    let taint = joiner_api::Taint::new("surprise", joiner_api::TaintEffect::NoSchedule);
    let tainted = Action::Nodes(joiner_sim::NodeFaults { extra_taint: Some(taint), ..Default::default() });
    let run = with_gates(&[general_pool(&[]), pod_template("spare", "2"), spare], vec![(0, tainted)], 7200);
    let launches = run.times_of("launched nodeclaim");
    let longest = launches.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap();
    // The pause begins once the node has booted and its taint has had three minutes to be lifted.
    assert!(launches.len() < 14 && (1080..1200).contains(&longest), "{launches:?}");
}
