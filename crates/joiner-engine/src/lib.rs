//! Every decision that Joiner makes, with no I/O and no clock of its own.
//!
//! A driver feeds [`Engine::handle`] with what it observes, calls [`Engine::poll`], carries out the effects and feeds
//! their replies back. Whatever must outlive the process is stored on the cluster's objects, so a restart is an
//! ordinary first list.
//!
//! The crate has layers, and each uses only those before it. `tests/layering.rs` enforces that, and
//! `docs/architecture.md` follows a pod and a node through them.
//!
//! 1. Modules with no state, such as `protocol`, `cloud`, `objects` and `options`, define the vocabulary.
//! 2. `state` is all that the engine knows, as plain data.
//! 3. `view` answers every question about the state, and can change nothing.
//! 4. `outbox` collects all that the engine wants to happen: requests, reports and timers.
//! 5. `actions` are the steps that several controllers take.
//! 6. `controllers` each do one job, and never name each other.
//! 7. `engine` hands each input and task to its controller, and `preview` asks the view on behalf of the command line.

mod actions;
mod blocker;
pub mod cloud;
mod controllers;
mod engine;
pub mod names;
mod objects;
mod options;
mod outbox;
mod preview;
mod protocol;
mod report;
mod settings;
mod state;
mod time;
mod view;

pub use blocker::Blocker;
pub use engine::Engine;
pub use objects::pools::pool_drift;
pub use objects::schedule::parse_schedule;
pub use options::cluster::ClusterOptions;
pub use preview::{Preview, RequestOutcome, RequestPlan, RolloutPreview};
pub use protocol::{Effect, Input, KubeCall, KubeReply, NewClaim, Reply, RequestId, SolverJob, SolverResult};
pub use report::{Level, Measure, Report, Sample, Subject, first_few};
pub use settings::Settings;
pub use settings::repair::RepairPolicy;
pub use state::cluster::Cluster;
pub use view::rollout_estimates::RolloutEstimate;
pub use view::static_pools::StaticPlan;
pub use view::unknown_fields::{describe_unknown, unknown_fix};
pub use view::usage::CapUsage;
pub use view::verdicts::{DisruptionPreview, NodeVerdict};
