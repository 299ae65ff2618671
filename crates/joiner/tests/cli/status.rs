use joiner_testkit::*;
use serde_json::json;

use crate::*;

/// A rollout, an exclusion, a claim with no node, a pool with no class, and pending pods.
pub fn eventful() -> Stored {
    let mut cluster = settled();
    let excluded = condition(
        "AllOfferingsUsable",
        "False",
        "InsufficientCapacity",
        "c6a.large in us-east-1b until 2026-01-05T10:03:00Z",
    );
    cluster.others[1] = general_pool(&[]).with("/spec/limits/cpu", 100).with("/status/conditions", json!([excluded]));
    cluster.machines[0].claim["status"]["conditions"]
        .as_array_mut()
        .unwrap()
        .push(condition("Drifted", "True", "AMIDrift", ""));
    let booting = StoredMachine::new("booting", &general_pool(&[]), "c6a.large", "us-east-1c").claim;
    cluster.others.extend([
        booting
            .with("/status/conditions", json!([condition("Launched", "True", "Launched", "")]))
            .with("/status/nodeName", ""),
        pool("orphan", &[]).pod("nodeClassRef/name", "gone"),
        stored_pod(&web(), 6, None),
        stored_pod(&deployment("huge", 1, "900", "1Gi").with("/metadata/namespace", "jobs"), 0, None),
    ]);
    cluster
}

#[test]
fn a_status_shows_pools_nodes_pending_pods_and_the_bill() {
    let input = taken(&eventful());
    let lines = ["status -f -", "status -f - -o wide -n jobs -l kubernetes.io/hostname=node-0"];
    insta::assert_snapshot!(lines.map(|line| joiner(line, &input).unwrap()).join("\n"));
    let status = json(lines[0], &input);
    assert_eq!(
        (&status["usdPerHour"], &status["pools"][0]["drifted"], &status["pending"][1]["code"]),
        (&json!(0.5355), &json!(1), &json!("TooLarge"))
    );
}
