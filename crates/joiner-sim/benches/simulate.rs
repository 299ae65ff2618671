//! How long the simulator takes, with every invariant checked. Arguments choose cases: `500x24` is that many pods of
//! services for that many hours, on nodes of up to 8 CPUs. A tenth of the services change size every hour, unless the
//! case ends in `-steady`. In that case the cluster first grows in steps, each small enough to be steered.

use std::time::{Duration, Instant};

use joiner_sim::{Action, Scenario, simulate};
use joiner_testkit::{REGION, general_pool, manifests, up_to, workloads};

const HOUR: Duration = Duration::from_hours(1);
const PODS_PER_STEP: usize = 4000;
const TIME_PER_STEP: Duration = Duration::from_mins(5);
const CASES: [&str; 5] = ["500x1", "5000x1", "500x24", "5000x24", "9000x168-steady"];

fn main() {
    let chosen: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    for case in if chosen.is_empty() { CASES.map(String::from).into() } else { chosen } {
        let scenario = scenario_of(&case).expect("a case is PODSxHOURS or PODSxHOURS-steady");
        let began = Instant::now();
        let figures = simulate(scenario, &mut |_| {}).figures;
        let seconds = began.elapsed().as_secs_f64();
        assert_eq!(figures.violations, Vec::<String>::new());
        let nodes = figures.moments.iter().map(|moment| moment.nodes).sum::<usize>() / figures.moments.len();
        println!(
            "{case}: {seconds:.2} s for {nodes} nodes, {} launches, {} evictions",
            figures.launches, figures.evictions
        );
    }
}

fn scenario_of(case: &str) -> Option<Scenario> {
    let (pods, hours) = case.trim_end_matches("-steady").split_once('x')?;
    let hours: u32 = hours.parse().ok()?;
    let documents = [workloads::services(pods.parse().ok()?), vec![general_pool(&[up_to(8)])]].concat();
    let mut scenario = Scenario::new(manifests(&documents), REGION.clone(), hours * HOUR);
    if case.ends_with("-steady") {
        grow_in_steps(&mut scenario);
    } else {
        add_hourly_changes(&mut scenario, hours);
    }
    Some(scenario)
}

fn grow_in_steps(scenario: &mut Scenario) {
    let mut pods = 0;
    for workload in &mut scenario.manifests.workloads {
        let replicas = std::mem::take(&mut workload.replicas);
        let at = (pods / PODS_PER_STEP) as u32 * TIME_PER_STEP;
        scenario.timeline.push((at, Action::Scale { workload: workload.template.key.clone(), replicas }));
        pods += replicas;
    }
}

fn add_hourly_changes(scenario: &mut Scenario, hours: u32) {
    let rng = &mut fastrand::Rng::with_seed(1);
    for hour in 1..hours {
        for workload in &scenario.manifests.workloads {
            let replicas = (workload.replicas as f64 * (0.5 + rng.f64())).round() as usize;
            if rng.u8(..10) == 0 {
                let action = Action::Scale { workload: workload.template.key.clone(), replicas };
                scenario.timeline.push((hour * HOUR, action));
            }
        }
    }
}
