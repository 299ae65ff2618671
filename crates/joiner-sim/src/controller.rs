//! Owns the controller processes, each of which is a real engine and provider with a clock of its own. It starts, stops
//! and wakes them. Their requests travel through `network`, and the store's changes reach them through `watches`.

use std::sync::Arc;
use std::time::Duration;

use futures::executor::block_on;
use joiner_api::Time;
use joiner_api::aws::AWS;
use joiner_api::nodeclass::Family;
use joiner_ec2::{Provider, ProviderSettings};
use joiner_engine::cloud::Cloud;
use joiner_engine::{Effect, Engine, Input, Level, Reply};

use crate::Action;
use crate::events::Event;
use crate::network::Request;
use crate::watches::Watches;
use crate::world::World;

pub const CLUSTER: &str = "simulated";

/// Names one process. A controller that restarts gets a new ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ControllerId(u64);

pub struct Controller {
    engine: Engine,
    provider: Arc<Provider>,
    /// How many milliseconds its clock is ahead.
    skew: i64,
    wake: Option<Time>,
    frozen_until: Time,
    pub watches: Watches,
}

impl Controller {
    pub fn is_synced(&self) -> bool {
        self.engine.is_synced()
    }
}

impl World {
    pub fn start_controller(&mut self) {
        let max_skew = self.scenario.faults.clock_skew.as_millis() as i64;
        let seed = self.fault_rng.u64(..);
        let skew = self.fault_rng.i64(-max_skew..=max_skew);
        let id = ControllerId(seed);
        let shifts_a_zone = |action: &Action| matches!(action, Action::Cloud(faults) if !faults.shifted.is_empty());
        let settings = ProviderSettings {
            region: self.scenario.region.region.clone(),
            cluster_name: CLUSTER.into(),
            queue: Some(CLUSTER.into()),
            follows_zonal_shift: self.scenario.timeline.iter().any(|(_, action)| shifts_a_zone(action)),
            gates: self.scenario.aws_gates,
            ..ProviderSettings::default()
        };
        let provider = Arc::new(Provider::new(self.aws.clone(), settings));
        block_on(provider.set_control_plane(self.kubernetes_version().into(), None));
        let engine = Engine::new(
            self.scenario.settings.clone().for_cloud(provider.as_ref()),
            Time(self.store.now.0 + skew),
            seed,
        );
        self.controllers.insert(
            id,
            Controller { engine, provider, skew, wake: None, frozen_until: Time(0), watches: Watches::default() },
        );
        for kind in self.scenario.settings.features.kinds(&AWS) {
            self.relist(id, kind);
        }
    }

    /// Returns a version for which the classes' images are published.
    fn kubernetes_version(&self) -> &'static str {
        let mut aliases = self.scenario.manifests.classes.iter().filter_map(|class| class.spec.alias());
        if aliases.any(|(family, _)| family == Family::AL2) { "1.32" } else { "1.35" }
    }

    pub fn crash(&mut self, down_for: Duration) {
        if !std::mem::take(&mut self.controllers).is_empty() {
            self.record_delay(down_for);
            self.after(down_for, Event::Start);
        }
    }

    pub fn freeze(&mut self, lasts: Duration) {
        self.record_delay(lasts);
        for controller in self.controllers.values_mut() {
            controller.frozen_until = self.store.now + lasts;
        }
    }

    /// Starts a controller, and stops the others only after a while.
    pub fn overlap(&mut self, lasts: Duration) {
        let old: Vec<ControllerId> = self.controllers.keys().copied().collect();
        self.record_delay(lasts);
        self.start_controller();
        let all: Vec<ControllerId> = self.controllers.keys().copied().collect();
        self.check(|checker, world| checker.ledger.note_overlap(all, world.store.now + lasts));
        for id in old {
            self.after(lasts, Event::Stop(id));
        }
    }

    pub fn deliver(&mut self, id: ControllerId, mut input: Input) {
        if let Some(sabotage) = self.scenario.sabotage {
            sabotage.distort(&mut input);
        }
        let Some(controller) = self.controllers.get_mut(&id) else { return };
        if let Input::Listed(kind, _) = &input {
            controller.watches.finish_list(*kind);
        }
        // A frozen process reads what has piled up before it acts.
        controller.engine.handle(Time(self.store.now.0 + controller.skew), input);
        self.wake_at(id, self.store.now);
    }

    fn wake_at(&mut self, id: ControllerId, when: Time) {
        let Some(controller) = self.controllers.get_mut(&id) else { return };
        let when = when.max(controller.frozen_until).max(self.store.now);
        if controller.wake.is_none_or(|planned| when < planned) {
            controller.wake = Some(when);
            self.at(when, Event::Wake(id));
        }
    }

    pub fn wake(&mut self, id: ControllerId) {
        let now = self.store.now;
        let Some(controller) = self.controllers.get_mut(&id).filter(|controller| controller.wake == Some(now)) else {
            return;
        };
        controller.wake = None;
        if now < controller.frozen_until {
            return self.wake_at(id, now);
        }
        let skew = controller.skew;
        let provider = controller.provider.clone();
        let (effects, next) = controller.engine.poll(Time(now.0 + skew));
        if let Some(trace) = &mut self.outcome.trace {
            trace.record_effects(now, &effects);
        }
        if let Some(when) = next {
            self.wake_at(id, Time(when.0.saturating_sub(skew)));
        }
        // A crash may keep some of these from leaving, but they were decided together.
        for effect in &effects {
            if let Effect::Kube(_, call) = effect {
                self.check(|checker, world| checker.see_request(world, id, call));
            }
        }
        for effect in effects {
            let (request_id, request) = match effect {
                Effect::Kube(request_id, call) => (request_id, Request::Kube(call)),
                Effect::Cloud(request_id, call) => (request_id, Request::Cloud(provider.clone(), call)),
                Effect::Solve(request_id, job) => {
                    let transit = self.transit() / 4;
                    self.after(transit, Event::Deliver(id, Input::Replied(request_id, Reply::Solved(job.run()))));
                    continue;
                }
                Effect::Report(report)
                    if report.level > Level::Debug || report.event.as_deref() == Some("DisruptionBlocked") =>
                {
                    self.outcome.journal.push((self.elapsed(), *report));
                    continue;
                }
                Effect::Report(_) | Effect::Record(_) => continue,
            };
            if self.strikes(|faults| faults.crash) {
                let down_for = Duration::from_secs(self.fault_rng.u64(15..60));
                return self.crash(down_for);
            }
            // A request that has left is carried out even if its sender dies.
            let transit = self.transit().min(Duration::from_secs(12));
            self.after(transit, Event::Serve(id, request_id, Box::new(request)));
        }
    }

    pub fn trace_gauges(&mut self) {
        let Some(trace) = &mut self.outcome.trace else { return };
        for controller in self.controllers.values() {
            trace.record_gauges(self.store.now, &controller.engine);
        }
    }
}
