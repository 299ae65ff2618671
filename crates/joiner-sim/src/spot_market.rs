//! Takes spot instances back at the rates that the Spot Instance Advisor gives their types. EC2 reclaims capacity by
//! type and zone, so all instances of one go together, and it has no capacity for a while.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::time::Duration;

use rustc_hash::FxBuildHasher;

use crate::events::Event;
use crate::world::World;

/// Each type and zone is drawn this often, and stays sold out for as long.
pub const DRAW_PERIOD: Duration = Duration::from_hours(1);
const DRAWS_PER_MONTH: f64 = 730.0;

impl World {
    /// The draw depends on the seed, the offering and the hour alone. So two runs of one seed meet the same market,
    /// whatever each has launched.
    fn is_reclaimed_now(&self, instance_type: &str, zone: &str) -> bool {
        let facts = self.scenario.region.types.iter().find(|facts| facts.name == instance_type);
        let Some(advice) = facts.and_then(|facts| facts.spot_advice) else { return false };
        let chance = 1.0 - (1.0 - advice.interruption_rate).powf(1.0 / DRAWS_PER_MONTH);
        let seed = FxBuildHasher.hash_one((self.scenario.seed, instance_type, zone, self.elapsed().as_secs()));
        fastrand::Rng::with_seed(seed).f64() < chance
    }

    pub fn draw_spot_reclaims(&mut self) {
        let mut account = self.aws.account();
        let mut offerings = BTreeSet::new();
        let mut doomed = Vec::new();
        for facts in account.live().map(|instance| &instance.facts) {
            if facts.is_spot && self.is_reclaimed_now(&facts.instance_type, &facts.zone) {
                offerings.insert(format!("{}/{}/spot", facts.instance_type, facts.zone));
                doomed.push(facts.id.clone());
            }
        }
        account.reclaimed = offerings;
        drop(account);
        self.outcome.figures.spot_interruptions += doomed.len();
        for id in doomed {
            self.warn_instance(id);
        }
        self.after(DRAW_PERIOD, Event::DrawSpotReclaims);
    }
}
