//! What steers a scale-in and the choice of nodes to remove: deletion costs and disruption costs.

use joiner_api::keys;
use joiner_testkit::*;

use crate::*;

/// Six full nodes of three pods each, of which a third are no longer wanted.
fn scale_in(manages_deletion_costs: bool, may_patch_pods: bool) -> Run {
    let pool = pool("default", &[types(&["m6i.xlarge"])]).with("/spec/disruption/budgets", json!([{"nodes": "2"}]));
    let mut scenario = scenario(&[pool, deployment("web", 18, "1200m", "1Gi")], vec![(400, scale("web", 12))], 1500);
    scenario.settings.manages_deletion_costs = manages_deletion_costs;
    scenario.may_steer = may_patch_pods;
    play_traced(scenario)
}

#[test]
fn with_deletion_costs_a_scale_in_empties_whole_nodes_and_nothing_is_evicted() {
    let (without, with) = (scale_in(false, true), scale_in(true, true));
    assert_eq!((without.end().nodes, with.end().nodes), (4, 4));
    assert!(without.0.figures.evictions > 0 && with.0.figures.evictions == 0);
    assert_eq!(without.traced(&["PATCH Pod", keys::POD_DELETION_COST]), 0);
    assert!(with.traced(&["pod_annotation_writes_total", "result=updated"]) >= 6);
}

#[test]
fn a_role_that_may_not_patch_pods_is_named_and_consolidation_goes_on() {
    let run = scale_in(true, false);
    assert!(run.said("needs the right to patch pods") && run.end().nodes == 4);
    assert!(run.traced(&["PATCH Pod", keys::POD_DELETION_COST]) < 30);
}

#[test]
fn of_two_nodes_the_one_whose_pod_is_cheaper_to_disrupt_goes() {
    for costly in ["a", "b"] {
        let app = |name: &str| {
            let cost = json!({keys::DISRUPTION_COST: if name == costly { "1000000000" } else { "0" }});
            deployment(name, 1, "1500m", "1Gi").with("/spec/template/metadata/annotations", cost)
        };
        // The fillers keep the two pods apart at first.
        let documents =
            [pool("default", &[types(&["m6i.xlarge"])]), app("a"), app("b"), deployment("filler", 2, "2200m", "1Gi")];
        let run = play_traced(scenario(&documents, vec![(200, scale("filler", 0))], 1200));
        assert_eq!((run.end().nodes, run.0.figures.evictions), (1, 1));
        assert_eq!(run.traced(&[&format!("POST Pod default/{costly}-"), "/eviction"]), 0, "{costly}");
    }
}
