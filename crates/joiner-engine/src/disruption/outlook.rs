//! What disruption would do with each node, given time: for people, and without doing any of it.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_api::{DisruptionReason, NodePool};
use joiner_model::Node;
use joiner_solver::{Allowance, ConsolidationInput, Move};

use super::Blocker;
use super::budgets::{closure, pool_problem};
use super::candidates::Eligible;
use super::rounds::PoolRound;
use crate::Engine;
use crate::options::PoolOptions;

pub enum NodeVerdict {
    Stays(Blocker),
    /// `step` is an index into the outlook's moves; `None` if the node goes only after those.
    Goes {
        reason: DisruptionReason,
        step: Option<usize>,
        delay: Option<Blocker>,
    },
}

pub struct DisruptionPreview {
    pub input: ConsolidationInput,
    pub moves: Vec<Move>,
    /// By node.
    pub verdicts: BTreeMap<String, NodeVerdict>,
}

impl Engine {
    /// Waiting times, the pause and the pace that budgets set only delay a node; a budget of no nodes keeps it.
    pub(crate) fn disruption_preview(&mut self) -> DisruptionPreview {
        let round = |pool: &Arc<NodePool>| {
            let options = PoolOptions::for_disruption(pool).ok()?;
            let round = PoolRound { pool: pool.clone(), options, standing: self.standing(pool), eligible: Vec::new() };
            Some((pool.metadata.name.clone(), round))
        };
        let mut rounds: BTreeMap<String, PoolRound> = self.cluster.pools.values().filter_map(round).collect();
        let mut verdicts = BTreeMap::new();
        for node in self.cluster.nodes.values() {
            let prospect = self.join_round(node, &mut rounds).unwrap_or_else(NodeVerdict::Stays);
            verdicts.insert(node.metadata.name.clone(), prospect);
        }
        let (mut survey, _) = self.survey(&rounds.into_values().collect::<Vec<_>>());
        survey.allowances.fill(Allowance { at_most: usize::MAX, to_save: usize::MAX, to_update: usize::MAX });
        survey.recently_changed.clear();
        let proposal = joiner_solver::consolidate(&survey, self.settings.solver);
        for (index, candidate) in survey.candidates.iter().enumerate() {
            let Some(prospect) = verdicts.get_mut(&survey.snapshot.hosts[candidate.host].name) else { continue };
            let found = proposal.moves.iter().position(|each| each.removes.contains(&index));
            match prospect {
                NodeVerdict::Goes { step, .. } if found.is_some() || proposal.due.contains(&index) => *step = found,
                _ => *prospect = NodeVerdict::Stays(self.why_no_move(candidate)),
            }
        }
        DisruptionPreview { input: survey, moves: proposal.moves, verdicts }
    }

    fn join_round(&self, node: &Node, rounds: &mut BTreeMap<String, PoolRound>) -> Result<NodeVerdict, Blocker> {
        let claim = self.cluster.claim_of(node).ok_or(Blocker::Unmanaged)?;
        // Another process's command shows only in this condition.
        if self.is_leaving(node) || claim.status.conditions.is_true("DisruptionReason") {
            return Err(Blocker::Leaving);
        }
        let pool = self.cluster.pool_of(claim).filter(|pool| !pool.metadata.is_deleting());
        let pool = pool.ok_or_else(|| Blocker::NoPool(claim.pool().into()))?;
        if pool.spec.replicas.is_some() && self.replicas(pool).is_none() {
            return Err(Blocker::StaticPool);
        }
        let (None, Some(round)) = (pool_problem(pool, self.now), rounds.get_mut(claim.pool())) else {
            return Err(Blocker::BadSettings(pool_problem(pool, self.now).unwrap_or_default()));
        };
        let eligible: Eligible = self.assess(claim, pool, &round.options, false)?;
        let reason = eligible.reason;
        if let Some(blocker) = closure(pool, reason, self.now).filter(|_| round.standing.allowance(reason) == 0) {
            return Err(blocker);
        }
        if reason == DisruptionReason::Underutilized && self.price_of(claim).is_none() {
            return Err(Blocker::NoPrice);
        }
        let in_use =
            (round.standing.available(reason) == 0).then_some(Blocker::BudgetInUse { nodes: round.standing.in_use });
        let waiting = self.assess(claim, pool, &round.options, true).err();
        let delay = self.is_paused().then_some(Blocker::Paused).or(waiting).or(in_use);
        round.eligible.extend(pool.spec.replicas.is_none().then_some(eligible));
        Ok(NodeVerdict::Goes { reason, step: None, delay })
    }
}
