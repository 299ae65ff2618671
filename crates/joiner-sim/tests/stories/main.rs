//! Named stories, each run through the whole engine with every invariant checked.

mod aws;
mod disruption;
mod faults;
mod features;

use std::time::Duration;

use joiner_model::Key;
use joiner_sim::{Action, Moment, Outcome, Scenario, simulate};
use joiner_testkit::{REGION, manifests};
use serde_json::Value;

struct Run(Outcome);

fn scenario(documents: &[Value], timeline: Vec<(u64, Action)>, seconds: u64) -> Scenario {
    let timeline = timeline.into_iter().map(|(at, action)| (Duration::from_secs(at), action)).collect();
    Scenario { timeline, ..Scenario::new(manifests(documents), REGION.clone(), Duration::from_secs(seconds)) }
}

fn play(scenario: Scenario) -> Run {
    let outcome = simulate(scenario, &mut |_| {});
    // Shown only if the test fails.
    outcome
        .journal
        .iter()
        .take(300)
        .for_each(|(at, report)| println!("{at:.1?} {} {} {:?}", report.headline, report.detail, report.fields));
    assert_eq!(outcome.figures.violations, Vec::<String>::new());
    Run(outcome)
}

/// By the end, every pod must be running, with nothing leaked, stuck or tainted.
fn settles(documents: &[Value], timeline: Vec<(u64, Action)>, seconds: u64) -> Run {
    play(Scenario { rests_for: Some(Duration::from_secs(60)), ..scenario(documents, timeline, seconds) })
}

fn scale(app: &str, replicas: usize) -> Action {
    Action::Scale { workload: Key::new("default", app), replicas }
}

fn apply(pool: &Value) -> Action {
    Action::ApplyPool(Box::new(manifests(std::slice::from_ref(pool)).pools.remove(0)))
}

impl Run {
    fn at(&self, seconds: u64) -> &Moment {
        self.0.figures.moments.iter().find(|moment| moment.seconds >= seconds).unwrap()
    }

    fn end(&self) -> &Moment {
        self.0.figures.moments.last().unwrap()
    }

    fn said(&self, text: &str) -> bool {
        self.0.journal.iter().any(|(_, report)| report.headline.contains(text) || report.detail.contains(text))
    }

    /// One field of each launch.
    fn launched(&self, field: &str) -> Vec<&str> {
        let launches = self.0.journal.iter().filter(|(_, report)| report.headline == "launched nodeclaim");
        launches
            .flat_map(|(_, report)| &report.fields)
            .filter(|(name, _)| *name == field)
            .map(|(_, value)| value.as_str())
            .collect()
    }

    fn longest_wait(&self) -> f64 {
        self.0.figures.longest_wait_seconds
    }
}
