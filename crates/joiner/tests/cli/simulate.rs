use serde_json::Value;

use crate::*;

#[test]
fn a_seed_repeats_a_simulation() {
    let run = |seed: u8| json(&format!("simulate examples/shop --timeline examples/sale-day.yaml --seed {seed}"), "");
    let (first, last) = (run(7), |run: &Value| run["moments"].as_array().unwrap().last().unwrap().clone());
    assert_eq!((last(&first)["pendingPods"].as_u64(), last(&first)["runningPods"].as_u64()), (Some(0), Some(55)));
    assert!(first == run(7) && first != run(8));
}

#[test]
fn a_mistake_in_a_timeline_is_named() {
    let timelines = [
        "- at: 1m\n  scale: {storefrnt: 3}",
        "- at: 1m\n- at: 5 minutes",
        "- at: 1m\n  soldout: []",
        "- at: 1m\n  editPool:\n    batch: {spec: {weight: 0}}",
    ];
    insta::assert_snapshot!(
        timelines.map(|timeline| joiner("simulate examples/shop --timeline -", timeline).unwrap_err()).concat()
    );
}

#[test]
fn a_snapshots_pods_are_simulated_under_their_deployments_name() {
    let folder = tempfile::tempdir().unwrap();
    let timeline = folder.path().join("timeline.yaml");
    std::fs::write(&timeline, "- {at: 3m, scale: {web: 12}}").unwrap();
    let line = format!("simulate - --duration 6m --timeline {}", timeline.display());
    insta::assert_snapshot!(joiner(&line, taken(&settled())).unwrap());
}

#[test]
fn a_timeline_starts_jobs_and_rollouts_and_the_flags_set_their_times() {
    let timeline = "- {at: 5m, rollout: [checkout], startJobs: [{from: checkout, pods: 2, runsFor: 10m}]}";
    let run = |flags: &str| json(&format!("simulate examples/shop --timeline - --duration 20m {flags}"), timeline);
    let (quick, slow) = (run("--boot-time 10s..12s"), run("--boot-time 100s..120s --pod-start-time 30s"));
    let running = |minute: usize| quick["moments"][minute * 12]["runningPods"].as_u64().unwrap();
    assert_eq!([running(10), running(19)], [running(4) + 2, running(4)]);
    assert!(slow["podSecondsPending"].as_f64().unwrap() > 5.0 * quick["podSecondsPending"].as_f64().unwrap());
    let error = joiner("simulate examples/shop --boot-time 70s..30s", "").unwrap_err();
    assert!(error.contains("write the shorter time first"), "{error}");
}
