//! The controllers of storage. A claim is made with its pod, and bound where that pod lands. Its volume is attached to
//! the pod's node until shortly after the pod is gone. A node with disks of its own publishes them as a local volume.

use std::sync::Arc;
use std::time::Duration;

use joiner_api::csi::EBS_DRIVER;
use joiner_api::{Requirement, keys};
use joiner_manifests::provisioned_volume;
use joiner_model::{Key, Kind, NO_PROVISIONER, NodeRule, Object, Pod, Storage, Volume, VolumeClaim, VolumeSource};
use serde_json::json;

use crate::events::Event;
use crate::world::World;

const DETACH_TIME: Duration = Duration::from_secs(6);
/// A provisioner's pod must start on a new node before it can publish the node's disks.
pub const PUBLISH_TIME: Duration = Duration::from_secs(30);

fn volume_name(claim: &Key) -> Key {
    Key::new("", &format!("{}-{}", claim.namespace(), claim.name()))
}

fn attachment_key(volume: &str, node: &str) -> Key {
    Key::new("", &format!("{volume}-on-{node}"))
}

impl World {
    fn storage(&self) -> &Storage {
        &self.scheduler.context.storage
    }

    fn put_volume_claim(&mut self, key: &Key, claim: VolumeClaim) {
        Arc::make_mut(&mut self.scheduler.context.storage).claims.insert(key.clone(), claim.clone());
        self.store.set(Kind::PersistentVolumeClaim, key, Some(Object::VolumeClaim(claim.into())));
    }

    fn put_volume(&mut self, key: &Key, volume: Volume) {
        Arc::make_mut(&mut self.scheduler.context.storage).volumes.insert(key.clone(), volume.clone());
        self.store.set(Kind::PersistentVolume, key, Some(Object::Volume(volume.into())));
    }

    /// Makes those of the claims that do not exist.
    pub fn make_volume_claims(&mut self, claims: Vec<(Key, VolumeClaim)>) {
        for (key, claim) in claims {
            if self.storage().claims.contains_key(&key) {
                continue;
            }
            let is_immediate = self.storage().class_of(&claim.request).is_some_and(|(_, class)| !class.waits_for_pod);
            let volume = provisioned_volume(self.storage(), &claim).filter(|_| is_immediate);
            self.put_volume_claim(&key, claim);
            if let Some(volume) = volume {
                self.bind_claim(&key, &volume_name(&key), volume);
            }
        }
    }

    fn bind_claim(&mut self, key: &Key, name: &Key, volume: Volume) {
        let claim = VolumeClaim { volume: name.to_string(), is_bound: true, ..self.storage().claims[key].clone() };
        self.put_volume(name, Volume { claim: Some(key.clone()), ..volume });
        self.put_volume_claim(key, claim);
    }

    /// The volume that an unbound claim of the pod gets on this node. An EBS volume stays in the node's zone.
    fn next_binding(&self, pod: &Pod, node: &str) -> Option<(Key, Key, Volume)> {
        let host = self.scheduler.hosts.get(node)?;
        self.storage().needs(pod).flatten().find_map(|needs| match needs.source {
            VolumeSource::Bound(_) => None,
            VolumeSource::ReadyMade(claim) => {
                let mut free = self.storage().free_volumes(claim).into_iter();
                let (name, volume) = free.find(|(_, volume)| volume.is_reachable_from(node, &host.labels))?;
                Some((needs.claim, name.clone(), volume.clone()))
            }
            VolumeSource::Provisioned(_) => {
                let mut volume = provisioned_volume(self.storage(), &self.storage().claims[&needs.claim])?;
                if let Some(zone) = host.labels.get(keys::ZONE).filter(|_| needs.driver == Some(EBS_DRIVER)) {
                    volume.nodes = Some(NodeRule::of(&Requirement::equals(keys::ZONE, zone)));
                }
                Some((needs.claim.clone(), volume_name(&needs.claim), volume))
            }
        })
    }

    /// Publishes the node's disks as one volume for each class that has no provisioner.
    pub fn publish_disks(&mut self, node: &Key, bytes: i64) {
        let classes = self.storage().classes.iter().filter(|(_, class)| class.driver == NO_PROVISIONER);
        let local = classes.map(|(key, _)| key.name()).filter(|class| self.storage().comes_with_nodes(class));
        for class in local.map(String::from).collect::<Vec<_>>() {
            let volume = Volume {
                nodes: Some(NodeRule::of(&Requirement::equals(keys::HOSTNAME, node.name()))),
                class,
                bytes,
                access_modes: vec!["ReadWriteOnce".into(), "ReadWriteOncePod".into()],
                ..Volume::default()
            };
            self.put_volume(&Key::new("", &format!("{}-{node}", volume.class)), volume);
        }
    }

    pub fn has_local_classes(&self) -> bool {
        self.storage().classes.values().any(|class| class.driver == NO_PROVISIONER)
    }

    /// A ready-made volume is wiped and offered again, and any other is deleted.
    fn delete_ephemeral_claims(&mut self, pod: &Pod) {
        for volume in &pod.ephemeral_volumes {
            let key = Key::new(&pod.spec.namespace, &pod.claim_name(volume));
            let storage = Arc::make_mut(&mut self.scheduler.context.storage);
            let Some(claim) = storage.claims.remove(&key) else { continue };
            let name = Key::from(claim.volume.as_str());
            let volume = storage.volumes.remove(&name);
            self.store.set(Kind::PersistentVolumeClaim, &key, None);
            match volume {
                Some(volume) if name != volume_name(&key) => self.put_volume(&name, Volume { claim: None, ..volume }),
                Some(_) => self.store.set(Kind::PersistentVolume, &name, None),
                None => {}
            }
        }
    }

    fn bound_volumes(&self, pod: &Pod) -> Vec<String> {
        let names = self.storage().volume_names(pod);
        names.filter(|name| !name.is_empty()).map(String::from).collect()
    }

    fn attach(&mut self, volume: &str, node: &str) {
        let key = attachment_key(volume, node);
        let spec = json!({"attacher": EBS_DRIVER, "nodeName": node, "source": {"persistentVolumeName": volume}});
        self.store.create(Kind::VolumeAttachment, &key, json!({"metadata": {"name": key.name()}, "spec": spec}));
    }

    /// Called as the pod is bound.
    pub fn attach_volumes(&mut self, pod: &Pod, node: &str) {
        while let Some((claim, name, volume)) = self.next_binding(pod, node) {
            self.bind_claim(&claim, &name, volume);
        }
        for volume in self.bound_volumes(pod) {
            self.attach(&volume, node);
        }
    }

    /// Called once the pod is gone.
    pub fn release_volumes(&mut self, pod: &Pod) {
        if let Some(node) = &pod.node {
            for volume in self.bound_volumes(pod) {
                self.after(DETACH_TIME, Event::Detach { volume, node: node.to_string() });
            }
        }
        self.delete_ephemeral_claims(pod);
    }

    pub fn detach(&mut self, volume: &str, node: &str) {
        let mut pods = self.scheduler.hosts.get(node).into_iter().flat_map(|host| &host.pods);
        let is_used_again = pods.any(|pod| self.bound_volumes(pod).iter().any(|used| used == volume));
        let key = attachment_key(volume, node);
        if !is_used_again && self.store.get(Kind::VolumeAttachment, &key).is_some() {
            self.store.set(Kind::VolumeAttachment, &key, None);
        }
    }

    /// No pod uses the volume, so nothing will detach it.
    pub fn leave_stale_attachments(&mut self) {
        for node in self.store.keys(Kind::Node) {
            self.attach("stale", node.name());
        }
    }
}
