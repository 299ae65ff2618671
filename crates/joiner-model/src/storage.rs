//! Persistent volumes, as far as they decide where a pod can run.
//!
//! `SupportingObjects` keeps [`Storage`] up to date. The solver and `joiner-check` ask it for each pod's
//! [`VolumeNeeds`], and apply them as kube-scheduler's VolumeBinding and NodeVolumeLimits plugins do.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use joiner_api::{Labels, Operator, Requirement, Time};

use crate::{Key, NODE_NAME, NodeRule, Pod, Selector, VolumeProblem};

/// The provisioner of a StorageClass whose volumes are made by someone else.
pub const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";

/// What a claim asks of its volume.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct VolumeRequest {
    /// The name of the StorageClass, or `None` for the default class.
    pub class: Option<String>,
    pub bytes: i64,
    pub access_modes: Vec<String>,
    pub is_block: bool,
    pub selector: Option<Selector>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct VolumeClaim {
    pub request: VolumeRequest,
    /// The name of the PersistentVolume, which is empty until one is chosen.
    pub volume: String,
    pub is_bound: bool,
    /// Whether the claim is lost or being deleted.
    pub is_unusable: bool,
    /// The node that the scheduler has chosen, while a volume is being provisioned for it.
    pub selected_node: Option<String>,
}

/// A generic ephemeral volume. Its claim is made for one pod, and deleted with it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct EphemeralVolume {
    pub name: String,
    /// The claim as it is made.
    pub template: VolumeClaim,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Volume {
    pub nodes: Option<NodeRule>,
    pub driver: Option<String>,
    pub class: String,
    pub bytes: i64,
    pub access_modes: Vec<String>,
    pub is_block: bool,
    pub labels: Labels,
    /// The claim that has the volume, had it, or has it reserved.
    pub claim: Option<Key>,
    pub is_deleting: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct StorageClass {
    pub nodes: Option<NodeRule>,
    pub driver: String,
    pub waits_for_pod: bool,
    pub is_default: bool,
    pub created: Time,
}

/// A CSIStorageCapacity: the largest volume of a class that can be made for some nodes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StorageCapacity {
    pub class: String,
    pub nodes: Selector,
    pub bytes: i64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attachment {
    pub node: String,
    pub volume: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Storage {
    pub claims: BTreeMap<Key, VolumeClaim>,
    pub volumes: BTreeMap<Key, Volume>,
    pub classes: BTreeMap<Key, StorageClass>,
    pub capacities: BTreeMap<Key, StorageCapacity>,
    /// For each CSIDriver, whether it publishes its capacity.
    pub drivers: BTreeMap<Key, bool>,
}

/// A claim that gets its volume once its pod has a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Unbound<'a> {
    pub class: &'a str,
    pub request: &'a VolumeRequest,
}

/// Where a claim's volume comes from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum VolumeSource<'a> {
    Bound(&'a Volume),
    /// The class's provisioner makes one.
    Provisioned(Unbound<'a>),
    /// The class has no provisioner, so a free volume must be there already.
    ReadyMade(Unbound<'a>),
}

/// What one volume asks of the node.
#[derive(Clone, Debug)]
pub struct VolumeNeeds<'a> {
    pub claim: Key,
    pub source: VolumeSource<'a>,
    /// The node affinity of a bound volume, or the topology in which a class may provision one.
    pub nodes: Option<&'a NodeRule>,
    pub selected_node: Option<&'a str>,
    /// The CSI driver whose attach limit it counts against.
    pub driver: Option<&'a str>,
    /// Whether it is ReadWriteOncePod.
    pub single_pod: bool,
}

/// Whether a topology key has a value of its own on each node. Drivers of local storage each have such a key.
pub fn is_per_node_key(key: &str) -> bool {
    let name = key.rsplit('/').next().unwrap_or(key).to_lowercase();
    key == NODE_NAME || ["hostname", "host", "node", "nodename", "nodeid"].contains(&name.as_str())
}

impl Volume {
    /// The one node that can reach the volume, if it is local, by the name that its affinity uses.
    pub fn only_node(&self) -> Option<&str> {
        let names_one =
            |test: &&Requirement| test.operator == Operator::In && test.values.len() == 1 && is_per_node_key(&test.key);
        match &self.nodes.as_ref()?.terms[..] {
            [term] => Some(&term.iter().find(names_one)?.values[0]),
            _ => None,
        }
    }

    pub fn is_reachable_from(&self, node_name: &str, labels: &Labels) -> bool {
        self.nodes.as_ref().is_none_or(|rule| rule.matches(node_name, labels))
    }

    /// Whether the claim could be bound to this volume, wherever its pod runs.
    pub fn is_free_for(&self, claim: Unbound) -> bool {
        let request = claim.request;
        self.claim.is_none()
            && !self.is_deleting
            && self.class == claim.class
            && self.bytes >= request.bytes
            && self.is_block == request.is_block
            && request.access_modes.iter().all(|mode| self.access_modes.contains(mode))
            && request.selector.as_ref().is_none_or(|selector| selector.matches(&self.labels))
    }
}

impl StorageCapacity {
    pub fn is_per_node(&self) -> bool {
        self.nodes.0.iter().flatten().any(|test| is_per_node_key(&test.key))
    }
}

impl Storage {
    /// What each of the pod's volumes needs of another node than its own, or why one of them rules out every node.
    pub fn needs<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = Result<VolumeNeeds<'a>, (Key, VolumeProblem)>> {
        self.needs_of_pod(pod, pod.node.is_some())
    }

    /// The volumes of a pod that is bound to this node, or promised to it.
    pub fn used_on<'a>(&'a self, pod: &'a Pod, node_name: &str) -> impl Iterator<Item = VolumeNeeds<'a>> + use<'a> {
        self.needs_of_pod(pod, pod.node.as_deref().is_some_and(|own| own != node_name)).flatten()
    }

    /// A pod that `is_moving` comes back as a successor, which gets new claims for its ephemeral volumes.
    fn needs_of_pod<'a>(
        &'a self,
        pod: &'a Pod,
        is_moving: bool,
    ) -> impl Iterator<Item = Result<VolumeNeeds<'a>, (Key, VolumeProblem)>> {
        pod.volumes.iter().map(move |name| {
            let key = Key::new(&pod.spec.namespace, name);
            let mut ephemeral = pod.ephemeral_volumes.iter().filter(|_| is_moving);
            let fresh = ephemeral.find(|volume| pod.claim_name(volume) == *name).map(|volume| &volume.template);
            self.needs_of(&key, fresh.or(self.claims.get(&key)), fresh.is_some()).map_err(|problem| (key, problem))
        })
    }

    /// The PersistentVolume behind each of the pod's bound claims.
    pub fn volume_names<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a str> {
        let claims = pod.volumes.iter().filter_map(|name| self.claims.get(&Key::new(&pod.spec.namespace, name)));
        claims.map(|claim| claim.volume.as_str())
    }

    /// A claim that ties the pod, and any successor, to the disk of one node.
    pub fn local_claim(&self, pod: &Pod) -> Option<Key> {
        let is_local =
            |needs: &VolumeNeeds| matches!(needs.source, VolumeSource::Bound(volume) if volume.only_node().is_some());
        self.needs(pod).flatten().find(is_local).map(|needs| needs.claim)
    }

    /// The class of a request, with its name. Of several default classes, Kubernetes takes the newest.
    pub fn class_of(&self, request: &VolumeRequest) -> Option<(&str, &StorageClass)> {
        let (key, class) = match &request.class {
            Some(name) => self.classes.get_key_value(name.as_str())?,
            None => {
                let defaults = self.classes.iter().filter(|(_, class)| class.is_default);
                defaults.min_by_key(|(_, class)| Reverse(class.created))?
            }
        };
        Some((key.name(), class))
    }

    /// The volumes that the claim could be bound to, smallest first, which is the order in which Kubernetes picks.
    pub fn free_volumes(&self, claim: Unbound) -> Vec<(&Key, &Volume)> {
        let mut free: Vec<_> = self.volumes.iter().filter(|(_, volume)| volume.is_free_for(claim)).collect();
        free.sort_by_key(|(_, volume)| volume.bytes);
        free
    }

    pub fn volumes_of<'a>(&'a self, class: &'a str) -> impl Iterator<Item = &'a Volume> {
        self.volumes.values().filter(move |volume| volume.class == class)
    }

    /// Whether new nodes are expected to bring volumes of a class without a provisioner. They are, unless the class's
    /// volumes show that it is not for local disks.
    pub fn comes_with_nodes(&self, class: &str) -> bool {
        self.volumes_of(class).next().is_none() || self.volumes_of(class).any(|volume| volume.only_node().is_some())
    }

    /// The fewest local volumes of the class that any node with some has.
    pub fn fewest_on_a_node(&self, class: &str) -> Option<usize> {
        let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
        for node in self.volumes_of(class).filter_map(Volume::only_node) {
            *counts.entry(node).or_default() += 1;
        }
        counts.into_values().min()
    }

    /// What has been published of the class's capacity, or `None` if its driver publishes nothing.
    pub fn capacities_of(&self, class: &str) -> Option<Vec<&StorageCapacity>> {
        let driver = &self.classes.get(class)?.driver;
        let is_published = self.drivers.get(driver.as_str()) == Some(&true);
        is_published.then(|| self.capacities.values().filter(|capacity| capacity.class == class).collect())
    }

    /// A claim that `is_future` will be made for a pod's successor, so it is no fault that it has no volume yet.
    fn needs_of<'a>(
        &'a self,
        key: &Key,
        claim: Option<&'a VolumeClaim>,
        is_future: bool,
    ) -> Result<VolumeNeeds<'a>, VolumeProblem> {
        let claim = claim.filter(|claim| !claim.is_unusable).ok_or(VolumeProblem::ClaimMissing)?;
        let (source, nodes, driver) = if claim.volume.is_empty() {
            let (name, class) = self.class_of(&claim.request).ok_or(VolumeProblem::ClassMissing)?;
            let unbound = Unbound { class: name, request: &claim.request };
            let will_be_provisioned = is_future && class.driver != NO_PROVISIONER;
            if !class.waits_for_pod && !will_be_provisioned {
                return Err(VolumeProblem::NotBound);
            } else if class.driver == NO_PROVISIONER {
                (VolumeSource::ReadyMade(unbound), None, None)
            } else {
                (VolumeSource::Provisioned(unbound), class.nodes.as_ref(), Some(class.driver.as_str()))
            }
        } else {
            let volume = self.volumes.get(claim.volume.as_str()).filter(|volume| !volume.is_deleting);
            let volume = volume.ok_or(VolumeProblem::VolumeMissing)?;
            if !claim.is_bound {
                return Err(VolumeProblem::NotBound);
            }
            (VolumeSource::Bound(volume), volume.nodes.as_ref(), volume.driver.as_deref())
        };
        if driver == Some(joiner_api::csi::AUTO_MODE_DRIVER) {
            return Err(VolumeProblem::AutoModeDriver);
        }
        Ok(VolumeNeeds {
            claim: key.clone(),
            source,
            nodes,
            selected_node: claim.selected_node.as_deref().filter(|_| claim.volume.is_empty()),
            driver,
            single_pod: claim.request.access_modes.iter().any(|mode| mode == "ReadWriteOncePod"),
        })
    }
}

impl<'a> VolumeNeeds<'a> {
    pub fn ready_made(&self) -> Option<Unbound<'a>> {
        match self.source {
            VolumeSource::ReadyMade(claim) => Some(claim),
            _ => None,
        }
    }
}
