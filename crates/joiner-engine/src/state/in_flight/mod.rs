//! Holds what Joiner has decided and the cluster does not show yet.
//!
//! All of it lives in memory. A new process rebuilds what it needs from annotations, and clears the taints and
//! conditions that showed the rest.

pub mod arrivals;
pub mod assignments;
pub mod backoffs;
pub mod bookings;
pub mod buffers;
pub mod candidates;
pub mod holds;
pub mod interruptions;
pub mod launch_groups;
pub mod launches;
pub mod moves;
pub mod nominations;
pub mod passes;
pub mod pod_clocks;
pub mod reboots;
pub mod removals;
pub mod rollouts;
pub mod surge_checks;
pub mod terminations;
pub mod unused_launches;

use joiner_model::Key;
use rustc_hash::FxHashMap;

use self::arrivals::Arrivals;
use self::assignments::Assignments;
use self::backoffs::Backoffs;
use self::bookings::Bookings;
use self::buffers::Buffers;
use self::candidates::Candidates;
use self::holds::Holds;
use self::interruptions::Interruptions;
use self::launch_groups::LaunchGroups;
use self::launches::Launches;
use self::moves::Moves;
use self::nominations::Nominations;
use self::passes::Passes;
use self::pod_clocks::PodClocks;
use self::reboots::Reboots;
use self::removals::Removals;
use self::rollouts::Rollouts;
use self::surge_checks::SurgeChecks;
use self::terminations::Terminations;
use self::unused_launches::UnusedLaunches;

#[derive(Default)]
pub struct InFlight {
    // These follow a pod from its plan to its binding.
    pub arrivals: Arrivals,
    pub passes: Passes,
    pub assignments: Assignments,
    pub launches: Launches,
    pub launch_groups: LaunchGroups,
    pub holds: Holds,
    pub nominations: Nominations,
    pub unused_launches: UnusedLaunches,
    pub buffers: Buffers,
    pub bookings: Bookings,
    pub pod_clocks: PodClocks,
    // These follow a node on its way out.
    pub candidates: Candidates,
    pub surge_checks: SurgeChecks,
    pub removals: Removals,
    pub rollouts: Rollouts,
    pub reboots: Reboots,
    pub backoffs: Backoffs,
    pub moves: Moves,
    pub interruptions: Interruptions,
    pub terminations: Terminations,
}

impl InFlight {
    /// Drops what is left of a claim that no longer exists.
    pub fn forget_claim(&mut self, claim: &Key) {
        self.launches.forget(claim);
        self.holds.end(claim);
        self.candidates.forget(claim);
        self.reboots.forget(claim);
        self.interruptions.forget(claim);
    }
}

/// A table with an entry for each waiting pod would otherwise keep the size of the largest burst for good.
fn shrink_if_sparse<V>(table: &mut FxHashMap<Key, V>) {
    const SMALL_TABLE: usize = 1024;
    if table.capacity() > SMALL_TABLE.max(8 * table.len()) {
        table.shrink_to_fit();
    }
}
