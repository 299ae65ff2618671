//! Makes the log lines, Events and metrics of commands, under Karpenter's names.

use std::collections::BTreeMap;

use joiner_api::{ConsolidationPolicy, DisruptionReason, NodeClaim};

use super::commands::{Blame, existing};
use crate::actions::protections::{report_invalid_protection, report_timed_protection};
use crate::blocker::Blocker;
use crate::objects::claims::is_draft;
use crate::objects::pods::garbled_protection;
use crate::outbox::Outbox;
use crate::protocol::Effect;
use crate::report::{Measure, Report, Sample, count, some_of};
use crate::state::in_flight::removals::{CommandId, Removal};
use crate::view::View;
use crate::view::candidates::Eligible;

fn consolidation_type(removal: &Removal) -> &'static str {
    match (removal.reason, removal.claims.len()) {
        (DisruptionReason::Drifted | DisruptionReason::Unhealthy, _) => "",
        (DisruptionReason::Empty, _) => "empty",
        (_, 1) => "single",
        _ => "multi",
    }
}

fn decision(removal: &Removal) -> &'static str {
    if removal.terminates_first {
        "terminate-first"
    } else if removal.replacements.is_empty() {
        "delete"
    } else {
        "replace"
    }
}

pub fn report_command(id: CommandId, removal: &Removal, nodes: &[Eligible], saving: f64, out: &mut Outbox) {
    let reason = removal.reason.as_str().to_lowercase();
    out.emit(
        Report::info("disrupting node(s)")
            .field("command", format!("{:x}", id.0))
            .field("reason", &reason)
            .field("decision", decision(removal))
            .field("disrupted-node-count", nodes.len())
            .field("replacement-node-count", removal.replacements.len())
            .field("pod-count", nodes.iter().map(|each| each.pods.len()).sum::<usize>())
            .field("disrupted-nodes", some_of(nodes.iter().map(|each| &each.node.metadata.name)))
            .field("replacement-nodes", some_of(&removal.replacements))
            .field("saving-usd-per-hour", format!("{saving:.4}")),
    );
    let labels =
        [("decision", decision(removal)), ("reason", &reason), ("consolidation_type", consolidation_type(removal))];
    count_decision(&labels, removal.pools.iter().map(String::as_str), out);
}

fn count_decision<'a>(labels: &[(&'static str, &str)], pools: impl Iterator<Item = &'a str>, out: &mut Outbox) {
    out.emit(count("karpenter_voluntary_disruption_decisions_total", labels));
    for pool in pools {
        let labels = [labels, &[("nodepool", pool)]].concat();
        out.emit(count("karpenter_voluntary_disruption_decisions_by_nodepool_total", &labels));
    }
}

pub fn report_reboot(node: &Eligible, out: &mut Outbox) {
    let report = Report::info("disrupting node(s)").field("reason", "unhealthy").field("decision", "reboot");
    out.emit(report.field("pod-count", node.pods.len()).field("disrupted-nodes", &node.node.metadata.name));
    let labels = [("decision", "reboot"), ("reason", "unhealthy"), ("consolidation_type", "")];
    count_decision(&labels, [node.claim.pool()].into_iter(), out);
}

pub fn count_terminate_first(node: &Eligible, view: View, out: &mut Outbox) {
    let is_at_limit = view.cluster.pool_of(&node.claim).is_some_and(|pool| view.is_at_node_limit(pool));
    let labels = [
        ("nodepool", node.claim.pool()),
        ("reason", &node.reason.as_str().to_lowercase()),
        ("terminate_first_reason", if is_at_limit { "static-at-limit" } else { "no-reserved-capacity" }),
    ];
    out.emit(count("karpenter_voluntary_disruption_terminate_first_decisions_total", &labels));
}

/// A move's score is its share of its pool's cost, over its share of the pool's disruption cost.
pub fn report_score(
    nodes: &[Eligible],
    saving: f64,
    usd_per_disruption_cost: &BTreeMap<String, f64>,
    view: View,
    out: &mut Outbox,
) {
    let Some(pool) = view.cluster.pool_of(&nodes[0].claim) else { return };
    let disruption: f64 = nodes.iter().map(|each| view.disruption_cost(each.pods.iter())).sum();
    let score =
        saving / disruption / usd_per_disruption_cost.get(&pool.metadata.name).map_or(1.0, |cost| cost.max(1e-9));
    let policy = pool.spec.disruption.consolidation_policy;
    let labels = [("decision", "approved"), ("nodepool", &pool.metadata.name), ("policy", policy.as_str())];
    out.emit(count("karpenter_consolidation_moves_total", &labels));
    out.emit(Effect::Record(Sample::new(Measure::Histogram, "karpenter_consolidation_score", &labels, score)));
    let mut announce =
        |event: &'static str, detail: String| {
            for each in nodes {
                out.emit(view.about_claim_and_node(
                    &each.claim,
                    Report::debug("consolidating node").event(event).detail(&detail),
                ));
            }
        };
    announce(
        "ConsolidationCandidate",
        format!("it is one of {} node(s) whose removal saves {saving:.4} USD an hour", nodes.len()),
    );
    if policy == ConsolidationPolicy::Balanced {
        announce("ConsolidationApproved", format!("the move scores {score:.2}, and needs 0.5"));
    }
}

pub fn report_starting_replacements(removal: &Removal, view: View, out: &mut Outbox) {
    for claim in
        existing(&removal.replacements, view.cluster).filter(|claim| !claim.is_initialized() && !is_draft(claim))
    {
        let report = Report::debug("waiting for a replacement").about_claim(claim);
        out.report_throttled(if claim.is_launched() {
            report.event("DisruptionWaitingReadiness").detail("no node is drained until it is initialized")
        } else {
            report.event("DisruptionLaunching").detail(format!("it replaces nodes that are {}", removal.reason))
        });
    }
}

pub fn count_abort(removal: &Removal, blame: Blame, out: &mut Outbox) {
    let kind = ("consolidation_type", consolidation_type(removal));
    match blame {
        Blame::FailedReplacement => {
            let labels = [kind, ("decision", decision(removal)), ("reason", &removal.reason.as_str().to_lowercase())];
            out.emit(count("karpenter_voluntary_disruption_queue_failures_total", &labels));
        }
        Blame::ChangedCluster => {
            for _ in &removal.claims {
                out.emit(count("karpenter_voluntary_disruption_failed_validations_total", &[kind]));
            }
        }
    }
}

/// Says why a node that would otherwise be up for disruption stays, and what is notable about its pods' protections.
pub fn report_assessment(claim: &NodeClaim, blocker: Option<&Blocker>, view: View, out: &mut Outbox) {
    if blocker.is_some_and(|blocker| !blocker.is_noteworthy()) {
        return;
    }
    for pod in
        view.cluster.pods_on(&claim.status.node_name).filter(|pod| pod.do_not_disrupt.is_some() && pod.is_active())
    {
        if let Some(value) = garbled_protection(pod) {
            report_invalid_protection(pod, value, out);
        }
        report_timed_protection(pod, view.now, out);
    }
    if let Some(blocker) = blocker {
        let report = Report::debug("disruption is blocked").event("DisruptionBlocked").detail(blocker);
        out.report_throttled(view.about_claim_and_node(claim, report));
    }
}
