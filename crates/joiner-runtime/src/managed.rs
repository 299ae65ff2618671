//! One reading of all the objects that belong to a provider.

use std::sync::Arc;

use joiner_api::{NodeClaim, NodeClass, NodePool, ProviderInfo, Status, keys};
use joiner_model::{Kind, Node, Object, Unreadable};

use crate::decoding::SharedDecoder;
use crate::{Api, ApiError};

/// Other providers share the CRDs of pools and claims, and theirs are left out.
#[derive(Default)]
pub struct Managed {
    pub pools: Vec<Arc<NodePool>>,
    pub classes: Vec<Arc<NodeClass>>,
    pub claims: Vec<Arc<NodeClaim>>,
    pub nodes: Vec<Arc<Node>>,
    /// Those of these four kinds that do not decode. Whose they are cannot be told, so they may be another provider's.
    pub unreadable: Vec<Arc<Unreadable>>,
}

impl Managed {
    /// A kind whose CRD is missing has no objects.
    pub async fn read(api: &Api, provider: &'static ProviderInfo) -> Result<Self, ApiError> {
        let mut managed = Self::default();
        let decoder = SharedDecoder::default();
        for kind in [Kind::NodePool, Kind::NodeClass(provider), Kind::NodeClaim, Kind::Node] {
            let objects = match decoder.list(api, kind, "").await {
                Err(ApiError { code: Some(404), .. }) => continue,
                listed => listed?.0,
            };
            for (_, object) in objects {
                match object {
                    Object::Pool(pool) if pool.class_ref().is_managed(provider) => managed.pools.push(pool),
                    Object::Class(class) => managed.classes.push(class),
                    Object::Claim(claim) if claim.spec.node_class_ref.is_managed(provider) => {
                        managed.claims.push(claim)
                    }
                    Object::Node(node) if node.is_managed(provider) => managed.nodes.push(node),
                    Object::Unreadable(object) if kind != Kind::Node || object.metadata.label(keys::POOL).is_some() => {
                        managed.unreadable.push(object);
                    }
                    _ => {}
                }
            }
        }
        Ok(managed)
    }

    pub(crate) fn has_pool(&self, name: &str) -> bool {
        self.pools.iter().any(|pool| pool.metadata.name == name)
            || self.unreadable.iter().any(|object| object.kind == Kind::NodePool && object.metadata.name == name)
    }

    pub(crate) fn has_claim_with(&self, provider_id: &str) -> bool {
        let is_match = |object: &Arc<Unreadable>| {
            object.kind == Kind::NodeClaim && object.provider_id.as_deref() == Some(provider_id)
        };
        self.claims.iter().any(|claim| claim.status.provider_id == provider_id) || self.unreadable.iter().any(is_match)
    }

    /// What a claim that is starting or being deleted waits for.
    pub fn wait_of(claim: &NodeClaim) -> &str {
        let conditions = &claim.status.conditions;
        let is_deleting = claim.metadata.is_deleting();
        let steps: &[&str] =
            if is_deleting { &["Drained", "VolumesDetached"] } else { &["Launched", "Registered", "Initialized"] };
        match steps.iter().filter_map(|kind| conditions.get(kind)).find(|each| each.status == Status::Unknown) {
            Some(step) => &step.message,
            None if conditions.is_true("InstanceTerminating") => "its instance is shutting down",
            None => "waiting for the controller",
        }
    }
}
