//! Leader election on Karpenter's own Lease, so that the two never act at once. It trusts no clock but this process's:
//! a lease has lapsed when it has been seen unchanged for its whole duration.
//!
//! A leader that cannot watch can still launch and drain, whereas a replica that cannot list does nothing at all. So a
//! leader hands over only to a standby that has shown that it can do better:
//!
//! 1. The leader names the kinds that it cannot watch in an annotation on the Lease.
//! 2. A standby that sees this tries the watches itself. If they work, it offers to take over, in a second annotation.
//! 3. The leader sees the offer, stops as it would on SIGTERM, and releases the lease.

pub mod state;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use joiner_api::ProviderInfo;
use joiner_model::{Features, Kind};
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::flags::Flags;
use crate::health::Health;
use crate::{Api, ApiError, watch};

const UNWATCHED: &str = "joiner.dev/unwatched";
const SUCCESSOR: &str = "joiner.dev/successor";
const DURATION_SECONDS: u64 = 15;

#[derive(Clone, Copy)]
struct Timing {
    /// A leader that has not renewed for this long stops acting, well before another may start.
    renew_deadline: Duration,
    /// Between one renewal and the next.
    renew_pause: Duration,
    /// Between a standby's reads, and after a failure.
    retry_pause: Duration,
    /// The limit on one request leaves time for another try, on a new connection, before the deadline.
    request: Duration,
    /// How long a kind must have been stale before the leader asks for a successor.
    unwatched: Duration,
    /// Between a standby's trials of the watches.
    probe_pause: Duration,
}

const TIMING: Timing = Timing {
    renew_deadline: Duration::from_secs(10),
    renew_pause: Duration::from_secs(2),
    retry_pause: Duration::from_millis(500),
    request: Duration::from_secs(4),
    unwatched: Duration::from_secs(30),
    probe_pause: Duration::from_secs(30),
};

#[derive(Clone)]
pub struct Lease {
    api: Api,
    provider: &'static ProviderInfo,
    health: Health,
    timing: Timing,
    collection: String,
    name: String,
    identity: String,
}

/// One spell as the leader. The lease is renewed until this is dropped.
pub struct Term {
    /// A task of its own, so that a busy engine cannot delay a renewal.
    renewals: JoinSet<()>,
    /// Notified once a standby has offered to take over.
    pub successor: Arc<Notify>,
}

impl Term {
    /// Returns when the lease can no longer be counted on.
    pub async fn lost(&mut self) {
        self.renewals.join_next().await;
    }
}

/// What a standby remembers from one read to the next.
struct Vigil {
    version: Value,
    /// When that resource version was first seen.
    since: Instant,
    /// The trial of the watches, while one is under way.
    probe: JoinSet<()>,
    next_probe: Instant,
}

enum Renewal {
    Renewed { has_successor: bool },
    Taken,
}

fn holder(lease: &Value) -> &str {
    lease["spec"]["holderIdentity"].as_str().unwrap_or_default()
}

fn annotation<'a>(lease: &'a Value, key: &str) -> Option<&'a str> {
    lease["metadata"]["annotations"][key].as_str()
}

fn spec(holder: &str) -> Value {
    let now = format!("{:.6}", jiff::Timestamp::now());
    json!({"holderIdentity": holder, "leaseDurationSeconds": DURATION_SECONDS, "renewTime": now})
}

fn no_annotations() -> Value {
    json!({UNWATCHED: null, SUCCESSOR: null})
}

impl Lease {
    /// `api` must not be paced, or a burst of other requests could cost the lease.
    pub fn new(api: Api, health: Health, flags: &Flags, provider: &'static ProviderInfo, nonce: u64) -> Self {
        let given = [Some(flags.leader_election_namespace.clone()), std::env::var("SYSTEM_NAMESPACE").ok()];
        let namespace = given.into_iter().flatten().find(|name| !name.is_empty()).unwrap_or(api.namespace().into());
        Self {
            api,
            provider,
            health,
            timing: TIMING,
            collection: format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"),
            name: flags.leader_election_name.clone(),
            identity: format!("{}_{nonce:x}", std::env::var("HOSTNAME").unwrap_or("joiner".into())),
        }
    }

    async fn request(&self, method: &str, path: &str, body: Option<&Value>) -> Result<Value, ApiError> {
        let mut api = self.api.clone();
        api.limits.request = self.timing.request;
        api.json(method, path, body).await
    }

    fn path(&self) -> String {
        format!("{}/{}", self.collection, self.name)
    }

    /// Returns `None` if there is no Lease.
    async fn read(&self) -> Result<Option<Value>, ApiError> {
        match self.request("GET", &self.path(), None).await {
            Ok(lease) => Ok(Some(lease)),
            Err(ApiError { code: Some(404), .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }

    async fn create(&self) -> Result<(), ApiError> {
        let lease = json!({"metadata": {"name": self.name}, "spec": spec(&self.identity)});
        self.request("POST", &self.collection, Some(&lease)).await?;
        Ok(())
    }

    /// Fails with 409 if the Lease has changed since `current` was read.
    async fn patch(&self, current: &Value, annotations: Value, spec: Value) -> Result<(), ApiError> {
        let metadata = json!({"resourceVersion": current["metadata"]["resourceVersion"], "annotations": annotations});
        self.request("PATCH", &self.path(), Some(&json!({"metadata": metadata, "spec": spec}))).await?;
        Ok(())
    }

    /// Stands by until this replica leads.
    pub async fn acquire(&self) -> Term {
        let now = Instant::now();
        let mut vigil = Vigil { version: Value::Null, since: now, probe: JoinSet::new(), next_probe: now };
        loop {
            let began = Instant::now();
            let mut pause = self.timing.retry_pause;
            match self.try_acquire(&mut vigil).await {
                Ok(true) if began.elapsed() < self.timing.renew_deadline => {
                    self.health.set_problem("lease", None);
                    let mut term = Term { renewals: JoinSet::new(), successor: Arc::default() };
                    term.renewals.spawn(self.clone().hold(began, term.successor.clone()));
                    return term;
                }
                Ok(_) | Err(ApiError { code: Some(409), .. }) => self.health.set_problem("lease", None),
                Err(error) => {
                    self.health.set_problem("lease", Some(format!("cannot use the lease: {error}")));
                    pause = pause.max(error.retry_after);
                }
            }
            sleep(pause).await;
        }
    }

    /// Returns whether this replica now holds the lease.
    async fn try_acquire(&self, vigil: &mut Vigil) -> Result<bool, ApiError> {
        let Some(current) = self.read().await? else {
            self.create().await?;
            return Ok(true);
        };
        if vigil.version != current["metadata"]["resourceVersion"] {
            vigil.version = current["metadata"]["resourceVersion"].clone();
            vigil.since = Instant::now();
        }
        let mut spec = spec(&self.identity);
        if holder(&current) != self.identity {
            let seconds = current["spec"]["leaseDurationSeconds"].as_u64().unwrap_or(DURATION_SECONDS);
            if !holder(&current).is_empty() && vigil.since.elapsed() < Duration::from_secs(seconds) {
                self.start_probe_if_asked(&current, vigil);
                return Ok(false);
            }
            spec["acquireTime"] = spec["renewTime"].clone();
            spec["leaseTransitions"] = json!(current["spec"]["leaseTransitions"].as_u64().unwrap_or(0) + 1);
        }
        self.patch(&current, no_annotations(), spec).await?;
        Ok(true)
    }

    fn start_probe_if_asked(&self, current: &Value, vigil: &mut Vigil) {
        let Some(names) = annotation(current, UNWATCHED) else { return };
        if annotation(current, SUCCESSOR).is_some() || Instant::now() < vigil.next_probe {
            return;
        }
        vigil.next_probe = Instant::now() + self.timing.probe_pause;
        let mut kinds: Vec<Kind> =
            Features::default().kinds(self.provider).filter(|kind| kind.loss_if_forbidden().is_none()).collect();
        kinds.extend(names.split(',').filter_map(|name| Kind::named(name, self.provider)));
        kinds.sort();
        kinds.dedup();
        let lease = self.clone();
        vigil.probe = JoinSet::new();
        vigil.probe.spawn(async move {
            match lease.offer_if_able_to_watch(kinds).await {
                Ok(()) => tracing::info!("offered to take over from a leader that cannot watch"),
                Err(error) => tracing::error!(%error, "cannot take over from a leader that cannot watch"),
            }
        });
    }

    async fn offer_if_able_to_watch(&self, kinds: Vec<Kind>) -> Result<(), ApiError> {
        let mut probes = JoinSet::new();
        for kind in kinds {
            let api = self.api.clone();
            probes.spawn(async move { watch::probe(&api, kind).await });
        }
        while let Some(outcome) = probes.join_next().await {
            outcome.map_err(|error| ApiError::unanswered(&error))??;
        }
        // This names no resource version, since the leader keeps renewing. An offer that nobody wants is removed.
        let offer = json!({"metadata": {"annotations": {SUCCESSOR: self.identity}}});
        self.request("PATCH", &self.path(), Some(&offer)).await?;
        Ok(())
    }

    /// Returns when the lease can no longer be counted on. `renewed` is when the last successful try began.
    async fn hold(self, mut renewed: Instant, successor: Arc<Notify>) {
        let mut pause = self.timing.renew_pause;
        loop {
            let attempt = async {
                sleep(pause).await;
                (Instant::now(), self.renew().await)
            };
            match timeout_at(renewed + self.timing.renew_deadline, attempt).await {
                Ok((began, Ok(Renewal::Renewed { has_successor }))) => {
                    renewed = began;
                    pause = self.timing.renew_pause;
                    if has_successor {
                        successor.notify_one();
                    }
                }
                // A long `Retry-After` must not use up all the time that is left.
                Ok((_, Err(error))) => pause = error.retry_after.clamp(self.timing.retry_pause, self.timing.request),
                Ok((_, Ok(Renewal::Taken))) | Err(_) => return,
            }
        }
    }

    async fn renew(&self) -> Result<Renewal, ApiError> {
        let Some(current) = self.read().await? else {
            self.create().await?;
            return Ok(Renewal::Renewed { has_successor: false });
        };
        if holder(&current) != self.identity {
            return Ok(Renewal::Taken);
        }
        let unwatched = self.health.kinds_unwatched_for(self.timing.unwatched);
        if unwatched.is_empty() {
            self.patch(&current, no_annotations(), spec(&self.identity)).await?;
            return Ok(Renewal::Renewed { has_successor: false });
        }
        let names: Vec<String> = unwatched.iter().map(Kind::to_string).collect();
        self.patch(&current, json!({UNWATCHED: names.join(",")}), spec(&self.identity)).await?;
        Ok(Renewal::Renewed { has_successor: annotation(&current, SUCCESSOR).is_some() })
    }

    /// If this fails, the lease lapses by itself.
    pub async fn release(&self) {
        let tries = async {
            // A last renewal may still have been on its way.
            while let Err(ApiError { code: Some(409), .. }) = self.try_release().await {
                sleep(self.timing.retry_pause).await;
            }
        };
        let _ = timeout(self.timing.request, tries).await;
    }

    async fn try_release(&self) -> Result<(), ApiError> {
        match self.read().await? {
            Some(current) if holder(&current) == self.identity => {
                self.patch(&current, no_annotations(), spec("")).await
            }
            _ => Ok(()),
        }
    }
}
