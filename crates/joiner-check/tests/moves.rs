//! The judge of moves must be able to raise each of its objections.

use joiner_api::keys::{CAPACITY_TYPE, HOSTNAME, INSTANCE_TYPE};
use joiner_api::{Labels, Requirement};
use joiner_check::{Budget, Cluster, Move, OldNode, judge_moves};
use joiner_model::limits::{CLUSTER_CPU, Footprint, Mix};
use joiner_model::{CapacityType, Host, PlannedNode};
use joiner_testkit::*;
use serde_json::Value;

fn offering(cluster: &Cluster, name: &str, capacity_type: CapacityType) -> usize {
    let pool = &cluster.snapshot.pools[0];
    let is_it = |id: &usize| {
        pool.catalog.offering_key(*id).instance_type == name
            && pool.catalog.offerings[*id].capacity_type == capacity_type
    };
    pool.available.ones().find(is_it).unwrap()
}

/// Each of the workload's pods is alone on a c6a.xlarge.
fn cluster(workload: Value, capacity_type: CapacityType) -> Cluster {
    let pool = pool("default", &[test(CAPACITY_TYPE, "In", &["spot", "on-demand"])]);
    let budgets = vec![Budget { underutilized: 2, drifted: 2 }];
    let mut cluster = Cluster { snapshot: snapshot(&[pool, workload]), budgets, ..Cluster::default() };
    let id = offering(&cluster, "c6a.xlarge", capacity_type);
    let catalog = cluster.snapshot.pools[0].catalog.clone();
    let machine = catalog.instance_type(id);
    for index in 0..cluster.snapshot.pods.len() {
        let name = format!("old-{index}");
        let labels = Labels::from([(HOSTNAME.into(), name.clone())]);
        cluster.snapshot.hosts.push(Host { name, labels, allocatable: machine.allocatable.clone(), ..Host::default() });
        let price = catalog.offerings[id].price;
        let footprint =
            Footprint { capacity: machine.capacity.clone(), price, is_spot: capacity_type == CapacityType::Spot };
        cluster.nodes.push(OldNode { host: index, pods: vec![index], pool: Some(0), footprint, ..OldNode::default() });
    }
    cluster
}

fn on_demand(replicas: usize, cpu: &str) -> Cluster {
    cluster(deployment("web", replicas, cpu, "1Gi"), CapacityType::OnDemand)
}

fn removal(cluster: &Cluster, node: usize) -> Move {
    Move { removes: vec![node], launches: Vec::new(), saving: cluster.nodes[node].footprint.price }
}

fn replacement(cluster: &Cluster, node: usize, name: &str, capacity_type: CapacityType) -> Move {
    let pool = &cluster.snapshot.pools[0];
    let id = offering(cluster, name, capacity_type);
    let new = PlannedNode {
        pool: 0,
        offering: id,
        price: pool.catalog.offerings[id].price,
        commitment: None,
        alternatives: vec![id],
        labels: pool.labels.clone(),
        requirements: vec![
            Requirement::equals(INSTANCE_TYPE, name),
            Requirement::equals(CAPACITY_TYPE, capacity_type.label()),
        ],
        min_values_relaxed: false,
        has_first_choice: false,
        expected_pods: 0,
        device_drivers: Default::default(),
        requests: Default::default(),
        pods: vec![node],
    };
    Move { removes: vec![node], saving: cluster.nodes[node].footprint.price - new.price, launches: vec![new] }
}

#[track_caller]
fn assert_objects(cluster: &Cluster, moves: &[Move], words: &str) {
    let objection = judge_moves(cluster, moves).unwrap_err();
    assert!(objection.contains(words), "{objection}");
}

#[test]
fn every_pod_needs_a_place_and_two_moves_cannot_share_one() {
    let roomy = on_demand(3, "1500m");
    assert_eq!(judge_moves(&roomy, &[removal(&roomy, 0)]), Ok(()));
    assert_objects(&roomy, &[removal(&roomy, 0), removal(&roomy, 1)], "no place");
    let apart = cluster(one_per_node("web", 2), CapacityType::OnDemand);
    assert_objects(&apart, &[removal(&apart, 0)], "no place");
    let large = on_demand(1, "3");
    assert_objects(&large, &[replacement(&large, 0, "c6a.large", CapacityType::OnDemand)], "would not do");
}

#[test]
fn a_saving_must_be_real_unless_the_node_has_drifted() {
    let mut cluster = on_demand(1, "1");
    let cheaper = replacement(&cluster, 0, "c6a.large", CapacityType::OnDemand);
    let dearer = replacement(&cluster, 0, "m6a.xlarge", CapacityType::OnDemand);
    assert_eq!(judge_moves(&cluster, std::slice::from_ref(&cheaper)), Ok(()));
    assert_objects(&cluster, std::slice::from_ref(&dearer), "save too little");
    assert_objects(&cluster, &[Move { saving: 1.0, ..cheaper.clone() }], "claims to save");
    let mut risky = cheaper.clone();
    risky.launches[0].alternatives.push(dearer.launches[0].offering);
    risky.launches[0].requirements[0].values.push("m6a.xlarge".into());
    assert_objects(&cluster, &[risky], "save too little");
    cluster.nodes[0].min_saving = 0.1;
    assert_objects(&cluster, &[cheaper], "save too little");
    cluster.nodes[0].is_drifted = true;
    assert_eq!(judge_moves(&cluster, &[dearer]), Ok(()));
}

#[test]
fn budgets_count_every_reason() {
    let mut cluster = on_demand(3, "100m");
    let moves = [removal(&cluster, 0), removal(&cluster, 1)];
    assert_eq!(judge_moves(&cluster, &moves), Ok(()));
    assert_objects(&cluster, &[removal(&cluster, 0), removal(&cluster, 0)], "removed twice");
    cluster.nodes[0].is_drifted = true;
    cluster.budgets[0].underutilized = 1;
    assert_objects(&cluster, &moves, "old-1 is over its pool's budget");
}

#[test]
fn spot_replaces_spot_only_behind_its_gate_and_with_many_types() {
    let mut cluster = cluster(deployment("web", 1, "1", "1Gi"), CapacityType::Spot);
    let moves = [replacement(&cluster, 0, "c6a.large", CapacityType::Spot)];
    assert_objects(&cluster, &moves, "gate is off");
    cluster.spot_to_spot = true;
    assert_objects(&cluster, &moves, "only 1 types");
}

#[test]
fn a_move_may_spend_only_what_it_frees_itself_of_a_limit_or_a_cap() {
    for (limit, words) in [("cpu", "its limit on cpu"), (CLUSTER_CPU, "the cap on")] {
        let mut cluster = on_demand(2, "1");
        cluster.nodes[0].is_drifted = true;
        cluster.snapshot.pools[0].headroom = vec![(limit.into(), 0)];
        let same = replacement(&cluster, 0, "c6a.xlarge", CapacityType::OnDemand);
        assert_eq!(judge_moves(&cluster, &[same]), Ok(()));
        let larger = replacement(&cluster, 0, "c6a.2xlarge", CapacityType::OnDemand);
        cluster.snapshot.pools[0].headroom[0].1 = 2000;
        assert_objects(&cluster, &[larger, replacement(&cluster, 1, "c6a.large", CapacityType::OnDemand)], words);
    }
}

#[test]
fn a_move_keeps_the_share_on_demand() {
    let mut cluster = on_demand(2, "1");
    let moves = [replacement(&cluster, 0, "c6a.large", CapacityType::Spot)];
    cluster.snapshot.pools[0].mix = Some(Mix { min_on_demand: 0.6, on_demand: 8000, spot: 0 });
    assert_eq!(judge_moves(&cluster, &moves), Ok(()));
    cluster.snapshot.pools[0].mix = Some(Mix { min_on_demand: 0.7, on_demand: 8000, spot: 0 });
    assert_objects(&cluster, &moves, "share on demand");
}
