//! Chooses the cheapest nodes for pending pods, and finds nodes to remove or replace.
//!
//! The solver is pure: it reads a [`Snapshot`] and knows no time or I/O. The same snapshot and options always give the
//! same plan.
//!
//! # Terms
//!
//! - A *shape* is a group of pods that can take each other's place.
//! - A *relaxation* is a shape's rules with some preferences given up. Its index is its *level*.
//! - A *pool variant* is a NodePool with a value chosen for each custom label that the pool leaves open.
//! - A *site* is an existing host, or the offerings of a pool variant that no rule tells apart.
//! - A *size* is one offering of a site, with the room that it has for pods.
//! - A *counter* counts the pods that one rule is about, by topology domain.
//! - A *layout* is a solution in the making. Its *bins* are the existing hosts and the planned nodes.
//!
//! # Map
//!
//! A snapshot is first compiled to a `Problem`, which the search only reads:
//!
//! - `problem` runs the compilation and holds its result.
//! - `shapes` groups the pods, after `volumes` and `devices` have turned their claims into rules on nodes, and
//!   `new_devices` into amounts.
//! - `relaxations` lists where each shape may go, from its first choice to its last.
//! - `pool_variants` and `sites` group the hosts and offerings.
//! - `counters` compiles spreads, pod affinity and host ports.
//! - `space` turns resources into short vectors.
//! - `steering` marks the spreads whose pods must be packed in a certain way if they are to be nominated.
//!
//! The search changes one `Layout` in place:
//!
//! - `layout` owns the bins, and keeps `tally` (the counters' values) and `headroom` (the limits) in step with them.
//! - `absorb` puts pods into bins that are already there.
//! - `pack` opens new nodes. It fills each with `fill`, and compares them by `prices`.
//! - `improve` packs a few nodes anew at a time, and keeps what is cheaper.
//! - `settle` replays the layout under kube-scheduler's exact rules, and drops whatever fails.
//! - `mix` repeats the whole search until each pool keeps its share of on-demand capacity.
//!
//! The cheapest layout is then adjusted for what comes after the launch:
//!
//! - `expected` makes planned nodes larger for pods that are about to arrive.
//! - `replicas` exchanges pods between planned nodes, so that no node holds a whole workload.
//! - `report` writes the [`Plan`]. It asks `alternatives` what else each node may be launched as, and `explain` why a
//!   pod got no node.
//! - `first_choice` picks among those alternatives, so that no zone holds a whole workload, and no spot offering much
//!   of a pool, as `spot_shares` counts it.
//!
//! [`solve`] runs those steps. [`consolidate()`] reuses them for the pods of nodes that might go, [`remedy()`] solves
//! again with small changes to find one that helps a refused pod, and [`lower_bound`] says how cheap a plan could be.
//! [`solve_whole`] tries each zone in turn for pods that must all get a place.

mod absorb;
mod alternatives;
mod bound;
mod consolidate;
mod counters;
mod devices;
mod disks;
mod expected;
mod explain;
mod fill;
mod first_choice;
mod headroom;
mod improve;
mod layout;
mod mix;
mod new_devices;
mod pack;
mod pool_variants;
mod prices;
mod problem;
mod relaxations;
mod remedy;
mod replicas;
mod report;
mod settle;
mod shapes;
mod sites;
mod space;
mod spot_shares;
mod steering;
mod tally;
mod volumes;
mod whole;

use joiner_model::{Plan, Snapshot};

pub use crate::consolidate::{Allowance, Candidate, ConsolidationInput, Move, Proposal, consolidate};
use crate::layout::Layout;
use crate::problem::Problem;
pub use crate::remedy::{Change, Remedy, remedy};
use crate::shapes::ShapeId;
use crate::tally::Domains;
pub use crate::whole::solve_whole;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Options {
    /// Whether preferred terms and `ScheduleAnyway` shape new nodes.
    pub respect_preferences: bool,
    /// Whether a node is refused rather than launched with fewer choices than `minValues` asks for.
    pub strict_min_values: bool,
    /// Whether pods will be nominated to their nodes.
    pub is_steered: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { respect_preferences: true, strict_min_values: true, is_steered: true }
    }
}

/// Gives every pod of the snapshot a host, a new node or a reason.
pub fn solve(snapshot: &Snapshot, options: Options) -> Plan {
    let mut problem = Problem::compile(snapshot, options);
    steering::mark_spreads(&mut problem);
    let is_expendable =
        |shape: &shapes::Shape| Some(shape.priority()) < snapshot.min_priority && !shape.sample.is_buffer_unit();
    for shape in &mut problem.shapes {
        shape.launchable &= !is_expendable(shape);
    }
    mix::keeping_shares(&mut problem, by_priority)
}

/// Packs all pods together, which is cheapest. If that leaves out a pod in favour of one of lower priority, it starts
/// again and packs one priority at a time.
fn by_priority(problem: &Problem) -> Plan {
    let all: Vec<ShapeId> = (0..problem.shapes.len()).collect();
    let mut solution = arrange(problem, &[&all]);
    if solution.layout.favours_lower_priority() {
        let priority = |shape: &ShapeId| problem.shapes[*shape].priority();
        let ranks: Vec<&[ShapeId]> = all.chunk_by(|a, b| priority(a) == priority(b)).collect();
        solution = arrange(problem, &ranks);
    }
    let Solution { mut layout, bindings } = solution;
    let mut placed = settle::name_pods(problem, &bindings);
    expected::enlarge_nodes(&mut layout);
    replicas::spread_over_nodes(&mut layout, &mut placed);
    let mut plan = report::plan(layout, &placed);
    let on_hosts = placed.iter().filter(|each| each.bin < problem.host_count()).map(|each| (each.pod, each.bin));
    first_choice::choose(problem.snapshot, on_hosts, &[], 0.0, &mut plan.nodes);
    plan
}

/// The least that new nodes can cost, in dollars an hour, for the pods that `plan` puts on new nodes.
pub fn lower_bound(snapshot: &Snapshot, options: Options, plan: &Plan) -> f64 {
    bound::lower_bound(&Problem::compile(snapshot, options), plan)
}

/// A settled layout, with an order in which its pods can be bound.
struct Solution<'a> {
    layout: Layout<'a>,
    bindings: Vec<settle::Binding>,
}

/// Places each rank of shapes before the next gets any room.
fn arrange<'a>(problem: &'a Problem<'a>, ranks: &[&[ShapeId]]) -> Solution<'a> {
    let mut layout = Layout::new(problem);
    let mut bindings = Vec::new();
    for shapes in ranks {
        for domains in [Domains::Launchable, Domains::LaunchableWithAffinity] {
            layout.find_launchable_domains(shapes, domains);
            absorb::onto_hosts(&mut layout, shapes);
            pack::by_preference_and_weight(&mut layout, shapes, None);
            if !layout.waiting(shapes).is_empty() {
                // A pod with no place needs the spare room more than an unsteerable pod does.
                for bin in layout.new_bins() {
                    layout.set_spare(bin, problem.space.zero());
                }
                absorb::with_growth(&mut layout, shapes);
            }
            improve::improve(&mut layout);
            bindings = settle::settle(&mut layout);
            if layout.waiting(shapes).is_empty() {
                break;
            }
        }
        layout.find_launchable_domains(shapes, Domains::Existing);
        if absorb::one_by_one(&mut layout, shapes) {
            bindings = settle::settle(&mut layout);
        }
    }
    Solution { layout, bindings }
}
