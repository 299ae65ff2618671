//! Holds the state machine of a pool's staged rollout, as a pure function of the facts that `facts` gathers.
//!
//! ```text
//! Begin ─▶ Replacing ─▶ Baking ─▶ Complete
//!              ▲ │       │ │ ▲
//!              └─┼───────┘ │ │ Resume
//!                └─▶ Halted ◀┘
//! ```
//!
//! Another revision begins anew from any phase. If it is the last good one, it is rolled back to with no stages.

use std::collections::BTreeSet;
use std::time::Duration;

use joiner_api::Time;

use crate::objects::rollout_record::{Phase, Rollout, RolloutRecord};
use crate::time::minutes;

/// Some drift shows only once the instances have been listed, which is within this time.
const GOOD_AFTER: Duration = minutes(3);
/// A zone whose nodes cannot be disrupted holds up the other zones for this long.
const ZONE_PATIENCE: Duration = minutes(15);

#[derive(Clone, Debug, PartialEq)]
pub struct Halt {
    pub reason: &'static str,
    pub message: String,
    pub suspects: BTreeSet<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub revision: String,
    /// Since when this process has known that revision.
    pub revision_since: Time,
    /// Whether the record has the class's present terms and images as the last good ones.
    pub are_images_recorded: bool,
    pub bake_end: Time,
    /// How long a new node may take to show a fault: a bake, and then a pod's timeout.
    pub verdict_time: Duration,
    pub is_resumed: bool,
    /// How many old nodes are staying, in the pool and in the wave's zone.
    pub old: usize,
    pub old_in_zone: usize,
    /// How many zones the old nodes are in. It is 1 unless the waves go by zone.
    pub zones_left: u32,
    pub is_replacing: bool,
    /// When an old node was last seen leaving, or the budgets last allowed none to.
    pub last_progress: Time,
    /// Whether an initialized node is known to be of the present revision.
    pub has_current_node: bool,
    pub has_new_node: bool,
    /// Whether a node of the present revision is being disrupted, and may yet return to service.
    pub may_regain_new_node: bool,
    /// Whether a new node runs a pod that is not a DaemonSet's, or no old one does either.
    pub is_put_to_the_test: bool,
    /// Whether a new node or a pod on one, from before the end of the bake, has yet to show that it works.
    pub awaits_verdict: bool,
    pub halt: Option<Halt>,
    /// Whether a node that halted the rollout is still of the present revision. If all of those have gone, it is whether
    /// new nodes would still boot as they did.
    pub is_fault_untouched: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Stay,
    /// The present revision becomes the last good one, as all nodes are of it.
    MarkGood,
    Begin,
    RollBack,
    /// The change has not touched the nodes that halted the rollout, so it stays halted.
    FollowRevision,
    Halt(Halt),
    Resume,
    Bake {
        is_zone_stuck: bool,
    },
    RepeatCanary,
    NextWave,
    /// Only nodes that cannot be disrupted are left, and the revision counts as good.
    Finish,
    Complete,
    /// No old node is left, though the revision has not been through its stages.
    End,
}

impl Facts {
    pub fn next(&self, record: &RolloutRecord, now: Time) -> Step {
        let is_last_good = record.last_good.as_ref().is_some_and(|good| good.revision == self.revision);
        match &record.rollout {
            Some(rollout) if rollout.revision == self.revision => self.next_within(rollout, now),
            Some(rollout) if rollout.is_halted() && self.is_fault_untouched && !is_last_good => Step::FollowRevision,
            _ if self.old > 0 && is_last_good => Step::RollBack,
            // The last revision's canary must not be under way beside the next one's.
            Some(rollout) if self.is_replacing && !rollout.is_halted() => Step::Stay,
            _ if self.old > 0 => Step::Begin,
            Some(_) => Step::End,
            None if is_last_good && self.are_images_recorded => Step::Stay,
            None if self.has_current_node && now >= self.revision_since + GOOD_AFTER => Step::MarkGood,
            None => Step::Stay,
        }
    }

    fn next_within(&self, rollout: &Rollout, now: Time) -> Step {
        match (&rollout.phase, &self.halt) {
            (Phase::Halted { .. }, _) if self.is_resumed => Step::Resume,
            (Phase::Finishing | Phase::RollingBack, _) if self.old == 0 && !self.is_replacing => Step::End,
            (Phase::Halted { .. } | Phase::Finishing | Phase::RollingBack, _) => Step::Stay,
            (_, Some(halt)) => Step::Halt(halt.clone()),
            (Phase::Replacing { .. }, None) if self.is_replacing => Step::Stay,
            (Phase::Replacing { leaves }, None) if self.old <= *leaves || self.old_in_zone == 0 => {
                Step::Bake { is_zone_stuck: false }
            }
            (Phase::Replacing { leaves }, None) => self.next_while_no_node_goes(rollout, *leaves, now),
            (Phase::Baking { .. }, None) => self.next_while_baking(rollout, now),
        }
    }

    fn next_while_no_node_goes(&self, rollout: &Rollout, leaves: usize, now: Time) -> Step {
        let stuck_for = now.since(self.last_progress.max(rollout.since));
        let is_last_wave = rollout.wave > 0 && leaves == 0 && self.has_new_node;
        // Each zone that is left must have had its turn, and the last new node its time to fail.
        let patience = (ZONE_PATIENCE + self.verdict_time).saturating_mul(self.zones_left);
        if is_last_wave && now >= self.last_progress + patience {
            Step::Finish
        } else if stuck_for >= ZONE_PATIENCE && self.old > self.old_in_zone {
            Step::Bake { is_zone_stuck: true }
        } else {
            Step::Stay
        }
    }

    fn next_while_baking(&self, rollout: &Rollout, now: Time) -> Step {
        let is_canary = rollout.wave == 0;
        // The canary's pods may have found room without a new node, and then there is nothing to watch.
        if is_canary && !self.has_new_node && self.old > 0 {
            if self.may_regain_new_node { Step::Stay } else { Step::RepeatCanary }
        } else if now < self.bake_end || self.awaits_verdict {
            Step::Stay
        } else if self.old == 0 && self.has_new_node {
            Step::Complete
        } else if self.old == 0 {
            Step::End
        } else if is_canary && !self.is_put_to_the_test {
            Step::RepeatCanary
        } else {
            Step::NextWave
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_canary_is_not_repeated_while_its_node_may_return_to_service() {
        let rollout = Rollout { phase: Phase::Baking { is_zone_stuck: false }, ..Rollout::default() };
        let lost = Facts { old: 3, ..Facts::default() };
        assert_eq!(lost.next_within(&rollout, Time(0)), Step::RepeatCanary);
        assert_eq!(Facts { may_regain_new_node: true, ..lost }.next_within(&rollout, Time(0)), Step::Stay);
    }
}
