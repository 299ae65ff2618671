//! Objects of a Karpenter that is newer than Joiner. Every field, value and annotation here is made up.

use joiner_api::Status;
use joiner_api::unknown::{ALL_FIELDS_KNOWN, IGNORE_FIELDS};
use joiner_testkit::*;

use crate::*;

/// Two nodes, of which one is empty from 200 seconds on. A third is wanted at 600.
fn after_edits(edits: Vec<(Kind, Value)>) -> Run {
    let edits = edits.into_iter().map(|(kind, patch)| (100, edit_all(kind, patch)));
    let timeline = edits.chain([(200, scale("web", 1)), (600, scale("web", 3))]).collect();
    play(scenario(&[general_pool(&[]), one_per_node("web", 2)], timeline, 800))
}

impl Run {
    fn names_unknown(&self, kind: Kind, part: &str) -> bool {
        let condition = self.condition_of(kind, ALL_FIELDS_KNOWN);
        condition.is_some_and(|each| each.status == Status::False && each.message.contains(part))
            && self.has_event("UnknownField")
    }
}

#[test]
fn an_unknown_field_of_a_pool_is_named_and_keeps_its_nodes_while_launches_go_on() {
    for (patch, path) in [
        (json!({"disruption": {"minimumAge": "24h"}}), "spec.disruption.minimumAge"),
        (json!({"template": {"spec": {"warmUp": true}}}), "spec.template.spec.warmUp"),
        (json!({"disruption": {"consolidationPolicy": "WhenSleepy"}}), "WhenSleepy"),
    ] {
        let run = after_edits(vec![(Kind::NodePool, json!({"spec": patch}))]);
        assert!(run.names_unknown(Kind::NodePool, path), "{path}");
        assert_eq!((run.at(590).nodes, run.end().running_pods), (2, 3), "{path}");
    }
}

#[test]
fn a_user_can_let_joiner_do_without_a_field() {
    let field = json!({"spec": {"disruption": {"minimumAge": "24h"}}});
    let leave = json!({"metadata": {"annotations": {IGNORE_FIELDS: "minimumAge"}}});
    let run = after_edits(vec![(Kind::NodePool, field), (Kind::NodePool, leave)]);
    assert!(run.at(590).nodes == 1 && run.condition_of(Kind::NodePool, ALL_FIELDS_KNOWN).is_none());
}

#[test]
fn a_budget_with_an_unknown_reason_applies_to_every_reason() {
    let nodes_left = |nodes: &str| {
        let budgets = json!([{"nodes": nodes, "reasons": ["Drifted", "Overheated"]}]);
        let run = after_edits(vec![(Kind::NodePool, json!({"spec": {"disruption": {"budgets": budgets}}}))]);
        assert!(run.names_unknown(Kind::NodePool, "Overheated") && run.end().running_pods == 3);
        run.at(590).nodes
    };
    assert_eq!((nodes_left("0"), nodes_left("1")), (2, 1));
}

#[test]
fn an_unknown_operator_launches_nothing_and_the_pool_is_not_ready() {
    let requirements = json!([{"key": "karpenter.k8s.aws/instance-family", "operator": "Like", "values": ["m%"]}]);
    let run =
        after_edits(vec![(Kind::NodePool, json!({"spec": {"template": {"spec": {"requirements": requirements}}}}))]);
    assert!(run.names_unknown(Kind::NodePool, "Like") && run.0.figures.launches == 2 && run.end().nodes == 2);
    assert_eq!(run.condition_of(Kind::NodePool, "Ready").unwrap().status, Status::False);
}

#[test]
fn an_unknown_field_of_a_class_is_named_and_its_nodes_do_not_drift() {
    let edit = edit_all(CLASSES, json!({"spec": {"hibernation": {"enabled": true}}}));
    let timeline = vec![(100, edit), (200, Action::NewImage), (600, scale("web", 3))];
    let run = play(scenario(&[general_pool(&[]), one_per_node("web", 2)], timeline, 800));
    assert!(run.names_unknown(CLASSES, "spec.hibernation"));
    assert_eq!((run.0.figures.evictions, run.end().running_pods), (0, 3));
}

#[test]
fn an_unknown_field_of_a_claim_or_an_unknown_protection_on_a_node_keeps_the_node() {
    let run = after_edits(vec![(Kind::NodeClaim, json!({"spec": {"pinnedUntil": "2030-01-01"}}))]);
    assert!(run.at(590).nodes == 2 && run.names_unknown(Kind::NodeClaim, "spec.pinnedUntil"));
    let run =
        after_edits(vec![(Kind::Node, json!({"metadata": {"annotations": {"karpenter.sh/do-not-touch": "true"}}}))]);
    assert!(run.at(590).nodes == 2 && run.said("karpenter.sh/do-not-touch"));
}

#[test]
fn an_unknown_protection_on_a_pod_keeps_its_node_from_drifting_and_expiring() {
    let web = one_per_node("web", 1).with("/spec/template/metadata/annotations/karpenter.sh~1do-not-move", "true");
    let pool = general_pool(&[]).pod("terminationGracePeriod", "1m").pod("expireAfter", "5m");
    let run = play(scenario(&[pool, web], vec![(200, Action::NewImage)], 800));
    assert!(run.0.figures.evictions == 0 && run.said("karpenter.sh/do-not-move"));
}
