//! Fleet replies with errors: each must cost no more than its evidence covers.

use joiner_api::aws::AWS;
use joiner_api::keys;
use joiner_engine::{Settings, names};
use joiner_model::Kind;
use joiner_sim::{Action, ApiError, CloudFaults, FailingCall};
use joiner_testkit::*;
use serde_json::{Value, json};

use super::rig::Rig;
use super::{capacity_types, set_cloud_faults};
use crate::{Run, play, scale, scenario, settles};

const SMALL_DISK: (&str, &str) =
    ("InvalidBlockDeviceMapping", "Volume of size 2GB is smaller than snapshot 'snap-1', expect size >= 20GB");
const PASSING: [(&str, &str); 6] = [
    ("RequestLimitExceeded", "Request limit exceeded."),
    (
        "InvalidParameterValue",
        "Value (p) for parameter iamInstanceProfile.name is invalid. Invalid IAM Instance Profile name",
    ),
    ("UnauthorizedOperation", "User: x is not authorized to perform: iam:PassRole on resource: arn:aws:iam::1:role/r"),
    ("InternalError", "An internal error has occurred"),
    ("NeverSeenBefore", "Something is wrong"),
    SMALL_DISK,
];

fn failing((code, message): (&str, &str), on: &[&str]) -> CloudFaults {
    let fleet_error_on = on.iter().map(ToString::to_string).collect();
    CloudFaults { fleet_error: Some(ApiError::new(code, message)), fleet_error_on, ..CloudFaults::default() }
}

fn refusing(zone: &str) -> Action {
    set_cloud_faults(CloudFaults { refusing_zones: vec![zone.into()], ..CloudFaults::default() })
}

/// Without consolidation, which would hide a dear first choice.
fn fixed(pool: Value) -> Value {
    pool.with("/spec/disruption/consolidateAfter", "Never")
}

fn web() -> Value {
    deployment("web", 3, "2", "6Gi")
}

/// A second pool that is dearer than the first, and used only when the first cannot launch.
fn two_pools() -> [Value; 3] {
    let fallback = pool("fallback", &[types(&["m4.4xlarge"])]);
    [fixed(capacity_types(&["spot"])).with("/spec/weight", 10), fixed(fallback), web()]
}

fn through(documents: &[Value], cloud_faults: CloudFaults, seconds: u64) -> Run {
    settles(
        documents,
        vec![(0, set_cloud_faults(cloud_faults)), (seconds, set_cloud_faults(CloudFaults::default()))],
        seconds + 240,
    )
}

#[test]
fn errors_for_one_zone_beside_instances_delay_no_launch() {
    let mut timeline = vec![(0, refusing("us-east-1c"))];
    timeline.extend((1..=5).map(|pods| (5 * pods, scale("web", pods as usize))));
    let run = settles(&[general_pool(&[]), one_per_node("web", 0)], timeline, 200);
    assert!(run.longest_wait() < 50.0 && !run.said("the whole pool"), "{}", run.longest_wait());
}

#[test]
fn a_zone_that_refuses_whole_requests_holds_up_no_pod_that_can_go_elsewhere() {
    let pinned = one_per_node("pinned", 1).pod("nodeSelector", json!({keys::ZONE: "us-east-1c"}));
    let timeline = vec![(0, refusing("us-east-1c")), (20, scale("web", 2)), (100, scale("web", 4))];
    let run = play(scenario(&[general_pool(&[]), pinned, one_per_node("web", 0)], timeline, 170));
    assert!(run.end().running_pods == 4 && run.longest_wait() < 50.0 && !run.said("the whole pool"));
    assert!(run.times_said("created nodeclaim") < 12);
}

#[test]
fn an_error_that_names_a_zone_or_a_subnet_among_fillers_moves_the_launch() {
    let errors = [
        (
            "InvalidFleetConfiguration",
            "Your requested instance type is not supported in your requested Availability Zone (us-east-1a).",
        ),
        ("InvalidSubnetID.NotFound", "The subnet ID 'subnet-us-east-1a' does not exist"),
    ];
    for error in errors {
        let timeline = vec![(0, set_cloud_faults(failing(error, &["*/us-east-1a/*"])))];
        let run = settles(&[fixed(general_pool(&[])), web()], timeline, 200);
        assert!(run.longest_wait() < 55.0 && !run.said("the whole pool"), "{error:?}");
    }
}

#[test]
fn a_passing_fault_among_fillers_makes_no_node_dearer() {
    let one_pool = [fixed(capacity_types(&["spot", "on-demand"])), web()];
    for (documents, seconds) in [(&two_pools()[..], 12), (&one_pool, 12), (&one_pool, 45)] {
        let usual = through(documents, CloudFaults::default(), 0).end().usd_per_hour;
        for error in PASSING {
            let run = through(documents, failing(error, &[]), seconds);
            assert_eq!(run.end().usd_per_hour, usual, "{error:?} for {seconds} s");
            assert!(run.longest_wait() < 2.0 * seconds as f64 + 55.0, "{error:?} for {seconds} s");
        }
    }
}

#[test]
fn a_lasting_fault_of_one_pool_sends_its_pods_to_the_next_within_a_minute() {
    let run = settles(&two_pools(), vec![(0, set_cloud_faults(failing(SMALL_DISK, &["*/spot"])))], 300);
    assert!(run.first("launched nodeclaim", 0) < 60.0 && run.launched("instance-type") == ["m4.4xlarge"]);
}

#[test]
fn an_unexplained_fault_of_one_zone_or_architecture_leaves_the_rest_usable() {
    let categories = test("karpenter.k8s.aws/instance-category", "In", &["c", "m", "r"]);
    let any = fixed(pool("default", &[categories, test(keys::CAPACITY_TYPE, "In", &["spot", "on-demand"])]));
    for (error, on) in [(PASSING[3], &["*/us-east-1a/*"][..]), (SMALL_DISK, &["*g.*", "*gd.*", "*gn.*", "*gb.*"])] {
        let run = settles(&[any.clone(), web()], vec![(0, set_cloud_faults(failing(error, on)))], 300);
        assert!(run.first("launched nodeclaim", 0) < 60.0, "{error:?}");
    }
}

#[test]
fn capacity_that_is_sold_out_among_fillers_falls_back_within_seconds() {
    let sold_out = failing(("InsufficientInstanceCapacity", "There is no Spot capacity available."), &["*/spot"]);
    let pool = general_pool(&[test(keys::CAPACITY_TYPE, "In", &["spot", "on-demand"]), up_to(8)]);
    let run = settles(&[fixed(pool), web()], vec![(0, set_cloud_faults(sold_out))], 300);
    assert!(run.first("launched nodeclaim", 0) < 60.0);
}

#[test]
fn each_exclusion_ends_within_its_bound_however_long_the_fault_lasted() {
    let bounds = [
        (("InsufficientInstanceCapacity", "There is no capacity."), 15),
        (("Unsupported", "The requested configuration is currently not supported."), 15),
        (("VcpuLimitExceeded", "You have requested more vCPU capacity than your limit allows."), 15),
        (("InsufficientFreeAddressesInSubnet", "There are not enough free addresses."), 15),
        (("AuthFailure.ServiceLinkedRoleCreationNotPermitted", "The role cannot be created."), 15),
        (("InsufficientInstanceCapacity", "You've reached the limit of instances in this spread placement group."), 15),
        (("UnauthorizedOperation", "You are not authorized to perform this operation."), 15),
        (SMALL_DISK, 5),
    ];
    let spot = pool("default", &[types(&["m5.large"]), test(keys::CAPACITY_TYPE, "In", &["spot"])]);
    for (error, minutes) in bounds {
        let timeline =
            vec![(0, set_cloud_faults(failing(error, &[]))), (7200, set_cloud_faults(CloudFaults::default()))];
        let run = play(scenario(&[spot.clone(), one_per_node("web", 1)], timeline, 7200 + 60 * minutes + 60));
        assert_eq!(run.end().running_pods, 1, "{error:?}");
    }
}

#[test]
fn a_failure_shows_on_the_claim_then_on_the_pool_until_a_retry() {
    let mut rig = Rig::new();
    rig.aws.set_faults(failing(SMALL_DISK, &[]));
    rig.add_claim("first", None);
    rig.run(5);
    assert!(
        rig.condition(Kind::NodeClaim, "first", "Launched")["message"].to_string().contains("smaller than snapshot")
    );
    assert!(rig.condition(Kind::NodePool, "default", names::LAUNCHABLE).is_null());
    rig.run(17);
    assert!(rig.condition(Kind::NodePool, "default", names::LAUNCHABLE).to_string().contains("smaller than snapshot"));
    rig.edit(Kind::NodePool, "default", &json!({"metadata": {"annotations": {names::RETRY: "1"}}}));
    rig.run(1);
    assert!(rig.condition(Kind::NodePool, "default", names::LAUNCHABLE).is_null());
}

#[test]
fn a_retry_ends_a_claims_back_off() {
    let mut rig = Rig::new();
    rig.aws.set_faults(failing(PASSING[0], &[]));
    rig.add_claim("first", None);
    rig.run(20);
    rig.aws.set_faults(CloudFaults::default());
    rig.run(1);
    assert!(rig.provider_ids().is_empty());
    rig.edit(Kind::NodePool, "default", &json!({"metadata": {"annotations": {names::RETRY: "1"}}}));
    rig.run(1);
    assert_eq!(rig.provider_ids().len(), 1);
}

#[test]
fn a_throttled_claim_is_tried_every_ten_seconds_and_excludes_nothing() {
    let mut rig = Rig::new();
    rig.aws.set_faults(failing(PASSING[0], &[]));
    rig.add_claim("first", None);
    rig.run(240);
    assert_eq!(rig.condition(Kind::NodeClaim, "first", "Launched")["reason"], "RequestLimitExceeded");
    assert!(rig.condition(Kind::NodePool, "default", names::LAUNCHABLE).is_null());
    rig.aws.set_faults(CloudFaults::default());
    rig.run(11);
    assert_eq!(rig.provider_ids().len(), 1);
}

#[test]
fn a_zone_that_refused_one_type_after_another_is_tried_again_within_two_minutes() {
    let in_zone = |app, pods| one_per_node(app, pods).pod("nodeSelector", json!({keys::ZONE: "us-east-1c"}));
    let timeline = vec![(0, refusing("us-east-1c")), (1000, set_cloud_faults(CloudFaults::default()))];
    let run = play(scenario(&[general_pool(&[]), in_zone("web", 1)], timeline, 1300));
    assert!(run.said("avoiding us-east-1c") && run.first("launched nodeclaim", 0) < 1125.0);
}

#[test]
fn a_denied_family_is_used_again_once_the_denial_is_forgotten() {
    let denied_for = Settings::new(&AWS).denied_for.as_secs();
    let dry_runs_fail = FailingCall { action: "RunInstances".into(), error: ApiError::new("InternalError", "") };
    let timeline = vec![
        (0, set_cloud_faults(CloudFaults { denied: vec!["c6a.*".into()], ..CloudFaults::default() })),
        // Without dry runs, nothing shows that the policy has gone.
        (60, set_cloud_faults(CloudFaults { failing_call: Some(dry_runs_fail), ..CloudFaults::default() })),
        (denied_for - 60, scale("web", 2)),
        (denied_for + 60, scale("web", 3)),
    ];
    let pool = pool("default", &[types(&["c6a.large", "m4.xlarge"])]);
    let run = settles(&[fixed(pool), one_per_node("web", 1)], timeline, denied_for + 300);
    assert_eq!(run.launched("instance-type"), ["m4.xlarge", "m4.xlarge", "c6a.large"]);
}

#[test]
fn an_interrupted_offering_is_used_again_after_three_minutes() {
    let only =
        [types(&["m5.large"]), test(keys::CAPACITY_TYPE, "In", &["spot"]), test(keys::ZONE, "In", &["us-east-1a"])];
    let run = settles(&[pool("default", &only), one_per_node("web", 1)], vec![(100, Action::SpotWarnings(1))], 500);
    assert!((280.0..290.0).contains(&run.first("launched nodeclaim", 100)));
}

#[test]
fn a_claim_waits_for_those_of_more_important_pods_for_five_seconds_at_most() {
    let in_zone = |app, zone| one_per_node(app, 1).pod("nodeSelector", json!({keys::ZONE: zone}));
    let documents =
        [general_pool(&[]), in_zone("vital", "us-east-1a").pod("priority", 1000), in_zone("web", "us-east-1b")];
    let run = play(scenario(&documents, vec![(0, set_cloud_faults(failing(PASSING[0], &["*/us-east-1a/*"])))], 30));
    let waited = run.first("launched nodeclaim", 0) - run.first("created nodeclaim", 0);
    assert!((3.0..6.0).contains(&waited), "{waited}");
}

#[test]
fn a_denial_that_passes_is_forgotten_at_the_next_dry_run() {
    let launched = |lasts: u64, next_pod: u64| {
        let timeline = vec![
            (0, set_cloud_faults(CloudFaults { denied: vec!["c6a.*".into()], ..CloudFaults::default() })),
            (lasts, set_cloud_faults(CloudFaults::default())),
            (next_pod, scale("web", 2)),
        ];
        let pool = pool("default", &[types(&["c6a.large", "m4.xlarge"])]);
        settles(&[fixed(pool), one_per_node("web", 1)], timeline, next_pod + 200).launched("instance-type").join(" ")
    };
    assert_eq!(launched(10, 30), "m4.xlarge c6a.large");
    assert_eq!(launched(2000, 2000 + 15 * 60), "m4.xlarge c6a.large");
}

#[test]
fn a_short_denial_of_every_type_stops_a_pool_for_seconds() {
    let documents = [pool("default", &[types(&["m5.large"])]), one_per_node("web", 1)];
    let run = through(&documents, CloudFaults { denied: vec!["*".into()], ..CloudFaults::default() }, 10);
    assert!(run.first("launched nodeclaim", 0) < 30.0);
}

#[test]
fn a_slow_creation_of_one_claim_holds_up_no_other() {
    let timeline = vec![(0, Action::SlowClaimCreation(std::time::Duration::from_secs(30)))];
    let run = settles(&[general_pool(&[]), one_per_node("web", 3)], timeline, 200);
    assert!(run.first("launched nodeclaim", 0) < 6.0);
}
