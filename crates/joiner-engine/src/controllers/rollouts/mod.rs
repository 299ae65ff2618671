//! Replaces a pool's drifted nodes in stages, if it asks for that, and halts when the new nodes do not work.
//!
//! This controller removes no node. It gives disruption a *permit* for so many old nodes, and disruption picks them
//! within the budgets. A permit widens only once the step is stored in the pool's record, and a halt counts at once.
//!
//! `facts` and `health` look at the pool, `steps` decides, `records` makes the next record, and `reports` tells users.

mod facts;
mod health;
mod records;
mod reports;
mod steps;

use std::collections::BTreeMap;
use std::time::Duration;

use joiner_api::NodePool;
use joiner_model::{Key, Kind};

use self::facts::{Memory, StagedPool};
use self::steps::{Halt, Step};
use crate::names;
use crate::objects::rollout_record::{MAX_ENTRIES, RolloutRecord};
use crate::options::pool::PoolOptions;
use crate::options::rollout::RolloutOptions;
use crate::outbox::Outbox;
use crate::outbox::queue::Task;
use crate::report::Report;
use crate::state::State;
use crate::state::in_flight::rollouts::Permit;
use crate::time::{minutes, seconds};
use crate::view::View;

/// Nothing wakes a pool when its pods change, so they are looked at this often during a rollout.
const REVIEW_PERIOD: Duration = seconds(10);
const IDLE_PERIOD: Duration = minutes(1);

#[derive(Default)]
pub struct RolloutController {
    memories: BTreeMap<Key, Memory>,
}

/// What one look at a pool has found.
struct Review {
    permit: Permit,
    stored: RolloutRecord,
    next: RolloutRecord,
    step: Step,
}

impl RolloutController {
    pub fn reconcile(&mut self, key: &Key, state: &mut State, out: &mut Outbox) {
        let Some(pool) = state.cluster.pools().get(key).cloned() else { return self.forget(key, state, out) };
        let options = PoolOptions::of(&pool);
        let Some(stages) = options.rollout else {
            // A mistyped annotation must not end a halt.
            if options.errors.is_empty() {
                self.forget(key, state, out);
                clear_record(&pool, out);
            }
            return;
        };
        let Review { permit, stored, next, step } = self.review(&pool, stages, state.view());
        let known = state.in_flight.rollouts.entry(key.name());
        known.retain_moved(|workload| {
            let is_stored = stored.rollout.as_ref().is_some_and(|rollout| rollout.moved.contains(workload));
            !is_stored && next.rollout.as_ref().is_some_and(|rollout| rollout.moved.contains(workload))
        });
        let before = known.set_permit(permit.clone());
        wake_for_permit(&before, &permit, state.view(), out);
        write(&staged_pool(&pool, stages, state.view()), &stored, &next, &step, out);
        out.enqueue_after(if next.rollout.is_some() { REVIEW_PERIOD } else { IDLE_PERIOD }, Task::Pool(key.clone()));
    }

    fn review(&mut self, pool: &NodePool, stages: RolloutOptions, view: View) -> Review {
        let staged = staged_pool(pool, stages, view);
        let revision = view.revision_of(pool);
        let stored = match RolloutRecord::of(pool) {
            Ok(record) => record,
            Err(error) => return halt_for_unreadable(&staged, revision.as_deref(), &error),
        };
        let mut next = stored.clone();
        if let (Some(rollout), Some(known)) = (&mut next.rollout, view.in_flight.rollouts.get(&pool.metadata.name)) {
            let room = MAX_ENTRIES.saturating_sub(rollout.moved.len());
            let unstored: Vec<_> = known.moved().difference(&rollout.moved).take(room).cloned().collect();
            rollout.moved.extend(unstored);
        }
        let memory = self.memories.entry((&pool.metadata).into()).or_default();
        memory.leave_late_nodes(&staged.nodes, &stages, &mut next);
        let before_step = next.clone();
        let mut step = Step::Stay;
        if let Some(revision) = &revision {
            step = memory.observe(&staged, &next, revision.clone()).next(&next, view.now);
            next = staged.record_after(&step, &next, revision);
        }
        if matches!(step, Step::Begin | Step::RepeatCanary | Step::NextWave) {
            memory.begin_stage(&staged.nodes);
        }
        let in_force = if matches!(step, Step::Halt(_)) { &next } else { &before_step };
        let rollout = in_force.rollout.as_ref();
        let rollout = rollout.filter(|rollout| rollout.is_halted() || Some(&rollout.revision) == revision.as_ref());
        Review { permit: staged.nodes.permit(in_force, rollout, &stages), stored, next, step }
    }

    fn forget(&mut self, key: &Key, state: &mut State, out: &mut Outbox) {
        self.memories.remove(key);
        if let Some(mut known) = state.in_flight.rollouts.remove(key.name()) {
            wake_for_permit(&known.set_permit(Permit::default()), &Permit::default(), state.view(), out);
        }
    }
}

fn staged_pool<'a>(pool: &'a NodePool, options: RolloutOptions, view: View<'a>) -> StagedPool<'a> {
    StagedPool { pool, options, nodes: view.rollout_nodes(pool), view }
}

/// A record that cannot be read may have held a halt, so one takes its place.
fn halt_for_unreadable(staged: &StagedPool, known_revision: Option<&str>, error: &str) -> Review {
    let revision = known_revision.unwrap_or_default();
    let stored = RolloutRecord::new(staged.pool);
    let message = format!("the annotation {} could not be read ({error})", names::ROLLOUT_STATE);
    let step = Step::Halt(Halt { reason: "StateUnreadable", message, suspects: [].into() });
    let next = staged.record_after(&step, &staged.record_after(&Step::Begin, &stored, revision), revision);
    let permit = staged.nodes.permit(&next, next.rollout.as_ref(), &staged.options);
    match known_revision {
        Some(_) => Review { permit, stored, next, step },
        // A halt that is stored for no revision would end once the class is resolved.
        None => Review { permit, stored: next.clone(), next, step: Step::Stay },
    }
}

fn wake_for_permit(before: &Permit, after: &Permit, view: View, out: &mut Outbox) {
    if before != after {
        out.next_round_at_once(view);
    }
    for name in before.suspects.symmetric_difference(&after.suspects) {
        out.enqueue_for_claim(&name.as_str().into(), view);
    }
}

/// Writes the record if it has changed, and otherwise the condition.
fn write(staged: &StagedPool, stored: &RolloutRecord, next: &RolloutRecord, step: &Step, out: &mut Outbox) {
    let pool = staged.pool;
    let mut changed = pool.clone();
    if next == stored {
        changed.status.conditions = staged.conditions_for(stored);
    } else {
        next.put_on(&mut changed.metadata);
    }
    let on_success = staged.report(step, next).into_iter().map(Report::into).collect();
    out.save(Kind::NodePool, (&pool.metadata, &pool.status), (&changed.metadata, &changed.status), on_success);
}

fn clear_record(pool: &NodePool, out: &mut Outbox) {
    let has_record = pool.metadata.annotation(names::ROLLOUT_STATE).is_some();
    if has_record || pool.status.conditions.get(names::ROLLOUT_PROGRESSING).is_some() {
        let mut cleared = pool.clone();
        cleared.metadata.annotations.remove(names::ROLLOUT_STATE);
        cleared.status.conditions.remove(names::ROLLOUT_PROGRESSING);
        out.save_pool(pool, &cleared);
    }
}
