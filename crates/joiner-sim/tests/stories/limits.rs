//! A pool that Joiner itself has taken over a limit is brought back, and no other.

use joiner_api::keys;
use joiner_sim::{Action, Invariant};
use joiner_testkit::*;

use crate::*;

fn limited(nodes: usize) -> Value {
    general_pool(&[]).with("/spec/limits/nodes", nodes)
}

#[test]
fn a_replacement_that_is_called_off_does_not_stay_over_a_limit_or_a_cap() {
    for documents in [vec![limited(2)], vec![general_pool(&[]), cluster_settings(&[("max-nodes", "2")])]] {
        let timeline = vec![(120, Action::NewImage), (130, crash(5)), (131, Action::Pause(true))];
        let run = settles(&[documents, vec![one_per_node("web", 2)]].concat(), timeline, 900);
        assert_eq!((run.at(128).nodes, run.at(200).nodes, run.0.figures.evictions), (3, 2, 0));
    }
}

#[test]
fn a_limit_that_a_user_lowers_removes_no_node() {
    let timeline = vec![(100, apply(&limited(4))), (200, apply(&limited(2)))];
    let run = play(scenario(&[limited(2), one_per_node("web", 4)], timeline, 900));
    assert_eq!((run.end().nodes, run.0.figures.evictions), (4, 0));
}

#[test]
fn a_pool_at_its_limit_with_pods_pending_still_rolls() {
    let run = play(scenario(&[limited(2), one_per_node("web", 4)], vec![(120, Action::NewImage)], 1800));
    assert_eq!((run.0.figures.launches, run.end().nodes, run.end().running_pods), (4, 2, 2));
}

#[test]
fn a_claim_over_a_limit_that_cannot_be_deleted_holds_up_no_other_pool() {
    let in_pool = |app: Value, pool: &str| app.pod("nodeSelector", json!({keys::POOL: pool}));
    let documents = [
        limited(2),
        general_pool(&[]).with("/metadata/name", "other"),
        in_pool(one_per_node("web", 2), "default"),
        in_pool(one_per_node("batch", 1), "other"),
    ];
    let timeline = vec![
        (100, Action::DenyClaimDeletions { pool: "default".into() }),
        (120, apply(&limited(2).with("/spec/template/metadata/labels/revision", "2"))),
        (130, crash(5)),
        (
            131,
            apply(
                &limited(2)
                    .with("/spec/template/metadata/labels/revision", "2")
                    .with("/spec/disruption/budgets", json!([{"nodes": "0"}])),
            ),
        ),
        (300, scale("batch", 0)),
    ];
    // The pool has to stay over its limit, so that invariant cannot hold.
    let run = Run(simulate(scenario(&documents, timeline, 600), &mut |_| {}));
    assert!(run.0.violations.iter().all(|violation| violation.invariant == Invariant::Limit));
    assert_eq!((run.at(290).nodes, run.end().nodes), (4, 3));
}

#[test]
fn a_pod_that_lands_on_a_claim_whose_deletion_fails_is_kept_by_the_budget() {
    let changed = limited(2).with("/spec/template/metadata/labels/revision", "2");
    let timeline = vec![
        (100, Action::DenyClaimDeletions { pool: "default".into() }),
        (120, apply(&changed)),
        (130, crash(5)),
        (131, apply(&changed.with("/spec/disruption/budgets", json!([{"nodes": "0"}])))),
        (200, scale("web", 3)),
        (400, Action::AllowClaimDeletions),
    ];
    let run = Run(simulate(scenario(&[limited(2), one_per_node("web", 2)], timeline, 600), &mut |_| {}));
    assert_eq!((run.end().running_pods, run.0.figures.evictions), (3, 0));
}
