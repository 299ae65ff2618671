//! Predictions that must equal Karpenter's, so that a switch changes no decision.

use joiner_api::nodeclass::ClassSpec;
use joiner_ec2::{Overheads, Region, predict};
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
fn the_built_in_catalogue_has_list_prices_only_and_survives_a_round_trip() {
    let region = Region::built_in();
    assert!(region.types.len() > 1000 && !region.has_spot_prices());
    assert_eq!(Region::parse(&region.to_text()), Ok(region));
}
