//! Compiles a snapshot into the [`Problem`] that the search reads. Nothing in it changes while the search runs.
//!
//! `shapes`, `volumes`, `counters`, `pool_variants`, `sites` and `relaxations` each compile one part, and this module
//! runs them in turn.

use std::cmp::Reverse;

use fixedbitset::FixedBitSet;
use joiner_api::{Requirement, keys};
use joiner_model::{Host, NodeRule, Pool, Refusal, Snapshot};
use rustc_hash::FxHashMap;

use crate::Options;
use crate::counters::{Check, CounterTable, Counters, Interner, SpreadScope};
use crate::headroom::Headroom;
use crate::new_devices::NewDevices;
use crate::pool_variants::PoolVariant;
use crate::relaxations::{ShapeCompiler, is_tolerated, not_windows, sites_where};
use crate::shapes::{self, Group, Relaxation, Shape};
use crate::sites::{Site, SiteBuilder, SiteId};
use crate::space::{CPU, Dimension, MEMORY, Space, Vector};
use crate::volumes::VolumeCompiler;

pub struct Problem<'a> {
    pub snapshot: &'a Snapshot,
    pub options: Options,
    /// What is left of the limits before any node is planned.
    pub headroom: Headroom,
    pub space: Space<'a>,
    pub counters: CounterTable<'a>,
    pub pool_variants: Vec<PoolVariant<'a>>,
    /// The allocatable resources of each instance type, indexed by pool and then by type.
    pub allocatable: Vec<Vec<Vector>>,
    /// The snapshot's hosts come first, under their own indices.
    pub sites: Vec<Site<'a>>,
    /// The distinct sets of sites that relaxations refer to.
    pub site_sets: Vec<FixedBitSet>,
    /// The sites that take part in each spread scope.
    pub scope_sites: Vec<FixedBitSet>,
    /// How many values each topology key has.
    pub domain_counts: Vec<usize>,
    /// The shapes are sorted by highest priority, and then by largest size.
    pub shapes: Vec<Shape<'a>>,
    /// The pods that no node could help, by their index in the snapshot. They belong to no shape.
    pub refused: Vec<(usize, Refusal)>,
}

impl<'a> Problem<'a> {
    pub fn compile(snapshot: &'a Snapshot, options: Options) -> Self {
        let mut counters = Counters::new();
        let mut rules = Interner::default();
        let mut volumes = VolumeCompiler::new(snapshot);
        let grouping = shapes::group(snapshot, options.respect_preferences, &mut counters, &mut volumes, &mut rules);
        if has_windows(snapshot) {
            rules.id(NodeRule::of(&not_windows()));
        }
        let wanted: Vec<Dimension> =
            grouping.groups.iter().flat_map(|group| dimensions_of(group, snapshot, &grouping.new_devices)).collect();
        let space = Space::new(wanted.into_iter(), grouping.new_devices);
        let terms: Vec<&[Requirement]> =
            rules.values.iter().flat_map(|rule: &NodeRule| &rule.terms).map(Vec::as_slice).collect();
        let pools = snapshot.pools.iter().enumerate();
        let pool_variants: Vec<PoolVariant> =
            pools.flat_map(|(index, pool)| PoolVariant::expand(index, pool, &terms, &counters.keys.values)).collect();
        let by_type =
            |pool: &Pool| pool.catalog.types.iter().map(|each| space.allocatable(&pool.catalog, each)).collect();
        let allocatable: Vec<Vec<Vector>> = snapshot.pools.iter().map(by_type).collect();

        let mut builder = SiteBuilder {
            snapshot,
            space: &space,
            counters: &counters,
            volumes: &volumes,
            rules: &rules.values,
            daemons_counted_by: snapshot
                .daemons
                .iter()
                .map(|daemon| counters.appearance(snapshot, daemon).counted_by)
                .collect(),
            counted_by: FxHashMap::default(),
            domains: counters.keys.values.iter().map(|_| Interner::default()).collect(),
        };
        let mut sites: Vec<Site> = snapshot.hosts.iter().map(|host| builder.host(host)).collect();
        for (index, pool_variant) in pool_variants.iter().enumerate() {
            sites.extend(builder.of_pool_variant(index, pool_variant, &allocatable[pool_variant.pool_index]));
        }
        let domain_counts: Vec<usize> = builder.domains.iter().map(|values| values.values.len()).collect();
        let scope_sites = counters.scopes.values.iter().map(|scope| scope_sites(scope, &sites, &rules)).collect();

        let checks = grouping.constraints.iter().flat_map(|each| each.required.iter().chain(&each.preferred_pods));
        let mut compiler = ShapeCompiler {
            snapshot,
            space: &space,
            counters: &counters,
            rules: &rules,
            sites: &sites,
            affinity_counters: checks
                .filter(|check| matches!(check, Check::Affinity(_)))
                .flat_map(Check::counters)
                .copied()
                .collect(),
            sets: Interner::default(),
            known: FxHashMap::default(),
        };
        let mut shapes: Vec<Shape> = grouping
            .groups
            .into_iter()
            .map(|group| compiler.shape(&grouping.constraints[group.constraints], group))
            .collect();
        shapes.sort_by_key(|shape| Reverse((shape.priority(), shape.need[CPU], shape.need[MEMORY])));
        let site_sets = compiler.sets.values;
        let refused = grouping.refused;
        let counters = counters.finish();
        Self {
            snapshot,
            options,
            headroom: Headroom::new(snapshot),
            space,
            counters,
            pool_variants,
            allocatable,
            sites,
            site_sets,
            scope_sites,
            domain_counts,
            shapes,
            refused,
        }
    }

    pub fn host_count(&self) -> usize {
        self.snapshot.hosts.len()
    }

    pub fn pool_variant(&self, site: SiteId) -> Option<&PoolVariant<'a>> {
        Some(&self.pool_variants[self.sites[site].pool_variant?])
    }

    pub fn weight(&self, site: SiteId) -> i32 {
        self.pool_variant(site).map_or(i32::MAX, |pool_variant| pool_variant.pool.weight)
    }

    /// The sites of a set at which nodes can be launched.
    pub fn new_sites(&self, set: usize) -> impl Iterator<Item = SiteId> {
        self.site_sets[set].ones().skip_while(|site| *site < self.host_count())
    }

    pub fn admits(&self, relaxation: &Relaxation, site: SiteId) -> bool {
        self.site_sets[relaxation.sites].contains(site)
    }
}

fn scope_sites(scope: &SpreadScope, sites: &[Site], rules: &Interner<NodeRule>) -> FixedBitSet {
    let rule = scope.rule.and_then(|rule| rules.find(rule));
    sites_where(sites, |site| {
        scope.needs_keys.iter().all(|key| site.domains[*key].is_some())
            && rule.is_none_or(|rule| site.passes.contains(rule))
            && scope.tolerations.is_none_or(|tolerations| is_tolerated(site, tolerations, false))
    })
}

fn has_windows(snapshot: &Snapshot) -> bool {
    let windows = Requirement::equals(keys::OS, keys::WINDOWS);
    snapshot.hosts.iter().any(Host::is_windows)
        || snapshot.pools.iter().any(|pool| !pool.catalog.passing(&windows).is_clear())
}

/// The amounts that the group's pods need, beside the three that every pod does.
fn dimensions_of<'a>(group: &Group<'a>, snapshot: &'a Snapshot, new_devices: &NewDevices) -> Vec<Dimension<'a>> {
    let volumes = &group.volumes;
    let resources = snapshot.pods[group.pods[0]].spec.requests.iter().map(|(name, _)| Dimension::Resource(name));
    let drivers = volumes.drivers.iter().copied().chain(volumes.shared.iter().map(|(_, driver)| *driver));
    let local = volumes
        .local_claims
        .iter()
        .map(|&claim| Dimension::LocalVolumes { claim, expected: snapshot.volumes_of_new_node(claim.class) });
    let devices = group.new_node_needs.iter().flat_map(|needs| new_devices.amounts(needs.demand));
    let devices = devices.map(|(dimension, _)| Dimension::Devices(dimension));
    resources.chain(drivers.map(Dimension::Attachments)).chain(local).chain(devices).collect()
}
