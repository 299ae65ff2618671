//! Voluntary disruption: removing nodes that are empty, outdated or wasteful.
//!
//! Each *round* lists the candidates and the budgets, removes empty nodes itself and leaves the rest to the solver.
//! A node must have been *wanted* gone for 15 seconds, and still be, before a *command* may take it. Commands live only in
//! memory: the taints and conditions that show them are derived from it, so a new process clears them by itself.

mod backoff;
mod blocker;
mod budgets;
mod candidates;
mod commands;
mod drift;
mod elective;
mod marks;
mod outlook;
mod room;
mod rounds;
mod survey;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use joiner_api::Time;
use joiner_model::{Key, Pod};

pub use self::blocker::Blocker;
pub use self::budgets::pool_problem;
pub use self::candidates::disruption_cost;
use self::commands::Command;
pub use self::drift::pool_drift;
pub use self::outlook::{DisruptionPreview, NodeVerdict};
use crate::Engine;
use crate::agenda::{Task, seconds};

/// The least time between two rounds, unless a budget has been freed or a wait has ended.
const ROUND_GAP: Duration = seconds(10);

#[derive(Default)]
pub struct Disruption {
    commands: BTreeMap<u64, Command>,
    /// By the name of each claim that a command removes or waits for.
    command_of: rustc_hash::FxHashMap<Box<str>, u64>,
    is_confirming: bool,
    /// By pool, as of the last survey.
    costs_per_pod: BTreeMap<String, f64>,
    /// By claim: since when it has been wanted gone.
    wanted: BTreeMap<Key, Time>,
    /// Claims whose nodes carry the soft taint, so that evicted pods do not land where they must leave again.
    due: BTreeSet<Key>,
    /// Spot claims that are to be replaced, because their pool has too small a share on demand.
    excess_spot: BTreeSet<Key>,
    /// The sets of claims that the last search meant to remove together.
    planned_moves: Vec<Vec<Key>>,
    /// By node: the last pod event, which is stored on the claim only every few seconds.
    pod_events: BTreeMap<Key, Time>,
    backoffs: backoff::Backoffs,
    /// Commands that have evicted their pods, kept for an hour.
    history: Vec<commands::Past>,
    /// By workload: how many moves have left one of its pods without a node, and when the last did.
    stranded: BTreeMap<u64, (u32, Time)>,
    /// Counts changes to the cluster that could change a search's result.
    revision: u64,
    /// Counts the times that a pod was bound or a node stopped taking pods.
    pub room_changes: u64,
    /// What the last search was given, if it found nothing to do.
    fruitless: Option<u64>,
    /// How many nodes the last round could have disrupted, for each reason.
    eligible: [usize; 3],
    last_command: Time,
    is_searching: bool,
    next_round: Time,
    not_before: Time,
}

impl Disruption {
    fn command_removing(&self, claim: &str) -> Option<&Command> {
        let command = self.commands.get(self.command_of.get(claim)?)?;
        command.claims.iter().any(|key| key.name() == claim).then_some(command)
    }

    fn end_command(&mut self, id: u64) -> Option<Command> {
        let command = self.commands.remove(&id)?;
        command.claims.iter().chain(&command.replacements).for_each(|claim| _ = self.command_of.remove(claim.name()));
        Some(command)
    }

    pub fn is_removing(&self, claim: &str) -> bool {
        self.command_removing(claim).is_some()
    }

    /// Whether a command is under way that removes a claim of this pool.
    pub fn is_busy_with(&self, pool: &str) -> bool {
        self.commands.values().any(|command| command.pools.contains(pool))
    }

    pub fn draining_since(&self, claim: &str) -> Option<Time> {
        self.command_removing(claim)?.draining_since()
    }

    /// Whether the claim is a replacement in a command that is under way.
    pub fn awaits(&self, claim: &Key) -> bool {
        self.command_of
            .get(claim.name())
            .and_then(|id| self.commands.get(id))
            .is_some_and(|command| command.replacements.contains(claim))
    }

    pub fn forget(&mut self, claim: &Key) {
        self.wanted.remove(claim);
        self.due.remove(claim);
    }
}

impl Engine {
    /// Whether the switch that stops all voluntary disruption and collection is on.
    pub(crate) fn is_paused(&self) -> bool {
        self.options.is_paused
    }

    pub(crate) fn cluster_changed(&mut self) {
        self.look_again_after(ROUND_GAP);
        self.review_buffers_soon();
    }

    pub(crate) fn look_again_at(&mut self, when: Time) {
        self.disruption.next_round = self.disruption.next_round.min(when);
        self.agenda.at(self.disruption.next_round, Task::Disrupt);
    }

    fn look_again_after(&mut self, gap: Duration) {
        let state = &mut self.disruption;
        state.revision += 1;
        state.next_round = state.next_round.min((state.not_before + gap).max(self.now + seconds(1) / 2));
        self.agenda.at(state.next_round, Task::Disrupt);
        // Each look goes through all commands, and changes come by the thousand while they run.
        if !state.commands.is_empty() {
            self.agenda.at(self.now + Duration::from_millis(state.commands.len() as u64), Task::Disrupt);
        }
    }

    pub(crate) fn disruption_sees_pod(&mut self, old: Option<&Pod>, new: Option<&Pod>) {
        let presence =
            |pod: Option<&Pod>| pod.filter(|pod| pod.is_active() && !pod.is_daemon()).and_then(|pod| pod.node.clone());
        let room = |pod: Option<&Pod>| {
            pod.and_then(|pod| Some((pod.node.clone()?, pod.is_active(), pod.do_not_disrupt.clone())))
        };
        if room(old) != room(new) {
            self.cluster_changed();
        }
        if presence(old) == presence(new) || !self.is_synced() {
            return;
        }
        self.disruption.room_changes += u64::from(presence(new).is_some());
        for node in presence(old).into_iter().chain(presence(new)).map(|name| Key::from(&*name)) {
            if let Some(claim) = self.cluster.nodes.get(&node).and_then(|node| self.cluster.claim_of(node)) {
                let claim = Key::from(&claim.metadata);
                self.disruption.pod_events.insert(node, self.now);
                self.agenda.at(self.now + seconds(1), Task::Claim(claim));
            }
        }
    }

    pub(crate) fn disrupt(&mut self) {
        self.advance_commands();
        if !self.disruption.is_searching && self.is_due(self.disruption.next_round, Task::Disrupt) {
            self.begin_round();
        }
    }
}
