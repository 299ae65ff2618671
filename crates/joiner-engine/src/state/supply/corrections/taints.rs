//! Learns the taints that a pool's nodes keep, though its template does not list them. `view::snapshot` adds them to
//! the pool that the solver sees.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{Taint, Time};
use joiner_model::Node;
use serde::{Deserialize, Serialize};

use crate::objects::claims::TAINT_PATIENCE;
use crate::time::{backoff, minutes};

/// A confirmed taint is believed for this long, and then twice as long after each launch that finds it again.
const FIRST_BELIEF: Duration = minutes(5);

const MAX_BELIEF: Duration = minutes(30);

/// Sightings further apart than this have nothing to do with each other.
const SIGHTING_LIFETIME: Duration = minutes(120);

/// How many nodes in a row had a taint. Each was launched after the one before had shown it.
#[derive(Default, Serialize, Deserialize)]
struct Sightings {
    count: u32,
    last: Time,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TaintCorrections {
    /// The taints that are believed, each with when it was last seen.
    taints: Vec<(Taint, Time)>,
    /// The sightings are listed by the taint's key.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    taint_sightings: BTreeMap<String, Sightings>,
}

impl TaintCorrections {
    pub fn is_empty(&self) -> bool {
        self.taints.is_empty() && self.taint_sightings.is_empty()
    }

    fn believed_until(&self, taint: &Taint, seen: Time) -> Time {
        let count = self.taint_sightings.get(&taint.key).map_or(0, |sightings| sightings.count);
        seen + backoff(count.saturating_sub(1), FIRST_BELIEF, MAX_BELIEF)
    }

    pub fn believed(&self, now: Time) -> Vec<Taint> {
        let current = self.taints.iter().filter(|(taint, seen)| now < self.believed_until(taint, *seen));
        current.map(|(taint, _)| taint.clone()).collect()
    }

    pub fn describe(&self) -> Vec<String> {
        let describe = |(taint, seen): &(Taint, Time)| {
            format!("new nodes are expected to have the taint {taint}, until {}", self.believed_until(taint, *seen))
        };
        self.taints.iter().map(describe).collect()
    }

    pub fn record(&mut self, now: Time, taint: &Taint, launched: Time) {
        let sightings = self.taint_sightings.entry(taint.key.clone()).or_default();
        // One event can taint all the nodes of a plan, so they count once. Creation times are cut to the second.
        if launched + Duration::from_secs(1) < sightings.last {
            return;
        }
        *sightings = Sightings { count: sightings.count.saturating_add(1), last: now };
        if sightings.count >= 2 {
            self.taints.retain(|(known, _)| !known.same_as(taint));
            self.taints.push((taint.clone(), now));
        }
    }

    /// Forgets each taint that has lapsed, or that a recent one of the pool's `nodes` does without.
    pub fn review(&mut self, now: Time, nodes: &[&Arc<Node>]) {
        let is_refuted = |key: &str, seen: Time| {
            nodes.iter().any(|node| {
                let joined = node.metadata.created();
                let is_witness = seen < joined + 2 * TAINT_PATIENCE && joined + TAINT_PATIENCE <= now;
                is_witness && node.taints.iter().all(|taint| taint.key != key)
            })
        };
        let believed = self.believed(now);
        self.taints.retain(|(taint, seen)| believed.contains(taint) && !is_refuted(&taint.key, *seen));
        self.taint_sightings.retain(|key, each| now < each.last + SIGHTING_LIFETIME && !is_refuted(key, each.last));
    }
}
