//! Controller processes, and the unreliable network between them and the world.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::executor::block_on;
use joiner_api::Time;
use joiner_api::nodeclass::Family;
use joiner_ec2::{Provider, ProviderSettings};
use joiner_engine::cloud::CloudCall;
use joiner_engine::{Effect, Engine, Input, KubeCall, KubeReply, Level, Reply, RequestId};
use joiner_model::Kind;

use crate::store::Change;
use crate::world::{Event, World};
use crate::{Action, Faults, Sabotage};

pub const CLUSTER: &str = "simulated";
pub const LONGEST_STALL: Duration = Duration::from_secs(25);
/// How long it takes to notice that a watch has gone silent.
const SILENCE: Duration = Duration::from_secs(45);
const RECONNECTION: Duration = Duration::from_secs(1);
const WEBHOOK_TIMEOUT: Duration = Duration::from_secs(10);
/// A request that has failed once is sent again within this.
const RETRY_TIME: Duration = Duration::from_secs(5);
const LATENCY: Duration = Duration::from_millis(10);

pub struct Controller {
    engine: Engine,
    provider: Arc<Provider>,
    /// Milliseconds that its clock is ahead.
    skew: i64,
    wake: Option<Time>,
    pub frozen_until: Time,
    /// When the last event of each watch arrives, since they keep their order.
    watches: BTreeMap<Kind, Time>,
}

pub enum Request {
    Kube(KubeCall),
    Cloud(Arc<Provider>, CloudCall),
}

impl World {
    /// Whether a random fault strikes now.
    fn strikes(&mut self, chance: fn(&Faults) -> f64) -> bool {
        self.elapsed() < self.scenario.faults.until && self.fault_rng.f64() < chance(&self.scenario.faults)
    }

    /// Whether a random fault makes a request fail.
    fn fails(&mut self, chance: fn(&Faults) -> f64) -> bool {
        let fails = self.strikes(chance);
        if fails {
            self.hinder(RETRY_TIME);
        }
        fails
    }

    fn transit(&mut self) -> Duration {
        if !self.strikes(|faults| faults.delay) {
            return LATENCY;
        }
        let delay = Duration::from_millis(self.fault_rng.u64(100..20_000));
        self.hinder(delay);
        delay
    }

    pub fn start_controller(&mut self) {
        let most_skew = self.scenario.faults.clock_skew.as_millis() as i64;
        let (id, skew) = (self.fault_rng.u64(..), self.fault_rng.i64(-most_skew..=most_skew));
        let settings =
            ProviderSettings {
                region: self.scenario.region.region.clone(),
                cluster_name: CLUSTER.into(),
                queue: Some(CLUSTER.into()),
                follows_zonal_shift: self.scenario.timeline.iter().any(
                    |(_, action)| matches!(action, Action::Cloud(cloud_faults) if !cloud_faults.shifted.is_empty()),
                ),
                ..ProviderSettings::default()
            };
        let provider = Arc::new(Provider::new(self.aws.clone(), settings));
        block_on(provider.set_control_plane(self.kubernetes_version().into(), None));
        let engine = Engine::new(self.scenario.settings.clone(), Time(self.store.now.0 + skew), id);
        self.controllers.insert(
            id,
            Controller { engine, provider, skew, wake: None, frozen_until: Time(0), watches: BTreeMap::new() },
        );
        self.scenario.settings.features.kinds().for_each(|kind| self.relist(id, kind));
    }

    /// One for which the classes' images are published.
    fn kubernetes_version(&self) -> &'static str {
        let mut aliases = self.scenario.manifests.classes.iter().filter_map(|class| class.spec.alias());
        if aliases.any(|(family, _)| family == Family::AL2) { "1.32" } else { "1.35" }
    }

    pub fn crash(&mut self, down_for: Duration) {
        if !std::mem::take(&mut self.controllers).is_empty() {
            self.hinder(down_for);
            self.after(down_for, Event::Start);
        }
    }

    /// Starts a controller, and stops the others only after a while.
    pub fn overlap(&mut self, lasts: Duration) {
        let old: Vec<u64> = self.controllers.keys().copied().collect();
        self.hinder(lasts);
        self.start_controller();
        let all: Vec<u64> = self.controllers.keys().copied().collect();
        self.check(|checker, world| checker.ledger.rivalries.push((all, world.store.now + lasts)));
        for id in old {
            self.after(lasts, Event::Stop(id));
        }
    }

    pub fn silence_connections(&mut self) {
        self.hinder(SILENCE + RECONNECTION);
        let noticed = self.store.now + SILENCE;
        for id in self.controllers.keys().copied().collect::<Vec<_>>() {
            for kind in self.scenario.settings.features.kinds() {
                self.at(noticed, Event::Deliver(id, Input::Unwatched(kind, true)));
                self.hold_watch(id, kind, noticed + RECONNECTION);
            }
            self.at(noticed + RECONNECTION, Event::Reconnect(id));
        }
    }

    /// Each watch is sound again once it has delivered all that it missed.
    pub fn reconnect(&mut self, id: u64) {
        for kind in self.scenario.settings.features.kinds() {
            self.send_on_watch(id, kind, Input::Unwatched(kind, false));
        }
    }

    fn hold_watch(&mut self, id: u64, kind: Kind, until: Time) {
        if let Some(controller) = self.controllers.get_mut(&id) {
            let last = controller.watches.entry(kind).or_default();
            *last = until.max(*last);
        }
    }

    fn send_on_watch(&mut self, id: u64, kind: Kind, input: Input) {
        let mut delay = LATENCY;
        if self.strikes(|faults| faults.stall_watch) {
            delay = Duration::from_millis(self.fault_rng.u64(500..LONGEST_STALL.as_millis() as u64));
            self.hinder(delay);
        }
        let Some(controller) = self.controllers.get_mut(&id) else { return };
        let last = controller.watches.entry(kind).or_default();
        *last = (*last).max(self.store.now + delay).max(self.revoked_until);
        let arrival = *last;
        self.at(arrival, Event::Deliver(id, input));
    }

    fn relist(&mut self, id: u64, kind: Kind) {
        let objects = self.store.all(kind).map(|(key, object)| (key.clone(), object.clone())).collect();
        if self.scenario.sabotage == Some(Sabotage::WriteOverlay) && kind == Kind::NodeClaim {
            // The list is old when it arrives, yet claims to have begun just then; the watch takes a while to correct it.
            self.stall_watch(id, kind);
            self.send_on_watch(id, kind, Input::Listing(kind));
            self.send_on_watch(id, kind, Input::Listed(kind, objects));
            return self.stall_watch(id, kind);
        }
        self.after(Duration::ZERO, Event::Deliver(id, Input::Listing(kind)));
        self.send_on_watch(id, kind, Input::Listed(kind, objects));
    }

    fn stall_watch(&mut self, id: u64, kind: Kind) {
        if let Some(controller) = self.controllers.get_mut(&id) {
            let last = controller.watches.entry(kind).or_default();
            *last = (*last).max(self.store.now) + Duration::from_secs(10);
        }
    }

    pub fn notify_controllers(&mut self, change: &Change) {
        let is_watched = self.scenario.settings.features.kinds().any(|kind| kind == change.kind);
        for id in self.controllers.keys().copied().filter(|_| is_watched).collect::<Vec<_>>() {
            let (kind, key) = (change.kind, change.key.clone());
            let input = change
                .new
                .clone()
                .map_or(Input::Removed(kind, key.clone(), change.version), |object| Input::Changed(kind, key, object));
            self.send_on_watch(id, kind, input);
        }
    }

    /// A watch has one list under way at most.
    pub fn maybe_restart_watch(&mut self, kind: Kind) {
        for id in self.controllers.keys().copied().collect::<Vec<_>>() {
            if self.controllers[&id].watches.contains_key(&kind)
                && !self.listing.contains(&(id, kind))
                && self.controllers[&id].engine.is_synced()
                && self.strikes(|faults| faults.restart_watch)
            {
                self.listing.insert((id, kind));
                self.relist(id, kind);
            }
        }
    }

    pub fn deliver(&mut self, id: u64, mut input: Input) {
        if let Some(sabotage) = self.scenario.sabotage {
            sabotage.distort(&mut input);
        }
        let Some(controller) = self.controllers.get_mut(&id) else { return };
        if let Input::Listed(kind, _) = &input {
            self.listing.remove(&(id, *kind));
        }
        // A frozen process reads what has piled up before it acts.
        controller.engine.handle(Time(self.store.now.0 + controller.skew), input);
        self.wake_at(id, self.store.now);
    }

    fn wake_at(&mut self, id: u64, when: Time) {
        let Some(controller) = self.controllers.get_mut(&id) else { return };
        let when = when.max(controller.frozen_until).max(self.store.now);
        if controller.wake.is_none_or(|planned| when < planned) {
            controller.wake = Some(when);
            self.at(when, Event::Wake(id));
        }
    }

    pub fn wake(&mut self, id: u64) {
        let now = self.store.now;
        let Some(controller) = self.controllers.get_mut(&id).filter(|controller| controller.wake == Some(now)) else {
            return;
        };
        controller.wake = None;
        if now < controller.frozen_until {
            return self.wake_at(id, now);
        }
        let (skew, provider) = (controller.skew, controller.provider.clone());
        let (effects, next) = controller.engine.poll(Time(now.0 + skew));
        if let Some(trace) = &mut self.outcome.trace {
            trace.record_effects(now, &effects);
        }
        next.into_iter().for_each(|when| self.wake_at(id, Time(when.0.saturating_sub(skew))));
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

    pub fn serve(&mut self, id: u64, request_id: RequestId, request: Request) {
        if matches!(request, Request::Cloud(_, CloudCall::Receive)) && self.aws.account().queue.is_empty() {
            return self.long_polls.push(Event::Serve(id, request_id, Box::new(request)));
        }
        if matches!(request, Request::Kube(KubeCall::Evict { .. })) && self.store.now < self.slow_evictions_until {
            let reply = KubeReply::Rejected { code: 500, message: "failed calling webhook: deadline exceeded".into() };
            return self.after(WEBHOOK_TIMEOUT, Event::Deliver(id, Input::Replied(request_id, Reply::Kube(reply))));
        }
        if matches!(request, Request::Kube(KubeCall::Create { .. }))
            && let Some(delay) = self.next_creation_delay.take()
        {
            self.hinder(delay);
            return self.after(delay, Event::Serve(id, request_id, Box::new(request)));
        }
        let is_repeated = self.strikes(|faults| faults.repeat);
        let reply = match request {
            Request::Kube(_) if self.store.now < self.revoked_until => {
                Reply::Kube(KubeReply::Rejected { code: 401, message: "Unauthorized".into() })
            }
            Request::Kube(_) if self.fails(|faults| faults.throttle) => {
                Reply::Kube(KubeReply::Rejected { code: 429, message: "too many requests".into() })
            }
            Request::Kube(_) if self.fails(|faults| faults.lose_request) => {
                Reply::Kube(KubeReply::Unknown("timed out".into()))
            }
            Request::Kube(call) => {
                is_repeated.then(|| self.answer(call.clone()));
                let reply = self.answer(call);
                Reply::Kube(if self.fails(|faults| faults.lose_reply) {
                    KubeReply::Unknown("connection reset".into())
                } else {
                    reply
                })
            }
            Request::Cloud(provider, call) => {
                self.prepare_cloud();
                let result = block_on(provider.execute(call, self.store.now));
                if let Some(trace) = &mut self.outcome.trace {
                    for request in self.aws.take_requests() {
                        trace.record(self.store.now, &request);
                    }
                }
                self.follow_instances();
                Reply::Cloud(result)
            }
        };
        let transit = self.transit() + if matches!(reply, Reply::Cloud(_)) { 20 * LATENCY } else { Duration::ZERO };
        self.after(transit, Event::Deliver(id, Input::Replied(request_id, reply)));
    }

    pub fn trace_gauges(&mut self) {
        let Some(trace) = &mut self.outcome.trace else { return };
        for controller in self.controllers.values() {
            trace.record_gauges(self.store.now, &controller.engine);
        }
    }

    /// Sets the account's clock, and its chances of failing the next call.
    fn prepare_cloud(&mut self) {
        let Faults { until, throttle, lose_reply, .. } = self.scenario.faults;
        let is_faulty = self.elapsed() < until;
        if is_faulty && throttle + lose_reply > 0.0 {
            self.hinder(Duration::ZERO);
        }
        let mut account = self.aws.account();
        account.now = Some(self.store.now);
        account.flakiness = is_faulty.then(|| (self.fault_rng.fork(), throttle, lose_reply));
    }
}
