//! Which nodes may be disrupted, for what reason, and what protects the others.

use std::hash::BuildHasher;
use std::sync::Arc;

use joiner_api::{ConsolidationPolicy, DisruptionReason, NodeClaim, NodePool, Time, keys, parse_duration};
use joiner_model::{Key, Machine, Node, Pod};
use rustc_hash::FxBuildHasher;

use super::budgets::Tuning;
use crate::agenda::minutes;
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
    pub(crate) fn price_of(&self, claim: &NodeClaim) -> Option<f64> {
        let catalog = self.catalog_of(claim)?;
        Some(catalog.offerings[catalog.find(&Machine::from_labels(&claim.metadata.labels)?)?].price)
    }

    /// When a node that is to be replaced ahead of its expiry falls due. Its name picks the moment, so that nodes which
    /// were launched together do not go together.
    fn retirement(claim: &NodeClaim, tuning: &Tuning) -> Option<Time> {
        let lifetime = parse_duration(claim.spec.expire_after.as_deref()?)?;
        let share = 0.5 + (FxBuildHasher.hash_one(&claim.metadata.name) % 1000) as f64 / 2000.0;
        Some(claim.metadata.created() + lifetime - tuning.expire_ahead?.min(lifetime / 2).mul_f64(share))
    }

    /// `None` if there is no reason to disrupt the node, or something protects it.
    pub(super) fn eligible(&mut self, claim: &Arc<NodeClaim>, pool: &NodePool, tuning: &Tuning) -> Option<Eligible> {
        let node = self.cluster.node_of(claim).filter(|node| self.is_open(claim) && !self.is_leaving(node))?.clone();
        let key = Key::from(&claim.metadata);
        let is_awaited = self.provisioning.promises.pods_of(&key).next().is_some()
            || self.provisioning.expecting.get(&(&node.metadata).into()).is_some_and(|until| self.now < *until)
            || self.disruption.awaits(&key);
        let is_quiet = self.quiet_from(claim).is_some_and(|from| from <= self.now);
        let outdated = claim
            .status
            .conditions
            .true_since("Drifted")
            .or(Self::retirement(claim, tuning).filter(|due| *due <= self.now));
        if is_awaited || self.is_shifted(claim) || !is_quiet && outdated.is_none() {
            return None;
        }
        let all: Vec<Arc<Pod>> = self.cluster.pods_on(&node.metadata.name).cloned().collect();
        let pods: Vec<Arc<Pod>> = all.iter().filter(|pod| pod.is_reschedulable()).cloned().collect();
        let reason = match outdated {
            Some(_) => DisruptionReason::Drifted,
            None if pods.is_empty() => DisruptionReason::Empty,
            None if pool.spec.disruption.consolidation_policy == ConsolidationPolicy::WhenEmpty => return None,
            None => DisruptionReason::Underutilized,
        };
        let moved_too_often = || {
            let moves = |pod: &Arc<Pod>| {
                self.disruption
                    .history
                    .iter()
                    .filter(|past| self.now < past.at + minutes(60) && past.workloads.contains(&workload(pod)))
                    .count()
            };
            let pod = pods
                .iter()
                .filter(|_| reason == DisruptionReason::Underutilized && tuning.moves_per_hour < usize::MAX)
                .find(|pod| moves(pod) >= tuning.moves_per_hour)?;
            Some(format!(
                "the workload of pod {} has been moved {} times within the hour",
                pod.key, tuning.moves_per_hour
            ))
        };
        let keeps_missing = || {
            let stranded = Some(&self.disruption.stranded)
                .filter(|all| reason == DisruptionReason::Underutilized && !all.is_empty())?;
            let pod = pods.iter().find(|pod| stranded.get(&workload(pod)).is_some_and(|(times, _)| *times >= 2))?;
            Some(format!(
                "moving the workload of pod {} has twice cost an extra node, so it stays for six hours",
                pod.key
            ))
        };
        if let Some(blocker) = moved_too_often()
            .or_else(keeps_missing)
            .or_else(|| self.protection(claim, &node, &all, reason))
            .or_else(|| self.exhausted_budget(claim, &all, reason))
        {
            self.remind(self.about_node_of(
                claim,
                Report::debug("disruption is blocked").event("DisruptionBlocked").detail(blocker),
            ));
            return None;
        }
        let pods = pods.into_iter().filter(|pod| self.will_move(pod)).collect();
        Some(Eligible { claim: claim.clone(), node, reason, pods, since: outdated.unwrap_or_default() })
    }

    /// A `do-not-disrupt` that keeps the node.
    pub(super) fn protection(
        &mut self,
        claim: &NodeClaim,
        node: &Node,
        pods: &[Arc<Pod>],
        reason: DisruptionReason,
    ) -> Option<String> {
        if node.metadata.annotation(keys::DO_NOT_DISRUPT) == Some("true") {
            return Some(format!("the node has the annotation {}", keys::DO_NOT_DISRUPT));
        }
        for pod in pods.iter().filter(|pod| pod.is_active() && !has_deadline(claim, reason)) {
            let garbled = pod.protected_until().err().filter(|value| *value != "false");
            garbled.into_iter().for_each(|value| self.report_invalid_protection(pod, value));
            self.report_timed_protection(pod);
            if garbled.is_some() || pod.is_protected(self.now) {
                return Some(format!("pod {} has the annotation {}", pod.key, keys::DO_NOT_DISRUPT));
            }
        }
        None
    }

    fn exhausted_budget(&self, claim: &NodeClaim, pods: &[Arc<Pod>], reason: DisruptionReason) -> Option<String> {
        pods.iter().filter(|pod| pod.is_active() && is_evicted_by_drain(pod) && !has_deadline(claim, reason)).find_map(
            |pod| {
                let mut budgets = self.cluster.surroundings.budgets_of(pod);
                let (name, budget) = budgets.next()?;
                match budgets.next() {
                    Some((other, _)) => Some(format!(
                        "pod {} is under two PodDisruptionBudgets, {name} and {other}, and so cannot be evicted",
                        pod.key
                    )),
                    None if budget.allowed > 0 || budget.evicts_unready && pod.unready => None,
                    None => Some(format!(
                        "PodDisruptionBudget {name} allows no eviction of pod {}{}",
                        pod.key,
                        if budget.never_allows { ", and never will" } else { " now" }
                    )),
                }
            },
        )
    }
}

/// A claim with a `terminationGracePeriod` is replaced for drift whatever its pods say.
fn has_deadline(claim: &NodeClaim, reason: DisruptionReason) -> bool {
    reason == DisruptionReason::Drifted && claim.spec.termination_grace_period.is_some()
}
