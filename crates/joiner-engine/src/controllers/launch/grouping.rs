//! Decides which claims are ready to launch, and which of them share a request. Each group becomes an `Attempt`, which
//! the parent module advances.

use std::sync::Arc;
use std::time::Duration;

use joiner_api::{NodeClaim, Time};
use joiner_model::{Key, Kind};

use super::attempt::{Attempt, Member};
use super::{LaunchController, show_wait};
use crate::actions::claims::delete_claim;
use crate::cloud::{Cause, LaunchSpec};
use crate::names;
use crate::objects::claims::{class_name, is_draft};
use crate::objects::launch_record::{LaunchRecord, fingerprint};
use crate::outbox::Outbox;
use crate::outbox::queue::Task;
use crate::report::{Problem, Report};
use crate::state::State;
use crate::time::seconds;
use crate::view::View;
use crate::view::launch_choices::NoLaunch;

/// A claim waits at most this long for those of more important pods to be launched.
const PRECEDENCE: Duration = seconds(5);

/// A claim waits at most this long for others to be created, since a webhook may hold them up.
const WAIT_FOR_DRAFTS: Duration = seconds(3);

/// Each launch record names all of its request's claims, in 19 bytes each.
const MAX_PER_REQUEST: usize = 100;

struct AlikeClaims {
    spec: LaunchSpec,
    claims: Vec<Arc<NodeClaim>>,
}

impl LaunchController {
    pub(super) fn begin_attempts(&mut self, state: &mut State, out: &mut Outbox) {
        let claims: Vec<Arc<NodeClaim>> = state.cluster.unlaunched_claims().cloned().collect();
        let drafts_expected_until = drafts_expected_until(&claims, out);
        let first_in_line = highest_fresh_priority(&claims, state.view());
        let mut groups: Vec<AlikeClaims> = Vec::new();
        for claim in claims {
            if is_draft(&claim) || state.in_flight.launches.is_under_way(&(&claim.metadata).into()) {
                continue;
            }
            if let Some(record) = state.in_flight.launches.open_record(&claim) {
                self.resume(&claim, record, state, out);
                continue;
            }
            if out.wait_until(drafts_expected_until.min(claim.metadata.created() + WAIT_FOR_DRAFTS), Task::Launch) {
                continue;
            }
            match state.view().launch_spec(&claim) {
                Ok(spec) => {
                    if !out.wait_until(earliest_try(&claim, first_in_line, state.view()), Task::Launch) {
                        add_to_group(&mut groups, spec, claim);
                    }
                }
                Err(obstacle) => cancel_or_wait(&claim, obstacle, state, out),
            }
        }
        for group in groups {
            self.begin_attempt(group, state, out);
        }
    }

    fn begin_attempt(&mut self, AlikeClaims { spec, claims }: AlikeClaims, state: &mut State, out: &mut Outbox) {
        let token = format!("joiner-{:032x}", out.rng().u128(..));
        let record =
            LaunchRecord::new(token.clone(), claims.iter().map(|claim| fingerprint(claim)).collect(), state.now);
        let mut attempt = Attempt::new(record, claims[0].pool(), spec, state.now);
        for (ordinal, claim) in claims.iter().enumerate() {
            add_member(&mut attempt, claim, ordinal, state);
        }
        self.attempts.insert(token, attempt);
    }

    /// Takes over a launch that another process began.
    fn resume(&mut self, claim: &NodeClaim, record: LaunchRecord, state: &mut State, out: &mut Outbox) {
        if let Some(problem) = &record.problem {
            let message = format!(
                "{} cannot be read ({problem}), so the claim may have an instance, and is deleted at its launch deadline",
                names::LAUNCH
            );
            let why = Problem::new("LaunchRecordUnreadable", message);
            show_wait(&(&claim.metadata).into(), &why, state, out);
            let report = Report::error("could not read a launch record").about_claim(claim);
            return out.report_throttled(report.event(why.reason).detail(why.message));
        }
        let ordinal = record.ordinal;
        let attempt = self
            .attempts
            .entry(record.token.clone())
            .or_insert_with(|| Attempt::inherited(record, claim.pool(), state.now));
        add_member(attempt, claim, ordinal, state);
    }
}

fn add_member(attempt: &mut Attempt, claim: &NodeClaim, ordinal: usize, state: &mut State) {
    let key = Key::from(&claim.metadata);
    state.in_flight.launches.note_attempt(&key);
    attempt.members.push(Member { key, ordinal });
}

fn add_to_group(groups: &mut Vec<AlikeClaims>, spec: LaunchSpec, claim: Arc<NodeClaim>) {
    match groups.iter_mut().find(|group| group.claims.len() < MAX_PER_REQUEST && group.spec.is_like(&spec)) {
        Some(group) => group.claims.push(claim),
        None => groups.push(AlikeClaims { spec, claims: vec![claim] }),
    }
}

/// The claims of one plan are created together, and waiting for all of them lets the identical ones share a request.
fn drafts_expected_until(claims: &[Arc<NodeClaim>], out: &Outbox) -> Time {
    let is_coming =
        |claim: &&Arc<NodeClaim>| is_draft(claim) && !out.has_failed_write(Kind::NodeClaim, &(&claim.metadata).into());
    claims.iter().filter(is_coming).map(|draft| draft.metadata.created() + WAIT_FOR_DRAFTS).max().unwrap_or_default()
}

/// The highest priority among the claims that were just created and have no instance yet.
fn highest_fresh_priority(claims: &[Arc<NodeClaim>], view: View) -> Option<i32> {
    let launches = &view.in_flight.launches;
    let fresh =
        claims.iter().filter(|claim| view.now < claim.metadata.created() + PRECEDENCE && !claim.metadata.is_deleting());
    let keys = fresh.map(|claim| Key::from(&claim.metadata));
    keys.filter(|key| launches.unrecorded(key).is_none()).filter_map(|key| launches.priority(&key)).max()
}

/// If a quota binds, it should go to the most important pods. But no launch waits long for theirs.
fn earliest_try(claim: &NodeClaim, first_in_line: Option<i32>, view: View) -> Time {
    let key = Key::from(&claim.metadata);
    let not_before = view.in_flight.launches.not_before(&key);
    let priority = view.in_flight.launches.priority(&key).unwrap_or(0);
    if Some(priority) < first_in_line && view.now < claim.metadata.created() + PRECEDENCE {
        not_before.max(view.now + seconds(1) / 10)
    } else {
        not_before
    }
}

/// A claim that cannot launch is deleted, so that its pods can be planned again.
fn cancel_or_wait(claim: &NodeClaim, obstacle: NoLaunch, state: &mut State, out: &mut Outbox) {
    let view = state.view();
    match obstacle {
        NoLaunch::NotYet => {}
        NoLaunch::ClassUnusable(message) => {
            delete_claim(claim, "nodeclass_not_ready", Report::info("cancelled nodeclaim").detail(message), view, out);
        }
        NoLaunch::NoOffering => cancel_for_lack_of_offerings(claim, view, out),
    }
    if view.supply.class(class_name(claim)).is_some_and(|class| class.error().is_some())
        && let Err(class) = view.usable_class(class_name(claim))
        && !claim.metadata.is_deleting()
    {
        show_wait(&(&claim.metadata).into(), &Problem::new(class.reason, class.message), state, out);
    }
}

fn cancel_for_lack_of_offerings(claim: &NodeClaim, view: View, out: &mut Outbox) {
    let failure = view.in_flight.launches.failure(&(&claim.metadata).into());
    let (metric, event) = match failure.map(|failure| &failure.cause) {
        Some(Cause::TypeDenied | Cause::ActionDenied | Cause::Other) => ("launch_failed", "LaunchFailed"),
        _ => ("insufficient_capacity", "InsufficientCapacityError"),
    };
    let detail = failure.map_or("no offering that it allows is available", |failure| &failure.message);
    delete_claim(claim, metric, Report::error("failed launching nodeclaim").event(event).detail(detail), view, out);
}
