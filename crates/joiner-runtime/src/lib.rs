//! Runs the engine against a real cluster: watches in, effects out, with a lease, logs, metrics and probes.
//! It makes no decisions. The checks and prompts that both binaries offer a person are here too.

mod client;
pub mod doctor;
mod driver;
mod events;
pub mod flags;
mod health;
mod lease;
pub mod logging;
mod managed;
mod metrics;
mod pacer;
mod requests;
mod schemas;
pub mod terminal;
mod watch;

pub use client::{Api, ApiError};
pub use driver::{Cloud, read_control_plane, run};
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
