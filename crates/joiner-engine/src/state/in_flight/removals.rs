//! Records the claims that disruption commands are removing, and their replacements. From the moment that a removal
//! begins, limits and snapshots leave its claims out. The commands' own stages are in `controllers::disruption`.

use std::collections::{BTreeMap, BTreeSet};

use joiner_api::{DisruptionReason, Time};
use joiner_model::Key;
use rustc_hash::FxHashMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CommandId(pub u64);

#[derive(Clone)]
pub struct Removal {
    pub reason: DisruptionReason,
    pub claims: Vec<Key>,
    pub replacements: Vec<Key>,
    /// The names of the existing nodes on which the plan has room for some of the pods.
    pub destinations: BTreeSet<String>,
    /// Whether the claims go before their replacements, which need their places.
    pub terminates_first: bool,
    /// The pools of `claims`.
    pub pools: BTreeSet<String>,
    /// When the claims began to be deleted.
    pub draining_since: Option<Time>,
}

#[derive(Default)]
pub struct Removals {
    by_command: BTreeMap<CommandId, Removal>,
    /// The command that removes each claim or waits for it, by the claim's name.
    command_of: FxHashMap<Box<str>, CommandId>,
    /// The claims over a limit whose deletion has been asked for, with no command.
    taken_back: BTreeSet<Key>,
    room_changes: u64,
}

impl Removals {
    pub fn count(&self) -> usize {
        self.by_command.len()
    }

    pub fn get(&self, id: CommandId) -> Option<&Removal> {
        self.by_command.get(&id)
    }

    /// The removal that takes this claim away.
    pub fn of(&self, claim: &str) -> Option<&Removal> {
        let removal = self.by_command.get(self.command_of.get(claim)?)?;
        removal.claims.iter().any(|key| key.name() == claim).then_some(removal)
    }

    pub fn is_removing(&self, claim: &str) -> bool {
        self.of(claim).is_some()
    }

    pub fn is_replacement(&self, claim: &Key) -> bool {
        let removal = self.command_of.get(claim.name()).and_then(|id| self.by_command.get(id));
        removal.is_some_and(|removal| removal.replacements.contains(claim))
    }

    pub fn is_destination(&self, node: &str) -> bool {
        self.by_command.values().any(|removal| removal.destinations.contains(node))
    }

    /// Whether some claim of this pool is being removed.
    pub fn is_busy_with(&self, pool: &str) -> bool {
        self.by_command.values().any(|removal| removal.pools.contains(pool))
    }

    pub fn begin(&mut self, id: CommandId, removal: Removal) {
        // Another command may have counted on room on these nodes.
        self.note_room_change();
        for claim in removal.claims.iter().chain(&removal.replacements) {
            self.command_of.insert(claim.name().into(), id);
        }
        self.by_command.insert(id, removal);
    }

    pub fn begin_drain(&mut self, id: CommandId, now: Time) {
        if let Some(removal) = self.by_command.get_mut(&id) {
            removal.draining_since = Some(now);
        }
    }

    pub fn end(&mut self, id: CommandId) -> Option<Removal> {
        let removal = self.by_command.remove(&id)?;
        for claim in removal.claims.iter().chain(&removal.replacements) {
            self.command_of.remove(claim.name());
        }
        Some(removal)
    }

    pub fn taken_back(&self) -> &BTreeSet<Key> {
        &self.taken_back
    }

    /// Returns whether one of the claims is new.
    pub fn set_taken_back(&mut self, claims: BTreeSet<Key>) -> bool {
        let has_new = !claims.is_subset(&self.taken_back);
        if has_new {
            self.note_room_change();
        }
        self.taken_back = claims;
        has_new
    }

    /// How often a pod has been bound, or a node has stopped taking pods. Either may take room that a command counts
    /// on.
    pub fn room_changes(&self) -> u64 {
        self.room_changes
    }

    pub fn note_room_change(&mut self) {
        self.room_changes += 1;
    }
}
