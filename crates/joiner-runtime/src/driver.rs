//! The loop that owns the engine.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use joiner_api::Time;
use joiner_ec2::Provider;
use joiner_engine::cloud::{Cause, CloudCall, CloudReply, CloudResult};
use joiner_engine::{Effect, Engine, Input, KubeReply, Measure, Outcome, Reply, Sample, Settings};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::{Sender, channel};
use tokio::task::JoinSet;

use crate::events::Events;
use crate::flags::Flags;
use crate::health::Health;
use crate::lease::Lease;
use crate::metrics::{Page, record};
use crate::requests::Requests;
use crate::watch::{SharedDecoder, follow};
use crate::{Api, ApiError, Change, logging};

pub type Cloud = Arc<Provider>;

/// How often the loop shows that it is alive.
const TICK: Duration = Duration::from_secs(5);

fn random() -> u64 {
    RandomState::new().hash_one(Time::now())
}

/// Runs the controller until SIGTERM or Ctrl-C. No failure of the cluster or of AWS ends it.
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
    let (health, settings) = (Health::default(), flags.settings());
    health.serve(flags).await?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut lease = (!flags.disable_leader_election && !flags.shadow).then(|| Lease::new(api.clone(), flags, random()));
    let lead = || lead(flags, settings.clone(), &api, &cloud, &health);
    let take_turns = async {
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
        () = take_turns => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    if let Some(lease) = &mut lease {
        lease.release().await;
    }
    Ok(())
}

/// Tells the provider what only the API server knows.
pub async fn read_control_plane(api: &Api, cloud: &Cloud) -> Result<(), ApiError> {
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
    for problem in crate::crd_problems(api, settings.features).await.unwrap_or_default() {
        tracing::error!(error = format!("{problem}; install the joiner-crd chart"), "found a missing or stale CRD");
    }
    let (changes, mut inbox) = channel(1024);
    let (decoder, mut tasks) = (SharedDecoder::default(), JoinSet::new());
    for kind in settings.features.kinds() {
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
    health.vitals().engine = Some(changes.clone());
    let events = (!flags.shadow).then(|| Events::start(api));
    let mut executor = Executor { requests, cloud: cloud.clone(), events, is_shadow: flags.shadow, changes, tasks };
    // The search is bounded in steps and never times out, but alerts expect the series.
    for kind in ["single", "multi"] {
        record(Sample::new(
            Measure::Counter,
            "karpenter_voluntary_disruption_consolidation_timeouts_total",
            &[("consolidation_type", kind)],
            0.0,
        ));
    }

    // Wall time as of the start, advanced by a clock that cannot jump.
    let (epoch, origin) = (Time::now(), Instant::now());
    let now = || epoch + origin.elapsed();
    let mut engine = Engine::new(settings, now(), random());
    let (mut batch, mut next_tick) = (Vec::new(), now());
    loop {
        let began = Instant::now();
        let (effects, wake) = engine.poll(now());
        record(Sample::new(
            Measure::Histogram,
            "controller_runtime_reconcile_time_seconds",
            &[("controller", "engine")],
            began.elapsed().as_secs_f64(),
        ));
        effects.into_iter().for_each(|effect| executor.start(effect, now()));
        while executor.tasks.try_join_next().is_some() {}
        health.set_problem("aws", engine.cloud_problem().map(|problem| format!("cannot use AWS: {problem}")));
        if engine.is_synced() {
            health.set_problem("loading", None);
        }
        if now() >= next_tick {
            for (controller, runs) in engine.take_runs() {
                let labels = [("controller", controller), ("result", "success")];
                record(Sample::new(Measure::Counter, "controller_runtime_reconcile_total", &labels, runs as f64));
            }
            health.vitals().last_turn = Some(tokio::time::Instant::now());
            next_tick = now() + TICK;
        }
        let idle = wake.unwrap_or(next_tick).min(next_tick).since(now());
        // Running out of time is as good a reason to turn as a message.
        let _ = tokio::time::timeout(idle, inbox.recv_many(&mut batch, 1024)).await;
        for change in batch.drain(..) {
            match change {
                Change::Input(input) => engine.handle(now(), input),
                Change::Scrape(reply) => {
                    let mut page = Page::default();
                    engine.gauges(&mut |name, labels, value| page.gauge(name, labels, value));
                    page.gauge("workqueue_depth", &[("name", "engine"), ("controller", "engine")], inbox.len() as f64);
                    // The scraper may have given up.
                    let _ = reply.send(page);
                }
                Change::Trouble(kind, problem) => health.set_problem(&kind.plural(), problem),
            }
        }
    }
}

/// Under the names of the methods of Karpenter's cloud provider.
async fn measured(cloud: &Cloud, call: CloudCall, now: Time) -> CloudResult {
    let (controller, method, batch) = match &call {
        CloudCall::Launch { count, .. } => ("nodeclaim.lifecycle", "Create", Some(("create_fleet", *count))),
        CloudCall::Inspect(all) if all.iter().any(|(_, terminate)| *terminate) => {
            ("node.termination", "Delete", Some(("terminate_instances", all.len())))
        }
        CloudCall::Inspect(all) => ("node.termination", "Get", Some(("describe_instances", all.len()))),
        CloudCall::List { .. } => ("instance.garbagecollection", "List", None),
        CloudCall::Resolve(..) => ("nodeclass", "GetInstanceTypes", None),
        _ => return cloud.execute(call, now).await,
    };
    if let Some((batcher, size)) = batch {
        record(Sample::new(
            Measure::Histogram,
            "karpenter_cloudprovider_batcher_batch_size",
            &[("batcher", batcher)],
            size as f64,
        ));
    }
    let began = Instant::now();
    let result = cloud.execute(call, now).await;
    let error = match &result {
        Ok(CloudReply::Launched { instances, failures }) if instances.is_empty() => {
            Some(if failures.iter().all(|each| matches!(each.cause, Cause::SoldOut | Cause::Quota)) {
                "InsufficientCapacityError"
            } else {
                ""
            })
        }
        Ok(_) => None,
        Err(_) => Some(""),
    };
    let labels =
        [("controller", controller), ("method", method), ("provider", "aws"), ("error", error.unwrap_or_default())];
    record(Sample::new(
        Measure::Histogram,
        "karpenter_cloudprovider_duration_seconds",
        &labels[..3],
        began.elapsed().as_secs_f64(),
    ));
    error
        .into_iter()
        .for_each(|_| record(Sample::new(Measure::Counter, "karpenter_cloudprovider_errors_total", &labels, 1.0)));
    result
}

struct Executor {
    requests: Arc<Requests>,
    cloud: Cloud,
    events: Option<Events>,
    is_shadow: bool,
    changes: Sender<Change>,
    tasks: JoinSet<()>,
}

impl Executor {
    fn start(&mut self, effect: Effect, now: Time) {
        let (requests, cloud) = (self.requests.clone(), self.cloud.clone());
        match effect {
            Effect::Kube(ticket, call) if self.is_shadow && !call.is_read() => {
                let refusal = KubeReply::Rejected { code: 403, message: "shadow mode writes nothing".into() };
                self.spawn(ticket, std::future::ready(Reply::Kube(refusal)));
            }
            Effect::Kube(ticket, call) => self.spawn(ticket, async move { Reply::Kube(requests.execute(call).await) }),
            Effect::Cloud(ticket, call) => {
                self.spawn(ticket, async move { Reply::Cloud(measured(&cloud, call, now).await) })
            }
            Effect::Compute(ticket, job) => {
                self.spawn(ticket, async move {
                    Reply::Computed(tokio::task::spawn_blocking(|| job.run()).await.unwrap_or_else(|_| Outcome::lost()))
                });
            }
            Effect::Record(sample) => record(sample),
            Effect::Report(report) => {
                logging::report(&report);
                if report.event.is_some() && self.events.as_ref().is_some_and(|events| !events.record(*report)) {
                    record(Sample::new(Measure::Counter, "joiner_events_dropped_total", &[], 1.0));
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
