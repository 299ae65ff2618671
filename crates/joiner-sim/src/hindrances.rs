//! When the controller was kept from seeing or acting. Exemptions that blame a fault are measured against this record.

use std::collections::VecDeque;
use std::time::Duration;

use joiner_api::Time;

use crate::controller::LONGEST_STALL;
use crate::world::World;

/// A healthy controller sees a change, and acts on it, well within this.
const REACTION: Duration = Duration::from_secs(2);
/// No decision is older than this when its request leaves.
pub const MAX_STALENESS: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Hindrances {
    /// The start and the end of each stall, delay, outage or overlap of leaders.
    recent: VecDeque<(Time, Time)>,
    last_end: Time,
}

impl Hindrances {
    fn add(&mut self, now: Time, lasts: Duration) {
        while self.recent.front().is_some_and(|(_, end)| *end + MAX_STALENESS < now) {
            self.recent.pop_front();
        }
        self.recent.push_back((now, now + lasts));
        self.last_end = self.last_end.max(now + lasts);
    }

    /// Since when one controller has been running normally. That lies ahead while a hindrance lasts.
    pub fn steady_since(&self) -> Time {
        self.last_end
    }

    /// A request that leaves now must take account of all that happened before this moment. One hindrance may have
    /// delayed the request, and an earlier one the news on which it was decided.
    fn horizon(&self, now: Time) -> Time {
        self.start_of_hindrance(self.start_of_hindrance(now))
    }

    fn start_of_hindrance(&self, moment: Time) -> Time {
        let current = self.recent.iter().filter(|(_, end)| moment <= *end + REACTION);
        current.map(|(start, _)| *start).fold(moment, Time::min) - REACTION
    }
}

impl World {
    pub fn hinder(&mut self, lasts: Duration) {
        self.hindrances.add(self.store.now, lasts);
    }

    pub fn horizon(&self) -> Time {
        self.hindrances.horizon(self.store.now)
    }

    /// Whether the random faults have stopped, and every watch has caught up.
    pub fn is_calm(&self) -> bool {
        let faults = &self.scenario.faults;
        let lag = if faults.stall_watch > 0.0 { LONGEST_STALL } else { Duration::ZERO };
        self.elapsed() > faults.until + lag && self.store.now > self.hindrances.steady_since()
    }
}
