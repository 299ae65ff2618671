//! Fills one bin so that its resources run out together, large pods first.
//!
//! `pack` calls this for each node that it tries. Which node to open is not decided here.

use rustc_hash::FxHashMap;

use crate::layout::{BinId, Layout, ShapeLevel};
use crate::shapes::{Shape, ShapeId, Tier};
use crate::space::{CPU, MEMORY, Weights, add, extended_mask, fits_beside, times_beside};

/// How many pods of a queue may be turned away from one bin. This keeps a fill from scanning every waiting pod.
const MAX_MISSES: usize = 48;
/// The room to spare beside unsteerable pods, as a share of their requests. With less, a second round of launches is
/// usual. Without steering that round comes anyway, and half as much gives the lowest bill.
const SPARE_SHARE: f64 = 0.12;

/// Which pods a fill may add.
#[derive(Clone, Copy, PartialEq)]
pub enum Admission {
    All,
    NeedsAccelerator,
}

impl Admission {
    fn admits(self, shape: &Shape) -> bool {
        self == Self::All || shape.needs_accelerator
    }
}

/// Shapes of similar proportions and size, largest first. Only the head of each queue competes for the next place.
struct Queue {
    tier: Tier,
    sites: usize,
    shapes: Vec<ShapeId>,
    /// The least memory per processor among the shapes.
    min_ratio: f64,
}

/// The waiting shapes, sorted so that a fill finds the next pod quickly.
pub struct Queues {
    queues: Vec<Queue>,
    unsteerable: Vec<ShapeId>,
    /// The level of relaxation at which each shape is being packed.
    pub levels: FxHashMap<ShapeId, usize>,
}

struct Cursor<'q> {
    queue: &'q Queue,
    position: usize,
    misses: usize,
}

impl Queues {
    pub fn new(layout: &Layout, levels: &[ShapeLevel]) -> Self {
        let (unsteerable, mut sorted): (Vec<_>, Vec<_>) =
            levels.iter().copied().partition(|each| layout.problem.shapes[each.shape].tier == Tier::Unsteerable);
        let mut unsteerable: Vec<ShapeId> = unsteerable.into_iter().map(|each| each.shape).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut unsteerable);
        sorted.sort_by_key(|each| std::cmp::Reverse(layout.problem.shapes[each.shape].need[CPU]));
        let mut queues: Vec<Queue> = Vec::new();
        let mut index = FxHashMap::default();
        for ShapeLevel { shape: id, level } in sorted {
            let shape = &layout.problem.shapes[id];
            let cpu = shape.need[CPU].max(1) as f64;
            let sites = shape.relaxation(level).sites;
            let ratio = shape.need[MEMORY] as f64 / cpu;
            let others = (extended_mask(&shape.need), shape.needs_accelerator);
            let key = (shape.tier, sites, others, (ratio.max(1.0).log2() * 1.5) as i32, (cpu.log2() / 2.0) as i32);
            let at = *index.entry(key).or_insert_with(|| {
                queues.push(Queue { tier: shape.tier, sites, shapes: Vec::new(), min_ratio: ratio });
                queues.len() - 1
            });
            queues[at].shapes.push(id);
            queues[at].min_ratio = queues[at].min_ratio.min(ratio);
        }
        Self { queues, unsteerable, levels: levels.iter().map(|each| (each.shape, each.level)).collect() }
    }

    pub fn drop_finished(&mut self, layout: &Layout) {
        for queue in &mut self.queues {
            queue.shapes.retain(|shape| layout.unplaced[*shape] > 0);
        }
        self.unsteerable.retain(|shape| layout.unplaced[*shape] > 0);
        self.queues.retain(|queue| !queue.shapes.is_empty());
    }

    /// Adds pods of these tiers in turn. `demand` is all that waits for this site.
    pub fn fill(&self, layout: &mut Layout, bin: BinId, tiers: &[Tier], demand: &[i64], admission: Admission) {
        let room = &layout.size(bin).room;
        let pressure = |index: usize| demand[index] as f64 / room[index].max(1) as f64;
        let tightest = pressure(CPU).max(pressure(MEMORY));
        // A resource that will be left over anyway must not steer the choice.
        let matters = |index: usize| {
            room[index] > 0 && demand[index] > 0 && (index <= MEMORY || pressure(index) > 0.7 * tightest)
        };
        let scale: Weights =
            (0..room.len()).map(|index| if matters(index) { 1.0 / room[index] as f64 } else { 0.0 }).collect();
        for &tier in tiers {
            match tier {
                Tier::Unsteerable => self.fill_with_sample(layout, bin, admission),
                // An anchor may have been waiting for another to arrive.
                Tier::Anchor => {
                    self.fill_from(layout, bin, tier, &scale, admission);
                    self.fill_from(layout, bin, tier, &scale, admission);
                }
                Tier::Filler => self.fill_from(layout, bin, tier, &scale, admission),
            }
        }
    }

    /// Takes the same share of every unsteerable shape, since a fair sample is what the scheduler will send.
    fn fill_with_sample(&self, layout: &mut Layout, bin: BinId, admission: Admission) {
        const ROUNDS: usize = 32;
        let problem = layout.problem;
        let room = &layout.size(bin).room;
        let share = if problem.options.is_steered { SPARE_SHARE } else { SPARE_SHARE / 2.0 };
        let mut taken: FxHashMap<ShapeId, usize> = FxHashMap::default();
        let mut misses = 0;
        for (round, (position, &shape)) in
            (1..=ROUNDS).flat_map(|round| self.unsteerable.iter().enumerate().map(move |entry| (round, entry)))
        {
            let before = taken.get(&shape).copied().unwrap_or(0);
            // The offset staggers the turns of shapes with fewer pods than there are rounds.
            let due = (((layout.unplaced[shape] + before) * round + position % ROUNDS) / ROUNDS).saturating_sub(before);
            if due == 0 || !admission.admits(&problem.shapes[shape]) {
                continue;
            }
            let need = &problem.shapes[shape].need;
            let mut padded = need.clone();
            for amount in &mut padded[..=MEMORY] {
                *amount += (*amount as f64 * share) as i64;
            }
            let fitting = times_beside(&padded, &layout.bins[bin].used, room);
            let count = layout.place_up_to(bin, shape, self.levels[&shape], due.min(fitting));
            if count > 0 {
                let mut spare = layout.bins[bin].spare.clone();
                add(&mut spare, &padded, count as i64);
                add(&mut spare, need, -(count as i64));
                layout.set_spare(bin, spare);
                taken.insert(shape, before + count);
            }
            misses += usize::from(fitting < due);
            if misses == MAX_MISSES {
                return;
            }
        }
    }

    fn fill_from(&self, layout: &mut Layout, bin: BinId, tier: Tier, scale: &[f64], admission: Admission) {
        let problem = layout.problem;
        let site = layout.bins[bin].site;
        let room = &layout.size(bin).room;
        let admitted = self.queues.iter().filter(|queue| {
            queue.tier == tier
                && problem.site_sets[queue.sites].contains(site)
                && admission.admits(&problem.shapes[queue.shapes[0]])
        });
        let mut cursors: Vec<Cursor> = admitted.map(|queue| Cursor { queue, position: 0, misses: 0 }).collect();
        loop {
            cursors.retain_mut(|cursor| cursor.advance(layout, bin));
            layout.steps += cursors.len();
            let used = &layout.bins[bin].used;
            let free: Weights =
                room.iter().zip(used).zip(scale).map(|((room, used), scale)| (room - used) as f64 * scale).collect();
            let scored =
                cursors.iter_mut().map(|cursor| (fit_score(&problem.shapes[cursor.head()].need, &free, scale), cursor));
            let Some((_, best)) = scored.reduce(|best, next| if next.0 > best.0 { next } else { best }) else { return };
            let shape = best.head();
            // Pods are placed several at a time while there is plenty of room.
            let batch = (times_beside(&problem.shapes[shape].need, used, room) / 8).max(1);
            if layout.place_up_to(bin, shape, self.levels[&shape], batch) == 0 {
                best.position += 1;
                best.misses += 1;
            }
        }
    }
}

impl Cursor<'_> {
    fn head(&self) -> ShapeId {
        self.queue.shapes[self.position]
    }

    /// Moves to the largest waiting shape that fits; false if there is none.
    fn advance(&mut self, layout: &Layout, bin: BinId) -> bool {
        let shapes = &layout.problem.shapes;
        let used = &layout.bins[bin].used;
        let room = &layout.size(bin).room;
        while self.position < self.queue.shapes.len() && self.misses < MAX_MISSES {
            if layout.unplaced[self.head()] == 0 {
                self.position += 1;
            } else if fits_beside(&shapes[self.head()].need, used, room) {
                return true;
            } else {
                let max_cpu =
                    ((room[CPU] - used[CPU]) as f64).min((room[MEMORY] - used[MEMORY]) as f64 / self.queue.min_ratio);
                let too_large = self.queue.shapes[self.position..]
                    .partition_point(|shape| shapes[*shape].need[CPU] as f64 > max_cpu);
                self.position += too_large.max(1);
                self.misses += usize::from(too_large == 0);
            }
        }
        false
    }
}

/// Scores a pod higher the larger it is, and the closer its proportions are to those of the free room.
fn fit_score(need: &[i64], free: &[f64], scale: &[f64]) -> f64 {
    let mut along = 0.0;
    let mut length = 1e-18;
    for ((need, free), scale) in need.iter().zip(free).zip(scale) {
        let share = *need as f64 * scale;
        along += share * free;
        length += share * share;
    }
    // This is the squared cosine of the angle between them, but for a factor that all pods share.
    let alignment = along * along / length;
    alignment.powi(12) * length.sqrt()
}
