//! Dynamic resource allocation: claims made from templates, the slices that nodes publish, and the scheduler's
//! allocations.

use std::sync::Arc;
use std::time::Duration;

use joiner_api::Ec2NodeClass;
use joiner_model::{Allocator, ClaimRef, DeviceClaim, Devices, Grant, Host, Key, Kind, NodeRule, Object, Pod};
use serde_json::{Value, json};

use crate::events::Event;
use crate::world::World;

/// A driver publishes its devices this long after its node has joined.
const DRIVER_START: Duration = Duration::from_secs(20);

/// What the pod's claims would have on this host.
pub fn grants(devices: &Devices, pod: &Pod, host: &Host) -> Option<Vec<Grant>> {
    let mut admits = |rules: &[&NodeRule]| rules.iter().all(|rule| rule.matches(&host.name, &host.labels));
    Allocator::new(devices).allocate(pod, Some(&host.name), &|_| false, &mut admits).ok()
}

fn own_claim(pod: &Pod, index: usize) -> Key {
    Key::new(pod.key.namespace(), &format!("{}-claim-{index}", pod.key.name()))
}

impl World {
    /// The drivers are taken to be installed if the manifests have a DeviceClass and the gate for the driver is on.
    pub fn start_device_drivers(&mut self, node: &Key, instance_type: &str, class: &Ec2NodeClass) {
        let facts = self.scenario.region.types.iter().find(|facts| facts.name == instance_type);
        let Some(facts) = facts.filter(|_| self.store.all(Kind::DeviceClass).next().is_some()) else { return };
        for spec in joiner_ec2::slice_specs(facts, class, self.scenario.aws_gates) {
            self.after(DRIVER_START, Event::PublishSlice { node: node.clone(), spec });
        }
    }

    pub fn publish_slice(&mut self, node: &Key, mut spec: Value) {
        if self.store.node(node).is_none() {
            return;
        }
        let key = Key::from(format!("{node}-{}", spec["driver"].as_str().unwrap_or_default()).as_str());
        spec["nodeName"] = json!(node.name());
        spec["pool"] = json!({"name": node.name(), "resourceSliceCount": 1});
        let document = json!({"metadata": {"name": key.name()}, "spec": spec});
        if let Some(Object::Slice(slice)) = self.store.create(Kind::ResourceSlice, &key, document) {
            self.scheduler.devices.slices.insert(key, slice);
        }
    }

    pub fn remove_slices(&mut self, node: &Key) {
        for key in self.store.keys(Kind::ResourceSlice) {
            if key.name().starts_with(&format!("{node}-")) {
                self.scheduler.devices.slices.remove(&key);
                self.store.set(Kind::ResourceSlice, &key, None);
            }
        }
    }

    fn put_claim(&mut self, key: &Key, claim: Option<DeviceClaim>) {
        let claim = claim.map(Arc::new);
        match claim.clone() {
            Some(claim) => self.scheduler.devices.claims.insert(key.clone(), claim),
            None => self.scheduler.devices.claims.remove(key),
        };
        self.store.set(Kind::ResourceClaim, key, claim.map(Object::DeviceClaim));
    }

    /// The pod with a claim of its own for each template that exists.
    pub fn with_claims(&mut self, mut pod: Pod) -> Pod {
        for index in 0..pod.device_claims.len() {
            let ClaimRef::FromTemplate(name) = &pod.device_claims[index] else { continue };
            if let Some(template) = self.scheduler.devices.templates.get(&Key::new(pod.key.namespace(), name)).cloned()
            {
                let key = own_claim(&pod, index);
                self.put_claim(&key, Some(DeviceClaim::clone(&template)));
                pod.device_claims[index] = ClaimRef::Named(key.name().into());
            }
        }
        pod
    }

    pub fn allocate_devices(&mut self, pod: &Pod, node: &str) {
        let found = self.scheduler.hosts.get(node).filter(|_| !pod.device_claims.is_empty());
        for Grant { claim, allocation } in
            found.and_then(|host| grants(&self.scheduler.devices, pod, host)).unwrap_or_default()
        {
            let Some(key) = claim else { continue };
            let mut claim = DeviceClaim::clone(&self.scheduler.devices.claims[&key]);
            claim.allocation = Some(allocation);
            claim.reserved_for.push(pod.key.name().into());
            self.put_claim(&key, Some(claim));
        }
    }

    /// Called once the pod is gone.
    pub fn release_devices(&mut self, pod: &Pod) {
        for (index, reference) in pod.device_claims.iter().enumerate() {
            let ClaimRef::Named(name) = reference else { continue };
            let key = Key::new(pod.key.namespace(), name);
            let Some(mut claim) = self.scheduler.devices.claims.get(&key).map(|claim| DeviceClaim::clone(claim)) else {
                continue;
            };
            claim.reserved_for.retain(|user| user != pod.key.name());
            claim.allocation.take_if(|_| claim.reserved_for.is_empty());
            self.put_claim(&key, (key != own_claim(pod, index)).then_some(claim));
        }
    }
}
