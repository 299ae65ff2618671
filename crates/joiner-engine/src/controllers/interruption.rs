//! Reads the cloud's notices about instances, from the queue and from status checks. `actions::notices` acts on each,
//! and the claim's own task then deletes it.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_api::{NodeClaim, Time};
use joiner_model::Key;

use crate::actions::notices::{instance_id, take_notice};
use crate::cloud::{CloudCall, CloudResult, Message, Notice};
use crate::names;
use crate::objects::reboots::is_booting_anew;
use crate::outbox::Outbox;
use crate::outbox::pending::CloudPending;
use crate::outbox::queue::Task;
use crate::report::{Report, count, timing};
use crate::state::State;
use crate::view::View;

/// Failed status checks force out at most one node in this many at a time, since the checks may be what is wrong.
const FORCED_ONE_IN: usize = 5;

#[derive(Default)]
pub struct InterruptionController {
    unacknowledged: Vec<Unacknowledged>,
    /// What the last status checks found.
    unhealthy: BTreeSet<(Key, Notice)>,
}

/// A message stays on the queue until its claims are being deleted, so that a crash loses no notice.
struct Unacknowledged {
    receipt: String,
    claims: Vec<Key>,
    /// When the queue offers the message again, under another receipt.
    visible_from: Time,
}

fn claim_of_instance(id: &str, view: View) -> Option<Arc<NodeClaim>> {
    view.cluster
        .claims()
        .values()
        .find(|claim| claim.is_launched() && instance_id(claim, view.provider()) == id)
        .cloned()
}

impl InterruptionController {
    pub fn on_messages(&mut self, messages: Vec<Message>, state: &mut State, out: &mut Outbox) {
        for message in messages {
            let claims = read_message(&message, state, out);
            self.unacknowledged.push(Unacknowledged {
                receipt: message.receipt,
                claims,
                visible_from: state.now + state.provider().timings.queue_visibility,
            });
            state.in_flight.interruptions.expire_early(state.now);
            out.enqueue(Task::Acknowledge);
        }
    }

    pub fn on_status_checks(&mut self, notices: Vec<(String, Notice)>, state: &mut State, out: &mut Outbox) {
        let before = std::mem::take(&mut self.unhealthy);
        for (id, notice) in notices {
            let Some(claim) = claim_of_instance(&id, state.view()) else { continue };
            if notice.forces_drain() && is_booting_anew(&claim, state.now) {
                continue;
            }
            let key = Key::from(&claim.metadata);
            if !before.contains(&(key.clone(), notice)) {
                let category = match notice {
                    Notice::InstanceImpaired => "InstanceStatus",
                    Notice::SystemImpaired => "SystemStatus",
                    _ => "EventStatus",
                };
                out.emit(count("karpenter_interruption_instance_status_unhealthy_total", &[("category", category)]));
            }
            let max_forced = state.cluster.claims().len().div_ceil(FORCED_ONE_IN);
            if notice.forces_drain() && state.in_flight.interruptions.forced_besides(&key) >= max_forced {
                let report = Report::error("unhealthy node must wait").about_claim(&claim).event("NodeRepairBlocked");
                out.report_throttled(report.detail("a fifth of the nodes are being forced out already"));
            } else if !state.view().is_shifted(&claim) {
                take_notice(&claim, notice, state, out);
            }
            self.unhealthy.insert((key, notice));
        }
    }

    pub fn acknowledge(&mut self, view: View, out: &mut Outbox) {
        let is_marked = |claim: &NodeClaim| {
            claim.metadata.annotation(names::AT_RISK).is_some()
                && view.in_flight.interruptions.notice_of(claim).is_none()
        };
        let is_handled = |key: &Key| {
            view.cluster.claims().get(key).is_none_or(|claim| claim.metadata.is_deleting() || is_marked(claim))
        };
        let handled = self.unacknowledged.extract_if(.., |message| message.claims.iter().all(is_handled));
        let receipts: Vec<String> = handled.map(|message| message.receipt).collect();
        self.unacknowledged.retain(|message| view.now < message.visible_from);
        if !receipts.is_empty() {
            let pending = CloudPending::Acknowledge { messages: receipts.len() };
            out.ask_cloud(CloudCall::Acknowledge(receipts), pending);
        }
    }
}

/// Returns the claims that the message's notice is to be carried out on.
fn read_message(message: &Message, state: &mut State, out: &mut Outbox) -> Vec<Key> {
    let notice = match message.notice {
        Ok(notice) => notice,
        Err(problem) => {
            out.emit(count("joiner_interruption_malformed_messages_total", &[]));
            out.report_throttled(Report::error("dropped a queue message").detail(problem));
            return Vec::new();
        }
    };
    out.emit(count("karpenter_interruption_received_messages_total", &[("message_type", notice.metric_name())]));
    if let Some(sent) = message.sent {
        out.emit(timing("karpenter_interruption_message_queue_duration_seconds", &[], state.now.since(sent)));
    }
    if notice == Notice::Irrelevant {
        return Vec::new();
    }
    let mut claims = Vec::new();
    for id in &message.instances {
        if let Some(claim) = claim_of_instance(id, state.view()) {
            if take_notice(&claim, notice, state, out) {
                claims.push(Key::from(&claim.metadata));
            }
        } else if notice.is_fatal() && state.cluster.unlaunched_claims().next().is_some() {
            state.in_flight.interruptions.keep_early(id.clone(), notice, state.now);
        }
    }
    claims
}

pub fn on_acknowledged(messages: usize, result: CloudResult, out: &mut Outbox) {
    if let Err(error) = result {
        return out.report_throttled(Report::error("could not delete queue messages").detail(error.failure.message));
    }
    for _ in 0..messages {
        out.emit(count("karpenter_interruption_deleted_messages_total", &[]));
    }
}
