//! What cannot be understood, be it an object or a setting, stops the deletions that it could concern and no launch.

use joiner_model::{Decoder, Kind};
use joiner_sim::Action;
use joiner_testkit::*;
use serde_json::json;

use crate::*;

/// The first node that a simulation launches.
const NODE: &str = "node-00003";

fn put(kind: Kind, document: Value) -> Action {
    let (key, object) = Decoder::default().decode_or_mark(kind, document.to_string().as_bytes()).unwrap();
    assert!(matches!(object, Object::Unreadable(_)));
    Action::Put(kind, key, Some(object))
}

fn garbled_pod() -> Action {
    let metadata = json!({"name": "odd", "namespace": "default", "resourceVersion": "1"});
    put(Kind::Pod, json!({"metadata": metadata, "spec": {"nodeName": NODE, "priority": "high"}}))
}

#[test]
fn a_pod_that_cannot_be_read_keeps_its_own_node_until_it_is_gone() {
    let gone = Action::Put(Kind::Pod, Key::new("default", "odd"), None);
    let timeline = vec![(100, garbled_pod()), (110, scale("web", 0)), (600, gone)];
    let run = settles(&[general_pool(&[]), one_per_node("web", 2)], timeline, 900);
    assert_eq!((run.at(590).nodes, run.end().nodes), (1, 0));
    assert!(run.said("Pod default/odd cannot be read (spec.priority"));
}

#[test]
fn a_pod_that_cannot_be_read_holds_up_the_drain_of_its_node() {
    let timeline = vec![(100, garbled_pod()), (110, Action::DeleteNode)];
    let run = play(scenario(&[general_pool(&[]), one_per_node("web", 1)], timeline, 600));
    assert_eq!((run.end().nodes, run.end().running_pods), (2, 1));
    assert!(run.condition_of(Kind::NodeClaim, "Drained").unwrap().message.contains("default/odd"));
}

#[test]
fn a_disruption_budget_that_cannot_be_read_protects_its_namespace_alone() {
    let evictions = |namespace: &str| {
        let budget = json!({"metadata": {"name": "odd", "namespace": namespace}, "spec": {"selector": 3}});
        let timeline = vec![(100, put(Kind::PodDisruptionBudget, budget)), (120, Action::NewImage)];
        play(scenario(&[general_pool(&[]), one_per_node("web", 1)], timeline, 600)).0.figures.evictions
    };
    assert_eq!((evictions("default"), evictions("other")), (0, 1));
}

#[test]
fn no_instance_is_an_orphan_while_a_claim_cannot_be_read() {
    let claim = put(Kind::NodeClaim, json!({"metadata": {"name": "odd", "resourceVersion": "1"}, "spec": 3}));
    let timeline = vec![(200, Action::LoseClaims), (200, claim), (300, scale("web", 2))];
    let run = play(scenario(&[general_pool(&[]), one_per_node("web", 1)], timeline, 1200));
    assert_eq!((run.0.figures.evictions, run.end().running_pods), (0, 2));
}

#[test]
fn a_guard_that_is_misspelled_stops_disruption_and_is_named() {
    let evictions = |pool: Value, system: Value| {
        let documents = [pool, system, deployment("web", 15, "1", "1Gi")];
        play(scenario(&documents, vec![(120, scale("web", 3))], 600))
    };
    let system = || cluster_settings(&[]);
    assert_eq!(evictions(general_pool(&[]), system()).0.figures.evictions, 3);
    for key in ["joiner.dev~1min-savings", "joiner.io~1min-saving", "joiner.dev~1anything"] {
        let run = evictions(general_pool(&[]).with(&format!("/metadata/annotations/{key}"), "90%"), system());
        assert_eq!(run.0.figures.evictions, 0, "{key}");
        assert!(
            run.condition_of(Kind::NodePool, "DisruptionSettingsValid")
                .unwrap()
                .message
                .contains(&key.replace("~1", "/"))
        );
    }
    for place in ["labels/joiner.dev~1pause", "annotations/joiner.dev~1paused"] {
        let run = evictions(general_pool(&[]), system().with(&format!("/metadata/{place}"), "true"));
        assert!(run.0.figures.evictions == 0 && run.said("joiner.dev/paused"), "{place}");
    }
}
