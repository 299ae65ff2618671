//! The loop that owns the engine, for as long as this replica leads. `driver` starts and stops it. It feeds the engine
//! from `watch`, gives the effects to `executor`, and reports to `health`.

use std::pin::pin;
use std::time::Duration;

use joiner_api::{KarpenterVersion, Time};
use joiner_engine::{Engine, Measure, Sample, Settings};
use tokio::sync::mpsc::{Receiver, channel};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::decoding::SharedDecoder;
use crate::driver::random;
use crate::executor::Executor;
use crate::health::Health;
use crate::metrics::Page;
use crate::version::{detect, has_label};
use crate::watch::follow;
use crate::{Api, ApiError, Change, Cloud, record};

/// How often the loop shows that it is alive.
const TICK: Duration = Duration::from_secs(5);
/// How long work under way may take to finish. A pod's usual grace period is 30 seconds.
const STOP_LIMIT: Duration = Duration::from_secs(10);
const CONTROL_PLANE_REFRESH: Duration = Duration::from_secs(300);
const INBOX_SIZE: usize = 1024;

/// Tells the provider what only the API server knows.
pub async fn read_control_plane(api: &Api, cloud: &dyn joiner_engine::cloud::Cloud) -> Result<(), ApiError> {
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

pub struct Leader {
    pub api: Api,
    pub cloud: Cloud,
    pub health: Health,
    pub settings: Settings,
    /// The release that a flag names. Without one, each new leader looks at the cluster.
    pub karpenter_version: Option<KarpenterVersion>,
}

impl Leader {
    /// Runs a new engine until `stop` is ready, and then lets it finish what it has begun.
    pub async fn lead(&self, stop: impl Future<Output = ()>) {
        let mut stop = pin!(stop);
        self.health.set_loading();
        let karpenter_version = tokio::select! {
            () = &mut stop => return,
            version = self.prepare() => version,
        };
        let mut running = self.start(Settings { karpenter_version, ..self.settings.clone() });
        loop {
            let idle = running.act().await;
            tokio::select! {
                biased;
                () = &mut stop => break,
                () = running.receive(idle) => {}
            }
        }
        let detail = format!("finishing what is under way, for up to {}s", STOP_LIMIT.as_secs());
        tracing::info!(detail, "stopping");
        if timeout(STOP_LIMIT, running.finish()).await.is_ok() {
            tracing::info!("stopped");
        } else {
            tracing::error!(detail = "the next leader takes it up", "stopped with work unfinished");
        }
    }

    async fn read_versions(&self) -> Result<KarpenterVersion, ApiError> {
        read_control_plane(&self.api, self.cloud.as_ref()).await?;
        match self.karpenter_version {
            Some(named) => Ok(named),
            None => Ok(detect(&self.api, self.settings.provider).await?.unwrap_or(self.settings.karpenter_version)),
        }
    }

    /// Waits for the API server, and returns the release of Karpenter whose defaults apply.
    async fn prepare(&self) -> KarpenterVersion {
        let karpenter_version = loop {
            match self.read_versions().await {
                Ok(version) => break version,
                Err(error) => {
                    self.health.set_problem("version", Some(format!("cannot use the API server: {error}")));
                    sleep(error.retry_after.max(Duration::from_secs(1))).await;
                }
            }
        };
        tracing::info!(version = %karpenter_version, "following the defaults of this release of Karpenter");
        self.health.set_problem("version", None);
        for problem in
            crate::crd_problems(&self.api, self.settings.features, self.settings.provider).await.unwrap_or_default()
        {
            tracing::error!(error = format!("{problem}; install the joiner-crd chart"), "found a missing or stale CRD");
        }
        karpenter_version
    }

    fn start(&self, settings: Settings) -> Running {
        let (changes, inbox) = channel(INBOX_SIZE);
        let decoder = SharedDecoder::default();
        let mut watches = JoinSet::new();
        for kind in self.settings.features.kinds(self.settings.provider) {
            watches.spawn(follow(self.api.with_own_turn(), decoder.clone(), kind, changes.clone()));
        }
        watches.spawn(refresh_control_plane(self.api.clone(), self.cloud.clone()));
        self.health.state().engine = Some(changes.clone());
        // The search is bounded in steps and never times out, but alerts expect the series.
        for kind in ["single", "multi"] {
            let name = "karpenter_voluntary_disruption_consolidation_timeouts_total";
            record(Sample::new(Measure::Counter, name, &[("consolidation_type", kind)], 0.0));
        }
        let epoch = Time::now();
        Running {
            executor: Executor::new(&self.api, decoder, self.cloud.clone(), &settings, changes),
            karpenter_version: settings.karpenter_version,
            engine: Engine::new(settings, epoch, random()),
            inbox,
            batch: Vec::new(),
            health: self.health.clone(),
            epoch,
            origin: Instant::now(),
            next_tick: epoch,
            _watches: watches,
        }
    }
}

async fn refresh_control_plane(api: Api, cloud: Cloud) {
    loop {
        sleep(CONTROL_PLANE_REFRESH).await;
        // The watches report an API server that is down.
        let _ = read_control_plane(&api, cloud.as_ref()).await;
    }
}

struct Running {
    engine: Engine,
    karpenter_version: KarpenterVersion,
    executor: Executor,
    inbox: Receiver<Change>,
    batch: Vec<Change>,
    health: Health,
    /// The wall time at `origin`.
    epoch: Time,
    origin: Instant,
    next_tick: Time,
    _watches: JoinSet<()>,
}

impl Running {
    /// Wall time as of the start, advanced by a clock that cannot jump.
    fn now(&self) -> Time {
        self.epoch + self.origin.elapsed()
    }

    /// Lets the engine decide, and starts its effects. Returns how long it can then be left alone.
    async fn act(&mut self) -> Duration {
        let began = Instant::now();
        let (effects, wake) = self.engine.poll(self.now());
        let name = "controller_runtime_reconcile_time_seconds";
        record(Sample::new(Measure::Histogram, name, &[("controller", "engine")], began.elapsed().as_secs_f64()));
        if !effects.is_empty() {
            // If the lease was lost while the engine ran, this future is dropped here, before it acts.
            tokio::task::yield_now().await;
        }
        self.executor.note_pod_count(self.engine.pod_count());
        for effect in effects {
            self.executor.start(effect, self.now());
        }
        self.executor.forget_finished();
        self.report_health();
        wake.unwrap_or(self.next_tick).min(self.next_tick).since(self.now())
    }

    fn report_health(&mut self) {
        let provider = self.engine.provider();
        let problem = self.engine.cloud_problem().map(|problem| format!("cannot use {}: {problem}", provider.title));
        self.health.set_problem(provider.name, problem);
        if self.engine.is_synced() {
            self.health.set_problem("loading", None);
        }
        if self.now() >= self.next_tick {
            for (controller, runs) in self.engine.take_runs() {
                let labels = [("controller", controller), ("result", "success")];
                record(Sample::new(Measure::Counter, "controller_runtime_reconcile_total", &labels, runs as f64));
            }
            self.health.state().last_turn = Some(Instant::now());
            self.next_tick = self.now() + TICK;
        }
    }

    /// Waits up to `idle` for changes, and passes them on. If this is cancelled, none is lost.
    async fn receive(&mut self, idle: Duration) {
        // Running out of time is as good a reason to turn as a message.
        let _ = timeout(idle, self.inbox.recv_many(&mut self.batch, INBOX_SIZE)).await;
        let now = self.now();
        for change in self.batch.drain(..) {
            match change {
                Change::Input(input) => self.engine.handle(now, input),
                Change::WatchProblem(kind, problem) => self.health.set_watch_problem(kind, problem),
                Change::Relist(kind, reply) => _ = reply.send(self.engine.known_objects(kind)),
                Change::Scrape(reply) => {
                    let mut page = Page::default();
                    self.engine.gauges(&mut |name, labels, value| {
                        let mut labels = labels.to_vec();
                        labels.retain(|(label, _)| has_label(self.karpenter_version, name, label));
                        page.gauge(name, &labels, value);
                    });
                    let labels = [("name", "engine"), ("controller", "engine")];
                    page.gauge("workqueue_depth", &labels, self.inbox.len() as f64);
                    // The scraper may have given up.
                    let _ = reply.send(page);
                }
            }
        }
    }

    async fn finish(&mut self) {
        self.engine.stop();
        loop {
            let idle = self.act().await;
            if self.engine.is_stopped() {
                return;
            }
            self.receive(idle).await;
        }
    }
}
