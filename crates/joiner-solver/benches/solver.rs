//! Each run compiles the problem and solves it, on the whole catalogue.

use divan::Bencher;
use joiner_solver::{Allowance, Candidate, ConsolidationInput, Options, consolidate, solve};
use joiner_testkit::{general_pool, snapshot, up_to, workloads};
use serde_json::Value;

fn main() {
    divan::main();
}

fn burst(bencher: Bencher, workload: Vec<Value>) {
    let snapshot = snapshot(&[workload, vec![general_pool(&[])]].concat());
    bencher.bench(|| solve(&snapshot, Options::default()));
}

#[divan::bench(args = [1_000, 10_000, 100_000], sample_count = 5)]
fn services(bencher: Bencher, pods: usize) {
    burst(bencher, workloads::services(pods));
}

#[divan::bench(args = [1_000, 10_000, 100_000], sample_count = 5)]
fn topology(bencher: Bencher, pods: usize) {
    burst(bencher, workloads::topology(pods));
}

#[divan::bench(args = [1_000, 10_000, 100_000], sample_count = 5)]
fn unique(bencher: Bencher, pods: usize) {
    burst(bencher, workloads::unique(pods));
}

/// 1,000 packed nodes that have lost pods at random, down to 30,000.
#[divan::bench(sample_count = 3)]
fn consolidation(bencher: Bencher) {
    let full = snapshot(&[workloads::services(52_000), vec![general_pool(&[up_to(32)])]].concat());
    let mut plan = solve(&full, Options::default());
    plan.nodes.sort_by_key(|node| std::cmp::Reverse(node.pods.len()));
    plan.nodes.truncate(1000);
    let mut kept: Vec<(usize, usize)> =
        plan.nodes.iter().enumerate().flat_map(|(host, node)| node.pods.iter().map(move |pod| (host, *pod))).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut kept);
    let candidates = plan
        .nodes
        .iter()
        .enumerate()
        .map(|(host, node)| Candidate { host, pool: Some(0), price: node.price, ..Candidate::default() })
        .collect();
    let mut input = ConsolidationInput {
        snapshot: full.clone(),
        candidates,
        allowances: vec![Allowance { at_most: 100, to_save: 100, to_update: 100 }],
        ..ConsolidationInput::default()
    };
    input.snapshot.hosts = joiner_check::hosts_of(&full, &plan);
    input.snapshot.pods = kept[..30_000].iter().map(|(_, pod)| full.pods[*pod].clone()).collect();
    for (index, (host, _)) in kept[..30_000].iter().enumerate() {
        input.candidates[*host].pods.push(index);
    }
    assert_eq!(input.snapshot.hosts.len(), 1000);
    bencher.bench(|| assert!(!consolidate(&input, Options::default()).moves.is_empty()));
}
