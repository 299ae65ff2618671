//! Looks after each NodePool: its hash and status, the lapse of its exclusions and corrections, and `joiner.dev/retry`.

mod conditions;

use std::sync::Arc;
use std::time::Duration;

use joiner_api::{Meta, NodeClaim, NodePool};
use joiner_model::{Key, Node};

use self::conditions::pool_conditions;
use crate::actions::claims::migrate_hash;
use crate::actions::corrections::{capacity_corrected, prediction_changed, review_daemons};
use crate::names;
use crate::objects::pools::{DriftHash, PREDICTED, pool_hash};
use crate::outbox::Outbox;
use crate::outbox::queue::Task;
use crate::report::Report;
use crate::state::State;
use crate::state::supply::pools::PoolState;
use crate::time::{minutes, seconds};

/// A pool's corrections are checked against its nodes and the clock this often.
const REVIEW_PERIOD: Duration = minutes(1);

pub fn reconcile(key: &Key, state: &mut State, out: &mut Outbox) {
    let view = state.view();
    let Some(pool) = view.cluster.pools().get(key) else { return state.supply.remove_pool(key) };
    let Some(known) = view.supply.pool(key.name()) else { return };
    let mut next = NodePool::clone(pool);
    let claims: Vec<Arc<NodeClaim>> = view.cluster.claims_in(key.name()).cloned().collect();
    if migrate_hash(&mut next.metadata, &claims, DriftHash::of_pool(&pool_hash(pool)), out) {
        return out.enqueue_after(seconds(1), Task::Pool(key.clone()));
    }
    if !pool.hash_is_portable() {
        next.metadata.annotations.insert(names::TEMPLATE_HASH.into(), pool.spec.template.drift_hash());
    }
    known.corrections.store(&mut next.metadata);
    next.status.conditions = pool_conditions(pool, known, view);
    next.status.node_class_observed_generation = known.class_generation();
    if let Some(backoff) = view.in_flight.backoffs.describe(key.name(), view.now) {
        out.enqueue_at(backoff.until, Task::Pool(key.clone()));
    }
    let usage = view.usage(key.name());
    next.status.nodes = usage.get("nodes");
    next.status.resources = usage.quantities();
    for name in ["cpu", "memory", "pods", "ephemeral-storage", "nodes"] {
        next.status.resources.entry(name.into()).or_default();
    }
    out.save_pool(pool, &next);
}

/// Acts on a new value of `joiner.dev/retry`, which ends every wait of the pool. Its `PoolState` has started afresh by
/// then, and `Task::RetryPool` reaches the controllers that have waits of their own.
pub fn retry_if_asked(key: &Key, state: &mut State, out: &mut Outbox) {
    let Some(pool) = state.cluster.pools().get(key).cloned() else { return };
    let corrections = &mut state.supply.pool_mut(key.name()).corrections;
    if !corrections.awaits_retry(&pool) {
        return;
    }
    corrections.note_retry(state.now);
    let class_name = pool.class_ref().name.as_str();
    if let Some(class) = state.supply.class_mut(class_name) {
        class.clear_corrections(state.now);
        class.refresh_by(state.now);
        capacity_corrected(class_name, state, out);
        out.enqueue(Task::Class(class_name.into()));
    }
    state.in_flight.unused_launches.clear(state.now);
    state.in_flight.buffers.forget_unused_launches();
    state.in_flight.backoffs.clear_pool(key.name());
    for claim in state.cluster.claims_in(key.name()).cloned().collect::<Vec<_>>() {
        end_waits_of(&claim, state, out);
    }
    out.enqueue(Task::RetryPool(key.clone()));
    out.enqueue(Task::Launch);
    out.next_round_at_once(state.view());
    out.provision_at_once();
}

fn end_waits_of(claim: &NodeClaim, state: &mut State, out: &mut Outbox) {
    let key = Key::from(&claim.metadata);
    state.in_flight.launches.end_backoff(&key, state.now);
    state.in_flight.backoffs.clear_claim(&key);
    for pod in state.cluster.pods_on(&claim.status.node_name) {
        state.in_flight.moves.forget_strandings_of(pod);
    }
    if state.in_flight.holds.end(&key) {
        out.enqueue_for_claim(&key, state.view());
    }
}

pub fn expire_exclusions(state: &mut State, out: &mut Outbox) {
    for key in state.supply.pools().keys().cloned().collect::<Vec<Key>>() {
        let exclusions = &mut state.supply.pool_mut(key.name()).exclusions;
        let has_eased = exclusions.expire(state.now);
        if let Some(when) = exclusions.next_expiry() {
            out.enqueue_at(when, Task::Exclusions);
        }
        if let (Some(summary), Some(pool)) = (exclusions.summary(), state.cluster.pools().get(&key)) {
            let report = Report::error("avoiding offerings").about_pool(pool).event("OfferingsExcluded");
            out.report_throttled(report.detail(summary.message));
        }
        if has_eased {
            out.update_pool_soon(key.name());
            out.provision_at_once();
            out.cluster_changed(state.view());
        }
    }
}

pub fn review_corrections(key: &Key, state: &mut State, out: &mut Outbox) {
    let Some(pool) = state.cluster.pools().get(key).cloned() else { return };
    let nodes: Vec<&Arc<Node>> =
        state.cluster.claims_in(key.name()).filter_map(|claim| state.cluster.node_of(claim)).collect();
    let known = state.supply.pool_mut(key.name());
    let before = known.predictions();
    known.corrections.taints.review(state.now, &nodes);
    known.startups.expire(state.now);
    review_daemons(key.name(), state);
    let class_name = &pool.class_ref().name;
    if state.supply.class_mut(class_name).is_some_and(|class| class.expire_corrections(state.now)) {
        capacity_corrected(class_name, state, out);
    }
    let known = state.supply.pool_mut(key.name());
    if !shows_corrections(&pool, known) {
        out.update_pool_soon(key.name());
    }
    if known.predictions() != before {
        prediction_changed(state, out);
    }
    out.enqueue_after(REVIEW_PERIOD, Task::Corrections(key.clone()));
}

/// Whether the pool's annotation and condition are up to date with its corrections.
fn shows_corrections(pool: &NodePool, known: &PoolState) -> bool {
    let mut meta = Meta::default();
    known.corrections.store(&mut meta);
    let shown = pool.status.conditions.get(PREDICTED).map_or("", |condition| &condition.message);
    meta.annotation(names::LEARNED) == pool.metadata.annotation(names::LEARNED) && shown == known.predictions()
}
