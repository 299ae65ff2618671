//! The life of the process: it stands by, leads, and stops. It runs a `leader` whenever it holds the `lease`.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use joiner_api::Time;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::sleep;

use crate::flags::Flags;
use crate::health::Health;
use crate::leader::Leader;
use crate::lease::Lease;
use crate::{Api, Pacer};

pub type Cloud = Arc<dyn joiner_engine::cloud::Cloud>;

/// How long a replica that has handed over leaves the lease to its successor.
const HEAD_START: Duration = Duration::from_secs(5);

pub(crate) fn random() -> u64 {
    RandomState::new().hash_one(Time::now())
}

struct Signals {
    terminate: Signal,
    interrupt: Signal,
    has_come: bool,
}

impl Signals {
    fn listen() -> std::io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            has_come: false,
        })
    }

    /// Returns once SIGTERM or Ctrl-C has come, and at once if it came earlier.
    async fn wait(&mut self) {
        if !self.has_come {
            tokio::select! {
                _ = self.terminate.recv() => {}
                _ = self.interrupt.recv() => {}
            }
            self.has_come = true;
        }
    }
}

/// Runs the controller until SIGTERM or Ctrl-C. No failure of the cluster or of the cloud ends it.
///
/// It is boxed so that it is compiled here, and not in the caller's crate, which may be optimised less.
#[inline(never)]
pub fn run(
    flags: &Flags,
    api: Api,
    cloud: Cloud,
) -> std::pin::Pin<Box<dyn Future<Output = anyhow::Result<()>> + Send + '_>> {
    Box::pin(serve(flags, api, cloud))
}

async fn serve(flags: &Flags, api: Api, cloud: Cloud) -> anyhow::Result<()> {
    let provider = cloud.info();
    crate::metrics::define_provider_metrics(provider.metrics);
    let health = Health::default();
    let settings = flags.settings(provider).for_cloud(cloud.as_ref());
    let leader = Leader {
        api: api.paced(Pacer::new(flags.kube_client_burst, flags.kube_client_qps)),
        cloud,
        health: health.clone(),
        settings,
        karpenter_version: flags.policies.karpenter_version,
    };
    let mut signals = Signals::listen()?;
    health.serve(flags).await?;
    if flags.disable_leader_election || flags.shadow {
        leader.lead(signals.wait()).await;
        return Ok(());
    }
    let lease = Lease::new(api, health, flags, provider, random());
    take_turns(&leader, &lease, &mut signals).await;
    lease.release().await;
    Ok(())
}

/// Leads whenever this replica has the lease, until a signal comes.
async fn take_turns(leader: &Leader, lease: &Lease, signals: &mut Signals) {
    let mut pause = Duration::ZERO;
    loop {
        let stand_by = async {
            sleep(pause).await;
            lease.acquire().await
        };
        let mut term = tokio::select! {
            biased;
            () = signals.wait() => return,
            term = stand_by => term,
        };
        tracing::info!("became leader");
        let successor = term.successor.clone();
        let stop = async {
            tokio::select! {
                () = signals.wait() => {}
                () = successor.notified() => tracing::error!("handing over to a standby that can watch the cluster"),
            }
        };
        // Dropping the leader's future stops its watches and every request that has not been sent.
        let is_lost = tokio::select! {
            biased;
            () = term.lost() => true,
            () = leader.lead(stop) => false,
        };
        drop(term);
        leader.health.stand_by();
        if is_lost {
            tracing::error!("lost the lease; standing by");
            pause = Duration::ZERO;
        } else if !signals.has_come {
            lease.release().await;
            pause = HEAD_START;
        }
    }
}
