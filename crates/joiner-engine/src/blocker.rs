//! A [`Blocker`] says why a node stays. The view finds it, and both Events and the command line render it.

use std::fmt;

use joiner_api::{DisruptionReason, Time, keys};
use joiner_model::{Key, Kind};

use crate::names;

#[derive(Clone, Debug, PartialEq)]
pub enum Blocker {
    /// The node has no claim of this kind of class, which is the one that Joiner manages.
    Unmanaged(joiner_model::Kind),
    NoPool(String),
    StaticPool,
    /// The node keeps room for a unit of a CapacityBuffer.
    HoldsBuffer {
        unit: Key,
    },
    /// A ProvisioningRequest has room booked on the node.
    Booked {
        request: Key,
    },
    BadSettings(String),
    Starting,
    Leaving,
    Rebooting,
    Awaited,
    ZonalShift,
    /// The node is old, and its turn in a staged rollout has yet to come. The text says what the rollout is at.
    RolloutWaits(String),
    /// The text says why the rollout has halted.
    RolloutHalted(String),
    NeverConsolidated,
    NotEmpty {
        pod: Key,
    },
    NotQuiet {
        until: Time,
    },
    MovedTooOften {
        pod: Key,
        times: usize,
    },
    KeepsMissing {
        pod: Key,
    },
    NodeProtected,
    /// `until` is [`Time::NEVER`] for a protection that does not end.
    PodProtected {
        pod: Key,
        until: Time,
    },
    TwoDisruptionBudgets {
        pod: Key,
        names: [Key; 2],
    },
    DisruptionBudget {
        pod: Key,
        name: Key,
        is_for_good: bool,
    },
    LocalVolume {
        pod: Key,
        claim: Key,
    },
    PoolBudget {
        index: usize,
        reason: DisruptionReason,
        until: Time,
    },
    BudgetInUse {
        nodes: usize,
    },
    Paused,
    /// The watch of this kind is broken.
    Unwatched(Kind),
    /// An object that concerns the node cannot be read. The text names the object and the field.
    Unreadable(String),
    /// Writes to the node keep failing.
    Unwritable,
    /// The node, or an object that concerns it, has something that Joiner does not know. The text names both.
    UnknownField(String),
    ReplacementFailed {
        until: Time,
    },
    NoPrice,
    NoRoom,
    NoSaving {
        is_held_to_spot: bool,
    },
}

impl Blocker {
    /// Returns a stable name, so that programs need not parse the message.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Unmanaged(_) => "Unmanaged",
            Self::NoPool(_) => "NoPool",
            Self::StaticPool => "StaticPool",
            Self::HoldsBuffer { .. } => "HoldsBuffer",
            Self::Booked { .. } => "Booked",
            Self::BadSettings(_) => "BadSettings",
            Self::Starting => "Starting",
            Self::Leaving => "Leaving",
            Self::Rebooting => "Rebooting",
            Self::Awaited => "Awaited",
            Self::ZonalShift => "ZonalShift",
            Self::RolloutWaits(_) => "RolloutWaits",
            Self::RolloutHalted(_) => "RolloutHalted",
            Self::NeverConsolidated => "NeverConsolidated",
            Self::NotEmpty { .. } => "NotEmpty",
            Self::NotQuiet { .. } => "NotQuiet",
            Self::MovedTooOften { .. } => "MovedTooOften",
            Self::KeepsMissing { .. } => "KeepsMissing",
            Self::NodeProtected => "NodeProtected",
            Self::PodProtected { .. } => "PodProtected",
            Self::TwoDisruptionBudgets { .. } => "TwoDisruptionBudgets",
            Self::DisruptionBudget { .. } => "DisruptionBudget",
            Self::LocalVolume { .. } => "LocalVolume",
            Self::PoolBudget { .. } => "PoolBudget",
            Self::BudgetInUse { .. } => "BudgetInUse",
            Self::Paused => "Paused",
            Self::Unwatched(_) => "Unwatched",
            Self::Unreadable(_) => "Unreadable",
            Self::Unwritable => "Unwritable",
            Self::UnknownField(_) => "UnknownField",
            Self::ReplacementFailed { .. } => "ReplacementFailed",
            Self::NoPrice => "NoPrice",
            Self::NoRoom => "NoRoom",
            Self::NoSaving { .. } => "NoSaving",
        }
    }

    /// Whether it keeps a node that would otherwise be up for disruption, and so deserves an Event.
    pub(crate) fn is_noteworthy(&self) -> bool {
        use Blocker::*;
        !matches!(
            self,
            Starting
                | Leaving
                | Rebooting
                | Awaited
                | ZonalShift
                | Unwatched(_)
                | NeverConsolidated
                | NotEmpty { .. }
                | NotQuiet { .. }
                | StaticPool
                | HoldsBuffer { .. }
                | Booked { .. }
                | RolloutWaits(_)
                | RolloutHalted(_)
        )
    }
}

impl fmt::Display for Blocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ending = |until: &Time| if *until == Time::NEVER { String::new() } else { format!(", until {until}") };
        match self {
            Self::Unmanaged(kind) => write!(f, "no NodeClaim of an {kind} manages it"),
            Self::NoPool(name) if name.is_empty() => f.write_str("its NodeClaim belongs to no NodePool"),
            Self::NoPool(name) => write!(f, "its NodePool {name} is missing or being deleted"),
            Self::StaticPool => f.write_str("its NodePool is static"),
            Self::HoldsBuffer { unit } => write!(
                f,
                "its NodePool removes only empty nodes, and it keeps room for {unit}, a unit of a CapacityBuffer"
            ),
            Self::Booked { request } => write!(f, "ProvisioningRequest {request} has booked room on it"),
            Self::BadSettings(problem) => write!(f, "in its NodePool, {problem}"),
            Self::Starting => f.write_str("it is still starting"),
            Self::Leaving => f.write_str("it is already being removed"),
            Self::Rebooting => f.write_str("it is being rebooted"),
            Self::Awaited => f.write_str("pods are on their way to it"),
            Self::ZonalShift => f.write_str("a zonal shift has closed its zone"),
            Self::RolloutWaits(what) => f.write_str(what),
            Self::RolloutHalted(why) => write!(f, "the rollout of its NodePool is halted: {why}"),
            Self::NeverConsolidated => f.write_str("its NodePool has consolidateAfter: Never"),
            Self::NotEmpty { pod } => write!(f, "its NodePool removes only empty nodes, and it runs pod {pod}"),
            Self::NotQuiet { until } => write!(f, "its pods have changed lately; consolidateAfter ends at {until}"),
            Self::MovedTooOften { pod, times } => {
                write!(f, "the workload of pod {pod} has been moved {times} times within the hour")
            }
            Self::KeepsMissing { pod } => {
                write!(f, "moving the workload of pod {pod} has twice cost an extra node, so it stays for six hours")
            }
            Self::NodeProtected => write!(f, "the node has the annotation {}", keys::DO_NOT_DISRUPT),
            Self::PodProtected { pod, until } => {
                write!(f, "pod {pod} has the annotation {}{}", keys::DO_NOT_DISRUPT, ending(until))
            }
            Self::TwoDisruptionBudgets { pod, names: [one, other] } => {
                write!(f, "pod {pod} is under two PodDisruptionBudgets, {one} and {other}, and so cannot be evicted")
            }
            Self::DisruptionBudget { pod, name, is_for_good } => {
                let when = if *is_for_good { ", and never will" } else { " now" };
                write!(f, "PodDisruptionBudget {name} allows no eviction of pod {pod}{when}")
            }
            Self::LocalVolume { pod, claim } => write!(
                f,
                "pod {pod} has a local volume through PersistentVolumeClaim {claim}, whose data would be lost with the node"
            ),
            Self::PoolBudget { index, reason, until } => write!(
                f,
                "the NodePool's spec.disruption.budgets[{index}] allows no disruption for the reason {reason}{}",
                ending(until)
            ),
            Self::BudgetInUse { nodes } => {
                write!(f, "its NodePool's budget is used up by nodes that are leaving or not ready ({nodes})")
            }
            Self::Paused => write!(f, "the namespace kube-system has the label {}", names::PAUSED),
            Self::Unwatched(kind) => {
                write!(f, "the watch of {} is broken, so what is known may be stale", kind.plural())
            }
            Self::Unreadable(object) => f.write_str(object),
            Self::Unwritable => f.write_str("writes to it are failing, so it cannot be tainted"),
            Self::UnknownField(what) => write!(f, "{what}, which Joiner does not know"),
            Self::ReplacementFailed { until } => write!(f, "its replacement has failed, and is tried again at {until}"),
            Self::NoPrice => f.write_str("the catalogue has no price for its instance type, zone and capacity type"),
            Self::NoRoom => f.write_str("it is outdated, but some of its pods would find no other node"),
            Self::NoSaving { is_held_to_spot } => {
                let hint = "; replacing spot with spot needs the gate SpotToSpotConsolidation";
                write!(
                    f,
                    "its pods fit on no other nodes that would save enough{}",
                    if *is_held_to_spot { hint } else { "" }
                )
            }
        }
    }
}
