//! Finds the other offerings that a planned node may be launched as, and checks them against `minValues`.
//!
//! The search calls [`meets_min_values`] whenever it adds pods to a planned node, because a fuller node has fewer
//! alternatives. `report` calls [`for_bin`] for the list that goes into the plan.

use fixedbitset::FixedBitSet;
use joiner_api::{Requirement, keys};
use joiner_model::{CapacityType, OfferingId};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::counters::{Check, HOST_KEY};
use crate::headroom::Stock;
use crate::layout::{BinId, Item, Layout};
use crate::pool_variants::PoolVariant;
use crate::sites::{SiteId, charge};
use crate::space::{Vector, add, fits, fits_beside};
use crate::tally::BinAt;

/// An on-demand alternative may cost this many times the planned price. Above it, planning again is cheaper.
const ON_DEMAND_TOLERANCE: f64 = 1.1;
/// A spot alternative may cost more, because spot needs many capacity pools to choose from.
const SPOT_TOLERANCE: f64 = 1.5;
/// With fewer spot types than this, up to twice the price is accepted to make up the number.
const ENOUGH_SPOT_TYPES: usize = 10;
/// This limit on instance types keeps a launch request small, as in Karpenter.
const MAX_TYPES: usize = 60;

/// Which of the types that suit a node are listed beside its own.
#[derive(Clone, Copy)]
pub enum Breadth {
    /// Those that cost little more.
    NearInPrice,
    /// So many of the cheapest, its own among them, whatever they cost.
    Cheapest(usize),
}

/// Whether the bin's pods, and everyone else's, would be as well off if it were launched at the other site.
///
/// A pool with `minValues` on a topology key launches no node that is tied to one domain. So there the node is tied
/// only by its own pods' rules, or one pod's rule would refuse all the others.
fn is_interchangeable(layout: &Layout, bin: BinId, pool_variant: &PoolVariant, other: SiteId) -> bool {
    let problem = layout.problem;
    let at = layout.bin_at(bin);
    let elsewhere = BinAt { bin, site: other };
    let here = &problem.sites[at.site];
    let there = &problem.sites[other];
    let must_vary =
        |key: usize| minimums(pool_variant).any(|(test, wanted)| wanted > 1 && test.key == problem.counters.keys[key]);
    let same_domain = |counter: &usize| layout.tally.domain(*counter, at) == layout.tally.domain(*counter, elsewhere);
    let counts_the_same = |counter: &usize| same_domain(counter) || must_vary(problem.counters.key_of(*counter));
    let is_as_well_off = |item: &Item| {
        let shape = &problem.shapes[item.shape];
        let relaxation = shape.relaxation(item.level);
        let still_passes = |check: &Check| {
            let row = &problem.counters.rows[check.counters()[0]];
            check.counters().iter().all(same_domain)
                || row.is_repelling && must_vary(row.key) && layout.tally.passes(check, shape, elsewhere)
        };
        problem.admits(relaxation, other)
            && relaxation.checks.iter().all(still_passes)
            && shape.counted_by.iter().all(counts_the_same)
    };
    // A spread may have counted on this node to make its domain exist, or on its absence.
    let keeps_domain = |(key, sites): (&usize, &FixedBitSet)| {
        let domain = |site: SiteId| problem.sites[site].domains[*key].filter(|_| sites.contains(site));
        *key == HOST_KEY || domain(at.site) == domain(other) || must_vary(*key)
    };
    here.pool_variant == there.pool_variant
        && here.residents == there.residents
        && here.residents.iter().all(counts_the_same)
        && layout.bins[bin].items.iter().all(is_as_well_off)
        && problem.counters.scope_keys.iter().zip(&problem.scope_sites).all(keeps_domain)
}

/// The offerings that would hold the bin's pods, available or not.
fn suitable(layout: &Layout, bin: BinId, pool_variant: &PoolVariant) -> Vec<OfferingId> {
    let problem = layout.problem;
    let catalog = &pool_variant.pool.catalog;
    let mut found = Vec::new();
    for site in
        (problem.host_count()..problem.sites.len()).filter(|site| is_interchangeable(layout, bin, pool_variant, *site))
    {
        let site = &problem.sites[site];
        found.extend(site.offerings.iter().filter(|id| {
            let instance_type = catalog.offerings[**id].instance_type;
            fits_beside(
                &site.overhead,
                &layout.bins[bin].used,
                &problem.allocatable[pool_variant.pool_index][instance_type],
            ) && site.daemon_requests.fits_in(&catalog.types[instance_type].allocatable)
        }));
    }
    found.sort_unstable();
    found
}

pub fn distinct_values(pool_variant: &PoolVariant, offerings: &[OfferingId], key: &str) -> usize {
    let values =
        offerings.iter().filter_map(|id| pool_variant.pool.catalog.label(*id, key).or(pool_variant.label(key)));
    values.collect::<FxHashSet<&str>>().len()
}

/// The pool's `minValues` on labels that offerings decide. A custom label has one value, so its minimum is skipped.
fn minimums<'a>(pool_variant: &'a PoolVariant) -> impl Iterator<Item = (&'a Requirement, usize)> {
    let on_offerings =
        pool_variant.pool.requirements.iter().filter(|test| pool_variant.pool.catalog.decides(&test.key));
    on_offerings.filter_map(|test| Some((test, test.min_values?)))
}

/// The key and the number of the first `minValues` that the bin's alternatives would miss. A node under a reservation
/// or a commitment is exempt, because it is paid for in any case.
pub fn missed_min_values(layout: &Layout, bin: BinId) -> Option<(String, usize)> {
    let pool_variant = layout.problem.pool_variant(layout.bins[bin].site)?;
    if minimums(pool_variant).next().is_none() || layout.size(bin).stock.is_some() {
        return None;
    }
    let found = for_bin(layout, bin, pool_variant, None, Breadth::NearInPrice);
    let missed =
        minimums(pool_variant).find(|(test, wanted)| distinct_values(pool_variant, &found, &test.key) < *wanted);
    missed.map(|(test, wanted)| (test.key.clone(), wanted))
}

/// Whether the bin may be launched as far as `minValues` goes. Under best effort, a bin with one pod always may.
pub fn meets_min_values(layout: &Layout, bin: BinId) -> bool {
    let is_alone = matches!(layout.bins[bin].items[..], [only] if only.count == 1);
    !layout.problem.options.strict_min_values && is_alone || missed_min_values(layout, bin).is_none()
}

/// Takes pods out until the bin meets its pool's `minValues`. Returns false if it cannot be launched even with one.
pub fn thin_out(layout: &mut Layout, bin: BinId) -> bool {
    if meets_min_values(layout, bin) {
        return true;
    }
    let all = layout.bins[bin].items.clone();
    layout.set_spare(bin, layout.problem.space.zero());
    loop {
        let pods: usize = layout.bins[bin].items.iter().map(|item| item.count).sum();
        if pods == 1 {
            break;
        }
        layout.undo_place(bin, pods.div_ceil(4));
        layout.shrink(bin);
        if missed_min_values(layout, bin).is_none() {
            return true;
        }
    }
    if layout.problem.options.strict_min_values {
        return false;
    }
    // The first pod alone misses the minimum, so best effort has nothing to gain from a small node.
    layout.empty(bin);
    for item in all {
        layout.place(bin, item);
    }
    layout.shrink(bin);
    true
}

/// Lists the bin's own offering and then its alternatives, cheapest first.
///
/// A claim can only list types, zones and capacity types, so every combination of those returned must suit. Larger
/// types must fit in `headroom`, which defaults to what the layout leaves of the pool's limits.
pub fn for_bin(
    layout: &Layout,
    bin: BinId,
    pool_variant: &PoolVariant,
    headroom: Option<&Vector>,
    breadth: Breadth,
) -> Vec<OfferingId> {
    let pool = pool_variant.pool;
    let catalog = &pool_variant.pool.catalog;
    let own_id = layout.size(bin).offering;
    let own = catalog.offerings[own_id];
    if own.capacity_type == CapacityType::Reserved {
        return vec![own_id];
    }
    let suitable = suitable(layout, bin, pool_variant);
    let any_capacity_type = minimums(pool_variant).any(|(test, wanted)| test.key == keys::CAPACITY_TYPE && wanted > 1);
    let has_capacity_type = |id: &OfferingId| {
        catalog.offerings[*id].capacity_type == own.capacity_type
            || any_capacity_type && catalog.reservation(*id).is_none()
    };
    let offered = |instance_type: usize| catalog.offerings_of(instance_type).filter(has_capacity_type);
    let suits = |id: OfferingId| suitable.binary_search(&id).is_ok();
    let zones: Vec<bool> = (0..catalog.zones.len())
        .map(|zone| {
            let is_used = suitable.iter().any(|id| catalog.offerings[*id].zone == zone);
            zone == own.zone
                || is_used && offered(own.instance_type).all(|id| catalog.offerings[id].zone != zone || suits(id))
        })
        .collect();
    let mut allowed = headroom.unwrap_or(&layout.headroom.by_pool[pool_variant.pool_index]).clone();
    add(&mut allowed, &layout.size(bin).charge, 1);
    let mut verdicts: FxHashMap<usize, bool> = FxHashMap::default();
    let mut found: Vec<OfferingId> = suitable.iter().copied().filter(has_capacity_type).collect();
    found.retain(|id| {
        let offering = catalog.offerings[*id];
        let type_suits = || offered(offering.instance_type).all(|id| !zones[catalog.offerings[id].zone] || suits(id));
        let is_covered = |stock: Stock| {
            let commitment =
                &layout.problem.snapshot.commitments[stock.index - layout.problem.snapshot.reservations.len()];
            commitment.amount(catalog, *id).is_some_and(|amount| amount <= stock.amount)
        };
        *id != own_id
            && layout.size(bin).stock.is_none_or(is_covered)
            // A cap on dollars tells the zones of one type apart.
            && fits(&charge(pool_variant, *id), &allowed)
            && zones[offering.zone]
            && pool.available.contains(*id)
            && *verdicts.entry(offering.instance_type).or_insert_with(type_suits)
    });
    found.sort_by(|a, b| catalog.offerings[*a].price.total_cmp(&catalog.offerings[*b].price));
    shortlist(pool_variant, own_id, found, breadth)
}

/// One `minValues` requirement, and the values that the offerings kept so far give it.
struct MinValuesProgress<'a> {
    key: &'a str,
    wanted: usize,
    values: FxHashSet<&'a str>,
}

/// Keeps the offerings that `breadth` asks for, and any others that `minValues` needs.
fn shortlist(
    pool_variant: &PoolVariant,
    own_id: OfferingId,
    others: Vec<OfferingId>,
    breadth: Breadth,
) -> Vec<OfferingId> {
    let catalog = &pool_variant.pool.catalog;
    let own = catalog.offerings[own_id];
    let value = |id: OfferingId, key: &str| catalog.label(id, key).unwrap_or_default();
    let mut seen: Vec<MinValuesProgress> = minimums(pool_variant)
        .map(|(test, wanted)| MinValuesProgress {
            key: &test.key,
            wanted,
            values: [value(own_id, &test.key)].into_iter().collect(),
        })
        .collect();
    let mut types: FxHashSet<usize> = [own.instance_type].into_iter().collect();
    let mut kept = vec![own_id];
    for id in others {
        let offering = catalog.offerings[id];
        let tolerance = match own.capacity_type {
            CapacityType::OnDemand | CapacityType::Reserved => ON_DEMAND_TOLERANCE,
            CapacityType::Spot if types.len() < ENOUGH_SPOT_TYPES => 2.0,
            CapacityType::Spot => SPOT_TOLERANCE,
        };
        let (max_types, max_price) = match breadth {
            Breadth::NearInPrice => (MAX_TYPES, own.price * tolerance),
            Breadth::Cheapest(count) => (count, f64::INFINITY),
        };
        let (its_type, own_type) = (catalog.instance_type(id), catalog.instance_type(own_id));
        let is_plain = (!its_type.exotic || own_type.exotic) && (!its_type.is_accelerated || own_type.is_accelerated);
        let has_room = types.len() < max_types || types.contains(&offering.instance_type);
        let is_needed =
            seen.iter().any(|each| each.values.len() < each.wanted && !each.values.contains(value(id, each.key)));
        if is_needed || is_plain && has_room && offering.price <= max_price {
            for MinValuesProgress { key, values, .. } in &mut seen {
                values.insert(value(id, key));
            }
            types.insert(offering.instance_type);
            kept.push(id);
        }
    }
    kept
}
