//! Builds the sites. A site is an existing host, or the offerings of one pool variant that no rule tells apart.
//!
//! Rules are evaluated once for each site, not for each offering. Within a site the search only chooses a [`Size`].

use std::collections::BTreeSet;
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use joiner_api::{Labels, Requirement, Taint, keys};
use joiner_model::limits::Commitment;
use joiner_model::{Catalog, Host, NodeRule, OfferingId, Pod, Resources, SchedulingSpec, Snapshot};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::counters::{Counted, CounterId, Counters, HOST_KEY, Interner};
use crate::headroom::Stock;
use crate::pool_variants::PoolVariant;
use crate::space::{Dimension, Space, Vector, add, fits};
use crate::volumes::VolumeCompiler;

pub type SiteId = usize;

/// Bare metal boots slowly, accelerators are scarce and some launch options have a surcharge, so they must be this much
/// cheaper to be chosen.
const EXOTIC_HANDICAP: f64 = 1.02;
const DISCOURAGED_HANDICAP: f64 = 3.0;

/// An offering worth packing for.
pub struct Size {
    pub offering: OfferingId,
    /// The price that the search compares. It includes handicaps, and is almost zero under a commitment.
    pub cost: f64,
    /// The room that DaemonSet pods leave for other pods.
    pub room: Vector,
    /// What the node takes of each of the pool's limits.
    pub charge: Vector,
    /// What the node takes of a reservation or a commitment.
    pub stock: Option<Stock>,
    /// What the node adds to the bill, in dollars an hour.
    pub price: f64,
}

pub struct Site<'a> {
    /// An index into the problem's pool variants, or `None` for an existing host.
    pub pool_variant: Option<usize>,
    pub taints: &'a [Taint],
    /// The IDs of the node rules that the site passes.
    pub passes: FixedBitSet,
    /// The site's domain for each topology key. The hostname's entry means nothing, as each bin is its own domain.
    pub domains: SmallVec<[Option<u32>; 3]>,
    /// The counters that count the pods which come with the node, with one entry for each such pod.
    pub residents: Vec<CounterId>,
    /// The IDs of the shared volumes that those pods have attached.
    pub shared_volumes: Vec<usize>,
    /// Whether its offerings have accelerators, and so are kept for the pods that need them.
    pub is_accelerated: bool,
    /// The DaemonSets that come to a new node, as indices into the snapshot's.
    pub daemons: Vec<usize>,
    pub daemon_requests: Resources,
    /// The daemon requests as a vector.
    pub overhead: Vector,
    /// All of the site's offerings, including unavailable ones.
    pub offerings: Vec<OfferingId>,
    /// The sizes run from lowest to highest cost, without those that another beats in every way. A host has one size,
    /// which costs nothing.
    pub sizes: Vec<Size>,
}

pub struct SiteBuilder<'a, 'b> {
    pub snapshot: &'a Snapshot,
    pub space: &'b Space<'a>,
    pub counters: &'b Counters<'a>,
    pub volumes: &'b VolumeCompiler<'a>,
    pub rules: &'b [NodeRule],
    pub daemons_counted_by: Vec<Counted>,
    /// Caches the counters of the hosts' pods, by their shared spec and labels and by whether they are terminating.
    pub counted_by: FxHashMap<(*const SchedulingSpec, *const Labels, bool), Counted>,
    /// The values of each topology key.
    pub domains: Vec<Interner<String>>,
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
        let mut residents: Vec<CounterId> = Vec::new();
        for pod in host.pods.iter().filter(|_| !self.counters.all.values.is_empty()) {
            let likeness = (Arc::as_ptr(&pod.spec), Arc::as_ptr(&pod.labels), pod.deleted.is_some());
            residents.extend(
                &*self
                    .counted_by
                    .entry(likeness)
                    .or_insert_with(|| self.counters.appearance(self.snapshot, pod).counted_by),
            );
        }
        for (daemon, counted_by) in self.snapshot.daemons.iter().zip(&self.daemons_counted_by) {
            if host.awaits(daemon) {
                used += &daemon.spec.requests;
                residents.extend(counted_by);
            }
        }
        let mut room = self.space.vector(&host.allocatable, |dimension| match *dimension {
            Dimension::Attachments(driver) => {
                let limit = host.attach_limits.iter().find(|(name, _)| name == driver);
                limit.map_or(Resources::MAX, |(_, limit)| limit - self.volumes.attached(host, driver))
            }
            Dimension::LocalVolumes { claim, expected } => self.volumes.local_room(host, claim, expected),
            Dimension::Resource(_) | Dimension::Devices(_) => 0,
        });
        add(&mut room, &self.space.vector(&used, |_| 0), -1);
        // As in kube-scheduler, an overdrawn resource stops only the pods that request it.
        for amount in &mut room {
            *amount = if host.closed { 0 } else { (*amount).max(0) };
        }
        Site {
            pool_variant: None,
            taints: &host.taints,
            passes: (0..self.rules.len()).filter(|rule| self.rules[*rule].matches(&host.name, &host.labels)).collect(),
            domains: self.domains(|key| host.labels.get(key).map(String::as_str)),
            residents,
            shared_volumes: if host.closed { Vec::new() } else { self.volumes.shared_on(host) },
            is_accelerated: false,
            daemons: Vec::new(),
            daemon_requests: Resources::default(),
            overhead: self.space.zero(),
            offerings: Vec::new(),
            sizes: vec![Size { offering: 0, cost: 0.0, room, charge: Vector::new(), stock: None, price: 0.0 }],
        }
    }

    /// Splits a pool variant's offerings into sites. `allocatable` is indexed by instance type.
    pub fn of_pool_variant(
        &mut self,
        index: usize,
        pool_variant: &PoolVariant<'a>,
        allocatable: &[Vector],
    ) -> Vec<Site<'a>> {
        let pool = pool_variant.pool;
        let catalog = &pool_variant.pool.catalog;
        let matching: Vec<FixedBitSet> = self.rules.iter().map(|rule| pool_variant.matching(rule)).collect();
        let nowhere = FixedBitSet::with_capacity(catalog.offerings.len());
        let runs_on = |daemon: &Pod| match daemon.spec.repelled_by(&pool.taints) {
            None => pool_variant.matching(&daemon.spec.nodes),
            Some(_) => nowhere.clone(),
        };
        let daemons: Vec<FixedBitSet> = self.snapshot.daemons.iter().map(|daemon| runs_on(daemon)).collect();
        let mut parts = vec![catalog.meeting(&pool.requirements)];
        parts.retain(|part| !part.is_clear());
        let accelerated =
            if self.snapshot.choice.allows_spare_accelerators { nowhere.clone() } else { accelerated(catalog) };
        // A DaemonSet's device is set aside only on the types that have it.
        let devices: BTreeSet<&String> =
            self.snapshot.daemons.iter().flat_map(|daemon| daemon.spec.requests.extended().keys()).collect();
        let equipped: Vec<FixedBitSet> = devices.iter().map(|device| having(catalog, device)).collect();
        for divider in matching.iter().chain(&daemons).chain(&equipped).chain([&accelerated]) {
            split(&mut parts, divider);
        }
        // Where spot is limited, each type needs a size in both capacity types.
        let capacity_type = pool.mix.map(|_| &keys::CAPACITY_TYPE);
        for key in self.counters.keys.values.iter().chain(capacity_type).filter(|key| catalog.defines(key)) {
            let values: BTreeSet<&str> =
                parts.iter().flat_map(FixedBitSet::ones).filter_map(|id| catalog.label(id, key)).collect();
            for value in &values {
                split(&mut parts, &catalog.passing(&Requirement::equals(key, value)));
            }
        }
        let mut site = |part: FixedBitSet| {
            let offerings: Vec<OfferingId> = part.ones().collect();
            let sample = offerings[0];
            let running: Vec<usize> = (0..daemons.len()).filter(|daemon| daemons[*daemon].contains(sample)).collect();
            let requests = running.iter().map(|daemon| &self.snapshot.daemons[*daemon].spec.requests).sum();
            let daemon_requests = without_unknown_devices(requests, catalog, &offerings);
            let overhead = self.space.vector(&daemon_requests, |_| 0);
            Site {
                pool_variant: Some(index),
                taints: &pool.taints,
                passes: (0..matching.len()).filter(|rule| matching[*rule].contains(sample)).collect(),
                domains: self.domains(|key| catalog.label(sample, key).or(pool_variant.label(key))),
                residents: running.iter().flat_map(|daemon| self.daemons_counted_by[*daemon].iter().copied()).collect(),
                sizes: sizes(self.snapshot, pool_variant, &offerings, allocatable, &overhead, &daemon_requests),
                shared_volumes: Vec::new(),
                is_accelerated: accelerated.contains(sample),
                daemons: running,
                daemon_requests,
                overhead,
                offerings,
            }
        };
        parts.into_iter().map(&mut site).collect()
    }
}

/// The offerings that use up a quota of accelerators. A reserved one is paid for in any case.
fn accelerated(catalog: &Catalog) -> FixedBitSet {
    let mut found = FixedBitSet::with_capacity(catalog.offerings.len());
    for instance_type in (0..catalog.types.len()).filter(|index| catalog.types[*index].is_accelerated) {
        found.extend(catalog.offerings_of(instance_type).filter(|id| catalog.reservation(*id).is_none()));
    }
    found
}

fn having(catalog: &Catalog, resource: &str) -> FixedBitSet {
    let mut found = FixedBitSet::with_capacity(catalog.offerings.len());
    found.extend((0..catalog.offerings.len()).filter(|id| catalog.instance_type(*id).allocatable.get(resource) > 0));
    found
}

/// Drops what none of the offerings has. A device plugin may offer it later, and a DaemonSet's pod that stays pending
/// keeps no other pod off the node.
fn without_unknown_devices(mut requests: Resources, catalog: &Catalog, offerings: &[OfferingId]) -> Resources {
    let is_unknown = |name: &&String| offerings.iter().all(|id| catalog.instance_type(*id).allocatable.get(name) == 0);
    let unknown: Vec<String> = requests.extended().keys().filter(is_unknown).cloned().collect();
    for name in unknown {
        requests.set(&name, 0);
    }
    requests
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

pub fn charge(pool_variant: &PoolVariant, offering: OfferingId) -> Vector {
    pool_variant.pool.headroom.iter().map(|(name, _)| pool_variant.pool.catalog.charge(offering, name)).collect()
}

fn sizes(
    snapshot: &Snapshot,
    pool_variant: &PoolVariant,
    offerings: &[OfferingId],
    allocatable: &[Vector],
    overhead: &[i64],
    daemons: &Resources,
) -> Vec<Size> {
    let pool = pool_variant.pool;
    let catalog = &pool_variant.pool.catalog;
    let has_surcharge = catalog
        .options
        .iter()
        .any(|(key, option)| option.surcharged.is_some_and(|value| pool_variant.label(key) == Some(value)));
    let cost = |id: &OfferingId| {
        let offering = &catalog.offerings[*id];
        let exotic = if has_surcharge || catalog.instance_type(*id).exotic { EXOTIC_HANDICAP } else { 1.0 };
        let objections = pool.discouraged.iter().filter(|set| set.contains(*id)).count();
        // A reservation costs next to nothing, so a handicap on its own price would not discourage it.
        let price = if objections > 0 && offering.reservation.is_some() {
            let of_type = catalog.offerings_of(offering.instance_type);
            of_type.map(|other| catalog.offerings[other].price).fold(offering.price, f64::max)
        } else {
            offering.price
        };
        price * exotic * catalog.risk_factor(*id) * DISCOURAGED_HANDICAP.powi(objections as i32)
    };
    let size = |id: &OfferingId| {
        let mut room = allocatable[catalog.offerings[*id].instance_type].clone();
        add(&mut room, overhead, -1);
        let place =
            catalog.reservation(*id).and_then(|own| snapshot.reservations.keys().position(|known| *known == own.id));
        let stock = place.map(|index| Stock { index, amount: 1 });
        let price = catalog.offerings[*id].price;
        Size { offering: *id, cost: cost(id), room, charge: charge(pool_variant, *id), stock, price }
    };
    let mut all: Vec<Size> = Vec::new();
    for ids in offerings.chunk_by(|a, b| catalog.offerings[*a].instance_type == catalog.offerings[*b].instance_type) {
        if !daemons.fits_in(&catalog.instance_type(ids[0]).allocatable) {
            continue;
        }
        let available = || ids.iter().filter(|id| pool.available.contains(**id));
        let is_reserved = |id: &&OfferingId| catalog.reservation(**id).is_some();
        all.extend(available().filter(|id| !is_reserved(id)).min_by(|a, b| cost(a).total_cmp(&cost(b))).map(size));
        // A reservation or a commitment can run out, so its size is added beside the type's cheapest other one.
        all.extend(available().filter(is_reserved).map(size).filter(|size| size.stock.is_some()));
        for (index, commitment) in (snapshot.reservations.len()..).zip(&snapshot.commitments) {
            let Some((id, amount)) = available().find_map(|id| Some((id, commitment.amount(catalog, *id)?))) else {
                continue;
            };
            let plain = size(id);
            let listed = catalog.offerings[*id].price - catalog.node_cost;
            all.push(Size {
                cost: catalog.node_cost + (plain.cost - catalog.node_cost) * Commitment::TOKEN_SHARE,
                stock: Some(Stock { index, amount }),
                price: plain.price - listed * commitment.discount,
                ..plain
            });
        }
    }
    all.sort_by(|a, b| a.cost.total_cmp(&b.cost).then_with(|| b.room.cmp(&a.room)));
    let mut kept: Vec<Size> = Vec::new();
    for size in all {
        let beats = |other: &Size| fits(&size.room, &other.room) && fits(&other.charge, &size.charge);
        let lasts = |own: Stock| size.stock.is_some_and(|stock| own.index == stock.index && own.amount <= stock.amount);
        if !kept.iter().rev().any(|other| other.stock.is_none_or(lasts) && beats(other)) {
            kept.push(size);
        }
    }
    kept
}
