//! Works out a NodePool's conditions, which the parent module writes. Karpenter's are always present, and Joiner's own
//! only while they are false.

use joiner_api::{Conditions, NodePool, Status};

use crate::names;
use crate::objects::budgets::pool_problem;
use crate::objects::pools::{NO_STATIC_POOLS, PREDICTED};
use crate::options::pool::PoolOptions;
use crate::report::Problem;
use crate::state::supply::pools::{HEALTH, Health, PoolState};
use crate::view::View;

const VALID: &str = "ValidationSucceeded";
const CLASS_READY: &str = "NodeClassReady";

pub fn pool_conditions(pool: &NodePool, known: &PoolState, view: View) -> Conditions {
    let (meta, now) = (&pool.metadata, view.now);
    let mut conditions = pool.status.conditions.clone();
    match joined("NodePoolValidationFailed", pool.problems().iter().map(ToString::to_string).collect()) {
        None => conditions.set_true(meta, now, VALID),
        Some(problem) => conditions.set(meta, now, VALID, Status::False, problem.reason, &problem.message),
    }
    let was_class_ready =
        conditions.is_true(CLASS_READY) && pool.status.node_class_observed_generation == known.class_generation();
    match view.usable_class(&pool.class_ref().name) {
        Ok(_) => conditions.set_true(meta, now, CLASS_READY),
        // A restart must not make a working pool look broken.
        Err(class) if class.is_pending && was_class_ready => {}
        Err(class) => conditions.set(meta, now, CLASS_READY, Status::False, class.reason, &class.message),
    }
    match known.health() {
        Health::Untried => {
            let message = "no node has been launched since the last edit";
            conditions.set(meta, now, HEALTH, Status::Unknown, "AwaitingReconciliation", message);
        }
        Health::Healthy => conditions.set_true(meta, now, HEALTH),
        Health::Failing(message) => conditions.set(meta, now, HEALTH, Status::False, "RegistrationFailed", message),
    }
    for (kind, problem) in own_conditions(pool, known, view) {
        match problem {
            Some(problem) => conditions.set(meta, now, kind, Status::False, problem.reason, &problem.message),
            None => conditions.remove(kind),
        }
    }
    conditions.derive_ready(meta, now, &[VALID, CLASS_READY]);
    conditions
}

fn own_conditions(pool: &NodePool, known: &PoolState, view: View) -> [(&'static str, Option<Problem>); 5] {
    let predictions = known.predictions();
    let backoff = view.in_flight.backoffs.describe(&pool.metadata.name, view.now);
    let disruption_problem =
        pool_problem(pool, view.now).map(|problem| format!("no node is disrupted by choice: {problem}"));
    let mut not_applied = PoolOptions::of(pool).problems();
    if pool.spec.replicas.is_some() && !view.settings.features.static_pools {
        not_applied.push(NO_STATIC_POOLS.into());
    }
    [
        (names::LAUNCHABLE, known.exclusions.summary()),
        (PREDICTED, (!predictions.is_empty()).then(|| Problem::new("Learned", predictions))),
        ("DisruptionProceeding", backoff.map(|backoff| Problem::new("BackingOff", backoff.message))),
        ("DisruptionSettingsValid", disruption_problem.map(|message| Problem::new("InvalidSetting", message))),
        ("SettingsApplied", joined("InvalidSetting", not_applied)),
    ]
}

fn joined(reason: &'static str, messages: Vec<String>) -> Option<Problem> {
    (!messages.is_empty()).then(|| Problem::new(reason, messages.join("; ")))
}
