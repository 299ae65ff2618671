//! Settles launches that another process recorded on only some of their claims, without waiting for the cloud's lists.
//!
//! A request is sent only when all of its members carry its record. A record is written only over the state that its
//! `members` name, under that state's resource version. Two things follow, for any process and at any later time:
//!
//! - If a member left that state in any other way, it never had the record and never will, so the request is never
//!   sent. A member that the crash left without a record is launched as usual, which supplies this proof for the rest.
//! - If any record names a claim's present state, its writer knew that the claim's present token gave it no instance.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::Key;

use super::LaunchController;
use super::attempt::AttemptOutcome;
use crate::objects::claims::wants_instance;
use crate::objects::launch_record::{LaunchRecord, fingerprint};
use crate::outbox::Outbox;
use crate::outbox::queue::Task;
use crate::state::State;
use crate::state::cluster::Cluster;

/// What the claims' records prove. Each state of a claim goes by its fingerprint.
#[derive(Default)]
struct Evidence {
    /// The states that are over, each with the token that was recorded over it, if one was.
    ended: BTreeMap<String, Option<String>>,
    /// The states that some record names as a member. A claim in such a state got no instance from its present token.
    void: BTreeSet<String>,
}

impl Evidence {
    fn gather(cluster: &Cluster) -> Self {
        let mut evidence = Self::default();
        for claim in cluster.claims().values() {
            if let Some(record) = LaunchRecord::of(claim) {
                if record.problem.is_some() {
                    continue;
                }
                evidence.ended.insert(record.prior, Some(record.token));
                evidence.void.extend(record.members);
            }
            // No process writes a record to such a claim.
            if !wants_instance(claim) {
                evidence.ended.insert(fingerprint(claim), None);
            }
        }
        evidence
    }

    fn rules_out(&self, record: &LaunchRecord) -> bool {
        let mut successors = record.members.iter().filter_map(|member| self.ended.get(member));
        successors.any(|token| token.as_ref() != Some(&record.token))
    }
}

impl LaunchController {
    pub(super) fn settle_inherited_attempts(&mut self, state: &mut State, out: &mut Outbox) {
        let inherited = self.attempts.iter().filter(|(_, attempt)| attempt.spec.is_none());
        let tokens: Vec<String> = inherited.map(|(token, _)| token.clone()).collect();
        if tokens.is_empty() {
            return;
        }
        let evidence = Evidence::gather(&state.cluster);
        for token in tokens {
            if self.attempts.get(&token).is_some_and(|attempt| evidence.rules_out(&attempt.record)) {
                self.conclude(&token, AttemptOutcome::default(), state, out);
            } else {
                self.release_void_members(&token, &evidence, state, out);
            }
        }
    }

    fn release_void_members(&mut self, token: &str, evidence: &Evidence, state: &mut State, out: &mut Outbox) {
        let Some(attempt) = self.attempts.get_mut(token) else { return };
        let is_void = |key: &Key| {
            state.cluster.claims().get(key).is_some_and(|claim| evidence.void.contains(&fingerprint(claim)))
        };
        for member in attempt.members.extract_if(.., |member| is_void(&member.key)) {
            state.in_flight.launches.note_void_token(&member.key, token);
            out.enqueue(Task::Claim(member.key));
            out.enqueue(Task::Launch);
        }
        if attempt.members.is_empty() {
            self.attempts.remove(token);
        }
    }
}
