//! Records the claims whose instances the cloud is about to take back, or has found to have failed. `actions::notices`
//! adds them, and `controllers::lifecycle` deletes or annotates them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use joiner_api::{NodeClaim, Time};
use joiner_model::Key;

use crate::cloud::Notice;
use crate::time::minutes;

/// A notice that matches no claim is kept for this long.
const EARLY_NOTICE_LIFETIME: Duration = minutes(5);

#[derive(Default)]
pub struct Interruptions {
    /// The claims that are to be deleted at once.
    interrupted: BTreeMap<Key, Notice>,
    /// The claims that are to be annotated for a rebalance.
    at_risk: BTreeSet<Key>,
    /// Notices that may be about an instance which no claim records yet, by instance ID, with when each came.
    early: BTreeMap<String, (Notice, Time)>,
}

impl Interruptions {
    pub fn notice_of(&self, claim: &NodeClaim) -> Option<Notice> {
        self.interrupted.get(&Key::from(&claim.metadata)).copied()
    }

    /// How many claims other than this one are being drained by force.
    pub fn forced_besides(&self, claim: &Key) -> usize {
        self.interrupted.iter().filter(|(key, notice)| notice.forces_drain() && *key != claim).count()
    }

    /// A notice that forces the drain is never replaced by a milder one.
    pub fn note(&mut self, claim: &Key, notice: Notice) {
        if !self.interrupted.get(claim).is_some_and(|known| known.forces_drain()) {
            self.interrupted.insert(claim.clone(), notice);
        }
    }

    pub fn is_at_risk(&self, claim: &Key) -> bool {
        self.at_risk.contains(claim)
    }

    pub fn note_risk(&mut self, claim: &Key) {
        self.at_risk.insert(claim.clone());
    }

    pub fn keep_early(&mut self, instance: String, notice: Notice, now: Time) {
        self.early.insert(instance, (notice, now));
    }

    pub fn take_early(&mut self, instance: &str) -> Option<Notice> {
        self.early.remove(instance).map(|(notice, _)| notice)
    }

    pub fn expire_early(&mut self, now: Time) {
        self.early.retain(|_, (_, at)| now < *at + EARLY_NOTICE_LIFETIME);
    }

    pub fn forget(&mut self, claim: &Key) {
        self.interrupted.remove(claim);
        self.at_risk.remove(claim);
    }
}
