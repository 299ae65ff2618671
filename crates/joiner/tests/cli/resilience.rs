//! What the commands say of exposed workloads, of nodes with room to spare, and of spot's risk.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;

use serde_json::json;

use crate::*;

#[test]
fn plan_and_status_name_the_workloads_that_one_node_or_zone_holds_whole() {
    let status = joiner("status -f -", taken(&settled())).unwrap();
    assert!(status.contains("All replicas in one zone: 1 of 1 workload with several (default/web)."), "{status}");
    assert!(!joiner("status -f - -n other", taken(&settled())).unwrap().contains("All replicas"));

    let tiny = [general_pool(&[]), deployment("tiny", 2, "100m", "64Mi"), one_per_node("apart", 2)];
    let pair = tiny[1].clone().pod("affinity", affinity("podAffinity", "tiny", "kubernetes.io/hostname"));
    let exposure = |documents: &[Value]| Planned::of(documents).0["exposure"].clone();
    assert_eq!(exposure(&tiny), json!({"workloads": 2, "onOneNode": [], "inOneZone": []}));
    assert_eq!(exposure(&[tiny[0].clone(), pair])["onOneNode"], json!(["default/tiny"]));
}

#[test]
fn explain_says_why_a_node_is_larger_than_its_pods() {
    let mut cluster = settled();
    cluster.machines[0].claim = annotated(cluster.machines[0].claim.clone(), "expected-pods", "5");
    let answer = joiner("explain node node-0 -f -", taken(&cluster)).unwrap();
    assert!(answer.contains("It was launched with room for 5 more pods, because"), "{answer}");
}

const FEED: &str =
    r#"{"spot_advisor": {"us-east-1": {"Linux": {"c6a.xlarge": {"s": 60, "r": 4}, "c6i.xlarge": {"s": 60, "r": 0}}}}}"#;

fn spot_plan(flags: &str) -> Result<String, String> {
    let spot = test("karpenter.sh/capacity-type", "In", &["spot"]);
    let items = [pool("default", &[types(&["c6a.xlarge", "c6i.xlarge"]), spot]), deployment("web", 1, "3", "1Gi")];
    joiner(&format!("plan -{flags}"), json!({"kind": "List", "items": items}).to_string())
}

/// Answers one request on loopback, and returns the URL.
pub fn serve_once(status: &'static str, body: &'static str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/spot-advisor-data.json", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        BufReader::new(&stream).lines().map(Result::unwrap).find(String::is_empty);
        write!(stream, "HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
    });
    url
}

#[test]
fn the_spot_advisors_feed_is_read_from_a_file_or_a_url() {
    assert!(spot_plan("").unwrap().contains("c6a.xlarge"));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("\u{feff}{FEED}\r\n")).unwrap();
    for location in [file.path().display().to_string(), serve_once("200 OK", FEED)] {
        let plan = spot_plan(&format!(" --spot-advisor {location}")).unwrap();
        assert!(plan.contains("c6i.xlarge") && plan.contains("from the Spot Instance Advisor's savings"), "{plan}");
    }
}

#[test]
fn a_feed_that_cannot_be_used_is_named() {
    let cases = [
        ("no-such-feed.json".to_owned(), "cannot open it"),
        (serve_once("404 Not Found", ""), "404"),
        (serve_once("200 OK", "<html>"), "as AWS serves it"),
    ];
    for (location, expected) in cases {
        let error = spot_plan(&format!(" --spot-advisor {location}")).unwrap_err();
        assert!(error.contains(&location) && error.contains(expected), "{error}");
    }
}
