//! The simulator's own model of workloads, on which the other stories and the figures rest.

use joiner_testkit::*;

use crate::*;

fn roomy_pool() -> Value {
    pool("default", &[types(&["c6a.4xlarge"])]).with("/spec/disruption/consolidateAfter", "Never")
}

fn names_at_the_end(run: &Run) -> Vec<&str> {
    run.0.objects.iter().filter(|(kind, ..)| *kind == Kind::Pod).map(|(_, key, _)| key.name()).collect()
}

#[test]
fn a_job_runs_for_its_time_and_is_pending_while_its_node_boots() {
    let run = settles(&[roomy_pool(), deployment("work", 0, "1", "1Gi")], vec![(10, job("work", 100))], 240);
    assert_eq!([60, 135, 165].map(|second| run.at(second).running_pods), [1, 1, 0]);
    assert!((run.0.figures.pod_seconds_pending - run.longest_wait() - 1.0).abs() <= 1.0);
}

#[test]
fn a_rollout_replaces_every_pod_within_its_strategy() {
    let surging = json!({"rollingUpdate": {"maxSurge": 2, "maxUnavailable": 0}});
    for (strategy, fewest_running, most_pods) in
        [(Value::Null, 6, 10), (surging, 8, 10), (json!({"type": "Recreate"}), 0, 8)]
    {
        let documents = [roomy_pool(), deployment("web", 8, "1", "1Gi").with("/spec/strategy", strategy)];
        let plain = scenario(&documents, vec![(100, Action::Rollout(Key::new("default", "web")))], 240);
        let run = play(Scenario { pod_start: Duration::from_secs(10), ..plain });
        let during = || run.0.figures.moments.iter().filter(|moment| moment.seconds > 100);
        assert_eq!(during().map(|moment| moment.running_pods).min(), Some(fewest_running));
        assert_eq!(during().map(|moment| moment.running_pods + moment.pending_pods).max(), Some(most_pods));
        assert_eq!((run.0.bindings.len(), run.end().running_pods), (16, 8));
        assert_eq!(run.0.figures.outage_seconds > 0.0, fewest_running == 0);
    }
}

#[test]
fn a_scale_in_takes_the_youngest_pods() {
    let timeline = vec![(600, scale("web", 6)), (620, scale("web", 2))];
    let run = settles(&[roomy_pool(), deployment("web", 2, "1", "1Gi")], timeline, 720);
    assert_eq!(names_at_the_end(&run), ["web-1", "web-2"]);
}

#[test]
fn an_urgent_pod_preempts_unless_its_class_forbids_that() {
    for (policy, is_bound_at_once) in [("PreemptLowerPriority", true), ("Never", false)] {
        let class =
            json!({"kind": "PriorityClass", "metadata": {"name": "urgent"}, "value": 10, "preemptionPolicy": policy});
        let urgent = deployment("urgent", 0, "10", "1Gi").pod("priorityClassName", "urgent");
        let documents = [roomy_pool(), class, urgent, deployment("batch", 1, "10", "1Gi")];
        let run = settles(&documents, vec![(100, scale("urgent", 1))], 300);
        let (bound, ..) = run.0.bindings.iter().find(|(_, pod, _)| pod.name().starts_with("urgent")).unwrap();
        assert_eq!(bound.as_secs() < 105, is_bound_at_once, "{policy}");
        assert_eq!(run.0.figures.launches, 2);
    }
}
