//! Holds the cluster's objects as they were last observed or written, with indices. Drafts are among the claims, so
//! that they count from the moment of the decision. Only `actions::observe` and the preview change them.

mod index;
mod object_map;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_api::{CapacityBuffer, NodeClaim, NodeClass, NodeOverlay, NodePool, ProvisioningRequest};
use joiner_model::{Key, Kind, Node, Object, Phase, Pod, SupportingObjects, Unreadable};
use rustc_hash::FxHashMap;

use self::index::Index;
pub use self::object_map::ObjectMap;
use crate::names;
use crate::objects::claims::is_draft;
use crate::objects::launch_record::token_of;
use crate::settings::Settings;

#[derive(Default)]
pub struct Cluster {
    pods: FxHashMap<Key, Arc<Pod>>,
    /// The pods that wait for a node.
    pending: BTreeSet<Key>,
    nodes: ObjectMap<Node>,
    claims: ObjectMap<NodeClaim>,
    /// The claims that have no instance yet.
    unlaunched: BTreeSet<Key>,
    pools: BTreeMap<Key, Arc<NodePool>>,
    classes: BTreeMap<Key, Arc<NodeClass>>,
    overlays: BTreeMap<Key, Arc<NodeOverlay>>,
    buffers: BTreeMap<Key, Arc<CapacityBuffer>>,
    provisioning_requests: BTreeMap<Key, Arc<ProvisioningRequest>>,
    supporting: SupportingObjects,
    unreadable: BTreeMap<(Kind, Key), Arc<Unreadable>>,
    pods_by_node: Index<Pod>,
    pods_by_request: Index<Pod>,
    nodes_by_provider: Index<Node>,
    claims_by_provider: Index<NodeClaim>,
    claims_by_pool: Index<NodeClaim>,
    claims_by_request: Index<NodeClaim>,
    claims_by_token: Index<NodeClaim>,
}

fn store<T>(map: &mut BTreeMap<Key, Arc<T>>, key: &Key, value: Option<Arc<T>>) -> Option<Arc<T>> {
    match value {
        Some(value) => map.insert(key.clone(), value),
        None => map.remove(key),
    }
}

fn mark(set: &mut BTreeSet<Key>, key: &Key, belongs: bool) {
    if belongs {
        set.insert(key.clone());
    } else {
        set.remove(key);
    }
}

fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}

/// Each setter stores an object or removes it, and returns the one that was there before.
impl Cluster {
    pub(crate) fn set_pod(&mut self, key: &Key, pod: Option<Arc<Pod>>) -> Option<Arc<Pod>> {
        // The old entry is removed first, so that the map shares the new pod's key and does not keep the old one's.
        let old = self.pods.remove(key);
        self.pods.extend(pod.clone().map(|pod| (pod.key.clone(), pod)));
        self.pods_by_node.update(key, old.as_ref(), pod.as_ref(), |pod| pod.node.as_deref().unwrap_or_default());
        self.pods_by_request.update(key, old.as_ref(), pod.as_ref(), |pod| {
            pod.spec.provisioning_request.as_ref().map_or("", Key::as_str)
        });
        mark(&mut self.pending, key, pod.as_ref().is_some_and(|pod| pod.needs_node()));
        if let Some(pod) = pod {
            self.supporting.insert(key.clone(), Object::Pod(pod));
        } else if let Some(old) = &old {
            self.supporting.replace_observed_daemon(old, self.pods.values());
        }
        old
    }

    pub(crate) fn set_node(&mut self, key: &Key, node: Option<Arc<Node>>) -> Option<Arc<Node>> {
        let old = self.nodes.set(key, node.clone());
        self.nodes_by_provider.update(key, old.as_ref(), node.as_ref(), |node| &node.provider_id);
        old
    }

    pub(crate) fn set_claim(&mut self, key: &Key, claim: Option<Arc<NodeClaim>>) -> Option<Arc<NodeClaim>> {
        let old = self.claims.set(key, claim.clone());
        self.claims_by_provider.update(key, old.as_ref(), claim.as_ref(), |claim| &claim.status.provider_id);
        self.claims_by_pool.update(key, old.as_ref(), claim.as_ref(), NodeClaim::pool);
        self.claims_by_token.update(key, old.as_ref(), claim.as_ref(), token_of);
        self.claims_by_request.update(key, old.as_ref(), claim.as_ref(), |claim| {
            claim.metadata.annotation(names::PROVISIONING_REQUEST).unwrap_or_default()
        });
        mark(&mut self.unlaunched, key, claim.is_some_and(|claim| !claim.is_launched()));
        old
    }

    pub(crate) fn set_pool(&mut self, key: &Key, pool: Option<Arc<NodePool>>) -> Option<Arc<NodePool>> {
        store(&mut self.pools, key, pool)
    }

    pub(crate) fn set_class(&mut self, key: &Key, class: Option<Arc<NodeClass>>) -> Option<Arc<NodeClass>> {
        store(&mut self.classes, key, class)
    }

    pub(crate) fn set_unreadable(
        &mut self,
        kind: Kind,
        key: &Key,
        object: Option<Arc<Unreadable>>,
    ) -> Option<Arc<Unreadable>> {
        match object {
            Some(object) => self.unreadable.insert((kind, key.clone()), object),
            None => self.unreadable.remove(&(kind, key.clone())),
        }
    }

    pub(crate) fn set_overlay(&mut self, key: &Key, overlay: Option<Arc<NodeOverlay>>) -> Option<Arc<NodeOverlay>> {
        store(&mut self.overlays, key, overlay)
    }

    pub(crate) fn set_buffer(&mut self, key: &Key, buffer: Option<Arc<CapacityBuffer>>) -> Option<Arc<CapacityBuffer>> {
        store(&mut self.buffers, key, buffer)
    }

    pub(crate) fn set_provisioning_request(
        &mut self,
        key: &Key,
        request: Option<Arc<ProvisioningRequest>>,
    ) -> Option<Arc<ProvisioningRequest>> {
        store(&mut self.provisioning_requests, key, request)
    }

    /// Adds an object as a watch would, if Joiner manages it and its feature is on.
    pub(crate) fn load(&mut self, key: Key, object: Object, settings: &Settings) {
        let Settings { provider, features, .. } = settings;
        match object {
            Object::Pod(pod) => _ = self.set_pod(&key, Some(pod)),
            Object::Node(node) => _ = self.set_node(&key, Some(node)),
            Object::Claim(claim) if claim.spec.node_class_ref.is_managed(provider) => {
                _ = self.set_claim(&key, Some(claim))
            }
            Object::Pool(pool) if pool.class_ref().is_managed(provider) => _ = self.set_pool(&key, Some(pool)),
            Object::Class(class) => _ = self.set_class(&key, Some(class)),
            Object::Overlay(overlay) if features.overlays => _ = self.set_overlay(&key, Some(overlay)),
            Object::Buffer(buffer) if features.buffers => _ = self.set_buffer(&key, Some(buffer)),
            Object::ProvisioningRequest(request) if features.provisioning_requests => {
                _ = self.set_provisioning_request(&key, Some(request))
            }
            Object::Unreadable(object) if object.is_foreign(provider) => {}
            Object::Unreadable(object) => _ = self.set_unreadable(object.kind, &key, Some(object)),
            other => self.supporting.insert(key, other),
        }
    }

    pub(crate) fn set_supporting(&mut self, kind: Kind, key: &Key, object: Option<Object>) {
        match object {
            Some(object) => self.supporting.insert(key.clone(), object),
            None => self.supporting.remove(kind, key),
        }
    }
}

impl Cluster {
    pub fn pods(&self) -> &FxHashMap<Key, Arc<Pod>> {
        &self.pods
    }

    pub fn nodes(&self) -> &ObjectMap<Node> {
        &self.nodes
    }

    /// The claims of Joiner's own class kind. Those with no resource version are drafts, which are yet to be created.
    pub fn claims(&self) -> &ObjectMap<NodeClaim> {
        &self.claims
    }

    /// The pools of Joiner's own class kind.
    pub fn pools(&self) -> &BTreeMap<Key, Arc<NodePool>> {
        &self.pools
    }

    pub fn classes(&self) -> &BTreeMap<Key, Arc<NodeClass>> {
        &self.classes
    }

    pub fn overlays(&self) -> &BTreeMap<Key, Arc<NodeOverlay>> {
        &self.overlays
    }

    pub fn buffers(&self) -> &BTreeMap<Key, Arc<CapacityBuffer>> {
        &self.buffers
    }

    pub fn provisioning_requests(&self) -> &BTreeMap<Key, Arc<ProvisioningRequest>> {
        &self.provisioning_requests
    }

    pub fn supporting(&self) -> &SupportingObjects {
        &self.supporting
    }

    /// The objects that exist and do not decode.
    pub fn unreadable(&self) -> &BTreeMap<(Kind, Key), Arc<Unreadable>> {
        &self.unreadable
    }

    pub fn node_named(&self, name: &str) -> Option<&Arc<Node>> {
        self.nodes.get(name)
    }

    pub fn pool_named(&self, name: &str) -> Option<&Arc<NodePool>> {
        self.pools.get(name)
    }

    pub fn is_pending(&self, pod: &Key) -> bool {
        self.pending.contains(pod)
    }

    /// The pods that the scheduler has found no node for, in the order of their keys.
    pub fn pending_pods(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.pending.iter().filter_map(|key| self.pods.get(key))
    }

    pub fn unlaunched_claims(&self) -> impl Iterator<Item = &Arc<NodeClaim>> {
        self.unlaunched.iter().filter_map(|key| self.claims.get(key))
    }

    /// The unreadable pods or VolumeAttachments of a node.
    pub fn unreadable_on<'a>(&'a self, kind: Kind, node: &'a str) -> impl Iterator<Item = &'a Arc<Unreadable>> {
        self.unreadable.values().filter(move |object| object.kind == kind && object.node.as_deref() == Some(node))
    }

    pub fn keys(&self, kind: Kind) -> BTreeSet<Key> {
        let mut keys = self.readable_keys(kind);
        keys.extend(self.unreadable.keys().filter(|(own, _)| *own == kind).map(|(_, key)| key.clone()));
        keys
    }

    fn readable_keys(&self, kind: Kind) -> BTreeSet<Key> {
        match kind {
            Kind::Pod => self.pods.keys().cloned().collect(),
            Kind::Node => self.nodes.keys().cloned().collect(),
            Kind::NodeClaim => {
                self.claims.iter().filter(|(_, claim)| !is_draft(claim)).map(|(key, _)| key.clone()).collect()
            }
            Kind::NodePool => self.pools.keys().cloned().collect(),
            Kind::NodeClass(_) => self.classes.keys().cloned().collect(),
            Kind::NodeOverlay => self.overlays.keys().cloned().collect(),
            Kind::CapacityBuffer => self.buffers.keys().cloned().collect(),
            Kind::ProvisioningRequest => self.provisioning_requests.keys().cloned().collect(),
            _ => self.supporting.keys(kind),
        }
    }

    /// An object of one of the kinds that Joiner writes as a whole.
    pub fn whole(&self, kind: Kind, key: &Key) -> Option<Object> {
        match kind {
            Kind::Node => self.nodes.get(key).cloned().map(Object::Node),
            Kind::NodeClaim => self.claims.get(key).cloned().map(Object::Claim),
            Kind::NodePool => self.pools.get(key).cloned().map(Object::Pool),
            Kind::NodeClass(_) => self.classes.get(key).cloned().map(Object::Class),
            Kind::NodeOverlay => self.overlays.get(key).cloned().map(Object::Overlay),
            Kind::CapacityBuffer => self.buffers.get(key).cloned().map(Object::Buffer),
            Kind::ProvisioningRequest => self.provisioning_requests.get(key).cloned().map(Object::ProvisioningRequest),
            _ => None,
        }
    }

    pub fn version(&self, kind: Kind, key: &Key) -> Option<u64> {
        if let Some(object) = self.unreadable.get(&(kind, key.clone())) {
            return object.metadata.resource_version.parse().ok();
        }
        match kind {
            Kind::Pod => self.pods.get(key)?.resource_version.parse().ok(),
            _ => self.whole(kind, key)?.version(),
        }
    }

    /// The pods that take room on a node.
    pub fn pods_on(&self, node: &str) -> impl Iterator<Item = &Arc<Pod>> + use<'_> {
        self.pods_by_node.get(node).filter(|pod| pod.phase != Phase::Finished)
    }

    /// Whether the node has a pod that would need another place if the node went.
    pub fn has_workload_on(&self, node: &str) -> bool {
        self.pods_on(node).any(|pod| pod.is_reschedulable())
    }

    pub fn nodes_with(&self, provider_id: &str) -> impl Iterator<Item = &Arc<Node>> + use<'_> {
        self.nodes_by_provider.get(provider_id)
    }

    pub fn claims_with(&self, provider_id: &str) -> impl Iterator<Item = &Arc<NodeClaim>> + use<'_> {
        self.claims_by_provider.get(provider_id)
    }

    pub fn claims_in(&self, pool: &str) -> impl Iterator<Item = &Arc<NodeClaim>> + use<'_> {
        self.claims_by_pool.get(pool)
    }

    /// The claims whose launch record has this token.
    pub fn claims_with_token(&self, token: &str) -> impl Iterator<Item = &Arc<NodeClaim>> + use<'_> {
        self.claims_by_token.get(token)
    }

    /// The claims that were launched for a ProvisioningRequest, in any of its attempts.
    pub fn claims_for(&self, request: &Key) -> impl Iterator<Item = &Arc<NodeClaim>> + use<'_> {
        self.claims_by_request.get(request.as_str())
    }

    /// The active pods that are to take the room of a ProvisioningRequest.
    pub fn consumers_of(&self, request: &Key) -> impl Iterator<Item = &Arc<Pod>> + use<'_> {
        self.pods_by_request.get(request.as_str()).filter(|pod| pod.is_active())
    }

    /// The claim's node. If several nodes have its provider ID, none counts.
    pub fn node_of(&self, claim: &NodeClaim) -> Option<&Arc<Node>> {
        only(self.nodes_with(&claim.status.provider_id))
    }

    /// The node's claim. If several claims have its provider ID, none counts.
    pub fn claim_of(&self, node: &Node) -> Option<&Arc<NodeClaim>> {
        only(self.claims_with(&node.provider_id))
    }

    pub fn pool_of(&self, claim: &NodeClaim) -> Option<&Arc<NodePool>> {
        self.pools.get(claim.pool())
    }

    pub fn node_of_pod(&self, pod: &Pod) -> Option<&Arc<Node>> {
        self.node_named(pod.node.as_deref()?)
    }
}
