//! An [`Attempt`] is one request, from its preparation to its definite end. This state machine knows nothing of the
//! rest of the engine; the parent module sends its calls.
//!
//! ```text
//! Prepare → Record → Send ─ instances, or a refusal of the first try ──────────────▶ over
//!                     │ ▲
//!      no answer, or  ▼ │ while the request may be repeated
//!      an empty one   Search ─ all instances found, or they must have shown by now ─▶ over
//! ```
//!
//! `Search` leads back to `Send` only if this process has yet to send the request. Before its first send, an attempt
//! also ends if the preparation fails, or with `Abandon` if its claims no longer want it.
//!
//! An attempt that another process began starts at `Search`, with its outcome unknown.

use std::time::Duration;

use joiner_api::Time;
use joiner_api::provider::Timings;
use joiner_model::Key;

use crate::cloud::{Cause, CloudError, CloudReply, CloudResult, Failure, Instance, LaunchSpec};
use crate::objects::launch_record::LaunchRecord;
use crate::report::Problem;
use crate::time::{backoff, seconds};

/// A repeat that fails for a lasting cause most likely echoes the first request, so the search after it is short.
const SEARCH_AFTER_REFUSAL: Duration = seconds(20);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LaunchStep {
    /// The cloud gets everything ready, and returns the request.
    Prepare,
    /// The launch record is written to each claim.
    Record,
    Send,
    /// The request's instances are looked for by their token.
    Search,
    /// The request has certainly not been sent, and now never will be.
    Abandon,
}

/// What the cluster shows of an attempt's claims.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MemberStatus {
    /// Some claims have yet to get the record.
    Unrecorded,
    /// A claim that lacks the record has changed, and so can never get it.
    Changed,
    /// Every instance that the request could launch has a claim, and one of those still wants it.
    Sendable,
    /// A claim is missing, none wants its instance, or the request is too old to be repeated.
    Unsendable,
}

/// What a reply means for the attempt.
#[derive(Debug)]
pub enum AttemptStatus {
    GoesOn,
    /// The attempt goes on after a pause, and its claims should say why.
    Waits(Problem),
    Over(AttemptOutcome),
}

#[derive(Debug, Default)]
pub struct AttemptOutcome {
    /// These are all that the token has launched or ever will.
    pub instances: Vec<Instance>,
    pub failures: Vec<Failure>,
}

pub struct Member {
    pub key: Key,
    pub ordinal: usize,
}

pub struct Attempt {
    /// The record's ordinal is that of no claim in particular.
    pub record: LaunchRecord,
    pub members: Vec<Member>,
    pub pool: String,
    /// It is `None` for an attempt that another process began.
    pub spec: Option<LaunchSpec>,
    stage: LaunchStep,
    not_before: Time,
    awaits_reply: bool,
    /// Whether this process has sent the request.
    was_sent: bool,
    failures: u32,
    /// The last moment at which a request with an unknown outcome may have been sent.
    outcome_unknown_since: Option<Time>,
    /// The errors of a repeat that returned no instance. They stand if the searches find none either.
    unconfirmed: Vec<Failure>,
}

impl Attempt {
    pub fn new(record: LaunchRecord, pool: &str, spec: LaunchSpec, now: Time) -> Self {
        Self {
            spec: Some(spec),
            stage: LaunchStep::Prepare,
            outcome_unknown_since: None,
            ..Self::inherited(record, pool, now)
        }
    }

    /// Another process may have sent the request at any time until `now`.
    pub fn inherited(record: LaunchRecord, pool: &str, now: Time) -> Self {
        Self {
            record,
            members: Vec::new(),
            pool: pool.into(),
            spec: None,
            stage: LaunchStep::Search,
            not_before: now,
            awaits_reply: false,
            was_sent: false,
            failures: 0,
            outcome_unknown_since: Some(now),
            unconfirmed: Vec::new(),
        }
    }

    pub fn is_in_first_try(&self) -> bool {
        self.failures == 0 && self.stage != LaunchStep::Search
    }

    pub fn is_prepared(&self) -> bool {
        self.stage != LaunchStep::Prepare
    }

    pub fn is_recording(&self) -> bool {
        self.stage == LaunchStep::Record
    }

    /// When the next step may be taken. It is `None` while a call is under way.
    pub fn not_before(&self) -> Option<Time> {
        (!self.awaits_reply).then_some(self.not_before)
    }

    pub fn next(&self, members: MemberStatus) -> LaunchStep {
        // A dead process's last records can arrive late, so a search may still give way to the request.
        let wants_to_send = self.stage != LaunchStep::Search || !self.was_sent;
        match (self.stage, members) {
            (LaunchStep::Prepare, _) => LaunchStep::Prepare,
            (LaunchStep::Record, MemberStatus::Unrecorded) => LaunchStep::Record,
            (_, MemberStatus::Sendable) if wants_to_send => LaunchStep::Send,
            _ if self.outcome_unknown_since.is_some() => LaunchStep::Search,
            _ => LaunchStep::Abandon,
        }
    }

    pub fn note_call(&mut self, step: LaunchStep) {
        self.stage = step;
        self.was_sent |= step == LaunchStep::Send;
        self.awaits_reply = true;
    }

    pub fn end_backoff(&mut self, now: Time) {
        self.not_before = now;
    }

    pub fn note_reply(&mut self, result: CloudResult, asked_at: Time, now: Time, timings: &Timings) -> AttemptStatus {
        self.awaits_reply = false;
        match result {
            Ok(CloudReply::Prepared(request)) => {
                self.record.request = request;
                self.stage = LaunchStep::Record;
                AttemptStatus::GoesOn
            }
            Ok(CloudReply::Launched { instances, failures }) => {
                self.note_launch(AttemptOutcome { instances, failures }, now)
            }
            Ok(CloudReply::Instances(found)) => self.note_search(found, asked_at, now, timings),
            Ok(_) => {
                self.back_off(now);
                AttemptStatus::GoesOn
            }
            Err(error) => self.note_error(error, now),
        }
    }

    /// The cloud does not guarantee that a repeated token returns its instances, so a reply without any may prove
    /// nothing.
    fn note_launch(&mut self, outcome: AttemptOutcome, now: Time) -> AttemptStatus {
        let is_refusal_of_first_try = !outcome.failures.is_empty() && self.outcome_unknown_since.is_none();
        if !outcome.instances.is_empty() || is_refusal_of_first_try {
            return AttemptStatus::Over(outcome);
        }
        self.stage = LaunchStep::Search;
        self.outcome_unknown_since = Some(now);
        self.unconfirmed = outcome.failures;
        AttemptStatus::GoesOn
    }

    fn note_search(&mut self, instances: Vec<Instance>, asked_at: Time, now: Time, timings: &Timings) -> AttemptStatus {
        let is_refused = instances.is_empty()
            && !self.unconfirmed.is_empty()
            && self.unconfirmed.iter().all(|failure| failure.cause != Cause::Transient);
        let search_time = if is_refused { SEARCH_AFTER_REFUSAL } else { timings.visibility_lag };
        let deadline = self.outcome_unknown_since.unwrap_or(now) + search_time;
        if instances.len() >= self.record.count || asked_at >= deadline {
            let failures = if instances.is_empty() { std::mem::take(&mut self.unconfirmed) } else { Vec::new() };
            return AttemptStatus::Over(AttemptOutcome { instances, failures });
        }
        self.back_off(now);
        let token = &self.record.token;
        let message =
            format!("the launch {token} may have been sent, so its instances are looked for until {deadline}");
        AttemptStatus::Waits(Problem::new("AwaitingInstance", message))
    }

    fn note_error(&mut self, error: CloudError, now: Time) -> AttemptStatus {
        self.back_off(now);
        if self.stage == LaunchStep::Send && error.is_doubtful {
            self.outcome_unknown_since = Some(now);
        }
        let is_final = error.failure.cause != Cause::Transient;
        // A refusal says nothing about an earlier try whose answer was lost.
        if self.stage == LaunchStep::Prepare || is_final && self.outcome_unknown_since.is_none() {
            return AttemptStatus::Over(AttemptOutcome { instances: Vec::new(), failures: vec![error.failure] });
        }
        if is_final {
            self.stage = LaunchStep::Search;
        }
        AttemptStatus::Waits(Problem::new(error.failure.reason, error.failure.message))
    }

    fn back_off(&mut self, now: Time) {
        self.failures += 1;
        self.not_before = now + backoff(self.failures, Duration::from_millis(250), seconds(10));
    }
}

#[cfg(test)]
mod tests {
    use super::LaunchStep::*;
    use super::MemberStatus::*;
    use super::*;

    fn attempt(stage: LaunchStep, was_sent: bool, is_unknown: bool) -> Attempt {
        let record = LaunchRecord::new("token".into(), vec!["one".into(), "two".into()], Time(0));
        Attempt {
            stage,
            was_sent,
            outcome_unknown_since: is_unknown.then_some(Time(0)),
            ..Attempt::inherited(record, "pool", Time(0))
        }
    }

    fn failure(cause: Cause) -> Failure {
        Failure { cause, machine: None, reason: "Reason", message: String::new() }
    }

    #[test]
    fn a_request_is_sent_only_with_all_records_and_abandoned_only_if_it_was_never_sent() {
        // Each row has the stage, whether the request was sent, whether its outcome is unknown, the status of its
        // claims, and the next step.
        let cases = [
            (Prepare, false, false, Unrecorded, Prepare),
            (Record, false, false, Unrecorded, Record),
            (Record, false, false, Changed, Abandon),
            (Record, false, false, Unsendable, Abandon),
            (Record, false, false, Sendable, Send),
            (Send, true, false, Sendable, Send),
            (Send, true, false, Unsendable, Abandon),
            (Send, true, true, Sendable, Send),
            (Send, true, true, Unsendable, Search),
            (Search, true, true, Sendable, Search),
            (Search, false, true, Sendable, Send),
            (Search, false, true, Unsendable, Search),
        ];
        for (row, (stage, was_sent, is_unknown, members, expected)) in cases.into_iter().enumerate() {
            assert_eq!(attempt(stage, was_sent, is_unknown).next(members), expected, "row {row}");
        }
    }

    #[test]
    fn only_a_definite_answer_ends_an_attempt() {
        let error = |cause, is_doubtful| CloudError { is_doubtful, failure: failure(cause) };
        let empty = |failures| CloudReply::Launched { instances: Vec::new(), failures };
        let sold_out = || empty(vec![failure(Cause::InsufficientCapacity)]);
        let none_found = || CloudReply::Instances(Vec::new());
        // Each row has the stage, whether the outcome is unknown, the reply, the second at which it comes, and the next
        // step if there is one.
        let cases = [
            (Prepare, false, Err(error(Cause::Transient, true)), 0, None),
            (Send, false, Ok(sold_out()), 0, None),
            (Send, true, Ok(sold_out()), 0, Some(Search)),
            (Send, false, Ok(empty(Vec::new())), 0, Some(Search)),
            (Send, false, Err(error(Cause::TypeDenied, false)), 0, None),
            (Send, true, Err(error(Cause::TypeDenied, false)), 0, Some(Search)),
            (Send, false, Err(error(Cause::Transient, true)), 0, Some(Send)),
            (Search, true, Ok(none_found()), 179, Some(Search)),
            (Search, true, Ok(none_found()), 180, None),
        ];
        for (row, (stage, is_unknown, reply, second, expected)) in cases.into_iter().enumerate() {
            let mut attempt = attempt(stage, true, is_unknown);
            let now = Time(0) + seconds(second);
            let is_over = matches!(
                attempt.note_reply(reply, now, now, &joiner_api::ProviderInfo::PLAIN.timings),
                AttemptStatus::Over(_)
            );
            assert_eq!((!is_over).then(|| attempt.next(Sendable)), expected, "row {row}");
        }
    }
}
