//! The real decoder, engine and AWS provider between that cluster and the simulator's EC2. Time is virtual, but passes
//! while the engine or the solver works.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use joiner_api::aws::AWS;
use joiner_api::{Ec2NodeClass, Time};
use joiner_ec2::{Provider, ProviderSettings};
use joiner_engine::cloud::Cloud;
use joiner_engine::{Effect, Engine, Input, KubeCall, KubeReply, Reply, RequestId, Settings, SolverJob};
use joiner_model::{Decoder, Features, Key, Kind, KnownObjects, Object};
use joiner_sim::{FakeAws, NodeFaults, node_manifest};
use joiner_testkit::{REGION, With, general_pool, test};
use serde_json::{Value, json};

use crate::world::World;

pub const BOOT: Duration = Duration::from_secs(36);
const LATENCY: Duration = Duration::from_millis(20);

enum Event {
    Deliver(Input),
    Join(Key, Value),
    Schedule,
}

pub struct Rig {
    pub world: World,
    decoder: Decoder,
    engine: Engine,
    aws: Arc<FakeAws>,
    provider: Provider,
    events: BTreeMap<(Time, u64), Event>,
    sequence: u64,
    is_schedule_due: bool,
    /// While set, jobs are left in `held` for the caller to run.
    pub holds_jobs: bool,
    pub held: Vec<(RequestId, SolverJob)>,
    /// The time that the decoder, the engine and the solver have taken.
    pub busy: Duration,
    pub longest_turn: Duration,
    pub claims_created: usize,
    pub evictions: usize,
}

pub fn settings() -> Settings {
    Settings { observes_cluster_state: true, steering: false, features: Features::ALL, ..Settings::new(&AWS) }
}

impl Rig {
    /// With pools of nodes of 16 CPUs that are not consolidated, and nothing else.
    pub fn new(pools: usize) -> Self {
        let aws = Arc::new(FakeAws::new(REGION.clone(), "i-", 0));
        let mut world = World::default();
        world.now = Time(1_767_571_200_000);
        world.pools = pools;
        let provider = Provider::new(
            aws.clone(),
            ProviderSettings { region: REGION.region.clone(), cluster_name: "large".into(), ..Default::default() },
        );
        futures::executor::block_on(provider.set_control_plane("1.35".into(), None));
        world.write(
            Kind::NodeClass(&AWS),
            &"default".into(),
            &json!({"metadata": {"name": "default"}, "spec": Ec2NodeClass::plain("default").spec}),
        );
        for name in (0..pools).map(|index| format!("pool-{index}")) {
            let pool =
                general_pool(&[test("karpenter.k8s.aws/instance-cpu", "In", &["16"])]).with("/metadata/name", &*name);
            let pool = pool.with("/spec/disruption/consolidateAfter", "Never").pod("expireAfter", "720h");
            world.write(Kind::NodePool, &name.as_str().into(), &pool);
        }
        let mut rig = Self {
            engine: Engine::new(settings(), world.now, 1),
            world,
            decoder: Decoder::default(),
            aws,
            provider,
            events: BTreeMap::new(),
            sequence: 0,
            is_schedule_due: false,
            holds_jobs: false,
            held: Vec::new(),
            busy: Duration::ZERO,
            longest_turn: Duration::ZERO,
            claims_created: 0,
            evictions: 0,
        };
        rig.restart();
        rig
    }

    /// Leaves an engine that knows nothing.
    pub fn stop(&mut self) {
        self.engine = Engine::new(settings(), self.world.now, self.sequence);
        self.decoder = Decoder::default();
        self.events.retain(|_, event| !matches!(event, Event::Deliver(_)));
        self.world.changes.clear();
    }

    pub fn restart(&mut self) {
        self.stop();
        self.relist();
    }

    pub fn relist(&mut self) {
        for kind in Features::ALL.kinds(&AWS) {
            self.handle(Input::Listing(kind));
            let known = self.timed(|rig| rig.engine.known_objects(kind));
            let objects = self.list(kind, None, &known);
            drop(known);
            self.handle(Input::Listed(kind, objects));
        }
    }

    pub fn edit_pools(&mut self, patch: &Value) {
        for key in self.world.keys(Kind::NodePool, None).iter() {
            self.world.write(Kind::NodePool, key, patch);
        }
    }

    fn timed<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let began = Instant::now();
        let result = work(self);
        let took = began.elapsed();
        let before = self.busy.as_millis();
        self.busy += took;
        self.longest_turn = self.longest_turn.max(took);
        self.world.now.0 += (self.busy.as_millis() - before) as i64;
        result
    }

    pub fn handle(&mut self, input: Input) {
        self.timed(|rig| rig.engine.handle(rig.world.now, input));
    }

    fn decode(&mut self, kind: Kind, text: &str) -> (Key, Object) {
        self.timed(|rig| rig.decoder.decode(kind, &mut serde_json::Deserializer::from_str(text)).expect("it is valid"))
    }

    fn list(&mut self, kind: Kind, node: Option<&Key>, known: &KnownObjects) -> Vec<(Key, Object)> {
        let keys = self.world.keys(kind, node);
        let mut objects = Vec::new();
        for key in &keys {
            let Some(text) = self.world.text(kind, key) else { continue };
            let listed = self.decode(kind, &text);
            objects.push(self.timed(|_| known.reuse(listed)));
        }
        objects
    }

    fn after(&mut self, delay: Duration, event: Event) {
        self.sequence += 1;
        self.events.insert((self.world.now + delay, self.sequence), event);
    }

    /// As many changes as the controller takes in between two turns.
    fn publish(&mut self) {
        for (kind, key, removal) in self.world.changes.drain(..self.world.changes.len().min(1024)).collect::<Vec<_>>() {
            let change = match (removal, self.world.text(kind, &key)) {
                (Some(version), _) => Err(version),
                (None, Some(text)) => Ok(self.decode(kind, &text).1),
                (None, None) => continue,
            };
            if kind == Kind::Node {
                self.world.see_node(&key, if let Ok(Object::Node(node)) = &change { Some(node) } else { None });
                if !self.world.pending.is_empty() && !std::mem::replace(&mut self.is_schedule_due, true) {
                    self.after(Duration::from_secs(1), Event::Schedule);
                }
            }
            self.handle(change.map_or_else(
                |version| Input::Removed(kind, key.clone(), version),
                |object| Input::Changed(kind, key.clone(), object),
            ));
        }
    }

    /// Until `is_done`, or for so long. Returns whether it is done.
    pub fn run(&mut self, span: Duration, mut is_done: impl FnMut(&Self) -> bool) -> bool {
        let end = self.world.now + span;
        loop {
            self.publish();
            let (effects, wake) = self.timed(|rig| rig.engine.poll(rig.world.now));
            for effect in effects {
                self.carry_out(effect);
            }
            if is_done(self) || self.world.now >= end {
                return self.world.now < end;
            }
            let next = self.events.keys().next().map(|(when, _)| *when).into_iter().chain(wake).fold(end, Ord::min);
            self.world.now = self.world.now.max(if self.world.changes.is_empty() { next } else { self.world.now });
            let now = self.world.now;
            while let Some(entry) = self.events.first_entry().filter(|entry| entry.key().0 <= now) {
                match entry.remove() {
                    Event::Deliver(input) => self.handle(input),
                    Event::Join(key, node) => drop(self.world.write(Kind::Node, &key, &node)),
                    Event::Schedule => {
                        self.is_schedule_due = false;
                        self.world.schedule();
                    }
                }
            }
        }
    }

    fn carry_out(&mut self, effect: Effect) {
        let (delay, request_id, reply) = match effect {
            Effect::Kube(request_id, call) => (LATENCY, request_id, Reply::Kube(self.answer(call))),
            Effect::Cloud(request_id, call) => {
                self.aws.advance_to(self.world.now);
                let result = futures::executor::block_on(self.provider.execute(call, self.world.now));
                for (instance, user_data) in self.aws.take_launched() {
                    let node =
                        node_manifest(&REGION, &instance, &user_data, None, &NodeFaults::default()).expect("it boots");
                    self.after(BOOT, Event::Join(node["metadata"]["name"].as_str().unwrap_or_default().into(), node));
                }
                (10 * LATENCY, request_id, Reply::Cloud(result))
            }
            Effect::Solve(request_id, job) if self.holds_jobs => return self.held.push((request_id, job)),
            Effect::Solve(request_id, job) => {
                let began = Instant::now();
                let outcome = job.run();
                self.busy += began.elapsed();
                (began.elapsed(), request_id, Reply::Solved(outcome))
            }
            Effect::Report(_) | Effect::Record(_) => return,
        };
        self.after(delay, Event::Deliver(Input::Replied(request_id, reply)));
    }

    fn answer(&mut self, call: KubeCall) -> KubeReply {
        let rejected = |code: u16| KubeReply::Rejected { code, message: String::new() };
        let (kind, key, patch) = match call {
            KubeCall::List { kind, node } => {
                return KubeReply::Done(self.list(kind, node.as_ref(), &KnownObjects::None));
            }
            KubeCall::Evict { key, .. } => {
                let Some(service) = self.world.remove_pod(&key) else { return rejected(404) };
                self.evictions += 1;
                self.world.add_pod(service);
                return KubeReply::Done(Vec::new());
            }
            KubeCall::Get { kind, key } => {
                return self
                    .world
                    .text(kind, &key)
                    .map_or(rejected(404), |text| KubeReply::Done(vec![self.decode(kind, &text)]));
            }
            KubeCall::CreateClaim(claim) => {
                self.claims_created += 1;
                (Kind::NodeClaim, claim.key(), claim.body())
            }
            KubeCall::Patch { kind, key, body, .. } => match self.world.document(kind, &key) {
                Some(old) if old["metadata"]["resourceVersion"] == body["metadata"]["resourceVersion"] => {
                    (kind, key, body)
                }
                old => return rejected(if old.is_some() { 409 } else { 404 }),
            },
            KubeCall::Delete { kind, key, .. } if self.world.text(kind, &key).is_some() => {
                (kind, key, json!({"metadata": {"deletionTimestamp": self.world.now}}))
            }
            _ => return rejected(404),
        };
        let text = self.world.write(kind, &key, &patch);
        KubeReply::Done(vec![self.decode(kind, &text)])
    }
}
