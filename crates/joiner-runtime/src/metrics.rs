//! Prometheus' text format. The client crates keep every series in memory and have no summaries, whereas gauges here
//! are written as they are worked out.

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};
use std::fmt::Write;
use std::sync::Mutex;

use joiner_engine::{Measure, Sample};

/// A summary's quantiles are of this many of the latest values.
const WINDOW: usize = 512;

#[derive(Default)]
struct Series {
    sum: f64,
    count: u64,
    buckets: Vec<(f64, u64)>,
    latest: VecDeque<f64>,
}

type Family = BTreeMap<String, Series>;

/// By name, then by the text of the labels.
static RECORDED: Mutex<BTreeMap<(Cow<'static, str>, Measure), Family>> = Mutex::new(BTreeMap::new());

/// Karpenter's, so that queries which name a bucket go on working.
fn bounds(name: &str) -> Vec<f64> {
    let doubling = |first: f64, count: i32| (0..count).map(|power| first * 2f64.powi(power)).collect();
    let listed =
        |text: &str, unit: f64| text.split(' ').filter_map(|bound| Some(bound.parse::<f64>().ok()? * unit)).collect();
    match name {
        "karpenter_nodeclaims_termination_duration_seconds" => doubling(1.0, 12),
        "karpenter_nodeclaims_instance_termination_duration_seconds" => doubling(1.0, 11),
        "karpenter_nodes_lifetime_duration_seconds" => {
            listed("0.25 0.5 0.75 1 2 4 6 8 10 12 16 20 24 48 72 120 240 360 480 600 720", 3600.0)
        }
        "karpenter_consolidation_score" => listed("0.1 0.25 0.33 0.5 1 2 5 10", 1.0),
        "karpenter_cloudprovider_batcher_batch_size" => listed(
            "1 2 4 5 10 15 20 25 30 40 50 60 70 80 90 100 125 150 175 200 225 250 275 300 350 400 450 500 550 600 700 800 900 1000",
            1.0,
        ),
        "aws_sdk_go_request_retry_count" => listed("0 1 2 3 5 10", 1.0),
        _ if name.starts_with("operator_") => doubling(0.5, 15),
        _ if name == "karpenter_cloudprovider_duration_seconds" || !name.starts_with("karpenter_") => {
            listed("0.005 0.01 0.025 0.05 0.1 0.25 0.5 1 2.5 5 10", 1.0)
        }
        _ => listed(
            "0.005 0.01 0.025 0.05 0.1 0.15 0.2 0.25 0.3 0.35 0.4 0.45 0.5 0.6 0.7 0.8 0.9 1 1.25 1.5 1.75 2 2.5 3 3.5 4 4.5 5 6 7 8 9 10 15 20 25 30 40 50 60 120 150 300 450 600",
            1.0,
        ),
    }
}

/// Each label is followed by a comma.
fn label_text<'a>(labels: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let mut text = String::new();
    for (name, value) in labels {
        text.extend([name, "=\""]);
        for c in value.chars() {
            text.extend(matches!(c, '"' | '\\' | '\n').then_some('\\'));
            text.push(if c == '\n' { 'n' } else { c });
        }
        text.push_str("\",");
    }
    text
}

/// Adds to a counter, a histogram or a summary.
pub fn record(Sample { measure, name, labels, value }: Sample) {
    let labels = label_text(labels.iter().map(|(name, value)| (*name, value.as_str())));
    let mut recorded = RECORDED.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    let series = recorded.entry((name.clone(), measure)).or_default().entry(labels).or_default();
    (series.sum, series.count) = (series.sum + value, series.count + 1);
    match measure {
        Measure::Counter => {}
        Measure::Histogram => {
            if series.buckets.is_empty() {
                series.buckets = bounds(&name).into_iter().map(|bound| (bound, 0)).collect();
            }
            series.buckets.iter_mut().filter(|(bound, _)| value <= *bound).for_each(|(_, count)| *count += 1);
        }
        Measure::Summary => {
            series.latest.truncate(WINDOW - 1);
            series.latest.push_front(value);
        }
    }
}

/// One scrape, by family, since the lines of each must stand together.
#[derive(Default)]
pub struct Page(BTreeMap<String, String>);

impl Page {
    fn line(&mut self, (name, kind): (&str, &str), suffix: &str, labels: &str, value: f64) {
        if !self.0.contains_key(name) {
            self.0.insert(name.into(), format!("# HELP {name} See docs/metrics.md.\n# TYPE {name} {kind}\n"));
        }
        let Some(text) = self.0.get_mut(name) else { return };
        // Writing to a String cannot fail.
        let _ = match labels.strip_suffix(',') {
            Some(labels) => writeln!(text, "{name}{suffix}{{{labels}}} {value}"),
            None => writeln!(text, "{name}{suffix} {value}"),
        };
    }

    pub fn gauge(&mut self, name: &str, labels: &[(&str, &str)], value: f64) {
        self.line((name, "gauge"), "", &label_text(labels.iter().copied()), value);
    }

    fn series(&mut self, name: &str, measure: Measure, labels: &str, series: &Series) {
        let kind = match measure {
            Measure::Counter => "counter",
            Measure::Histogram => "histogram",
            Measure::Summary => "summary",
        };
        let mut line =
            |suffix: &str, more: String, value: f64| self.line((name, kind), suffix, &format!("{labels}{more}"), value);
        match measure {
            Measure::Counter => return line("", String::new(), series.sum),
            Measure::Histogram => {
                series
                    .buckets
                    .iter()
                    .for_each(|(bound, count)| line("_bucket", format!("le=\"{bound}\","), *count as f64));
                line("_bucket", "le=\"+Inf\",".into(), series.count as f64);
            }
            Measure::Summary => {
                let mut sorted = Vec::from(series.latest.clone());
                sorted.sort_by(f64::total_cmp);
                for share in [0.0, 0.5, 0.9, 0.99, 1.0] {
                    line(
                        "",
                        format!("quantile=\"{share}\","),
                        sorted[(share * (sorted.len() - 1) as f64).round() as usize],
                    );
                }
            }
        }
        line("_sum", String::new(), series.sum);
        line("_count", String::new(), series.count as f64);
    }

    /// Only Linux tells.
    fn add_process(&mut self) -> Option<()> {
        const TICKS_PER_SECOND: f64 = 100.0;
        let (stat, status) =
            (std::fs::read_to_string("/proc/self/stat").ok()?, std::fs::read_to_string("/proc/self/status").ok()?);
        let ticks: f64 = stat
            .rsplit(')')
            .next()?
            .split_whitespace()
            .skip(11)
            .take(2)
            .filter_map(|field| field.parse::<f64>().ok())
            .sum();
        self.line(("process_cpu_seconds_total", "counter"), "", "", ticks / TICKS_PER_SECOND);
        let kibibytes: f64 = status.split_once("VmRSS:")?.1.split_whitespace().next()?.parse().ok()?;
        self.gauge("process_resident_memory_bytes", &[], kibibytes * 1024.0);
        Some(())
    }

    /// With all that has been recorded.
    pub fn text(mut self) -> String {
        let version = concat!("joiner-", env!("CARGO_PKG_VERSION"));
        let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
        self.gauge(
            "karpenter_build_info",
            &[("version", version), ("goarch", architecture), ("commit", crate::COMMIT)],
            1.0,
        );
        self.add_process();
        for ((name, measure), family) in RECORDED.lock().unwrap_or_else(|poisoned| poisoned.into_inner()).iter() {
            family.iter().for_each(|(labels, series)| self.series(name, *measure, labels, series));
        }
        self.0.into_values().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn label_values_stay_text_and_buckets_add_up() {
        [0.25, 0.3, 99.0]
            .into_iter()
            .for_each(|value| record(Sample::new(Measure::Histogram, "t", &[("a", "\"\\\n")], value)));
        let text = Page::default().text();
        for line in
            [r#"t_bucket{a="\"\\\n",le="0.25"} 1"#, r#"le="0.5"} 2"#, r#"le="+Inf"} 3"#, r#"t_sum{a="\"\\\n"} 99.55"#]
        {
            assert!(text.contains(line), "{line} is not in {text}");
        }
    }
}
