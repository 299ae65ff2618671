//! Which nodes may be disrupted, for what reason, and what protects the others.

use std::hash::BuildHasher;
use std::sync::Arc;

use joiner_api::{ConsolidationPolicy, DisruptionReason, NodeClaim, NodePool, Time, keys, parse_duration};
use joiner_model::{Key, Node, Pod};
use rustc_hash::FxBuildHasher;

use super::Blocker;
use crate::agenda::minutes;
use crate::claims::MIN_WORKING_LIFE;
use crate::options::PoolOptions;
use crate::termination::is_evicted_by_drain;
use crate::{Engine, Report};

pub struct Eligible {
    pub claim: Arc<NodeClaim>,
    pub node: Arc<Node>,
    pub reason: DisruptionReason,
    /// Those that would need another place.
    pub pods: Vec<Arc<Pod>>,
    /// When it became outdated.
    pub since: Time,
}

/// The same for all pods of one workload.
pub fn workload(pod: &Pod) -> u64 {
    FxBuildHasher.hash_one(&pod.spec)
}

/// What evicting a node's pods costs, in plain pods.
pub fn disruption_cost<'a>(pods: impl Iterator<Item = &'a Arc<Pod>>) -> f64 {
    let cost = |pod: &Arc<Pod>| {
        (1.0 + f64::from(pod.deletion_cost) / f64::from(1 << 27) + f64::from(pod.spec.priority) / f64::from(1 << 25))
            .clamp(0.0, 10.0)
    };
    1.0 + pods.filter(|pod| pod.is_reschedulable()).map(cost).sum::<f64>()
}

impl Engine {
    /// When a node that is to be replaced ahead of its expiry falls due. Its name picks the moment, so that nodes which
    /// were launched together do not go together.
    fn retirement(claim: &NodeClaim, options: &PoolOptions) -> Option<Time> {
        let lifetime = parse_duration(claim.spec.expire_after.as_deref()?)?;
        let share = 0.5 + (FxBuildHasher.hash_one(&claim.metadata.name) % 1000) as f64 / 2000.0;
        let due = claim.metadata.created() + lifetime - options.expire_ahead?.min(lifetime / 2).mul_f64(share);
        Some(due.max(claim.status.conditions.true_since("Initialized")? + MIN_WORKING_LIFE))
    }

    /// `None` if there is no reason to disrupt the node, or something protects it; an Event then says what.
    pub(super) fn eligible(
        &mut self,
        claim: &Arc<NodeClaim>,
        pool: &NodePool,
        options: &PoolOptions,
    ) -> Option<Eligible> {
        let verdict = self.assess(claim, pool, options, true);
        if verdict.as_ref().is_err_and(|blocker| !blocker.is_noteworthy()) {
            return None;
        }
        let annotated = self.cluster.pods_on(&claim.status.node_name).filter(|pod| pod.do_not_disrupt.is_some());
        for pod in annotated.filter(|pod| pod.is_active()).cloned().collect::<Vec<_>>() {
            garbled_protection(&pod).into_iter().for_each(|value| self.report_invalid_protection(&pod, value));
            self.report_timed_protection(&pod);
        }
        if let Err(blocker) = &verdict {
            let report = Report::debug("disruption is blocked").event("DisruptionBlocked").detail(blocker);
            self.remind(self.about_node_of(claim, report));
        }
        verdict.ok()
    }

    /// Without `heeds_timer`, as if `consolidateAfter` had passed.
    pub(super) fn assess(
        &self,
        claim: &Arc<NodeClaim>,
        pool: &NodePool,
        options: &PoolOptions,
        heeds_timer: bool,
    ) -> Result<Eligible, Blocker> {
        let has_started = self.is_open(claim) || self.is_given_up(claim);
        let node = self.cluster.node_of(claim).filter(|_| has_started).ok_or(Blocker::Starting)?.clone();
        let key = Key::from(&claim.metadata);
        let is_awaited = self.provisioning.promises.pods_of(&key).next().is_some()
            || self.provisioning.expecting.get(&(&node.metadata).into()).is_some_and(|until| self.now < *until)
            || self.disruption.awaits(&key);
        let outdated = claim
            .status
            .conditions
            .true_since("Drifted")
            .or(Self::retirement(claim, options).filter(|due| *due <= self.now));
        match self.quiet_from(claim) {
            _ if self.is_leaving(&node) => return Err(Blocker::Leaving),
            _ if is_awaited => return Err(Blocker::Awaited),
            _ if self.is_shifted(claim) => return Err(Blocker::ZonalShift),
            _ if outdated.is_some() => {}
            None if pool.spec.replicas.is_some() => return Err(Blocker::StaticPool),
            None => return Err(Blocker::NeverConsolidated),
            Some(until) if heeds_timer && self.now < until => return Err(Blocker::NotQuiet { until }),
            Some(_) => {}
        }
        let all: Vec<Arc<Pod>> = self.cluster.pods_on(&node.metadata.name).cloned().collect();
        let mut pods: Vec<Arc<Pod>> = all.iter().filter(|pod| pod.is_reschedulable()).cloned().collect();
        pods.extend(self.units_on(claim).cloned());
        let reason = match (outdated, pods.first()) {
            (Some(_), _) => DisruptionReason::Drifted,
            (None, None) => DisruptionReason::Empty,
            (None, Some(pod)) if pool.spec.disruption.consolidation_policy == ConsolidationPolicy::WhenEmpty => {
                let key = pod.key.clone();
                return Err(if pod.is_buffer_unit() {
                    Blocker::HoldsBuffer { unit: key }
                } else {
                    Blocker::NotEmpty { pod: key }
                });
            }
            (None, Some(_)) => DisruptionReason::Underutilized,
        };
        let churn = (reason == DisruptionReason::Underutilized).then(|| self.churn(&pods, options)).flatten();
        let backoff = self
            .disruption
            .backoffs
            .of_claim(&key, self.now)
            .filter(|_| !pods.is_empty() || pool.spec.replicas.is_some());
        if let Some(blocker) = self
            .doubt_about(claim)
            .or(backoff.map(|until| Blocker::ReplacementFailed { until }))
            .or(churn)
            .or_else(|| self.protection(claim, &node, &all, reason))
            .or_else(|| self.exhausted_budget(claim, &all, reason))
        {
            return Err(blocker);
        }
        pods.retain(|pod| pod.is_buffer_unit() || self.will_move(pod));
        Ok(Eligible { claim: claim.clone(), node, reason, pods, since: outdated.unwrap_or_default() })
    }

    /// Whether a node that never initialized may be replaced now. The pods that it failed get a new node first, which
    /// may have room for those that run on it, and shows whether the fault is this node's alone.
    fn is_given_up(&self, claim: &NodeClaim) -> bool {
        let Some(marked) = claim.status.conditions.true_since("Drifted").filter(|_| self.is_overdue(claim)) else {
            return false;
        };
        let siblings = || self.cluster.claims_in(claim.pool());
        let has_successor = siblings().any(|other| other.status.conditions.true_since("Initialized") >= Some(marked));
        let is_starting = |other: &Arc<NodeClaim>| !other.is_initialized() && !self.is_overdue(other);
        has_successor || self.now >= marked + minutes(1) / 2 && !siblings().any(is_starting)
    }

    /// A workload that consolidation has troubled enough.
    fn churn(&self, pods: &[Arc<Pod>], options: &PoolOptions) -> Option<Blocker> {
        let (state, times) = (&self.disruption, options.moves_per_hour);
        let recent = || state.history.iter().filter(|past| self.now < past.at + minutes(60));
        pods.iter().find_map(|pod| {
            if times < usize::MAX && recent().filter(|past| past.workloads.contains(&workload(pod))).count() >= times {
                return Some(Blocker::MovedTooOften { pod: pod.key.clone(), times });
            }
            let misses = Some(&state.stranded).filter(|all| !all.is_empty())?.get(&workload(pod))?.0;
            (misses >= 2).then(|| Blocker::KeepsMissing { pod: pod.key.clone() })
        })
    }

    /// A `do-not-disrupt` that keeps the node: of several, the one that lasts longest.
    pub(crate) fn protection(
        &self,
        claim: &NodeClaim,
        node: &Node,
        pods: &[Arc<Pod>],
        reason: DisruptionReason,
    ) -> Option<Blocker> {
        if node.metadata.annotation(keys::DO_NOT_DISRUPT) == Some("true") {
            return Some(Blocker::NodeProtected);
        }
        let end = |pod: &Pod| garbled_protection(pod).map(|_| Time::NEVER).or(pod.protected_until().ok().flatten());
        let active = pods.iter().filter(|pod| pod.is_active() && !has_deadline(claim, reason));
        let (until, pod) = active.filter_map(|pod| Some((end(pod)?, &pod.key))).max()?;
        (self.now < until).then(|| Blocker::PodProtected { pod: pod.clone(), until })
    }

    pub(crate) fn exhausted_budget(
        &self,
        claim: &NodeClaim,
        pods: &[Arc<Pod>],
        reason: DisruptionReason,
    ) -> Option<Blocker> {
        let mut evicted =
            pods.iter().filter(|pod| pod.is_active() && is_evicted_by_drain(pod) && !has_deadline(claim, reason));
        evicted.find_map(|pod| {
            let mut budgets = self.cluster.supporting.budgets_of(pod);
            let ((name, budget), key) = (budgets.next()?, pod.key.clone());
            match budgets.next() {
                Some((other, _)) => {
                    Some(Blocker::TwoDisruptionBudgets { pod: key, names: [name.clone(), other.clone()] })
                }
                None if budget.allowed > 0 || budget.evicts_unready && pod.unready => None,
                None => {
                    Some(Blocker::DisruptionBudget { pod: key, name: name.clone(), is_for_good: budget.never_allows })
                }
            }
        })
    }

    pub(super) fn why_no_move(&self, candidate: &joiner_solver::Candidate) -> Blocker {
        match candidate.is_outdated {
            true => Blocker::NoRoom,
            false => Blocker::NoSaving { is_held_to_spot: candidate.footprint.is_spot && !self.settings.spot_to_spot },
        }
    }
}

/// A `do-not-disrupt` value that cannot be understood.
fn garbled_protection(pod: &Pod) -> Option<&str> {
    pod.protected_until().err().filter(|value| *value != "false")
}

/// A claim with a `terminationGracePeriod` is replaced for drift whatever its pods say.
fn has_deadline(claim: &NodeClaim, reason: DisruptionReason) -> bool {
    reason == DisruptionReason::Drifted && claim.spec.termination_grace_period.is_some()
}
