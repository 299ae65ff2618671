//! An [`ObjectMap`] holds a numerous kind of object. Passes go through it in the order of the keys, so that they repeat
//! exactly. Lookups use a hash table, since searching a tree of thousands of names misses the processor's cache.

use std::borrow::Borrow;
use std::collections::{BTreeMap, btree_map};
use std::hash::Hash;
use std::sync::Arc;

use joiner_model::Key;
use rustc_hash::FxHashMap;

pub struct ObjectMap<T> {
    sorted: BTreeMap<Key, Arc<T>>,
    hashed: FxHashMap<Key, Arc<T>>,
}

impl<T> Default for ObjectMap<T> {
    fn default() -> Self {
        Self { sorted: BTreeMap::new(), hashed: FxHashMap::default() }
    }
}

impl<T> ObjectMap<T> {
    /// Stores an object or removes it, and returns the one that was there before.
    pub(super) fn set(&mut self, key: &Key, object: Option<Arc<T>>) -> Option<Arc<T>> {
        let Some(object) = object else {
            self.sorted.remove(key);
            return self.hashed.remove(key);
        };
        self.sorted.insert(key.clone(), object.clone());
        self.hashed.insert(key.clone(), object)
    }

    pub fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<&Arc<T>>
    where
        Key: Borrow<Q>,
    {
        self.hashed.get(key)
    }

    pub fn contains_key<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> bool
    where
        Key: Borrow<Q>,
    {
        self.hashed.contains_key(key)
    }

    pub fn len(&self) -> usize {
        self.sorted.len()
    }

    pub fn is_empty(&self) -> bool {
        self.sorted.is_empty()
    }

    pub fn iter(&self) -> btree_map::Iter<'_, Key, Arc<T>> {
        self.sorted.iter()
    }

    pub fn keys(&self) -> btree_map::Keys<'_, Key, Arc<T>> {
        self.sorted.keys()
    }

    pub fn values(&self) -> btree_map::Values<'_, Key, Arc<T>> {
        self.sorted.values()
    }

    pub fn to_hash_map(&self) -> FxHashMap<Key, Arc<T>> {
        self.hashed.clone()
    }
}
