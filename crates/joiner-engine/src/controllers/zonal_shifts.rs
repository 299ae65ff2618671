//! Closes the zones that a zonal shift has moved away from, and opens them again. The polls controller asks the cloud
//! for the shifts, and `state::supply::closed_zones` keeps them.

use std::collections::BTreeSet;
use std::time::Duration;

use joiner_api::{NodePool, Requirement, Time};

use crate::outbox::Outbox;
use crate::outbox::queue::Task;
use crate::report::Report;
use crate::state::State;
use crate::time::minutes;
use crate::view::View;

/// While the shifts cannot be read, the last answer stands for this long.
const MAX_AGE: Duration = minutes(30);

#[derive(Default)]
pub struct ZonalShiftController {
    last_answer: Time,
}

impl ZonalShiftController {
    pub fn expire(&mut self, state: &mut State, out: &mut Outbox) {
        if !state.supply.closed_zones.is_empty() && !out.wait_until(self.last_answer + MAX_AGE, Task::ExpireShifts) {
            self.on_zones(BTreeSet::new(), state, out);
        }
    }

    /// The `zones` are the IDs of all that are closed now.
    pub fn on_zones(&mut self, zones: BTreeSet<String>, state: &mut State, out: &mut Outbox) {
        self.last_answer = state.now;
        out.enqueue_after(MAX_AGE, Task::ExpireShifts);
        for id in state.supply.closed_zones.replace(zones) {
            let view = state.view();
            for pool in view.cluster.pools().values() {
                report_shift(pool, &id, view, out);
            }
            out.enqueue_for_all_claims(view);
            out.enqueue(Task::Launch);
            out.provision_at_once();
            out.cluster_changed(view);
        }
    }
}

/// Only a pool that can launch in the zone gets an Event.
fn report_shift(pool: &NodePool, id: &str, view: View, out: &mut Outbox) {
    let Ok(class) = view.usable_class(&pool.class_ref().name) else { return };
    let Some(zone_id_label) = view.provider().labels.zone_id else { return };
    let in_zone = Requirement::equals(zone_id_label, id);
    let usable = class.catalog.meeting(pool.spec.template.spec.requirements.iter().chain([&in_zone]));
    let Some(zone) = usable.minimum().map(|offering| class.catalog.offering_key(offering).zone) else { return };
    let report = if view.supply.closed_zones.contains(id) {
        Report::error("zonal shift began")
            .event("ZonalShiftActive")
            .detail(format!("nothing is launched or terminated in {zone} ({id})"))
    } else {
        Report::info("zonal shift ended").event("ZonalShiftCleared").detail(format!("{zone} ({id}) is in use again"))
    };
    out.emit(report.about_pool(pool));
}
