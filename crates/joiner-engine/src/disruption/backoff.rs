//! The pauses after a command has gone wrong: first for its own nodes, and for their pool only once another confirms it.

use std::collections::BTreeMap;
use std::time::Duration;

use joiner_api::{DisruptionReason, Time};
use joiner_model::Key;

use crate::Engine;
use crate::agenda::{Task, backoff, minutes, seconds};

const FIRST_PAUSE: Duration = seconds(30);
const MAX_PAUSE: Duration = minutes(15);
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
    /// After a replacement has failed.
    claims: BTreeMap<Key, Backoff>,
    pools: BTreeMap<String, Backoff>,
    /// By pool, after a move has missed its saving. It pauses only consolidation.
    savings: BTreeMap<String, Backoff>,
}

fn pause(backoff: Option<&Backoff>, now: Time) -> Option<Time> {
    backoff.map(|backoff| backoff.until).filter(|until| now < *until)
}

impl Backoffs {
    /// Until when the claim is not replaced.
    pub fn of_claim(&self, claim: &Key, now: Time) -> Option<Time> {
        pause(self.claims.get(claim), now)
    }

    /// Until when no pod of the pool is moved for this reason.
    pub fn of_pool(&self, pool: &str, reason: DisruptionReason, now: Time) -> Option<Time> {
        let saving = pause(self.savings.get(pool), now).filter(|_| reason == DisruptionReason::Underutilized);
        pause(self.pools.get(pool), now).max(saving)
    }

    pub fn next_end(&self, now: Time) -> Option<Time> {
        let all = self.claims.values().chain(self.pools.values()).chain(self.savings.values());
        all.filter_map(|backoff| pause(Some(backoff), now)).min()
    }

    pub fn expire(&mut self, now: Time) {
        self.claims.retain(|_, backoff| now < backoff.until + MEMORY);
        self.pools.retain(|_, backoff| now < backoff.until.max(backoff.last_failure) + MEMORY);
        self.savings.retain(|_, backoff| now < backoff.until + MEMORY);
    }

    pub fn note_success(&mut self, pool: &str) {
        self.pools.remove(pool);
    }
}

impl Engine {
    /// Commands that run side by side fail together, so one counts against its pool only if it `began` after the last
    /// failure.
    pub(super) fn note_failed_replacement(&mut self, claims: &[Key], pools: &[&str], began: Time) {
        let backoffs = &mut self.disruption.backoffs;
        for claim in claims {
            backoffs.claims.entry(claim.clone()).or_default().fail(self.now, 0);
        }
        for pool in pools {
            let backoff = self.disruption.backoffs.pools.entry(pool.to_string()).or_default();
            if began >= backoff.last_failure {
                backoff.fail(self.now, 1);
            }
            self.recount(pool);
        }
    }

    pub(super) fn note_missed_saving(&mut self, pool: &str) {
        self.disruption.backoffs.savings.entry(pool.into()).or_default().fail(self.now, 0);
        self.recount(pool);
    }

    pub(crate) fn end_backoffs(&mut self, pool: &str) {
        let backoffs = &mut self.disruption.backoffs;
        backoffs.pools.remove(pool);
        backoffs.savings.remove(pool);
        for claim in self.cluster.claims_in(pool) {
            backoffs.claims.remove(&(&claim.metadata).into());
            for pod in self.cluster.pods_on(&claim.status.node_name) {
                self.disruption.stranded.remove(&super::candidates::workload(pod));
            }
        }
        self.look_again_after(Duration::ZERO);
    }

    /// The message for the pool's condition. The pool is looked at again when that is over.
    pub(crate) fn report_backoff(&mut self, pool: &str) -> Option<String> {
        let backoffs = &self.disruption.backoffs;
        let (until, what) = match pause(backoffs.pools.get(pool), self.now) {
            Some(until) => (until, "replacements keep failing, so only empty nodes are removed"),
            None => {
                (pause(backoffs.savings.get(pool), self.now)?, "a move missed its saving, so no pod is consolidated")
            }
        };
        self.agenda.at(until, Task::Pool(pool.into()));
        Some(format!("{what} until {until}"))
    }
}
