//! What is kept of an object that does not decode, so that it is never mistaken for one that does not exist.

use std::fmt;
use std::sync::Arc;

use joiner_api::{ClassRef, Conditions, Meta, ProviderInfo};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Decoder;
use crate::{Key, Kind, Object};

#[derive(Clone, Debug, PartialEq)]
pub struct Unreadable {
    pub kind: Kind,
    /// The object's metadata. If that does not decode either, it holds only the name, namespace, UID and version.
    pub metadata: Meta,
    /// The object's conditions, or `None` if they do not decode either.
    pub conditions: Option<Conditions>,
    /// The node that it is on, if it is a VolumeAttachment or a pod that has not finished.
    pub node: Option<String>,
    /// The provider ID, if the object is a Node or a NodeClaim.
    pub provider_id: Option<String>,
    /// The class that it refers to, if it is a NodePool or a NodeClaim.
    pub class_ref: Option<ClassRef>,
    /// The field, and what is wrong with it.
    pub error: String,
}

impl Unreadable {
    /// Whether it is a NodePool or a NodeClaim of some other controller.
    pub fn is_foreign(&self, provider: &ProviderInfo) -> bool {
        self.class_ref.as_ref().is_some_and(|class| !class.is_managed(provider))
    }
}

impl fmt::Display for Unreadable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} cannot be read ({})", self.kind, Key::from(&self.metadata), self.error)
    }
}

fn field<T: DeserializeOwned>(document: &Value, pointer: &str) -> Option<T> {
    T::deserialize(document.pointer(pointer)?).ok()
}

fn identity(document: &Value) -> Option<Meta> {
    Some(Meta {
        name: field(document, "/metadata/name")?,
        namespace: field(document, "/metadata/namespace").unwrap_or_default(),
        uid: field(document, "/metadata/uid").unwrap_or_default(),
        resource_version: field(document, "/metadata/resourceVersion").unwrap_or_default(),
        ..Meta::default()
    })
}

impl Decoder {
    /// Decodes an object from the API server, as [`Object::Unreadable`] if nothing better can be had. `None` means that
    /// it has not even a name.
    pub fn decode_or_mark(&mut self, kind: Kind, json: &[u8]) -> Option<(Key, Object)> {
        if let Ok(decoded) = self.decode(kind, &mut serde_json::Deserializer::from_slice(json)) {
            return Some(decoded);
        }
        // Tracking the path is slow, so it is done only in this second pass.
        let document: Value = serde_json::from_slice(json).ok()?;
        let mut track = serde_path_to_error::Track::new();
        let error = match self.decode(kind, serde_path_to_error::Deserializer::new(&document, &mut track)) {
            Ok(decoded) => return Some(decoded),
            // These errors name their field already.
            Err(error) if kind.is_custom_resource() => error.to_string(),
            Err(error) => format!("{}: {error}", track.path()),
        };
        let identity = identity(&document)?;
        let has_finished = matches!(document["status"]["phase"].as_str(), Some("Succeeded" | "Failed"));
        let class_ref =
            field(&document, "/spec/nodeClassRef").or_else(|| field(&document, "/spec/template/spec/nodeClassRef"));
        let unreadable = Unreadable {
            kind,
            metadata: field(&document, "/metadata").unwrap_or(identity),
            conditions: match document.pointer("/status/conditions") {
                Some(conditions) => Conditions::deserialize(conditions).ok(),
                None => Some(Conditions::default()),
            },
            node: field(&document, "/spec/nodeName").filter(|_| !has_finished),
            provider_id: field(&document, "/spec/providerID").or_else(|| field(&document, "/status/providerID")),
            class_ref,
            error: error.chars().take(500).collect(),
        };
        Some((Key::from(&unreadable.metadata), Object::Unreadable(Arc::new(unreadable))))
    }
}
