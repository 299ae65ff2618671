//! Manifests of classes, claims and volumes.

use serde_json::{Value, json};

use crate::{With, test};

/// Its claims wait for their first pod.
pub fn storage_class(name: &str, provisioner: &str) -> Value {
    json!({"kind": "StorageClass", "metadata": {"name": name}, "provisioner": provisioner, "volumeBindingMode": "WaitForFirstConsumer"})
}

/// A class for volumes that someone else makes, such as local disks.
pub fn ready_made_class(name: &str) -> Value {
    storage_class(name, joiner_model::NO_PROVISIONER)
}

pub fn claim_spec(class: &str, size: &str) -> Value {
    json!({"accessModes": ["ReadWriteOnce"], "storageClassName": class, "resources": {"requests": {"storage": size}}})
}

pub fn volume_claim(name: &str, class: &str, size: &str) -> Value {
    json!({"kind": "PersistentVolumeClaim", "metadata": {"name": name, "namespace": "default"}, "spec": claim_spec(class, size)})
}

pub fn bound_claim(name: &str, volume: &str) -> Value {
    volume_claim(name, "", "1Gi")
        .with("/spec/volumeName", volume)
        .with("/metadata/annotations", json!({"pv.kubernetes.io/bind-completed": "yes"}))
}

/// A free volume that the nodes with this label can reach.
pub fn volume(name: &str, class: &str, size: &str, key: &str, value: &str) -> Value {
    let terms = json!([{"matchExpressions": [test(key, "In", &[value])]}]);
    let spec = json!({
        "storageClassName": class,
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": size},
        "local": {"path": "/mnt/disk"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": terms}},
    });
    json!({"kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec})
}

pub fn ebs_volume(name: &str, zone: &str) -> Value {
    volume(name, "", "1Gi", joiner_api::keys::ZONE, zone)
        .with("/spec/local", Value::Null)
        .with("/spec/csi", json!({"driver": joiner_api::csi::EBS_DRIVER, "volumeHandle": name}))
}

pub fn driver_with_capacity(name: &str) -> Value {
    json!({"kind": "CSIDriver", "metadata": {"name": name}, "spec": {"storageCapacity": true}})
}

/// What a class has left for the nodes with this label.
pub fn storage_capacity(class: &str, size: &str, key: &str, value: &str) -> Value {
    json!({
        "kind": "CSIStorageCapacity",
        "metadata": {"name": format!("{class}-{value}"), "namespace": "default"},
        "storageClassName": class,
        "capacity": size,
        "nodeTopology": {"matchLabels": {key: value}},
    })
}

/// The `volumes` of a pod that has this claim.
pub fn mount(claim: &str) -> Value {
    json!([{"name": "data", "persistentVolumeClaim": {"claimName": claim}}])
}

/// The `volumes` of a pod that has a generic ephemeral volume.
pub fn scratch(class: &str, size: &str) -> Value {
    json!([{"name": "scratch", "ephemeral": {"volumeClaimTemplate": {"spec": claim_spec(class, size)}}}])
}

/// Makes a Deployment a StatefulSet, with a claim for each pod.
pub fn stateful(deployment: Value, class: &str, size: &str) -> Value {
    let template = json!({"metadata": {"name": "data"}, "spec": claim_spec(class, size)});
    deployment.with("/kind", "StatefulSet").with("/spec/volumeClaimTemplates", json!([template]))
}
