//! Folders as they sit in Git, and inputs that a broken pipeline leaves.

use joiner_testkit::*;

use crate::*;

fn named(name: &str) -> String {
    format!("apiVersion: apps/v1\n{}", WEB.replace("web", name))
}

fn checkout() -> Folder {
    Folder::with(&[
        ("pool.json", &general_pool(&[]).to_string()),
        ("plain/web.yaml", &named("web")),
        ("chart/Chart.yaml", "apiVersion: v2\nname: api\nversion: 1.0.0\n"),
        ("chart/values.yaml", "replicas: 2\n"),
        ("chart/templates/api.yaml", &named("api").replace("replicas: 3", "replicas: {{ .Values.replicas }}")),
        ("base/kustomization.yaml", "resources: [worker.yaml]\n"),
        ("base/worker.yaml", &named("worker")),
        ("prod/kustomization.yaml", "resources: [../base]\nreplicas: [{name: worker, count: 7}]\n"),
        ("ci/pipeline.yaml", "steps: [build, test]\n"),
    ])
}

fn pods(folder: &Folder, flags: &str, tools: impl AsRef<std::ffi::OsStr>) -> usize {
    let plan: Value = serde_json::from_str(&folder.run_with_tools(&format!("plan . -o json{flags}"), tools).1).unwrap();
    plan["nodes"].as_array().unwrap().iter().map(|node| node["pods"].as_array().unwrap().len()).sum()
}

#[test]
fn charts_and_kustomizations_are_rendered_by_the_users_tools() {
    let Some(tools) = installed("JOINER_TOOLS") else { return };
    assert_eq!(pods(&checkout(), "", &tools), 3 + 2 + 7);
    assert_eq!(pods(&checkout(), " --exclude chart --exclude prod", &tools), 3 + 3);
}

#[test]
fn without_those_tools_the_plain_files_are_priced_and_the_rest_is_named() {
    let (code, text) = checkout().run("plan .");
    assert!(code == 0 && text.contains("The chart ./chart was skipped: helm is not installed"), "{text}");
    assert!(text.contains("The kustomization ./prod was not rendered"), "{text}");
    assert_eq!(pods(&checkout(), "", ""), 3 + 3);
}

#[test]
fn a_mistake_is_an_error_among_plain_manifests_and_a_warning_in_a_checkout() {
    let mistaken = named("bad").replace("cpu: 1", "cpu: lots");
    let plain = Folder::with(&[("pool.json", &general_pool(&[]).to_string()), ("bad.yaml", &mistaken)]);
    let checkout = checkout();
    checkout.write("bad.yaml", &mistaken);
    for (folder, line, expected) in
        [(&plain, "plan .", 1), (&plain, "plan . --skip-invalid", 0), (&checkout, "plan .", 0)]
    {
        let (code, text) = folder.run(line);
        assert!(code == expected && text.contains("bad.yaml"), "{text}");
    }
}

#[test]
fn an_empty_input_is_a_warning_at_the_top() {
    for input in ["", "---\n# Source: chart/templates/api.yaml\n"] {
        let text = joiner(&format!("plan {POOLS} -"), input).unwrap();
        assert!(text.starts_with("Warning:") && text.lines().next().unwrap().contains("standard input"), "{text}");
    }
}

#[test]
fn an_invisible_character_is_named_when_it_causes_an_error() {
    for (from, to, name) in [("cpu: 1", "cpu: 1\u{200b}", "U+200B"), ("  replicas", "\u{a0}\u{a0}replicas", "U+00A0")] {
        let error = joiner(&format!("plan {POOLS} -"), WEB.replace(from, to)).unwrap_err();
        assert!(error.contains(name), "{error}");
    }
}
