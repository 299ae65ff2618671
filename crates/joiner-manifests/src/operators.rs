//! Turns the custom resources of operators into the workloads that they would run, by a table that users can extend.

use std::sync::LazyLock;

use joiner_api::admission::Problem;
use serde::Deserialize;
use serde_json::{Map, Value, json};

/// The fields of a pod's spec that operators take over from their own objects.
const SCHEDULING_FIELDS: [&str; 5] =
    ["nodeSelector", "tolerations", "affinity", "topologySpreadConstraints", "priorityClassName"];
/// Spark asks for a tenth more than the heap, and for at least this many MiB more.
const MIN_JVM_OVERHEAD: u64 = 384;

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Operators {
    #[serde(default)]
    kinds: Vec<OperatorKind>,
    /// Each is a group, or `group/Kind`.
    #[serde(default)]
    run_no_pods: Vec<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OperatorKind {
    group: String,
    kind: String,
    pods: Vec<PodGroup>,
}

/// One path, or several.
#[derive(Clone, Debug, Deserialize)]
#[serde(untagged)]
enum Paths {
    One(String),
    Several(Vec<String>),
}

/// Says where an object describes one kind of its pods.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct PodGroup {
    /// What the pods' names begin with. A path in braces stands for its value.
    name: Option<String>,
    /// The other paths begin here. With nothing there, there are no such pods; with a list, each item is a group.
    within: Option<String>,
    replicas: Option<String>,
    default_replicas: Option<u64>,
    min_replicas: Option<String>,
    max_replicas: Option<String>,
    default_max_replicas: Option<u64>,
    /// A number that multiplies the replicas.
    times: Option<String>,
    template: Option<String>,
    /// The requests and limits of each container.
    resources: Option<Paths>,
    /// The first of these that is there.
    cpu: Option<Paths>,
    memory: Option<String>,
    /// An object with the `name` and the `quantity` of an extended resource.
    gpu: Option<String>,
    /// Amounts as a JVM's flags spell them, such as `4g`.
    jvm_memory: Option<String>,
    jvm_overhead: Option<String>,
    /// Objects that hold the pod's selectors, tolerations and the like. The first with each field counts.
    pod_spec: Option<Paths>,
}

/// The pods of one group, as a workload would describe them.
pub struct OperatedPods {
    pub name: String,
    pub replicas: u64,
    pub max_replicas: Option<u64>,
    pub template: Value,
}

impl Default for Operators {
    fn default() -> Self {
        static BUILT_IN: LazyLock<Operators> =
            LazyLock::new(|| serde_saphyr::from_str(include_str!("operators.yaml")).expect("the table is tested"));
        BUILT_IN.clone()
    }
}

fn group_of(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
}

impl Operators {
    /// The entries of `other` take the place of those for the same kinds.
    pub fn extend(&mut self, other: Self) {
        self.kinds.splice(0..0, other.kinds);
        self.run_no_pods.extend(other.run_no_pods);
    }

    pub fn find(&self, api_version: &str, kind: &str) -> Option<&OperatorKind> {
        self.kinds.iter().find(|each| each.kind == kind && each.group == group_of(api_version))
    }

    /// Whether an object of a kind that is not read could run pods, for all that is known.
    pub(crate) fn may_run_pods(&self, api_version: &str, kind: &str) -> bool {
        let group = group_of(api_version);
        let is_built_in = match group {
            "apps" => kind == "ControllerRevision",
            "batch" => false,
            "" | "autoscaling" | "extensions" | "policy" => true,
            _ => group.ends_with(".k8s.io"),
        };
        !is_built_in && !self.run_no_pods.iter().any(|each| each == group || *each == format!("{group}/{kind}"))
    }
}

/// The object, and the part of it in which a group's paths begin.
#[derive(Clone, Copy)]
struct Scope<'a> {
    object: &'a Value,
    part: &'a Value,
    /// The path of that part.
    within: &'a str,
}

/// A key may have dots of its own, as a label's does.
fn lookup<'a>(value: &'a Value, path: &str) -> Option<&'a Value> {
    value.get(path).or_else(|| {
        let (first, rest) = path.split_once('.')?;
        lookup(value.get(first)?, rest)
    })
}

impl<'a> Scope<'a> {
    /// `.` is the part itself, and a path that begins with `/` is of the whole object.
    fn get(self, path: &str) -> Option<&'a Value> {
        match path.strip_prefix('/') {
            Some(path) => lookup(self.object, path),
            None if path == "." => Some(self.part),
            None => lookup(self.part, path),
        }
    }

    fn all(self, paths: &Option<Paths>) -> Vec<&'a Value> {
        match paths {
            Some(Paths::One(path)) => self.get(path).into_iter().collect(),
            Some(Paths::Several(paths)) => paths.iter().filter_map(|path| self.get(path)).collect(),
            None => Vec::new(),
        }
    }

    /// Reads the value at a path, if there are both. `wanted` says what `read` takes.
    fn read<T>(self, path: &Option<String>, wanted: &str, read: fn(&Value) -> Option<T>) -> Result<Option<T>, Problem> {
        let Some((path, value)) = path.as_ref().and_then(|path| Some((path, self.get(path)?))) else { return Ok(None) };
        let field = path.strip_prefix('/').map_or(format!("{}.{path}", self.within), str::to_owned);
        read(value).map(Some).ok_or(Problem::new(field.trim_start_matches('.'), format!("write {wanted}")))
    }

    fn count(self, path: &Option<String>) -> Result<Option<u64>, Problem> {
        self.read(path, "a whole number, without quotes", Value::as_u64)
    }

    fn name(self, pattern: &str) -> String {
        let fill = |piece: &str| match piece.split_once('}') {
            Some((path, rest)) => format!("{}{rest}", self.get(path).and_then(Value::as_str).unwrap_or_default()),
            None => piece.to_owned(),
        };
        pattern.split('{').map(fill).collect::<String>().trim_matches('-').into()
    }
}

/// A number with no unit is in MiB.
fn jvm_mib(amount: &Value) -> Option<u64> {
    let text = amount.as_str().map_or(amount.to_string(), str::to_lowercase);
    let text = text.trim_end_matches('b');
    let digits = text.trim_end_matches(char::is_alphabetic);
    let number: u64 = digits.parse().ok()?;
    match &text[digits.len()..] {
        "k" => Some(number.div_ceil(1024)),
        "" | "m" => Some(number),
        "g" => number.checked_mul(1 << 10),
        "t" => number.checked_mul(1 << 20),
        _ => None,
    }
}

impl PodGroup {
    fn requests(&self, scope: Scope) -> Result<Map<String, Value>, Problem> {
        const JVM_AMOUNT: &str = "an amount such as 512m or 4g";
        let mut requests = Map::new();
        requests.extend(scope.all(&self.cpu).first().map(|cpu| ("cpu".into(), (*cpu).clone())));
        requests.extend(self.memory.as_ref().and_then(|path| Some(("memory".into(), scope.get(path)?.clone()))));
        let as_request = |gpu: &Value| Some((gpu["name"].as_str()?.to_owned(), gpu.get("quantity")?.clone()));
        requests.extend(scope.read(&self.gpu, "a name and a quantity", as_request)?);
        if let Some(heap) = scope.read(&self.jvm_memory, JVM_AMOUNT, jvm_mib)? {
            let overhead = scope.read(&self.jvm_overhead, JVM_AMOUNT, jvm_mib)?;
            let total = heap.saturating_add(overhead.unwrap_or((heap / 10).max(MIN_JVM_OVERHEAD)));
            requests.insert("memory".into(), json!(format!("{total}Mi")));
        }
        Ok(requests)
    }

    fn template(&self, scope: Scope, name: &str) -> Result<Value, Problem> {
        let as_template = |value: &Value| {
            let is_map = |field: &str| value.get(field).is_none_or(Value::is_object);
            (value.is_object() && is_map("spec") && is_map("metadata")).then(|| value.clone())
        };
        let mut template = scope.read(&self.template, "a pod template", as_template)?.unwrap_or_default();
        let mut containers = template["spec"]["containers"].as_array().cloned().unwrap_or_default();
        containers.extend(scope.all(&self.resources).into_iter().map(|resources| json!({"resources": resources})));
        let requests = self.requests(scope)?;
        if containers.is_empty() || !requests.is_empty() {
            containers.push(json!({"resources": {"requests": requests}}));
        }
        template["spec"]["containers"] = json!(containers);
        for field in SCHEDULING_FIELDS {
            if let Some(value) = scope.all(&self.pod_spec).into_iter().find_map(|holder| holder.get(field)) {
                template["spec"][field] = value.clone();
            }
        }
        // The labels that an operator gives its pods are unknown, so the pods are taken to have those of their own rules.
        let spec = &template["spec"];
        let apart = spec.pointer("/affinity/podAntiAffinity/requiredDuringSchedulingIgnoredDuringExecution");
        let rules =
            apart.into_iter().chain(spec.get("topologySpreadConstraints")).filter_map(Value::as_array).flatten();
        let mut labels: Map<String, Value> = rules.flat_map(selected_labels).collect();
        labels.extend(template["metadata"]["labels"].as_object().cloned().unwrap_or_default());
        labels.entry("app.kubernetes.io/instance").or_insert(json!(name));
        template["metadata"]["labels"] = Value::Object(labels);
        Ok(template)
    }

    fn expand(&self, scope: Scope) -> Result<OperatedPods, Problem> {
        let name = scope.name(self.name.as_deref().unwrap_or("{/metadata.name}"));
        let times = scope.count(&self.times)?.unwrap_or(1);
        let written = scope.count(&self.replicas)?.or(self.default_replicas).unwrap_or(1);
        let least = written.max(scope.count(&self.min_replicas)?.unwrap_or(0));
        // KubeRay spells "no limit" as the largest number.
        let most = scope
            .count(&self.max_replicas)?
            .or(self.default_max_replicas)
            .filter(|most| *most > least && *most < i32::MAX as u64);
        Ok(OperatedPods {
            template: self.template(scope, &name)?,
            name,
            replicas: least.saturating_mul(times),
            max_replicas: most.map(|most| most.saturating_mul(times)),
        })
    }
}

fn selected_labels(rule: &Value) -> Map<String, Value> {
    let selector = &rule["labelSelector"];
    let mut labels = selector["matchLabels"].as_object().cloned().unwrap_or_default();
    for test in selector["matchExpressions"].as_array().into_iter().flatten().filter(|test| test["operator"] == "In") {
        labels.extend(test["key"].as_str().zip(test["values"].get(0)).map(|(key, value)| (key.into(), value.clone())));
    }
    labels
}

impl OperatorKind {
    pub fn expand(&self, object: &Value) -> Result<Vec<OperatedPods>, Problem> {
        let mut found = Vec::new();
        for group in &self.pods {
            let within = group.within.as_deref().unwrap_or_default();
            match if within.is_empty() { Some(object) } else { lookup(object, within) } {
                Some(Value::Array(parts)) => {
                    for (index, part) in parts.iter().enumerate() {
                        found.push(group.expand(Scope { object, part, within: &format!("{within}[{index}]") })?);
                    }
                }
                Some(part) => found.push(group.expand(Scope { object, part, within })?),
                None => {}
            }
        }
        Ok(found)
    }
}
