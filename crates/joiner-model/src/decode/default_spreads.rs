//! Reads the spread constraints that a cluster's kube-scheduler gives to the pods that have none, and gives them to such
//! pods too.

use std::sync::Arc;

use joiner_api::{Labels, Requirement, keys};
use serde::Deserialize;
use serde_json::Value;

use super::Shared;
use super::terms::WireSpread;
use crate::{Pod, SchedulingSpec, Selector, Spread};

const FIELDS: [&str; 6] =
    ["maxSkew", "topologyKey", "whenUnsatisfiable", "minDomains", "nodeAffinityPolicy", "nodeTaintsPolicy"];
/// Kubernetes gives these labels to single pods, so no workload's selector has them.
const OWN_LABELS: [&str; 5] = [
    "statefulset.kubernetes.io/pod-name",
    "apps.kubernetes.io/pod-index",
    "controller-revision-hash",
    keys::ZONE,
    keys::REGION,
];

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
struct SchedulerConfig {
    pod_topology_spread: SpreadConfig,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
struct SpreadConfig {
    default_constraints: Vec<Value>,
}

#[derive(Clone, Debug, Default)]
pub struct DefaultSpreads {
    /// The constraints, without their selectors.
    spreads: Vec<Spread>,
    specs: Shared<SchedulingSpec>,
}

impl DefaultSpreads {
    /// Reads a document with `podTopologySpread.defaultConstraints`. An error names the field and the fix.
    pub fn read(document: &Value) -> Result<Self, String> {
        let config: Option<SchedulerConfig> = joiner_api::unknown::read_with_path(document)?;
        let mut spreads: Vec<Spread> = Vec::new();
        for (index, constraint) in config.unwrap_or_default().pod_topology_spread.default_constraints.iter().enumerate()
        {
            let complaint = |problem: String| format!("podTopologySpread.defaultConstraints[{index}]: {problem}");
            let spread = read_constraint(constraint).map_err(complaint)?;
            if spreads.iter().any(|other| (&other.key, other.required) == (&spread.key, spread.required)) {
                return Err(complaint("another has the same topologyKey and whenUnsatisfiable; remove one".into()));
            }
            spreads.push(spread);
        }
        Ok(Self { spreads, specs: Shared::default() })
    }

    /// Returns the pod as the scheduler sees it.
    pub fn apply(&mut self, pod: Arc<Pod>) -> Arc<Pod> {
        if self.spreads.is_empty() || !pod.spec.spreads.is_empty() || pod.replica_of().is_none() {
            return pod;
        }
        let tests = selector_of_siblings(&pod.labels);
        if tests.is_empty() {
            return pod;
        }
        let with_selector = |spread: &Spread| Spread { selector: Selector(Some(tests.clone())), ..spread.clone() };
        let spec = SchedulingSpec { spreads: self.spreads.iter().map(with_selector).collect(), ..(*pod.spec).clone() };
        Arc::new(Pod { spec: self.specs.share(spec), ..Arc::unwrap_or_clone(pod) })
    }
}

fn read_constraint(constraint: &Value) -> Result<Spread, String> {
    let mut names = constraint.as_object().ok_or("write a map of fields")?.keys();
    if let Some(name) = names.find(|name| !FIELDS.contains(&name.as_str())) {
        return Err(format!("a default constraint has no {name}; it takes {}", FIELDS.join(", ")));
    }
    if !constraint["maxSkew"].as_i64().is_some_and(i64::is_positive) {
        return Err("set maxSkew to a whole number above 0".into());
    }
    if !constraint["topologyKey"].as_str().is_some_and(keys::is_qualified_name) {
        return Err("set topologyKey to the key of a node label".into());
    }
    if !matches!(constraint["whenUnsatisfiable"].as_str(), Some("DoNotSchedule" | "ScheduleAnyway")) {
        return Err("set whenUnsatisfiable to DoNotSchedule or ScheduleAnyway".into());
    }
    Ok(joiner_api::unknown::read_with_path::<WireSpread>(constraint)?.into_model(&Labels::new()))
}

/// The scheduler uses the selector of the pod's controller, which Joiner does not watch. A ReplicaSet's hash names the
/// same pods, and so do the labels that the pod has from its template.
fn selector_of_siblings(labels: &Labels) -> Vec<Requirement> {
    if let Some((key, hash)) = labels.get_key_value("pod-template-hash") {
        return vec![Requirement::equals(key, hash)];
    }
    let shared = labels.iter().filter(|(key, _)| !OWN_LABELS.contains(&key.as_str()));
    shared.map(|(key, value)| Requirement::equals(key, value)).collect()
}
