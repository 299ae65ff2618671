//! Gathers what `steps` needs to know of a pool, and remembers what the cluster does not show.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{DisruptionReason, NodeClaim, NodePool, Time};

use super::health::{Comparison, Troubles, compare};
use super::steps::{Facts, Halt};
use crate::objects::rollout_record::{MAX_ENTRIES, Phase, Rollout, RolloutRecord};
use crate::options::rollout::RolloutOptions;
use crate::time::minutes;
use crate::view::View;
use crate::view::rollouts::RolloutNodes;

/// A drain may wait for ever, and holds up the rollout only for this long.
const DRAIN_PATIENCE: Duration = minutes(30);

/// A pool with staged rollouts, as it is now.
pub struct StagedPool<'a> {
    pub pool: &'a NodePool,
    pub options: RolloutOptions,
    pub nodes: RolloutNodes<'a>,
    pub view: View<'a>,
}

#[derive(Default)]
pub struct Memory {
    troubles: Troubles,
    /// The present revision, and when it was first seen.
    revision: (String, Time),
    last_progress: Time,
    /// The old claims that the present stage has counted, and how many of them it must leave.
    stage: Option<(BTreeSet<String>, usize)>,
}

impl Memory {
    /// Starts the count of a stage's old claims anew.
    pub fn begin_stage(&mut self, nodes: &RolloutNodes) {
        self.stage = Some((nodes.undeleted_old().map(|claim| claim.metadata.name.clone()).collect(), 0));
    }

    /// A claim may turn out to be old after its stage has begun. That must not make the stage any larger.
    pub fn leave_late_nodes(&mut self, nodes: &RolloutNodes, options: &RolloutOptions, record: &mut RolloutRecord) {
        if self.stage.is_none() {
            // The last process may have died before it stored that a claim was late.
            let began = record.rollout.as_ref().map_or(Time::NEVER, |rollout| rollout.since);
            let in_time = nodes.old.iter().filter(|claim| claim.status.conditions.true_since("Launched") < Some(began));
            self.stage = Some((in_time.map(|claim| claim.metadata.name.clone()).collect(), 0));
        }
        if let Some(Rollout { phase: Phase::Replacing { leaves }, wave, pool_size, .. }) = &mut record.rollout
            && let Some((counted, to_leave)) = &mut self.stage
        {
            let before = counted.len();
            counted.extend(nodes.old.iter().map(|claim| claim.metadata.name.clone()));
            *to_leave = (*leaves).max(*to_leave) + counted.len() - before;
            // Whatever a restart has lost, no more nodes are left to go than a whole stage has.
            *to_leave = nodes.old.len().saturating_sub(options.size_of(*wave, *pool_size)).max(*to_leave);
            *leaves = *to_leave;
        }
    }

    pub fn observe(&mut self, staged: &StagedPool, record: &RolloutRecord, revision: String) -> Facts {
        let StagedPool { pool, options, nodes, view } = staged;
        if self.revision.0 != revision {
            self.revision = (revision.clone(), view.now);
            self.last_progress = view.now;
        }
        let is_recent =
            |claim: &&Arc<NodeClaim>| claim.metadata.deletion_timestamp.is_none_or(|at| view.now < at + DRAIN_PATIENCE);
        let is_replacing = nodes.leaving.iter().any(is_recent);
        if is_replacing || view.is_paused() || view.budget_status(pool).allowance(DisruptionReason::Drifted) == 0 {
            self.last_progress = view.now;
        }
        let images =
            view.usable_class(&pool.class_ref().name).ok().and_then(|class| class.resolved.image_choice.as_ref());
        let facts = Facts {
            revision,
            are_images_recorded: record.last_good.as_ref().is_some_and(|good| good.images.as_ref() == images),
            revision_since: self.revision.1,
            verdict_time: options.bake + options.ready_timeout,
            is_resumed: record.is_resumed(pool),
            old: nodes.old.len(),
            is_replacing,
            last_progress: self.last_progress,
            has_current_node: !nodes.is_in_doubt && nodes.current.iter().any(|claim| claim.is_initialized()),
            ..Facts::default()
        };
        match &record.rollout {
            Some(rollout) => self.observe_rollout(staged, rollout, facts),
            None => {
                self.troubles = Troubles::default();
                facts
            }
        }
    }

    fn observe_rollout(&mut self, staged: &StagedPool, rollout: &Rollout, facts: Facts) -> Facts {
        let StagedPool { pool, options, nodes, view } = staged;
        let is_suspect = |claim: &&Arc<NodeClaim>| rollout.suspects.contains(&claim.metadata.name);
        let has_workload = |claim: &&Arc<NodeClaim>| view.cluster.has_workload_on(&claim.status.node_name);
        let new = view.new_nodes(pool, nodes, rollout);
        // A node from just before the rollout may be of its revision too, and take the canary's pods.
        let watched = if new.is_empty() { &nodes.current } else { &new };
        let judged = with_late_starters(watched, nodes, self.revision.1);
        let failing = self.troubles.observe(&judged, *view);
        let comparisons = compare(failing, rollout, &judged, &nodes.sound_old_in(rollout), *view);
        // If the canary is lost, its successor gets a whole bake.
        let working = watched.iter().filter(|claim| !view.is_overdue(claim));
        let first_start =
            working.map(|claim| claim.status.conditions.true_since("Initialized").unwrap_or(view.now)).min();
        let bake_end = rollout.since.max(first_start.unwrap_or_default()) + options.bake;
        let is_starting = |claim: &&Arc<NodeClaim>| {
            !claim.is_initialized() && !view.is_overdue(claim) && claim.metadata.created() <= bake_end
        };
        // A new process has not seen since when a pod has been failing.
        let verdicts_due_from = bake_end.max(self.revision.1);
        let old_in_zone = |zone: &String| nodes.old_by_zone().get(zone.as_str()).copied().unwrap_or(0);
        Facts {
            old_in_zone: rollout.zone.as_ref().map_or(nodes.old.len(), old_in_zone),
            zones_left: if options.is_by_zone { nodes.old_by_zone().len() as u32 } else { 1 },
            has_new_node: !watched.is_empty(),
            may_regain_new_node: nodes.is_removing_current,
            is_put_to_the_test: new.iter().any(has_workload) || !nodes.old.iter().any(has_workload),
            awaits_verdict: view.watches.first_broken().is_some()
                || new.iter().any(is_starting)
                || comparisons.iter().any(|each| each.counts_against_nodes(verdicts_due_from + super::REVIEW_PERIOD)),
            halt: failed_starts(staged, rollout, &new).or_else(|| failed_workloads(&comparisons, staged)),
            bake_end,
            is_fault_untouched: nodes.current.iter().any(is_suspect)
                || !nodes.old.iter().any(is_suspect) && rollout.boot == view.boot_digest_of(pool),
            ..facts
        }
    }
}

/// Adds the nodes of the present revision that were still starting when it was first seen. They may have taken the canary's
/// pods, which must count even once there are newer nodes.
fn with_late_starters<'a>(
    watched: &[&'a Arc<NodeClaim>],
    nodes: &RolloutNodes<'a>,
    revision_since: Time,
) -> Vec<&'a Arc<NodeClaim>> {
    let names: BTreeSet<&str> = watched.iter().map(|claim| claim.metadata.name.as_str()).collect();
    let is_late_starter = |claim: &&&Arc<NodeClaim>| {
        claim.status.conditions.true_since("Initialized").is_some_and(|at| at >= revision_since)
            && !names.contains(claim.metadata.name.as_str())
    };
    watched.iter().chain(nodes.current.iter().filter(is_late_starter)).copied().collect()
}

/// One machine may be faulty, so once some new node works it takes two failures.
fn failed_starts(staged: &StagedPool, rollout: &Rollout, new: &[&Arc<NodeClaim>]) -> Option<Halt> {
    let failures = staged.view.in_flight.rollouts.get(&staged.pool.metadata.name)?.failed_starts_since(rollout.since);
    let enough = if new.iter().any(|claim| claim.is_initialized()) { 2 } else { 1 };
    let unusable = new.iter().filter(|claim| staged.view.is_overdue(claim));
    (failures.len() >= enough).then(|| Halt {
        reason: "NodesFailedToStart",
        message: failures[0].into(),
        suspects: unusable.map(|claim| claim.metadata.name.clone()).take(MAX_ENTRIES).collect(),
    })
}

fn failed_workloads(comparisons: &[Comparison], staged: &StagedPool) -> Option<Halt> {
    let overdue_since = staged.view.now - staged.options.ready_timeout;
    let failed: Vec<&Comparison> = comparisons.iter().filter(|each| each.counts_against_nodes(overdue_since)).collect();
    // A DaemonSet that fails is often why the other pods do.
    let mut message = failed.iter().min_by_key(|each| !each.is_of_daemon_set())?.describe();
    if failed.len() > 1 {
        message += &format!(", and {} more workload(s) fail likewise", failed.len() - 1);
    }
    let suspects = failed.iter().flat_map(|each| each.claims()).take(MAX_ENTRIES).collect();
    Some(Halt { reason: "WorkloadsNotReady", message, suspects })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options::rollout::NodeCount;

    fn launched_at(name: &str, minute: u64) -> Arc<NodeClaim> {
        let mut claim = NodeClaim::default();
        claim.metadata.name = name.into();
        claim.status.conditions.set_true(&claim.metadata, Time(0) + minutes(minute), "Launched");
        Arc::new(claim)
    }

    fn options_with_canary(nodes: usize) -> RolloutOptions {
        RolloutOptions { canary: NodeCount::Nodes(nodes), ..RolloutOptions::DEFAULT }
    }

    #[test]
    fn a_claim_that_is_launched_late_widens_no_stage_after_a_restart() {
        let claims = [launched_at("first", 1), launched_at("second", 2), launched_at("late", 11)];
        let nodes = RolloutNodes { old: claims.iter().collect(), ..RolloutNodes::default() };
        let stage =
            Rollout { phase: Phase::Replacing { leaves: 1 }, since: Time(0) + minutes(10), ..Rollout::default() };
        let mut record = RolloutRecord::new(&NodePool::default());
        record.rollout = Some(stage);
        Memory::default().leave_late_nodes(&nodes, &options_with_canary(2), &mut record);
        assert_eq!(record.rollout.unwrap().phase, Phase::Replacing { leaves: 2 });
    }
}
