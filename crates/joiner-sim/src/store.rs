//! Owns the API server's objects: versions, merge patches, finalizers and the garbage collection of claims. Every write
//! leaves a [`Change`], which `world` passes on to the scheduler, the watches and the checker.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_api::{NodeClaim, NodePool, Time};
use joiner_model::{Decoder, Key, Kind, Node, Object, Pod};
use json_patch::merge;
use serde_json::{Value, json};

/// A change, for the watches and the built-in controllers.
pub struct Change {
    pub kind: Kind,
    pub key: Key,
    pub old: Option<Object>,
    pub new: Option<Object>,
    pub version: u64,
}

#[derive(Default)]
pub struct Store {
    pub now: Time,
    version: u64,
    objects: BTreeMap<Kind, BTreeMap<Key, Object>>,
    /// The JSON of the objects that are patched.
    documents: BTreeMap<(Kind, Key), Value>,
    decoder: Decoder,
    pub changes: Vec<Change>,
}

impl Store {
    pub fn get(&self, kind: Kind, key: &Key) -> Option<&Object> {
        self.objects.get(&kind)?.get(key)
    }

    pub fn all(&self, kind: Kind) -> impl Iterator<Item = (&Key, &Object)> {
        self.objects.get(&kind).into_iter().flatten()
    }

    pub fn objects(&self) -> Vec<(Kind, Key, Object)> {
        let mut all = Vec::new();
        for (kind, objects) in &self.objects {
            all.extend(objects.iter().map(|(key, object)| (*kind, key.clone(), object.clone())));
        }
        all
    }

    pub fn keys(&self, kind: Kind) -> Vec<Key> {
        self.all(kind).map(|(key, _)| key.clone()).collect()
    }

    pub fn pod(&self, key: &Key) -> Option<&Arc<Pod>> {
        if let Object::Pod(pod) = self.get(Kind::Pod, key)? { Some(pod) } else { None }
    }

    pub fn node(&self, key: &Key) -> Option<Arc<Node>> {
        if let Object::Node(node) = self.get(Kind::Node, key)? { Some(node.clone()) } else { None }
    }

    pub fn pods(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.all(Kind::Pod).filter_map(|(_, object)| if let Object::Pod(pod) = object { Some(pod) } else { None })
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Arc<Node>> {
        self.all(Kind::Node).filter_map(|(_, object)| if let Object::Node(node) = object { Some(node) } else { None })
    }

    pub fn claims(&self) -> impl Iterator<Item = &Arc<NodeClaim>> {
        self.all(Kind::NodeClaim)
            .filter_map(|(_, object)| if let Object::Claim(claim) = object { Some(claim) } else { None })
    }

    pub fn pools(&self) -> impl Iterator<Item = &Arc<NodePool>> {
        self.all(Kind::NodePool)
            .filter_map(|(_, object)| if let Object::Pool(pool) = object { Some(pool) } else { None })
    }

    /// Stores an object as it is, or removes it.
    pub fn set(&mut self, kind: Kind, key: &Key, new: Option<Object>) {
        self.version += 1;
        let objects = self.objects.entry(kind).or_default();
        let old = match new.clone() {
            Some(object) => objects.insert(key.clone(), object),
            None => objects.remove(key),
        };
        if new.is_none() {
            self.documents.remove(&(kind, key.clone()));
        }
        self.changes.push(Change { kind, key: key.clone(), old, new, version: self.version });
    }

    pub fn put_pod(&mut self, mut pod: Pod) -> Arc<Pod> {
        pod.resource_version = (self.version + 1).to_string().into();
        if pod.uid.is_empty() {
            pod.uid = pod.resource_version.clone();
            pod.created = self.now;
        }
        let pod = Arc::new(pod);
        self.set(Kind::Pod, &pod.key, Some(Object::Pod(pod.clone())));
        pod
    }

    /// Returns the object as it was written, even if that completed its deletion.
    fn write(&mut self, kind: Kind, key: &Key, mut document: Value) -> Option<Object> {
        document["metadata"]["resourceVersion"] = json!((self.version + 1).to_string());
        let (_, object) = self.decoder.decode(kind, &document).ok()?;
        let is_finished = object.metadata().is_some_and(|meta| meta.is_deleting() && meta.finalizers.is_empty());
        self.documents.insert((kind, key.clone()), document);
        self.set(kind, key, (!is_finished).then(|| object.clone()));
        Some(object)
    }

    pub fn create(&mut self, kind: Kind, key: &Key, mut document: Value) -> Option<Object> {
        merge(
            &mut document["metadata"],
            &json!({"uid": format!("uid-{}", self.version), "generation": 1, "creationTimestamp": self.now}),
        );
        self.write(kind, key, document)
    }

    pub fn edit(&mut self, kind: Kind, key: &Key, patch: &Value) -> Option<Object> {
        let old = self.documents.get(&(kind, key.clone()))?;
        let mut document = old.clone();
        merge(&mut document, patch);
        document["metadata"]["resourceVersion"] = old["metadata"]["resourceVersion"].clone();
        if document == *old {
            return self.get(kind, key).cloned();
        }
        if document["spec"] != old["spec"] {
            document["metadata"]["generation"] = json!(old["metadata"]["generation"].as_u64().unwrap_or(0) + 1);
        }
        self.write(kind, key, document)
    }

    /// Applies a patch, and also drops whatever the new spec lacks.
    pub fn replace_spec(&mut self, kind: Kind, key: &Key, patch: &Value) {
        if let Some(document) = self.documents.get_mut(&(kind, key.clone())) {
            document["spec"] = Value::Null;
        }
        self.edit(kind, key, patch);
    }

    pub fn delete(&mut self, kind: Kind, key: &Key) -> Option<Object> {
        let object = self.get(kind, key)?.clone();
        if object.metadata()?.is_deleting() {
            Some(object)
        } else {
            self.edit(kind, key, &json!({"metadata": {"deletionTimestamp": self.now}}))
        }
    }

    /// Deletes the claims of pools that are gone.
    pub fn collect_garbage(&mut self) {
        let is_abandoned = |claim: &&Arc<NodeClaim>| {
            claim.metadata.owner_references.iter().any(|owner| self.pools().all(|pool| pool.metadata.uid != owner.uid))
        };
        for key in self.claims().filter(is_abandoned).map(|claim| Key::from(&claim.metadata)).collect::<Vec<_>>() {
            self.delete(Kind::NodeClaim, &key);
        }
    }
}
