//! Known hash values. The first three NodePool values were published from live Karpenter clusters.

use joiner_api::Template;
use joiner_api::nodeclass::ClassSpec;
use serde_json::{Value, json};

fn extended(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

fn pool_hash(class: [&str; 3], metadata: Value, spec: Value) -> String {
    let base = json!({"requirements": [], "nodeClassRef": {"group": class[0], "kind": class[1], "name": class[2]}});
    serde_json::from_value::<Template>(json!({"metadata": metadata, "spec": extended(base, spec)}))
        .unwrap()
        .drift_hash()
}

#[test]
fn node_pool_hashes_match() {
    let auto = ["eks.amazonaws.com", "NodeClass", "default"];
    let timed = json!({"expireAfter": "336h", "terminationGracePeriod": "24h"});
    assert_eq!(pool_hash(auto, json!({}), timed.clone()), "4012513481623584108");
    let tainted = extended(timed, json!({"taints": [{"key": "CriticalAddonsOnly", "effect": "NoSchedule"}]}));
    assert_eq!(pool_hash(auto, json!({}), tainted), "4982684901400657622");
    let dedicated = json!({"taints": [{"key": "dedicated", "value": "monitoring", "effect": "NoSchedule"}]});
    let labelled = json!({"labels": {"work_type": "monitoring"}});
    assert_eq!(
        pool_hash(["karpenter.k8s.aws", "EC2NodeClass", "monitoring"], labelled, dedicated),
        "3585001658261092566"
    );

    let class = ["karpenter.k8s.aws", "EC2NodeClass", "default"];
    assert_eq!(pool_hash(class, json!({}), json!({"expireAfter": "43200m"})), "6821555240594823858");
    assert_eq!(pool_hash(class, json!({}), json!({"expireAfter": "Never"})), "17369979337536258260");
    assert_eq!(pool_hash(class, json!({}), json!({"taints": []})), "17700736223175069915");
    assert_eq!(pool_hash(class, json!({"labels": {}}), json!({})), "1287117484082965808");
}

fn class_spec(more: Value) -> ClassSpec {
    let base = json!({
        "role": "node",
        "amiSelectorTerms": [{"alias": "al2023@latest"}],
        "subnetSelectorTerms": [],
        "securityGroupSelectorTerms": [],
    });
    serde_json::from_value(extended(base, more)).unwrap()
}

fn class_hash(more: Value) -> String {
    class_spec(more).drift_hash("Q0E=")
}

/// A build of Karpenter from shortly before 1.15 gave these classes these hashes.
#[test]
fn node_class_hashes_of_version_6_match() {
    let open_kubelet = json!({
        "maxPods": "min(110, vcpus * 10)",
        "registryPullQPS": 17,
        "kubeReserved": {"memory": "(11 * max_pods + 255)", "cpu": "vcpus < 4 && vcpus > 0 ? 80 : 100"},
        "logging": {"verbosity": 3, "format": "text"},
        "memoryThrottlingFactor": 0.8,
        "shutdownGracePeriod": "30s",
    });
    for (more, hash) in [
        (json!({}), "4686788218752640683"),
        (json!({"kubelet": {}}), "4686788218752640683"),
        (json!({"kubelet": {"maxPods": 110}}), "11281691674852204218"),
        (json!({"kubelet": open_kubelet}), "10721854415791193503"),
        (json!({"tags": {"team": "a"}}), "14706450438217772217"),
    ] {
        assert_eq!(class_spec(more).newer_drift_hash("Q0E="), hash);
    }
}

#[test]
fn enclaves_that_are_turned_off_change_only_the_hash_of_version_6() {
    let with = |enabled: bool| class_spec(json!({"enclaveOptions": {"enabled": enabled}}));
    let specs = [class_spec(json!({})), with(false), with(true)];
    let [absent, off, on] = specs.each_ref().map(|spec| spec.drift_hash(""));
    assert!(absent == off && off != on);
    let [absent, off, on] = specs.each_ref().map(|spec| spec.newer_drift_hash(""));
    assert!(absent != off && off != on && absent != on);
}

#[test]
fn node_class_hashes_match() {
    assert_eq!(class_hash(json!({})), "18415161096655864045");
    let disk = |size| json!([{"deviceName": "/dev/xvda", "rootVolume": true, "ebs": {"encrypted": false, "volumeSize": size}}]);
    assert_eq!(class_hash(json!({"tags": {"team": "a"}, "blockDeviceMappings": disk("100Gi")})), "2993815498392655847");
    let kubelet = json!({
        "maxPods": 110,
        "evictionSoft": {"memory.available": "5%"},
        "evictionSoftGracePeriod": {"memory.available": "1m"},
    });
    assert_eq!(class_hash(json!({"kubelet": kubelet})), "12971954961175271331");
    assert_eq!(
        class_hash(json!({"blockDeviceMappings": disk("1024Gi")})),
        class_hash(json!({"blockDeviceMappings": disk("1Ti")}))
    );
}

/// The first release wrote these. If one changed, every node with that family or effect would drift at an upgrade.
#[test]
fn each_family_and_taint_effect_keeps_its_hash() {
    for (family, hash) in [
        ("AL2", "9831968838820576056"),
        ("AL2023", "18415161096655864045"),
        ("Bottlerocket", "13825637016722144513"),
        ("Custom", "13376490054015600620"),
        ("Windows2019", "11236934051653632596"),
        ("Windows2022", "11236928554095495030"),
        ("Windows2025", "11236928554095495025"),
    ] {
        assert_eq!(class_hash(json!({"amiFamily": family, "amiSelectorTerms": [{"id": "ami-1"}]})), hash, "{family}");
    }
    let class = ["karpenter.k8s.aws", "EC2NodeClass", "default"];
    for (effect, hash) in [
        ("NoSchedule", "8042984218937019341"),
        ("PreferNoSchedule", "13953728263294979251"),
        ("NoExecute", "14314309142050236801"),
    ] {
        assert_eq!(pool_hash(class, json!({}), json!({"taints": [{"key": "k", "effect": effect}]})), hash, "{effect}");
    }
}
