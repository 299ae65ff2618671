//! Launching each claim exactly once.
//!
//! Identical claims share one request. Before it is sent, each is *stamped* with the request, its token and the
//! claim's place in it. Whoever finds a full set of stamps may repeat the request, which EC2 answers from memory. With
//! a partial set nobody can know whether it was sent, so its instances are looked for by tag until they must have
//! shown. Only a definite answer frees a claim for a new token.

mod choices;
mod probe;
mod results;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{NodeClaim, Time};
use joiner_model::{Key, Kind};
use serde::{Deserialize, Serialize};

use crate::agenda::{Task, backoff, minutes, seconds};
use crate::cloud::{Cause, CloudCall, CloudReply, CloudResult, Failure, Instance, LaunchNeeds};
use crate::cluster::is_draft;
use crate::{Engine, names};

/// How long EC2 may take to list an instance that it launched.
pub const VISIBILITY_LAG: Duration = minutes(3);
/// EC2 does not say how long it remembers a token, so an old request is never repeated.
const REPEATABLE_FOR: Duration = minutes(30);
/// The longest that a claim waits for those of more important pods to be launched.
const PRECEDENCE: Duration = seconds(5);
/// Bounds the claims that one crash in mid-stamping can delay.
const MOST_PER_REQUEST: usize = 100;

/// The value of the launch annotation.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stamp {
    pub token: String,
    pub ordinal: usize,
    pub count: usize,
    pub at: Time,
    /// Dropped once the claim has its instance.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub order: String,
}

impl Stamp {
    pub fn of(claim: &NodeClaim) -> Option<Stamp> {
        serde_json::from_str(claim.metadata.annotation(names::LAUNCH)?).ok()
    }

    pub fn put_on(&self, claim: &mut NodeClaim) {
        claim.metadata.annotations.insert(names::LAUNCH.into(), serde_json::json!(self).to_string());
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Prepare,
    Stamp,
    Send,
    Search,
}

struct Attempt {
    /// The ordinal is that of no claim in particular.
    stamp: Stamp,
    /// Each claim, its ordinal, and the token that it had before.
    members: Vec<(Key, usize, Option<String>)>,
    pool: String,
    /// `None` for an attempt that another process began.
    needs: Option<LaunchNeeds>,
    stage: Stage,
    is_waiting: bool,
    not_before: Time,
    failures: u32,
    /// When a request with an unknown outcome was last sent.
    doubt_since: Option<Time>,
}

/// What this process knows of an unlaunched claim.
#[derive(Default)]
pub struct Progress {
    attempt: Option<String>,
    /// A token on the claim that certainly gave it no instance.
    void_token: Option<String>,
    /// Launched for it under this token, and yet to be recorded.
    pub instance: Option<(String, Instance)>,
    pub failure: Option<Failure>,
    /// The highest among the pods that it was planned for.
    pub priority: i32,
    failures: u32,
    not_before: Time,
}

#[derive(Default)]
pub struct Launches {
    attempts: BTreeMap<String, Attempt>,
    pub progress: BTreeMap<Key, Progress>,
}

impl Launches {
    /// Whether an instance may exist for the claim that it does not record.
    pub fn is_unsettled(&self, claim: &NodeClaim) -> bool {
        let progress = self.progress.get(&(&claim.metadata).into());
        let has_open_stamp = Stamp::of(claim)
            .is_some_and(|stamp| progress.and_then(|each| each.void_token.as_ref()) != Some(&stamp.token));
        !claim.is_launched()
            && (has_open_stamp || progress.is_some_and(|each| each.attempt.is_some() || each.instance.is_some()))
    }

    /// Whether some launch is on its first try, and so about to change what a pass would decide.
    pub fn is_imminent(&self) -> bool {
        self.attempts.values().any(|attempt| attempt.failures == 0 && attempt.stage != Stage::Search)
    }
}

impl Engine {
    pub(crate) fn launch(&mut self) {
        self.begin_attempts();
        for token in self.launches.attempts.keys().cloned().collect::<Vec<_>>() {
            self.advance(&token);
        }
        self.probe_denials();
    }

    fn begin_attempts(&mut self) {
        let claims: Vec<Arc<NodeClaim>> =
            self.cluster.unlaunched.iter().filter_map(|key| self.cluster.claims.get(key)).cloned().collect();
        // The claims of one plan are created together; waiting for all lets the identical ones share a request.
        let more_are_coming = claims
            .iter()
            .any(|claim| is_draft(claim) && self.writes.is_in_first_try(Kind::NodeClaim, &(&claim.metadata).into()));
        // If a quota binds, it should go to the most important pods; but no launch waits long for theirs.
        let is_fresh =
            |claim: &&Arc<NodeClaim>| self.now < claim.metadata.created() + PRECEDENCE && !claim.metadata.is_deleting();
        let fresh =
            claims.iter().filter(is_fresh).filter_map(|claim| self.launches.progress.get(&(&claim.metadata).into()));
        let first_in_line =
            fresh.filter(|progress| progress.instance.is_none()).map(|progress| progress.priority).max();
        let mut groups: Vec<(LaunchNeeds, Vec<Arc<NodeClaim>>)> = Vec::new();
        for claim in claims.into_iter().filter(|claim| !is_draft(claim)) {
            let progress = self.launches.progress.entry((&claim.metadata).into()).or_default();
            let is_outranked =
                Some(progress.priority) < first_in_line && self.now < claim.metadata.created() + PRECEDENCE;
            let not_before =
                if is_outranked { progress.not_before.max(self.now + seconds(1) / 10) } else { progress.not_before };
            if progress.attempt.is_some() || progress.instance.is_some() {
                continue;
            }
            if let Some(stamp) = Stamp::of(&claim).filter(|stamp| progress.void_token.as_ref() != Some(&stamp.token)) {
                self.resume(&claim, stamp);
            } else if !more_are_coming
                && let Some(needs) = self.needs_or_cancel(&claim)
                && self.is_due(not_before, Task::Launch)
            {
                let same = |(other, members): &&mut (LaunchNeeds, Vec<_>)| {
                    members.len() < MOST_PER_REQUEST && choices::are_alike(other, &needs)
                };
                match groups.iter_mut().find(same) {
                    Some((_, members)) => members.push(claim),
                    None => groups.push((needs, vec![claim])),
                }
            }
        }
        for (needs, claims) in groups {
            let token = format!("joiner-{:032x}", self.dice.u128(..));
            let member = |(ordinal, claim): (usize, &Arc<NodeClaim>)| {
                ((&claim.metadata).into(), ordinal, Stamp::of(claim).map(|stamp| stamp.token))
            };
            let stamp = Stamp { token, ordinal: 0, count: claims.len(), at: self.now, order: String::new() };
            self.add_attempt(
                stamp,
                claims.iter().enumerate().map(member).collect(),
                claims[0].pool(),
                Some(needs),
                Stage::Prepare,
            );
        }
    }

    fn resume(&mut self, claim: &NodeClaim, stamp: Stamp) {
        let member = (Key::from(&claim.metadata), stamp.ordinal, None);
        if let Some(attempt) = self.launches.attempts.get_mut(&stamp.token) {
            self.launches.progress.entry(member.0.clone()).or_default().attempt = Some(stamp.token);
            return attempt.members.push(member);
        }
        self.add_attempt(stamp, vec![member], claim.pool(), None, Stage::Search);
    }

    fn add_attempt(
        &mut self,
        stamp: Stamp,
        members: Vec<(Key, usize, Option<String>)>,
        pool: &str,
        needs: Option<LaunchNeeds>,
        stage: Stage,
    ) {
        members.iter().for_each(|(key, ..)| {
            self.launches.progress.entry(key.clone()).or_default().attempt = Some(stamp.token.clone())
        });
        let doubt_since = needs.is_none().then_some(self.now);
        let attempt = Attempt {
            stamp,
            members,
            pool: pool.into(),
            needs,
            stage,
            is_waiting: false,
            not_before: self.now,
            failures: 0,
            doubt_since,
        };
        self.launches.attempts.insert(attempt.stamp.token.clone(), attempt);
    }

    fn advance(&mut self, token: &str) {
        let Some(attempt) = self.launches.attempts.get(token).filter(|attempt| !attempt.is_waiting) else { return };
        let (stage, stamp, needs, not_before) =
            (attempt.stage, attempt.stamp.clone(), attempt.needs.clone(), attempt.not_before);
        let is_untried_heirloom = needs.is_none() && attempt.failures == 0;
        if !self.is_due(not_before, Task::Launch) {
            return;
        }
        let call = match (stage, needs) {
            (Stage::Prepare, Some(needs)) => CloudCall::Prepare(Box::new(needs)),
            (Stage::Stamp, _) if !self.stamp_members(token) => return,
            (Stage::Stamp | Stage::Send, _) | (Stage::Search, None)
                if (stage != Stage::Search || is_untried_heirloom) && self.may_send(&stamp) =>
            {
                CloudCall::Launch { token: token.into(), order: stamp.order, count: stamp.count }
            }
            _ => CloudCall::List { token: Some(token.into()) },
        };
        let Some(attempt) = self.launches.attempts.get_mut(token) else { return };
        attempt.stage = match call {
            CloudCall::Prepare(_) => Stage::Prepare,
            CloudCall::Launch { .. } => Stage::Send,
            _ => Stage::Search,
        };
        if attempt.stage == Stage::Search && attempt.doubt_since.is_none() {
            return self.conclude_attempt(token, Vec::new(), Vec::new());
        }
        attempt.is_waiting = true;
        let (token, sent) = (token.to_owned(), self.now);
        self.ask_cloud(call, move |engine, result| engine.attempt_answered(&token, sent, result));
    }

    /// Returns whether all have their stamp. If one can no longer get it, the attempt ends unsent.
    fn stamp_members(&mut self, token: &str) -> bool {
        let Some(attempt) = self.launches.attempts.get(token) else { return false };
        let (stamp, members) = (attempt.stamp.clone(), attempt.members.clone());
        let mut unstamped = Vec::new();
        for (key, ordinal, earlier) in members {
            let claim =
                self.cluster.claims.get(&key).filter(|claim| !claim.metadata.is_deleting() && !claim.is_launched());
            match claim.map(|claim| (claim, Stamp::of(claim).map(|stamp| stamp.token))) {
                Some((_, Some(current))) if current == token => {}
                Some((claim, current)) if current == earlier => unstamped.push((claim.clone(), ordinal)),
                _ => {
                    self.conclude_attempt(token, Vec::new(), Vec::new());
                    return false;
                }
            }
        }
        for (claim, ordinal) in &unstamped {
            let mut next = NodeClaim::clone(claim);
            Stamp { ordinal: *ordinal, ..stamp.clone() }.put_on(&mut next);
            self.save_claim(claim, &next, Vec::new());
        }
        unstamped.is_empty()
    }

    /// Whether every instance that the request could launch has a claim, and one of them still wants it.
    fn may_send(&self, stamp: &Stamp) -> bool {
        let has_token = |claim: &&Arc<NodeClaim>| {
            claim.metadata.annotation(names::LAUNCH).is_some_and(|text| text.contains(&stamp.token))
        };
        let claims: Vec<&Arc<NodeClaim>> = self.cluster.claims.values().filter(has_token).collect();
        let is_wanted = claims.iter().any(|claim| !claim.is_launched() && !claim.metadata.is_deleting());
        claims.len() == stamp.count && is_wanted && self.now < stamp.at + REPEATABLE_FOR
    }

    fn attempt_answered(&mut self, token: &str, sent: Time, result: CloudResult) {
        let Some(attempt) = self.launches.attempts.get_mut(token) else { return };
        attempt.is_waiting = false;
        self.agenda.now(Task::Launch);
        let error = match result {
            Ok(CloudReply::Prepared(order)) => return (attempt.stamp.order, attempt.stage) = (order, Stage::Stamp),
            Ok(CloudReply::Launched { instances, failures }) => {
                return self.conclude_attempt(token, instances, failures);
            }
            Ok(CloudReply::Instances(found))
                if found.len() >= attempt.stamp.count
                    || attempt.doubt_since.is_some_and(|since| sent >= since + VISIBILITY_LAG) =>
            {
                return self.conclude_attempt(token, found, Vec::new());
            }
            Ok(_) => None,
            Err(error) => Some(error),
        };
        attempt.failures += 1;
        attempt.not_before = self.now + backoff(attempt.failures, Duration::from_millis(250), seconds(10));
        let Some(error) = error else { return };
        let is_final = error.failure.cause != Cause::Passing;
        if attempt.stage == Stage::Send && error.is_doubtful {
            attempt.doubt_since = Some(self.now);
        }
        // A refusal says nothing about an earlier try whose answer was lost.
        if attempt.stage == Stage::Prepare || is_final && attempt.doubt_since.is_none() {
            return self.conclude_attempt(token, Vec::new(), vec![error.failure]);
        }
        if is_final {
            attempt.stage = Stage::Search;
        }
        for (key, ..) in &attempt.members {
            self.launches.progress.entry(key.clone()).or_default().failure = Some(error.failure.clone());
            self.agenda.now(Task::Claim(key.clone()));
        }
    }
}
