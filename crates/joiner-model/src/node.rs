//! The slim [`Node`] that `decode` makes of a Kubernetes Node. The solver does not see it, but a `Host` made from it.

use joiner_api::{Conditions, Meta, ProviderInfo, Taint, TaintEffect, keys};

use crate::{OfferingKey, Resources};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub metadata: Meta,
    pub provider_id: String,
    pub taints: Vec<Taint>,
    pub cordoned: bool,
    pub capacity: Resources,
    pub allocatable: Resources,
    pub ready: bool,
    /// It changes whenever the machine boots.
    pub boot_id: String,
    /// The node's conditions, without their messages.
    pub conditions: Conditions,
}

impl Node {
    pub fn is_managed(&self, provider: &ProviderInfo) -> bool {
        self.metadata.labels.contains_key(provider.class.label)
    }

    /// The offering that the node's labels name. This also works for a node of another autoscaler.
    pub fn offering_key(&self, provider: &ProviderInfo) -> Option<OfferingKey> {
        let mut labels = self.metadata.labels.clone();
        let is_spot = provider.labels.foreign_spot.is_some_and(|(key, value)| self.metadata.label(key) == Some(value));
        labels.entry(keys::CAPACITY_TYPE.into()).or_insert(if is_spot { "spot" } else { "on-demand" }.into());
        OfferingKey::from_labels(&labels, provider)
    }
}

/// Whether a starting node is expected to lose this taint by itself.
pub fn is_ephemeral(taint: &Taint) -> bool {
    match (taint.key.as_str(), taint.effect) {
        ("node.kubernetes.io/not-ready", TaintEffect::NoSchedule | TaintEffect::NoExecute)
        | (
            "node.kubernetes.io/unreachable" | "node.cloudprovider.kubernetes.io/uninitialized",
            TaintEffect::NoSchedule,
        )
        | (keys::UNREGISTERED_TAINT, TaintEffect::NoExecute) => true,
        (key, _) => key.starts_with("readiness.k8s.io/"),
    }
}

/// How many feasible nodes kube-scheduler scores by default: from half of 100 nodes down to 5%, and at least 100.
pub fn nodes_to_score(nodes: usize) -> usize {
    let percent = 50_usize.saturating_sub(nodes / 125).max(5);
    (nodes * percent / 100).max(100)
}
