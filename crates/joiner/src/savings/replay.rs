//! Replays the demand of a series of observations through the engine, in the simulator.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use joiner_manifests::{Manifests, Workload};
use joiner_model::{Key, Kind};
use joiner_sim::{Action, Scenario, simulate};

use super::observations::Observation;
use crate::scene::Scene;

/// The simulated cluster starts with no nodes, and has this long to settle before the series begins.
const WARM_UP: Duration = Duration::from_mins(15);
/// A rollout has this share more pods than replicas, unless its Deployment says otherwise.
const USUAL_SURGE: f64 = 0.25;

/// What one run of the engine came to, over the time of the series.
pub struct Replay {
    pub usd: f64,
    pub evictions: usize,
    pub mean_pending_pods: f64,
    pub starved_pods: usize,
    /// The bill at each observation, in dollars an hour.
    pub bills: Vec<f64>,
}

/// The first observation's objects, with the workloads and the volumes of all later ones. Those workloads have no pods yet.
fn starting_point(series: &[Observation]) -> Manifests {
    let mut start = series[0].demand.clone();
    let mut workloads: BTreeSet<Key> = start.workloads.iter().map(|each| each.template.key.clone()).collect();
    let mut objects: BTreeSet<(Kind, Key)> = start.others.iter().map(|(kind, key, ..)| (*kind, key.clone())).collect();
    for demand in series.iter().map(|each| &each.demand) {
        let unseen = demand.workloads.iter().filter(|each| workloads.insert(each.template.key.clone()));
        start.workloads.extend(unseen.map(|each| each.with_replicas(0)));
        for other in demand
            .others
            .iter()
            .filter(|(kind, key, ..)| *kind != Kind::DaemonSet && objects.insert((*kind, key.clone())))
        {
            start.supporting.insert(other.1.clone(), other.2.clone());
            start.others.push(other.clone());
        }
        let unseen = demand
            .classes
            .iter()
            .filter(|class| start.classes.iter().all(|known| known.metadata.name != class.metadata.name));
        start.classes.extend(unseen.cloned().collect::<Vec<_>>());
    }
    start
}

/// During a rollout, a workload's pods outnumber its replicas. It is then taken to have changed its size as little as can be.
fn replicas(workload: &Workload, observation: &Observation, before: usize) -> usize {
    let is_rolling = observation.revisions.get(&workload.template.key).is_some_and(|hashes| hashes.len() > 1);
    let least = (workload.replicas as f64 / (1.0 + USUAL_SURGE)).floor() as usize;
    if is_rolling { before.clamp(least, workload.replicas) } else { workload.replicas }
}

/// What changed from one observation to the next. `sizes` holds the replicas of each workload so far.
fn changes(earlier: &Observation, later: &Observation, sizes: &mut BTreeMap<Key, usize>) -> Vec<Action> {
    let mut actions = Vec::new();
    for pool in later.demand.pools.iter().filter(|pool| {
        earlier.demand.pools.iter().all(|old| old.metadata.name != pool.metadata.name || old.spec != pool.spec)
    }) {
        actions.push(Action::ApplyPool(Box::new(pool.clone())));
    }
    for pool in earlier
        .demand
        .pools
        .iter()
        .filter(|old| later.demand.pools.iter().all(|pool| old.metadata.name != pool.metadata.name))
    {
        actions.push(Action::DeletePool(pool.metadata.name.clone()));
    }
    let mut gone = std::mem::take(sizes);
    for workload in &later.demand.workloads {
        let key = &workload.template.key;
        let before = gone.remove(key).unwrap_or(0);
        let replicas = replicas(workload, later, before);
        let newest = later.revisions.get(key).and_then(|hashes| hashes.last());
        let is_new_revision =
            earlier.revisions.get(key).zip(newest).is_some_and(|(known, newest)| !known.contains(newest));
        if is_new_revision {
            actions.push(Action::Apply(Box::new(Manifests {
                workloads: vec![workload.with_replicas(replicas)],
                ..Manifests::default()
            })));
        } else if replicas != before {
            actions.push(Action::Scale { workload: key.clone(), replicas });
        }
        sizes.insert(key.clone(), replicas);
    }
    actions.extend(gone.into_keys().map(|workload| Action::Scale { workload, replicas: 0 }));
    actions
}

/// Each change happens half way between the two observations that show it. The series has at least one.
pub fn scenario(series: &[Observation], scene: &Scene) -> anyhow::Result<Scenario> {
    let start = series[0].at;
    let mut sizes = series[0].demand.workloads.iter().map(|each| (each.template.key.clone(), each.replicas)).collect();
    let mut timeline = Vec::new();
    for pair in series.windows(2) {
        let at = WARM_UP + (pair[0].at.since(start) + pair[1].at.since(start)) / 2;
        timeline.extend(changes(&pair[0], &pair[1], &mut sizes).into_iter().map(|action| (at, action)));
    }
    let duration = WARM_UP + series[series.len() - 1].at.since(start);
    Ok(Scenario { timeline, ..crate::simulate::scenario(starting_point(series), scene, duration)? })
}

pub fn run(scenario: &Scenario, series: &[Observation], seed: u64) -> Replay {
    let scenario = Scenario { seed, ..scenario.clone() };
    let seconds = (scenario.duration - WARM_UP).as_secs_f64().max(1.0);
    // The same seed gives the same warm-up, whose figures are then taken off.
    let warm_up = simulate(Scenario { duration: WARM_UP, ..scenario.clone() }, &mut |_| {}).figures;
    let whole = simulate(scenario, &mut |_| {}).figures;
    let bill_at = |observation: &Observation| {
        let second = (WARM_UP + observation.at.since(series[0].at)).as_secs();
        let moment = whole.moments.iter().find(|moment| moment.seconds >= second).or(whole.moments.last());
        moment.map_or(0.0, |moment| moment.usd_per_hour)
    };
    Replay {
        usd: whole.usd_total - warm_up.usd_total,
        evictions: whole.evictions.saturating_sub(warm_up.evictions),
        mean_pending_pods: (whole.pod_seconds_pending - warm_up.pod_seconds_pending) / seconds,
        starved_pods: whole.starved.pods,
        bills: series.iter().map(bill_at).collect(),
    }
}
