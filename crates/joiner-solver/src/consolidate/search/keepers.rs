//! Estimates which candidates are the best ones to keep, with a linear program in which nodes may be fractions.
//!
//! Removing the emptiest nodes first can leave nodes of the wrong proportions, which must then be replaced, so that
//! most pods move. The program weighs what each node offers against its price and the evictions that it would take.

use microlp::{ComparisonOp, OptimizationDirection, Problem as Program, Variable};

use crate::consolidate::Candidate;
use crate::layout::Layout;
use crate::space::{PODS, add};

/// How much a node's evictions count against its price.
const EVICTION_WEIGHT: f64 = 0.6;
/// A node that the last search chose counts as this much dearer, so that successive searches agree.
const WANTED_BIAS: f64 = 1.1;

/// For each candidate, the share of it that the cheapest fractional cluster keeps. Rules are ignored, so this is only
/// a guide to the order of the trials.
pub fn shares_to_keep(layout: &Layout, candidates: &[Candidate]) -> Vec<f64> {
    let mut is_candidate = vec![false; layout.bins.len()];
    let mut program = Program::new(OptimizationDirection::Minimize);
    let mut kept: Vec<Variable> = Vec::new();
    for candidate in candidates {
        is_candidate[candidate.host] = true;
        let most = if candidate.is_outdated { 0.0 } else { 1.0 };
        let bias = if candidate.is_wanted { WANTED_BIAS } else { 1.0 };
        let cost_of_keeping = bias * candidate.price - EVICTION_WEIGHT * candidate.eviction_cost;
        kept.push(program.add_var(cost_of_keeping, (0.0, most)));
    }
    let mut needed = layout.problem.space.zero();
    for (bin, contents) in layout.bins.iter().enumerate() {
        add(&mut needed, &contents.used, 1);
        if !is_candidate[bin] {
            add(&mut needed, &layout.size(bin).room, -1);
        }
    }
    for (resource, needed) in needed[..=PODS].iter().enumerate().filter(|(_, needed)| **needed > 0) {
        let share = |candidate: &Candidate| layout.size(candidate.host).room[resource] as f64 / *needed as f64;
        let terms = kept.iter().copied().zip(candidates.iter().map(share));
        program.add_constraint(terms, ComparisonOp::Ge, 1.0);
    }
    let solution = program.solve().ok().and_then(|outcome| outcome.into_solution().ok());
    kept.iter().map(|share| solution.as_ref().map_or(1.0, |solution| solution.var_value(*share))).collect()
}
