//! The object metadata that the custom resources and the decoded Kubernetes objects share.

use serde::{Deserialize, Serialize};

use crate::admission::Problem;
use crate::unknown::UnknownField;
use crate::{SharedMap, Time, keys};

pub type Labels = SharedMap<String>;

/// The parts of `metadata` that Joiner reads.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Meta {
    pub name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub uid: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub resource_version: String,
    pub generation: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub creation_timestamp: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deletion_timestamp: Option<Time>,
    pub labels: Labels,
    pub annotations: Labels,
    pub finalizers: Vec<String>,
    pub owner_references: Vec<OwnerReference>,
    /// What a custom resource's spec has that Joiner does not know. It is added on reading, and no API server has it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unknown_fields: Vec<UnknownField>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct OwnerReference {
    pub api_version: String,
    pub kind: String,
    pub name: String,
    pub uid: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub controller: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub block_owner_deletion: Option<bool>,
}

impl Meta {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(String::as_str)
    }

    pub fn created(&self) -> Time {
        self.creation_timestamp.unwrap_or_default()
    }

    pub fn is_deleting(&self) -> bool {
        self.deletion_timestamp.is_some()
    }

    pub fn has_finalizer(&self, finalizer: &str) -> bool {
        self.finalizers.iter().any(|held| held == finalizer)
    }

    /// A reference that makes this `karpenter.sh` object the owner of another.
    /// The unknown fields and values, but for those that the user lets Joiner ignore.
    pub fn heeded_unknown_fields(&self) -> impl Iterator<Item = &UnknownField> {
        self.unknown_fields.iter().filter(|field| !field.is_ignored_by(self))
    }

    /// An annotation that is named like one of Karpenter's protections, and that Joiner does not know.
    pub fn unknown_protection(&self) -> Option<&str> {
        let is_unknown = |key: &str| {
            key.starts_with("karpenter.sh/do-not-")
                && ![keys::DO_NOT_DISRUPT, keys::DO_NOT_REPAIR, keys::DO_NOT_SYNC_TAINTS].contains(&key)
                && !keys::RETIRED_PROTECTIONS.contains(&key)
        };
        self.annotations.iter().find(|(key, value)| is_unknown(key) && *value != "false").map(|(key, _)| key.as_str())
    }

    /// The first unknown value without which nothing may be launched.
    pub fn unknown_value_problem(&self) -> Option<Problem> {
        let field = self.unknown_fields.iter().find(|field| field.prevents_launch())?;
        let value = field.value.as_deref().unwrap_or_default();
        Some(Problem::new(&field.path, format!("Joiner does not know the value {value}; change it, or upgrade Joiner")))
    }

    pub fn as_owner(&self, kind: &str) -> OwnerReference {
        OwnerReference {
            api_version: keys::API_VERSION.into(),
            kind: kind.into(),
            name: self.name.clone(),
            uid: self.uid.clone(),
            controller: None,
            block_owner_deletion: Some(true),
        }
    }
}
