//! Capacity reservations: how much of each is left, and what becomes of a node whose reservation ends.

use std::collections::BTreeMap;

use joiner_api::{NodeClaim, Operator, Time, keys};
use joiner_model::{CapacityType, Kind, Node, RESERVATION_LABELS};

use crate::agenda::seconds;
use crate::cloud::{Instance, Stock};
use crate::{Engine, Report};

/// The reservation that the claim's instance is in, or the only one that it can be launched in.
pub fn reservation_of(claim: &NodeClaim) -> Option<&str> {
    if claim.is_launched() {
        return claim.metadata.label(keys::RESERVATION);
    }
    let mut tests = claim.spec.requirements.iter();
    let only =
        tests.find(|test| test.key == keys::RESERVATION && test.operator == Operator::In && test.values.len() == 1);
    Some(&only?.values[0])
}

impl Engine {
    /// EC2's latest count, less the claims that it cannot have included; and never more than the claims leave of the total.
    pub(crate) fn free_reservations(&self) -> BTreeMap<String, i64> {
        let mut stocks: BTreeMap<&str, (Time, Stock)> = BTreeMap::new();
        for state in self.classes.values() {
            for (id, stock) in state.resolved().iter().flat_map(|resolved| &resolved.reservations) {
                if stocks.get(id.as_str()).is_none_or(|(read_at, _)| *read_at < state.read_at) {
                    stocks.insert(id, (state.read_at, *stock));
                }
            }
        }
        for claim in self.cluster.claims.values().take(if stocks.is_empty() { 0 } else { usize::MAX }) {
            let Some((read_at, stock)) = reservation_of(claim).and_then(|id| stocks.get_mut(id)) else { continue };
            let launched = claim.status.conditions.true_since("Launched");
            // Conditions are stored to the second.
            stock.free -= i64::from(launched.is_none_or(|launched| launched + seconds(1) >= *read_at));
            stock.total -= 1;
        }
        stocks.into_iter().map(|(id, (_, stock))| (id.into(), stock.free.min(stock.total).max(0))).collect()
    }

    /// Reads the counts again once a claim that held a reservation is gone.
    pub(crate) fn release_reservation(&mut self, claim: &NodeClaim) {
        let class = self.classes.get_mut(&claim.spec.node_class_ref.name.as_str().into());
        if let Some(class) = class.filter(|_| claim.is_launched() && reservation_of(claim).is_some()) {
            class.refresh_by(self.now + seconds(2));
        }
    }

    /// Drains a node whose capacity block is ending, and relabels one that runs on demand now. Returns whether either is
    /// under way.
    pub(crate) fn follow_reservation(&mut self, claim: &NodeClaim) -> bool {
        let Some(id) = reservation_of(claim).filter(|_| claim.is_launched()) else { return false };
        let class = self.classes.get(&claim.spec.node_class_ref.name.as_str().into());
        let mut listed =
            class.and_then(|class| class.resolved()).into_iter().flat_map(|each| &each.status.capacity_reservations);
        match listed.find(|each| each.id == id).map(|each| each.is_expiring()) {
            Some(true) => {
                let report =
                    Report::info("deleting nodeclaim of an expiring capacity block").event("CapacityBlockExpiring");
                self.give_up(claim, "capacity_block_expired", report.detail(format!("{id} ends within 40 minutes")));
                return true;
            }
            None if class.is_some_and(|class| self.collector.listed_at < class.reservations_changed + seconds(30)) => {
                self.collect_soon()
            }
            _ => {}
        }
        let instance = self.collector.instances.get(&claim.status.provider_id);
        if instance.is_none_or(|instance| instance.machine.capacity_type != CapacityType::OnDemand) {
            return false;
        }
        let demote = |labels: &mut joiner_api::Labels| {
            labels.retain(|key, _| !RESERVATION_LABELS.contains(&key.as_str()));
            labels.insert(keys::CAPACITY_TYPE.into(), CapacityType::OnDemand.label().into());
        };
        // The node goes first: once the claim is relabelled, nothing is left to show that the node must be.
        if let Some(node) = self.cluster.node_of(claim).cloned() {
            let mut next = Node::clone(&node);
            demote(&mut next.metadata.labels);
            if self.save_node(&node, &next, Vec::new()) {
                return true;
            }
        }
        let mut next = claim.clone();
        demote(&mut next.metadata.labels);
        let report = Report::info("reserved node runs on demand now").about(Kind::NodeClaim, &claim.metadata);
        self.save_claim(claim, &next, vec![report.detail(format!("its reservation {id} has ended")).into()])
    }

    /// Whether the instance is in a reservation that its class does not select. One that has ended also drops out of
    /// the class, so this is `None` until the instance has been read well after that.
    pub(crate) fn is_in_foreign_reservation(&self, instance: &Instance, class: &str) -> Option<bool> {
        let state = self.classes.get(&class.into())?;
        let selected = &state.resolved()?.status.capacity_reservations;
        match &instance.machine.reservation {
            Some(id) if selected.iter().all(|each| each.id != *id) => {
                (self.collector.listed_at >= state.reservations_changed + seconds(30)).then_some(true)
            }
            _ => Some(false),
        }
    }
}
