//! Every decision that Joiner makes, as one state machine with no I/O and no clock of its own.
//!
//! A driver feeds [`Engine::handle`] with what it observes, calls [`Engine::poll`], carries out the effects and
//! feeds their replies back. Each concern is a module that adds methods to [`Engine`] and is run as a `Task` when
//! something it depends on changes. Whatever must outlive the process is stored on the cluster's objects, so a restart
//! is an ordinary first list.

mod agenda;
mod buffers;
mod claims;
mod classes;
pub mod cloud;
mod cluster;
mod collect;
mod disruption;
mod engine;
mod exclusions;
mod interruption;
mod launch;
mod learning;
mod leases;
mod metrics;
pub mod names;
mod options;
mod overlays;
mod overshoot;
mod polls;
mod pools;
mod preview;
mod protocol;
mod provision;
mod repair;
mod report;
mod reservations;
mod settings;
mod shadow;
mod shifts;
mod startups;
mod static_pools;
mod termination;
mod unreadable;
mod usage;
mod writes;

pub use cluster::Cluster;
pub use disruption::{Blocker, DisruptionPreview, NodeVerdict, pool_drift};
pub use engine::Engine;
pub use options::ClusterOptions;
pub use preview::Preview;
pub use protocol::{Effect, Input, KubeCall, KubeReply, Reply, RequestId, SolverJob, SolverResult};
pub use repair::RepairPolicy;
pub use report::{Level, Measure, Report, Sample, Subject, first_few};
pub use settings::Settings;
pub use static_pools::StaticPlan;
