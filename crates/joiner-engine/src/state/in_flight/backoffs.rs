//! Keeps the pauses after a disruption command has gone wrong: first for its own nodes, and for their pool only once a
//! second command fails. `controllers::disruption` waits them out.

use std::collections::BTreeMap;
use std::time::Duration;

use joiner_api::{DisruptionReason, Time};
use joiner_model::Key;

use super::removals::Removal;
use crate::time::{backoff, minutes, seconds};

const FIRST_PAUSE: Duration = seconds(30);

const MAX_PAUSE: Duration = minutes(15);

/// Each try at a node that cannot be tainted may launch a replacement for nothing.
const UNWRITABLE_PAUSE: Duration = minutes(60);

/// Failures further apart than this are not counted as being in a row.
const MEMORY: Duration = minutes(60);

#[derive(Clone, Copy, Default)]
struct Backoff {
    failures: u32,
    last_failure: Time,
    until: Time,
}

impl Backoff {
    /// The first `free` failures in a row cause no pause.
    fn fail(&mut self, now: Time, free: u32) {
        self.failures += 1;
        self.last_failure = now;
        if self.failures > free {
            self.until = now + backoff(self.failures - free, FIRST_PAUSE, MAX_PAUSE);
        }
    }
}

#[derive(Default)]
pub struct Backoffs {
    /// These follow a failed replacement.
    claims: BTreeMap<Key, Backoff>,
    pools: BTreeMap<String, Backoff>,
    /// These follow a move that missed its saving, and pause only a pool's consolidation.
    savings: BTreeMap<String, Backoff>,
    /// Until when each claim is left alone, because a command could not taint its node.
    unwritable: BTreeMap<Key, Time>,
}

fn pause(backoff: Option<&Backoff>, now: Time) -> Option<Time> {
    backoff.map(|backoff| backoff.until).filter(|until| now < *until)
}

/// Why a pool is backing off, for its condition.
pub struct PoolBackoff {
    pub until: Time,
    pub message: String,
}

impl Backoffs {
    /// Until when the claim is not replaced.
    pub fn of_claim(&self, claim: &Key, now: Time) -> Option<Time> {
        pause(self.claims.get(claim), now)
    }

    pub fn is_unwritable(&self, claim: &Key, now: Time) -> bool {
        self.unwritable.get(claim).is_some_and(|until| now < *until)
    }

    /// Until when no pod of the pool is moved for this reason.
    pub fn of_pool(&self, pool: &str, reason: DisruptionReason, now: Time) -> Option<Time> {
        let saving = pause(self.savings.get(pool), now).filter(|_| reason == DisruptionReason::Underutilized);
        pause(self.pools.get(pool), now).max(saving)
    }

    pub fn next_end(&self, now: Time) -> Option<Time> {
        let all = self.claims.values().chain(self.pools.values()).chain(self.savings.values());
        let ends = all.map(|backoff| backoff.until).chain(self.unwritable.values().copied());
        ends.filter(|until| now < *until).min()
    }

    pub fn describe(&self, pool: &str, now: Time) -> Option<PoolBackoff> {
        let (until, what) = match pause(self.pools.get(pool), now) {
            Some(until) => (until, "replacements keep failing, so only empty nodes are removed"),
            None => (pause(self.savings.get(pool), now)?, "a move missed its saving, so no pod is consolidated"),
        };
        Some(PoolBackoff { until, message: format!("{what} until {until}") })
    }

    pub fn expire(&mut self, now: Time) {
        self.claims.retain(|_, backoff| now < backoff.until + MEMORY);
        self.pools.retain(|_, backoff| now < backoff.until.max(backoff.last_failure) + MEMORY);
        self.savings.retain(|_, backoff| now < backoff.until + MEMORY);
        self.unwritable.retain(|_, until| now < *until);
    }

    pub fn note_success(&mut self, pool: &str) {
        self.pools.remove(pool);
    }

    /// Commands that run side by side fail together, so one counts against its pool only if it `began` after the last
    /// failure.
    pub fn note_failed_replacement(&mut self, removal: &Removal, began: Time, now: Time) {
        for claim in &removal.claims {
            self.claims.entry(claim.clone()).or_default().fail(now, 0);
        }
        for pool in &removal.pools {
            let backoff = self.pools.entry(pool.clone()).or_default();
            if began >= backoff.last_failure {
                backoff.fail(now, 1);
            }
        }
    }

    pub fn note_unwritable(&mut self, claim: Key, now: Time) {
        self.unwritable.insert(claim, now + UNWRITABLE_PAUSE);
    }

    pub fn note_missed_saving(&mut self, pool: &str, now: Time) {
        self.savings.entry(pool.into()).or_default().fail(now, 0);
    }

    pub fn clear_pool(&mut self, pool: &str) {
        self.pools.remove(pool);
        self.savings.remove(pool);
    }

    pub fn clear_claim(&mut self, claim: &Key) {
        self.claims.remove(claim);
        self.unwritable.remove(claim);
    }
}
