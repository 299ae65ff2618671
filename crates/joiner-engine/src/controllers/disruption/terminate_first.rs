//! Terminates a node before its replacement is launched, where the replacement needs the node's place in a reservation or
//! in a static pool's limit. Its pods wait meanwhile, so this goes in waves: the next begins only once the pool is whole
//! again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_api::{DisruptionReason, NodePool};
use joiner_model::{Key, Snapshot};
use joiner_solver::{Move, Proposal};

use super::DisruptionController;
use super::proposals::{eligible_now, reassess};
use crate::objects::claims::reservation_of;
use crate::objects::pods::WorkloadId;
use crate::options::pool::PoolOptions;
use crate::outbox::Outbox;
use crate::outbox::pending::{SearchRequest, SolverPending};
use crate::protocol::Answer;
use crate::state::State;
use crate::view::View;
use crate::view::candidates::Eligible;
use crate::view::consolidation::PoolRound;

/// The last nodes of a pool that went before their replacements.
pub struct Wave {
    /// How many nodes the pool had before.
    nodes: usize,
    workloads: BTreeSet<WorkloadId>,
}

impl DisruptionController {
    /// Someone else may have taken the places that the last wave freed. Another wave would then lose more of them.
    pub(super) fn may_begin_wave(&self, pool: &NodePool, view: View) -> bool {
        let name = &pool.metadata.name;
        let has_stranded_pods = self.waves.get(name).is_some_and(|wave| {
            view.cluster.claims_in(name).count() < wave.nodes
                && view.cluster.pending_pods().any(|pod| wave.workloads.contains(&WorkloadId::of(pod)))
        });
        view.is_pool_whole(pool) && !has_stranded_pods
    }

    /// Searches again for the `claims` that the proposal had no move for, with their places in reservations free.
    pub(super) fn consider_terminating_first(
        &mut self,
        claims: &[Key],
        proposal: &Proposal,
        reason: DisruptionReason,
        view: View,
        out: &mut Outbox,
    ) {
        if !view.settings.terminates_first_for.contains(&reason) {
            return;
        }
        let mut stuck: BTreeMap<&str, Vec<&Key>> = BTreeMap::new();
        for (_, key) in claims.iter().enumerate().filter(|(index, _)| !proposal.due.contains(index)) {
            if let Some(claim) = view.cluster.claims().get(key) {
                stuck.entry(claim.pool()).or_default().push(key);
            }
        }
        let round = |(pool, claims): (&str, Vec<&Key>)| {
            self.wave_round(view.cluster.pool_named(pool)?, &claims, reason, view, out)
        };
        let rounds: Vec<PoolRound> = stuck.into_iter().filter_map(round).collect();
        if rounds.is_empty() {
            return;
        }
        let mut search = view.search(&rounds, &[]);
        for each in rounds.iter().flat_map(|round| &round.eligible) {
            view.release_reservation(&each.claim, &mut search.input.snapshot);
        }
        self.ask_for_moves(search, |request| SolverPending::TerminateFirst(request, reason), view, out);
    }

    fn wave_round(
        &self,
        pool: &Arc<NodePool>,
        claims: &[&Key],
        reason: DisruptionReason,
        view: View,
        out: &mut Outbox,
    ) -> Option<PoolRound> {
        if !self.may_begin_wave(pool, view) {
            return None;
        }
        let options = PoolOptions::for_disruption(pool).ok()?;
        let nodes = claims.iter().filter_map(|key| eligible_now(key, reason, view, out));
        let eligible: Vec<Eligible> =
            nodes.filter(|each| each.reason == reason && view.holds_its_successors_place(each, pool)).collect();
        let round =
            PoolRound { pool: pool.clone(), options, budget: view.budget_status(pool), eviction_rate: 0.0, eligible };
        Some(round).filter(|round| !round.eligible.is_empty() && round.budget.available(reason) > 0)
    }

    pub fn on_terminate_first_proposal(
        &mut self,
        request: &SearchRequest,
        reason: DisruptionReason,
        answer: Answer,
        state: &mut State,
        out: &mut Outbox,
    ) {
        let Some((input, proposal)) = self.end_search(request, answer, state.view(), out) else {
            self.last_empty_search = None;
            return;
        };
        let view = state.view();
        let mut by_pool: BTreeMap<String, Vec<Eligible>> = BTreeMap::new();
        for found in &proposal.moves {
            let nodes: Option<Vec<Eligible>> = found
                .removes
                .iter()
                .map(|index| reassess(&input, *index, &request.claims[*index], reason, view, out))
                .collect();
            for each in
                nodes.filter(|nodes| needs_only_their_places(found, nodes, &input.snapshot, view)).unwrap_or_default()
            {
                by_pool.entry(each.claim.pool().into()).or_default().push(each);
            }
        }
        for (name, nodes) in by_pool {
            let view = state.view();
            let Some(pool) = view.cluster.pool_named(&name).filter(|pool| self.may_begin_wave(pool, view)) else {
                continue;
            };
            if nodes.len() <= view.budget_status(pool).available(reason) {
                self.start_wave(nodes, state, out);
            }
        }
    }

    /// The `nodes` are all of one pool.
    pub(super) fn start_wave(&mut self, nodes: Vec<Eligible>, state: &mut State, out: &mut Outbox) {
        let Some(pool) = nodes.first().map(|each| each.claim.pool().to_owned()) else { return };
        let workloads = nodes.iter().flat_map(|each| &each.pods).map(|pod| WorkloadId::of(pod)).collect();
        self.waves.retain(|name, _| state.cluster.pool_named(name).is_some());
        self.waves.insert(pool.clone(), Wave { nodes: state.cluster.claims_in(&pool).count(), workloads });
        for each in nodes {
            self.start_terminating_first(each, state, out);
        }
    }
}

/// Whether the move launches into reservations, and takes no more of each than its own nodes give up. The search was also
/// given the places of nodes that may stay.
fn needs_only_their_places(found: &Move, nodes: &[Eligible], snapshot: &Snapshot, view: View) -> bool {
    let mut free = view.free_reservations();
    for id in nodes.iter().filter_map(|each| reservation_of(&each.claim, view.provider())) {
        *free.entry(id.into()).or_default() += 1;
    }
    let reserved =
        found.launches.iter().filter_map(|node| snapshot.pools[node.pool].catalog.reservation(node.offering));
    let mut takes_any = false;
    for reservation in reserved {
        *free.entry(reservation.id.clone()).or_default() -= 1;
        takes_any = true;
    }
    takes_any && free.values().all(|left| *left >= 0)
}
