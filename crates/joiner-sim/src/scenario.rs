//! What goes into a simulation, and what comes out. These are plain data: `world` runs a [`Scenario`], and `actions`
//! carries out its timeline.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use joiner_api::aws::AWS;
use joiner_api::{KarpenterVersion, NodePool};
use joiner_ec2::{AwsGates, Region};
use joiner_engine::{Report, Settings};
use joiner_manifests::Manifests;
use joiner_model::{DefaultSpreads, Key, Kind, Object};
use serde::Serialize;

use crate::images::ImageFault;
use crate::{CloudFaults, NodeFaults, Reserved, Sabotage, Trace, Violation};

#[derive(Clone, Debug)]
pub enum Action {
    Scale {
        workload: Key,
        replicas: usize,
    },
    /// The workload's pods are replaced by its strategy, as after `kubectl rollout restart`.
    Rollout(Key),
    /// Starts a Job with the pod template of this workload. Each pod finishes once it has run for so long.
    StartJob {
        template: Key,
        pods: usize,
        runs_for: Duration,
    },
    /// The same, but the pods are created only once a ProvisioningRequest with these parameters has got them their room.
    QueueJob {
        template: Key,
        pods: usize,
        runs_for: Duration,
        parameters: BTreeMap<String, String>,
    },
    /// Creates the pool, or replaces its spec and annotations.
    ApplyPool(Box<NodePool>),
    DeletePool(String),
    /// Creates or replaces pools, workloads, DaemonSets, namespaces, overlays, buffers and pod templates.
    Apply(Box<Manifests>),
    /// Replaces all that is wrong with the cloud.
    Cloud(CloudFaults),
    /// Replaces the faults of the nodes that boot from now on.
    Nodes(NodeFaults),
    /// Every class is edited to name a newer image.
    NewImage,
    /// The same, with an image on which pods fail.
    BadImage(ImageFault),
    /// Every class gets back the image that it named before the last of those two.
    RevertImage,
    /// AWS gets a newer image, which any name, tags or parameter then find. No class is edited.
    PublishImage(Option<ImageFault>),
    /// The images from before the first of those are deregistered.
    DeregisterFirstImages,
    /// One of the running instances vanishes without warning.
    LoseInstance,
    /// So many spot instances get their warning, and are taken back two minutes later.
    SpotWarnings(usize),
    /// So many spot instances get a rebalance recommendation.
    Rebalance(usize),
    FailStatusChecks(usize),
    /// So many nodes report `KernelReady=False`.
    BreakNodes(usize),
    /// One node reports a GPU error with this code of NVIDIA's.
    GpuError(u32),
    /// Any text arrives on the interruption queue.
    Message(String),
    /// Replaces the account's capacity reservations. Any class with a selector finds them all.
    Reserve(Vec<Reserved>),
    /// A merge patch for every class.
    EditClasses(serde_json::Value),
    /// Every NodeClaim vanishes, as after a restore of etcd from an old backup.
    LoseClaims,
    /// One node's allocatable amount of a device falls by one. Its capacity stays.
    SickDevice {
        lasts: Duration,
    },
    /// Every node that is there gets a VolumeAttachment that nothing removes.
    StaleAttachment,
    /// A user deletes the first node.
    DeleteNode,
    /// A user's merge patch. A key with an empty name stands for every object of the kind.
    Edit(Kind, Key, serde_json::Value),
    /// Stores an object as it is, or removes it.
    Put(Kind, Key, Option<Object>),
    /// So many of a workload's pods never become Ready: those that it has first, and then new ones.
    UnreadyPods {
        workload: Key,
        count: usize,
    },
    Pause(bool),
    Crash {
        down_for: Duration,
    },
    /// A second controller starts while the first is still acting.
    Overlap {
        lasts: Duration,
    },
    /// The controller is frozen, and finds that its clock has jumped.
    Freeze {
        lasts: Duration,
    },
    /// Every watch delivers nothing, until the controller notices 45 seconds later and connects again.
    SilentConnections,
    /// A webhook on evictions does not answer, so each fails after the webhook's timeout.
    SlowEvictions {
        lasts: Duration,
        timeout: Duration,
    },
    /// A webhook holds up the creation of the next NodeClaim for this long.
    SlowClaimCreation(Duration),
    /// From now on, an admission policy refuses the deletion of this pool's NodeClaims.
    DenyClaimDeletions {
        pool: String,
    },
    AllowClaimDeletions,
    /// From now on, an admission policy refuses every update of this node.
    DenyNodeUpdates {
        node: String,
    },
    /// The API server refuses the controller's credentials.
    Revoke {
        lasts: Duration,
    },
}

/// Random faults, each as a chance for every request or event that it could hit.
#[derive(Clone, Debug, Default)]
pub struct Faults {
    pub until: Duration,
    pub crash: f64,
    pub lose_request: f64,
    pub lose_reply: f64,
    pub delay: f64,
    pub repeat: f64,
    pub stall_watch: f64,
    pub restart_watch: f64,
    pub throttle: f64,
    /// The most that a controller's clock is off by.
    pub clock_skew: Duration,
}

#[derive(Clone)]
pub struct Scenario {
    pub manifests: Manifests,
    /// The region, which must have spot prices.
    pub region: Arc<Region>,
    pub settings: Settings,
    pub aws_gates: AwsGates,
    /// The default constraints of the scheduler, which the controller knows only from its settings.
    pub default_spreads: DefaultSpreads,
    pub timeline: Vec<(Duration, Action)>,
    pub duration: Duration,
    pub seed: u64,
    /// The shortest and the longest time from launch to joining.
    pub boot: (Duration, Duration),
    /// The share of the nodes that take longer than that, by up to twice as long again.
    pub stragglers: f64,
    /// The time from a pod's binding until it is Ready.
    pub pod_start: Duration,
    /// Whether the role covers pods/status.
    pub may_steer: bool,
    /// The name of a DaemonSet. A node shows its extended resources only once that pod runs there.
    pub device_plugin: Option<String>,
    pub faults: Faults,
    pub sabotage: Option<Sabotage>,
    /// For how long before the end the cluster must be at rest, with every pod running, if that is required.
    pub rests_for: Option<Duration>,
    /// An empty trace, which the outcome gets back filled.
    pub trace: Option<Trace>,
}

impl Scenario {
    pub fn new(manifests: Manifests, region: Arc<Region>, duration: Duration) -> Self {
        Self {
            manifests,
            region,
            settings: Settings::new(&AWS),
            aws_gates: AwsGates::default(),
            default_spreads: DefaultSpreads::default(),
            timeline: Vec::new(),
            duration,
            seed: 1,
            boot: (Duration::from_secs(30), Duration::from_secs(42)),
            stragglers: 0.0,
            pod_start: Duration::from_secs(1),
            may_steer: true,
            device_plugin: None,
            faults: Faults::default(),
            sabotage: None,
            rests_for: None,
            trace: None,
        }
    }

    /// Whether unhealthy nodes may be forced out, whatever the budgets.
    pub fn has_legacy_repair(&self) -> bool {
        let by_default = self.settings.karpenter_version == KarpenterVersion::V1_14;
        self.settings.repair.as_ref().is_some_and(|policy| policy.is_legacy.unwrap_or(by_default))
    }

    pub fn longest_boot(&self) -> Duration {
        if self.stragglers > 0.0 { 3 * self.boot.1 } else { self.boot.1 }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Moment {
    pub seconds: u64,
    pub usd_per_hour: f64,
    pub nodes: usize,
    pub running_pods: usize,
    pub pending_pods: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Figures {
    pub usd_total: f64,
    pub launches: usize,
    pub evictions: usize,
    /// A wait runs from a pod's creation to its binding.
    pub median_wait_seconds: f64,
    pub longest_wait_seconds: f64,
    pub starved: Starved,
    /// The time that pods existed and were not running, added up over all pods but those of DaemonSets.
    pub pod_seconds_pending: f64,
    /// The time that workloads which had been running had no running replica, added up over all of them.
    pub outage_seconds: f64,
    /// Of the workloads with two or more replicas, the mean share that one node held whole.
    pub on_one_node: f64,
    pub in_one_zone: f64,
    /// How many instances EC2 took back at the Spot Instance Advisor's rates.
    pub spot_interruptions: usize,
    /// How many pods were started on an image on which they fail, but for those of DaemonSets.
    pub pods_on_bad_image: usize,
    /// Samples taken at even intervals, of which the last is at the end.
    pub moments: Vec<Moment>,
    /// Invariants that were broken. Each is a bug in Joiner.
    pub violations: Vec<String>,
}

/// The pods that waited for a long time and never got a node, which the figures on waits do not cover.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Starved {
    pub pods: usize,
    /// How many of them still wait at the end. The others were deleted.
    pub still_pending: usize,
    pub longest_wait_seconds: f64,
}

#[derive(Debug, Default)]
pub struct Outcome {
    pub figures: Figures,
    /// The violations that `figures` has as text.
    pub violations: Vec<Violation>,
    /// What the engine reported, and when.
    pub journal: Vec<(Duration, Report)>,
    pub evicted_at: Vec<Duration>,
    /// When each pod but those of DaemonSets was bound, and to which node.
    pub bindings: Vec<(Duration, Key, Arc<str>)>,
    /// The launch templates and the instance profiles that are left.
    pub templates: Vec<joiner_ec2::api::LaunchTemplate>,
    pub profiles: Vec<String>,
    /// The messages that are left on the queue.
    pub messages: usize,
    pub nodes: Vec<Arc<joiner_model::Node>>,
    /// All that the API server holds at the end.
    pub objects: Vec<(Kind, Key, Object)>,
    /// The last moment at which the most pods ran, and its nodes.
    pub peak: (Moment, Vec<joiner_model::Host>),
    pub trace: Option<Trace>,
}
