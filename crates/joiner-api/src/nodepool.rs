//! The NodePool resource, which says what nodes may be launched and when they may be disrupted.
//!
//! Doc comments on its types become descriptions in the CRD that `crd` generates. Its drift hash is in `hash`.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::admission::Problem;
use crate::requirement::label_key_problem;
use crate::schema::{self, rules};
use crate::{ClassRef, Conditions, Labels, Meta, ProviderInfo, Quantities, Requirement, Taint, keys, parse_duration};

/// A kind of node that may be launched for pending pods, and the rules for removing it again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodePool {
    #[schemars(skip)]
    pub metadata: Meta,
    pub spec: PoolSpec,
    #[serde(default)]
    pub status: PoolStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = rules(&[
    ("has(oldSelf.replicas) == has(self.replicas)", "replicas cannot be added or removed; create a new NodePool"),
    (
        "!(has(self.replicas) && has(self.limits)) || size(self.limits) == ('nodes' in self.limits ? 1 : 0)",
        "with replicas, limits may hold only nodes",
    ),
    ("!(has(self.replicas) && has(self.weight))", "set replicas or weight, not both"),
])))]
pub struct PoolSpec {
    pub template: Template,
    #[serde(default)]
    #[schemars(extend("x-default" = {"consolidateAfter": "0s"}))]
    pub disruption: Disruption,
    /// The most capacity that the pool's nodes may add up to, by resource. `nodes` limits their number.
    #[serde(default)]
    pub limits: Quantities,
    /// Pools of a higher weight are tried first. Among pools of one weight, price decides.
    #[schemars(range(min = 1, max = 100))]
    pub weight: Option<i32>,
    /// Makes the pool static: it keeps this many nodes, whatever the pods need.
    #[schemars(range(min = 0))]
    pub replicas: Option<i64>,
}

/// What each of the pool's NodeClaims starts from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Template {
    #[serde(default)]
    pub metadata: TemplateMeta,
    pub spec: TemplateSpec,
}

// The drift hash tells an empty map or list from a missing one, hence the options here and in `TemplateSpec`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TemplateMeta {
    /// Labels for every node.
    #[schemars(extend(
        "maxProperties" = 100,
        "additionalProperties" = {"type": "string", "maxLength": 63, "pattern": schema::LABEL_VALUE},
        "x-kubernetes-map-type" = "atomic",
        "x-kubernetes-validations" = schema::reserved_keys("self.all(k, {})", "k", false),
    ))]
    pub labels: Option<Labels>,
    /// Annotations for every node.
    #[schemars(extend("x-kubernetes-map-type" = "granular"))]
    pub annotations: Option<Labels>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplateSpec {
    /// Tests that a node's labels must all pass.
    #[schemars(length(max = 100))]
    #[schemars(extend("x-kubernetes-list-type" = "atomic", "x-kubernetes-validations" = schema::requirement_rules()))]
    pub requirements: Vec<Requirement>,
    #[schemars(extend("x-kubernetes-validations" = rules(&[
        ("oldSelf.group == self.group && oldSelf.kind == self.kind", "the class's group and kind cannot change"),
    ])))]
    pub node_class_ref: ClassRef,
    /// Taints that nodes keep. Only pods that tolerate them cause a launch.
    #[schemars(extend("x-kubernetes-list-type" = "atomic"))]
    pub taints: Option<Vec<Taint>>,
    /// Taints that an agent on the node lifts once it is ready. Pods need not tolerate them.
    #[schemars(extend("x-kubernetes-list-type" = "atomic"))]
    pub startup_taints: Option<Vec<Taint>>,
    /// The age at which a node is removed, or Never.
    #[schemars(regex(pattern = schema::DURATION_OR_NEVER), extend("x-default" = "720h"))]
    pub expire_after: Option<String>,
    /// The longest a drain may take before the remaining pods are deleted.
    #[schemars(regex(pattern = schema::DURATION))]
    pub termination_grace_period: Option<String>,
}

/// When, and how fast, nodes may be removed by choice.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Disruption {
    /// How long a node's pods must stay the same before it may be consolidated, or Never.
    #[serde(default = "default_consolidate_after")]
    #[schemars(regex(pattern = schema::DURATION_OR_NEVER), extend("x-default" = "0s"))]
    pub consolidate_after: String,
    #[serde(default)]
    #[schemars(extend("x-default" = "WhenEmptyOrUnderutilized"))]
    pub consolidation_policy: ConsolidationPolicy,
    /// Caps on how many nodes may be on their way out at once. The tightest active one applies.
    #[serde(default = "default_budgets")]
    #[schemars(length(max = 50), extend(
        "x-default" = [{"nodes": "10%"}],
        "x-kubernetes-list-type" = "atomic",
        "x-kubernetes-validations" = rules(&[("self.all(b, has(b.duration) == has(b.schedule))", PAIRED)]),
    ))]
    pub budgets: Vec<Budget>,
}

const PAIRED: &str = "set schedule and duration together, or neither";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ConsolidationPolicy {
    WhenEmpty,
    #[default]
    WhenEmptyOrUnderutilized,
    Balanced,
}

impl ConsolidationPolicy {
    /// As a NodePool spells it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::WhenEmpty => "WhenEmpty",
            Self::WhenEmptyOrUnderutilized => "WhenEmptyOrUnderutilized",
            Self::Balanced => "Balanced",
        }
    }
}

impl std::fmt::Display for ConsolidationPolicy {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.as_str())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DisruptionReason {
    Underutilized,
    Empty,
    Drifted,
    Unhealthy,
}

impl DisruptionReason {
    /// As a budget spells it. Conditions, metrics and JSON output use this text.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Underutilized => "Underutilized",
            Self::Empty => "Empty",
            Self::Drifted => "Drifted",
            Self::Unhealthy => "Unhealthy",
        }
    }
}

impl std::fmt::Display for DisruptionReason {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.as_str())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("required" = ["nodes"]))]
pub struct Budget {
    /// A number of nodes, or a percentage of the pool, rounded up.
    #[serde(default = "default_budget_nodes")]
    #[schemars(regex(pattern = schema::BUDGET_NODES), extend("x-default" = "10%"))]
    pub nodes: String,
    /// The reasons that this budget caps; all of them if left out.
    #[schemars(length(max = 50), extend("x-kubernetes-list-type" = "set"))]
    pub reasons: Option<Vec<DisruptionReason>>,
    /// When the budget becomes active, as a cron expression in UTC; always, if left out.
    #[schemars(regex(pattern = schema::SCHEDULE))]
    pub schedule: Option<String>,
    /// How long it stays active each time, in hours and minutes.
    #[schemars(regex(pattern = schema::BUDGET_DURATION))]
    pub duration: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct PoolStatus {
    /// The summed capacity of the pool's nodes.
    pub resources: Quantities,
    #[schemars(extend("x-default" = 0))]
    pub nodes: i64,
    /// The generation of the node class that NodeRegistrationHealthy refers to.
    pub node_class_observed_generation: i64,
    pub conditions: Conditions,
}

fn default_consolidate_after() -> String {
    "0s".into()
}

fn default_budget_nodes() -> String {
    "10%".into()
}

fn default_budgets() -> Vec<Budget> {
    vec![Budget { nodes: default_budget_nodes(), reasons: None, schedule: None, duration: None }]
}

impl Default for Disruption {
    fn default() -> Self {
        Self {
            consolidate_after: default_consolidate_after(),
            consolidation_policy: Default::default(),
            budgets: default_budgets(),
        }
    }
}

impl Disruption {
    /// `None` for Never.
    pub fn quiet_period(&self) -> Option<Duration> {
        parse_duration(&self.consolidate_after)
    }
}

impl TemplateSpec {
    pub fn taints(&self) -> &[Taint] {
        self.taints.as_deref().unwrap_or_default()
    }

    pub fn startup_taints(&self) -> &[Taint] {
        self.startup_taints.as_deref().unwrap_or_default()
    }
}

impl NodePool {
    pub fn class_ref(&self) -> &ClassRef {
        &self.spec.template.spec.node_class_ref
    }

    /// The labels that all of the pool's nodes have.
    pub fn node_labels(&self, provider: &ProviderInfo) -> Labels {
        let mut labels = self.spec.template.metadata.labels.clone().unwrap_or_default();
        labels.insert(keys::POOL.into(), self.metadata.name.clone());
        labels.insert(provider.class.label.into(), self.class_ref().name.clone());
        labels
    }

    /// Everything that makes the pool invalid, beyond the types and patterns of its schema.
    pub fn problems(&self) -> Vec<Problem> {
        let spec = &self.spec;
        let template = &self.spec.template.spec;
        let requirements = template.requirements.iter().enumerate();
        let mut found: Vec<Problem> = requirements
            .filter_map(|(i, each)| each.problem(&format!("spec.template.spec.requirements[{i}]")))
            .collect();
        found.extend(self.metadata.unknown_value_problem());
        let mut note = |field: &str, message: String| found.push(Problem::new(field, message));
        if !keys::is_label_value(&self.metadata.name) {
            note("metadata.name", "the name becomes a node label; keep it to 63 characters".into());
        }
        let labels = spec.template.metadata.labels.iter().flatten();
        for message in labels.filter_map(|(key, _)| label_key_problem(key)) {
            note("spec.template.metadata.labels", message);
        }
        let mut seen: Vec<&Taint> = Vec::new();
        for (list, taints) in [("taints", template.taints()), ("startupTaints", template.startup_taints())] {
            for (index, taint) in taints.iter().enumerate() {
                let field = format!("spec.template.spec.{list}[{index}]");
                if !keys::is_qualified_name(&taint.key)
                    || !taint.value.is_empty() && !keys::is_qualified_name(&taint.value)
                {
                    note(
                        &field,
                        format!("{taint} is malformed; keep its key and value to 63 letters, digits, '-', '_' or '.'"),
                    );
                } else if seen.iter().any(|earlier| earlier.same_as(taint)) {
                    note(&field, format!("{taint} repeats the key and effect of another taint; remove one"));
                }
                seen.push(taint);
            }
        }
        for (index, budget) in spec.disruption.budgets.iter().enumerate() {
            if budget.schedule.is_some() != budget.duration.is_some() {
                note(&format!("spec.disruption.budgets[{index}]"), PAIRED.into());
            }
        }
        if spec.replicas.is_some() && (spec.weight.is_some() || spec.limits.keys().any(|name| name != "nodes")) {
            note("spec.replicas", "a static pool takes no weight, and no limit but nodes".into());
        }
        found
    }
}
