//! Records how far the launch of each unlaunched claim has come. `controllers::launch` moves it on,
//! `controllers::lifecycle` writes the result to the claim, and `controllers::termination` waits for it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use joiner_api::{NodeClaim, Time};
use joiner_model::Key;

use crate::cloud::{Cause, Failure, Instance};
use crate::objects::launch_record::LaunchRecord;
use crate::time::{backoff, seconds};

/// The longest pause between two requests for one claim.
const MAX_PAUSE: Duration = seconds(10);
/// So many requests that each narrowed the choices may follow each other at once.
const MAX_QUICK_TRIES: u32 = 60;

#[derive(Default)]
pub struct Launches {
    by_claim: BTreeMap<Key, Progress>,
    is_imminent: bool,
}

#[derive(Default)]
struct Progress {
    is_in_attempt: bool,
    /// The tokens that certainly gave the claim no instance.
    void_tokens: BTreeSet<String>,
    unrecorded: Option<Launched>,
    /// If its cause is [`Cause::Transient`], the failure is why the claim waits, and shows in the condition `Launched`.
    failure: Option<Failure>,
    /// The highest priority among the pods that the claim was planned for.
    priority: i32,
    failures: u32,
    not_before: Time,
}

#[derive(Clone)]
pub struct Launched {
    pub token: String,
    pub instance: Instance,
}

impl Launches {
    /// Whether an instance that the claim does not record may yet be found for it. The instance of an unreadable record
    /// is never found, and garbage collection removes it once the claim is gone.
    pub fn is_unsettled(&self, claim: &NodeClaim) -> bool {
        let has_open_record = || self.open_record(claim).is_some_and(|record| record.problem.is_none());
        !claim.is_launched() && (has_open_record() || self.is_under_way(&(&claim.metadata).into()))
    }

    /// Whether some launch is on its first try, and so about to change what a pass would decide.
    pub fn is_imminent(&self) -> bool {
        self.is_imminent
    }

    pub fn is_under_way(&self, claim: &Key) -> bool {
        self.by_claim.get(claim).is_some_and(|progress| progress.is_in_attempt || progress.unrecorded.is_some())
    }

    /// The claim's launch record, unless that is known to have given it no instance.
    pub fn open_record(&self, claim: &NodeClaim) -> Option<LaunchRecord> {
        let progress = self.by_claim.get(&Key::from(&claim.metadata));
        let is_void =
            |record: &LaunchRecord| progress.is_some_and(|progress| progress.void_tokens.contains(&record.token));
        LaunchRecord::of(claim).filter(|record| record.problem.is_some() || !is_void(record))
    }

    /// The instance that was launched for the claim, and is yet to be written to it.
    pub fn unrecorded(&self, claim: &Key) -> Option<&Launched> {
        self.by_claim.get(claim)?.unrecorded.as_ref()
    }

    pub fn has_unrecorded(&self) -> bool {
        self.by_claim.values().any(|progress| progress.unrecorded.is_some())
    }

    pub fn failure(&self, claim: &Key) -> Option<&Failure> {
        self.by_claim.get(claim)?.failure.as_ref()
    }

    /// It is `None` if this process has neither planned the claim nor tried to launch it.
    pub fn priority(&self, claim: &Key) -> Option<i32> {
        Some(self.by_claim.get(claim)?.priority)
    }

    pub fn not_before(&self, claim: &Key) -> Time {
        self.by_claim.get(claim).map_or(Time::default(), |progress| progress.not_before)
    }

    fn progress(&mut self, claim: &Key) -> &mut Progress {
        self.by_claim.entry(claim.clone()).or_default()
    }

    pub fn set_imminent(&mut self, is_imminent: bool) {
        self.is_imminent = is_imminent;
    }

    pub fn set_priority(&mut self, claim: &Key, priority: i32) {
        self.progress(claim).priority = priority;
    }

    pub fn note_attempt(&mut self, claim: &Key) {
        self.progress(claim).is_in_attempt = true;
    }

    pub fn note_instance(&mut self, claim: &Key, launched: Launched) {
        let progress = self.progress(claim);
        progress.is_in_attempt = false;
        progress.unrecorded = Some(launched);
    }

    /// The token certainly gave the claim no instance, so the claim is free for another.
    pub fn note_void_token(&mut self, claim: &Key, token: &str) {
        let progress = self.progress(claim);
        progress.is_in_attempt = false;
        progress.void_tokens.insert(token.into());
    }

    /// The next try follows at once if the failure `has_narrowed` the choices, and after a back-off if not.
    pub fn note_failure(&mut self, claim: &Key, now: Time, failure: Option<Failure>, has_narrowed: bool) {
        let progress = self.progress(claim);
        progress.failure = failure;
        progress.failures += 1;
        let pauses = progress.failures.saturating_sub(if has_narrowed { MAX_QUICK_TRIES } else { 0 });
        progress.not_before = if pauses == 0 { now } else { now + backoff(pauses, seconds(1) / 4, MAX_PAUSE) };
    }

    /// Records why the claim waits, and returns whether that is a change.
    pub fn note_wait(&mut self, claim: &Key, reason: &'static str, message: &str) -> bool {
        let progress = self.progress(claim);
        let is_known =
            progress.failure.as_ref().is_some_and(|known| known.cause == Cause::Transient && known.message == message);
        if !is_known {
            progress.failure =
                Some(Failure { cause: Cause::Transient, machine: None, reason, message: message.into() });
        }
        !is_known
    }

    pub fn end_backoff(&mut self, claim: &Key, now: Time) {
        if let Some(progress) = self.by_claim.get_mut(claim) {
            progress.failures = 0;
            progress.not_before = now;
        }
    }

    pub fn forget(&mut self, claim: &Key) {
        self.by_claim.remove(claim);
    }
}
