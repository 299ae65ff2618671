//! The unreliable network between the controllers and the servers. It owns the faults that hit requests, and passes the
//! requests that get through to `api_server`, or to the provider and so to `aws`.

use std::sync::Arc;
use std::time::Duration;

use futures::executor::block_on;
use joiner_api::Time;
use joiner_ec2::Provider;
use joiner_engine::cloud::Cloud;
use joiner_engine::cloud::CloudCall;
use joiner_engine::{Input, KubeCall, KubeReply, Reply, RequestId};

use crate::Faults;
use crate::aws::Flakiness;
use crate::controller::ControllerId;
use crate::events::Event;
use crate::world::World;

pub const LATENCY: Duration = Duration::from_millis(10);
/// A request that has failed once is sent again within this time.
const RETRY_TIME: Duration = Duration::from_secs(5);

pub enum Request {
    Kube(KubeCall),
    Cloud(Arc<Provider>, CloudCall),
}

#[derive(Default)]
pub struct Network {
    /// The reads of the interruption queue that wait for a message.
    long_polls: Vec<Event>,
    /// Until when the API server refuses the controllers' credentials.
    revoked_until: Time,
    /// Until when a webhook on evictions does not answer.
    slow_evictions_until: Time,
    /// For how long the API server waits for that webhook.
    webhook_timeout: Duration,
    /// For how long a webhook holds up the creation of the next NodeClaim.
    next_creation_delay: Option<Duration>,
}

impl Network {
    pub fn revoke_credentials(&mut self, until: Time) {
        self.revoked_until = until;
    }

    pub fn revoked_until(&self) -> Time {
        self.revoked_until
    }

    pub fn slow_evictions(&mut self, until: Time, timeout: Duration) {
        self.slow_evictions_until = until;
        self.webhook_timeout = timeout;
    }

    pub fn delay_next_creation(&mut self, delay: Duration) {
        self.next_creation_delay = Some(delay);
    }

    pub fn take_long_polls(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.long_polls)
    }
}

impl World {
    /// Whether a random fault strikes now.
    pub fn strikes(&mut self, chance: fn(&Faults) -> f64) -> bool {
        self.elapsed() < self.scenario.faults.until && self.fault_rng.f64() < chance(&self.scenario.faults)
    }

    /// Whether a random fault makes a request fail.
    fn fails(&mut self, chance: fn(&Faults) -> f64) -> bool {
        let fails = self.strikes(chance);
        if fails {
            self.record_delay(RETRY_TIME);
        }
        fails
    }

    /// Draws the time that a message takes.
    pub fn transit(&mut self) -> Duration {
        if !self.strikes(|faults| faults.delay) {
            return LATENCY;
        }
        let delay = Duration::from_millis(self.fault_rng.u64(100..20_000));
        self.record_delay(delay);
        delay
    }

    pub fn serve(&mut self, id: ControllerId, request_id: RequestId, request: Request) {
        if matches!(request, Request::Cloud(_, CloudCall::Receive)) && self.aws.account().queue.is_empty() {
            return self.network.long_polls.push(Event::Serve(id, request_id, Box::new(request)));
        }
        if matches!(request, Request::Kube(KubeCall::Evict { .. }))
            && self.store.now < self.network.slow_evictions_until
        {
            let reply = KubeReply::Rejected { code: 500, message: "failed calling webhook: deadline exceeded".into() };
            let replied = Input::Replied(request_id, Reply::Kube(reply));
            return self.after(self.network.webhook_timeout, Event::Deliver(id, replied));
        }
        if matches!(request, Request::Kube(KubeCall::CreateClaim(_)))
            && let Some(delay) = self.network.next_creation_delay.take()
        {
            self.record_delay(delay);
            return self.after(delay, Event::Serve(id, request_id, Box::new(request)));
        }
        let is_repeated = self.strikes(|faults| faults.repeat);
        let reply = match request {
            Request::Kube(_) if self.store.now < self.network.revoked_until => {
                Reply::Kube(KubeReply::Rejected { code: 401, message: "Unauthorized".into() })
            }
            Request::Kube(_) if self.fails(|faults| faults.throttle) => {
                Reply::Kube(KubeReply::Rejected { code: 429, message: "too many requests".into() })
            }
            Request::Kube(_) if self.fails(|faults| faults.lose_request) => {
                Reply::Kube(KubeReply::Unknown("timed out".into()))
            }
            Request::Kube(call) => {
                if is_repeated {
                    self.answer(call.clone());
                }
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

    /// Sets the account's clock, and its chances of failing the next call.
    fn prepare_cloud(&mut self) {
        let Faults { until, throttle, lose_reply, .. } = self.scenario.faults;
        let is_faulty = self.elapsed() < until;
        if is_faulty && throttle + lose_reply > 0.0 {
            self.record_delay(Duration::ZERO);
        }
        let mut account = self.aws.account();
        account.now = Some(self.store.now);
        account.flakiness = is_faulty.then(|| Flakiness { rng: self.fault_rng.fork(), throttle, lose_reply });
    }
}
