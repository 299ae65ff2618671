//! Follows a launch from the claim's side: it enforces the deadline, shows why the claim waits, and records the
//! instance. The launch controller gets that instance, and leaves it in `state::in_flight::launches`.

use std::time::Duration;

use joiner_api::{Labels, NodeClaim, ProviderInfo, Status, keys};
use joiner_model::{Key, OfferingKey, Resources};

use crate::actions::claims::{delete_claim, fail_claim};
use crate::cloud::{Cause, Instance};
use crate::objects::claims::{chosen_options, class_name, derive_conditions};
use crate::objects::launch_record::LaunchRecord;
use crate::outbox::Outbox;
use crate::outbox::queue::Task;
use crate::report::Report;
use crate::state::State;
use crate::state::in_flight::launches::Launched;
use crate::time::minutes;
use crate::view::View;

const LAUNCH_TIMEOUT: Duration = minutes(5);

pub fn await_launch(claim: &mut NodeClaim, state: &mut State, out: &mut Outbox) {
    let view = state.view();
    if let Some(why) = view.forbidden_by_pool(claim) {
        let report = Report::info("cancelled nodeclaim").event("Cancelled").detail(why);
        return delete_claim(claim, "nodepool_changed", report, view, out);
    }
    let failure = view.in_flight.launches.failure(&(&claim.metadata).into());
    // A new process gives an old claim half the usual time.
    let deadline = claim.metadata.created().max(view.started - LAUNCH_TIMEOUT / 2) + LAUNCH_TIMEOUT;
    if !out.wait_until(deadline, Task::claim(claim)) {
        let unresolved = format!("its {} could not be resolved", view.class_kind());
        let cause = failure.map_or(&unresolved, |failure| &failure.message);
        let message = format!("it was not launched within 5 minutes: {cause}");
        fail_claim(claim, "launch_timeout", message, state, out);
    } else if let Some(failure) = failure.filter(|failure| failure.cause == Cause::Transient) {
        let message: String = failure.message.chars().take(300).collect();
        claim.status.conditions.set(
            &claim.metadata,
            claim.metadata.created(),
            "Launched",
            Status::Unknown,
            failure.reason,
            &message,
        );
        derive_conditions(claim, view.now);
    }
}

/// Writes a launched instance to its claim, even to one that is being deleted. Returns whether that is still under way.
pub fn record_instance(key: &Key, state: &mut State, out: &mut Outbox) -> bool {
    let view = state.view();
    let Some(Launched { token, instance }) = view.in_flight.launches.unrecorded(key) else { return false };
    let claim = view.cluster.claims().get(key).filter(|claim| !claim.is_launched());
    let record = claim.and_then(|claim| LaunchRecord::of(claim)).filter(|record| record.token == *token);
    let (Some(claim), Some(record)) = (claim, record) else {
        // If the instance has ended up with no claim, it is an orphan now, and garbage collection makes sure of that.
        if view.cluster.claims_with(&instance.provider_id).next().is_none() {
            out.list_instances_soon();
        }
        state.in_flight.launches.forget(key);
        out.enqueue(Task::Launch);
        return false;
    };
    // The claim's labels and capacity come from the catalogue.
    let awaits_catalog =
        view.usable_class(class_name(claim)).is_err_and(|class| class.is_pending) && view.catalog_of(claim).is_none();
    if awaits_catalog && !claim.metadata.is_deleting() {
        return true;
    }
    let next = launched_claim(claim, record, instance, view);
    // The metadata is written first, and the status completes the launch.
    let is_last_write = next.metadata == claim.metadata;
    let on_success = if is_last_write { vec![launch_report(&next, instance).into()] } else { Vec::new() };
    out.save_claim(claim, &next, on_success)
}

fn launched_claim(claim: &NodeClaim, record: LaunchRecord, instance: &Instance, view: View) -> NodeClaim {
    let provider = view.provider();
    let mut next = claim.clone();
    if record.problem.is_none() {
        record.into_launched().put_on(&mut next);
    }
    if let Ok(class) = view.usable_class(class_name(claim)) {
        let hash = view.class_hash(class.class, class.resolved);
        let mut annotations = vec![(hash.key, hash.value), (hash.version_key, hash.version)];
        if let Some(identity) = &provider.node_identity {
            annotations.push((identity.claim_annotation, identity.named_in(&class.resolved.status)));
        }
        for (key, value) in annotations {
            next.metadata.annotations.entry(key.into()).or_insert_with(|| value.into());
        }
    }
    let mut labels = offering_labels(&instance.machine, provider);
    if let Some(catalog) = view.catalog_of(claim)
        && let Some(id) = catalog.find(&instance.machine)
    {
        labels = catalog.labels(id);
        // An empty label is filled in once the cloud has said which value it chose.
        for late in provider.labels.late.iter().filter(|late| catalog.options.contains_key(late.key)) {
            labels.insert(late.key.into(), String::new());
        }
        labels.extend(chosen_options(claim, catalog));
        next.status.capacity = view.as_launched(claim, &catalog.instance_type(id).capacity).quantities();
        next.status.allocatable = view.as_launched(claim, &catalog.instance_type(id).allocatable).quantities();
    }
    // Pods that shun the autoscaler's nodes go by this label, so a claim with no pool has it too.
    labels.insert(keys::POOL.into(), String::new());
    labels.extend(claim.metadata.labels.clone());
    next.metadata.labels = labels;
    next.status.provider_id.clone_from(&instance.provider_id);
    next.status.image_id.clone_from(&instance.image);
    next.status.conditions.set_true(&claim.metadata, view.now, "Launched");
    derive_conditions(&mut next, view.now);
    next
}

/// The labels that are known of an offering even if the catalogue lacks it.
fn offering_labels(machine: &OfferingKey, provider: &ProviderInfo) -> Labels {
    let mut labels = Labels::from([
        (keys::INSTANCE_TYPE.into(), machine.instance_type.clone()),
        (keys::CAPACITY_TYPE.into(), machine.capacity_type.label().into()),
    ]);
    if !machine.zone.is_empty() {
        labels.insert(keys::ZONE.into(), machine.zone.clone());
    }
    if let (Some(key), Some(id)) = (provider.labels.reservation_id(), &machine.reservation) {
        labels.insert(key.into(), id.clone());
    }
    labels
}

fn launch_report(claim: &NodeClaim, instance: &Instance) -> Report {
    Report::info("launched nodeclaim")
        .about_claim(claim)
        .field("provider-id", &instance.provider_id)
        .field("instance-type", &instance.machine.instance_type)
        .field("zone", &instance.machine.zone)
        .field("capacity-type", instance.machine.capacity_type.label())
        .field("allocatable", Resources::from(&claim.status.allocatable))
}
