//! What a plan does beyond being cheap: it spreads replicas and spot, and leaves room for pods that are about to come.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_api::keys::{CAPACITY_TYPE, HOSTNAME, ZONE};
use joiner_model::{ExpectedPods, Exposure, Plan, Replica, Snapshot};
use joiner_solver::{Options, solve};
use joiner_testkit::*;
use serde_json::{Value, json};

fn judged(snapshot: &Snapshot) -> Plan {
    let plan = solve(snapshot, Options::default());
    joiner_check::judge(snapshot, &plan).unwrap();
    plan
}

fn exposure(snapshot: &Snapshot, plan: &Plan) -> Exposure {
    Exposure::of(joiner_check::judge(snapshot, plan).unwrap().iter().flat_map(Replica::all_on))
}

fn small_services(seed: u64, pool: Value) -> Snapshot {
    let mut rng = fastrand::Rng::with_seed(seed);
    let service = |index: usize| {
        let cpu = 250 << rng.u32(..4);
        deployment(&format!("svc-{index}"), 3, &format!("{cpu}m"), &format!("{}Mi", cpu << rng.u32(..3)))
    };
    snapshot(&(0..40).map(service).chain([pool]).collect::<Vec<_>>())
}

#[test]
fn replicas_are_spread_over_nodes_and_zones_for_nearly_nothing() {
    for seed in 0..8 {
        let mut snapshot = small_services(seed, general_pool(&[up_to(16)]));
        let spread = judged(&snapshot);
        let found = exposure(&snapshot, &spread);
        assert!(found.on_one_node.len() <= 2 && found.in_one_zone.len() <= 6, "seed {seed}: {found:?}");

        snapshot.choice.packs_replicas = true;
        let packed = judged(&snapshot);
        assert!(exposure(&snapshot, &packed).on_one_node.len() > 10, "seed {seed}");
        assert!(spread.price() <= 1.03 * packed.price(), "seed {seed}");
    }
}

#[test]
fn a_new_replica_gets_a_zone_that_its_workload_lacks() {
    let web = deployment("web", 3, "1900m", "1Gi");
    for zone in ["us-east-1a", "us-east-1b"] {
        let machine = StoredMachine::new("old", &general_pool(&[]), "c6a.xlarge", zone).running(&web, 0..2);
        let documents = [vec![general_pool(&[]), web.clone().with("/spec/replicas", 1), machine.node], machine.pods];
        let snapshot = snapshot(&documents.concat());
        let plan = judged(&snapshot);
        assert!(plan.nodes[0].has_first_choice && plan.nodes[0].zone(&snapshot) != zone);
    }
}

#[test]
fn a_pod_is_not_moved_to_a_node_that_its_rules_forbid() {
    let in_zone = |app: &str, zone: &str| deployment(app, 4, "1", "1Gi").pod("nodeSelector", json!({ZONE: zone}));
    let together = deployment("together", 3, "1", "1Gi").pod("affinity", affinity("podAffinity", "together", HOSTNAME));
    let snapshot = snapshot(&[general_pool(&[]), in_zone("a", "us-east-1a"), in_zone("b", "us-east-1b"), together]);
    let found = exposure(&snapshot, &judged(&snapshot));
    assert!(found.on_one_node.contains(&"default/together".to_owned()));
    assert_eq!(found.in_one_zone.len(), 3);
}

fn spot_pool(requirements: &[Value]) -> Value {
    general_pool(&[requirements, &[test(CAPACITY_TYPE, "In", &["spot"])]].concat())
}

/// The largest share of the plan's CPUs that one type and zone has.
fn largest_share(snapshot: &Snapshot, plan: &Plan) -> f64 {
    let catalog = &snapshot.pools[0].catalog;
    let mut cpus: BTreeMap<usize, i64> = BTreeMap::new();
    for node in &plan.nodes {
        *cpus.entry(node.offering).or_default() += catalog.instance_type(node.offering).capacity.cpu;
    }
    *cpus.values().max().unwrap() as f64 / cpus.values().sum::<i64>() as f64
}

#[test]
fn no_spot_offering_gets_a_third_of_a_pool_unless_the_others_cost_too_much() {
    let jobs = deployment("work", 12, "7", "8Gi").with("/kind", "Job").with("/spec/parallelism", 12);
    let one_zone = test(ZONE, "In", &["us-east-1a"]);
    let cases = [
        (vec![types(&["c6a.2xlarge", "c5a.2xlarge"])], true),
        (vec![types(&["c6a.2xlarge", "r6i.2xlarge"]), one_zone], false),
    ];
    for (requirements, is_diverse) in cases {
        let snapshot = snapshot(&[spot_pool(&requirements), jobs.clone()]);
        let plan = judged(&snapshot);
        let cheapest = plan.nodes.iter().map(|node| node.price).fold(f64::MAX, f64::min);
        assert_eq!(largest_share(&snapshot, &plan) < 1.0 / 3.0, is_diverse);
        assert!(plan.nodes.len() == 12 && plan.price() <= 1.05 * 12.0 * cheapest);
    }
}

#[test]
fn a_spot_type_that_is_often_interrupted_must_be_cheaper_by_as_much() {
    for (rival, expected) in [("c6i.xlarge", "c6i.xlarge"), ("r6i.xlarge", "c6a.xlarge")] {
        let mut snapshot = snapshot(&[spot_pool(&[types(&["c6a.xlarge", rival])]), deployment("web", 1, "3", "1Gi")]);
        for each in &mut Arc::make_mut(&mut snapshot.pools[0].catalog).types {
            each.interruption_rate = if each.name == rival { 0.025 } else { 0.3 };
        }
        let node = &judged(&snapshot).nodes[0];
        assert_eq!(snapshot.pools[0].catalog.instance_type(node.offering).name, expected);
        assert_eq!(node.has_first_choice, expected == rival);
    }
}

fn expecting(count: usize, documents: &[Value]) -> Snapshot {
    let mut snapshot = snapshot(documents);
    expect(count, &mut snapshot);
    snapshot
}

fn expect(count: usize, snapshot: &mut Snapshot) {
    snapshot.expected.extend(snapshot.pods.first().map(|pod| ExpectedPods { pod: pod.clone(), count }));
    for pool in &mut snapshot.pools {
        pool.takes_expected_pods = true;
    }
}

#[test]
fn expected_pods_make_a_node_larger_and_add_none() {
    let snapshot = expecting(6, &[general_pool(&[]), deployment("job", 1, "8", "16Gi")]);
    let plan = judged(&snapshot);
    let [node] = &plan.nodes[..] else { panic!("{} nodes", plan.nodes.len()) };
    let catalog = &snapshot.pools[0].catalog;
    let smallest = node.alternatives.iter().map(|id| catalog.instance_type(*id).allocatable.cpu).min().unwrap();
    assert!((4..=6).contains(&node.expected_pods) && smallest >= 8000 * (1 + node.expected_pods as i64));
}

#[test]
fn expected_pods_leave_limits_to_the_pods_that_exist() {
    let limited = general_pool(&[]).with("/spec/limits/cpu", 64);
    let plan = judged(&expecting(6, &[limited, deployment("job", 1, "8", "16Gi")]));
    assert_eq!(plan.nodes[0].expected_pods, 0);
}

#[test]
fn random_plans_with_expected_pods_place_the_same_pods_on_as_many_nodes() {
    let catalog = catalog(|name| CASE_TYPES.contains(&name));
    let mut enlarged = 0;
    for seed in 0..300 {
        let mut snapshot = snapshot_of(&manifests(&random_case(seed)), |_| catalog.clone());
        let plain = judged(&snapshot);
        expect(10, &mut snapshot);
        let plan = judged(&snapshot);
        assert_eq!((plan.order.len(), plan.nodes.len()), (plain.order.len(), plain.nodes.len()), "seed {seed}");
        enlarged += plan.nodes.iter().filter(|node| node.expected_pods > 0).count();
    }
    assert!(enlarged > 20, "only {enlarged} nodes were enlarged");
}

/// Two spreads of 30 pods, beside pods without rules that fill so many nodes of 8 CPUs.
fn spreads_beside(nodes: usize, pool: Value) -> Snapshot {
    let spreading =
        |app: &str| deployment(app, 30, "500m", "1Gi").pod("topologySpreadConstraints", json!([spread(app, ZONE, 1)]));
    snapshot(&[spreading("first"), spreading("second"), deployment("plain", 7 * nodes, "1", "2Gi"), pool])
}

fn most_on_one_node(snapshot: &Snapshot, plan: &Plan, app: &str) -> usize {
    let is_own = |pod: &&usize| snapshot.pods[**pod].key.name().starts_with(app);
    plan.nodes.iter().map(|node| node.pods.iter().filter(is_own).count()).max().unwrap()
}

#[test]
fn a_spread_gets_one_pod_to_a_node_only_where_the_plan_has_enough_nodes_and_is_steered() {
    let large = spreads_beside(40, general_pool(&[up_to(8)]));
    let steered = judged(&large);
    assert_eq!(most_on_one_node(&large, &steered, "first"), 1);
    assert_eq!(most_on_one_node(&large, &steered, "second"), 1);
    let unsteered = solve(&large, Options { is_steered: false, ..Options::default() });
    assert!(most_on_one_node(&large, &unsteered, "first") > 1);
    assert!(steered.price() <= unsteered.price(), "{} {}", steered.price(), unsteered.price());

    let small = spreads_beside(4, general_pool(&[up_to(8)]));
    assert!(most_on_one_node(&small, &judged(&small), "first") > 1);
}

#[test]
fn a_limit_on_nodes_refuses_no_pod_of_a_spread_for_the_sake_of_steering() {
    let mut limited = spreads_beside(40, general_pool(&[up_to(8)]).with("/spec/limits/nodes", 12));
    for pod in limited.pods.iter_mut().filter(|pod| !pod.key.name().starts_with("plain")) {
        Arc::make_mut(&mut Arc::make_mut(pod).spec).priority = 1;
    }
    let plan = judged(&limited);
    let placed = plan.nodes.iter().flat_map(|node| &node.pods).filter(|pod| limited.pods[**pod].spec.priority == 1);
    assert_eq!(placed.count(), 60);
}
