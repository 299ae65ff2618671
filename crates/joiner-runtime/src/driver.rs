//! The loop that owns the engine.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use joiner_api::Time;
use joiner_ec2::Provider;
use joiner_engine::{Effect, Engine, Input, Measure, Outcome, Reply, Sample, Settings};
use joiner_model::Kind;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::{Sender, channel};
use tokio::task::JoinSet;

use crate::events::Events;
use crate::flags::Flags;
use crate::health::Health;
use crate::lease::Lease;
use crate::requests::Requests;
use crate::watch::{SharedDecoder, follow};
use crate::{Api, ApiError, Change, logging};

pub type Cloud = Arc<Provider>;

/// How often gauges and readiness are brought up to date.
const TICK: Duration = Duration::from_secs(5);

fn random() -> u64 {
    RandomState::new().hash_one(Time::now())
}

/// Runs the controller until SIGTERM or Ctrl-C. No failure of the cluster or of AWS ends it.
pub async fn run(flags: &Flags, api: Api, cloud: Cloud) -> anyhow::Result<()> {
    let (health, settings) = (Health::default(), flags.settings());
    health.serve(flags).await?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut lease = (!flags.disable_leader_election).then(|| Lease::new(api.clone(), flags, random()));
    let lead = || lead(flags, settings.clone(), &api, &cloud, &health);
    let serve = async {
        let Some(lease) = &mut lease else { return lead().await };
        loop {
            let acquired = lease.acquire(&health).await;
            tracing::info!("became leader");
            // Dropping the leader's future stops its watches and every request that has not been sent.
            tokio::select! {
                () = lead() => {}
                () = lease.hold(acquired) => tracing::error!("lost the lease; standing by"),
            }
            health.stand_by();
        }
    };
    tokio::select! {
        () = serve => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    if let Some(lease) = &mut lease {
        lease.release().await;
    }
    Ok(())
}

async fn read_control_plane(api: &Api, cloud: &Cloud) -> Result<(), ApiError> {
    let version = api.json("GET", "/version", None).await?;
    let number = |part: &str| version[part].as_str().unwrap_or_default().trim_end_matches('+').to_owned();
    let dns = match api.json("GET", "/api/v1/namespaces/kube-system/services/kube-dns", None).await {
        Ok(service) => service["spec"]["clusterIP"].as_str().map(Into::into),
        Err(ApiError { code: Some(403 | 404), .. }) => None,
        Err(error) => return Err(error),
    };
    cloud.set_control_plane(format!("{}.{}", number("major"), number("minor")), dns).await;
    Ok(())
}

async fn lead(flags: &Flags, settings: Settings, api: &Api, cloud: &Cloud, health: &Health) {
    health.set_loading();
    while let Err(error) = read_control_plane(api, cloud).await {
        health.set_problem("version", Some(format!("cannot use the API server: {error}")));
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    health.set_problem("version", None);
    let (changes, mut inbox) = channel(1024);
    let (decoder, mut tasks) = (SharedDecoder::default(), JoinSet::new());
    for kind in Kind::ALL {
        tasks.spawn(follow(api.clone(), decoder.clone(), kind, changes.clone()));
    }
    let (refreshed_api, refreshed_cloud) = (api.clone(), cloud.clone());
    tasks.spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(300)).await;
            // The watches report an API server that is down.
            let _ = read_control_plane(&refreshed_api, &refreshed_cloud).await;
        }
    });
    let requests = Arc::new(Requests::new(api.clone(), decoder, flags.kube_client_burst, flags.kube_client_qps));
    let mut executor =
        Executor { requests, cloud: cloud.clone(), events: Events::start(api), health: health.clone(), changes, tasks };

    // Wall time as of the start, advanced by a clock that cannot jump.
    let (epoch, origin) = (Time::now(), Instant::now());
    let now = || epoch + origin.elapsed();
    let mut engine = Engine::new(settings, now(), random());
    let (mut batch, mut next_tick) = (Vec::new(), now());
    loop {
        let (effects, wake) = engine.poll(now());
        effects.into_iter().for_each(|effect| executor.start(effect, now()));
        while executor.tasks.try_join_next().is_some() {}
        health.set_problem("aws", engine.cloud_problem().map(|problem| format!("cannot use AWS: {problem}")));
        if engine.is_synced() {
            health.set_problem("loading", None);
        }
        if now() >= next_tick {
            let build = Sample::new(
                Measure::Gauge,
                "karpenter_build_info",
                &[("version", concat!("joiner-", env!("CARGO_PKG_VERSION")))],
                1.0,
            );
            health.vitals().metrics.replace_gauges(engine.gauges().into_iter().chain([build]));
            health.vitals().last_turn = Some(Instant::now());
            next_tick = now() + TICK;
        }
        let idle = wake.unwrap_or(next_tick).min(next_tick).since(now());
        // Running out of time is as good a reason to turn as a message.
        let _ = tokio::time::timeout(idle, inbox.recv_many(&mut batch, 1024)).await;
        for change in batch.drain(..) {
            match change {
                Change::Input(input) => engine.handle(now(), input),
                Change::Trouble(kind, problem) => health.set_problem(&kind.plural(), problem),
            }
        }
    }
}

struct Executor {
    requests: Arc<Requests>,
    cloud: Cloud,
    events: Events,
    health: Health,
    changes: Sender<Change>,
    tasks: JoinSet<()>,
}

impl Executor {
    fn start(&mut self, effect: Effect, now: Time) {
        let (requests, cloud) = (self.requests.clone(), self.cloud.clone());
        match effect {
            Effect::Kube(ticket, call) => self.spawn(ticket, async move { Reply::Kube(requests.execute(call).await) }),
            Effect::Cloud(ticket, call) => {
                self.spawn(ticket, async move { Reply::Cloud(cloud.execute(call, now).await) })
            }
            Effect::Compute(ticket, job) => {
                self.spawn(ticket, async move {
                    Reply::Computed(tokio::task::spawn_blocking(|| job.run()).await.unwrap_or_else(|_| Outcome::lost()))
                });
            }
            Effect::Record(sample) => self.health.vitals().metrics.record(sample),
            Effect::Report(report) => {
                logging::report(&report);
                if report.event.is_some() && !self.events.record(report) {
                    self.health.vitals().metrics.record(Sample::new(
                        Measure::Counter,
                        "joiner_events_dropped_total",
                        &[],
                        1.0,
                    ));
                }
            }
        }
    }

    fn spawn(&mut self, ticket: joiner_engine::Ticket, work: impl Future<Output = Reply> + Send + 'static) {
        let changes = self.changes.clone();
        self.tasks.spawn(async move {
            // Nobody listens once the lease is lost.
            let _ = changes.send(Change::Input(Input::Replied(ticket, work.await))).await;
        });
    }
}
