//! Holds what the controller's flags decide. Settings that users write on objects are in `options`.

use std::time::Duration;

use joiner_api::{ProviderInfo, Status, Time};
use joiner_model::Node;

#[derive(Clone, Debug)]
pub struct Settings {
    pub provider: &'static ProviderInfo,
    pub batch_idle: Duration,
    pub batch_max: Duration,
    pub solver: joiner_solver::Options,
    /// Whether to nominate pods to their planned nodes, where the role allows it.
    pub steering: bool,
    /// With more instances than this that no claim records, none is collected.
    pub max_orphans: usize,
    /// How long an instance type is avoided after a policy denied it.
    pub denied_for: Duration,
    pub spot_to_spot: bool,
    pub features: joiner_model::Features,
    /// The policy is `None` while node repair is off.
    pub repair: Option<RepairPolicy>,
    /// Whether to report what would be done, and write nothing.
    pub is_shadow: bool,
    pub collects_node_leases: bool,
    /// Whether there are metrics and Events for each object's state.
    pub observes_cluster_state: bool,
    /// Whether to leave out the series that name a pod.
    pub lean_metrics: bool,
}

impl Settings {
    /// The settings with every flag at its default.
    pub fn new(provider: &'static ProviderInfo) -> Self {
        Self {
            provider,
            batch_idle: Duration::from_secs(1),
            batch_max: Duration::from_secs(10),
            solver: joiner_solver::Options::default(),
            steering: true,
            max_orphans: 5,
            denied_for: Duration::from_secs(3600),
            spot_to_spot: false,
            features: joiner_model::Features::default(),
            repair: None,
            is_shadow: false,
            collects_node_leases: false,
            observes_cluster_state: false,
            lean_metrics: false,
        }
    }
}

/// When a node counts as unhealthy, and how it is then removed.
#[derive(Clone, Debug, PartialEq)]
pub struct RepairPolicy {
    /// A node condition, its unhealthy status, and for how long that is tolerated.
    pub tolerations: Vec<(String, Status, Duration)>,
    /// With more than this percentage of a pool's nodes unhealthy, none is repaired.
    pub threshold: usize,
    /// How long pods get to leave by the usual rules.
    pub grace: Duration,
}

impl RepairPolicy {
    /// The condition that makes the node due for repair first, and when.
    pub fn due(&self, node: &Node) -> Option<(Time, &str)> {
        let lapsing = self.tolerations.iter().filter_map(|(kind, status, span)| {
            let found = node.conditions.get(kind).filter(|found| found.status == *status)?;
            Some((found.last_transition_time + *span, kind.as_str()))
        });
        lapsing.min()
    }
}
