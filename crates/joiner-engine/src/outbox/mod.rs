//! The outbox collects all that the engine wants to happen: requests, reports, and tasks to run now or later.
//!
//! A function that is handed no [`Outbox`] can have no effect outside the engine.
//!
//! - `queue` has the tasks and their timers, and `wake` says which tasks an object concerns.
//! - `schedule` has the times of the passes that look at the whole cluster, which many changes share.
//! - `pending` says what each request was for, so that its reply finds its controller.
//! - `writes` sends one write at a time for each object.

pub mod pending;
pub mod queue;
mod schedule;
mod wake;
pub mod writes;

use std::time::Duration;

use joiner_api::{ProviderInfo, Time};
use joiner_model::Key;
use rustc_hash::FxHashMap;

use self::pending::{CloudPending, KubePending, Pending, SolverPending};
use self::queue::{Task, WorkQueue};
use self::schedule::Schedule;
use self::writes::WriteLocks;
use crate::cloud::CloudCall;
use crate::protocol::{Effect, KubeCall, Question, RequestId, SolverJob};
use crate::report::Report;
use crate::settings::Settings;
use crate::time::minutes;

pub struct Outbox {
    provider: &'static ProviderInfo,
    now: Time,
    effects: Vec<Effect>,
    queue: WorkQueue,
    schedule: Schedule,
    write_locks: WriteLocks,
    pending: FxHashMap<RequestId, Pending>,
    last_request: u64,
    /// Until when each throttled report is not repeated, by its message and subject.
    throttled: FxHashMap<(&'static str, Option<Key>), Time>,
    rng: fastrand::Rng,
}

impl Outbox {
    pub fn new(settings: &Settings, now: Time, seed: u64) -> Self {
        Self {
            now,
            effects: Vec::new(),
            queue: WorkQueue::default(),
            provider: settings.provider,
            schedule: Schedule::new(settings),
            write_locks: WriteLocks::default(),
            pending: FxHashMap::default(),
            last_request: 0,
            throttled: FxHashMap::default(),
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    /// This is the engine's only source of random numbers, so that a seed repeats a run.
    pub fn rng(&mut self) -> &mut fastrand::Rng {
        &mut self.rng
    }

    pub fn enqueue(&mut self, task: Task) {
        self.queue.enqueue(task);
    }

    /// An earlier timer for the same task stands, so a task that runs too soon must ask again.
    pub fn enqueue_at(&mut self, when: Time, task: Task) {
        self.queue.enqueue_at(when, task);
    }

    pub fn enqueue_after(&mut self, delay: Duration, task: Task) {
        self.enqueue_at(self.now + delay, task);
    }

    /// If the moment is still ahead, has the task run again then, and returns true.
    pub fn wait_until(&mut self, when: Time, task: Task) -> bool {
        let is_ahead = when > self.now;
        if is_ahead {
            self.enqueue_at(when, task);
        }
        is_ahead
    }

    pub fn emit(&mut self, effect: impl Into<Effect>) {
        self.effects.push(effect.into());
    }

    /// Reports a lasting state, at most every few minutes for one subject and message.
    pub fn report_throttled(&mut self, report: Report) {
        let topic = (report.message, report.subject.as_ref().map(|subject| subject.key.clone()));
        if self.throttled.get(&topic).is_some_and(|until| self.now < *until) {
            return;
        }
        // Old entries are swept only when the map would have to grow.
        if self.throttled.len() == self.throttled.capacity() {
            self.throttled.retain(|_, until| *until > self.now);
            self.throttled.reserve(self.throttled.len());
        }
        let quiet = match report.event.as_deref() {
            Some("Unconsolidatable") => minutes(15),
            Some("FailedScheduling") => minutes(5),
            _ => minutes(2),
        };
        self.throttled.insert(topic, self.now + quiet);
        self.emit(report);
    }

    /// Lets the next report with this message through at once.
    pub fn unthrottle(&mut self, message: &str) {
        self.throttled.retain(|(throttled, _), _| *throttled != message);
    }

    pub fn ask_kube(&mut self, call: KubeCall, pending: KubePending) {
        let id = self.remember(Pending::Kube(pending));
        self.emit(Effect::Kube(id, call));
    }

    pub fn ask_cloud(&mut self, call: CloudCall, pending: CloudPending) {
        let id = self.remember(Pending::Cloud(pending));
        self.emit(Effect::Cloud(id, call));
    }

    pub fn ask_solver(&mut self, question: Question, pending: SolverPending) {
        let id = self.remember(Pending::Solver(pending));
        self.emit(Effect::Solve(id, SolverJob(question)));
    }

    fn remember(&mut self, pending: Pending) -> RequestId {
        self.last_request += 1;
        let id = RequestId(self.last_request);
        self.pending.insert(id, pending);
        id
    }
}

/// Only the engine's loop uses these methods.
impl Outbox {
    pub fn set_time(&mut self, now: Time) {
        self.now = now;
    }

    /// Only `engine` may take tasks from the queue.
    pub fn queue(&mut self) -> &mut WorkQueue {
        &mut self.queue
    }

    pub fn take_pending(&mut self, id: RequestId) -> Option<Pending> {
        self.pending.remove(&id)
    }

    pub fn effect_count(&self) -> usize {
        self.effects.len()
    }

    /// Names the controller in the reports among the effects from the `first` on.
    pub fn attribute_reports(&mut self, first: usize, controller: &'static str) {
        for effect in &mut self.effects[first..] {
            if let Effect::Report(report) = effect {
                report.controller = Some(controller);
            }
        }
    }

    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }
}
