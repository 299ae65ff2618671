//! A class's `spec.kubelet`. It is kept as it was written, since any field may be passed on to a node, and the drift hash
//! covers its JSON.

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::kubelet_fields::OTHER_FIELDS;
use crate::admission::{self, Problem};
use crate::schema::{QUANTITY, rules};
use crate::{Labels, Quantity, crd};

const GC_ORDER: &str = "imageGCLowThresholdPercent must be below imageGCHighThresholdPercent";
const NEEDS_PERIOD: &str = "each evictionSoft signal needs an evictionSoftGracePeriod";
const NEEDS_SIGNAL: &str = "each evictionSoftGracePeriod needs an evictionSoft signal";
const RESERVABLE: [&str; 4] = ["cpu", "memory", "ephemeral-storage", "pid"];
const SIGNALS: [&str; 6] = [
    "memory.available",
    "pid.available",
    "nodefs.available",
    "nodefs.inodesFree",
    "imagefs.available",
    "imagefs.inodesFree",
];

/// All the fields of `spec.kubelet`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Map<String, Value>")]
pub struct KubeletConfiguration(Map<String, Value>);

impl From<Map<String, Value>> for KubeletConfiguration {
    fn from(mut fields: Map<String, Value>) -> Self {
        fields.retain(|_, value| !value.is_null());
        Self(fields)
    }
}

impl From<&Kubelet> for KubeletConfiguration {
    fn from(kubelet: &Kubelet) -> Self {
        Self::deserialize(json!(kubelet)).unwrap_or_default()
    }
}

// These are the fields that every image family can apply.
/// Kubelet settings. They go into the user data, and into the estimate of a node's room for pods. AL2023 takes any field
/// of a KubeletConfiguration.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules(&[
    (
        "!has(self.imageGCLowThresholdPercent) || !has(self.imageGCHighThresholdPercent) \
         || self.imageGCLowThresholdPercent < self.imageGCHighThresholdPercent",
        GC_ORDER,
    ),
    (
        "!has(self.evictionSoft) || self.evictionSoft.all(s, s in self.evictionSoftGracePeriod)",
        NEEDS_PERIOD,
    ),
    (
        "!has(self.evictionSoftGracePeriod) || self.evictionSoftGracePeriod.all(s, s in self.evictionSoft)",
        NEEDS_SIGNAL,
    ),
])))]
pub struct Kubelet {
    #[serde(rename = "clusterDNS")]
    pub cluster_dns: Option<Vec<String>>,
    /// A number, or a CEL expression that gives one for each instance type.
    #[serde(default)]
    #[schemars(schema_with = "max_pods_schema")]
    pub max_pods: Option<MaxPods>,
    /// Lowers the pod limit to this many for each processor.
    #[schemars(range(min = 0))]
    pub pods_per_core: Option<i32>,
    /// Resources set aside for the operating system, each as a quantity or a CEL expression.
    #[schemars(extend("x-kubernetes-validations" = reserved_rules()))]
    pub system_reserved: Option<Labels>,
    /// Resources set aside for Kubernetes' own daemons, each as a quantity or a CEL expression.
    #[schemars(extend("x-kubernetes-validations" = reserved_rules()))]
    pub kube_reserved: Option<Labels>,
    /// Thresholds, by signal, at which pods are evicted at once.
    #[schemars(extend("additionalProperties" = thresholds(), "x-kubernetes-validations" = signal_rules()))]
    pub eviction_hard: Option<Labels>,
    /// Thresholds, by signal, at which pods are evicted after a grace period.
    #[schemars(extend("additionalProperties" = thresholds(), "x-kubernetes-validations" = signal_rules()))]
    pub eviction_soft: Option<Labels>,
    #[schemars(extend("x-kubernetes-validations" = signal_rules()))]
    pub eviction_soft_grace_period: Option<Labels>,
    /// In seconds.
    pub eviction_max_pod_grace_period: Option<i32>,
    #[serde(rename = "imageGCHighThresholdPercent")]
    #[schemars(range(min = 0, max = 100))]
    pub image_gc_high_threshold_percent: Option<i32>,
    #[serde(rename = "imageGCLowThresholdPercent")]
    #[schemars(range(min = 0, max = 100))]
    pub image_gc_low_threshold_percent: Option<i32>,
    #[serde(rename = "cpuCFSQuota")]
    pub cpu_cfs_quota: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum MaxPods {
    Count(i32),
    Expression(String),
}

impl Kubelet {
    /// The value of `maxPods`, unless that is an expression.
    pub fn max_pods_count(&self) -> Option<i32> {
        match self.max_pods {
            Some(MaxPods::Count(count)) => Some(count),
            _ => None,
        }
    }

    /// Each CEL expression, with the path of its field. A reserved amount is one unless it is a quantity.
    pub fn expressions(&self) -> Vec<(String, &str)> {
        let mut found = Vec::new();
        if let Some(MaxPods::Expression(text)) = &self.max_pods {
            found.push((path("maxPods"), text.as_str()));
        }
        for (field, amounts) in self.reservations() {
            let computed = amounts.iter().flatten().filter(|(_, text)| Quantity::parse(text).is_none());
            found.extend(computed.map(|(resource, text)| (path(&format!("{field}.{resource}")), text.as_str())));
        }
        found
    }

    fn reservations(&self) -> [(&'static str, &Option<Labels>); 2] {
        [("kubeReserved", &self.kube_reserved), ("systemReserved", &self.system_reserved)]
    }

    /// The mistakes that Joiner's CRD finds by its CEL rules. Karpenter 1.15's CRD has none of those.
    fn problems(&self) -> Vec<Problem> {
        let mut found = Vec::new();
        let mut note = |field: &str, message: &str| found.push(Problem::new(path(field), message));
        if self.max_pods_count().is_some_and(i32::is_negative) {
            note("maxPods", "it cannot be negative; use 0 or more");
        }
        for (field, amounts) in self.reservations() {
            for (resource, amount) in amounts.iter().flatten() {
                if !RESERVABLE.contains(&resource.as_str()) {
                    note(field, &format!("{resource:?} cannot be reserved; use {}", RESERVABLE.join(", ")));
                } else if amount.starts_with('-') {
                    note(field, &format!("{resource} cannot be negative; use 0 or more"));
                }
            }
        }
        let signals =
            |map: &Option<Labels>| map.iter().flat_map(|labels| labels.keys()).cloned().collect::<Vec<String>>();
        let (soft, periods) = (signals(&self.eviction_soft), signals(&self.eviction_soft_grace_period));
        for (field, used) in [("evictionHard", &signals(&self.eviction_hard)), ("evictionSoft", &soft)] {
            for signal in used.iter().filter(|signal| !SIGNALS.contains(&signal.as_str())) {
                note(field, &format!("{signal:?} is no eviction signal; use {}", SIGNALS.join(", ")));
            }
        }
        if soft.iter().any(|signal| !periods.contains(signal)) {
            note("evictionSoft", NEEDS_PERIOD);
        }
        if periods.iter().any(|signal| !soft.contains(signal)) {
            note("evictionSoftGracePeriod", NEEDS_SIGNAL);
        }
        let thresholds = self.image_gc_low_threshold_percent.zip(self.image_gc_high_threshold_percent);
        if thresholds.is_some_and(|(low, high)| low >= high) {
            note("imageGCLowThresholdPercent", GC_ORDER);
        }
        found
    }
}

impl KubeletConfiguration {
    pub fn fields(&self) -> &Map<String, Value> {
        &self.0
    }

    /// The fields that every family can apply. If one has the wrong type, none is returned, and [`Self::problems`]
    /// names it.
    pub fn common(&self) -> Kubelet {
        Kubelet::deserialize(&self.0).unwrap_or_default()
    }

    /// The fields that only AL2023 can apply.
    pub fn others(&self) -> Map<String, Value> {
        let common = json!(Kubelet::default());
        self.0.clone().into_iter().filter(|(name, _)| common.get(name).is_none()).collect()
    }

    /// What would keep a kubelet from starting, or be lost on the way to it.
    pub fn problems(&self) -> Vec<Problem> {
        let schema = &crd::class_schema()["properties"]["spec"]["properties"]["kubelet"];
        let mut found = admission::schema_problems(&json!(self.0), schema, "spec.kubelet");
        if self.0.contains_key("registerWithTaints") {
            found.push(Problem::new(path("registerWithTaints"), "Joiner sets it; put the taints in the NodePool"));
        }
        match serde_path_to_error::deserialize::<_, Kubelet>(&self.0) {
            Ok(common) => found.extend(common.problems()),
            Err(error) if found.is_empty() => {
                found.push(Problem::new(path(&error.path().to_string()), "it is out of range; use a smaller number"));
            }
            Err(_) => {}
        }
        found
    }
}

fn path(field: &str) -> String {
    format!("spec.kubelet.{field}")
}

/// Adds the other fields of a KubeletConfiguration to the schema of [`Kubelet`], and lets it keep those of later kubelets.
pub(crate) fn open_schema(schema: &mut Value) {
    schema["x-kubernetes-preserve-unknown-fields"] = json!(true);
    let open_object = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    for (kind, names) in OTHER_FIELDS {
        let field = match kind {
            "object" => open_object.clone(),
            "objects" => json!({"type": "array", "items": open_object}),
            "strings" => json!({"type": "array", "items": {"type": "string"}}),
            "integers" => json!({"type": "array", "items": {"type": "integer"}}),
            "string map" => json!({"type": "object", "additionalProperties": {"type": "string"}}),
            "boolean map" => json!({"type": "object", "additionalProperties": {"type": "boolean"}}),
            "duration" => json!({"type": "string", "pattern": crate::schema::GO_DURATION}),
            plain => json!({"type": plain}),
        };
        for name in names.split_whitespace() {
            schema["properties"][name] = field.clone();
        }
    }
}

fn max_pods_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"anyOf": [{"type": "integer"}, {"type": "string"}], "x-kubernetes-int-or-string": true, "minimum": 0})
}

fn thresholds() -> Value {
    const PERCENTAGE: &str = r"(\d{1,2}(\.\d{1,2})?|100(\.0{1,2})?)%";
    json!({"type": "string", "pattern": format!("^({QUANTITY}|{PERCENTAGE}|)$")})
}

fn reserved_rules() -> Value {
    rules(&[
        (&format!("self.all(k, k in {})", json!(RESERVABLE)), "keys are cpu, memory, ephemeral-storage and pid"),
        ("!self.exists(k, self[k].startsWith('-'))", "amounts cannot be negative"),
    ])
}

fn signal_rules() -> Value {
    let signals = json!(SIGNALS);
    rules(&[(&format!("self.all(k, k in {signals})"), &format!("keys are {signals}"))])
}
