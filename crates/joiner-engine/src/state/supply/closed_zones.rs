//! Holds the zones that a zonal shift has closed, as `controllers::zonal_shifts` last heard of them. Nothing is
//! launched or terminated in them.

use std::collections::BTreeSet;

use fixedbitset::FixedBitSet;
use joiner_api::Requirement;
use joiner_model::Catalog;

#[derive(Default)]
pub struct ClosedZones {
    ids: BTreeSet<String>,
}

impl ClosedZones {
    pub fn is_empty(&self) -> bool {
        self.ids.is_empty()
    }

    pub fn contains(&self, id: &str) -> bool {
        self.ids.contains(id)
    }

    /// Returns the IDs of the zones that have been closed or opened by this.
    pub fn replace(&mut self, ids: BTreeSet<String>) -> BTreeSet<String> {
        let changed = &self.ids ^ &ids;
        self.ids = ids;
        changed
    }

    pub fn remove_from(&self, catalog: &Catalog, available: &mut FixedBitSet) {
        for id in &self.ids {
            if let Some(key) = catalog.provider.labels.zone_id {
                available.difference_with(&catalog.passing(&Requirement::equals(key, id)));
            }
        }
    }
}
