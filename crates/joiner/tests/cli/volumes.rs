//! What a plan makes of each kind of volume.

use joiner_api::csi::EBS_DRIVER;
use joiner_api::keys::{HOSTNAME, ZONE};
use joiner_testkit::*;
use serde_json::{Value, json};

use crate::*;

fn only(instance_types: &[&str]) -> Value {
    pool("default", &[types(instance_types)])
}

fn database(replicas: usize, class: &str, size: &str) -> Value {
    stateful(deployment("db", replicas, "200m", "1Gi"), class, size)
}

#[test]
fn each_claim_on_local_disks_gets_a_node_that_has_such_disks() {
    let plan = Planned::of(&[
        only(&["m5.large", "m5d.large", "i4i.large"]),
        ready_made_class("nvme"),
        database(2, "nvme", "300Gi"),
    ]);
    assert_eq!(plan.launches("instanceType"), ["i4i.large", "i4i.large"]);
    let without_disks = Planned::of(&[only(&["m5.large"]), ready_made_class("nvme"), database(1, "nvme", "300Gi")]);
    assert_eq!(without_disks.launches("instanceType"), ["m5.large"]);
}

#[test]
fn free_local_volumes_are_used_first_if_they_are_large_enough() {
    let pool = only(&["i4i.large"]);
    let disks = [("one", "400Gi"), ("two", "10Gi")].map(|(name, size)| volume(name, "nvme", size, HOSTNAME, "old"));
    let rest = [pool.clone(), ready_made_class("nvme"), database(3, "nvme", "300Gi")];
    let plan = Planned::of(&[&written_node("old", &pool, "i4i.large", &[])[..], &disks, &rest].concat());
    // The old node has two volumes, so a new one is expected to have two as well.
    assert_eq!((plan.0["podsOnExistingNodes"].as_u64(), plan.launches("nodePool").len()), (Some(1), 1));
}

#[test]
fn ready_made_volumes_that_are_not_local_decide_the_zone_and_can_run_out() {
    let shares = ["us-east-1b", "us-east-1c"].map(|zone| volume(zone, "shares", "5Gi", ZONE, zone));
    let plan = Planned::of(
        &[&shares[..], &[only(&["m5.large"]), ready_made_class("shares"), database(3, "shares", "1Gi")]].concat(),
    );
    assert_eq!(
        (plan.launches("zone"), plan.refusals()),
        (vec!["us-east-1b".into(), "us-east-1c".into()], vec!["Volume".into()])
    );
}

#[test]
fn a_volume_that_many_pods_share_is_attached_once() {
    let readers = deployment("reader", 50, "50m", "64Mi");
    let plain = Planned::of(&[general_pool(&[]), readers.clone()]);
    let storage = [ebs_volume("disk", "us-east-1b"), bound_claim("data", "disk")];
    let shared = Planned::of(&[&storage[..], &[general_pool(&[]), readers.pod("volumes", mount("data"))]].concat());
    assert_eq!(shared.0["usdPerHour"], plain.0["usdPerHour"]);
}

#[test]
fn shared_volumes_still_use_up_attachments() {
    let mut documents = vec![only(&["m5.4xlarge"])];
    for name in (0..40).map(|index| format!("pair{index}")) {
        let pair = deployment(&name, 2, "10m", "16Mi").pod("volumes", mount(&name));
        documents.extend([ebs_volume(&name, "us-east-1a"), bound_claim(&name, &name), pair]);
    }
    assert_eq!(Planned::of(&documents).launches("zone").len(), 2);
}

#[test]
fn an_ephemeral_volume_follows_its_class_and_of_two_defaults_the_newer() {
    let class = |name: &str, zone: &str, created: &str| {
        storage_class(name, EBS_DRIVER)
            .with("/allowedTopologies", json!([{"matchLabelExpressions": [{"key": ZONE, "values": [zone]}]}]))
            .with("/metadata/annotations/storageclass.kubernetes.io~1is-default-class", "true")
            .with("/metadata/creationTimestamp", created)
    };
    let zone_for = |name: Value| {
        let volumes = scratch("", "1Gi").with("/0/ephemeral/volumeClaimTemplate/spec/storageClassName", name);
        let builds = deployment("build", 2, "100m", "1Gi").pod("volumes", volumes);
        let classes =
            [class("gp2", "us-east-1b", "2024-01-01T00:00:00Z"), class("gp3", "us-east-1c", "2025-01-01T00:00:00Z")];
        Planned::of(&[&classes[..], &[only(&["m5.large"]), builds]].concat()).launches("zone")
    };
    assert_eq!(zone_for(json!("gp2")), ["us-east-1b"]);
    assert_eq!(zone_for(Value::Null), ["us-east-1c"]);
}

#[test]
fn an_ephemeral_volume_ties_no_pod_to_its_zone_or_node() {
    for (key, values) in [(ZONE, ["us-east-1a", "us-east-1b"]), (HOSTNAME, ["n0", "n1"])] {
        let pool = only(&["m5.large"]);
        let build = deployment("build", 2, "200m", "1Gi").pod("volumes", scratch("gp3", "1Gi"));
        let mut documents = vec![pool.clone(), storage_class("gp3", EBS_DRIVER)];
        for (index, zone) in ["us-east-1a", "us-east-1b"].into_iter().enumerate() {
            let machine =
                StoredMachine::new(&format!("n{index}"), &pool, "m5.large", zone).running(&build, index..index + 1);
            let claim = format!("build-7d9f-{index}-scratch");
            documents.extend([
                machine.node,
                volume(&claim, "gp3", "1Gi", key, values[index]),
                bound_claim(&claim, &claim),
            ]);
            documents.extend(machine.pods);
        }
        assert_eq!(Planned::of(&documents).moves().len(), 1, "{key}");
    }
}

#[test]
fn storage_that_has_run_out_takes_no_claim() {
    let pool = pool("default", &[types(&["m5d.large"]), test(ZONE, "In", &["us-east-1a", "us-east-1b"])]);
    let zones_with = |capacity: Value| {
        let rest = [
            pool.clone(),
            driver_with_capacity("lvm"),
            storage_class("fast", "lvm"),
            capacity,
            database(1, "fast", "20Gi"),
        ];
        Planned::of(&[&written_node("old", &pool, "m5d.large", &[])[..], &rest].concat()).launches("zone")
    };
    assert_eq!(zones_with(storage_capacity("fast", "30Gi", HOSTNAME, "old")).len(), 0);
    assert_eq!(zones_with(storage_capacity("fast", "10Gi", HOSTNAME, "old")).len(), 1);
    assert_eq!(
        zones_with(storage_capacity("fast", "30Gi", HOSTNAME, "old").with("/maximumVolumeSize", "5Gi")).len(),
        1
    );
    assert_eq!(zones_with(storage_capacity("fast", "10Gi", ZONE, "us-east-1a")), ["us-east-1b"]);
}

#[test]
fn claims_that_a_cluster_would_bind_at_once_count_as_bound() {
    let claim = volume_claim("data", "", "1Gi");
    let disk = ebs_volume("disk", "us-east-1c");
    let reserved = disk.clone().with("/spec/claimRef", json!({"namespace": "default", "name": "data"}));
    let immediate = storage_class("files", "efs.csi.aws.com")
        .with("/volumeBindingMode", "Immediate")
        .with("/allowedTopologies", json!([{"matchLabelExpressions": [{"key": ZONE, "values": ["us-east-1c"]}]}]));
    let ways = [
        [claim.clone().with("/spec/volumeName", "disk"), disk.clone()],
        [claim.clone(), reserved],
        [claim, disk],
        [volume_claim("data", "files", "1Gi"), immediate],
    ];
    for storage in ways {
        let web = deployment("web", 1, "1", "1Gi").pod("volumes", mount("data"));
        assert_eq!(Planned::of(&[&storage[..], &[only(&["m5.large"]), web]].concat()).launches("zone"), ["us-east-1c"]);
    }
}

#[test]
fn a_drifted_node_with_a_local_volume_stays_and_says_why() {
    let db = deployment("db", 1, "1", "1Gi").pod("volumes", mount("data"));
    let mut machine = StoredMachine::new("old", &only(&["m5.large"]), "m5.large", "us-east-1a").running(&db, 0..1);
    machine.claim["status"]["conditions"].as_array_mut().unwrap().push(condition(
        "Drifted",
        "True",
        "NodePoolDrifted",
        "",
    ));
    let others =
        vec![class(), only(&["m5.large"]), volume("disk", "", "1Gi", HOSTNAME, "old"), bound_claim("data", "disk")];
    let plan = Planned(json("plan -", taken(&Stored { machines: vec![machine], others })));
    assert_eq!(plan.kept(), ["LocalVolume"]);
    assert!(plan.0["consolidation"]["kept"][0]["reason"].as_str().unwrap().contains("default/data"));
}

#[test]
fn pods_that_share_a_claim_on_a_local_disk_share_its_node() {
    let readers = deployment("reader", 5, "50m", "64Mi").pod("volumes", mount("data"));
    let pool = only(&["m5.large", "i4i.large"]);
    let rest = [pool.clone(), ready_made_class("nvme"), volume_claim("data", "nvme", "100Gi"), readers];
    let plan = Planned::of(&[&written_node("old", &pool, "i4i.large", &[])[..], &rest].concat());
    assert_eq!(plan.launches("instanceType"), ["i4i.large"]);
}

#[test]
fn local_volumes_on_nodes_without_instance_store_ask_for_none() {
    let pool = only(&["m5.large", "i4i.large"]);
    let rest = [
        pool.clone(),
        ready_made_class("data"),
        volume("disk", "data", "50Gi", HOSTNAME, "old"),
        database(2, "data", "20Gi"),
    ];
    let plan = Planned::of(&[&written_node("old", &pool, "m5.large", &[])[..], &rest].concat());
    assert_eq!(plan.launches("instanceType"), ["m5.large"]);
}

#[test]
fn a_spread_may_use_any_free_ready_made_volume() {
    let zones = [("a1", "us-east-1a"), ("a2", "us-east-1a"), ("b1", "us-east-1b")];
    let shares = zones.map(|(name, zone)| volume(name, "shares", "5Gi", ZONE, zone));
    let apart = json!([{"topologyKey": ZONE, "labelSelector": {"matchLabels": {"app": "db"}}}]);
    let db = database(2, "shares", "1Gi")
        .pod("affinity/podAntiAffinity/requiredDuringSchedulingIgnoredDuringExecution", apart);
    let plan = Planned::of(&[&shares[..], &[only(&["m5.large"]), ready_made_class("shares"), db]].concat());
    assert_eq!(plan.launches("zone"), ["us-east-1a", "us-east-1b"]);
}

/// The types that replace an oversized node, whose one pod has an ephemeral volume that those nodes can reach.
fn replacements_for_scratch(class: Value, key: &str, value: &str) -> Vec<String> {
    let pool = only(&["m5.large", "m5d.large", "m5d.4xlarge"]);
    let build = deployment("build", 1, "200m", "1Gi").pod("volumes", scratch("scratch", "1Gi"));
    let claim = "build-7d9f-0-scratch";
    let rest = [pool.clone(), class, volume(claim, "scratch", "1Gi", key, value), bound_claim(claim, claim)];
    let plan = Planned::of(&[&written_node("old", &pool, "m5d.4xlarge", &[(&build, 0..1)])[..], &rest].concat());
    plan.moves().iter().flat_map(|each| Planned::column(&each["launches"], "instanceType")).collect()
}

#[test]
fn scratch_space_on_instance_store_moves_only_to_instance_store() {
    assert_eq!(replacements_for_scratch(storage_class("scratch", "lvm"), HOSTNAME, "old"), ["m5d.large"]);
}

#[test]
fn an_ephemeral_volume_of_an_immediate_class_keeps_no_node() {
    let class = storage_class("scratch", "efs.csi.aws.com").with("/volumeBindingMode", "Immediate");
    assert_eq!(replacements_for_scratch(class, ZONE, "us-east-1a"), ["m5.large"]);
}
