//! Turns a cluster's record and its replays into one estimate with a range. These structs are the JSON output of
//! `joiner savings`.

use std::time::Duration;

use joiner_api::Time;
use serde::Serialize;

use super::observations::{Observation, record};
use super::replay::{self, Replay};
use crate::catalogs::Prices;
use crate::output::{HOURS_PER_MONTH, counted, roughly, rounded};
use crate::scene::Scene;

/// Each replay has its own seed, and so its own boot times and its own ties in the scheduler.
pub const REPLAYS: u64 = 3;
/// The range is this share of Joiner's bill wider on each side than the replays' own, since the simulator is no cluster.
pub const MODEL_ERROR: f64 = 0.05;
const DAY: Duration = Duration::from_hours(24);
/// Between snapshots that are further apart, nodes can come and go unseen.
const LONGEST_GAP: Duration = Duration::from_mins(15);

#[derive(Clone, Copy, Default, Serialize)]
pub struct Range {
    pub low: f64,
    pub likely: f64,
    pub high: f64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Run {
    pub usd_per_hour: f64,
    /// With a single snapshot nothing is known of evictions.
    pub evictions: Option<usize>,
    pub mean_pending_pods: f64,
    /// The bill at each snapshot, in dollars an hour.
    pub bills: Vec<f64>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Estimate {
    pub name: String,
    /// When each snapshot was taken.
    pub snapshots: Vec<Time>,
    pub actual: Run,
    pub joiner: Run,
    /// It is `None` where the snapshots support no figure.
    pub saving_usd_per_month: Option<Range>,
    pub warnings: Vec<String>,
    pub prices: Prices,
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len().max(1) as f64;
    values.sum::<f64>() / count
}

fn caveats(series: &[Observation], span: Duration) -> Vec<String> {
    let mut found = Vec::new();
    if span < DAY {
        found.push(format!(
            "The snapshots cover only {}. A month is like that only if every such stretch is; record a week.",
            roughly(span)
        ));
    }
    let gap = series.windows(2).map(|pair| pair[1].at.since(pair[0].at)).max().unwrap_or_default();
    if gap > LONGEST_GAP {
        found.push(format!(
            "Snapshots are up to {} apart. What came and went between two is missing from both bills.",
            roughly(gap)
        ));
    }
    let unpriced = series
        .iter()
        .map(|each| each.instances.values().filter(|instance| instance.usd_per_hour.is_none()).count())
        .max();
    if let Some(count) = unpriced.filter(|count| *count > 0) {
        found.push(format!(
            "The real bill lacks up to {} with no known price, such as reserved ones, so the saving is understated.",
            counted(count, "instance")
        ));
    }
    found
}

impl Estimate {
    pub fn span(&self) -> Duration {
        self.snapshots.first().zip(self.snapshots.last()).map_or(Duration::ZERO, |(first, last)| last.since(*first))
    }

    /// The observations are in order, with at least one and no two at the same time.
    pub fn of(name: String, series: &[Observation], scene: &Scene) -> anyhow::Result<Self> {
        let scenario = replay::scenario(series, scene)?;
        let replays: Vec<Replay> = (1..=REPLAYS).map(|seed| replay::run(&scenario, series, seed)).collect();
        let span = series[series.len() - 1].at.since(series[0].at);
        let hours = span.as_secs_f64() / 3600.0;
        let hourly = |replay: &Replay| if span.is_zero() { replay.bills[0] } else { replay.usd / hours };
        let record = record(series);
        let actual = Run {
            usd_per_hour: rounded(if span.is_zero() { series[0].usd_per_hour() } else { record.usd / hours }),
            evictions: Some(record.evictions).filter(|_| !span.is_zero()),
            mean_pending_pods: rounded(record.mean_pending_pods),
            bills: series.iter().map(|each| rounded(each.usd_per_hour())).collect(),
        };
        let joiner = Run {
            usd_per_hour: rounded(mean(replays.iter().map(hourly))),
            evictions: Some(mean(replays.iter().map(|each| each.evictions as f64)).round() as usize)
                .filter(|_| !span.is_zero()),
            mean_pending_pods: rounded(mean(replays.iter().map(|each| each.mean_pending_pods))),
            bills: (0..series.len()).map(|index| rounded(mean(replays.iter().map(|each| each.bills[index])))).collect(),
        };
        let starved = replays.iter().map(|each| each.starved_pods).max().unwrap_or(0);
        let monthly_saving = |bill: f64| rounded((actual.usd_per_hour - bill) * HOURS_PER_MONTH);
        let (saving_usd_per_month, warnings) = if starved
            > series.iter().map(|each| each.pending_pods).max().unwrap_or(0)
        {
            let why = format!(
                "No saving is given, because {} got no node in the replay. `joiner simulate` on a snapshot says why.",
                counted(starved, "pod")
            );
            (None, vec![why])
        } else if span.is_zero() {
            let why = "No saving is given, because one snapshot shows one moment. It cannot tell Joiner's gain from what the cluster's own controller is about to recover, nor what churn would cost Joiner. Take one every few minutes for a week.";
            (None, vec![why.into()])
        } else {
            let range = Range {
                low: monthly_saving(replays.iter().map(hourly).fold(0.0, f64::max) * (1.0 + MODEL_ERROR)),
                likely: monthly_saving(joiner.usd_per_hour),
                high: monthly_saving(replays.iter().map(hourly).fold(f64::MAX, f64::min) * (1.0 - MODEL_ERROR)),
            };
            (Some(range), caveats(series, span))
        };
        let snapshots = series.iter().map(|each| each.at).collect();
        Ok(Self { name, snapshots, actual, joiner, saving_usd_per_month, warnings, prices: scene.prices.clone() })
    }
}
