//! Where real nodes differ from the prediction, the prediction is corrected.
//!
//! One node is one sample, so nothing that could keep a pod waiting is believed before a second node confirms it. Every
//! lesson lapses. Lessons are kept in the annotation `joiner.dev/learned`, so that they outlive nodes and the process:
//! those about `capacity` on the class, and those about `taints` and `daemons` on the pool.

mod capacity;
mod daemons;
mod taints;

use std::time::Duration;

use joiner_api::{Meta, NodeClaim, NodePool, Time};
use joiner_model::{Key, Kind, Node, OfferingKey, Pod, Resources};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::capacity::ClassLessons;
use self::daemons::DaemonLessons;
use self::taints::TaintLessons;
pub use self::taints::{TAINT_PATIENCE, undeclared_taints};
use crate::agenda::{Task, minutes};
use crate::{Engine, Report, names};

/// The first release wrote no version.
const VERSION: u32 = 2;
/// How often a pool's lessons are held against its nodes and the clock.
const REVIEW_PERIOD: Duration = minutes(1);

fn read<T: DeserializeOwned>(meta: &Meta) -> Option<T> {
    serde_json::from_str(meta.annotation(names::LEARNED)?).ok()
}

fn write(meta: &mut Meta, lessons: Option<&impl Serialize>) {
    let Some(lessons) = lessons else {
        meta.annotations.remove(names::LEARNED);
        return;
    };
    let mut document = serde_json::json!(lessons);
    document["version"] = VERSION.into();
    meta.annotations.insert(names::LEARNED.into(), document.to_string());
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PoolLessons {
    /// The pool's hash, its class's generation and its `joiner.dev/retry`, with slashes between them.
    basis: String,
    /// When `joiner.dev/retry` last changed. Older nodes are no evidence, or the lessons would come straight back.
    #[serde(skip_serializing_if = "Option::is_none")]
    since: Option<Time>,
    #[serde(flatten)]
    pub taints: TaintLessons,
    #[serde(flatten)]
    daemons: DaemonLessons,
    /// Offerings that were interrupted, and until when the pool has asked to avoid them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub interrupted: Vec<(OfferingKey, Time)>,
}

impl PoolLessons {
    /// What the pool's annotation holds, unless an edit or a retry has outdated that.
    pub fn stored(pool: &NodePool, class_generation: i64) -> Self {
        let retry = pool.metadata.annotation(names::RETRY).unwrap_or_default();
        let basis = format!("{}/{class_generation}/{retry}", pool.spec.template.drift_hash());
        let stored: Self = read(&pool.metadata).unwrap_or_default();
        if stored.basis == basis {
            return stored;
        }
        let is_same_retry = stored.basis.splitn(3, '/').nth(2) == Some(retry);
        Self { basis, since: stored.since.filter(|_| is_same_retry), ..Self::default() }
    }

    /// Whether the pool has a value of `joiner.dev/retry` that has not been acted on.
    pub fn awaits_retry(&self, pool: &NodePool) -> bool {
        self.since.is_none() && pool.metadata.annotation(names::RETRY).is_some()
    }

    pub fn note_retry(&mut self, now: Time) {
        self.since = Some(now);
    }

    pub fn store(&self, meta: &mut Meta) {
        let is_empty = self.taints.is_empty() && self.daemons.is_empty() && self.interrupted.is_empty();
        write(meta, Some(self).filter(|_| !is_empty || self.since.is_some()));
    }

    /// One phrase for each lesson that is in force.
    pub fn describe(&self) -> Vec<String> {
        [self.taints.describe(), self.daemons.describe()].concat()
    }
}

impl Engine {
    /// Each review reads all of the pool's nodes, so in a large cluster it waits for more changes.
    pub(crate) fn review_lessons_soon(&mut self, pool: &str) {
        let pause = Duration::from_millis(200 + self.cluster.nodes.len() as u64);
        self.agenda.at(self.now + pause, Task::Lessons(pool.into()));
    }

    pub(crate) fn review_lessons(&mut self, key: &Key) {
        let Some(pool) = self.cluster.pools.get(key).cloned() else { return };
        let before = self.pool_state(key.name()).predictions();
        self.review_taints(key.name());
        self.review_daemons(key.name());
        self.review_capacity(&pool.class_ref().name.as_str().into());
        let now = self.now;
        let state = self.pool_state(key.name());
        state.startups.expire(now);
        if state.predictions() != before {
            self.prediction_changed();
        }
        self.update_pool_if_lessons_changed(&pool);
        self.agenda.at(now + REVIEW_PERIOD, Task::Lessons(key.clone()));
    }

    fn update_pool_if_lessons_changed(&mut self, pool: &NodePool) {
        let state = self.pool_state(&pool.metadata.name);
        let mut meta = Meta::default();
        state.lessons.store(&mut meta);
        let shown = pool.status.conditions.get(crate::pools::PREDICTED).map_or("", |condition| &condition.message);
        if meta.annotation(names::LEARNED) != pool.metadata.annotation(names::LEARNED) || shown != state.predictions() {
            self.recount(&pool.metadata.name);
        }
    }

    /// The next launch will differ from those that were of no use, so it need not wait.
    fn prediction_changed(&mut self) {
        self.provisioning.promises.forget_explained_refusals();
        self.buffers.forget_futile_launches();
        self.provision_soon();
        self.cluster_changed();
    }

    /// Finds out why a node did not take a pod that it was launched for, and returns that if it can tell.
    pub(crate) fn learn_from_refusal(&mut self, claim: &NodeClaim, node: &Node, pod: &Pod) -> Option<String> {
        let before = self.pool_state(claim.pool()).predictions();
        self.review_daemons(claim.pool());
        let daemon_cause = self.learn_from_daemons(claim, node, pod);
        let cause =
            self.learn_from_taints(claim, node, pod).or_else(|| shortfall(claim, node, pod)).or(daemon_cause)?;
        if self.pool_state(claim.pool()).predictions() != before {
            self.prediction_changed();
        }
        self.recount(claim.pool());
        let report = Report::error("node differs from the prediction")
            .about(Kind::NodeClaim, &claim.metadata)
            .event("PredictionCorrected");
        self.remind(report.detail(format!("the node could not take pod {}: {cause}", pod.key)));
        Some(cause)
    }
}

/// Says which of the pod's resources the node has less of than was predicted.
fn shortfall(claim: &NodeClaim, node: &Node, pod: &Pod) -> Option<String> {
    let predicted = Resources::from(&claim.status.allocatable);
    let (name, _) = pod.spec.requests.iter().find(|(name, _)| node.allocatable.get(name) < predicted.get(name))?;
    let amount = |of: &Resources| Resources::quantity(name, of.get(name));
    Some(format!(
        "it has {} of {name} allocatable, not the {} predicted",
        amount(&node.allocatable),
        amount(&predicted)
    ))
}
