//! Dynamic resource allocation: the devices that drivers publish, and the claims that pods make on them.
//!
//! This module holds the data, which `decode` fills in. [`Allocator`] matches claims to devices, and
//! [`DeviceTemplates`] are the devices of a node that is yet to be launched.

mod allocator;
mod selectors;
mod templates;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use joiner_api::{Quantities, Quantity};
use serde::Deserialize;

pub use self::allocator::{Allocator, Grant};
pub use self::templates::{DeviceFit, DeviceTemplates};
use crate::{Key, NodeRule, Pod};

/// A pod's reference to a ResourceClaim.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClaimRef {
    Named(String),
    /// The claim has yet to be made from this ResourceClaimTemplate.
    FromTemplate(String),
}

#[derive(Clone, Debug, Default)]
pub struct Devices {
    pub claims: BTreeMap<Key, Arc<DeviceClaim>>,
    /// The ResourceClaimTemplates, which only manifests supply. In a cluster, a pod waits until its claim has been
    /// made.
    pub templates: BTreeMap<Key, Arc<DeviceClaim>>,
    pub slices: BTreeMap<Key, Arc<Slice>>,
    /// Each DeviceClass's selectors.
    pub(crate) classes: BTreeMap<Key, Vec<String>>,
}

#[derive(Clone, Debug, Default)]
pub struct DeviceClaim {
    /// Each request is a list of alternatives, of which the first that can be met is taken.
    pub(crate) requests: Vec<Vec<Request>>,
    pub(crate) match_attributes: Vec<MatchAttribute>,
    pub(crate) unsupported: Option<&'static str>,
    pub allocation: Option<Allocation>,
    /// The names of the pods that use it.
    pub reserved_for: Vec<String>,
}

/// A `matchAttribute` constraint: the devices of some requests must have the same value of an attribute.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct MatchAttribute {
    pub name: String,
    /// The names of the requests that are bound. An empty list binds all of them.
    pub requests: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Request {
    /// The name of an alternative is `request/alternative`.
    pub name: String,
    pub class: Key,
    pub selectors: Vec<String>,
    /// How many devices are wanted, or `None` for all that match.
    pub count: Option<usize>,
    pub capacity: Quantities,
}

#[derive(Clone, Debug, Default)]
pub struct Allocation {
    pub(crate) devices: Vec<Allocated>,
    /// A node can use the devices if it passes all of these rules.
    pub rules: Vec<NodeRule>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Allocated {
    pub driver: String,
    pub pool: String,
    pub device: String,
    pub consumed_capacity: Quantities,
    pub admin_access: bool,
}

/// Named amounts, by the name of their set.
pub(crate) type CounterSets = Vec<(String, Quantities)>;

#[derive(Clone, Debug, PartialEq)]
pub struct Slice {
    pub(crate) driver: String,
    pub(crate) pool: String,
    pub(crate) generation: i64,
    /// How many slices the pool has.
    pub(crate) slice_count: usize,
    pub(crate) node: Option<String>,
    pub(crate) counters: CounterSets,
    pub(crate) devices: Vec<Device>,
}

/// A device of a slice. Its attributes and capacities are stored under their full names, `domain/name`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Device {
    pub name: String,
    /// The node that it is part of.
    pub node: Option<String>,
    /// The nodes that can use the device, or `None` if all can.
    pub node_rule: Option<NodeRule>,
    pub attributes: BTreeMap<String, Attribute>,
    pub capacity: BTreeMap<String, Capacity>,
    /// Whether claims may share it, each with a part of its capacity.
    pub is_divisible: bool,
    pub counters: CounterSets,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(crate) struct Attribute {
    pub int: Option<i64>,
    pub bool: Option<bool>,
    pub string: Option<String>,
    pub version: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Capacity {
    pub value: Quantity,
    request_policy: RequestPolicy,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct RequestPolicy {
    default: Option<Quantity>,
    valid_values: Vec<Quantity>,
    valid_range: Option<ValidRange>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct ValidRange {
    min: Quantity,
    max: Option<Quantity>,
    step: Option<Quantity>,
}

impl DeviceClaim {
    /// Whether the two ask for the same devices, whatever they have been given.
    pub fn asks_same_as(&self, other: &Self) -> bool {
        self.requests == other.requests
            && self.match_attributes == other.match_attributes
            && self.unsupported == other.unsupported
    }
}

impl MatchAttribute {
    /// The name of a request covers all its alternatives.
    pub(crate) fn binds(&self, request: &Request) -> bool {
        let parent = request.name.split('/').next();
        self.requests.is_empty() || self.requests.iter().any(|name| *name == request.name || Some(&**name) == parent)
    }
}

impl Capacity {
    /// What a request takes, in thousandths, once the policy has rounded it up. `None` if the policy has no such
    /// amount.
    pub(crate) fn taken_by(&self, wanted: Option<Quantity>) -> Option<i64> {
        let policy = &self.request_policy;
        let Some(wanted) = wanted else { return Some(policy.default.unwrap_or(self.value).milli()) };
        if let Some(range) = &policy.valid_range {
            let step = range.step.map_or(1, Quantity::milli).max(1).unsigned_abs();
            let steps = wanted.milli().saturating_sub(range.min.milli()).max(0).unsigned_abs().div_ceil(step);
            let taken = range.min.milli().saturating_add_unsigned(steps.saturating_mul(step));
            return range.max.is_none_or(|max| taken <= max.milli()).then_some(taken);
        }
        let listed = policy.valid_values.iter().copied().filter(|each| *each >= wanted).min();
        listed.or(policy.valid_values.is_empty().then_some(wanted)).map(Quantity::milli)
    }
}

/// A name without a domain is in its driver's.
pub(crate) fn qualified(driver: &str, name: &str) -> String {
    if name.contains('/') { name.into() } else { format!("{driver}/{name}") }
}

impl Devices {
    /// The claim that a pod refers to, and its key unless it is yet to be made from a template.
    pub fn claim_of(&self, pod: &Pod, reference: &ClaimRef) -> Result<(Option<Key>, &DeviceClaim), DeviceProblem> {
        let (known, name, missing) = match reference {
            ClaimRef::Named(name) => (&self.claims, name, name.clone()),
            ClaimRef::FromTemplate(name) => (&self.templates, name, format!("from the template {name}")),
        };
        let key = Key::new(&pod.spec.namespace, name);
        let claim = known.get(&key).ok_or(DeviceProblem::ClaimMissing(missing))?;
        Ok((matches!(reference, ClaimRef::Named(_)).then_some(key), claim))
    }

    /// The slices of each pool's newest generation, if all of them are there.
    fn current_slices(&self) -> impl Iterator<Item = &Slice> {
        let mut pools: BTreeMap<(&str, &str), Vec<&Slice>> = BTreeMap::new();
        for slice in self.slices.values() {
            pools.entry((&slice.driver, &slice.pool)).or_default().push(slice);
        }
        pools.into_values().flat_map(|mut slices| {
            let newest = slices.iter().map(|slice| slice.generation).max();
            slices.retain(|slice| Some(slice.generation) == newest);
            let count = slices.len();
            slices.into_iter().filter(move |slice| slice.slice_count <= count)
        })
    }

    /// Whether the driver has a complete pool on the node.
    pub fn has_published(&self, driver: &str, node: &str) -> bool {
        self.current_slices().any(|slice| slice.driver == driver && slice.node.as_deref() == Some(node))
    }
}

/// Why a pod's resource claims cannot be met.
#[derive(Clone, Debug, PartialEq)]
pub enum DeviceProblem {
    ClaimMissing(String),
    ClassMissing(Key),
    Unsupported(&'static str),
    /// The expression, and what is wrong with it.
    Selector(String, String),
    NoneFree,
    /// Another pod with the same claim gets a new node first.
    SharedWithNewNode,
}

impl fmt::Display for DeviceProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ClaimMissing(name) => write!(f, "its ResourceClaim {name} does not exist yet"),
            Self::ClassMissing(name) => {
                write!(f, "its ResourceClaim names the DeviceClass {name}, which does not exist")
            }
            Self::Unsupported(field) => write!(f, "its ResourceClaim uses {field}, which Joiner does not support"),
            Self::Selector(expression, error) => {
                write!(f, "the device selector {:?} fails: {error}", expression.chars().take(200).collect::<String>())
            }
            Self::SharedWithNewNode => {
                f.write_str("it shares a ResourceClaim with a pod that gets a new node, and follows that pod there")
            }
            Self::NoneFree => f.write_str(
                "no node with room for it, new or existing, reaches enough free devices for its resource claims",
            ),
        }
    }
}
