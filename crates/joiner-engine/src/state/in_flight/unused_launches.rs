//! Counts the launches whose nodes took none of the pods that they were for. After two in a row, the next one waits.
//! `actions::assignments` counts them for pods, and `controllers::buffers` for units.

use std::collections::BTreeMap;
use std::time::Duration;

use joiner_api::Time;
use joiner_model::Pod;

use crate::time::{backoff, minutes, seconds};

const MEMORY: Duration = minutes(120);

/// The unused launches in a row for one kind of pod, or for one buffer.
#[derive(Default)]
pub struct UnusedStreak {
    launches: u32,
    last: Time,
    cause: Option<String>,
}

impl UnusedStreak {
    pub fn launches(&self) -> u32 {
        self.launches
    }

    pub fn last(&self) -> Time {
        self.last
    }

    pub fn cause(&self) -> Option<&str> {
        self.cause.as_deref()
    }

    /// The nodes of one plan fail together, so a node counts only if it was `launched` after the last one failed.
    pub fn note_launch(&mut self, now: Time, launched: Time, cause: Option<String>) {
        if self.last < launched + seconds(1) {
            *self = Self { launches: self.launches + 1, last: now, cause };
        }
    }

    pub fn reset(&mut self) {
        self.launches = 0;
    }

    /// Until when no node is launched, if that is still ahead. One unused launch alone causes no pause.
    pub fn paused_until(&self, now: Time) -> Option<Time> {
        if self.launches < 2 {
            return None;
        }
        let until = self.last + backoff(self.launches - 1, minutes(2), minutes(15));
        (now < until).then_some(until)
    }
}

#[derive(Default)]
pub struct UnusedLaunches {
    by_fingerprint: BTreeMap<u32, UnusedStreak>,
    /// When a user last asked for a retry.
    cleared_at: Time,
}

impl UnusedLaunches {
    pub fn of(&self, pod: &Pod) -> Option<&UnusedStreak> {
        // A fingerprint takes time to compute, and there is rarely any streak.
        if self.by_fingerprint.is_empty() {
            return None;
        }
        self.by_fingerprint.get(&pod.fingerprint())
    }

    pub fn note_launch(&mut self, pod: &Pod, now: Time, launched: Time, cause: Option<String>) {
        self.by_fingerprint.entry(pod.fingerprint()).or_default().note_launch(now, launched, cause);
    }

    pub fn note_binding(&mut self, pod: &Pod) {
        if !self.by_fingerprint.is_empty() {
            self.by_fingerprint.remove(&pod.fingerprint());
        }
    }

    pub fn expire(&mut self, now: Time) {
        self.by_fingerprint.retain(|_, streak| now < streak.last + MEMORY);
    }

    /// Streaks whose cause is unknown keep their pause, since no correction can have cured them.
    pub fn forget_explained(&mut self) {
        self.by_fingerprint.retain(|_, streak| streak.cause.is_none());
    }

    pub fn clear(&mut self, now: Time) {
        *self = Self { cleared_at: now, ..Self::default() };
    }

    pub fn cleared_at(&self) -> Time {
        self.cleared_at
    }
}
