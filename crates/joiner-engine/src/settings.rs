use std::time::Duration;

#[derive(Clone, Debug)]
pub struct Settings {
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
    /// `None` while node repair is off.
    pub repair: Option<crate::RepairPolicy>,
    /// Whether to report what would be done, and write nothing.
    pub is_shadow: bool,
    pub collects_node_leases: bool,
    /// Whether there are metrics and Events for each object's state.
    pub observes_cluster_state: bool,
    /// Whether to leave out the series that name a pod.
    pub lean_metrics: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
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
