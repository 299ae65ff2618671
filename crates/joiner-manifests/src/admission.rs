//! Adds to a pod template what a cluster's admission would: its priority, what its RuntimeClass asks for, and the
//! address that EKS requests for a Windows pod. `joiner-model` applies the defaults of LimitRanges.

use std::collections::BTreeMap;

use joiner_api::keys;
use serde_json::{Value, json};

/// A Windows node has only the addresses of one network interface, and offers them as this resource.
const WINDOWS_ADDRESS: &str = "vpc.amazonaws.com/PrivateIPv4Address";

pub const KINDS: [&str; 2] = ["PriorityClass", "RuntimeClass"];

#[derive(Default)]
pub struct Admission {
    /// Each PriorityClass by its name. The default class is also under the empty name.
    priorities: BTreeMap<String, Value>,
    runtimes: BTreeMap<String, Value>,
}

impl Admission {
    pub fn new() -> Self {
        let built_in = [("system-cluster-critical", 2_000_000_000), ("system-node-critical", 2_000_001_000)];
        Self {
            priorities: built_in.map(|(name, value)| (name.into(), json!({"value": value}))).into(),
            ..Self::default()
        }
    }

    /// Takes a document of one of the [`KINDS`].
    pub fn add_class(&mut self, document: Value) {
        let name = document["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        if document["kind"] == "RuntimeClass" {
            self.runtimes.insert(name, document);
            return;
        }
        if document["globalDefault"] == true {
            self.priorities.insert(String::new(), document.clone());
        }
        self.priorities.insert(name, document);
    }

    pub fn set_priority(&self, spec: &mut Value) {
        let class = spec["priorityClassName"].as_str().unwrap_or_default();
        if let Some(class) = self.priorities.get(class).filter(|class| class["value"].is_i64()) {
            set_if_missing(spec, "priority", &class["value"]);
            set_if_missing(spec, "preemptionPolicy", &class["preemptionPolicy"]);
        }
    }

    /// The name of the pod's RuntimeClass, if that is not known.
    pub fn missing_runtime<'a>(&self, spec: &'a Value) -> Option<&'a str> {
        spec["runtimeClassName"].as_str().filter(|name| !self.runtimes.contains_key(*name))
    }

    /// A field of the wrong type is left as it is, so that decoding names it.
    pub fn admit(&self, spec: &mut Value) {
        if let Some(runtime) = spec["runtimeClassName"].as_str().and_then(|name| self.runtimes.get(name)) {
            apply_runtime(spec, runtime);
        }
        let selectors = [keys::OS, "beta.kubernetes.io/os"].map(|key| &spec["nodeSelector"][key]);
        let is_for_windows = selectors.into_iter().chain([&spec["os"]["name"]]).any(|os| os == keys::WINDOWS);
        if is_for_windows
            && spec["hostNetwork"] != true
            && let Some(container) = spec.pointer_mut("/containers/0")
        {
            set_if_missing(container, "resources", &json!({}));
            if let Some(resources) = container.get_mut("resources") {
                extend(resources, "limits", &json!({WINDOWS_ADDRESS: 1}));
            }
        }
    }
}

fn apply_runtime(spec: &mut Value, runtime: &Value) {
    if runtime["overhead"]["podFixed"].is_object() {
        set_if_missing(spec, "overhead", &runtime["overhead"]["podFixed"]);
    }
    for field in ["nodeSelector", "tolerations"] {
        extend(spec, field, &runtime["scheduling"][field]);
    }
}

fn set_if_missing(object: &mut Value, field: &str, value: &Value) {
    if let Some(fields) = object.as_object_mut().filter(|_| !value.is_null()) {
        fields.entry(field).or_insert_with(|| value.clone());
    }
}

/// Adds the entries or the items of `more` to a map or a list.
fn extend(object: &mut Value, field: &str, more: &Value) {
    match (object.get_mut(field), more) {
        (Some(Value::Object(own)), Value::Object(more)) => own.extend(more.clone()),
        (Some(Value::Array(own)), Value::Array(more)) => own.extend_from_slice(more),
        _ => set_if_missing(object, field, more),
    }
}
