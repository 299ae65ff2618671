//! Explains why a node is still there, and what a NodeClaim waits for. The verdicts come from the engine's `Preview`.

use std::collections::BTreeMap;

use joiner_api::{NodeClaim, keys, parse_duration};
use joiner_engine::{Blocker, NodeVerdict, Preview, names};
use joiner_model::Node;

use super::Explanation;
use super::sentence;
use crate::activity::Activity;
use crate::output::{HOURS_PER_MONTH, Line, Tone, counted, some_of};
use crate::plan::Move;
use crate::status::{NodeRow, awaited};

fn advice(blocker: &Blocker, node: &str, pool: &str) -> Option<String> {
    // These lines get pasted into shells, and a name from a file can hold anything.
    let is_plain = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || "-./".contains(c));
    Some(match blocker {
        Blocker::NodeProtected if is_plain(node) => format!("kubectl annotate node {node} {}-", keys::DO_NOT_DISRUPT),
        Blocker::PodProtected { pod, .. } if is_plain(&pod.to_string()) => {
            format!("kubectl annotate pod -n {} {} {}-", pod.namespace(), pod.name(), keys::DO_NOT_DISRUPT)
        }
        Blocker::Paused => format!("kubectl label namespace kube-system {}-", names::PAUSED),
        Blocker::DisruptionBudget { is_for_good: true, .. } => "let that budget allow one pod to be unavailable".into(),
        Blocker::DisruptionBudget { .. } => "get more of the pods under that budget Ready, or add a replica".into(),
        Blocker::TwoDisruptionBudgets { .. } => "narrow the selector of one of them".into(),
        Blocker::NotEmpty { .. } => "set consolidationPolicy to WhenEmptyOrUnderutilized".into(),
        Blocker::RolloutHalted(_) => {
            format!("revert the change, or resume with {}", crate::rollouts::resume_command(pool)?)
        }
        Blocker::NoPrice => "pass the region's own catalogue with --catalog".into(),
        _ => return None,
    })
}

fn planned_moves(step: &Move, node: &str) -> [String; 2] {
    let others: Vec<String> = step.removes.iter().filter(|name| *name != node).cloned().collect();
    let company = if others.is_empty() { String::new() } else { format!(", together with {},", some_of(&others)) };
    let mut counts: BTreeMap<String, usize> = BTreeMap::new();
    for node in &step.launches {
        *counts.entry(node.machine.to_string()).or_default() += 1;
    }
    let with_count = |(machine, count): (String, usize)| if count > 1 { format!("{count} {machine}") } else { machine };
    let machines: Vec<String> = counts.into_iter().map(with_count).collect();
    let action = if machines.is_empty() {
        "removed, with no replacement".into()
    } else {
        format!("replaced by {}", some_of(&machines))
    };
    let verb = if step.saves_usd_per_hour < 0.0 { "costs" } else { "saves" };
    let hourly = step.saves_usd_per_hour.abs();
    [
        format!("It would{company} be {action}."),
        format!(
            "That {verb} ${hourly:.4} an hour, ${:.2} a month, and takes {}.",
            hourly * HOURS_PER_MONTH,
            counted(step.evictions, "eviction")
        ),
    ]
}

/// What the controller has decided from pods' coming and going, which a preview cannot work out again.
fn history(preview: &Preview, node: &Node) -> Vec<String> {
    let mut found = Vec::new();
    let annotation = preview.cluster().claim_of(node).and_then(|claim| claim.metadata.annotation(names::EXPECTED_PODS));
    if let Some(count) = annotation.and_then(|text| text.parse().ok()) {
        found.push(format!(
            "It was launched with room for {}, because pods like its own kept arriving.",
            counted(count, "more pod")
        ));
    }
    if preview.cluster().claim_of(node).is_some_and(|claim| preview.is_suspect(claim)) {
        found.push("Pods that failed on it have halted a rollout, so new pods go to other nodes if they can.".into());
    } else if node.taints.iter().any(|taint| taint.key == names::DUE_TAINT) {
        found.push("Its pool can do without it, so new pods go to other nodes if they can.".into());
    }
    found
}

pub fn explain(preview: &mut Preview, activity: &Activity, node: &Node) -> Explanation {
    let name = &node.metadata.name;
    let row = NodeRow::new(preview, node);
    let price = row.usd_per_hour.map_or(String::new(), |price| format!(", ${price:.4} an hour"));
    let pods = counted(row.pods, "pod");
    let mut lines = vec![Line::plain(format!("Node {name} ({}{price}) runs {pods}.", row.machine_text()))];
    if let Some(reason) = &row.drift {
        lines.push(Line::plain(format!("It has drifted: {reason}.")));
    }
    if let Some(repair) = preview.repair(node) {
        lines.push(Line::plain(format!("Repair: {repair}.")));
    }
    lines.extend(history(preview, node).into_iter().map(Line::plain));
    // Pending pods take their room first.
    let snapshot = preview.snapshot();
    preview.carry_out(&snapshot, &joiner_solver::solve(&snapshot, preview.options()));
    let disruption_preview = preview.disruption_preview();
    let is_static =
        preview.cluster().pools().get(row.node_pool.as_str()).is_some_and(|pool| pool.spec.replicas.is_some());
    let (code, blocker) = match &disruption_preview.verdicts[name] {
        NodeVerdict::Stays(blocker) => {
            lines.push(Line::new(Tone::Bad, sentence(format!("Held: {blocker}"))));
            (blocker.code(), Some(blocker))
        }
        NodeVerdict::Goes { reason, step, delay } => {
            match step {
                Some(step) => {
                    let step = Move::new(preview, &disruption_preview, &disruption_preview.moves[*step]);
                    lines.extend(planned_moves(&step, name).map(Line::plain));
                }
                None if is_static => {
                    lines.push(Line::plain("It would be replaced by one new node of its static pool."))
                }
                None => lines.push(Line::plain("It would go once other nodes have been moved.")),
            }
            if let Some(delay) = delay {
                lines.push(Line::new(Tone::Pending, format!("Waits: {delay}.")));
            }
            (delay.as_ref().map_or(reason.as_str(), Blocker::code), delay.as_ref())
        }
    };
    let claim = preview.cluster().claim_of(node);
    if let Some(wait) = claim.and_then(|claim| awaited(claim)) {
        lines.push(Line::new(Tone::Pending, format!("Waits: {wait}.")));
    }
    if let Some(fix) = blocker.and_then(|blocker| advice(blocker, name, &row.node_pool)) {
        lines.push(Line::new(Tone::Good, format!("Fix: {fix}")));
    }
    let mut blockers: Vec<&Blocker> = blocker.into_iter().collect();
    let all = if claim.is_some_and(|claim| claim.metadata.is_deleting()) { Vec::new() } else { preview.blockers(node) };
    for other in all.iter().filter(|other| Some(*other) != blocker) {
        lines.push(Line::new(Tone::Bad, sentence(format!("Also held: {other}"))));
        lines.extend(advice(other, name, &row.node_pool).map(|fix| Line::new(Tone::Good, format!("Fix: {fix}"))));
        blockers.push(other);
    }
    lines.extend(activity.warnings_about("Node", &name.as_str().into()).into_iter().take(2).map(Line::plain));
    let expiry = claim.filter(|claim| !claim.metadata.is_deleting());
    let expiry = expiry.and_then(|claim| {
        Some(claim.metadata.creation_timestamp? + parse_duration(claim.spec.expire_after.as_deref()?)?)
    });
    if let Some(at) = expiry {
        lines.push(Line::plain(format!("It expires at {at}, and its drain then starts whatever the budgets say.")));
    }
    Explanation { blockers: blockers.into_iter().map(Blocker::code).collect(), ..Explanation::new(code, lines) }
}

pub fn explain_claim(preview: &mut Preview, activity: &Activity, claim: &NodeClaim) -> Explanation {
    let name = &claim.metadata.name;
    let Some(node) = preview.cluster().node_of(claim).cloned() else {
        let code = if claim.metadata.is_deleting() { "Leaving" } else { "Starting" };
        let state = awaited(claim).unwrap_or("to be deleted, since its node is gone".into());
        let age = preview.now().since(claim.metadata.created()).as_secs();
        let age = joiner_api::format_duration(std::time::Duration::from_secs(age));
        let mut lines = vec![
            Line::plain(format!("NodeClaim {name} is {age} old, and has no node.")),
            Line::new(Tone::Pending, format!("Waits: {state}.")),
        ];
        lines.extend(activity.warnings_about("NodeClaim", &name.as_str().into()).into_iter().map(Line::plain));
        return Explanation::new(code, lines);
    };
    let mut answer = explain(preview, activity, &node);
    answer.lines.insert(0, Line::plain(format!("NodeClaim {name} has the node {}.", node.metadata.name)));
    answer
}
