//! Predicts what a node of each type will have, and what will be left of that for pods, and builds a class's catalogue
//! from a [`Region`]. It calls no API, so the command line and the simulator use it too.

use joiner_api::nodeclass::{ClassSpec, ClassStatus, Family, Kubelet, NetworkInterface, ReservationStatus};
use joiner_api::{Labels, Quantity, keys};
use joiner_model::{CapacityType, Catalog, DeviceTemplates, InstanceType, LaunchOption, Reservation, Resources, Zone};

use crate::api::PlacementGroup;
use crate::branches::branch_interfaces;
use crate::expressions::KubeletExpressions;
use crate::family::{default_disks, disks};
use crate::labels::labels;
use crate::validate::NotReady;
use crate::{Region, TypeFacts};

const MIB: i64 = 1 << 20;
const GIB: i64 = 1 << 30;
/// A reservation is paid for whether it is used or not. Its share of the list price only keeps sizes in order.
const RESERVED_SHARE: f64 = 1e-7;
const WINDOWS_PODS: i64 = 110;

#[derive(Clone, Copy, Debug)]
pub struct Overheads {
    /// The share of nominal memory that the guest never sees.
    pub vm_memory: f64,
    pub reserved_enis: i64,
}

impl Default for Overheads {
    fn default() -> Self {
        Self { vm_memory: 0.075, reserved_enis: 0 }
    }
}

fn eni_pods(facts: &TypeFacts, spec: &ClassSpec, reserved: i64) -> i64 {
    let efas = spec.interfaces().iter().filter(|each| each.is_efa_only() && each.network_card_index == 0).count();
    let interfaces = facts.enis - reserved - efas as i64;
    if interfaces > 0 { interfaces * (facts.ips - 1) + 2 } else { 0 }
}

fn storage(facts: &TypeFacts, spec: &ClassSpec) -> i64 {
    if spec.instance_store_policy.is_some() && facts.disk_gb > 0 {
        return facts.disk_gb * 1_000_000_000;
    }
    let disks = disks(spec);
    let usual = default_disks(spec.family()).last();
    let on_device = |(device, _): &(&str, &str)| disks.iter().find(|disk| disk.device_name.as_deref() == Some(device));
    let candidates =
        disks.iter().find(|disk| disk.root_volume).into_iter().chain(usual.map_or(disks.last(), on_device));
    let sizes =
        candidates.filter_map(|disk| disk.ebs.as_ref()?.volume_size.as_deref()).chain(usual.map(|(_, size)| *size));
    sizes.filter_map(Quantity::parse).next().map_or(20 * GIB, Quantity::units)
}

fn pod_limit(facts: &TypeFacts, spec: &ClassSpec, kubelet: &Kubelet, reserved_enis: i64) -> i64 {
    let usual = if spec.family().is_windows() { WINDOWS_PODS } else { eni_pods(facts, spec, reserved_enis) };
    let per_core = kubelet.pods_per_core.filter(|count| *count > 0 && spec.family() != Family::Bottlerocket);
    kubelet
        .max_pods_count()
        .map_or(usual, i64::from)
        .min(per_core.map_or(i64::MAX, |count| i64::from(count) * facts.cpus))
}

fn efas(facts: &TypeFacts, spec: &ClassSpec) -> i64 {
    match spec.interfaces() {
        [] => facts.efas,
        listed => listed.iter().filter(|each| each.is_efa_only()).count() as i64,
    }
}

/// Nitro shares 28 slots among the root volume, interfaces and devices. Half the interfaces are assumed attached.
fn attach_limit(facts: &TypeFacts, spec: &ClassSpec) -> i64 {
    let own = spec.block_device_mappings.as_ref().map_or(default_disks(spec.family()).len(), Vec::len).max(1) as i64;
    let devices: i64 = facts.gpus.iter().chain(&facts.accelerators).map(|each| each.count).sum();
    let slots = match facts.hypervisor.as_str() {
        _ if facts.volumes > 0 => facts.volumes,
        "xen" => 40,
        _ => 28 - (facts.enis + 1) / 2 - facts.nvme - devices,
    };
    (slots - own).max(1)
}

/// The kubelet's settings on a node of this type.
pub(crate) fn kubelet_for(
    facts: &TypeFacts,
    spec: &ClassSpec,
    expressions: &KubeletExpressions,
    overheads: Overheads,
) -> Result<Kubelet, NotReady> {
    expressions.resolve(facts, |kubelet| pod_limit(facts, spec, kubelet, overheads.reserved_enis))
}

/// Predicts for a class whose `spec.kubelet` has no expressions, as in a node's own user data.
pub fn predict(facts: &TypeFacts, spec: &ClassSpec, overheads: Overheads) -> InstanceType {
    predict_with(facts, spec, &spec.common_kubelet(), overheads)
}

pub(crate) fn predict_with(
    facts: &TypeFacts,
    spec: &ClassSpec,
    kubelet: &Kubelet,
    overheads: Overheads,
) -> InstanceType {
    let nominal = facts.mib - if facts.arm { 64 } else { 0 };
    let mut capacity = Resources::default();
    capacity.cpu = facts.cpus * 1000;
    capacity.memory = (nominal - (nominal as f64 * overheads.vm_memory).ceil() as i64).max(0) * MIB;
    capacity.pods = pod_limit(facts, spec, kubelet, overheads.reserved_enis);
    capacity.storage = storage(facts, spec);
    for (maker, resource) in [("NVIDIA", "nvidia.com/gpu"), ("AMD", "amd.com/gpu"), ("Habana", "habana.ai/gaudi")] {
        // A fraction of a GPU is listed with a count of 0, and shows on the node as one.
        capacity.set(resource, facts.gpus.iter().filter(|gpu| gpu.maker == maker).map(|gpu| gpu.count.max(1)).sum());
    }
    let neurons = || facts.accelerators.iter().filter(|device| device.cores > 0);
    capacity.set("aws.amazon.com/neuron", neurons().map(|device| device.count).sum());
    capacity.set("aws.amazon.com/neuroncore", neurons().map(|device| device.count * device.cores).sum());
    capacity.set(keys::EFA, efas(facts, spec));
    capacity.set("vpc.amazonaws.com/pod-eni", branch_interfaces(facts));
    capacity.set(
        "vpc.amazonaws.com/PrivateIPv4Address",
        if spec.family().is_windows() { (facts.ips - 1).max(0) } else { 0 },
    );

    // Only these images size the kubelet's share by the pod limit that they are given.
    let heeds_limit = spec.family() == Family::Bottlerocket || spec.family().is_windows();
    let pods = if heeds_limit { capacity.pods } else { eni_pods(facts, spec, 0) };
    let band = |from: i64, to: i64, per_10k: i64| (capacity.cpu.min(to) - from).max(0) * per_10k / 10_000;
    let defaults = [
        ("cpu", band(0, 1000, 600) + band(1000, 2000, 100) + band(2000, 4000, 50) + band(4000, i64::MAX, 25), "", 0),
        ("memory", (255 + 11 * pods) * MIB, "memory.available", 100 * MIB),
        ("ephemeral-storage", GIB, "nodefs.available", (capacity.storage + 9) / 10),
    ];
    let mut allocatable = capacity.clone();
    for (name, reserved, signal, threshold) in defaults {
        let amount = |text: &str| Some(Resources::amount(name, Quantity::parse(text)?));
        let setting = |map: &Option<Labels>| amount(map.as_ref()?.get(name)?);
        let eviction = kubelet.eviction_hard.as_ref().and_then(|map| map.get(signal)).and_then(|text| {
            match text.strip_suffix('%') {
                Some(percent) => percent
                    .parse::<f64>()
                    .ok()
                    .map(|percent| (capacity.get(name) as f64 * (percent % 100.0) / 100.0).ceil() as i64),
                None => amount(text),
            }
        });
        let taken = setting(&kubelet.kube_reserved).unwrap_or(reserved)
            + setting(&kubelet.system_reserved).unwrap_or(0)
            + eviction.unwrap_or(threshold);
        allocatable.set(name, (capacity.get(name) - taken).max(0));
    }
    let is_accelerated = !facts.gpus.is_empty() || !facts.accelerators.is_empty();
    let exotic = facts.name.contains("metal") || is_accelerated;
    InstanceType {
        name: facts.name.clone(),
        capacity,
        allocatable,
        attach_limit: attach_limit(facts, spec),
        exotic,
        is_accelerated,
        interruption_rate: facts.spot_advice.map_or(0.0, |advice| advice.interruption_rate),
        devices: DeviceTemplates::default(),
    }
}

/// What a class's selectors have found.
#[derive(Clone, Copy)]
pub struct Findings<'a> {
    pub status: &'a ClassStatus,
    pub group: Option<&'a PlacementGroup>,
}

fn suits(facts: &TypeFacts, spec: &ClassSpec, group: Option<&PlacementGroup>) -> bool {
    let has_slot = |interface: &NetworkInterface| {
        let cards = if facts.cards.is_empty() { std::slice::from_ref(&facts.enis) } else { &facts.cards };
        let card = usize::try_from(interface.network_card_index).ok().and_then(|index| cards.get(index));
        !facts.no_ena && card.is_some_and(|slots| i64::from(interface.device_index) < *slots)
    };
    let wants_nesting =
        spec.cpu_options.as_ref().is_some_and(|each| each.nested_virtualization.as_deref() == Some("enabled"));
    let is_unbootable =
        spec.family() == Family::AL2023 && facts.name.starts_with("a1.") || spec.family().is_windows() && facts.arm;
    !is_unbootable
        && (spec.connection_tracking.is_none() || facts.hypervisor == "nitro")
        && (!wants_nesting || facts.nests)
        && !(spec.has_enclaves() && facts.no_enclaves)
        && group.is_none_or(|group| !facts.no_placement.contains(&group.strategy))
        && spec.interfaces().iter().all(has_slot)
        && efas(facts, spec) <= facts.efas
}

pub fn reservation(status: &ReservationStatus) -> Reservation {
    Reservation {
        id: status.id.clone(),
        is_block: status.reservation_type.as_deref() == Some("capacity-block"),
        is_interruptible: status.interruptible == Some(true),
    }
}

/// What a class can launch. With `findings`, only in the zones of its subnets and on types that it has an image for.
pub fn catalog(region: &Region, spec: &ClassSpec, findings: Option<Findings>, overheads: Overheads) -> Catalog {
    let status = findings.map(|found| found.status);
    let group = findings.and_then(|found| found.group);
    let usable = |zone: &Zone| match status {
        Some(status) => status
            .subnets
            .iter()
            .find(|subnet| subnet.zone == zone.name)
            .map(|subnet| Zone { name: zone.name.clone(), id: subnet.zone_id.clone() }),
        None => Some(zone.clone()),
    };
    let zones: Vec<(usize, Zone)> =
        region.zones.iter().enumerate().filter_map(|(index, zone)| Some((index, usable(zone)?))).collect();
    let mut catalog = Catalog::new(&joiner_api::aws::AWS, zones.iter().map(|(_, zone)| zone.clone()).collect());
    catalog.options.insert(
        keys::TENANCY,
        LaunchOption {
            values: vec!["default".into(), "dedicated".into()],
            usual: Some("default"),
            surcharged: Some("dedicated"),
        },
    );
    if let Some(group) = group.filter(|group| group.strategy == "partition") {
        let values = (1..=group.partitions).map(|number| number.to_string()).collect();
        catalog.options.insert(keys::PARTITION, LaunchOption { values, ..LaunchOption::default() });
    }
    // A class with an expression that fails is not ready, but its nodes still need their prices.
    let expressions = KubeletExpressions::compile(spec.common_kubelet()).ok();
    for facts in &region.types {
        let kubelet = expressions.as_ref().and_then(|each| kubelet_for(facts, spec, each, overheads).ok());
        let mut labels = labels(facts, spec.family(), &region.region);
        if let Some(group) = group {
            labels.insert(keys::PLACEMENT_GROUP.into(), group.id.clone());
        }
        let suits = suits(facts, spec, group) && status.is_none_or(|status| status.image_for(&labels).is_some());
        let offered = || zones.iter().enumerate().filter(|(_, (zone, _))| suits && facts.zones.contains(zone));
        let prices = offered().flat_map(|(index, (zone, _))| {
            let spot = facts.spot.get(zone).copied().filter(|_| !facts.no_spot);
            [(CapacityType::OnDemand, facts.price.filter(|_| !facts.no_on_demand)), (CapacityType::Spot, spot)]
                .into_iter()
                .filter_map(move |(capacity_type, price)| Some((index, capacity_type, price?)))
        });
        catalog.push(predict_with(facts, spec, &kubelet.unwrap_or_default(), overheads), labels, prices);
        let reservations = status.iter().flat_map(|status| &status.capacity_reservations);
        for reserved in reservations.filter(|each| each.instance_type == facts.name && !each.is_expiring()) {
            if let Some((index, _)) = offered().find(|(_, (_, zone))| zone.name == reserved.availability_zone) {
                catalog.push_reserved(reservation(reserved), index, facts.price.unwrap_or(1.0) * RESERVED_SHARE);
            }
        }
    }
    catalog
}
