//! Removes, by choice, the nodes that are empty, outdated, wasteful or unhealthy, within the budgets.
//!
//! Each *round* (`rounds`) asks the view which nodes are eligible, removes empty nodes itself, and leaves the rest to
//! the solver (`proposals`). Unless it is outdated, a node must have been a candidate for 15 seconds, and still be one,
//! before a *command* may take it. `commands` carries out each command by the state machine in `steps`, and `room`
//! makes its last check. `repairs` comes first in each round, and `terminate_first` takes the nodes whose replacements
//! need their places. `overshoot` takes back claims that have ended up over a limit. `deferral` leaves some
//! drifted nodes out of a search.
//!
//! Commands live only in memory. The taints and conditions that show them are derived from that, so a new process
//! clears them.

mod commands;
mod deferral;
mod overshoot;
mod progress;
mod proposals;
mod repairs;
mod reports;
mod room;
mod rounds;
mod steps;
pub mod surge_checks;
mod terminate_first;

use std::collections::BTreeMap;

use joiner_api::Time;
use joiner_model::Key;

use self::commands::Command;
use self::deferral::Deferral;
use self::overshoot::Overshoot;
use self::progress::Progress;
use self::terminate_first::Wave;
use crate::outbox::Outbox;
use crate::outbox::queue::Task;
use crate::state::State;
use crate::state::in_flight::removals::CommandId;

#[derive(Default)]
pub struct DisruptionController {
    commands: BTreeMap<CommandId, Command>,
    progress: Progress,
    is_checking_room: bool,
    next_room_check: Time,
    is_searching: bool,
    /// The digest of what the last search was given, if it found nothing to do.
    last_empty_search: Option<u64>,
    deferral: Deferral,
    /// The sets of claims that the last search meant to remove together.
    planned_moves: Vec<Vec<Key>>,
    /// What each pool cost for each unit of its disruption cost, as of the last search.
    usd_per_disruption_cost: BTreeMap<String, f64>,
    /// Until when each unhealthy node whose pods found no place is left out of the searches.
    repairs_rest_until: BTreeMap<Key, Time>,
    /// Each pool's last nodes to go before their replacements.
    waves: BTreeMap<String, Wave>,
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
