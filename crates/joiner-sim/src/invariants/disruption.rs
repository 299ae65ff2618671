//! What must hold of a node that is disrupted by choice, and of the pods that are taken off any node.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_api::{NodeClaim, Time, keys, parse_duration};
use joiner_check::Filters;
use joiner_engine::names;
use joiner_model::{Host, Node, Pod, Resources, tolerates};

use super::ledger::{Ledger, instance_of, is_marked};
use super::{Invariant, Violation};
use crate::world::World;

pub fn has_movable_pods(world: &World, node: &Node) -> bool {
    world.pods_on(node).iter().any(|pod| pod.is_reschedulable())
}

/// Whether `do-not-disrupt` or a PodDisruptionBudget keeps the node now.
pub fn is_pinned(world: &World, node: &Node) -> bool {
    let is_held =
        |pod: &Arc<Pod>| pod.is_active() && (pod.is_protected(world.store.now) || world.is_held_by_budget(pod));
    node.metadata.annotation(keys::DO_NOT_DISRUPT) == Some("true") || world.pods_on(node).iter().any(is_held)
}

/// A claim that is deleted under the disruption taint goes by choice, unless it has to go anyway.
pub fn goes_by_choice(world: &World, ledger: &Ledger, claim: &NodeClaim, node: &Node) -> bool {
    let latest_clock = world.store.now + world.scenario.faults.clock_skew;
    let lifetime = claim.spec.expire_after.as_deref().and_then(parse_duration);
    let has_expired = lifetime.is_some_and(|lifetime| claim.metadata.created() + lifetime <= latest_clock);
    let is_deleting = claim.metadata.is_deleting() || node.metadata.is_deleting();
    is_marked(node) && !is_deleting && !has_expired && !ledger.interrupted.contains(instance_of(claim))
}

pub fn judge_pause(world: &World, ledger: &Ledger, node: &Node) -> Option<Violation> {
    let is_paused = ledger.configs.since(world.horizon()).iter().all(|config| config.is_paused);
    is_paused.then(|| world.violation(Invariant::Paused, format!("{} was disrupted", node.metadata.name)))
}

/// Whether the gates let the claim go before its replacement, which needs its place in a reservation.
pub fn may_terminate_first(world: &World, claim: &NodeClaim) -> bool {
    let shown = claim.status.conditions.get("DisruptionReason");
    let mut reasons = world.scenario.settings.terminates_first_for.iter();
    claim.metadata.label(keys::RESERVATION).is_some()
        && reasons.any(|reason| shown.is_some_and(|shown| shown.reason == reason.as_str()))
}

/// A `terminationGracePeriod` lets drift override the pods' protection, but never the node's. Repair heeds only its own
/// annotation.
pub fn judge_protection(world: &World, claim: &NodeClaim, node: &Node) -> Option<Violation> {
    let reason = claim.status.conditions.get("DisruptionReason");
    let is_repair = reason.is_some_and(|found| found.reason == "Unhealthy");
    if node.metadata.annotation(if is_repair { keys::DO_NOT_REPAIR } else { keys::DO_NOT_DISRUPT }) == Some("true") {
        return Some(world.violation(Invariant::Protected, format!("{} was disrupted", node.metadata.name)));
    }
    if is_repair
        || claim.spec.termination_grace_period.is_some() && reason.is_none_or(|found| found.reason == "Drifted")
    {
        return None;
    }
    let pod = world.pods_on(node).iter().find(|pod| pod.is_active() && pod.is_protected(world.store.now))?;
    Some(world.violation(Invariant::Protected, format!("the node of {} was disrupted", pod.key)))
}

pub fn judge_eviction(world: &World, pod: &Pod) -> Option<Violation> {
    pod.is_protected(world.store.now).then(|| world.violation(Invariant::Protected, format!("{} was evicted", pod.key)))
}

pub fn judge_pod_deletion(world: &World, pod: &Pod, had_deadline: bool) -> Option<Violation> {
    if had_deadline || world.has_outlived_its_set(pod) {
        return None;
    }
    let detail = format!("{} was deleted, past its PodDisruptionBudget, with no deadline", pod.key);
    Some(world.violation(Invariant::PodBudget, detail))
}

/// The other nodes as a controller may have seen them: without the pods that were bound after `bound_by`, and with the
/// nodes that were lost after the horizon.
fn destinations(world: &World, ledger: &Ledger, node: &Node, bound_by: Time) -> Vec<Host> {
    let horizon = world.horizon();
    let former = ledger.former_hosts.iter().filter(|(until, _)| *until >= horizon).map(|(_, host)| host);
    let mut hosts: Vec<Host> = Vec::new();
    for host in world.scheduler.hosts.values().chain(former).filter(|host| *host.name != node.metadata.name) {
        let mut host = host.clone();
        let is_settled = |pod: &Pod| {
            pod.belongs_to_node() && pod.created < bound_by
                || ledger.bindings.get(&pod.uid).is_some_and(|at| *at < bound_by)
        };
        host.pods.retain(|pod| pod.deleted.is_none() && is_settled(pod));
        hosts.push(host);
    }
    hosts
}

/// Each pod must fit on some other node, and all together in the room that those nodes have left. Rules that the moving
/// pods can meet for each other, spreads and affinity, are left to `joiner-check`.
pub fn judge_places(world: &World, ledger: &Ledger, node: &Node, bound_by: Time) -> Option<Violation> {
    let hosts = destinations(world, ledger, node, bound_by);
    // A pod that cannot be evicted is owed no place in advance.
    let will_move = |pod: &&Arc<Pod>| {
        // A second leader may have lifted the taint just after the node's pods were read.
        let is_unseen = world.controllers.len() > 1 && ledger.bindings.get(&pod.uid) >= Some(&world.horizon());
        pod.is_active()
            && !is_unseen
            && pod.is_reschedulable()
            && !pod.is_protected(world.store.now)
            && !tolerates(&pod.spec.tolerations, &names::disrupted_taint())
    };
    let mut needed = Resources::default();
    let mut is_used = vec![false; hosts.len()];
    for pod in world.pods_on(node).iter().filter(will_move) {
        let mut alone = Pod::clone(pod);
        let spec = Arc::make_mut(&mut alone.spec);
        spec.spreads.clear();
        spec.affinity.clear();
        let staying = hosts.iter().filter(|host| !host.taints.contains(&names::disrupted_taint()));
        let filters = Filters::new(&world.scheduler.context, &alone, staying);
        let places: Vec<usize> = (0..hosts.len()).filter(|index| filters.objection(&hosts[*index]).is_none()).collect();
        if places.is_empty() {
            let objections: BTreeSet<&str> = hosts.iter().filter_map(|host| filters.objection(host)).collect();
            let detail = format!("{} has nowhere to go from {}: {objections:?}", pod.key, node.metadata.name);
            return Some(world.violation(Invariant::NoPlace, detail));
        }
        for index in places {
            is_used[index] = true;
        }
        needed += &pod.spec.requests;
    }
    let mut room = Resources::default();
    for (host, _) in hosts.iter().zip(is_used).filter(|(_, is_used)| *is_used) {
        let used: Resources = host.pods.iter().map(|pod| &pod.spec.requests).sum();
        // A node whose device is sick offers less than its pods use, which takes no room from the other nodes.
        let mut offered = host.allocatable.clone();
        offered.raise_to(&used);
        room += &offered;
        needed += &used;
    }
    let detail = || format!("the pods of {} do not all fit on the other nodes", node.metadata.name);
    (!needed.fits_in(&room)).then(|| world.violation(Invariant::NoPlace, detail()))
}
