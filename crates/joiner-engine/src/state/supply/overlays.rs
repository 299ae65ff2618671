//! Builds each pool's own catalogue, which is its class's with NodeOverlays and the fixed cost of a node applied.
//! `actions::catalogs` has it built again whenever it is stale.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use joiner_api::{NodeOverlay, NodePool, Requirement};
use joiner_model::{Catalog, InstanceType, Key, OfferingId, Resources};

use crate::report::Problem;

#[derive(Default)]
pub struct Overlays {
    is_stale: bool,
    /// Pools on which the same overlays meet the same class share one catalogue.
    by_pool: BTreeMap<Key, Arc<Overlaid>>,
    /// The overlays that apply nowhere, and why.
    rejected: BTreeMap<Key, Problem>,
}

struct Overlaid {
    catalog: Arc<Catalog>,
    /// The offerings whose price an overlay has set.
    repriced: FixedBitSet,
    /// The instance types whose capacity an overlay has set.
    resized: FixedBitSet,
}

/// What overlays have changed of some offerings.
#[derive(Default)]
pub struct OverlayMarks {
    pub is_repriced: bool,
    pub is_resized: bool,
}

/// The pools that have the same class's catalogue, and that the same overlays suit.
struct PoolGroup {
    base: Arc<Catalog>,
    pools: Vec<Key>,
    /// Whether the pools' names and labels suit each overlay.
    suits: Vec<bool>,
}

impl PoolGroup {
    fn matches(&self, index: usize, overlay: &NodeOverlay) -> FixedBitSet {
        if self.suits[index] { self.base.meeting(&tests(overlay)) } else { FixedBitSet::new() }
    }

    fn types(&self, offerings: &FixedBitSet) -> FixedBitSet {
        offerings.ones().map(|id| self.base.offerings[id].instance_type).collect()
    }

    /// The field that both overlays set for the same offering or type.
    fn clash(&self, one: (usize, &NodeOverlay), other: (usize, &NodeOverlay)) -> Option<String> {
        let (ours, theirs) = (self.matches(one.0, one.1), self.matches(other.0, other.1));
        let (one, other) = (&one.1.spec, &other.1.spec);
        if one.price_change().and(other.price_change()).is_some() && !ours.is_disjoint(&theirs) {
            return Some("the price".into());
        }
        let name = one.capacity.keys().find(|name| other.capacity.contains_key(*name))?;
        (!self.types(&ours).is_disjoint(&self.types(&theirs))).then(|| format!("capacity.{name}"))
    }

    /// The `overlays` must come heaviest first.
    fn apply(&self, overlays: &[(usize, &NodeOverlay)], node_cost: f64) -> Overlaid {
        let mut catalog = Catalog::clone(&self.base);
        let mut repriced = FixedBitSet::new();
        let mut resized = FixedBitSet::new();
        let mut set_already: BTreeSet<(usize, &str)> = BTreeSet::new();
        for &(index, overlay) in overlays {
            let matches = self.matches(index, overlay);
            for (id, change) in matches.ones().filter_map(|id| Some((id, overlay.spec.price_change()?))) {
                if !repriced.contains(id) {
                    repriced.grow_and_insert(id);
                    catalog.offerings[id].price = change.apply(catalog.offerings[id].price);
                }
            }
            for at in self.types(&matches).ones() {
                for (name, quantity) in &overlay.spec.capacity {
                    if set_already.insert((at, name)) {
                        set_capacity(&mut catalog.types[at], name, Resources::amount(name, *quantity));
                        resized.grow_and_insert(at);
                    }
                }
            }
        }
        for offering in &mut catalog.offerings {
            offering.price += node_cost;
        }
        catalog.node_cost = node_cost;
        Overlaid { catalog: Arc::new(catalog), repriced, resized }
    }
}

fn set_capacity(instance_type: &mut InstanceType, resource: &str, amount: i64) {
    // Huge pages come out of ordinary memory.
    if resource.starts_with("hugepages-") {
        instance_type.allocatable.memory = (instance_type.allocatable.memory - amount).max(0);
    }
    instance_type.capacity.set(resource, amount);
    instance_type.allocatable.set(resource, amount);
}

fn tests(overlay: &NodeOverlay) -> Vec<Requirement> {
    overlay.spec.requirements.iter().cloned().map(Requirement::canonical).collect()
}

fn group_pools(pools: &[(&NodePool, &Arc<Catalog>)], overlays: &[&NodeOverlay]) -> Vec<PoolGroup> {
    let mut groups: Vec<PoolGroup> = Vec::new();
    for &(pool, base) in pools {
        let labels = pool.node_labels(base.provider);
        let suits =
            |overlay: &&NodeOverlay| tests(overlay).iter().all(|test| base.decides(&test.key) || test.matches(&labels));
        let suits: Vec<bool> = overlays.iter().map(suits).collect();
        let key = Key::from(&pool.metadata);
        match groups.iter_mut().find(|group| Arc::ptr_eq(&group.base, base) && group.suits == suits) {
            Some(group) => group.pools.push(key),
            None => groups.push(PoolGroup { base: base.clone(), pools: vec![key], suits }),
        }
    }
    groups
}

/// Why an overlay cannot apply beside those that have been accepted.
fn rejection(
    overlay: (usize, &NodeOverlay),
    accepted: &[(usize, &NodeOverlay)],
    groups: &[PoolGroup],
) -> Option<Problem> {
    let spec = &overlay.1.spec;
    if let Some(problem) = spec.problems().into_iter().chain(overlay.1.metadata.unknown_value_problem()).next() {
        return Some(Problem::new("RuntimeValidation", problem.to_string()));
    }
    accepted.iter().filter(|(_, other)| other.spec.weight == spec.weight).find_map(|other| {
        let field = groups.iter().find_map(|group| group.clash(overlay, *other))?;
        let name = &other.1.metadata.name;
        Some(Problem::new(
            "Conflict",
            format!("NodeOverlay {name} also sets {field}; give one of them a higher spec.weight"),
        ))
    })
}

impl Overlays {
    /// Each of the `pools` comes with its class's catalogue.
    pub fn build(
        overlays: &BTreeMap<Key, Arc<NodeOverlay>>,
        pools: &[(&NodePool, &Arc<Catalog>)],
        node_cost: f64,
    ) -> Self {
        let mut built = Self::default();
        if overlays.is_empty() && node_cost == 0.0 {
            return built;
        }
        let mut by_weight: Vec<&NodeOverlay> = overlays.values().rev().map(Arc::as_ref).collect();
        by_weight.sort_by_key(|overlay| Reverse(overlay.spec.weight));
        let groups = group_pools(pools, &by_weight);
        let mut accepted: Vec<(usize, &NodeOverlay)> = Vec::new();
        for (index, overlay) in by_weight.into_iter().enumerate() {
            if let Some(problem) = rejection((index, overlay), &accepted, &groups) {
                built.rejected.insert((&overlay.metadata).into(), problem);
            } else {
                accepted.push((index, overlay));
            }
        }
        for group in &groups {
            if node_cost > 0.0 || accepted.iter().any(|(index, _)| group.suits[*index]) {
                let overlaid = Arc::new(group.apply(&accepted, node_cost));
                built.by_pool.extend(group.pools.iter().map(|pool| (pool.clone(), overlaid.clone())));
            }
        }
        built
    }

    /// Whether they must be built again before the next task runs.
    pub fn is_stale(&self) -> bool {
        self.is_stale
    }

    pub fn mark_stale(&mut self) {
        self.is_stale = true;
    }

    /// The pool's own catalogue, if it differs from its class's.
    pub fn catalog(&self, pool: &str) -> Option<&Arc<Catalog>> {
        // This runs for each claim in every snapshot, and the key takes an allocation.
        if self.by_pool.is_empty() {
            return None;
        }
        Some(&self.by_pool.get(pool)?.catalog)
    }

    pub fn marks(&self, pool: &str, offerings: &[OfferingId]) -> OverlayMarks {
        let Some(own) = self.by_pool.get(pool) else { return OverlayMarks::default() };
        let mut known = offerings.iter().filter_map(|id| own.catalog.offerings.get(*id));
        OverlayMarks {
            is_repriced: offerings.iter().any(|id| own.repriced.contains(*id)),
            is_resized: known.any(|offering| own.resized.contains(offering.instance_type)),
        }
    }

    pub fn rejected(&self) -> &BTreeMap<Key, Problem> {
        &self.rejected
    }
}
