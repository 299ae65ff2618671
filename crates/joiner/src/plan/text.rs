//! A plan, for people.

use joiner_model::Market;

use super::savings::Savings;
use super::{Node, Report};
use crate::output::{HOURS_PER_MONTH, counted, table};

fn fullness(node: &Node, resource: &str) -> String {
    let amount = |of: &joiner_api::Quantities| of.get(resource).map_or(0.0, |quantity| quantity.milli() as f64);
    format!("{:.0}%", 100.0 * amount(&node.requests) / amount(&node.allocatable).max(1.0))
}

fn row(node: &Node) -> Vec<String> {
    let machine = &node.machine;
    let names = [&node.node_pool, &machine.instance_type, &machine.zone, machine.market.label()].map(String::from);
    let figures = [
        node.pods.len().to_string(),
        fullness(node, "cpu"),
        fullness(node, "memory"),
        format!("{:.4}", node.usd_per_hour),
    ];
    names.into_iter().chain(figures).chain([(node.instance_types.len() - 1).to_string()]).collect()
}

fn bill(report: &Report) -> String {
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

fn consolidation(savings: &Savings) -> String {
    let total: f64 = savings.moves.iter().map(|each| each.saves_usd_per_hour).sum();
    let mut lines = vec![match savings.moves.len() {
        0 => "Consolidation finds no saving on the existing nodes.".to_owned(),
        _ => format!("Consolidation would save ${total:.4} an hour, ${:.2} a month:", total * HOURS_PER_MONTH),
    }];
    for each in &savings.moves {
        let types: Vec<&str> = each.launches.iter().map(|node| node.machine.instance_type.as_str()).collect();
        let action = if types.is_empty() {
            format!("remove {}", each.removes.join(", "))
        } else {
            format!("replace {} with {}", each.removes.join(", "), types.join(", "))
        };
        lines.push(format!(
            "  {action}: ${:.4} an hour, {}",
            each.saves_usd_per_hour,
            counted(each.evictions, "eviction")
        ));
    }
    lines.extend(savings.kept.iter().map(|(node, reason)| format!("  {node} stays: {reason}")));
    lines.join("\n")
}

pub fn render(report: &Report) -> String {
    let mut parts = Vec::new();
    if report.nodes.is_empty() {
        parts.push("No new node would be launched.".to_owned());
    } else {
        parts.push(table(
            &["NODEPOOL", "TYPE", "ZONE", "CAPACITY", "PODS", "CPU", "MEMORY", "$/HOUR", "FALLBACK TYPES"],
            report.nodes.iter().map(row),
        ));
        parts.push(bill(report));
    }
    parts.extend(
        (report.pods_on_existing_nodes > 0)
            .then(|| format!("Existing nodes have room for {}.", counted(report.pods_on_existing_nodes, "pod"))),
    );
    for group in &report.unplaced {
        let more = if group.pods.len() > 3 { format!(" and {} more", group.pods.len() - 3) } else { String::new() };
        parts.push(format!(
            "Cannot place {}{more}:\n  {}",
            group.pods[..group.pods.len().min(3)].join(", "),
            group.reason.replace("; NodePool", "\n  NodePool")
        ));
    }
    parts.extend(report.consolidation.as_ref().map(consolidation));
    let uses_spot =
        report.consolidation.is_some() || report.nodes.iter().any(|node| node.machine.market == Market::Spot);
    parts.push([&report.notes[..], &[report.prices.note(uses_spot)]].concat().join("\n"));
    parts.join("\n\n")
}
