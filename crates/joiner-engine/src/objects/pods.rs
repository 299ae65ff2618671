//! Reads what a Pod's own fields say. A question that needs other objects belongs in `view`.

use std::hash::BuildHasher;

use joiner_api::keys;
use joiner_model::{Owner, Pod, tolerates};
use rustc_hash::FxBuildHasher;

use crate::names;

/// Names the pods that have the same scheduling spec, which are those of one workload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WorkloadId(u64);

impl WorkloadId {
    pub fn of(pod: &Pod) -> Self {
        Self(FxBuildHasher.hash_one(&pod.spec))
    }
}

/// A pod that tolerates the taint would only come back, and a static pod cannot leave.
pub fn is_evicted_by_drain(pod: &Pod) -> bool {
    pod.owner != Owner::Node && !tolerates(&pod.spec.tolerations, &names::disrupted_taint())
}

/// Whether the pod has a hard spread over domains that are larger than a node, such as zones.
pub fn spreads_widely(pod: &Pod) -> bool {
    pod.spec.spreads.iter().any(|spread| spread.required && spread.key != keys::HOSTNAME)
}

/// The pod's `do-not-disrupt` value, if that cannot be understood.
pub fn garbled_protection(pod: &Pod) -> Option<&str> {
    pod.protected_until().err().filter(|value| *value != "false")
}
