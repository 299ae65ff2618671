//! Records the new nodes that are kept shut to ordinary pods for a moment. `actions::holds` begins and ends each hold.

use std::collections::BTreeMap;
use std::time::Duration;

use joiner_api::Time;
use joiner_model::Key;

use crate::time::seconds;

/// A hold ends this long after registration, whatever else happens. A node may need some pod that Joiner knows nothing
/// of.
const MAX_HOLD: Duration = seconds(45);
/// How long a node that could take other pods waits for those of its DaemonSets.
const MAX_DAEMON_WAIT: Duration = seconds(10);

#[derive(Default)]
pub struct Holds {
    by_claim: BTreeMap<Key, Hold>,
}

#[derive(Clone, Copy)]
pub struct Hold {
    pub until: Time,
    /// The end of the wait for DaemonSets' pods. It is `None` until the hold is all that keeps pods off the node.
    pub daemons_until: Option<Time>,
}

impl Holds {
    pub fn get(&self, claim: &Key) -> Option<Hold> {
        self.by_claim.get(claim).copied()
    }

    /// Returns the latest end of the hold. A hold that has begun already keeps its end.
    pub fn begin(&mut self, claim: &Key, now: Time) -> Time {
        self.by_claim.entry(claim.clone()).or_insert(Hold { until: now + MAX_HOLD, daemons_until: None }).until
    }

    pub fn begin_wait_for_daemons(&mut self, claim: &Key, now: Time) {
        if let Some(hold) = self.by_claim.get_mut(claim) {
            hold.daemons_until.get_or_insert(now + MAX_DAEMON_WAIT);
        }
    }

    /// Returns whether there was a hold.
    pub fn end(&mut self, claim: &Key) -> bool {
        self.by_claim.remove(claim).is_some()
    }
}
