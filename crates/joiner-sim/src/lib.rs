//! The real engine and AWS provider against a seeded cluster and cloud in virtual time.
//!
//! The cluster model has an API server (versions, finalizers, eviction), kube-scheduler's filters, nominations and
//! default scores, ReplicaSets, StatefulSets, DaemonSets, PodDisruptionBudgets, volume attachments, kubelets and device
//! plugins. It leaves out preemption by any pod but a DaemonSet's, the binding of volumes, admission, and the scores for
//! preferred pod affinity and for images.

mod actions;
mod api_server;
mod aws;
mod billing;
mod boot;
mod campaign;
mod controller;
mod daemons;
mod device_plugins;
mod devices;
mod hindrances;
mod invariants;
mod machines;
mod node_faults;
mod notices;
mod sabotage;
mod scenario;
mod scheduler;
mod store;
mod surge;
mod trace;
mod volumes;
mod workloads;
mod world;

pub use aws::{CloudFaults, FakeAws, Reserved};
pub use campaign::{plain_scenario, random_scenario};
pub use invariants::{Invariant, Violation};
pub use machines::node_manifest;
pub use node_faults::NodeFaults;
pub use sabotage::Sabotage;
pub use scenario::{Action, Faults, Figures, Moment, Outcome, Scenario};
pub use store::merge;
pub use trace::Trace;
pub use world::simulate;
