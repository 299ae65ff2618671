//! Random caps and shares on demand, in the form that the engine gives the solver.

use fastrand::Rng;
use joiner_model::limits::{CLUSTER_CPU, CLUSTER_NODES, CLUSTER_PRICE, Mix, SPOT_CPU, microdollars};
use joiner_model::{CapacityType, Snapshot};

pub fn add_random_controls(snapshot: &mut Snapshot, rng: &mut Rng) {
    let mut caps = vec![
        (CLUSTER_NODES.to_owned(), rng.i64(1..8)),
        (CLUSTER_CPU.to_owned(), rng.i64(4..30) * 1000),
        (CLUSTER_PRICE.to_owned(), microdollars(0.1 + rng.f64())),
    ];
    caps.retain(|_| rng.u8(..4) == 0);
    for pool in &mut snapshot.pools {
        pool.headroom.splice(..0, caps.iter().cloned());
        let allows_on_demand =
            pool.available.ones().any(|id| pool.catalog.offerings[id].capacity_type == CapacityType::OnDemand);
        if allows_on_demand && rng.bool() {
            pool.mix = Some(Mix { min_on_demand: f64::from(rng.u8(2..8)) / 10.0, on_demand: 0, spot: 0 });
            pool.headroom.push((SPOT_CPU.into(), 0));
        }
    }
}
