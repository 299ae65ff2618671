//! Stores each change of an object, and wakes what that concerns.
//!
//! Every change wakes the object's own tasks, by `Outbox::enqueue_for`. The `store_*` functions here add what depends
//! on how the object has changed.

use std::sync::Arc;

use joiner_api::{NodeClaim, NodeClass, NodeOverlay, NodePool, Status, keys};
use joiner_model::{Key, Kind, Node, Object, Owner, Pod, Unreadable};

use crate::actions::arrivals::note_arrival_or_departure;
use crate::actions::assignments::follow_assigned_pod;
use crate::actions::catalogs::{class_changed, invalidate_catalogs, read_cluster_options, refresh_pool_states};
use crate::actions::timings::{report_transitions, time_pod};
use crate::names;
use crate::objects::claims::{class_name, reservation_of};
use crate::outbox::Outbox;
use crate::outbox::queue::Task;
use crate::state::State;
use crate::time::{minutes, seconds};

pub fn observe_list(kind: Kind, objects: Vec<(Key, Object)>, state: &mut State, out: &mut Outbox) {
    state.watches.end_list(kind);
    let mut missing = state.cluster.keys(kind);
    for (key, _) in &objects {
        missing.remove(key);
    }
    // A list does not say when an object went, so any write of Joiner's own outranks it.
    for key in &missing {
        observe_removal(kind, key, 0, state, out);
    }
    for (key, object) in objects {
        observe_change(kind, &key, object, state, out);
    }
    if state.watches.note_listed(kind) && state.watches.is_synced() {
        refresh_pool_states(state, out);
    }
}

pub fn observe_change(kind: Kind, key: &Key, object: Object, state: &mut State, out: &mut Outbox) {
    let version = object.version();
    if state.watches.is_outdated(kind, key, version) {
        return;
    }
    state.watches.note_caught_up(kind, key);
    let cluster = &state.cluster;
    let is_same_version = version.is_some() && version == cluster.version(kind, key);
    let is_same_content = cluster.supporting().has(key, &object) && cluster.unreadable().is_empty();
    if !is_same_version && !is_same_content {
        store_object(kind, key, Some(object), state, out);
    }
}

pub fn observe_removal(kind: Kind, key: &Key, version: u64, state: &mut State, out: &mut Outbox) {
    if !state.watches.is_outdated(kind, key, Some(version)) {
        state.watches.note_caught_up(kind, key);
        store_object(kind, key, None, state, out);
    }
}

pub fn observe_watch(kind: Kind, is_broken: bool, state: &mut State, out: &mut Outbox) {
    if state.watches.set_broken(kind, is_broken) {
        out.cluster_changed(state.view());
    }
}

/// Stores an object, or with `None` removes it.
pub fn store_object(kind: Kind, key: &Key, object: Option<Object>, state: &mut State, out: &mut Outbox) {
    if let Some(Object::Unreadable(object)) = object {
        return mark_unreadable(key, object, state, out);
    }
    if !state.cluster.unreadable().is_empty() {
        store_unreadable(kind, key, None, state, out);
    }
    // The change may part the object from a node or a claim, so tasks are woken both before it and after.
    out.enqueue_for(kind, key, state.view());
    report_transitions(kind, key, object.as_ref(), state.view(), out);
    match (kind, object) {
        (_, Some(Object::Pod(pod))) => store_pod(key, Some(pod), state, out),
        (Kind::Pod, _) => store_pod(key, None, state, out),
        (_, Some(Object::Node(node))) => store_node(key, Some(node), state, out),
        (Kind::Node, _) => store_node(key, None, state, out),
        (_, Some(Object::Claim(claim))) if claim.spec.node_class_ref.is_managed(state.provider()) => {
            store_claim(key, Some(claim), state, out)
        }
        (Kind::NodeClaim, _) => store_claim(key, None, state, out),
        (_, Some(Object::Pool(pool))) if pool.class_ref().is_managed(state.provider()) => {
            store_pool(key, Some(pool), state, out)
        }
        (Kind::NodePool, _) => store_pool(key, None, state, out),
        (_, Some(Object::Class(class))) => store_class(key, Some(class), state, out),
        (Kind::NodeClass(_), _) => store_class(key, None, state, out),
        (_, Some(Object::Overlay(overlay))) => store_overlay(key, Some(overlay), state, out),
        (Kind::NodeOverlay, _) => store_overlay(key, None, state, out),
        (_, Some(Object::Buffer(buffer))) => _ = state.cluster.set_buffer(key, Some(buffer)),
        (Kind::CapacityBuffer, _) => _ = state.cluster.set_buffer(key, None),
        (_, Some(Object::ProvisioningRequest(request))) => {
            _ = state.cluster.set_provisioning_request(key, Some(request))
        }
        (Kind::ProvisioningRequest, _) => _ = state.cluster.set_provisioning_request(key, None),
        (_, object) => state.cluster.set_supporting(kind, key, object),
    }
    // The pods of a new or changed DaemonSet may take the room that a search or a command counts on.
    if kind == Kind::DaemonSet {
        state.in_flight.removals.note_room_change();
    }
    if kind == Kind::Namespace {
        read_cluster_options(state, out);
    }
    out.enqueue_for(kind, key, state.view());
}

fn store_pod(key: &Key, pod: Option<Arc<Pod>>, state: &mut State, out: &mut Outbox) {
    let pod = pod.map(|pod| state.default_spreads.apply(pod));
    let old = state.cluster.set_pod(key, pod.clone());
    let (old, new) = (old.as_deref(), pod.as_deref());
    let new_static_pod = new.filter(|pod| old.is_none() && pod.owner == Owner::Node);
    if let Some(claim) = new_static_pod.and_then(|pod| state.view().claim_of_host(pod.node.as_deref()?)) {
        out.review_corrections_soon(claim.pool(), state.view());
    }
    time_pod(key, old, new, state, out);
    let was_pending = |pod: &Pod| old.is_some_and(|old| old.needs_node() && old.uid == pod.uid);
    if new.is_some_and(|pod| pod.needs_node() && !was_pending(pod)) {
        out.provision_soon();
    }
    if let Some(old) = old {
        follow_assigned_pod(old, new, state, out);
    }
    let bearing_on_disruption = |pod: &Pod| Some((pod.node.clone()?, pod.is_active(), pod.do_not_disrupt.clone()));
    if old.and_then(bearing_on_disruption) != new.and_then(bearing_on_disruption) {
        out.cluster_changed(state.view());
    }
    note_pod_event(old, new, state, out);
    note_daemon_arrival(old, new, state);
    note_arrival_or_departure(old, new, state);
}

/// A pod that comes to a node or leaves it starts the node's `consolidateAfter` again.
fn note_pod_event(old: Option<&Pod>, new: Option<&Pod>, state: &mut State, out: &mut Outbox) {
    let node_of = |pod: Option<&Pod>| pod.filter(|pod| pod.is_active() && !pod.is_daemon())?.node.clone();
    let (before, after) = (node_of(old), node_of(new));
    if before == after || !state.watches.is_synced() {
        return;
    }
    if after.is_some() {
        state.in_flight.removals.note_room_change();
    }
    if let (Some(node), Some(pod)) = (&before, old)
        && let Some(claim) = state.cluster.supporting().storage.local_claim(pod)
    {
        state.in_flight.candidates.note_left_local_volume(node, claim, Arc::new(pod.clone()), state.now);
    }
    for name in [before, after].into_iter().flatten() {
        if let Some(claim) = state.cluster.node_named(&name).and_then(|node| state.cluster.claim_of(node)) {
            state.in_flight.candidates.note_pod_event(&name, state.now);
            out.enqueue_after(seconds(1), Task::claim(claim));
        }
    }
}

/// The pod of a new DaemonSet may take the room that a command counts on.
fn note_daemon_arrival(old: Option<&Pod>, new: Option<&Pod>, state: &mut State) {
    let was_bound = old.is_some_and(|pod| pod.node.is_some());
    let node = new.filter(|pod| pod.is_daemon() && !was_bound).and_then(|pod| pod.node.as_deref());
    if node.is_some_and(|node| state.in_flight.removals.is_destination(node)) {
        state.in_flight.removals.note_room_change();
    }
}

fn store_node(key: &Key, node: Option<Arc<Node>>, state: &mut State, out: &mut Outbox) {
    let old = state.cluster.set_node(key, node.clone());
    let (old, new) = (old.as_deref(), node.as_deref());
    let takes_pods = |node: &Node| node.ready && !node.cordoned && !node.metadata.is_deleting();
    if old.is_some_and(takes_pods) && !new.is_some_and(takes_pods) {
        state.in_flight.removals.note_room_change();
    }
    let view = state.view();
    if let (Some(old), Some(new)) = (old, new)
        && old.metadata.labels != new.metadata.labels
        && let Some(pool) = new.metadata.label(keys::POOL)
    {
        out.review_corrections_soon(pool, view);
    }
    let bearing_on_pods = |node: &Node| {
        (node.ready, node.cordoned, node.metadata.is_deleting(), node.taints.clone(), node.allocatable.clone())
    };
    if old.map(bearing_on_pods) != new.map(bearing_on_pods) {
        out.steer_after_node_change(view);
        out.cluster_changed(view);
    }
    if new.is_none() && view.settings.collects_node_leases && old.is_some_and(|old| old.is_managed(view.provider())) {
        out.enqueue_after(minutes(1), Task::Lease(key.clone()));
    }
    let is_deleting = |node: &Node| node.metadata.is_deleting();
    if new.is_some_and(is_deleting) && !old.is_some_and(is_deleting) {
        out.provision_soon();
    }
}

fn store_claim(key: &Key, claim: Option<Arc<NodeClaim>>, state: &mut State, out: &mut Outbox) {
    let old = state.cluster.set_claim(key, claim.clone());
    let (old, new) = (old.as_deref(), claim.as_deref());
    let stage = |claim: &NodeClaim| {
        let is_terminating = claim.status.conditions.is_true("InstanceTerminating");
        [
            claim.is_launched(),
            claim.is_registered(),
            claim.is_initialized(),
            claim.metadata.is_deleting(),
            is_terminating,
        ]
    };
    let Some(either) = new.or(old).filter(|_| old.map(stage) != new.map(stage)) else { return };
    out.update_pool_usage_soon(either.pool(), state.view());
    out.steer_after_node_change(state.view());
    out.cluster_changed(state.view());
    out.enqueue(Task::Acknowledge);
    if old.is_some_and(|old| !old.metadata.is_deleting()) && new.is_none_or(|claim| claim.metadata.is_deleting()) {
        out.provision_at_once();
    }
    if new.is_none() {
        out.enqueue(Task::Class(class_name(either).into()));
        // The claim's place in a reservation is free again, so the counts are read again.
        let had_reservation = either.is_launched() && reservation_of(either, state.provider()).is_some();
        if let Some(class) = state.supply.class_mut(class_name(either)).filter(|_| had_reservation) {
            class.refresh_by(state.now + seconds(2));
        }
    }
}

fn store_pool(key: &Key, pool: Option<Arc<NodePool>>, state: &mut State, out: &mut Outbox) {
    let old = state.cluster.set_pool(key, pool.clone());
    let settings = |pool: &NodePool| {
        let mut annotations = pool.metadata.annotations.clone();
        annotations.remove(names::ROLLOUT_STATE);
        (pool.metadata.generation, pool.metadata.is_deleting(), annotations)
    };
    let [old_retry, new_retry] = [&old, &pool].map(|pool| pool.as_ref()?.metadata.annotation(names::RETRY));
    if old_retry != new_retry {
        state.in_flight.arrivals.clear();
    }
    if old.as_deref().map(settings) != pool.as_deref().map(settings) {
        state.supply.overlays.mark_stale();
        let view = state.view();
        for claim in view.cluster.claims_in(key.name()) {
            out.enqueue_for_claim(&(&claim.metadata).into(), view);
        }
        out.review_corrections_soon(key.name(), view);
        out.provision_soon();
        out.cluster_changed(view);
    }
    if state.watches.is_synced() {
        refresh_pool_states(state, out);
    }
}

fn store_class(key: &Key, class: Option<Arc<NodeClass>>, state: &mut State, out: &mut Outbox) {
    let is_unready = |class: &NodeClass| class.status.conditions.status("Ready") == Status::False;
    let was_unready = state.cluster.classes().get(key).is_some_and(|old| is_unready(old));
    let has_changed = class.as_deref().is_some_and(is_unready) != was_unready;
    state.cluster.set_class(key, class);
    if has_changed {
        class_changed(key, state, out);
    }
    if state.watches.is_synced() {
        refresh_pool_states(state, out);
    }
}

fn store_overlay(key: &Key, overlay: Option<Arc<NodeOverlay>>, state: &mut State, out: &mut Outbox) {
    let old = state.cluster.set_overlay(key, overlay.clone());
    if old.zip(overlay).is_none_or(|(old, new)| old.spec != new.spec) {
        invalidate_catalogs(state, out);
    }
}

/// Joiner must not write from an old copy, so it drops that of an object which it writes. For the other kinds, the last
/// readable version stays in use.
fn mark_unreadable(key: &Key, object: Arc<Unreadable>, state: &mut State, out: &mut Outbox) {
    let kind = object.kind;
    let is_written = matches!(
        kind,
        Kind::Pod
            | Kind::Node
            | Kind::NodeClaim
            | Kind::NodePool
            | Kind::NodeClass(_)
            | Kind::NodeOverlay
            | Kind::CapacityBuffer
            | Kind::ProvisioningRequest
    );
    if is_written && !state.cluster.unreadable().contains_key(&(kind, key.clone())) {
        store_object(kind, key, None, state, out);
    }
    store_unreadable(kind, key, Some(object).filter(|object| !object.is_foreign(state.provider())), state, out);
}

fn store_unreadable(kind: Kind, key: &Key, object: Option<Arc<Unreadable>>, state: &mut State, out: &mut Outbox) {
    let old = state.cluster.set_unreadable(kind, key, object.clone());
    if object.is_some() {
        out.enqueue(Task::Unreadable);
    }
    let what_it_blocks = |object: &Unreadable| (object.node.clone(), object.provider_id.clone(), object.error.clone());
    if old.as_deref().map(what_it_blocks) != object.as_deref().map(what_it_blocks) {
        out.enqueue_for_all_claims(state.view());
        for node in old.iter().chain(&object).filter_map(|each| each.node.as_deref()) {
            out.enqueue(Task::Node(node.into()));
        }
        out.cluster_changed(state.view());
    }
}
