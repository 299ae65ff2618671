//! Sets and clears pods' `status.nominatedNodeName`, which makes the scheduler try that node first and keep its room.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_api::{NodeClaim, keys};
use joiner_model::{Kind, Pod};
use serde_json::json;

use crate::objects::pods::spreads_widely;
use crate::outbox::Outbox;
use crate::outbox::pending::{ObjectVersion, WritePurpose};
use crate::protocol::{KubeCall, KubeReply};
use crate::report::Report;
use crate::state::State;
use crate::view::View;

struct Nominee {
    pod: Arc<Pod>,
    node: String,
}

/// Nominates the group's pods to the nodes that have joined, and returns whether some first nomination is still on its
/// way. Repeats are not waited for: they mean that the scheduler is going through its queue, which it had better do
/// with the nodes open.
pub fn nominate_group(index: usize, members: &[Arc<NodeClaim>], state: &mut State, out: &mut Outbox) -> bool {
    let nominees = nominees(members, state.view());
    let group = state.in_flight.launch_groups.get_mut(index);
    let mut is_unfinished = false;
    for Nominee { pod, node } in nominees {
        group.add_nominee(&pod.key);
        if pod.nominated.is_some() {
            continue;
        }
        if !out.is_writing(Kind::Pod, &pod.key) && group.may_nominate(&pod.key) {
            group.note_nomination(&pod.key);
            nominate(&pod, Some(&node), out);
        }
        is_unfinished |= group.nominations_of(&pod.key) == 1;
    }
    is_unfinished
}

/// Nominees count against each other's skew, so a spread with several pods in one zone is left to the scheduler.
fn nominees(members: &[Arc<NodeClaim>], view: View) -> Vec<Nominee> {
    let pending_pods =
        |claim: &NodeClaim| view.assigned_pods(&(&claim.metadata).into()).filter(|pod| pod.node.is_none());
    let mut places = BTreeSet::new();
    let mut crowded = BTreeSet::new();
    for claim in members {
        for pod in pending_pods(claim).filter(|pod| spreads_widely(pod)) {
            if !places.insert((Arc::as_ptr(&pod.spec), claim.metadata.label(keys::ZONE))) {
                crowded.insert(Arc::as_ptr(&pod.spec));
            }
        }
    }
    let mut nominees = Vec::new();
    for claim in members.iter().filter(|claim| claim.is_registered()) {
        for pod in pending_pods(claim).filter(|pod| !crowded.contains(&Arc::as_ptr(&pod.spec))) {
            nominees.push(Nominee { pod: pod.clone(), node: claim.status.node_name.clone() });
        }
    }
    nominees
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
    for key in state.in_flight.nominations.stale().clone() {
        let Some(pod) = state.cluster.pods().get(&key) else { continue };
        // The scheduler has since begun to preempt for the pod, so the nomination is its own.
        if state.view().has_victims(pod) {
            state.in_flight.nominations.unmark_stale(&key);
        } else {
            nominate(pod, None, out);
        }
    }
}
