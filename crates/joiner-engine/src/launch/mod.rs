//! Launching each claim exactly once.
//!
//! Identical claims share one request. Before it is sent, each is *stamped* with the request, its token and the
//! claim's place in it. Whoever finds a full set of stamps may repeat the request, which launches nothing more. A
//! partial set usually proves that the request was never sent; if not, its instances are looked for by tag until they
//! must have shown. Only a definite answer frees a claim for a new token.

mod attempt;
mod choices;
mod inherited;
mod probe;
mod results;
mod stamp;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{NodeClaim, Status, Time};
use joiner_model::{Key, Kind};

use self::attempt::{Attempt, Member};
pub use self::stamp::Stamp;
use crate::agenda::{Task, minutes, seconds};
use crate::cloud::{Cause, Failure, Instance, LaunchSpec};
use crate::cluster::is_draft;
use crate::{Engine, Report, names};

/// How long EC2 may take to list an instance that it launched.
pub const VISIBILITY_LAG: Duration = minutes(3);
/// The longest that a claim waits for those of more important pods to be launched.
const PRECEDENCE: Duration = seconds(5);
/// The longest that a claim waits for others to be created, which a webhook may hold up.
const WAIT_FOR_DRAFTS: Duration = seconds(3);
/// Each stamp names all of its request's claims, in 19 bytes each.
const MAX_PER_REQUEST: usize = 100;

/// What this process knows of an unlaunched claim.
#[derive(Default)]
pub struct Progress {
    attempt: Option<String>,
    /// Tokens that certainly gave it no instance.
    void_tokens: BTreeSet<String>,
    /// Launched for it under this token, and yet to be recorded.
    pub instance: Option<(String, Instance)>,
    /// With [`Cause::Transient`], it is why the claim waits, and shows in its condition `Launched`.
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
    /// Whether an instance that the claim does not record may yet be found for it. That of a stamp that cannot be read
    /// never is; the collector removes it once the claim is gone.
    pub fn is_unsettled(&self, claim: &NodeClaim) -> bool {
        let has_open_stamp = self.open_stamp(claim).is_some_and(|stamp| stamp.problem.is_none());
        !claim.is_launched() && (has_open_stamp || self.is_under_way(&(&claim.metadata).into()))
    }

    /// Whether some launch is on its first try, and so about to change what a pass would decide.
    pub fn is_imminent(&self) -> bool {
        self.attempts.values().any(Attempt::is_in_first_try)
    }

    fn is_under_way(&self, key: &Key) -> bool {
        self.progress.get(key).is_some_and(|progress| progress.attempt.is_some() || progress.instance.is_some())
    }

    /// The claim's stamp, unless that is known to have given it no instance.
    fn open_stamp(&self, claim: &NodeClaim) -> Option<Stamp> {
        let progress = self.progress.get(&(&claim.metadata).into());
        let is_void = |stamp: &Stamp| progress.is_some_and(|progress| progress.void_tokens.contains(&stamp.token));
        Stamp::of(claim).filter(|stamp| stamp.problem.is_some() || !is_void(stamp))
    }

    fn enlist(&mut self, token: &str, claim: &NodeClaim, ordinal: usize) {
        let Some(attempt) = self.attempts.get_mut(token) else { return };
        let key = Key::from(&claim.metadata);
        self.progress.entry(key.clone()).or_default().attempt = Some(token.into());
        attempt.members.push(Member { key, ordinal });
    }
}

impl Engine {
    pub(crate) fn launch(&mut self) {
        self.begin_attempts();
        self.settle_inherited_attempts();
        for token in self.launches.attempts.keys().cloned().collect::<Vec<_>>() {
            self.advance(&token);
        }
        self.probe_denials();
    }

    /// Ends the back-offs of a pool's claims and of its class. A search for instances that may exist runs at once, but
    /// keeps its deadline, since an earlier end could double a launch.
    pub(crate) fn retry_launches(&mut self, pool: &str) {
        for claim in self.cluster.claims_in(pool) {
            if let Some(progress) = self.launches.progress.get_mut(&(&claim.metadata).into()) {
                progress.failures = 0;
                progress.not_before = self.now;
            }
        }
        for attempt in self.launches.attempts.values_mut().filter(|attempt| attempt.pool == pool) {
            attempt.not_before = self.now;
        }
        self.agenda.now(Task::Launch);
        let Some(pool) = self.cluster.pools.get(&pool.into()) else { return };
        let class = Key::from(pool.class_ref().name.as_str());
        if let Some(state) = self.classes.get_mut(&class) {
            state.refresh_by(self.now);
            self.agenda.now(Task::Class(class));
        }
    }

    fn begin_attempts(&mut self) {
        let claims: Vec<Arc<NodeClaim>> =
            self.cluster.unlaunched.iter().filter_map(|key| self.cluster.claims.get(key)).cloned().collect();
        let drafts_expected_until = self.drafts_expected_until(&claims);
        let first_in_line = self.highest_fresh_priority(&claims);
        let mut groups: Vec<(LaunchSpec, Vec<Arc<NodeClaim>>)> = Vec::new();
        for claim in claims {
            if is_draft(&claim) || self.launches.is_under_way(&(&claim.metadata).into()) {
                continue;
            }
            if let Some(stamp) = self.launches.open_stamp(&claim) {
                self.resume(&claim, stamp);
                continue;
            }
            let latest = claim.metadata.created() + WAIT_FOR_DRAFTS;
            if !self.is_due(drafts_expected_until.min(latest), Task::Launch) {
                continue;
            }
            let Some(needs) = self.needs_or_cancel(&claim) else {
                self.show_wait_for_class(&claim);
                continue;
            };
            if !self.is_due(self.earliest_try(&claim, first_in_line), Task::Launch) {
                continue;
            }
            let has_room = |(other, members): &&mut (LaunchSpec, Vec<_>)| {
                members.len() < MAX_PER_REQUEST && choices::are_alike(other, &needs)
            };
            match groups.iter_mut().find(has_room) {
                Some((_, members)) => members.push(claim),
                None => groups.push((needs, vec![claim])),
            }
        }
        for (needs, claims) in groups {
            let token = format!("joiner-{:032x}", self.rng.u128(..));
            let stamp =
                Stamp::new(token.clone(), claims.iter().map(|claim| stamp::fingerprint(claim)).collect(), self.now);
            self.launches.attempts.insert(token.clone(), Attempt::new(stamp, claims[0].pool(), Some(needs), self.now));
            for (ordinal, claim) in claims.iter().enumerate() {
                self.launches.enlist(&token, claim, ordinal);
            }
        }
    }

    /// The claims of one plan are created together, and waiting for all of them lets the identical ones share a request.
    fn drafts_expected_until(&self, claims: &[Arc<NodeClaim>]) -> Time {
        let is_coming = |claim: &&Arc<NodeClaim>| {
            is_draft(claim) && self.writes.is_in_first_try(Kind::NodeClaim, &(&claim.metadata).into())
        };
        let deadlines = claims.iter().filter(is_coming).map(|draft| draft.metadata.created() + WAIT_FOR_DRAFTS);
        deadlines.max().unwrap_or_default()
    }

    /// Among the claims that were just created and have no instance yet.
    fn highest_fresh_priority(&self, claims: &[Arc<NodeClaim>]) -> Option<i32> {
        let is_fresh =
            |claim: &&Arc<NodeClaim>| self.now < claim.metadata.created() + PRECEDENCE && !claim.metadata.is_deleting();
        let fresh =
            claims.iter().filter(is_fresh).filter_map(|claim| self.launches.progress.get(&(&claim.metadata).into()));
        fresh.filter(|progress| progress.instance.is_none()).map(|progress| progress.priority).max()
    }

    /// If a quota binds, it should go to the most important pods; but no launch waits long for theirs.
    fn earliest_try(&self, claim: &NodeClaim, first_in_line: Option<i32>) -> Time {
        let progress = self.launches.progress.get(&(&claim.metadata).into());
        let not_before = progress.map_or(self.now, |progress| progress.not_before);
        let priority = progress.map_or(0, |progress| progress.priority);
        if Some(priority) < first_in_line && self.now < claim.metadata.created() + PRECEDENCE {
            return not_before.max(self.now + seconds(1) / 10);
        }
        not_before
    }

    /// Takes over a launch that another process began.
    fn resume(&mut self, claim: &NodeClaim, stamp: Stamp) {
        if let Some(problem) = &stamp.problem {
            let message = format!(
                "{} cannot be read ({problem}), so the claim may have an instance, and is deleted at its launch deadline",
                names::LAUNCH
            );
            self.show_wait(&(&claim.metadata).into(), "LaunchRecordUnreadable", &message);
            let report = Report::error("could not read a launch record").about(Kind::NodeClaim, &claim.metadata);
            return self.remind(report.event("LaunchRecordUnreadable").detail(message));
        }
        let (token, ordinal) = (stamp.token.clone(), stamp.ordinal);
        let attempt = self.launches.attempts.entry(token.clone());
        attempt.or_insert_with(|| Attempt::new(stamp, claim.pool(), None, self.now));
        self.launches.enlist(&token, claim, ordinal);
    }

    fn show_wait_for_class(&mut self, claim: &NodeClaim) {
        let name = claim.spec.node_class_ref.name.as_str();
        if self.classes.get(&name.into()).is_some_and(|class| class.is_failing())
            && let Err(class) = self.usable_class(name)
            && !claim.metadata.is_deleting()
        {
            self.show_wait(&(&claim.metadata).into(), class.reason, &class.message);
        }
    }

    /// Has the claim's condition `Launched` say why it waits.
    fn show_wait(&mut self, key: &Key, reason: &'static str, message: &str) {
        let Some(claim) = self.cluster.claims.get(key).cloned() else { return };
        let progress = self.launches.progress.entry(key.clone()).or_default();
        let is_shown = |shown: &Failure| shown.cause == Cause::Transient && shown.message == message;
        if !progress.failure.as_ref().is_some_and(is_shown) {
            progress.failure =
                Some(Failure { cause: Cause::Transient, machine: None, reason, message: message.into() });
            self.agenda.now(Task::Claim(key.clone()));
        }
        // The claim's own task writes that condition only until the claim is deleted.
        if claim.metadata.is_deleting() && self.launches.is_unsettled(&claim) {
            let mut next = NodeClaim::clone(&claim);
            next.status.conditions.set(&claim.metadata, self.now, "Launched", Status::Unknown, reason, message);
            self.save_claim(&claim, &next, Vec::new());
        }
    }
}
