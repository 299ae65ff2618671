//! Computes a cost that no plan can beat, so that a plan's cost can be judged. The search does not use it.

use std::collections::BTreeMap;

use joiner_model::{Placement, Plan};
use microlp::{ComparisonOp, OptimizationDirection, Problem as Program, Variable};

use crate::counters::{Check, HOST_KEY};
use crate::problem::Problem;
use crate::sites::SiteId;
use crate::space::{Vector, add, fits};

/// Returns the larger of two bounds. One lets nodes and pods be fractions. The other counts only the nodes that the
/// most expensive single shape needs.
pub fn lower_bound(problem: &Problem, plan: &Plan) -> f64 {
    let mut demands: BTreeMap<usize, Vector> = BTreeMap::new();
    let mut hardest: f64 = 0.0;
    for shape in &problem.shapes {
        let count = shape.pods.iter().filter(|pod| matches!(plan.placements[**pod], Placement::New(_))).count();
        if count == 0 {
            continue;
        }
        let sites = shape.required().sites;
        add(demands.entry(sites).or_insert_with(|| problem.space.zero()), &shape.need, count as i64);
        let sizes = problem.new_sites(sites).flat_map(|site| &problem.sites[site].sizes);
        let cheapest =
            sizes.filter(|size| fits(&shape.need, &size.room)).map(|size| size.price).fold(f64::MAX, f64::min);
        let avoids_own_pods = |check: &Check| match check {
            Check::Avoid(counter) => {
                problem.counters.key_of(*counter) == HOST_KEY && shape.counted_by.contains(counter)
            }
            _ => false,
        };
        let min_nodes = if shape.required().checks.iter().any(avoids_own_pods) { count as f64 } else { 1.0 };
        hardest = hardest.max(cheapest * min_nodes);
    }
    hardest.max(fractional(problem, &demands).unwrap_or(0.0))
}

fn fractional(problem: &Problem, demands: &BTreeMap<usize, Vector>) -> Option<f64> {
    let mut total = problem.space.zero();
    for demand in demands.values() {
        add(&mut total, demand, 1);
    }
    let share = |amount: i64, index: usize| amount.min(total[index]) as f64 / total[index].max(1) as f64;
    let mut program = Program::new(OptimizationDirection::Minimize);
    // Each site has a row for each resource: what its nodes offer, less the demand that is sent there.
    let mut balances: BTreeMap<SiteId, Vec<Vec<(Variable, f64)>>> = BTreeMap::new();
    for (set, demand) in demands {
        let mut sent: Vec<Vec<(Variable, f64)>> = vec![Vec::new(); total.len()];
        for site in problem.new_sites(*set) {
            let balance = balances.entry(site).or_insert_with(|| {
                let nodes: Vec<_> = problem.sites[site]
                    .sizes
                    .iter()
                    .map(|size| (program.add_var(size.price, (0.0, f64::INFINITY)), size))
                    .collect();
                (0..total.len())
                    .map(|index| nodes.iter().map(|(count, size)| (*count, share(size.room[index], index))).collect())
                    .collect()
            });
            for (balance, sent) in balance.iter_mut().zip(&mut sent) {
                let amount = program.add_var(0.0, (0.0, f64::INFINITY));
                balance.push((amount, -1.0));
                sent.push((amount, 1.0));
            }
        }
        for (index, row) in sent.into_iter().enumerate() {
            program.add_constraint(row, ComparisonOp::Ge, share(demand[index], index));
        }
    }
    for row in balances.into_values().flatten() {
        program.add_constraint(row, ComparisonOp::Ge, 0.0);
    }
    Some(program.solve().ok()?.into_solution().ok()?.objective())
}
