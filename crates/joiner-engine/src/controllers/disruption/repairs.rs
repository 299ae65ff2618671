//! Begins the repair of unhealthy nodes, ahead of all other disruption. A node is rebooted if that clears its fault, and
//! is otherwise replaced like an outdated one.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{DisruptionReason, NodePool};

use super::DisruptionController;
use super::proposals::can_be_tainted;
use super::reports::report_reboot;
use crate::blocker::Blocker;
use crate::options::pool::PoolOptions;
use crate::outbox::Outbox;
use crate::outbox::pending::{SearchRequest, SolverPending};
use crate::protocol::Answer;
use crate::report::Report;
use crate::state::State;
use crate::state::in_flight::reboots::RebootRequest;
use crate::time::{minutes, whole_seconds};
use crate::view::consolidation::PoolRound;

/// After a search has found a node's pods no place, the other kinds of disruption have their turn for this long.
const REST_WITHOUT_ROOM: Duration = minutes(1);

impl DisruptionController {
    /// Returns whether a search has begun, which ends the round.
    pub(super) fn begin_repairs(&mut self, state: &mut State, out: &mut Outbox) -> bool {
        self.repairs_rest_until.retain(|_, until| state.now < *until);
        let pools: Vec<Arc<NodePool>> = state.cluster.pools().values().cloned().collect();
        state.in_flight.candidates.set_eligible(DisruptionReason::Unhealthy, 0);
        let rounds: Vec<PoolRound> =
            pools.into_iter().filter_map(|pool| self.repair_without_search(pool, state, out)).collect();
        if rounds.is_empty() {
            return false;
        }
        let search = state.view().search(&rounds, &[]);
        self.ask_for_moves(search, SolverPending::Repair, state.view(), out);
        true
    }

    /// Returns the pool's round, if some of its nodes have pods to find a place for.
    fn repair_without_search(&mut self, pool: Arc<NodePool>, state: &mut State, out: &mut Outbox) -> Option<PoolRound> {
        let reason = DisruptionReason::Unhealthy;
        let nodes = state.view().nodes_to_repair(&pool);
        if nodes.is_empty() || pool.metadata.is_deleting() {
            return None;
        }
        let candidates = &mut state.in_flight.candidates;
        candidates.set_eligible(reason, candidates.eligible(reason) + nodes.len());
        let options = PoolOptions::for_disruption(&pool).ok()?;
        let is_static = pool.spec.replicas.is_some();
        let is_backing_off = state.in_flight.backoffs.of_pool(&pool.metadata.name, reason, state.now).is_some();
        let mut budget = state.view().budget_status(&pool);
        let mut eligible = Vec::new();
        for (each, fault) in nodes {
            if budget.available(reason) <= eligible.len() {
                break;
            }
            if state.view().is_rebooted_for(&each.claim, &fault) {
                budget.take(&each.node);
                report_reboot(&each, out);
                state.in_flight.reboots.request(each.key(), RebootRequest { fault, at: whole_seconds(state.now) });
                out.enqueue_for_claim(&each.key(), state.view());
            } else if each.pods.is_empty() && !is_static {
                budget.take(&each.node);
                let saving = state.view().price_of(&each.claim).unwrap_or(0.0);
                self.start_command(&[each], Vec::new(), BTreeSet::new(), saving, state, out);
            } else if !is_backing_off && !self.repairs_rest_until.contains_key(&each.key()) {
                eligible.push(each);
            }
        }
        let round = PoolRound { pool, options, budget, eviction_rate: 0.0, eligible };
        if is_static {
            self.replace_static(round, state, out);
            return None;
        }
        Some(round).filter(|round| !round.eligible.is_empty())
    }

    pub fn on_repair_proposal(&mut self, request: &SearchRequest, answer: Answer, state: &mut State, out: &mut Outbox) {
        out.next_round_at_once(state.view());
        let Some((input, proposal)) = self.end_search(request, answer, state.view(), out) else { return };
        self.start_moves(&input, request, &proposal.moves, DisruptionReason::Unhealthy, state, out);
        let view = state.view();
        for key in request.claims.iter().filter(|key| !view.in_flight.removals.is_removing(key.name())) {
            self.repairs_rest_until.insert(key.clone(), view.now + REST_WITHOUT_ROOM);
            let Some(claim) = view.cluster.claims().get(key) else { continue };
            let report = Report::error("unhealthy node must wait").event("DisruptionBlocked");
            let is_writable = view.cluster.node_of(claim).is_none_or(|node| can_be_tainted(node, out));
            let why = if is_writable {
                "some of its pods would find no other node".into()
            } else {
                Blocker::Unwritable.to_string()
            };
            let report = report.detail(format!("it is unhealthy, but {why}"));
            out.report_throttled(view.about_claim_and_node(claim, report));
        }
        self.consider_terminating_first(&request.claims, &proposal, DisruptionReason::Unhealthy, state.view(), out);
    }
}
