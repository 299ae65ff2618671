//! One look at the whole cluster, from the list of candidates to the commands that it starts.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use joiner_api::DisruptionReason::{Drifted, Empty};
use joiner_api::{NodePool, Time};
use joiner_model::{Key, Kind, Pod};
use joiner_solver::{Allowance, ConsolidationInput, Proposal};
use rustc_hash::FxBuildHasher;

use super::budgets::{REASONS, Standing, closure};
use super::candidates::Eligible;
use crate::agenda::{Task, minutes, seconds};
use crate::options::PoolOptions;
use crate::protocol::{Product, Work};
use crate::report::timing;
use crate::{Engine, Report};

/// A passing lull in a workload is no reason to remove its node.
const SECOND_THOUGHTS: Duration = seconds(15);
pub struct PoolRound {
    pub pool: Arc<NodePool>,
    pub options: PoolOptions,
    pub standing: Standing,
    pub eligible: Vec<Eligible>,
}

fn is_within_budgets(nodes: &[Eligible], standings: &BTreeMap<String, Standing>) -> bool {
    nodes.iter().all(|each| {
        let of_pool = nodes.iter().filter(|other| other.claim.pool() == each.claim.pool()).count();
        standings.get(each.claim.pool()).is_some_and(|standing| of_pool <= standing.available(each.reason))
    })
}

impl Engine {
    pub(super) fn begin_round(&mut self) {
        // Schedules open and protections lapse with no event to say so.
        (self.disruption.not_before, self.disruption.next_round) = (self.now + seconds(1) / 2, self.now + minutes(1));
        self.disruption.backoffs.expire(self.now);
        self.look_again_at(self.disruption.backoffs.next_end(self.now).unwrap_or(Time::NEVER));
        self.remove_overshoot();
        let (nodes, now) = (&self.cluster.nodes, self.now);
        self.disruption.pod_events.retain(|node, _| nodes.contains_key(node));
        self.disruption.stranded.retain(|_, (_, last)| now < *last + minutes(360));
        self.disruption.history.retain(|past| now < past.at + minutes(60));
        let pools: Vec<Arc<NodePool>> = self
            .cluster
            .pools
            .values()
            .filter(|_| !self.is_paused() && !self.buffers_are_unsettled())
            .cloned()
            .collect();
        self.choose_excess_spot();
        let mut rounds: Vec<PoolRound> = pools.into_iter().filter_map(|pool| self.pool_round(pool)).collect();
        let mut empty: BTreeSet<Key> = BTreeSet::new();
        let eligible =
            |reason| rounds.iter().flat_map(|round| &round.eligible).filter(|each| each.reason == reason).count();
        self.disruption.eligible = REASONS.map(eligible);
        let statics: Vec<PoolRound> = rounds.extract_if(.., |round| round.pool.spec.replicas.is_some()).collect();
        if self.settings.is_shadow {
            return self.search_in_shadow(&rounds);
        }
        statics.into_iter().for_each(|round| self.replace_static(round));
        rounds.iter_mut().for_each(|round| empty.extend(self.remove_empty(round)));

        let listed = |round: &PoolRound| {
            (round.standing, round.eligible.iter().map(|each| each.claim.metadata.uid.clone()).collect::<Vec<_>>())
        };
        let digest = FxBuildHasher.hash_one((self.disruption.revision, rounds.iter().map(listed).collect::<Vec<_>>()));
        if rounds.iter().all(|round| round.eligible.is_empty()) || self.disruption.fruitless == Some(digest) {
            return self.set_wanted(empty, BTreeSet::new());
        }
        if rounds.iter().all(|round| round.eligible.iter().all(|each| round.standing.available(each.reason) == 0)) {
            let eligible: BTreeSet<Key> =
                rounds.iter().flat_map(|round| &round.eligible).map(|each| (&each.claim.metadata).into()).collect();
            return self.set_wanted(empty, &self.disruption.due & &eligible);
        }
        let (survey, claims) = self.survey(&rounds);
        let (basis, began) = (self.plan_basis(), self.now);
        self.disruption.is_searching = true;
        self.compute(Work::Consolidate(Arc::new(survey), self.settings.solver), move |engine, product| {
            let took = engine.now.since(began);
            // However large the cluster, searching takes a fraction of one core.
            (engine.disruption.is_searching, engine.disruption.not_before) =
                (false, engine.now + (5 * took).clamp(seconds(1) / 2, seconds(30)));
            engine.emit(timing(
                "karpenter_scheduler_scheduling_duration_seconds",
                &[("controller", "disruption")],
                took,
            ));
            let labels = [("reason", "underutilized"), ("consolidation_type", "multi")];
            engine.emit(timing("karpenter_voluntary_disruption_decision_evaluation_duration_seconds", &labels, took));
            engine.agenda.now(Task::Disrupt);
            match product {
                Product::Proposal(..) if engine.plan_basis() != basis => engine.look_again_after(Duration::ZERO),
                Product::Proposal(survey, proposal) => {
                    engine.disruption.fruitless = proposal.due.is_empty().then_some(digest);
                    engine.conclude_round(&survey, &claims, &proposal, empty);
                }
                _ => engine.remind(
                    Report::error("a disruption search failed")
                        .detail("this is a bug in Joiner; the search will be repeated"),
                ),
            }
        });
    }

    /// As if the budgets allowed all at once.
    fn search_in_shadow(&mut self, rounds: &[PoolRound]) {
        let (mut survey, _) = self.survey(rounds);
        survey.allowances.fill(Allowance { at_most: usize::MAX, to_save: usize::MAX, to_update: usize::MAX });
        self.disruption.is_searching = true;
        self.compute(Work::Consolidate(Arc::new(survey), self.settings.solver), |engine, product| {
            (engine.disruption.is_searching, engine.disruption.not_before) = (false, engine.now);
            engine.agenda.now(Task::Disrupt);
            if let Product::Proposal(survey, proposal) = product {
                engine.report_removals(&survey, &proposal);
            }
        });
    }

    fn pool_round(&mut self, pool: Arc<NodePool>) -> Option<PoolRound> {
        let name = &pool.metadata.name;
        let (options, standing) = (
            PoolOptions::for_disruption(&pool).ok().filter(|_| {
                (pool.spec.replicas.is_none() || self.replicas(&pool).is_some()) && !pool.metadata.is_deleting()
            })?,
            self.standing(&pool),
        );
        let claims: Vec<_> = self.cluster.claims_in(name).cloned().collect();
        let mut eligible: Vec<Eligible> =
            claims.iter().filter_map(|claim| self.eligible(claim, &pool, &options)).collect();
        let blocked = eligible.iter().find(|each| standing.allowance(each.reason) == 0);
        if let Some(detail) = blocked.and_then(|each| closure(&pool, each.reason, self.now)) {
            self.remind(
                Report::debug("disruption is blocked")
                    .about(Kind::NodePool, &pool.metadata)
                    .event("DisruptionBlocked")
                    .detail(detail),
            );
        }
        // An outdated node that is empty may go under either budget.
        for each in eligible
            .iter_mut()
            .filter(|each| each.reason == Drifted && each.pods.is_empty() && standing.available(Drifted) == 0)
        {
            let is_empty = !self
                .cluster
                .pods_on(&each.node.metadata.name)
                .any(|pod| pod.is_reschedulable() || pod.is_protected(self.now));
            if is_empty && self.quiet_from(&each.claim).is_some_and(|from| from <= self.now) {
                each.reason = Empty;
            }
        }
        eligible.retain(|each| {
            let is_paused = self.disruption.backoffs.of_pool(name, each.reason, self.now).is_some();
            standing.allowance(each.reason) > 0 && (!is_paused || each.pods.is_empty() && pool.spec.replicas.is_none())
        });
        eligible.sort_by_key(|each| each.since);
        Some(PoolRound { pool, options, standing, eligible })
    }

    /// Each outdated node gets one replacement from the template, with no search.
    fn replace_static(&mut self, round: PoolRound) {
        let allowed = if self.surplus(&round.pool).is_empty() { round.standing.available(Drifted) } else { 0 };
        for each in round.eligible.into_iter().take(allowed) {
            let plan = self.plan_static(&round.pool, 1, Some(&each.claim));
            let Some(node) = plan.nodes.first() else {
                let detail = format!(
                    "it is outdated, and cannot be replaced: {}",
                    plan.obstacle.unwrap_or("its NodePool is not ready".into())
                );
                return self.remind(self.about_node_of(
                    &each.claim,
                    Report::debug("node stays").event("DisruptionBlocked").detail(detail),
                ));
            };
            let replacement = self.draft_claim(&plan.snapshot, node, "drifted");
            let saving = self.price_of(&each.claim).unwrap_or(0.0) - node.price;
            self.start_command(&[each], replacement.into_iter().collect(), saving);
        }
    }

    fn is_ripe(&self, claim: &Key) -> bool {
        self.disruption.wanted.get(claim).is_some_and(|since| self.now >= *since + SECOND_THOUGHTS)
    }

    /// Nodes with no pod to move need no search. Returns those that must wait.
    fn remove_empty(&mut self, round: &mut PoolRound) -> Vec<Key> {
        let mut waiting = Vec::new();
        for each in round.eligible.extract_if(.., |each| each.pods.is_empty()) {
            let key = Key::from(&each.claim.metadata);
            if round.standing.available(each.reason) > 0 && (each.reason == Drifted || self.is_ripe(&key)) {
                round.standing.in_use += 1;
                let saving = self.price_of(&each.claim).unwrap_or(0.0);
                self.start_command(&[each], Vec::new(), saving);
            } else {
                waiting.push(key);
            }
        }
        waiting
    }

    fn conclude_round(
        &mut self,
        survey: &ConsolidationInput,
        claims: &[Key],
        proposal: &Proposal,
        empty: BTreeSet<Key>,
    ) {
        let keys = |set: &Vec<usize>| set.iter().map(|index| claims[*index].clone()).collect();
        self.disruption.planned_moves = proposal.planned_moves.iter().map(keys).collect();
        let mut standings: BTreeMap<String, Standing> =
            self.cluster.pools.iter().map(|(name, pool)| (name.to_string(), self.standing(pool))).collect();
        for found in &proposal.moves {
            let still: Option<Vec<Eligible>> =
                found.removes.iter().map(|index| self.recheck(survey, *index, &claims[*index])).collect();
            let Some(nodes) = still.filter(|nodes| is_within_budgets(nodes, &standings)) else {
                self.cluster_changed();
                continue;
            };
            if nodes.iter().all(|each| each.reason == Drifted || self.is_ripe(&(&each.claim.metadata).into())) {
                let reason = nodes[0].reason.as_str().to_lowercase();
                let launches = found
                    .launches
                    .iter()
                    .filter_map(|node| Some((self.draft_claim(&survey.snapshot, node, &reason)?, node)))
                    .collect::<Vec<_>>();
                launches.iter().for_each(|(claim, node)| {
                    let pods = node.pods.iter().map(|pod| &survey.snapshot.pods[*pod]);
                    pods.filter(|pod| !pod.is_buffer_unit()).for_each(|pod| self.promise(pod, claim))
                });
                nodes.iter().for_each(|each| {
                    standings
                        .get_mut(each.claim.pool())
                        .into_iter()
                        .for_each(|own| own.in_use += usize::from(each.node.ready))
                });
                self.start_command(&nodes, launches.into_iter().map(|(claim, _)| claim).collect(), found.saving);
            }
        }
        for (index, key) in claims.iter().enumerate().filter(|_| proposal.due.is_empty()) {
            let Some(claim) = self.cluster.claims.get(key) else { continue };
            let candidate = &survey.candidates[index];
            let event = if candidate.is_outdated { "DisruptionBlocked" } else { "Unconsolidatable" };
            let detail = self.why_no_move(candidate);
            self.remind(self.about_node_of(claim, Report::debug("node stays").event(event).detail(detail)));
        }
        // Two equally good end states may take turns. A node keeps its standing meanwhile, or neither would ever start.
        let candidates: BTreeSet<&Key> = claims.iter().collect();
        let passed_over =
            self.disruption.wanted.iter().filter(|(key, _)| !proposal.due.is_empty() && candidates.contains(key));
        let passed_over: Vec<(Key, Time)> = passed_over.map(|(key, since)| (key.clone(), *since)).collect();
        self.set_wanted(empty, proposal.due.iter().map(|index| claims[*index].clone()).collect());
        self.disruption.wanted.extend(passed_over);
    }

    /// The candidate, if it is as eligible as when the search began and has gained no pod.
    fn recheck(&mut self, survey: &ConsolidationInput, index: usize, key: &Key) -> Option<Eligible> {
        let claim = self.cluster.claims.get(key).filter(|_| !self.is_paused())?.clone();
        let (pool, candidate) = (self.cluster.pool_of(&claim)?.clone(), &survey.candidates[index]);
        let was_planned =
            |pod: &Arc<Pod>| candidate.pods.iter().any(|known| survey.snapshot.pods[*known].uid == pod.uid);
        self.eligible(&claim, &pool, &PoolOptions::for_disruption(&pool).ok()?)
            .filter(|each| (each.reason == Drifted) == candidate.is_outdated && each.pods.iter().all(was_planned))
    }

    fn set_wanted(&mut self, empty: BTreeSet<Key>, due: BTreeSet<Key>) {
        let state = &mut self.disruption;
        state.wanted = empty
            .iter()
            .chain(&due)
            .map(|key| (key.clone(), state.wanted.get(key).copied().unwrap_or(self.now)))
            .collect();
        let ripening = state.wanted.values().map(|since| *since + SECOND_THOUGHTS).filter(|ripe| *ripe > self.now);
        state.next_round = ripening.fold(state.next_round, Ord::min);
        self.agenda.at(state.next_round, Task::Disrupt);
        // Pods that are evicted now must not land on empty nodes either.
        // And where a budget stays used up, no node is left marked for a move that is not coming.
        let active = state.wanted.values().copied().fold(state.last_command, Ord::max);
        let due = if due.is_empty() || self.now > active + minutes(10) { BTreeSet::new() } else { &due | &empty };
        let changed: Vec<Key> = state.due.symmetric_difference(&due).cloned().collect();
        state.due = due;
        changed.iter().for_each(|claim| self.touch(Kind::NodeClaim, claim));
    }
}
