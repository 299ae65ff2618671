//! The fault campaign. `JOINER_SEEDS=0..10000` widens it; `JOINER_SEEDS=7..8` also prints that seed's journal.

use std::ops::Range;

use joiner_sim::{Sabotage, Scenario, random_scenario, simulate};

fn violations(seed: u64, sabotage: Option<Sabotage>) -> Vec<String> {
    simulate(Scenario { sabotage, ..random_scenario(seed) }, &mut |_| {}).figures.violations
}

/// Two commands that want the same room, a surged pod whose workload goes, a node that the watch has not shown, and a
/// moved pod that takes a buffer's room.
#[test]
fn seeds_that_hit_rare_races_pass() {
    for seed in [226, 6893, 503, 3970, 864] {
        assert_eq!(violations(seed, None), Vec::<String>::new(), "seed {seed}");
    }
}

#[test]
fn no_seed_breaks_an_invariant() {
    let range = std::env::var("JOINER_SEEDS").unwrap_or("0..200".into());
    let seeds: Range<u64> =
        range.split_once("..").map(|(from, to)| from.parse().unwrap()..to.parse().unwrap()).unwrap();
    if seeds.end == seeds.start + 1 {
        let scenario = random_scenario(seeds.start);
        println!(
            "{:?}\n{:#?}",
            scenario.faults,
            scenario
                .timeline
                .iter()
                .map(|step| format!("{step:?}").chars().take(250).collect())
                .collect::<Vec<String>>()
        );
        for (at, report) in simulate(scenario, &mut |_| {}).journal {
            println!(
                "{at:.2?} {} {:?} {} {:?}",
                report.headline,
                report.subject.map(|subject| subject.key.to_string()),
                report.detail,
                report.fields
            );
        }
    }
    let failed: Vec<String> =
        seeds.filter_map(|seed| Some(format!("seed {seed}: {}", violations(seed, None).first()?))).collect();
    assert!(failed.is_empty(), "{} seeds failed: {failed:#?}", failed.len());
}

#[test]
fn a_seed_repeats_exactly() {
    let run = || simulate(random_scenario(3), &mut |_| {});
    let (first, second) = (run(), run());
    assert!(first.figures.launches > 0);
    assert_eq!((first.figures, format!("{:?}", first.journal)), (second.figures, format!("{:?}", second.journal)));
}

fn is_caught(sabotage: Sabotage) -> bool {
    (0..300).any(|seed| !violations(seed, Some(sabotage)).is_empty())
}

#[test]
fn a_broken_launch_token_is_caught() {
    assert!(is_caught(Sabotage::LaunchToken));
}

#[test]
fn a_broken_write_overlay_is_caught() {
    assert!(is_caught(Sabotage::WriteOverlay));
}

#[test]
fn a_broken_precondition_is_caught() {
    assert!(is_caught(Sabotage::VersionPrecondition));
}
