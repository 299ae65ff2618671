//! How a metric is declared. The runtime has the table of its own metrics, and a provider may add to it.

pub struct MetricDefinition {
    pub name: &'static str,
    pub help: &'static str,
    /// The upper bounds of a histogram's buckets. Queries name them, so they must not change.
    pub buckets: &'static [f64],
}

/// The buckets for the duration of one request.
pub const REQUEST_SECONDS: &[f64] = &[0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];

pub const fn metric(name: &'static str, help: &'static str) -> MetricDefinition {
    MetricDefinition { name, help, buckets: &[] }
}

pub const fn histogram(name: &'static str, help: &'static str, buckets: &'static [f64]) -> MetricDefinition {
    MetricDefinition { name, help, buckets }
}
