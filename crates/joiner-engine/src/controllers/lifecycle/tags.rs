//! Has the cloud tag each working instance with the names of its node and claim, and notes that on the claim.

use std::collections::BTreeMap;
use std::time::Duration;

use joiner_api::{NodeClaim, Time};
use joiner_model::Key;

use crate::cloud::{CloudCall, CloudResult};
use crate::outbox::Outbox;
use crate::outbox::pending::CloudPending;
use crate::outbox::queue::Task;
use crate::time::minutes;
use crate::view::View;

const RETRY_PERIOD: Duration = minutes(1);

#[derive(Default)]
pub struct Tagger {
    by_claim: BTreeMap<Key, Tagging>,
}

#[derive(Clone, Copy)]
enum Tagging {
    Asked {
        retry_at: Time,
    },
    /// The instance has its tags, and the claim has yet to say so.
    Done,
}

impl Tagger {
    pub fn tag(&mut self, claim: &NodeClaim, view: View, out: &mut Outbox) {
        let now = view.now;
        let annotations = view.provider().tagged_annotations;
        let key = Key::from(&claim.metadata);
        if annotations.iter().all(|name| claim.metadata.annotations.contains_key(*name)) {
            return self.forget(&key);
        }
        match self.by_claim.get(&key).copied() {
            Some(Tagging::Done) => {
                let mut next = claim.clone();
                next.metadata.annotations.extend(annotations.iter().map(|name| (name.to_string(), "true".to_owned())));
                out.save_claim(claim, &next, Vec::new());
            }
            Some(Tagging::Asked { retry_at }) if now < retry_at => out.enqueue_at(retry_at, Task::Claim(key)),
            _ => {
                self.by_claim.insert(key.clone(), Tagging::Asked { retry_at: now + RETRY_PERIOD });
                out.enqueue_after(RETRY_PERIOD, Task::claim(claim));
                let status = &claim.status;
                let call = CloudCall::Tag {
                    provider_id: status.provider_id.clone(),
                    node: status.node_name.clone(),
                    claim: key.to_string(),
                };
                out.ask_cloud(call, CloudPending::Tag { claim: key });
            }
        }
    }

    pub fn on_reply(&mut self, claim: Key, result: &CloudResult, out: &mut Outbox) {
        if let Some(tagging) = self.by_claim.get_mut(&claim).filter(|_| result.is_ok()) {
            *tagging = Tagging::Done;
            out.enqueue(Task::Claim(claim));
        }
    }

    pub fn forget(&mut self, claim: &Key) {
        self.by_claim.remove(claim);
    }
}
