//! The compact model of a cluster, which the engine, the solver and the command line share. It knows no I/O.
//!
//! - [`Decoder`] turns API objects into an [`Object`] of slim structs; whole Pods and Nodes are never kept. Pods of one
//!   workload share one [`SchedulingSpec`].
//! - [`SupportingObjects`] stores the kinds that Joiner only reads, among them [`Storage`] and [`Devices`].
//! - A [`Catalog`] holds what a node class can launch, and [`limits`] what bounds launches.
//! - A [`Snapshot`] is the question put to the solver. A [`Plan`] is its answer, with a [`Refusal`] for each pod that
//!   gets no node.
//! - [`digest`] computes the hashes that are stored in annotations.

mod budget;
mod catalog;
pub mod cel;
mod decode;
mod devices;
pub mod digest;
mod exposure;
mod known;
pub mod limits;
mod node;
mod object;
mod plan;
mod pod;
mod refusal;
mod resources;
mod rules;
mod snapshot;
mod storage;
mod supporting;
mod template;

pub use budget::{BudgetCounts, DisruptionBudget, EvictionVerdict, PodCount};
pub use catalog::{
    CapacityType, Catalog, InstanceType, LaunchOption, Offering, OfferingId, OfferingKey, Reservation, Zone,
};
pub use decode::{Decoder, DefaultSpreads, Unreadable};
pub use devices::{Allocator, ClaimRef, DeviceClaim, DeviceFit, DeviceProblem, DeviceTemplates, Devices, Grant};
pub use exposure::{Exposure, Replica};
pub use known::KnownObjects;
pub use node::{Node, is_ephemeral, nodes_to_score};
pub use object::{Features, Key, Kind, Object};
pub use plan::{Placement, Plan, PlannedNode};
use pod::PodMetricsInfo;
pub use pod::{Owner, Phase, Pod, Release, ReplicatedWorkload, SchedulingSpec, Surge};
pub use refusal::{Obstacle, Refusal, VolumeProblem};
pub use resources::Resources;
pub use rules::{HostPort, NODE_NAME, NodeRule, PodTerm, Selector, Spread, Toleration, tolerates};
pub use snapshot::{ExpectedPods, Host, NodeChoice, Pool, Snapshot};
pub use storage::{
    Attachment, EphemeralVolume, NO_PROVISIONER, Storage, StorageCapacity, StorageClass, Unbound, Volume, VolumeClaim,
    VolumeNeeds, VolumeRequest, VolumeSource,
};
pub use supporting::SupportingObjects;
pub use template::{LimitRange, PodTemplate};
