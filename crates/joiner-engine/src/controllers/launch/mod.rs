//! Gets each claim exactly one instance.
//!
//! Identical claims share one request (`grouping`). Before it is sent, each claim gets a *launch record* with the
//! request, its token and the claim's place in it. Whoever finds a full set of records may repeat the request, which
//! launches nothing more. A partial set usually proves that the request was never sent (`inherited`). If it does not,
//! the instances are looked for by their token until they must have shown. Only a definite answer frees a claim for a
//! new token.
//!
//! `attempt` is the state machine of one request, and `results` draws the conclusions from its end.

mod attempt;
pub mod dry_runs;
mod grouping;
mod inherited;
mod results;

use std::collections::BTreeMap;

use joiner_api::{NodeClaim, Status, Time};
use joiner_model::Key;

use self::attempt::{Attempt, AttemptOutcome, AttemptStatus, LaunchStep, MemberStatus};
use self::dry_runs::send_dry_runs;
use self::results::conclude_attempt;
use crate::cloud::{CloudCall, CloudResult};
use crate::objects::claims::wants_instance;
use crate::objects::launch_record::{LaunchRecord, fingerprint};
use crate::outbox::Outbox;
use crate::outbox::pending::CloudPending;
use crate::outbox::queue::Task;
use crate::report::Problem;
use crate::state::State;
use crate::view::View;

#[derive(Default)]
pub struct LaunchController {
    /// The requests that have no definite end yet, by token.
    attempts: BTreeMap<String, Attempt>,
}

impl LaunchController {
    pub fn reconcile(&mut self, state: &mut State, out: &mut Outbox) {
        self.begin_attempts(state, out);
        self.settle_inherited_attempts(state, out);
        for token in self.attempts.keys().cloned().collect::<Vec<_>>() {
            self.advance(&token, state, out);
        }
        send_dry_runs(state, out);
        self.publish_imminence(state);
    }

    pub fn on_reply(&mut self, token: &str, asked_at: Time, result: CloudResult, state: &mut State, out: &mut Outbox) {
        let Some(attempt) = self.attempts.get_mut(token) else { return };
        out.enqueue(Task::Launch);
        match attempt.note_reply(result, asked_at, state.now, &state.provider().timings) {
            AttemptStatus::GoesOn => {}
            AttemptStatus::Waits(problem) => {
                for member in &attempt.members {
                    show_wait(&member.key, &problem, state, out);
                }
            }
            AttemptStatus::Over(outcome) => self.conclude(token, outcome, state, out),
        }
        self.publish_imminence(state);
    }

    /// Lets the pool's attempts take their next step at once. A search keeps its deadline, since an earlier end could
    /// double a launch.
    pub fn end_backoffs(&mut self, pool: &str, now: Time) {
        for attempt in self.attempts.values_mut().filter(|attempt| attempt.pool == pool) {
            attempt.end_backoff(now);
        }
    }

    fn publish_imminence(&self, state: &mut State) {
        state.in_flight.launches.set_imminent(self.attempts.values().any(Attempt::is_in_first_try));
    }

    fn advance(&mut self, token: &str, state: &mut State, out: &mut Outbox) {
        let Some(attempt) = self.attempts.get_mut(token) else { return };
        let Some(not_before) = attempt.not_before() else { return };
        if out.wait_until(not_before, Task::Launch) {
            return;
        }
        let step = attempt.next(member_status(attempt, state.view()));
        let record = &attempt.record;
        let call = match (step, &attempt.spec) {
            (LaunchStep::Prepare, Some(spec)) => CloudCall::Prepare(Box::new(spec.clone())),
            (LaunchStep::Record, _) => return write_records(attempt, state.view(), out),
            (LaunchStep::Send, _) => {
                CloudCall::Launch { token: token.into(), request: record.request.clone(), count: record.count }
            }
            (LaunchStep::Search, _) => CloudCall::List { token: Some(token.into()) },
            (LaunchStep::Abandon | LaunchStep::Prepare, _) => {
                return self.conclude(token, AttemptOutcome::default(), state, out);
            }
        };
        attempt.note_call(step);
        out.ask_cloud(call, CloudPending::Attempt { token: token.into(), asked_at: state.now });
    }

    fn conclude(&mut self, token: &str, outcome: AttemptOutcome, state: &mut State, out: &mut Outbox) {
        if let Some(attempt) = self.attempts.remove(token) {
            conclude_attempt(&attempt, outcome, state, out);
        }
    }
}

fn has_record(claim: &NodeClaim, token: &str) -> bool {
    LaunchRecord::of(claim).is_some_and(|record| record.token == token)
}

fn member_status(attempt: &Attempt, view: View) -> MemberStatus {
    if !attempt.is_prepared() {
        return MemberStatus::Unrecorded;
    }
    let mut is_complete = true;
    for member in attempt.members.iter().filter(|_| attempt.is_recording()) {
        let claim = view.cluster.claims().get(&member.key);
        if claim.is_some_and(|claim| has_record(claim, &attempt.record.token)) {
            continue;
        }
        let prior = attempt.record.members.get(member.ordinal);
        if !claim.is_some_and(|claim| wants_instance(claim) && Some(&fingerprint(claim)) == prior) {
            return MemberStatus::Changed;
        }
        is_complete = false;
    }
    if !is_complete {
        MemberStatus::Unrecorded
    } else if may_send(&attempt.record, view) {
        MemberStatus::Sendable
    } else {
        MemberStatus::Unsendable
    }
}

/// Whether every instance that the request could launch has a claim, and one of those still wants it.
fn may_send(record: &LaunchRecord, view: View) -> bool {
    let mut members = 0;
    let mut is_wanted = false;
    for claim in view.cluster.claims_with_token(&record.token) {
        if LaunchRecord::of(claim).is_some_and(|own| own.problem.is_none()) {
            members += 1;
            is_wanted |= wants_instance(claim);
        }
    }
    members == record.count && is_wanted && view.now < record.at + view.provider().timings.repeatable_for
}

fn write_records(attempt: &Attempt, view: View, out: &mut Outbox) {
    for member in &attempt.members {
        if let Some(claim) =
            view.cluster.claims().get(&member.key).filter(|claim| !has_record(claim, &attempt.record.token))
        {
            let mut next = NodeClaim::clone(claim);
            attempt.record.for_member(member.ordinal).put_on(&mut next);
            out.save_claim(claim, &next, Vec::new());
        }
    }
}

/// Has the claim's condition `Launched` say why it waits.
fn show_wait(key: &Key, why: &Problem, state: &mut State, out: &mut Outbox) {
    let Some(claim) = state.cluster.claims().get(key) else { return };
    if state.in_flight.launches.note_wait(key, why.reason, &why.message) {
        out.enqueue(Task::Claim(key.clone()));
    }
    // The claim's own task writes that condition only until the claim is deleted.
    if claim.metadata.is_deleting() && state.in_flight.launches.is_unsettled(claim) {
        let mut next = NodeClaim::clone(claim);
        next.status.conditions.set(&claim.metadata, state.now, "Launched", Status::Unknown, why.reason, &why.message);
        out.save_claim(claim, &next, Vec::new());
    }
}
