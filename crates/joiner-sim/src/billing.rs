//! Works out the hourly bill from list and spot prices, with the fixed costs and the commitments that the cluster
//! declares. `world` adds it up over time with a [`Meter`].

use joiner_api::Time;
use joiner_api::aws::AWS;
use joiner_engine::ClusterOptions;
use joiner_model::CapacityType;
use joiner_model::limits::charge;

use crate::world::World;

/// The current hourly rate, and since when it has applied.
pub struct Meter {
    usd_per_hour: f64,
    since: Time,
}

impl Meter {
    pub fn new(start: Time) -> Self {
        Self { usd_per_hour: 0.0, since: start }
    }

    pub fn usd_per_hour(&self) -> f64 {
        self.usd_per_hour
    }

    /// Starts a new rate, and returns the dollars that were spent at the old one.
    pub fn change_rate(&mut self, usd_per_hour: f64, now: Time) -> f64 {
        let spent = self.usd_per_hour * now.since(self.since).as_secs_f64() / 3600.0;
        *self = Self { usd_per_hour, since: now };
        spent
    }
}

impl World {
    pub fn hourly_bill(&self) -> f64 {
        let account = self.aws.account();
        let ClusterOptions { node_cost, commitments, .. } = &self.options;
        let mut left: Vec<i64> = commitments.iter().map(|commitment| commitment.quantity).collect();
        let mut bill = 0.0;
        for instance in account.live().filter(|instance| instance.price > 0.0) {
            bill += instance.price + node_cost;
            let node = self
                .node_of_instance
                .get(&instance.facts.id)
                .filter(|_| !left.is_empty())
                .and_then(|key| self.store.node(key));
            let Some(node) = node.filter(|node| {
                node.offering_key(&AWS).is_some_and(|offering| offering.capacity_type == CapacityType::OnDemand)
            }) else {
                continue;
            };
            let covering = commitments
                .iter()
                .zip(&mut left)
                .filter(|(each, _)| each.covers.iter().all(|test| test.matches(&node.metadata.labels)));
            let mut uncovered = 1.0_f64;
            for (commitment, left) in covering {
                let amount = charge(commitment.unit, &node.capacity, instance.price, false).max(1) as f64;
                let share = uncovered.min(*left as f64 / amount);
                *left -= (share * amount) as i64;
                uncovered -= share;
                bill -= instance.price * share * commitment.discount;
            }
        }
        bill
    }
}
