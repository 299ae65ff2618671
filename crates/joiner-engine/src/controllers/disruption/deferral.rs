//! Keeps the search small while thousands of nodes have drifted. All of those must go in any case, so only the next
//! few need a plan.

use joiner_api::DisruptionReason;
use joiner_model::Key;

use crate::view::candidates::Eligible;
use crate::view::consolidation::PoolRound;

/// A search plans for at most this many drifted nodes beyond those that the budgets let go now.
const MAX_PLANNED_AHEAD: usize = 500;

#[derive(Debug, Default)]
pub struct Deferral {
    pub claims: Vec<Key>,
    /// How many drifted nodes the search should find a move for. If it finds fewer, the deferred ones need their turn.
    pub expected_removals: usize,
}

/// Only a node with this condition is closed to the pods of a search in which it is no candidate.
fn is_drifted(node: &Eligible) -> bool {
    node.must_go() && node.claim.status.conditions.is_true("Drifted")
}

/// Takes the drifted nodes that are last in line out of the rounds.
pub fn defer_drifted(rounds: &mut [PoolRound]) -> Deferral {
    let drifted = |round: &PoolRound| round.eligible.iter().filter(|each| is_drifted(each)).count();
    let going = |round: &PoolRound| drifted(round).min(round.budget.available(DisruptionReason::Drifted));
    let waiting: usize = rounds.iter().map(|round| drifted(round) - going(round)).sum();
    let mut deferral = Deferral::default();
    if waiting <= MAX_PLANNED_AHEAD {
        return deferral;
    }
    for round in rounds {
        deferral.expected_removals += going(round);
        let planned = going(round) + (drifted(round) - going(round)) * MAX_PLANNED_AHEAD / waiting;
        let mut seen = 0;
        let is_deferred = |each: &mut Eligible| {
            seen += usize::from(is_drifted(each));
            is_drifted(each) && seen > planned
        };
        deferral.claims.extend(round.eligible.extract_if(.., is_deferred).map(|each| each.key()));
    }
    deferral
}
