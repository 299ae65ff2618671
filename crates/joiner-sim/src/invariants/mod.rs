//! What must hold whatever goes wrong.
//!
//! The checker sees the world, and the requests that leave each controller. It never sees the engine's reports or
//! memory. `ledger` and `config` hold what it remembers; each other module judges one group of invariants, at the
//! moment of a request, a launch or a termination, or in an audit every few seconds.
//!
//! A controller cannot act on what it has not seen. So a request is judged by the world as it was at any time since its
//! *horizon*, which is four seconds back unless a fault has held the controller up.

mod budgets;
mod config;
mod disruption;
mod instances;
mod ledger;
mod limits;
mod liveness;
mod provisioning_requests;
mod rest;
mod rollouts;
mod spot_share;
mod violation;

use std::collections::BTreeSet;
use std::time::Duration;

use joiner_api::{NodeClaim, Taint, Time, keys};
use joiner_engine::{KubeCall, names};
use joiner_model::{Key, Kind, Object, Pod};
use serde_json::Value;

use self::budgets::Budgets;
use self::instances::Instances;
use self::ledger::{Ledger, is_marked};
use self::limits::Limits;
use self::liveness::Liveness;
use self::provisioning_requests::Requests;
use self::rollouts::Rollouts;
use self::spot_share::SpotShares;
pub use self::violation::{Invariant, Violation};
use crate::controller::ControllerId;
use crate::store::Change;
use crate::world::World;

pub const AUDIT_PERIOD: Duration = Duration::from_secs(10);
const LONG_DRAIN: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Checker {
    pub ledger: Ledger,
    instances: Instances,
    limits: Limits,
    spot_shares: SpotShares,
    budgets: Budgets,
    liveness: Liveness,
    requests: Requests,
    rollouts: Rollouts,
    /// The provider IDs of the claims that have had a termination deadline.
    deadlines: BTreeSet<String>,
    pub violations: Vec<Violation>,
}

impl World {
    /// Lets the checker look at the world, which it cannot change.
    pub fn check(&mut self, look: impl FnOnce(&mut Checker, &World)) {
        if let Some(mut checker) = self.checker.take() {
            look(&mut checker, self);
            self.checker = Some(checker);
        }
    }

    pub fn violation(&self, invariant: Invariant, detail: String) -> Violation {
        Violation { at: self.elapsed(), invariant, detail }
    }

    pub fn violate(&mut self, invariant: Invariant, detail: String) {
        self.check(|checker, world| checker.violations.push(world.violation(invariant, detail)));
    }
}

fn adds_disruption_taint(patch: &Value) -> bool {
    let taints: Vec<Taint> = serde_json::from_value(patch["spec"]["taints"].clone()).unwrap_or_default();
    taints.contains(&names::disrupted_taint())
}

fn adds_disruption_reason(patch: &Value) -> bool {
    patch["status"]["conditions"].as_array().into_iter().flatten().any(|each| each["type"] == "DisruptionReason")
}

fn says_provisioned(patch: &Value) -> bool {
    let mut conditions = patch["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|each| each["type"] == "Provisioned" && each["status"] == "True")
}

impl Checker {
    /// Called at the start, and after each action of the timeline.
    pub fn see_config(&mut self, world: &World) {
        self.ledger.configs.record(world);
        self.rollouts.note_config(world, &self.ledger);
    }

    /// Called just before every claim vanishes.
    pub fn see_loss_of_claims(&mut self, world: &World) {
        self.instances.note_lost_claims(world);
    }

    pub fn see_change(&mut self, world: &World, change: &Change) {
        self.ledger.note_change(world, change);
        self.budgets.note_change(world, change);
        self.instances.note_change(world, change);
        self.requests.note_change(world, change);
        if let Some(Object::Claim(claim)) = &change.new
            && claim.metadata.annotation(keys::TERMINATION_DEADLINE).is_some()
        {
            self.deadlines.insert(claim.status.provider_id.clone());
        }
    }

    /// Called as a controller sends a request, whether or not it will arrive.
    pub fn see_request(&mut self, world: &World, controller: ControllerId, call: &KubeCall) {
        let claim = |key: &Key| match world.store.get(Kind::NodeClaim, key) {
            Some(Object::Claim(claim)) => Some(claim),
            _ => None,
        };
        match call {
            KubeCall::CreateClaim(claim) => self.ledger.note_claim_request(world, controller, &claim.0),
            KubeCall::Patch { kind: Kind::Node, key, body, .. } if adds_disruption_taint(body) => {
                self.ledger.note_mark(key.name(), world.store.now);
                if let Some(node) =
                    world.store.node(key).filter(|node| !is_marked(node) && !node.metadata.is_deleting())
                {
                    self.budgets.note_mark(world, &self.ledger, controller, &node);
                }
            }
            KubeCall::Patch { kind: Kind::Node, key, body, .. } if body["spec"].get("taints").is_some() => {
                self.budgets.note_unmark(key.name(), controller);
            }
            KubeCall::Patch { kind: Kind::NodeClaim, key, body, .. } if adds_disruption_reason(body) => {
                if let Some(claim) = claim(key) {
                    self.ledger.note_mark(&claim.status.node_name, world.store.now);
                }
            }
            KubeCall::Patch { kind: Kind::ProvisioningRequest, key, body, .. } if says_provisioned(body) => {
                self.violations.extend(provisioning_requests::judge_promise(world, &self.ledger, key));
            }
            KubeCall::Delete { kind: Kind::NodeClaim, key, .. } => {
                if let Some(claim) = claim(key).filter(|claim| !self.budgets.has_departed(claim)) {
                    self.check_disruption(world, controller, claim);
                }
            }
            _ => {}
        }
    }

    fn check_disruption(&mut self, world: &World, controller: ControllerId, claim: &NodeClaim) {
        let ledger = &self.ledger;
        let Some(node) = world.node_of(claim).filter(|node| disruption::goes_by_choice(world, ledger, claim, node))
        else {
            return;
        };
        self.violations.extend(disruption::judge_pause(world, ledger, &node));
        self.violations.extend(disruption::judge_protection(world, claim, &node));
        self.violations.extend(self.budgets.check_deletion(world, ledger, controller, claim));
        let reason = claim.status.conditions.get("DisruptionReason").map(|condition| condition.reason.as_str());
        if reason == Some("Drifted") {
            self.violations.extend(self.rollouts.check_drift(world, ledger, controller, claim, &node));
        }
        if reason.is_some_and(|reason| reason != "Unhealthy") {
            self.violations.extend(provisioning_requests::judge_disruption(world, ledger, &node));
        }
        // A static node is replaced one for one, whatever becomes of its pods.
        if ledger.configs.current().pool(claim.pool()).is_some_and(|pool| pool.spec.replicas.is_some()) {
            return;
        }
        if disruption::may_terminate_first(world, claim) {
            return;
        }
        // A command that has gone over a limit must finish, even if other pods have taken its room since it began.
        let began =
            self.budgets.horizon_of_mark(&node.metadata.name, controller).filter(|_| self.limits.has_overshoot());
        let bound_by = began.into_iter().fold(world.horizon(), Ord::min);
        self.violations.extend(disruption::judge_places(world, ledger, &node, bound_by));
    }

    /// The instances of one request, in order.
    pub fn see_launches(&mut self, world: &World, ids: &[String]) {
        let mut last_claim = None;
        for (ordinal, id) in ids.iter().enumerate() {
            match self.instances.serve(world, id, ordinal) {
                Ok(claim) => {
                    self.ledger.note_launch(world, id, &claim);
                    last_claim = Some(claim);
                }
                Err(violation) => self.violations.push(violation),
            }
        }
        let Some(request) = last_claim.and_then(|claim| self.ledger.claim_requests.get(&claim.metadata.name)) else {
            return;
        };
        self.limits.check_launch(world, &self.ledger, request);
        if ids.iter().any(|id| self.ledger.launches.get(id).is_some_and(|launch| launch.is_spot)) {
            self.violations.extend(spot_share::judge_launch(world, &self.ledger, request));
        }
    }

    pub fn see_termination(&mut self, world: &World, id: &str) {
        self.violations.extend(instances::judge_termination(world, id));
    }

    pub fn see_eviction(&mut self, world: &World, pod: &Pod) {
        let node = pod.node.as_deref().and_then(|name| world.store.node(&name.into()));
        let drain_began = node.and_then(|node| node.metadata.deletion_timestamp).unwrap_or(world.store.now);
        // The last pod on a bad image holds up the next eviction until its successor has a node and runs.
        let successor_time = world.scenario.longest_boot() + Duration::from_secs(60);
        let follows_sibling =
            |(at, other): &(Time, Pod)| other.workload() == pod.workload() && world.store.now < *at + successor_time;
        let has_waited_long = world.store.now > drain_began + LONG_DRAIN;
        if has_waited_long && rest::has_sibling_on_bad_image(world, pod) {
            self.ledger.evictions_beside_bad_image.push((world.store.now, pod.clone()));
            self.ledger.late_evictions.push(world.store.now);
        } else if has_waited_long && self.ledger.evictions_beside_bad_image.iter().any(follows_sibling) {
            self.ledger.late_evictions.push(world.store.now);
        } else if !pod.belongs_to_node() {
            // A node with only DaemonSets' pods counts by its launch, which a lasting fault may excuse.
            self.ledger.last_eviction = world.store.now;
        }
        self.violations.extend(disruption::judge_eviction(world, pod));
    }

    pub fn see_pod_deletion(&mut self, world: &World, pod: &Pod) {
        let node = pod.node.as_deref().and_then(|name| world.store.node(&name.into()));
        let had_deadline = node.is_some_and(|node| self.deadlines.contains(&node.provider_id));
        self.violations.extend(disruption::judge_pod_deletion(world, pod, had_deadline));
    }

    pub fn audit(&mut self, world: &World) {
        self.ledger.note_reservations(world);
        self.violations.extend(self.limits.take_unexplained(&self.ledger, world.store.now));
        self.violations.extend(self.limits.audit(world, &self.ledger));
        self.violations.extend(self.spot_shares.audit(world, &self.ledger));
        self.violations.extend(self.liveness.audit(world, &self.ledger));
        self.violations.extend(self.requests.audit(world));
    }

    pub fn last_late_eviction(&self) -> Option<Time> {
        self.ledger.late_evictions.last().copied()
    }

    pub fn see_end(&mut self, world: &World) {
        self.violations.extend(self.limits.take_unexplained(&self.ledger, Time::NEVER));
        if let Some(rest) = world.scenario.rests_for {
            self.violations.extend(rest::judge(world, &self.ledger, rest));
        }
    }
}
