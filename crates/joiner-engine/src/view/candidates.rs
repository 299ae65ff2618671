//! Says which nodes may be disrupted, for what reason, and what protects the others. `controllers::disruption` and
//! `verdicts` both ask it.

use std::hash::BuildHasher;
use std::sync::Arc;

use joiner_api::{ConsolidationPolicy, DisruptionReason, NodeClaim, NodePool, Time, parse_duration};
use joiner_model::{EvictionVerdict, Key, Node, Pod};
use joiner_solver::Candidate;
use rustc_hash::FxBuildHasher;

use crate::blocker::Blocker;
use crate::objects::claims::MIN_WORKING_LIFE;
use crate::objects::nodes::has_do_not_disrupt;
use crate::objects::pods::{garbled_protection, is_evicted_by_drain};
use crate::options::pool::PoolOptions;
use crate::time::minutes;
use crate::view::View;

/// A node that nothing keeps from disruption, budgets aside.
pub struct Eligible {
    pub claim: Arc<NodeClaim>,
    pub node: Arc<Node>,
    pub reason: DisruptionReason,
    /// The pods and buffer units that would need another place.
    pub pods: Vec<Arc<Pod>>,
    /// When the node became outdated, if it is.
    pub since: Time,
}

impl Eligible {
    pub fn key(&self) -> Key {
        Key::from(&self.claim.metadata)
    }

    /// Whether it goes whatever its replacement costs.
    pub fn must_go(&self) -> bool {
        matches!(self.reason, DisruptionReason::Drifted | DisruptionReason::Unhealthy)
    }
}

/// Whether a node's `consolidateAfter` must have passed. The preview asks both ways, to tell a node that only waits from
/// one that is held.
#[derive(Clone, Copy, PartialEq)]
pub enum QuietPeriod {
    Required,
    Ignored,
}

/// When a node that is to be replaced ahead of its expiry falls due. Its name picks the moment, so that nodes which
/// were launched together do not go together.
fn retirement(claim: &NodeClaim, options: &PoolOptions) -> Option<Time> {
    let lifetime = parse_duration(claim.spec.expire_after.as_deref()?)?;
    let share = 0.5 + (FxBuildHasher.hash_one(&claim.metadata.name) % 1000) as f64 / 2000.0;
    let due = claim.metadata.created() + lifetime - options.expire_ahead?.min(lifetime / 2).mul_f64(share);
    Some(due.max(claim.status.conditions.true_since("Initialized")? + MIN_WORKING_LIFE))
}

/// A claim with a `terminationGracePeriod` is replaced for drift whatever its pods say.
fn has_deadline(claim: &NodeClaim, reason: DisruptionReason) -> bool {
    reason == DisruptionReason::Drifted && claim.spec.termination_grace_period.is_some()
}

impl View<'_> {
    /// When the claim's pods will have been still for its pool's `consolidateAfter`. It is `None` for never.
    ///
    /// Until then the node is not consolidated and not `Consolidatable`, and it also takes no pods from a consolidation.
    pub fn quiet_from(&self, claim: &NodeClaim) -> Option<Time> {
        let pool = self.cluster.pool_of(claim).filter(|pool| pool.spec.replicas.is_none())?;
        let initialized = claim.status.conditions.true_since("Initialized")?;
        let unstored = self.in_flight.candidates.last_pod_event(&claim.status.node_name);
        let last_change = claim.status.last_pod_event_time.max(unstored).unwrap_or(initialized);
        Some(last_change + pool.spec.disruption.quiet_period()?)
    }

    /// Whether the claim may be disrupted, and if not, the first thing that keeps it.
    pub fn assess(
        &self,
        claim: &Arc<NodeClaim>,
        pool: &NodePool,
        options: &PoolOptions,
        quiet_period: QuietPeriod,
    ) -> Result<Eligible, Blocker> {
        if let Some(request) = self.request_booked_on(claim) {
            return Err(Blocker::Booked { request });
        }
        let node = self.settled_node(claim)?;
        let drifted = claim.status.conditions.true_since("Drifted");
        let mut outdated = drifted.or(retirement(claim, options).filter(|due| *due <= self.now));
        match self.rollout_blocker(claim, options) {
            None => {}
            // Removing an empty node spreads no new image, so it need not wait for its wave.
            Some(_) if self.may_go_as_empty(claim) => outdated = None,
            Some(Blocker::RolloutWaits(_)) if quiet_period == QuietPeriod::Ignored => {}
            Some(blocker) => return Err(blocker),
        }
        if outdated.is_none() {
            match self.quiet_from(claim) {
                None if pool.spec.replicas.is_some() => return Err(Blocker::StaticPool),
                None => return Err(Blocker::NeverConsolidated),
                Some(until) if quiet_period == QuietPeriod::Required && self.now < until => {
                    return Err(Blocker::NotQuiet { until });
                }
                Some(_) => {}
            }
        }
        let all: Vec<Arc<Pod>> = self.cluster.pods_on(&node.metadata.name).cloned().collect();
        let mut pods: Vec<Arc<Pod>> = all.iter().filter(|pod| pod.is_reschedulable()).cloned().collect();
        pods.extend(self.units_on(claim).cloned());
        // Another command's pods need this room before a replacement could be ready. Only an outdated node with pods does
        // not wait for them, and its search leaves room for them elsewhere.
        let can_wait = pods.is_empty() || outdated.is_none();
        if can_wait && self.in_flight.removals.is_destination(&node.metadata.name) {
            return Err(Blocker::Awaited);
        }
        let reason = if outdated.is_some() { DisruptionReason::Drifted } else { consolidation_reason(pool, &pods)? };
        let needs_replacement = !pods.is_empty() || pool.spec.replicas.is_some();
        let backoff =
            self.in_flight.backoffs.of_claim(&(&claim.metadata).into(), self.now).filter(|_| needs_replacement);
        let blocker = self
            .doubt_about(claim)
            .or_else(|| self.unknown_in_class(claim).filter(|_| needs_replacement))
            .or_else(|| self.is_unwritable(claim).then_some(Blocker::Unwritable))
            .or(backoff.map(|until| Blocker::ReplacementFailed { until }))
            .or_else(|| self.churn(&pods, options, reason))
            .or_else(|| self.protection(claim, &node, &all, reason))
            .or_else(|| self.exhausted_budget(claim, &all, reason))
            .or_else(|| self.local_volume(&node, &pods));
        if let Some(blocker) = blocker {
            return Err(blocker);
        }
        pods.retain(|pod| pod.is_buffer_unit() || self.will_move(pod));
        Ok(Eligible { claim: claim.clone(), node, reason, pods, since: outdated.unwrap_or_default() })
    }

    /// Whether a command has lately failed to taint the claim's node.
    pub(super) fn is_unwritable(&self, claim: &NodeClaim) -> bool {
        self.in_flight.backoffs.is_unwritable(&(&claim.metadata).into(), self.now)
    }

    fn may_go_as_empty(&self, claim: &NodeClaim) -> bool {
        let is_empty = !self.cluster.has_workload_on(&claim.status.node_name) && self.units_on(claim).next().is_none();
        is_empty && self.quiet_from(claim).is_some() && !self.is_kept_by_halt(claim)
    }

    /// Returns the claim's node, unless that is on its way in or out, or pods are on their way to it.
    pub(super) fn settled_node(&self, claim: &NodeClaim) -> Result<Arc<Node>, Blocker> {
        let has_started = self.is_open(claim) || self.is_given_up(claim);
        let node = self.cluster.node_of(claim).filter(|_| has_started).ok_or(Blocker::Starting)?;
        let key = Key::from(&claim.metadata);
        let is_awaited = self.in_flight.assignments.has_pods_for(&key)
            || self.in_flight.passes.expects_pod(&(&node.metadata).into(), self.now)
            || self.in_flight.removals.is_replacement(&key);
        if self.is_about_to_leave(node) {
            Err(Blocker::Leaving)
        } else if self.is_rebooting(claim) {
            Err(Blocker::Rebooting)
        } else if is_awaited {
            Err(Blocker::Awaited)
        } else if self.is_shifted(claim) {
            Err(Blocker::ZonalShift)
        } else {
            Ok(node.clone())
        }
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

    /// Finds a pod whose workload has been moved too often, or whose moves keep costing an extra node.
    fn churn(&self, pods: &[Arc<Pod>], options: &PoolOptions, reason: DisruptionReason) -> Option<Blocker> {
        if reason != DisruptionReason::Underutilized {
            return None;
        }
        let moves = &self.in_flight.moves;
        for pod in pods {
            if let Some(times) = options.max_moves_per_hour.filter(|times| moves.count_for(pod, self.now) >= *times) {
                return Some(Blocker::MovedTooOften { pod: pod.key.clone(), times });
            }
            if moves.keeps_stranding(pod) {
                return Some(Blocker::KeepsMissing { pod: pod.key.clone() });
            }
        }
        None
    }

    /// Finds a `do-not-disrupt` that keeps the node. Of several, it returns the one that lasts longest.
    pub fn protection(
        &self,
        claim: &NodeClaim,
        node: &Node,
        pods: &[Arc<Pod>],
        reason: DisruptionReason,
    ) -> Option<Blocker> {
        if has_do_not_disrupt(node) {
            return Some(Blocker::NodeProtected);
        }
        let end = |pod: &Pod| garbled_protection(pod).map(|_| Time::NEVER).or(pod.protected_until().ok().flatten());
        let active = pods.iter().filter(|pod| pod.is_active() && !has_deadline(claim, reason));
        let (until, pod) = active.filter_map(|pod| Some((end(pod)?, &pod.key))).max()?;
        (self.now < until).then(|| Blocker::PodProtected { pod: pod.clone(), until })
    }

    /// Finds a PodDisruptionBudget that would refuse the eviction of one of the pods.
    pub fn exhausted_budget(&self, claim: &NodeClaim, pods: &[Arc<Pod>], reason: DisruptionReason) -> Option<Blocker> {
        let is_covered = |pod: &Pod| self.cluster.supporting().budgets_of(pod).next().is_some();
        let mut evicted = pods.iter().filter(|pod| {
            is_covered(pod) && pod.is_active() && is_evicted_by_drain(pod) && !has_deadline(claim, reason)
        });
        evicted.find_map(|pod| match self.eviction_verdict(pod) {
            EvictionVerdict::Allowed => None,
            EvictionVerdict::TwoBudgets(names) => {
                Some(Blocker::TwoDisruptionBudgets { pod: pod.key.clone(), names: names.map(Key::clone) })
            }
            EvictionVerdict::Refused(name, budget) => Some(Blocker::DisruptionBudget {
                pod: pod.key.clone(),
                name: name.clone(),
                is_for_good: budget.wants_all(),
            }),
        })
    }

    /// Why the solver found no move for a candidate.
    pub fn why_no_move(&self, candidate: &Candidate) -> Blocker {
        if candidate.is_outdated {
            Blocker::NoRoom
        } else {
            Blocker::NoSaving { is_held_to_spot: candidate.footprint.is_spot && !self.settings.spot_to_spot }
        }
    }
}

/// For what reason the pool's policy lets a node with these pods go.
pub fn consolidation_reason(pool: &NodePool, pods: &[Arc<Pod>]) -> Result<DisruptionReason, Blocker> {
    let Some(pod) = pods.first() else { return Ok(DisruptionReason::Empty) };
    if pool.spec.disruption.consolidation_policy != ConsolidationPolicy::WhenEmpty {
        Ok(DisruptionReason::Underutilized)
    } else if pod.is_buffer_unit() {
        Err(Blocker::HoldsBuffer { unit: pod.key.clone() })
    } else {
        Err(Blocker::NotEmpty { pod: pod.key.clone() })
    }
}
