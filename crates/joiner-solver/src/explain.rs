//! Says why a shape got no node, by naming the nearest miss in each pool.
//!
//! `report` asks this of the finished layout, and `remedy` starts from the answer.

use std::cmp::Reverse;

use joiner_api::Requirement;
use joiner_model::{Obstacle, Refusal};

use crate::alternatives;
use crate::counters::Check;
use crate::layout::{Item, Layout, REQUIRED_ONLY};
use crate::problem::Problem;
use crate::shapes::{Shape, ShapeId};
use crate::sites::{Site, SiteId};
use crate::space::{Dimension, fits_beside};

pub fn refusal(layout: &mut Layout, shape: ShapeId) -> Refusal {
    let sample = layout.problem.shapes[shape].sample;
    if let Some(least) =
        layout.problem.snapshot.min_priority.filter(|least| sample.spec.priority < *least && !sample.is_buffer_unit())
    {
        return Refusal::LowPriority { own: sample.spec.priority, least };
    }
    let pools = layout.problem.snapshot.pools.iter().enumerate();
    let mut found: Vec<(String, Obstacle)> =
        pools.map(|(index, pool)| (pool.name.clone(), in_pool(layout, shape, index))).collect();
    found.sort_by_key(|(_, obstacle)| Reverse(obstacle.nearness()));
    if found.is_empty() { Refusal::NoPool } else { Refusal::Pools(found) }
}

fn in_pool(layout: &mut Layout, id: ShapeId, pool: usize) -> Obstacle {
    let problem = layout.problem;
    let shape = &layout.problem.shapes[id];
    let of_pool =
        |site: &SiteId| problem.pool_variant(*site).is_some_and(|pool_variant| pool_variant.pool_index == pool);
    if !(problem.host_count()..problem.sites.len()).any(|site| of_pool(&site)) {
        return Obstacle::NoInstanceType;
    }
    if let Some(taint) = shape.sample.spec.repelled_by(&problem.snapshot.pools[pool].taints) {
        return Obstacle::Taint(taint.clone());
    }
    let sites: Vec<SiteId> = problem.new_sites(shape.required().sites).filter(of_pool).collect();
    if sites.is_empty() {
        return unmatched(problem, shape, pool);
    }
    let nearest = sites.iter().filter_map(|site| at_site(layout, id, *site, pool)).max_by_key(Obstacle::nearness);
    nearest.unwrap_or_else(|| too_large(problem, shape, &sites, pool))
}

/// Names the test that rules out the last node, in the term that gets furthest.
fn unmatched(problem: &Problem, shape: &Shape, pool: usize) -> Obstacle {
    let mut furthest: Option<(usize, &Requirement)> = None;
    for pool_variant in problem.pool_variants.iter().filter(|pool_variant| pool_variant.pool_index == pool) {
        if let Some(test) = shape.os.as_ref().filter(|test| pool_variant.passing(test).is_clear()) {
            return Obstacle::Selector(Some(test.clone()));
        }
        for term in &shape.sample.spec.nodes.terms {
            let mut left = pool_variant.pool.catalog.meeting(&pool_variant.pool.requirements);
            let failed = term.iter().enumerate().find(|(_, test)| {
                left.intersect_with(&pool_variant.passing(test));
                left.is_clear()
            });
            match failed {
                None if !shape.volume_rules.is_empty() => return Obstacle::VolumeTopology,
                Some(failed) if furthest.is_none_or(|(passed, _)| failed.0 > passed) => furthest = Some(failed),
                _ => {}
            }
        }
    }
    Obstacle::Selector(furthest.map(|(_, test)| test.clone()))
}

/// What keeps the pod off a new node of this site. Returns `None` if the pod fits no type of the site.
fn at_site(layout: &mut Layout, id: ShapeId, site: SiteId, pool: usize) -> Option<Obstacle> {
    let problem = layout.problem;
    let shape = &layout.problem.shapes[id];
    let details = &problem.sites[site];
    let catalog = &problem.snapshot.pools[pool].catalog;
    let Some(size) = details
        .sizes
        .iter()
        .find(|size| size.stock.is_none() && crate::space::fits(&shape.need, &size.room))
        .or_else(|| details.sizes.iter().find(|size| crate::space::fits(&shape.need, &size.room)))
    else {
        let mut unavailable =
            details.offerings.iter().filter(|id| !problem.snapshot.pools[pool].available.contains(**id));
        let would_fit = |id: &usize| {
            fits_beside(
                &shape.need,
                &details.overhead,
                &problem.allocatable[pool][catalog.offerings[*id].instance_type],
            )
        };
        return unavailable.any(would_fit).then_some(Obstacle::Unavailable);
    };
    let checks = &shape.required().checks;
    if let Some(check) = layout.obstacle_at(site, id, checks.iter()) {
        return Some(failed(problem, check));
    }
    let Some(affordable) = layout.first_size(site, id) else {
        let over = size.charge.iter().zip(&layout.headroom.by_pool[pool]).position(|(charge, left)| charge > left)?;
        return Some(Obstacle::Limit { resource: problem.snapshot.pools[pool].headroom[over].0.clone() });
    };
    let bin = layout.open(site, affordable);
    layout.place(bin, Item { shape: id, level: REQUIRED_ONLY, count: 1 });
    let missed = alternatives::missed_min_values(layout, bin).map(|(key, wanted)| Obstacle::MinValues { key, wanted });
    layout.undo_open();
    // Otherwise the pod passes now, but could not be bound in any order with the rest of the plan.
    missed.or_else(|| checks.iter().find(|check| !matches!(check, Check::Avoid(_))).map(|check| failed(problem, check)))
}

fn failed(problem: &Problem, check: &Check) -> Obstacle {
    let counter = &problem.counters.rows[check.counters()[0]];
    let key = problem.counters.keys[counter.key].to_owned();
    match check {
        Check::Avoid(_) if counter.is_port => Obstacle::HostPort,
        Check::Avoid(_) => Obstacle::AntiAffinity { key },
        Check::Affinity(_) => Obstacle::Affinity { key },
        Check::Spread(_) => Obstacle::Spread { key },
    }
}

fn too_large(problem: &Problem, shape: &Shape, sites: &[SiteId], pool: usize) -> Obstacle {
    let sizes = || sites.iter().flat_map(|site| &problem.sites[*site].sizes);
    if sizes().next().is_none() && problem.snapshot.pools[pool].available.is_clear() {
        return Obstacle::Unavailable;
    }
    let catalog = &problem.snapshot.pools[pool].catalog;
    let is_filled = |site: &Site| {
        !site.offerings.iter().any(|id| site.daemon_requests.fits_in(&catalog.instance_type(*id).allocatable))
    };
    if sites.iter().all(|site| is_filled(&problem.sites[*site])) {
        let daemons = problem.sites[sites[0]].daemons.iter();
        return Obstacle::DaemonSets(daemons.map(|index| problem.snapshot.daemons[*index].key.clone()).collect());
    }
    let lacking = problem.space.dimensions.iter().enumerate().find_map(|(index, dimension)| {
        let requested = shape.need[index];
        let most = sizes().map(|size| size.room[index]).max().unwrap_or(0);
        let resource = match dimension {
            Dimension::Resource(name) => name.to_string(),
            Dimension::Attachments(driver) => format!("{driver} attachments"),
            Dimension::LocalVolumes { claim, .. } => format!("{} volumes", claim.class),
            Dimension::Devices(_) => return (requested > most).then_some(Obstacle::NoDevices),
        };
        (requested > most).then_some(Obstacle::TooLarge { resource, requested, most })
    });
    lacking.unwrap_or(Obstacle::NoTypeFitsAll)
}
