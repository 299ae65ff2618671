//! Keeps track of when the passes over the whole cluster are next due: provisioning, buffers, disruption and garbage
//! collection. Each is costly, so a change only brings its time forward, and many changes share one pass.

use std::time::Duration;

use joiner_api::Time;

use crate::outbox::Outbox;
use crate::outbox::queue::Task;
use crate::settings::Settings;
use crate::time::{minutes, seconds};
use crate::view::View;

/// The least time between two rounds of disruption, unless a budget has been freed or a wait has ended.
const ROUND_GAP: Duration = seconds(10);
/// A round follows this soon even with no change, since schedules open and protections lapse with no event to say so.
const ROUND_PERIOD: Duration = minutes(1);
const UNIT_PASS_GAP: Duration = seconds(3);
const UNIT_PASS_PERIOD: Duration = seconds(30);

#[derive(Default)]
pub struct Schedule {
    batch_idle: Duration,
    batch_max: Duration,
    batch: Option<Batch>,
    /// When pods that have had their batch are looked at again.
    next_repeat: Option<Time>,
    next_unit_pass: Option<Time>,
    last_unit_pass: Time,
    next_round: Time,
    rounds_not_before: Time,
    /// How many changes to the cluster could have changed a search's result.
    revision: u64,
    next_instance_list: Time,
}

/// Pods that become pending close together are planned for together.
#[derive(Clone, Copy)]
struct Batch {
    opened: Time,
    closes: Time,
}

impl Schedule {
    pub fn new(settings: &Settings) -> Self {
        Self { batch_idle: settings.batch_idle, batch_max: settings.batch_max, ..Self::default() }
    }
}

fn bring_forward(due: &mut Option<Time>, soon: Time) -> Time {
    *due.insert(due.map_or(soon, |due| due.min(soon)))
}

/// These methods time the scheduling pass.
impl Outbox {
    /// Opens the batch, or extends it.
    pub fn provision_soon(&mut self) {
        let schedule = &mut self.schedule;
        let opened = schedule.batch.map_or(self.now, |batch| batch.opened);
        let closes = (self.now + schedule.batch_idle).min(opened + schedule.batch_max);
        schedule.batch = Some(Batch { opened, closes });
        self.enqueue_at(closes, Task::Provision);
    }

    /// Asks for a pass with no batch, for pods that have waited through one already.
    pub fn provision_at_once(&mut self) {
        self.provision_within(Duration::from_millis(20));
    }

    pub fn provision_within(&mut self, delay: Duration) {
        bring_forward(&mut self.schedule.next_repeat, self.now + delay);
        self.enqueue_after(delay, Task::Provision);
    }

    pub fn is_batch_open(&self) -> bool {
        self.schedule.batch.is_some()
    }

    pub fn next_pass(&self) -> Option<Time> {
        self.schedule.batch.map(|batch| batch.closes).or(self.schedule.next_repeat)
    }

    pub fn note_pass(&mut self) {
        self.schedule.batch = None;
        self.schedule.next_repeat = None;
    }
}

/// These methods time the pass for buffers.
impl Outbox {
    pub fn place_units_soon(&mut self, view: View) {
        if !view.in_flight.buffers.is_empty() {
            let soon = (self.now + self.schedule.batch_idle).max(self.schedule.last_unit_pass + UNIT_PASS_GAP);
            let due = bring_forward(&mut self.schedule.next_unit_pass, soon);
            self.enqueue_at(due, Task::PlaceUnits);
        }
    }

    pub fn next_unit_pass(&self) -> Option<Time> {
        self.schedule.next_unit_pass
    }

    pub fn note_unit_pass(&mut self) {
        self.schedule.last_unit_pass = self.now;
        self.schedule.next_unit_pass = Some(self.now + UNIT_PASS_PERIOD);
        self.enqueue_after(UNIT_PASS_PERIOD, Task::PlaceUnits);
    }
}

/// These methods time the rounds of disruption.
impl Outbox {
    /// Something has changed that bears on which nodes are needed.
    pub fn cluster_changed(&mut self, view: View) {
        self.next_round_after(ROUND_GAP, view);
        self.place_units_soon(view);
    }

    /// A budget has been freed or a wait has ended, so the next round need not keep its usual distance.
    pub fn next_round_at_once(&mut self, view: View) {
        self.next_round_after(Duration::ZERO, view);
    }

    fn next_round_after(&mut self, gap: Duration, view: View) {
        self.schedule.revision += 1;
        self.next_round_by((self.schedule.rounds_not_before + gap).max(self.now + seconds(1) / 2));
        // Each run goes through all commands, and changes come by the thousand while they are under way.
        let commands = view.in_flight.removals.count();
        if commands > 0 {
            self.enqueue_after(Duration::from_millis(commands as u64), Task::Disrupt);
        }
    }

    pub fn next_round_by(&mut self, when: Time) {
        self.schedule.next_round = self.schedule.next_round.min(when);
        self.enqueue_at(self.schedule.next_round, Task::Disrupt);
    }

    pub fn next_round(&self) -> Time {
        self.schedule.next_round
    }

    pub fn cluster_revision(&self) -> u64 {
        self.schedule.revision
    }

    pub fn note_round(&mut self, view: View) {
        self.rest_rounds_for(view.rest_between_passes().max(seconds(1) / 2));
        self.schedule.next_round = self.now + ROUND_PERIOD;
    }

    pub fn rest_rounds_for(&mut self, rest: Duration) {
        self.schedule.rounds_not_before = self.now + rest;
    }
}

/// These methods time garbage collection.
impl Outbox {
    pub fn list_instances_soon(&mut self) {
        self.schedule.next_instance_list = self.schedule.next_instance_list.min(self.now + seconds(5));
        self.enqueue(Task::CollectGarbage);
    }

    pub fn list_instances_after(&mut self, delay: Duration) {
        self.schedule.next_instance_list = self.now + delay;
        self.enqueue(Task::CollectGarbage);
    }

    pub fn next_instance_list(&self) -> Time {
        self.schedule.next_instance_list
    }
}
