//! A plan, for people.

use joiner_model::CapacityType;

use super::forecast::{Bill, Forecast, Node};
use crate::output::{HOURS_PER_MONTH, counted, some_of, table};

/// Of the nodes that stay, so many are listed unless the output is wide.
const KEPT_SHOWN: usize = 10;

fn requested_share(node: &Node, resource: &str) -> String {
    let amount = |of: &joiner_api::Quantities| of.get(resource).map_or(0.0, |quantity| quantity.milli() as f64);
    format!("{:.0}%", 100.0 * amount(&node.requests) / amount(&node.allocatable).max(1.0))
}

fn row(node: &Node) -> Vec<String> {
    let machine = &node.machine;
    let names =
        [&node.node_pool, &machine.instance_type, &machine.zone, machine.capacity_type.label()].map(String::from);
    let figures = [
        node.pods.len().to_string(),
        requested_share(node, "cpu"),
        requested_share(node, "memory"),
        format!("{:.4}", node.usd_per_hour),
    ];
    names.into_iter().chain(figures).chain([(node.instance_types.len() - 1).to_string(), some_of(&node.pods)]).collect()
}

fn bill(report: &Forecast) -> String {
    let pods = counted(report.nodes.iter().map(|node| node.pods.len()).sum(), "pod");
    let excess = (100.0 * (report.usd_per_hour / report.lower_bound_usd_per_hour - 1.0) - 1e-3).max(0.0);
    let mut text = format!(
        "{} for {pods}: ${:.4} an hour, ${:.2} a month.\n",
        counted(report.nodes.len(), "new node"),
        report.usd_per_hour,
        report.usd_per_month
    );
    text += &format!("That is at most {:.1}% above the best possible.", (excess * 10.0).ceil() / 10.0);
    let worst: f64 = report.nodes.iter().map(|node| node.max_usd_per_hour).sum();
    if worst > report.usd_per_hour * 1.005 {
        text += &format!(" If EC2 picked every dearest fallback: ${worst:.4} an hour.");
    }
    text
}

/// The rows of the diff.
pub fn changes(report: &Forecast) -> Vec<Vec<String>> {
    let added = |node: &Node, why: &str| {
        let (machine, price) = (node.machine.to_string(), format!("{:+.4}", node.usd_per_hour));
        ["+", "(new)", &node.node_pool, &machine, &node.pods.len().to_string(), &price, why].map(String::from).to_vec()
    };
    let existing = |sign: &str, name: &str, why: &str| {
        let node = report.existing.get(name)?;
        let price = node.usd_per_hour.filter(|_| sign == "-").map_or(String::new(), |price| format!("{:+.4}", -price));
        Some(
            [sign, name, &node.node_pool, &node.machine_text(), &node.pods.to_string(), &price, why]
                .map(String::from)
                .to_vec(),
        )
    };
    let mut rows: Vec<Vec<String>> = report
        .nodes
        .iter()
        .map(|node| added(node, if node.pods.is_empty() { "for its pool's replicas" } else { "for pending pods" }))
        .collect();
    let mut drifted = report.drifted.clone();
    for (number, step) in (1..).zip(report.consolidation.iter().flat_map(|each| &each.moves)) {
        for name in &step.removes {
            let usual = if step.is_surplus {
                "above its pool's replicas"
            } else if step.evictions == 0 {
                "empty"
            } else {
                "underutilized"
            };
            let why = drifted.remove(name).map_or(usual.into(), |reason| format!("drifted ({reason})"));
            rows.extend(existing("-", name, &format!("move {number}: {why}")));
        }
        rows.extend(step.launches.iter().map(|node| added(node, &format!("move {number}: replacement"))));
    }
    rows.extend(
        drifted
            .iter()
            .filter_map(|(name, reason)| existing("~", name, &format!("drifted ({reason}), and not replaced yet"))),
    );
    rows
}

pub const CHANGE_HEADER: [&str; 7] = ["", "NODE", "NODEPOOL", "MACHINE", "PODS", "$/HOUR", "WHY"];

pub fn comparison(report: &Forecast) -> Vec<String> {
    let (before, after) = (report.before, report.after);
    let state = |bill: Bill| format!("${:.4} an hour for {}", bill.usd_per_hour, counted(bill.nodes, "node"));
    let evictions = report.consolidation.iter().flat_map(|each| &each.moves).map(|each| each.evictions).sum();
    let monthly = (after.usd_per_hour - before.usd_per_hour) * HOURS_PER_MONTH;
    let sign = if monthly < 0.0 { '-' } else { '+' };
    let change = format!("{sign}${:.2} a month, with {}", monthly.abs(), counted(evictions, "eviction"));
    let baseline = report.without_changes.map(|bill| match report.has_effect {
        true => format!("Without the changes it would come to {}.", state(bill)),
        false => "The changes make no difference to this.".into(),
    });
    [format!("Bill: {} now, and {} after: {change}.", state(before), state(after))]
        .into_iter()
        .chain(baseline)
        .collect()
}

pub fn refusals(report: &Forecast) -> impl Iterator<Item = String> {
    report.unplaced.iter().map(|group| {
        format!("Cannot place {}:\n  {}", some_of(&group.pods), group.reason.replace("; NodePool", "\n  NodePool"))
    })
}

pub fn footnotes(report: &Forecast) -> Vec<String> {
    let replacements = report.consolidation.iter().flat_map(|each| &each.moves).flat_map(|each| &each.launches);
    let planned = report.nodes.iter().chain(replacements).map(|node| &node.machine);
    let mut machines = planned.chain(report.existing.values().filter_map(|node| node.machine.as_ref()));
    [&report.notes[..], &[report.prices.note(machines.any(|machine| machine.capacity_type == CapacityType::Spot))]]
        .concat()
}

pub fn render(report: &Forecast, is_wide: bool) -> String {
    const HEADER: [&str; 10] =
        ["NODEPOOL", "TYPE", "ZONE", "CAPACITY", "PODS", "CPU", "MEMORY", "$/HOUR", "FALLBACK TYPES", "FOR"];
    let mut parts = Vec::new();
    if let Some(consolidation) = &report.consolidation {
        let rows = changes(report);
        parts.push(if rows.is_empty() {
            "No node would be launched or removed.".into()
        } else {
            table(&CHANGE_HEADER, rows)
        });
        parts.push(comparison(report).join("\n"));
        let shown = consolidation
            .kept
            .iter()
            .filter(|kept| is_wide || !["NoSaving", "Unmanaged"].contains(&kept.code.as_str()));
        let mut lines: Vec<String> = shown.map(|kept| format!("{} stays: {}", kept.node, kept.reason)).collect();
        if !is_wide && lines.len() > KEPT_SHOWN {
            let more = lines.split_off(KEPT_SHOWN).len();
            lines.push(format!("Something holds {more} more; -o wide lists all."));
        }
        parts.extend((!lines.is_empty()).then(|| lines.join("\n")));
    } else if report.nodes.is_empty() {
        parts.push("No new node would be launched.".to_owned());
    } else {
        parts.extend([
            table(&HEADER[..HEADER.len() - usize::from(!is_wide)], report.nodes.iter().map(row)),
            bill(report),
        ]);
    }
    parts.extend((report.pods_on_existing_nodes > 0).then(|| {
        format!(
            "{} nodes have room for {}.",
            if report.consolidation.is_some() { "Existing" } else { "The static" },
            counted(report.pods_on_existing_nodes, "pod")
        )
    }));
    parts.extend(refusals(report));
    parts.push(footnotes(report).join("\n"));
    parts.join("\n\n")
}
