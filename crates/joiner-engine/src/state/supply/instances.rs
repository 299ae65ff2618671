//! Holds the cluster's running instances, as garbage collection last listed them. Drift and registration read them too.

use std::collections::BTreeMap;

use joiner_api::Time;

use crate::cloud::Instance;

#[derive(Default)]
pub struct InstanceList {
    by_provider_id: BTreeMap<String, Instance>,
    /// When the list was asked for.
    asked_at: Time,
    orphans: usize,
}

impl InstanceList {
    pub fn get(&self, provider_id: &str) -> Option<&Instance> {
        self.by_provider_id.get(provider_id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Instance> {
        self.by_provider_id.values()
    }

    pub fn asked_at(&self) -> Time {
        self.asked_at
    }

    /// How many of the instances no claim records.
    pub fn orphans(&self) -> usize {
        self.orphans
    }

    pub fn set_orphans(&mut self, count: usize) {
        self.orphans = count;
    }

    /// Stores a new list, and returns the one before it.
    pub fn replace(&mut self, asked_at: Time, instances: Vec<Instance>) -> InstanceList {
        let by_provider_id = instances.into_iter().map(|instance| (instance.provider_id.clone(), instance)).collect();
        std::mem::replace(self, Self { by_provider_id, asked_at, orphans: self.orphans })
    }
}
