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
