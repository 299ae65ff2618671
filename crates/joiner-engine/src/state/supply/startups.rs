//! Remembers the nodes of a pool that failed to start, and says what is therefore tried last. Nothing is barred for it,
//! so a pod that has no other choice still gets its launch.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fixedbitset::FixedBitSet;
use joiner_api::{NodeClaim, Operator, ProviderInfo, Requirement, Time, keys};
use joiner_model::Catalog;

use crate::state::supply::UNPROVEN_FOR;
use crate::time::minutes;

/// How long a failure counts. After that, what it discouraged is tried again.
pub const LIFETIME: Duration = minutes(30);

struct Failure {
    launched: Time,
    at: Time,
    /// `None` where a working node clears it of blame, here and for the family.
    zone: Option<String>,
    family: Option<String>,
    blames_pool: bool,
    /// Whether an earlier failure had the same suspect.
    confirms_family: bool,
    confirms_pool: bool,
}

/// A zone's failures since its last working node. This is kept for longer than a `Failure`.
struct ZoneRecord {
    last_failure: Time,
    /// Whether a node has failed there that was launched after an earlier one had.
    has_failed_again: bool,
}

#[derive(Default)]
pub struct Startups {
    failures: Vec<Failure>,
    zone_records: BTreeMap<String, ZoneRecord>,
}

impl Failure {
    /// One event can hit all the nodes that are launched together in a zone, so they do not confirm each other.
    fn is_independent_of(&self, earlier: &Failure) -> bool {
        self.zone != earlier.zone || self.was_launched_after(earlier.at)
    }

    /// A claim's time of creation is in whole seconds.
    fn was_launched_after(&self, moment: Time) -> bool {
        self.launched + Duration::from_secs(1) >= moment
    }

    /// The zone and the family that it discourages, and whether it discourages the pool.
    fn verdict(&self) -> (Option<&str>, Option<&str>, bool) {
        let family = self.family.as_deref().filter(|_| self.confirms_family);
        (self.zone.as_deref(), family, self.blames_pool && self.confirms_pool)
    }

    fn clear_by(&mut self, working: &NodeClaim, provider: &ProviderInfo) {
        self.zone.take_if(|zone| working.metadata.label(keys::ZONE) == Some(zone));
        self.family.take_if(|family| family_of(working, provider) == Some(family));
        self.blames_pool = false;
    }
}

fn family_of<'a>(claim: &'a NodeClaim, provider: &ProviderInfo) -> Option<&'a str> {
    claim.metadata.label(provider.labels.family?)
}

impl Startups {
    /// `others` are the pool's claims. Those that work, and are no older, narrow down the cause.
    pub fn note_failure<'a>(
        &mut self,
        now: Time,
        claim: &NodeClaim,
        others: impl Iterator<Item = &'a NodeClaim>,
        provider: &ProviderInfo,
    ) {
        let mut failure = Failure {
            launched: claim.metadata.created(),
            at: now,
            zone: claim.metadata.label(keys::ZONE).map(Into::into),
            family: family_of(claim, provider).map(Into::into),
            blames_pool: true,
            confirms_family: false,
            confirms_pool: false,
        };
        for other in
            others.filter(|other| other.is_initialized() && other.metadata.created() >= claim.metadata.created())
        {
            failure.clear_by(other, provider);
        }
        for earlier in &self.failures {
            if failure.is_independent_of(earlier) {
                failure.confirms_family |= earlier.family == failure.family;
                failure.confirms_pool |= earlier.blames_pool;
            }
        }
        if let Some(zone) = &failure.zone {
            let has_failed_again = self
                .zone_records
                .get(zone)
                .is_some_and(|earlier| earlier.has_failed_again || failure.was_launched_after(earlier.last_failure));
            self.zone_records.insert(zone.clone(), ZoneRecord { last_failure: now, has_failed_again });
        }
        // The nodes of one plan can fail by the thousand.
        self.failures.retain(|earlier| earlier.verdict() != failure.verdict());
        self.failures.push(failure);
    }

    pub fn note_success(&mut self, claim: &NodeClaim, provider: &ProviderInfo) {
        self.zone_records.remove(claim.metadata.label(keys::ZONE).unwrap_or_default());
        for failure in &mut self.failures {
            failure.clear_by(claim, provider);
        }
    }

    pub fn expire(&mut self, now: Time) {
        self.failures.retain(|failure| now < failure.at + LIFETIME);
        self.zone_records.retain(|_, record| now < record.last_failure + UNPROVEN_FOR);
    }

    /// Another zone costs next to nothing, so one failure is enough.
    fn zones(&self) -> BTreeSet<&str> {
        self.failures.iter().filter_map(|failure| failure.zone.as_deref()).collect()
    }

    /// The zone in which nodes have failed, if there is only one. Failures in several zones have some other cause.
    pub fn failing_zone(&self) -> Option<&str> {
        let zones = self.zones();
        zones.first().copied().filter(|_| zones.len() == 1)
    }

    /// The zone whose last node has failed to start in the last hours, if there is only one.
    pub fn zone_of_last_failure(&self) -> Option<&str> {
        self.zone_records.keys().next().map(String::as_str).filter(|_| self.zone_records.len() == 1)
    }

    /// The zone that is failing, and the one that kept failing in the last hours and has had no working node since.
    /// Here too, failures in several zones have some other cause.
    pub fn unproven_zones(&self) -> impl Iterator<Item = &str> {
        let mut repeated = self.zone_records.iter().filter(|(_, record)| record.has_failed_again);
        let only = repeated.next().filter(|_| repeated.next().is_none());
        only.map(|(zone, _)| zone.as_str()).into_iter().chain(self.failing_zone())
    }

    fn families(&self) -> BTreeSet<&str> {
        self.failures
            .iter()
            .filter(|failure| failure.confirms_family)
            .filter_map(|failure| failure.family.as_deref())
            .collect()
    }

    pub fn is_pool_discouraged(&self) -> bool {
        self.failures.iter().any(|failure| failure.blames_pool && failure.confirms_pool)
    }

    /// The offerings in the discouraged zones, and those of the discouraged families.
    pub fn discouraged_offerings(&self, catalog: &Catalog) -> Vec<FixedBitSet> {
        if self.failures.is_empty() {
            return Vec::new();
        }
        let (zones, families) = (self.zones(), self.families());
        let in_zones = catalog.passing(&Requirement::new(keys::ZONE, Operator::In, zones));
        let of_families =
            catalog.provider.labels.family.map(|key| catalog.passing(&Requirement::new(key, Operator::In, families)));
        [in_zones].into_iter().chain(of_families).collect()
    }

    pub fn describe(&self) -> Option<String> {
        let mut names: Vec<&str> = self.zones().into_iter().chain(self.families()).collect();
        if self.is_pool_discouraged() {
            names.push("the pool as a whole");
        }
        let until = self.failures.last().filter(|_| !names.is_empty())?.at + LIFETIME;
        Some(format!(
            "nodes failed to start, so these are tried last until {until} at the latest: {}",
            names.join(", ")
        ))
    }
}
