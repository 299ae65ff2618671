//! Files in the formats of the first release. They are never written again: every release must read them.

use joiner_api::keys;
use serde_json::json;

use crate::*;

#[test]
fn the_first_snapshot_format_is_read() {
    let plan = json("plan crates/joiner/tests/cli/snapshot-v1.json", "");
    assert_eq!(
        (&plan["before"], &plan["drifted"]),
        (&json!({"nodes": 3, "usdPerHour": 0.459}), &json!({"node-0": "AMIDrift"}))
    );
    assert_eq!((&plan["podsOnExistingNodes"], &plan["unplaced"][0]["pods"]), (&json!(1), &json!(["jobs/huge-7d9f-0"])));
}

#[test]
fn the_first_catalogue_format_is_read() {
    let documents = [
        pool("default", &[test(keys::CAPACITY_TYPE, "In", &["spot", "on-demand"])]),
        deployment("web", 1, "3", "1Gi"),
        deployment("model", 1, "3", "1Gi").pod("containers/0/resources/limits", json!({"nvidia.com/gpu": 1})),
    ];
    let plan = Planned::with_flags("plan - --catalog crates/joiner/tests/cli/catalog-v1.json", &documents);
    assert_eq!(plan.launches("instanceType"), ["c6a.xlarge", "g5.xlarge"]);
    // The first has its lowest spot price in one zone, and the second is offered in only one.
    assert_eq!(plan.launches("zone"), ["us-east-1b", "us-east-1c"]);
    assert_eq!(plan.launches("capacityType"), ["on-demand", "spot"]);
}

#[test]
fn every_field_of_the_first_timeline_format_is_read() {
    let line = "simulate examples/shop --timeline crates/joiner/tests/cli/timeline-v1.yaml --duration 12m";
    let output = joiner(line, "").unwrap();
    let actions: Vec<&str> = output.lines().filter(|line| line.contains("  * ")).collect();
    assert_eq!(
        actions,
        [
            "0:03:00  * shop/checkout is scaled to 20",
            "0:03:00  * shop/search is scaled to 0",
            "0:03:00  * NodePool batch is edited",
            "0:04:00  * Namespace later is applied",
            "0:05:00  * sold out: */us-east-1a/*, c6a.*/spot",
            "0:05:00  * denied by a policy: *.metal",
            "0:05:00  * on a policy's allow-list: m6i.*, c6a.*",
            "0:05:00  * the spot quota is 5 instances",
            "0:06:00  * EC2 recommends a rebalance of up to 1 spot instances",
            "0:06:00  * up to 1 nodes report KernelReady=False",
            "0:06:00  * an instance vanishes",
            "0:06:00  * EC2 warns up to 1 spot instances",
            "0:06:00  * up to 1 instances fail their status checks",
            "0:07:00  * closed by a zonal shift: us-east-1a",
            "0:07:00  * 4 instances are reserved",
            "0:08:00  * a new image is rolled out",
            "0:08:00  * disruption is paused",
            "0:09:30  * the controller crashes, and is down for 30s",
            "0:11:00  * NodePool batch is deleted",
        ]
    );
}
