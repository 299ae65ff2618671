//! A round is one look at the whole cluster. It removes the nodes that need no search, and sends the rest to the
//! solver.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::sync::Arc;

use joiner_api::{DisruptionReason, NodeClaim, NodePool, Time};
use joiner_model::{Key, Kind};
use rustc_hash::FxBuildHasher;

use super::DisruptionController;
use super::reports::report_assessment;
use crate::actions::drafts::draft_claim;
use crate::blocker::Blocker;
use crate::objects::budgets::blocking_budget;
use crate::options::pool::PoolOptions;
use crate::outbox::Outbox;
use crate::outbox::pending::{SearchRequest, SolverPending};
use crate::protocol::Question;
use crate::report::Report;
use crate::state::State;
use crate::view::View;
use crate::view::budgets::REASONS;
use crate::view::candidates::{Eligible, QuietPeriod};
use crate::view::consolidation::{PoolRound, Search};

impl DisruptionController {
    pub(super) fn begin_round(&mut self, state: &mut State, out: &mut Outbox) {
        out.note_round(state.view());
        state.in_flight.backoffs.expire(state.now);
        state.in_flight.moves.expire(state.now);
        state.in_flight.arrivals.expire(state.now);
        state.in_flight.candidates.expire_hold_ups(state.now);
        state.in_flight.candidates.forget_missing_nodes(&state.cluster);
        out.next_round_by(state.in_flight.backoffs.next_end(state.now).unwrap_or(Time::NEVER));
        if !state.settings.is_shadow {
            let taken_back = self.overshoot.remove_excess(state.view(), out);
            // The next round will see where such a claim's pods are going. One whose deletion fails ends only this round.
            if state.in_flight.removals.set_taken_back(taken_back) {
                return out.next_round_at_once(state.view());
            }
            super::surge_checks::begin(state, out);
            mark_surplus(state, out);
        }
        choose_excess_spot(state, out);
        if !state.settings.is_shadow && self.begin_repairs(state, out) {
            return;
        }
        let mut rounds = pool_rounds(state.view(), out);
        for reason in REASONS.into_iter().filter(|reason| *reason != DisruptionReason::Unhealthy) {
            let nodes = rounds.iter().flat_map(|round| &round.eligible).filter(|each| each.reason == reason).count();
            state.in_flight.candidates.set_eligible(reason, nodes);
        }
        let static_rounds: Vec<PoolRound> = rounds.extract_if(.., |round| round.pool.spec.replicas.is_some()).collect();
        if state.settings.is_shadow {
            return self.search_in_shadow(&rounds, state.view(), out);
        }
        for round in static_rounds {
            self.replace_static(round, state, out);
        }
        let mut empty = BTreeSet::new();
        for round in &mut rounds {
            empty.extend(self.remove_empty(round, state, out));
        }
        self.search_if_useful(rounds, empty, state, out);
    }

    /// Each outdated or unhealthy node gets one replacement from the template, with no search.
    pub(super) fn replace_static(&mut self, round: PoolRound, state: &mut State, out: &mut Outbox) {
        let PoolRound { pool, budget, mut eligible, .. } = round;
        if state.view().replicas(&pool).is_none() || !state.view().surplus(&pool).is_empty() {
            return;
        }
        let is_repair = eligible.iter().any(|each| each.reason == DisruptionReason::Unhealthy);
        let reason = if is_repair { DisruptionReason::Unhealthy } else { DisruptionReason::Drifted };
        eligible.truncate(budget.available(reason));
        while !eligible.is_empty() {
            let view = state.view();
            let plan = view.plan_static(&pool, 1, Some(&eligible[0].claim));
            let Some(node) = plan.nodes.first() else {
                let may_go_first = |each: &Eligible| {
                    view.holds_its_successors_place(each, &pool) && view.has_successor_once_gone(&pool, &each.claim)
                };
                if self.may_begin_wave(&pool, view) && may_go_first(&eligible[0]) {
                    eligible.retain(may_go_first);
                    return self.start_wave(eligible, state, out);
                }
                let obstacle = plan.obstacle.as_deref().unwrap_or("its NodePool is not ready");
                let what = if is_repair { "unhealthy" } else { "outdated" };
                let report = Report::debug("node stays").event("DisruptionBlocked");
                let report = report.detail(format!("it is {what}, and cannot be replaced: {obstacle}"));
                return out.report_throttled(view.about_claim_and_node(&eligible[0].claim, report));
            };
            let each = eligible.remove(0);
            let replacement = draft_claim(&plan.snapshot, node, &reason.as_str().to_lowercase(), state, out);
            let saving = state.view().price_of(&each.claim).unwrap_or(0.0) - node.price;
            self.start_command(&[each], replacement.into_iter().collect(), BTreeSet::new(), saving, state, out);
        }
    }

    /// Nodes with no pod to move need no search. Returns those of them that must wait.
    fn remove_empty(&mut self, round: &mut PoolRound, state: &mut State, out: &mut Outbox) -> Vec<Key> {
        let mut waiting = Vec::new();
        for each in round.eligible.extract_if(.., |each| each.pods.is_empty()) {
            if round.budget.available(each.reason) > 0 && has_waited(&each, state.view()) {
                round.budget.take(&each.node);
                let saving = state.view().price_of(&each.claim).unwrap_or(0.0);
                self.start_command(&[each], Vec::new(), BTreeSet::new(), saving, state, out);
            } else {
                waiting.push(each.key());
            }
        }
        waiting
    }

    fn search_if_useful(
        &mut self,
        mut rounds: Vec<PoolRound>,
        empty: BTreeSet<Key>,
        state: &mut State,
        out: &mut Outbox,
    ) {
        self.deferral.leave_out_held_up(&mut rounds, state.view());
        let digest = digest_of(&rounds, out.cluster_revision(), state.view());
        if rounds.iter().all(|round| round.eligible.is_empty()) || self.last_empty_search == Some(digest) {
            return self.set_candidates(empty, BTreeSet::new(), state, out);
        }
        // While the budgets are used up, the last search's choice stands.
        if rounds.iter().all(|round| round.eligible.iter().all(|each| round.budget.available(each.reason) == 0)) {
            let eligible: BTreeSet<Key> = rounds.iter().flat_map(|round| &round.eligible).map(Eligible::key).collect();
            let still_due = state.in_flight.candidates.marked() & &eligible;
            return self.set_candidates(empty, still_due, state, out);
        }
        let view = state.view();
        self.deferral.begin_search(&mut rounds);
        let search = view.search(&rounds, &self.planned_moves);
        self.usd_per_disruption_cost.clone_from(&search.usd_per_disruption_cost);
        self.ask_for_moves(
            search,
            |request| SolverPending::Consolidation(SearchRequest { empty, digest, ..request }),
            view,
            out,
        );
    }

    pub(super) fn ask_for_moves(
        &mut self,
        search: Search,
        purpose: impl FnOnce(SearchRequest) -> SolverPending,
        view: View,
        out: &mut Outbox,
    ) {
        self.is_searching = true;
        let request = SearchRequest {
            epoch: view.plan_epoch(),
            began: view.now,
            room_changes: view.in_flight.removals.room_changes(),
            claims: search.claims,
            empty: BTreeSet::new(),
            digest: 0,
        };
        out.ask_solver(Question::Consolidate(Arc::new(search.input), view.settings.solver), purpose(request));
    }

    fn search_in_shadow(&mut self, rounds: &[PoolRound], view: View, out: &mut Outbox) {
        let mut search = view.search(rounds, &[]);
        search.ignore_budgets();
        self.is_searching = true;
        out.ask_solver(
            Question::Consolidate(Arc::new(search.input), view.settings.solver),
            SolverPending::ShadowConsolidation,
        );
    }

    /// Makes the `empty` claims and those that are `due` the candidates. While some are due, all get the soft taint,
    /// since the pods that are evicted must not land on empty nodes either.
    pub(super) fn set_candidates(
        &mut self,
        empty: BTreeSet<Key>,
        due: BTreeSet<Key>,
        state: &mut State,
        out: &mut Outbox,
    ) {
        let candidates = &mut state.in_flight.candidates;
        candidates.replace(empty.iter().chain(&due), state.now);
        out.next_round_by(candidates.next_validation(state.now).unwrap_or(Time::NEVER));
        if !due.is_empty() {
            self.progress.note_due_nodes(state.now);
        }
        let is_moving = !due.is_empty() && !self.progress.has_stalled(state.now);
        for claim in candidates.set_marked(if is_moving { &due | &empty } else { BTreeSet::new() }) {
            out.enqueue_for_claim(&claim, state.view());
        }
    }
}

/// An outdated or unhealthy node goes at once. Any other must have been a candidate for a while.
pub fn has_waited(node: &Eligible, view: View) -> bool {
    node.must_go() || view.in_flight.candidates.is_validated(&node.key(), view.now)
}

/// Asks the view whether the claim may be disrupted, and tells users what keeps it. Only the outbox knows of writes that
/// fail.
pub fn assess_and_report(
    claim: &Arc<NodeClaim>,
    pool: &NodePool,
    options: &PoolOptions,
    view: View,
    out: &mut Outbox,
) -> Option<Eligible> {
    let verdict = view.assess(claim, pool, options, QuietPeriod::Required).and_then(|each| {
        let is_unwritable = out.do_writes_keep_failing(Kind::Node, &(&each.node.metadata).into());
        if is_unwritable { Err(Blocker::Unwritable) } else { Ok(each) }
    });
    report_assessment(claim, verdict.as_ref().err(), view, out);
    verdict.ok()
}

fn mark_surplus(state: &mut State, out: &mut Outbox) {
    let mut surplus = state.view().surplus_nodes();
    surplus.extend(state.view().claims_to_keep_empty());
    for claim in state.in_flight.candidates.set_surplus(surplus) {
        out.enqueue_for_claim(&claim, state.view());
    }
}

/// The claims' own tasks then mark them as drifted.
fn choose_excess_spot(state: &mut State, out: &mut Outbox) {
    let chosen = state.view().excess_spot();
    for claim in state.in_flight.candidates.set_excess_spot(chosen) {
        out.enqueue_for_claim(&claim, state.view());
    }
}

fn pool_rounds(view: View, out: &mut Outbox) -> Vec<PoolRound> {
    if view.is_paused() || view.buffers_are_unsettled() || view.bookings_are_unsettled() {
        return Vec::new();
    }
    view.cluster.pools().values().filter_map(|pool| pool_round(pool, view, out)).collect()
}

/// The pool's eligible nodes, with those that have been outdated the longest before those that are newly so.
/// Those that have halted a rollout come before them, and those whose moves have had to wait come last.
fn pool_round(pool: &Arc<NodePool>, view: View, out: &mut Outbox) -> Option<PoolRound> {
    let is_static = pool.spec.replicas.is_some();
    if pool.metadata.is_deleting() || is_static && view.replicas(pool).is_none() {
        return None;
    }
    let name = &pool.metadata.name;
    let options = PoolOptions::for_disruption(pool).ok()?;
    let budget = view.budget_status(pool);
    let mut eligible: Vec<Eligible> =
        view.cluster.claims_in(name).filter_map(|claim| assess_and_report(claim, pool, &options, view, out)).collect();
    let blocked = eligible.iter().find(|each| budget.allowance(each.reason) == 0);
    if let Some(blocker) = blocked.and_then(|each| blocking_budget(pool, each.reason, view.now)) {
        out.report_throttled(
            Report::debug("disruption is blocked").about_pool(pool).event("DisruptionBlocked").detail(blocker),
        );
    }
    // An outdated node that is empty may go under either budget.
    for each in &mut eligible {
        if each.reason == DisruptionReason::Drifted
            && budget.available(each.reason) == 0
            && is_empty_and_quiet(each, view)
        {
            each.reason = DisruptionReason::Empty;
        }
    }
    eligible.retain(|each| {
        let needs_replacement = !each.pods.is_empty() || is_static;
        let is_backing_off =
            needs_replacement && view.in_flight.backoffs.of_pool(name, each.reason, view.now).is_some();
        budget.allowance(each.reason) > 0 && !is_backing_off
    });
    let last_held_up = |each: &Eligible| view.in_flight.candidates.last_held_up(&each.key());
    eligible.sort_by_cached_key(|each| (last_held_up(each), !view.is_suspect(&each.claim), each.since));
    let eviction_rate = view.eviction_rate(pool, &options);
    Some(PoolRound { pool: pool.clone(), options, budget, eviction_rate, eligible })
}

fn is_empty_and_quiet(node: &Eligible, view: View) -> bool {
    node.pods.is_empty()
        && !view
            .cluster
            .pods_on(&node.node.metadata.name)
            .any(|pod| pod.is_reschedulable() || pod.is_protected(view.now))
        && view.quiet_from(&node.claim).is_some_and(|from| from <= view.now)
}

/// Two searches with the same digest would be given the same.
fn digest_of(rounds: &[PoolRound], cluster_revision: u64, view: View) -> u64 {
    let claims =
        |round: &PoolRound| round.eligible.iter().map(|each| each.claim.metadata.uid.clone()).collect::<Vec<_>>();
    let pools: Vec<_> =
        rounds.iter().map(|round| (round.budget, round.eviction_rate.to_bits(), claims(round))).collect();
    let expected: usize = view.expected_growth().iter().map(|each| each.count).sum();
    FxBuildHasher.hash_one((cluster_revision, pools, expected))
}
