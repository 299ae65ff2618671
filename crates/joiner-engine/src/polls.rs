//! Questions that are put to the cloud again and again. A missing permission switches off only the one concerned.

use std::collections::BTreeSet;
use std::time::Duration;

use joiner_api::{Time, keys};

use crate::agenda::{Task, backoff, minutes, seconds};
use crate::cloud::{Cause, CloudCall, CloudReply, CloudResult};
use crate::{Engine, Report};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Queue,
    Health,
    Shifts,
    Profiles,
}

impl Topic {
    pub const ALL: [Topic; 4] = [Self::Queue, Self::Health, Self::Shifts, Self::Profiles];

    /// From one question to the next. The queue's answers are slow to come while it is empty.
    fn period(self) -> Duration {
        match self {
            Self::Queue => seconds(1),
            Self::Health => minutes(1),
            Self::Shifts => seconds(30),
            Self::Profiles => minutes(30),
        }
    }

    fn failure(self) -> &'static str {
        match self {
            Self::Queue => "could not read the interruption queue",
            Self::Health => "could not read instance status checks",
            Self::Shifts => "could not read zonal shifts",
            Self::Profiles => "could not remove unused instance profiles",
        }
    }
}

#[derive(Default)]
pub struct Poll {
    next: Time,
    failures: u32,
    is_forbidden: bool,
}

impl Engine {
    pub(crate) fn ask_about(&mut self, topic: Topic) {
        let (asked, next) = (self.now, self.polls.entry(topic).or_default().next);
        if next == Time::NEVER || !self.is_due(next, Task::Poll(topic)) {
            return;
        }
        let call = match topic {
            Topic::Queue => Some(CloudCall::Receive),
            Topic::Health => (!self.cluster.claims.is_empty()).then_some(CloudCall::CheckHealth),
            Topic::Shifts => Some(CloudCall::Shifts),
            Topic::Profiles => self.profiles_in_use().filter(|_| !self.is_paused()).map(CloudCall::Tidy),
        };
        self.polls.entry(topic).or_default().next = Time::NEVER;
        match call {
            Some(call) => self.ask_cloud(call, move |engine, result| engine.poll_answered(topic, asked, result)),
            None => self.poll_again(topic, asked + topic.period()),
        }
    }

    fn poll_again(&mut self, topic: Topic, when: Time) {
        self.polls.entry(topic).or_default().next = when;
        self.agenda.at(when, Task::Poll(topic));
    }

    fn poll_answered(&mut self, topic: Topic, asked: Time, result: CloudResult) {
        let poll = self.polls.entry(topic).or_default();
        let reply = match result {
            Ok(reply) => reply,
            Err(error) => {
                poll.failures += 1;
                let is_forbidden = error.failure.cause == Cause::ActionDenied;
                let was_forbidden = std::mem::replace(&mut poll.is_forbidden, is_forbidden);
                let pause = backoff(poll.failures, seconds(1), if is_forbidden { minutes(5) } else { seconds(15) });
                let report = Report::error(topic.failure()).detail(error.failure.message);
                match (is_forbidden, was_forbidden) {
                    (true, true) => {}
                    (true, false) => self.emit(report.field("effect", "this feature is off until it is permitted")),
                    _ => self.remind(report),
                }
                return self.poll_again(topic, (self.now + pause).max(asked + topic.period()));
            }
        };
        poll.failures = 0;
        poll.is_forbidden = false;
        let may_have_more = matches!(&reply, CloudReply::Messages(messages) if !messages.is_empty());
        match reply {
            CloudReply::Off => return,
            CloudReply::Messages(messages) => {
                for message in messages {
                    self.read_message(message);
                }
            }
            CloudReply::Notices(notices) => self.read_health(notices),
            CloudReply::ShiftedZones(zones) => self.shift_to(zones),
            _ => {}
        }
        self.poll_again(topic, if may_have_more { self.now } else { asked + topic.period() });
    }

    /// `None` if some instance's profile is unknown.
    fn profiles_in_use(&self) -> Option<BTreeSet<String>> {
        let of_classes = self.cluster.classes.values().map(|class| &class.status);
        let resolved = self.classes.values().filter_map(|state| Some(&state.resolved()?.status));
        let launched = self.cluster.claims.values().filter(|claim| claim.is_launched());
        let of_claims = launched.map(|claim| claim.metadata.annotation(keys::PROFILE).map(str::to_owned));
        // Orphans have no claim to say what they use.
        let all = of_classes.chain(resolved).map(|status| Some(status.instance_profile.clone())).chain(of_claims);
        all.collect::<Option<_>>().filter(|_| self.collector.orphans == 0 && !self.is_collection_in_doubt())
    }
}
