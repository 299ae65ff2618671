//! Made-up clusters that keep changing. Each is a function of a seed and a duration.

use std::f64::consts::TAU;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use joiner_api::keys;
use joiner_ec2::Region;
use joiner_model::Key;
use joiner_sim::{Action, Scenario};
use joiner_testkit::{REGION, With, deployment, general_pool, manifests, test, up_to, workloads};
use serde_json::{Value, json};

const MINUTE: Duration = Duration::from_mins(1);
const MINUTES_PER_DAY: f64 = 1440.0;

fn scenario(documents: &[Value], region: Arc<Region>, seed: u64, duration: Duration) -> Scenario {
    Scenario {
        seed,
        boot: (Duration::from_secs(30), Duration::from_secs(70)),
        stragglers: 0.02,
        pod_start: Duration::from_secs(3),
        ..Scenario::new(manifests(documents), region, duration)
    }
}

fn minutes_of(duration: Duration) -> std::ops::Range<u32> {
    1..duration.div_duration_f64(MINUTE) as u32
}

/// The load at this minute, which swings once a day between 40% and 100%.
fn daily_load(minute: u32, lag: f64) -> f64 {
    0.7 + 0.3 * (TAU * f64::from(minute) / MINUTES_PER_DAY + lag).cos()
}

/// 400 pods of services follow the day's load, and bursts of traffic that rise and fall within 20 minutes. An HPA
/// looks at each every minute, and one service is rolled out every 20 minutes.
pub fn services(seed: u64, duration: Duration) -> Scenario {
    let pool = general_pool(&[up_to(32)]).with("/spec/disruption/consolidateAfter", "0s");
    let mut scenario = scenario(&[workloads::services(400), vec![pool]].concat(), REGION.clone(), seed, duration);
    let rng = &mut Rng::with_seed(seed);
    let is_burst: Vec<bool> = (0..=minutes_of(duration).end / 20).map(|_| rng.u8(..6) == 0).collect();
    let all = scenario.manifests.workloads.clone();
    for workload in &all {
        let (lag, mut current) = (2.0 * rng.f64() - 1.0, workload.replicas);
        for minute in minutes_of(duration) {
            let swell = 1.0 - (TAU * f64::from(minute) / 20.0).cos();
            let burst = if is_burst[minute as usize / 20] { 1.0 + 0.2 * swell } else { 1.0 };
            let wanted = (workload.replicas as f64 * daily_load(minute, lag) * burst).ceil() as usize;
            // An HPA ignores a difference of under a tenth.
            if 10 * wanted.abs_diff(current) > current {
                current = wanted;
                let action = Action::Scale { workload: workload.template.key.clone(), replicas: wanted };
                scenario.timeline.push((minute * MINUTE, action));
            }
        }
    }
    for minute in minutes_of(duration).step_by(20) {
        let workload = all[rng.usize(..all.len())].template.key.clone();
        scenario.timeline.push((minute * MINUTE, Action::Rollout(workload)));
    }
    scenario
}

/// Up to six jobs a minute arrive with the day's load, and may not be disturbed. Most end within minutes, and a few
/// last for many hours.
pub fn jobs(seed: u64, duration: Duration) -> Scenario {
    const SIZES: [(u32, u32); 8] = [(3, 6), (3, 6), (4, 16), (8, 30), (11, 48), (12, 46), (18, 64), (32, 48)];
    let protected = json!({keys::DO_NOT_DISRUPT: "true"});
    let mut documents = workloads::services(0);
    documents.push(general_pool(&[]).with("/spec/disruption/consolidateAfter", "30s"));
    for (index, (cpus, gib)) in SIZES.iter().enumerate() {
        let template = deployment(&format!("size-{index}"), 0, &cpus.to_string(), &format!("{gib}Gi"));
        documents.push(template.with("/spec/template/metadata/annotations", protected.clone()));
    }
    let mut scenario = scenario(&documents, REGION.clone(), seed, duration);
    let rng = &mut Rng::with_seed(seed);
    for second in 0..duration.as_secs() {
        if rng.f64() < 0.1 * daily_load((second / 60) as u32, 0.0) {
            // This is close to a normal distribution, so lifetimes are log-normal.
            let spread = (0..12).map(|_| rng.f64()).sum::<f64>() - 6.0;
            let runs_for = (7 * MINUTE).mul_f64((1.5 * spread).exp());
            let template = Key::new("default", &format!("size-{}", rng.usize(..SIZES.len())));
            scenario.timeline.push((Duration::from_secs(second), Action::StartJob { template, pods: 1, runs_for }));
        }
    }
    scenario
}

/// 200 pods of services stay as they are on spot nodes, which EC2 takes back at the region's rates.
pub fn spot(region: &Arc<Region>, seed: u64, duration: Duration) -> Scenario {
    let pool = general_pool(&[up_to(16), test(keys::CAPACITY_TYPE, "In", &["spot", "on-demand"])]);
    scenario(&[workloads::services(200), vec![pool]].concat(), region.clone(), seed, duration)
}
