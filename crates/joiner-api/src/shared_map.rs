//! A [`SharedMap`] is a sorted map whose copies share their entries until one of them changes.
//!
//! The engine copies a node or a claim whenever it works out what that should look like, and most copies never differ.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::collections::{BTreeMap, btree_map};
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

type Entries<V> = BTreeMap<String, V>;

/// It is used like a `BTreeMap`. An empty one allocates nothing.
#[derive(Clone)]
pub struct SharedMap<V: 'static>(Option<Arc<Entries<V>>>);

impl<V> SharedMap<V> {
    pub const fn new() -> Self {
        Self(None)
    }

    pub fn is_empty(&self) -> bool {
        self.0.as_ref().is_none_or(|entries| entries.is_empty())
    }

    /// Exchanges the entries for the equal ones that `share` returns, which other maps may hold too.
    pub fn share_through(&mut self, share: impl FnOnce(Arc<Entries<V>>) -> Arc<Entries<V>>) {
        self.0 = self.0.take().map(share);
    }
}

/// These methods hide those of `BTreeMap`, so that a change which changes nothing makes no copy.
impl<V: Clone + PartialEq> SharedMap<V> {
    pub fn insert(&mut self, key: String, value: V) -> Option<V> {
        if self.get(&key) == Some(&value) { Some(value) } else { self.deref_mut().insert(key, value) }
    }

    pub fn remove(&mut self, key: &str) -> Option<V> {
        if self.contains_key(key) { self.deref_mut().remove(key) } else { None }
    }
}

impl<V> Default for SharedMap<V> {
    fn default() -> Self {
        Self::new()
    }
}

impl<V> Deref for SharedMap<V> {
    type Target = Entries<V>;

    fn deref(&self) -> &Entries<V> {
        self.0.as_deref().unwrap_or(const { &BTreeMap::new() })
    }
}

impl<V: Clone> DerefMut for SharedMap<V> {
    fn deref_mut(&mut self) -> &mut Entries<V> {
        Arc::make_mut(self.0.get_or_insert_default())
    }
}

impl<V: PartialEq> PartialEq for SharedMap<V> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(&**self, &**other) || **self == **other
    }
}

impl<V: Eq> Eq for SharedMap<V> {}

impl<V: Ord> PartialOrd for SharedMap<V> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<V: Ord> Ord for SharedMap<V> {
    fn cmp(&self, other: &Self) -> Ordering {
        (**self).cmp(&**other)
    }
}

impl<V: Hash> Hash for SharedMap<V> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (**self).hash(state);
    }
}

impl<V: fmt::Debug> fmt::Debug for SharedMap<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

impl<V> From<Entries<V>> for SharedMap<V> {
    fn from(entries: Entries<V>) -> Self {
        Self((!entries.is_empty()).then(|| Arc::new(entries)))
    }
}

impl<V, const N: usize> From<[(String, V); N]> for SharedMap<V> {
    fn from(entries: [(String, V); N]) -> Self {
        BTreeMap::from(entries).into()
    }
}

impl<V> FromIterator<(String, V)> for SharedMap<V> {
    fn from_iter<I: IntoIterator<Item = (String, V)>>(entries: I) -> Self {
        BTreeMap::from_iter(entries).into()
    }
}

impl<V: Clone> IntoIterator for SharedMap<V> {
    type Item = (String, V);
    type IntoIter = btree_map::IntoIter<String, V>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.map(Arc::unwrap_or_clone).unwrap_or_default().into_iter()
    }
}

impl<'a, V> IntoIterator for &'a SharedMap<V> {
    type Item = (&'a String, &'a V);
    type IntoIter = btree_map::Iter<'a, String, V>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<'a, V: Clone> IntoIterator for &'a mut SharedMap<V> {
    type Item = (&'a String, &'a mut V);
    type IntoIter = btree_map::IterMut<'a, String, V>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter_mut()
    }
}

impl<V: Serialize> Serialize for SharedMap<V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (**self).serialize(serializer)
    }
}

impl<'de, V: Deserialize<'de>> Deserialize<'de> for SharedMap<V> {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        Entries::deserialize(source).map(Self::from)
    }
}

impl<V: JsonSchema> JsonSchema for SharedMap<V> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        Entries::<V>::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        Entries::<V>::json_schema(generator)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_shares_its_entries_until_it_differs() {
        let original = SharedMap::from([("a".to_owned(), 1)]);
        let mut copy = original.clone();
        assert_eq!((copy.insert("a".into(), 1), copy.remove("b")), (Some(1), None));
        assert!(std::ptr::eq(&*copy, &*original));

        assert_eq!(copy.remove("a"), Some(1));
        assert_eq!((original["a"], copy), (1, SharedMap::new()));
    }
}
