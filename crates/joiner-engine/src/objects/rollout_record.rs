//! Owns the annotation `joiner.dev/rollout-state`, which holds all that a new process needs to go on with a pool's
//! staged rollout. `controllers::rollouts` writes it.

use std::collections::{BTreeMap, BTreeSet};

use joiner_api::{Meta, NodePool, Time};
use joiner_model::{Owner, Pod};
use serde::{Deserialize, Serialize};

use crate::cloud::ImageChoice;
use crate::names;

/// The version goes up only with a change that an older release would misread.
const VERSION: u32 = 1;
/// An object's annotations may take 256 KiB together, so each list in the record has at most this many entries.
pub const MAX_ENTRIES: usize = 1000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RolloutRecord {
    version: u32,
    /// The last value of `joiner.dev/rollout-resume` that has been seen.
    pub resume: String,
    pub last_good: Option<GoodRevision>,
    pub rollout: Option<Rollout>,
}

/// What all of the pool's nodes were last made from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GoodRevision {
    pub revision: String,
    pub images: Option<ImageChoice>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(Default))]
#[serde(rename_all = "camelCase")]
pub struct Rollout {
    /// A digest of all that the new nodes are made from.
    pub revision: String,
    /// A digest of only what the new nodes boot from: the hashes of the pool and the class, and the images.
    pub boot: String,
    /// When the youngest claim from before the rollout was created, by the API server's clock.
    pub after: Time,
    /// Nodes that are younger than this may be as bad as the new ones. They come from a rollout that was cut short, or have
    /// an image that none has tried.
    pub sound_until: Time,
    /// The percentages refer to this many nodes.
    pub pool_size: usize,
    /// The canary is wave 0.
    pub wave: usize,
    /// The zone that the wave keeps to.
    pub zone: Option<String>,
    pub phase: Phase,
    /// When the phase began.
    pub since: Time,
    /// For each workload that had them, how many of its pods were not Ready when the wave began.
    pub broken: BTreeMap<WorkloadRevision, usize>,
    /// The workloads that had a Ready pod on the old nodes that this wave has removed.
    pub moved: BTreeSet<WorkloadRevision>,
    /// The claims on whose nodes pods have failed. They are the first to be replaced.
    pub suspects: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(Default))]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Phase {
    /// Old nodes are replaced until only `leaves` of them are left.
    Replacing {
        leaves: usize,
    },
    /// The new nodes are watched. If the wave's zone is stuck, the next wave takes another.
    Baking {
        is_zone_stuck: bool,
    },
    Halted {
        reason: String,
        message: String,
    },
    /// The revision has passed its stages. The old nodes that something has kept so far go when they can.
    #[cfg_attr(test, default)]
    Finishing,
    /// The pool is back at its last good revision, which needs no stages.
    RollingBack,
}

/// Names the pods of one workload that have the same template. A rollout of the workload itself then shows as another
/// workload, and its failure is not blamed on the nodes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WorkloadRevision(String);

impl WorkloadRevision {
    /// It is `None` for a pod that nothing would start again on another node.
    pub fn of(pod: &Pod) -> Option<Self> {
        let (kind, name) = workload_of(pod)?;
        let revision = ["pod-template-hash", "controller-revision-hash"].iter().find_map(|key| pod.labels.get(*key));
        let text = format!("{}/{kind}/{name}/{}", pod.spec.namespace, revision.map_or("", String::as_str));
        Some(Self(format!("{:010x}", joiner_api::fnv(text.as_bytes()) >> 24)))
    }
}

/// The kind, in lower case, and the name of what keeps the pod running.
pub fn workload_of(pod: &Pod) -> Option<(&str, &str)> {
    match &pod.owner {
        Owner::Node => None,
        Owner::DaemonSet(name) => Some(("daemonset", name)),
        _ => pod.workload(),
    }
}

impl Rollout {
    pub fn is_halted(&self) -> bool {
        matches!(self.phase, Phase::Halted { .. })
    }
}

impl RolloutRecord {
    /// The record of a pool that has had no rollout.
    pub fn new(pool: &NodePool) -> Self {
        Self { version: VERSION, resume: resume_value(pool).into(), last_good: None, rollout: None }
    }

    /// The error says why the annotation cannot be read.
    pub fn of(pool: &NodePool) -> Result<Self, String> {
        let Some(text) = pool.metadata.annotation(names::ROLLOUT_STATE) else { return Ok(Self::new(pool)) };
        let record: Self = serde_json::from_str(text).map_err(|error| error.to_string())?;
        if record.version != VERSION {
            return Err(format!("it has version {}, and this release reads only {VERSION}", record.version));
        }
        Ok(record)
    }

    pub fn put_on(&self, meta: &mut Meta) {
        meta.annotations.insert(names::ROLLOUT_STATE.into(), serde_json::json!(self).to_string());
    }

    /// Removing the annotation, as a tool that prunes them may, resumes nothing.
    pub fn is_resumed(&self, pool: &NodePool) -> bool {
        !resume_value(pool).is_empty() && resume_value(pool) != self.resume
    }
}

pub fn resume_value(pool: &NodePool) -> &str {
    pool.metadata.annotation(names::ROLLOUT_RESUME).unwrap_or_default()
}
