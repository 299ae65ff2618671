//! Checks pools' limits, the cluster's caps and the on-demand share, whichever of a node's alternatives is launched.
//!
//! A plan is checked as one [`Step`], and a set of moves as one step for each.

use joiner_model::limits::{Footprint, SPOT_CPU, is_cap};
use joiner_model::{CapacityType, OfferingId, PlannedNode, Pool, Snapshot};

/// Nodes that come and go together.
pub struct Step<'a> {
    pub launches: &'a [PlannedNode],
    /// The nodes that go, each with the index of its pool if that is in the snapshot.
    pub removes: Vec<(Option<usize>, &'a Footprint)>,
    /// Whether the nodes must go even if that costs their pool its on-demand share.
    pub is_for_drift: bool,
}

pub fn footprint(pool: &Pool, id: OfferingId) -> Footprint {
    let offering = &pool.catalog.offerings[id];
    let capacity = pool.catalog.instance_type(id).capacity.clone();
    Footprint { capacity, price: offering.price, is_spot: offering.capacity_type == CapacityType::Spot }
}

impl Step<'_> {
    /// The most that it can add to what counts against one limit of a pool.
    fn growth(&self, snapshot: &Snapshot, pool: usize, limit: &str) -> i64 {
        let counts = |own: Option<usize>| is_cap(limit) || own == Some(pool);
        let mut growth = 0;
        for node in self.launches.iter().filter(|node| counts(Some(node.pool))) {
            let charges = node.alternatives.iter().map(|id| footprint(&snapshot.pools[node.pool], *id).charge(limit));
            growth += charges.max().unwrap_or(0);
        }
        for (_, removed) in self.removes.iter().filter(|(own, _)| counts(*own)) {
            growth -= removed.charge(limit);
        }
        growth
    }

    /// The least that it can add to the millicores that a pool has on demand beyond its share.
    fn on_demand_gain(&self, snapshot: &Snapshot, pool: usize, share: f64) -> f64 {
        let gain = |node: &Footprint| node.capacity.cpu as f64 * if node.is_spot { -share } else { 1.0 - share };
        let mut total = 0.0;
        for node in self.launches.iter().filter(|node| node.pool == pool) {
            let gains = node.alternatives.iter().map(|id| gain(&footprint(&snapshot.pools[pool], *id)));
            total += gains.fold(f64::MAX, f64::min);
        }
        for (_, removed) in self.removes.iter().filter(|(own, _)| *own == Some(pool)) {
            total -= gain(removed);
        }
        total
    }

    fn must_keep_share(&self, snapshot: &Snapshot, pool: usize) -> bool {
        let mut alternatives =
            self.launches.iter().filter(|node| node.pool == pool).flat_map(|node| &node.alternatives);
        !self.is_for_drift || alternatives.any(|id| footprint(&snapshot.pools[pool], *id).is_spot)
    }
}

/// Any step may be called off, so none may spend what another frees.
pub fn judge_limits(snapshot: &Snapshot, steps: &[Step]) -> Result<(), String> {
    for (index, pool) in snapshot.pools.iter().enumerate() {
        for (limit, left) in pool.headroom.iter().filter(|(limit, _)| limit != SPOT_CPU) {
            let growth: i64 = steps.iter().map(|step| step.growth(snapshot, index, limit).max(0)).sum();
            if growth <= (*left).max(0) {
                continue;
            }
            if is_cap(limit) {
                return Err(format!("the cap on {limit} may be exceeded"));
            }
            return Err(format!("{} may exceed its limit on {limit}", pool.name));
        }
    }
    Ok(())
}

/// Whichever of the steps are carried out, no pool may fall short of its share on demand, or further short than it was.
pub fn judge_spot_shares(snapshot: &Snapshot, steps: &[Step]) -> Result<(), String> {
    /// This many millicores are allowed for rounding.
    const ROUNDING: f64 = 1.0;
    for (index, pool) in snapshot.pools.iter().enumerate() {
        let Some(mix) = pool.mix else { continue };
        let share = mix.min_on_demand;
        let spare = mix.on_demand as f64 - share * (mix.on_demand + mix.spot) as f64;
        let bound = steps.iter().filter(|step| step.must_keep_share(snapshot, index));
        let loss: f64 = bound.map(|step| (-step.on_demand_gain(snapshot, index, share)).max(0.0)).sum();
        if loss > spare.max(0.0) + ROUNDING {
            return Err(format!("{} may fall short of its share on demand", pool.name));
        }
    }
    Ok(())
}
