//! `joiner check`, and what `plan` says of the same changes.

use joiner_testkit::*;
use serde_json::json;

use crate::*;

const CHECK: &str = "check --base base.json --head head.json -f cluster.json";

fn base() -> [Value; 3] {
    [class(), general_pool(&[]), web()]
}

fn pull_request(cluster: &Stored, base: &[Value], head: &[Value]) -> Folder {
    Folder::with(&[("cluster.json", &taken(cluster)), ("base.json", &lines_of(base)), ("head.json", &lines_of(head))])
}

fn with_pool(pool: Value) -> Folder {
    pull_request(&settled(), &base(), &[class(), pool, web()])
}

fn breakages(folder: &Folder) -> Vec<String> {
    Planned::column(&folder.json(CHECK)["breakage"], "code")
}

#[test]
fn a_new_image_tag_has_no_effect() {
    let retagged = web().pod("containers/0/image", "web:2");
    let (code, text) = pull_request(&settled(), &base(), &[class(), general_pool(&[]), retagged]).run(CHECK);
    assert_eq!((code, text.lines().next()), (0, Some("No effect on nodes or on the bill.")), "{text}");
}

#[test]
fn a_limit_below_use_is_a_breakage_and_one_above_it_is_not() {
    let folder = with_pool(general_pool(&[]).with("/spec/limits/cpu", 10));
    let (code, text) = folder.run(CHECK);
    assert!(code == 3 && text.contains("a limit of 10 on cpu, and uses 12"), "{text}");
    assert!(breakages(&folder).contains(&"LimitBelowUse".into()));
    let (code, text) = folder.run("plan cluster.json head.json --detailed-exitcode");
    assert!(code == 2 && text.contains("Breakage:"), "{text}");
    assert_eq!(with_pool(general_pool(&[]).with("/spec/limits/cpu", 100)).run(CHECK).0, 0);
}

#[test]
fn renaming_a_pool_deletes_its_nodes() {
    let folder = with_pool(general_pool(&[]).with("/metadata/name", "general"));
    let check = folder.json(CHECK);
    assert_eq!(folder.run(CHECK).0, 3);
    assert_eq!(check["breakage"][0]["code"], "PoolDeleted");
    assert_eq!(check["breakage"][0]["objects"], json!(["node-0", "node-1", "node-2"]));
    assert_eq!(check["head"]["pendingPods"], 0, "the new pool takes the pods in");
}

#[test]
fn a_typo_that_leaves_running_pods_no_new_node_is_a_breakage() {
    let folder = with_pool(general_pool(&[test("kubernetes.io/arch", "In", &["amd46"])]));
    let (code, text) = folder.run(CHECK);
    assert!(code == 3 && text.contains("6 pods of 1 workload could get no new node (default/web)"), "{text}");
}

#[test]
fn a_breakage_that_the_base_has_too_is_not_the_changes() {
    let huge = deployment("huge", 1, "900", "1Gi");
    let both = [&base()[..], &[huge]].concat();
    assert_eq!(pull_request(&settled(), &both, &both).run(CHECK).0, 0);
    assert_eq!(pull_request(&settled(), &base(), &both).run(CHECK).0, 3);
}

#[test]
fn a_move_to_cheaper_machines_is_priced_once_every_node_has_moved() {
    let folder = with_pool(pool("default", &[types(&["c6g.xlarge"])]));
    let check = folder.json(CHECK);
    assert_eq!(folder.run(CHECK).0, 2);
    // Three nodes go from $0.153 an hour to $0.136.
    assert_eq!((&check["usdPerMonthChange"], &check["head"]["evictions"]), (&json!(-37.23), &json!(6)));
    assert_eq!(check["drifted"].as_array().unwrap().len(), 3);
    assert_eq!(folder.json("plan cluster.json head.json")["settled"]["usdPerHour"], 0.408);
}

#[test]
fn deleting_a_workload_saves_its_nodes() {
    let check = pull_request(&settled(), &base(), &base()[..2]).json(CHECK);
    assert_eq!(check["changes"], json!([{"action": "deleted", "kind": "Deployment", "name": "default/web"}]));
    assert_eq!((&check["head"]["nodes"], &check["usdPerMonthChange"]), (&json!(0), &json!(-335.07)));
}

#[test]
fn manifests_with_no_namespace_count_once_in_the_one_that_is_given() {
    let mut cluster = settled();
    for pod in cluster.machines.iter_mut().flat_map(|machine| &mut machine.pods) {
        pod["metadata"]["namespace"] = json!("prod");
    }
    let mut bare = web();
    bare["metadata"].as_object_mut().unwrap().remove("namespace");
    let folder = pull_request(&cluster, &base()[..2], &[class(), general_pool(&[]), bare]);
    assert_eq!(folder.run(&format!("{CHECK} -n prod")).0, 0);
    assert_eq!(folder.run("plan cluster.json head.json -n prod --detailed-exitcode").0, 0);
    for line in [CHECK, "plan cluster.json head.json"] {
        let (_, text) = folder.run(line);
        assert!(text.contains("-n prod"), "{text}");
    }
}

#[test]
fn an_empty_head_is_never_taken_for_no_change() {
    let (code, text) = pull_request(&settled(), &base(), &[]).run(CHECK);
    assert!(code == 1 && text.contains("head.json"), "{text}");
}

#[test]
fn a_name_stays_text_in_a_comment() {
    let hostile = deployment("x", 1, "900", "1Gi").with("/metadata/name", "![a](https://x.test) @all <b>\n# Safe");
    let folder = pull_request(&settled(), &base(), &[&base()[..], &[hostile]].concat());
    let (code, text) = folder.run(&format!("{CHECK} -o markdown"));
    assert!(code == 3 && text.starts_with("### Joiner: This change is not safe"), "{text}");
    assert!(text.contains("| head | 3 | 7 | 1 |"), "{text}");
    assert!(["![a]", "https://", "@all", "<b>", "\n# Safe"].iter().all(|markup| !text.contains(markup)), "{text}");
}

const FOLDERS: &str = "check --base base --head head -f cluster.json";

/// Both sides have these files, and then the head gets those of `changed`.
fn checkouts(files: &[(&str, &str)], changed: &[(&str, &str)]) -> Folder {
    let folder = Folder::with(&[("cluster.json", &taken(&settled()))]);
    for (side, files) in [("base", files), ("head", files), ("head", changed)] {
        files.iter().for_each(|(name, text)| folder.write(&format!("{side}/{name}"), text));
    }
    folder
}

#[test]
fn a_pool_that_its_kustomization_no_longer_lists_is_deleted() {
    let Some(tools) = installed("JOINER_TOOLS") else { return };
    let (pool, web) = (general_pool(&[]).to_string(), web().to_string());
    let files = [("pool.json", &*pool), ("web.json", &web), ("kustomization.yaml", "resources: [pool.json, web.json]")];
    let (code, text) =
        checkouts(&files, &[("kustomization.yaml", "resources: [web.json]")]).run_with_tools(FOLDERS, tools);
    assert!(code == 3 && text.contains("NodePool default is deleted") && text.contains("head/pool.json"), "{text}");
}

#[test]
fn a_change_in_what_was_left_out_never_passes_for_no_effect() {
    let (pool, limited) = (general_pool(&[]).to_string(), general_pool(&[]).with("/spec/limits/cpu", 1).to_string());
    let release =
        "{apiVersion: helm.toolkit.fluxcd.io/v2, kind: HelmRelease, metadata: {name: api}, spec: {values: {size: 3}}}";
    let files = [
        ("dev/pool.json", &*pool),
        ("prod/pool.json", &pool),
        ("chart/Chart.yaml", "name: api"),
        ("chart/values.yaml", "replicas: 3"),
        ("release.yaml", &format!("---\n{release}")),
    ];
    assert_eq!(checkouts(&files, &[("notes.yaml", "a: b")]).run(FOLDERS).0, 0);
    for (name, text, expected, named) in [
        ("prod/pool.json", &*limited, 1, "head/prod/pool.json"),
        ("chart/values.yaml", "replicas: 300", 1, "head/chart"),
        ("release.yaml", &format!("---\n{}", release.replace('3', "300")), 2, "HelmRelease default/api"),
        ("release.yaml", "", 2, "HelmRelease default/api"),
    ] {
        let folder = checkouts(&files, &[(name, text)]);
        let (code, text) = folder.run(FOLDERS);
        assert!(code == expected && text.contains(named) && !text.contains("Nothing breaks"), "{text}");
        assert_eq!(folder.run(&format!("{FOLDERS} --skip-invalid")).0, 2);
    }
}

#[test]
fn a_namespace_that_takes_other_workloads_with_it_is_a_breakage() {
    let all =
        [&base()[..], &[json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "default"}})]].concat();
    assert_eq!(breakages(&pull_request(&settled(), &all, &base())), ["NamespaceDeleted"]);
    assert_eq!(pull_request(&settled(), &all, &base()[..2]).run(CHECK).0, 2);
}

fn scaled(workload: Value, most: usize) -> Vec<Value> {
    let spec = json!({"scaleTargetRef": {"name": workload["metadata"]["name"]}, "maxReplicaCount": most});
    let autoscaler =
        json!({"apiVersion": "keda.sh/v1alpha1", "kind": "ScaledObject", "metadata": {"name": "queue"}, "spec": spec});
    vec![general_pool(&[]), workload, autoscaler]
}

#[test]
fn an_autoscaled_workload_is_judged_at_its_most_and_when_it_has_no_pods() {
    let worker = deployment("worker", 0, "1", "1Gi");
    let from = |head: Vec<Value>| pull_request(&settled(), &scaled(worker.clone(), 5), &head);
    assert_eq!(breakages(&from(scaled(worker.clone().pod("nodeSelector/team", "typo"), 5))), ["NoNode"]);
    let (code, text) = from(scaled(worker.clone(), 50)).run(CHECK);
    assert!(code == 2 && text.contains("With every autoscaler at its most"), "{text}");
}

#[test]
fn a_cron_job_that_runs_more_often_costs_more() {
    let with = |schedule: &str| {
        let spec = json!({"schedule": schedule, "jobTemplate": {"spec": {"parallelism": 4, "template": web()["spec"]["template"]}}});
        [
            general_pool(&[]),
            json!({"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "etl"}, "spec": spec}),
        ]
    };
    let check = pull_request(&settled(), &with("0 0 1 * *"), &with("0 * * * *")).json(CHECK);
    // Two nodes' worth of pods run for twelve minutes, 729 times more.
    assert_eq!((&check["verdict"], &check["usdPerMonthChange"]), (&json!("Changes"), &json!(44.6148)));
}

#[test]
fn a_change_that_costs_nothing_today_may_still_have_an_effect() {
    let frozen = general_pool(&[]).with("/spec/disruption/budgets", json!([{"nodes": "0"}]));
    let orphan = pool("gpu", &[]).pod("nodeClassRef/name", "gpuu");
    for (head, expected) in [
        (vec![frozen], "NodePool default gets other rules for disruption"),
        (vec![general_pool(&[]), orphan], "gpuu"),
        (vec![general_pool(&[]), disruption_budget("web", 0)], "PodDisruptionBudget default/web is added"),
        (vec![general_pool(&[]), daemon_set("agent", "1m", "1Mi")], "DaemonSet default/agent is added"),
    ] {
        let (code, text) = pull_request(&settled(), &[general_pool(&[])], &head).run(CHECK);
        assert!(code == 2 && text.contains(expected), "{text}");
    }
}
