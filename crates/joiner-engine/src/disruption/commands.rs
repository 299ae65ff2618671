//! Carries out one decision: taint, wait for the replacements, read the pods again, delete. Or back out.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{ConsolidationPolicy, DisruptionReason, NodeClaim, Taint, Time};
use joiner_model::{Key, Kind, Node, Object, Pod};

use super::candidates::{Eligible, disruption_cost, workload};
use crate::agenda::{Task, minutes, seconds};
use crate::learning::{TAINT_PATIENCE, undeclared_taints};
use crate::report::{count, count_disruption, some_of};
use crate::{Effect, Engine, KubeCall, KubeReply, Measure, Report, Sample, names};

/// Longer than a replacement may take to register and to initialise.
const TIMEOUT: Duration = minutes(35);
/// For this long into a drain, its pods are trusted to find the places planned for them.
const TRUST: Duration = minutes(1);

pub struct Command {
    pub reason: DisruptionReason,
    pub claims: Vec<Key>,
    pub replacements: Vec<Key>,
    pub pools: BTreeSet<String>,
    workloads: BTreeSet<u64>,
    saving: f64,
    began: Time,
    pub room_changes: u64,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Preparing { not_before: Time },
    Reading { replies_due: usize },
    Confirming,
    Deleting { since: Time },
}

pub struct Past {
    pub at: Time,
    pub workloads: BTreeSet<u64>,
    pools: BTreeSet<String>,
    predicted: f64,
    achieved: f64,
}

impl Command {
    pub fn draining_since(&self) -> Option<Time> {
        if let Stage::Deleting { since } = self.stage { Some(since) } else { None }
    }
}

fn consolidation_type(reason: DisruptionReason, nodes: usize) -> &'static str {
    match (reason, nodes) {
        (DisruptionReason::Drifted, _) => "",
        (DisruptionReason::Empty, _) => "empty",
        (_, 1) => "single",
        _ => "multi",
    }
}

fn decision(replacements: &[Key]) -> &'static str {
    if replacements.is_empty() { "delete" } else { "replace" }
}

impl Engine {
    pub(super) fn start_command(&mut self, nodes: &[Eligible], replacements: Vec<Key>, saving: f64) {
        let (reason, pods) = (nodes[0].reason, || nodes.iter().flat_map(|each| &each.pods));
        let name = reason.as_str().to_lowercase();
        // The high bits keep commands in their order, and the low ones tell those of two processes apart.
        let id = self.provisioning.commits << 24 | self.rng.u64(..1 << 24);
        let report = Report::info("disrupting node(s)")
            .field("command", format!("{id:x}"))
            .field("reason", &name)
            .field("decision", decision(&replacements));
        let report = report
            .field("disrupted-node-count", nodes.len())
            .field("replacement-node-count", replacements.len())
            .field("pod-count", pods().count());
        let report = report
            .field("disrupted-nodes", some_of(nodes.iter().map(|each| &each.node.metadata.name)))
            .field("replacement-nodes", some_of(&replacements));
        self.emit(report.field("saving-usd-per-hour", format!("{saving:.4}")));
        let labels = [
            ("decision", decision(&replacements)),
            ("reason", &name),
            ("consolidation_type", consolidation_type(reason, nodes.len())),
        ];
        self.emit(count("karpenter_voluntary_disruption_decisions_total", &labels));
        let pools: BTreeSet<String> = nodes.iter().map(|each| each.claim.pool().to_owned()).collect();
        for pool in &pools {
            self.emit(count(
                "karpenter_voluntary_disruption_decisions_by_nodepool_total",
                &[&labels[..], &[("nodepool", pool)]].concat(),
            ));
        }
        if reason == DisruptionReason::Underutilized {
            self.report_merit(nodes, saving);
        }
        let claims: Vec<Key> = nodes.iter().map(|each| (&each.claim.metadata).into()).collect();
        claims.iter().for_each(|claim| self.touch(Kind::NodeClaim, claim));
        self.provisioning.commits += 1;
        // Another command may have counted on room on these nodes.
        self.disruption.room_changes += 1;
        self.disruption.last_command = self.now;
        self.disruption.command_of.extend(claims.iter().chain(&replacements).map(|claim| (claim.name().into(), id)));
        self.disruption.commands.insert(
            id,
            Command {
                reason,
                claims,
                replacements,
                pools,
                workloads: pods().map(|pod| workload(pod)).collect(),
                saving,
                began: self.now,
                room_changes: self.disruption.room_changes,
                stage: Stage::Preparing { not_before: self.now },
            },
        );
        self.cluster_changed();
    }

    /// A move's score is its share of its pool's cost, over its share of the pool's disruption cost.
    fn report_merit(&mut self, nodes: &[Eligible], saving: f64) {
        let Some(pool) = self.cluster.pool_of(&nodes[0].claim).cloned() else { return };
        let disruption: f64 = nodes.iter().map(|each| disruption_cost(each.pods.iter())).sum();
        let (score, policy) = (
            saving
                / disruption
                / self.disruption.costs_per_pod.get(&pool.metadata.name).map_or(1.0, |cost| cost.max(1e-9)),
            pool.spec.disruption.consolidation_policy,
        );
        let labels = [("decision", "approved"), ("nodepool", &pool.metadata.name), ("policy", policy.as_str())];
        self.emit(count("karpenter_consolidation_moves_total", &labels));
        self.emit(Effect::Record(Sample::new(Measure::Histogram, "karpenter_consolidation_score", &labels, score)));
        let found = (
            "ConsolidationCandidate",
            format!("it is one of {} node(s) whose removal saves {saving:.4} USD an hour", nodes.len()),
        );
        let approved = (policy == ConsolidationPolicy::Balanced)
            .then(|| ("ConsolidationApproved", format!("the move scores {score:.2}, and needs 0.5")));
        for (event, detail) in [found].into_iter().chain(approved) {
            let report = Report::debug("consolidating node").event(event).detail(detail);
            nodes.iter().for_each(|each| self.emit(self.about_node_of(&each.claim, report.clone())));
        }
    }

    pub(super) fn advance_commands(&mut self) {
        let mut unconfirmed = Vec::new();
        for id in self.disruption.commands.keys().copied().collect::<Vec<_>>() {
            let Some(command) = self.disruption.commands.get(&id) else { continue };
            let claims: Vec<Arc<NodeClaim>> =
                command.claims.iter().filter_map(|key| self.cluster.claims.get(key)).cloned().collect();
            match command.stage {
                Stage::Preparing { not_before } => self.prepare(id, &claims, not_before),
                Stage::Reading { .. } => {}
                Stage::Confirming => unconfirmed.push(id),
                Stage::Deleting { since } => self.delete_claims(id, &claims, since),
            }
        }
        if !self.disruption.is_confirming {
            self.confirm_room(unconfirmed);
        }
    }

    fn command(&mut self, id: u64) -> Option<&mut Command> {
        self.disruption.commands.get_mut(&id)
    }

    fn prepare(&mut self, id: u64, claims: &[Arc<NodeClaim>], not_before: Time) {
        let Some((replacements, began, reason)) =
            self.command(id).map(|command| (command.replacements.clone(), command.began, command.reason))
        else {
            return;
        };
        let alive: Vec<&Arc<NodeClaim>> = replacements
            .iter()
            .filter_map(|key| self.cluster.claims.get(key))
            .filter(|claim| !claim.metadata.is_deleting())
            .collect();
        if alive.len() < replacements.len() {
            return self.back_out(id, "a replacement could not be launched", true);
        }
        let nodes: Vec<Key> =
            claims.iter().filter_map(|claim| self.cluster.node_of(claim)).map(|node| (&node.metadata).into()).collect();
        let is_tainted = |node: &Key| self.cluster.nodes[node].taints.contains(&names::disrupted_taint());
        let repelling = alive.iter().find_map(|claim| self.repelled_pod(claim));
        let is_ready =
            repelling.is_none() && alive.iter().all(|claim| self.is_open(claim)) && nodes.iter().all(is_tainted);
        let starting = alive.into_iter().filter(|claim| !claim.is_initialized() && !crate::cluster::is_draft(claim));
        for claim in starting.cloned().collect::<Vec<_>>() {
            let (event, detail) = match claim.is_launched() {
                false => ("DisruptionLaunching", format!("it replaces nodes that are {reason}")),
                true => ("DisruptionWaitingReadiness", "no node is drained until it is initialized".into()),
            };
            let report = Report::debug("waiting for a replacement").about(Kind::NodeClaim, &claim.metadata);
            self.remind(report.event(event).detail(detail));
        }
        if self.is_paused() {
            return self.back_out(id, "disruption was paused", false);
        }
        if let Some((claim, node, pod)) = repelling
            && self.is_due(node.metadata.created() + TAINT_PATIENCE, Task::Disrupt)
        {
            let cause = self.learn_from_refusal(&claim, &node, &pod).unwrap_or_default();
            return self.back_out(id, &format!("its replacement cannot take pod {}: {cause}", pod.key), true);
        }
        if self.is_due(began + TIMEOUT, Task::Disrupt) {
            return self.back_out(id, "its replacements were not ready in time", true);
        }
        // The command waits out a broken watch, which would not be worth the loss of its replacements.
        if !is_ready || !self.unwatched.is_empty() || !self.is_due(not_before, Task::Disrupt) {
            return;
        }
        let stage = if nodes.is_empty() {
            Stage::Deleting { since: self.now }
        } else {
            Stage::Reading { replies_due: nodes.len() }
        };
        self.command(id).into_iter().for_each(|command| command.stage = stage);
        // The watch may not have shown a pod that was bound just before the taint.
        for node in nodes {
            self.ask_kube(KubeCall::List { kind: Kind::Pod, node: Some(node.clone()) }, move |engine, reply| {
                engine.pods_read(id, &node, reply)
            });
        }
    }

    /// A pod that an undeclared taint keeps off the node that it was planned for.
    pub(crate) fn repelled_pod(&self, claim: &Arc<NodeClaim>) -> Option<(Arc<NodeClaim>, Arc<Node>, Arc<Pod>)> {
        let node = self.cluster.node_of(claim).filter(|node| claim.is_registered() && node.ready)?;
        let taints: Vec<Taint> = undeclared_taints(claim, node).cloned().collect();
        if taints.is_empty() {
            return None;
        }
        let promised = self.provisioning.promises.pods_of(&(&claim.metadata).into());
        let pod = promised
            .filter_map(|key| self.cluster.pods.get(key))
            .find(|pod| pod.spec.repelled_by(&taints).is_some())?;
        Some((claim.clone(), node.clone(), pod.clone()))
    }

    fn pods_read(&mut self, id: u64, node: &Key, reply: KubeReply) {
        self.agenda.now(Task::Disrupt);
        let now = self.now;
        let Some((reason, Stage::Reading { replies_due })) =
            self.command(id).map(|command| (command.reason, command.stage))
        else {
            return;
        };
        let KubeReply::Done(objects) = reply else {
            return self
                .command(id)
                .into_iter()
                .for_each(|command| command.stage = Stage::Preparing { not_before: now + seconds(15) });
        };
        let mut pods: Vec<Arc<Pod>> = Vec::new();
        for (_, object) in objects {
            match object {
                Object::Pod(pod) => pods.push(pod),
                Object::Unreadable(pod) if pod.node.is_some() => return self.back_out(id, &pod.to_string(), false),
                _ => {}
            }
        }
        let pair =
            self.cluster.nodes.get(node).and_then(|node| Some((self.cluster.claim_of(node)?.clone(), node.clone())));
        let is_unseen = |pod: &Pod| self.cluster.pods.get(&pod.key).is_none_or(|known| known.node != pod.node);
        let newcomer = pods
            .iter()
            .find(|pod| pod.is_reschedulable() && (reason == DisruptionReason::Empty || is_unseen(pod)))
            .map(|pod| format!("pod {} has arrived", pod.key));
        let protection = pair.and_then(|(claim, node)| {
            self.protection(&claim, &node, &pods, reason).or_else(|| self.doubt_about(&claim))
        });
        if let Some(blocker) = newcomer.or(protection.map(|blocker| blocker.to_string())) {
            return self.back_out(id, &blocker, false);
        }
        let Some(command) = self.command(id) else { return };
        command.stage =
            if replies_due == 1 { Stage::Confirming } else { Stage::Reading { replies_due: replies_due - 1 } };
    }

    pub(super) fn proceed(&mut self, id: u64) {
        self.agenda.now(Task::Disrupt);
        let now = self.now;
        let Some(command) = self.command(id) else { return };
        command.stage = Stage::Deleting { since: now };
        let command = &self.disruption.commands[&id];
        for pool in command.pools.iter().filter(|_| !command.replacements.is_empty()) {
            self.disruption.backoffs.note_success(pool);
        }
        if command.reason == DisruptionReason::Underutilized {
            let past = Past {
                at: now,
                workloads: command.workloads.clone(),
                pools: command.pools.clone(),
                predicted: command.saving,
                achieved: command.saving,
            };
            self.disruption.history.push(past);
        }
    }

    fn delete_claims(&mut self, id: u64, claims: &[Arc<NodeClaim>], since: Time) {
        let Some(reason) = self.command(id).map(|command| command.reason.as_str()) else { return };
        for claim in claims.iter().filter(|claim| !claim.metadata.is_deleting()) {
            let report =
                self.about_node_of(claim, Report::debug("deleting disrupted nodeclaim").event("DisruptionTerminating"));
            self.delete(
                Kind::NodeClaim,
                &claim.metadata,
                vec![
                    report.detail(format!("Disrupting NodeClaim: {reason}")).into(),
                    count_disruption(claim, &reason.to_lowercase()),
                ],
            );
            self.agenda.at(self.now + seconds(1), Task::Disrupt);
        }
        let is_draining = |claim: &Arc<NodeClaim>| !claim.status.conditions.is_true("Drained");
        if claims.iter().all(|claim| claim.metadata.is_deleting())
            && (!claims.iter().any(is_draining) || self.is_due(since + TRUST, Task::Disrupt))
        {
            self.disruption.end_command(id);
            self.agenda.now(Task::Steer);
            self.provision_at_once();
            self.look_again_after(Duration::ZERO);
        }
    }

    pub(super) fn back_out(&mut self, id: u64, why: &str, is_failure: bool) {
        let Some(command) = self.disruption.end_command(id) else { return };
        for key in &command.claims {
            self.disruption.forget(key);
            self.touch(Kind::NodeClaim, key);
            if let Some(claim) = self.cluster.claims.get(key) {
                self.emit(self.about_node_of(
                    claim,
                    Report::info("abandoned disruption").event("ConsolidationRejected").detail(why),
                ));
            }
        }
        self.review_promises();
        self.agenda.now(Task::Disrupt);
        let replacements = command.replacements.iter().filter_map(|key| self.cluster.claims.get(key));
        let is_unneeded = |claim: &&Arc<NodeClaim>| {
            !claim.is_registered() && self.provisioning.promises.pods_of(&(&claim.metadata).into()).next().is_none()
        };
        for claim in replacements
            .filter(is_unneeded)
            .filter(|claim| !crate::cluster::is_draft(claim))
            .cloned()
            .collect::<Vec<_>>()
        {
            self.delete(Kind::NodeClaim, &claim.metadata, Vec::new());
        }
        let kind = ("consolidation_type", consolidation_type(command.reason, command.claims.len()));
        if is_failure {
            let labels = [
                kind,
                ("decision", decision(&command.replacements)),
                ("reason", &command.reason.as_str().to_lowercase()),
            ];
            self.emit(count("karpenter_voluntary_disruption_queue_failures_total", &labels));
            let pools: Vec<&str> = command.pools.iter().map(String::as_str).collect();
            self.note_failed_replacement(&command.claims, &pools, command.began);
        } else {
            command
                .claims
                .iter()
                .for_each(|_| self.emit(count("karpenter_voluntary_disruption_failed_validations_total", &[kind])));
        }
        self.look_again_after(Duration::ZERO);
    }

    /// Charges a node that had to be launched for pods which consolidation has just moved against that move's saving.
    pub(crate) fn note_launch_for<'a>(&mut self, pods: impl Iterator<Item = &'a Arc<Pod>>, price: f64) {
        let mut recent =
            self.disruption.history.iter_mut().rev().take_while(|past| self.now < past.at + minutes(2)).peekable();
        let Some(latest) = recent.peek() else { return };
        let mut workloads = BTreeSet::new();
        for pod in pods {
            // The scheduler does not see a unit, so any moved pod may have taken its room.
            workloads.extend(latest.workloads.iter().filter(|_| pod.is_buffer_unit()).copied().chain([workload(pod)]));
        }
        let Some(past) = recent.find(|past| !past.workloads.is_disjoint(&workloads)) else { return };
        for workload in past.workloads.intersection(&workloads) {
            let (times, last) = self.disruption.stranded.entry(*workload).or_default();
            // The pods that one move strands count once.
            (*times, *last) = (*times + u32::from(*last < past.at), self.now);
        }
        let was_good = past.achieved >= past.predicted / 2.0;
        past.achieved -= price;
        if was_good && past.achieved < past.predicted / 2.0 {
            let detail = format!(
                "predicted {:.4} USD an hour and saved {:.4}, as its pods needed another node; backing off",
                past.predicted, past.achieved
            );
            let pools = past.pools.clone();
            self.emit(Report::info("consolidation missed its saving").detail(detail));
            self.emit(count("joiner_consolidation_misses_total", &[]));
            for pool in pools {
                self.note_missed_saving(&pool);
            }
        }
    }
}
