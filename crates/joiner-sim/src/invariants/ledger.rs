//! What the checks remember: the requests that left each controller, the instances that EC2 launched, and what has
//! lately changed in the cluster. Nothing here comes from the engine's reports or memory.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use joiner_api::{Ec2NodeClass, Labels, NodeClaim, Requirement, Time};
use joiner_ec2::Overheads;
use joiner_engine::names;
use joiner_model::{CapacityType, Catalog, Host, Key, Node, Object, Pod, Resources};
use rustc_hash::FxHashMap;

use super::config::ConfigHistory;
use crate::controller::ControllerId;
use crate::delays::MAX_STALENESS;
use crate::store::Change;
use crate::world::World;

/// The longest that a request is under way.
pub const TRANSIT: Duration = Duration::from_secs(12);

/// A controller's first request to create a claim.
pub struct ClaimRequest {
    pub controller: ControllerId,
    pub pool: String,
    /// The controller must have known all that happened before this.
    pub horizon: Time,
    pub requirements: Vec<Requirement>,
    pub instance: Option<String>,
    /// When the claim's deletion began.
    pub deleted: Option<Time>,
}

/// An instance that was launched for a claim.
pub struct Launch {
    pub claim: String,
    pub pool: String,
    pub at: Time,
    pub capacity: Resources,
    pub labels: Labels,
    pub list_price: f64,
    pub is_spot: bool,
    /// A lasting fault of its zone or type will keep it from becoming a usable node.
    pub is_spoiled: bool,
    /// When it was last seen in a capacity reservation.
    pub last_reserved: Option<Time>,
}

/// An instance that counts against limits and caps: it runs, and the deletion of its claim and node has not begun.
pub struct Counted<'a> {
    pub launch: &'a Launch,
    pub node: Option<Arc<Node>>,
}

/// A time in which several controllers led at once.
struct LeaderOverlap {
    leaders: Vec<ControllerId>,
    end: Time,
}

#[derive(Default)]
pub struct Ledger {
    pub configs: ConfigHistory,
    /// The first request for each claim, by the claim's name.
    pub claim_requests: BTreeMap<String, ClaimRequest>,
    /// Each launch, by its instance's ID.
    pub launches: BTreeMap<String, Launch>,
    /// When a controller last asked to mark each node for disruption, or the node last had that taint.
    last_marked: BTreeMap<String, Time>,
    /// When each node last got that taint.
    pub marked_at: BTreeMap<String, Time>,
    overlaps: Vec<LeaderOverlap>,
    /// Instances that AWS has interrupted, or that legacy repair is to remove. No budget or protection holds for them.
    pub interrupted: BTreeSet<String>,
    pub cordoned_by_user: BTreeSet<Key>,
    /// When instances booted that will never be usable nodes.
    pub failed_boots: Vec<Time>,
    /// When each pod was bound, by its UID.
    pub bindings: FxHashMap<Box<str>, Time>,
    /// How many pods of each ProvisioningRequest have been bound.
    pub bound_consumers: BTreeMap<Key, i32>,
    /// Nodes as they were just before they lately went, shrank or got a taint.
    pub former_hosts: VecDeque<(Time, Host)>,
    pub last_eviction: Time,
    /// The evictions that a PodDisruptionBudget let through only as a pod on a bad image was Ready for a moment.
    pub late_evictions: Vec<Time>,
    /// Those of them that came while their workload still had a pod on a bad image.
    pub evictions_beside_bad_image: Vec<(Time, Pod)>,
    catalog: OnceLock<Arc<Catalog>>,
}

pub fn instance_of(claim: &NodeClaim) -> &str {
    claim.status.provider_id.rsplit('/').next().unwrap_or_default()
}

pub fn is_marked(node: &Node) -> bool {
    node.taints.contains(&names::disrupted_taint())
}

impl Ledger {
    /// What a plain class can launch, as the region describes it.
    pub fn catalog(&self, world: &World) -> &Arc<Catalog> {
        self.catalog.get_or_init(|| {
            let class = Ec2NodeClass::plain("plain").spec;
            Arc::new(joiner_ec2::catalog(&world.scenario.region, &class, None, Overheads::default()))
        })
    }

    pub fn note_claim_request(&mut self, world: &World, controller: ControllerId, claim: &NodeClaim) {
        self.claim_requests.entry(claim.metadata.name.clone()).or_insert_with(|| ClaimRequest {
            controller,
            pool: claim.pool().into(),
            horizon: world.horizon(),
            requirements: claim.spec.requirements.to_vec(),
            instance: None,
            deleted: None,
        });
    }

    pub fn note_overlap(&mut self, leaders: Vec<ControllerId>, end: Time) {
        self.overlaps.push(LeaderOverlap { leaders, end });
    }

    pub fn note_mark(&mut self, node: &str, now: Time) {
        self.last_marked.insert(node.into(), now);
    }

    pub fn note_launch(&mut self, world: &World, id: &str, claim: &NodeClaim) {
        let instance = world.aws.account().instances[id].clone();
        let capacity_type = if instance.facts.is_spot { CapacityType::Spot } else { CapacityType::OnDemand };
        let offering_key = joiner_model::OfferingKey {
            instance_type: instance.facts.instance_type,
            zone: instance.facts.zone,
            capacity_type,
            reservation: None,
        };
        let catalog = self.catalog(world);
        let Some(offering) = catalog.find(&offering_key) else { return };
        let mut labels = claim.metadata.labels.clone();
        labels.extend(catalog.labels(offering));
        let launch = Launch {
            claim: claim.metadata.name.clone(),
            pool: claim.pool().into(),
            at: world.store.now,
            capacity: catalog.instance_type(offering).capacity.clone(),
            labels,
            list_price: instance.price,
            is_spot: instance.facts.is_spot,
            is_spoiled: world.node_faults.spoil_nodes()
                && world.node_faults.hit(&offering_key.instance_type, &offering_key.zone),
            last_reserved: instance.facts.reservation.map(|_| world.store.now),
        };
        self.launches.insert(id.into(), launch);
        if let Some(request) = self.claim_requests.get_mut(&claim.metadata.name) {
            request.instance = Some(id.into());
        }
    }

    pub fn note_reservations(&mut self, world: &World) {
        for instance in world.aws.account().live().filter(|each| each.facts.reservation.is_some()) {
            if let Some(launch) = self.launches.get_mut(&instance.facts.id) {
                launch.last_reserved = Some(world.store.now);
            }
        }
    }

    /// Called before the scheduler hears of the change.
    pub fn note_change(&mut self, world: &World, change: &Change) {
        let now = world.store.now;
        match (&change.old, &change.new) {
            (Some(Object::Pod(old)), Some(Object::Pod(new))) if old.node.is_none() && new.node.is_some() => {
                self.bindings.insert(new.uid.clone(), now);
                if let Some(request) = &new.spec.provisioning_request {
                    *self.bound_consumers.entry(request.clone()).or_default() += 1;
                }
            }
            (Some(Object::Pod(old)), None) => drop(self.bindings.remove(&old.uid)),
            (Some(Object::Claim(old)), new) => {
                let is_deleted = new.as_ref().and_then(Object::metadata).is_none_or(|meta| meta.is_deleting());
                if let Some(request) = self.claim_requests.get_mut(&old.metadata.name).filter(|_| is_deleted) {
                    request.deleted.get_or_insert(now);
                }
            }
            (Some(Object::Node(old)), new) => {
                if is_marked(old) {
                    self.note_mark(&old.metadata.name, now);
                } else if matches!(new, Some(Object::Node(new)) if is_marked(new)) {
                    self.marked_at.insert(old.metadata.name.clone(), now);
                }
                let is_as_usable = matches!(new, Some(Object::Node(new))
                    if new.taints.iter().all(|taint| old.taints.contains(taint))
                        && new.cordoned == old.cordoned
                        && old.allocatable.fits_in(&new.allocatable));
                if let Some(host) = world.scheduler.hosts.get(change.key.name()).filter(|_| !is_as_usable) {
                    self.former_hosts.push_back((now, host.clone()));
                }
                while self.former_hosts.front().is_some_and(|(at, _)| *at + MAX_STALENESS < now) {
                    self.former_hosts.pop_front();
                }
            }
            _ => {}
        }
    }

    /// Whether a command has been removing the node at any time since `moment`.
    pub fn was_marked_since(&self, node: &Node, moment: Time) -> bool {
        is_marked(node) || self.has_mark_since(&node.metadata.name, moment)
    }

    pub fn has_mark_since(&self, node: &str, moment: Time) -> bool {
        self.last_marked.get(node).is_some_and(|last| moment <= *last)
    }

    /// Whether another leader requested `other`, so lately that whoever sent `request` may not have known.
    pub fn are_from_overlapping_leaders(&self, request: &ClaimRequest, other: &ClaimRequest) -> bool {
        let is_between = |LeaderOverlap { leaders, end }: &LeaderOverlap| {
            leaders.contains(&request.controller)
                && leaders.contains(&other.controller)
                && request.horizon <= *end + TRANSIT
        };
        request.controller != other.controller && self.overlaps.iter().any(is_between)
    }

    pub fn have_leaders_overlapped_since(&self, moment: Time) -> bool {
        self.overlaps.iter().any(|overlap| moment <= overlap.end + TRANSIT)
    }

    /// Whether these are two controllers that have led at the same time.
    pub fn have_overlapped(&self, one: ControllerId, other: ControllerId) -> bool {
        one != other
            && self.overlaps.iter().any(|overlap| overlap.leaders.contains(&one) && overlap.leaders.contains(&other))
    }

    pub fn counted(&self, world: &World) -> Vec<Counted<'_>> {
        let account = world.aws.account();
        let mut counted = BTreeMap::new();
        for claim in world.store.claims().filter(|claim| !claim.metadata.is_deleting()) {
            let requested =
                self.claim_requests.get(&claim.metadata.name).and_then(|request| request.instance.as_deref());
            let id = if claim.is_launched() { instance_of(claim) } else { requested.unwrap_or_default() };
            let Some((id, launch)) = self.launches.get_key_value(id) else { continue };
            let node = world.node_of_instance.get(id).and_then(|key| world.store.node(key));
            let is_live = account.instances.get(id).is_some_and(|instance| instance.stopped.is_none());
            if is_live && !node.as_ref().is_some_and(|node| node.metadata.is_deleting()) {
                counted.insert(id, Counted { launch, node });
            }
        }
        counted.into_values().collect()
    }
}
