//! A ProvisioningRequest gets room for all of its pods or keeps no node, and the room that it is promised stays.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{NodeClaim, ProvisioningRequest, Time};
use joiner_engine::names;
use joiner_model::{Host, Key, Kind, Node, Object, Pod, Resources};

use super::ledger::{Ledger, is_marked};
use super::violation::{Invariant, Violation};
use crate::scheduler::unschedulable_taint;
use crate::store::Change;
use crate::world::World;

const DEFAULT_LAUNCH_TIMEOUT: Duration = Duration::from_secs(15 * 60);
const BOOKING_TIME: Duration = Duration::from_secs(10 * 60);
/// A request's pods get this long to be bound to its room.
const OPENING_TIME: Duration = Duration::from_secs(30);
/// Ending an attempt takes a few writes, one after another.
const GIVE_BACK_TIME: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Requests {
    provisioned: BTreeSet<Key>,
    /// The provider IDs of the nodes that a pod has been bound to. Those are no longer the request's to give back.
    used: BTreeSet<String>,
    reported: BTreeSet<String>,
}

fn request<'a>(world: &'a World, key: &Key) -> Option<&'a ProvisioningRequest> {
    let Object::ProvisioningRequest(request) = world.store.get(Kind::ProvisioningRequest, key)? else { return None };
    Some(request)
}

fn launch_timeout(request: &ProvisioningRequest) -> Option<Duration> {
    request.spec.parameters.get("LaunchTimeoutSeconds")?.parse().ok().map(Duration::from_secs)
}

/// Whether each pod set would fit on these hosts by its resources alone, with no pod there but those that were bound
/// before `bound_by` and are not the request's own.
fn has_room(world: &World, ledger: &Ledger, request: &ProvisioningRequest, hosts: &[Host], bound_by: Time) -> bool {
    let key = Key::from(&request.metadata);
    request.spec.pod_sets.iter().all(|set| {
        let template = world.store.get(Kind::PodTemplate, &Key::new(key.namespace(), &set.pod_template_ref.name));
        let Some(Object::Template(template)) = template else { return true };
        let pod = template.pod(std::iter::empty());
        // A node that has lately changed is there in each of its states, and counts once.
        let mut room: BTreeMap<&str, i64> = BTreeMap::new();
        for host in hosts.iter().filter(|host| host.admits(&pod)) {
            let others = host.pods.iter().filter(|other| {
                let is_settled = ledger.bindings.get(&other.uid).is_some_and(|at| *at < bound_by);
                is_settled && other.deleted.is_none() && other.spec.provisioning_request.as_ref() != Some(&key)
            });
            let used: Resources = others.map(|other| &other.spec.requests).sum();
            let times =
                pod.spec.requests.iter().map(|(name, amount)| (host.allocatable.get(name) - used.get(name)) / amount);
            let pods = times.min().unwrap_or(0).clamp(0, if pod.spec.is_one_per_node() { 1 } else { i64::MAX });
            let most = room.entry(&host.name).or_default();
            *most = pods.max(*most);
        }
        room.values().sum::<i64>() >= i64::from(set.count)
    })
}

/// The nodes as they will be once Joiner has opened them, with those that were lost after the horizon.
fn opened_hosts(world: &World, ledger: &Ledger) -> Vec<Host> {
    let former = ledger.former_hosts.iter().filter(|(until, _)| *until >= world.horizon()).map(|(_, host)| host);
    let mut hosts: Vec<Host> = world.scheduler.hosts.values().chain(former).cloned().collect();
    for host in &mut hosts {
        host.taints.retain(|taint| !names::is_hold(taint) && !taint.same_as(&unschedulable_taint()));
    }
    hosts
}

/// Called as a controller says that the request is provisioned.
pub fn judge_promise(world: &World, ledger: &Ledger, key: &Key) -> Option<Violation> {
    let request = request(world, key).filter(|request| !request.status.conditions.is_true("Provisioned"))?;
    let is_true = has_room(world, ledger, request, &opened_hosts(world, ledger), world.horizon());
    (!is_true).then(|| world.violation(Invariant::Booking, format!("{key} is provisioned, and its pods have no room")))
}

/// Called as a node is disrupted by choice, for any reason but repair.
pub fn judge_disruption(world: &World, ledger: &Ledger, node: &Node) -> Option<Violation> {
    let latest_clock = world.store.now + world.scenario.faults.clock_skew * 2;
    for key in world.store.keys(Kind::ProvisioningRequest) {
        let Some(request) = request(world, &key) else { continue };
        let conditions = &request.status.conditions;
        let since = conditions.true_since("Provisioned").filter(|_| !conditions.is_true("BookingExpired"));
        let Some(since) = since.filter(|since| *since < world.horizon() && latest_clock < *since + BOOKING_TIME) else {
            continue;
        };
        // A node that was tainted before the request was provisioned was no part of the room that it was promised.
        let is_before_promise = |marked: &Time| *marked + world.scenario.faults.clock_skew < since;
        if is_marked(node) && ledger.marked_at.get(&node.metadata.name).is_some_and(is_before_promise) {
            continue;
        }
        // A stalled watch may keep a booking from ending, although its pods have all had their room.
        let all_pods: i32 = request.spec.pod_sets.iter().map(|set| set.count).sum();
        if ledger.bound_consumers.get(&key).is_some_and(|bound| *bound >= all_pods) {
            continue;
        }
        // The scheduler has refused these pods their booked room, so they are planned for like any others.
        let is_refused = |pod: &Arc<Pod>| pod.node.is_none() && pod.spec.provisioning_request.as_ref() == Some(&key);
        if latest_clock >= since + OPENING_TIME && world.store.pods().any(is_refused) {
            continue;
        }
        let mut hosts = opened_hosts(world, ledger);
        for host in hosts.iter_mut().filter(|host| host.name == node.metadata.name) {
            host.taints.retain(|taint| !taint.same_as(&names::disrupted_taint()));
        }
        let had_room = has_room(world, ledger, request, &hosts, Time::NEVER);
        hosts.retain(|host| host.name != node.metadata.name);
        if had_room && !has_room(world, ledger, request, &hosts, since.min(world.horizon())) {
            let detail = format!("{} was disrupted, and {key} had booked room on it", node.metadata.name);
            return Some(world.violation(Invariant::Booking, detail));
        }
    }
    None
}

impl Requests {
    pub fn note_change(&mut self, world: &World, change: &Change) {
        match &change.new {
            Some(Object::ProvisioningRequest(request)) if request.status.conditions.is_true("Provisioned") => {
                self.provisioned.insert(change.key.clone());
            }
            Some(Object::Pod(pod))
                if world.scenario.settings.features.provisioning_requests && !pod.belongs_to_node() =>
            {
                let node = pod.node.as_deref().and_then(|name| world.store.node(&name.into()));

                self.used.extend(node.map(|node| node.provider_id.clone()));
            }
            _ => {}
        }
    }

    pub fn audit(&mut self, world: &World) -> Option<Violation> {
        if !world.scenario.settings.features.provisioning_requests {
            return None;
        }
        let is_overdue = |claim: &NodeClaim, key: &Key| {
            let timeout = request(world, key).and_then(launch_timeout).unwrap_or(DEFAULT_LAUNCH_TIMEOUT);
            let deadline = claim.metadata.created() + timeout + world.scenario.faults.clock_skew;
            world.store.now > deadline.max(world.delays.steady_since()) + GIVE_BACK_TIME
        };
        for claim in world.store.claims().filter(|claim| !claim.metadata.is_deleting()) {
            let Some(key) = claim.metadata.annotation(names::PROVISIONING_REQUEST).map(Key::from) else { continue };
            if !self.provisioned.contains(&key)
                && !self.used.contains(&claim.status.provider_id)
                && is_overdue(claim, &key)
                && self.reported.insert(claim.metadata.name.clone())
            {
                let detail = format!("{} is still kept for {key}, which is not provisioned", claim.metadata.name);
                return Some(world.violation(Invariant::PartialSet, detail));
            }
        }
        None
    }
}
