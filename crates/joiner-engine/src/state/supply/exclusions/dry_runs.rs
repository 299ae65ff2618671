//! Decides when a pool next tries a type in a dry run, and what the answer proves. `controllers::launch::dry_runs`
//! sends them.
//!
//! A *probe* tries a type that has not been denied, to tell a policy on sizes from one on families. A *recheck* tries a
//! denied type again, since a denial may only be a change of policy that is still spreading.

use std::time::Duration;

use joiner_api::Time;
use joiner_model::OfferingKey;

use super::Exclusions;
use crate::cloud::{Cause, LaunchSpec};
use crate::settings::Settings;
use crate::time::{backoff, minutes, seconds};

const FIRST_RECHECK: Duration = seconds(10);
const MAX_RECHECK_PAUSE: Duration = minutes(15);
const PAUSE_AFTER_FAILURE: Duration = seconds(5);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DryRunKind {
    Probe,
    Recheck,
}

#[derive(Default)]
pub struct DryRuns {
    /// The last launch that was denied. A dry run repeats it with another type.
    denied_launch: Option<LaunchSpec>,
    is_running: bool,
    not_before: Time,
    rechecks: u32,
    next_recheck: Time,
    last_denial: Time,
}

impl DryRuns {
    pub fn denied_launch(&self) -> Option<&LaunchSpec> {
        self.denied_launch.as_ref()
    }

    pub fn set_denied_launch(&mut self, spec: LaunchSpec) {
        self.denied_launch = Some(spec);
    }

    pub fn is_running(&self) -> bool {
        self.is_running
    }

    /// When the next dry run may be sent. It is `None` while one is under way, or if no launch has been denied.
    pub fn not_before(&self) -> Option<Time> {
        (self.denied_launch.is_some() && !self.is_running).then_some(self.not_before)
    }

    pub fn next_recheck(&self) -> Time {
        self.next_recheck
    }

    /// A dry run can pass where a launch does not, so the pause stays long until the denials have ceased.
    pub(super) fn note_denial(&mut self, now: Time, denied_for: Duration) {
        if now >= self.last_denial + denied_for {
            self.rechecks = 0;
            self.next_recheck = now + FIRST_RECHECK;
        }
        self.last_denial = now;
    }

    pub fn note_recheck(&mut self, now: Time) {
        self.rechecks += 1;
        self.next_recheck = now + backoff(self.rechecks, FIRST_RECHECK, MAX_RECHECK_PAUSE);
    }

    pub fn note_request(&mut self) {
        self.is_running = true;
    }
}

impl Exclusions {
    pub fn learn_from_dry_run(
        &mut self,
        now: Time,
        kind: DryRunKind,
        machine: &OfferingKey,
        outcome: Result<(), Cause>,
        settings: &Settings,
    ) {
        let denied_for = settings.denied_for;
        self.dry_runs.not_before = now + settings.provider.timings.dry_run_pause;
        self.dry_runs.is_running = false;
        match (kind, outcome, self.denials.get_mut(&machine.capacity_type)) {
            (DryRunKind::Recheck, Ok(()), Some(_)) => {
                self.denials.remove(&machine.capacity_type);
            }
            (DryRunKind::Recheck, Err(_), _) => {}
            (_, Ok(()), Some(denials)) => denials.allow(&machine.instance_type),
            (_, Err(Cause::TypeDenied), Some(denials)) => denials.deny(&machine.instance_type, now + denied_for),
            (_, Err(Cause::Transient), _) => self.dry_runs.not_before = now + PAUSE_AFTER_FAILURE,
            _ => self.dry_runs.denied_launch = None,
        }
    }
}
