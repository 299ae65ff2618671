//! Controller processes, and the unreliable network between them and the world.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::executor::block_on;
use joiner_api::Time;
use joiner_api::nodeclass::Family;
use joiner_ec2::{Provider, ProviderSettings};
use joiner_engine::cloud::CloudCall;
use joiner_engine::{Effect, Engine, Input, KubeCall, KubeReply, Level, Reply, Ticket};
use joiner_model::{Key, Kind, Object, Pod, PodTemplate};

use crate::store::Change;
use crate::world::{Event, World};
use crate::{Action, Faults, Sabotage};

pub const CLUSTER: &str = "simulated";
pub const LONGEST_STALL: Duration = Duration::from_secs(25);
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
        self.elapsed() < self.scenario.faults.until && self.fault_dice.f64() < chance(&self.scenario.faults)
    }

    fn transit(&mut self) -> Duration {
        if self.strikes(|faults| faults.delay) {
            Duration::from_millis(self.fault_dice.u64(100..20_000))
        } else {
            LATENCY
        }
    }

    pub fn start_controller(&mut self) {
        let most_skew = self.scenario.faults.clock_skew.as_millis() as i64;
        let (id, skew) = (self.fault_dice.u64(..), self.fault_dice.i64(-most_skew..=most_skew));
        let settings = ProviderSettings {
            region: self.scenario.region.region.clone(),
            cluster_name: CLUSTER.into(),
            queue: Some(CLUSTER.into()),
            follows_zonal_shift: self
                .scenario
                .timeline
                .iter()
                .any(|(_, action)| matches!(action, Action::Cloud(troubles) if !troubles.shifted.is_empty())),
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
            self.after(down_for, Event::Start);
        }
    }

    fn send_on_watch(&mut self, id: u64, kind: Kind, input: Input) {
        let delay = if self.strikes(|faults| faults.stall_watch) {
            Duration::from_millis(self.fault_dice.u64(500..LONGEST_STALL.as_millis() as u64))
        } else {
            LATENCY
        };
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

    pub fn deliver(&mut self, id: u64, input: Input) {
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
        next.into_iter().for_each(|when| self.wake_at(id, Time(when.0.saturating_sub(skew))));
        for effect in effects {
            let (ticket, request) = match effect {
                Effect::Kube(ticket, call) => (ticket, Request::Kube(call)),
                Effect::Cloud(ticket, call) => (ticket, Request::Cloud(provider.clone(), call)),
                Effect::Compute(ticket, job) => {
                    let transit = self.transit() / 4;
                    self.after(transit, Event::Deliver(id, Input::Replied(ticket, Reply::Computed(job.run()))));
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
                let down_for = Duration::from_secs(self.fault_dice.u64(15..60));
                return self.crash(down_for);
            }
            // A request that has left is carried out even if its sender dies.
            let transit = self.transit().min(Duration::from_secs(12));
            self.after(transit, Event::Serve(id, ticket, Box::new(request)));
        }
    }

    pub fn serve(&mut self, id: u64, ticket: Ticket, request: Request) {
        if matches!(request, Request::Cloud(_, CloudCall::Receive)) && self.aws.account().queue.is_empty() {
            return self.long_polls.push(Event::Serve(id, ticket, Box::new(request)));
        }
        let is_repeated = self.strikes(|faults| faults.repeat);
        let reply = match request {
            Request::Kube(_) if self.store.now < self.revoked_until => {
                Reply::Kube(KubeReply::Rejected { code: 401, message: "Unauthorized".into() })
            }
            Request::Kube(_) if self.strikes(|faults| faults.throttle) => {
                Reply::Kube(KubeReply::Rejected { code: 429, message: "too many requests".into() })
            }
            Request::Kube(_) if self.strikes(|faults| faults.lose_request) => {
                Reply::Kube(KubeReply::Unknown("timed out".into()))
            }
            Request::Kube(call) => {
                is_repeated.then(|| self.answer(call.clone()));
                let reply = self.answer(call);
                Reply::Kube(if self.strikes(|faults| faults.lose_reply) {
                    KubeReply::Unknown("connection reset".into())
                } else {
                    reply
                })
            }
            Request::Cloud(provider, call) => {
                let (faults, is_faulty) = (&self.scenario.faults, self.elapsed() < self.scenario.faults.until);
                let mut account = self.aws.account();
                (account.now, account.flakiness) = (
                    Some(self.store.now),
                    is_faulty.then(|| (self.fault_dice.fork(), faults.throttle, faults.lose_reply)),
                );
                drop(account);
                let result = block_on(provider.execute(call, self.store.now));
                self.follow_instances();
                Reply::Cloud(result)
            }
        };
        let transit = self.transit() + if matches!(reply, Reply::Cloud(_)) { 20 * LATENCY } else { Duration::ZERO };
        self.after(transit, Event::Deliver(id, Input::Replied(ticket, reply)));
    }

    fn answer(&mut self, call: KubeCall) -> KubeReply {
        let rejected = |code: u16| KubeReply::Rejected { code, message: format!("status {code}") };
        let done = |key: Key, object: Option<Object>| {
            object.map_or(rejected(422), |object| KubeReply::Done(vec![(key, object)]))
        };
        let (kind, key) = match &call {
            KubeCall::MaySteer => {
                return if self.scenario.may_steer { KubeReply::Done(Vec::new()) } else { rejected(403) };
            }
            KubeCall::List { kind, node } => {
                let is_listed = |object: &Object| {
                    node.as_ref().is_none_or(
                        |node| matches!(object, Object::Pod(pod) if pod.node.as_deref() == Some(node.name())),
                    )
                };
                return KubeReply::Done(
                    self.store
                        .all(*kind)
                        .filter(|(_, object)| is_listed(object))
                        .map(|(key, object)| (key.clone(), object.clone()))
                        .collect(),
                );
            }
            KubeCall::ReadTemplate { key, .. } => {
                let found = self.replicas.iter().map(|each| &each.workload).find(|each| each.template.key == *key);
                let template = found.map(|found| PodTemplate::of_admitted(found.template.clone(), found.replicas));
                return template.map_or(rejected(404), |own| done(key.clone(), Some(Object::Template(own.into()))));
            }
            KubeCall::Remove(_) => return rejected(404),
            KubeCall::Read(path) => return self.read_owner(path).map_or(rejected(404), KubeReply::Document),
            KubeCall::Evict { key, .. } => (Kind::Pod, key.clone()),
            KubeCall::Get { kind, key }
            | KubeCall::Create { kind, key, .. }
            | KubeCall::Patch { kind, key, .. }
            | KubeCall::Delete { kind, key, .. } => (*kind, key.clone()),
        };
        let Some(current) = self.store.get(kind, &key).cloned() else {
            return if let KubeCall::Create { body, .. } = call {
                done(key.clone(), self.store.create(kind, &key, body))
            } else {
                rejected(404)
            };
        };
        let own_uid =
            if let Object::Pod(pod) = &current { &*pod.uid } else { current.metadata().map_or("", |meta| &meta.uid) };
        let checks_versions = self.scenario.sabotage != Some(Sabotage::VersionPrecondition);
        match (call, &current) {
            (KubeCall::Get { .. }, _) => done(key, Some(current)),
            (KubeCall::Delete { uid, .. } | KubeCall::Evict { uid, .. }, _) if uid != own_uid => rejected(409),
            (KubeCall::Patch { body, .. }, _)
                if checks_versions
                    && body["metadata"]["resourceVersion"].as_str().and_then(|text| text.parse().ok())
                        != current.version() =>
            {
                rejected(409)
            }
            (KubeCall::Evict { .. }, Object::Pod(pod)) => self.evict(pod),
            (KubeCall::Patch { .. }, Object::Pod(_)) if !self.scenario.may_steer => rejected(403),
            (KubeCall::Patch { body, status: false, .. }, Object::Pod(pod)) => {
                done(key, Some(Object::Pod(self.store.put_pod(crate::surge::patched(pod, &body)))))
            }
            (KubeCall::Patch { body, .. }, Object::Pod(pod)) => {
                let nominated = body["status"]["nominatedNodeName"].as_str().map(Into::into);
                done(key, Some(Object::Pod(self.store.put_pod(Pod { nominated, ..Pod::clone(pod) }))))
            }
            (KubeCall::Patch { body, .. }, _) => done(key.clone(), self.store.edit(kind, &key, &body)),
            (KubeCall::Delete { grace_seconds, .. }, Object::Pod(pod)) => {
                self.check_pod_deletion(pod);
                self.stop_pod(pod, grace_seconds);
                KubeReply::Done(Vec::new())
            }
            (KubeCall::Delete { .. }, _) => {
                self.check_deletion(&current);
                done(key.clone(), self.store.delete(kind, &key))
            }
            _ => rejected(409),
        }
    }
}
