//! Takes the next step for a node that is being deleted, and shows the progress in its claim's conditions. A node with
//! no claim is drained too, and garbage collection then terminates its instance.

use joiner_api::{Conditions, NodeClaim, Status, Time, keys};
use joiner_model::{Key, Kind, Node};

use super::drain::{drain, drain_began, has_pods_to_wait_for};
use super::steps::{NodeFacts, NodeStep};
use super::{TerminationController, terminate_instance};
use crate::actions::instances::request_instance_state;
use crate::names;
use crate::objects::claims::{skips_waits, termination_deadline};
use crate::outbox::Outbox;
use crate::outbox::queue::Task;
use crate::report::{Report, count, some_of, summary, timing};
use crate::state::State;
use crate::time::whole_seconds;
use crate::view::View;

const VOLUMES_DETACHED: &str = "VolumesDetached";

/// The VolumeAttachments that a drained node waits for.
struct VolumeWait {
    attachments: Vec<Key>,
    /// The pool's volume detach timeout ends at this time. A termination deadline can end the wait sooner.
    until: Time,
}

impl VolumeWait {
    fn describe(&self) -> String {
        format!("waiting for the VolumeAttachments {}", some_of(&self.attachments))
    }
}

impl TerminationController {
    pub fn reconcile_node(&mut self, key: &Key, state: &mut State, out: &mut Outbox) {
        let Some(node) = state.cluster.nodes().get(key).cloned() else { return self.pod_checks.forget(key) };
        if !node.metadata.is_deleting()
            || !node.metadata.has_finalizer(keys::FINALIZER)
            || !node.is_managed(state.provider())
        {
            return;
        }
        let claim = state.cluster.claim_of(&node).cloned();
        let claim = claim.as_deref();
        if let Some(claim) = claim {
            out.delete(Kind::NodeClaim, &claim.metadata, Vec::new());
        }
        if !node.ready {
            request_instance_state(&node.provider_id, claim, state, out);
        }
        let mut facts = self.node_facts(&node, claim, state.view());
        // The termination may have been asked for before the node joined, and have failed so far.
        if facts.has_pods {
            state.in_flight.terminations.call_off(&node.provider_id);
        }
        let view = state.view();
        // Looking for volumes goes through all attachments, so it is left until they can matter.
        let volumes = if facts.has_pods { None } else { self.volume_wait(&node, claim, view) };
        let deadline = claim.and_then(termination_deadline);
        facts.volumes_deadline = volumes.as_ref().map(|wait| wait.until.min(deadline.unwrap_or(Time::NEVER)));
        let step = facts.next(view.now);
        let mut waits_for = None;
        match step {
            NodeStep::Taint => {
                out.save_node(&node, &tainted(&node), vec![Report::info("tainted node").about_node(&node).into()]);
                return;
            }
            NodeStep::Drain => waits_for = drain(&node, claim, &mut self.surges, view, out),
            NodeStep::Settle { until } => out.enqueue_at(until, Task::node(&node)),
            NodeStep::ConfirmEmpty => self.pod_checks.request(key, deadline, out),
            NodeStep::AwaitVolumes { until } => {
                out.enqueue_at(until, Task::node(&node));
                waits_for =
                    volumes.as_ref().map(|wait| format!("{}, until {} at the latest", wait.describe(), wait.until));
                let report =
                    Report::info("awaiting volume detachment").about_node(&node).event("AwaitingVolumeDetachment");
                out.report_throttled(report.detail(waits_for.as_deref().unwrap_or_default()));
            }
            NodeStep::Terminate => {}
            NodeStep::RemoveFinalizer => return remove_node_finalizer(&node, claim, view.now, out),
        }
        if let Some(claim) = claim {
            let mut next = claim.clone();
            next.status.conditions = progress(claim, step, waits_for.as_deref(), volumes.as_ref(), view.now);
            if step == NodeStep::Terminate {
                terminate_instance(claim, &mut next, state, out);
            }
            save_progress(claim, &next, out);
        }
    }

    /// The facts about volumes are left to the caller.
    fn node_facts(&self, node: &Node, claim: Option<&NodeClaim>, view: View) -> NodeFacts {
        let is_gone = view.is_instance_gone(&node.provider_id, claim);
        NodeFacts {
            is_dead: !node.ready && is_gone,
            is_tainted: is_tainted(node),
            has_pods: has_pods_to_wait_for(node, claim.and_then(termination_deadline), view),
            drain_began: drain_began(node, claim, view.now).min(view.now),
            is_marked_drained: claim.is_some_and(|claim| claim.status.conditions.is_true("Drained")),
            is_confirmed_empty: self.pod_checks.empty_since(&(&node.metadata).into()).is_some(),
            volumes_deadline: None,
            has_instance: claim.is_some_and(|claim| !view.is_instance_shared(claim)) && !is_gone,
        }
    }

    fn volume_wait(&self, node: &Node, claim: Option<&NodeClaim>, view: View) -> Option<VolumeWait> {
        let attachments = view.attached_volumes(node);
        if attachments.is_empty() {
            return None;
        }
        let until = match claim {
            Some(claim) => {
                let drained = claim.status.conditions.true_since("Drained").unwrap_or(whole_seconds(view.now));
                if skips_waits(claim) { drained } else { drained + view.pool_options(claim.pool()).volume_wait }
            }
            None => {
                let drained = self.pod_checks.empty_since(&(&node.metadata).into())?;
                drained + view.pool_options(node.metadata.label(keys::POOL).unwrap_or_default()).volume_wait
            }
        };
        Some(VolumeWait { attachments, until })
    }
}

fn is_tainted(node: &Node) -> bool {
    node.taints.contains(&names::disrupted_taint())
        && node.metadata.label(keys::EXCLUDE_FROM_BALANCERS) == Some("karpenter")
}

/// Returns the node with the disruption taint, and with the label that takes it out of the load balancers.
fn tainted(node: &Node) -> Node {
    let mut next = node.clone();
    if !node.taints.contains(&names::disrupted_taint()) {
        next.taints.retain(|taint| taint.key != keys::DISRUPTED_TAINT);
        next.taints.push(names::disrupted_taint());
    }
    next.metadata.labels.insert(keys::EXCLUDE_FROM_BALANCERS.into(), "karpenter".into());
    next
}

/// Returns the conditions that the claim has once its node has come to this step.
fn progress(
    claim: &NodeClaim,
    step: NodeStep,
    waits_for: Option<&str>,
    volumes: Option<&VolumeWait>,
    now: Time,
) -> Conditions {
    let meta = &claim.metadata;
    let mut conditions = claim.status.conditions.clone();
    if step <= NodeStep::ConfirmEmpty {
        conditions.set(meta, now, "Drained", Status::Unknown, "Draining", waits_for.unwrap_or("evicting pods"));
        return conditions;
    }
    conditions.set_true(meta, now, "Drained");
    match (waits_for, volumes) {
        (Some(message), _) => {
            conditions.set(meta, now, VOLUMES_DETACHED, Status::Unknown, "AwaitingVolumeDetachment", message)
        }
        (None, Some(wait)) => {
            let message = format!("gave up {}", wait.describe());
            conditions.set(meta, now, VOLUMES_DETACHED, Status::False, "TerminationGracePeriodElapsed", &message);
        }
        (None, None) => conditions.set_true(meta, now, VOLUMES_DETACHED),
    }
    conditions
}

fn save_progress(claim: &NodeClaim, next: &NodeClaim, out: &mut Outbox) {
    let mut on_success = Vec::new();
    if next.status.conditions.is_true("Drained") && !claim.status.conditions.is_true("Drained") {
        on_success.push(count("karpenter_nodes_drained_total", &[("nodepool", claim.pool())]));
    }
    out.save_claim(claim, next, on_success);
}

fn remove_node_finalizer(node: &Node, claim: Option<&NodeClaim>, now: Time, out: &mut Outbox) {
    let meta = &node.metadata;
    let mut next = node.clone();
    next.metadata.finalizers.retain(|each| each != keys::FINALIZER);
    let labels = [
        ("nodepool", meta.label(keys::POOL).unwrap_or_default()),
        ("zone", meta.label(keys::ZONE).unwrap_or_default()),
    ];
    let on_success = vec![
        Report::info("deleted node").about_node(node).into(),
        count("karpenter_nodes_terminated_total", &labels),
        summary(
            "karpenter_nodes_termination_duration_seconds",
            &labels[..1],
            now.since(meta.deletion_timestamp.unwrap_or(now)),
        ),
        timing("karpenter_nodes_lifetime_duration_seconds", &labels[..1], now.since(meta.created())),
    ];
    out.save_node(node, &next, on_success);
    if claim.is_none() {
        out.list_instances_soon();
    }
}
