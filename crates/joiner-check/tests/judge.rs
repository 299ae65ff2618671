//! The judge must be able to fail.

use joiner_api::keys::{CAPACITY_TYPE, HOSTNAME, ZONE};
use joiner_model::limits::{CLUSTER_CPU, CLUSTER_NODES, CLUSTER_PRICE, Mix};
use joiner_model::{Placement, Plan, PlannedNode, Snapshot};
use joiner_testkit::*;
use serde_json::{Value, json};

/// The verdict on putting all of a workload's pods on one c6a.large.
fn verdict(workload: Value) -> Result<(), String> {
    verdict_on(snapshot(&[pool("default", &[types(&["c6a.large"])]), workload]))
}

fn verdict_on(snapshot: Snapshot) -> Result<(), String> {
    let pool = &snapshot.pools[0];
    let pods: Vec<usize> = (0..snapshot.pods.len()).collect();
    let offering = pool.available.minimum().unwrap();
    let labels = pool.labels.clone();
    let requirements = pool.requirements.clone();
    let node = PlannedNode {
        commitment: None,
        pool: 0,
        offering,
        price: 0.0,
        alternatives: vec![offering],
        labels,
        requirements,
        min_values_relaxed: false,
        has_first_choice: false,
        expected_pods: 0,
        device_drivers: Default::default(),
        requests: Default::default(),
        pods: pods.clone(),
    };
    let plan =
        Plan { nodes: vec![node], placements: vec![Placement::New(0); pods.len()], refusals: Vec::new(), order: pods };
    joiner_check::judge(&snapshot, &plan).map(drop)
}

#[test]
fn each_filter_catches_its_fault() {
    let web = || deployment("web", 2, "100m", "128Mi");
    assert_eq!(verdict(web()), Ok(()));
    let faults = [
        (deployment("web", 2, "1", "128Mi"), "NodeResourcesFit"),
        (web().pod("nodeSelector", json!({"team": "a"})), "NodeAffinity"),
        (web().pod("nodeSelector", json!({ZONE: "us-east-1a"})), "would not do"),
        (web().pod("containers/0/ports", json!([{"containerPort": 1, "hostPort": 1}])), "NodePorts"),
        (web().pod("affinity", affinity("podAntiAffinity", "web", HOSTNAME)), "InterPodAffinity"),
        (web().pod("affinity", affinity("podAffinity", "db", ZONE)), "InterPodAffinity"),
        (
            web().pod("topologySpreadConstraints", json!([spread("web", ZONE, 1).with("/minDomains", 2)])),
            "PodTopologySpread",
        ),
        (web().pod("volumes", json!([{"name": "data", "persistentVolumeClaim": {"claimName": "absent"}}])), "Volumes"),
    ];
    for (workload, filter) in faults {
        assert!(verdict(workload).unwrap_err().contains(filter), "{filter}");
    }
}

#[test]
fn limits_caps_and_the_share_on_demand_are_judged() {
    let pool = pool("default", &[types(&["c6a.large"]), test(CAPACITY_TYPE, "In", &["spot"])]);
    let mut snapshot = snapshot(&[pool, deployment("web", 1, "100m", "128Mi")]);
    for (limit, enough, words) in [
        ("cpu", 2000, "its limit on cpu"),
        (CLUSTER_NODES, 1, "the cap on the cluster's nodes"),
        (CLUSTER_CPU, 2000, "the cap on the cluster's cpu"),
        (CLUSTER_PRICE, 80_000, "the cap on the cluster's dollars"),
    ] {
        snapshot.pools[0].headroom = vec![(limit.into(), enough / 10)];
        assert!(verdict_on(snapshot.clone()).unwrap_err().contains(words), "{limit}");
        snapshot.pools[0].headroom = vec![(limit.into(), enough)];
        assert_eq!(verdict_on(snapshot.clone()), Ok(()));
    }
    snapshot.pools[0].mix = Some(Mix { min_on_demand: 0.5, on_demand: 4000, spot: 2000 });
    assert_eq!(verdict_on(snapshot.clone()), Ok(()));
    snapshot.pools[0].mix = Some(Mix { min_on_demand: 0.5, on_demand: 4000, spot: 4000 });
    assert!(verdict_on(snapshot).unwrap_err().contains("share on demand"));
}
