//! The attach-detach controller: a bound volume is attached to its pod's node until shortly after the pod is gone.

use std::time::Duration;

use joiner_api::csi::EBS_DRIVER;
use joiner_model::{Key, Kind, Pod};
use serde_json::json;

use crate::events::Event;
use crate::world::World;

const DETACH_TIME: Duration = Duration::from_secs(6);

fn attachment_key(volume: &str, node: &str) -> Key {
    Key::new("", &format!("{volume}-on-{node}"))
}

impl World {
    fn bound_volumes(&self, pod: &Pod) -> Vec<String> {
        let names = self.scheduler.context.storage.volume_names(pod);
        names.filter(|name| !name.is_empty()).map(String::from).collect()
    }

    fn attach(&mut self, volume: &str, node: &str) {
        let key = attachment_key(volume, node);
        let spec = json!({"attacher": EBS_DRIVER, "nodeName": node, "source": {"persistentVolumeName": volume}});
        self.store.create(Kind::VolumeAttachment, &key, json!({"metadata": {"name": key.name()}, "spec": spec}));
    }

    /// Called as the pod is bound.
    pub fn attach_volumes(&mut self, pod: &Pod, node: &str) {
        for volume in self.bound_volumes(pod) {
            self.attach(&volume, node);
        }
    }

    /// Called once the pod is gone.
    pub fn release_volumes(&mut self, pod: &Pod) {
        let Some(node) = &pod.node else { return };
        for volume in self.bound_volumes(pod) {
            self.after(DETACH_TIME, Event::Detach { volume, node: node.to_string() });
        }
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
