//! Settles launches that another process stamped on only some of their claims, without waiting for EC2's lists.
//!
//! A request is sent only when all of its members carry its stamp, and a stamp is written only over the state that its
//! `members` name, under that state's resource version. Two things follow, for any process and at any later time:
//!
//! - If a member left that state in any other way, it never had the stamp and never will, so the request is never sent.
//!   A member that the crash left unstamped is launched as usual, which supplies this proof for the rest.
//! - If any stamp names a claim's present state, its writer knew that the claim's present token gave it no instance.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::Key;

use super::stamp::{Stamp, fingerprint};
use crate::Engine;
use crate::agenda::Task;

/// What the claims' stamps prove, by fingerprint.
#[derive(Default)]
struct Evidence {
    /// The states that are over, each with the token that was stamped over it, if one was.
    ended: BTreeMap<String, Option<String>>,
    /// The states that some request was to be stamped over.
    void: BTreeSet<String>,
}

impl Evidence {
    fn rules_out(&self, request: &Stamp) -> bool {
        let mut successors = request.members.iter().filter_map(|member| self.ended.get(member));
        successors.any(|token| token.as_ref() != Some(&request.token))
    }
}

impl Engine {
    pub(super) fn settle_inherited_attempts(&mut self) {
        let inherited = self.launches.attempts.iter().filter(|(_, attempt)| attempt.needs.is_none());
        let tokens: Vec<String> = inherited.map(|(token, _)| token.clone()).collect();
        if tokens.is_empty() {
            return;
        }
        let evidence = self.stamp_evidence();
        for token in tokens {
            if self.launches.attempts.get(&token).is_some_and(|attempt| evidence.rules_out(&attempt.stamp)) {
                self.conclude_attempt(&token, Vec::new(), Vec::new());
            } else {
                self.release_void_members(&token, &evidence);
            }
        }
    }

    fn stamp_evidence(&self) -> Evidence {
        let mut evidence = Evidence::default();
        for claim in self.cluster.claims.values() {
            if let Some(stamp) = Stamp::of(claim) {
                if stamp.problem.is_some() {
                    continue;
                }
                evidence.ended.insert(stamp.prior, Some(stamp.token));
                evidence.void.extend(stamp.members);
            }
            // No process stamps such a claim.
            if claim.metadata.is_deleting() || claim.is_launched() {
                evidence.ended.insert(fingerprint(claim), None);
            }
        }
        evidence
    }

    fn release_void_members(&mut self, token: &str, evidence: &Evidence) {
        let Some(attempt) = self.launches.attempts.get_mut(token) else { return };
        let is_void =
            |key: &Key| self.cluster.claims.get(key).is_some_and(|claim| evidence.void.contains(&fingerprint(claim)));
        for member in attempt.members.extract_if(.., |member| is_void(&member.key)) {
            let progress = self.launches.progress.entry(member.key.clone()).or_default();
            progress.attempt = None;
            progress.void_tokens.insert(token.into());
            self.agenda.now(Task::Claim(member.key));
            self.agenda.now(Task::Launch);
        }
        if attempt.members.is_empty() {
            self.launches.attempts.remove(token);
        }
    }
}
