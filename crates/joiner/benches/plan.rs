//! The whole `joiner plan` command on a snapshot.

use std::process::{Command, Stdio};

use divan::Bencher;
use joiner_testkit::{Stored, general_pool, up_to, workloads};

fn main() {
    divan::main();
}

/// 1,000 packed nodes that have lost pods at random, down to 30,000.
#[divan::bench(sample_count = 5)]
fn plan_of_a_snapshot(bencher: Bencher) {
    let mut cluster = Stored::planned(&[workloads::services(52_000), vec![general_pool(&[up_to(32)])]].concat());
    cluster.machines.sort_by_key(|machine| std::cmp::Reverse(machine.pods.len()));
    cluster.machines.truncate(1000);
    let (mut left, mut rng) =
        (cluster.machines.iter().map(|each| each.pods.len()).sum::<usize>(), fastrand::Rng::with_seed(1));
    while left > 30_000 {
        left -= usize::from(cluster.machines[rng.usize(..1000)].pods.pop().is_some());
    }
    let folder = tempfile::tempdir().expect("there is a temporary folder");
    let (export, snapshot) = (folder.path().join("export.json"), folder.path().join("snapshot.json"));
    std::fs::write(&export, cluster.export().to_string()).expect("it is writable");
    let joiner = |arguments: &[&str], input: &std::path::Path, output: Stdio| {
        let status = Command::new(env!("CARGO_BIN_EXE_joiner")).args(arguments).arg(input).stdout(output).status();
        assert!(status.expect("joiner starts").success());
    };
    joiner(&["snapshot", "-f"], &export, std::fs::File::create(&snapshot).expect("it is writable").into());
    bencher.bench_local(|| joiner(&["plan"], &snapshot, Stdio::null()));
}
