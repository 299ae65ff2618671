//! Launches, nodes and APIs that fail, and how the controller recovers.

use std::time::Duration;

use joiner_api::keys::{CAPACITY_TYPE, FAMILY};
use joiner_model::{Key, Kind};
use joiner_sim::{Action, CloudFaults, NodeFaults, Sabotage, Scenario};
use joiner_testkit::*;
use serde_json::json;

use crate::{apply, crash, edit_all, play, scale, scenario, settles};

fn patterns(all: &[&str]) -> Vec<String> {
    all.iter().map(ToString::to_string).collect()
}

fn denying(all: &[&str]) -> Action {
    Action::Cloud(CloudFaults { denied: patterns(all), ..CloudFaults::default() })
}

fn family(name: &str) -> serde_json::Value {
    pool(name, &[test(FAMILY, "In", &[name])])
}

#[test]
fn an_instance_that_ec2_does_not_list_yet_is_not_forgotten() {
    let slow = Action::Cloud(CloudFaults { invisible_for: Duration::from_secs(150), ..CloudFaults::default() });
    let run = settles(
        &[general_pool(&[]), one_per_node("web", 3)],
        vec![(0, slow), (5, Action::DeletePool("default".into())), (6, scale("web", 0))],
        900,
    );
    assert_eq!((run.0.figures.launches, run.end().nodes), (3, 0));
}

#[test]
fn a_node_that_joins_without_labels_is_managed_and_removed() {
    let pool = general_pool(&[]).with("/spec/template/metadata/labels/only", "db");
    let db = deployment("db", 1, "1", "1Gi").pod("nodeSelector", json!({"only": "db"}));
    let run = settles(
        &[pool, db],
        vec![(0, Action::Nodes(NodeFaults { is_bare: true, ..NodeFaults::default() })), (120, scale("db", 0))],
        400,
    );
    assert_eq!((run.at(100).running_pods, run.end().nodes), (1, 0));
    assert!(run.said("without the unregistered taint"));
}

#[test]
fn a_denied_type_is_given_up_and_correcting_the_pool_works_at_once() {
    let corrected = family("m6g").with("/metadata/name", "t4g");
    let run = settles(
        &[family("t4g"), deployment("web", 1, "500m", "512Mi")],
        vec![(0, denying(&["t4g.*"])), (60, apply(&corrected))],
        400,
    );
    assert!(
        run.longest_wait() < 110.0
            && run.launched("instance-type") == ["m6g.medium"]
            && run.said("no instance type is authorised")
    );
}

#[test]
fn a_teardown_finishes_once_the_service_account_is_back() {
    let timeline = vec![
        (100, Action::Revoke { lasts: Duration::from_secs(200) }),
        (101, Action::DeletePool("default".into())),
        (101, scale("web", 0)),
    ];
    let run = settles(&[general_pool(&[]), one_per_node("web", 3)], timeline, 600);
    assert_eq!((run.at(290).nodes, run.at(340).nodes), (3, 0));
}

#[test]
fn a_claim_that_cannot_launch_holds_up_no_other() {
    let of_pool =
        |name: &str, replicas| deployment(name, replicas, "500m", "512Mi").pod("nodeSelector", json!({FAMILY: name}));
    let run = play(scenario(
        &[family("t4g"), family("m6g"), of_pool("t4g", 1), of_pool("m6g", 0)],
        vec![(0, denying(&["t4g.*"])), (10, scale("m6g", 1))],
        120,
    ));
    assert_eq!((run.at(60).running_pods, run.end().pending_pods), (1, 1));
}

#[test]
fn a_policy_of_any_shape_is_narrowed_down_quickly() {
    for denies_vaguely in [false, true] {
        for (allowed, cheapest) in [(&["m6i.*", "r5.*", "m7a.*"][..], "m6i."), (&["*.large", "*.xlarge"], "c6a.")] {
            let policy =
                Action::Cloud(CloudFaults { allowed: patterns(allowed), denies_vaguely, ..CloudFaults::default() });
            let run = settles(
                &[
                    general_pool(&[]).with("/spec/disruption/consolidateAfter", "Never"),
                    deployment("web", 30, "1", "1Gi"),
                ],
                vec![(0, policy)],
                300,
            );
            assert!(
                run.longest_wait() < 70.0
                    && run.launched("instance-type").iter().any(|name| name.starts_with(cheapest)),
                "{allowed:?}"
            );
        }
    }
}

#[test]
fn a_quota_is_used_up_and_the_rest_go_to_the_next_pool_at_once() {
    let spot =
        general_pool(&[test(CAPACITY_TYPE, "In", &["spot"])]).with("/metadata/name", "spot").with("/spec/weight", 100);
    let run = settles(
        &[spot, general_pool(&[]), one_per_node("web", 20)],
        vec![(0, Action::Cloud(CloudFaults { spot_quota: Some(5), ..CloudFaults::default() }))],
        170,
    );
    assert_eq!(run.launched("capacity-type").iter().filter(|capacity_type| **capacity_type == "spot").count(), 5);
    assert!(run.longest_wait() < 50.0);
}

#[test]
fn an_outage_of_ec2_is_waited_out() {
    let timeline = vec![
        (20, Action::Cloud(CloudFaults { is_down: true, ..CloudFaults::default() })),
        (30, scale("web", 2)),
        (200, Action::Cloud(CloudFaults::default())),
    ];
    assert_eq!(settles(&[general_pool(&[]), one_per_node("web", 0)], timeline, 500).0.figures.launches, 2);
}

#[test]
fn less_memory_than_predicted_is_learned_and_kept_over_a_restart() {
    let pool = pool("default", &[types(&["m6a.large", "m6i.large", "m6a.xlarge"])]);
    let short = Action::Nodes(NodeFaults { lost_memory: 0.1, ..NodeFaults::default() });
    let timeline = vec![(0, short), (300, Action::Crash { down_for: Duration::from_secs(5) }), (320, scale("db", 3))];
    let run = settles(&[pool, deployment("db", 1, "1", "6800Mi")], timeline, 700);
    assert_eq!(run.launched("instance-type").iter().filter(|name| name.ends_with(".large")).count(), 2);
    assert!(run.said("of memory allocatable, not the"));
}

#[test]
fn nodes_that_never_become_usable_are_removed_and_tried_again() {
    for node_faults in [
        NodeFaults { never_ready: true, ..NodeFaults::default() },
        NodeFaults { never_join: true, ..NodeFaults::default() },
    ] {
        let run = play(scenario(
            &[general_pool(&[]), deployment("web", 1, "1", "1Gi")],
            vec![(0, Action::Nodes(node_faults))],
            4 * 3600,
        ));
        assert!((15..=16).contains(&run.0.figures.launches) && run.said("within 15 minutes"));
        assert!(run.0.figures.moments.iter().all(|moment| moment.nodes <= 2));
    }
}

#[test]
fn a_few_orphans_are_drained_and_many_raise_the_alarm() {
    let after_restore =
        |nodes| play(scenario(&[general_pool(&[]), one_per_node("web", nodes)], vec![(200, Action::LoseClaims)], 1200));
    let few = after_restore(2);
    let many = after_restore(8);
    assert_eq!((few.0.figures.evictions, few.end().nodes, few.end().running_pods), (2, 2, 2));
    assert_eq!((many.0.figures.evictions, many.end().nodes), (0, 8));
    assert!(many.said("too many orphaned instances"));
}

#[test]
fn a_lost_instance_is_replaced() {
    assert_eq!(
        settles(&[general_pool(&[]), one_per_node("web", 2)], vec![(100, Action::LoseInstance)], 400)
            .0
            .figures
            .launches,
        3
    );
}

#[test]
fn a_spread_that_waits_for_a_failing_zone_buys_no_node_elsewhere_with_each_try() {
    let zones = test(joiner_api::keys::ZONE, "In", &["us-east-1a", "us-east-1b"]);
    let rule = serde_json::json!([spread("web", joiner_api::keys::ZONE, 1)]);
    let web = deployment("web", 2, "1500m", "1Gi").pod("topologySpreadConstraints", rule);
    let faults = [
        CloudFaults { refusing_zones: vec!["us-east-1a".into()], ..CloudFaults::default() },
        CloudFaults { sold_out: vec!["*/us-east-1a/*".into()], ..CloudFaults::default() },
    ];
    for fault in faults {
        let timeline =
            vec![(100, Action::Cloud(fault)), (100, scale("web", 6)), (7200, Action::Cloud(CloudFaults::default()))];
        let run = settles(&[pool("default", &[types(&["m5.large"]), zones.clone()]), web.clone()], timeline, 8500);
        let launches = run.times_of("launched nodeclaim");
        assert!(!launches.iter().any(|at| (1500..7200).contains(at)), "{launches:?}");
    }
}

fn unlisted_for(seconds: u64) -> Vec<(u64, Action)> {
    vec![
        (0, Action::Cloud(CloudFaults { invisible_for: Duration::from_secs(seconds), ..CloudFaults::default() })),
        (0, Action::Nodes(NodeFaults { never_join: true, ..NodeFaults::default() })),
    ]
}

#[test]
fn a_claim_says_that_its_instance_is_not_listed() {
    let run = play(scenario(&[general_pool(&[]), deployment("web", 1, "1", "1Gi")], unlisted_for(170), 160));
    assert_eq!(run.condition_of(Kind::NodeClaim, "Registered").unwrap().reason, "InstanceNotListed");
}

#[test]
fn a_deleted_claim_goes_within_a_minute_and_its_unlisted_instance_is_still_terminated() {
    let deletion = json!({"metadata": {"deletionTimestamp": "2026-01-05T00:00:20Z"}});
    let story = |seconds| {
        let more = vec![(10, scale("web", 0)), (20, Action::Edit(Kind::NodeClaim, Key::default(), deletion.clone()))];
        play(scenario(
            &[general_pool(&[]), deployment("web", 1, "1", "1Gi")],
            [unlisted_for(170), more].concat(),
            seconds,
        ))
    };
    assert_eq!(story(40).condition_of(Kind::NodeClaim, "InstanceTerminating").unwrap().reason, "InstanceNotListed");
    let run = story(240);
    assert!(run.times_of("deleted nodeclaim")[0] < 80 && run.at(190).nodes == 0);
}

#[test]
fn nothing_is_launched_while_a_class_is_stored_as_not_ready() {
    let unready = json!({"status": {"conditions": [condition("Ready", "False", "Broken", "it is broken")]}});
    let class = Kind::NodeClass(&joiner_api::aws::AWS);
    let timeline = vec![(60, Action::Edit(class, Key::default(), unready)), (60, scale("web", 1))];
    let documents = [general_pool(&[]), deployment("web", 0, "1", "1Gi")];
    let unable_to_write =
        Scenario { sabotage: Some(Sabotage::RefuseClassStatus), ..scenario(&documents, timeline.clone(), 200) };
    assert_eq!(play(unable_to_write).0.figures.launches, 0);
    assert_eq!(settles(&documents, timeline, 300).0.figures.launches, 1);
}

#[test]
fn an_instance_whose_termination_has_failed_is_drained_once_it_has_joined_and_got_pods() {
    let protected = deployment("web", 1, "1", "1Gi")
        .with("/spec/template/metadata/annotations/karpenter.sh~1do-not-disrupt", "true");
    let forbidden = CloudFaults { forbidden: patterns(&["TerminateInstances"]), ..CloudFaults::default() };
    let timeline = vec![
        (0, Action::Nodes(NodeFaults { is_bare: true, ..NodeFaults::default() })),
        (0, Action::Cloud(CloudFaults { invisible_for: Duration::from_secs(120), ..forbidden })),
        (5, Action::DeletePool("default".into())),
        // The pod is bound before Joiner can taint the node.
        (25, Action::Revoke { lasts: Duration::from_secs(30) }),
        (100, Action::Cloud(CloudFaults::default())),
    ];
    let run = play(scenario(&[general_pool(&[]), protected], timeline, 300));
    assert_eq!(run.end().running_pods, 1);
}

#[test]
fn a_pod_whose_node_went_while_its_replacement_repelled_it_gets_another_node() {
    let taint = joiner_api::Taint::new("surprise", joiner_api::TaintEffect::NoSchedule);
    let tainted = NodeFaults { only_next: Some(1), extra_taint: Some(taint), ..NodeFaults::default() };
    let pool = general_pool(&[]).with("/spec/disruption/consolidateAfter", "Never");
    let timeline = vec![(100, Action::Nodes(tainted)), (100, Action::NewImage), (110, Action::DeleteNode)];
    let run = play(scenario(&[pool, deployment("web", 1, "1", "1Gi")], timeline, 1500));
    assert_eq!(run.end().running_pods, 1);
}

#[test]
fn a_launch_that_a_slow_clock_has_dated_leaves_no_orphan() {
    let launched = json!({"type": "Launched", "status": "True", "lastTransitionTime": "2026-01-05T00:01:20Z"});
    let edit = json!({"metadata": {"deletionTimestamp": "2026-01-05T00:03:25Z"}, "status": {"conditions": [launched]}});
    let timeline = vec![
        (0, Action::Cloud(CloudFaults { invisible_for: Duration::from_secs(120), ..CloudFaults::default() })),
        (200, scale("web", 1)),
        (203, scale("web", 0)),
        (205, edit_all(Kind::NodeClaim, edit)),
        (215, crash(1)),
    ];
    let run = settles(&[general_pool(&[]), deployment("web", 0, "1", "1Gi")], timeline, 900);
    assert_eq!((run.0.figures.launches, run.has_event("Orphaned")), (1, false));
}
