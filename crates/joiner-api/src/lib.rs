//! Karpenter's custom resources as Joiner reads and writes them.
//!
//! The types derive the CRD schemas ([`crd`]), and [`admission`] applies those schemas to manifests where no API
//! server is at hand. Objects are only ever updated by merge patch, so fields missing here survive Joiner's writes.
//!
//! [`provider`] is how a cloud describes itself to the other crates, and [`aws`] is that description for AWS.

pub mod admission;
pub mod aws;
mod buffer;
mod condition;
pub mod crd;
pub mod csi;
mod duration;
mod eks;
mod hash;
pub mod keys;
mod meta;
pub mod metric;
mod nodeclaim;
pub mod nodeclass;
mod nodepool;
mod overlay;
pub mod provider;
mod provisioning_request;
mod quantity;
mod requirement;
mod schema;
mod shared_map;
mod taint;
mod time;
pub mod unknown;
mod version;

pub use buffer::{BufferSpec, CapacityBuffer, ScalableRef};
pub use condition::{Condition, Conditions, Status};
pub use duration::{format_duration, parse_duration};
pub use hash::fnv;
pub use meta::{Labels, Meta, OwnerReference};
pub use nodeclaim::ClassRef;
pub use nodeclaim::{ClaimResources, ClaimSpec, NodeClaim};
pub use nodeclass::Ec2NodeClass;
pub use nodepool::{Budget, ConsolidationPolicy, Disruption, DisruptionReason, NodePool, Template};
pub use overlay::NodeOverlay;
pub use provider::{NodeClass, NodeClassStatus, ProviderInfo};
pub use provisioning_request::{ProvisioningRequest, ProvisioningRequestStatus};
pub use quantity::{Quantities, Quantity};
pub use requirement::{Operator, Requirement};
pub use shared_map::SharedMap;
pub use taint::{Taint, TaintEffect};
pub use time::Time;
pub use version::KarpenterVersion;
