//! Finds out whether the pods that only a surge would get past their PodDisruptionBudget can really have one. Otherwise
//! their node would be deleted and replaced, and its drain would never end.
//!
//! The Deployment must allow a surge, and the role must allow a patch of the pod. A patch that changes nothing shows that.

use std::sync::Arc;

use joiner_model::{Key, Kind, Pod, Surge};
use serde_json::json;

use crate::objects::surges::{can_release, deployment_of, owner_path};
use crate::outbox::Outbox;
use crate::outbox::pending::KubePending;
use crate::protocol::{KubeCall, KubeReply};
use crate::state::State;

pub(super) fn begin(state: &mut State, out: &mut Outbox) {
    let view = state.view();
    let wanting = view.cluster.pods().values().filter(|pod| pod.surge == Surge::Wanted);
    let held: Vec<(Key, Arc<Pod>)> = wanting.filter_map(|pod| Some((view.surge_to_leave(pod)?, pod.clone()))).collect();
    let checks = &mut state.in_flight.surge_checks;
    checks.expire(state.now);
    for (replica_set, pod) in held {
        let path = deployment_of(replica_set.name()).and_then(|name| owner_path("deployments", &pod, name));
        if let Some(path) = path.filter(|_| checks.is_due(&replica_set, state.now)) {
            checks.note_request(&replica_set, state.now);
            out.ask_kube(KubeCall::Read(path), KubePending::SurgeCheckDeployment { replica_set, pod });
        }
    }
}

pub fn on_deployment(replica_set: Key, pod: &Pod, reply: &KubeReply, state: &mut State, out: &mut Outbox) {
    if matches!(reply, KubeReply::Document(deployment) if can_release(pod, deployment)) {
        let body = json!({"metadata": {"resourceVersion": pod.resource_version}});
        let call = KubeCall::Patch { kind: Kind::Pod, key: pod.key.clone(), status: false, body };
        out.ask_kube(call, KubePending::SurgeCheckPatch { replica_set });
    } else {
        note_answer(&replica_set, false, state, out);
    }
}

pub fn on_patch(replica_set: &Key, reply: &KubeReply, state: &mut State, out: &mut Outbox) {
    note_answer(replica_set, matches!(reply, KubeReply::Done(_)), state, out);
}

fn note_answer(replica_set: &Key, can_surge: bool, state: &mut State, out: &mut Outbox) {
    if state.in_flight.surge_checks.note_answer(replica_set, can_surge) {
        out.cluster_changed(state.view());
    }
}
