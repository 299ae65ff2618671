//! Taints that a pool's nodes keep, though its template does not list them.

use std::collections::BTreeMap;
use std::time::Duration;

use joiner_api::{NodeClaim, Taint, TaintEffect, Time, keys};
use joiner_model::{Node, Pod, is_ephemeral};
use serde::{Deserialize, Serialize};

use crate::Engine;
use crate::agenda::{backoff, minutes};

/// A taint that nobody declared may still be one that an agent lifts. After this long it is taken to stay.
pub const TAINT_PATIENCE: Duration = minutes(3);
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
pub struct TaintLessons {
    /// Those that are believed, and when each was last seen.
    taints: Vec<(Taint, Time)>,
    /// By key.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    taint_sightings: BTreeMap<String, Sightings>,
}

impl TaintLessons {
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

    fn record(&mut self, now: Time, taint: &Taint, launched: Time) {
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
}

/// The taints that keep pods off a node, and that neither its claim nor Kubernetes accounts for.
pub fn undeclared_taints<'a>(claim: &'a NodeClaim, node: &'a Node) -> impl Iterator<Item = &'a Taint> {
    node.taints.iter().filter(|taint| {
        let is_declared =
            claim.spec.taints.iter().chain(&claim.spec.startup_taints).any(|listed| listed.same_as(taint));
        let is_system =
            is_ephemeral(taint) || taint.key.starts_with("node.kubernetes.io/") || taint.key == keys::DISRUPTED_TAINT;
        !is_declared && !is_system && taint.effect != TaintEffect::PreferNoSchedule
    })
}

impl Engine {
    /// Returns the cause, if an undeclared taint kept the pod off the node.
    pub(super) fn learn_from_taints(&mut self, claim: &NodeClaim, node: &Node, pod: &Pod) -> Option<String> {
        let taints: Vec<Taint> =
            undeclared_taints(claim, node).map(|taint| Taint { time_added: None, ..taint.clone() }).collect();
        let (taint, now) = (pod.spec.repelled_by(&taints)?, self.now);
        self.pool_state(claim.pool()).lessons.taints.record(now, taint, claim.metadata.created());
        Some(format!("it has the taint {taint}, which its NodePool does not list under taints or startupTaints"))
    }

    /// Forgets each taint that has lapsed, or that a recent node of the pool does without.
    pub(super) fn review_taints(&mut self, pool: &str) {
        let Some(state) = self.pools.get_mut(&pool.into()) else { return };
        let (cluster, now, lessons) = (&self.cluster, self.now, &mut state.lessons.taints);
        let is_refuted = |key: &str, seen: Time| {
            let mut nodes = cluster.claims_in(pool).filter_map(|claim| cluster.node_of(claim));
            nodes.any(|node| {
                let joined = node.metadata.created();
                let is_witness = seen < joined + 2 * TAINT_PATIENCE && joined + TAINT_PATIENCE <= now;
                is_witness && node.taints.iter().all(|taint| taint.key != key)
            })
        };
        let believed = lessons.believed(now);
        lessons.taints.retain(|(taint, seen)| believed.contains(taint) && !is_refuted(&taint.key, *seen));
        lessons.taint_sightings.retain(|key, each| now < each.last + SIGHTING_LIFETIME && !is_refuted(key, each.last));
    }
}
