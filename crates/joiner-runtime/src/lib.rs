//! Runs the engine against a real cluster: watches in, effects out, with a lease, logs, metrics and probes.
//! It makes no decisions. The checks and prompts that both binaries offer a person are here too.
//!
//! `driver` takes turns at the `lease`, and runs a `leader` while it has it. The leader feeds the engine from one
//! `watch` for each kind, and gives its effects to the `executor`, which makes `requests` and records `events`. All of
//! these use one `client`, and so one pool of `connections`.

mod client;
mod connections;
mod decoding;
pub mod doctor;
mod driver;
mod error;
mod events;
mod executor;
pub mod feed;
pub mod flags;
mod health;
mod leader;
mod lease;
mod limits;
pub mod logging;
mod managed;
mod metrics;
mod pacer;
mod requests;
mod schemas;
#[cfg(test)]
mod scripted;
pub mod terminal;
mod version;
mod watch;

pub use client::Api;
pub use driver::{Cloud, run};
pub use error::ApiError;
pub use leader::read_control_plane;
pub use lease::state::LeaseState;
pub use managed::Managed;
pub use metrics::record;
pub use pacer::Pacer;
use schemas::crd_problems;
pub use watch::{Change, watch};

/// The revision that a release was built from.
const COMMIT: &str = match option_env!("JOINER_COMMIT") {
    Some(commit) => commit,
    None => "unknown",
};

/// Runs the controller's future on a small pool of threads.
pub fn block_on(work: std::pin::Pin<Box<dyn Future<Output = anyhow::Result<()>>>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .thread_stack_size(8 << 20)
        .enable_all()
        .build()?;
    let result = runtime.block_on(work);
    // A search in progress is of no use any more.
    runtime.shutdown_background();
    result
}
