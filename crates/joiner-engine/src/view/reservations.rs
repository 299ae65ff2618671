//! Works out how much of each capacity reservation is left, for `snapshot` and `launch_choices`.

use std::collections::BTreeMap;

use joiner_api::Time;

use crate::cloud::Stock;
use crate::objects::claims::reservation_of;
use crate::state::supply::classes::ClassState;
use crate::time::seconds;
use crate::view::View;

impl View<'_> {
    /// Returns the cloud's latest count for each reservation, less the claims that it cannot have included. The result
    /// is never more than the claims leave of the total.
    pub fn free_reservations(&self) -> BTreeMap<String, i64> {
        let mut stocks: BTreeMap<&str, (Time, Stock)> = BTreeMap::new();
        for class in self.supply.classes().values() {
            for (id, stock) in class.resolved().iter().flat_map(|resolved| &resolved.reservations) {
                if stocks.get(id.as_str()).is_none_or(|(read_at, _)| *read_at < class.read_at()) {
                    stocks.insert(id, (class.read_at(), *stock));
                }
            }
        }
        if stocks.is_empty() {
            return BTreeMap::new();
        }
        for claim in self.cluster.claims().values() {
            let Some((read_at, stock)) = reservation_of(claim, self.provider()).and_then(|id| stocks.get_mut(id))
            else {
                continue;
            };
            // Conditions are stored to the second.
            if claim.status.conditions.true_since("Launched").is_none_or(|launched| launched + seconds(1) >= *read_at) {
                stock.free -= 1;
            }
            stock.total -= 1;
        }
        stocks.into_iter().map(|(id, (_, stock))| (id.into(), stock.free.min(stock.total).max(0))).collect()
    }

    /// Whether the instances have been listed well after the class's reservations last changed. Only then can an
    /// instance whose reservation has ended be told from one whose reservation is no longer selected.
    pub fn are_instances_newer_than_reservations(&self, class: &ClassState) -> bool {
        self.supply.instances.asked_at() >= class.reservations_changed() + seconds(30)
    }
}
