//! Regions other than that of the built-in prices, and AWS's public price list.

use joiner_testkit::*;

use crate::resilience::serve_once;
use crate::*;

/// Only the first row is the usual price of the type.
const PRICE_LIST: &str = r#""FormatVersion","v1.0"
"Disclaimer","For information only, as tested here."
"Publication Date","2026-11-02T18:00:00Z"
"Version","20261102180000"
"OfferCode","AmazonEC2"
"SKU","TermType","Unit","PricePerUnit","Currency","Instance Type","Tenancy","Operating System","CapacityStatus","Pre Installed S/W","Region Code"
"A","OnDemand","Hrs","0.1641600000","USD","c6a.xlarge","Shared","Linux","Used","NA","eu-west-1"
"A","Reserved","Hrs","0.1000000000","USD","c6a.xlarge","Shared","Linux","Used","NA","eu-west-1"
"B","OnDemand","Hrs","0.3481600000","USD","c6a.xlarge","Shared","Windows","Used","NA","eu-west-1"
"C","OnDemand","Hrs","0.1805800000","USD","c6a.xlarge","Dedicated","Linux","Used","NA","eu-west-1"
"D","OnDemand","Hrs","0.0000000000","USD","c6a.xlarge","Shared","Linux","AllocatedCapacityReservation","NA","eu-west-1"
"E","OnDemand","Hrs","0.6441600000","USD","c6a.xlarge","Shared","Linux","Used","SQL Std","eu-west-1"
"#;

fn in_ireland() -> String {
    let pool = general_pool(&[test("topology.kubernetes.io/zone", "In", &["eu-west-1b"])]);
    lines_of(&[pool, deployment("web", 1, "3", "1Gi")])
}

#[test]
fn a_pool_in_another_region_gets_nodes_there_at_estimated_prices() {
    assert_eq!(json("plan -", in_ireland())["nodes"][0]["zone"], "eu-west-1b");
    let text = joiner("plan -", in_ireland()).unwrap();
    assert!(text.contains("For eu-west-1 they are estimates; `joiner catalog --region eu-west-1`"), "{text}");
}

#[test]
fn a_region_has_its_own_zones_and_an_unknown_one_is_refused() {
    let plan = Planned::with_flags("plan - --region sa-east-1", &[general_pool(&[]), web()]);
    let zones = plan.launches("zone");
    assert!(!zones.is_empty() && zones.iter().all(|zone| zone.starts_with("sa-east-1")), "{zones:?}");
    let error = joiner("plan - --region eu-wset-1", in_ireland()).unwrap_err();
    assert!(error.contains("eu-wset-1 is not built in") && error.contains("eu-west-1,"), "{error}");
}

#[test]
fn real_prices_come_from_the_price_list_at_a_url_or_in_a_file() {
    let folder = Folder::with(&[("app.json", &in_ireland())]);
    folder.write("list.csv", format!("\u{feff}{}", PRICE_LIST.replace('\n', "\r\n")));
    for location in [serve_once("200 OK", PRICE_LIST), folder.0.path().join("list.csv").display().to_string()] {
        folder
            .write("catalog.json", joiner(&format!("catalog --region eu-west-1 --price-list {location}"), "").unwrap());
        let plan = folder.json("plan app.json --catalog catalog.json");
        assert_eq!((&plan["usdPerHour"], &plan["prices"]["dated"]), (&0.16416.into(), &"2026-11-02".into()));
        assert!(plan["prices"]["estimatedFor"].is_null());
    }
}

#[test]
fn a_list_that_cannot_be_used_writes_no_catalogue() {
    let cases = [
        (serve_once("403 Forbidden", ""), "403"),
        (serve_once("200 OK", "<html>"), "no price list"),
        (serve_once("200 OK", PRICE_LIST.replace("Tenancy", "Other").leak()), "lacks the column Tenancy"),
        (serve_once("200 OK", PRICE_LIST), "no on-demand Linux price for us-west-2"),
    ];
    for (url, expected) in cases {
        let output = run(&format!("catalog --region us-west-2 --price-list {url}"), "");
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && output.stdout.is_empty() && error.contains(expected), "{error}");
    }
}
