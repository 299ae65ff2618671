//! Keeps the conditions of a launched claim that say whether its node is as it should be, and whether it may be
//! disrupted. The parent module writes the claim.

use std::time::Duration;

use joiner_api::{DisruptionReason, NodeClaim, Status};
use joiner_model::Resources;

use crate::outbox::Outbox;
use crate::outbox::queue::Task;
use crate::report::Report;
use crate::time::{seconds, whole_seconds};
use crate::view::View;
use crate::view::drift::Drift;

const CONSISTENT: &str = "ConsistentStateFound";
/// A node's last pod event is stored on its claim only if the stored one is this much older.
const POD_EVENT_RESOLUTION: Duration = seconds(10);

/// A node is inconsistent if it has under 90% of the predicted amount of some resource that its claim requests.
pub fn check_consistency(claim: &mut NodeClaim, view: View, out: &mut Outbox) {
    let Some(node) = view.cluster.node_of(claim).filter(|_| claim.is_initialized()) else { return };
    let expected = Resources::from(&claim.status.capacity);
    let requests = Resources::from(&claim.spec.resources.requests);
    let lacking = requests.iter().find(|(name, _)| (node.capacity.get(name) as f64) < 0.9 * expected.get(name) as f64);
    let Some((name, _)) = lacking else {
        return claim.status.conditions.set_true(&claim.metadata, view.now, CONSISTENT);
    };
    let amount = |of: &Resources| Resources::quantity(name, of.get(name));
    let message = format!("expected {} of {name}, but the node has {}", amount(&expected), amount(&node.capacity));
    claim.status.conditions.set(
        &claim.metadata,
        view.now,
        CONSISTENT,
        Status::False,
        "ConsistencyCheckFailed",
        &message,
    );
    let report = Report::error("failed consistency check").about_claim(claim).event("FailedConsistencyCheck");
    out.report_throttled(report.detail(message));
}

/// Sets `Consolidatable`, `Drifted` and `DisruptionReason`, each of which is there only while it is true.
pub fn mark_for_disruption(claim: &mut NodeClaim, view: View, out: &mut Outbox) {
    let marks = |claim: &NodeClaim| ["Consolidatable", "Drifted"].map(|kind| claim.status.conditions.is_true(kind));
    let before = marks(claim);
    if let Some(last) = view.in_flight.candidates.last_pod_event(&claim.status.node_name)
        && claim.status.last_pod_event_time.is_none_or(|stored| last >= stored + POD_EVENT_RESOLUTION)
    {
        claim.status.last_pod_event_time = Some(whole_seconds(last));
    }
    let is_quiet = view.quiet_from(claim).is_some_and(|from| !out.wait_until(from, Task::claim(claim)));
    let drift = view.drift(claim);
    let reboot = view.is_rebooting(claim).then_some(DisruptionReason::Unhealthy);
    let (meta, conditions) = (&claim.metadata, &mut claim.status.conditions);
    if is_quiet {
        conditions.set_true(meta, view.now, "Consolidatable");
    } else {
        conditions.remove("Consolidatable");
    }
    match drift {
        Drift::Drifted(reason) => conditions.set(meta, view.now, "Drifted", Status::True, reason, reason),
        Drift::InSync => conditions.remove("Drifted"),
        Drift::Undecided => {}
    }
    match view.in_flight.removals.of(&meta.name).map(|removal| removal.reason).or(reboot).map(DisruptionReason::as_str)
    {
        Some(reason) => conditions.set(meta, view.now, "DisruptionReason", Status::True, reason, reason),
        None => conditions.remove("DisruptionReason"),
    }
    if marks(claim) != before {
        out.cluster_changed(view);
    }
}
