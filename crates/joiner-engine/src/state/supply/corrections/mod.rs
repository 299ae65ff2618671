//! Where real nodes differ from the prediction, the prediction is corrected. `actions::corrections` gathers the
//! evidence.
//!
//! One node is one sample, so nothing that could keep a pod waiting is believed before a second node confirms it. Every
//! correction lapses. They are kept in the annotation `joiner.dev/learned`, so that they outlive nodes and the process:
//! those about `capacity` on the class, and those about `taints` and `daemons` on the pool. The pool's annotation also
//! keeps the offerings that were lately interrupted.

pub mod capacity;
pub mod daemons;
pub mod taints;

use std::time::Duration;

use joiner_api::{Meta, NodeClaim, NodePool, Time};
use joiner_model::OfferingKey;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use self::daemons::DaemonCorrections;
use self::taints::TaintCorrections;
use crate::names;

/// The first release wrote no version.
const VERSION: u32 = 2;

/// This keeps a pool's annotation small.
const MAX_INTERRUPTED: usize = 200;

fn read<T: DeserializeOwned>(meta: &Meta) -> Option<T> {
    serde_json::from_str(meta.annotation(names::LEARNED)?).ok()
}

fn write(meta: &mut Meta, corrections: Option<&impl Serialize>) {
    let Some(corrections) = corrections else {
        meta.annotations.remove(names::LEARNED);
        return;
    };
    let mut document = serde_json::json!(corrections);
    document["version"] = VERSION.into();
    meta.annotations.insert(names::LEARNED.into(), document.to_string());
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PoolCorrections {
    /// The pool's hash, its class's generation and its `joiner.dev/retry`, with slashes between them.
    #[serde(rename = "basis")]
    valid_for: String,
    /// When `joiner.dev/retry` last changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    since: Option<Time>,
    #[serde(flatten)]
    pub taints: TaintCorrections,
    #[serde(flatten)]
    pub daemons: DaemonCorrections,
    /// Offerings that were interrupted, and until when the pool has asked to avoid them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    interrupted: Vec<(OfferingKey, Time)>,
}

impl PoolCorrections {
    /// What the pool's annotation holds, unless an edit or a retry has outdated that.
    pub fn stored(pool: &NodePool, class_generation: i64) -> Self {
        let retry = pool.metadata.annotation(names::RETRY).unwrap_or_default();
        let valid_for = format!("{}/{class_generation}/{retry}", pool.spec.template.drift_hash());
        let stored: Self = read(&pool.metadata).unwrap_or_default();
        if stored.valid_for == valid_for {
            return stored;
        }
        let is_same_retry = stored.valid_for.splitn(3, '/').nth(2) == Some(retry);
        Self { valid_for, since: stored.since.filter(|_| is_same_retry), ..Self::default() }
    }

    /// Whether the pool has a value of `joiner.dev/retry` that has not been acted on.
    pub fn awaits_retry(&self, pool: &NodePool) -> bool {
        self.since.is_none() && pool.metadata.annotation(names::RETRY).is_some()
    }

    pub fn note_retry(&mut self, now: Time) {
        self.since = Some(now);
    }

    /// A node from before the last retry is no evidence, or the corrections would come straight back.
    pub fn accepts_evidence_of(&self, claim: &NodeClaim) -> bool {
        self.since.is_none_or(|since| claim.metadata.created() >= since)
    }

    pub fn interrupted(&self, now: Time) -> impl Iterator<Item = &(OfferingKey, Time)> {
        self.interrupted.iter().filter(move |(_, until)| now < *until)
    }

    /// Stores the interrupted offering, if the pool has asked to avoid such offerings for a `span`.
    pub fn note_interruption(&mut self, now: Time, machine: &OfferingKey, span: Option<Duration>) {
        self.interrupted.retain(|(other, until)| other != machine && now < *until);
        if let Some(span) = span {
            self.interrupted.push((machine.clone(), now + span));
        }
        self.interrupted.drain(..self.interrupted.len().saturating_sub(MAX_INTERRUPTED));
    }

    pub fn store(&self, meta: &mut Meta) {
        let is_empty = self.taints.is_empty() && self.daemons.is_empty() && self.interrupted.is_empty();
        write(meta, Some(self).filter(|_| !is_empty || self.since.is_some()));
    }

    /// Returns one phrase for each correction that is in force.
    pub fn describe(&self) -> Vec<String> {
        [self.taints.describe(), self.daemons.describe()].concat()
    }
}
