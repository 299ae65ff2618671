//! A site is an existing host, or the offerings of one template that no rule tells apart.

use fixedbitset::FixedBitSet;
use joiner_api::{Requirement, Taint, keys};
use joiner_model::{Host, NodeRule, OfferingId, Pod, Resources, Snapshot};
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use crate::counters::{Counted, CounterId, Counters, HOST_KEY, Numbered};
use crate::space::{Space, Vector, add, fits};
use crate::templates::Template;

pub type SiteId = usize;

/// Bare metal boots slowly, accelerators are scarce and dedicated tenancy has a surcharge, so they must be this much
/// cheaper to be chosen.
const EXOTIC_HANDICAP: f64 = 1.02;
const CROWDED_ZONE_HANDICAP: f64 = 3.0;

/// An offering worth packing for.
pub struct Size {
    pub offering: OfferingId,
    pub cost: f64,
    /// What DaemonSets leave.
    pub room: Vector,
    /// What it takes of each of the pool's limits.
    pub charge: Vector,
    /// Its place among the snapshot's reservations.
    pub reservation: Option<usize>,
}

pub struct Site<'a> {
    /// `None` for an existing host.
    pub template: Option<usize>,
    pub taints: &'a [Taint],
    /// The node rules that it passes.
    pub passes: FixedBitSet,
    /// By topology key. The hostname's entry means nothing: each bin is its own.
    pub domains: SmallVec<[Option<u32>; 3]>,
    /// A counter for each time that a pod which comes with the node is counted.
    pub residents: Vec<CounterId>,
    pub daemon_requests: Resources,
    pub overhead: Vector,
    /// Unavailable ones included.
    pub offerings: Vec<OfferingId>,
    /// Cheapest first, without those that another beats in every way. A host has one, which costs nothing.
    pub sizes: Vec<Size>,
}

pub struct SiteBuilder<'a, 'b> {
    pub snapshot: &'a Snapshot,
    pub space: &'b Space<'a>,
    pub counters: &'b Counters<'a>,
    pub rules: &'b [NodeRule],
    pub daemons_counted_by: Vec<Counted>,
    /// The values of each topology key.
    pub domains: Vec<Numbered<String>>,
}

impl<'a> SiteBuilder<'a, '_> {
    fn domains<'v>(&mut self, label: impl Fn(&str) -> Option<&'v str>) -> SmallVec<[Option<u32>; 3]> {
        let keys = self.counters.keys.values.iter().enumerate();
        let domain = |(index, key): (usize, &&str)| match index {
            HOST_KEY => Some(0),
            _ => label(key).map(|value| self.domains[index].id(value.to_owned()) as u32),
        };
        keys.map(domain).collect()
    }

    pub fn host(&mut self, host: &'a Host) -> Site<'a> {
        let mut used: Resources = host.pods.iter().map(|pod| &pod.spec.requests).sum();
        let mut residents: Vec<CounterId> =
            host.pods.iter().flat_map(|pod| self.counters.appearance(self.snapshot, pod).counted_by).collect();
        for (daemon, counted_by) in self.snapshot.daemons.iter().zip(&self.daemons_counted_by) {
            if host.awaits(daemon) {
                used += &daemon.spec.requests;
                residents.extend(counted_by);
            }
        }
        let limit = |driver: &str| {
            host.attach_limits.iter().find(|(name, _)| name == driver).map_or(Resources::MOST, |found| found.1)
        };
        let mut room = self.space.vector(&host.allocatable, limit);
        add(&mut room, &self.space.vector(&used, |driver| self.attached(host, driver)), -1);
        // As in kube-scheduler, an overdrawn resource stops only the pods that request it.
        room.iter_mut().for_each(|amount| *amount = if host.closed { 0 } else { (*amount).max(0) });
        Site {
            template: None,
            taints: &host.taints,
            passes: (0..self.rules.len()).filter(|rule| self.rules[*rule].matches(&host.name, &host.labels)).collect(),
            domains: self.domains(|key| host.labels.get(key).map(String::as_str)),
            residents,
            daemon_requests: Resources::default(),
            overhead: self.space.zero(),
            offerings: Vec::new(),
            sizes: vec![Size { offering: 0, cost: 0.0, room, charge: Vector::new(), reservation: None }],
        }
    }

    fn attached(&self, host: &Host, driver: &str) -> i64 {
        let needs = host.pods.iter().flat_map(|pod| self.snapshot.storage.needs(pod)).flatten();
        needs.filter(|needs| needs.driver == Some(driver)).map(|needs| needs.claim).collect::<FxHashSet<_>>().len()
            as i64
    }

    /// `allocatable` is by instance type.
    pub fn of_template(&mut self, index: usize, template: &Template<'a>, allocatable: &[Vector]) -> Vec<Site<'a>> {
        let (pool, catalog) = (template.pool, &template.pool.catalog);
        let matching: Vec<FixedBitSet> = self.rules.iter().map(|rule| template.matching(rule)).collect();
        let nowhere = FixedBitSet::with_capacity(catalog.offerings.len());
        let runs_on = |daemon: &Pod| match daemon.spec.repelled_by(&pool.taints) {
            None => template.matching(&daemon.spec.nodes),
            Some(_) => nowhere.clone(),
        };
        let daemons: Vec<FixedBitSet> = self.snapshot.daemons.iter().map(|daemon| runs_on(daemon)).collect();
        let mut parts = vec![catalog.meeting(&pool.requirements)];
        parts.retain(|part| !part.is_clear());
        matching.iter().chain(&daemons).for_each(|divider| split(&mut parts, divider));
        for key in self.counters.keys.values.iter().filter(|key| catalog.defines(key)) {
            let values: std::collections::BTreeSet<&str> =
                parts.iter().flat_map(FixedBitSet::ones).filter_map(|id| catalog.label(id, key)).collect();
            values.iter().for_each(|value| split(&mut parts, &catalog.passing(&Requirement::equals(key, value))));
        }
        let mut site = |part: FixedBitSet| {
            let offerings: Vec<OfferingId> = part.ones().collect();
            let sample = offerings[0];
            let running: Vec<usize> = (0..daemons.len()).filter(|daemon| daemons[*daemon].contains(sample)).collect();
            let daemon_requests: Resources =
                running.iter().map(|daemon| &self.snapshot.daemons[*daemon].spec.requests).sum();
            let overhead = self.space.vector(&daemon_requests, |_| 0);
            Site {
                template: Some(index),
                taints: &pool.taints,
                passes: (0..matching.len()).filter(|rule| matching[*rule].contains(sample)).collect(),
                domains: self.domains(|key| catalog.label(sample, key).or(template.label(key))),
                residents: running.iter().flat_map(|daemon| self.daemons_counted_by[*daemon].iter().copied()).collect(),
                sizes: sizes(self.snapshot, template, &offerings, allocatable, &overhead, &daemon_requests),
                daemon_requests,
                overhead,
                offerings,
            }
        };
        parts.into_iter().map(&mut site).collect()
    }
}

fn split(parts: &mut Vec<FixedBitSet>, divider: &FixedBitSet) {
    for index in 0..parts.len() {
        if !parts[index].is_subset(divider) && !parts[index].is_disjoint(divider) {
            let mut outside = parts[index].clone();
            outside.difference_with(divider);
            parts[index].intersect_with(divider);
            parts.push(outside);
        }
    }
}

pub fn charge(template: &Template, offering: OfferingId) -> Vector {
    let capacity = &template.pool.catalog.instance_type(offering).capacity;
    template.pool.headroom.iter().map(|(name, _)| if name == "nodes" { 1 } else { capacity.get(name) }).collect()
}

fn sizes(
    snapshot: &Snapshot,
    template: &Template,
    offerings: &[OfferingId],
    allocatable: &[Vector],
    overhead: &[i64],
    daemons: &Resources,
) -> Vec<Size> {
    let (pool, catalog) = (template.pool, &template.pool.catalog);
    let is_dedicated = template.label(keys::TENANCY) == Some("dedicated");
    let cost = |id: &OfferingId| {
        let offering = &catalog.offerings[*id];
        let exotic = if is_dedicated || catalog.instance_type(*id).exotic { EXOTIC_HANDICAP } else { 1.0 };
        offering.price * exotic * if pool.crowded_zones.contains(&offering.zone) { CROWDED_ZONE_HANDICAP } else { 1.0 }
    };
    let place = |id: &OfferingId| {
        let wanted = &catalog.reservation(*id)?.id;
        snapshot.reservations.keys().position(|known| known == wanted)
    };
    let by_type = offerings.chunk_by(|a, b| catalog.offerings[*a].instance_type == catalog.offerings[*b].instance_type);
    // A reservation runs out, so it stands beside the type's cheapest other offering, not in its place.
    let best = by_type.flat_map(|ids| {
        let available = move || ids.iter().filter(|id| pool.available.contains(**id));
        let unlimited = available().filter(|id| catalog.reservation(**id).is_none());
        unlimited
            .min_by(|a, b| cost(a).total_cmp(&cost(b)))
            .into_iter()
            .chain(available().filter(|id| place(id).is_some()))
    });
    let size = |id: &OfferingId| {
        let mut room = allocatable[catalog.offerings[*id].instance_type].clone();
        add(&mut room, overhead, -1);
        Size { offering: *id, cost: cost(id), room, charge: charge(template, *id), reservation: place(id) }
    };
    let mut all: Vec<Size> =
        best.filter(|id| daemons.fits_in(&catalog.instance_type(**id).allocatable)).map(size).collect();
    all.sort_by(|a, b| a.cost.total_cmp(&b.cost).then_with(|| b.room.cmp(&a.room)));
    let mut kept: Vec<Size> = Vec::new();
    for size in all {
        let beats = |other: &Size| fits(&size.room, &other.room) && fits(&other.charge, &size.charge);
        if !kept.iter().rev().any(|other| other.reservation.is_none() && beats(other)) {
            kept.push(size);
        }
    }
    kept
}
