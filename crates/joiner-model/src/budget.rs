//! PodDisruptionBudgets, and what the eviction API answers under them.

use serde::Deserialize;

use crate::{Key, Phase, Pod, Selector};

/// A number of pods, or a percentage of those that a budget expects.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(untagged)]
pub enum PodCount {
    Number(i32),
    Percentage(String),
}

impl PodCount {
    /// Kubernetes rounds a percentage up.
    fn of(&self, expected: i32) -> i32 {
        match self {
            Self::Number(count) => *count,
            Self::Percentage(text) => {
                let percent = text.trim_end_matches('%').parse::<u64>().unwrap_or(0).min(100);
                (u64::from(expected.unsigned_abs()) * percent).div_ceil(100) as i32
            }
        }
    }
}

/// What the disruption controller has counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct BudgetCounts {
    pub disruptions_allowed: i32,
    pub current_healthy: i32,
    pub desired_healthy: i32,
    pub expected_pods: i32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DisruptionBudget {
    pub selector: Selector,
    pub min_available: Option<PodCount>,
    pub max_unavailable: Option<PodCount>,
    /// Whether its `unhealthyPodEvictionPolicy` is AlwaysAllow.
    pub evicts_unready: bool,
    pub counts: BudgetCounts,
    /// Whether the counts are those of an older spec.
    pub is_stale: bool,
}

impl DisruptionBudget {
    /// The counts that the disruption controller would store.
    pub fn count(&self, expected_pods: i32, current_healthy: i32) -> BudgetCounts {
        let desired_healthy = match (&self.min_available, &self.max_unavailable) {
            (_, Some(unavailable)) => expected_pods.saturating_sub(unavailable.of(expected_pods)).max(0),
            (Some(available), None) => available.of(expected_pods),
            (None, None) => 0,
        };
        let spare = current_healthy.saturating_sub(desired_healthy).max(0);
        let disruptions_allowed = if expected_pods > 0 { spare } else { 0 };
        BudgetCounts { disruptions_allowed, current_healthy, desired_healthy, expected_pods }
    }

    /// Whether the spec wants every pod to be Ready, however many there are.
    pub fn wants_all(&self) -> bool {
        /// This stands for any size of workload.
        const MANY: i32 = 100;
        let is_relative = self.max_unavailable.is_some() || matches!(self.min_available, Some(PodCount::Percentage(_)));
        is_relative && self.count(MANY, 0).desired_healthy >= MANY
    }

    /// Whether no wait will let a Ready pod go, because the budget wants all that the workload has.
    pub fn never_allows(&self) -> bool {
        let BudgetCounts { expected_pods, desired_healthy, .. } = self.counts;
        self.wants_all() || expected_pods > 0 && desired_healthy >= expected_pods
    }

    /// Whether the budget refuses only for want of one more Ready pod.
    pub fn allows_after_surge(&self) -> bool {
        let BudgetCounts { expected_pods, current_healthy, desired_healthy, .. } = self.counts;
        !self.is_stale && expected_pods > 0 && current_healthy == desired_healthy
    }

    fn allows(&self, pod: &Pod) -> bool {
        let BudgetCounts { disruptions_allowed, current_healthy, desired_healthy, .. } = self.counts;
        let has_enough = desired_healthy > 0 && current_healthy >= desired_healthy;
        pod.unready && (self.evicts_unready || has_enough) || !self.is_stale && disruptions_allowed > 0
    }
}

/// What the API server would answer to the eviction of a pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EvictionVerdict<'a> {
    Allowed,
    Refused(&'a Key, &'a DisruptionBudget),
    /// The API server evicts no pod that is under two budgets.
    TwoBudgets([&'a Key; 2]),
}

impl<'a> EvictionVerdict<'a> {
    /// The `budgets` are those that cover the pod. They protect only a pod that runs.
    pub fn of(pod: &Pod, mut budgets: impl Iterator<Item = (&'a Key, &'a DisruptionBudget)>) -> Self {
        if pod.phase != Phase::Running || pod.deleted.is_some() {
            return Self::Allowed;
        }
        match (budgets.next(), budgets.next()) {
            (Some((one, _)), Some((other, _))) => Self::TwoBudgets([one, other]),
            (Some((name, budget)), None) if !budget.allows(pod) => Self::Refused(name, budget),
            _ => Self::Allowed,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_surge_helps_only_where_the_budget_lacks_just_one_pod() {
        let helps = |expected_pods, current_healthy, desired_healthy| {
            let counts = BudgetCounts { disruptions_allowed: 0, current_healthy, desired_healthy, expected_pods };
            DisruptionBudget { counts, ..DisruptionBudget::default() }.allows_after_surge()
        };
        assert!(helps(1, 1, 1));
        assert!(!helps(3, 1, 2));
        // The controller leaves such counts when it cannot find a pod's scale.
        assert!(!helps(0, 0, 0) && !helps(3, 3, 2));
    }
}
