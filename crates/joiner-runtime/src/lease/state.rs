//! Says from outside whether a Lease is held, for the commands that tell a person whether a controller runs.

use std::time::Duration;

use joiner_api::{Time, format_duration};
use serde::Serialize;
use serde_json::Value;

use super::DURATION_SECONDS;
use crate::{Api, ApiError};

/// The reader's clock may be ahead of the holder's, and a standby needs a moment to take over.
const SLACK: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LeaseState {
    /// The lease's namespace and name.
    pub lease: String,
    pub holder: String,
    pub is_held: bool,
    pub renewed_at: Option<Time>,
    #[serde(skip)]
    now: Time,
}

impl LeaseState {
    /// Lists the leases that are not those of nodes.
    pub async fn list(api: &Api) -> Result<Vec<Value>, ApiError> {
        api.items("/apis/coordination.k8s.io/v1/leases?fieldSelector=metadata.namespace!%3Dkube-node-lease").await
    }

    pub fn of(lease: &Value, now: Time) -> Self {
        let text = |pointer: &str| lease.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        let seconds = lease["spec"]["leaseDurationSeconds"].as_u64().unwrap_or(DURATION_SECONDS).min(u32::MAX.into());
        let (holder, renewed_at) = (text("/spec/holderIdentity"), Time::parse(text("/spec/renewTime")));
        Self {
            lease: format!("{}/{}", text("/metadata/namespace"), text("/metadata/name")),
            holder: holder.into(),
            is_held: !holder.is_empty() && renewed_at.is_some_and(|at| now < at + Duration::from_secs(seconds) + SLACK),
            renewed_at,
            now,
        }
    }

    /// Says what has become of a lease that is not held.
    pub fn lapse(&self) -> String {
        let age = self.renewed_at.map(|at| format_duration(Duration::from_secs(self.now.since(at).as_secs())));
        match age {
            Some(age) if self.holder.is_empty() => format!("the lease {} was given up {age} ago", self.lease),
            Some(age) => format!("the lease {} was last renewed {age} ago, by {}", self.lease, self.holder),
            None => format!("the lease {} has never been renewed", self.lease),
        }
    }
}
