//! Holds the state machine of one command, as pure functions of the facts that `commands` gathers.
//!
//! ```text
//! AwaitingReplacements → ReadingPods → CheckingRoom → Deleting → finished
//!          └──────────────────┴─────────────┴──▶ aborted
//! ```
//!
//! The replies to the read and to the room check move a command on from those two stages. Once it is deleting, it is
//! never aborted.

use std::time::Duration;

use joiner_api::Time;

use crate::objects::claims::TAINT_PATIENCE;
use crate::time::minutes;

/// This is longer than a replacement may take to register and to initialize.
const TIMEOUT: Duration = minutes(35);
/// Writes to an old node may fail for this long, before the command gives its budget to other nodes.
const WRITE_PATIENCE: Duration = minutes(5);
/// The end of a write wakes no command by itself.
const WRITE_RECHECK: Duration = Duration::from_millis(250);
/// For this long into a drain, its pods are trusted to find the places that were planned for them.
const DRAIN_SETTLE_TIME: Duration = minutes(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CommandStage {
    /// The old nodes get their taint, and the new ones start.
    AwaitingReplacements {
        not_before: Time,
    },
    /// The API server is asked for the pods of each old node.
    ReadingPods {
        asked_at: Time,
        replies_due: usize,
    },
    CheckingRoom,
    Deleting {
        since: Time,
    },
}

/// The facts of the stage `AwaitingReplacements`, and then those of `Deleting`.
#[derive(Clone, Copy, Default)]
pub struct CommandFacts {
    pub has_lost_replacement: bool,
    pub is_paused: bool,
    pub is_rollout_halted: bool,
    /// Whether a budget has come to allow no disruption, while an old node has yet to get its taint.
    pub has_missed_budget: bool,
    /// Whether an old node lacks its taint, and writes to it keep failing.
    pub has_unwritable_node: bool,
    /// Since when a replacement has kept out one of its pods, by an undeclared taint or for lack of a volume.
    pub repelling_since: Option<Time>,
    /// Whether the replacements are open to pods, and the old nodes are tainted.
    pub is_ready: bool,
    /// Whether a write to an old node or its claim is under way. It may be one that removes the taint of an earlier
    /// command, and it would hold up the deletion until the checks are out of date.
    pub is_writing: bool,
    pub is_watch_broken: bool,
    pub has_claims_to_delete: bool,
    pub is_draining: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CommandStep {
    AwaitReply,
    Wait { until: Time },
    ReadPods,
    CheckRoom,
    DeleteClaims,
    Finish,
    Abort(AbortCause),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AbortCause {
    LostReplacement,
    Paused,
    RolloutHalted,
    MissedBudget,
    RepelledPod,
    UnwritableNode,
    Timeout,
}

impl CommandStage {
    /// The stage that follows a node's pods passing their check. It is `None` if the reply belongs to an earlier read,
    /// since that says nothing of the pods that the present read has yet to return.
    pub fn after_read(self, reply_asked_at: Time) -> Option<Self> {
        match self {
            Self::ReadingPods { asked_at, .. } if asked_at != reply_asked_at => None,
            Self::ReadingPods { replies_due: 1, .. } => Some(Self::CheckingRoom),
            Self::ReadingPods { asked_at, replies_due } => {
                Some(Self::ReadingPods { asked_at, replies_due: replies_due - 1 })
            }
            _ => None,
        }
    }

    pub fn next(self, began: Time, facts: &CommandFacts, now: Time) -> CommandStep {
        match self {
            Self::AwaitingReplacements { not_before } => next_before_read(began, not_before, facts, now),
            Self::ReadingPods { .. } => CommandStep::AwaitReply,
            Self::CheckingRoom => CommandStep::CheckRoom,
            Self::Deleting { .. } if facts.has_claims_to_delete => CommandStep::DeleteClaims,
            Self::Deleting { since } if facts.is_draining && now < since + DRAIN_SETTLE_TIME => {
                CommandStep::Wait { until: since + DRAIN_SETTLE_TIME }
            }
            Self::Deleting { .. } => CommandStep::Finish,
        }
    }
}

fn next_before_read(began: Time, not_before: Time, facts: &CommandFacts, now: Time) -> CommandStep {
    let timeout = began + TIMEOUT;
    let taint_deadline = facts.repelling_since.map_or(Time::NEVER, |since| since + TAINT_PATIENCE);
    // With a broken watch, the fault is more likely the API server's than the node's.
    let write_deadline =
        if facts.has_unwritable_node && !facts.is_watch_broken { began + WRITE_PATIENCE } else { Time::NEVER };
    if facts.has_lost_replacement {
        CommandStep::Abort(AbortCause::LostReplacement)
    } else if facts.is_paused {
        CommandStep::Abort(AbortCause::Paused)
    } else if facts.is_rollout_halted {
        CommandStep::Abort(AbortCause::RolloutHalted)
    } else if facts.has_missed_budget {
        CommandStep::Abort(AbortCause::MissedBudget)
    } else if now >= taint_deadline {
        CommandStep::Abort(AbortCause::RepelledPod)
    } else if now >= write_deadline {
        CommandStep::Abort(AbortCause::UnwritableNode)
    } else if now >= timeout {
        CommandStep::Abort(AbortCause::Timeout)
    } else if !facts.is_ready || facts.repelling_since.is_some() || facts.is_watch_broken {
        // A broken watch is waited out, since it would not be worth the loss of the replacements.
        CommandStep::Wait { until: timeout.min(taint_deadline).min(write_deadline) }
    } else if facts.is_writing {
        CommandStep::Wait { until: timeout.min(now + WRITE_RECHECK) }
    } else if now < not_before {
        CommandStep::Wait { until: timeout.min(not_before) }
    } else {
        CommandStep::ReadPods
    }
}

#[cfg(test)]
mod tests {
    use super::AbortCause::*;
    use super::CommandStep::*;
    use super::*;
    use crate::time::seconds;

    fn at(second: u64) -> Time {
        Time(0) + seconds(second)
    }

    #[test]
    fn only_the_replies_to_the_present_read_count() {
        let reading = |replies_due| CommandStage::ReadingPods { asked_at: at(20), replies_due };
        assert_eq!(reading(2).after_read(at(20)), Some(reading(1)));
        assert_eq!(reading(1).after_read(at(20)), Some(CommandStage::CheckingRoom));
        assert_eq!(reading(1).after_read(at(5)), None);
        assert_eq!(CommandStage::CheckingRoom.after_read(at(20)), None);
    }

    #[test]
    fn a_command_deletes_only_after_its_checks_and_is_never_aborted_then() {
        let awaiting = CommandStage::AwaitingReplacements { not_before: at(10) };
        let deleting = CommandStage::Deleting { since: at(100) };
        let ready = CommandFacts { is_ready: true, ..CommandFacts::default() };
        let repelling = CommandFacts { repelling_since: Some(at(40)), ..ready };
        let unwritable = CommandFacts { has_unwritable_node: true, ..CommandFacts::default() };
        let cases = [
            (awaiting, CommandFacts::default(), 2099, Wait { until: at(2100) }),
            (awaiting, CommandFacts::default(), 2100, Abort(Timeout)),
            (awaiting, CommandFacts { has_lost_replacement: true, ..ready }, 20, Abort(LostReplacement)),
            (awaiting, CommandFacts { is_paused: true, ..ready }, 20, Abort(Paused)),
            (awaiting, CommandFacts { is_watch_broken: true, ..ready }, 20, Wait { until: at(2100) }),
            (awaiting, CommandFacts { is_writing: true, ..ready }, 20, Wait { until: at(20) + WRITE_RECHECK }),
            (awaiting, repelling, 219, Wait { until: at(220) }),
            (awaiting, repelling, 220, Abort(RepelledPod)),
            (awaiting, unwritable, 299, Wait { until: at(300) }),
            (awaiting, unwritable, 300, Abort(UnwritableNode)),
            (awaiting, CommandFacts { is_watch_broken: true, ..unwritable }, 300, Wait { until: at(2100) }),
            (awaiting, ready, 9, Wait { until: at(10) }),
            (awaiting, ready, 10, ReadPods),
            (CommandStage::ReadingPods { asked_at: at(20), replies_due: 1 }, ready, 20, AwaitReply),
            (CommandStage::CheckingRoom, ready, 20, CheckRoom),
            (deleting, CommandFacts { has_claims_to_delete: true, is_paused: true, ..ready }, 5000, DeleteClaims),
            (deleting, CommandFacts { is_draining: true, ..ready }, 159, Wait { until: at(160) }),
            (deleting, CommandFacts { is_draining: true, ..ready }, 160, Finish),
            (deleting, ready, 101, Finish),
        ];
        for (row, (stage, facts, now, expected)) in cases.into_iter().enumerate() {
            assert_eq!(stage.next(at(0), &facts, at(now)), expected, "row {row}");
        }
    }
}
