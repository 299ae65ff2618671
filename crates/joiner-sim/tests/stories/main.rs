//! Named stories, each run through the whole engine with every invariant checked.

mod aws;
mod devices;
mod disruption;
mod evictions;
mod failing_zones;
mod faults;
mod features;
mod holds;
mod kubelet;
mod lessons;
mod limits;
mod living;
mod provisioning_requests;
mod repair;
mod rollouts;
mod scale_in;
mod scheduler_config;
mod startup;
mod steering;
mod terminate_first;
#[path = "../traces/mod.rs"]
mod traces;
mod unknown_fields;
mod unreadable;
mod versions;
mod volumes;
mod waits;
mod workloads;

use std::time::Duration;

use joiner_api::Condition;
use joiner_api::aws::AWS;
use joiner_model::{Key, Kind, Object};
use joiner_sim::{Action, Moment, Outcome, Scenario, Trace, simulate};
use joiner_testkit::{REGION, With, deployment, manifests};
use serde_json::{Value, json};

const CLASSES: Kind = Kind::NodeClass(&AWS);

struct Run(Outcome);

fn scenario(documents: &[Value], timeline: Vec<(u64, Action)>, seconds: u64) -> Scenario {
    let timeline = timeline.into_iter().map(|(at, action)| (Duration::from_secs(at), action)).collect();
    Scenario { timeline, ..Scenario::new(manifests(documents), REGION.clone(), Duration::from_secs(seconds)) }
}

fn play(scenario: Scenario) -> Run {
    let trace = scenario.trace.clone().or_else(traces::begin);
    let outcome = simulate(Scenario { trace, ..scenario }, &mut |_| {});
    traces::save(&traces::next_name(), outcome.trace.as_ref());
    // Shown only if the test fails.
    for (at, report) in outcome.journal.iter().take(300) {
        println!("{at:.1?} {} {} {:?}", report.message, report.detail, report.fields);
    }
    assert_eq!(outcome.figures.violations, Vec::<String>::new());
    Run(outcome)
}

/// Plays a scenario whose requests and metrics are to be looked at.
fn play_traced(scenario: Scenario) -> Run {
    play(Scenario { trace: Some(Trace::with_lines()), ..scenario })
}

/// By the end, every pod must be running, with nothing leaked, stuck or tainted.
fn settles(documents: &[Value], timeline: Vec<(u64, Action)>, seconds: u64) -> Run {
    play(Scenario { rests_for: Some(Duration::from_secs(60)), ..scenario(documents, timeline, seconds) })
}

fn scale(app: &str, replicas: usize) -> Action {
    Action::Scale { workload: Key::new("default", app), replicas }
}

fn job(template: &str, seconds: u64) -> Action {
    Action::StartJob { template: Key::new("default", template), pods: 1, runs_for: Duration::from_secs(seconds) }
}

fn apply(pool: &Value) -> Action {
    Action::ApplyPool(Box::new(manifests(std::slice::from_ref(pool)).pools.remove(0)))
}

/// A user's merge patch for every object of the kind.
fn edit_all(kind: Kind, patch: Value) -> Action {
    Action::Edit(kind, Key::default(), patch)
}

fn crash(seconds: u64) -> Action {
    Action::Crash { down_for: Duration::from_secs(seconds) }
}

/// Gives every object of the kind a value for `joiner.dev/retry`.
fn retry(kind: Kind) -> Action {
    Action::Edit(kind, Key::default(), json!({"metadata": {"annotations": {"joiner.dev/retry": "1"}}}))
}

fn with_gpus(app: &str, replicas: usize, gpus: usize) -> Value {
    deployment(app, replicas, "1", "1Gi")
        .with("/spec/template/spec/containers/0/resources/requests/nvidia.com~1gpu", gpus)
}

impl Run {
    /// When each report with this headline came, in seconds.
    fn times_of(&self, message: &str) -> Vec<u64> {
        let matching = self.0.journal.iter().filter(|(_, report)| report.message == message);
        matching.map(|(at, _)| at.as_secs()).collect()
    }

    /// A condition of the first object of the kind that has it at the end.
    fn condition_of(&self, kind: Kind, name: &str) -> Option<&Condition> {
        self.0.objects.iter().filter(|(own, ..)| *own == kind).find_map(|(.., object)| object.conditions()?.get(name))
    }

    /// How many lines of the trace have all of these parts.
    fn traced(&self, parts: &[&str]) -> usize {
        let lines = self.0.trace.as_ref().unwrap().lines().lines();
        lines.filter(|line| parts.iter().all(|part| line.contains(part))).count()
    }

    fn has_event(&self, reason: &str) -> bool {
        self.0.journal.iter().any(|(_, report)| report.event.as_deref() == Some(reason))
    }

    fn at(&self, seconds: u64) -> &Moment {
        self.0.figures.moments.iter().find(|moment| moment.seconds >= seconds).unwrap()
    }

    fn end(&self) -> &Moment {
        self.0.figures.moments.last().unwrap()
    }

    fn said(&self, text: &str) -> bool {
        self.0.journal.iter().any(|(_, report)| report.message.contains(text) || report.detail.contains(text))
    }

    /// One field of each launch.
    fn launched(&self, field: &str) -> Vec<&str> {
        let launches = self.0.journal.iter().filter(|(_, report)| report.message == "launched nodeclaim");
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
