//! Turns each group of pods into a [`Shape`], by working out which sites it may use at each level of relaxation.
//!
//! The levels run through each choice that Joiner makes for the pod, such as a capacity type. Within one choice they
//! give up the pod's preferences, one at a time.

use fixedbitset::FixedBitSet;
use joiner_api::{Operator, Requirement, TaintEffect, keys};
use joiner_model::{NodeRule, Pod, Snapshot, Toleration, tolerates};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::counters::{Check, CounterId, Counters, HOST_KEY, Interner};
use crate::shapes::{Constraints, Group, Relaxation, Shape, SharedVolume, Tier};
use crate::sites::Site;
use crate::space::{Dimension, Space, add, fits};
use crate::volumes::takes_from;

pub fn sites_where(sites: &[Site], test: impl Fn(&Site) -> bool) -> FixedBitSet {
    let mut found = FixedBitSet::with_capacity(sites.len());
    found.extend((0..sites.len()).filter(|site| test(&sites[*site])));
    found
}

pub fn is_tolerated(site: &Site, tolerations: &[Toleration], soft_taints_bind: bool) -> bool {
    let mut binding =
        site.taints.iter().filter(|taint| soft_taints_bind || taint.effect != TaintEffect::PreferNoSchedule);
    binding.all(|taint| tolerates(tolerations, taint))
}

pub fn not_windows() -> Requirement {
    Requirement::new(keys::OS, Operator::NotIn, [keys::WINDOWS])
}

pub struct ShapeCompiler<'a, 'b> {
    pub snapshot: &'a Snapshot,
    pub space: &'b Space<'a>,
    pub counters: &'b Counters<'a>,
    pub rules: &'b Interner<NodeRule>,
    pub sites: &'b [Site<'a>],
    /// Counters that some pod's affinity depends on.
    pub affinity_counters: FxHashSet<CounterId>,
    pub sets: Interner<FixedBitSet>,
    pub known: FxHashMap<(Vec<usize>, &'a [Toleration], bool), usize>,
}

impl<'a, 'b> ShapeCompiler<'a, 'b> {
    fn site_set(&mut self, rules: Vec<usize>, tolerations: &'a [Toleration], soft_taints_bind: bool) -> usize {
        *self.known.entry((rules, tolerations, soft_taints_bind)).or_insert_with_key(|(rules, ..)| {
            let admits = |site: &Site| {
                rules.iter().all(|rule| site.passes.contains(*rule))
                    && is_tolerated(site, tolerations, soft_taints_bind)
            };
            self.sets.id(sites_where(self.sites, admits))
        })
    }

    fn new_sites(&self, set: usize) -> impl Iterator<Item = &'b Site<'a>> {
        let new = self.sets.values[set].ones().rev().take_while(|site| *site >= self.snapshot.hosts.len());
        new.map(|site| &self.sites[site])
    }

    fn can_launch(&self, set: usize, need: &[i64]) -> bool {
        self.new_sites(set).any(|site| holds(site, need))
    }

    pub fn shape(&mut self, constraints: &Constraints, mut group: Group<'a>) -> Shape<'a> {
        let sample = self.snapshot.pods[group.pods[0]].as_ref();
        let volumes = &group.volumes;
        let new_node_needs = group.new_node_needs.as_ref();
        let devices = new_node_needs.map(|needs| self.space.new_devices.amounts(needs.demand)).unwrap_or_default();
        let mut need = self.space.vector(&sample.spec.requests, |dimension| match dimension {
            Dimension::Attachments(driver) => volumes.drivers.iter().filter(|each| *each == driver).count() as i64,
            Dimension::LocalVolumes { claim, .. } => {
                volumes.local_claims.iter().filter(|own| takes_from(**own, *claim)).count() as i64
            }
            Dimension::Devices(own) => devices.iter().find(|(each, _)| each == own).map_or(0, |(_, amount)| *amount),
            Dimension::Resource(_) => 0,
        });
        if let Some(needs) = new_node_needs {
            add(&mut need, &self.space.vector(&needs.room_for_sharers, |_| 0), 1);
        }
        let shared = volumes.shared.iter().filter_map(|&(id, driver)| {
            Some(SharedVolume { id, dimension: self.space.index_of(Dimension::Attachments(driver))? })
        });
        let shared_volumes = shared.collect();
        let tolerations = &sample.spec.tolerations;
        let mut required = [&[constraints.rule], &volumes.rules[..]].concat();
        if group.os.is_none() && self.avoids_windows(sample, &required) {
            group.os = Some(not_windows());
        }
        required.extend(group.os.as_ref().and_then(|test| self.rules.find(&NodeRule::of(test))));
        if let Some(rule) = group.volumes.disk_rule {
            let with_disks = self.site_set([&required[..], &[rule]].concat(), tolerations, false);
            if sample.node.is_some() || self.can_launch(with_disks, &need) {
                required.push(rule);
                group.volumes.rules.push(rule);
            }
        }

        let mut relaxations = Vec::new();
        for choice in constraints.first_choices.iter().copied().map(Some).chain([None]) {
            let rules = [&required[..], choice.as_slice()].concat();
            let sites = self.site_set(rules.clone(), tolerations, false);
            if choice.is_none() || self.can_launch(sites, &need) {
                relaxations.extend(self.relax_preferences(&rules, constraints, &group, tolerations, &need));
            }
        }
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
        let anywhere = self.site_set(required, tolerations, false);
        Shape {
            sample,
            pods: group.pods,
            launchable: self.can_launch(anywhere, &need),
            needs_accelerator: !self.new_sites(anywhere).any(|site| !site.is_accelerated && holds(site, &need)),
            need,
            counted_by,
            own_spreads,
            relaxations,
            tier,
            is_kept_apart: false,
            is_affinity_target,
            os: group.os,
            volume_rules: group.volumes.rules,
            shared_volumes,
        }
    }

    /// A pod that would go to either system is almost always for Linux, and a Windows node could not start it. It gets
    /// one only if it is pending and no pool has another.
    fn avoids_windows(&mut self, pod: &'a Pod, required: &[usize]) -> bool {
        let Some(rule) = self.rules.find(&NodeRule::of(&not_windows())) else { return false };
        let others = self.site_set([required, &[rule]].concat(), &pod.spec.tolerations, false);
        pod.node.is_some() || self.new_sites(others).next().is_some()
    }

    /// Lists the relaxations under these rules, giving up one preference at a time. A node preference that no new node
    /// could meet is left out, so that no other is given up on its account.
    fn relax_preferences(
        &mut self,
        rules: &[usize],
        constraints: &Constraints,
        group: &Group,
        tolerations: &'a [Toleration],
        need: &[i64],
    ) -> Vec<Relaxation> {
        let required = self.site_set(rules.to_vec(), tolerations, false);
        let untainted = self.site_set(rules.to_vec(), tolerations, true);
        let soft_taints_bind = untainted != required && self.can_launch(untainted, need);
        let mut sets: Vec<usize> = constraints
            .preferred_rules
            .iter()
            .map(|rule| self.site_set([rules, &[*rule]].concat(), tolerations, soft_taints_bind))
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

fn holds(site: &Site, need: &[i64]) -> bool {
    site.sizes.iter().rev().any(|size| fits(need, &size.room))
}
