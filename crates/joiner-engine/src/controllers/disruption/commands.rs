//! Carries out each command: it gathers the facts, asks `steps` what is next, and does that.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{DisruptionReason, NodeClaim, Time};
use joiner_model::{Key, Kind, Node, Object, Pod};

use super::DisruptionController;
use super::reports::{count_abort, count_terminate_first, report_command, report_score, report_starting_replacements};
use super::steps::{AbortCause, CommandFacts, CommandStage, CommandStep};
use crate::actions::assignments::withdraw_void_assignments;
use crate::actions::corrections::learn_from_refusal;
use crate::names;
use crate::objects::budgets::blocking_budget;
use crate::objects::claims::is_draft;
use crate::objects::pods::{WorkloadId, is_steadily_ready};
use crate::objects::rollout_record::WorkloadRevision;
use crate::outbox::Outbox;
use crate::outbox::pending::KubePending;
use crate::outbox::queue::Task;
use crate::protocol::{KubeCall, KubeReply};
use crate::report::Report;
use crate::state::State;
use crate::state::cluster::Cluster;
use crate::state::in_flight::moves::PastMove;
use crate::state::in_flight::removals::{CommandId, Removal};
use crate::time::seconds;
use crate::view::View;
use crate::view::candidates::Eligible;
use crate::view::gauges::disruptions::count_unhealthy;
use crate::view::hosts::RepelledPod;

/// After a failed read of a node's pods, the next one waits for this long.
const READ_RETRY: Duration = seconds(15);
const ROLLOUT_HALTED: &str = "the rollout of its NodePool has halted";

/// Its claims and replacements are in the [`Removal`] of the same ID, which the rest of the engine reads too.
pub struct Command {
    stage: CommandStage,
    began: Time,
    workloads: BTreeSet<WorkloadId>,
    /// What it is expected to save, in dollars an hour.
    saving: f64,
    /// The count of room changes when it began.
    pub room_changes: u64,
    /// Whether a replacement has turned out too small for the pods that were planned for it.
    pub has_small_replacement: bool,
}

/// Whether an abort counts against the command's claims and pools, which then back off.
#[derive(Clone, Copy, PartialEq)]
pub enum Blame {
    FailedReplacement,
    /// The cluster has changed, and the command no longer makes sense.
    ChangedCluster,
}

impl DisruptionController {
    pub(super) fn start_command(
        &mut self,
        nodes: &[Eligible],
        replacements: Vec<Key>,
        destinations: BTreeSet<String>,
        saving: f64,
        state: &mut State,
        out: &mut Outbox,
    ) {
        let removal = Removal { replacements, destinations, ..removal_of(nodes) };
        self.begin(removal, nodes, saving, state, out);
    }

    /// Provisioning, or the static pool, launches the replacement once the node has gone.
    pub(super) fn start_terminating_first(&mut self, node: Eligible, state: &mut State, out: &mut Outbox) {
        count_terminate_first(&node, state.view(), out);
        let nodes = [node];
        self.begin(Removal { terminates_first: true, ..removal_of(&nodes) }, &nodes, 0.0, state, out);
    }

    fn begin(&mut self, removal: Removal, nodes: &[Eligible], saving: f64, state: &mut State, out: &mut Outbox) {
        // The high bits keep commands in their order, and the low ones tell those of two processes apart.
        let id = CommandId(state.in_flight.passes.epoch() << 24 | out.rng().u64(..1 << 24));
        report_command(id, &removal, nodes, saving, out);
        if removal.reason == DisruptionReason::Underutilized {
            report_score(nodes, saving, &self.usd_per_disruption_cost, state.view(), out);
        }
        for claim in &removal.claims {
            out.enqueue_for_claim(claim, state.view());
        }
        for each in nodes {
            count_for_rollout(each, state, out);
        }
        state.in_flight.passes.outdate_plans();
        state.in_flight.removals.begin(id, removal);
        let command = Command {
            stage: CommandStage::AwaitingReplacements { not_before: state.now },
            began: state.now,
            workloads: nodes.iter().flat_map(|each| &each.pods).map(|pod| WorkloadId::of(pod)).collect(),
            saving,
            room_changes: state.in_flight.removals.room_changes(),
            has_small_replacement: false,
        };
        self.commands.insert(id, command);
        self.progress.note_command(state.now);
        out.cluster_changed(state.view());
    }

    pub(super) fn advance_commands(&mut self, state: &mut State, out: &mut Outbox) {
        let mut awaiting_room = Vec::new();
        for id in self.commands.keys().copied().collect::<Vec<_>>() {
            let view = state.view();
            let (Some(command), Some(removal)) = (self.commands.get(&id), view.in_flight.removals.get(id)) else {
                continue;
            };
            let facts = gather_facts(command.stage, removal, view, out);
            if matches!(command.stage, CommandStage::AwaitingReplacements { .. }) && !facts.has_lost_replacement {
                report_starting_replacements(removal, view, out);
            }
            match command.stage.next(command.began, &facts, view.now) {
                CommandStep::AwaitReply => {}
                CommandStep::Wait { until } => out.enqueue_at(until, Task::Disrupt),
                CommandStep::ReadPods => self.read_pods(id, state, out),
                CommandStep::CheckRoom => awaiting_room.push(id),
                CommandStep::DeleteClaims => delete_claims(removal, view, out),
                CommandStep::Finish => self.finish(id, state, out),
                CommandStep::Abort(cause) => self.abort_for(cause, id, state, out),
            }
        }
        if !self.is_checking_room && !awaiting_room.is_empty() && !out.wait_until(self.next_room_check, Task::Disrupt) {
            self.check_room(awaiting_room, state, out);
        }
    }

    fn set_stage(&mut self, id: CommandId, stage: CommandStage, state: &mut State) {
        if let Some(command) = self.commands.get_mut(&id) {
            command.stage = stage;
        }
        if let CommandStage::Deleting { since } = stage {
            state.in_flight.removals.begin_drain(id, since);
        }
    }

    /// The watch may not have shown a pod that was bound just before the taint.
    fn read_pods(&mut self, id: CommandId, state: &mut State, out: &mut Outbox) {
        let Some(removal) = state.in_flight.removals.get(id) else { return };
        let nodes = existing(&removal.claims, &state.cluster).filter_map(|claim| state.cluster.node_of(claim));
        let nodes: Vec<Key> = nodes.map(|node| (&node.metadata).into()).collect();
        let stage = match nodes.len() {
            0 => CommandStage::Deleting { since: state.now },
            replies_due => CommandStage::ReadingPods { asked_at: state.now, replies_due },
        };
        self.set_stage(id, stage, state);
        for node in nodes {
            let call = KubeCall::List { kind: Kind::Pod, node: Some(node.clone()) };
            out.ask_kube(call, KubePending::PodsForCommand { command: id, node, asked_at: state.now });
        }
    }

    pub fn on_pods(
        &mut self,
        id: CommandId,
        node: &Key,
        asked_at: Time,
        reply: KubeReply,
        state: &mut State,
        out: &mut Outbox,
    ) {
        out.enqueue(Task::Disrupt);
        let (Some(command), Some(removal)) = (self.commands.get(&id), state.in_flight.removals.get(id)) else { return };
        let Some(stage) = command.stage.after_read(asked_at) else { return };
        let KubeReply::Done(objects) = reply else {
            return self.set_stage(
                id,
                CommandStage::AwaitingReplacements { not_before: state.now + READ_RETRY },
                state,
            );
        };
        if let Some(objection) = objection(node, objects, removal.reason, state.view()) {
            return self.abort(id, &objection, Blame::ChangedCluster, state, out);
        }
        self.set_stage(id, stage, state);
    }

    /// That stage waits for a replacement to recover, or aborts the command.
    pub(super) fn await_replacements_again(&mut self, id: CommandId, state: &mut State, out: &mut Outbox) {
        self.set_stage(id, CommandStage::AwaitingReplacements { not_before: state.now }, state);
        out.enqueue(Task::Disrupt);
    }

    /// The command has passed all its checks.
    pub(super) fn begin_deleting(&mut self, id: CommandId, state: &mut State, out: &mut Outbox) {
        out.enqueue(Task::Disrupt);
        self.set_stage(id, CommandStage::Deleting { since: state.now }, state);
        let in_flight = &mut state.in_flight;
        let (Some(command), Some(removal)) = (self.commands.get(&id), in_flight.removals.get(id)) else { return };
        if !removal.replacements.is_empty() {
            for pool in &removal.pools {
                in_flight.backoffs.note_success(pool);
            }
        }
        if removal.reason == DisruptionReason::Underutilized {
            in_flight.moves.record(PastMove {
                at: state.now,
                workloads: command.workloads.clone(),
                pools: removal.pools.clone(),
                predicted: command.saving,
                achieved: command.saving,
            });
        }
    }

    /// From here on, provisioning looks after any pod that has found no place.
    fn finish(&mut self, id: CommandId, state: &mut State, out: &mut Outbox) {
        self.commands.remove(&id);
        state.in_flight.removals.end(id);
        out.enqueue(Task::Steer);
        out.provision_at_once();
        out.next_round_at_once(state.view());
    }

    fn abort_for(&mut self, cause: AbortCause, id: CommandId, state: &mut State, out: &mut Outbox) {
        let (why, blame) = match cause {
            AbortCause::LostReplacement => ("a replacement could not be launched".into(), Blame::FailedReplacement),
            AbortCause::Paused => ("disruption was paused".into(), Blame::ChangedCluster),
            AbortCause::RolloutHalted => (ROLLOUT_HALTED.into(), Blame::ChangedCluster),
            AbortCause::MissedBudget => ("a disruption budget now allows none".into(), Blame::ChangedCluster),
            AbortCause::Timeout => ("its replacements were not ready in time".into(), Blame::FailedReplacement),
            AbortCause::UnwritableNode => {
                let Some(removal) = state.in_flight.removals.get(id) else { return };
                for claim in unwritable_claims(removal, state.view(), out) {
                    state.in_flight.backoffs.note_unwritable(claim, state.now);
                }
                ("an old node could not be tainted".into(), Blame::ChangedCluster)
            }
            AbortCause::RepelledPod => {
                let repelled =
                    state.in_flight.removals.get(id).and_then(|removal| first_repelled_pod(removal, state.view()));
                let Some(RepelledPod { claim, node, pod, .. }) = repelled else { return };
                let cause = learn_from_refusal(&claim, &node, &pod, state, out).unwrap_or_default();
                (format!("its replacement cannot take pod {}: {cause}", pod.key), Blame::FailedReplacement)
            }
        };
        self.abort(id, &why, blame, state, out);
    }

    /// The old nodes stay, and lose their taints when their own tasks run.
    pub(super) fn abort(&mut self, id: CommandId, why: &str, blame: Blame, state: &mut State, out: &mut Outbox) {
        let (Some(command), Some(removal)) = (self.commands.remove(&id), state.in_flight.removals.end(id)) else {
            return;
        };
        for key in &removal.claims {
            state.in_flight.candidates.forget(key);
            out.enqueue_for_claim(key, state.view());
            if let Some(claim) = state.cluster.claims().get(key) {
                let report = Report::info("abandoned disruption").event("ConsolidationRejected").detail(why);
                out.emit(state.view().about_claim_and_node(claim, report));
            }
        }
        withdraw_void_assignments(state);
        // The pods that are still assigned to a replacement may need another node.
        out.enqueue(Task::Steer);
        for claim in existing(&removal.replacements, &state.cluster) {
            let is_needed =
                claim.is_registered() || state.in_flight.assignments.has_pods_for(&(&claim.metadata).into());
            if !is_needed && !is_draft(claim) {
                out.delete(Kind::NodeClaim, &claim.metadata, Vec::new());
            }
        }
        count_abort(&removal, blame, out);
        if blame == Blame::FailedReplacement {
            state.in_flight.backoffs.note_failed_replacement(&removal, command.began, state.now);
            for pool in &removal.pools {
                out.update_pool_soon(pool);
            }
        }
        out.enqueue(Task::Disrupt);
        out.next_round_at_once(state.view());
    }
}

/// A staged rollout must know which workloads were Ready on the node, before its pods are gone.
fn count_for_rollout(node: &Eligible, state: &mut State, out: &mut Outbox) {
    let Some(rollout) = state.in_flight.rollouts.get_mut(node.claim.pool()) else { return };
    let ready = state.cluster.pods_on(&node.node.metadata.name).filter(|pod| is_steadily_ready(pod, state.now));
    rollout.note_disruption(&node.key(), ready.filter_map(|pod| WorkloadRevision::of(pod)));
    out.enqueue(Task::Pool(node.claim.pool().into()));
}

fn removal_of(nodes: &[Eligible]) -> Removal {
    Removal {
        reason: nodes[0].reason,
        claims: nodes.iter().map(Eligible::key).collect(),
        replacements: Vec::new(),
        destinations: BTreeSet::new(),
        terminates_first: false,
        pools: nodes.iter().map(|each| each.claim.pool().to_owned()).collect(),
        draining_since: None,
    }
}

/// Those of the claims that still exist.
pub fn existing<'a>(claims: &'a [Key], cluster: &'a Cluster) -> impl Iterator<Item = &'a Arc<NodeClaim>> {
    claims.iter().filter_map(|key| cluster.claims().get(key))
}

/// Only the facts that the stage reads are gathered, since this runs for every command after many changes.
fn gather_facts(stage: CommandStage, removal: &Removal, view: View, out: &Outbox) -> CommandFacts {
    let claims = || existing(&removal.claims, view.cluster);
    let replacements = || existing(&removal.replacements, view.cluster).filter(|claim| !view.is_being_deleted(claim));
    match stage {
        CommandStage::AwaitingReplacements { .. } => {
            let nodes = || claims().filter_map(|claim| view.cluster.node_of(claim));
            let are_tainted = nodes().all(|node| node.taints.contains(&names::disrupted_taint()));
            CommandFacts {
                has_lost_replacement: replacements().count() < removal.replacements.len(),
                is_paused: view.is_paused(),
                is_rollout_halted: removal.reason != DisruptionReason::Unhealthy
                    && claims().any(|claim| view.is_kept_by_halt(claim)),
                has_missed_budget: !are_tainted && is_barred_by_budget(removal, view),
                has_unwritable_node: !unwritable_claims(removal, view, out).is_empty(),
                repelling_since: first_repelled_pod(removal, view).map(|repelled| repelled.since),
                is_ready: are_tainted && replacements().all(|claim| view.takes_pods(claim)),
                is_writing: nodes().any(|node| out.is_writing(Kind::Node, &(&node.metadata).into()))
                    || removal.claims.iter().any(|claim| out.is_writing(Kind::NodeClaim, claim)),
                is_watch_broken: view.watches.first_broken().is_some(),
                ..CommandFacts::default()
            }
        }
        CommandStage::ReadingPods { .. } | CommandStage::CheckingRoom => CommandFacts::default(),
        CommandStage::Deleting { .. } => CommandFacts {
            has_claims_to_delete: claims().any(|claim| !claim.metadata.is_deleting()),
            is_draining: claims().any(|claim| !claim.status.conditions.is_true("Drained")),
            ..CommandFacts::default()
        },
    }
}

/// The old claims whose nodes lack the taint, and to which writes keep failing.
fn unwritable_claims(removal: &Removal, view: View, out: &Outbox) -> Vec<Key> {
    let is_unwritable = |node: &Arc<Node>| {
        !node.taints.contains(&names::disrupted_taint())
            && out.do_writes_keep_failing(Kind::Node, &(&node.metadata).into())
    };
    let claims = existing(&removal.claims, view.cluster);
    let claims = claims.filter(|claim| view.cluster.node_of(claim).is_some_and(is_unwritable));
    claims.map(|claim| (&claim.metadata).into()).collect()
}

fn is_barred_by_budget(removal: &Removal, view: View) -> bool {
    let mut pools = removal.pools.iter().filter_map(|name| view.cluster.pool_named(name));
    pools.any(|pool| blocking_budget(pool, removal.reason, view.now).is_some())
}

fn first_repelled_pod(removal: &Removal, view: View) -> Option<RepelledPod> {
    existing(&removal.replacements, view.cluster)
        .find_map(|claim| view.repelled_pod(claim).or_else(|| view.pod_without_volume(claim)))
}

/// Why the node must stay after all, given the pods that the API server has just listed for it.
fn objection(node: &Key, listed: Vec<(Key, Object)>, reason: DisruptionReason, view: View) -> Option<String> {
    let mut pods: Vec<Arc<Pod>> = Vec::new();
    for (_, object) in listed {
        match object {
            Object::Pod(pod) => pods.push(pod),
            Object::Unreadable(pod) if pod.node.is_some() => return Some(pod.to_string()),
            _ => {}
        }
    }
    let is_unseen = |pod: &Pod| view.cluster.pods().get(&pod.key).is_none_or(|known| known.node != pod.node);
    if let Some(pod) =
        pods.iter().find(|pod| pod.is_reschedulable() && (reason == DisruptionReason::Empty || is_unseen(pod)))
    {
        return Some(format!("pod {} has arrived", pod.key));
    }
    let node = view.cluster.nodes().get(node)?;
    let claim = view.cluster.claim_of(node)?;
    if reason == DisruptionReason::Unhealthy {
        return view
            .own_repair_blocker(claim)
            .or_else(|| (!view.is_unhealthy(node)).then(|| "it has recovered".into()));
    }
    if view.is_kept_by_halt(claim) {
        return Some(ROLLOUT_HALTED.into());
    }
    let blocker = view
        .protection(claim, node, &pods, reason)
        .or_else(|| view.doubt_about(claim))
        .or_else(|| view.local_volume(node, &pods))?;
    Some(blocker.to_string())
}

fn delete_claims(removal: &Removal, view: View, out: &mut Outbox) {
    let reason = removal.reason.as_str();
    for claim in existing(&removal.claims, view.cluster).filter(|claim| !claim.metadata.is_deleting()) {
        let report = Report::debug("deleting disrupted nodeclaim").event("DisruptionTerminating");
        let report = view.about_claim_and_node(claim, report.detail(format!("Disrupting NodeClaim: {reason}")));
        let mut on_success = vec![report.into()];
        on_success.extend(view.count_disruption(claim, &reason.to_lowercase()));
        let fault = view.cluster.node_of(claim).and_then(|node| view.fault_of(claim, node));
        let fault = fault.filter(|_| removal.reason == DisruptionReason::Unhealthy);
        on_success.extend(fault.map(|fault| count_unhealthy(claim, &fault.condition)));
        out.delete(Kind::NodeClaim, &claim.metadata, on_success);
    }
    out.enqueue_after(seconds(1), Task::Disrupt);
}
