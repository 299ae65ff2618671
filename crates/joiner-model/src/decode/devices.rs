//! Decodes the objects of `resource.k8s.io/v1` into the types of the `devices` module.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_api::{Quantities, Quantity};
use serde::{Deserialize, Deserializer};

use super::others::{Decoded, Wire};
use super::terms::WireNodeSelector;
use crate::devices::{
    Allocated, Allocation, Attribute, Capacity, CounterSets, Device, MatchAttribute, Request, Slice, qualified,
};
use crate::{DeviceClaim, NodeRule, Object};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Selector {
    cel: Cel,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Cel {
    expression: String,
}

fn expressions(selectors: Vec<Selector>) -> Vec<String> {
    // An anonymised snapshot has empty expressions.
    selectors.into_iter().map(|selector| selector.cel.expression).filter(|text| !text.is_empty()).collect()
}

pub(super) fn class<'de, D: Deserializer<'de>>(source: D) -> Decoded<D::Error> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Spec {
        selectors: Vec<Selector>,
    }
    let wire = Wire::<Spec>::deserialize(source)?;
    Ok(((&wire.metadata).into(), Object::DeviceClass(expressions(wire.spec.selectors))))
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ClaimSpec {
    devices: Wanted,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Wanted {
    requests: Vec<WireRequest>,
    constraints: Vec<Constraint>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WireRequest {
    name: String,
    exactly: Option<Exactly>,
    #[serde(default)]
    first_available: Vec<Exactly>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Exactly {
    /// Only an alternative has a name of its own.
    name: String,
    device_class_name: String,
    selectors: Vec<Selector>,
    allocation_mode: String,
    count: Option<usize>,
    capacity: super::requests::Requirements,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Constraint {
    requests: Vec<String>,
    match_attribute: Option<String>,
}

impl From<ClaimSpec> for DeviceClaim {
    fn from(ClaimSpec { devices }: ClaimSpec) -> Self {
        let mut claim = Self::default();
        for WireRequest { name, exactly, first_available } in devices.requests {
            let request = |each: Exactly| Request {
                name: if each.name.is_empty() { name.clone() } else { format!("{name}/{}", each.name) },
                class: each.device_class_name.as_str().into(),
                selectors: expressions(each.selectors),
                count: (each.allocation_mode != "All").then(|| each.count.unwrap_or(1)),
                capacity: each.capacity.requests,
            };
            // The first snapshots kept no field of an alternative.
            let known = exactly.into_iter().chain(first_available).filter(|each| !each.device_class_name.is_empty());
            let alternatives: Vec<Request> = known.map(request).collect();
            if alternatives.is_empty() {
                claim.unsupported = Some("a request with no deviceClassName under `exactly` or `firstAvailable`");
            }
            claim.requests.push(alternatives);
        }
        for Constraint { requests, match_attribute } in devices.constraints {
            match match_attribute {
                Some(name) => claim.match_attributes.push(MatchAttribute { name, requests }),
                None => claim.unsupported = Some("a constraint other than matchAttribute, such as distinctAttribute"),
            }
        }
        claim
    }
}

pub(super) fn claim<'de, D: Deserializer<'de>>(source: D) -> Decoded<D::Error> {
    #[derive(Default, Deserialize)]
    #[serde(rename_all = "camelCase", default)]
    struct Status {
        allocation: Option<WireAllocation>,
        reserved_for: Vec<joiner_api::OwnerReference>,
    }
    #[derive(Default, Deserialize)]
    #[serde(rename_all = "camelCase", default)]
    struct WireAllocation {
        devices: Results,
        node_selector: Option<WireNodeSelector>,
    }
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Results {
        results: Vec<Allocated>,
    }
    let Wire::<ClaimSpec, Status> { metadata, spec, status } = Wire::deserialize(source)?;
    let allocation = status.allocation.map(|wire| Allocation {
        devices: wire.devices.results,
        rules: wire.node_selector.map(NodeRule::from).into_iter().collect(),
    });
    let reserved_for = status.reserved_for.into_iter().map(|user| user.name).collect();
    Ok(((&metadata).into(), Object::DeviceClaim(Arc::new(DeviceClaim { allocation, reserved_for, ..spec.into() }))))
}

pub(super) fn claim_template<'de, D: Deserializer<'de>>(source: D) -> Decoded<D::Error> {
    #[derive(Default, Deserialize)]
    struct Spec {
        spec: ClaimSpec,
    }
    let wire = Wire::<Spec>::deserialize(source)?;
    Ok(((&wire.metadata).into(), Object::DeviceClaimTemplate(Arc::new(wire.spec.spec.into()))))
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct SliceSpec {
    driver: String,
    pool: WirePool,
    node_name: Option<String>,
    node_selector: Option<WireNodeSelector>,
    shared_counters: Vec<CounterSet>,
    devices: Vec<WireDevice>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct WirePool {
    name: String,
    generation: i64,
    resource_slice_count: usize,
}

#[derive(Deserialize)]
struct CounterSet {
    #[serde(alias = "counterSet")]
    name: String,
    counters: BTreeMap<String, Counter>,
}

#[derive(Deserialize)]
struct Counter {
    value: Quantity,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct WireDevice {
    name: String,
    attributes: BTreeMap<String, Attribute>,
    capacity: BTreeMap<String, Capacity>,
    consumes_counters: Vec<CounterSet>,
    node_name: Option<String>,
    node_selector: Option<WireNodeSelector>,
    allow_multiple_allocations: bool,
}

fn counter_sets(sets: Vec<CounterSet>) -> CounterSets {
    let amounts = |counters: BTreeMap<String, Counter>| -> Quantities {
        counters.into_iter().map(|(name, counter)| (name, counter.value)).collect()
    };
    sets.into_iter().map(|set| (set.name, amounts(set.counters))).collect()
}

pub(super) fn slice<'de, D: Deserializer<'de>>(source: D) -> Decoded<D::Error> {
    let Wire::<SliceSpec> { metadata, spec, .. } = Wire::deserialize(source)?;
    let driver = spec.driver;
    let shared_rule = spec.node_selector.map(NodeRule::from);
    let device = |wire: WireDevice| {
        let node = wire.node_name.or(spec.node_name.clone());
        Device {
            name: wire.name,
            node_rule: node
                .as_deref()
                .map(NodeRule::only)
                .or(wire.node_selector.map(NodeRule::from))
                .or(shared_rule.clone()),
            node,
            attributes: wire.attributes.into_iter().map(|(name, each)| (qualified(&driver, &name), each)).collect(),
            capacity: wire.capacity.into_iter().map(|(name, each)| (qualified(&driver, &name), each)).collect(),
            is_divisible: wire.allow_multiple_allocations,
            counters: counter_sets(wire.consumes_counters),
        }
    };
    let slice = Slice {
        devices: spec.devices.into_iter().map(device).collect(),
        driver,
        pool: spec.pool.name,
        generation: spec.pool.generation,
        slice_count: spec.pool.resource_slice_count,
        node: spec.node_name,
        counters: counter_sets(spec.shared_counters),
    };
    Ok(((&metadata).into(), Object::Slice(Arc::new(slice))))
}
