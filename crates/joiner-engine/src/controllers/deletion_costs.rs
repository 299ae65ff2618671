//! Writes the deletion costs that `view::deletion_costs` gives the pods of ReplicaSets, so that a scale-in empties the
//! nodes which are to go, with no eviction.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{Time, keys};
use joiner_model::{Kind, Pod};
use serde_json::json;

use crate::outbox::Outbox;
use crate::outbox::pending::{ObjectVersion, WritePurpose};
use crate::outbox::queue::Task;
use crate::protocol::{KubeCall, KubeReply};
use crate::report::{Report, count};
use crate::state::State;
use crate::time::minutes;
use crate::view::deletion_costs::{LEAVING, NodeRank, has_managed_cost};

const PERIOD: Duration = minutes(1);
/// A pass writes to the pods of at most this many nodes, besides those that are leaving.
const MAX_NODES: usize = 50;
const REST_IF_FORBIDDEN: Duration = minutes(10);

#[derive(Default)]
pub struct DeletionCostController {
    next_pass: Time,
}

impl DeletionCostController {
    pub fn reconcile(&mut self, state: &mut State, out: &mut Outbox) {
        if out.wait_until(self.next_pass, Task::DeletionCosts) {
            return;
        }
        self.next_pass = state.now + PERIOD;
        out.enqueue_at(self.next_pass, Task::DeletionCosts);
        let view = state.view();
        let mut written = 0;
        let mut behind: BTreeMap<String, usize> = BTreeMap::new();
        for NodeRank { claim, cost } in view.node_ranks() {
            let pods = view.cluster.pods_on(&claim.status.node_name);
            let outdated: Vec<&Arc<Pod>> =
                pods.filter(|pod| has_managed_cost(pod) && pod.deletion_cost != cost).collect();
            if outdated.is_empty() {
                continue;
            }
            *behind.entry(claim.pool().into()).or_default() += 1;
            written += usize::from(cost != Some(LEAVING));
            for pod in outdated.into_iter().filter(|_| written <= MAX_NODES) {
                write_cost(pod, cost, out);
            }
        }
        state.in_flight.candidates.set_outdated_costs(behind);
    }

    pub fn on_reply(&mut self, reply: &KubeReply, now: Time, out: &mut Outbox) {
        let result = match reply {
            KubeReply::Done(_) => "updated",
            KubeReply::Rejected { code: 404, .. } => "skipped_notfound",
            KubeReply::Rejected { code: 409, .. } => "skipped_conflict",
            _ => "error",
        };
        out.emit(count("karpenter_pod_deletion_cost_pod_annotation_writes_total", &[("result", result)]));
        if reply.is_forbidden() {
            self.next_pass = now + REST_IF_FORBIDDEN;
            let detail =
                "the gate PodDeletionCostManagement needs the right to patch pods; grant it, or turn the gate off";
            out.report_throttled(Report::error("may not set the deletion costs of pods").detail(detail));
        }
    }
}

fn write_cost(pod: &Pod, cost: Option<i32>, out: &mut Outbox) {
    let annotations = json!({keys::POD_DELETION_COST: cost.map(|cost| cost.to_string())});
    let body = json!({"metadata": {"resourceVersion": pod.resource_version, "annotations": annotations}});
    let call = KubeCall::Patch { kind: Kind::Pod, key: pod.key.clone(), status: false, body };
    out.write(ObjectVersion::of_pod(pod), call, WritePurpose::DeletionCost);
}
