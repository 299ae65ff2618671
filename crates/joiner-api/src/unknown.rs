//! Finds the fields and values of a custom resource that Joiner's own schema lacks, such as those of a newer Karpenter.
//! The object is read all the same, and its metadata lists what was not understood.

use std::fmt;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::admission::wrong_type;
use crate::{Meta, parse_duration, schema};

/// Users list on this annotation the names of the unknown fields that Joiner may do without.
pub const IGNORE_FIELDS: &str = "joiner.dev/ignore-fields";
/// An object has this condition, as false, while it has such a field or value.
pub const ALL_FIELDS_KNOWN: &str = "AllFieldsKnown";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct UnknownField {
    /// A path such as `spec.disruption.budgets[0].reasons[1]`.
    pub path: String,
    /// The value as JSON, if it is the value that is unknown and not the field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    /// Whether the object could be read only without it.
    #[serde(default)]
    pub is_dropped: bool,
}

impl UnknownField {
    /// A budget with an unknown reason applies to every reason, which is all the protection that it can mean.
    pub fn is_budget_reason(&self) -> bool {
        self.path.starts_with("spec.disruption.budgets[") && self.path.contains("].reasons")
    }

    /// Whether a node that is launched without it could be one that the user has ruled out.
    pub fn prevents_launch(&self) -> bool {
        self.is_dropped && !self.path.starts_with("spec.disruption")
    }

    /// Whether the user lets Joiner do without it, by an annotation on this object.
    pub fn is_ignored_by(&self, meta: &Meta) -> bool {
        !self.is_dropped && is_ignored(&self.path, meta)
    }
}

impl fmt::Display for UnknownField {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.value {
            Some(value) => write!(f, "the value {value} of {}", self.path),
            None => write!(f, "the field {}", self.path),
        }
    }
}

/// Only a path's last name counts, so that one entry covers a field of a pool's template and of its claims.
pub(crate) fn is_ignored(path: &str, meta: &Meta) -> bool {
    let last_name = |path: &str| path.trim().rsplit('.').next().map(str::to_owned);
    meta.annotation(IGNORE_FIELDS)
        .is_some_and(|listed| listed.split(',').any(|each| last_name(each) == last_name(path)))
}

/// Reads a stored object with `read`, and lists in `metadata.unknownFields` what its spec has beyond the schema. Values
/// are left out only if the object cannot be read with them.
pub fn read_tolerantly<T, E>(
    mut document: Value,
    schema: &Value,
    read: impl Fn(&Value) -> Result<T, E>,
) -> Result<T, E> {
    let schema = &schema["properties"]["spec"];
    let mut found = Vec::new();
    find_unknown(&document["spec"], schema, format_args!("spec"), &mut found);
    if found.is_empty() || !document["metadata"].is_object() {
        return read(&document);
    }
    list_on(&mut document, &found);
    read(&document).or_else(|error| {
        for field in &mut found {
            field.is_dropped = field.value.is_some();
        }
        list_on(&mut document, &found);
        prune(&mut document["spec"], schema, "spec");
        read(&document).map_err(|_| error)
    })
}

/// Reads a document as a type. An error begins with the path of its field.
pub fn read_with_path<T: DeserializeOwned>(document: &Value) -> Result<T, String> {
    // Tracking the path is slow, so it is done only in a second pass.
    T::deserialize(document).or_else(|_| {
        serde_path_to_error::deserialize(document).map_err(|error| format!("{}: {}", error.path(), error.inner()))
    })
}

/// An object from a snapshot already lists the fields that the snapshot has left out.
fn list_on(document: &mut Value, found: &[UnknownField]) {
    let listed = &mut document["metadata"]["unknownFields"];
    let mut all = Vec::<UnknownField>::deserialize(&*listed).unwrap_or_default();
    all.retain(|old| found.iter().all(|new| new.path != old.path));
    all.extend_from_slice(found);
    *listed = json!(all);
}

fn is_known_value(value: &Value, schema: &Value) -> bool {
    let is_duration = [schema::DURATION, schema::DURATION_OR_NEVER].iter().any(|pattern| schema["pattern"] == *pattern);
    let is_odd_duration = is_duration && value != "Never" && value.as_str().and_then(parse_duration).is_none();
    wrong_type(value, schema).is_none()
        && schema["enum"].as_array().is_none_or(|choices| choices.contains(value))
        && !is_odd_duration
}

/// The fields of an open object are passed on as they are, and whoever does that checks their values.
fn is_open(schema: &Value) -> bool {
    schema["x-kubernetes-preserve-unknown-fields"] == true
}

/// This runs for every change of every claim, so a path is written out only for what is found.
fn find_unknown(value: &Value, schema: &Value, path: fmt::Arguments, found: &mut Vec<UnknownField>) {
    match value {
        Value::Null => {}
        _ if !is_known_value(value, schema) => {
            let shown = value.to_string().chars().take(100).collect();
            found.push(UnknownField { path: path.to_string(), value: Some(shown), is_dropped: false });
        }
        Value::Array(items) => {
            let of_items = &schema["items"];
            for (index, item) in items.iter().enumerate() {
                find_unknown(item, of_items, format_args!("{path}[{index}]"), found);
            }
        }
        Value::Object(fields) => {
            let Some(known) = schema["properties"].as_object() else { return };
            for (name, field) in fields {
                match known.get(name) {
                    None => found.push(UnknownField { path: format!("{path}.{name}"), value: None, is_dropped: false }),
                    Some(_) if is_open(schema) => {}
                    Some(inner) => find_unknown(field, inner, format_args!("{path}.{name}"), found),
                }
            }
        }
        _ => {}
    }
}

/// Removes the unknown values below this one, and returns whether what is left of it can stay. The value is that of the
/// field with this `name`, or an item in it.
fn prune(value: &mut Value, schema: &Value, name: &str) -> bool {
    match value {
        Value::Null => true,
        _ if !is_known_value(value, schema) => false,
        Value::Array(items) => {
            let count = items.len();
            items.retain_mut(|item| prune(item, &schema["items"], name));
            // A list of reasons that has lost one would cover too little, and no list covers all.
            items.len() == count || name != "reasons"
        }
        Value::Object(fields) if !is_open(schema) => {
            let is_required = |name: &str| schema["required"].as_array().is_some_and(|all| all.contains(&json!(name)));
            let mut is_whole = true;
            fields.retain(|name, field| {
                let stays = schema["properties"].get(name).is_none_or(|inner| prune(field, inner, name));
                is_whole &= stays || !is_required(name);
                stays
            });
            is_whole
        }
        _ => true,
    }
}
