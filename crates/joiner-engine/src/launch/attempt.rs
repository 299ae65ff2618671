//! One request, from its preparation to its definite end.

use std::time::Duration;

use joiner_api::{NodeClaim, Time};
use joiner_model::Key;

use super::VISIBILITY_LAG;
use super::stamp::{Stamp, fingerprint};
use crate::agenda::{Task, backoff, minutes, seconds};
use crate::cloud::{Cause, CloudCall, CloudError, CloudReply, CloudResult, Failure, Instance, LaunchSpec};
use crate::{Engine, names};

/// EC2 does not say how long it remembers a token, so an old request is never repeated.
const REPEATABLE_FOR: Duration = minutes(30);

/// A repeat that fails for a lasting cause most likely echoes the first request, so the search after it is short.
const SEARCH_AFTER_REFUSAL: Duration = seconds(20);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Prepare,
    Stamp,
    Send,
    /// Its instances are looked for by their tag.
    Search,
}

#[derive(Clone)]
pub(super) struct Member {
    pub key: Key,
    pub ordinal: usize,
}

pub(super) struct Attempt {
    /// The ordinal is that of no claim in particular.
    pub stamp: Stamp,
    pub members: Vec<Member>,
    pub pool: String,
    /// `None` for an attempt that another process began.
    pub needs: Option<LaunchSpec>,
    pub not_before: Time,
    stage: Stage,
    is_waiting: bool,
    /// Whether this process has sent the request.
    was_sent: bool,
    failures: u32,
    /// The last moment at which a request with an unknown outcome may have been sent.
    doubt_since: Option<Time>,
    /// The errors of a repeat that returned no instance. They stand if the searches find none either.
    unconfirmed: Vec<Failure>,
}

impl Attempt {
    /// With no `needs`, it is another process's, which may have sent it at any time until `now`.
    pub fn new(stamp: Stamp, pool: &str, needs: Option<LaunchSpec>, now: Time) -> Self {
        Self {
            stamp,
            members: Vec::new(),
            pool: pool.into(),
            not_before: now,
            stage: if needs.is_some() { Stage::Prepare } else { Stage::Search },
            is_waiting: false,
            was_sent: false,
            failures: 0,
            doubt_since: needs.is_none().then_some(now),
            unconfirmed: Vec::new(),
            needs,
        }
    }

    pub fn is_in_first_try(&self) -> bool {
        self.failures == 0 && self.stage != Stage::Search
    }

    fn back_off(&mut self, now: Time) {
        self.failures += 1;
        self.not_before = now + backoff(self.failures, Duration::from_millis(250), seconds(10));
    }
}

impl Engine {
    pub(super) fn advance(&mut self, token: &str) {
        let Some(attempt) = self.launches.attempts.get(token).filter(|attempt| !attempt.is_waiting) else { return };
        let (stage, not_before) = (attempt.stage, attempt.not_before);
        if !self.is_due(not_before, Task::Launch) || stage == Stage::Stamp && !self.stamp_members(token) {
            return;
        }
        let Some(attempt) = self.launches.attempts.get(token) else { return };
        let Stamp { order, count, .. } = &attempt.stamp;
        // A dead process's last stamps can arrive late, so a search may still give way to the request.
        let wants_to_send = stage != Stage::Search || !attempt.was_sent;
        let (stage, call) = if let (Stage::Prepare, Some(needs)) = (stage, &attempt.needs) {
            (Stage::Prepare, CloudCall::Prepare(Box::new(needs.clone())))
        } else if wants_to_send && self.may_send(&attempt.stamp) {
            (Stage::Send, CloudCall::Launch { token: token.into(), order: order.clone(), count: *count })
        } else if attempt.doubt_since.is_some() {
            (Stage::Search, CloudCall::List { token: Some(token.into()) })
        } else {
            return self.conclude_attempt(token, Vec::new(), Vec::new());
        };
        let Some(attempt) = self.launches.attempts.get_mut(token) else { return };
        attempt.stage = stage;
        attempt.was_sent |= stage == Stage::Send;
        attempt.is_waiting = true;
        let (token, asked) = (token.to_owned(), self.now);
        self.ask_cloud(call, move |engine, result| engine.attempt_answered(&token, asked, result));
    }

    /// Returns whether all have their stamp. If one can no longer get it, the attempt ends unsent.
    fn stamp_members(&mut self, token: &str) -> bool {
        let Some(attempt) = self.launches.attempts.get(token) else { return false };
        let mut unstamped = Vec::new();
        for Member { key, ordinal } in &attempt.members {
            let claim = self.cluster.claims.get(key);
            if claim.and_then(|claim| Stamp::of(claim)).is_some_and(|stamp| stamp.token == token) {
                continue;
            }
            let stamp = attempt.stamp.for_member(*ordinal);
            let Some(claim) = claim.filter(|claim| wants_instance(claim) && fingerprint(claim) == stamp.prior) else {
                self.conclude_attempt(token, Vec::new(), Vec::new());
                return false;
            };
            unstamped.push((claim.clone(), stamp));
        }
        for (claim, stamp) in &unstamped {
            let mut next = NodeClaim::clone(claim);
            stamp.put_on(&mut next);
            self.save_claim(claim, &next, Vec::new());
        }
        unstamped.is_empty()
    }

    /// Whether every instance that the request could launch has a claim, and one of them still wants it.
    fn may_send(&self, request: &Stamp) -> bool {
        let mut members = 0;
        let mut is_wanted = false;
        for claim in self.cluster.claims.values() {
            let has_token = claim.metadata.annotation(names::LAUNCH).is_some_and(|text| text.contains(&request.token));
            if has_token && Stamp::of(claim).is_some_and(|stamp| stamp.problem.is_none()) {
                members += 1;
                is_wanted |= wants_instance(claim);
            }
        }
        members == request.count && is_wanted && self.now < request.at + REPEATABLE_FOR
    }

    fn attempt_answered(&mut self, token: &str, asked: Time, result: CloudResult) {
        let Some(attempt) = self.launches.attempts.get_mut(token) else { return };
        attempt.is_waiting = false;
        self.agenda.now(Task::Launch);
        match result {
            Ok(CloudReply::Prepared(order)) => {
                attempt.stamp.order = order;
                attempt.stage = Stage::Stamp;
            }
            Ok(CloudReply::Launched { instances, failures }) => self.request_answered(token, instances, failures),
            Ok(CloudReply::Instances(found)) => self.search_answered(token, asked, found),
            Ok(_) => attempt.back_off(self.now),
            Err(error) => self.call_failed(token, error),
        }
    }

    /// AWS does not promise that a repeated token returns its instances, so a reply without any may prove nothing.
    fn request_answered(&mut self, token: &str, instances: Vec<Instance>, failures: Vec<Failure>) {
        let Some(attempt) = self.launches.attempts.get_mut(token) else { return };
        let is_refusal_of_first_try = !failures.is_empty() && attempt.doubt_since.is_none();
        if !instances.is_empty() || is_refusal_of_first_try {
            return self.conclude_attempt(token, instances, failures);
        }
        attempt.stage = Stage::Search;
        attempt.doubt_since = Some(self.now);
        attempt.unconfirmed = failures;
    }

    fn search_answered(&mut self, token: &str, asked: Time, found: Vec<Instance>) {
        let Some(attempt) = self.launches.attempts.get_mut(token) else { return };
        let is_refused = found.is_empty()
            && !attempt.unconfirmed.is_empty()
            && attempt.unconfirmed.iter().all(|failure| failure.cause != Cause::Transient);
        let search_time = if is_refused { SEARCH_AFTER_REFUSAL } else { VISIBILITY_LAG };
        let deadline = attempt.doubt_since.unwrap_or(self.now) + search_time;
        if found.len() >= attempt.stamp.count || asked >= deadline {
            let failures = if found.is_empty() { std::mem::take(&mut attempt.unconfirmed) } else { Vec::new() };
            return self.conclude_attempt(token, found, failures);
        }
        attempt.back_off(self.now);
        let message =
            format!("the launch {token} may have been sent, so its instances are looked for until {deadline}");
        for member in attempt.members.clone() {
            self.show_wait(&member.key, "AwaitingInstance", &message);
        }
    }

    fn call_failed(&mut self, token: &str, error: CloudError) {
        let Some(attempt) = self.launches.attempts.get_mut(token) else { return };
        attempt.back_off(self.now);
        if attempt.stage == Stage::Send && error.is_doubtful {
            attempt.doubt_since = Some(self.now);
        }
        let is_final = error.failure.cause != Cause::Transient;
        // A refusal says nothing about an earlier try whose answer was lost.
        if attempt.stage == Stage::Prepare || is_final && attempt.doubt_since.is_none() {
            return self.conclude_attempt(token, Vec::new(), vec![error.failure]);
        }
        if is_final {
            attempt.stage = Stage::Search;
        }
        for member in attempt.members.clone() {
            self.show_wait(&member.key, error.failure.reason, &error.failure.message);
        }
    }
}

fn wants_instance(claim: &NodeClaim) -> bool {
    !claim.is_launched() && !claim.metadata.is_deleting()
}
