//! Records how far each watch can be trusted: whether it has listed its kind, whether it is broken, and which of
//! Joiner's own writes it has yet to show. `actions::observe` and `actions::writes` update it.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::{Key, Kind};

pub struct Watches {
    unlisted: BTreeSet<Kind>,
    broken: BTreeSet<Kind>,
    unseen_writes: BTreeMap<(Kind, Key), UnseenWrite>,
}

struct UnseenWrite {
    version: u64,
    /// Whether the list that is under way began after the write, and so has the last word.
    precedes_list: bool,
}

impl Watches {
    pub fn new(kinds: impl Iterator<Item = Kind>) -> Self {
        Self { unlisted: kinds.collect(), broken: BTreeSet::new(), unseen_writes: BTreeMap::new() }
    }

    /// Whether every kind has been listed once.
    pub fn is_synced(&self) -> bool {
        self.unlisted.is_empty()
    }

    /// Returns whether this was the kind's first list.
    pub fn note_listed(&mut self, kind: Kind) -> bool {
        self.unlisted.remove(&kind)
    }

    pub fn is_broken(&self, kind: Kind) -> bool {
        self.broken.contains(&kind)
    }

    pub fn first_broken(&self) -> Option<Kind> {
        self.broken.first().copied()
    }

    /// Returns whether that is a change.
    pub fn set_broken(&mut self, kind: Kind, is_broken: bool) -> bool {
        if is_broken { self.broken.insert(kind) } else { self.broken.remove(&kind) }
    }

    pub fn note_own_write(&mut self, kind: Kind, key: &Key, version: u64) {
        self.unseen_writes.insert((kind, key.clone()), UnseenWrite { version, precedes_list: false });
    }

    /// Whether an observation is older than what Joiner's own write returned.
    pub fn is_outdated(&self, kind: Kind, key: &Key, version: Option<u64>) -> bool {
        let write = self.unseen_writes.get(&(kind, key.clone()));
        write.is_some_and(|write| version.is_some_and(|version| version < write.version))
    }

    pub fn note_caught_up(&mut self, kind: Kind, key: &Key) {
        self.unseen_writes.remove(&(kind, key.clone()));
    }

    pub fn begin_list(&mut self, kind: Kind) {
        for ((written_kind, _), write) in &mut self.unseen_writes {
            write.precedes_list |= *written_kind == kind;
        }
    }

    pub fn end_list(&mut self, kind: Kind) {
        self.unseen_writes.retain(|(written_kind, _), write| *written_kind != kind || !write.precedes_list);
    }
}
