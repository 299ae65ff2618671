//! What is to be done now, and what later.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use joiner_api::Time;
use joiner_model::{Key, Kind};

/// Tasks that are due together run in this order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Task {
    /// A failed write to this object may be tried again.
    Retry(Kind, Key),
    Class(Key),
    Options,
    Overlay(Key),
    Buffer(Key),
    /// Tells of the objects that do not decode.
    Unreadable,
    Claim(Key),
    Node(Key),
    /// Reviews what was learned about this pool.
    Lessons(Key),
    Pool(Key),
    Shifts,
    Poll(crate::polls::Topic),
    Acknowledge,
    Exclusions,
    Launch,
    Steer,
    Provision,
    /// The pass for buffers.
    Units,
    Inspect,
    Collect,
    /// The lease of a node that is gone.
    Lease(Key),
    Disrupt,
}

impl Task {
    /// The name of Karpenter's controller for the same work, for logs and metrics.
    pub fn controller(&self) -> &'static str {
        match self {
            Self::Retry(..) => "retry",
            Self::Class(_) => "nodeclass",
            Self::Claim(_) | Self::Launch => "nodeclaim.lifecycle",
            Self::Node(_) | Self::Inspect => "node.termination",
            Self::Pool(_) | Self::Lessons(_) | Self::Exclusions | Self::Unreadable => "nodepool.readiness",
            Self::Poll(_) | Self::Acknowledge | Self::Shifts => "interruption",
            Self::Overlay(_) => "nodeoverlay.controller",
            Self::Buffer(_) => "capacitybuffer",
            Self::Steer | Self::Provision | Self::Units | Self::Options => "provisioner",
            Self::Collect | Self::Lease(_) => "instance.garbagecollection",
            Self::Disrupt => "disruption",
        }
    }
}

#[derive(Default)]
pub struct Agenda {
    due: BTreeSet<Task>,
    times: BTreeMap<Task, Time>,
    timers: BTreeSet<(Time, Task)>,
}

impl Agenda {
    pub fn now(&mut self, task: Task) {
        self.due.insert(task);
    }

    /// An earlier timer for the task stands; so a task must ask again each time it runs too soon.
    pub fn at(&mut self, when: Time, task: Task) {
        if self.times.get(&task).is_some_and(|earlier| *earlier <= when) {
            return;
        }
        if let Some(later) = self.times.insert(task.clone(), when) {
            self.timers.remove(&(later, task.clone()));
        }
        self.timers.insert((when, task));
    }

    pub fn ring(&mut self, now: Time) {
        while self.next_timer().is_some_and(|when| when <= now)
            && let Some((_, task)) = self.timers.pop_first()
        {
            self.times.remove(&task);
            self.due.insert(task);
        }
    }

    pub fn pop(&mut self) -> Option<Task> {
        self.due.pop_first()
    }

    pub fn next_timer(&self) -> Option<Time> {
        self.timers.first().map(|(when, _)| *when)
    }
}

/// `first` after one failure, doubling with each further one up to `most`.
pub fn backoff(failures: u32, first: Duration, most: Duration) -> Duration {
    first.saturating_mul(1 << failures.saturating_sub(1).min(20)).min(most)
}

pub const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub const fn minutes(count: u64) -> Duration {
    Duration::from_secs(60 * count)
}
