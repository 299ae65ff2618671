//! Keeps the counters, histograms and summaries of the whole process, and adds them to each [`Page`].

use std::borrow::Cow;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Mutex, PoisonError};

use joiner_engine::{Measure, Sample};
use prometheus::core::Metric as _;
use prometheus::proto::{self, Metric, MetricType, Quantile};
use prometheus::{Histogram, HistogramOpts};

use super::{Page, counter, definitions, label};

/// A summary's quantiles are of this many of its latest values.
const WINDOW: usize = 512;
const QUANTILES: [f64; 5] = [0.0, 0.5, 0.9, 0.99, 1.0];

static RECORDED: Mutex<BTreeMap<SeriesKey, Series>> = Mutex::new(BTreeMap::new());

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SeriesKey {
    name: Cow<'static, str>,
    labels: Vec<(&'static str, String)>,
}

enum Series {
    Counter(f64),
    Histogram(Histogram),
    Summary(Summary),
}

/// Adds to a counter, a histogram or a summary.
pub fn record(Sample { measure, name, labels, value }: Sample) {
    let mut recorded = RECORDED.lock().unwrap_or_else(PoisonError::into_inner);
    let series = match recorded.entry(SeriesKey { name, labels }) {
        Entry::Occupied(entry) => entry.into_mut(),
        Entry::Vacant(entry) => match Series::new(measure, &entry.key().name) {
            Ok(series) => entry.insert(series),
            Err(error) => return tracing::error!(%error, "could not record a metric"),
        },
    };
    match series {
        Series::Counter(total) => *total += value,
        Series::Histogram(histogram) => histogram.observe(value),
        Series::Summary(summary) => summary.observe(value),
    }
}

pub fn add_to(page: &mut Page) {
    for (key, series) in RECORDED.lock().unwrap_or_else(PoisonError::into_inner).iter() {
        let (kind, mut metric) = match series {
            Series::Counter(total) => (MetricType::COUNTER, counter(*total)),
            Series::Histogram(histogram) => (MetricType::HISTOGRAM, histogram.metric()),
            Series::Summary(summary) => (MetricType::SUMMARY, summary.metric()),
        };
        metric.set_label(key.labels.iter().map(|(name, value)| label(name, value)).collect());
        page.add(&key.name, kind, metric);
    }
}

impl Series {
    fn new(measure: Measure, name: &str) -> prometheus::Result<Self> {
        Ok(match measure {
            Measure::Counter => Self::Counter(0.0),
            Measure::Summary => Self::Summary(Summary::default()),
            Measure::Histogram => {
                // The library requires a help text here, and gives its own buckets to a histogram that declares none.
                let definition = definitions::find(name);
                let help = definition.map_or(name, |definition| definition.help);
                let buckets = definition.map(|definition| definition.buckets.to_vec()).unwrap_or_default();
                Self::Histogram(Histogram::with_opts(HistogramOpts::new(name, help).buckets(buckets))?)
            }
        })
    }
}

/// The library encodes summaries, but does not compute them.
#[derive(Default)]
struct Summary {
    sum: f64,
    count: u64,
    latest: VecDeque<f64>,
}

impl Summary {
    fn observe(&mut self, value: f64) {
        self.sum += value;
        self.count += 1;
        self.latest.truncate(WINDOW - 1);
        self.latest.push_front(value);
    }

    fn metric(&self) -> Metric {
        let mut sorted = Vec::from(self.latest.clone());
        sorted.sort_by(f64::total_cmp);
        let quantile = |share: f64| {
            let mut quantile = Quantile::default();
            quantile.set_quantile(share);
            quantile.set_value(sorted[(share * (sorted.len() - 1) as f64).round() as usize]);
            quantile
        };
        let mut summary = proto::Summary::default();
        summary.set_sample_sum(self.sum);
        summary.set_sample_count(self.count);
        summary.set_quantile(QUANTILES.map(quantile).into());
        let mut metric = Metric::default();
        metric.set_summary(summary);
        metric
    }
}
