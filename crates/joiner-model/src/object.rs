//! Names and wraps the objects that Joiner reads: a [`Kind`] and a [`Key`] identify one, and an [`Object`] is what
//! `decode` makes of it.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;

use joiner_api::{
    CapacityBuffer, Conditions, Meta, NodeClaim, NodeClass, NodeOverlay, NodePool, ProviderInfo, ProvisioningRequest,
};

use crate::storage::{StorageCapacity, StorageClass, Volume, VolumeClaim};
use crate::{Attachment, DeviceClaim, DisruptionBudget, LimitRange, Node, Pod, PodTemplate};

/// `namespace/name`, or the name alone for an object of the whole cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(Arc<str>);

impl Key {
    pub fn new(namespace: &str, name: &str) -> Self {
        if namespace.is_empty() { Self(name.into()) } else { Self(format!("{namespace}/{name}").into()) }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn namespace(&self) -> &str {
        self.0.split_once('/').map_or("", |(namespace, _)| namespace)
    }

    pub fn name(&self) -> &str {
        self.0.split_once('/').map_or(&self.0, |(_, name)| name)
    }
}

/// A map by key can then be asked for a plain name, which takes no allocation.
impl Borrow<str> for Key {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl From<&str> for Key {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl From<&Meta> for Key {
    fn from(meta: &Meta) -> Self {
        Self::new(&meta.namespace, &meta.name)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The kinds of object that Joiner reads, under their API names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Pod,
    Node,
    NodeClaim,
    NodePool,
    /// The provider names the kind.
    NodeClass(&'static ProviderInfo),
    DaemonSet,
    Namespace,
    LimitRange,
    PodDisruptionBudget,
    PersistentVolumeClaim,
    PersistentVolume,
    StorageClass,
    CSIDriver,
    CSIStorageCapacity,
    CSINode,
    VolumeAttachment,
    NodeOverlay,
    CapacityBuffer,
    ProvisioningRequest,
    PodTemplate,
    DeviceClass,
    ResourceClaim,
    ResourceClaimTemplate,
    ResourceSlice,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// The optional features that objects ask for. While one is off, its kinds are not read.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Features {
    pub static_pools: bool,
    pub overlays: bool,
    pub buffers: bool,
    pub provisioning_requests: bool,
    pub devices: bool,
}

impl Features {
    pub const ALL: Self =
        Self { static_pools: true, overlays: true, buffers: true, provisioning_requests: true, devices: true };

    /// What a controller watches.
    pub fn kinds(self, provider: &'static ProviderInfo) -> impl Iterator<Item = Kind> {
        Kind::all(provider).into_iter().filter(move |kind| self.needs(*kind))
    }

    fn needs(self, kind: Kind) -> bool {
        match kind {
            Kind::NodeOverlay => self.overlays,
            Kind::CapacityBuffer => self.buffers,
            Kind::ProvisioningRequest => self.provisioning_requests,
            Kind::PodTemplate => self.buffers || self.provisioning_requests,
            Kind::DeviceClass | Kind::ResourceClaim | Kind::ResourceSlice => self.devices,
            Kind::ResourceClaimTemplate => false,
            _ => true,
        }
    }
}

impl Kind {
    fn all(provider: &'static ProviderInfo) -> [Kind; 24] {
        [
            Self::Pod,
            Self::Node,
            Self::NodeClaim,
            Self::NodePool,
            Self::NodeClass(provider),
            Self::DaemonSet,
            Self::Namespace,
            Self::LimitRange,
            Self::PodDisruptionBudget,
            Self::PersistentVolumeClaim,
            Self::PersistentVolume,
            Self::StorageClass,
            Self::CSIDriver,
            Self::CSIStorageCapacity,
            Self::CSINode,
            Self::VolumeAttachment,
            Self::NodeOverlay,
            Self::CapacityBuffer,
            Self::PodTemplate,
            Self::DeviceClass,
            Self::ResourceClaim,
            Self::ResourceClaimTemplate,
            Self::ResourceSlice,
            Self::ProvisioningRequest,
        ]
    }

    /// Its name in the API, from which URL paths and metric names are made.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pod => "Pod",
            Self::Node => "Node",
            Self::NodeClaim => "NodeClaim",
            Self::NodePool => "NodePool",
            Self::NodeClass(provider) => provider.class.kind,
            Self::DaemonSet => "DaemonSet",
            Self::Namespace => "Namespace",
            Self::LimitRange => "LimitRange",
            Self::PodDisruptionBudget => "PodDisruptionBudget",
            Self::PersistentVolumeClaim => "PersistentVolumeClaim",
            Self::PersistentVolume => "PersistentVolume",
            Self::StorageClass => "StorageClass",
            Self::CSIDriver => "CSIDriver",
            Self::CSIStorageCapacity => "CSIStorageCapacity",
            Self::CSINode => "CSINode",
            Self::VolumeAttachment => "VolumeAttachment",
            Self::NodeOverlay => "NodeOverlay",
            Self::CapacityBuffer => "CapacityBuffer",
            Self::ProvisioningRequest => "ProvisioningRequest",
            Self::PodTemplate => "PodTemplate",
            Self::DeviceClass => "DeviceClass",
            Self::ResourceClaim => "ResourceClaim",
            Self::ResourceClaimTemplate => "ResourceClaimTemplate",
            Self::ResourceSlice => "ResourceSlice",
        }
    }

    /// Whether it is one of Karpenter's, to which a newer Karpenter may have added fields.
    pub fn is_custom_resource(self) -> bool {
        matches!(self, Self::NodeClaim | Self::NodePool | Self::NodeClass(_) | Self::NodeOverlay | Self::CapacityBuffer)
    }

    /// Whether only an optional feature reads it.
    pub fn is_optional(self) -> bool {
        !Features::default().needs(self)
    }

    /// What Joiner does if it may not read the kind, for the kinds that Karpenter's role does not cover.
    pub fn loss_if_forbidden(self) -> Option<&'static str> {
        match self {
            Self::LimitRange => Some("their defaults are learned from DaemonSets' first pods"),
            Self::CSIDriver | Self::CSIStorageCapacity => Some("storage that has run out is not noticed"),
            _ => None,
        }
    }

    pub fn named(name: &str, provider: &'static ProviderInfo) -> Option<Kind> {
        Self::all(provider).into_iter().find(|kind| kind.as_str() == name)
    }

    pub fn api_version(self) -> &'static str {
        match self {
            Self::NodeClaim | Self::NodePool => joiner_api::keys::API_VERSION,
            Self::NodeClass(provider) => provider.class.api_version,
            Self::NodeOverlay => joiner_api::keys::OVERLAY_API_VERSION,
            Self::CapacityBuffer => joiner_api::keys::BUFFER_API_VERSION,
            Self::ProvisioningRequest => joiner_api::keys::REQUEST_API_VERSION,
            Self::DeviceClass | Self::ResourceClaim | Self::ResourceClaimTemplate | Self::ResourceSlice => {
                "resource.k8s.io/v1"
            }
            Self::DaemonSet => "apps/v1",
            Self::PodDisruptionBudget => "policy/v1",
            Self::StorageClass
            | Self::CSIDriver
            | Self::CSIStorageCapacity
            | Self::CSINode
            | Self::VolumeAttachment => "storage.k8s.io/v1",
            _ => "v1",
        }
    }

    pub fn plural(self) -> String {
        let singular = self.as_str().to_lowercase();
        match singular.strip_suffix('y') {
            Some(stem) if self == Self::CSIStorageCapacity => format!("{stem}ies"),
            _ if singular.ends_with('s') => singular + "es",
            _ => singular + "s",
        }
    }

    pub fn is_namespaced(self) -> bool {
        matches!(
            self,
            Self::Pod
                | Self::DaemonSet
                | Self::LimitRange
                | Self::PodDisruptionBudget
                | Self::PersistentVolumeClaim
                | Self::CSIStorageCapacity
                | Self::CapacityBuffer
                | Self::ProvisioningRequest
                | Self::PodTemplate
                | Self::ResourceClaim
                | Self::ResourceClaimTemplate
        )
    }
}

/// One decoded object.
#[derive(Clone, Debug)]
pub enum Object {
    Pod(Arc<Pod>),
    Node(Arc<Node>),
    Claim(Arc<NodeClaim>),
    Pool(Arc<NodePool>),
    Class(Arc<NodeClass>),
    Overlay(Arc<NodeOverlay>),
    Buffer(Arc<CapacityBuffer>),
    ProvisioningRequest(Arc<ProvisioningRequest>),
    DaemonSet(Arc<PodTemplate>),
    Template(Arc<PodTemplate>),
    Namespace(Arc<Meta>),
    LimitRange(Arc<LimitRange>),
    Budget(Box<DisruptionBudget>),
    VolumeClaim(Box<VolumeClaim>),
    Volume(Box<Volume>),
    StorageClass(StorageClass),
    /// A CSIDriver.
    StorageDriver {
        publishes_capacity: bool,
    },
    StorageCapacity(StorageCapacity),
    /// A CSINode: the most volumes that each driver can attach.
    AttachLimits(Vec<(String, i64)>),
    Attachment(Attachment),
    /// A DeviceClass, of which only the selector expressions are kept.
    DeviceClass(Vec<String>),
    DeviceClaim(Arc<DeviceClaim>),
    DeviceClaimTemplate(Arc<DeviceClaim>),
    Slice(Arc<crate::devices::Slice>),
    /// An object of any kind that exists and does not decode.
    Unreadable(Arc<crate::Unreadable>),
}

impl Object {
    /// The resource version, of the kinds that Joiner writes. Versions of one kind rise with time.
    pub fn version(&self) -> Option<u64> {
        match self {
            Self::Pod(pod) => pod.resource_version.parse().ok(),
            Self::Unreadable(object) => object.metadata.resource_version.parse().ok(),
            _ => self.metadata()?.resource_version.parse().ok(),
        }
    }

    /// The provider ID of a Node, even of one that does not decode.
    pub fn provider_id(&self) -> Option<&str> {
        match self {
            Self::Node(node) => Some(&node.provider_id),
            Self::Unreadable(object) => object.provider_id.as_deref(),
            _ => None,
        }
    }

    /// The conditions of a custom resource.
    pub fn conditions(&self) -> Option<&Conditions> {
        match self {
            Self::Claim(claim) => Some(&claim.status.conditions),
            Self::Pool(pool) => Some(&pool.status.conditions),
            Self::Class(class) => Some(&class.status.conditions),
            Self::Overlay(overlay) => Some(&overlay.status.conditions),
            Self::Buffer(buffer) => Some(&buffer.status.conditions),
            Self::ProvisioningRequest(request) => Some(&request.status.conditions),
            _ => None,
        }
    }

    /// The metadata, of the kinds that Joiner writes as a whole.
    pub fn metadata(&self) -> Option<&Meta> {
        match self {
            Self::Node(node) => Some(&node.metadata),
            Self::Claim(claim) => Some(&claim.metadata),
            Self::Pool(pool) => Some(&pool.metadata),
            Self::Class(class) => Some(&class.metadata),
            Self::Overlay(overlay) => Some(&overlay.metadata),
            Self::Buffer(buffer) => Some(&buffer.metadata),
            Self::ProvisioningRequest(request) => Some(&request.metadata),
            _ => None,
        }
    }
}
