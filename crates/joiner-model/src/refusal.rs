//! Why a pod gets no node. Events, logs and the command line all render these values.

use std::fmt;

use joiner_api::{Requirement, Taint};

use crate::{DeviceProblem, Key, Resources, limits};

#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    /// The pod has resource claims, and dynamic resource allocation is off.
    Unsupported,
    Devices(DeviceProblem),
    LowPriority {
        own: i32,
        least: i32,
    },
    Volume(Key, VolumeProblem),
    NoPool,
    /// What stands in the way in each pool, nearest miss first.
    Pools(Vec<(String, Obstacle)>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VolumeProblem {
    ClaimMissing,
    VolumeMissing,
    ClassMissing,
    NotBound,
    NoProvisioner,
    AutoModeDriver,
    InUse,
}

/// What keeps a pod out of one pool. The variants are in the order of checking, so a later one is a nearer miss.
#[derive(Clone, Debug, PartialEq)]
pub enum Obstacle {
    NoInstanceType,
    Taint(Taint),
    /// No node of the pool passes this test together with those before it.
    Selector(Option<Requirement>),
    VolumeTopology,
    TooLarge {
        resource: String,
        requested: i64,
        most: i64,
    },
    /// The pods of these DaemonSets fill every type that would suit.
    DaemonSets(Vec<Key>),
    /// Each request fits some type, but no type fits them all.
    NoTypeFitsAll,
    /// No type has the devices for its resource claims.
    NoDevices,
    Unavailable,
    HostPort,
    Spread {
        key: String,
    },
    Affinity {
        key: String,
    },
    AntiAffinity {
        key: String,
    },
    Limit {
        resource: String,
    },
    MinValues {
        key: String,
        wanted: usize,
    },
}

impl Obstacle {
    pub fn nearness(&self) -> u8 {
        match self {
            Self::NoInstanceType => 0,
            Self::Taint(_) => 1,
            Self::Selector(_) | Self::VolumeTopology => 2,
            Self::TooLarge { .. } | Self::DaemonSets(_) | Self::NoTypeFitsAll | Self::NoDevices => 3,
            Self::HostPort | Self::Spread { .. } | Self::Affinity { .. } | Self::AntiAffinity { .. } => 4,
            Self::Unavailable | Self::Limit { .. } | Self::MinValues { .. } => 5,
        }
    }
}

impl Refusal {
    /// A stable name for programs: that of the nearest miss.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Unsupported => "Unsupported",
            Self::Devices(_) => "Devices",
            Self::LowPriority { .. } => "LowPriority",
            Self::Volume(..) => "Volume",
            Self::NoPool => "NoPool",
            Self::Pools(pools) => match pools.first().map(|(_, obstacle)| obstacle) {
                None | Some(Obstacle::NoInstanceType) => "NoInstanceType",
                Some(Obstacle::Taint(_)) => "Taint",
                Some(Obstacle::Selector(_)) => "Selector",
                Some(Obstacle::VolumeTopology) => "VolumeTopology",
                Some(Obstacle::TooLarge { .. } | Obstacle::DaemonSets(_) | Obstacle::NoTypeFitsAll) => "TooLarge",
                Some(Obstacle::NoDevices) => "Devices",
                Some(Obstacle::Unavailable) => "Unavailable",
                Some(Obstacle::HostPort) => "HostPort",
                Some(Obstacle::Spread { .. }) => "Spread",
                Some(Obstacle::Affinity { .. }) => "Affinity",
                Some(Obstacle::AntiAffinity { .. }) => "AntiAffinity",
                Some(Obstacle::Limit { .. }) => "Limit",
                Some(Obstacle::MinValues { .. }) => "MinValues",
            },
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 5;
        match self {
            Self::Unsupported => {
                f.write_str("it has resource claims, which are read only with --ignore-dra-requests=false")
            }
            Self::Devices(problem) => problem.fmt(f),
            Self::LowPriority { own, least } => {
                write!(f, "its priority is {own}, and nodes are launched only for {least} or more")
            }
            Self::Volume(claim, problem) => write!(f, "its PersistentVolumeClaim {claim} {problem}"),
            Self::NoPool => f.write_str("no NodePool is ready to launch nodes"),
            Self::Pools(pools) => {
                let lines: Vec<String> =
                    pools.iter().take(SHOWN).map(|(pool, obstacle)| format!("NodePool {pool}: {obstacle}")).collect();
                f.write_str(&lines.join("; "))?;
                if pools.len() > SHOWN { write!(f, "; and {} more NodePools", pools.len() - SHOWN) } else { Ok(()) }
            }
        }
    }
}

impl fmt::Display for VolumeProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ClaimMissing => "is missing, lost or being deleted",
            Self::VolumeMissing => "names a PersistentVolume that is missing or being deleted",
            Self::ClassMissing => "has no StorageClass that exists",
            Self::NotBound => "is not bound yet, and does not wait for its first pod",
            Self::NoProvisioner => "needs a ready-made volume, and none that suits it is free",
            Self::AutoModeDriver => joiner_api::csi::AUTO_MODE_PROBLEM,
            Self::InUse => "is ReadWriteOncePod, and another pod has it",
        })
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoInstanceType => f.write_str("its requirements leave no instance type"),
            Self::Taint(taint) => write!(f, "the pod does not tolerate the taint {taint}"),
            Self::Selector(Some(test)) => write!(f, "none of its nodes would satisfy {test}"),
            Self::Selector(None) => f.write_str("the pod's node affinity has no term that a node can satisfy"),
            Self::VolumeTopology => f.write_str("none of its nodes could reach the pod's volumes or devices"),
            Self::TooLarge { resource, most: 0, .. } => {
                write!(f, "no instance type that it allows has any {resource} free")
            }
            Self::TooLarge { resource, requested, most } => write!(
                f,
                "the pod requests {} of {resource}, and the most that a node has free is {}",
                Resources::quantity(resource, *requested),
                Resources::quantity(resource, *most)
            ),
            Self::DaemonSets(names) => {
                let names: Vec<String> = names.iter().map(Key::to_string).collect();
                write!(
                    f,
                    "no instance type that it allows has room for the pods of the DaemonSets {}",
                    names.join(", ")
                )
            }
            Self::NoDevices => f.write_str("no instance type has the devices for the pod's resource claims"),
            Self::NoTypeFitsAll => f.write_str("no instance type fits all of the pod's requests at once"),
            Self::Unavailable => f.write_str("every offering that suits the pod failed recently and is being avoided"),
            Self::HostPort => f.write_str("a DaemonSet's pod takes the pod's host port"),
            Self::Spread { key } => write!(f, "no new node would satisfy the pod's spread over {key}"),
            Self::Affinity { key } => {
                write!(f, "no new node would share a {key} with the pods that its affinity asks for")
            }
            Self::AntiAffinity { key } => write!(f, "anti-affinity rules out every {key} on offer"),
            Self::Limit { resource } if limits::is_cap(resource) => {
                write!(f, "a node for the pod would exceed the cap on {resource}")
            }
            Self::Limit { resource } if resource == limits::SPOT_CPU => {
                f.write_str("a spot node for the pod would leave too small a share on demand")
            }
            Self::Limit { resource } => write!(f, "a node for the pod would exceed its limit on {resource}"),
            Self::MinValues { key, wanted } => {
                write!(f, "fewer than {wanted} values of {key} (its minValues) suit the pod")
            }
        }
    }
}
