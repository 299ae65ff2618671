//! Takes back the claims with which Joiner itself has exceeded a limit or a cap. `view::overshoot` says which those
//! are.

use std::collections::{BTreeMap, BTreeSet};

use std::time::Duration;

use joiner_api::{DisruptionReason, NodeClaim, Time};
use joiner_model::Key;

use crate::actions::claims::delete_claim;
use crate::objects::claims::is_draft;
use crate::objects::nodes::has_do_not_disrupt;
use crate::outbox::Outbox;
use crate::report::Report;
use crate::time::seconds;
use crate::view::View;
use crate::view::overshoot::ExcessClaim;

/// A claim that has pods waits this long, since ordinary disruption may yet remove the node that it was to replace.
const GRACE: Duration = seconds(45);

#[derive(Default)]
pub struct Overshoot {
    /// Since when each claim has been excess.
    since: BTreeMap<Key, Time>,
}

impl Overshoot {
    /// Returns the claims that it has asked to be deleted.
    pub fn remove_excess(&mut self, view: View, out: &mut Outbox) -> BTreeSet<Key> {
        let mut deleted = BTreeSet::new();
        let before = std::mem::take(&mut self.since);
        let mut has_evicted = false;
        for ExcessClaim { claim, limit } in view.excess_claims(|claim| view.is_staying(claim)) {
            let key = Key::from(&claim.metadata);
            let since = before.get(&key).copied().unwrap_or(view.now);
            self.since.insert(key.clone(), since);
            if is_draft(&claim) || view.in_flight.removals.is_replacement(&key) || view.doubt_about(&claim).is_some() {
                continue;
            }
            let detail = format!("it takes its NodePool or the cluster over the limit on {limit}");
            let is_in_use = is_in_use(&claim, view);
            // One node with pods goes in each round, so that the budgets see it before the next.
            if is_in_use && (has_evicted || view.now < since + GRACE || !may_evict(&claim, view)) {
                out.next_round_by(view.now + GRACE / 3);
                let report = Report::info("nodeclaim is over a limit").about_claim(&claim).event("OverLimit");
                out.report_throttled(report.detail(format!("{detail}, and goes once its pods may be evicted")));
                continue;
            }
            has_evicted |= is_in_use;
            out.next_round_by(view.now + GRACE / 3);
            let report = Report::info("deleting nodeclaim over a limit").event("OverLimit").detail(detail);
            delete_claim(&claim, "over_limit", report, view, out);
            deleted.insert(key);
        }
        deleted
    }
}

/// Whether the claim has pods, is protected, or is where the pods of a node that is leaving are to go.
fn is_in_use(claim: &NodeClaim, view: View) -> bool {
    view.cluster.node_of(claim).is_some_and(|node| has_do_not_disrupt(node))
        || view.cluster.has_workload_on(&claim.status.node_name)
        || view.assigned_pods(&(&claim.metadata).into()).any(|pod| pod.node.is_some())
}

/// The same budgets and protections hold as for any other disruption.
fn may_evict(claim: &NodeClaim, view: View) -> bool {
    let (Some(pool), Some(_)) = (view.cluster.pool_of(claim), view.cluster.node_of(claim)) else { return false };
    // A deletion that is being repeated has its place in the budgets already.
    let has_budget = view.in_flight.removals.is_taken_back(&claim.metadata.name)
        || view
            .available_disruptions(pool)
            .iter()
            .any(|(reason, nodes)| *reason != DisruptionReason::Empty && *nodes > 0);
    has_budget
        && !view.is_paused()
        && !view.is_shifted(claim)
        && !view.in_flight.removals.is_busy_with(claim.pool())
        && !view.is_kept_by_user(claim)
}
