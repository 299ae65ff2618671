//! Reads what a NodeClaim's own fields say. A question that needs other objects belongs in `view`.

use std::collections::BTreeMap;
use std::time::Duration;

use joiner_api::{Labels, NodeClaim, Operator, ProviderInfo, Requirement, Status, Taint, TaintEffect, Time, keys};
use joiner_model::{Catalog, LaunchOption, Node, is_ephemeral};

use crate::names;
use crate::objects::reboots::{REBOOTING, last_reboot_ended};
use crate::time::minutes;

/// A registered node has this long to become initialized.
pub const INITIALIZATION_TIMEOUT: Duration = minutes(15);

/// No node expires before it has worked for this long, or a short `expireAfter` would launch without end.
pub const MIN_WORKING_LIFE: Duration = minutes(1);

/// A taint that nobody declared may still be one that an agent lifts. After this long it is taken to stay.
pub const TAINT_PATIENCE: Duration = minutes(3);

/// Whether Joiner has decided on the claim, and the API server has yet to store it.
pub fn is_draft(claim: &NodeClaim) -> bool {
    claim.metadata.resource_version.is_empty()
}

pub fn wants_instance(claim: &NodeClaim) -> bool {
    !claim.is_launched() && !claim.metadata.is_deleting()
}

pub fn class_name(claim: &NodeClaim) -> &str {
    &claim.spec.node_class_ref.name
}

/// The time after which the claim's drain deletes the pods that are left.
pub fn termination_deadline(claim: &NodeClaim) -> Option<Time> {
    Time::parse(claim.metadata.annotation(keys::TERMINATION_DEADLINE)?)
}

/// Whether a user has asked that the claim's drain wait for no surge and no volume.
pub fn skips_waits(claim: &NodeClaim) -> bool {
    claim.metadata.annotation(names::RETRY).is_some()
}

/// The DRA drivers whose devices the claim's node was launched for.
pub fn device_drivers(claim: &NodeClaim) -> impl Iterator<Item = &str> {
    claim.metadata.annotation(keys::DEVICE_DRIVERS).unwrap_or_default().split(',').filter(|driver| !driver.is_empty())
}

/// The most that the claim may cost an hour. Only a claim that Joiner planned says so.
pub fn max_price(claim: &NodeClaim) -> Option<f64> {
    claim.metadata.annotation(names::MAX_PRICE)?.parse().ok()
}

/// The reservation that the claim's instance is in, or the only one that it can be launched in.
pub fn reservation_of<'a>(claim: &'a NodeClaim, provider: &ProviderInfo) -> Option<&'a str> {
    let key = provider.labels.reservation_id()?;
    if claim.is_launched() {
        return claim.metadata.label(key);
    }
    let mut tests = claim.spec.requirements.iter();
    let only = tests.find(|test| test.key == key && test.operator == Operator::In && test.values.len() == 1);
    Some(&only?.values[0])
}

/// The values of the catalogue's launch options that the claim's requirements ask for.
pub fn chosen_options(claim: &NodeClaim, catalog: &Catalog) -> Labels {
    let chosen = |(key, option): (&&str, &LaunchOption)| {
        let tests: Vec<&Requirement> = claim.spec.requirements.iter().filter(|test| test.key == *key).collect();
        let value = option
            .values
            .iter()
            .find(|value| !tests.is_empty() && tests.iter().all(|test| test.admits(Some(value))))?;
        Some((key.to_string(), value.clone()))
    };
    catalog.options.iter().filter_map(chosen).collect()
}

/// The taints that keep pods off a node, and that neither its claim nor Kubernetes accounts for.
pub fn undeclared_taints<'a>(claim: &'a NodeClaim, node: &'a Node) -> impl Iterator<Item = &'a Taint> {
    node.taints.iter().filter(|taint| {
        let is_declared =
            claim.spec.taints.iter().chain(&claim.spec.startup_taints).any(|listed| listed.same_as(taint));
        let is_system = is_ephemeral(taint)
            || taint.key.starts_with("node.kubernetes.io/")
            || [keys::DISRUPTED_TAINT, keys::REBOOTING_TAINT].contains(&taint.key.as_str());
        !is_declared && !is_system && taint.effect != TaintEffect::PreferNoSchedule
    })
}

pub fn is_startup_taint(claim: &NodeClaim, taint: &Taint) -> bool {
    claim.spec.startup_taints.iter().any(|listed| listed.same_as(taint))
}

/// How many pods of each [`Pod::fingerprint`] a claim was planned for.
pub type PodCounts = BTreeMap<u32, usize>;

/// The value of the annotation `joiner.dev/pods`.
pub fn format_planned_pods(counts: &PodCounts) -> String {
    counts.iter().map(|(fingerprint, count)| format!("{fingerprint:x}:{count}")).collect::<Vec<_>>().join(",")
}

pub fn planned_pods(claim: &NodeClaim) -> PodCounts {
    let parse = |entry: &str| {
        let (fingerprint, count) = entry.split_once(':')?;
        Some((u32::from_str_radix(fingerprint, 16).ok()?, count.parse().ok()?))
    };
    claim.metadata.annotation(names::PODS).unwrap_or_default().split(',').filter_map(parse).collect()
}

/// Sets `Ready` from the other conditions, and says what a launched claim waits for.
pub fn derive_conditions(claim: &mut NodeClaim, now: Time) {
    let (meta, conditions) = (&claim.metadata, &mut claim.status.conditions);
    let is_unexplained = conditions.get("Registered").is_none_or(|found| found.reason == "AwaitingReconciliation");
    if conditions.is_true("Launched") && is_unexplained {
        let message = "the instance has not joined the cluster";
        conditions.set(meta, meta.created(), "Registered", Status::Unknown, "NodeNotFound", message);
    }
    conditions.observe(meta);
    conditions.derive_ready(meta, now, &["Launched", "Registered", "Initialized"]);
}

/// Karpenter makes a claim uninitialized again while it reboots the node, and a reboot has a deadline of its own.
pub fn initialization_deadline(claim: &NodeClaim) -> Option<Time> {
    let conditions = &claim.status.conditions;
    let registered = conditions.true_since("Registered").filter(|_| !conditions.is_true(REBOOTING))?;
    Some(registered.max(last_reboot_ended(claim).unwrap_or_default()) + INITIALIZATION_TIMEOUT)
}
