//! Holds what can be launched and at what price, and what is running in the cloud.
//!
//! A class's catalogue comes from the cloud (`classes`), and is corrected by what real nodes have shown
//! (`corrections`). NodeOverlays turn that into each pool's own catalogue (`overlays`). Of its offerings, a pool then
//! avoids those that have failed to launch (`exclusions`) or are in a closed zone (`closed_zones`), and tries last
//! those whose nodes have failed to start (`startups`).

pub mod classes;
pub mod closed_zones;
pub mod corrections;
pub mod exclusions;
pub mod instances;
pub mod overlays;
pub mod pools;
pub mod startups;

use std::collections::BTreeMap;
use std::time::Duration;

use joiner_api::{Meta, ProviderInfo};
use joiner_model::Key;

use self::classes::ClassState;
use self::closed_zones::ClosedZones;
use self::instances::InstanceList;
use self::overlays::Overlays;
use self::pools::PoolState;
use crate::options::cluster::ClusterOptions;
use crate::time::minutes;

/// How long a zone that has failed stays unproven. This is long, because each test of a zone by a move with several
/// replacements wastes the others.
const UNPROVEN_FOR: Duration = minutes(6 * 60);

#[derive(Default)]
pub struct Supply {
    classes: BTreeMap<Key, ClassState>,
    /// Claims that belong to no pool share the state of the empty name.
    pools: BTreeMap<Key, PoolState>,
    options: ClusterOptions,
    pub overlays: Overlays,
    pub closed_zones: ClosedZones,
    pub instances: InstanceList,
}

impl Supply {
    pub fn classes(&self) -> &BTreeMap<Key, ClassState> {
        &self.classes
    }

    pub fn class(&self, name: &str) -> Option<&ClassState> {
        self.classes.get(name)
    }

    pub fn class_mut(&mut self, name: &str) -> Option<&mut ClassState> {
        self.classes.get_mut(name)
    }

    pub fn insert_class(&mut self, key: &Key, class: ClassState) {
        self.classes.insert(key.clone(), class);
    }

    pub fn remove_class(&mut self, key: &Key) {
        self.classes.remove(key);
    }

    pub fn pools(&self) -> &BTreeMap<Key, PoolState> {
        &self.pools
    }

    pub fn pool(&self, name: &str) -> Option<&PoolState> {
        self.pools.get(name)
    }

    /// A pool that has no state yet gets an empty one.
    pub fn pool_mut(&mut self, name: &str) -> &mut PoolState {
        self.pools.entry(name.into()).or_default()
    }

    pub fn remove_pool(&mut self, key: &Key) {
        if !key.name().is_empty() {
            self.pools.remove(key);
        }
    }

    /// The settings on the namespace kube-system.
    pub fn options(&self) -> &ClusterOptions {
        &self.options
    }

    /// Reads the settings again, and returns whether they have changed.
    pub fn read_options(&mut self, namespace: &Meta, provider: &ProviderInfo) -> bool {
        let options = ClusterOptions::read(namespace, &self.options, provider);
        let has_changed = options != self.options;
        self.options = options;
        has_changed
    }
}
