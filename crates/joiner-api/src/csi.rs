//! What is known of particular storage drivers. Volumes name these whichever provider launches the nodes.

use serde::Deserialize;
use serde::de::IgnoredAny;

pub const EBS_DRIVER: &str = "ebs.csi.aws.com";

/// This driver runs only on the nodes of the service that it belongs to.
pub const AUTO_MODE_DRIVER: &str = "ebs.csi.eks.amazonaws.com";

pub const AUTO_MODE_PROBLEM: &str = "uses the driver of EKS Auto Mode, which runs only on its own nodes";

/// The fields of a PersistentVolume's spec that say which driver serves it.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct VolumeSource {
    csi: Option<CsiSource>,
    aws_elastic_block_store: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct CsiSource {
    driver: String,
}

impl VolumeSource {
    /// Kubernetes hands an in-tree volume to the CSI driver that replaced its plugin.
    pub fn driver(self) -> Option<String> {
        self.csi.map(|csi| csi.driver).or(self.aws_elastic_block_store.map(|_| EBS_DRIVER.into()))
    }
}

/// The CSI driver that serves a StorageClass with this provisioner.
pub fn driver_of_provisioner(provisioner: String) -> String {
    if provisioner == "kubernetes.io/aws-ebs" { EBS_DRIVER.into() } else { provisioner }
}
