//! Holds what the cloud last said of a node class, and when to ask again. `controllers::classes` asks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{NodeClaim, NodeClass, Status, Time};
use joiner_model::{Catalog, Node};

use super::corrections::capacity::ClassCorrections;
use crate::cloud::Resolved;
use crate::time::{backoff, minutes, seconds};

/// These conditions are present only while they are false, and `Ready` does not depend on them.
const ADVISORIES: [&str; 4] = [PRICES, LOOKUPS, DRY_RUN, joiner_api::unknown::ALL_FIELDS_KNOWN];
pub const PRICES: &str = "PricesCurrent";

pub const LOOKUPS: &str = "LookupsCurrent";

pub const DRY_RUN: &str = "DryRunSucceeded";

const REFRESH_PERIOD: Duration = minutes(1);

#[derive(Default)]
pub struct ClassState {
    uid: String,
    resolved: Option<Resolved>,
    /// The generation of the class that `resolved` is for.
    resolved_generation: i64,
    /// When `resolved` was asked for.
    read_at: Time,
    /// When the list of capacity reservations last changed.
    reservations_changed: Time,
    /// The addresses that launches have taken from each subnet since the cloud's own count last changed.
    taken_addresses: BTreeMap<String, i64>,
    /// The resolved catalogue, with the corrections applied.
    catalog: Arc<Catalog>,
    corrections: ClassCorrections,
    requested_generation: i64,
    is_asking: bool,
    next_request: Time,
    /// How many requests in a row have failed.
    failures: u32,
    error: Option<String>,
    /// Whether the cloud has removed all that was created for the class.
    is_released: bool,
}

impl ClassState {
    pub fn new(class: &NodeClass) -> Self {
        let corrections = ClassCorrections::stored(&class.metadata);
        Self { uid: class.metadata.uid.clone(), corrections, ..Self::default() }
    }

    /// Takes the class to be what its status says, without asking the cloud.
    pub fn assumed(class: &NodeClass, catalog: Arc<Catalog>) -> Self {
        let conditions = &class.status.conditions;
        let failed =
            conditions.iter().filter(|each| each.status == Status::False && !ADVISORIES.contains(&each.kind.as_str()));
        let cause = failed.min_by_key(|each| (each.kind == "Ready", each.reason == "DependenciesNotReady"));
        let failure = cause
            .filter(|_| conditions.status("Ready") == Status::False)
            .map(|each| ("NotReady", if each.message.is_empty() { each.reason.clone() } else { each.message.clone() }));
        let resolved = Resolved { checks: vec![("Ready", failure)], catalog, is_stale: true, ..Resolved::default() };
        let mut state =
            Self { resolved: Some(resolved), resolved_generation: class.metadata.generation, ..Self::new(class) };
        state.correct_catalog();
        state
    }

    pub fn uid(&self) -> &str {
        &self.uid
    }

    /// The last answer, even if the class has been edited since.
    pub fn resolved(&self) -> Option<&Resolved> {
        self.resolved.as_ref()
    }

    pub fn resolved_for(&self, generation: i64) -> Option<&Resolved> {
        self.resolved.as_ref().filter(|_| self.resolved_generation == generation)
    }

    pub fn catalog(&self) -> Option<&Arc<Catalog>> {
        self.resolved.as_ref().map(|_| &self.catalog)
    }

    pub fn read_at(&self) -> Time {
        self.read_at
    }

    pub fn reservations_changed(&self) -> Time {
        self.reservations_changed
    }

    /// Why the last request failed, if it did.
    pub fn error(&self) -> Option<&str> {
        self.error.as_deref()
    }

    /// Whether the very first answer is on its way.
    pub fn is_loading(&self) -> bool {
        self.resolved.is_none() && self.is_asking && self.failures == 0
    }

    pub fn is_released(&self) -> bool {
        self.is_released
    }

    pub fn free_addresses(&self, subnet: &str) -> i64 {
        let listed = self.resolved().and_then(|resolved| listed_addresses(resolved, subnet));
        listed.unwrap_or(0) - self.taken_addresses.get(subnet).unwrap_or(&0)
    }

    pub fn take_addresses(&mut self, subnet: &str, count: i64) {
        *self.taken_addresses.entry(subnet.into()).or_default() += count;
    }
}

/// These methods follow the requests to the cloud.
impl ClassState {
    /// When the next request may be sent. It is `None` while one is under way.
    pub fn next_request(&self) -> Option<Time> {
        (!self.is_asking).then_some(self.next_request)
    }

    pub fn refresh_by(&mut self, when: Time) {
        self.next_request = self.next_request.min(when);
    }

    /// An edit is looked up at once, even after failures. Returns whether this generation is such an edit.
    pub fn note_generation(&mut self, generation: i64, now: Time) -> bool {
        let is_new = self.requested_generation != generation && !self.is_asking;
        if is_new {
            self.requested_generation = generation;
            self.next_request = now;
            self.failures = 0;
        }
        is_new
    }

    pub fn note_request(&mut self) {
        self.is_asking = true;
    }

    /// Returns whether the answer could change a decision.
    pub fn note_resolved(&mut self, generation: i64, asked_at: Time, now: Time, resolved: Resolved) -> bool {
        let old = self.resolved.as_ref();
        let has_changed = self.resolved_for(generation).is_none_or(|old| !decide_alike(old, &resolved));
        self.taken_addresses
            .retain(|id, _| old.is_some_and(|old| listed_addresses(old, id) == listed_addresses(&resolved, id)));
        if old.is_none_or(|old| old.selected_reservations != resolved.selected_reservations) {
            self.reservations_changed = now;
        }
        self.corrections.keep_for(&resolved);
        self.resolved = Some(resolved);
        self.resolved_generation = generation;
        self.read_at = asked_at;
        self.is_asking = false;
        self.next_request = now + REFRESH_PERIOD;
        self.failures = 0;
        self.error = None;
        if has_changed {
            self.correct_catalog();
        }
        has_changed
    }

    pub fn note_failure(&mut self, now: Time, message: &str) {
        self.is_asking = false;
        self.failures += 1;
        self.next_request = now + backoff(self.failures, seconds(1), seconds(30));
        self.error = Some(message.into());
    }

    pub fn note_released(&mut self) {
        self.is_asking = false;
        self.is_released = true;
    }
}

/// These methods keep the catalogue in step with the corrections.
impl ClassState {
    pub fn corrections(&self) -> &ClassCorrections {
        &self.corrections
    }

    /// Records the room that a node has, and returns whether that is new.
    pub fn record_node(&mut self, claim: &NodeClaim, node: &Node, now: Time) -> bool {
        let Some(resolved) = &self.resolved else { return false };
        let has_changed = self.corrections.record_node(claim, node, &resolved.catalog, now);
        if has_changed {
            self.correct_catalog();
        }
        has_changed
    }

    /// Returns whether any correction has lapsed.
    pub fn expire_corrections(&mut self, now: Time) -> bool {
        let Some(resolved) = &self.resolved else { return false };
        let has_changed = self.corrections.expire(now, &resolved.catalog);
        if has_changed {
            self.correct_catalog();
        }
        has_changed
    }

    pub fn clear_corrections(&mut self, now: Time) {
        self.corrections.clear(now);
        self.correct_catalog();
    }

    fn correct_catalog(&mut self) {
        if let Some(resolved) = &self.resolved {
            self.catalog = self.corrections.apply(&resolved.catalog);
        }
    }
}

fn listed_addresses(resolved: &Resolved, id: &str) -> Option<i64> {
    resolved.subnets.iter().find(|subnet| subnet.id == id).map(|subnet| subnet.free_addresses)
}

fn drift_revision(resolved: &Resolved) -> Option<&str> {
    resolved.drift_rules.as_ref().map(|rules| rules.revision())
}

/// Counts of free addresses change all the time, so they are left out.
fn decide_alike(old: &Resolved, new: &Resolved) -> bool {
    let subnets = |each: &Resolved| each.subnets.iter().map(|subnet| subnet.id.clone()).collect::<BTreeSet<_>>();
    Arc::ptr_eq(&old.catalog, &new.catalog)
        && old.checks == new.checks
        && old.images == new.images
        && drift_revision(old) == drift_revision(new)
        && subnets(old) == subnets(new)
        && old.selected_reservations == new.selected_reservations
        && old.reservations == new.reservations
        && old.is_stale == new.is_stale
}
