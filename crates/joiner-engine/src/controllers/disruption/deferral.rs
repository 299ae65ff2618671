//! Leaves drifted nodes out of a search, for two reasons.
//!
//! While thousands of nodes have drifted, that keeps the search small. All of those must go in any case, so only the
//! next few need a plan. If those few have no place for their pods, the searches take in all nodes until that has passed.
//!
//! And a search plans consolidation as if its drifted nodes were replaced. If those must wait for a failing zone,
//! consolidation needs a search without them.

use std::time::Duration;

use joiner_api::{DisruptionReason, Time};
use joiner_model::Key;

use crate::time::minutes;
use crate::view::View;
use crate::view::candidates::Eligible;
use crate::view::consolidation::PoolRound;

/// A search plans for at most this many drifted nodes beyond those that the budgets let go now.
const MAX_PLANNED_AHEAD: usize = 500;
/// This is long enough for a node to be found, be a candidate for 15 seconds, and be found again.
const CONSOLIDATIONS_TURN: Duration = minutes(1);

#[derive(Default)]
pub struct Deferral {
    /// The claims that the last search left out.
    claims: Vec<Key>,
    /// For how many drifted nodes that search should have found a move. It is 0 if too few wait for this to matter.
    expected_removals: usize,
    has_fallen_short: bool,
    /// Until when the drifted nodes whose moves have had to wait are left out.
    consolidations_turn_ends: Time,
}

/// A pool's drifted nodes that are eligible.
struct Line {
    going: usize,
    waiting: usize,
}

/// Only a node with this condition is closed to the pods of a search in which it is no candidate.
fn is_drifted(node: &Eligible) -> bool {
    node.must_go() && node.claim.status.conditions.is_true("Drifted")
}

fn line_of(round: &PoolRound) -> Line {
    let drifted = round.eligible.iter().filter(|each| is_drifted(each)).count();
    let going = drifted.min(round.budget.available(DisruptionReason::Drifted));
    Line { going, waiting: drifted - going }
}

impl Deferral {
    /// Returns whether the turn has begun now.
    pub fn give_consolidation_a_turn(&mut self, now: Time) -> bool {
        let begins = now >= self.consolidations_turn_ends;
        if begins {
            self.consolidations_turn_ends = now + CONSOLIDATIONS_TURN;
        }
        begins
    }

    /// During consolidation's turn, takes the drifted nodes whose moves have had to wait out of the rounds.
    pub fn leave_out_held_up(&self, rounds: &mut [PoolRound], view: View) {
        if view.now >= self.consolidations_turn_ends {
            return;
        }
        let is_held_up = |node: &Eligible| view.in_flight.candidates.last_held_up(&node.key()).is_some();
        for round in rounds {
            round.eligible.retain(|each| !(is_drifted(each) && is_held_up(each)));
        }
    }

    /// Takes the drifted nodes that are last in line out of the rounds.
    pub fn begin_search(&mut self, rounds: &mut [PoolRound]) {
        let lines: Vec<Line> = rounds.iter().map(line_of).collect();
        let waiting: usize = lines.iter().map(|line| line.waiting).sum();
        let is_large = waiting > MAX_PLANNED_AHEAD;
        self.claims.clear();
        self.expected_removals = if is_large { lines.iter().map(|line| line.going).sum() } else { 0 };
        if !is_large || self.has_fallen_short {
            return;
        }
        for (round, line) in rounds.iter_mut().zip(lines) {
            let planned = line.going + line.waiting * MAX_PLANNED_AHEAD / waiting;
            let drifted = round.eligible.iter().enumerate().filter(|(_, each)| is_drifted(each));
            let Some(first) = drifted.map(|(at, _)| at).nth(planned) else { continue };
            self.claims.extend(round.eligible.extract_if(first.., |each| is_drifted(each)).map(|each| each.key()));
        }
    }

    pub fn end_search(&mut self, removals: usize) {
        self.has_fallen_short = removals < self.expected_removals;
    }

    pub fn claims(&self) -> &[Key] {
        &self.claims
    }

    /// Whether the last search may have missed moves because of what it left out.
    pub fn must_search_again(&self) -> bool {
        self.has_fallen_short && !self.claims.is_empty()
    }
}
