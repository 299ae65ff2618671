//! Writes [`Savings`] as text, and as one page for a fleet.

use std::collections::BTreeSet;
use std::path::Path;

use super::Savings;
use super::estimate::{Estimate, MODEL_ERROR, REPLAYS, Range, Run};
use crate::output::{HOURS_PER_MONTH, Line, Tone, counted, paragraphs, roughly, table, warning_lines};
use crate::report::{self, Chart, each_in};

const HEADER: [&str; 7] =
    ["CLUSTER", "SEEN FOR", "REAL $/MONTH", "JOINER $/MONTH", "SAVING $/MONTH", "EVICTIONS", "PENDING PODS"];

pub fn method() -> String {
    format!(
        "Method: the real bill is that of the pools' instances in the snapshots, so it has all that the cluster's own controller recovered. \
        The same pods, with their scaling and rollouts, were replayed {REPLAYS} times through Joiner's engine in a simulator, at the same prices. \
        The range spans those replays and {:.0}% of Joiner's bill on each side. The real evictions are an estimate: the pods of the nodes that went.",
        100.0 * MODEL_ERROR
    )
}

fn dollars(amount: f64) -> String {
    format!("{}${:.0}", if amount <= -0.5 { "-" } else { "" }, amount.abs())
}

fn headline(savings: &Savings) -> String {
    let Some(Range { low, likely, high }) = savings.saving_usd_per_month else {
        return "These snapshots support no savings figure.".into();
    };
    let counted_in = || savings.clusters.iter().filter(|each| each.saving_usd_per_month.is_some());
    let bill: f64 = counted_in().map(|each| each.actual.usd_per_hour * HOURS_PER_MONTH).sum();
    let evictions = |run: fn(&Estimate) -> &Run| counted_in().filter_map(|each| run(each).evictions).sum::<usize>();
    let scope = match savings.clusters.len() {
        1 => String::new(),
        all => format!(" in {} of {all} clusters", counted_in().count()),
    };
    format!(
        "Joiner would save about {} a month{scope}, which is {:.0}% of {}; the range is {} to {}. Over the time seen it would have made {}, against about {}.",
        dollars(likely),
        100.0 * likely / bill.max(f64::MIN_POSITIVE),
        dollars(bill),
        dollars(low),
        dollars(high),
        counted(evictions(|each| &each.joiner), "eviction"),
        evictions(|each| &each.actual),
    )
}

fn row(estimate: &Estimate) -> Vec<String> {
    let Estimate { actual, joiner, .. } = estimate;
    let range = |Range { low, likely, high }| format!("{likely:.0} ({low:.0} to {high:.0})");
    vec![
        estimate.name.clone(),
        if estimate.span().is_zero() { "one moment".into() } else { roughly(estimate.span()) },
        format!("{:.0}", actual.usd_per_hour * HOURS_PER_MONTH),
        format!("{:.0}", joiner.usd_per_hour * HOURS_PER_MONTH),
        estimate.saving_usd_per_month.map_or("-".into(), range),
        actual.evictions.zip(joiner.evictions).map_or("-".into(), |(real, own)| format!("{real} real, {own} Joiner")),
        format!("{:.1} real, {:.1} Joiner", actual.mean_pending_pods, joiner.mean_pending_pods),
    ]
}

fn warnings(savings: &Savings) -> Vec<String> {
    let named =
        |each: &Estimate| each.warnings.iter().map(|warning| format!("{}: {warning}", each.name)).collect::<Vec<_>>();
    savings.clusters.iter().flat_map(named).collect()
}

fn notes(savings: &Savings) -> Vec<String> {
    let prices: BTreeSet<String> = savings.clusters.iter().map(|each| each.prices.note(true)).collect();
    [savings.method.clone()].into_iter().chain(prices).collect()
}

pub fn render(savings: &Savings) -> Vec<Line> {
    paragraphs([
        [Line::new(Tone::Heading, headline(savings))].into_iter().chain(warning_lines(&warnings(savings))).collect(),
        table(&HEADER, savings.clusters.iter().map(row)),
        notes(savings).into_iter().map(Line::plain).collect(),
    ])
}

fn chart(estimate: &Estimate) -> String {
    let label = |at: &joiner_api::Time| at.to_string().get(5..16).unwrap_or_default().replace('T', " ");
    let labels: Vec<String> = estimate.snapshots.iter().map(label).collect();
    let title = format!("{}: dollars an hour, real (area) and Joiner (line)", estimate.name);
    let (area, line) = (estimate.actual.bills.clone(), estimate.joiner.bills.clone());
    Chart { title: &title, labels: labels.iter().map(String::as_str).collect(), area, line }.html()
}

pub fn write_page(savings: &Savings, path: &Path) -> anyhow::Result<()> {
    let rows: Vec<Vec<String>> = savings.clusters.iter().map(row).collect();
    let charts: String = savings.clusters.iter().filter(|each| !each.span().is_zero()).map(chart).collect();
    let body = format!(
        "{}\n{}\n<div class=\"charts\">{charts}</div>",
        each_in("h2", &[headline(savings)]),
        report::table(&HEADER, &rows)
    );
    report::write_page(path, "Savings", &warnings(savings), &body, &notes(savings))
}
