//! Allocates devices to pods with resource claims, before any pod is placed.
//!
//! The result is a list of node rules for each such pod. `shapes` treats them like the rules of a volume, so the search
//! knows nothing of devices.

use joiner_model::{
    Allocator, DeviceClaim, DeviceProblem, Grant, Host, Key, NodeRule, Pod, Refusal, Resources, Snapshot,
};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::pool_variants::PoolVariant;

/// For each pod with resource claims, by its index in the snapshot: where its devices can be used, or why it has none.
pub type DeviceRules = FxHashMap<usize, Result<Vec<NodeRule>, Refusal>>;

/// Allocates devices to the pods in `order`, so the first ones are served if devices run out.
pub fn device_rules(snapshot: &Snapshot, order: &[usize]) -> DeviceRules {
    let claiming = || order.iter().copied().filter(|index| !snapshot.pods[*index].device_claims.is_empty());
    let Some(devices) = snapshot.devices.as_ref().filter(|_| claiming().next().is_some()) else {
        return claiming().map(|index| (index, Err(Refusal::Unsupported))).collect();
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
    let mut placer = Placer { snapshot, allocator, loads, moving: moving.iter().map(|pod| &pod.key).collect() };
    for pod in moving {
        let own = snapshot.hosts.iter().position(|host| pod.node.as_deref() == Some(&host.name));
        if let Some(host) = own {
            placer.loads[host] += &pod.spec.requests;
        }
    }
    claiming().map(|index| (index, placer.place(&snapshot.pods[index]).map_err(Refusal::Devices))).collect()
}

type Found = Result<Vec<Grant>, DeviceProblem>;

fn allocate_on(allocator: &mut Allocator, pod: &Pod, host: &Host, is_freed: &dyn Fn(&DeviceClaim) -> bool) -> Found {
    let mut admits = |rules: &[&NodeRule]| rules.iter().all(|rule| rule.matches(&host.name, &host.labels));
    allocator.allocate(pod, Some(&host.name), is_freed, &mut admits)
}

struct Placer<'a> {
    snapshot: &'a Snapshot,
    allocator: Allocator<'a>,
    /// For each host, the requests of its pods and of the pods that were given devices there.
    loads: Vec<Resources>,
    moving: FxHashSet<&'a Key>,
}

impl Placer<'_> {
    /// A pod that moves keeps its devices if it can take them along, and otherwise needs others.
    fn place(&mut self, pod: &Pod) -> Result<Vec<NodeRule>, DeviceProblem> {
        let moving = std::mem::take(&mut self.moving);
        let is_freed = |claim: &DeviceClaim| {
            claim.reserved_for.iter().all(|user| moving.contains(&Key::new(pod.key.namespace(), user)))
        };
        let found = match self.anywhere(pod, &|_| false) {
            Err(DeviceProblem::NoneFree) if pod.node.is_some() => self.anywhere(pod, &is_freed),
            found => found,
        };
        self.moving = moving;
        Ok(found?.into_iter().flat_map(|grant| grant.allocation.rules).collect())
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
