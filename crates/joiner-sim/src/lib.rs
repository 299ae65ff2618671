//! The real engine and AWS provider against a seeded cluster and cloud in virtual time.
//!
//! The cluster model has an API server (versions, finalizers, eviction), kube-scheduler's filters, nominations,
//! preemption and default scores, Deployments, StatefulSets, Jobs, DaemonSets, PodDisruptionBudgets, volumes, kubelets
//! and device plugins. It leaves out admission, and the scores for preferred pod affinity and for images.
//!
//! `world` runs the loop over the queue in `events`, and hands each event to the module that models it:
//!
//! | Part | Modules |
//! |---|---|
//! | Joiner, and its connections | `controller`, `network`, `watches` |
//! | The API server | `api_server`, `store` |
//! | Kubernetes' controllers | `scheduler`, `residents`, `preemption`, `workloads`, `rollouts`, `jobs`, `job_queue`, `daemons`, `surge`, `volumes`, `devices` |
//! | Nodes | `nodes`, `boot`, `node_faults`, `images`, `device_plugins` |
//! | AWS | `aws`, `notices`, `spot_market`, `billing` |
//! | What a run does | `scenario`, `actions`, `campaign` |
//! | How a run is judged | `availability`, `invariants`, `delays`, `sabotage`, `trace` |

mod actions;
mod api_server;
mod availability;
mod aws;
mod billing;
mod boot;
mod campaign;
mod controller;
mod daemons;
mod delays;
mod device_plugins;
mod devices;
mod events;
mod images;
mod invariants;
mod job_queue;
mod jobs;
mod network;
mod node_faults;
mod nodes;
mod notices;
mod preemption;
mod reboots;
mod residents;
mod rollouts;
mod sabotage;
mod scenario;
mod scheduler;
mod spot_market;
mod store;
mod surge;
mod trace;
mod volumes;
mod watches;
mod workloads;
mod world;

pub use aws::{ApiError, CloudFaults, FailingCall, FakeAws, Reserved};
pub use campaign::{campaign_scenario, plain_scenario, random_scenario};
pub use images::ImageFault;
pub use invariants::{Invariant, Violation};
pub use json_patch::merge;
pub use node_faults::NodeFaults;
pub use nodes::node_manifest;
pub use sabotage::Sabotage;
pub use scenario::{Action, Faults, Figures, Moment, Outcome, Scenario};
pub use store::Store;
pub use trace::Trace;
pub use world::{EPOCH, simulate};
