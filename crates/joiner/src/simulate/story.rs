//! A simulation, for people.

use std::collections::BTreeMap;
use std::time::Duration;

use joiner_engine::{Level, Report};
use joiner_sim::{Figures, Moment, Outcome};

use super::timeline::Step;
use crate::output::{HOURS_PER_MONTH, counted, table};
use crate::report::{Page, Point, Tile};

/// Lines of one kind that come this close together are told as one.
const BURST: Duration = Duration::from_secs(45);
const ROWS: usize = 12;

fn clock(at: Duration) -> String {
    format!("{}:{:02}:{:02}", at.as_secs() / 3600, at.as_secs() / 60 % 60, at.as_secs() % 60)
}

fn field<'a>(report: &'a Report, name: &str) -> &'a str {
    report.fields.iter().find(|(key, _)| *key == name).map_or("", |(_, value)| value)
}

fn total(reports: &[&Report], name: &str) -> f64 {
    reports.iter().filter_map(|report| field(report, name).parse::<f64>().ok()).sum()
}

/// `None` for routine steps.
fn tell(reports: &[&Report]) -> Option<String> {
    let (first, count) = (reports[0], |name: &str, noun: &str| counted(total(reports, name) as usize, noun));
    Some(match first.message {
        "computed new nodeclaim(s) to fit pod(s)" => format!(
            "plans nodes for {}",
            counted(reports.iter().filter_map(|each| field(each, "pods").parse().ok()).max()?, "pending pod")
        ),
        "launched nodeclaim" => {
            let mut machines: BTreeMap<String, usize> = BTreeMap::new();
            reports.iter().for_each(|each| {
                *machines
                    .entry(format!("{} {}", field(each, "capacity-type"), field(each, "instance-type")))
                    .or_default() += 1
            });
            format!(
                "launches {}",
                machines.iter().map(|(machine, count)| format!("{count} {machine}")).collect::<Vec<_>>().join(", ")
            )
        }
        "disrupting node(s)" => {
            let (removed, saving) = (
                count("disrupted-node-count", &format!("{} node", field(first, "reason"))),
                total(reports, "saving-usd-per-hour"),
            );
            let action = if total(reports, "replacement-node-count") > 0.0 {
                format!("replaces {removed} with {}", count("replacement-node-count", "new node"))
            } else {
                format!("removes {removed}")
            };
            format!("{action}, moving {}; the bill changes by {:+.4} $/h", count("pod-count", "pod"), 0.0 - saving)
        }
        _ if first.level == Level::Error || !first.detail.is_empty() => {
            let subject =
                first.subject.as_ref().map_or(String::new(), |subject| format!(" ({} {})", subject.kind, subject.key));
            let more =
                if reports.len() > 1 { format!(", and {} more like it", reports.len() - 1) } else { String::new() };
            format!("{}{subject}{more}: {}", first.message, first.detail.chars().take(200).collect::<String>())
        }
        _ => return None,
    })
}

fn chronicle(outcome: &Outcome, steps: &[Step]) -> Vec<(Duration, String)> {
    let mut bursts: Vec<(Duration, Vec<&Report>)> = Vec::new();
    for (at, report) in &outcome.journal {
        let last_step = steps.iter().map(|step| step.at).rfind(|step| step <= at).unwrap_or_default();
        let recent = bursts.iter_mut().rev().take_while(|(began, _)| *at < *began + BURST && *began >= last_step);
        match recent.into_iter().find(|(_, reports)| {
            reports[0].message == report.message && field(reports[0], "reason") == field(report, "reason")
        }) {
            Some((_, reports)) => reports.push(report),
            None => bursts.push((*at, vec![report])),
        }
    }
    let mut lines: Vec<(Duration, String)> =
        steps.iter().map(|step| (step.at, format!("* {}", step.description))).collect();
    let mut told = std::collections::BTreeSet::new();
    // A lasting state is reported again and again; once is enough here.
    let is_news = |(_, reports): &&(Duration, Vec<&Report>)| {
        reports[0].detail.is_empty() || told.insert((reports[0].message, reports[0].detail.clone()))
    };
    lines
        .extend(bursts.iter().filter(is_news).filter_map(|(at, reports)| Some((*at, format!("  {}", tell(reports)?)))));
    lines.sort_by_key(|(at, _)| *at);
    lines
}

fn bill_over_time(figures: &Figures) -> String {
    let peak = figures.moments.iter().map(|moment| moment.usd_per_hour).fold(1e-9, f64::max);
    let rows =
        figures.moments.chunks(figures.moments.len().div_ceil(ROWS).max(1)).filter_map(<[_]>::last).map(|moment| {
            let counts = [moment.nodes, moment.running_pods, moment.pending_pods].map(|count| count.to_string());
            let bill = [
                format!("{:.2}", moment.usd_per_hour),
                "#".repeat((30.0 * moment.usd_per_hour / peak).round() as usize),
            ];
            [clock(Duration::from_secs(moment.seconds))].into_iter().chain(counts).chain(bill).collect()
        });
    table(&["TIME", "NODES", "RUNNING", "PENDING", "$/HOUR", ""], rows)
}

fn summary(figures: &Figures, duration: Duration) -> [String; 3] {
    let rate = figures.usd_total / duration.as_secs_f64() * 3600.0;
    [
        format!(
            "Bill: ${:.2} in all; on average ${rate:.2} an hour, or ${:.0} a month.",
            figures.usd_total,
            rate * HOURS_PER_MONTH
        ),
        format!(
            "Pods waited {:.0} s for a node at the median, and {:.0} s at most.",
            figures.median_wait_seconds, figures.longest_wait_seconds
        ),
        format!("{} launched, {} evicted.", counted(figures.launches, "instance"), counted(figures.evictions, "pod")),
    ]
}

pub fn render(outcome: &Outcome, steps: &[Step], duration: Duration) -> String {
    let lines: Vec<String> =
        chronicle(outcome, steps).iter().map(|(at, line)| format!("{}  {line}", clock(*at))).collect();
    [lines.join("\n"), bill_over_time(&outcome.figures), summary(&outcome.figures, duration).join("\n")].join("\n\n")
}

pub fn page(outcome: &Outcome, steps: &[Step], duration: Duration, note: &str) -> Page {
    let (moment, hosts) = &outcome.peak;
    let time = |seconds: u64| clock(Duration::from_secs(seconds));
    let point =
        |moment: &Moment| Point { label: time(moment.seconds), usd_per_hour: moment.usd_per_hour, nodes: moment.nodes };
    Page {
        title: "Simulation",
        summary: summary(&outcome.figures, duration).into(),
        points: outcome.figures.moments.iter().map(point).collect(),
        packing_title: format!("Nodes at {}, when the most pods ran", time(moment.seconds)),
        tiles: hosts.iter().map(Tile::of_host).collect(),
        decision_header: &["TIME", "WHAT HAPPENED"],
        decisions: chronicle(outcome, steps)
            .into_iter()
            .map(|(at, line)| vec![clock(at), line.trim_start().into()])
            .collect(),
        notes: vec![note.into()],
    }
}
