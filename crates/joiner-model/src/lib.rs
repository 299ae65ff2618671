//! The compact cluster.
//!
//! [`Decoder`] turns API objects into slim structs; whole Pods and Nodes are never kept. Pods of one workload share
//! one [`SchedulingSpec`]. A [`Catalog`] holds what a node class can launch. A [`Snapshot`] is the question put to the solver,
//! and a [`Plan`] is its answer.

mod catalog;
mod decode;
mod devices;
pub mod digest;
pub mod limits;
mod manifests;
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

pub use catalog::{
    CapacityType, Catalog, InstanceType, Offering, OfferingId, OfferingKey, RESERVATION_LABELS, Reservation, Zone,
};
pub use decode::{Decoder, Unreadable};
pub use devices::{Allocator, ClaimRef, DeviceClaim, DeviceProblem, Devices, Grant};
pub use manifests::{Manifests, Reader, Workload};
pub use node::{Node, is_ephemeral};
pub use object::{Features, Key, Kind, Object};
pub use plan::{Placement, Plan, PlannedNode};
use pod::PodMetricsInfo;
pub use pod::{Owner, Phase, Pod, Release, SchedulingSpec, Surge};
pub use refusal::{Obstacle, Refusal, VolumeProblem};
pub use resources::Resources;
pub use rules::{HostPort, NODE_NAME, NodeRule, PodTerm, Selector, Spread, Toleration, tolerates};
pub use snapshot::{Host, Pool, Snapshot};
pub use storage::{Attachment, EBS_DRIVER, Storage};
pub use supporting::{DisruptionBudget, SupportingObjects};
pub use template::{LimitRange, PodTemplate};
