//! A status, for people.

use joiner_api::Quantities;
use joiner_model::{CapacityType, Resources};

use super::{NodeRow, PoolRow, Status};
use crate::output::{HOURS_PER_MONTH, amount, counted, some_of, table};

const BAR: usize = 10;
const MAX_CLAIMS: usize = 5;

fn amount_of(all: &Quantities, resource: &str) -> i64 {
    all.get(resource).map_or(0, |quantity| Resources::amount(resource, *quantity))
}

/// The share of the nodes' room that is requested.
pub fn fullness<'a>(nodes: impl IntoIterator<Item = &'a NodeRow>, resource: &str) -> f64 {
    let add = |(used, room): (f64, f64), row: &NodeRow| {
        (used + amount_of(&row.requests, resource) as f64, room + amount_of(&row.allocatable, resource) as f64)
    };
    let (used, room) = nodes.into_iter().fold((0.0, 0.0), add);
    used / room.max(1.0)
}

fn bar(share: f64) -> String {
    let filled = ((share * BAR as f64).round() as usize).min(BAR);
    format!("{}{} {:>3.0}%", "█".repeat(filled), "░".repeat(BAR - filled), 100.0 * share)
}

fn age(seconds: u64) -> String {
    let unit = [(86_400, 'd'), (3600, 'h'), (60, 'm')].into_iter().find(|(length, _)| seconds >= 2 * length);
    unit.map_or(format!("{seconds}s"), |(length, letter)| format!("{}{letter}", seconds / length))
}

/// CPU, memory and whatever else has a limit.
pub fn against_limits(usage: &Quantities, limits: &Quantities) -> String {
    let others = limits.keys().map(String::as_str).filter(|name| !["cpu", "memory"].contains(name));
    let part = |name: &str| {
        let limit = limits.get(name).map_or(String::new(), |_| format!("/{}", amount(name, amount_of(limits, name))));
        format!("{name} {}{limit}", amount(name, amount_of(usage, name)))
    };
    ["cpu", "memory"].into_iter().chain(others).map(part).collect::<Vec<_>>().join(", ")
}

fn pool_notes(pool: &PoolRow) -> impl Iterator<Item = String> {
    let rollout = (pool.drifted > 0)
        .then(|| format!("{} of {} drifted, {} leaving now", pool.drifted, counted(pool.nodes, "node"), pool.leaving));
    let notes = [
        ("launches nothing", pool.problem.clone()),
        ("disrupts nothing", pool.disruption_problem.clone()),
        ("has exclusions", pool.exclusions.clone()),
        ("is rolling", rollout),
    ];
    notes.into_iter().filter_map(|(verb, note)| Some(format!("~ NodePool {} {verb}: {}", pool.name, note?)))
}

/// All but the nodes.
pub fn overview(status: &Status) -> String {
    let (nodes, hourly) = (&status.nodes, status.usd_per_hour);
    let unpriced = nodes.iter().filter(|row| row.usd_per_hour.is_none()).count();
    let caveat = if unpriced > 0 {
        format!(", not counting {} with no known price", counted(unpriced, "node"))
    } else {
        String::new()
    };
    let pods = counted(nodes.iter().map(|row| row.pods).sum(), "pod");
    let head = format!(
        "Bill: ${hourly:.4} an hour, ${:.2} a month{caveat}.\n{} and {pods}; requested CPU {}, memory {}",
        hourly * HOURS_PER_MONTH,
        counted(nodes.len(), "node"),
        bar(fullness(nodes, "cpu")),
        bar(fullness(nodes, "memory"))
    );
    let pool = |pool: &PoolRow| {
        vec![
            pool.name.clone(),
            pool.nodes.to_string(),
            format!("{:.4}", pool.usd_per_hour),
            against_limits(&pool.usage, &pool.limits),
        ]
    };
    let pools = match status.pools.is_empty() {
        true => "There is no NodePool.".into(),
        false => table(&["NODEPOOL", "NODES", "$/HOUR", "CAPACITY/LIMIT"], status.pools.iter().map(pool)),
    };
    let mut notes: Vec<String> = status.pools.iter().flat_map(pool_notes).collect();
    notes
        .extend(status.starting.iter().take(MAX_CLAIMS).map(|(name, wait)| format!("+ NodeClaim {name} waits {wait}")));
    notes.extend(
        (status.starting.len() > MAX_CLAIMS).then(|| format!("+ and {} more", status.starting.len() - MAX_CLAIMS)),
    );
    let waiting = |group: &super::Unplaced| {
        format!("{} pending ({}):\n  {}", counted(group.pods.len(), "pod"), some_of(&group.pods), group.reason)
    };
    let pending: Vec<String> = status.pending.iter().map(waiting).collect();
    [head, pools, notes.join("\n"), pending.join("\n")]
        .into_iter()
        .filter(|part| !part.is_empty())
        .collect::<Vec<_>>()
        .join("\n\n")
}

pub fn nodes(rows: &[NodeRow], is_wide: bool) -> String {
    const HEADER: [&str; 13] = [
        "NODE",
        "NODEPOOL",
        "TYPE",
        "ZONE",
        "CAPACITY",
        "$/HOUR",
        "PODS",
        "CPU",
        "MEMORY",
        "STATE",
        "AGE",
        "NODECLAIM",
        "DRIFT",
    ];
    let cells = |row: &NodeRow| {
        let machine = row.machine.as_ref();
        let cells = [
            Some(row.name.clone()),
            Some(row.node_pool.clone()).filter(|name| !name.is_empty()),
            machine.map(|machine| machine.instance_type.clone()),
            machine.map(|machine| machine.zone.clone()),
            machine.map(|machine| machine.capacity_type.label().into()),
            row.usd_per_hour.map(|price| format!("{price:.4}")),
            Some(row.pods.to_string()),
            Some(bar(fullness([row], "cpu"))),
            Some(bar(fullness([row], "memory"))),
            Some(row.state.into()),
            row.age_seconds.map(age),
            row.node_claim.clone(),
            row.drift.clone(),
        ];
        cells.map(|cell| cell.unwrap_or("-".into())).to_vec()
    };
    table(&HEADER[..if is_wide { HEADER.len() } else { HEADER.len() - 2 }], rows.iter().map(cells))
}

pub fn price_note(status: &Status) -> String {
    status.prices.note(
        status
            .nodes
            .iter()
            .filter_map(|row| row.machine.as_ref())
            .any(|machine| machine.capacity_type == CapacityType::Spot),
    )
}

pub fn render(status: &Status, is_wide: bool) -> String {
    let table = (!status.nodes.is_empty()).then(|| nodes(&status.nodes, is_wide));
    [overview(status)].into_iter().chain(table).chain([price_note(status)]).collect::<Vec<_>>().join("\n\n")
}
