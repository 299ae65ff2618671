//! Follows a claim from its draft until it is deleted.
//!
//! `creation` creates it, and `launching` waits for its instance and writes that to it. `startup` registers and
//! initializes its node, and `tags` names the instance. From then on `conditions` keeps what disruption reads, and
//! `endings` deletes the claim if its time is up. The termination controller takes over a claim that is being deleted.
//!
//! Each step makes at most one write to the claim. The task runs again after the reply, and takes the next step.

mod conditions;
pub mod creation;
mod endings;
mod launching;
mod startup;
mod tags;

use joiner_api::{NodeClaim, keys};
use joiner_model::{Key, Node};

use self::conditions::{check_consistency, mark_for_disruption};
use self::creation::create_claim;
use self::endings::{end_if_expired, end_if_interrupted, follow_reservation};
use self::launching::{await_launch, record_instance};
use self::startup::{initialize, register};
use self::tags::Tagger;
use crate::actions::corrections::learn_from_node;
use crate::cloud::CloudResult;
use crate::names;
use crate::objects::claims::{class_name, derive_conditions, is_draft};
use crate::outbox::Outbox;
use crate::outbox::queue::Task;
use crate::protocol::Effect;
use crate::state::State;
use crate::view::View;

#[derive(Default)]
pub struct LifecycleController {
    tagger: Tagger,
}

impl LifecycleController {
    pub fn reconcile(&mut self, key: &Key, state: &mut State, out: &mut Outbox) {
        if record_instance(key, state, out) {
            return;
        }
        let Some(claim) = state.cluster.claims().get(key).cloned() else {
            self.tagger.forget(key);
            return state.in_flight.forget_claim(key);
        };
        if is_draft(&claim) {
            return create_claim(&claim, out);
        }
        if claim.metadata.is_deleting() {
            return;
        }
        let mut next = with_bookkeeping(&claim, state.view(), out);
        // Each of these returns whether it has taken over the claim for now.
        if end_if_interrupted(&claim, state, out)
            || out.save_claim(&claim, &next, Vec::new())
            || end_if_expired(&claim, state.view(), out)
            || follow_reservation(&claim, state.view(), out)
        {
            return;
        }
        let mut on_success = Vec::new();
        if claim.is_launched() {
            state.in_flight.launches.forget(key);
            self.follow_node(&mut next, &mut on_success, state, out);
            check_consistency(&mut next, state.view(), out);
            mark_for_disruption(&mut next, state.view(), out);
            derive_conditions(&mut next, state.now);
        } else {
            await_launch(&mut next, state, out);
        }
        out.save_claim(&claim, &next, on_success);
    }

    fn follow_node(
        &mut self,
        claim: &mut NodeClaim,
        on_success: &mut Vec<Effect>,
        state: &mut State,
        out: &mut Outbox,
    ) {
        if !claim.is_registered() {
            register(claim, on_success, state, out);
        }
        if claim.is_registered() && !claim.is_initialized() {
            initialize(claim, on_success, state, out);
        } else if let Some(node) = state.cluster.node_of(claim).filter(|_| claim.is_initialized()).cloned() {
            let mut next = Node::clone(&node);
            next.metadata.labels.insert(state.provider().class.label.into(), class_name(claim).into());
            out.save_node(&node, &next, Vec::new());
            learn_from_node(claim, &node, state, out);
            self.tagger.tag(claim, state.view(), out);
        }
    }

    pub fn on_tagged(&mut self, claim: Key, result: &CloudResult, out: &mut Outbox) {
        self.tagger.on_reply(claim, result, out);
    }
}

/// Returns the claim with the finalizer, label and annotation that it should have. A claim that a user made lacks the
/// first two.
fn with_bookkeeping(claim: &NodeClaim, view: View, out: &mut Outbox) -> NodeClaim {
    let mut next = claim.clone();
    if !claim.metadata.has_finalizer(keys::FINALIZER) {
        next.metadata.finalizers.push(keys::FINALIZER.into());
    }
    next.metadata.labels.insert(view.provider().class.label.into(), class_name(claim).into());
    if view.in_flight.interruptions.is_at_risk(&(&claim.metadata).into()) {
        next.metadata.annotations.insert(names::AT_RISK.into(), "true".into());
        out.enqueue(Task::Acknowledge);
    }
    next
}
