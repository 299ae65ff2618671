//! Whenever a healthy offering could run a pending pod, the pod runs within a stated time.
//!
//! That time is `MAX_WAIT` and two boots, counted while one controller runs normally. A node that never becomes usable
//! takes a timeout to find out, so each of the first two adds that. No outage of a service other than EC2 adds
//! anything.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{NodePool, Time, keys};
use joiner_check::Filters;
use joiner_model::limits::charge;
use joiner_model::{CapacityType, Catalog, Host, Kind, Object, OfferingId, OfferingKey, Pod, Pool, Resources};

use super::config::Config;
use super::ledger::{Counted, Ledger};
use super::limits::Bound;
use super::{Invariant, Violation};
use crate::CloudFaults;
use crate::aws::matches;
use crate::world::World;

const MAX_WAIT: Duration = Duration::from_secs(10 * 60);
/// How long it takes to give up a node that has booted and never becomes usable.
pub const FAILED_BOOT: Duration = Duration::from_secs(16 * 60);
const MAX_FAILED_BOOTS: usize = 2;
/// An offering that has failed may be avoided for this long after it has recovered, or as long as a denied type is.
const MAX_AVOIDANCE: Duration = Duration::from_secs(15 * 60);
/// Pending pods are looked at this often, and only once they are this old.
const PERIOD: Duration = Duration::from_secs(60);

fn stops_every_launch(cloud_faults: &CloudFaults) -> bool {
    cloud_faults.is_down || cloud_faults.fleet_error.is_some() || !cloud_faults.forbidden.is_empty()
}

/// Whether every on-demand offering launches and becomes a usable node.
pub fn is_all_healthy(config: &Config) -> bool {
    let cloud_faults = &config.cloud_faults;
    let lists = [
        &cloud_faults.sold_out,
        &cloud_faults.denied,
        &cloud_faults.allowed,
        &cloud_faults.shifted,
        &cloud_faults.refusing_zones,
    ];
    !stops_every_launch(cloud_faults)
        && !config.node_faults.spoil_nodes()
        && lists.iter().all(|list| list.is_empty())
        && cloud_faults.scarce.is_empty()
}

fn is_healthy(config: &Config, machine: &OfferingKey) -> bool {
    let Config { cloud_faults, node_faults, .. } = config;
    let name = format!("{}/{}/{}", machine.instance_type, machine.zone, machine.capacity_type.label());
    let is_faulty = stops_every_launch(cloud_faults)
        || cloud_faults.sold_out.iter().any(|pattern| matches(pattern, &name))
        || cloud_faults.scarce.iter().any(|(pattern, _)| matches(pattern, &name))
        || cloud_faults.denies(&machine.instance_type)
        || cloud_faults.spot_quota.is_some() && machine.capacity_type == CapacityType::Spot
        || cloud_faults.shifted.contains(&machine.zone)
        || cloud_faults.refusing_zones.contains(&machine.zone)
        || node_faults.spoil_nodes() && node_faults.hit(&machine.instance_type, &machine.zone);
    !is_faulty
}

/// What one pool could launch now.
struct Supply<'a> {
    pool: Pool,
    config: &'a Config,
    /// Those that have been in force for as long as a failure is remembered.
    recent: &'a [Config],
    /// What is left of each limit and cap, with every node at its highest price.
    headroom: Vec<(Bound, i64)>,
}

impl<'a> Supply<'a> {
    fn new(world: &World, ledger: &'a Ledger, pool: &NodePool, counted: &[Counted]) -> Self {
        let config = ledger.configs.current();
        let mut headroom = Vec::new();
        for bound in Bound::all_of(config, &pool.metadata.name) {
            let mut left = bound.amount(config);
            for Counted { launch, .. } in counted.iter().filter(|each| bound.covers(each.launch)) {
                let (_, price) = config.price_range(launch.list_price, &launch.labels);
                left -= charge(&bound.resource, &launch.capacity, price, launch.is_spot);
            }
            headroom.push((bound, left));
        }
        let remembered = MAX_AVOIDANCE.max(world.scenario.settings.denied_for);
        Self {
            pool: Pool::new(pool, ledger.catalog(world).clone(), &Resources::default()),
            config,
            recent: ledger.configs.since(world.store.now - remembered),
            headroom,
        }
    }

    fn has_room(&self, capacity: &Resources, price: f64) -> bool {
        self.headroom.iter().all(|(bound, left)| charge(&bound.resource, capacity, price, false) <= *left)
    }

    /// The node that an offering would become, with its DaemonSets' pods and as the current node faults would have it.
    fn host(&self, world: &World, offering: OfferingId) -> Host {
        let catalog: &Catalog = &self.pool.catalog;
        let node_faults = &self.config.node_faults;
        let mut labels = catalog.labels(offering);
        labels.extend(self.pool.labels.clone());
        labels.extend(node_faults.late_label.clone());
        labels.insert(keys::HOSTNAME.into(), "new".into());
        let machine = catalog.instance_type(offering);
        let mut allocatable = machine.allocatable.clone();
        allocatable.cpu -= node_faults.static_pod_cpu.unwrap_or(0);
        allocatable.memory -= (machine.capacity.memory as f64 * 2.0 * node_faults.lost_memory) as i64;
        let mut host =
            Host { name: "new".into(), labels, taints: self.pool.taints.clone(), allocatable, ..Host::default() };
        host.pods = world.daemons.iter().filter(|daemon| host.admits(daemon)).cloned().collect();
        host
    }

    /// The smallest few machines of each zone that are large enough stand for the rest.
    fn offering_for(&self, world: &World, pod: &Pod) -> Option<OfferingKey> {
        const TRIES_PER_ZONE: usize = 3;
        let catalog = &self.pool.catalog;
        let mut offerings = self.pool.available.clone();
        offerings.intersect_with(
            &catalog.meeting(pod.spec.nodes.terms.first()?.iter().filter(|test| catalog.decides(&test.key))),
        );
        let mut needed: Resources = world.daemons.iter().map(|daemon| &daemon.spec.requests).sum();
        needed += &pod.spec.requests;
        let mut offerings: Vec<OfferingId> = offerings.ones().collect();
        offerings.retain(|id| {
            let machine = catalog.instance_type(*id);
            needed.fits_in(&machine.allocatable) && self.has_room(&machine.capacity, 0.0)
        });
        offerings.sort_by(|a, b| catalog.offerings[*a].price.total_cmp(&catalog.offerings[*b].price));
        let keeps_share = self.config.min_on_demand(&self.pool.name).is_some();
        let mut tries: BTreeMap<usize, usize> = BTreeMap::new();
        for id in offerings {
            let offering = &catalog.offerings[id];
            let tries = tries.entry(offering.zone).or_default();
            if *tries == TRIES_PER_ZONE || keeps_share && offering.capacity_type == CapacityType::Spot {
                continue;
            }
            let machine = catalog.offering_key(id);
            if !self.recent.iter().all(|config| is_healthy(config, &machine)) {
                continue;
            }
            *tries += 1;
            let host = self.host(world, id);
            let (_, price) = self.config.price_range(offering.price, &host.labels);
            let hosts = world.scheduler.hosts.values().chain([&host]);
            if self.has_room(&catalog.instance_type(id).capacity, price)
                && Filters::new(&world.scheduler.context, pod, hosts).objection(&host).is_none()
            {
                return Some(machine);
            }
        }
        None
    }
}

fn supplies<'a>(world: &World, ledger: &'a Ledger) -> Vec<Supply<'a>> {
    let counted = ledger.counted(world);
    let pools = world.store.pools().filter(|pool| pool.spec.replicas.is_none() && !pool.metadata.is_deleting());
    pools.map(|pool| Supply::new(world, ledger, pool, &counted)).collect()
}

/// Whether some pool could launch a healthy offering for the pod, within its limits and the caps.
pub fn could_launch_for(world: &World, ledger: &Ledger, pod: &Pod) -> bool {
    supplies(world, ledger).iter().any(|supply| supply.offering_for(world, pod).is_some())
}

#[derive(Default)]
pub struct Liveness {
    last_audit: Time,
    /// By the UID of a pending pod: since when some offering could have run it.
    runnable_since: BTreeMap<Box<str>, Time>,
    reported: BTreeSet<Box<str>>,
}

/// A pod gets no node of its own while its ProvisioningRequest is not provisioned.
pub fn awaits_request(world: &World, pod: &Pod) -> bool {
    let request =
        pod.spec.provisioning_request.as_ref().and_then(|key| world.store.get(Kind::ProvisioningRequest, key));
    request
        .and_then(Object::conditions)
        .is_some_and(|conditions| conditions.is_true("Accepted") && !conditions.is_true("Provisioned"))
}

fn deadline(world: &World, ledger: &Ledger, runnable_since: Time) -> Time {
    let start = runnable_since.max(world.delays.steady_since());
    let boot = world.scenario.longest_boot();
    let failures = ledger.failed_boots.iter().filter(|booted| **booted + FAILED_BOOT > start).count();
    start + MAX_WAIT + 2 * boot + (FAILED_BOOT + boot) * failures.min(MAX_FAILED_BOOTS) as u32
}

impl Liveness {
    pub fn audit(&mut self, world: &World, ledger: &Ledger) -> Option<Violation> {
        let now = world.store.now;
        if now < self.last_audit + PERIOD {
            return None;
        }
        self.last_audit = now;
        let before = std::mem::take(&mut self.runnable_since);
        let min_priority = ledger.configs.current().min_priority.unwrap_or(i32::MIN);
        // No node is launched for the devices that a pod claims, nor for a pod below the least priority.
        let is_owed_a_node = |pod: &&Arc<Pod>| {
            !pod.is_daemon()
                && pod.device_claims.is_empty()
                && !awaits_request(world, pod)
                && pod.spec.priority >= min_priority
                && pod.created + PERIOD <= now
        };
        let pending = world.scheduler.queue.values().filter_map(|key| world.store.pod(key));
        let pending: Vec<&Arc<Pod>> = pending.filter(is_owed_a_node).collect();
        if pending.is_empty() {
            return None;
        }
        let supplies = supplies(world, ledger);
        let mut verdicts = BTreeMap::new();
        let mut found = None;
        for pod in pending {
            let verdict = verdicts
                .entry((Arc::as_ptr(&pod.spec), Arc::as_ptr(&pod.labels), &pod.volumes))
                .or_insert_with(|| supplies.iter().find_map(|supply| supply.offering_for(world, pod)));
            let Some(machine) = verdict else { continue };
            let since = before.get(&pod.uid).copied().unwrap_or(now);
            self.runnable_since.insert(pod.uid.clone(), since);
            if now > deadline(world, ledger, since) && self.reported.insert(pod.uid.clone()) {
                let detail = format!(
                    "{} has waited {} s, and {machine} could run it",
                    pod.key,
                    now.since(pod.created).as_secs()
                );
                found.get_or_insert(world.violation(Invariant::Liveness, detail));
            }
        }
        found
    }
}
