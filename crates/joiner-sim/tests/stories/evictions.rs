//! PodDisruptionBudgets that a single replica can never satisfy by itself.

use joiner_sim::{Action, NodeFaults};
use joiner_testkit::*;

use crate::*;

fn keeping_one(app: &str) -> Value {
    disruption_budget(app, 0).with("/spec/maxUnavailable", Value::Null).with("/spec/minAvailable", 1)
}

fn surging() -> Value {
    deployment("web", 1, "1", "1Gi").with("/spec/template/metadata/annotations/joiner.dev~1surge", "true")
}

#[test]
fn a_surge_gets_the_only_replica_past_its_budget() {
    for budget in [keeping_one("web"), disruption_budget("web", 0)] {
        let run = settles(&[general_pool(&[]), surging(), budget], vec![(120, Action::NewImage)], 600);
        assert_eq!((run.0.figures.launches, run.0.figures.evictions), (2, 1));
        assert!(run.0.figures.moments.iter().all(|moment| moment.seconds < 100 || moment.running_pods > 0));
    }
}

#[test]
fn a_surged_pod_that_is_no_longer_wanted_is_deleted_though_evictions_are_slow() {
    // A webhook has ten seconds by default, and at most thirty.
    for timeout in [10, 30].map(Duration::from_secs) {
        let timeline = vec![
            (100, Action::Nodes(NodeFaults { never_join: true, ..NodeFaults::default() })),
            (120, Action::DeleteNode),
            (700, Action::SlowEvictions { lasts: Duration::from_secs(3600), timeout }),
            (900, scale("web", 0)),
        ];
        let run = play(scenario(&[general_pool(&[]), surging(), keeping_one("web")], timeline, 1200));
        assert!(run.has_event("SurgeTimedOut"));
        assert!(matches!(run.times_of("deleted surged pod")[..], [900..960]), "{timeout:?}");
    }
}

#[test]
fn a_surge_that_cannot_happen_starts_no_replacement() {
    for (web, may_steer) in [(surging().with("/spec/strategy/type", "Recreate"), true), (surging(), false)] {
        let documents = [general_pool(&[]), web, keeping_one("web")];
        let run = play(Scenario { may_steer, ..scenario(&documents, vec![(120, Action::NewImage)], 900) });
        assert!(run.0.figures.launches == 1 && run.said("allows no eviction"));
    }
}

#[test]
fn no_spare_is_bought_for_a_pod_that_its_budget_pins_until_its_workload_grows() {
    let pool = pool("default", &[types(&["m5.large"])]).with("/spec/template/spec/expireAfter", "20m");
    let run = play(scenario(
        &[pool, deployment("db", 1, "1500m", "1Gi"), keeping_one("db")],
        vec![(3000, scale("db", 2))],
        3600,
    ));
    assert_eq!(run.times_of("launched nodeclaim").iter().filter(|at| **at < 3000).count(), 1);
    assert_eq!((run.0.figures.evictions, run.end().running_pods, run.end().nodes), (1, 2, 2));
}

#[test]
fn no_spare_is_kept_for_a_pod_whose_sibling_never_runs() {
    let pool = pool("default", &[types(&["m5.large"])]).with("/spec/template/spec/expireAfter", "20m");
    let giant = deployment("giant", 1, "64", "1Gi").with("/spec/template/metadata/labels/app", "db");
    let run = play(scenario(&[pool, deployment("db", 1, "1500m", "1Gi"), giant, keeping_one("db")], vec![], 3 * 3600));
    assert_eq!((run.0.figures.evictions, run.end().nodes), (0, 1));
}
