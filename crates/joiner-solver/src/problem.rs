//! Compiles a snapshot into the [`Problem`] that the search reads. Nothing in it changes while the search runs.
//!
//! `shapes`, `counters`, `pool_variants` and `sites` each compile one part. This module joins them: it works out which
//! sites each shape may use, at each level of relaxation.

use std::cmp::Reverse;

use fixedbitset::FixedBitSet;
use joiner_api::{Requirement, TaintEffect};
use joiner_model::{NodeRule, Pool, Refusal, Snapshot, Toleration, tolerates};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Options;
use crate::counters::{Check, CounterId, CounterTable, Counters, HOST_KEY, Interner, SpreadScope};
use crate::headroom::Headroom;
use crate::pool_variants::PoolVariant;
use crate::shapes::{self, Constraints, Group, Relaxation, Shape, Tier};
use crate::sites::{Site, SiteBuilder, SiteId};
use crate::space::{CPU, Dimension, MEMORY, Space, Vector, fits};

/// With fewer unsteerable pods than this, they are packed like any others.
const MIN_UNSTEERABLE_PODS: usize = 50;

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
        let grouping = shapes::group(snapshot, options.respect_preferences, &mut counters, &mut rules);
        let space = Space::new(grouping.groups.iter().flat_map(|group| {
            let resources =
                snapshot.pods[group.pods[0]].spec.requests.iter().map(|(name, _)| Dimension::Resource(name));
            resources.chain(group.volumes.drivers.iter().map(|driver| Dimension::Volumes(driver)))
        }));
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

    /// Marks the shapes that have a spread with several pods to a domain, which nomination cannot steer. A few such
    /// pods, or pods that are all alike, find their places anyway and are not marked.
    pub fn mark_unsteerable_shapes(&mut self) {
        let outnumbers_domains = |shape: &Shape| {
            shape
                .required()
                .checks
                .iter()
                .any(|check| shape.pods.len() > self.domain_counts[self.counters.key_of(check.counters()[0])])
        };
        let is_unsteerable =
            |shape: &Shape| shape.launchable && shape.tier == Tier::Filler && outnumbers_domains(shape);
        let unsteerable: Vec<usize> = (0..self.shapes.len()).filter(|id| is_unsteerable(&self.shapes[*id])).collect();
        if unsteerable.len() > 1
            && unsteerable.iter().map(|id| self.shapes[*id].pods.len()).sum::<usize>() >= MIN_UNSTEERABLE_PODS
        {
            for id in unsteerable {
                self.shapes[id].tier = Tier::Unsteerable;
            }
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

fn sites_where(sites: &[Site], test: impl Fn(&Site) -> bool) -> FixedBitSet {
    let mut found = FixedBitSet::with_capacity(sites.len());
    found.extend((0..sites.len()).filter(|site| test(&sites[*site])));
    found
}

fn is_tolerated(site: &Site, tolerations: &[Toleration], soft_taints_bind: bool) -> bool {
    let mut binding =
        site.taints.iter().filter(|taint| soft_taints_bind || taint.effect != TaintEffect::PreferNoSchedule);
    binding.all(|taint| tolerates(tolerations, taint))
}

fn scope_sites(scope: &SpreadScope, sites: &[Site], rules: &Interner<NodeRule>) -> FixedBitSet {
    let rule = scope.rule.and_then(|rule| rules.find(rule));
    sites_where(sites, |site| {
        scope.needs_keys.iter().all(|key| site.domains[*key].is_some())
            && rule.is_none_or(|rule| site.passes.contains(rule))
            && scope.tolerations.is_none_or(|tolerations| is_tolerated(site, tolerations, false))
    })
}

struct ShapeCompiler<'a, 'b> {
    snapshot: &'a Snapshot,
    space: &'b Space<'a>,
    counters: &'b Counters<'a>,
    sites: &'b [Site<'a>],
    /// Counters that some pod's affinity depends on.
    affinity_counters: FxHashSet<CounterId>,
    sets: Interner<FixedBitSet>,
    known: FxHashMap<(Vec<usize>, &'a [Toleration], bool), usize>,
}

impl<'a> ShapeCompiler<'a, '_> {
    fn site_set(&mut self, rules: Vec<usize>, tolerations: &'a [Toleration], soft_taints_bind: bool) -> usize {
        *self.known.entry((rules, tolerations, soft_taints_bind)).or_insert_with_key(|(rules, ..)| {
            let admits = |site: &Site| {
                rules.iter().all(|rule| site.passes.contains(*rule))
                    && is_tolerated(site, tolerations, soft_taints_bind)
            };
            self.sets.id(sites_where(self.sites, admits))
        })
    }

    fn can_launch(&self, set: usize, need: &[i64]) -> bool {
        let mut new = self.sets.values[set].ones().rev().take_while(|site| *site >= self.snapshot.hosts.len());
        new.any(|site| self.sites[site].sizes.iter().rev().any(|size| fits(need, &size.room)))
    }

    fn shape(&mut self, constraints: &Constraints, group: Group<'a>) -> Shape<'a> {
        let sample = self.snapshot.pods[group.pods[0]].as_ref();
        let need = self.space.vector(&sample.spec.requests, |driver| {
            group.volumes.drivers.iter().filter(|each| **each == driver).count() as i64
        });
        let relaxations = self.relaxations(constraints, &group, &sample.spec.tolerations, &need);
        let counted_by = group.appearance.counted_by;
        let is_affinity_target = counted_by.iter().any(|counter| self.affinity_counters.contains(counter));
        let strictest = &relaxations[0].checks;
        let spread_counters =
            strictest.iter().filter(|check| matches!(check, Check::Spread(_))).flat_map(Check::counters);
        let own_spreads = spread_counters.copied().filter(|counter| counted_by.contains(counter)).collect();
        let is_wide_spread = |check: &Check| match check {
            Check::Spread(spread) => self.counters.all.values[spread.counter].key != HOST_KEY,
            _ => false,
        };
        let tier =
            if !is_affinity_target && strictest.iter().all(is_wide_spread) { Tier::Filler } else { Tier::Anchor };
        let launchable = relaxations.iter().any(|relaxation| self.can_launch(relaxation.sites, &need));
        Shape {
            sample,
            pods: group.pods,
            need,
            counted_by,
            own_spreads,
            relaxations,
            tier,
            launchable,
            is_affinity_target,
            volume_rules: group.volumes.rules,
        }
    }

    /// Lists a shape's relaxations, giving up one preference at a time. A node preference that no new node could meet
    /// is left out, so that no other is given up on its account.
    fn relaxations(
        &mut self,
        constraints: &Constraints,
        group: &Group,
        tolerations: &'a [Toleration],
        need: &[i64],
    ) -> Vec<Relaxation> {
        let rules = |preferred: Option<&usize>| {
            [constraints.rule].iter().chain(&group.volumes.rules).chain(preferred).copied().collect()
        };
        let required = self.site_set(rules(None), tolerations, false);
        let untainted = self.site_set(rules(None), tolerations, true);
        let soft_taints_bind = untainted != required && self.can_launch(untainted, need);
        let mut sets: Vec<usize> = constraints
            .preferred_rules
            .iter()
            .map(|rule| self.site_set(rules(Some(rule)), tolerations, soft_taints_bind))
            .collect();
        sets.retain(|set| self.can_launch(*set, need));
        sets.push(if soft_taints_bind { untainted } else { required });

        let avoided = group.appearance.avoided_by.iter().map(|counter| Check::Avoid(*counter));
        let hard: Vec<Check> = constraints.required.iter().cloned().chain(avoided).collect();
        let relaxation = |sites: usize, pods: &[Check], spreads: &[Check]| Relaxation {
            sites,
            checks: [&hard, pods, spreads].concat(),
        };
        let pods = &constraints.preferred_pods;
        let spreads = &constraints.preferred_spreads;
        let mut relaxations: Vec<Relaxation> =
            (0..pods.len()).map(|dropped| relaxation(sets[0], &pods[dropped..], spreads)).collect();
        relaxations.extend(sets.iter().map(|set| relaxation(*set, &[], spreads)));
        relaxations
            .extend((1..=spreads.len()).map(|dropped| relaxation(sets[sets.len() - 1], &[], &spreads[dropped..])));
        if soft_taints_bind {
            relaxations.push(relaxation(required, &[], &[]));
        }
        relaxations
    }
}
