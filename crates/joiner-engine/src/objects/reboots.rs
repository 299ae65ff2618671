//! Reads how far a claim's reboot has come. That is stored in Karpenter's condition and annotations, so that either
//! controller can finish a reboot which the other began.

use std::time::Duration;

use joiner_api::{NodeClaim, Status, Time, keys};
use joiner_model::Node;

use crate::names;
use crate::time::minutes;

pub const REBOOTING: &str = "Rebooting";
/// The reason of that condition while the node is drained.
pub const REQUESTED: &str = "RebootRequested";
/// Its reason once the cloud has accepted the reboot.
pub const ISSUED: &str = "RebootIssued";

/// A fault that returns after this many reboots within the memory is not one that a reboot clears.
pub const MAX_REBOOTS: usize = 2;
const MEMORY: Duration = minutes(24 * 60);

pub fn recent_reboots(claim: &NodeClaim, now: Time) -> Vec<Time> {
    let listed = claim.metadata.annotation(names::REBOOTS).unwrap_or_default().split(',');
    listed.filter_map(Time::parse).filter(|at| now < *at + MEMORY).collect()
}

pub fn last_reboot_ended(claim: &NodeClaim) -> Option<Time> {
    let ended = claim.status.conditions.get(REBOOTING).filter(|condition| condition.status == Status::False)?;
    Some(ended.last_transition_time)
}

/// Whether the node has booted since the claim recorded its boot ID.
pub fn has_booted_anew(claim: &NodeClaim, node: &Node) -> bool {
    claim.metadata.annotation(keys::PRE_BOOT_ID).is_some_and(|before| before != node.boot_id)
}

/// Whether the claim's instance may fail a status check only because it is booting anew.
pub fn is_booting_anew(claim: &NodeClaim, now: Time) -> bool {
    claim.status.conditions.is_true(REBOOTING) || last_reboot_ended(claim).is_some_and(|ended| now < ended + minutes(5))
}
