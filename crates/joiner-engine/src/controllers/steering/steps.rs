//! Holds the state machine of a launch group, as pure functions of the facts that the parent module gathers.
//!
//! ```text
//! AwaitFirstNode → AwaitOtherNodes → AwaitNominations → Open → (the scheduler binds) → release
//!                        └────────── after 15 s ─────────┘
//! ```

use std::time::Duration;

use joiner_api::Time;

use crate::actions::assignments::BINDINGS_OVER_AFTER;
use crate::objects::claims::TAINT_PATIENCE;
use crate::time::seconds;

/// The longest that a ready node waits for the rest of its plan.
const HOLD_LIMIT: Duration = seconds(15);

/// The scheduler may be in its longest back-off when a node opens.
const FIRST_BINDING: Duration = seconds(12);

#[derive(Clone, Copy)]
pub struct GroupFacts {
    pub members: usize,
    /// How many of the members are initialized.
    pub ready: usize,
    pub first_ready: Option<Time>,
    /// Whether some pod's first nomination is still on its way.
    pub awaits_nominations: bool,
}

#[derive(Debug, PartialEq)]
pub enum GroupStep {
    AwaitFirstNode,
    AwaitOtherNodes,
    AwaitNominations,
    Open,
}

impl GroupFacts {
    /// When the group opens, whatever it still lacks.
    pub fn deadline(&self) -> Option<Time> {
        self.first_ready.map(|since| since + HOLD_LIMIT)
    }

    pub fn next(&self, now: Time) -> GroupStep {
        match self.deadline() {
            Some(deadline) if now >= deadline => GroupStep::Open,
            None if self.members > 0 => GroupStep::AwaitFirstNode,
            _ if self.ready < self.members => GroupStep::AwaitOtherNodes,
            _ if self.awaits_nominations => GroupStep::AwaitNominations,
            _ => GroupStep::Open,
        }
    }
}

/// What is known of a claim that is open to its assigned pods.
#[derive(Clone, Copy)]
pub struct BindingFacts {
    pub open_since: Time,
    /// When a pod of its launch group was last bound.
    pub last_binding: Option<Time>,
    /// When its node joined, if that has an undeclared taint.
    pub tainted_since: Option<Time>,
}

impl BindingFacts {
    /// When the scheduler has had its chance, so that the pods which are left need another place.
    pub fn release_time(&self) -> Time {
        let quiet = match self.last_binding {
            Some(last) => last.max(self.open_since) + BINDINGS_OVER_AFTER,
            None => self.open_since + FIRST_BINDING,
        };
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
    fn a_group_opens_when_it_is_whole_or_has_waited_long_enough() {
        let whole = GroupFacts { members: 3, ready: 3, first_ready: Some(at(100)), awaits_nominations: false };
        let cases = [
            (GroupFacts { ready: 0, first_ready: None, ..whole }, 1000, GroupStep::AwaitFirstNode),
            (GroupFacts { ready: 2, ..whole }, 114, GroupStep::AwaitOtherNodes),
            (GroupFacts { ready: 2, ..whole }, 115, GroupStep::Open),
            (GroupFacts { awaits_nominations: true, ..whole }, 114, GroupStep::AwaitNominations),
            (GroupFacts { awaits_nominations: true, ..whole }, 115, GroupStep::Open),
            (whole, 100, GroupStep::Open),
            (GroupFacts { members: 0, ready: 0, first_ready: None, ..whole }, 0, GroupStep::Open),
        ];
        for (row, (facts, now, expected)) in cases.into_iter().enumerate() {
            assert_eq!(facts.next(at(now)), expected, "row {row}");
        }
    }

    #[test]
    fn assignments_are_released_once_the_bindings_have_ceased() {
        let cases = [
            (None, None, 112),
            (Some(90), None, 103),
            (Some(120), None, 123),
            (None, Some(95), 275),
            (Some(300), Some(95), 303),
        ];
        for (last_binding, tainted_since, expected) in cases {
            let facts = BindingFacts {
                open_since: at(100),
                last_binding: last_binding.map(at),
                tainted_since: tainted_since.map(at),
            };
            assert_eq!(facts.release_time(), at(expected), "{last_binding:?} {tainted_since:?}");
        }
    }
}
