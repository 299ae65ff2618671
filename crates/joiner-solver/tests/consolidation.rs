//! Seeded random clusters that have shrunk or drifted. What consolidation proposes for them is judged by code that
//! shares nothing with the solver.

use std::sync::Arc;

use fastrand::Rng;
use joiner_check::{Budget, Cluster, OldNode, judge, judge_moves};
use joiner_model::limits::{Footprint, SPOT_CPU, is_cap};
use joiner_model::{CapacityType, Catalog, Plan, PlannedNode, Snapshot};
use joiner_solver::{Allowance, Candidate, ConsolidationInput, Options, consolidate, solve};
use joiner_testkit::*;
use serde_json::Value;

/// Cases with no rule between pods make larger clusters, where limits and budgets matter more.
fn plain_case(rng: &mut Rng) -> Vec<Value> {
    let capacity_types = test(joiner_api::keys::CAPACITY_TYPE, "In", &["spot", "on-demand"]);
    let mut documents = vec![pool("default", &[capacity_types, up_to(4)])];
    for app in ["a", "b", "c"] {
        documents.push(deployment(app, rng.usize(1..8), &format!("{}m", rng.usize(3..30) * 100), "1Gi"));
    }
    documents
}

fn footprint(snapshot: &Snapshot, node: &PlannedNode) -> Footprint {
    let catalog = &snapshot.pools[node.pool].catalog;
    let is_spot = catalog.offerings[node.offering].capacity_type == CapacityType::Spot;
    Footprint { capacity: catalog.instance_type(node.offering).capacity.clone(), price: node.price, is_spot }
}

/// Takes the plan's nodes off what is left of each limit, cap and share.
fn charge(snapshot: &mut Snapshot, plan: &Plan) {
    for node in &plan.nodes {
        let footprint = footprint(snapshot, node);
        for (index, pool) in snapshot.pools.iter_mut().enumerate() {
            if let Some(mix) = pool.mix.as_mut().filter(|_| index == node.pool) {
                mix.add(footprint.capacity.cpu, footprint.is_spot);
            }
            for (limit, left) in &mut pool.headroom {
                if let Some(mix) = pool.mix.filter(|_| limit == SPOT_CPU) {
                    *left = mix.spot_room().max(0);
                } else if index == node.pool || is_cap(limit) {
                    *left -= footprint.charge(limit);
                }
            }
        }
    }
}

/// Launches nodes for a random case, and then takes some of their pods away.
fn random_input(seed: u64, catalog: &Arc<Catalog>) -> ConsolidationInput {
    let rng = &mut Rng::with_seed(seed);
    let documents = if seed.is_multiple_of(3) { plain_case(rng) } else { random_case(seed) };
    let mut snapshot = snapshot_of(&manifests(&documents), |_| catalog.clone());
    add_random_controls(&mut snapshot, rng);
    let plan = solve(&snapshot, Options::default());
    let first_new = snapshot.hosts.len();
    snapshot.hosts = judge(&snapshot, &plan).unwrap_or_else(|problem| panic!("seed {seed}: {problem}"));
    snapshot.pods.clear();
    charge(&mut snapshot, &plan);
    let mut candidates = Vec::new();
    for (node, host) in plan.nodes.iter().zip(first_new..) {
        let first_pod = snapshot.pods.len();
        let movable = snapshot.hosts[host].pods.extract_if(.., |pod| !pod.is_daemon());
        snapshot.pods.extend(movable.filter(|_| rng.u8(..3) > 0));
        candidates.push(Candidate {
            host,
            pods: (first_pod..snapshot.pods.len()).collect(),
            pool: Some(node.pool),
            footprint: footprint(&snapshot, node),
            allowance: node.pool,
            price: node.price,
            min_saving: node.price * f64::from(rng.u8(..3)) / 10.0,
            is_outdated: rng.u8(..4) == 0,
            ..Candidate::default()
        });
    }
    let allowance = |_| Allowance { at_most: 4, to_save: rng.usize(..=4), to_update: rng.usize(..=4) };
    let allowances = snapshot.pools.iter().map(allowance).collect();
    ConsolidationInput { snapshot, candidates, allowances, spot_to_spot: rng.bool(), ..ConsolidationInput::default() }
}

fn for_the_judge(input: &ConsolidationInput) -> Cluster {
    let node = |each: &Candidate| OldNode {
        host: each.host,
        pods: each.pods.clone(),
        pool: each.pool,
        budget: each.allowance,
        footprint: each.footprint.clone(),
        min_saving: each.min_saving,
        is_drifted: each.is_outdated,
    };
    let budget = |each: &Allowance| Budget { underutilized: each.to_save, drifted: each.to_update };
    Cluster {
        snapshot: input.snapshot.clone(),
        nodes: input.candidates.iter().map(node).collect(),
        budgets: input.allowances.iter().map(budget).collect(),
        spot_to_spot: input.spot_to_spot,
    }
}

#[test]
fn every_proposal_is_sound() {
    let catalog = catalog(|name| CASE_TYPES.contains(&name));
    let count = std::env::var("JOINER_CASES").map_or(1500, |text| text.parse().unwrap());
    let mut wrong = Vec::new();
    let mut removals = 0;
    let mut replacements = 0;
    for seed in 0..count {
        let input = random_input(seed, &catalog);
        let mut moves = Vec::new();
        for found in consolidate(&input, Options::default()).moves {
            if found.launches.is_empty() {
                removals += 1;
            } else {
                replacements += 1;
            }
            moves.push(joiner_check::Move { removes: found.removes, launches: found.launches, saving: found.saving });
        }
        if let Err(objection) = judge_moves(&for_the_judge(&input), &moves) {
            wrong.push(format!("seed {seed}: {objection}"));
        }
    }
    assert!(wrong.is_empty(), "{} proposals are wrong: {wrong:#?}", wrong.len());
    assert!(removals.min(replacements) > count / 10, "only {removals} removals and {replacements} replacements");
}
