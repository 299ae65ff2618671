//! Predictions that must equal Karpenter's, so that a switch changes no decision.

use joiner_api::nodeclass::ClassSpec;
use joiner_ec2::{Overheads, Region, TypeFacts, predict};
use serde_json::{Value, json};

/// Pods, allocatable millicores, allocatable memory in MiB and allocatable storage.
fn predicted(name: &str, mut spec: Value, reserved_enis: i64) -> (i64, i64, f64, i64) {
    for list in ["amiSelectorTerms", "subnetSelectorTerms", "securityGroupSelectorTerms"] {
        spec[list] = json!([]);
    }
    let (region, spec): (_, ClassSpec) = (Region::built_in(), serde_json::from_value(spec).unwrap());
    let facts = region.types.iter().find(|facts| facts.name == name).unwrap();
    let room = predict(facts, &spec, Overheads { reserved_enis, ..Overheads::default() }).allocatable;
    (room.pods, room.cpu, room.memory as f64 / f64::from(1 << 20), room.storage)
}

#[test]
fn allocatable_is_as_karpenter_predicts() {
    assert_eq!(predicted("m5.large", json!({}), 0), (29, 1930, 6903.0, 17 << 30));
    assert_eq!(predicted("m5.large", json!({"amiFamily": "Windows2022"}), 0), (110, 1930, 6012.0, 44 << 30));
    let bottlerocket = json!({"amiFamily": "Bottlerocket", "kubelet": {"maxPods": 110, "podsPerCore": 1}});
    assert_eq!(predicted("m5.large", bottlerocket, 0), (110, 1930, 6012.0, 17 << 30));
    assert_eq!(predicted("c6g.large", json!({}), 0), (29, 1930, 3055.0, 17 << 30));
    assert_eq!(
        predicted("g4dn.8xlarge", json!({"instanceStorePolicy": "RAID0"}), 0),
        (58, 31850, 120_248.0, 808_926_258_176)
    );
    assert_eq!(
        predicted("trn1.2xlarge", json!({"kubelet": {"evictionHard": {"memory.available": "5%"}}}), 1),
        (44, 7910, 27901.5, 17 << 30)
    );
}

#[test]
fn a_type_that_is_newer_than_the_table_still_has_pod_enis() {
    let pod_enis = |name: &str| {
        let facts = TypeFacts { name: name.into(), hypervisor: "nitro".into(), ..TypeFacts::default() };
        predict(&facts, &ClassSpec::default(), Overheads::default()).capacity.get("vpc.amazonaws.com/pod-eni")
    };
    assert_eq!(["m5.large", "g4dn.8xlarge", "t3.large", "t99.large"].map(pod_enis), [9, 58, 0, 0]);
    assert!((1..=9).contains(&pod_enis("m99.large")));
}

#[test]
fn the_built_in_catalogue_has_list_prices_only_and_survives_a_round_trip() {
    let region = Region::built_in();
    assert!(region.types.len() > 1000 && !region.has_spot_prices());
    assert_eq!(Region::parse(&region.to_text()), Ok(region));
}
