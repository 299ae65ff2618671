//! Keeps the room of a ProvisioningRequest up to date, and books what a plan has found for it. The controller of these
//! requests and the preview share both steps.

use joiner_api::ProvisioningRequest;
use joiner_model::{Key, Placement, Plan, Refusal, Snapshot};

use crate::actions::drafts::draft_annotated_claim;
use crate::names;
use crate::objects::provisioning_requests::{Attempts, Parameters, RequestClass, RequestStage};
use crate::outbox::Outbox;
use crate::state::State;
use crate::state::in_flight::bookings::Places;

/// Drops the places that are lost or used. The error names a PodTemplate that is missing.
pub fn review_booking(request: &ProvisioningRequest, state: &mut State, out: &mut Outbox) -> Result<(), String> {
    let key = Key::from(&request.metadata);
    if RequestStage::of(request).is_over() {
        end_booking(&key, state, out);
        return Ok(());
    }
    let booking = state.in_flight.bookings.entry(&key, &request.metadata.uid, Attempts::of(request).current);
    booking.note_bound_pods(state.cluster.consumers_of(&key).filter(|pod| pod.node.is_some()));
    let view = state.view();
    // A request with a mistake may have any number of pods.
    let awaited = if Parameters::of(request).is_ok() { view.awaited_pods(request) } else { Ok(Vec::new()) };
    let sets = awaited.clone().unwrap_or_default();
    let places = if sets.is_empty() { Places::new() } else { view.kept_places(request, &sets) };
    if state.in_flight.bookings.get_mut(&key).is_some_and(|booking| booking.set_places(sets, places)) {
        booked_room_changed(state, out);
    }
    awaited.map(drop)
}

pub fn end_booking(request: &Key, state: &mut State, out: &mut Outbox) {
    if state.in_flight.bookings.remove(request).is_some_and(|booking| !booking.places().is_empty()) {
        booked_room_changed(state, out);
    }
}

/// Plans and commands that are under way may have counted on the same room.
fn booked_room_changed(state: &mut State, out: &mut Outbox) {
    state.in_flight.passes.outdate_plans();
    state.in_flight.removals.note_room_change();
    out.cluster_changed(state.view());
}

/// Books the places of a plan that was made for the booking as it is now, and drafts its claims. A request that is not
/// provisioned yet gets all of them or none.
pub fn book_plan(request: &ProvisioningRequest, snapshot: &Snapshot, plan: &Plan, state: &mut State, out: &mut Outbox) {
    let key = Key::from(&request.metadata);
    let shortfall = shortfall(request, plan);
    let Some(booking) = state.in_flight.bookings.get_mut(&key) else { return };
    let unplaced = booking.unplaced();
    booking.note_plan(state.now, shortfall.clone(), !plan.nodes.is_empty());
    if shortfall.is_some() && RequestStage::of(request) == RequestStage::Pending {
        if booking.set_places(booking.pod_sets().to_vec(), Places::new()) {
            booked_room_changed(state, out);
        }
        return;
    }
    let marks = [
        (names::PROVISIONING_REQUEST.to_owned(), key.to_string()),
        (names::PROVISIONING_ATTEMPT.to_owned(), Attempts::of(request).current.to_string()),
    ];
    let mut claims: Vec<Option<Key>> = Vec::new();
    for node in &plan.nodes {
        claims.push(draft_annotated_claim(snapshot, node, "provisioned", marks.clone().into(), state, out));
    }
    for (set, placement) in unplaced.into_iter().zip(&plan.placements) {
        let host = match *placement {
            Placement::Host(host) => Some(state.view().booking_name(&snapshot.hosts[host])),
            Placement::New(node) => claims[node].as_ref().map(Key::to_string),
            Placement::Refused(_) => None,
        };
        if let Some((host, booking)) = host.zip(state.in_flight.bookings.get_mut(&key)) {
            booking.place(&host, set);
        }
    }
    if !plan.order.is_empty() {
        booked_room_changed(state, out);
    }
}

/// Says how many pods the plan has no place for, and why.
fn shortfall(request: &ProvisioningRequest, plan: &Plan) -> Option<String> {
    let refusal = plan.refusals.first()?;
    let refused = plan.placements.iter().filter(|placement| matches!(placement, Placement::Refused(_))).count();
    let all: i64 = request.spec.pod_sets.iter().map(|set| i64::from(set.count)).sum();
    let only_checks = RequestClass::of(request) == Ok(RequestClass::CheckCapacity);
    Some(match refusal {
        Refusal::NoPool if only_checks => format!("the nodes that exist have no room for {refused} of its {all} pods"),
        _ => format!("{refused} of its {all} pods would get no node: {refusal}"),
    })
}
