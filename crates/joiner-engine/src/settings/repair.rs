//! Says which node conditions are faults, for how long each is tolerated, and what repairs it.

use std::time::Duration;

use joiner_api::{Condition, Status, Time};
use joiner_model::Node;

use crate::time::minutes;

const ACCELERATORS: &str = "AcceleratedHardwareReady";
/// The unhealthy states of a node. A node monitoring agent reports all but `Ready`.
const UNHEALTHY: [(&str, Status); 7] = [
    ("Ready", Status::False),
    ("Ready", Status::Unknown),
    (ACCELERATORS, Status::False),
    ("StorageReady", Status::False),
    ("NetworkingReady", Status::False),
    ("KernelReady", Status::False),
    ("ContainerRuntimeReady", Status::False),
];
/// NVIDIA's codes of the GPU errors that a reboot clears, and of those that it does not.
const TRANSIENT_XIDS: [u32; 14] = [46, 48, 54, 62, 63, 95, 109, 110, 136, 140, 143, 155, 156, 158];
const FATAL_XIDS: [u32; 5] = [64, 74, 79, 119, 120];

/// The longest drain of a node that is repaired, unless its fault or a flag says otherwise.
pub const USUAL_GRACE: Duration = minutes(10);

#[derive(Clone, Debug, PartialEq)]
pub struct RepairPolicy {
    /// The user's own list of conditions, each with its unhealthy status and for how long that is tolerated.
    pub tolerations: Option<Vec<(String, Status, Duration)>>,
    /// With more than this percentage of a pool's nodes unhealthy, none is repaired.
    pub threshold: usize,
    /// How long pods get to leave by the usual rules, if the user has said.
    pub grace: Option<Duration>,
    /// The value of `--legacy-node-repair`, if it is given.
    pub is_legacy: Option<bool>,
    pub may_reboot: bool,
}

impl Default for RepairPolicy {
    fn default() -> Self {
        Self { tolerations: None, threshold: 20, grace: None, is_legacy: None, may_reboot: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RepairMethod {
    /// The node is forced out at once, as by Karpenter 1.14.
    Legacy,
    /// The node is disrupted within its pool's budgets, once its pods have another place.
    Voluntary,
}

/// An unhealthy condition of a node.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub condition: String,
    pub reason: String,
    pub since: Time,
    pub toleration: Duration,
    /// The longest that the node's drain may take.
    pub grace: Duration,
    pub is_cleared_by_reboot: bool,
}

impl Fault {
    pub fn due(&self) -> Time {
        self.since + self.toleration
    }
}

/// The code in a reason such as `NvidiaXID63Error`.
fn xid(condition: &Condition) -> Option<u32> {
    let (_, rest) = condition.reason.split_once("XID").filter(|_| condition.kind == ACCELERATORS)?;
    rest.split(|letter: char| !letter.is_ascii_digit()).next()?.parse().ok()
}

impl RepairPolicy {
    pub fn is_unhealthy(&self, node: &Node) -> bool {
        !self.faults(node, RepairMethod::Voluntary).is_empty()
    }

    pub fn faults(&self, node: &Node, method: RepairMethod) -> Vec<Fault> {
        node.conditions.iter().filter_map(|condition| self.fault(condition, method)).collect()
    }

    fn fault(&self, condition: &Condition, method: RepairMethod) -> Option<Fault> {
        let state = (condition.kind.as_str(), condition.status);
        let is_transient = xid(condition).is_some_and(|code| TRANSIENT_XIDS.contains(&code));
        let is_gpu_error = is_transient || xid(condition).is_some_and(|code| FATAL_XIDS.contains(&code));
        let (toleration, grace) = match method {
            RepairMethod::Legacy if condition.kind == ACCELERATORS => (minutes(10), Duration::ZERO),
            RepairMethod::Legacy => (minutes(30), Duration::ZERO),
            RepairMethod::Voluntary if is_gpu_error => (minutes(10), minutes(5)),
            RepairMethod::Voluntary => (minutes(30), USUAL_GRACE),
        };
        let toleration = match &self.tolerations {
            Some(own) => {
                own.iter().filter(|(kind, status, _)| (kind.as_str(), *status) == state).map(|each| each.2).min()?
            }
            None => UNHEALTHY.contains(&state).then_some(toleration)?,
        };
        Some(Fault {
            condition: condition.kind.clone(),
            reason: condition.reason.clone(),
            since: condition.last_transition_time,
            toleration,
            grace: self.grace.unwrap_or(grace),
            is_cleared_by_reboot: is_transient,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_error_is_judged_by_its_code() {
        let judge = |kind: &str, reason: &str, method| {
            let mut node = Node::default();
            node.conditions.set(&node.metadata, Time(0), kind, Status::False, reason, "");
            let fault = RepairPolicy::default().faults(&node, method).pop()?;
            Some((fault.toleration.as_secs() / 60, fault.grace.as_secs() / 60, fault.is_cleared_by_reboot))
        };
        assert_eq!(judge(ACCELERATORS, "NvidiaXID63Error", RepairMethod::Voluntary), Some((10, 5, true)));
        assert_eq!(judge(ACCELERATORS, "NvidiaXID79Error", RepairMethod::Voluntary), Some((10, 5, false)));
        assert_eq!(judge(ACCELERATORS, "NvidiaXID13Error", RepairMethod::Voluntary), Some((30, 10, false)));
        assert_eq!(judge(ACCELERATORS, "NvidiaXID13Error", RepairMethod::Legacy), Some((10, 0, false)));
        assert_eq!(judge("KernelReady", "XID63", RepairMethod::Voluntary), Some((30, 10, false)));
        assert_eq!(judge("MemoryPressure", "", RepairMethod::Voluntary), None);
    }
}
