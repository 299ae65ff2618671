//! The cluster as last observed or written, with the indices that the tasks need.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_api::{CapacityBuffer, Ec2NodeClass, NodeClaim, NodeOverlay, NodePool};
use joiner_model::{Key, Kind, Node, Object, Phase, Pod, SupportingObjects, Unreadable};
use rustc_hash::FxHashMap;

/// From a name to the objects that refer to it, in the order of their keys.
struct Index<T>(FxHashMap<Box<str>, Vec<(Key, Arc<T>)>>);

impl<T> Default for Index<T> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<T> Index<T> {
    fn get(&self, name: &str) -> impl Iterator<Item = &Arc<T>> + use<'_, T> {
        self.0.get(name).into_iter().flatten().map(|(_, object)| object)
    }

    fn update(&mut self, key: &Key, old: Option<&Arc<T>>, new: Option<&Arc<T>>, name_in: fn(&T) -> &str) {
        if let Some(name) = old.map(|old| name_in(old))
            && let Some(entries) = self.0.get_mut(name)
        {
            entries.binary_search_by(|(other, _)| other.cmp(key)).into_iter().for_each(|at| drop(entries.remove(at)));
            if entries.is_empty() {
                self.0.remove(name);
            }
        }
        if let Some(new) = new.filter(|new| !name_in(new).is_empty()) {
            let entries = self.0.entry(name_in(new).into()).or_default();
            entries.insert(entries.partition_point(|(other, _)| other < key), (key.clone(), new.clone()));
        }
    }
}

#[derive(Default)]
pub struct Cluster {
    pub pods: FxHashMap<Key, Arc<Pod>>,
    /// Pods that wait for a node.
    pub pending: BTreeSet<Key>,
    pub nodes: BTreeMap<Key, Arc<Node>>,
    /// Only managed ones, here and in `pools`. A claim with no resource version is a draft, not yet created.
    pub claims: BTreeMap<Key, Arc<NodeClaim>>,
    pub unlaunched: BTreeSet<Key>,
    pub pools: BTreeMap<Key, Arc<NodePool>>,
    pub classes: BTreeMap<Key, Arc<Ec2NodeClass>>,
    pub overlays: BTreeMap<Key, Arc<NodeOverlay>>,
    pub buffers: BTreeMap<Key, Arc<CapacityBuffer>>,
    pub supporting: SupportingObjects,
    /// The objects that exist and do not decode.
    pub unreadable: BTreeMap<(Kind, Key), Arc<Unreadable>>,
    pods_by_node: Index<Pod>,
    nodes_by_provider: Index<Node>,
    claims_by_provider: Index<NodeClaim>,
    claims_by_pool: Index<NodeClaim>,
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

pub fn is_draft(claim: &NodeClaim) -> bool {
    claim.metadata.resource_version.is_empty()
}

impl Cluster {
    pub fn set_pod(&mut self, key: &Key, pod: Option<Arc<Pod>>) -> Option<Arc<Pod>> {
        // Taken out first, so that the map shares the new pod's key and does not keep the old one's.
        let old = self.pods.remove(key);
        self.pods.extend(pod.clone().map(|pod| (pod.key.clone(), pod)));
        self.pods_by_node.update(key, old.as_ref(), pod.as_ref(), |pod| pod.node.as_deref().unwrap_or_default());
        mark(&mut self.pending, key, pod.as_ref().is_some_and(|pod| pod.needs_node()));
        if let Some(pod) = pod {
            self.supporting.insert(key.clone(), Object::Pod(pod));
        } else if let Some(old) = &old {
            self.supporting.replace_observed_daemon(old, self.pods.values());
        }
        old
    }

    pub fn set_node(&mut self, key: &Key, node: Option<Arc<Node>>) -> Option<Arc<Node>> {
        let old = store(&mut self.nodes, key, node.clone());
        self.nodes_by_provider.update(key, old.as_ref(), node.as_ref(), |node| &node.provider_id);
        old
    }

    pub fn set_claim(&mut self, key: &Key, claim: Option<Arc<NodeClaim>>) -> Option<Arc<NodeClaim>> {
        let old = store(&mut self.claims, key, claim.clone());
        self.claims_by_provider.update(key, old.as_ref(), claim.as_ref(), |claim| &claim.status.provider_id);
        self.claims_by_pool.update(key, old.as_ref(), claim.as_ref(), NodeClaim::pool);
        mark(&mut self.unlaunched, key, claim.is_some_and(|claim| !claim.is_launched()));
        old
    }

    pub fn set_pool(&mut self, key: &Key, pool: Option<Arc<NodePool>>) -> Option<Arc<NodePool>> {
        store(&mut self.pools, key, pool)
    }

    pub fn set_class(&mut self, key: &Key, class: Option<Arc<Ec2NodeClass>>) -> Option<Arc<Ec2NodeClass>> {
        store(&mut self.classes, key, class)
    }

    pub fn set_unreadable(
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
            Kind::EC2NodeClass => self.classes.keys().cloned().collect(),
            Kind::NodeOverlay => self.overlays.keys().cloned().collect(),
            Kind::CapacityBuffer => self.buffers.keys().cloned().collect(),
            _ => self.supporting.keys(kind),
        }
    }

    /// Of the kinds that Joiner writes as a whole.
    pub fn whole(&self, kind: Kind, key: &Key) -> Option<Object> {
        match kind {
            Kind::Node => self.nodes.get(key).cloned().map(Object::Node),
            Kind::NodeClaim => self.claims.get(key).cloned().map(Object::Claim),
            Kind::NodePool => self.pools.get(key).cloned().map(Object::Pool),
            Kind::EC2NodeClass => self.classes.get(key).cloned().map(Object::Class),
            Kind::NodeOverlay => self.overlays.get(key).cloned().map(Object::Overlay),
            Kind::CapacityBuffer => self.buffers.get(key).cloned().map(Object::Buffer),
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

    pub fn nodes_with(&self, provider_id: &str) -> impl Iterator<Item = &Arc<Node>> + use<'_> {
        self.nodes_by_provider.get(provider_id)
    }

    pub fn claims_with(&self, provider_id: &str) -> impl Iterator<Item = &Arc<NodeClaim>> + use<'_> {
        self.claims_by_provider.get(provider_id)
    }

    pub fn claims_in(&self, pool: &str) -> impl Iterator<Item = &Arc<NodeClaim>> + use<'_> {
        self.claims_by_pool.get(pool)
    }

    /// Several count as none, here and in `claim_of`.
    pub fn node_of(&self, claim: &NodeClaim) -> Option<&Arc<Node>> {
        only(self.nodes_with(&claim.status.provider_id))
    }

    pub fn claim_of(&self, node: &Node) -> Option<&Arc<NodeClaim>> {
        only(self.claims_with(&node.provider_id))
    }

    pub fn pool_of(&self, claim: &NodeClaim) -> Option<&Arc<NodePool>> {
        self.pools.get(&claim.pool().into())
    }
}

fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}
