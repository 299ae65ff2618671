//! The fault campaign. `JOINER_SEEDS=0..10000` widens it; `JOINER_SEEDS=7..8` also prints that seed's journal.

mod traces;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use joiner_api::Time;
use joiner_api::aws::AWS;
use joiner_engine::{Effect, Engine, Input, Level, Report, Settings};
use joiner_sim::{Invariant, Scenario, Trace, Violation, campaign_scenario, plain_scenario, random_scenario, simulate};

fn assert_seeds_pass(scenario_of: fn(u64) -> Scenario, seeds: &[u64]) {
    for seed in seeds {
        let outcome = simulate(Scenario { trace: traces::begin(), ..scenario_of(*seed) }, &mut |_| {});
        traces::save(&traces::next_name(), outcome.trace.as_ref());
        assert_eq!(outcome.violations, [], "seed {seed}");
    }
}

/// Two commands that want the same room, a surged pod whose workload goes, a node that the watch has not shown, and a
/// moved pod that takes a buffer's room.
#[test]
fn seeds_that_hit_rare_races_pass() {
    assert_seeds_pass(plain_scenario, &[226, 6893, 503, 3970, 864]);
}

/// At a cap, waiting pods take one of two replacements. A pod arrives on a replacement and repels the one that it is for.
#[test]
fn seeds_in_which_a_moves_room_is_not_its_own_pass() {
    assert_seeds_pass(random_scenario, &[645, 1566, 1719, 1369, 5854]);
}

/// A hard spread counts on a zone that keeps failing, for pending pods, for a buffer, and for a move.
#[test]
fn seeds_with_a_hard_spread_over_a_failing_zone_pass() {
    assert_seeds_pass(random_scenario, &[213, 1778, 3625, 3078, 3282, 3845, 4199, 4975, 428, 739, 2411, 4764, 3528]);
}

/// Two searches find and lose a move in turn. A buffer's nodes come with a taint that is soon lifted. A reservation
/// lies in a zone whose nodes never become Ready.
#[test]
fn seeds_that_would_repeat_one_mistake_for_ever_pass() {
    assert_seeds_pass(random_scenario, &[1415, 2673, 3557]);
}

/// A pod that wants a surge becomes Ready while its watch lags.
#[test]
fn seeds_in_which_a_pod_starts_to_serve_just_before_its_eviction_pass() {
    assert_seeds_pass(random_scenario, &[1468, 1665, 2618]);
}

#[test]
fn of_two_replacements_over_a_limit_the_one_that_no_budget_keeps_is_taken_back() {
    assert_seeds_pass(campaign_scenario, &[5190]);
}

#[test]
fn a_node_whose_move_waits_for_a_failing_zone_has_no_soft_taint() {
    assert_seeds_pass(campaign_scenario, &[4947]);
}

#[test]
fn a_spot_launch_counts_on_no_on_demand_node_that_waits_for_a_failing_zone() {
    assert_seeds_pass(campaign_scenario, &[12264, 18939]);
}

#[test]
fn a_command_whose_replacement_never_starts_keeps_no_other_node_over_a_limit() {
    assert_seeds_pass(campaign_scenario, &[16564]);
}

#[test]
fn no_move_counts_on_another_whose_replacement_is_in_a_failing_zone() {
    assert_seeds_pass(campaign_scenario, &[18476, 24571]);
}

#[test]
fn old_nodes_stay_if_their_replacements_turn_out_too_small() {
    assert_seeds_pass(campaign_scenario, &[23103]);
}

#[test]
fn a_command_whose_taint_is_late_misses_a_budget_that_has_closed() {
    assert_seeds_pass(campaign_scenario, &[25784]);
}

#[test]
fn a_large_unhealthy_node_is_replaced_under_a_cap_on_nodes() {
    assert_seeds_pass(campaign_scenario, &[25953]);
}

#[test]
fn a_share_on_demand_is_reached_although_budgets_keep_some_spot_nodes() {
    assert_seeds_pass(campaign_scenario, &[26373]);
}

#[test]
fn no_consolidation_is_repeated_that_cannot_end_well() {
    assert_seeds_pass(campaign_scenario, &[29709, 30477, 45519]);
}

#[test]
fn a_restart_widens_no_stage_of_a_rollout() {
    assert_seeds_pass(campaign_scenario, &[37797, 46161]);
}

#[test]
fn a_write_on_a_dead_connection_lets_no_room_check_go_stale() {
    assert_seeds_pass(campaign_scenario, &[45673]);
}

#[test]
fn an_unlisted_instance_that_joins_after_its_claim_has_gone_is_drained() {
    assert_seeds_pass(random_scenario, &[1377]);
}

#[test]
fn a_command_does_not_trust_a_taint_that_an_earlier_write_is_about_to_remove() {
    assert_seeds_pass(campaign_scenario, &[9140]);
}

#[test]
fn a_move_with_several_replacements_avoids_a_zone_whose_nodes_keep_failing_to_start() {
    assert_seeds_pass(campaign_scenario, &[7960]);
}

#[test]
fn a_buffer_does_not_count_on_a_claim_that_tries_a_sold_out_zone() {
    assert_seeds_pass(campaign_scenario, &[9837]);
}

#[test]
fn a_node_stays_if_its_replacement_is_lost_after_it_has_started() {
    assert_seeds_pass(campaign_scenario, &[6884]);
}

#[test]
fn a_claim_over_the_cap_on_nodes_is_taken_back_though_prices_have_changed() {
    assert_seeds_pass(campaign_scenario, &[9570]);
}

#[test]
fn a_node_whose_registration_has_had_no_answer_is_drained() {
    assert_seeds_pass(campaign_scenario, &[10030]);
}

#[test]
fn a_rebalance_takes_no_old_node_out_of_turn_while_its_class_cannot_be_resolved() {
    assert_seeds_pass(campaign_scenario, &[9537]);
}

#[test]
fn an_instance_that_shows_up_after_its_claim_has_gone_is_not_terminated_under_an_unseen_node() {
    assert_seeds_pass(campaign_scenario, &[64532]);
}

#[test]
fn a_reboot_is_cancelled_if_the_watch_then_shows_a_pod_that_asks_for_surge() {
    assert_seeds_pass(campaign_scenario, &[61875, 66342]);
}

#[test]
fn a_command_checks_the_room_that_was_taken_during_its_search() {
    assert_seeds_pass(campaign_scenario, &[67174]);
}

#[test]
fn no_move_to_spot_counts_on_an_unused_on_demand_node() {
    assert_seeds_pass(campaign_scenario, &[68331]);
}

#[test]
fn a_buffer_with_a_hard_spread_keeps_its_nodes_while_a_zone_with_none_keeps_failing() {
    assert_seeds_pass(campaign_scenario, &[83745, 84330]);
}

#[test]
fn static_pods_that_several_types_have_got_are_expected_on_every_type() {
    assert_seeds_pass(campaign_scenario, &[80925]);
}

#[test]
fn a_node_that_joins_before_its_claim_is_launched_is_booked_once() {
    assert_seeds_pass(campaign_scenario, &[83465, 91982, 92003]);
}

#[test]
fn a_request_is_consumed_although_its_first_pods_finish_before_its_last_is_bound() {
    assert_seeds_pass(campaign_scenario, &[85143]);
}

#[test]
fn a_node_that_another_leader_has_just_registered_is_drained() {
    assert_seeds_pass(campaign_scenario, &[88748]);
}

#[test]
fn a_drain_that_stays_blocked_keeps_no_drifted_node() {
    assert_seeds_pass(campaign_scenario, &[70032, 89050, 93769]);
}

#[test]
fn a_buffer_keeps_its_room_on_a_node_whose_command_is_called_off() {
    assert_seeds_pass(campaign_scenario, &[97662]);
}

#[test]
fn no_pod_is_moved_onto_an_empty_node_that_is_kept_for_a_blocked_drain() {
    assert_seeds_pass(campaign_scenario, &[641]);
}

#[test]
fn a_pending_pod_gets_a_node_by_the_spread_as_it_is_while_its_sibling_cannot_be_evicted() {
    assert_seeds_pass(campaign_scenario, &[12666]);
}

#[test]
fn a_claim_over_the_cap_on_the_bill_is_taken_back_though_a_reservation_has_come() {
    assert_seeds_pass(campaign_scenario, &[28590]);
}

#[test]
fn a_replacement_that_never_starts_is_taken_back_before_a_newer_node_that_may_not_go() {
    assert_seeds_pass(campaign_scenario, &[34661]);
}

#[test]
fn no_replacement_is_launched_for_a_node_that_cannot_be_tainted_yet() {
    assert_seeds_pass(campaign_scenario, &[48093]);
}

#[test]
fn a_consolidation_with_two_replacements_leaves_it_to_others_to_try_a_failed_zone_again() {
    assert_seeds_pass(campaign_scenario, &[70176]);
}

#[test]
fn a_node_that_was_starting_as_a_rollout_began_is_watched_beside_the_newer_ones() {
    assert_seeds_pass(campaign_scenario, &[10763]);
}

#[test]
fn a_restart_widens_no_canary_whose_record_had_missed_some_old_nodes() {
    assert_seeds_pass(campaign_scenario, &[25847]);
}

#[test]
fn a_surge_does_not_count_as_changing_demand() {
    assert_seeds_pass(campaign_scenario, &[26326]);
}

#[test]
fn no_consolidation_counts_on_a_move_that_waits_for_a_failing_zone() {
    assert_seeds_pass(campaign_scenario, &[40224]);
}

#[test]
fn a_request_has_no_claim_on_a_node_that_was_tainted_before_it_came() {
    assert_seeds_pass(campaign_scenario, &[79158]);
}

#[test]
fn the_cluster_comes_to_rest_after_a_drain_that_crashing_pods_draw_out() {
    assert_seeds_pass(campaign_scenario, &[78061]);
}

#[test]
fn no_node_is_consolidated_that_another_command_is_moving_pods_to() {
    assert_seeds_pass(campaign_scenario, &[87681]);
}

#[test]
fn no_move_to_spot_counts_on_an_on_demand_node_that_tries_a_failing_zone() {
    assert_seeds_pass(campaign_scenario, &[87057]);
}

#[test]
fn a_command_checks_its_room_again_after_a_new_daemon_set_has_taken_some() {
    assert_seeds_pass(campaign_scenario, &[92253]);
}

#[test]
fn during_a_pause_an_empty_node_over_a_limit_is_taken_back_before_one_with_pods() {
    assert_seeds_pass(campaign_scenario, &[95084]);
}

#[test]
fn a_replacement_may_launch_while_slow_writes_hold_up_its_commands_taint() {
    assert_seeds_pass(campaign_scenario, &[500]);
}

#[test]
fn a_surged_pod_is_not_deleted_on_an_old_reading_of_its_replica_set() {
    assert_seeds_pass(campaign_scenario, &[13525]);
}

#[test]
fn a_drift_that_waits_for_a_failing_zone_does_not_hold_up_consolidation_for_good() {
    assert_seeds_pass(campaign_scenario, &[27649]);
}

#[test]
fn a_consolidated_pod_that_waits_for_a_node_is_no_change_of_demand() {
    assert_seeds_pass(campaign_scenario, &[48195]);
}

#[test]
fn consolidation_counts_on_no_pending_pod_that_needs_a_failing_zone() {
    assert_seeds_pass(campaign_scenario, &[30982]);
}

fn print_run(scenario: Scenario) {
    println!("{:?}, boots take {:?}", scenario.faults, scenario.boot);
    for pool in &scenario.manifests.pools {
        println!("{} {:?} {}", pool.metadata.name, pool.metadata.annotations, serde_json::json!(pool.spec));
    }
    for workload in &scenario.manifests.workloads {
        println!("{} {} of {}: {:?}", workload.replicas, workload.kind, workload.template.key, workload.template.spec);
    }
    let mut lines = Vec::new();
    for (at, action) in &scenario.timeline {
        lines.push((*at, format!("* {action:?}").chars().take(400).collect()));
    }
    let outcome = simulate(scenario, &mut |_| {});
    for (at, report) in outcome.journal {
        let subject = report.subject.map(|subject| subject.key.to_string()).unwrap_or_default();
        lines.push((at, format!("{} {subject} {} {:?}", report.message, report.detail, report.fields)));
    }
    for (at, pod, node) in outcome.bindings {
        lines.push((at, format!("+ {pod} is bound to {node}")));
    }
    for violation in outcome.violations {
        lines.push((violation.at, format!("! {violation}")));
    }
    lines.sort_by_key(|(at, _)| *at);
    for (at, line) in lines {
        println!("{at:.2?} {line}");
    }
}

/// Returns the first violation by invariant and seed, and the seeds that panicked.
fn run_on_all_cores(seeds: Range<u64>) -> (BTreeMap<Invariant, BTreeMap<u64, Violation>>, Vec<u64>) {
    let next = AtomicU64::new(seeds.start);
    let failures: Mutex<BTreeMap<Invariant, BTreeMap<u64, Violation>>> = Mutex::default();
    let panicked: Mutex<Vec<u64>> = Mutex::default();
    let work = || {
        loop {
            let seed = next.fetch_add(1, Ordering::Relaxed);
            if seed >= seeds.end {
                break;
            }
            let run = || simulate(Scenario { trace: traces::begin(), ..campaign_scenario(seed) }, &mut |_| {});
            let Ok(outcome) = std::panic::catch_unwind(run) else {
                panicked.lock().unwrap().push(seed);
                continue;
            };
            traces::save(&format!("seed-{seed}"), outcome.trace.as_ref());
            for violation in outcome.violations {
                failures.lock().unwrap().entry(violation.invariant).or_default().entry(seed).or_insert(violation);
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    (failures.into_inner().unwrap(), panicked.into_inner().unwrap())
}

#[test]
fn no_seed_breaks_an_invariant() {
    let range = std::env::var("JOINER_SEEDS").unwrap_or("0..200".into());
    let (from, to) = range.split_once("..").expect("JOINER_SEEDS is a range, such as 0..200");
    let seeds: Range<u64> = from.parse().unwrap()..to.parse().unwrap();
    if seeds.end == seeds.start + 1 {
        print_run(campaign_scenario(seeds.start));
    }
    let (failures, panicked) = run_on_all_cores(seeds);
    for (invariant, by_seed) in &failures {
        println!("{invariant}: {} seeds: {:?}", by_seed.len(), by_seed.keys());
        for (seed, violation) in by_seed.iter().take(10) {
            println!("    seed {seed} {violation}");
        }
    }
    assert!(panicked.is_empty(), "these seeds panicked: {panicked:?}");
    assert!(failures.is_empty(), "these invariants were broken: {:?}", failures.keys());
}

#[test]
fn a_seed_repeats_exactly() {
    let run = || simulate(Scenario { trace: Some(Trace::default()), ..random_scenario(3) }, &mut |_| {});
    let first = run();
    let second = run();
    assert!(first.figures.launches > 0);
    assert_eq!(first.figures, second.figures);
    assert_eq!(first.trace.unwrap().digest(), second.trace.unwrap().digest());
}

#[test]
fn a_trace_changes_when_any_two_effects_are_swapped() {
    let effects = || {
        let mut engine = Engine::new(Settings::new(&AWS), Time(0), 1);
        for kind in Settings::new(&AWS).features.kinds(&AWS) {
            engine.handle(Time(0), Input::Listed(kind, Vec::new()));
        }
        let (mut effects, _) = engine.poll(Time(0));
        // Calls to the cloud differ only once they reach AWS, so one stands for all.
        let mut cloud_calls = effects.extract_if(.., |effect| matches!(effect, Effect::Cloud(..))).collect::<Vec<_>>();
        effects.extend(cloud_calls.pop());
        effects.extend(["one", "another"].map(|text| Report::new(Level::Debug, text).into()));
        effects
    };
    let digest = |effects: &[Effect]| {
        let mut trace = Trace::default();
        trace.record_effects(Time(0), effects);
        trace.digest()
    };
    let count = effects().len();
    let original = digest(&effects());
    assert_eq!((count, digest(&effects())), (4, original));
    for one in 0..count {
        for other in 0..one {
            let mut swapped = effects();
            swapped.swap(one, other);
            assert_ne!(digest(&swapped), original, "{one} and {other}");
        }
    }
}
