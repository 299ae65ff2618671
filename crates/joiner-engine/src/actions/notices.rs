//! Acts on the cloud's notice about an instance. The claim of a doomed instance is deleted at once, outside any budget,
//! so that its replacement launches while it drains.

use joiner_api::{NodeClaim, ProviderInfo};
use joiner_model::{Key, OfferingKey};

use crate::cloud::Notice;
use crate::options::pool::PoolOptions;
use crate::outbox::Outbox;
use crate::report::{Level, Report};
use crate::state::State;

pub fn instance_id<'a>(claim: &'a NodeClaim, provider: &ProviderInfo) -> &'a str {
    (provider.instance_id)(&claim.status.provider_id)
}

/// Returns whether the claim is now to be deleted or annotated, which its own task does.
pub fn take_notice(claim: &NodeClaim, notice: Notice, state: &mut State, out: &mut Outbox) -> bool {
    // Every instance that Joiner terminates comes back as such a notice.
    if notice == Notice::Terminated && claim.metadata.is_deleting() {
        return false;
    }
    let view = state.view();
    if view.in_flight.interruptions.notice_of(claim) != Some(notice) {
        let level = if notice.is_fatal() { Level::Error } else { Level::Info };
        let report = Report::new(level, "received an interruption notice").event(notice.event_reason());
        out.emit(view.about_claim_and_node(claim, report.detail(notice.description(view.provider()))));
    }
    let is_at_risk = notice == Notice::Rebalance && view.pool_options(claim.pool()).replaces_on_rebalance;
    if !notice.is_fatal() && !is_at_risk {
        return false;
    }
    let is_reclaimed = is_at_risk || matches!(notice, Notice::SpotInterrupted | Notice::ReservationInterrupted);
    if let Some(machine) = OfferingKey::from_labels(&claim.metadata.labels, view.provider()).filter(|_| is_reclaimed) {
        avoid_in_all_pools(&machine, state, out);
    }
    let key = Key::from(&claim.metadata);
    if is_at_risk {
        state.in_flight.interruptions.note_risk(&key);
    } else {
        state.in_flight.interruptions.note(&key, notice);
        out.provision_at_once();
    }
    out.enqueue_for_claim(&key, state.view());
    true
}

fn avoid_in_all_pools(machine: &OfferingKey, state: &mut State, out: &mut Outbox) {
    let provider = state.provider();
    for (key, pool) in state.cluster.pools() {
        let span = PoolOptions::of(pool).avoids_interrupted_for;
        let pool_state = state.supply.pool_mut(key.name());
        pool_state.exclusions.avoid_interrupted(
            state.now,
            machine.clone(),
            state.now + span.unwrap_or_default(),
            provider,
        );
        pool_state.corrections.note_interruption(state.now, machine, span);
        out.exclusions_changed(key.name());
    }
}
