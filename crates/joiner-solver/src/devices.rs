//! Allocates devices to pods with resource claims, before any pod is placed.
//!
//! Published devices give a pod node rules, which `shapes` treats like the rules of a volume. A pod that finds none free
//! gets a demand on the devices of a new node, which `new_devices` turns into amounts. So the search knows nothing of
//! devices.

use joiner_model::{
    Allocator, ClaimRef, DeviceClaim, DeviceProblem, Devices, Grant, Host, Key, NodeRule, Pod, Refusal, Resources,
    Snapshot,
};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::new_devices::NewDevices;
use crate::pool_variants::PoolVariant;

/// What a pod's resource claims ask of a node.
#[derive(Default)]
pub struct DeviceNeeds {
    /// Where the published devices that it was given can be used.
    pub rules: Vec<NodeRule>,
    pub on_new_node: Option<NewNodeNeeds>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct NewNodeNeeds {
    /// An index into the demands of [`NewDevices`].
    pub demand: usize,
    /// The requests of the other pods that share one of its claims. They follow it, so its node keeps room for them.
    pub room_for_sharers: Resources,
}

#[derive(Default)]
pub struct DevicePlan<'a> {
    /// For each pod with resource claims, by its index in the snapshot: what it needs, or why it has no devices.
    pub needs: FxHashMap<usize, Result<DeviceNeeds, Refusal>>,
    pub new_devices: NewDevices<'a>,
}

/// Allocates devices to the pods in `order`, so the first ones are served if devices run out.
pub fn plan_devices<'a>(snapshot: &'a Snapshot, order: &[usize]) -> DevicePlan<'a> {
    let claiming = || order.iter().copied().filter(|index| !snapshot.pods[*index].device_claims.is_empty());
    let Some(devices) = snapshot.devices.as_ref().filter(|_| claiming().next().is_some()) else {
        let needs = claiming().map(|index| (index, Err(Refusal::Unsupported))).collect();
        return DevicePlan { needs, ..DevicePlan::default() };
    };
    let mut allocator = Allocator::new(devices);
    let mut loads: Vec<Resources> = Vec::new();
    for host in &snapshot.hosts {
        loads.push(host.pods.iter().map(|pod| &pod.spec.requests).sum());
        // A pod that was promised a node has no devices yet, but will take them.
        for pod in host.pods.iter().filter(|pod| pod.node.is_none() && !pod.device_claims.is_empty()) {
            allocate_on(&mut allocator, pod, host, &|_| false).ok();
        }
    }
    let moving = claiming().map(|index| &snapshot.pods[index]).filter(|pod| pod.node.is_some());
    let moving: Vec<&Pod> = moving.map(|pod| &**pod).collect();
    let mut placer = Placer {
        snapshot,
        devices,
        allocator,
        loads,
        moving: moving.iter().map(|pod| &pod.key).collect(),
        new_devices: NewDevices::of(&snapshot.pools),
        awaiting_new_node: FxHashSet::default(),
    };
    for pod in moving {
        let own = snapshot.hosts.iter().position(|host| pod.node.as_deref() == Some(&host.name));
        if let Some(host) = own {
            placer.loads[host] += &pod.spec.requests;
        }
    }
    let needs =
        claiming().map(|index| (index, placer.place(&snapshot.pods[index]).map_err(Refusal::Devices))).collect();
    DevicePlan { needs, new_devices: placer.new_devices }
}

type Found = Result<Vec<Grant>, DeviceProblem>;

fn allocate_on(allocator: &mut Allocator, pod: &Pod, host: &Host, is_freed: &dyn Fn(&DeviceClaim) -> bool) -> Found {
    let mut admits = |rules: &[&NodeRule]| rules.iter().all(|rule| rule.matches(&host.name, &host.labels));
    allocator.allocate(pod, Some(&host.name), is_freed, &mut admits)
}

struct Placer<'a> {
    snapshot: &'a Snapshot,
    devices: &'a Devices,
    allocator: Allocator<'a>,
    /// For each host, the requests of its pods and of the pods that were given devices there.
    loads: Vec<Resources>,
    moving: FxHashSet<&'a Key>,
    new_devices: NewDevices<'a>,
    /// The claims that are to get the devices of a new node.
    awaiting_new_node: FxHashSet<Key>,
}

fn rules_of(grants: Vec<Grant>) -> Vec<NodeRule> {
    grants.into_iter().flat_map(|grant| grant.allocation.rules).collect()
}

impl Placer<'_> {
    /// A pod that moves keeps its devices if it can take them along, and otherwise needs others.
    fn place(&mut self, pod: &Pod) -> Result<DeviceNeeds, DeviceProblem> {
        let moving = std::mem::take(&mut self.moving);
        let is_freed = |claim: &DeviceClaim| {
            pod.node.is_some()
                && claim.reserved_for.iter().all(|user| moving.contains(&Key::new(pod.key.namespace(), user)))
        };
        let found = if self.follows_another_pod(pod) {
            Err(DeviceProblem::SharedWithNewNode)
        } else {
            match self.anywhere(pod, &|_| false) {
                Err(DeviceProblem::NoneFree) if pod.node.is_some() => self.anywhere(pod, &is_freed),
                found => found,
            }
        };
        let needs = match found {
            Err(DeviceProblem::NoneFree) => self.with_new_devices(pod, &is_freed),
            found => found.map(|grants| DeviceNeeds { rules: rules_of(grants), on_new_node: None }),
        };
        self.moving = moving;
        needs
    }

    fn follows_another_pod(&self, pod: &Pod) -> bool {
        let mut keys = pod.device_claims.iter().filter_map(|each| self.devices.claim_of(pod, each).ok()?.0);
        keys.any(|key| self.awaiting_new_node.contains(&key))
    }

    /// Leaves to a new node each claim that its own devices can serve. The others get devices that such a node reaches.
    fn with_new_devices(
        &mut self,
        pod: &Pod,
        is_freed: &dyn Fn(&DeviceClaim) -> bool,
    ) -> Result<DeviceNeeds, DeviceProblem> {
        let mut own: Vec<(&ClaimRef, Option<Key>, &DeviceClaim)> = Vec::new();
        let mut others: Vec<ClaimRef> = Vec::new();
        for reference in &pod.device_claims {
            let (key, claim) = self.devices.claim_of(pod, reference)?;
            let is_open = (claim.allocation.is_none() || is_freed(claim))
                && key.as_ref().is_none_or(|key| !self.allocator.has_granted(key));
            match is_open.then(|| self.new_devices.find(&[claim], self.devices)) {
                Some(Ok(_)) if key.is_some() && own.iter().any(|(_, other, _)| *other == key) => {}
                Some(Ok(_)) => own.push((reference, key, claim)),
                Some(Err(DeviceProblem::NoneFree)) | None => others.push(reference.clone()),
                Some(Err(problem)) => return Err(problem),
            }
        }
        if own.is_empty() {
            return Err(DeviceProblem::NoneFree);
        }
        let claims: Vec<&DeviceClaim> = own.iter().map(|(.., claim)| *claim).collect();
        let demand = self.new_devices.find(&claims, self.devices)?;
        let grants = self.on_new_node(&Pod { device_claims: others.into(), ..pod.clone() }, &|_| false)?;
        self.new_devices.note_use(demand);
        let named: Vec<&ClaimRef> = own.iter().filter(|(_, key, _)| key.is_some()).map(|(each, ..)| *each).collect();
        let room_for_sharers = self.room_for_sharers(pod, &named, demand);
        self.awaiting_new_node.extend(own.into_iter().filter_map(|(_, key, _)| key));
        Ok(DeviceNeeds { rules: rules_of(grants), on_new_node: Some(NewNodeNeeds { demand, room_for_sharers }) })
    }

    /// The requests of as many of the other pods with these claims as any type could hold beside this one.
    fn room_for_sharers(&self, pod: &Pod, claims: &[&ClaimRef], demand: usize) -> Resources {
        let is_sharer = |other: &Pod| {
            other.device_claims.iter().any(|claim| claims.contains(&claim))
                && other.spec.namespace == pod.spec.namespace
                && other.key != pod.key
        };
        let mut room = Resources::default();
        for sharer in self.snapshot.pods.iter().filter(|other| is_sharer(other)) {
            if self
                .new_devices
                .could_hold(demand, &[&room, &pod.spec.requests, &sharer.spec.requests].into_iter().sum())
            {
                room += &sharer.spec.requests;
            }
        }
        room
    }

    fn anywhere(&mut self, pod: &Pod, is_freed: &dyn Fn(&DeviceClaim) -> bool) -> Found {
        for (host, load) in self.snapshot.hosts.iter().zip(&mut self.loads) {
            let has_room =
                pod.spec.requests.iter().all(|(name, more)| load.get(name) + more <= host.allocatable.get(name));
            if host.closed || !has_room || !host.admits(pod) || pod.node.as_deref() == Some(&host.name) {
                continue;
            }
            match allocate_on(&mut self.allocator, pod, host, is_freed) {
                Err(DeviceProblem::NoneFree) => {}
                found => return found.inspect(|_| *load += &pod.spec.requests),
            }
        }
        self.on_new_node(pod, is_freed)
    }

    /// Finds published devices that a node which is yet to be launched can reach.
    fn on_new_node(&mut self, pod: &Pod, is_freed: &dyn Fn(&DeviceClaim) -> bool) -> Found {
        let pools = self.snapshot.pools.iter().enumerate();
        let pools: Vec<_> = pools.filter(|(_, pool)| pod.spec.repelled_by(&pool.taints).is_none()).collect();
        let mut known: FxHashMap<Vec<NodeRule>, bool> = FxHashMap::default();
        let can_launch = |rules: &Vec<NodeRule>| {
            let all = || rules.iter().chain([&pod.spec.nodes]);
            let terms: Vec<&[_]> = all().flat_map(|rule| &rule.terms).map(Vec::as_slice).collect();
            pools.iter().flat_map(|(index, pool)| PoolVariant::expand(*index, pool, &terms, &[])).any(|pool_variant| {
                let mut left = pool_variant.pool.available.clone();
                for rule in all() {
                    left.intersect_with(&pool_variant.matching(rule));
                }
                !left.is_clear()
            })
        };
        // If no device adds a rule, the pod is let through, because the search explains better why no pool will do.
        let mut admits = |rules: &[&NodeRule]| {
            rules.is_empty()
                || *known.entry(rules.iter().map(|rule| (*rule).clone()).collect()).or_insert_with_key(can_launch)
        };
        self.allocator.allocate(pod, None, is_freed, &mut admits)
    }
}
