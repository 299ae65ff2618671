//! Holds the reboots that disruption has decided on, until their claims show them.

use std::collections::BTreeMap;

use joiner_api::Time;
use joiner_model::Key;

use crate::settings::repair::Fault;

#[derive(Clone)]
pub struct RebootRequest {
    pub fault: Fault,
    pub at: Time,
}

#[derive(Default)]
pub struct Reboots(BTreeMap<Key, RebootRequest>);

impl Reboots {
    pub fn request_for(&self, claim: &str) -> Option<&RebootRequest> {
        self.0.get(claim)
    }

    pub fn request(&mut self, claim: Key, request: RebootRequest) {
        self.0.insert(claim, request);
    }

    pub fn forget(&mut self, claim: &Key) {
        self.0.remove(claim);
    }
}
