//! Computes what a unit of each resource is worth, given the pods that wait and the sizes on offer.
//!
//! The prices turn a pod's requests into dollars. `pack`, `improve` and `consolidate` compare that worth with a node's
//! cost to tell how well the node is used.

use std::collections::BTreeMap;

use microlp::{ComparisonOp, OptimizationDirection, Problem as Program};
use rustc_hash::FxHashMap;

use crate::layout::{Item, Layout};
use crate::problem::Problem;
use crate::shapes::ShapeId;
use crate::sites::Size;
use crate::space::{MEMORY, Vector, Weights, add, dot, extended_mask};

/// This share of the total worth is split evenly between processors and memory. It keeps the one that is not scarce
/// from looking worthless, so that a tie goes to the fuller node.
const SHARE_SPREAD_EVENLY: f64 = 0.03;

/// Pods that may go to the same sites and need the same kinds of resource share their prices.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PriceClass {
    /// An index into the problem's sets of sites.
    pub sites: usize,
    /// The extended resources that the pods need, as an [`extended_mask`].
    pub extended_resources: u64,
}

impl PriceClass {
    pub fn of(problem: &Problem, shape: ShapeId, level: usize) -> Self {
        let shape = &problem.shapes[shape];
        Self { sites: shape.relaxation(level).sites, extended_resources: extended_mask(&shape.need) }
    }
}

/// The summed requests of the pods of one class.
pub struct ClassDemand {
    pub class: PriceClass,
    pub demand: Vector,
}

/// Sums the requests of these pods by class. The result is sorted by class.
pub fn demand_by_class(problem: &Problem, items: impl Iterator<Item = Item>) -> Vec<ClassDemand> {
    let mut found = BTreeMap::new();
    for item in items {
        let total =
            found.entry(PriceClass::of(problem, item.shape, item.level)).or_insert_with(|| problem.space.zero());
        add(total, &problem.shapes[item.shape].need, item.count as i64);
    }
    found.into_iter().map(|(class, demand)| ClassDemand { class, demand }).collect()
}

struct ClassPrices {
    per_unit: Weights,
    /// The worth of the demand that the prices were computed for.
    demand_worth: f64,
}

/// The price of a unit of each resource for each class of pods, cached because each takes a linear program.
#[derive(Default)]
pub struct ResourcePrices {
    known: FxHashMap<PriceClass, ClassPrices>,
    /// Whether to keep prices when the demand changes.
    pub is_frozen: bool,
}

impl ResourcePrices {
    /// Computes the prices of a class, unless they are known and the demand has shrunk by less than a tenth.
    pub fn update(&mut self, layout: &mut Layout, class: PriceClass, demand: &[i64], weight: Option<i32>) {
        if let Some(known) = self.known.get(&class)
            && (self.is_frozen || dot(&known.per_unit, demand) > 0.9 * known.demand_worth)
        {
            return;
        }
        let problem = layout.problem;
        let sites =
            problem.new_sites(class.sites).filter(|site| weight.is_none_or(|weight| problem.weight(*site) == weight));
        let per_unit = marginal_prices(demand, sites.flat_map(|site| &problem.sites[site].sizes));
        layout.steps += 500;
        let demand_worth = dot(&per_unit, demand);
        self.known.insert(class, ClassPrices { per_unit, demand_worth });
    }

    /// Prices these pods as one demand, on the pools of one weight or on all.
    pub fn price_items(&mut self, layout: &mut Layout, items: impl Iterator<Item = Item>, weight: Option<i32>) {
        for ClassDemand { class, demand } in demand_by_class(layout.problem, items) {
            self.update(layout, class, &demand, weight);
        }
    }

    /// The prices of a class. The caller must have called [`Self::update`] for it.
    pub fn per_unit(&self, class: PriceClass) -> &Weights {
        &self.known[&class].per_unit
    }

    /// What these pods' requests are worth, in dollars an hour; zero if their class has no prices.
    pub fn worth(&self, problem: &Problem, item: &Item) -> f64 {
        let known = self.known.get(&PriceClass::of(problem, item.shape, item.level));
        known.map_or(0.0, |known| dot(&known.per_unit, &problem.shapes[item.shape].need) * item.count as f64)
    }
}

/// The highest prices at which no size is worth more than it costs: the dual of covering `demand` with fractions
/// of nodes. A node whose pods are worth its cost is as good as a node can be.
fn marginal_prices<'a>(demand: &[i64], sizes: impl Iterator<Item = &'a Size>) -> Weights {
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
        (found[index] * (1.0 - SHARE_SPREAD_EVENLY) + if index <= MEMORY { even } else { 0.0 })
            / (*wanted).max(1) as f64
    };
    demand.iter().enumerate().map(price).collect()
}
