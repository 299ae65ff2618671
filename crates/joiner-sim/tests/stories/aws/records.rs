//! What a new process makes of the launch annotations that it finds.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::executor::block_on;
use joiner_ec2::api::{Aws, Fleet, LaunchTemplate, Override};
use joiner_engine::names;
use joiner_model::{CapacityType, Kind};
use joiner_sim::{ApiError, CloudFaults, Faults, Scenario};
use joiner_testkit::*;
use serde_json::{Value, json};

use super::rig::Rig;
use crate::{play, scenario};

/// The annotation of the first of two claims, as release 0.1.0 wrote it.
const RELEASED: &str = include_str!("fixtures/launch-0.1.0.json");

fn with_claims(count: usize) -> Rig {
    let mut rig = Rig::new();
    for index in 0..count {
        rig.add_claim(&format!("claim-{index}"), None);
    }
    rig
}

fn records(rig: &Rig) -> Vec<Value> {
    let texts = rig.all(Kind::NodeClaim).filter_map(|claim| claim["metadata"]["annotations"][names::LAUNCH].as_str());
    texts.map(|text| serde_json::from_str(text).unwrap()).collect()
}

/// Kills the controller once so many claims carry a token that none has now, and starts another.
fn kill_after_records(rig: &mut Rig, count: usize) {
    let old: Vec<Value> = records(rig).iter().map(|record| record["token"].clone()).collect();
    let is_new = |record: &&Value| !old.contains(&record["token"]);
    assert!(rig.run_until(20, |rig| records(rig).iter().filter(is_new).count() == count));
    rig.restart();
}

#[track_caller]
fn assert_one_instance_each(rig: &Rig, claims: usize) {
    let distinct: BTreeSet<&str> = rig.provider_ids().into_iter().collect();
    assert_eq!((distinct.len(), rig.aws.running().len()), (claims, claims));
}

#[test]
fn a_kill_after_any_number_of_annotations_delays_no_claim() {
    for written in 1..=4 {
        let mut rig = with_claims(4);
        kill_after_records(&mut rig, written);
        rig.run(5);
        assert_one_instance_each(&rig, 4);
    }
}

#[test]
fn a_second_kill_delays_no_claim_either() {
    for written in 1..=5 {
        let mut rig = with_claims(5);
        kill_after_records(&mut rig, 3);
        kill_after_records(&mut rig, written);
        rig.run(5);
        assert_one_instance_each(&rig, 5);
    }
}

#[test]
fn a_kill_while_a_failed_launch_is_retried_delays_no_claim() {
    let mut rig = with_claims(4);
    let fleet_error = Some(ApiError::new("RequestLimitExceeded", "Request limit exceeded."));
    rig.aws.set_faults(CloudFaults { fleet_error, ..CloudFaults::default() });
    let is_half_retried = |rig: &Rig| {
        let Some(failed) = rig.aws.fleets().pop() else { return false };
        records(rig).iter().filter(|record| record["token"] != failed.token).count() == 2
    };
    assert!(rig.run_until(20, is_half_retried));
    rig.restart();
    rig.aws.set_faults(CloudFaults::default());
    rig.run(5);
    assert_one_instance_each(&rig, 4);
}

#[test]
fn a_claim_that_is_deleted_before_its_annotation_delays_no_other() {
    let mut rig = with_claims(3);
    kill_after_records(&mut rig, 2);
    rig.delete(Kind::NodeClaim, "claim-2");
    rig.run(5);
    assert_one_instance_each(&rig, 2);
}

#[test]
fn crashes_at_random_moments_of_a_burst_cost_only_the_downtime() {
    for seed in 0..12 {
        let faults = Faults { until: Duration::from_secs(10), crash: 0.015, ..Faults::default() };
        let run =
            play(Scenario { seed, faults, ..scenario(&[general_pool(&[]), one_per_node("web", 20)], vec![], 150) });
        assert_eq!((run.0.figures.launches, run.end().running_pods), (20, 20), "seed {seed}");
    }
}

#[test]
fn an_empty_repeat_is_settled_by_the_tag() {
    let mut rig = with_claims(3);
    let invisible_for = Duration::from_secs(60);
    rig.aws.set_faults(CloudFaults { repeats_are_empty: true, invisible_for, ..CloudFaults::default() });
    assert!(rig.run_until(20, |rig| !rig.aws.running().is_empty()));
    rig.restart();
    rig.run(30);
    assert_eq!(rig.condition(Kind::NodeClaim, "claim-0", "Launched")["reason"], "AwaitingInstance");
    rig.run(45);
    assert_one_instance_each(&rig, 3);
}

#[test]
fn an_empty_repeat_with_errors_waits_for_the_lists_to_catch_up() {
    for (code, lag) in [("InsufficientInstanceCapacity", 15), ("RequestLimitExceeded", 120)] {
        let mut rig = with_claims(1);
        rig.aws.set_faults(CloudFaults {
            repeats_are_empty: true,
            repeat_error: Some(code.into()),
            invisible_for: Duration::from_secs(lag),
            ..CloudFaults::default()
        });
        assert!(rig.run_until(20, |rig| !rig.aws.running().is_empty()));
        rig.restart();
        rig.run(lag + 15);
        assert_one_instance_each(&rig, 1);
    }
}

#[test]
fn the_last_releases_annotation_repeats_the_same_request() {
    let mut rig = Rig::new();
    let template =
        LaunchTemplate { name: "karpenter.k8s.aws/13059947909905752292".into(), ..LaunchTemplate::default() };
    block_on(rig.aws.create_template(&template)).unwrap();
    rig.add_claim("first", Some(RELEASED));
    rig.add_claim("second", Some(&RELEASED.replace("\"ordinal\":0", "\"ordinal\":1")));
    rig.run(5);
    assert_one_instance_each(&rig, 2);

    let token = "joiner-94e1893eef38aee251214f2dfad25d9a";
    let choice = |zone| Override { instance_type: "m5.large".into(), subnet: format!("subnet-us-east-1{zone}") };
    let tags = [
        ("eks:eks-cluster-name", "test"),
        ("joiner.dev/launch-token", token),
        ("karpenter.k8s.aws/ec2nodeclass", "default"),
        ("karpenter.sh/nodepool", "default"),
        ("kubernetes.io/cluster/test", "owned"),
    ];
    let expected = Fleet {
        token: token.into(),
        count: 2,
        capacity_type: CapacityType::OnDemand,
        reservation: None,
        overrides: vec![(template.name, ["a", "b", "c"].map(choice).into())],
        ranking: Vec::new(),
        tags: joiner_api::Labels::from(tags.map(|(key, value)| (key.into(), value.into()))),
        context: None,
    };
    assert_eq!(rig.aws.fleets(), [expected]);
}

#[test]
fn a_launch_that_may_have_been_sent_shows_on_its_claim_and_ends_after_three_minutes() {
    let mut rig = Rig::new();
    rig.add_claim("first", Some(RELEASED));
    rig.run(175);
    assert_eq!(rig.condition(Kind::NodeClaim, "first", "Launched")["reason"], "AwaitingInstance");
    assert_one_instance_each(&rig, 0);
    rig.run(20);
    assert_one_instance_each(&rig, 1);
}

#[test]
fn a_deleted_claim_says_why_it_waits_for_its_launch() {
    let mut rig = Rig::new();
    rig.add_claim("first", Some(RELEASED));
    rig.delete(Kind::NodeClaim, "first");
    rig.run(175);
    assert_eq!(rig.condition(Kind::NodeClaim, "first", "Launched")["reason"], "AwaitingInstance");
    rig.run(20);
    assert_eq!(rig.all(Kind::NodeClaim).count(), 0);
}

/// The controller dies between the launch and its record, and the annotation is then replaced.
fn check_unreadable(rewrite: fn(Value) -> String) {
    let mut rig = with_claims(1);
    assert!(rig.run_until(20, |rig| !rig.aws.running().is_empty()));
    let annotations = json!({names::LAUNCH: rewrite(records(&rig).remove(0))});
    rig.edit(Kind::NodeClaim, "claim-0", &json!({"metadata": {"annotations": annotations}}));
    rig.restart();
    rig.run(290);
    assert_eq!(rig.condition(Kind::NodeClaim, "claim-0", "Launched")["reason"], "LaunchRecordUnreadable");
    assert_eq!((rig.aws.fleets().len(), rig.aws.running().len()), (1, 1));
    rig.run(20);
    assert_eq!(rig.all(Kind::NodeClaim).count(), 0);
    rig.run(180);
    assert_eq!((rig.aws.fleets().len(), rig.aws.running().len()), (1, 0));
}

#[test]
fn an_unreadable_annotation_keeps_its_instance_and_launches_nothing_until_the_launch_deadline() {
    check_unreadable(|record| record.with("/version", 2).to_string());
    check_unreadable(|record| record.with("/count", "one").to_string());
    check_unreadable(|record| record.with("/ordinal", 7).to_string());
    check_unreadable(|record| record.to_string().replace('}', ""));
}
