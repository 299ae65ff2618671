//! A [`Requirement`] on one label. NodePools, NodeClaims, overlays and the selectors of pods are all made of these.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::admission::Problem;
use crate::{Labels, keys, schema};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    Gt,
    Lt,
    Gte,
    Lte,
}

impl Operator {
    /// As Kubernetes spells it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::In => "In",
            Self::NotIn => "NotIn",
            Self::Exists => "Exists",
            Self::DoesNotExist => "DoesNotExist",
            Self::Gt => "Gt",
            Self::Lt => "Lt",
            Self::Gte => "Gte",
            Self::Lte => "Lte",
        }
    }
}

impl fmt::Display for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// A test of one label.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Requirement {
    #[schemars(length(max = 316), regex(pattern = schema::LABEL_KEY))]
    #[schemars(extend("x-kubernetes-validations" = schema::reserved_keys("{}", "self", true)))]
    pub key: String,
    pub operator: Operator,
    /// Label values for In and NotIn, or one whole number for a comparison.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "atomic", "maxLength" = 63, "pattern" = schema::LABEL_VALUE))]
    pub values: Vec<String>,
    /// How many different values of this label a launch must be able to choose from.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 50))]
    pub min_values: Option<usize>,
}

impl Requirement {
    pub fn new<V: Into<String>>(key: &str, operator: Operator, values: impl IntoIterator<Item = V>) -> Self {
        Self { key: key.into(), operator, values: values.into_iter().map(Into::into).collect(), min_values: None }
    }

    pub fn equals(key: &str, value: &str) -> Self {
        Self::new(key, Operator::In, [value])
    }

    /// The same test, under the label's current name.
    pub fn canonical(mut self) -> Self {
        self.key = keys::canonical(&self.key).to_owned();
        self
    }

    /// Whether a label with this value, or a missing one, passes.
    pub fn admits(&self, value: Option<&str>) -> bool {
        let listed = || value.is_some_and(|value| self.values.iter().any(|each| each == value));
        let order = || Some(value?.parse::<i64>().ok()?.cmp(&self.values.first()?.parse().ok()?));
        match self.operator {
            Operator::In => listed(),
            Operator::NotIn => !listed(),
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
            Operator::Gt => order().is_some_and(|order| order.is_gt()),
            Operator::Lt => order().is_some_and(|order| order.is_lt()),
            Operator::Gte => order().is_some_and(|order| order.is_ge()),
            Operator::Lte => order().is_some_and(|order| order.is_le()),
        }
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.admits(labels.get(&self.key).map(String::as_str))
    }

    /// What is wrong with this requirement as part of a NodePool, whose field `path` it is.
    pub(crate) fn problem(&self, path: &str) -> Option<Problem> {
        let at = |field: &str, message: String| Some(Problem::new(format!("{path}.{field}"), message));
        if let Some(message) = label_key_problem(keys::canonical(&self.key)) {
            return at("key", message);
        }
        if let Some(value) = self.values.iter().find(|value| !keys::is_label_value(value)) {
            return at(
                "values",
                format!("{value:?} is not a label value; use up to 63 letters, digits, '-', '_' or '.'"),
            );
        }
        let compares = matches!(self.operator, Operator::Gt | Operator::Lt | Operator::Gte | Operator::Lte);
        if compares && !matches!(&self.values[..], [one] if one.parse::<u64>().is_ok()) {
            return at("values", format!("operator {} needs exactly one whole number, such as [\"4\"]", self.operator));
        }
        if self.operator != Operator::In {
            return None;
        }
        let capacity_types = self.key == keys::CAPACITY_TYPE;
        let usable = self
            .values
            .iter()
            .filter(|value| !capacity_types || ["on-demand", "spot", "reserved"].contains(&value.as_str()));
        match (usable.count(), self.min_values.unwrap_or(1)) {
            (0, _) if capacity_types => at("values", "list at least one of on-demand, spot and reserved".into()),
            (0, _) => at("values", "operator In needs at least one value".into()),
            (have, need) if have < need => {
                at("minValues", format!("{need} exceeds the {have} values; list more or lower it"))
            }
            _ => None,
        }
    }
}

pub(crate) fn label_key_problem(key: &str) -> Option<String> {
    if !keys::is_qualified_name(key) {
        Some(format!(
            "{key:?} is not a label key; write it like example.com/team, with at most 63 characters after the slash"
        ))
    } else if keys::is_restricted(key) || key == keys::POOL {
        Some(format!("the label {key} is reserved; use a well-known label or a domain of your own"))
    } else {
        None
    }
}

impl fmt::Display for Requirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.key, self.operator)?;
        match self.values.len() {
            0 => Ok(()),
            1..=5 => write!(f, " [{}]", self.values.join(", ")),
            count => write!(f, " [{} and {} more]", self.values[..4].join(", "), count - 4),
        }
    }
}
