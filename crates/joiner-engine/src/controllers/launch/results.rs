//! Acts on the definite end of an attempt. Its claims get their instances or failures in `state::in_flight::launches`,
//! and their pool learns what to avoid.

use joiner_model::{Key, OfferingKey, Resources};

use super::attempt::{Attempt, AttemptOutcome, Member};
use crate::cloud::{Cause, Failure, Instance};
use crate::objects::claims::class_name;
use crate::outbox::Outbox;
use crate::outbox::queue::Task;
use crate::report::count;
use crate::state::State;
use crate::state::in_flight::launches::Launched;
use crate::state::supply::exclusions::replies::LaunchOutcome;
use crate::view::View;

pub fn conclude_attempt(attempt: &Attempt, outcome: AttemptOutcome, state: &mut State, out: &mut Outbox) {
    let AttemptOutcome { mut instances, failures } = outcome;
    // Every process that sees the same instances gives each to the same claim.
    instances.sort_by_key(|instance| (state.provider().instance_id)(&instance.provider_id).to_owned());
    let has_narrowed = learn_from_attempt(attempt, &instances, &failures, state, out);
    let causes: Vec<&Failure> = failures.iter().filter(|failure| failure.cause != Cause::Untried).collect();
    for failure in &causes {
        count_launch_failure(failure, state.view(), out);
    }
    let mut failure = causes.last().copied().cloned();
    // If the same request will be made again, the claims only wait.
    if let Some(failure) = failure.as_mut().filter(|_| !has_narrowed) {
        failure.cause = Cause::Transient;
    }
    let token = &attempt.record.token;
    for Member { key, ordinal } in &attempt.members {
        if let Some(instance) = instances.get(*ordinal) {
            state.in_flight.launches.note_instance(key, Launched { token: token.clone(), instance: instance.clone() });
            take_addresses(key, instance, state);
        } else {
            state.in_flight.launches.note_void_token(key, token);
            state.in_flight.launches.note_failure(key, state.now, failure.clone(), has_narrowed);
        }
        out.enqueue(Task::Claim(key.clone()));
    }
    out.enqueue(Task::Launch);
    out.enqueue(Task::Provision);
}

/// Returns whether the next request for the same claims will differ.
fn learn_from_attempt(
    attempt: &Attempt,
    instances: &[Instance],
    failures: &[Failure],
    state: &mut State,
    out: &mut Outbox,
) -> bool {
    let claim = attempt.members.iter().find_map(|member| state.cluster.claims().get(&member.key));
    let Some(catalog) = claim.and_then(|claim| state.view().catalog_of(claim)).cloned() else { return false };
    let asked = attempt.spec.as_ref().map_or(&[][..], |spec| &spec.machines);
    let launched: Vec<OfferingKey> = instances.iter().map(|instance| instance.machine.clone()).collect();
    let exclusions = &mut state.supply.pool_mut(&attempt.pool).exclusions;
    let had_exclusions = exclusions.summary().is_some();
    let outcome = LaunchOutcome { asked, launched: &launched, failures };
    let has_narrowed = exclusions.learn(state.now, &catalog, &outcome, state.settings.denied_for);
    if let Some(spec) =
        attempt.spec.as_ref().filter(|_| failures.iter().any(|failure| failure.cause == Cause::TypeDenied))
    {
        exclusions.dry_runs.set_denied_launch(spec.clone());
    }
    // A launch can end an exclusion.
    if had_exclusions || !failures.is_empty() {
        out.exclusions_changed(&attempt.pool);
    }
    has_narrowed
}

fn count_launch_failure(failure: &Failure, view: View, out: &mut Outbox) {
    let zone = failure.machine.as_ref().map_or("", |machine| &machine.zone);
    let capacity_type = failure.machine.as_ref().map_or("", |machine| machine.capacity_type.label());
    let labels =
        [("zone", zone), ("zone_id", view.zone_id(zone)), ("capacity_type", capacity_type), ("reason", failure.reason)];
    out.emit(count("karpenter_cloudprovider_instance_launch_failures_total", &labels));
}

/// A node takes one address for itself, and one for each pod.
fn take_addresses(claim: &Key, instance: &Instance, state: &mut State) {
    if let Some(claim) = state.cluster.claims().get(claim)
        && let Some(class) = state.supply.class_mut(class_name(claim))
    {
        class.take_addresses(&instance.subnet, 1 + Resources::from(&claim.spec.resources.requests).pods);
    }
}
