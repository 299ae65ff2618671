//! Disruption budgets, as Karpenter defines them.
//!
//! A budget applies when a command begins, but it is the deletions that do harm. So each deletion is judged by how the
//! pool stood when the latest of the nodes that are going was marked.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::tz::TimeZone;
use joiner_api::{Budget, DisruptionReason, NodeClaim, NodePool, Time, keys, parse_duration};
use joiner_engine::{names, parse_schedule};
use joiner_model::{Node, Object};

use super::ledger::Ledger;
use super::{Invariant, Violation};
use crate::controller::ControllerId;
use crate::store::Change;
use crate::world::World;

const REASONS: [(&str, DisruptionReason); 4] = [
    ("Underutilized", DisruptionReason::Underutilized),
    ("Empty", DisruptionReason::Empty),
    ("Drifted", DisruptionReason::Drifted),
    ("Unhealthy", DisruptionReason::Unhealthy),
];
/// A node that is still not initialized this long after it registered counts in its pool's size.
const INITIALIZATION_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// Returns `None` if the schedule cannot be understood.
fn is_active(pool: &NodePool, budget: &Budget, now: Time) -> Option<bool> {
    let Some(schedule) = &budget.schedule else { return Some(true) };
    let zone = TimeZone::get(pool.metadata.annotation(names::TIME_ZONE).unwrap_or("UTC")).ok()?;
    let moment = jiff::ZonedDateTime::new(Time(now.0 - now.0 % 1000).timestamp(), zone);
    let cron = parse_schedule(schedule).ok()?;
    let opened = Time(cron.find_previous_occurrence(&moment, true).ok()?.timestamp().as_millisecond());
    Some(now < opened + parse_duration(budget.duration.as_deref()?)?)
}

/// How many nodes of a pool of this size may be out of use. A budget that cannot be understood allows none.
pub fn allowance(pool: &NodePool, reason: DisruptionReason, size: usize, now: Time) -> usize {
    let mut allowed = usize::MAX;
    for budget in &pool.spec.disruption.budgets {
        let nodes = match budget.nodes.strip_suffix('%') {
            Some(percent) => percent.parse::<usize>().map(|percent| (percent * size).div_ceil(100)),
            None => budget.nodes.parse(),
        };
        let (Ok(nodes), Some(is_active)) = (nodes, is_active(pool, budget, now)) else { return 0 };
        if is_active && budget.reasons.as_ref().is_none_or(|reasons| reasons.contains(&reason)) {
            allowed = allowed.min(nodes);
        }
    }
    allowed
}

fn is_in_pool_size(world: &World, claim: &NodeClaim) -> bool {
    let conditions = &claim.status.conditions;
    let skew = world.scenario.faults.clock_skew;
    let is_overdue =
        conditions.true_since("Registered").is_some_and(|at| at + INITIALIZATION_TIMEOUT <= world.store.now + skew);
    (claim.is_initialized() || is_overdue)
        && !conditions.is_true("InstanceTerminating")
        && world.node_of(claim).is_some()
}

/// Whether the other nodes of this node's pool that are deleting, rebooting or not Ready use up its budgets. Other checks
/// say whether they are right to take so long.
pub fn do_others_use_up_budget(world: &World, ledger: &Ledger, node: &Node, reason: DisruptionReason) -> bool {
    let pool = node.metadata.label(keys::POOL).unwrap_or_default();
    let nodes = || world.store.nodes().filter(|node| node.metadata.label(keys::POOL) == Some(pool));
    let pool = ledger.configs.current().pool(pool);
    let allowed = pool.map_or(0, |pool| allowance(pool, reason, nodes().count(), world.store.now));
    let is_out_of_use = |other: &&Arc<Node>| {
        let has_worked = other.metadata.label(keys::INITIALIZED).is_some();
        let is_down = has_worked && !other.ready || other.taints.contains(&names::rebooting_taint());
        other.metadata.name != node.metadata.name && (other.metadata.is_deleting() || is_down)
    };
    nodes().filter(is_out_of_use).count() >= allowed.max(1)
}

/// How a pool stood at one moment, with each doubt about what a controller knew settled in its favour.
#[derive(Clone)]
struct BudgetStatus {
    at: Time,
    horizon: Time,
    /// In the order of `REASONS`.
    allowances: [usize; 4],
    /// The claims whose nodes had been deleting or not Ready since before the horizon.
    out_of_use: BTreeSet<String>,
}

/// The last request to give a node the disruption taint.
struct Mark {
    /// Who sent it. `None` once the removal of the taint has been asked for.
    controller: Option<ControllerId>,
    budget_status: BudgetStatus,
}

/// A claim that a controller has deleted by choice.
struct Departure {
    controller: ControllerId,
    /// An index into `REASONS`, if the claim showed its reason.
    reason: Option<usize>,
    when_marked: BudgetStatus,
    /// Its command took over a taint that was there already, so it is not known when the command began.
    has_inherited_mark: bool,
}

impl Departure {
    fn allows(&self, budget_status: &BudgetStatus, going: &BTreeSet<String>) -> bool {
        let any_reason = budget_status.allowances.into_iter().max().unwrap_or(0);
        going.union(&budget_status.out_of_use).count()
            <= self.reason.map_or(any_reason, |index| budget_status.allowances[index])
    }
}

#[derive(Default)]
pub struct Budgets {
    /// Each node's last mark, by the node's name.
    marks: BTreeMap<String, Mark>,
    /// By the node's name, the horizon of each controller's first request for the taint. Another leader may keep
    /// removing it.
    first_marks: BTreeMap<String, BTreeMap<ControllerId, Time>>,
    /// Each claim's departure, by the claim's name.
    departures: BTreeMap<String, Departure>,
    /// By the name of a node or a claim: since when it has been deleting or not Ready.
    unusable_since: BTreeMap<String, Time>,
    /// By claim: its pool, and when it was last seen to be part of that pool's size.
    members: BTreeMap<String, (String, Time)>,
}

impl Budgets {
    pub fn note_change(&mut self, world: &World, change: &Change) {
        let name = change.key.name();
        let is_unusable = match (&change.old, &change.new) {
            (_, Some(Object::Node(node))) => !node.ready || node.metadata.is_deleting(),
            (_, Some(Object::Claim(claim))) => claim.metadata.is_deleting(),
            (Some(Object::Node(_) | Object::Claim(_)), _) => false,
            _ => return,
        };
        if is_unusable {
            self.unusable_since.entry(name.into()).or_insert(world.store.now);
        } else {
            self.unusable_since.remove(name);
        }
        if let Some(Object::Claim(old)) = &change.old
            && old.is_initialized()
            && !old.status.conditions.is_true("InstanceTerminating")
        {
            self.members.insert(name.into(), (old.pool().into(), world.store.now));
        }
        if change.new.is_none() {
            self.marks.remove(name);
            self.first_marks.remove(name);
            self.departures.remove(name);
        }
    }

    fn budget_status(&self, world: &World, ledger: &Ledger, pool: &str) -> BudgetStatus {
        let now = world.store.now;
        let horizon = world.horizon();
        let lately = self.members.iter().filter(|(_, (own, last))| own == pool && *last >= horizon);
        let mut members: BTreeSet<&String> = lately.map(|(name, _)| name).collect();
        let mut out_of_use = BTreeSet::new();
        for claim in world.store.claims().filter(|claim| claim.pool() == pool && is_in_pool_size(world, claim)) {
            members.insert(&claim.metadata.name);
            let is_known = |name: &String| self.unusable_since.get(name).is_some_and(|since| *since < horizon);
            if claim.is_initialized() && (is_known(&claim.metadata.name) || is_known(&claim.status.node_name)) {
                out_of_use.insert(claim.metadata.name.clone());
            }
        }
        let skew = world.scenario.faults.clock_skew;
        let mut allowances = [0; 4];
        for pool in ledger.configs.since(horizon).iter().filter_map(|config| config.pool(pool)) {
            for (allowed, (_, reason)) in allowances.iter_mut().zip(REASONS) {
                for moment in [horizon - skew, now, now + skew] {
                    *allowed = allowance(pool, reason, members.len(), moment).max(*allowed);
                }
            }
        }
        BudgetStatus { at: now, horizon, allowances, out_of_use }
    }

    pub fn note_mark(&mut self, world: &World, ledger: &Ledger, controller: ControllerId, node: &Node) {
        let budget_status = self.budget_status(world, ledger, node.metadata.label(keys::POOL).unwrap_or_default());
        let first_marks = self.first_marks.entry(node.metadata.name.clone()).or_default();
        first_marks.entry(controller).or_insert(budget_status.horizon);
        self.marks.insert(node.metadata.name.clone(), Mark { controller: Some(controller), budget_status });
    }

    pub fn note_unmark(&mut self, node: &str, controller: ControllerId) {
        if let Some(first_marks) = self.first_marks.get_mut(node) {
            first_marks.remove(&controller);
        }
        if let Some(mark) = self.marks.get_mut(node) {
            mark.controller = None;
        }
    }

    /// The horizon of the command that is removing the node.
    pub fn horizon_of_mark(&self, node: &str, controller: ControllerId) -> Option<Time> {
        let own = self.first_marks.get(node).and_then(|first_marks| first_marks.get(&controller));
        own.copied().or_else(|| self.marks.get(node).map(|mark| mark.budget_status.horizon))
    }

    pub fn has_departed(&self, claim: &NodeClaim) -> bool {
        self.departures.contains_key(&claim.metadata.name)
    }

    /// Two leaders cannot know of each other's commands, so another's nodes count only once they are deleting.
    pub fn check_deletion(
        &mut self,
        world: &World,
        ledger: &Ledger,
        controller: ControllerId,
        claim: &NodeClaim,
    ) -> Option<Violation> {
        let current = self.budget_status(world, ledger, claim.pool());
        let shown = claim.status.conditions.get("DisruptionReason").map(|condition| condition.reason.as_str());
        let mark = self.marks.get(&claim.status.node_name);
        let departure = Departure {
            controller,
            reason: REASONS.iter().position(|(name, _)| Some(*name) == shown),
            when_marked: mark.map_or(&current, |mark| &mark.budget_status).clone(),
            has_inherited_mark: mark.is_none_or(|mark| mark.controller != Some(controller)),
        };
        self.departures.insert(claim.metadata.name.clone(), departure);

        let is_going = |other: &NodeClaim| {
            other.pool() == claim.pool()
                && is_in_pool_size(world, other)
                && self.departures.get(&other.metadata.name).is_some_and(|each| each.controller == controller)
        };
        let going: BTreeSet<String> =
            world.store.claims().filter(|other| is_going(other)).map(|other| other.metadata.name.clone()).collect();
        let departures = || going.iter().map(|name| &self.departures[name]);
        // Of the marks that were asked for at about the same time, any may have been decided last.
        let latest = departures().map(|each| &each.when_marked).max_by_key(|budget_status| budget_status.at)?;
        let mut last_decided = departures().filter(|each| each.when_marked.at >= latest.horizon);
        if last_decided.any(|each| each.allows(&each.when_marked, &going))
            || departures().any(|each| each.has_inherited_mark && each.allows(&current, &going))
        {
            return None;
        }
        let out_of_use: Vec<&String> = going.union(&latest.out_of_use).collect();
        let detail =
            format!("{} is disrupted, and NodePool {} may not spare {out_of_use:?}", claim.metadata.name, claim.pool());
        Some(world.violation(Invariant::Budget, detail))
    }
}
