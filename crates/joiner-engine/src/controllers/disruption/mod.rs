//! Removes, by choice, the nodes that are empty, outdated or wasteful, within the budgets.
//!
//! Each *round* (`rounds`) asks the view which nodes are eligible, removes empty nodes itself, and leaves the rest to
//! the solver (`proposals`). Unless it is outdated, a node must have been a candidate for 15 seconds, and still be one,
//! before a *command* may take it. `commands` carries out each command by the state machine in `steps`, and `room`
//! makes its last check. `overshoot` takes back claims that have ended up over a limit.
//!
//! Commands live only in memory. The taints and conditions that show them are derived from that, so a new process
//! clears them.

mod commands;
mod overshoot;
mod proposals;
mod reports;
mod room;
mod rounds;
mod steps;
pub mod surge_checks;

use std::collections::BTreeMap;

use joiner_api::Time;
use joiner_model::Key;

use self::commands::Command;
use self::overshoot::Overshoot;
use crate::outbox::Outbox;
use crate::outbox::queue::Task;
use crate::state::State;
use crate::state::in_flight::removals::CommandId;

#[derive(Default)]
pub struct DisruptionController {
    commands: BTreeMap<CommandId, Command>,
    /// When the last command began.
    last_command: Time,
    is_checking_room: bool,
    is_searching: bool,
    /// The digest of what the last search was given, if it found nothing to do.
    last_empty_search: Option<u64>,
    /// The sets of claims that the last search meant to remove together.
    planned_moves: Vec<Vec<Key>>,
    /// What each pool cost for each unit of its disruption cost, as of the last search.
    usd_per_disruption_cost: BTreeMap<String, f64>,
    overshoot: Overshoot,
}

impl DisruptionController {
    pub fn reconcile(&mut self, state: &mut State, out: &mut Outbox) {
        self.advance_commands(state, out);
        if !self.is_searching && !out.wait_until(out.next_round(), Task::Disrupt) {
            self.begin_round(state, out);
        }
    }
}
