//! What the controller is really doing, as far as the cluster shows: its lease, its Events, its pools' conditions and the
//! claims under way. `status` and `explain` lead with this, since a preview only says what a healthy controller would do.

use std::collections::BTreeMap;
use std::time::Duration;

use joiner_api::{NodeClaim, NodePool, Status, Time};
use joiner_engine::{Preview, names};
use joiner_manifests::text;
use joiner_model::{Key, Pod};
use joiner_runtime::{Api, LeaseState};
use serde_json::Value;

use crate::output::{counted, roughly};
use crate::status::awaited;

/// A controller that works creates a claim for a pod well within this time.
const PATIENCE: Duration = Duration::from_secs(60);
/// A lasting state is reported again within this time, so an older Event is history.
const EVENT_LIFETIME: Duration = Duration::from_mins(15);
/// Each of these conditions, while it is false, says that a pool's launches are in trouble.
const LAUNCH_CONDITIONS: [(&str, &str); 2] =
    [(names::LAUNCHABLE, "has exclusions"), ("NodeRegistrationHealthy", "launches nodes that fail")];

/// The autoscalers' leases. Whoever may not list leases gets an answer without them.
pub async fn leases(api: &Api) -> Vec<Value> {
    let mut all = LeaseState::list(api).await.unwrap_or_default();
    all.retain(|lease| ["karpenter", "joiner"].iter().any(|word| text(lease, "/metadata/name").contains(word)));
    all
}

/// The controller's latest warning of each reason about each object. Joiner signs its Events as Karpenter does.
pub async fn events(api: &Api) -> Vec<Value> {
    let mut latest: BTreeMap<[String; 4], Value> = BTreeMap::new();
    let each = |json: &str| {
        let event: Value = serde_json::from_str(json).unwrap_or_default();
        let parts = ["/involvedObject/kind", "/involvedObject/namespace", "/involvedObject/name", "/reason"];
        let known = latest.entry(parts.map(|part| text(&event, part).to_owned())).or_default();
        if text(&event, "/lastTimestamp") >= text(known, "/lastTimestamp") {
            *known = event;
        }
        Ok(())
    };
    // Whoever may not list Events gets an answer without them.
    let _ = api.list("/api/v1/events", "&fieldSelector=type%3DWarning,source%3Dkarpenter", each).await;
    latest.into_values().collect()
}

pub struct Activity<'a> {
    /// The lease that was renewed last, if any could be read.
    pub lease: Option<LeaseState>,
    events: &'a [Value],
    now: Time,
}

impl<'a> Activity<'a> {
    pub fn new(leases: &[Value], events: &'a [Value], now: Time) -> Self {
        let lease =
            leases.iter().map(|lease| LeaseState::of(lease, now)).max_by_key(|state| (state.is_held, state.renewed_at));
        Self { lease, events, now }
    }

    pub fn outage(&self) -> Option<String> {
        let lease = self.lease.as_ref().filter(|lease| !lease.is_held)?;
        Some(format!("No controller is running: {}. Until one does, nothing is launched or removed.", lease.lapse()))
    }

    /// The recent warnings about an object, with the latest first.
    pub fn warnings_about(&self, kind: &str, key: &Key) -> Vec<String> {
        let is_about = |event: &&Value| {
            let part = |name: &str| event["involvedObject"][name].as_str().unwrap_or_default();
            (part("kind"), part("namespace"), part("name")) == (kind, key.namespace(), key.name())
        };
        let about = self.events.iter().filter(is_about);
        let mut aged: Vec<_> = about
            .filter_map(|event| Some((self.now.since(Time::parse(text(event, "/lastTimestamp"))?), event)))
            .collect();
        aged.retain(|(age, _)| *age < EVENT_LIFETIME);
        aged.sort_by_key(|(age, _)| *age);
        let describe = |(age, event): (Duration, &Value)| {
            let (reason, message) = (text(event, "/reason"), text(event, "/message").trim_end_matches('.'));
            format!("Event {reason} on {kind} {key}, {} ago: {message}.", roughly(age))
        };
        aged.into_iter().map(describe).collect()
    }

    /// How long a pod of the cluster's has waited, if that is longer than a launch should take to begin.
    pub fn overdue(&self, pod: &Pod) -> Option<Duration> {
        Some(self.now.since(pod.created))
            .filter(|wait| pod.created != Time::default() && pod.node.is_none() && *wait > PATIENCE)
    }

    /// What the cluster shows to be in the way of a pool's launches.
    pub fn obstacles(&self, preview: &Preview, pool: &NodePool) -> Vec<String> {
        let name = &pool.metadata.name;
        let mut found = Vec::new();
        for (kind, verb) in LAUNCH_CONDITIONS {
            if let Some(condition) = pool.status.conditions.get(kind).filter(|each| each.status == Status::False) {
                let cause = if condition.message.is_empty() { &condition.reason } else { &condition.message };
                found.push(format!("NodePool {name} {verb}: {}.", cause.trim_end_matches('.')));
            }
        }
        let is_stuck = |claim: &&std::sync::Arc<NodeClaim>| {
            !claim.is_launched()
                && claim.status.conditions.get("Launched").is_some_and(|each| each.reason != "AwaitingReconciliation")
        };
        let stuck: Vec<_> = preview.cluster().claims_in(name).filter(is_stuck).collect();
        if let Some(oldest) = stuck.iter().min_by_key(|claim| claim.metadata.created()) {
            let (count, wait) = (counted(stuck.len(), "NodeClaim"), awaited(oldest).unwrap_or_default());
            found.push(format!("NodePool {name} has {count} with no instance; {} waits {wait}.", oldest.metadata.name));
        }
        let events = self.warnings_about("NodePool", &(&pool.metadata).into());
        // The condition has said the same.
        found.extend(events.into_iter().filter(|event| !event.starts_with("Event OfferingsExcluded")).take(1));
        found
    }
}
