//! Holds the instances that Joiner follows until they are gone. Termination and garbage collection add them, and
//! `controllers::instances` asks the cloud about them, many to a request.

use std::collections::BTreeMap;
use std::time::Duration;

use joiner_api::Time;

use crate::cloud::{InstanceQuery, InstanceState};
use crate::state::cluster::Cluster;
use crate::time::{backoff, minutes, seconds};

/// An instance that nobody has asked about for this long is forgotten.
const MEMORY: Duration = minutes(10);

#[derive(Default)]
pub struct Terminations {
    by_provider_id: BTreeMap<String, Followed>,
}

struct Followed {
    since: Time,
    must_terminate: bool,
    state: Option<InstanceState>,
    /// When the request that gave `state` was sent.
    read_at: Time,
    /// How many reads in a row have not listed the instance.
    unlisted_reads: u32,
    reads: u32,
    /// The time of the next read is `None` until a task asks about the instance again.
    next_read: Option<Time>,
    asked_at: Time,
    pursued_until: Time,
}

impl Terminations {
    /// An instance that is not listed counts as gone only if it was still missing at `missing_until`, since it may have
    /// been too young to be listed.
    pub fn is_gone(&self, provider_id: &str, missing_until: Time) -> bool {
        self.by_provider_id.get(provider_id).is_some_and(|followed| match followed.state {
            Some(InstanceState::Terminated | InstanceState::Foreign) => true,
            // One read may be wrong.
            Some(InstanceState::Unlisted) => followed.unlisted_reads >= 2 && followed.read_at >= missing_until,
            _ => false,
        })
    }

    pub fn followed_since(&self, provider_id: &str) -> Option<Time> {
        self.by_provider_id.get(provider_id).map(|followed| followed.since)
    }

    pub fn is_unlisted(&self, provider_id: &str) -> bool {
        self.by_provider_id.get(provider_id).is_some_and(|followed| followed.state == Some(InstanceState::Unlisted))
    }

    /// Keeps asking for an unlisted instance until then, even if no claim or node waits for it.
    pub fn pursue(&mut self, provider_id: &str, until: Time) {
        if let Some(followed) = self.by_provider_id.get_mut(provider_id) {
            followed.pursued_until = until;
        }
    }

    pub fn is_pursued(&self, provider_id: &str) -> bool {
        let followed = self.by_provider_id.get(provider_id);
        followed.is_some_and(|followed| followed.read_at < followed.pursued_until) && self.is_unlisted(provider_id)
    }

    /// An instance may join and get pods after its claim has gone. So it is only looked for from then on, and once it has
    /// a node it is left to garbage collection, which drains it.
    pub fn spare_orphans(&mut self, cluster: &Cluster) {
        self.by_provider_id.retain(|id, followed| {
            if followed.read_at >= followed.pursued_until || cluster.claims_with(id).next().is_some() {
                return true;
            }
            followed.must_terminate &= followed.state != Some(InstanceState::Unlisted);
            cluster.nodes_with(id).next().is_none()
        });
    }

    pub fn is_shutting_down(&self, provider_id: &str) -> bool {
        self.by_provider_id.get(provider_id).is_some_and(|followed| followed.state == Some(InstanceState::ShuttingDown))
    }

    /// Whether the request that was sent at `asked_at` has left the instance running, or has had no answer.
    pub fn has_survived(&self, provider_id: &str, asked_at: Time) -> bool {
        let followed = self.by_provider_id.get(provider_id);
        followed.is_some_and(|followed| followed.read_at != asked_at || followed.state == Some(InstanceState::Running))
    }

    pub fn follow(&mut self, provider_id: &str, must_terminate: bool, now: Time) {
        let followed = self.by_provider_id.entry(provider_id.into()).or_insert(Followed {
            since: now,
            must_terminate,
            state: None,
            read_at: now,
            unlisted_reads: 0,
            reads: 0,
            next_read: Some(now),
            asked_at: now,
            pursued_until: Time::default(),
        });
        if must_terminate && !followed.must_terminate {
            followed.must_terminate = true;
            followed.reads = 0;
            followed.next_read = Some(now);
        }
        followed.asked_at = now;
    }

    /// Stops asking for the termination of an instance that has yet to begin shutting down.
    pub fn call_off(&mut self, provider_id: &str) {
        if let Some(followed) = self.by_provider_id.get_mut(provider_id) {
            followed.must_terminate &= followed.state == Some(InstanceState::ShuttingDown);
        }
    }

    /// Makes sure that the instance is read again, and returns when.
    pub fn plan_read(&mut self, provider_id: &str, now: Time) -> Option<Time> {
        let followed = self.by_provider_id.get_mut(provider_id)?;
        Some(*followed.next_read.get_or_insert(now + backoff(followed.reads, seconds(1), seconds(5))))
    }

    pub fn next_read(&self) -> Option<Time> {
        self.by_provider_id.values().filter_map(|followed| followed.next_read).min()
    }

    /// Returns the reads that are due, which from then on count as sent.
    pub fn take_due_reads(&mut self, now: Time) -> Vec<InstanceQuery> {
        self.by_provider_id.retain(|_, followed| followed.asked_at + MEMORY > now);
        let mut due = Vec::new();
        for (provider_id, followed) in &mut self.by_provider_id {
            if followed.next_read.take_if(|when| *when <= now).is_some() {
                due.push(InstanceQuery { provider_id: provider_id.clone(), terminate: followed.must_terminate });
            }
        }
        due
    }

    /// Returns whether the instance is still followed.
    pub fn note_state(&mut self, provider_id: &str, state: InstanceState, read_at: Time) -> bool {
        let Some(followed) = self.by_provider_id.get_mut(provider_id) else { return false };
        followed.unlisted_reads = if state == InstanceState::Unlisted { followed.unlisted_reads + 1 } else { 0 };
        followed.state = Some(state);
        followed.read_at = read_at;
        true
    }

    pub fn count_read(&mut self, provider_id: &str) {
        if let Some(followed) = self.by_provider_id.get_mut(provider_id) {
            followed.reads += 1;
        }
    }

    pub fn forget(&mut self, provider_id: &str) {
        self.by_provider_id.remove(provider_id);
    }
}
