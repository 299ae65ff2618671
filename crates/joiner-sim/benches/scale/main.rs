//! The engine at Kubernetes' ceiling, and over a long time. Arguments choose cases: `5000x100` is that many nodes in
//! that many pools, and the others are `months` and `overlay`. Each runs in a process of its own.

mod rig;
mod world;

use std::time::{Duration, Instant};

use joiner_engine::{Input, Reply};
use joiner_model::Kind;
use peak_alloc::PeakAlloc;
use serde_json::json;

use crate::rig::Rig;
use crate::world::REPLICAS;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

const MINUTE: Duration = Duration::from_secs(60);
const CASES: [&str; 6] = ["500x1", "500x100", "5000x1", "5000x100", "months", "overlay"];

fn main() {
    let chosen: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    match chosen.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["months"] => months(),
        ["overlay"] => overlay(),
        [case] => {
            let size = case.split_once('x').and_then(|(nodes, pools)| nodes.parse().ok().zip(pools.parse().ok()));
            let (nodes, pools) = size.expect("a case is NODESxPOOLS, months or overlay");
            ceiling(nodes, pools);
        }
        ref some => {
            for case in if some.is_empty() { &CASES } else { some } {
                let status = std::env::current_exe().and_then(|own| std::process::Command::new(own).arg(case).status());
                assert!(status.is_ok_and(|status| status.success()), "{case} failed");
            }
        }
    }
}

fn peak_resident_mib() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kib =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim_end_matches("kB").trim().parse::<u64>().ok());
    kib.unwrap_or(0) / 1024
}

/// One service for each node that is wanted.
fn built(services: usize, pools: usize) -> Rig {
    let mut rig = Rig::new(pools);
    for service in 0..services {
        for _ in 0..REPLICAS {
            rig.world.add_pod(service);
        }
    }
    assert!(rig.run(30 * MINUTE, |rig| rig.world.pending.is_empty()), "{} pods got no node", rig.world.pending.len());
    rig.run(MINUTE, |_| false);
    rig
}

/// The time that the controller was at work.
fn busy(rig: &mut Rig, step: impl FnOnce(&mut Rig)) -> f64 {
    let before = rig.busy;
    step(rig);
    (rig.busy - before).as_secs_f64()
}

fn ceiling(services: usize, pools: usize) {
    let mut rig = built(services, pools);
    let nodes = rig.world.keys(Kind::Node, None).len();
    println!("{nodes} nodes, {} pods, {pools} pool(s)", rig.world.pods.len());
    println!(
        "  from all pending to all running   {:.1} s of work; {} MiB resident",
        rig.busy.as_secs_f64(),
        peak_resident_mib()
    );
    let start = busy(&mut rig, |rig| {
        rig.restart();
        rig.run(MINUTE, |_| false);
    });
    println!("  a restart and its first minute    {start:.2} s of work");

    let settled = HEAP.current_usage_as_mb();
    let peak_of_burst = HEAP.peak_usage_as_mb();
    HEAP.reset_peak_usage();
    let relist = busy(&mut rig, |rig| {
        rig.relist();
        rig.run(Duration::from_secs(1), |_| false);
    });
    println!(
        "  a relist                          {relist:.2} s of work; heap from {settled:.0} to {:.0} MiB",
        HEAP.peak_usage_as_mb()
    );

    let (wait, turn) = claim_during_search(&mut rig);
    println!("  batch to claim during a search    {wait:.3} s; the loop's longest turn {turn:.3} s");

    rig.edit_pools(&json!({"spec": {"disruption": {"consolidateAfter": "Never"}, "template": {"metadata": {"labels": {"revision": "2"}}}}}));
    let old = rig.world.keys(Kind::Node, None);
    let began = rig.world.now;
    let mut left = old.iter().peekable();
    let drift = busy(&mut rig, |rig| {
        let is_done = |rig: &Rig| {
            while left.next_if(|node| rig.world.text(Kind::Node, node).is_none()).is_some() {}
            left.peek().is_none()
        };
        assert!(rig.run(240 * MINUTE, is_done), "the drift did not end");
    });
    println!(
        "  a full drift, 10% at a time       {} s; {drift:.1} s of work, {} evictions",
        rig.world.now.since(began).as_secs(),
        rig.evictions
    );
    println!("  peak resident memory              {} MiB, with the stand-ins'", peak_resident_mib());
    let peak = peak_of_burst.max(HEAP.peak_usage_as_mb());
    rig.stop();
    println!("  peak heap                         {peak:.0} MiB; the stand-ins hold {:.0}", HEAP.current_usage_as_mb());
}

/// A tenth of the pods go, and while the search for what to remove runs on another thread, a pod comes that fits
/// nowhere.
fn claim_during_search(rig: &mut Rig) -> (f64, f64) {
    for key in rig.world.keys(Kind::Pod, None).iter().step_by(10) {
        rig.world.remove_pod(key);
    }
    rig.run(MINUTE, |_| false);
    rig.edit_pools(&json!({"spec": {"disruption": {"consolidateAfter": "0s"}}}));
    rig.holds_jobs = true;
    rig.longest_turn = Duration::ZERO;
    assert!(rig.run(5 * MINUTE, |rig| !rig.held.is_empty()), "no search began");
    let (request_id, search) = rig.held.remove(0);
    rig.holds_jobs = false;
    let searching = std::thread::spawn(|| search.run());
    let before = rig.claims_created;
    let closes = rig.world.now + rig::settings().batch_idle;
    // Some nodes may be empty enough for one.
    while rig.world.pending.is_empty() {
        rig.world.add_pod(world::HUGE);
    }
    let began = Instant::now();
    assert!(rig.run(MINUTE, |rig| rig.claims_created > before), "the pod got no claim");
    let wait = rig.world.now.since(closes).max(began.elapsed());
    rig.handle(Input::Replied(request_id, Reply::Solved(searching.join().expect("the search ends"))));
    (wait.as_secs_f64(), rig.longest_turn.as_secs_f64())
}

/// Twenty nodes. Each day new services replace a fifth of the old ones, and the load doubles for eight hours.
fn months() {
    let mut rig = built(20, 1);
    rig.edit_pools(&json!({"spec": {"disruption": {"consolidateAfter": "5m"}}}));
    let mut heap = Vec::new();
    for day in 0..183 {
        let newest = 20 + 4 * day;
        for service in newest..newest + 24 {
            for _ in 0..REPLICAS {
                rig.world.add_pod(service);
            }
        }
        rig.run(8 * 60 * MINUTE, |_| false);
        let is_over = |service: usize| service < newest - 16 || service >= newest + 4;
        let over: Vec<_> =
            rig.world.pods.iter().filter(|(_, pod)| is_over(pod.service)).map(|(key, _)| key.clone()).collect();
        for key in &over {
            rig.world.remove_pod(key);
        }
        rig.run(16 * 60 * MINUTE, |_| false);
        heap.push(HEAP.current_usage_as_kb());
    }
    let monthly: Vec<String> =
        heap.chunks_exact(30).map(|month| format!("{:.0}", month.iter().sum::<f32>() / 30.0)).collect();
    println!("Six months, {} nodes launched and {} evictions", rig.claims_created, rig.evictions);
    println!("  each month's mean heap            {} KiB", monthly.join(", "));
}

fn overlay() {
    let mut rig = built(0, 50);
    let before = HEAP.current_usage_as_mb();
    let spec = json!({"priceAdjustment": "-10%", "capacity": {"example.com/fuse": 1}});
    rig.world.write(Kind::NodeOverlay, &"broad".into(), &joiner_testkit::overlay("broad", &[], spec));
    rig.run(MINUTE, |_| false);
    assert!(rig.world.text(Kind::NodeOverlay, &"broad".into()).is_some_and(|text| text.contains("\"True\"")));
    println!(
        "An overlay on every offering of 50 pools\n  more heap                         {:.1} MiB",
        HEAP.current_usage_as_mb() - before
    );
}
