//! Checks the solver's moves against the cluster as it is now, and starts a command for each that still holds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{DisruptionReason, NodePool, Time};
use joiner_model::{Host, Key, Kind, Node, PlannedNode, Pod, Snapshot};
use joiner_solver::{ConsolidationInput, Move, Proposal};

use super::DisruptionController;
use super::rounds::{assess_and_report, has_waited};
use crate::actions::assignments::assign_pod;
use crate::actions::drafts::draft_claim;
use crate::objects::pods::spreads_widely;
use crate::options::pool::PoolOptions;
use crate::outbox::Outbox;
use crate::outbox::pending::SearchRequest;
use crate::outbox::queue::Task;
use crate::protocol::Answer;
use crate::report::{Report, some_of, some_offerings, timing};
use crate::state::State;
use crate::state::in_flight::candidates::ShadowRemoval;
use crate::time::seconds;
use crate::view::View;
use crate::view::budgets::BudgetStatus;
use crate::view::candidates::Eligible;

/// However large the cluster, searching takes a fraction of one core.
const REST_PER_SEARCH_TIME: u32 = 5;

impl DisruptionController {
    /// Returns the answer, unless the search was lost or the pools have changed since it began.
    pub(super) fn end_search(
        &mut self,
        request: &SearchRequest,
        answer: Answer,
        view: View,
        out: &mut Outbox,
    ) -> Option<(Arc<ConsolidationInput>, Proposal)> {
        self.is_searching = false;
        let for_search = REST_PER_SEARCH_TIME * view.now.since(request.began);
        out.rest_rounds_for(for_search.max(view.rest_between_passes()).clamp(seconds(1) / 2, seconds(30)));
        out.enqueue(Task::Disrupt);
        let Answer::Proposal(input, proposal) = answer else {
            let report = Report::error("a disruption search failed");
            out.report_throttled(report.detail("this is a bug in Joiner; the search will be repeated"));
            return None;
        };
        if view.plan_epoch() != request.epoch {
            out.next_round_at_once(view);
            return None;
        }
        Some((input, proposal))
    }

    pub fn on_proposal(&mut self, request: SearchRequest, answer: Answer, state: &mut State, out: &mut Outbox) {
        let took = state.now.since(request.began);
        out.emit(timing("karpenter_scheduler_scheduling_duration_seconds", &[("controller", "disruption")], took));
        let labels = [("reason", "underutilized"), ("consolidation_type", "multi")];
        out.emit(timing("karpenter_voluntary_disruption_decision_evaluation_duration_seconds", &labels, took));
        let Some((input, proposal)) = self.end_search(&request, answer, state.view(), out) else { return };
        let claims = &request.claims;
        let removed = proposal.moves.iter().flat_map(|each| &each.removes);
        self.deferral.end_search(removed.filter(|index| input.candidates[**index].is_outdated).count());
        self.last_empty_search =
            (proposal.due.is_empty() && !self.deferral.must_search_again()).then_some(request.digest);
        self.planned_moves =
            proposal.planned_moves.iter().map(|set| set.iter().map(|index| claims[*index].clone()).collect()).collect();
        self.start_moves(&input, &request, &proposal.moves, DisruptionReason::Drifted, state, out);
        if proposal.due.is_empty() {
            report_staying_nodes(&input, claims, state.view(), out);
        }
        self.consider_terminating_first(claims, &proposal, DisruptionReason::Drifted, state.view(), out);
        if self.deferral.must_search_again() {
            return out.next_round_at_once(state.view());
        }
        self.renew_candidates(request, &input, &proposal, state, out);
    }

    /// `urgent` is the reason of the candidates that must go at any price.
    pub(super) fn start_moves(
        &mut self,
        input: &ConsolidationInput,
        request: &SearchRequest,
        moves: &[Move],
        urgent: DisruptionReason,
        state: &mut State,
        out: &mut Outbox,
    ) {
        let (claims, view) = (&request.claims, state.view());
        let has_room_changed = view.in_flight.removals.room_changes() != request.room_changes;
        let mut budgets: BTreeMap<String, BudgetStatus> =
            view.cluster.pools().iter().map(|(name, pool)| (name.to_string(), view.budget_status(pool))).collect();
        for (position, found) in moves.iter().enumerate() {
            let view = state.view();
            let nodes: Option<Vec<Eligible>> =
                found.removes.iter().map(|index| reassess(input, *index, &claims[*index], urgent, view, out)).collect();
            let Some(nodes) = nodes.filter(|nodes| {
                is_within_budgets(nodes, &budgets) && nodes.iter().all(|each| can_be_tainted(&each.node, out))
            }) else {
                out.cluster_changed(view);
                continue;
            };
            if let Some(why) = why_move_waits(input, found, &moves[..position], view) {
                if depends_on_waiting_move(input, found, &moves[..position], view)
                    && self.deferral.give_consolidation_a_turn(view.now)
                {
                    out.next_round_at_once(view);
                }
                hold_up(&nodes, why, state, out);
                continue;
            }
            if !nodes.iter().all(|each| has_waited(each, view)) {
                continue;
            }
            for each in &nodes {
                if let Some(budget) = budgets.get_mut(each.claim.pool()) {
                    budget.take(&each.node);
                }
            }
            let replacements = draft_replacements(&input.snapshot, found, nodes[0].reason, state, out);
            let destinations = found.destinations.iter().map(|host| input.snapshot.hosts[*host].name.clone()).collect();
            self.start_command(&nodes, replacements, destinations, found.saving, state, out);
        }
        // To these commands, a change during the search must count as one that came after they began.
        if has_room_changed {
            state.in_flight.removals.note_room_change();
        }
    }

    /// Two equally good end states may take turns. A node keeps its time as a candidate meanwhile, or neither would
    /// start.
    fn renew_candidates(
        &mut self,
        request: SearchRequest,
        input: &ConsolidationInput,
        proposal: &Proposal,
        state: &mut State,
        out: &mut Outbox,
    ) {
        let mut due: BTreeSet<Key> = proposal.due.iter().map(|index| request.claims[*index].clone()).collect();
        // A move that waits is not coming soon, so its nodes need not turn pods away.
        for (position, found) in proposal.moves.iter().enumerate() {
            if why_move_waits(input, found, &proposal.moves[..position], state.view()).is_some() {
                for index in &found.removes {
                    due.remove(&request.claims[*index]);
                }
            }
        }
        let mut kept: Vec<(Key, Time)> = Vec::new();
        if !proposal.due.is_empty() {
            due.extend(self.deferral.claims().iter().cloned());
            let since = state.in_flight.candidates.since();
            kept.extend(request.claims.iter().filter_map(|claim| Some((claim.clone(), *since.get(claim)?))));
        }

        self.set_candidates(request.empty, due, state, out);
        for (claim, since) in kept {
            state.in_flight.candidates.restore(claim, since);
        }
    }

    /// In shadow mode, Joiner says what it would remove whenever that changes.
    pub fn on_shadow_proposal(&mut self, answer: Answer, state: &mut State, out: &mut Outbox) {
        self.is_searching = false;
        out.rest_rounds_for(Duration::ZERO);
        out.enqueue(Task::Disrupt);
        let Answer::Proposal(input, proposal) = answer else { return };
        let removed = proposal.moves.iter().flat_map(|each| &each.removes);
        let nodes: Vec<String> =
            removed.map(|index| input.snapshot.hosts[input.candidates[*index].host].name.clone()).collect();
        let saving = proposal.moves.iter().fold(0.0, |sum, each| sum + each.saving);
        if nodes != state.in_flight.candidates.shadow_removal().nodes && !nodes.is_empty() {
            out.emit(
                Report::info("would remove")
                    .field("nodes", some_of(&nodes))
                    .field(
                        "replacements",
                        some_offerings(&input.snapshot, proposal.moves.iter().flat_map(|each| &each.launches)),
                    )
                    .field("saving-usd-per-hour", format!("{saving:.4}")),
            );
        }
        state.in_flight.candidates.set_shadow_removal(ShadowRemoval { nodes, saving });
    }
}

/// The claim's node, if it is still up for repair where `urgent` is that, and otherwise for any other disruption.
pub fn eligible_now(key: &Key, urgent: DisruptionReason, view: View, out: &mut Outbox) -> Option<Eligible> {
    let claim = view.cluster.claims().get(key).filter(|_| !view.is_paused())?;
    let pool = view.cluster.pool_of(claim)?;
    let options = PoolOptions::for_disruption(pool).ok()?;
    if urgent == DisruptionReason::Unhealthy {
        view.nodes_to_repair(pool).into_iter().map(|(node, _)| node).find(|node| node.key() == *key)
    } else {
        assess_and_report(claim, pool, &options, view, out)
    }
}

/// The candidate, if it is as eligible as when the search began and has gained no pod.
pub fn reassess(
    input: &ConsolidationInput,
    index: usize,
    key: &Key,
    urgent: DisruptionReason,
    view: View,
    out: &mut Outbox,
) -> Option<Eligible> {
    let node = eligible_now(key, urgent, view, out)?;
    let candidate = &input.candidates[index];
    let was_planned = |pod: &Arc<Pod>| candidate.pods.iter().any(|known| input.snapshot.pods[*known].uid == pod.uid);
    let is_unchanged = node.must_go() == candidate.is_outdated && node.pods.iter().all(was_planned);
    is_unchanged.then_some(node)
}

/// Why the move would most likely go wrong now, if it would. The search has planned it as if the `earlier` moves were made.
fn why_move_waits(input: &ConsolidationInput, found: &Move, earlier: &[Move], view: View) -> Option<&'static str> {
    if would_waste_replacements(input, found, view) {
        Some("one of its replacements is in a zone where launches have lately failed")
    } else if pods_of(input, found).any(|pod| view.depends_on_doubtful_move(pod)) {
        Some(
            "the spread of one of its pods depends on a node that is starting in a zone where nodes have lately failed",
        )
    } else if depends_on_waiting_move(input, found, earlier, view) {
        Some("the spread of one of its pods depends on a move to a zone where launches have lately failed")
    } else if is_optional(input, found) && depends_on_pending_pod(input, found, view) {
        Some("the spread of one of its pods has a pending pod, and nodes have lately failed to start in one zone")
    } else if is_optional(input, found) && would_lose_room_to_pending_pods(input, found, view) {
        Some("pods that a limit keeps pending would take the room on its replacement")
    } else {
        None
    }
}

fn is_optional(input: &ConsolidationInput, found: &Move) -> bool {
    found.removes.iter().all(|index| !input.candidates[*index].is_outdated)
}

/// Whether the move is optional, and shares a hard spread with one of the `earlier` moves that waits for a failing zone.
fn depends_on_waiting_move(input: &ConsolidationInput, found: &Move, earlier: &[Move], view: View) -> bool {
    let is_waiting_sibling =
        |other: &Move| would_waste_replacements(input, other, view) && share_a_spread(input, found, other);
    is_optional(input, found) && earlier.iter().any(is_waiting_sibling)
}

/// The search counts the pending pods of a hard spread as placed. While a zone fails they may never be, and the scheduler
/// would then refuse an evicted pod of that spread too.
fn depends_on_pending_pod(input: &ConsolidationInput, found: &Move, view: View) -> bool {
    let has_pending_sibling = |pod: &Arc<Pod>| view.cluster.pending_pods().any(|other| other.spec == pod.spec);
    !input.zones_of_failed_starts.is_empty()
        && pods_of(input, found).any(|pod| spreads_widely(pod) && has_pending_sibling(pod))
}

/// The failure of one of several replacements would abort the command, and waste the others.
fn would_waste_replacements(input: &ConsolidationInput, found: &Move, view: View) -> bool {
    found.launches.len() > 1 && found.launches.iter().any(|node| view.is_in_failing_zone(&input.snapshot, node))
}

fn share_a_spread(input: &ConsolidationInput, one: &Move, other: &Move) -> bool {
    let mut spread = pods_of(input, one).filter(|pod| spreads_widely(pod));
    spread.any(|pod| pods_of(input, other).any(|sibling| sibling.spec == pod.spec))
}

fn pods_of<'a>(input: &'a ConsolidationInput, found: &'a Move) -> impl Iterator<Item = &'a Arc<Pod>> {
    found.removes.iter().flat_map(|index| &input.candidates[*index].pods).map(|pod| &input.snapshot.pods[*pod])
}

/// The search has spent some of the budget on a move that must wait, so the next one tries other nodes first.
fn hold_up(nodes: &[Eligible], why: &str, state: &mut State, out: &mut Outbox) {
    let report = Report::debug("node stays").event("DisruptionBlocked").detail(why);
    for each in nodes {
        out.report_throttled(state.view().about_claim_and_node(&each.claim, report.clone()));
        if state.in_flight.candidates.note_held_up(each.key(), state.now) {
            out.next_round_at_once(state.view());
        }
    }
}

/// Pending pods are bound to a replacement before any pod is evicted. Only a move that leaves fewer nodes is worth
/// that.
fn would_lose_room_to_pending_pods(input: &ConsolidationInput, found: &Move, view: View) -> bool {
    let takes_pending_pod = |node: &PlannedNode| {
        let pool = &input.snapshot.pools[node.pool];
        let mut labels = node.labels.clone();
        labels.extend(pool.catalog.labels(node.offering));
        let allocatable = pool.catalog.instance_type(node.offering).allocatable.clone();
        let host = Host { labels, taints: pool.taints.clone(), allocatable, ..Host::default() };
        let mut waiting = view.cluster.pending_pods().filter(|pod| !view.in_flight.assignments.has(&pod.key));
        waiting.any(|pod| host.admits(pod) && pod.spec.requests.fits_in(&host.allocatable))
    };
    view.in_flight.passes.last().is_at_limit
        && found.launches.len() >= found.removes.len()
        && found.launches.iter().any(takes_pending_pod)
}

/// No replacement is launched for a node while writes to it fail, since its command would only wait.
pub fn can_be_tainted(node: &Node, out: &Outbox) -> bool {
    !out.has_failed_write(Kind::Node, &(&node.metadata).into())
}

fn is_within_budgets(nodes: &[Eligible], budgets: &BTreeMap<String, BudgetStatus>) -> bool {
    nodes.iter().all(|each| {
        let of_pool = nodes.iter().filter(|other| other.claim.pool() == each.claim.pool()).count();
        budgets.get(each.claim.pool()).is_some_and(|budget| of_pool <= budget.available(each.reason))
    })
}

fn draft_replacements(
    snapshot: &Snapshot,
    found: &Move,
    reason: DisruptionReason,
    state: &mut State,
    out: &mut Outbox,
) -> Vec<Key> {
    let reason = reason.as_str().to_lowercase();
    let drafts: Vec<(Key, &PlannedNode)> = found
        .launches
        .iter()
        .filter_map(|node| Some((draft_claim(snapshot, node, &reason, state, out)?, node)))
        .collect();
    for (claim, node) in &drafts {
        for pod in node.pods.iter().map(|pod| &snapshot.pods[*pod]).filter(|pod| !pod.is_buffer_unit()) {
            assign_pod(pod, claim, state, out);
        }
    }
    drafts.into_iter().map(|(claim, _)| claim).collect()
}

fn report_staying_nodes(input: &ConsolidationInput, claims: &[Key], view: View, out: &mut Outbox) {
    let is_unsteady = |pool: &&Arc<NodePool>| view.is_demand_moving(pool);
    let unsteady: Vec<&str> =
        view.cluster.pools().values().filter(is_unsteady).map(|pool| &*pool.metadata.name).collect();
    for (key, candidate) in claims.iter().zip(&input.candidates) {
        let Some(claim) = view.cluster.claims().get(key) else { continue };
        let event = if candidate.is_outdated { "DisruptionBlocked" } else { "Unconsolidatable" };
        let mut detail = view.why_no_move(candidate).to_string();
        if !candidate.is_outdated && unsteady.contains(&claim.pool()) {
            detail +=
                "; its pool's demand has kept changing within the last 30 minutes, so a move must save more than usual";
        }
        let report = Report::debug("node stays").event(event).detail(detail);
        out.report_throttled(view.about_claim_and_node(claim, report));
    }
}
