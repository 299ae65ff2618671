//! Simulations that starve pods, and timelines from real demand.

use joiner_testkit::*;
use serde_json::json;

use crate::*;

/// Each node of the pool holds one pod.
fn folder(pool_limit: usize) -> Folder {
    let pool = pool("default", &[types(&["c6a.xlarge"])]).with("/spec/limits/cpu", pool_limit);
    Folder::with(&[("app.json", &lines_of(&[pool, deployment("web", 1, "3", "1Gi")]))])
}

/// The pods that run a quarter of an hour into each half hour.
fn running(folder: &Folder, timeline: &str) -> Vec<u64> {
    let run = folder.json(&format!("simulate app.json --timeline {timeline} --duration 90m"));
    let moments = run["moments"].as_array().unwrap();
    let at = |seconds: u64| moments.iter().find(|moment| moment["seconds"].as_u64() >= Some(seconds)).unwrap();
    [900, 2700, 4500].map(|seconds| at(seconds)["runningPods"].as_u64().unwrap()).into()
}

#[test]
fn starved_pods_are_in_the_headline_and_in_a_chart() {
    let folder = folder(8);
    folder.write("peak.yaml", "- {at: 10m, scale: {web: 7}}");
    let line = "simulate app.json --timeline peak.yaml --duration 1h";
    let (_, text) = folder.run(&format!("{line} --report day.html"));
    assert!(
        text.starts_with("Warning: 5 pods never got a node, and waited for up to 49m")
            && text.contains("its limit on cpu"),
        "{text}"
    );
    assert_eq!(folder.json(line)["starved"]["pods"], 5);
    let Some(page) = report::opened(&folder.0.path().join("day.html")) else { return };
    assert!(page.contains("Pending pods") && page.matches("</svg>").count() == 3, "{page}");
}

#[test]
fn replica_counts_come_from_csv_as_people_save_it() {
    let folder = folder(100);
    let saved = [
        "time,web\n0s,2\n30m,5\n1h,1\n",
        "web,Timestamp\n2,0\n5,1800\n1,3600\n",
        "time,default/web\n00:00,2\n00:30,5\n01:00,1",
        "\u{feff}sep=;\r\n\"Time\";\"web\"\r\n2026-01-05 09:00:00;2\r\n2026-01-05 09:30:00;4,2\r\n2026-01-05 10:00:00;1\r\n;\r\n",
        "time\tweb\n1767603600000\t2\n1767604000000\t\n1767605400000\t5\n1767607200000\t1\n",
    ];
    for text in saved {
        folder.write("demand.csv", text);
        assert_eq!(running(&folder, "demand.csv"), [2, 5, 1], "{text}");
    }
    for (row, expected) in [("30m,many", "line 3, web"), ("46027.375,5", "line 3: \"46027.375\" is no time")] {
        folder.write("demand.csv", format!("time,web\n0s,2\n{row}\n"));
        let (code, text) = folder.run("simulate app.json --timeline demand.csv");
        assert!(code == 1 && text.contains(&format!("demand.csv: {expected}")), "{text}");
    }
}

#[test]
fn replica_counts_come_from_a_range_query_of_prometheus() {
    let folder = folder(100);
    let answer = |metric: Value| {
        let values = json!([[1767603600, "2"], [1767605400.5, "5"], [1767606000, "NaN"], [1767607200, "1"]]);
        let result = json!([{"metric": metric, "values": values}]);
        json!({"status": "success", "data": {"resultType": "matrix", "result": result}}).to_string()
    };
    folder.write("query.json", answer(json!({"namespace": "default", "deployment": "web"})));
    assert_eq!(running(&folder, "query.json"), [2, 5, 1]);
    folder.write("query.json", answer(json!({})));
    folder.write("later.yaml", "- {at: 30m, scaleFrom: {file: query.json, workload: web}}");
    assert_eq!(running(&folder, "later.yaml"), [1, 2, 5]);
}

#[test]
fn a_timeline_takes_days_clock_times_and_new_workloads() {
    let folder = folder(100);
    let api = deployment("api", 2, "3", "1Gi");
    folder.write("day.yaml", format!("- {{at: '00:30', apply: [{api}]}}\n- {{at: '0d 01:00', scale: {{api: 4}}}}"));
    assert_eq!(running(&folder, "day.yaml"), [1, 3, 5]);
    let moments = folder.json("simulate app.json --duration 1d")["moments"].clone();
    assert!(moments.as_array().unwrap().last().unwrap()["seconds"].as_u64() > Some(23 * 3600));
}

#[test]
fn entries_after_the_end_are_a_warning() {
    let folder = folder(100);
    folder.write("day.yaml", "- {at: 2h, scale: {web: 30}}");
    let (_, text) = folder.run("simulate app.json --timeline day.yaml --duration 10m");
    assert!(text.starts_with("Warning: The timeline goes on for 1h50m after the end"), "{text}");
}
