//! Each pool's own catalogue: its class's, with NodeOverlays and the fixed cost of a node applied.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use joiner_api::{NodeOverlay, Requirement, Status};
use joiner_model::{Catalog, Key, OfferingId, Resources};

use crate::Engine;
use crate::agenda::Task;

#[derive(Default)]
pub struct Overlays {
    pub is_stale: bool,
    /// Pools on which the same overlays meet the same class share one.
    by_pool: BTreeMap<Key, Arc<Overlaid>>,
    /// The overlays that apply nowhere, each with a reason and a message.
    rejected: BTreeMap<Key, (&'static str, String)>,
}

pub struct Overlaid {
    catalog: Arc<Catalog>,
    repriced: FixedBitSet,
    /// By instance type.
    resized: FixedBitSet,
}

/// A class's catalogue as some pools see it.
struct View {
    base: Arc<Catalog>,
    pools: Vec<Key>,
    /// By overlay: whether the pools' names and labels suit it.
    suits: Vec<bool>,
}

impl View {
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

    /// `overlays` come heaviest first.
    fn apply(&self, overlays: &[(usize, &NodeOverlay)], node_cost: f64) -> Overlaid {
        let mut catalog = Catalog::clone(&self.base);
        let (mut repriced, mut resized) = (FixedBitSet::new(), FixedBitSet::new());
        let mut set: BTreeSet<(usize, &str)> = BTreeSet::new();
        for &(index, overlay) in overlays {
            let matches = self.matches(index, overlay);
            for (id, change) in matches.ones().filter_map(|id| Some((id, overlay.spec.price_change()?))) {
                if !repriced.contains(id) {
                    repriced.grow_and_insert(id);
                    catalog.offerings[id].price = change.apply(catalog.offerings[id].price);
                }
            }
            for at in self.types(&matches).ones() {
                for (name, quantity) in overlay.spec.capacity.iter().filter(|(name, _)| set.insert((at, name))) {
                    let (machine, amount) = (&mut catalog.types[at], Resources::amount(name, *quantity));
                    if name.starts_with("hugepages-") {
                        machine.allocatable.memory = (machine.allocatable.memory - amount).max(0);
                    }
                    machine.capacity.set(name, amount);
                    machine.allocatable.set(name, amount);
                    resized.grow_and_insert(at);
                }
            }
        }
        catalog.offerings.iter_mut().for_each(|offering| offering.price += node_cost);
        catalog.node_cost = node_cost;
        Overlaid { catalog: Arc::new(catalog), repriced, resized }
    }
}

fn tests(overlay: &NodeOverlay) -> Vec<Requirement> {
    overlay.spec.requirements.iter().cloned().map(Requirement::canonical).collect()
}

impl Overlays {
    pub fn catalog(&self, pool: &str) -> Option<&Arc<Catalog>> {
        Some(&Some(&self.by_pool).filter(|all| !all.is_empty())?.get(&pool.into())?.catalog)
    }

    /// Whether an overlay has set the price of any of these offerings, and whether one has set the capacity.
    pub fn applied(&self, pool: &str, offerings: &[OfferingId]) -> (bool, bool) {
        self.by_pool.get(&pool.into()).map_or((false, false), |own| {
            let mut known = offerings.iter().filter_map(|id| own.catalog.offerings.get(*id));
            (
                offerings.iter().any(|id| own.repriced.contains(*id)),
                known.any(|each| own.resized.contains(each.instance_type)),
            )
        })
    }

    pub fn problems(&self) -> impl Iterator<Item = String> {
        self.rejected.iter().map(|(name, (_, message))| format!("NodeOverlay {name} is not applied: {message}"))
    }
}

impl Engine {
    /// Prices, capacities or caps are no longer what earlier plans took them to be.
    pub(crate) fn terms_changed(&mut self) {
        self.overlays.is_stale = true;
        self.provisioning.commits += 1;
        self.cluster.pools.keys().for_each(|pool| self.agenda.now(Task::Pool(pool.clone())));
        self.provision_soon();
        self.cluster_changed();
    }

    pub(crate) fn apply_overlays(&mut self) {
        self.overlays = Overlays::default();
        if self.cluster.overlays.is_empty() && self.options.node_cost == 0.0 {
            return;
        }
        let mut all: Vec<&NodeOverlay> = self.cluster.overlays.values().rev().map(Arc::as_ref).collect();
        all.sort_by_key(|overlay| Reverse(overlay.spec.weight));
        let views = self.views(&all);
        let mut accepted: Vec<(usize, &NodeOverlay)> = Vec::new();
        for (index, overlay) in all.into_iter().enumerate() {
            let invalid = overlay.spec.problems().first().map(|problem| ("RuntimeValidation", problem.to_string()));
            let mut peers = accepted.iter().filter(|(_, other)| other.spec.weight == overlay.spec.weight);
            let conflict = peers.find_map(|other| {
                let (field, name) =
                    (views.iter().find_map(|view| view.clash((index, overlay), *other))?, &other.1.metadata.name);
                Some((
                    "Conflict",
                    format!("NodeOverlay {name} also sets {field}; give one of them a higher spec.weight"),
                ))
            });
            match invalid.or(conflict) {
                Some(verdict) => drop(self.overlays.rejected.insert((&overlay.metadata).into(), verdict)),
                None => accepted.push((index, overlay)),
            }
            self.agenda.now(Task::Overlay((&overlay.metadata).into()));
        }
        for view in &views {
            if self.options.node_cost > 0.0 || accepted.iter().any(|(index, _)| view.suits[*index]) {
                let overlaid = Arc::new(view.apply(&accepted, self.options.node_cost));
                self.overlays.by_pool.extend(view.pools.iter().map(|pool| (pool.clone(), overlaid.clone())));
            }
        }
    }

    fn views(&self, overlays: &[&NodeOverlay]) -> Vec<View> {
        let mut views: Vec<View> = Vec::new();
        for (key, pool) in &self.cluster.pools {
            let (Some(base), labels) = (self.class_catalog(&pool.class_ref().name), pool.node_labels()) else {
                continue;
            };
            let suits = |overlay: &&NodeOverlay| {
                tests(overlay).iter().all(|test| base.decides(&test.key) || test.matches(&labels))
            };
            let suits: Vec<bool> = overlays.iter().map(suits).collect();
            match views.iter_mut().find(|view| Arc::ptr_eq(&view.base, base) && view.suits == suits) {
                Some(view) => view.pools.push(key.clone()),
                None => views.push(View { base: base.clone(), pools: vec![key.clone()], suits }),
            }
        }
        views
    }

    pub(crate) fn tend_overlay(&mut self, key: &Key) {
        const VALID: &str = "ValidationSucceeded";
        // Until every class is known, a conflict may just not show yet.
        let Some(overlay) = self.cluster.overlays.get(key).filter(|_| !self.classes_are_loading()).cloned() else {
            return;
        };
        let (meta, mut status) = (&overlay.metadata, overlay.status.clone());
        match self.overlays.rejected.get(key) {
            Some((reason, message)) => status.conditions.set(meta, self.now, VALID, Status::False, reason, message),
            None => status.conditions.set_true(meta, self.now, VALID),
        }
        status.conditions.derive_ready(meta, self.now, &[VALID]);
        self.save(joiner_model::Kind::NodeOverlay, (meta, &overlay.status), (meta, &status), Vec::new());
    }
}
