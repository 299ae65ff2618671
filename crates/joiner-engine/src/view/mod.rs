//! Answers every question about the state. A [`View`] borrows it read-only, so asking can change nothing.
//!
//! Controllers, gauges and the preview all ask the same questions, which is why `joiner explain` says what the
//! controller would do.
//!
//! | Module | Answers |
//! |---|---|
//! | `classes` | Can this class launch, and with which catalogue? |
//! | `hosts`, `daemons`, `snapshot` | What does the solver get to see? |
//! | `launch_choices`, `reservations` | What may this claim be launched as? |
//! | `usage`, `overshoot` | What is left of limits, caps and commitments? |
//! | `static_pools`, `buffers` | Which nodes and units should there be? |
//! | `provisioning_requests`, `bookings` | Which claims and pods wait for a request, and where is its room? |
//! | `doubt`, `unknown_fields` | Is too little known to delete this? |
//! | `drift`, `repair` | Is this node outdated, or broken? |
//! | `rollouts`, `rollout_estimates` | What does a staged rollout keep, and how long would it take? |
//! | `budgets`, `candidates`, `consolidation` | Which nodes may be disrupted? |
//! | `demand`, `surplus` | Which pods are about to arrive, and which nodes could a pool do without? |
//! | `failing_zones` | Which zones may a plan not count on? |
//! | `terminate_first` | May this node go before its replacement comes? |
//! | `deletion_costs` | What does it cost to move these pods, and which should a ReplicaSet remove first? |
//! | `evictions` | Would the eviction API let this pod go? |
//! | `volumes` | Has this node brought its local volumes, and do they keep it? |
//! | `verdicts` | What would become of each node, given time? |
//! | `drains` | What does this node's drain still wait for? |
//! | `gauges` | What do the metrics show? |

mod bookings;
pub mod budgets;
pub mod buffers;
pub mod candidates;
pub mod classes;
pub mod consolidation;
mod daemons;
pub mod deletion_costs;
mod demand;
mod doubt;
mod drains;
pub mod drift;
mod evictions;
mod failing_zones;
pub mod gauges;
pub mod hosts;
pub mod launch_choices;
pub mod overshoot;
pub mod provisioning_requests;
pub mod repair;
mod reservations;
pub mod rollout_estimates;
pub mod rollouts;
pub mod snapshot;
pub mod static_pools;
mod surplus;
mod terminate_first;
pub mod unknown_fields;
pub mod usage;
pub mod verdicts;
mod volumes;

use std::sync::Arc;
use std::time::Duration;

use joiner_api::{NodeClaim, Time};
use joiner_model::{Kind, Node};

use crate::names;
use crate::options::pool::PoolOptions;
use crate::report::{Report, Subject};
use crate::settings::Settings;
use crate::state::State;
use crate::state::cluster::Cluster;
use crate::state::in_flight::InFlight;
use crate::state::supply::Supply;
use crate::state::watches::Watches;

#[derive(Clone, Copy)]
pub struct View<'a> {
    pub now: Time,
    pub started: Time,
    pub settings: &'a Settings,
    pub cluster: &'a Cluster,
    pub watches: &'a Watches,
    pub supply: &'a Supply,
    pub in_flight: &'a InFlight,
}

impl State {
    pub fn view(&self) -> View<'_> {
        View {
            now: self.now,
            started: self.started,
            settings: &self.settings,
            cluster: &self.cluster,
            watches: &self.watches,
            supply: &self.supply,
            in_flight: &self.in_flight,
        }
    }
}

impl View<'_> {
    /// Whether the switch that stops all voluntary disruption and garbage collection is on.
    pub fn is_paused(&self) -> bool {
        self.supply.options().is_paused
    }

    /// How long a pass over the whole cluster waits before the next of its kind. Both its work and the changes that ask
    /// for one grow with the cluster, so without a longer rest the total would grow with the square.
    pub fn rest_between_passes(&self) -> Duration {
        Duration::from_millis(2 * self.cluster.nodes().len() as u64)
    }

    /// A pool that does not exist has the defaults.
    pub fn pool_options(&self, pool: &str) -> PoolOptions {
        self.cluster.pool_named(pool).map(|pool| PoolOptions::of(pool)).unwrap_or_default()
    }

    /// Makes a report about a claim, with an Event on its node too.
    pub fn about_claim_and_node(&self, claim: &NodeClaim, report: Report) -> Report {
        let also_about = self.cluster.node_of(claim).map(|node| Subject::of(Kind::Node, &node.metadata));
        Report { also_about, ..report.about_claim(claim) }
    }

    /// Whether the process can exit without leaving a launch half done or a node held.
    pub fn is_safe_to_exit(&self) -> bool {
        let stays_shut = |node: &Node| self.cluster.claim_of(node).is_some_and(|claim| self.is_kept_shut(claim));
        let is_held = |node: &Arc<Node>| names::is_held(node) && !self.is_leaving(node) && !stays_shut(node);
        let launches = &self.in_flight.launches;
        let is_busy = launches.is_imminent() || launches.has_unrecorded() || self.cluster.nodes().values().any(is_held);
        !is_busy || !self.watches.is_synced() || self.settings.is_shadow
    }
}
