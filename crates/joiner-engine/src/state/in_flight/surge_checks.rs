//! Holds which ReplicaSets have been found able to surge. `controllers::disruption` finds that out, and the view then
//! counts on the surge to satisfy a PodDisruptionBudget.

use std::collections::BTreeMap;
use std::time::Duration;

use joiner_api::Time;
use joiner_model::Key;

use crate::time::minutes;

/// A check is repeated this often, and its answer is dropped after twice as long.
const PERIOD: Duration = minutes(5);

#[derive(Default)]
pub struct SurgeChecks {
    by_replica_set: BTreeMap<Key, Check>,
}

#[derive(Default)]
struct Check {
    asked_at: Time,
    can_surge: bool,
}

impl SurgeChecks {
    pub fn can_surge(&self, replica_set: &Key) -> bool {
        self.by_replica_set.get(replica_set).is_some_and(|check| check.can_surge)
    }

    pub fn is_due(&self, replica_set: &Key, now: Time) -> bool {
        self.by_replica_set.get(replica_set).is_none_or(|check| now >= check.asked_at + PERIOD)
    }

    pub fn note_request(&mut self, replica_set: &Key, now: Time) {
        self.by_replica_set.entry(replica_set.clone()).or_default().asked_at = now;
    }

    /// Returns whether the answer has changed.
    pub fn note_answer(&mut self, replica_set: &Key, can_surge: bool) -> bool {
        let check = self.by_replica_set.get_mut(replica_set);
        check.is_some_and(|check| std::mem::replace(&mut check.can_surge, can_surge) != can_surge)
    }

    pub fn expire(&mut self, now: Time) {
        self.by_replica_set.retain(|_, check| now < check.asked_at + 2 * PERIOD);
    }
}
