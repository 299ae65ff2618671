//! A snapshot compiled for the search. Nothing in it changes while the search runs.

use std::cmp::Reverse;

use fixedbitset::FixedBitSet;
use joiner_api::{Requirement, TaintEffect};
use joiner_model::{NodeRule, Pool, Refusal, Snapshot, Toleration, tolerates};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Options;
use crate::budget::Budget;
use crate::counters::{Check, CounterId, CounterTable, Counters, Field, HOST_KEY, Numbered};
use crate::shapes::{self, Demands, Group, Shape, Tier, Variant};
use crate::sites::{Site, SiteBuilder, SiteId};
use crate::space::{CPU, Dimension, MEMORY, Space, Vector, fits};
use crate::templates::Template;

const FEWEST_LOOSE_PODS: usize = 50;

pub struct Problem<'a> {
    pub snapshot: &'a Snapshot,
    pub options: Options,
    pub budget: Budget,
    pub space: Space<'a>,
    pub counters: CounterTable<'a>,
    pub templates: Vec<Template<'a>>,
    /// By pool, then by instance type.
    pub allocatable: Vec<Vec<Vector>>,
    /// The snapshot's hosts come first, under their own indices.
    pub sites: Vec<Site<'a>>,
    pub site_sets: Vec<FixedBitSet>,
    /// The sites that take part in each field.
    pub field_sites: Vec<FixedBitSet>,
    pub domain_counts: Vec<usize>,
    /// Highest priority first, then largest first.
    pub shapes: Vec<Shape<'a>>,
    pub refused: Vec<(usize, Refusal)>,
}

impl<'a> Problem<'a> {
    pub fn compile(snapshot: &'a Snapshot, options: Options) -> Self {
        let mut counters = Counters::new();
        let mut rules = Numbered::default();
        let grouping = shapes::group(snapshot, options.respect_preferences, &mut counters, &mut rules);
        let space = Space::new(grouping.groups.iter().flat_map(|group| {
            let resources =
                snapshot.pods[group.pods[0]].spec.requests.iter().map(|(name, _)| Dimension::Resource(name));
            resources.chain(group.volumes.drivers.iter().map(|driver| Dimension::Volumes(driver)))
        }));
        let terms: Vec<&[Requirement]> =
            rules.values.iter().flat_map(|rule: &NodeRule| &rule.terms).map(Vec::as_slice).collect();
        let pools = snapshot.pools.iter().enumerate();
        let templates: Vec<Template> =
            pools.flat_map(|(index, pool)| Template::expand(index, pool, &terms, &counters.keys.values)).collect();
        let by_type = |pool: &Pool| pool.catalog.types.iter().map(|each| space.allocatable(each)).collect();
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
            domains: counters.keys.values.iter().map(|_| Numbered::default()).collect(),
        };
        let mut sites: Vec<Site> = snapshot.hosts.iter().map(|host| builder.host(host)).collect();
        for (index, template) in templates.iter().enumerate() {
            sites.extend(builder.of_template(index, template, &allocatable[template.pool_index]));
        }
        let domain_counts: Vec<usize> = builder.domains.iter().map(|values| values.values.len()).collect();
        let field_sites = counters.fields.values.iter().map(|field| field_sites(field, &sites, &rules)).collect();

        let joined = grouping.demands.iter().flat_map(|each| each.required.iter().chain(&each.preferred_pods));
        let mut compiler = ShapeCompiler {
            snapshot,
            space: &space,
            counters: &counters,
            sites: &sites,
            joined: joined.filter(|check| matches!(check, Check::Join(_))).flat_map(Check::counters).copied().collect(),
            sets: Numbered::default(),
            known: FxHashMap::default(),
        };
        let mut shapes: Vec<Shape> =
            grouping.groups.into_iter().map(|group| compiler.shape(&grouping.demands[group.demands], group)).collect();
        shapes.sort_by_key(|shape| Reverse((shape.priority(), shape.need[CPU], shape.need[MEMORY])));
        let site_sets = compiler.sets.values;
        let refused = grouping.refused;
        let counters = counters.finish();
        Self {
            snapshot,
            options,
            budget: Budget::new(snapshot),
            space,
            counters,
            templates,
            allocatable,
            sites,
            site_sets,
            field_sites,
            domain_counts,
            shapes,
            refused,
        }
    }

    /// Nomination cannot steer a spread with several pods to a domain. A few such pods, or pods that are all alike,
    /// find their places anyway.
    pub fn mark_loose_shapes(&mut self) {
        let outnumbers_domains = |shape: &Shape| {
            shape
                .required()
                .checks
                .iter()
                .any(|check| shape.pods.len() > self.domain_counts[self.counters.key_of(check.counters()[0])])
        };
        let is_loose = |shape: &Shape| shape.launchable && shape.tier == Tier::Filler && outnumbers_domains(shape);
        let loose: Vec<usize> = (0..self.shapes.len()).filter(|id| is_loose(&self.shapes[*id])).collect();
        if loose.len() > 1 && loose.iter().map(|id| self.shapes[*id].pods.len()).sum::<usize>() >= FEWEST_LOOSE_PODS {
            for id in loose {
                self.shapes[id].tier = Tier::Loose;
            }
        }
    }

    pub fn host_count(&self) -> usize {
        self.snapshot.hosts.len()
    }

    pub fn template(&self, site: SiteId) -> Option<&Template<'a>> {
        Some(&self.templates[self.sites[site].template?])
    }

    pub fn weight(&self, site: SiteId) -> i32 {
        self.template(site).map_or(i32::MAX, |template| template.pool.weight)
    }

    /// The sites of a set at which nodes can be launched.
    pub fn new_sites(&self, set: usize) -> impl Iterator<Item = SiteId> {
        self.site_sets[set].ones().skip_while(|site| *site < self.host_count())
    }

    pub fn admits(&self, variant: &Variant, site: SiteId) -> bool {
        self.site_sets[variant.sites].contains(site)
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

fn field_sites(field: &Field, sites: &[Site], rules: &Numbered<NodeRule>) -> FixedBitSet {
    let rule = field.rule.and_then(|rule| rules.find(rule));
    sites_where(sites, |site| {
        field.needs_keys.iter().all(|key| site.domains[*key].is_some())
            && rule.is_none_or(|rule| site.passes.contains(rule))
            && field.tolerations.is_none_or(|tolerations| is_tolerated(site, tolerations, false))
    })
}

struct ShapeCompiler<'a, 'b> {
    snapshot: &'a Snapshot,
    space: &'b Space<'a>,
    counters: &'b Counters<'a>,
    sites: &'b [Site<'a>],
    /// Counters that some pod's affinity depends on.
    joined: FxHashSet<CounterId>,
    sets: Numbered<FixedBitSet>,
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

    fn shape(&mut self, demands: &Demands, group: Group<'a>) -> Shape<'a> {
        let sample = self.snapshot.pods[group.pods[0]].as_ref();
        let need = self.space.vector(&sample.spec.requests, |driver| {
            group.volumes.drivers.iter().filter(|each| **each == driver).count() as i64
        });
        let variants = self.variants(demands, &group, &sample.spec.tolerations, &need);
        let counted_by = group.appearance.counted_by;
        let is_sought = counted_by.iter().any(|counter| self.joined.contains(counter));
        let keenest = &variants[0].checks;
        let own_spreads =
            keenest.iter().filter(|check| matches!(check, Check::Spread { .. })).flat_map(Check::counters);
        let balances = own_spreads.copied().filter(|counter| counted_by.contains(counter)).collect();
        let is_wide_spread = |check: &Check| match check {
            Check::Spread { counter, .. } => self.counters.all.values[*counter].key != HOST_KEY,
            _ => false,
        };
        let tier = if !is_sought && keenest.iter().all(is_wide_spread) { Tier::Filler } else { Tier::Anchor };
        let launchable = variants.iter().any(|variant| self.can_launch(variant.sites, &need));
        Shape {
            sample,
            pods: group.pods,
            need,
            counted_by,
            balances,
            variants,
            tier,
            launchable,
            is_sought,
            volume_rules: group.volumes.rules,
        }
    }

    /// Gives up one preference at a time. One that no new node could meet is never tried, so it costs no other.
    fn variants(
        &mut self,
        demands: &Demands,
        group: &Group,
        tolerations: &'a [Toleration],
        need: &[i64],
    ) -> Vec<Variant> {
        let rules = |preferred: Option<&usize>| {
            [demands.rule].iter().chain(&group.volumes.rules).chain(preferred).copied().collect()
        };
        let required = self.site_set(rules(None), tolerations, false);
        let untainted = self.site_set(rules(None), tolerations, true);
        let soft_taints_bind = untainted != required && self.can_launch(untainted, need);
        let mut sets: Vec<usize> = demands
            .preferred_rules
            .iter()
            .map(|rule| self.site_set(rules(Some(rule)), tolerations, soft_taints_bind))
            .collect();
        sets.retain(|set| self.can_launch(*set, need));
        sets.push(if soft_taints_bind { untainted } else { required });

        let shunned = group.appearance.shunned_by.iter().map(|counter| Check::Avoid(*counter));
        let hard: Vec<Check> = demands.required.iter().cloned().chain(shunned).collect();
        let variant = |sites: usize, pods: &[Check], spreads: &[Check]| Variant {
            sites,
            checks: [&hard, pods, spreads].concat(),
        };
        let pods = &demands.preferred_pods;
        let spreads = &demands.preferred_spreads;
        let mut variants: Vec<Variant> =
            (0..pods.len()).map(|dropped| variant(sets[0], &pods[dropped..], spreads)).collect();
        variants.extend(sets.iter().map(|set| variant(*set, &[], spreads)));
        variants.extend((1..=spreads.len()).map(|dropped| variant(sets[sets.len() - 1], &[], &spreads[dropped..])));
        if soft_taints_bind {
            variants.push(variant(required, &[], &[]));
        }
        variants
    }
}
