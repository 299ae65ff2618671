//! A pool's minimum share of on-demand CPUs. No spot launch may break it, and a shortfall from any other cause must be
//! corrected.

use std::collections::BTreeMap;
use std::time::Duration;

use joiner_api::{DisruptionReason, NodePool, Time, keys};
use joiner_model::{CapacityType, Node, Pod};

use super::budgets::allowance;
use super::disruption::is_pinned;
use super::ledger::{ClaimRequest, Counted, Ledger};
use super::limits::{Bound, staying};
use super::liveness::is_all_healthy;
use super::{Invariant, Violation};
use crate::world::World;

/// How long a shortfall may go without getting smaller. It covers a pool's longest rest and one replacement.
const MAX_SHORTFALL: Duration = Duration::from_secs(25 * 60);
/// Some moves wait for 30 minutes after a zone's last failed launch, which is longer than `MAX_SHORTFALL` alone.
const AFTER_CLOUD_FAULT: Duration = Duration::from_secs(10 * 60);

/// In millicores, how much of the spot capacity would have to be on demand.
fn shortfall(share: f64, on_demand: i64, spot: i64) -> i64 {
    (share * (on_demand + spot) as f64).floor() as i64 - on_demand
}

/// The on-demand millicores that a request has, or may get.
fn on_demand_cpu(world: &World, ledger: &Ledger, request: &ClaimRequest) -> i64 {
    if let Some(launch) = request.instance.as_ref().and_then(|id| ledger.launches.get(id)) {
        return if launch.is_spot { 0 } else { launch.capacity.cpu };
    }
    let admits = |key: &str, value: &str| {
        request.requirements.iter().filter(|test| test.key == key).all(|test| test.admits(Some(value)))
    };
    if admits(keys::CAPACITY_TYPE, CapacityType::Spot.label()) {
        return 0;
    }
    let types = world.scenario.region.types.iter().filter(|facts| admits(keys::INSTANCE_TYPE, &facts.name));
    types.map(|facts| facts.cpus * 1000).max().unwrap_or(0)
}

/// Called for a spot launch. It may count on the on-demand claims that were there when it was requested, or came later.
pub fn judge_launch(world: &World, ledger: &Ledger, request: &ClaimRequest) -> Option<Violation> {
    let shares =
        ledger.configs.since(request.horizon).iter().map(|config| config.min_on_demand(&request.pool).unwrap_or(0.0));
    let share = Some(shares.fold(1.0, f64::min)).filter(|share| *share > 0.0)?;
    let counted = ledger.counted(world);
    let own = staying(ledger, &counted, request).filter(|each| each.launch.pool == request.pool && each.launch.is_spot);
    let spot: i64 = own.map(|each| each.launch.capacity.cpu).sum();
    let is_known =
        |other: &&ClaimRequest| other.pool == request.pool && other.deleted.is_none_or(|at| at >= request.horizon);
    let on_demand: i64 =
        ledger.claim_requests.values().filter(is_known).map(|other| on_demand_cpu(world, ledger, other)).sum();
    (shortfall(share, on_demand, spot) > 0)
        .then(|| violation(world, &request.pool, on_demand, spot, "after a spot launch"))
}

fn violation(world: &World, pool: &str, on_demand: i64, spot: i64, when: &str) -> Violation {
    let detail = format!("NodePool {pool} has {} CPUs on demand and {} spot {when}", on_demand / 1000, spot / 1000);
    world.violation(Invariant::SpotShare, detail)
}

fn needs_spot(pod: &Pod) -> bool {
    let mut tests = pod.spec.nodes.terms.iter().flatten();
    tests.any(|test| test.key == keys::CAPACITY_TYPE && !test.admits(Some(CapacityType::OnDemand.label())))
}

/// Whether the user's settings and the cloud let some spot node of the pool be replaced.
fn can_be_corrected(world: &World, ledger: &Ledger, pool: &NodePool, own: &[&Counted]) -> bool {
    let config = ledger.configs.current();
    let is_movable = |node: &Node| !is_pinned(world, node) && !world.pods_on(node).iter().any(|pod| needs_spot(pod));
    let leaving =
        world.store.claims().filter(|claim| claim.pool() == pool.metadata.name && claim.metadata.is_deleting());
    !config.is_paused
        && Bound::all_of(config, &pool.metadata.name).is_empty()
        && ledger.configs.since(world.store.now - AFTER_CLOUD_FAULT).iter().all(is_all_healthy)
        && allowance(pool, DisruptionReason::Drifted, own.len(), world.store.now) > leaving.count()
        && own.iter().any(|each| each.launch.is_spot && each.node.as_deref().is_some_and(is_movable))
}

#[derive(Default)]
pub struct SpotShares {
    /// By pool: its smallest shortfall so far, and since when it could have been made smaller.
    shortfalls: BTreeMap<String, (i64, Time)>,
}

impl SpotShares {
    pub fn audit(&mut self, world: &World, ledger: &Ledger) -> Vec<Violation> {
        let now = world.store.now;
        let before = std::mem::take(&mut self.shortfalls);
        let mut found = Vec::new();
        for pool in world.store.pools() {
            let name = &pool.metadata.name;
            let Some(share) = ledger.configs.current().min_on_demand(name) else { continue };
            let counted = ledger.counted(world);
            let own: Vec<&Counted> = counted.iter().filter(|each| each.launch.pool == *name).collect();
            let cpu = |is_spot: bool| -> i64 {
                own.iter().filter(|each| each.launch.is_spot == is_spot).map(|each| each.launch.capacity.cpu).sum()
            };
            let missing = shortfall(share, cpu(false), cpu(true));
            if missing <= 0 || !can_be_corrected(world, ledger, pool, &own) {
                continue;
            }
            let (least, since) =
                before.get(name).copied().filter(|(least, _)| *least <= missing).unwrap_or((missing, now));
            if now > since.max(world.delays.steady_since()) + MAX_SHORTFALL {
                found.push(violation(world, name, cpu(false), cpu(true), "for 25 minutes"));
            } else {
                self.shortfalls.insert(name.clone(), (least, since));
            }
        }
        found
    }
}
