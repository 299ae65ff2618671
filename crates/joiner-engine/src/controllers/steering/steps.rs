//! Holds the state machine of a node that is held for steering, as pure functions of the facts that the parent module
//! gathers. It begins when the node is initialized.
//!
//! ```text
//! AwaitOtherNodes → Nominate → Open → (the scheduler binds) → release
//! ```

use std::time::Duration;

use joiner_api::Time;

use crate::actions::assignments::BINDINGS_OVER_AFTER;
use crate::objects::claims::TAINT_PATIENCE;
use crate::time::seconds;

/// Each time that a node opens, the scheduler tries every waiting pod. So a node waits this long for each pod of its
/// plan, in case others are about to be ready too.
const WAIT_PER_POD: Duration = Duration::from_millis(20);
const MAX_WAIT_FOR_COMPANY: Duration = seconds(5);
/// Other pods take the room of those that are not nominated, until all have their own nodes.
const MAX_WAIT_FOR_GROUP: Duration = seconds(40);
/// Where no pod can be nominated, a second round of launches is usual anyway, and a long wait would not save it.
const MAX_WAIT_WITHOUT_NOMINATIONS: Duration = seconds(15);
/// Thousands of nominations take this long at the default rate of requests.
const MAX_WAIT_FOR_NOMINATIONS: Duration = seconds(15);

/// The scheduler may be in its longest back-off when a node opens.
const FIRST_BINDING: Duration = seconds(12);
/// The scheduler tries the waiting pods in turn, so those of a node may come after thousands that fail.
const ATTEMPT_PER_POD: Duration = Duration::from_millis(4);
const MAX_WAIT_FOR_TURN: Duration = seconds(20);

/// How far nominations can keep a node's room for its own pods.
#[derive(Clone, Copy, PartialEq)]
pub enum Coverage {
    Full,
    /// This node is for some of many pods of spreads, or a spread of the plan still lacks a zone.
    Partial,
    None,
}

#[derive(Clone, Copy)]
pub struct NodeFacts {
    pub coverage: Coverage,
    /// How many pods the plan has.
    pub pods: usize,
    /// Since when the node has been ready, or another with the same coverage that is still held.
    pub ready_since: Time,
    /// Whether every node of the group is ready.
    pub is_group_ready: bool,
    pub nominating_since: Option<Time>,
    /// Whether a nomination to this node, or to one that opens with it, is still on its way.
    pub awaits_nominations: bool,
}

#[derive(Debug, PartialEq)]
pub enum NodeStep {
    AwaitOtherNodes { until: Time },
    Nominate { until: Time },
    Open,
}

impl NodeFacts {
    fn wait_for_others(&self) -> Duration {
        match self.coverage {
            _ if self.is_group_ready => Duration::ZERO,
            Coverage::Full => WAIT_PER_POD.mul_f64(self.pods as f64).min(MAX_WAIT_FOR_COMPANY),
            Coverage::Partial => MAX_WAIT_FOR_GROUP,
            Coverage::None => MAX_WAIT_WITHOUT_NOMINATIONS,
        }
    }

    pub fn next(&self, now: Time) -> NodeStep {
        let until = self.ready_since + self.wait_for_others();
        match self.nominating_since {
            None if now < until => NodeStep::AwaitOtherNodes { until },
            None => NodeStep::Nominate { until: now + MAX_WAIT_FOR_NOMINATIONS },
            Some(since) if self.awaits_nominations && now < since + MAX_WAIT_FOR_NOMINATIONS => {
                NodeStep::Nominate { until: since + MAX_WAIT_FOR_NOMINATIONS }
            }
            Some(_) => NodeStep::Open,
        }
    }
}

/// What is known of a claim that is open to its assigned pods.
#[derive(Clone, Copy)]
pub struct BindingFacts {
    pub open_since: Time,
    /// When a pod of its launch group was last bound.
    pub last_binding: Option<Time>,
    /// How many pods are assigned to this claim or any other.
    pub assigned_pods: usize,
    /// When its node joined, if that has an undeclared taint.
    pub tainted_since: Option<Time>,
}

impl BindingFacts {
    /// When the scheduler has had its chance, so that the pods which are left need another place. Bindings from before
    /// the node opened say nothing of that.
    pub fn release_time(&self) -> Time {
        let quiet = match self.last_binding.filter(|last| *last >= self.open_since) {
            Some(last) => last + BINDINGS_OVER_AFTER,
            None => self.open_since + FIRST_BINDING,
        };
        let quiet = quiet + ATTEMPT_PER_POD.mul_f64(self.assigned_pods as f64).min(MAX_WAIT_FOR_TURN);
        self.tainted_since.map_or(quiet, |since| quiet.max(since + TAINT_PATIENCE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: u64) -> Time {
        Time(0) + seconds(second)
    }

    #[test]
    fn a_node_opens_once_its_own_pods_are_nominated() {
        let alone = NodeFacts {
            coverage: Coverage::Full,
            pods: 100,
            ready_since: at(100),
            is_group_ready: false,
            nominating_since: None,
            awaits_nominations: false,
        };
        let partial = NodeFacts { coverage: Coverage::Partial, ..alone };
        let nominating = NodeFacts { nominating_since: Some(at(102)), awaits_nominations: true, ..alone };
        let cases = [
            (alone, 100, NodeStep::AwaitOtherNodes { until: at(102) }),
            (NodeFacts { pods: 4000, ..alone }, 100, NodeStep::AwaitOtherNodes { until: at(105) }),
            (alone, 102, NodeStep::Nominate { until: at(117) }),
            (partial, 102, NodeStep::AwaitOtherNodes { until: at(140) }),
            (NodeFacts { is_group_ready: true, ..partial }, 102, NodeStep::Nominate { until: at(117) }),
            (NodeFacts { coverage: Coverage::None, ..alone }, 102, NodeStep::AwaitOtherNodes { until: at(115) }),
            (nominating, 116, NodeStep::Nominate { until: at(117) }),
            (nominating, 117, NodeStep::Open),
            (NodeFacts { awaits_nominations: false, ..nominating }, 103, NodeStep::Open),
        ];
        for (row, (facts, now, expected)) in cases.into_iter().enumerate() {
            assert_eq!(facts.next(at(now)), expected, "row {row}");
        }
    }

    #[test]
    fn assignments_are_released_once_the_bindings_have_ceased() {
        let cases = [
            (None, None, 112),
            (Some(90), None, 112),
            (Some(120), None, 123),
            (None, Some(95), 275),
            (Some(300), Some(95), 303),
        ];
        for (last_binding, tainted_since, expected) in cases {
            let facts = BindingFacts {
                open_since: at(100),
                last_binding: last_binding.map(at),
                assigned_pods: 0,
                tainted_since: tainted_since.map(at),
            };
            assert_eq!(facts.release_time(), at(expected), "{last_binding:?} {tainted_since:?}");
        }
    }

    #[test]
    fn the_scheduler_gets_longer_while_many_pods_wait() {
        for (assigned_pods, expected) in [(1000, 127), (100_000, 143)] {
            let facts =
                BindingFacts { open_since: at(100), last_binding: Some(at(120)), assigned_pods, tainted_since: None };
            assert_eq!(facts.release_time(), at(expected), "{assigned_pods} pods");
        }
    }
}
