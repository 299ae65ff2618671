//! Puts each [`Topic`] to the cloud again and again. A missing permission switches off only the one concerned. The
//! answers go to the controllers that act on them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use joiner_api::{ProviderInfo, Time};

use crate::cloud::{Cause, CloudCall, CloudReply, CloudResult};
use crate::outbox::Outbox;
use crate::outbox::pending::CloudPending;
use crate::outbox::queue::{Task, Topic};
use crate::report::Report;
use crate::time::{backoff, minutes, seconds};
use crate::view::View;

/// Returns the time from one question to the next. The queue's period can be short, since an empty queue is slow to
/// answer.
fn period(topic: Topic) -> Duration {
    match topic {
        Topic::Queue => seconds(1),
        Topic::Health => minutes(1),
        Topic::Shifts => seconds(30),
        Topic::NodeIdentities => minutes(30),
    }
}

fn failure_message(topic: Topic, provider: &ProviderInfo) -> &'static str {
    match topic {
        Topic::Queue => "could not read the interruption queue",
        Topic::Health => "could not read instance status checks",
        Topic::Shifts => "could not read zonal shifts",
        Topic::NodeIdentities => provider.node_identity.as_ref().map_or("", |identity| identity.removal_failure),
    }
}

#[derive(Default)]
pub struct PollController {
    polls: BTreeMap<Topic, Poll>,
}

#[derive(Default)]
struct Poll {
    /// It is [`Time::NEVER`] while a question is under way, or once the cloud has said that the feature is off.
    next: Time,
    failures: u32,
    is_forbidden: bool,
}

impl PollController {
    pub fn ask(&mut self, topic: Topic, view: View, out: &mut Outbox) {
        let poll = self.polls.entry(topic).or_default();
        if poll.next == Time::NEVER || out.wait_until(poll.next, Task::Poll(topic)) {
            return;
        }
        let call = match topic {
            Topic::Queue => Some(CloudCall::Receive),
            Topic::Health => (!view.cluster.claims().is_empty()).then_some(CloudCall::CheckHealth),
            Topic::Shifts => Some(CloudCall::Shifts),
            Topic::NodeIdentities => identities_in_use(view).filter(|_| !view.is_paused()).map(CloudCall::Tidy),
        };
        if let Some(call) = call {
            poll.next = Time::NEVER;
            out.ask_cloud(call, CloudPending::Poll { topic, asked_at: view.now });
        } else {
            poll.next = view.now + period(topic);
            out.enqueue_at(poll.next, Task::Poll(topic));
        }
    }

    pub fn on_reply(&mut self, topic: Topic, asked_at: Time, result: &CloudResult, view: View, out: &mut Outbox) {
        let now = view.now;
        let poll = self.polls.entry(topic).or_default();
        let next = asked_at + period(topic);
        match result {
            Ok(CloudReply::Off) => return,
            // A queue that had messages may have more.
            Ok(CloudReply::Messages(messages)) if !messages.is_empty() => *poll = Poll { next: now, ..Poll::default() },
            Ok(_) => *poll = Poll { next, ..Poll::default() },
            Err(error) => {
                let is_forbidden = error.failure.cause == Cause::ActionDenied;
                let report = Report::error(failure_message(topic, view.provider())).detail(&error.failure.message);
                if !is_forbidden {
                    out.report_throttled(report);
                } else if !poll.is_forbidden {
                    out.emit(report.field("effect", "this feature is off until it is permitted"));
                }
                let failures = poll.failures + 1;
                let pause = backoff(failures, seconds(1), if is_forbidden { minutes(5) } else { seconds(15) });
                *poll = Poll { next: next.max(now + pause), failures, is_forbidden };
            }
        }
        out.enqueue_at(poll.next, Task::Poll(topic));
    }
}

/// Returns the node identities that must be kept. It is `None` if the provider creates none, or if some instance's
/// identity is unknown.
fn identities_in_use(view: View) -> Option<BTreeSet<String>> {
    let identity = view.provider().node_identity.as_ref()?;
    // Orphans have no claim to say what they use.
    if view.supply.instances.orphans() > 0 || view.is_collection_in_doubt() {
        return None;
    }
    let stored = view.cluster.classes().values().map(|class| &class.status.resolved);
    let resolved = view.supply.classes().values().filter_map(|state| Some(state.resolved()?.status.as_ref()));
    let mut in_use: BTreeSet<String> = stored.chain(resolved).map(|status| identity.named_in(status).into()).collect();
    for claim in view.cluster.claims().values().filter(|claim| claim.is_launched()) {
        in_use.insert(claim.metadata.annotation(identity.claim_annotation)?.into());
    }
    Some(in_use)
}
