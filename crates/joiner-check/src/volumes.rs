//! Says whether a pod's volumes suit a node, as kube-scheduler's VolumeBinding, VolumeRestrictions and NodeVolumeLimits
//! plugins do. A new host is also credited with the volumes and the capacity that it has yet to publish.

use std::collections::{BTreeMap, BTreeSet};

use joiner_model::{Host, Key, Pod, Snapshot, Unbound, VolumeNeeds, VolumeSource};

/// What the rest of the cluster means for one pod's volumes.
pub struct VolumeFilter<'a> {
    snapshot: &'a Snapshot,
    /// This is `None` if one of the claims rules out every node.
    own: Option<Vec<VolumeNeeds<'a>>>,
    /// The free volumes that the claims of other pods will be bound to.
    taken: BTreeSet<&'a Key>,
    /// The claims of those pods, each with its volume if there is one yet.
    served: BTreeMap<Key, Option<&'a Key>>,
}

impl<'a> VolumeFilter<'a> {
    pub fn new(snapshot: &'a Snapshot, pod: &'a Pod) -> Self {
        let own = snapshot.storage.needs(pod).collect::<Result<_, _>>().ok();
        Self { snapshot, own, taken: BTreeSet::new(), served: BTreeMap::new() }
    }

    fn used_on(&self, host: &'a Host) -> Vec<VolumeNeeds<'a>> {
        host.pods.iter().flat_map(|pod| self.snapshot.storage.used_on(pod, &host.name)).collect()
    }

    pub fn count(&mut self, host: &'a Host) {
        if self.own.as_ref().is_none_or(Vec::is_empty) {
            return;
        }
        for other in self.used_on(host) {
            if self.own.iter().flatten().any(|own| own.single_pod && own.claim == other.claim) {
                self.own = None;
            }
            if let Some(claim) = other.ready_made()
                && !self.served.contains_key(&other.claim)
            {
                let volume = self.smallest_free(claim, host, &self.taken);
                self.taken.extend(volume);
                self.served.insert(other.claim, volume);
            }
        }
    }

    fn smallest_free(&self, claim: Unbound, host: &Host, taken: &BTreeSet<&Key>) -> Option<&'a Key> {
        let mut free = self.snapshot.storage.free_volumes(claim).into_iter();
        free.find(|(key, volume)| !taken.contains(key) && volume.is_reachable_from(&host.name, &host.labels))
            .map(|(key, _)| key)
    }

    pub fn suits(&self, host: &Host) -> bool {
        let Some(own) = &self.own else { return false };
        let is_reachable = |needs: &VolumeNeeds| {
            needs.nodes.is_none_or(|rule| rule.matches(&host.name, &host.labels))
                && needs.selected_node.is_none_or(|node| node == host.name)
        };
        own.is_empty()
            || own.iter().all(|needs| is_reachable(needs) && self.has_capacity(needs, host))
                && self.has_ready_made(own, host)
                && self.is_within_attach_limits(own, host)
    }

    fn has_capacity(&self, needs: &VolumeNeeds, host: &Host) -> bool {
        let VolumeSource::Provisioned(claim) = needs.source else { return true };
        let Some(mut capacities) = self.snapshot.storage.capacities_of(claim.class) else { return true };
        capacities.retain(|capacity| capacity.nodes.matches(&host.labels));
        capacities.iter().any(|capacity| capacity.bytes >= claim.request.bytes) || capacities.is_empty() && host.is_new
    }

    fn has_ready_made(&self, own: &[VolumeNeeds], host: &Host) -> bool {
        let mut claims: Vec<Unbound> = Vec::new();
        for needs in own {
            match self.served.get(&needs.claim).copied().flatten().map(|key| &self.snapshot.storage.volumes[key]) {
                Some(shared) if shared.is_reachable_from(&host.name, &host.labels) => {}
                Some(_) => return false,
                None => claims.extend(needs.ready_made()),
            }
        }
        claims.sort_by_key(|claim| claim.request.bytes);
        let mut taken = self.taken.clone();
        for claim in claims {
            match self.smallest_free(claim, host, &taken) {
                Some(volume) => _ = taken.insert(volume),
                None if self.will_bring_enough(claim.class, own, host) => {}
                None => return false,
            }
        }
        true
    }

    /// Whether the host has yet to publish its volumes of the class, and should have enough for one more pod.
    fn will_bring_enough(&self, class: &str, own: &[VolumeNeeds], host: &Host) -> bool {
        let storage = &self.snapshot.storage;
        let mut local = storage.volumes_of(class).filter(|volume| volume.only_node().is_some());
        let has_published = local.any(|volume| volume.is_reachable_from(&host.name, &host.labels));
        let there = host.pods.iter().flat_map(|pod| storage.used_on(pod, &host.name));
        let of_class = |needs: &VolumeNeeds| needs.ready_made().is_some_and(|claim| claim.class == class);
        let wanted: BTreeSet<Key> =
            there.chain(own.iter().cloned()).filter(of_class).map(|needs| needs.claim).collect();
        host.is_new && !has_published && wanted.len() <= self.snapshot.volumes_of_new_node(class)
    }

    /// A volume counts once, however many of the node's pods use it.
    fn is_within_attach_limits(&self, own: &[VolumeNeeds], host: &Host) -> bool {
        let there: Vec<VolumeNeeds> =
            host.pods.iter().flat_map(|pod| self.snapshot.storage.used_on(pod, &host.name)).collect();
        host.attach_limits.iter().all(|(driver, limit)| {
            let claims_in = |all: &[VolumeNeeds]| -> BTreeSet<Key> {
                all.iter().filter(|needs| needs.driver == Some(driver)).map(|needs| needs.claim.clone()).collect()
            };
            let attached = claims_in(&there);
            let more = claims_in(own).difference(&attached).count();
            more == 0 || (attached.len() + more) as i64 <= *limit
        })
    }
}
