//! Keeps one copy of each distinct value that is still in use, since most objects of a large cluster are much alike.

use std::hash::Hash;
use std::sync::Arc;

use rustc_hash::FxHashSet;

#[derive(Clone, Debug)]
pub(super) struct Shared<T: ?Sized> {
    values: FxHashSet<Arc<T>>,
    sweep_at: usize,
}

impl<T: ?Sized> Default for Shared<T> {
    fn default() -> Self {
        Self { values: FxHashSet::default(), sweep_at: 0 }
    }
}

impl<T: Eq + Hash + ?Sized> Shared<T> {
    pub fn share(&mut self, value: impl Into<Arc<T>>) -> Arc<T> {
        let value = value.into();
        if let Some(known) = self.values.get(&value) {
            return known.clone();
        }
        if self.values.len() >= self.sweep_at {
            self.values.retain(|known| Arc::strong_count(known) > 1);
            self.sweep_at = 2 * self.values.len() + 64;
        }
        self.values.insert(value.clone());
        value
    }
}
