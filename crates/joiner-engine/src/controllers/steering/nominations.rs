//! Sets and clears pods' `status.nominatedNodeName`, which makes the scheduler try that node first and keep its room.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_api::{NodeClaim, keys};
use joiner_model::{Key, Kind, Pod, SchedulingSpec};
use serde_json::json;

use crate::objects::pods::spreads_widely;
use crate::outbox::Outbox;
use crate::outbox::pending::{ObjectVersion, WritePurpose};
use crate::protocol::{KubeCall, KubeReply};
use crate::report::Report;
use crate::state::State;
use crate::view::View;

/// With fewer pods than this in spreads that have several to a zone, a plan's nodes need not wait for each other.
const MANY_PODS: usize = 50;

/// The hard spreads of a launch group that nominations cannot steer, or can only in part.
pub struct Spreads {
    /// The spreads that have several pods planned for one node. Their pods are left to the scheduler, as a node's
    /// nominees count against each other's skew.
    unsteerable: BTreeSet<*const SchedulingSpec>,
    /// The claims that are planned for spreads with several pods in one zone, if there are many such pods. A pod whose
    /// zone is ahead when its turn comes takes any room that it finds in another.
    pub claims: BTreeSet<Key>,
}

fn pending_pods<'a>(claim: &Key, view: View<'a>) -> impl Iterator<Item = &'a Arc<Pod>> + use<'a> {
    view.assigned_pods(claim).filter(|pod| pod.node.is_none())
}

impl Spreads {
    pub fn among(claims: &BTreeSet<Key>, view: View) -> Self {
        let mut planned: Vec<(&Key, *const SchedulingSpec)> = Vec::new();
        let mut zones_taken = BTreeSet::new();
        let mut sharing_zones = BTreeSet::new();
        let mut unsteerable = BTreeSet::new();
        for key in claims {
            let zone = view.cluster.claims().get(key).and_then(|claim| claim.metadata.label(keys::ZONE));
            let mut on_this_node = BTreeSet::new();
            for spec in pending_pods(key, view).filter(|pod| spreads_widely(pod)).map(|pod| Arc::as_ptr(&pod.spec)) {
                planned.push((key, spec));
                if !zones_taken.insert((spec, zone)) {
                    sharing_zones.insert(spec);
                }
                if !on_this_node.insert(spec) {
                    unsteerable.insert(spec);
                }
            }
        }
        planned.retain(|(_, spec)| sharing_zones.contains(spec));
        let are_many = planned.len() >= MANY_PODS;
        Self { unsteerable, claims: planned.into_iter().filter(|_| are_many).map(|(key, _)| key.clone()).collect() }
    }
}

/// Nominates the claim's pods to its node. For each nomination that is still on its way, returns which try that is.
/// The scheduler clears a nomination whenever it tries the pod too early.
pub fn nominate_pods(
    group: usize,
    claim: &NodeClaim,
    spreads: &Spreads,
    state: &mut State,
    out: &mut Outbox,
) -> Vec<u8> {
    let pods = pending_pods(&(&claim.metadata).into(), state.view());
    let wanting = pods.filter(|pod| pod.nominated.is_none() && !spreads.unsteerable.contains(&Arc::as_ptr(&pod.spec)));
    let wanting: Vec<Arc<Pod>> = wanting.cloned().collect();
    let group = state.in_flight.launch_groups.get_mut(group);
    let mut under_way = Vec::new();
    for pod in wanting {
        if !out.is_writing(Kind::Pod, &pod.key) && group.may_nominate(&pod.key) {
            group.note_nomination(&pod.key);
            nominate(&pod, Some(&claim.status.node_name), out);
        }
        if out.is_writing(Kind::Pod, &pod.key) {
            under_way.push(group.nominations_of(&pod.key));
        }
    }
    under_way
}

/// Whether the pod's nomination to the claim's node is certainly Joiner's own.
///
/// Besides preempting, the scheduler nominates a pod while it binds its volumes or devices, from Kubernetes 1.35 on.
/// It writes nothing if the node is the one that Joiner named, so such a pod's nomination may be in use whoever made it.
pub fn is_own_nomination(pod: &Pod, claim: &Key, view: View) -> bool {
    let node = view.cluster.claims().get(claim).map(|claim| claim.status.node_name.as_str());
    pod.nominated.is_some()
        && pod.nominated.as_deref() == node
        && view.in_flight.launch_groups.has_nominated(&pod.key)
        && pod.volumes.is_empty()
        && pod.device_claims.is_empty()
        && !view.has_victims(pod)
}

/// The resource version keeps this from overwriting a nomination that preemption has just made.
fn nominate(pod: &Pod, node: Option<&str>, out: &mut Outbox) {
    let body = json!({"metadata": {"resourceVersion": pod.resource_version}, "status": {"nominatedNodeName": node}});
    let call = KubeCall::Patch { kind: Kind::Pod, key: pod.key.clone(), status: true, body };
    out.write(ObjectVersion::of_pod(pod), call, WritePurpose::Nominate);
}

pub fn on_reply(reply: &KubeReply, state: &mut State, out: &mut Outbox) {
    if reply.is_forbidden() {
        stop_nominating(state, out);
    }
    out.steer_after_nomination();
}

pub fn stop_nominating(state: &mut State, out: &mut Outbox) {
    if state.in_flight.nominations.set_allowed(false) {
        let detail = "the role may not patch pods/status, so some plans will need an extra node";
        out.emit(Report::info("not steering pods").detail(detail));
    }
}

pub fn take_back_stale_nominations(state: &mut State, out: &mut Outbox) {
    state.in_flight.nominations.forget_settled(&state.cluster);
    if !state.in_flight.nominations.is_allowed() {
        return;
    }
    for key in state.in_flight.nominations.stale().clone().into_keys() {
        let Some(pod) = state.cluster.pods().get(&key) else { continue };
        // The scheduler has since begun to preempt for the pod, so the nomination is its own now.
        if state.view().has_victims(pod) {
            state.in_flight.nominations.unmark_stale(&key);
        } else {
            nominate(pod, None, out);
        }
    }
}
