//! Measures the bill, the evictions and the waiting of clusters that keep changing, as means over several seeds.
//!
//! Arguments pick the clusters: `services`, `jobs` and `spot`. `JOINER_DAYS` and `JOINER_SEEDS` set how long and how
//! often each runs. `spot` needs the Spot Instance Advisor's feed, in the file that `JOINER_SPOT_ADVISOR` names.

mod clusters;

use std::sync::Arc;
use std::time::{Duration, Instant};

use joiner_ec2::{Region, parse_spot_advisor};
use joiner_sim::{Action, CloudFaults, Figures, Scenario, simulate};
use joiner_testkit::{cluster_settings, manifests};

/// The launches, evictions and waiting of a cluster's start are not counted.
const WARM_UP: Duration = Duration::from_mins(30);

fn setting<T: std::str::FromStr>(name: &str, default: T) -> T {
    std::env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

fn advised_region(path: &str) -> Arc<Region> {
    let mut region = Region::built_in();
    let text = std::fs::read_to_string(path).unwrap_or_else(|error| panic!("{path}: {error}"));
    region.apply_advice(&parse_spot_advisor(&text, &region.region).unwrap_or_else(|error| panic!("{path}: {error}")));
    region.estimate_spot_prices();
    Arc::new(region)
}

/// Spot reclaims are rare and large, so a mean over a few seeds can mislead. This says by how much.
fn standard_error(samples: &[f64]) -> f64 {
    let count = samples.len() as f64;
    let mean = samples.iter().sum::<f64>() / count;
    let variance = samples.iter().map(|sample| (sample - mean).powi(2)).sum::<f64>() / (count - 1.0);
    (variance / count).sqrt()
}

fn measure(name: &str, days: f64, make: impl Fn(u64, Duration) -> Scenario + Sync) {
    let (began, duration) = (Instant::now(), Duration::from_hours(24).mul_f64(days));
    let run = |seed: u64| {
        let scenario = make(seed, duration);
        let start = simulate(Scenario { duration: WARM_UP, ..scenario.clone() }, &mut |_| {}).figures;
        let mut figures = simulate(scenario, &mut |_| {}).figures;
        figures.launches -= start.launches;
        figures.evictions -= start.evictions;
        figures.pod_seconds_pending -= start.pod_seconds_pending;
        figures
    };
    let runs: Vec<Figures> = std::thread::scope(|scope| {
        let threads: Vec<_> = (1..=setting("JOINER_SEEDS", 4)).map(|seed| scope.spawn(move || run(seed))).collect();
        threads.into_iter().map(|thread| thread.join().expect("a run failed")).collect()
    });
    let mean = |figure: fn(&Figures) -> f64| runs.iter().map(figure).sum::<f64>() / runs.len() as f64;
    let error = |figure: fn(&Figures) -> f64| standard_error(&runs.iter().map(figure).collect::<Vec<f64>>());
    println!(
        "{name}, {days} days: {:.3} $/h, {:.0} launches, {:.0} evictions, {:.0} ± {:.0} pod-seconds pending, \
         {:.0} ± {:.0} s of outages, {:.1}% on one node, {:.1}% in one zone, {:.1} interruptions \
         (took {:.0?})",
        mean(|run| run.usd_total) / (24.0 * days),
        mean(|run| run.launches as f64),
        mean(|run| run.evictions as f64),
        mean(|run| run.pod_seconds_pending),
        error(|run| run.pod_seconds_pending),
        mean(|run| run.outage_seconds),
        error(|run| run.outage_seconds),
        mean(|run| 100.0 * run.on_one_node),
        mean(|run| 100.0 * run.in_one_zone),
        mean(|run| run.spot_interruptions as f64),
        began.elapsed(),
    );
    let violations: Vec<&String> = runs.iter().flat_map(|run| &run.violations).collect();
    assert!(violations.is_empty(), "{violations:?}");
}

fn main() {
    let names: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let is_wanted = |name: &str| names.is_empty() || names.iter().any(|each| each == name);
    let changing = [("services", clusters::services as fn(u64, Duration) -> Scenario), ("jobs", clusters::jobs)];
    for (name, make) in changing.into_iter().filter(|(name, _)| is_wanted(name)) {
        let days = setting("JOINER_DAYS", 1.0);
        measure(name, days, make);
        measure(&format!("{name}, ignoring arrivals"), days, |seed, duration| {
            let mut scenario = make(seed, duration);
            let settings = manifests(&[cluster_settings(&[("ignore-arrivals", "true")])]);
            scenario.timeline.insert(0, (Duration::ZERO, Action::Apply(Box::new(settings))));
            scenario
        });
    }
    match std::env::var("JOINER_SPOT_ADVISOR") {
        _ if !is_wanted("spot") => {}
        Err(_) => println!("spot is skipped, since JOINER_SPOT_ADVISOR names no feed"),
        Ok(path) => {
            let (region, days) = (advised_region(&path), setting("JOINER_DAYS", 30.0));
            measure("spot", days, |seed, duration| clusters::spot(&region, seed, duration));
            measure("spot without the feed", days, |seed, duration| {
                let unread = Action::Cloud(CloudFaults { lacks_spot_advice: true, ..CloudFaults::default() });
                Scenario { timeline: vec![(Duration::ZERO, unread)], ..clusters::spot(&region, seed, duration) }
            });
        }
    }
}
