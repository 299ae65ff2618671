//! What a unit of each resource is worth, given what is wanted and what is on offer.

use microlp::{ComparisonOp, OptimizationDirection, Problem as Program};

use crate::sites::Size;
use crate::space::Weights;

/// Keeps a resource that is not scarce from looking worthless, so that a tie goes to the fuller node.
const SHARE_SPREAD_EVENLY: f64 = 0.03;

/// The highest prices at which no size is worth more than it costs: the dual of covering `demand` with fractions
/// of nodes. A node whose pods are worth its cost is as good as a node can be.
pub fn marginal_prices<'a>(demand: &[i64], sizes: impl Iterator<Item = &'a Size>) -> Weights {
    let mut program = Program::new(OptimizationDirection::Maximize);
    // Each variable is the worth of all that is wanted of one resource, which keeps the program well scaled.
    let worths: Vec<_> = demand
        .iter()
        .map(|wanted| program.add_var(1.0, (0.0, if *wanted > 0 { f64::INFINITY } else { 0.0 })))
        .collect();
    let mut rows: Vec<Weights> = Vec::new();
    // Reservations and commitments cost next to nothing, and would make every pod worthless.
    for size in sizes.filter(|size| size.stock.is_none()) {
        let share =
            |(room, wanted): (&i64, &i64)| *room.min(wanted) as f64 / (*wanted).max(1) as f64 / size.cost.max(1e-9);
        let row: Weights = size.room.iter().zip(demand).map(share).collect();
        let covers = |a: &Weights, b: &Weights| a.iter().zip(b).all(|(a, b)| a >= b);
        if !rows.iter().any(|other| covers(other, &row)) {
            rows.retain(|other| !covers(&row, other));
            rows.push(row);
        }
    }
    for row in rows {
        program.add_constraint(worths.iter().copied().zip(row), ComparisonOp::Le, 1.0);
    }
    let solution = program.solve().ok().and_then(|outcome| outcome.into_solution().ok());
    let found: Weights =
        worths.iter().map(|worth| solution.as_ref().map_or(1.0, |solution| solution.var_value(*worth))).collect();
    let even = found.iter().sum::<f64>() * SHARE_SPREAD_EVENLY / 2.0;
    let price = |(index, wanted): (usize, &i64)| {
        (found[index] * (1.0 - SHARE_SPREAD_EVENLY) + if index < 2 { even } else { 0.0 }) / (*wanted).max(1) as f64
    };
    demand.iter().enumerate().map(price).collect()
}
