//! Instances that EC2 is about to take back, or that have failed. Their claims are deleted at once, outside any budget,
//! so that replacements launch while they drain.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{NodeClaim, Time, keys};
use joiner_model::{Key, Kind, OfferingKey, Pod};

use crate::agenda::{Task, minutes, seconds};
use crate::cloud::{CloudCall, Message, Notice};
use crate::report::{count, count_disruption, timing};
use crate::{Engine, Level, Report, names};

/// After this long the queue offers a message again.
const VISIBILITY: Duration = seconds(20);
/// Failed status checks force out at most one node in this many at a time, since the checks may be what is wrong.
const FORCED_ONE_IN: usize = 5;

/// Keeps a pool's annotation small.
const MAX_REMEMBERED: usize = 200;

#[derive(Default)]
pub struct Interruptions {
    /// Claims that are to be marked for a rebalance.
    pub at_risk: BTreeSet<Key>,
    doomed: BTreeMap<Key, Notice>,
    /// By instance ID, while launches are under way: news that may be about one which no claim records yet.
    early: BTreeMap<String, (Notice, Time)>,
    /// A message stays on the queue until its claims are being deleted.
    unacknowledged: Vec<(String, Vec<Key>, Time)>,
    /// What the last status checks found.
    unhealthy: BTreeSet<(Key, Notice)>,
}

impl Interruptions {
    pub fn forget(&mut self, claim: &Key) {
        self.doomed.remove(claim);
        self.at_risk.remove(claim);
    }
}

impl Notice {
    /// Its name in metrics, and the reason of its Event.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::SpotInterrupted => ("spot_interrupted", "SpotInterrupted"),
            Self::Rebalance => ("rebalance_recommendation", "SpotRebalanceRecommendation"),
            Self::Stopped => ("instance_stopped", "InstanceStopping"),
            Self::Terminated => ("instance_terminated", "InstanceTerminating"),
            Self::ReservationInterrupted => {
                ("capacity_reservation_interrupted", "CapacityReservationInstanceInterrupted")
            }
            Self::ScheduledChange => ("scheduled_change", "InstanceUnhealthy"),
            Self::InstanceImpaired => ("instance_status", "InstanceUnhealthy"),
            Self::SystemImpaired => ("system_status", "InstanceUnhealthy"),
            Self::EventScheduled => ("event_status", "InstanceUnhealthy"),
            Self::Irrelevant => ("no_op", ""),
        }
    }

    fn description(self) -> &'static str {
        match self {
            Self::SpotInterrupted => "EC2 takes this spot instance back within two minutes",
            Self::Rebalance => "this spot instance is at a raised risk of interruption",
            Self::Stopped => "its instance is being stopped",
            Self::Terminated => "its instance is being terminated",
            Self::ReservationInterrupted => "the owner of its capacity reservation is taking that back",
            Self::ScheduledChange | Self::EventScheduled => "AWS has scheduled maintenance for its instance",
            Self::InstanceImpaired | Self::SystemImpaired => "its instance has failed a status check for two minutes",
            Self::Irrelevant => "",
        }
    }

    fn is_fatal(self) -> bool {
        !matches!(self, Self::Rebalance | Self::Irrelevant)
    }

    /// The machine may never answer again, so its pods are not waited for.
    fn forces_drain(self) -> bool {
        matches!(self, Self::InstanceImpaired | Self::SystemImpaired)
    }
}

fn instance_id(claim: &NodeClaim) -> &str {
    claim.status.provider_id.rsplit('/').next().unwrap_or_default()
}

impl Engine {
    fn claim_of_instance(&self, id: &str) -> Option<Arc<NodeClaim>> {
        self.cluster.claims.values().find(|claim| claim.is_launched() && instance_id(claim) == id).cloned()
    }

    pub(crate) fn read_message(&mut self, Message { receipt, notice, instances, sent }: Message) {
        let mut claims = Vec::new();
        if let Some(notice) = notice {
            self.emit(count("karpenter_interruption_received_messages_total", &[("message_type", notice.names().0)]));
            let waited = sent.map(|sent| self.now.since(sent));
            self.effects
                .extend(waited.map(|span| timing("karpenter_interruption_message_queue_duration_seconds", &[], span)));
            for id in instances.into_iter().filter(|_| notice != Notice::Irrelevant) {
                match self.claim_of_instance(&id) {
                    Some(claim) => claims.extend(self.take_notice(&claim, notice)),
                    None if notice.is_fatal() && !self.cluster.unlaunched.is_empty() => {
                        self.interruptions.early.insert(id, (notice, self.now));
                    }
                    None => {}
                }
            }
        } else {
            self.emit(count("joiner_interruption_malformed_messages_total", &[]));
            self.remind(Report::error("dropped a queue message").detail("it is no EventBridge event"));
        }
        self.interruptions.early.retain(|_, (_, at)| self.now < *at + minutes(5));
        self.interruptions.unacknowledged.push((receipt, claims, self.now + VISIBILITY));
        self.agenda.now(Task::Acknowledge);
    }

    pub(crate) fn read_health(&mut self, notices: Vec<(String, Notice)>) {
        let before = std::mem::take(&mut self.interruptions.unhealthy);
        for (id, notice) in notices {
            let Some(claim) = self.claim_of_instance(&id) else { continue };
            let finding = (Key::from(&claim.metadata), notice);
            if !before.contains(&finding) {
                let category = match notice {
                    Notice::InstanceImpaired => "InstanceStatus",
                    Notice::SystemImpaired => "SystemStatus",
                    _ => "EventStatus",
                };
                self.emit(count("karpenter_interruption_instance_status_unhealthy_total", &[("category", category)]));
            }
            let forced =
                self.interruptions.doomed.iter().filter(|(key, each)| each.forces_drain() && **key != finding.0);
            if notice.forces_drain() && forced.count() >= self.cluster.claims.len().div_ceil(FORCED_ONE_IN) {
                let report = Report::error("unhealthy node must wait").about(Kind::NodeClaim, &claim.metadata);
                self.remind(
                    report.event("NodeRepairBlocked").detail("a fifth of the nodes are being forced out already"),
                );
            } else if !self.is_shifted(&claim) {
                self.take_notice(&claim, notice);
            }
            self.interruptions.unhealthy.insert(finding);
        }
    }

    /// Returns the claim if it is to be deleted or marked.
    fn take_notice(&mut self, claim: &NodeClaim, notice: Notice) -> Option<Key> {
        let (key, known) =
            (Key::from(&claim.metadata), self.interruptions.doomed.get(&(&claim.metadata).into()).copied());
        // Every instance that Joiner terminates comes back as such a message.
        if notice == Notice::Terminated && claim.metadata.is_deleting() {
            return None;
        }
        if known != Some(notice) {
            let level = if notice.is_fatal() { Level::Error } else { Level::Info };
            let report = Report::new(level, "received an interruption notice").event(notice.names().1);
            self.emit(self.about_node_of(claim, report.detail(notice.description())));
        }
        let is_at_risk = notice == Notice::Rebalance && self.pool_options(claim.pool()).replaces_on_rebalance;
        if !notice.is_fatal() && !is_at_risk {
            return None;
        }
        if is_at_risk || matches!(notice, Notice::SpotInterrupted | Notice::ReservationInterrupted) {
            OfferingKey::from_labels(&claim.metadata.labels)
                .into_iter()
                .for_each(|machine| self.avoid_interrupted(&machine));
        }
        if is_at_risk {
            self.interruptions.at_risk.insert(key.clone());
            self.touch(Kind::NodeClaim, &key);
            return Some(key);
        }
        if !known.is_some_and(Notice::forces_drain) {
            self.interruptions.doomed.insert(key.clone(), notice);
        }
        self.touch(Kind::NodeClaim, &key);
        self.provision_at_once();
        Some(key)
    }

    fn avoid_interrupted(&mut self, machine: &OfferingKey) {
        for pool in self.cluster.pools.keys().cloned().collect::<Vec<_>>() {
            let (now, span) = (self.now, self.pool_options(pool.name()).avoids_interrupted_for);
            let state = self.pool_state(pool.name());
            state.exclusions.avoid_interrupted(now, machine.clone(), now + span.unwrap_or_default());
            // Stored, so that a long memory outlives a restart.
            let remembered = &mut state.lessons.interrupted;
            remembered.retain(|(other, until)| other != machine && now < *until);
            remembered.extend(span.map(|span| (machine.clone(), now + span)));
            remembered.drain(..remembered.len().saturating_sub(MAX_REMEMBERED));
            self.exclusions_changed(pool.name());
        }
    }

    /// Deletes a claim whose instance is doomed. Returns whether it is one.
    pub(crate) fn interrupt(&mut self, claim: &NodeClaim) -> bool {
        if let Some((notice, _)) = self.interruptions.early.remove(instance_id(claim)) {
            self.take_notice(claim, notice);
        }
        let Some(notice) = self.interruptions.doomed.get(&(&claim.metadata).into()).copied() else { return false };
        let report = Report::error("deleting interrupted nodeclaim").event("TerminatingOnInterruption");
        let news = vec![
            self.about_node_of(claim, report.detail(notice.description())).into(),
            count_disruption(claim, notice.names().0),
        ];
        self.delete(Kind::NodeClaim, &claim.metadata, news);
        true
    }

    /// Gives a claim whose instance has failed a deadline of now. Returns whether that is under way.
    pub(crate) fn force_if_impaired(&mut self, claim: &NodeClaim) -> bool {
        if !self.interruptions.doomed.get(&(&claim.metadata).into()).is_some_and(|notice| notice.forces_drain()) {
            return false;
        }
        let mut next = claim.clone();
        next.metadata.annotations.entry(keys::TERMINATION_DEADLINE.into()).or_insert_with(|| self.now.to_string());
        self.save_claim(claim, &next, Vec::new())
    }

    /// Nothing can keep such a pod where it is.
    pub(crate) fn is_on_doomed_node(&self, pod: &Pod) -> bool {
        let claim = pod.node.as_deref().and_then(|node| self.claim_of_host(node));
        let notice = claim.and_then(|claim| self.interruptions.doomed.get(&(&claim.metadata).into()));
        let is_overdue =
            claim.and_then(|claim| crate::termination::deadline(claim)).is_some_and(|deadline| deadline <= self.now);
        is_overdue || notice.is_some_and(|notice| !matches!(notice, Notice::ScheduledChange | Notice::EventScheduled))
    }

    pub(crate) fn acknowledge_messages(&mut self) {
        let (claims, waiting) = (&self.cluster.claims, &mut self.interruptions.unacknowledged);
        let is_marked = |key: &Key, claim: &NodeClaim| {
            claim.metadata.annotation(names::AT_RISK).is_some() && !self.interruptions.doomed.contains_key(key)
        };
        let is_handled =
            |key: &Key| claims.get(key).is_none_or(|claim| claim.metadata.is_deleting() || is_marked(key, claim));
        let receipts: Vec<String> =
            waiting.extract_if(.., |(_, keys, _)| keys.iter().all(is_handled)).map(|(receipt, ..)| receipt).collect();
        waiting.retain(|(.., until)| self.now < *until);
        let messages = receipts.len();
        if messages > 0 {
            self.ask_cloud(CloudCall::Acknowledge(receipts), move |engine, result| match result {
                Ok(_) => {
                    (0..messages).for_each(|_| engine.emit(count("karpenter_interruption_deleted_messages_total", &[])))
                }
                Err(error) => {
                    engine.remind(Report::error("could not delete queue messages").detail(error.failure.message))
                }
            });
        }
    }
}
