//! The engine's samples, as Prometheus series.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;

use joiner_engine::{Measure, Sample};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

type Labels = Vec<(&'static str, String)>;

const BUCKETS: [f64; 18] = [
    0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 600.0, 3600.0, 86400.0, 604800.0,
];

#[derive(Default)]
pub struct Metrics {
    registry: Registry,
    counters: BTreeMap<&'static str, Family<Labels, Counter<f64, AtomicU64>>>,
    gauges: BTreeMap<&'static str, Family<Labels, Gauge<f64, AtomicU64>>>,
    histograms: BTreeMap<&'static str, Family<Labels, Histogram>>,
}

impl Metrics {
    pub fn record(&mut self, Sample { measure, name, mut labels, value }: Sample) {
        fn registered<M: prometheus_client::registry::Metric + Clone>(
            registry: &mut Registry,
            name: &str,
            family: M,
        ) -> M {
            registry.register(name, "See docs/operations.md", family.clone());
            family
        }
        // The encoder writes label values as they are.
        labels.iter_mut().for_each(|(_, value)| value.retain(|c| !matches!(c, '"' | '\\' | '\n')));
        let registry = &mut self.registry;
        match measure {
            Measure::Counter => {
                let family = self
                    .counters
                    .entry(name)
                    .or_insert_with(|| registered(registry, name.trim_end_matches("_total"), Family::default()));
                family.get_or_create(&labels).inc_by(value);
            }
            Measure::Gauge => {
                _ = self
                    .gauges
                    .entry(name)
                    .or_insert_with(|| registered(registry, name, Family::default()))
                    .get_or_create(&labels)
                    .set(value)
            }
            Measure::Seconds => {
                let new = || Family::<Labels, Histogram>::new_with_constructor(|| Histogram::new(BUCKETS));
                self.histograms
                    .entry(name)
                    .or_insert_with(|| registered(registry, name, new()))
                    .get_or_create(&labels)
                    .observe(value);
            }
        }
    }

    /// Series of objects that are gone go with them.
    pub fn replace_gauges(&mut self, samples: impl IntoIterator<Item = Sample>) {
        self.gauges.values().for_each(Family::clear);
        samples.into_iter().for_each(|sample| self.record(sample));
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        // Writing to a String cannot fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &self.registry);
        text
    }
}
