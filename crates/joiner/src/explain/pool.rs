//! What a pool can launch, and what limits it.

use std::collections::BTreeSet;

use joiner_api::NodePool;
use joiner_engine::Preview;
use joiner_model::{Placement, Pool, Refusal};

use super::Explanation;
use crate::output::counted;
use crate::status::{NodeRow, against_limits, exclusions};

/// Returns whether it has any offering.
fn describe_offerings(pool: &Pool, lines: &mut Vec<String>) -> bool {
    let (catalog, price) = (&pool.catalog, |id: &usize| pool.catalog.offerings[*id].price);
    let Some(cheapest) = pool.available.ones().min_by(|a, b| price(a).total_cmp(&price(b))) else {
        let last = (1..=pool.requirements.len()).find(|count| catalog.meeting(&pool.requirements[..*count]).is_clear());
        let culprit =
            last.map_or(String::new(), |count| format!(": none is left after {}", pool.requirements[count - 1]));
        lines.push(format!("Cannot launch: its requirements leave no instance type{culprit}."));
        return false;
    };
    let distinct = |of: fn(&joiner_model::Offering) -> usize| {
        pool.available.ones().map(|id| of(&catalog.offerings[id])).collect::<BTreeSet<_>>().len()
    };
    let (types, zones) =
        (counted(distinct(|each| each.instance_type), "instance type"), counted(distinct(|each| each.zone), "zone"));
    lines.push(format!(
        "It allows {types} in {zones}; the cheapest is {}, at ${:.4} an hour.",
        catalog.offering_key(cheapest),
        price(&cheapest)
    ));
    true
}

pub fn explain(preview: &mut Preview, pool: &NodePool) -> Explanation {
    let (name, snapshot) = (&pool.metadata.name, preview.snapshot());
    let nodes: Vec<NodeRow> = NodeRow::all(preview).into_iter().filter(|row| row.node_pool == *name).collect();
    let bill = nodes.iter().filter_map(|row| row.usd_per_hour).fold(0.0, |sum, price| sum + price);
    let capacity = against_limits(&preview.usage(pool).quantities(), &pool.spec.limits);
    let mut lines =
        vec![format!("NodePool {name} has {} at ${bill:.4} an hour: {capacity}.", counted(nodes.len(), "node"))];
    lines.extend(preview.launch_problem(pool).map(|problem| format!("Cannot launch: {problem}.")));
    let index = snapshot.pools.iter().position(|each| each.name == *name);
    let code = match index.map(|index| &snapshot.pools[index]) {
        None if pool.spec.replicas.is_some() => {
            let (plans, removed) = preview.resize_static_pools();
            let own = || plans.iter().filter(|plan| plan.snapshot.pools.iter().any(|each| each.name == *name));
            let launches: usize = own().map(|plan| plan.nodes.len()).sum();
            let removals = nodes.iter().filter(|row| removed.contains(&row.name)).count();
            lines
                .push(format!("For its replicas it would launch {} and remove {removals}.", counted(launches, "node")));
            lines.extend(own().filter_map(|plan| Some(format!("Cannot launch more: {}.", plan.obstacle.as_ref()?))));
            "Static"
        }
        None => "NotReady",
        Some(usable) if !describe_offerings(usable, &mut lines) => "NoInstanceType",
        Some(usable) => usable
            .headroom
            .iter()
            .find(|(name, left)| *left <= 0 && name != joiner_model::limits::SPOT_CPU)
            .map_or("Ready", |(resource, _)| {
                lines.push(format!("Cannot launch more: it is at its limit on {resource}."));
                "Limit"
            }),
    };
    lines.extend(
        preview.caps().iter().map(|(name, used, most)| format!("The cap on {name} is {most}, and {used} is in use.")),
    );
    lines.extend(exclusions(pool).map(|text| format!("It has exclusions: {text}.")));

    let plan = joiner_solver::solve(&snapshot, preview.options());
    let launches: Vec<usize> =
        plan.nodes.iter().filter(|node| Some(node.pool) == index).map(|node| node.pods.len()).collect();
    lines.extend((!launches.is_empty()).then(|| {
        format!(
            "It would launch {} for {}.",
            counted(launches.len(), "node"),
            counted(launches.iter().sum(), "pending pod")
        )
    }));
    let mut refused = snapshot.pods.iter().zip(&plan.placements).filter_map(|(pod, placement)| {
        let Placement::Refused(refusal) = placement else { return None };
        let Refusal::Pools(pools) = &plan.refusals[*refusal] else { return None };
        Some((&pod.key, &pools.iter().find(|(pool, _)| pool == name)?.1))
    });
    if let Some((pod, obstacle)) = refused.next() {
        lines.push(format!(
            "It cannot take {} that no other pool can, such as {pod}: {obstacle}.",
            counted(1 + refused.count(), "pod")
        ));
    }
    lines.push(match preview.allowances(pool) {
        Ok(all) => {
            let counts: Vec<String> = all.iter().map(|(reason, nodes)| format!("{nodes} {reason}")).collect();
            format!("Its budgets let these go now: {}.", counts.join(", "))
        }
        Err(problem) => format!("Held: it disrupts nothing, because {problem}."),
    });
    let drifted = nodes.iter().filter(|row| row.drift.is_some()).count();
    lines.extend((drifted > 0).then(|| format!("Drifted: {}.", counted(drifted, "node"))));
    Explanation::new(code, lines)
}
