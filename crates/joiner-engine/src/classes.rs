//! EC2NodeClasses: what they resolve to, their status and their finalizer.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_api::nodeclass::{ClassSpec, ClassStatus};
use joiner_api::{Ec2NodeClass, NodeClaim, Status, Time, keys};
use joiner_model::{Catalog, Key, Kind};

use crate::agenda::{Task, backoff, minutes, seconds};
use crate::cloud::{CLUSTER_ANNOTATION, CloudCall, CloudReply, CloudResult, Resolved};
use crate::learning::ClassLessons;
use crate::report::some_of;
use crate::{Engine, Report};

/// These conditions are present only while they are false, and `Ready` does not depend on them.
const ADVISORIES: [&str; 3] = [PRICES, LOOKUPS, DRY_RUN];
const PRICES: &str = "PricesCurrent";
const LOOKUPS: &str = "LookupsCurrent";
const DRY_RUN: &str = "DryRunSucceeded";

#[derive(Default)]
pub struct ClassState {
    uid: String,
    /// With the generation that it is for.
    resolved: Option<(i64, Resolved)>,
    /// When it was asked for.
    pub read_at: Time,
    /// When the list of reservations last changed.
    pub reservations_changed: Time,
    /// By subnet: the addresses that launches have taken since EC2's count last changed.
    taken: BTreeMap<String, i64>,
    /// The resolved catalogue, corrected by what was learned.
    catalog: Arc<Catalog>,
    pub lessons: ClassLessons,
    asked_for: i64,
    is_asking: bool,
    next_try: Time,
    failures: u32,
    error: Option<String>,
    is_released: bool,
}

impl ClassState {
    /// Without asking the cloud: the class is what its status says.
    pub fn assumed(class: &Ec2NodeClass, catalog: Arc<Catalog>) -> Self {
        let conditions = &class.status.conditions;
        let failed =
            conditions.iter().filter(|each| each.status == Status::False && !ADVISORIES.contains(&each.kind.as_str()));
        let cause = failed.min_by_key(|each| (each.kind == "Ready", each.reason == "DependenciesNotReady"));
        let failure = cause
            .filter(|_| conditions.status("Ready") == Status::False)
            .map(|each| ("NotReady", if each.message.is_empty() { each.reason.clone() } else { each.message.clone() }));
        let resolved = Resolved { checks: vec![("Ready", failure)], catalog, is_stale: true, ..Resolved::default() };
        let mut state = Self {
            uid: class.metadata.uid.clone(),
            resolved: Some((class.metadata.generation, resolved)),
            lessons: ClassLessons::stored(class),
            ..Self::default()
        };
        state.relearn();
        state
    }

    pub fn resolved(&self) -> Option<&Resolved> {
        self.resolved.as_ref().map(|(_, resolved)| resolved)
    }

    /// Whether the last call about it failed.
    pub fn is_failing(&self) -> bool {
        self.error.is_some()
    }

    pub fn take_addresses(&mut self, subnet: &str, count: i64) {
        *self.taken.entry(subnet.into()).or_default() += count;
    }

    pub fn refresh_by(&mut self, when: Time) {
        self.next_try = self.next_try.min(when);
    }

    pub fn relearn(&mut self) {
        if let Some((_, resolved)) = &self.resolved {
            self.catalog = self.lessons.apply(&resolved.catalog);
        }
    }
}

/// All that works less well than it should.
fn impairments(resolved: &Resolved) -> impl Iterator<Item = &String> {
    let problems = [&resolved.price_problem, &resolved.lookup_problem, &resolved.dry_run_problem];
    resolved.notes.iter().chain(problems.into_iter().flatten())
}

/// A class that can launch.
pub struct Usable<'a> {
    pub class: &'a Arc<Ec2NodeClass>,
    pub resolved: &'a Resolved,
    pub catalog: &'a Arc<Catalog>,
    taken: &'a BTreeMap<String, i64>,
}

impl Usable<'_> {
    pub fn free_addresses(&self, subnet: &str) -> i64 {
        self.resolved.addresses.get(subnet).unwrap_or(&0) - self.taken.get(subnet).unwrap_or(&0)
    }

    /// Those of the zone's best subnet.
    pub fn addresses_in(&self, zone: &str) -> i64 {
        let subnets = self.resolved.status.subnets.iter().filter(|subnet| subnet.zone == zone);
        subnets.map(|subnet| self.free_addresses(&subnet.id)).max().unwrap_or(0)
    }
}

/// Why a class cannot launch.
pub struct Unusable {
    pub reason: &'static str,
    pub message: String,
    /// Whether it is only that the answer is not in yet.
    pub is_pending: bool,
}

impl Engine {
    pub(crate) fn usable_class(&self, name: &str) -> Result<Usable<'_>, Unusable> {
        let unusable = |reason, what: &str, is_pending| Unusable {
            reason,
            message: format!("EC2NodeClass {name} {what}"),
            is_pending,
        };
        let key = Key::from(name);
        let class =
            self.cluster.classes.get(&key).ok_or_else(|| unusable("NodeClassNotFound", "does not exist", false))?;
        if class.metadata.is_deleting() {
            return Err(unusable("NodeClassTerminating", "is being deleted", false));
        }
        let state = self.classes.get(&key).filter(|state| state.uid == class.metadata.uid);
        let current = state.and_then(|state| {
            Some((state, state.resolved.as_ref().filter(|(at, _)| *at == class.metadata.generation)?))
        });
        // Nothing is launched before the finalizer protects what the launch depends on.
        let Some((state, (_, resolved))) =
            current.filter(|_| class.metadata.has_finalizer(keys::CLASS_FINALIZER) || self.settings.is_shadow)
        else {
            let cause =
                state.and_then(|state| state.error.as_ref()).map_or(String::new(), |error| format!(": {error}"));
            return Err(unusable("NodeClassReadinessUnknown", &format!("is not resolved yet{cause}"), true));
        };
        match resolved.checks.iter().find_map(|(_, failure)| failure.as_ref()) {
            Some((_, message)) => Err(unusable("UnhealthyDependents", &format!("is not ready: {message}"), false)),
            None => Ok(Usable { class, resolved, catalog: &state.catalog, taken: &state.taken }),
        }
    }

    /// The last catalogue of a class, even if the class cannot launch now.
    pub(crate) fn class_catalog(&self, class: &str) -> Option<&Arc<Catalog>> {
        let state = self.classes.get(&class.into())?;
        state.resolved.as_ref().map(|_| &state.catalog)
    }

    /// With its pool's overlays.
    pub(crate) fn catalog_of(&self, claim: &NodeClaim) -> Option<&Arc<Catalog>> {
        let class = &claim.spec.node_class_ref.name;
        let is_pools_own =
            |_: &&Arc<Catalog>| self.cluster.pool_of(claim).is_some_and(|pool| pool.class_ref().name == *class);
        self.overlays.catalog(claim.pool()).filter(is_pools_own).or_else(|| self.class_catalog(class))
    }

    /// Whether some class awaits its first answer, so that a pass now could pick a lesser pool.
    pub(crate) fn classes_are_loading(&self) -> bool {
        self.classes.values().any(|state| state.resolved.is_none() && state.is_asking && state.failures == 0)
    }

    /// Why the cloud cannot be used, if that is so for every class.
    pub fn cloud_problem(&self) -> Option<&str> {
        let first = self.classes.values().next()?.error.as_deref()?;
        self.classes.values().all(|state| state.error.is_some()).then_some(first)
    }

    pub(crate) fn tend_class(&mut self, key: &Key) {
        let Some(class) = self.cluster.classes.get(key).cloned() else {
            self.classes.remove(key);
            return self.class_changed(key);
        };
        let state = self.classes.entry(key.clone()).or_default();
        if state.uid != class.metadata.uid {
            *state = ClassState {
                uid: class.metadata.uid.clone(),
                lessons: ClassLessons::stored(&class),
                ..ClassState::default()
            };
        }
        if class.metadata.is_deleting() {
            self.class_changed(key);
            return self.finalize_class(key, &class);
        }
        let mut next = Ec2NodeClass::clone(&class);
        if !class.metadata.has_finalizer(keys::CLASS_FINALIZER) && !self.settings.is_shadow {
            next.metadata.finalizers.push(keys::CLASS_FINALIZER.into());
            self.save_class(&class, &next);
            return;
        }
        if state.asked_for != class.metadata.generation && !state.is_asking {
            state.asked_for = class.metadata.generation;
            state.next_try = self.now;
            state.failures = 0;
            self.class_changed(key);
        }
        let pool = self.pools_of_class(key).first().map(ToString::to_string);
        self.ask_about_class(key, CloudCall::Resolve(class.clone(), pool), class.metadata.generation);
        if !self.settings.is_shadow && self.describe_class(key, &mut next) {
            self.save_class(&class, &next);
        }
    }

    fn ask_about_class(&mut self, key: &Key, call: CloudCall, generation: i64) {
        let Some(state) = self.classes.get_mut(key).filter(|state| !state.is_asking) else { return };
        if state.next_try > self.now {
            return self.agenda.at(state.next_try, Task::Class(key.clone()));
        }
        state.is_asking = true;
        let (key, uid, asked) = (key.clone(), state.uid.clone(), self.now);
        self.ask_cloud(call, move |engine, result| engine.class_answered(&key, &uid, (generation, asked), result));
    }

    fn class_answered(&mut self, key: &Key, uid: &str, (generation, asked): (i64, Time), result: CloudResult) {
        let Some(state) = self.classes.get_mut(key).filter(|state| state.uid == uid) else { return };
        state.is_asking = false;
        self.agenda.now(Task::Class(key.clone()));
        match result {
            Ok(CloudReply::Resolved(resolved)) => {
                let gist = |resolved: &Resolved| {
                    (
                        resolved.checks.clone(),
                        resolved.status.amis.clone(),
                        resolved.status.security_groups.clone(),
                        resolved.status.subnets.iter().map(|subnet| subnet.id.clone()).collect::<BTreeSet<_>>(),
                        (resolved.status.capacity_reservations.clone(), resolved.reservations.clone()),
                        resolved.is_stale,
                    )
                };
                let is_news = state.resolved.as_ref().is_none_or(|(at, old)| {
                    *at != generation || !Arc::ptr_eq(&old.catalog, &resolved.catalog) || gist(old) != gist(&resolved)
                });
                let old = state.resolved.as_ref().map(|(_, old)| old);
                let is_new = |note: &&String| old.is_none_or(|old| impairments(old).all(|said| said != *note));
                let news: Vec<String> = impairments(&resolved).filter(is_new).cloned().collect();
                state.taken.retain(|id, _| old.is_some_and(|old| old.addresses.get(id) == resolved.addresses.get(id)));
                if old.is_none_or(|old| old.status.capacity_reservations != resolved.status.capacity_reservations) {
                    state.reservations_changed = self.now;
                }
                state.read_at = asked;
                state.lessons.keep_for(&resolved);
                state.resolved = Some((generation, *resolved));
                state.next_try = self.now + minutes(1);
                state.failures = 0;
                state.error = None;
                if is_news {
                    state.relearn();
                    self.class_changed(key);
                }
                let Some(class) = self.cluster.classes.get(key).cloned() else { return };
                for note in news {
                    let report = Report::error("class is impaired").about(Kind::EC2NodeClass, &class.metadata);
                    self.emit(report.event("Impaired").detail(note));
                }
            }
            Ok(_) => state.is_released = true,
            Err(error) => {
                state.failures += 1;
                self.overlays.is_stale = true;
                state.next_try = self.now + backoff(state.failures, seconds(1), seconds(30));
                state.error = Some(error.failure.message.clone());
                if let Some(class) = self.cluster.classes.get(key) {
                    let report =
                        Report::error("could not reach AWS for a class").about(Kind::EC2NodeClass, &class.metadata);
                    self.remind(report.event("CloudError").detail(error.failure.message));
                }
                for pool in self.pools_of_class(key) {
                    self.agenda.now(Task::Pool(pool));
                }
                self.agenda.now(Task::Launch);
                self.agenda.now(Task::Provision);
            }
        }
    }

    /// Returns false while the class's claims have yet to be given a new hash version.
    fn describe_class(&mut self, key: &Key, next: &mut Ec2NodeClass) -> bool {
        let Some(state) = self.classes.get(key) else { return false };
        let Some((_, resolved)) = state.resolved.as_ref().filter(|(at, _)| *at == next.metadata.generation) else {
            if let Some(error) = state.error.as_ref().filter(|_| !next.status.conditions.is_true("Ready")) {
                next.status.conditions.set(&next.metadata, self.now, "Ready", Status::Unknown, "CloudError", error);
            }
            return true;
        };
        let mut conditions = std::mem::take(&mut next.status.conditions);
        for (kind, failure) in &resolved.checks {
            match failure {
                Some((reason, message)) => {
                    conditions.set(&next.metadata, self.now, kind, Status::False, reason, message)
                }
                None => conditions.set_true(&next.metadata, self.now, kind),
            }
        }
        let advisories = [
            (PRICES, "Estimated", resolved.price_problem.as_ref()),
            (LOOKUPS, "LookupFailed", state.error.as_ref().or(resolved.lookup_problem.as_ref())),
            (DRY_RUN, "DryRunFailed", resolved.dry_run_problem.as_ref()),
        ];
        for (kind, reason, problem) in advisories {
            match problem {
                Some(problem) => conditions.set(&next.metadata, self.now, kind, Status::False, reason, problem),
                None => conditions.remove(kind),
            }
        }
        if let Some(record) = &resolved.cluster_record {
            next.metadata.annotations.insert(CLUSTER_ANNOTATION.into(), record.clone());
        }
        if resolved.checks.iter().all(|(kind, _)| *kind != "CapacityReservationsReady") {
            conditions.remove("CapacityReservationsReady");
        }
        conditions.derive_ready(
            &next.metadata,
            self.now,
            &resolved.checks.iter().map(|(kind, _)| *kind).collect::<Vec<_>>(),
        );
        next.status = ClassStatus { conditions, ..resolved.status.clone() };
        state.lessons.store(&mut next.metadata);
        let (hash, claims) = (resolved.hash.clone(), self.claims_of_class(key));
        self.stamp_hash(
            &mut next.metadata,
            &claims,
            (keys::CLASS_HASH, &hash),
            (keys::CLASS_HASH_VERSION, ClassSpec::HASH_VERSION),
            Task::Class(key.clone()),
        )
    }

    fn claims_of_class(&self, key: &Key) -> Vec<Arc<NodeClaim>> {
        self.cluster.claims.values().filter(|claim| claim.spec.node_class_ref.name == key.name()).cloned().collect()
    }

    pub(crate) fn pools_of_class(&self, key: &Key) -> Vec<Key> {
        self.cluster
            .pools
            .iter()
            .filter(|(_, pool)| pool.class_ref().name == key.name())
            .map(|(key, _)| key.clone())
            .collect()
    }

    pub(crate) fn class_changed(&mut self, key: &Key) {
        self.overlays.is_stale = true;
        for pool in self.pools_of_class(key) {
            self.agenda.now(Task::Pool(pool));
        }
        for claim in self.claims_of_class(key) {
            self.touch(Kind::NodeClaim, &(&claim.metadata).into());
        }
        self.agenda.now(Task::Provision);
        self.provision_soon();
        self.cluster_changed();
    }

    fn finalize_class(&mut self, key: &Key, class: &Arc<Ec2NodeClass>) {
        if !class.metadata.has_finalizer(keys::CLASS_FINALIZER) || self.settings.is_shadow {
            return;
        }
        let claims = self.claims_of_class(key);
        if !claims.is_empty() {
            let detail = format!(
                "waiting for the NodeClaims {} to be deleted",
                some_of(claims.iter().map(|claim| &claim.metadata.name))
            );
            let report = Report::info("waiting on nodeclaim termination").about(Kind::EC2NodeClass, &class.metadata);
            return self.remind(report.event("WaitingOnNodeClaimTermination").detail(detail));
        }
        // An unknown claim's instance may still use the class's instance profile.
        if self.are_claims_in_doubt() {
            let report = Report::info("waiting on nodeclaim termination").about(Kind::EC2NodeClass, &class.metadata);
            let detail = "waiting until all NodeClaims can be read, since one of them may use the class";
            self.remind(report.event("WaitingOnNodeClaimTermination").detail(detail));
            return self.agenda.at(self.now + seconds(10), Task::Class(key.clone()));
        }
        let Some(state) = self.classes.get_mut(key) else { return };
        if state.is_released {
            let mut next = Ec2NodeClass::clone(class);
            next.metadata.finalizers.retain(|each| each != keys::CLASS_FINALIZER);
            self.save_class(class, &next);
        } else {
            if state.failures == 0 {
                state.next_try = self.now;
            }
            self.ask_about_class(key, CloudCall::Release(class.clone()), 0);
        }
    }
}
