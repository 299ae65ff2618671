//! Clusters that come from Karpenter 1.14 or 1.15, whose classes have different drift hashes.

use joiner_api::KarpenterVersion::{self, V1_14, V1_15};
use joiner_testkit::*;

use crate::*;

fn under(version: KarpenterVersion, timeline: Vec<(u64, Action)>) -> Run {
    let class = class().with("/spec/kubelet/maxPods", 30);
    let mut scenario = scenario(&[class, general_pool(&[]), one_per_node("web", 2)], timeline, 900);
    scenario.settings.karpenter_version = version;
    play(scenario)
}

/// While Joiner is down, another controller gives the class and its claims its own hash.
fn hashed_by_another(version: &str) -> Vec<(u64, Action)> {
    let kind = &AWS.class;
    let annotations =
        json!({kind.hash_annotation: "1", kind.hash_version_annotation: version, "joiner.dev/template-hash": null});
    let patch = json!({"metadata": {"annotations": annotations}});
    vec![(200, crash(20)), (205, edit_all(CLASSES, patch.clone())), (205, edit_all(Kind::NodeClaim, patch))]
}

fn hash_version(run: &Run) -> &str {
    let (.., class) = run.0.objects.iter().find(|(kind, ..)| *kind == CLASSES).unwrap();
    class.metadata().unwrap().annotation(AWS.class.hash_version_annotation).unwrap()
}

#[test]
fn a_new_class_gets_the_hash_of_the_release_that_is_followed() {
    assert_eq!([hash_version(&under(V1_14, Vec::new())), hash_version(&under(V1_15, Vec::new()))], ["v5", "v6"]);
}

#[test]
fn a_hash_that_joiner_cannot_reproduce_drifts_no_node_and_a_later_edit_still_does() {
    for version in [V1_14, V1_15] {
        for stored in ["v4", "v6", "v7"] {
            assert_eq!(under(version, hashed_by_another(stored)).0.figures.launches, 2, "{version} {stored}");
            let edit = (300, Action::EditClasses(json!({"spec": {"kubelet": {"maxPods": 40}}})));
            let run = under(version, [hashed_by_another(stored), vec![edit]].concat());
            assert_eq!(run.0.figures.launches, 4, "{version} {stored}");
        }
    }
}

#[test]
fn a_pool_that_leaves_out_consolidate_after_consolidates_at_once() {
    let pool = general_pool(&[]).with("/spec/disruption", json!({"consolidationPolicy": "WhenEmpty"}));
    assert_eq!(settles(&[pool, one_per_node("web", 2)], vec![(200, scale("web", 1))], 400).at(260).nodes, 1);
}
