//! A day of a cluster of about 100 nodes, in which a tenth of the services change size every hour.

use std::time::Duration;

use joiner_sim::{Action, Scenario, simulate};
use joiner_testkit::{REGION, general_pool, manifests, up_to, workloads};

fn main() {
    divan::main();
}

#[divan::bench(sample_count = 3)]
fn day(bencher: divan::Bencher) {
    let hour = Duration::from_secs(3600);
    let rng = &mut fastrand::Rng::with_seed(1);
    let mut scenario = Scenario::new(
        manifests(&[workloads::services(1100), vec![general_pool(&[up_to(8)])]].concat()),
        REGION.clone(),
        24 * hour,
    );
    for (hours, workload) in
        (1..24).flat_map(|hours| scenario.manifests.workloads.iter().map(move |workload| (hours, workload)))
    {
        let replicas = (workload.replicas as f64 * (0.5 + rng.f64())).round() as usize;
        scenario.timeline.extend(
            (rng.u8(..10) == 0)
                .then(|| (hours * hour, Action::Scale { workload: workload.template.key.clone(), replicas })),
        );
    }
    bencher.bench(|| {
        let figures = simulate(scenario.clone(), &mut |_| {}).figures;
        let mean_nodes = figures.moments.iter().map(|moment| moment.nodes).sum::<usize>() / figures.moments.len();
        assert!(figures.violations.is_empty() && mean_nodes >= 100, "{mean_nodes} nodes, {:?}", figures.violations);
    });
}
