//! What the engine asks of a cloud provider.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use joiner_api::nodeclass::ClassStatus;
use joiner_api::{Ec2NodeClass, Labels, Taint, Time};
use joiner_model::{CapacityType, Catalog, OfferingKey, Resources};

use crate::time::minutes;

/// On a class: what its nodes need to know of the cluster, kept for a restart during which the cloud cannot tell.
pub const CLUSTER_ANNOTATION: &str = "joiner.dev/cluster";

#[derive(Clone, Debug)]
pub enum CloudCall {
    /// With the name of a pool that uses the class, if any does. Answered by [`CloudReply::Resolved`].
    Resolve(Arc<Ec2NodeClass>, Option<String>),
    /// Removes the cluster's instance profiles other than these, once they have been out of use for a while.
    Tidy(BTreeSet<String>),
    /// Waits a while for [`CloudReply::Messages`].
    Receive,
    /// Removes the messages with these receipts from the queue.
    Acknowledge(Vec<String>),
    /// Answered by [`CloudReply::Notices`], about any instance of the account.
    CheckHealth,
    /// Answered by [`CloudReply::ShiftedZones`].
    Shifts,
    /// Removes all that was created for a class.
    Release(Arc<Ec2NodeClass>),
    /// Gets everything ready for a launch, and launches nothing. Answered by [`CloudReply::Prepared`].
    Prepare(Box<LaunchSpec>),
    /// A dry run of launching the first machine.
    Probe(Box<LaunchSpec>),
    /// Repeating it with the same arguments launches nothing more. Answered by [`CloudReply::Launched`].
    Launch {
        token: String,
        request: String,
        count: usize,
    },
    /// The cluster's instances in any state; with a token, only those of that launch.
    List {
        token: Option<String>,
    },
    /// Reads instances by provider ID, and terminates those that are marked. Answered by [`CloudReply::InstanceStates`].
    Inspect(Vec<InstanceQuery>),
    Tag {
        provider_id: String,
        node: String,
        claim: String,
    },
}

#[derive(Clone, Debug)]
pub struct LaunchSpec {
    pub class: Arc<Ec2NodeClass>,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    /// All of one capacity type, cheapest first.
    pub machines: Vec<OfferingKey>,
    /// Whether their order comes from prices that the cloud does not know, and so must be passed on.
    pub is_ranked: bool,
    pub full_subnets: Vec<String>,
    /// Of the claim's requests, those that change how a machine is launched.
    pub devices: Resources,
    pub min_values_relaxed: bool,
}

pub type CloudResult = Result<CloudReply, CloudError>;

#[derive(Debug)]
pub enum CloudReply {
    Done,
    Resolved(Box<Resolved>),
    /// Everything that the launch request is built from, in a form that the engine only stores.
    Prepared(String),
    /// Fewer instances than asked for is final.
    Launched {
        instances: Vec<Instance>,
        failures: Vec<Failure>,
    },
    Instances(Vec<Instance>),
    InstanceStates(Vec<(String, InstanceState)>),
    Messages(Vec<Message>),
    /// With instance IDs.
    Notices(Vec<(String, Notice)>),
    /// Their IDs.
    ShiftedZones(BTreeSet<String>),
    /// The feature is not switched on, so there is no need to ask again.
    Off,
}

/// News of an instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Notice {
    SpotInterrupted,
    Rebalance,
    Stopped,
    Terminated,
    ReservationInterrupted,
    ScheduledChange,
    InstanceImpaired,
    SystemImpaired,
    EventScheduled,
    Irrelevant,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    pub receipt: String,
    /// `None` if it cannot be read.
    pub notice: Option<Notice>,
    /// Their IDs.
    pub instances: Vec<String>,
    pub sent: Option<Time>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stock {
    pub free: i64,
    pub total: i64,
}

#[derive(Clone, Debug, Default)]
pub struct Resolved {
    /// Without conditions.
    pub status: ClassStatus,
    /// Each condition that `Ready` depends on, with the reason and message if it is false.
    pub checks: Vec<(&'static str, Option<(&'static str, String)>)>,
    pub hash: String,
    pub catalog: Arc<Catalog>,
    /// By subnet: for how many nodes and pods it has addresses.
    pub addresses: BTreeMap<String, i64>,
    /// By ID.
    pub reservations: BTreeMap<String, Stock>,
    pub placement_group: Option<String>,
    /// What works less well than it should, and why.
    pub notes: Vec<String>,
    /// Whether a lookup failed, so that part of the status is from before.
    pub is_stale: bool,
    /// The lookups that failed, and whose last answers stand in.
    pub lookup_problem: Option<String>,
    /// How the dry run failed, if in a way that need not stop every launch.
    pub dry_run_problem: Option<String>,
    /// The value for [`CLUSTER_ANNOTATION`], if the cloud has one to keep.
    pub cluster_record: Option<String>,
    /// Why prices are not the region's current ones.
    pub price_problem: Option<String>,
    pub user_data_bytes: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Instance {
    pub provider_id: String,
    pub machine: OfferingKey,
    pub image: String,
    pub subnet: String,
    /// Empty in the reply to a launch.
    pub security_groups: Vec<String>,
    pub token: Option<String>,
    pub launched: Option<Time>,
    pub is_live: bool,
    /// Of its placement group. Missing in the reply to a launch.
    pub partition: Option<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstanceState {
    Running,
    ShuttingDown,
    Terminated,
    /// Long gone, or too young to be listed.
    Unlisted,
    /// It lacks this cluster's tags, and was left alone.
    Foreign,
}

#[derive(Clone, Debug)]
pub struct CloudError {
    /// Whether the call may have taken effect all the same.
    pub is_doubtful: bool,
    pub failure: Failure,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub cause: Cause,
    /// What the cloud blames, if anything.
    pub machine: Option<OfferingKey>,
    /// One word, for a condition.
    pub reason: &'static str,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cause {
    /// Throttling, an outage or lost credentials: nothing about the request is wrong.
    Transient,
    /// Something that was prepared is gone; preparing again will do.
    Stale,
    InsufficientCapacity,
    /// The cloud refuses this type, or this type in this zone. That can pass.
    NotOffered,
    /// The cloud gave up on this offering because of another error in the same reply.
    Untried,
    Quota,
    /// It has no free address, or the error names it.
    SubnetUnusable(String),
    /// A spread placement group has all the instances that it may have in the zone.
    ZoneFull,
    CapacityTypeClosed(CapacityType),
    /// Not authorised, perhaps because of the instance type.
    TypeDenied,
    /// Not authorised, whatever the instance type.
    ActionDenied,
    /// The error does not say what to avoid.
    Other,
}

/// How long the cloud may take to list an instance that it launched.
pub const VISIBILITY_LAG: Duration = minutes(3);

/// One instance to read, and whether to terminate it if it is running.
#[derive(Clone, Debug)]
pub struct InstanceQuery {
    pub provider_id: String,
    pub terminate: bool,
}

impl LaunchSpec {
    /// Whether claims with these two specs can share one request.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        self.machines == other.machines
            && self.is_ranked == other.is_ranked
            && self.labels == other.labels
            && self.taints == other.taints
            && self.devices == other.devices
            && self.min_values_relaxed == other.min_values_relaxed
            && self.class.metadata.uid == other.class.metadata.uid
    }
}

impl Notice {
    pub(crate) fn metric_name(self) -> &'static str {
        self.names().0
    }

    pub(crate) fn event_reason(self) -> &'static str {
        self.names().1
    }

    /// Its name in metrics, and the reason of its Event.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::SpotInterrupted => ("spot_interrupted", "SpotInterrupted"),
            Self::Rebalance => ("rebalance_recommendation", "SpotRebalanceRecommendation"),
            Self::Stopped => ("instance_stopped", "InstanceStopping"),
            Self::Terminated => ("instance_terminated", "InstanceTerminating"),
            Self::ReservationInterrupted => {
                ("capacity_reservation_interrupted", "CapacityReservationInstanceInterrupted")
            }
            Self::ScheduledChange => ("scheduled_change", "InstanceUnhealthy"),
            Self::InstanceImpaired => ("instance_status", "InstanceUnhealthy"),
            Self::SystemImpaired => ("system_status", "InstanceUnhealthy"),
            Self::EventScheduled => ("event_status", "InstanceUnhealthy"),
            Self::Irrelevant => ("no_op", ""),
        }
    }

    pub(crate) fn description(self) -> &'static str {
        match self {
            Self::SpotInterrupted => "EC2 takes this spot instance back within two minutes",
            Self::Rebalance => "this spot instance is at a raised risk of interruption",
            Self::Stopped => "its instance is being stopped",
            Self::Terminated => "its instance is being terminated",
            Self::ReservationInterrupted => "the owner of its capacity reservation is taking that back",
            Self::ScheduledChange | Self::EventScheduled => "AWS has scheduled maintenance for its instance",
            Self::InstanceImpaired | Self::SystemImpaired => "its instance has failed a status check for two minutes",
            Self::Irrelevant => "",
        }
    }

    pub(crate) fn is_fatal(self) -> bool {
        !matches!(self, Self::Rebalance | Self::Irrelevant)
    }

    /// The machine may never answer again, so its pods are not waited for.
    pub(crate) fn forces_drain(self) -> bool {
        matches!(self, Self::InstanceImpaired | Self::SystemImpaired)
    }

    /// Whether the instance goes within minutes, whatever protects its pods.
    pub(crate) fn is_imminent(self) -> bool {
        !matches!(self, Self::ScheduledChange | Self::EventScheduled)
    }
}
