//! The scheduling rules that a pod can carry, and whether one node or pod matches each.
//!
//! Rules that count pods across nodes are only described here. The solver and `joiner-check` each evaluate them.

use joiner_api::{Labels, Requirement, Taint, keys};
use serde::Deserialize;

use crate::CapacityType;

/// The key under which a `matchFields` test of the node's name is kept among the label tests.
pub const NODE_NAME: &str = "metadata.name ";

/// Which nodes something may run on: those that pass every test of any one term.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NodeRule {
    pub terms: Vec<Vec<Requirement>>,
}

impl Default for NodeRule {
    fn default() -> Self {
        Self { terms: vec![Vec::new()] }
    }
}

impl NodeRule {
    pub fn only(node_name: &str) -> Self {
        Self { terms: vec![vec![Requirement::equals(NODE_NAME, node_name)]] }
    }

    pub fn of(test: &Requirement) -> Self {
        Self { terms: vec![vec![test.clone()]] }
    }

    /// The rule's first terms, up to each point at which the capacity type changes. Whoever lists "on demand, else spot"
    /// means that order, and Karpenter follows it.
    pub fn by_capacity_type(&self) -> Vec<NodeRule> {
        let capacity_types = |at: usize| {
            let tests = || self.terms[at].iter().filter(|test| test.key == keys::CAPACITY_TYPE);
            CapacityType::ALL.map(|kind| tests().all(|test| test.admits(Some(kind.label()))))
        };
        let changes = (1..self.terms.len()).filter(|at| capacity_types(at - 1) != capacity_types(*at));
        changes.map(|at| NodeRule { terms: self.terms[..at].to_vec() }).collect()
    }

    pub fn matches(&self, node_name: &str, labels: &Labels) -> bool {
        let passes = |test: &Requirement| {
            if test.key == NODE_NAME { test.admits(Some(node_name)) } else { test.matches(labels) }
        };
        self.terms.iter().any(|term| term.iter().all(passes))
    }
}

/// A label selector. `None` selects nothing, and an empty list everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Selector(pub Option<Vec<Requirement>>);

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.as_ref().is_some_and(|tests| tests.iter().all(|test| test.matches(labels)))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct Toleration {
    pub key: String,
    pub operator: String,
    pub value: String,
    pub effect: String,
}

impl Toleration {
    fn covers(&self, taint: &Taint) -> bool {
        let order = || Some(taint.value.parse::<i64>().ok()?.cmp(&self.value.parse().ok()?));
        (self.effect.is_empty() || self.effect == taint.effect.as_str())
            && (self.key.is_empty() || self.key == taint.key)
            && match self.operator.as_str() {
                "Exists" => true,
                "" | "Equal" => self.value == taint.value,
                "Gt" => order().is_some_and(|order| order.is_gt()),
                "Lt" => order().is_some_and(|order| order.is_lt()),
                _ => false,
            }
    }
}

pub fn tolerates(tolerations: &[Toleration], taint: &Taint) -> bool {
    tolerations.iter().any(|toleration| toleration.covers(taint))
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostPort {
    pub protocol: String,
    pub port: i32,
    /// The host address, which is empty if the port is bound on every address.
    pub ip: String,
}

impl HostPort {
    pub fn clashes_with(&self, other: &HostPort) -> bool {
        self.port == other.port
            && self.protocol == other.protocol
            && (self.ip.is_empty() || other.ip.is_empty() || self.ip == other.ip)
    }
}

/// A topology spread constraint, with `matchLabelKeys` folded into its selector.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Spread {
    pub key: String,
    /// The key as the pod spells it, if that is an alias.
    pub alias: Option<String>,
    pub selector: Selector,
    pub max_skew: i32,
    pub min_domains: i32,
    pub required: bool,
    pub honor_affinity: bool,
    pub honor_taints: bool,
}

/// A pod affinity or anti-affinity term.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PodTerm {
    pub key: String,
    /// The key as the pod spells it, if that is an alias.
    pub alias: Option<String>,
    pub selector: Selector,
    pub namespaces: Vec<String>,
    pub namespace_selector: Selector,
    /// The weight of a preferred term, or `None` for a required one.
    pub weight: Option<i32>,
}

impl PodTerm {
    pub fn selects(&self, namespace: &str, namespace_labels: &Labels, pod_labels: &Labels) -> bool {
        (self.namespaces.iter().any(|listed| listed == namespace) || self.namespace_selector.matches(namespace_labels))
            && self.selector.matches(pod_labels)
    }
}
