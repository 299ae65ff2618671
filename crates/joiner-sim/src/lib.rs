//! The real engine and AWS provider against a seeded cluster and cloud in virtual time.
//!
//! The cluster model has an API server (versions, finalizers, eviction), kube-scheduler's filters, nominations and
//! default scores, ReplicaSets, StatefulSets, DaemonSets, PodDisruptionBudgets, volume attachments, kubelets and device
//! plugins. It leaves out preemption by any pod but a DaemonSet's, the binding of volumes, admission, and the scores for
//! preferred pod affinity and for images.

mod actions;
mod aws;
mod billing;
mod boot;
mod campaign;
mod controller;
mod daemons;
mod device_plugins;
mod devices;
mod extras;
mod invariants;
mod machines;
mod notices;
mod quirks;
mod scenario;
mod scheduler;
mod store;
mod surge;
mod volumes;
mod workloads;
mod world;

pub use aws::{FakeAws, Reserved, Troubles};
pub use campaign::random_scenario;
pub use machines::node_manifest;
pub use quirks::Quirks;
pub use scenario::{Action, Faults, Figures, Moment, Outcome, Sabotage, Scenario};
pub use store::merge;
pub use world::simulate;
