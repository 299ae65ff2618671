//! Terminates instances and follows them until they are gone, many to a request.

use joiner_api::{NodeClaim, Time};
use joiner_model::Kind;

use crate::agenda::{Task, backoff, minutes, seconds};
use crate::cloud::{CloudCall, CloudReply, InstanceState};
use crate::launch::VISIBILITY_LAG;
use crate::report::count;
use crate::{Engine, Report};

pub(super) struct Watched {
    terminate: bool,
    fate: Option<InstanceState>,
    /// When the request behind `fate` was sent.
    read_at: Time,
    unseen_reads: u32,
    reads: u32,
    /// `None` until someone asks again.
    next_read: Option<Time>,
    asked_at: Time,
}

impl Engine {
    /// Whether the instance is known to be gone. If not, it is read again soon, and with `terminate` terminated.
    pub(crate) fn is_gone(&mut self, provider_id: &str, claim: Option<&NodeClaim>, terminate: bool) -> bool {
        let now = self.now;
        let fresh = || Watched {
            terminate,
            fate: None,
            read_at: now,
            unseen_reads: 0,
            reads: 0,
            next_read: Some(now),
            asked_at: now,
        };
        let watched = self.terminations.watched.entry(provider_id.into()).or_insert_with(fresh);
        let launched = claim.and_then(|claim| claim.status.conditions.true_since("Launched")).unwrap_or_default();
        let is_gone = match watched.fate {
            Some(InstanceState::Terminated | InstanceState::Foreign) => true,
            // One that is not listed may just be young, and one read may be wrong.
            Some(InstanceState::Unlisted) => {
                watched.unseen_reads >= 2 && watched.read_at >= launched + 2 * VISIBILITY_LAG
            }
            _ => false,
        };
        if terminate && !watched.terminate {
            (watched.terminate, watched.reads, watched.next_read) = (true, 0, Some(now));
        }
        watched.asked_at = now;
        if !is_gone {
            let next = *watched.next_read.get_or_insert(now + backoff(watched.reads, seconds(1), seconds(5)));
            // A moment's wait lets the instances of one command share a request.
            self.agenda.at(next.max(now + seconds(1) / 10), Task::Inspect);
        }
        is_gone
    }

    pub(super) fn is_stopping(&self, provider_id: &str) -> bool {
        self.terminations
            .watched
            .get(provider_id)
            .is_some_and(|watched| watched.fate == Some(InstanceState::ShuttingDown))
    }

    pub(crate) fn inspect_instances(&mut self) {
        let (now, state) = (self.now, &mut self.terminations);
        if state.is_inspecting {
            return;
        }
        state.watched.retain(|_, watched| watched.asked_at + minutes(10) > now);
        let mut due = Vec::new();
        for (id, watched) in &mut state.watched {
            match watched.next_read {
                Some(when) if when <= now => {
                    watched.next_read = None;
                    due.push((id.clone(), watched.terminate));
                }
                Some(when) => self.agenda.at(when, Task::Inspect),
                None => {}
            }
        }
        if due.is_empty() {
            return;
        }
        state.is_inspecting = true;
        self.ask_cloud(CloudCall::Inspect(due.clone()), move |engine, result| {
            engine.terminations.is_inspecting = false;
            engine.agenda.now(Task::Inspect);
            match result {
                Ok(CloudReply::InstanceStates(fates)) => {
                    fates.into_iter().for_each(|(id, fate)| engine.note_fate(&id, fate, now))
                }
                Ok(_) => {}
                Err(error) => {
                    engine.remind(Report::error("could not terminate instances").detail(error.failure.message))
                }
            }
            for (id, terminate) in due {
                let has_failed =
                    terminate
                        && engine.terminations.watched.get(&id).is_some_and(|watched| {
                            watched.read_at != now || watched.fate == Some(InstanceState::Running)
                        });
                if has_failed {
                    let zone = id.rsplit('/').nth(1).unwrap_or_default();
                    let labels = [("zone", zone), ("zone_id", engine.zone_id(zone))];
                    engine.emit(count("karpenter_cloudprovider_instance_termination_failures_total", &labels));
                }
                engine.terminations.watched.get_mut(&id).into_iter().for_each(|watched| watched.reads += 1);
                engine
                    .cluster
                    .claims_with(&id)
                    .for_each(|claim| engine.agenda.now(Task::Claim((&claim.metadata).into())));
                engine.cluster.nodes_with(&id).for_each(|node| engine.agenda.now(Task::Node((&node.metadata).into())));
            }
        });
    }

    fn note_fate(&mut self, provider_id: &str, fate: InstanceState, read_at: Time) {
        let Some(watched) = self.terminations.watched.get_mut(provider_id) else { return };
        watched.unseen_reads = if fate == InstanceState::Unlisted { watched.unseen_reads + 1 } else { 0 };
        (watched.fate, watched.read_at) = (Some(fate), read_at);
        if let Some(claim) = self.cluster.claims_with(provider_id).next().filter(|_| fate == InstanceState::Foreign) {
            let report = Report::error("instance is not this cluster's")
                .about(Kind::NodeClaim, &claim.metadata)
                .event("ForeignInstance");
            self.effects
                .push(report.detail(format!("{provider_id} lacks this cluster's tags, and is left running")).into());
        }
    }
}
