//! Turns the pods' volumes into what the search knows: rules on nodes, and amounts that a node has room for.
//!
//! - A bound volume, a class's topology and published capacity are rules.
//! - A volume takes one of its driver's attachments. One that several pods use takes it only once on each node, which
//!   `layout` keeps track of.
//! - A claim on a class of local disks takes one of the node's free volumes. A new node is expected to bring some.
//! - Any other ready-made volume is chosen here, and then counts as bound.

use joiner_api::{Operator, Requirement, keys};
use joiner_model::{
    Host, Key, NODE_NAME, NodeRule, Pod, Snapshot, StorageCapacity, Unbound, Volume, VolumeNeeds, VolumeProblem,
    VolumeSource,
};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::counters::Interner;
use crate::disks::ServingHosts;
use crate::pool_variants::NEW_NODE;

/// What a pod's volumes ask of a node. Node rules are given by their interned IDs.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Volumes<'a> {
    pub rules: Vec<usize>,
    /// The driver of each volume that no other pod uses.
    pub drivers: Vec<&'a str>,
    /// The ID and the driver of each volume that other pods use too.
    pub shared: Vec<(usize, &'a str)>,
    /// The claims that wait for a local volume.
    pub local_claims: Vec<Unbound<'a>>,
    /// The nodes that have disks for the pod's claims. It binds a pending pod only if such a node can be launched.
    pub disk_rule: Option<usize>,
}

/// Whether every volume that `claim` could get would also suit `other`, so that it leaves one fewer for such claims.
pub fn takes_from(claim: Unbound, other: Unbound) -> bool {
    let (own, theirs) = (claim.request, other.request);
    claim.class == other.class
        && own.bytes >= theirs.bytes
        && (own.is_block, &own.access_modes, &own.selector) == (theirs.is_block, &theirs.access_modes, &theirs.selector)
}

pub struct VolumeCompiler<'a> {
    snapshot: &'a Snapshot,
    /// How many pods use each claim, whether they have a host or not.
    users: FxHashMap<Key, usize>,
    shared: Interner<Key>,
    /// The ReadWriteOncePod claims that have their pod.
    exclusive: FxHashSet<Key>,
    /// The free volumes that suit each kind of claim, smallest first.
    free: FxHashMap<Unbound<'a>, Vec<(&'a Key, &'a Volume)>>,
    /// The free volume that each claim has been given.
    chosen: FxHashMap<Key, &'a Volume>,
    taken: FxHashSet<&'a Key>,
    capacity_rules: FxHashMap<Unbound<'a>, Option<usize>>,
    /// The host of the first pod that waits for each ready-made volume.
    promised: FxHashMap<Key, &'a Host>,
    serving: FxHashMap<&'a str, ServingHosts<'a>>,
    /// The rule for so many bytes of a class.
    disk_rules: FxHashMap<(&'a str, i64), Option<usize>>,
}

impl<'a> VolumeCompiler<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        let mut compiler = Self {
            snapshot,
            users: FxHashMap::default(),
            shared: Interner::default(),
            exclusive: FxHashSet::default(),
            free: FxHashMap::default(),
            chosen: FxHashMap::default(),
            taken: FxHashSet::default(),
            capacity_rules: FxHashMap::default(),
            promised: FxHashMap::default(),
            serving: FxHashMap::default(),
            disk_rules: FxHashMap::default(),
        };
        for needs in snapshot.pods.iter().flat_map(|pod| snapshot.storage.needs(pod)).flatten() {
            *compiler.users.entry(needs.claim).or_default() += 1;
        }
        if compiler.users.is_empty() {
            return compiler;
        }
        for host in &snapshot.hosts {
            for needs in used_on(snapshot, host) {
                compiler.count_resident(needs, host);
            }
        }
        compiler
    }

    fn count_resident(&mut self, needs: VolumeNeeds<'a>, host: &'a Host) {
        if let Some(users) = self.users.get_mut(&needs.claim) {
            *users += 1;
        }
        if let Some(claim) = needs.ready_made() {
            self.choose(&needs.claim, claim, |volume| volume.is_reachable_from(&host.name, &host.labels));
            self.promised.entry(needs.claim.clone()).or_insert(host);
        }
        if needs.single_pod {
            self.exclusive.insert(needs.claim);
        }
    }

    /// Gives the claim the smallest free volume that passes the test, unless it has one.
    fn choose(&mut self, key: &Key, claim: Unbound<'a>, test: impl Fn(&Volume) -> bool) -> Option<&'a Volume> {
        let free = self.free.entry(claim).or_insert_with(|| self.snapshot.storage.free_volumes(claim));
        if !self.chosen.contains_key(key) {
            let (name, volume) = free.iter().find(|(name, volume)| !self.taken.contains(name) && test(volume))?;
            self.taken.insert(name);
            self.chosen.insert(key.clone(), volume);
        }
        self.chosen.get(key).copied()
    }

    /// Pods must come in the order in which they are to be served.
    pub fn compile(
        &mut self,
        pod: &'a Pod,
        rules: &mut Interner<NodeRule>,
    ) -> Result<Volumes<'a>, (Key, VolumeProblem)> {
        let mut found = Volumes::default();
        let mut on_disks: Vec<Unbound> = Vec::new();
        let mut last_remote: Option<&Volume> = None;
        for needs in self.snapshot.storage.needs(pod) {
            let needs = needs?;
            if needs.single_pod && !self.exclusive.insert(needs.claim.clone()) {
                return Err((needs.claim, VolumeProblem::InUse));
            }
            found.rules.extend(needs.nodes.map(|rule| rules.id(rule.clone())));
            found.rules.extend(needs.selected_node.map(|node| rules.id(NodeRule::only(node))));
            match needs.source {
                VolumeSource::Bound(_) => {}
                VolumeSource::Provisioned(claim) => {
                    found.rules.extend(self.capacity_rule(claim, rules));
                    if self.serving_hosts(claim.class).have_disks == Some(true) {
                        on_disks.push(claim);
                    }
                }
                VolumeSource::ReadyMade(claim) => {
                    if let Some(volume) = self.choose_remote(pod, &needs.claim, claim, last_remote) {
                        found.rules.extend(volume.nodes.as_ref().map(|rule| rules.id(rule.clone())));
                        last_remote = Some(volume);
                    } else if !self.snapshot.storage.comes_with_nodes(claim.class) {
                        return Err((needs.claim, VolumeProblem::NoProvisioner));
                    } else {
                        if self.users[&needs.claim] > 1 {
                            found.rules.push(rules.id(self.shared_local_rule(&needs.claim, claim)));
                        } else {
                            found.local_claims.push(claim);
                        }
                        if self.serving_hosts(claim.class).have_disks != Some(false) {
                            on_disks.push(claim);
                        }
                    }
                }
            }
            match needs.driver {
                Some(driver) if self.users[&needs.claim] > 1 => {
                    found.shared.push((self.shared.id(needs.claim), driver))
                }
                driver => found.drivers.extend(driver),
            }
        }
        found.disk_rule = self.disk_rule(&on_disks, rules);
        Ok(found)
    }

    /// Chooses a volume that is not local, and if possible one in reach of a node that the pod may use. It is best
    /// beside the pod's `last` volume, or else away from those of the pods that it is kept apart from.
    fn choose_remote(
        &mut self,
        pod: &Pod,
        key: &Key,
        claim: Unbound<'a>,
        last: Option<&'a Volume>,
    ) -> Option<&'a Volume> {
        let snapshot = self.snapshot;
        let is_remote = |volume: &Volume| volume.only_node().is_none();
        let is_usable = |volume: &Volume| is_remote(volume) && is_in_reach(snapshot, pod, volume);
        let is_kept_apart = !pod.spec.spreads.is_empty() || !pod.spec.anti_affinity.is_empty();
        let best = match last {
            None if is_kept_apart => self.in_emptiest_topology(claim, is_usable),
            _ => last,
        };
        best.and_then(|best| self.choose(key, claim, |volume| volume.nodes == best.nodes))
            .or_else(|| self.choose(key, claim, is_usable))
            .or_else(|| self.choose(key, claim, is_remote))
    }

    /// Of the free volumes that pass the test, one whose topology has the fewest volumes of the class in use.
    fn in_emptiest_topology(&self, claim: Unbound, test: impl Fn(&Volume) -> bool) -> Option<&'a Volume> {
        let of_class = self.snapshot.storage.volumes.iter().filter(|(_, volume)| volume.class == claim.class);
        let mut in_use: FxHashMap<&Option<NodeRule>, usize> = FxHashMap::default();
        let mut free = Vec::new();
        for (name, volume) in of_class {
            if volume.claim.is_some() || self.taken.contains(name) {
                *in_use.entry(&volume.nodes).or_default() += 1;
            } else if volume.is_free_for(claim) && test(volume) {
                free.push(volume);
            }
        }
        free.into_iter().min_by_key(|volume| in_use.get(&volume.nodes))
    }

    /// The nodes for a local claim that several pods use. They need only one volume between them.
    fn shared_local_rule(&self, key: &Key, claim: Unbound) -> NodeRule {
        if let Some(host) = self.promised.get(key) {
            return NodeRule::only(&host.name);
        }
        let with_room = self.snapshot.hosts.iter().find(|host| self.local_room(host, claim, 1) > 0);
        let names = with_room.map(|host| host.name.as_str()).into_iter().chain([NEW_NODE]);
        NodeRule::of(&Requirement::new(NODE_NAME, Operator::In, names))
    }

    /// The nodes that have capacity for the claim, or that may have once they publish theirs.
    fn capacity_rule(&mut self, claim: Unbound<'a>, rules: &mut Interner<NodeRule>) -> Option<usize> {
        let snapshot = self.snapshot;
        *self.capacity_rules.entry(claim).or_insert_with(|| {
            let capacities = snapshot.storage.capacities_of(claim.class)?;
            let enough = capacities.iter().filter(|capacity| capacity.bytes >= claim.request.bytes);
            let mut terms: Vec<Vec<Requirement>> = enough.filter_map(|capacity| capacity.nodes.0.clone()).collect();
            let is_unknown = |host: &&Host| !capacities.iter().any(|capacity| capacity.nodes.matches(&host.labels));
            let starting = snapshot.hosts.iter().filter(|host| host.is_new).filter(is_unknown);
            terms.push(vec![Requirement::new(NODE_NAME, Operator::In, starting.map(|host| &host.name))]);
            terms.extend(new_nodes_outside(&capacities));
            Some(rules.id(NodeRule { terms }))
        })
    }

    fn serving_hosts(&mut self, class: &'a str) -> &ServingHosts<'a> {
        self.serving.entry(class).or_insert_with(|| ServingHosts::of(self.snapshot, class))
    }

    /// The nodes whose instance has disks of the claims' size, and the hosts that serve their class in any case.
    fn disk_rule(&mut self, claims: &[Unbound<'a>], rules: &mut Interner<NodeRule>) -> Option<usize> {
        let class = claims.first()?.class;
        let bytes = claims.iter().map(|claim| claim.request.bytes).fold(0, i64::saturating_add);
        *self
            .disk_rules
            .entry((class, bytes))
            .or_insert_with(|| Some(rules.id(self.serving[class].or_with_disks(self.snapshot, bytes)?)))
    }

    fn free_on(&self, host: &Host, claim: Unbound) -> usize {
        let free = self.free.get(&claim).into_iter().flatten();
        free.filter(|(name, volume)| !self.taken.contains(name) && is_on(volume, host)).count()
    }

    /// How many more claims like this one the host can serve. A new one gets `expected` volumes.
    pub fn local_room(&self, host: &Host, claim: Unbound, expected: usize) -> i64 {
        let storage = &self.snapshot.storage;
        if host.is_new && !storage.volumes_of(claim.class).any(|volume| is_on(volume, host)) {
            let of_class = |needs: &VolumeNeeds| needs.ready_made().is_some_and(|other| other.class == claim.class);
            let promised: FxHashSet<Key> =
                used_on(self.snapshot, host).filter(of_class).map(|needs| needs.claim).collect();
            return expected as i64 - promised.len() as i64;
        }
        // Consolidation puts the pods that might move back on their hosts, where they have their volumes already.
        let own_pods = self.snapshot.pods.iter().filter(|pod| pod.node.as_deref() == Some(&host.name));
        let own = own_pods.flat_map(|pod| storage.needs(pod)).flatten().filter_map(|needs| needs.ready_made());
        (self.free_on(host, claim) + own.filter(|other| takes_from(*other, claim)).count()) as i64
    }

    /// How many of the driver's volumes are attached to the host.
    pub fn attached(&self, host: &Host, driver: &str) -> i64 {
        let of_driver = used_on(self.snapshot, host).filter(|needs| needs.driver == Some(driver));
        of_driver.map(|needs| needs.claim).collect::<FxHashSet<Key>>().len() as i64
    }

    /// The IDs of the shared volumes that are attached to the host.
    pub fn shared_on(&self, host: &Host) -> Vec<usize> {
        if self.shared.values.is_empty() {
            return Vec::new();
        }
        used_on(self.snapshot, host).filter_map(|needs| self.shared.find(&needs.claim)).collect()
    }
}

fn used_on<'a>(snapshot: &'a Snapshot, host: &'a Host) -> impl Iterator<Item = VolumeNeeds<'a>> {
    host.pods.iter().flat_map(|pod| snapshot.storage.used_on(pod, &host.name))
}

fn is_on(volume: &Volume, host: &Host) -> bool {
    volume.only_node().is_some() && volume.is_reachable_from(&host.name, &host.labels)
}

/// Whether some host or offering suits both the pod and the volume, as far as labels go.
fn is_in_reach(snapshot: &Snapshot, pod: &Pod, volume: &Volume) -> bool {
    let Some(rule) = &volume.nodes else { return true };
    let can_launch = |own: &[Requirement], theirs: &[Requirement]| {
        snapshot.pools.iter().any(|pool| !pool.catalog.meeting(own.iter().chain(theirs)).is_disjoint(&pool.available))
    };
    pod.spec.nodes.terms.iter().any(|own| rule.terms.iter().any(|theirs| can_launch(own, theirs)))
        || snapshot.hosts.iter().any(|host| host.admits(pod) && rule.matches(&host.name, &host.labels))
}

/// The term for new nodes that none of these capacities covers, or `None` if one of them covers every node.
fn new_nodes_outside(capacities: &[&StorageCapacity]) -> Option<Vec<Requirement>> {
    let mut term = vec![Requirement::equals(NODE_NAME, NEW_NODE)];
    let shared = capacities.iter().filter(|capacity| !capacity.is_per_node());
    for tests in shared.filter_map(|capacity| capacity.nodes.0.as_ref()) {
        let narrowest = tests.iter().find(|test| test.key == keys::ZONE).or(tests.first())?;
        term.push(Requirement::new(&narrowest.key, Operator::NotIn, &narrowest.values));
    }
    Some(term)
}
