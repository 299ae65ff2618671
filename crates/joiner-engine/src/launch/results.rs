//! What follows from the definite end of a launch.

use std::time::Duration;

use joiner_api::nodeclass::ClassSpec;
use joiner_api::{NodeClaim, keys};
use joiner_model::{Key, Kind, OfferingKey, Resources};

use super::Stamp;
use super::attempt::{Attempt, Member};
use crate::agenda::{Task, backoff, seconds};
use crate::cloud::{Cause, Failure, Instance};
use crate::exclusions::LaunchOutcome;
use crate::report::count;
use crate::{Engine, Report};

/// The longest pause between two requests for one claim.
const MAX_PAUSE: Duration = seconds(10);
/// So many requests that each narrowed the choices may follow each other at once.
const MAX_QUICK_TRIES: u32 = 60;

impl Engine {
    /// `instances` is all that the token launched or ever will.
    pub(super) fn conclude_attempt(&mut self, token: &str, mut instances: Vec<Instance>, failures: Vec<Failure>) {
        let Some(attempt) = self.launches.attempts.remove(token) else { return };
        // Every process that sees the same instances gives each to the same claim.
        instances.sort_by_key(|instance| instance.provider_id.rsplit('/').next().map(str::to_owned));
        let has_narrowed = self.learn_from_attempt(&attempt, &instances, &failures);
        let causes: Vec<&Failure> = failures.iter().filter(|failure| failure.cause != Cause::Untried).collect();
        for failure in &causes {
            self.count_launch_failure(failure);
        }
        let mut failure = causes.last().copied().cloned();
        if let Some(failure) = failure.as_mut().filter(|_| !has_narrowed) {
            // The same request will be made again, so the claim only waits.
            failure.cause = Cause::Transient;
        }
        for Member { key, ordinal } in attempt.members {
            let progress = self.launches.progress.entry(key.clone()).or_default();
            progress.attempt = None;
            if let Some(instance) = instances.get(ordinal) {
                progress.instance = Some((token.to_owned(), instance.clone()));
                self.take_addresses(&key, instance);
            } else {
                progress.void_tokens.insert(token.into());
                progress.failure = failure.clone();
                progress.failures += 1;
                let pauses = progress.failures.saturating_sub(if has_narrowed { MAX_QUICK_TRIES } else { 0 });
                progress.not_before =
                    if pauses == 0 { self.now } else { self.now + backoff(pauses, seconds(1) / 4, MAX_PAUSE) };
            }
            self.agenda.now(Task::Claim(key));
        }
        self.agenda.now(Task::Launch);
        self.agenda.now(Task::Provision);
    }

    /// Returns whether the next request for the same claims will differ.
    fn learn_from_attempt(&mut self, attempt: &Attempt, instances: &[Instance], failures: &[Failure]) -> bool {
        let claim = attempt.members.iter().find_map(|member| self.cluster.claims.get(&member.key));
        let Some(catalog) = claim.and_then(|claim| self.catalog_of(claim)).cloned() else { return false };
        let asked = attempt.needs.as_ref().map_or(&[][..], |needs| &needs.machines);
        let launched: Vec<OfferingKey> = instances.iter().map(|instance| instance.machine.clone()).collect();
        let (now, denied_for) = (self.now, self.settings.denied_for);
        let exclusions = &mut self.pool_state(&attempt.pool).exclusions;
        let had_exclusions = exclusions.summary().is_some();
        let outcome = LaunchOutcome { asked, launched: &launched, failures };
        let has_narrowed = exclusions.learn(now, &catalog, &outcome, denied_for);
        if failures.iter().any(|failure| failure.cause == Cause::TypeDenied) && attempt.needs.is_some() {
            exclusions.probe_basis.clone_from(&attempt.needs);
        }
        // A launch can end an exclusion.
        if had_exclusions || !failures.is_empty() {
            self.exclusions_changed(&attempt.pool);
        }
        has_narrowed
    }

    fn count_launch_failure(&mut self, failure: &Failure) {
        let (zone, capacity_type) =
            failure.machine.as_ref().map_or(("", ""), |machine| (&machine.zone, machine.capacity_type.label()));
        let zone_id = self.zone_id(zone).to_owned();
        self.emit(count(
            "karpenter_cloudprovider_instance_launch_failures_total",
            &[("zone", zone), ("zone_id", &zone_id), ("capacity_type", capacity_type), ("reason", failure.reason)],
        ));
    }

    fn take_addresses(&mut self, claim: &Key, instance: &Instance) {
        if let Some(claim) = self.cluster.claims.get(claim)
            && let Some(class) = self.classes.get_mut(&claim.spec.node_class_ref.name.as_str().into())
        {
            class.take_addresses(&instance.subnet, 1 + Resources::from(&claim.spec.resources.requests).pods);
        }
    }

    /// Writes a launched instance to its claim. Returns whether that is still under way.
    pub(crate) fn record_launch(&mut self, key: &Key) -> bool {
        let Some((token, instance)) = self.launches.progress.get(key).and_then(|progress| progress.instance.clone())
        else {
            return false;
        };
        let claim = self.cluster.claims.get(key).cloned();
        let stamp = claim
            .as_ref()
            .filter(|claim| !claim.is_launched())
            .and_then(|claim| Stamp::of(claim))
            .filter(|stamp| stamp.token == token);
        let (Some(claim), Some(stamp)) = (claim, stamp) else {
            self.launches.progress.remove(key);
            self.agenda.now(Task::Launch);
            // If it ended up with no claim, it is an orphan now, and the collector makes sure of that.
            if self.cluster.claims_with(&instance.provider_id).next().is_none() {
                self.collect_soon();
            }
            return false;
        };
        let class = self.usable_class(&claim.spec.node_class_ref.name);
        if class.as_ref().is_err_and(|class| class.is_pending)
            && self.catalog_of(&claim).is_none()
            && !claim.metadata.is_deleting()
        {
            return true;
        }
        let mut next = NodeClaim::clone(&claim);
        if stamp.problem.is_none() {
            stamp.into_launched().put_on(&mut next);
        }
        if let Ok(class) = class {
            let annotations = [
                (keys::CLASS_HASH, class.resolved.hash.as_str()),
                (keys::CLASS_HASH_VERSION, ClassSpec::HASH_VERSION),
                (keys::PROFILE, &class.resolved.status.instance_profile),
            ];
            for (key, value) in annotations {
                next.metadata.annotations.entry(key.into()).or_insert_with(|| value.into());
            }
        }
        let OfferingKey { instance_type, zone, capacity_type, reservation } = &instance.machine;
        let mut labels: joiner_api::Labels = [
            (keys::INSTANCE_TYPE, instance_type.as_str()),
            (keys::ZONE, zone),
            (keys::CAPACITY_TYPE, capacity_type.label()),
        ]
        .map(|(key, value)| (key.into(), value.into()))
        .into();
        labels.extend(reservation.clone().map(|id| (keys::RESERVATION.into(), id)));
        if let Some((catalog, id)) =
            self.catalog_of(&claim).and_then(|catalog| Some((catalog, catalog.find(&instance.machine)?)))
        {
            labels = catalog.labels(id);
            // An empty partition is filled in once EC2 has said which it chose.
            labels
                .extend(catalog.options.contains_key(keys::PARTITION).then(|| (keys::PARTITION.into(), String::new())));
            labels.extend(super::choices::chosen_options(&claim, catalog));
            next.status.capacity = self.as_launched(&claim, &catalog.instance_type(id).capacity).quantities();
            next.status.allocatable = self.as_launched(&claim, &catalog.instance_type(id).allocatable).quantities();
        }
        // Pods that shun the autoscaler's nodes go by this label, so a claim with no pool has it too.
        labels.insert(keys::POOL.into(), String::new());
        next.metadata.labels = labels.into_iter().chain(claim.metadata.labels.clone()).collect();
        next.status.provider_id.clone_from(&instance.provider_id);
        next.status.image_id = instance.image;
        next.status.conditions.set_true(&claim.metadata, self.now, "Launched");
        self.derive_claim_conditions(&mut next);
        let report = Report::info("launched nodeclaim")
            .about(Kind::NodeClaim, &claim.metadata)
            .field("provider-id", &instance.provider_id);
        let report = report
            .field("instance-type", instance_type)
            .field("zone", zone)
            .field("capacity-type", capacity_type.label());
        let report = report.field("allocatable", Resources::from(&next.status.allocatable));
        let is_last_step = next.metadata == claim.metadata;
        self.save_claim(&claim, &next, is_last_step.then(|| report.into()).into_iter().collect())
    }
}
