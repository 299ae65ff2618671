//! Leader election on Karpenter's own Lease, so that the two never act at once. It trusts no clock but this process's:
//! a lease has lapsed when it has been seen unchanged for its whole duration.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout_at};

use crate::flags::Flags;
use crate::health::Health;
use crate::{Api, ApiError};

const DURATION_SECONDS: u64 = 15;
/// A leader that has not renewed for this long stops acting, well before another may start.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);

pub struct Lease {
    api: Api,
    collection: String,
    name: String,
    identity: String,
    /// The last resource version, and when it was first seen.
    seen: (Value, Instant),
}

impl Lease {
    pub fn new(api: Api, flags: &Flags, nonce: u64) -> Self {
        let given = [Some(flags.leader_election_namespace.clone()), std::env::var("SYSTEM_NAMESPACE").ok()];
        let namespace = given.into_iter().flatten().find(|name| !name.is_empty()).unwrap_or(api.namespace().into());
        let identity = format!("{}_{nonce:x}", std::env::var("HOSTNAME").unwrap_or("joiner".into()));
        let collection = format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases");
        Self {
            api,
            collection,
            name: flags.leader_election_name.clone(),
            identity,
            seen: (Value::Null, Instant::now()),
        }
    }

    /// Takes or renews the lease if it may; with `release`, gives it up instead.
    async fn try_write(&mut self, release: bool) -> Result<bool, ApiError> {
        let (path, now) = (format!("{}/{}", self.collection, self.name), format!("{:.6}", jiff::Timestamp::now()));
        let mut spec = json!({"holderIdentity": if release { "" } else { &self.identity }, "leaseDurationSeconds": DURATION_SECONDS, "renewTime": now});
        let current = match self.api.json("GET", &path, None).await {
            Err(ApiError { code: Some(404), .. }) => {
                return self
                    .api
                    .json("POST", &self.collection, Some(&json!({"metadata": {"name": self.name}, "spec": spec})))
                    .await
                    .map(|_| true);
            }
            other => other?,
        };
        let (version, holder) =
            (&current["metadata"]["resourceVersion"], current["spec"]["holderIdentity"].as_str().unwrap_or_default());
        if self.seen.0 != *version {
            self.seen = (version.clone(), Instant::now());
        }
        if holder != self.identity {
            let duration =
                Duration::from_secs(current["spec"]["leaseDurationSeconds"].as_u64().unwrap_or(DURATION_SECONDS));
            if release || !holder.is_empty() && self.seen.1.elapsed() < duration {
                return Ok(false);
            }
            spec["acquireTime"] = json!(now);
            spec["leaseTransitions"] = json!(current["spec"]["leaseTransitions"].as_u64().unwrap_or(0) + 1);
        }
        self.api
            .json("PATCH", &path, Some(&json!({"metadata": {"resourceVersion": version}, "spec": spec})))
            .await
            .map(|_| true)
    }

    /// Returns when the successful try began.
    pub async fn acquire(&mut self, health: &Health) -> Instant {
        loop {
            let began = Instant::now();
            let result = self.try_write(false).await;
            health.set_problem(
                "lease",
                result
                    .as_ref()
                    .err()
                    .filter(|error| error.code != Some(409))
                    .map(|error| format!("cannot use the lease: {error}")),
            );
            if result.is_ok_and(|is_held| is_held) && began.elapsed() < RENEW_DEADLINE {
                return began;
            }
            sleep(RETRY / 4).await;
        }
    }

    /// Returns when the lease can no longer be counted on.
    pub async fn hold(&mut self, mut renewed: Instant) {
        loop {
            let renewal = async {
                sleep(RETRY).await;
                (Instant::now(), self.try_write(false).await)
            };
            match timeout_at(renewed + RENEW_DEADLINE, renewal).await {
                Ok((began, Ok(true))) => renewed = began,
                Ok((_, Err(_))) => {}
                _ => return,
            }
        }
    }

    pub async fn release(&mut self) {
        // If this fails, the lease lapses by itself.
        let _ = tokio::time::timeout(RETRY, self.try_write(true)).await;
    }
}
