//! Adds pods that keep coming and going to a scenario, while its faults last. That is what makes the engine
//! expect pods and mark surplus nodes.

use std::time::Duration;

use fastrand::Rng;
use joiner_model::Key;

use super::FAULTY_SECONDS;
use crate::{Action, Scenario};

pub fn add_to(scenario: &mut Scenario, rng: &mut Rng) {
    let workload = Key::new("default", "app0");
    let until = FAULTY_SECONDS / 2;
    let (from, gap) = (rng.u64(..until / 2), rng.u64(4..30));
    for second in (0..20).map(|index| from + index * gap).filter(|second| *second < until) {
        let job =
            Action::StartJob { template: workload.clone(), pods: 1, runs_for: Duration::from_secs(rng.u64(20..200)) };
        scenario.timeline.push((Duration::from_secs(second), job));
    }
    if rng.bool() {
        scenario.timeline.push((Duration::from_secs(rng.u64(..until)), Action::Rollout(workload)));
    }
}
