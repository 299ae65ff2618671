//! What is particular to AWS: image families, reservations, interruptions, zonal shifts and permissions.

mod doubt;
mod fleets;
mod outages;
mod prices;
mod records;
mod rig;

use std::time::Duration;

use joiner_api::keys;
use joiner_model::Kind;
use joiner_sim::{Action, CloudFaults, NodeFaults, Reserved};
use joiner_testkit::*;
use serde_json::{Value, json};

use crate::{Run, play, play_traced, scale, scenario, settles};

impl Run {
    /// One label of each node that is left, in order.
    fn labels(&self, key: &str) -> Vec<&str> {
        let mut values: Vec<&str> = self.0.nodes.iter().map(|node| node.metadata.label(key).unwrap_or("-")).collect();
        values.sort_unstable();
        values
    }

    fn first(&self, message: &str, after: u64) -> f64 {
        let mut times = self.0.journal.iter().filter(|(at, report)| report.message == message && at.as_secs() >= after);
        times.next().unwrap().0.as_secs_f64()
    }

    fn times_said(&self, message: &str) -> usize {
        self.0.journal.iter().filter(|(_, report)| report.message == message).count()
    }
}

fn capacity_types(names: &[&str]) -> Value {
    general_pool(&[test(keys::CAPACITY_TYPE, "In", names)])
}

fn reserving() -> Value {
    class().with("/spec/capacityReservationSelectorTerms", json!([{"tags": {"team": "a"}}]))
}

fn reserved(id: &str, instance_type: &str, count: i64) -> Reserved {
    Reserved { id: id.into(), instance_type: instance_type.into(), zone: "us-east-1a".into(), count, lasts: None }
}

fn set_cloud_faults(cloud_faults: CloudFaults) -> Action {
    Action::Cloud(cloud_faults)
}

#[test]
fn every_family_boots_a_node_that_joins_tainted() {
    for (alias, os) in [("al2@latest", "linux"), ("bottlerocket@v1.46.0", "linux"), ("windows2025@latest", "windows")] {
        let web = deployment("web", 2, "1", "1Gi").pod("nodeSelector", json!({keys::OS: os}));
        let run =
            settles(&[class().with("/spec/amiSelectorTerms/0/alias", alias), general_pool(&[]), web], vec![], 300);
        assert!(run.labels(keys::OS) == [os] && !run.said("without the unregistered taint"), "{alias}");
    }
}

#[test]
fn one_pass_fills_many_reservations_across_pools_and_overfills_none() {
    let all = vec![reserved("cr-a", "m5.large", 2), reserved("cr-b", "c5.xlarge", 3)];
    let pools = ["one", "two"].map(|name| capacity_types(&["reserved", "on-demand"]).with("/metadata/name", name));
    let run =
        settles(&[&pools[..], &[reserving(), one_per_node("web", 7)]].concat(), vec![(0, Action::Reserve(all))], 300);
    assert_eq!(run.labels(keys::RESERVATION), ["-", "-", "cr-a", "cr-a", "cr-b", "cr-b", "cr-b"]);
    assert!(run.times_said("computed new nodeclaim(s) to fit pod(s)") == 1 && !run.said("ReservationCapacityExceeded"));
}

#[test]
fn pods_move_into_a_new_reservation_and_stay_when_it_ends() {
    let timeline = vec![(120, Action::Reserve(vec![reserved("cr-a", "c6a.large", 1)])), (600, Action::Reserve(vec![]))];
    let run =
        settles(&[reserving(), capacity_types(&["reserved", "on-demand"]), one_per_node("web", 1)], timeline, 1200);
    assert_eq!(run.launched("capacity-type"), ["on-demand", "reserved"]);
    assert_eq!((run.labels(keys::CAPACITY_TYPE), run.labels(keys::RESERVATION)), (vec!["on-demand"], vec!["-"]));
}

#[test]
fn a_node_drifts_when_its_class_stops_selecting_its_reservation() {
    let other = json!({"spec": {"capacityReservationSelectorTerms": [{"id": "cr-other"}]}});
    let timeline = vec![(0, Action::Reserve(vec![reserved("cr-a", "m5.large", 1)])), (120, Action::EditClasses(other))];
    let run =
        settles(&[reserving(), capacity_types(&["reserved", "on-demand"]), one_per_node("web", 1)], timeline, 600);
    assert_eq!((run.launched("capacity-type"), run.end().nodes), (vec!["reserved", "on-demand"], 1));
}

#[test]
fn a_capacity_block_is_drained_forty_minutes_before_its_end() {
    let block = Reserved { lasts: Some(Duration::from_secs(3000)), ..reserved("cr-a", "m5.large", 1) };
    let run = settles(
        &[reserving(), capacity_types(&["reserved", "on-demand"]), one_per_node("web", 1)],
        vec![(0, Action::Reserve(vec![block]))],
        1200,
    );
    assert!((600..680).contains(&run.0.evicted_at[0].as_secs()) && run.labels(keys::CAPACITY_TYPE) == ["on-demand"]);
}

#[test]
fn a_replacement_launches_at_a_spot_warning_even_for_a_protected_pod() {
    let job = deployment("job", 1, "1", "1Gi")
        .with("/spec/template/metadata/annotations/karpenter.sh~1do-not-disrupt", "true");
    let junk = ["", "{", r#"{"version":"0","source":"other"}"#].map(|body| (100, Action::Message(body.into())));
    let run = settles(&[capacity_types(&["spot"]), job], [&junk[..], &[(120, Action::SpotWarnings(1))]].concat(), 600);
    assert!(run.first("launched nodeclaim", 120) < 123.0 && run.0.figures.launches == 2 && run.0.messages == 0);
    assert!(run.said("dropped a queue message") && run.said("Interrupted"));
}

#[test]
fn a_warning_that_a_crash_interrupts_is_read_again() {
    let timeline = vec![
        (120, Action::Revoke { lasts: Duration::from_secs(10) }),
        (121, Action::SpotWarnings(1)),
        (125, Action::Crash { down_for: Duration::from_secs(10) }),
    ];
    let run = settles(&[capacity_types(&["spot"]), one_per_node("web", 1)], timeline, 600);
    assert!(run.first("deleting interrupted nodeclaim", 120) < 150.0 && run.0.messages == 0);
}

#[test]
fn failed_status_checks_force_out_a_fifth_of_the_nodes_at_a_time() {
    let documents = [general_pool(&[]), one_per_node("web", 10), disruption_budget("web", 0)];
    let run = settles(&documents, vec![(100, Action::FailStatusChecks(10))], 1500);
    let times: Vec<u64> = run
        .0
        .journal
        .iter()
        .filter(|(_, report)| report.message == "deleting interrupted nodeclaim")
        .map(|(at, _)| at.as_secs())
        .collect();
    assert!(times.len() == 10 && times[0] >= 220 && times[2] > times[0] + 30, "{times:?}");
}

#[test]
fn nothing_is_launched_or_terminated_in_a_shifted_zone() {
    let shift = || CloudFaults { shifted: vec!["us-east-1a".into()], ..CloudFaults::default() };
    let pinned = one_per_node("pinned", 1).pod("nodeSelector", json!({keys::ZONE: "us-east-1a"}));
    let timeline = vec![
        (100, set_cloud_faults(shift())),
        (150, scale("pinned", 0)),
        (150, scale("web", 6)),
        (600, set_cloud_faults(CloudFaults::default())),
    ];
    let web = one_per_node("web", 0).with("/spec/template/spec/containers/0/resources/requests/cpu", "3");
    let run = settles(&[general_pool(&[]), pinned, web], timeline, 900);
    assert!(!run.launched("zone")[1..].contains(&"us-east-1a") && run.said("zonal shift began"));
    assert_eq!((run.at(590).nodes, run.end().nodes), (7, 6));
}

#[test]
fn nodes_are_not_listed_again_and_again_for_a_claim_that_a_zonal_shift_keeps() {
    let pinned = one_per_node("pinned", 1).pod("nodeSelector", json!({keys::ZONE: "us-east-1a"}));
    let timeline = vec![
        (0, Action::Nodes(NodeFaults { never_join: true, ..NodeFaults::default() })),
        (100, set_cloud_faults(CloudFaults { shifted: vec!["us-east-1a".into()], ..CloudFaults::default() })),
    ];
    let run = play_traced(scenario(&[general_pool(&[]), pinned], timeline, 1500));
    let (.., claim) = run.0.objects.iter().find(|(kind, ..)| *kind == Kind::NodeClaim).unwrap();
    assert!(claim.metadata().unwrap().is_deleting());
    assert_eq!(run.traced(&["LIST Node "]), 0);
}

#[test]
fn a_subnet_that_is_short_of_addresses_is_used_only_by_pods_that_need_its_zone() {
    let crowded = set_cloud_faults(CloudFaults {
        crowded: vec!["us-east-1a".into(), "us-east-1b".into()],
        ..CloudFaults::default()
    });
    let pinned = deployment("pinned", 1, "1", "1Gi").pod("nodeSelector", json!({keys::ZONE: "us-east-1a"}));
    let pool = general_pool(&[types(&["c6a.large"])]);
    let run = settles(&[pool, one_per_node("web", 4), pinned], vec![(0, crowded)], 300);
    assert_eq!(run.labels(keys::ZONE), ["us-east-1a", "us-east-1c", "us-east-1c", "us-east-1c", "us-east-1c"]);
}

#[test]
fn pods_spread_over_partitions_and_ec2_chooses_for_the_rest() {
    let class = class().with("/spec/placementGroupSelector/name", "partitioned");
    let spread = deployment("web", 3, "1", "1Gi").pod("affinity", affinity("podAntiAffinity", "web", keys::PARTITION));
    let run = settles(&[class.clone(), general_pool(&[]), spread], vec![], 300);
    assert_eq!(
        (run.labels(keys::PARTITION), run.labels(keys::PLACEMENT_GROUP)[0]),
        (vec!["1", "2", "3"], "pg-partition")
    );
    let run = settles(&[class, general_pool(&[]), one_per_node("web", 1)], vec![], 300);
    assert!(
        run.labels(keys::PARTITION)[0].parse::<u8>().is_ok()
            && run.0.templates.iter().all(|each| each.partition.is_none())
    );
}

#[test]
fn dedicated_tenancy_and_efa_are_only_for_pods_that_ask() {
    let dedicated = one_per_node("web", 1).pod("nodeSelector", json!({keys::TENANCY: "dedicated"}));
    let plain = one_per_node("web", 2).with("/metadata/name", "plain");
    let run = settles(&[general_pool(&[]), dedicated, plain], vec![], 300);
    assert_eq!(run.labels(keys::TENANCY), ["dedicated", "default", "default"]);
    assert!(
        run.0.templates.iter().any(|each| each.tenancy == "dedicated")
            && run.0.templates.iter().all(|each| each.interfaces[0].kind.is_none())
    );
    let mpi = deployment("mpi", 1, "1", "1Gi")
        .with("/spec/template/spec/containers/0/resources/requests/vpc.amazonaws.com~1efa", "4");
    let run = settles(&[pool("default", &[types(&["m5.large", "p4d.24xlarge"])]), mpi], vec![], 300);
    let slots =
        run.0.templates.iter().flat_map(|each| &each.interfaces).filter(|each| each.kind.as_deref() == Some("efa"));
    assert_eq!(
        slots.map(|each| (each.card.unwrap(), each.device)).collect::<Vec<_>>(),
        [(0, 0), (1, 1), (2, 1), (3, 1)]
    );
}

#[test]
fn a_missing_optional_permission_is_said_once_and_stops_nothing_else() {
    let forbidden = ["DescribeInstanceStatus", "ReceiveMessage", "GetProducts", "DescribeCapacityReservations"]
        .map(Into::into)
        .into();
    let timeline = vec![
        (0, set_cloud_faults(CloudFaults { forbidden, ..CloudFaults::default() })),
        (1, Action::Message("x".into())),
    ];
    let run = settles(&[reserving(), general_pool(&[]), one_per_node("web", 2)], timeline, 7200);
    let said = ["could not read instance status checks", "could not read the interruption queue", "class is impaired"];
    assert_eq!(said.map(|message| run.times_said(message)), [1, 1, 2]);
    assert!(run.said("on-demand prices are estimated"));
}

#[test]
fn a_failed_lookup_drifts_nothing_and_launches_go_on_after_a_restart() {
    let forbidden = set_cloud_faults(CloudFaults {
        forbidden: vec!["GetParameter".into(), "DescribeImages".into()],
        ..CloudFaults::default()
    });
    let timeline =
        vec![(100, forbidden), (200, Action::Crash { down_for: Duration::from_secs(5) }), (300, scale("web", 3))];
    let run = settles(&[general_pool(&[]), one_per_node("web", 2)], timeline, 900);
    assert_eq!((run.0.figures.launches, run.0.figures.evictions), (3, 0));
}

#[test]
fn a_class_is_unready_without_the_right_to_launch_but_not_for_a_denied_type() {
    let with = |cloud_faults| {
        play(scenario(&[general_pool(&[]), one_per_node("web", 1)], vec![(0, set_cloud_faults(cloud_faults))], 200))
    };
    assert_eq!(
        with(CloudFaults { forbidden: vec!["CreateFleet".into()], ..CloudFaults::default() })
            .times_said("created nodeclaim"),
        0
    );
    assert_eq!(with(CloudFaults { denied: vec!["t*".into()], ..CloudFaults::default() }).end().running_pods, 1);
}

#[test]
fn a_replaced_profile_and_idle_templates_are_collected() {
    let timeline = || vec![(100, Action::EditClasses(json!({"spec": {"role": "other"}})))];
    let until = |seconds| settles(&[general_pool(&[]), one_per_node("web", 1)], timeline(), seconds).0;
    assert_eq!(until(3000).profiles.len(), 2);
    let later = until(4 * 3600);
    assert!(later.profiles.len() == 1 && later.templates.iter().all(|each| each.instance_profile == later.profiles[0]));
}
