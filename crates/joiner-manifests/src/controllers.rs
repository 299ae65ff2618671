//! Does what Kubernetes' own controllers do as soon as manifests are applied: it makes and binds claims, and counts the
//! pods of PodDisruptionBudgets. Objects that have a status are left as they are.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_api::csi::EBS_DRIVER;
use joiner_model::{
    Key, Kind, NO_PROVISIONER, Object, Phase, Pod, Storage, StorageClass, Unbound, Volume, VolumeClaim, VolumeRequest,
};
use serde_json::Value;

use crate::Manifests;

/// The volume that a class's provisioner would make for a claim, before it is known where.
pub fn provisioned_volume(storage: &Storage, claim: &VolumeClaim) -> Option<Volume> {
    let (name, class) = storage.class_of(&claim.request).filter(|(_, class)| class.driver != NO_PROVISIONER)?;
    Some(Volume {
        nodes: class.nodes.clone(),
        driver: Some(class.driver.clone()),
        class: name.into(),
        bytes: claim.request.bytes,
        access_modes: claim.request.access_modes.clone(),
        is_block: claim.request.is_block,
        ..Volume::default()
    })
}

impl Manifests {
    /// `new_claims` are those that no cluster has seen yet.
    pub(crate) fn run_controllers(&mut self, mut new_claims: Vec<Key>) {
        let pods = self.reconciled_pods();
        new_claims.extend(self.make_claims(&pods));
        let mut storage = Storage::clone(&self.supporting.storage);
        bind_claims(&mut storage, &new_claims);
        self.set_storage(storage);
        self.count_budgets(&pods);
    }

    /// Makes the claims of StatefulSets and of ephemeral volumes, and returns their keys.
    fn make_claims(&mut self, pods: &[Arc<Pod>]) -> Vec<Key> {
        let mut wanted: Vec<(Key, VolumeClaim)> = Vec::new();
        for workload in self.workloads.iter().filter(|workload| workload.makes_claims()) {
            wanted.extend((0..workload.replicas).flat_map(|ordinal| workload.claims_of(&workload.pod(ordinal))));
        }
        // A stored pod that has no claim yet may be held up by a quota.
        for pod in pods.iter().filter(|pod| pod.created == Default::default()) {
            let key = |volume| Key::new(&pod.spec.namespace, &pod.claim_name(volume));
            wanted.extend(pod.ephemeral_volumes.iter().map(|volume| (key(volume), volume.template.clone())));
        }
        let storage = Arc::make_mut(&mut self.supporting.storage);
        let mut made = Vec::new();
        for (key, claim) in wanted {
            assume_class(storage, &claim.request);
            if !storage.claims.contains_key(&key) {
                storage.claims.insert(key.clone(), claim);
                made.push(key);
            }
        }
        made
    }

    fn set_storage(&mut self, storage: Storage) {
        let is_replaced =
            |kind: &Kind| matches!(kind, Kind::PersistentVolumeClaim | Kind::PersistentVolume | Kind::StorageClass);
        self.others.retain(|(kind, ..)| !is_replaced(kind));
        for (key, class) in &storage.classes {
            self.others.push((Kind::StorageClass, key.clone(), Object::StorageClass(class.clone()), Value::Null));
        }
        for (key, volume) in &storage.volumes {
            self.others.push((Kind::PersistentVolume, key.clone(), Object::Volume(volume.clone().into()), Value::Null));
        }
        for (key, claim) in &storage.claims {
            let object = Object::VolumeClaim(claim.clone().into());
            self.others.push((Kind::PersistentVolumeClaim, key.clone(), object, Value::Null));
        }
        self.supporting.storage = storage.into();
    }

    fn count_budgets(&mut self, pods: &[Arc<Pod>]) {
        for (_, key, object, manifest) in &mut self.others {
            let Object::Budget(budget) = object else { continue };
            if manifest["status"].get("disruptionsAllowed").is_some() {
                continue;
            }
            let covered = || {
                pods.iter().filter(|pod| pod.spec.namespace == key.namespace() && budget.selector.matches(&pod.labels))
            };
            let healthy = covered().filter(|pod| pod.phase == Phase::Running && !pod.unready && pod.is_active());
            budget.counts = budget.count(covered().count() as i32, healthy.count() as i32);
            budget.is_stale = false;
            self.supporting.insert(key.clone(), object.clone());
        }
    }
}

/// A StorageClass that the manifests do not include is taken to be EBS, bound where its first pod lands.
fn assume_class(storage: &mut Storage, request: &VolumeRequest) {
    let name = match request.class.as_deref() {
        Some("") => return,
        Some(name) => name,
        None if storage.classes.is_empty() => "default",
        None => return,
    };
    let is_default = request.class.is_none();
    let assumed = StorageClass { driver: EBS_DRIVER.into(), waits_for_pod: true, is_default, ..Default::default() };
    storage.classes.entry(name.into()).or_insert(assumed);
}

fn bind_claims(storage: &mut Storage, new_claims: &[Key]) {
    for (key, claim) in &storage.claims {
        if let Some(volume) = storage.volumes.get_mut(claim.volume.as_str()) {
            volume.claim.get_or_insert(key.clone());
        }
    }
    let has_no_classes = storage.classes.is_empty();
    let reserved: BTreeSet<Key> = storage.volumes.values().filter_map(|volume| volume.claim.clone()).collect();
    for key in new_claims {
        let Some(claim) = storage.claims.get(key).filter(|claim| !claim.is_bound).cloned() else { continue };
        let found =
            if reserved.contains(key) { reserved_volume(storage, key) } else { immediate_volume(storage, key, &claim) };
        match found {
            Some((name, volume)) => {
                storage.claims.insert(key.clone(), VolumeClaim { volume: name.to_string(), is_bound: true, ..claim });
                storage.volumes.insert(name, Volume { claim: Some(key.clone()), ..volume });
            }
            None if has_no_classes && claim.volume.is_empty() => assume_class(storage, &claim.request),
            None => {}
        }
    }
}

fn reserved_volume(storage: &Storage, claim: &Key) -> Option<(Key, Volume)> {
    let (name, volume) = storage.volumes.iter().find(|(_, volume)| volume.claim.as_ref() == Some(claim))?;
    Some((name.clone(), volume.clone()))
}

/// The volume of a claim that does not wait for its first pod: a free one if there is one, or else a new one.
fn immediate_volume(storage: &Storage, key: &Key, claim: &VolumeClaim) -> Option<(Key, Volume)> {
    let class = storage.class_of(&claim.request);
    if !claim.volume.is_empty() || class.is_some_and(|(_, class)| class.waits_for_pod) {
        return None;
    }
    let class = class.map(|(name, _)| name).or(claim.request.class.as_deref()).unwrap_or_default();
    match storage.free_volumes(Unbound { class, request: &claim.request }).first() {
        Some((name, volume)) => Some(((*name).clone(), (*volume).clone())),
        None => {
            Some((Key::new("", &format!("{}-{}", key.namespace(), key.name())), provisioned_volume(storage, claim)?))
        }
    }
}
