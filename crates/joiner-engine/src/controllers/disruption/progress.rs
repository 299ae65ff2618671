//! Tells when nodes have long been due to go and no command has begun, as while a budget stays used up. No node should
//! then keep its soft taint for a move that is not coming.

use std::time::Duration;

use joiner_api::Time;

use crate::time::minutes;

const PATIENCE: Duration = minutes(10);

#[derive(Default)]
pub struct Progress {
    /// When the last command began, or when nodes fell due after a long time with none.
    waiting_since: Time,
    last_due: Time,
}

impl Progress {
    pub fn note_command(&mut self, now: Time) {
        self.waiting_since = now;
    }

    /// Nodes may fall due and stop being so again and again, as with a PodDisruptionBudget that opens now and then. That
    /// is no progress.
    pub fn note_due_nodes(&mut self, now: Time) {
        if now > self.last_due + PATIENCE {
            self.waiting_since = now;
        }
        self.last_due = now;
    }

    pub fn has_stalled(&self, now: Time) -> bool {
        now > self.waiting_since + PATIENCE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_command_or_a_long_rest_ends_a_stall() {
        let at = |minute| Time(0) + minutes(minute);
        let mut progress = Progress::default();
        for (minute, has_stalled) in [(60, false), (65, false), (70, false), (75, true), (80, true), (95, false)] {
            progress.note_due_nodes(at(minute));
            assert_eq!(progress.has_stalled(at(minute)), has_stalled, "minute {minute}");
        }
        progress.note_command(at(104));
        assert!(!progress.has_stalled(at(110)));
    }
}
