//! Defines the state machines of a node and of a claim that are being deleted, as pure functions of plain facts.
//! `nodes` and `claims` gather the facts and carry out the steps.
//!
//! ```text
//! node:  Taint → Drain → Settle → ConfirmEmpty → AwaitVolumes → Terminate → RemoveFinalizer
//! claim: AwaitLaunch → ForceDrain or SetDeadline → DrainNodes → ConfirmNoNode → Terminate → RemoveFinalizer
//! ```
//!
//! Neither keeps a stage. The step is derived afresh each time, so a new process goes on where the last one stopped,
//! and a pod that arrives late takes the node back to `Drain`.

use std::time::Duration;

use joiner_api::Time;

use crate::time::seconds;

/// A drain takes at least this long, which is enough to see a pod that was bound just before the taint.
const MINIMUM_DRAIN: Duration = seconds(5);

#[derive(Clone, Copy, Default)]
pub struct NodeFacts {
    /// Whether the node is not Ready and its instance is gone, so that there is nothing to drain.
    pub is_dead: bool,
    /// Whether it has the disruption taint, and is out of the load balancers.
    pub is_tainted: bool,
    /// Whether it has a pod that the drain must wait for.
    pub has_pods: bool,
    pub drain_began: Time,
    /// Whether its claim has the condition `Drained` already.
    pub is_marked_drained: bool,
    /// Whether the API server itself has listed no pod to wait for.
    pub is_confirmed_empty: bool,
    /// The end of the wait for volumes, if any are still attached.
    pub volumes_deadline: Option<Time>,
    /// Whether its claim has an instance of its own that is not known to be gone.
    pub has_instance: bool,
}

/// The variants are in the order in which the steps are taken, and callers compare them.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum NodeStep {
    Taint,
    Drain,
    Settle { until: Time },
    ConfirmEmpty,
    AwaitVolumes { until: Time },
    Terminate,
    RemoveFinalizer,
}

impl NodeFacts {
    pub fn next(&self, now: Time) -> NodeStep {
        let settled = self.drain_began + MINIMUM_DRAIN;
        if self.is_dead {
            NodeStep::RemoveFinalizer
        } else if !self.is_tainted {
            NodeStep::Taint
        } else if self.has_pods {
            NodeStep::Drain
        } else if !self.is_marked_drained && now < settled {
            NodeStep::Settle { until: settled }
        } else if !self.is_marked_drained && !self.is_confirmed_empty {
            NodeStep::ConfirmEmpty
        } else if let Some(until) = self.volumes_deadline.filter(|until| now < *until) {
            NodeStep::AwaitVolumes { until }
        } else if self.has_instance {
            NodeStep::Terminate
        } else {
            NodeStep::RemoveFinalizer
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct ClaimFacts {
    /// Whether an instance that the claim does not record may yet be found for it.
    pub is_launch_unsettled: bool,
    /// Whether its instance has failed, and it has no termination deadline yet.
    pub needs_forced_drain: bool,
    /// The end of its `terminationGracePeriod`, if that is yet to be written to it.
    pub missing_deadline: Option<Time>,
    /// Whether a node that pods could be on is still there.
    pub has_nodes_to_drain: bool,
    /// Whether its instance may have a node that is open to pods, although the watch has not shown that.
    pub may_have_unseen_node: bool,
    /// Whether it has an instance of its own that is not known to be gone.
    pub has_instance: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ClaimStep {
    AwaitLaunch,
    ForceDrain,
    SetDeadline(Time),
    DrainNodes,
    ConfirmNoNode,
    Terminate,
    RemoveFinalizer,
}

impl ClaimFacts {
    pub fn next(&self) -> ClaimStep {
        if self.is_launch_unsettled {
            ClaimStep::AwaitLaunch
        } else if self.needs_forced_drain {
            ClaimStep::ForceDrain
        } else if let Some(deadline) = self.missing_deadline {
            ClaimStep::SetDeadline(deadline)
        } else if self.has_nodes_to_drain {
            ClaimStep::DrainNodes
        } else if self.may_have_unseen_node {
            ClaimStep::ConfirmNoNode
        } else if self.has_instance {
            ClaimStep::Terminate
        } else {
            ClaimStep::RemoveFinalizer
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: u64) -> Time {
        Time(0) + seconds(second)
    }

    #[test]
    fn an_instance_is_terminated_only_once_its_node_is_confirmed_empty() {
        let tainted = NodeFacts { is_tainted: true, drain_began: at(100), has_instance: true, ..NodeFacts::default() };
        let empty = NodeFacts { is_confirmed_empty: true, ..tainted };
        let attached = NodeFacts { volumes_deadline: Some(at(400)), ..empty };
        let cases = [
            (NodeFacts { is_tainted: false, ..empty }, 200, NodeStep::Taint),
            (NodeFacts { has_pods: true, ..tainted }, 9000, NodeStep::Drain),
            (NodeFacts { has_pods: true, is_marked_drained: true, ..empty }, 200, NodeStep::Drain),
            (tainted, 104, NodeStep::Settle { until: at(105) }),
            (tainted, 105, NodeStep::ConfirmEmpty),
            (empty, 105, NodeStep::Terminate),
            (NodeFacts { is_marked_drained: true, ..tainted }, 101, NodeStep::Terminate),
            (attached, 399, NodeStep::AwaitVolumes { until: at(400) }),
            (attached, 400, NodeStep::Terminate),
            (NodeFacts { has_instance: false, ..empty }, 105, NodeStep::RemoveFinalizer),
            (NodeFacts { is_dead: true, has_pods: true, ..NodeFacts::default() }, 0, NodeStep::RemoveFinalizer),
        ];
        for (row, (facts, now, expected)) in cases.into_iter().enumerate() {
            assert_eq!(facts.next(at(now)), expected, "row {row}");
        }
    }

    #[test]
    fn a_claim_goes_only_after_its_launch_its_nodes_and_its_instance() {
        let running = ClaimFacts { has_instance: true, ..ClaimFacts::default() };
        let joined = ClaimFacts { has_nodes_to_drain: true, ..running };
        let cases = [
            (ClaimFacts { is_launch_unsettled: true, ..ClaimFacts::default() }, ClaimStep::AwaitLaunch),
            (ClaimFacts { needs_forced_drain: true, missing_deadline: Some(at(60)), ..joined }, ClaimStep::ForceDrain),
            (ClaimFacts { missing_deadline: Some(at(60)), ..joined }, ClaimStep::SetDeadline(at(60))),
            (joined, ClaimStep::DrainNodes),
            (ClaimFacts { may_have_unseen_node: true, ..running }, ClaimStep::ConfirmNoNode),
            (running, ClaimStep::Terminate),
            (ClaimFacts::default(), ClaimStep::RemoveFinalizer),
        ];
        for (row, (facts, expected)) in cases.into_iter().enumerate() {
            assert_eq!(facts.next(), expected, "row {row}");
        }
    }
}
