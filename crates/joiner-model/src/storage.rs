//! Persistent volumes, as far as they decide where a pod can run.
//!
//! `SupportingObjects` keeps [`Storage`] up to date, and the solver asks it for each pod's [`VolumeNeeds`].

use std::collections::BTreeMap;

use crate::{Key, NodeRule, Pod, VolumeProblem};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct VolumeClaim {
    pub(crate) volume: String,
    /// The name of the StorageClass, or `None` for the default class.
    pub(crate) class: Option<String>,
    pub(crate) bound: bool,
    pub(crate) unusable: bool,
    pub(crate) single_pod: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Volume {
    pub(crate) nodes: Option<NodeRule>,
    pub(crate) driver: Option<String>,
    pub(crate) deleting: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct StorageClass {
    pub(crate) nodes: Option<NodeRule>,
    pub(crate) driver: String,
    pub(crate) waits_for_pod: bool,
    pub(crate) is_default: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attachment {
    pub node: String,
    pub volume: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Storage {
    pub(crate) claims: BTreeMap<Key, VolumeClaim>,
    pub(crate) volumes: BTreeMap<Key, Volume>,
    pub(crate) classes: BTreeMap<Key, StorageClass>,
}

/// What one volume asks of the node.
#[derive(Clone, Debug)]
pub struct VolumeNeeds<'a> {
    pub claim: Key,
    pub nodes: Option<&'a NodeRule>,
    /// The CSI driver whose attach limit it counts against.
    pub driver: Option<&'a str>,
    /// Whether it is ReadWriteOncePod.
    pub single_pod: bool,
}

impl Storage {
    /// The needs of each of the pod's volumes, or why one of them rules out every node.
    pub fn needs<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = Result<VolumeNeeds<'a>, (Key, VolumeProblem)>> {
        pod.volumes.iter().map(|name| {
            let key = Key::new(&pod.spec.namespace, name);
            self.needs_of(&key).map_err(|problem| (key, problem))
        })
    }

    /// The PersistentVolume behind each of the pod's bound claims.
    pub fn volume_names<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a str> {
        let claims = pod.volumes.iter().filter_map(|name| self.claims.get(&Key::new(&pod.spec.namespace, name)));
        claims.map(|claim| claim.volume.as_str())
    }

    fn needs_of(&self, key: &Key) -> Result<VolumeNeeds<'_>, VolumeProblem> {
        let claim = self.claims.get(key).filter(|claim| !claim.unusable).ok_or(VolumeProblem::ClaimMissing)?;
        let (nodes, driver) = if claim.volume.is_empty() {
            let class = match &claim.class {
                Some(name) => self.classes.get(&name.as_str().into()),
                None => self.classes.values().find(|class| class.is_default),
            };
            let class = class.ok_or(VolumeProblem::ClassMissing)?;
            if !class.waits_for_pod {
                return Err(VolumeProblem::NotBound);
            }
            if class.driver == "kubernetes.io/no-provisioner" {
                return Err(VolumeProblem::NoProvisioner);
            }
            (class.nodes.as_ref(), Some(class.driver.as_str()))
        } else {
            let volume = self.volumes.get(&claim.volume.as_str().into()).filter(|volume| !volume.deleting);
            let volume = volume.ok_or(VolumeProblem::VolumeMissing)?;
            if !claim.bound {
                return Err(VolumeProblem::NotBound);
            }
            (volume.nodes.as_ref(), volume.driver.as_deref())
        };
        if driver == Some(joiner_api::csi::AUTO_MODE_DRIVER) {
            return Err(VolumeProblem::AutoModeDriver);
        }
        Ok(VolumeNeeds { claim: key.clone(), nodes, driver, single_pod: claim.single_pod })
    }
}
