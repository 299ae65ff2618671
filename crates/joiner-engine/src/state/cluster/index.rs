//! An [`Index`] leads from a name to the objects that refer to it, such as from a node's name to its pods. `Cluster`
//! updates its indices whenever it stores an object.

use std::sync::Arc;

use joiner_model::Key;
use rustc_hash::FxHashMap;

/// The objects under each name are in the order of their keys.
pub struct Index<T>(FxHashMap<Box<str>, Vec<(Key, Arc<T>)>>);

impl<T> Default for Index<T> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<T> Index<T> {
    pub fn get(&self, name: &str) -> impl Iterator<Item = &Arc<T>> + use<'_, T> {
        self.0.get(name).into_iter().flatten().map(|(_, object)| object)
    }

    /// Moves an object from the name that it had to the one that it has now. An empty name is not indexed.
    pub fn update(&mut self, key: &Key, old: Option<&Arc<T>>, new: Option<&Arc<T>>, name_in: fn(&T) -> &str) {
        if let Some(name) = old.map(|old| name_in(old))
            && let Some(entries) = self.0.get_mut(name)
        {
            if let Ok(at) = entries.binary_search_by(|(other, _)| other.cmp(key)) {
                entries.remove(at);
            }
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
