//! Zonal shifts. Nothing is launched in a zone that is shifted away from, and nothing there is terminated.

use std::collections::BTreeSet;
use std::time::Duration;

use fixedbitset::FixedBitSet;
use joiner_api::{NodeClaim, Requirement, keys};
use joiner_model::{Catalog, Key, Kind};

use crate::agenda::{Task, minutes};
use crate::{Engine, Report};

/// While the shifts cannot be read, the last answer stands for this long.
const MAX_AGE: Duration = minutes(30);

impl Engine {
    /// Empty if no class has a subnet there.
    pub(crate) fn zone_id(&self, zone: &str) -> &str {
        let mut zones = self.classes.values().filter_map(|state| state.resolved()).flat_map(|each| &each.catalog.zones);
        zones.find(|known| known.name == zone).map_or("", |known| &known.id)
    }

    pub(crate) fn is_shifted(&self, claim: &NodeClaim) -> bool {
        !self.shifted.is_empty() && claim.metadata.label(keys::ZONE_ID).is_some_and(|id| self.shifted.contains(id))
    }

    pub(crate) fn avoid_shifted_zones(&self, catalog: &Catalog, available: &mut FixedBitSet) {
        self.shifted
            .iter()
            .for_each(|id| available.difference_with(&catalog.passing(&Requirement::equals(keys::ZONE_ID, id))));
    }

    pub(crate) fn expire_shifts(&mut self) {
        if !self.shifted.is_empty() && self.is_due(self.shifts_read + MAX_AGE, Task::Shifts) {
            self.shift_to(BTreeSet::new());
        }
    }

    pub(crate) fn shift_to(&mut self, zones: BTreeSet<String>) {
        self.shifts_read = self.now;
        self.agenda.at(self.now + MAX_AGE, Task::Shifts);
        let before = std::mem::replace(&mut self.shifted, zones);
        for id in &before ^ &self.shifted {
            for pool in self.cluster.pools.values().cloned().collect::<Vec<_>>() {
                let Ok(class) = self.usable_class(&pool.class_ref().name) else { continue };
                let in_zone = Requirement::equals(keys::ZONE_ID, &id);
                let usable = class.catalog.meeting(pool.spec.template.spec.requirements.iter().chain([&in_zone]));
                let Some(zone) = usable.minimum().map(|offering| class.catalog.offering_key(offering).zone) else {
                    continue;
                };
                let report = match self.shifted.contains(&id) {
                    true => Report::error("zonal shift began")
                        .event("ZonalShiftActive")
                        .detail(format!("nothing is launched or terminated in {zone} ({id})")),
                    false => Report::info("zonal shift ended")
                        .event("ZonalShiftCleared")
                        .detail(format!("{zone} ({id}) is in use again")),
                };
                self.emit(report.about(Kind::NodePool, &pool.metadata));
            }
            self.cluster
                .claims
                .keys()
                .cloned()
                .collect::<Vec<Key>>()
                .iter()
                .for_each(|key| self.touch(Kind::NodeClaim, key));
            self.agenda.now(Task::Launch);
            self.provision_at_once();
            self.cluster_changed();
        }
    }
}
