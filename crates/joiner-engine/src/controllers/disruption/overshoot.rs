//! Takes back the claims with which Joiner itself has exceeded a limit or a cap. `view::overshoot` says which those
//! are.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use joiner_api::{DisruptionReason, NodeClaim, Time};
use joiner_model::{Key, Kind};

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
/// It waits this long for its pool's commands to end. One whose replacement never starts can take a quarter of an hour.
const WAIT_FOR_COMMANDS: Duration = seconds(90);

#[derive(Default)]
pub struct Overshoot {
    /// Since when each claim has been excess. Twins may take turns at that, so it is kept until none is.
    since: BTreeMap<Key, Time>,
    /// The claims with pods whose deletion has been asked for. They have their place in the budgets already.
    evicting: BTreeSet<Key>,
}

impl Overshoot {
    /// Returns the claims whose deletion it has asked for, now or in a request that is still under way.
    pub fn remove_excess(&mut self, view: View, out: &mut Outbox) -> BTreeSet<Key> {
        let excess = view.excess_claims(|claim| view.is_staying(claim));
        let is_staying = |key: &Key| view.cluster.claims().get(key).is_some_and(|claim| view.is_staying(claim));
        self.since.retain(|key, _| !excess.is_empty() && is_staying(key));
        let asked = view.in_flight.removals.taken_back().iter();
        let mut taken_back: BTreeSet<Key> =
            asked.filter(|key| is_staying(key) && out.is_writing(Kind::NodeClaim, key)).cloned().collect();
        let mut has_evicted = false;
        for ExcessClaim { claim, limit } in excess {
            let key = Key::from(&claim.metadata);
            let since = *self.since.entry(key.clone()).or_insert(view.now);
            if is_draft(&claim) || view.in_flight.removals.is_replacement(&key) || view.doubt_about(&claim).is_some() {
                continue;
            }
            out.next_round_by(view.now + GRACE / 3);
            let detail = format!("it takes its NodePool or the cluster over the limit on {limit}");
            if is_in_use(&claim, view) {
                // One node with pods goes in each round, so that the budgets see it before the next.
                let wait = if view.in_flight.removals.is_busy_with(claim.pool()) { WAIT_FOR_COMMANDS } else { GRACE };
                let has_its_turn = self.evicting.contains(&key)
                    || !has_evicted && view.now >= since + wait && has_budget(&claim, view);
                if !has_its_turn || view.is_paused() || view.is_shifted(&claim) || view.is_kept_by_user(&claim) {
                    let report = Report::info("nodeclaim is over a limit").about_claim(&claim).event("OverLimit");
                    out.report_throttled(report.detail(format!("{detail}, and goes once its pods may be evicted")));
                    continue;
                }
                has_evicted |= self.evicting.insert(key.clone());
            }
            let report = Report::info("deleting nodeclaim over a limit").event("OverLimit").detail(detail);
            delete_claim(&claim, "over_limit", report, view, out);
            taken_back.insert(key);
        }
        self.evicting.retain(|key| taken_back.contains(key));
        taken_back
    }
}

/// Whether the claim has pods, is protected, or is where the pods of a node that is leaving are to go.
fn is_in_use(claim: &NodeClaim, view: View) -> bool {
    view.cluster.node_of(claim).is_some_and(|node| has_do_not_disrupt(node))
        || view.cluster.has_workload_on(&claim.status.node_name)
        || view.assigned_pods(&(&claim.metadata).into()).any(|pod| pod.node.is_some())
}

/// The same budgets hold as for any other disruption.
fn has_budget(claim: &NodeClaim, view: View) -> bool {
    let (Some(pool), Some(_)) = (view.cluster.pool_of(claim), view.cluster.node_of(claim)) else { return false };
    let available = view.available_disruptions(pool);
    available.iter().any(|(reason, nodes)| *reason != DisruptionReason::Empty && *nodes > 0)
}
