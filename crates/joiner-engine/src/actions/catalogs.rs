//! Keeps the supply in step with the classes, pools, overlays and settings that it is made from. It writes to
//! `state::supply`, and wakes the tasks that planned with the old one.

use joiner_model::Key;

use crate::outbox::Outbox;
use crate::outbox::queue::Task;
use crate::state::State;
use crate::state::supply::overlays::Overlays;

pub const INVALID_CLUSTER_SETTING: &str = "a cluster setting is invalid";

pub fn read_cluster_options(state: &mut State, out: &mut Outbox) {
    if state.supply.read_options(&state.cluster.supporting().system, state.settings.provider) {
        out.unthrottle(INVALID_CLUSTER_SETTING);
        out.enqueue(Task::Options);
        invalidate_catalogs(state, out);
    }
}

/// Outdates the overlays and all plans, because prices, capacities or caps are no longer what they assumed.
pub fn invalidate_catalogs(state: &mut State, out: &mut Outbox) {
    state.supply.overlays.mark_stale();
    state.in_flight.passes.outdate_plans();
    for pool in state.cluster.pools().keys() {
        out.enqueue(Task::Pool(pool.clone()));
    }
    out.provision_soon();
    out.cluster_changed(state.view());
}

pub fn rebuild_overlays(state: &mut State, out: &mut Outbox) {
    let view = state.view();
    let pools = view.cluster.pools().values();
    let pools: Vec<_> =
        pools.filter_map(|pool| Some((pool.as_ref(), view.class_catalog(&pool.class_ref().name)?))).collect();
    state.supply.overlays = Overlays::build(view.cluster.overlays(), &pools, view.supply.options().node_cost);
    for overlay in state.cluster.overlays().keys() {
        out.enqueue(Task::Overlay(overlay.clone()));
    }
}

/// Clears each pool's state of whatever an edit of the pool or its class may have cured.
pub fn refresh_pool_states(state: &mut State, out: &mut Outbox) {
    for (key, pool) in state.cluster.pools() {
        let class = state.cluster.classes().get(pool.class_ref().name.as_str());
        let class_generation = class.map_or(0, |class| class.metadata.generation);
        let pool_state = state.supply.pool_mut(key.name());
        // The offerings that were stored as interrupted need their timer.
        if pool_state.refresh(pool, class_generation, state.now, state.settings.provider)
            && pool_state.exclusions.next_expiry().is_some()
        {
            out.enqueue(Task::Exclusions);
        }
    }
}

/// Wakes all that depends on whether the class can launch, and on what.
pub fn class_changed(key: &Key, state: &mut State, out: &mut Outbox) {
    state.supply.overlays.mark_stale();
    let view = state.view();
    for pool in view.pools_of_class(key) {
        out.enqueue(Task::Pool(pool));
    }
    for claim in view.claims_of_class(key) {
        out.enqueue_for_claim(&(&claim.metadata).into(), view);
    }
    out.enqueue(Task::Provision);
    out.provision_soon();
    out.cluster_changed(view);
}
