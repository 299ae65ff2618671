//! Finds nodes to remove or replace.
//!
//! A first pass ignores budgets and looks for the cheapest end state; the nodes that it removes are *due*. A second
//! picks the moves to start now, sends no pod to a node that is due, and keeps a move only if it survives a rehearsal
//! of kube-scheduler's own choices.
//!
//! `search` runs both passes, with the same placement steps that provisioning uses. `rehearsal` plays the scheduler.
//! Before either, `unmet` frees each pod of the preferences that its present node does not meet.

mod rehearsal;
mod search;
mod unmet;

use std::collections::BTreeSet;

use joiner_model::{PlannedNode, Snapshot, limits::Footprint};

use self::search::Search;
use self::unmet::give_up_unmet_preferences;
use crate::problem::Problem;
use crate::{Options, first_choice};

/// A node that may go.
#[derive(Clone, Debug, Default)]
pub struct Candidate {
    /// An index into the snapshot's hosts. That host holds only the pods that would not move.
    pub host: usize,
    /// The pods that would move, as indices into the snapshot's pods.
    pub pods: Vec<usize>,
    /// The node's pool as an index into the snapshot's pools, or `None` if that pool cannot launch.
    pub pool: Option<usize>,
    pub footprint: Footprint,
    /// The index of the snapshot's commitment that covers the node, and how much of it the node takes.
    pub commitment: Option<(usize, i64)>,
    /// An index into the input's allowances.
    pub allowance: usize,
    /// What removing the node saves, in dollars an hour. The part that a commitment pays for counts for almost nothing.
    pub price: f64,
    /// The least saving that is worth disrupting it for.
    pub min_saving: f64,
    /// What its evictions weigh: its share of its pool's pods, times the pool's bill in dollars an hour.
    pub eviction_cost: f64,
    /// If set, the node's pods may move at any price to a pool of more than this weight.
    pub returns_above: Option<i32>,
    /// Whether the node must go at any price. Such candidates are taken in the order given.
    pub is_outdated: bool,
    /// Whether an earlier search also chose to remove the node.
    pub is_wanted: bool,
}

/// How many nodes of one pool may be disrupted.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Allowance {
    /// How many nodes may go to save money while no other is being disrupted. This bounds a move of the end state.
    pub at_most: usize,
    /// How many more nodes may go now to save money.
    pub to_save: usize,
    /// How many more outdated nodes may go now.
    pub to_update: usize,
}

/// The question that [`consolidate`] answers. Pods of the snapshot that belong to no candidate get room on its hosts
/// first.
#[derive(Clone, Debug, Default)]
pub struct ConsolidationInput {
    pub snapshot: Snapshot,
    pub candidates: Vec<Candidate>,
    pub allowances: Vec<Allowance>,
    pub spot_to_spot: bool,
    /// Hosts whose pods have changed lately. They take no pods that move only to save money.
    pub recently_changed: Vec<usize>,
    /// Only an outdated node is replaced in these zones, as a replacement that never starts keeps the old nodes tainted
    /// for a quarter of an hour.
    pub zones_of_failed_starts: Vec<String>,
    /// The moves that remain of the last proposal's `planned_moves`. They are tried first, so that a search need not
    /// find them again.
    pub planned_moves: Vec<Vec<usize>>,
}

/// Nodes to remove together, and the nodes to launch for their pods.
#[derive(Clone, Debug, Default)]
pub struct Move {
    /// Indices into the input's candidates.
    pub removes: Vec<usize>,
    pub launches: Vec<PlannedNode>,
    /// The snapshot's hosts that are to take the pods which the launches do not.
    pub destinations: BTreeSet<usize>,
    /// What the move saves, in dollars an hour.
    pub saving: f64,
}

#[derive(Clone, Debug, Default)]
pub struct Proposal {
    /// The moves to start now. They are within the allowances, and can run side by side.
    pub moves: Vec<Move>,
    /// The candidates that the end state does without.
    pub due: Vec<usize>,
    /// The sets of candidates that go together, now or later.
    pub planned_moves: Vec<Vec<usize>>,
}

/// Proposes the moves to start now, and those to follow.
pub fn consolidate(input: &ConsolidationInput, options: Options) -> Proposal {
    let options = Options { strict_min_values: true, ..options };
    let problem = Problem::compile(&input.snapshot, options);
    match with_refused_pods_on_their_hosts(&problem, input) {
        Some(completed) => search(Problem::compile(&completed.snapshot, options), &completed),
        None => search(problem, input),
    }
}

/// A pod that is refused outright has no shape, so no layout would count the room that it takes on its node. It returns
/// `None` if no candidate has such a pod.
fn with_refused_pods_on_their_hosts(problem: &Problem, input: &ConsolidationInput) -> Option<ConsolidationInput> {
    let mut has_shape = vec![false; input.snapshot.pods.len()];
    for pod in problem.shapes.iter().flat_map(|shape| &shape.pods) {
        has_shape[*pod] = true;
    }
    let mut completed = None;
    for candidate in &input.candidates {
        for pod in candidate.pods.iter().filter(|pod| !has_shape[**pod]) {
            let hosts = &mut completed.get_or_insert_with(|| input.clone()).snapshot.hosts;
            hosts[candidate.host].pods.push(input.snapshot.pods[*pod].clone());
        }
    }
    completed
}

fn search(mut problem: Problem, input: &ConsolidationInput) -> Proposal {
    give_up_unmet_preferences(&mut problem, input);
    let proposal = propose(&problem, input);
    if !proposal.due.is_empty() || !input.candidates.iter().any(|candidate| candidate.is_wanted) {
        return proposal;
    }
    // The bias towards the last search's choice can lead this one astray. Searches would then find and lose the same
    // move in turn, and it would never start.
    let mut unbiased = ConsolidationInput { planned_moves: Vec::new(), ..input.clone() };
    for candidate in &mut unbiased.candidates {
        candidate.is_wanted = false;
    }
    propose(&problem, &unbiased)
}

fn propose(problem: &Problem, input: &ConsolidationInput) -> Proposal {
    let mut end_state = Search::new(problem, input, None);
    end_state.explore();
    let mut planned = end_state.moves;
    if planned.is_empty() {
        return Proposal::default();
    }
    let is =
        |each: &Move, test: fn(&Candidate) -> bool| each.removes.iter().all(|index| test(&input.candidates[*index]));
    let urgency = |each: &Move| (is(each, |node| node.is_outdated), is(each, |node| node.is_wanted));
    // Allowances count nodes, so the most saved for each node goes first.
    let gain = |each: &Move| if urgency(each).0 { 0.0 } else { each.saving / each.removes.len() as f64 };
    planned.sort_by(|a, b| urgency(b).cmp(&urgency(a)).then(gain(b).total_cmp(&gain(a))));

    let due: Vec<usize> = planned.iter().flat_map(|each| each.removes.clone()).collect();
    let mut first_steps = Search::new(problem, input, Some(&due));
    for each in &planned {
        first_steps.try_planned(&each.removes);
    }
    first_steps.explore();
    let due = (0..input.candidates.len()).filter(|index| first_steps.is_due(*index)).collect();
    let is_started = |index: &usize| first_steps.moves.iter().any(|each| each.removes.contains(index));
    let later = planned.iter().filter(|each| each.removes.iter().all(|at| first_steps.is_due(*at) && !is_started(at)));
    let planned_moves = first_steps.moves.iter().chain(later).map(|each| each.removes.clone()).collect();
    let mut moves = first_steps.moves;
    choose_offerings(input, &mut moves);
    Proposal { moves, due, planned_moves }
}

/// Picks the first choice of every replacement. Any of a replacement's alternatives keeps its move worth making, so
/// spreading spot may use up some of the saving.
fn choose_offerings(input: &ConsolidationInput, moves: &mut [Move]) {
    let removed = moves.iter().flat_map(|each| &each.removes);
    let leaving: Vec<usize> = removed.map(|index| input.candidates[*index].host).collect();
    let staying = input.candidates.iter().filter(|each| !leaving.contains(&each.host));
    let on_hosts = staying.flat_map(|each| each.pods.iter().map(|pod| (*pod, each.host)));
    let mut nodes: Vec<PlannedNode> = moves.iter().flat_map(|each| each.launches.clone()).collect();
    let saving = moves.iter().filter(|each| !each.launches.is_empty()).map(|each| each.saving.max(0.0)).sum();
    first_choice::choose(&input.snapshot, on_hosts, &leaving, saving, &mut nodes);
    let mut chosen = nodes.into_iter();
    for each in moves {
        for (node, choice) in each.launches.iter_mut().zip(chosen.by_ref()) {
            each.saving -= choice.price - node.price;
            *node = choice;
        }
    }
}
