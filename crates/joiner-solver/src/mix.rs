//! Keeps each pool's minimum share of on-demand capacity, by way of a limit on its spot processors.
//!
//! How much may be spot depends on how much is launched in all. So this module wraps the whole search, and runs it
//! again under a tighter limit if the plan breaks the share.

use joiner_model::limits::Mix;
use joiner_model::{CapacityType, Plan, PlannedNode, Pool, Resources};

use crate::problem::Problem;

/// The last attempt takes no credit for new on-demand nodes, and so cannot fail.
const ATTEMPTS: usize = 5;

pub fn keeping_shares(problem: &mut Problem, solve: impl Fn(&Problem) -> Plan) -> Plan {
    let pools = problem.snapshot.pools.iter().enumerate();
    let mixed: Vec<(usize, Mix)> = pools.filter_map(|(index, pool)| Some((index, pool.mix?))).collect();
    for (pool, before) in &mixed {
        let room = if problem.snapshot.may_defer_nodes { before.spot_room() } else { Resources::MAX };
        limit_spot(&mut problem.headroom.by_pool[*pool], room);
    }
    let mut plan = solve(problem);
    for attempt in 1..=ATTEMPTS {
        let mut holds = true;
        for &(pool, before) in &mixed {
            let mut after = before;
            for node in plan.nodes.iter().filter(|node| node.pool == pool) {
                add_worst_case(&mut after, &problem.snapshot.pools[pool], node);
            }
            let is_broken = after.spot > before.spot && after.spot_room() < 0;
            let fair = (after.on_demand + after.spot) as f64 * (1.0 - after.min_on_demand) - before.spot as f64;
            let tighter = fair.min((after.spot - before.spot) as f64 * 0.8) as i64;
            if is_broken || attempt == ATTEMPTS {
                let room = if attempt == ATTEMPTS { before.spot_room() } else { tighter.max(before.spot_room()) };
                limit_spot(&mut problem.headroom.by_pool[pool], room);
            }
            holds &= !is_broken;
        }
        if holds {
            break;
        }
        plan = solve(problem);
    }
    plan
}

/// Sets the limit on spot processors, which is the last limit of a pool that has a mix.
pub fn limit_spot(headroom: &mut [i64], room: i64) {
    if let Some(limit) = headroom.last_mut() {
        *limit = room.max(0);
    }
}

/// Counts a node as if the cloud picked the largest of a spot node's alternatives, and the smallest of any other's.
pub fn add_worst_case(mix: &mut Mix, pool: &Pool, node: &PlannedNode) {
    let is_spot = node.alternatives.iter().any(|id| pool.catalog.offerings[*id].capacity_type == CapacityType::Spot);
    let sizes = node.alternatives.iter().map(|id| pool.catalog.instance_type(*id).capacity.cpu);
    mix.add(if is_spot { sizes.max() } else { sizes.min() }.unwrap_or(0), is_spot);
}
