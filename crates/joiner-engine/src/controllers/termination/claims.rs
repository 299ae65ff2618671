//! Takes the next step for a claim that is being deleted. Its nodes are drained by their own tasks.

use std::sync::Arc;
use std::time::Duration;

use joiner_api::{NodeClaim, Time, keys};
use joiner_model::{Key, Kind, Node};

use super::steps::{ClaimFacts, ClaimStep};
use super::{TerminationController, terminate_instance};
use crate::cloud::Notice;
use crate::objects::claims::termination_deadline;
use crate::objects::nodes::has_unregistered_taint;
use crate::outbox::Outbox;
use crate::protocol::Effect;
use crate::report::{Report, claim_label, count, timing};
use crate::state::State;
use crate::time::minutes;
use crate::view::View;

/// An instance must not stay for ever because every write to its unregistered node is refused.
const NODE_WRITE_PATIENCE: Duration = minutes(2);

impl TerminationController {
    pub fn reconcile_claim(&mut self, key: &Key, state: &mut State, out: &mut Outbox) {
        let is_finalizing =
            |claim: &&Arc<NodeClaim>| claim.metadata.is_deleting() && claim.metadata.has_finalizer(keys::FINALIZER);
        let Some(claim) = state.cluster.claims().get(key).filter(is_finalizing).cloned() else { return };
        let view = state.view();
        match self.claim_facts(&claim, view, out).next() {
            ClaimStep::AwaitLaunch => {}
            ClaimStep::ForceDrain => set_deadline(&claim, view.now, Vec::new(), out),
            ClaimStep::SetDeadline(deadline) => {
                let report = Report::error("node has a termination deadline").event("TerminationGracePeriodExpiring");
                let report =
                    view.about_claim_and_node(&claim, report.detail(format!("all pods will be deleted by {deadline}")));
                set_deadline(&claim, deadline, vec![report.into()], out);
            }
            ClaimStep::DrainNodes => {
                for node in nodes_open_to_pods(&claim, view, out) {
                    out.delete_node_with_drain(node, Vec::new());
                }
            }
            ClaimStep::ConfirmNoNode => self.node_check.request(key, out),
            ClaimStep::Terminate => {
                let mut next = NodeClaim::clone(&claim);
                terminate_instance(&claim, &mut next, state, out);
                out.save_claim(&claim, &next, Vec::new());
            }
            ClaimStep::RemoveFinalizer => {
                // The instance may only have been read so far. Should it turn up after all, it must not stay.
                if has_own_instance(&claim, view) {
                    terminate_instance(&claim, &mut NodeClaim::clone(&claim), state, out);
                }
                remove_claim_finalizer(&claim, state.now, out);
            }
        }
    }

    fn claim_facts(&self, claim: &NodeClaim, view: View, out: &Outbox) -> ClaimFacts {
        let (meta, provider_id) = (&claim.metadata, &claim.status.provider_id);
        let is_impaired = view.in_flight.interruptions.notice_of(claim).is_some_and(Notice::forces_drain);
        let grace_period =
            claim.termination_grace_period().filter(|_| claim.is_registered() && termination_deadline(claim).is_none());
        let has_instance = has_own_instance(claim, view) && !view.is_instance_gone(provider_id, Some(claim));
        ClaimFacts {
            is_launch_unsettled: view.in_flight.launches.is_unsettled(claim),
            needs_forced_drain: is_impaired && meta.annotation(keys::TERMINATION_DEADLINE).is_none(),
            missing_deadline: grace_period.zip(meta.deletion_timestamp).map(|(period, deleted)| deleted + period),
            has_nodes_to_drain: nodes_open_to_pods(claim, view, out)
                .iter()
                .any(|node| !node.metadata.is_deleting() || node.metadata.has_finalizer(keys::FINALIZER)),
            // Nothing is terminated during a zonal shift, so the nodes need not be listed again and again.
            may_have_unseen_node: claim.is_launched()
                && !(view.is_shifted(claim) && has_instance)
                && view.cluster.nodes_with(provider_id).all(|node| has_unregistered_taint(node))
                && !claim.status.conditions.is_true("InstanceTerminating")
                && !self.node_check.confirms_absence(provider_id, view.now),
            has_instance,
        }
    }
}

fn has_own_instance(claim: &NodeClaim, view: View) -> bool {
    claim.is_launched() && !view.is_instance_shared(claim)
}

/// A node that pods could land on is drained, even if it was never registered. A write that has had no answer may
/// have registered it, or may yet.
fn nodes_open_to_pods<'a>(claim: &NodeClaim, view: View<'a>, out: &Outbox) -> Vec<&'a Arc<Node>> {
    let is_patient = claim.metadata.deletion_timestamp.is_some_and(|deleted| view.now < deleted + NODE_WRITE_PATIENCE);
    let may_be_open = |node: &&Arc<Node>| {
        let key = Key::from(&node.metadata);
        let is_in_doubt = out.is_writing(Kind::Node, &key) || out.has_failed_write(Kind::Node, &key);
        !has_unregistered_taint(node) || is_in_doubt && is_patient
    };
    view.cluster.nodes_with(&claim.status.provider_id).filter(may_be_open).collect()
}

fn set_deadline(claim: &NodeClaim, deadline: Time, on_success: Vec<Effect>, out: &mut Outbox) {
    let mut next = claim.clone();
    next.metadata.annotations.insert(keys::TERMINATION_DEADLINE.into(), deadline.to_string());
    out.save_claim(claim, &next, on_success);
}

fn remove_claim_finalizer(claim: &NodeClaim, now: Time, out: &mut Outbox) {
    let mut next = claim.clone();
    next.metadata.finalizers.retain(|each| each != keys::FINALIZER);
    let labels = [
        ("nodepool", claim.pool()),
        ("capacity_type", claim_label(claim, keys::CAPACITY_TYPE)),
        ("zone", claim_label(claim, keys::ZONE)),
    ];
    let deleted = claim.metadata.deletion_timestamp.unwrap_or(now);
    let terminating = claim.status.conditions.true_since("InstanceTerminating").unwrap_or(now);
    let on_success = vec![
        Report::info("deleted nodeclaim").about_claim(claim).into(),
        count("karpenter_nodeclaims_terminated_total", &labels),
        timing("karpenter_nodeclaims_termination_duration_seconds", &labels[..1], now.since(deleted)),
        timing("karpenter_nodeclaims_instance_termination_duration_seconds", &labels[..1], now.since(terminating)),
    ];
    out.save_claim(claim, &next, on_success);
}
