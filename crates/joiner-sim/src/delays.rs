//! Owns the record of when the controller was kept from seeing or acting. Each fault adds to it, and `invariants`
//! excuses a stale decision only as far as this record explains it.

use std::collections::VecDeque;
use std::time::Duration;

use joiner_api::Time;

use crate::watches::LONGEST_STALL;
use crate::world::World;

/// A healthy controller sees a change, and acts on it, well within this.
const REACTION: Duration = Duration::from_secs(2);
/// No decision is older than this when its request leaves.
pub const MAX_STALENESS: Duration = Duration::from_secs(600);

/// A stalled watch, a slow or failed request, an outage, or an overlap of leaders.
struct Delay {
    start: Time,
    end: Time,
}

#[derive(Default)]
pub struct ControllerDelays {
    recent: VecDeque<Delay>,
    last_end: Time,
}

impl ControllerDelays {
    fn add(&mut self, now: Time, lasts: Duration) {
        while self.recent.front().is_some_and(|delay| delay.end + MAX_STALENESS < now) {
            self.recent.pop_front();
        }
        self.recent.push_back(Delay { start: now, end: now + lasts });
        self.last_end = self.last_end.max(now + lasts);
    }

    /// Since when one controller has been running normally. That lies ahead while a delay lasts.
    pub fn steady_since(&self) -> Time {
        self.last_end
    }

    /// A request that leaves now must take account of all that happened before this moment. One delay may have
    /// held up the request, and an earlier one the news on which it was decided.
    fn horizon(&self, now: Time) -> Time {
        self.start_of_delay(self.start_of_delay(now))
    }

    fn start_of_delay(&self, moment: Time) -> Time {
        let current = self.recent.iter().filter(|delay| moment <= delay.end + REACTION);
        current.map(|delay| delay.start).fold(moment, Time::min) - REACTION
    }
}

impl World {
    pub fn record_delay(&mut self, lasts: Duration) {
        self.delays.add(self.store.now, lasts);
    }

    pub fn horizon(&self) -> Time {
        self.delays.horizon(self.store.now)
    }

    /// Whether the random faults have stopped, and every watch has caught up.
    pub fn is_calm(&self) -> bool {
        let faults = &self.scenario.faults;
        let lag = if faults.stall_watch > 0.0 { LONGEST_STALL } else { Duration::ZERO };
        self.elapsed() > faults.until + lag && self.store.now > self.delays.steady_since()
    }
}
