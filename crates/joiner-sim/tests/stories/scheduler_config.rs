//! Clusters whose scheduler has default spread constraints.

use std::collections::BTreeSet;

use joiner_api::keys;
use joiner_model::DefaultSpreads;
use joiner_testkit::*;

use crate::*;

fn across_three_zones(is_told: bool) -> Run {
    let constraint =
        json!({"maxSkew": 1, "topologyKey": keys::ZONE, "whenUnsatisfiable": "DoNotSchedule", "minDomains": 3});
    let spreads = DefaultSpreads::read(&json!({"podTopologySpread": {"defaultConstraints": [constraint]}})).unwrap();
    let zones = test(keys::ZONE, "In", &["us-east-1a", "us-east-1b", "us-east-1c"]);
    let documents = [general_pool(&[zones]), deployment("web", 6, "100m", "128Mi")];
    let mut scenario = scenario(&documents, Vec::new(), if is_told { 1200 } else { 90 });
    if is_told {
        scenario.settings.default_spreads = spreads.clone();
    }
    play(Scenario { default_spreads: spreads, ..scenario })
}

#[test]
fn nodes_are_launched_and_kept_for_the_schedulers_default_spread() {
    assert!(across_three_zones(false).end().pending_pods > 0);
    let run = across_three_zones(true);
    let zones: BTreeSet<_> = run.0.nodes.iter().map(|node| node.metadata.label(keys::ZONE)).collect();
    assert_eq!((run.at(90).running_pods, zones.len(), run.0.figures.evictions), (6, 3, 0));
}
