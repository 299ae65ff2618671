//! Holds what the controller's flags decide. Settings that users write on objects are in `options`.

pub mod repair;

use std::time::Duration;

use joiner_api::{DisruptionReason, KarpenterVersion, ProviderInfo};
use joiner_model::DefaultSpreads;

use self::repair::RepairPolicy;
use crate::cloud::Cloud;

#[derive(Clone, Debug)]
pub struct Settings {
    pub provider: &'static ProviderInfo,
    /// The release whose defaults apply.
    pub karpenter_version: KarpenterVersion,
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
    /// The reasons for which a node may go before its replacement, if that needs the node's own place.
    pub terminates_first_for: Vec<DisruptionReason>,
    /// Whether to tell ReplicaSets which pods to remove first.
    pub manages_deletion_costs: bool,
    pub default_spreads: DefaultSpreads,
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
            karpenter_version: KarpenterVersion::default(),
            batch_idle: Duration::from_secs(1),
            batch_max: Duration::from_secs(10),
            solver: joiner_solver::Options::default(),
            steering: true,
            max_orphans: 5,
            denied_for: Duration::from_secs(3600),
            spot_to_spot: false,
            features: joiner_model::Features::default(),
            repair: None,
            terminates_first_for: Vec::new(),
            manages_deletion_costs: false,
            default_spreads: DefaultSpreads::default(),
            is_shadow: false,
            collects_node_leases: false,
            observes_cluster_state: false,
            lean_metrics: false,
        }
    }

    /// Adds what the provider's own flags decide.
    pub fn for_cloud(mut self, cloud: &dyn Cloud) -> Self {
        if let Some(repair) = &mut self.repair {
            repair.may_reboot = cloud.may_reboot();
        }
        self
    }
}
