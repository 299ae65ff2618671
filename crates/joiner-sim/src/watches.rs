//! Carries the store's changes to each controller. A watch keeps its events in order, but it may stall, go silent or
//! start again with a list.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use joiner_api::Time;
use joiner_api::aws::AWS;
use joiner_engine::Input;
use joiner_model::Kind;

use crate::Sabotage;
use crate::controller::ControllerId;
use crate::events::Event;
use crate::network::LATENCY;
use crate::store::Change;
use crate::world::World;

pub const LONGEST_STALL: Duration = Duration::from_secs(25);
/// How long it takes to notice that a watch has gone silent.
const SILENCE: Duration = Duration::from_secs(45);
const RECONNECTION: Duration = Duration::from_secs(1);

/// The watches of one controller.
#[derive(Default)]
pub struct Watches {
    /// When the last event of each watch arrives. No later event may overtake it.
    last_arrival: BTreeMap<Kind, Time>,
    /// The watches that have started again, and whose list has not arrived yet.
    relisting: BTreeSet<Kind>,
}

impl Watches {
    pub fn finish_list(&mut self, kind: Kind) {
        self.relisting.remove(&kind);
    }

    /// A watch has at most one list under way.
    fn may_restart(&self, kind: Kind) -> bool {
        self.last_arrival.contains_key(&kind) && !self.relisting.contains(&kind)
    }
}

impl World {
    pub fn silence_connections(&mut self) {
        self.record_delay(SILENCE + RECONNECTION);
        let noticed = self.store.now + SILENCE;
        for id in self.controllers.keys().copied().collect::<Vec<_>>() {
            for kind in self.scenario.settings.features.kinds(&AWS) {
                self.at(noticed, Event::Deliver(id, Input::Unwatched(kind, true)));
                self.hold_watch(id, kind, noticed + RECONNECTION);
            }
            self.at(noticed + RECONNECTION, Event::Reconnect(id));
        }
    }

    /// Each watch is sound again once it has delivered all that it missed.
    pub fn reconnect(&mut self, id: ControllerId) {
        for kind in self.scenario.settings.features.kinds(&AWS) {
            self.send_on_watch(id, kind, Input::Unwatched(kind, false));
        }
    }

    fn hold_watch(&mut self, id: ControllerId, kind: Kind, until: Time) {
        if let Some(controller) = self.controllers.get_mut(&id) {
            let last = controller.watches.last_arrival.entry(kind).or_default();
            *last = until.max(*last);
        }
    }

    fn send_on_watch(&mut self, id: ControllerId, kind: Kind, input: Input) {
        let mut delay = LATENCY;
        if self.strikes(|faults| faults.stall_watch) {
            delay = Duration::from_millis(self.fault_rng.u64(500..LONGEST_STALL.as_millis() as u64));
            self.record_delay(delay);
        }
        let Some(controller) = self.controllers.get_mut(&id) else { return };
        let last = controller.watches.last_arrival.entry(kind).or_default();
        *last = (*last).max(self.store.now + delay).max(self.network.revoked_until());
        let arrival = *last;
        self.at(arrival, Event::Deliver(id, input));
    }

    pub fn relist(&mut self, id: ControllerId, kind: Kind) {
        let objects = self.store.all(kind).map(|(key, object)| (key.clone(), object.clone())).collect();
        if self.scenario.sabotage == Some(Sabotage::WriteOverlay) && kind == Kind::NodeClaim {
            // The list is old when it arrives, yet claims to have begun just then; the watch takes a while to correct
            // it.
            self.stall_watch(id, kind);
            self.send_on_watch(id, kind, Input::Listing(kind));
            self.send_on_watch(id, kind, Input::Listed(kind, objects));
            return self.stall_watch(id, kind);
        }
        self.after(Duration::ZERO, Event::Deliver(id, Input::Listing(kind)));
        self.send_on_watch(id, kind, Input::Listed(kind, objects));
    }

    fn stall_watch(&mut self, id: ControllerId, kind: Kind) {
        if let Some(controller) = self.controllers.get_mut(&id) {
            let last = controller.watches.last_arrival.entry(kind).or_default();
            *last = (*last).max(self.store.now) + Duration::from_secs(10);
        }
    }

    pub fn notify_controllers(&mut self, change: &Change) {
        let kind = change.kind;
        if !self.scenario.settings.features.kinds(&AWS).any(|watched| watched == kind) {
            return;
        }
        for id in self.controllers.keys().copied().collect::<Vec<_>>() {
            let input = match &change.new {
                Some(object) => Input::Changed(kind, change.key.clone(), object.clone()),
                None => Input::Removed(kind, change.key.clone(), change.version),
            };
            self.send_on_watch(id, kind, input);
        }
    }

    pub fn maybe_restart_watch(&mut self, kind: Kind) {
        for id in self.controllers.keys().copied().collect::<Vec<_>>() {
            let controller = &self.controllers[&id];
            if controller.watches.may_restart(kind)
                && controller.is_synced()
                && self.strikes(|faults| faults.restart_watch)
                && let Some(controller) = self.controllers.get_mut(&id)
            {
                controller.watches.relisting.insert(kind);
                self.relist(id, kind);
            }
        }
    }
}
