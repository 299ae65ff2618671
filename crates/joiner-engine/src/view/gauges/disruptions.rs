//! Makes the samples that count a claim's disruption, whatever its cause.

use joiner_api::{ConsolidationPolicy, NodeClaim, keys};

use crate::protocol::Effect;
use crate::report::{Measure, Sample, claim_label, count, termination_mode};
use crate::view::View;

fn snake_case(name: &str) -> String {
    let mut snake = String::new();
    for letter in name.chars() {
        if letter.is_uppercase() && !snake.is_empty() {
            snake.push('_');
        }
        snake.push(letter.to_ascii_lowercase());
    }
    snake
}

/// Counts a claim that is removed because this condition of its node is unhealthy.
pub fn count_unhealthy(claim: &NodeClaim, condition: &str) -> Effect {
    let labels = [
        ("condition", &*snake_case(condition)),
        ("nodepool", claim.pool()),
        ("capacity_type", claim_label(claim, keys::CAPACITY_TYPE)),
        ("image_id", &claim.status.image_id),
        ("termination_mode", termination_mode(claim)),
    ];
    count("karpenter_nodeclaims_unhealthy_disrupted_total", &labels)
}

impl View<'_> {
    /// Counts the claim, and the pods that must leave its node.
    pub fn count_disruption(&self, claim: &NodeClaim, reason: &str) -> Vec<Effect> {
        let consolidating = self.cluster.pool_of(claim).filter(|_| ["empty", "underutilized"].contains(&reason));
        let policy = consolidating.map(|pool| pool.spec.disruption.consolidation_policy);
        let labels = [
            ("reason", reason),
            ("nodepool", claim.pool()),
            ("capacity_type", claim_label(claim, keys::CAPACITY_TYPE)),
            ("consolidation_policy", &snake_case(policy.map_or("", ConsolidationPolicy::as_str))),
            ("termination_mode", termination_mode(claim)),
        ];
        let pods = self.cluster.pods_on(&claim.status.node_name).filter(|pod| pod.is_reschedulable()).count();
        let pods = Sample::new(Measure::Counter, "karpenter_pods_disruption_initiated_total", &labels, pods as f64);
        vec![count("karpenter_nodeclaims_disrupted_total", &labels), Effect::Record(pods)]
    }
}
