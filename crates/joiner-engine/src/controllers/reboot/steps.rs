//! Holds the state machine of one reboot, as a pure function of the facts that the parent module gathers.
//!
//! ```text
//! RebootRequested: AwaitTaint → Drain → RecordBootId → Issue → MarkIssued
//! RebootIssued:    Wait → Succeed
//! ```
//!
//! Until the boot ID is recorded, the reboot can be cancelled. From then on it either succeeds or fails.

use std::time::Duration;

use joiner_api::Time;

use crate::time::{minutes, seconds};

/// A pod may be bound just before the taint, and the watch may be slow to show it.
const MIN_DRAIN: Duration = seconds(5);
const ISSUE_TIMEOUT: Duration = minutes(5);
const RECOVERY_TIMEOUT: Duration = minutes(20);

/// What has become of this process's calls to the cloud.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Call {
    #[default]
    Unsent,
    InFlight,
    Accepted,
    /// The error may pass.
    Failed {
        first_sent: Time,
        retry_at: Time,
    },
    Refused,
}

#[derive(Clone, Copy, Default)]
pub struct RebootFacts {
    /// When the reboot was requested, or when it was issued if it has been.
    pub since: Time,
    pub is_issued: bool,
    /// Whether something keeps the node from being rebooted now.
    pub is_blocked: bool,
    pub is_tainted: bool,
    pub has_pods: bool,
    /// The drain ends at this time, with whatever pods are left.
    pub drain_deadline: Time,
    pub has_recorded_boot_id: bool,
    pub has_booted_anew: bool,
    pub is_ready: bool,
    pub call: Call,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RebootStep {
    /// A change of the node or a reply wakes the task.
    AwaitChange,
    Wait {
        until: Time,
    },
    Cancel,
    Drain,
    RecordBootId,
    Issue,
    MarkIssued,
    Succeed,
    Fail(Failure),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    ProviderError,
    RecoveryTimeout,
}

impl RebootFacts {
    pub fn next(&self, now: Time) -> RebootStep {
        if self.is_issued {
            self.next_after_issue(now)
        } else if self.has_recorded_boot_id {
            self.next_for_call(now)
        } else {
            self.next_for_drain(now)
        }
    }

    fn next_for_drain(&self, now: Time) -> RebootStep {
        let settled = (self.since + MIN_DRAIN).min(self.drain_deadline);
        if self.is_blocked {
            RebootStep::Cancel
        } else if !self.is_tainted {
            RebootStep::AwaitChange
        } else if self.has_pods && now < self.drain_deadline {
            RebootStep::Drain
        } else if now < settled {
            RebootStep::Wait { until: settled }
        } else {
            RebootStep::RecordBootId
        }
    }

    fn next_for_call(&self, now: Time) -> RebootStep {
        match self.call {
            _ if self.has_booted_anew => RebootStep::MarkIssued,
            Call::Accepted => RebootStep::MarkIssued,
            Call::InFlight => RebootStep::AwaitChange,
            Call::Refused => RebootStep::Fail(Failure::ProviderError),
            Call::Failed { first_sent, .. } if now >= first_sent + ISSUE_TIMEOUT => {
                RebootStep::Fail(Failure::ProviderError)
            }
            Call::Failed { retry_at, .. } if now < retry_at => RebootStep::Wait { until: retry_at },
            Call::Failed { .. } | Call::Unsent => RebootStep::Issue,
        }
    }

    fn next_after_issue(&self, now: Time) -> RebootStep {
        if self.has_booted_anew && self.is_ready {
            RebootStep::Succeed
        } else if now < self.since + RECOVERY_TIMEOUT {
            RebootStep::Wait { until: self.since + RECOVERY_TIMEOUT }
        } else {
            RebootStep::Fail(Failure::RecoveryTimeout)
        }
    }
}
