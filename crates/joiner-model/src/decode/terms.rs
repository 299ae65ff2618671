//! Decodes a pod's selectors, affinity terms and spread constraints into the types of the `rules` module.

use joiner_api::{Labels, Operator, Requirement, keys};
use serde::Deserialize;

use crate::{NODE_NAME, NodeRule, PodTerm, Selector, Spread};

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct WireSelector {
    match_labels: Labels,
    match_expressions: Vec<Requirement>,
}

pub(super) fn selector(wire: Option<WireSelector>) -> Selector {
    Selector(wire.map(|wire| equalities(&wire.match_labels).chain(wire.match_expressions).collect()))
}

fn equalities(labels: &Labels) -> impl Iterator<Item = Requirement> {
    labels.iter().map(|(key, value)| Requirement::equals(key, value))
}

/// Returns the label's current name, and the key itself if that is an alias.
fn topology_key(key: String) -> (String, Option<String>) {
    let canonical = keys::canonical(&key).to_owned();
    let alias = (key != canonical).then_some(key);
    (canonical, alias)
}

/// Adds a test of each key against the pod's own value. The API server may have done so already.
fn narrow(selector: &mut Selector, keys: &[String], operator: Operator, own: &Labels) {
    let Some(tests) = &mut selector.0 else { return };
    for test in keys.iter().filter_map(|key| Some(Requirement::new(key, operator, [own.get(key)?]))) {
        if !tests.contains(&test) {
            tests.push(test);
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct WireNodeTerm {
    match_expressions: Vec<Requirement>,
    match_fields: Vec<Requirement>,
}

impl WireNodeTerm {
    /// Returns `None` for an empty term, which matches no node.
    fn tests(self) -> Option<Vec<Requirement>> {
        let fields = self.match_fields.into_iter().map(|test| Requirement { key: NODE_NAME.into(), ..test });
        let tests: Vec<Requirement> =
            self.match_expressions.into_iter().map(Requirement::canonical).chain(fields).collect();
        (!tests.is_empty()).then_some(tests)
    }
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct WireNodeSelector {
    node_selector_terms: Vec<WireNodeTerm>,
}

impl From<WireNodeSelector> for NodeRule {
    fn from(wire: WireNodeSelector) -> Self {
        Self { terms: wire.node_selector_terms.into_iter().filter_map(WireNodeTerm::tests).collect() }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WirePreference {
    weight: i32,
    preference: WireNodeTerm,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct WireNodeAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: Option<WireNodeSelector>,
    #[serde(rename = "preferredDuringSchedulingIgnoredDuringExecution")]
    preferred: Vec<WirePreference>,
}

impl WireNodeAffinity {
    pub fn into_model(self, node_selector: &Labels) -> (NodeRule, Vec<(i32, Vec<Requirement>)>) {
        let mut rule = self.required.map_or_else(NodeRule::default, NodeRule::from);
        for term in &mut rule.terms {
            term.splice(..0, equalities(node_selector).map(Requirement::canonical));
        }
        (rule, self.preferred.into_iter().filter_map(|each| Some((each.weight, each.preference.tests()?))).collect())
    }
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct WirePodTerm {
    topology_key: String,
    label_selector: Option<WireSelector>,
    namespaces: Vec<String>,
    namespace_selector: Option<WireSelector>,
    match_label_keys: Vec<String>,
    mismatch_label_keys: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct WireWeightedTerm {
    weight: i32,
    pod_affinity_term: WirePodTerm,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct WirePodAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: Vec<WirePodTerm>,
    #[serde(rename = "preferredDuringSchedulingIgnoredDuringExecution")]
    preferred: Vec<WireWeightedTerm>,
}

impl WirePodAffinity {
    pub fn into_model(self, namespace: &str, own: &Labels) -> Vec<PodTerm> {
        let preferred = self.preferred.into_iter().map(|each| (Some(each.weight), each.pod_affinity_term));
        let all = self.required.into_iter().map(|term| (None, term)).chain(preferred);
        all.map(|(weight, mut wire)| {
            if wire.namespaces.is_empty() && wire.namespace_selector.is_none() {
                wire.namespaces.push(namespace.into());
            }
            let mut pods = selector(wire.label_selector);
            narrow(&mut pods, &wire.match_label_keys, Operator::In, own);
            narrow(&mut pods, &wire.mismatch_label_keys, Operator::NotIn, own);
            let namespace_selector = selector(wire.namespace_selector);
            let (key, alias) = topology_key(wire.topology_key);
            PodTerm { key, alias, selector: pods, namespaces: wire.namespaces, namespace_selector, weight }
        })
        .collect()
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct WireSpread {
    topology_key: String,
    max_skew: i32,
    when_unsatisfiable: Unsatisfiable,
    label_selector: Option<WireSelector>,
    #[serde(default)]
    match_label_keys: Vec<String>,
    min_domains: Option<i32>,
    node_affinity_policy: Option<Policy>,
    node_taints_policy: Option<Policy>,
}

#[derive(PartialEq, Deserialize)]
enum Unsatisfiable {
    DoNotSchedule,
    ScheduleAnyway,
}

#[derive(PartialEq, Deserialize)]
enum Policy {
    Honor,
    Ignore,
}

impl WireSpread {
    pub fn into_model(self, own: &Labels) -> Spread {
        let mut pods = selector(self.label_selector);
        narrow(&mut pods, &self.match_label_keys, Operator::In, own);
        let (key, alias) = topology_key(self.topology_key);
        Spread {
            key,
            alias,
            selector: pods,
            max_skew: self.max_skew.clamp(1, 1 << 24),
            min_domains: self.min_domains.unwrap_or(1),
            required: self.when_unsatisfiable == Unsatisfiable::DoNotSchedule,
            honor_affinity: self.node_affinity_policy != Some(Policy::Ignore),
            honor_taints: self.node_taints_policy == Some(Policy::Honor),
        }
    }
}
