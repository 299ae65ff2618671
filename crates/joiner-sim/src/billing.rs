//! The hourly bill: list and spot prices, with the fixed costs and the commitments that the cluster declares.

use joiner_engine::ClusterOptions;
use joiner_model::CapacityType;
use joiner_model::limits::charge;

use crate::world::World;

impl World {
    pub fn hourly_bill(&self) -> f64 {
        let (account, ClusterOptions { node_cost, commitments, .. }) = (self.aws.account(), &self.options);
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
                node.offering_key().is_some_and(|machine| machine.capacity_type == CapacityType::OnDemand)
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
                (*left, uncovered) = (*left - (share * amount) as i64, uncovered - share);
                bill -= instance.price * share * commitment.discount;
            }
        }
        bill
    }
}
