//! Tells `state::in_flight::arrivals` of the pods that come to the pools' nodes and leave them.

use joiner_api::keys;
use joiner_model::{Pod, Surge};

use crate::state::State;

/// The pods of the first list have not just arrived.
pub fn note_arrival_or_departure(old: Option<&Pod>, new: Option<&Pod>, state: &mut State) {
    let (old, new) = (old.filter(|pod| is_demand(pod)), new.filter(|pod| is_demand(pod)));
    let is_unchanged = old.map(|pod| &pod.node) == new.map(|pod| &pod.node);
    if is_unchanged || !state.watches.is_synced() {
        return;
    }
    let bound_to_pool =
        new.filter(|pod| state.cluster.node_of_pod(pod).is_some_and(|node| node.is_managed(state.provider())));
    if let Some(pod) = bound_to_pool {
        state.in_flight.arrivals.note_binding(pod, state.now);
    }
    // The successor of a pod that consolidation has evicted counts at once, or its wait would look like a dip in demand.
    if let Some(pod) = new.filter(|pod| pod.node.is_none() && state.in_flight.moves.has_just_moved(pod, state.now)) {
        state.in_flight.arrivals.note_pending(pod, state.now);
    }
    match old {
        Some(pod) if pod.node.is_some() => note_leaving_node(pod, state),
        Some(pod) => state.in_flight.arrivals.note_withdrawal(pod, state.now),
        None => {}
    }
}

/// A surged pod gives way to its successor as soon as that is made, so a surge is no change of demand.
fn is_demand(pod: &Pod) -> bool {
    pod.is_active() && !matches!(pod.surge, Surge::Released(_))
}

fn note_leaving_node(pod: &Pod, state: &mut State) {
    let view = state.view();
    let node = view.cluster.node_of_pod(pod);
    // A node that is gone may have been a pool's, and the pod's successor will count as an arrival.
    if pod.belongs_to_node() || node.is_some_and(|node| !node.is_managed(view.provider())) {
        return;
    }
    let staying = node.filter(|node| !view.is_leaving(node));
    if let Some(pool) = staying.and_then(|node| node.metadata.label(keys::POOL)).map(str::to_owned) {
        state.in_flight.arrivals.note_ending(&pool, state.now);
    }
    state.in_flight.arrivals.note_departure(pod, state.now);
}
