//! What must hold whatever goes wrong. Each is checked against the world itself, never against the engine's view.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_api::{NodeClaim, Time, keys};
use joiner_ec2::api::InstanceFacts;
use joiner_engine::names;
use joiner_model::{Host, Key, Object, Phase, Pod, Resources, tolerates};
use serde_json::Value;

use crate::controller::CLUSTER;
use crate::store::Store;
use crate::world::World;

#[derive(Default)]
pub struct Ledger {
    /// Claims that an instance has been launched for.
    served: BTreeSet<String>,
    /// Claims that were deleted by choice.
    disrupted: BTreeSet<String>,
    strangers: BTreeSet<String>,
    /// Instances that AWS has doomed. No budget or protection holds for them.
    pub interrupted: BTreeSet<String>,
    pub cordoned_by_user: BTreeSet<Key>,
    last_activity: Time,
    /// Budgets and limits are kept by one process. Two that do not know of each other can each use them up.
    pub had_two_leaders: bool,
}

fn stamp(claim: &NodeClaim) -> Option<(String, u64)> {
    let stamp: Value = serde_json::from_str(claim.metadata.annotation(names::LAUNCH)?).ok()?;
    Some((stamp["token"].as_str()?.into(), stamp["ordinal"].as_u64()?))
}

impl World {
    pub fn violate(&mut self, what: String) {
        self.outcome.figures.violations.push(format!("at {} s: {what}", self.elapsed().as_secs()));
    }

    /// Instances of another cluster, and of this one but of a node group.
    pub fn add_strangers(&mut self) {
        let other_cluster = [("eks:eks-cluster-name", "other"), (keys::POOL, "default"), (keys::CLASS, "default")];
        for tags in [&other_cluster[..], &[("eks:eks-cluster-name", CLUSTER)]] {
            let facts = InstanceFacts {
                tags: tags.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect(),
                ..InstanceFacts::default()
            };
            self.ledger.strangers.insert(self.aws.account().add_instance(facts, String::new(), 0.0, String::new()));
        }
    }

    /// The instances of one request, in order.
    pub fn check_launches(&mut self, ids: &[String]) {
        for (ordinal, id) in ids.iter().enumerate() {
            let place = Some((self.aws.account().instances[id].token.clone(), ordinal as u64));
            self.ledger.last_activity = self.store.now;
            let claim = self.store.claims().find(|claim| stamp(claim) == place).map(|claim| claim.metadata.clone());
            match claim {
                Some(claim) if self.ledger.served.insert(claim.uid.clone()) => {}
                Some(claim) => self.violate(format!("doubled: {id} is a second instance for {}", claim.name)),
                None => self.violate(format!("doubled: {id} was launched for no claim")),
            }
        }
        if !ids.is_empty() {
            self.check_limits();
        }
    }

    /// A replacement may overlap the node that it replaces, so nodes that could be on their way out are left out.
    fn check_limits(&mut self) {
        let mut over = Vec::new();
        for pool in self.store.pools().filter(|pool| !pool.spec.limits.is_empty() && !self.ledger.had_two_leaders) {
            let is_staying = |claim: &&Arc<NodeClaim>| {
                let is_replaceable = claim.status.conditions.is_true("Drifted")
                    || claim.is_initialized()
                        && pool.spec.disruption.consolidation_policy != joiner_api::ConsolidationPolicy::WhenEmpty;
                let is_empty = claim.is_initialized()
                    && self
                        .scheduler
                        .hosts
                        .get(claim.status.node_name.as_str())
                        .is_none_or(|host| host.pods.iter().all(|pod| !pod.is_reschedulable()));
                claim.pool() == pool.metadata.name && !claim.metadata.is_deleting() && !is_replaceable && !is_empty
            };
            let mut tokens: BTreeMap<String, usize> = BTreeMap::new();
            self.store
                .claims()
                .filter(is_staying)
                .filter_map(|claim| stamp(claim))
                .for_each(|(token, _)| *tokens.entry(token).or_default() += 1);
            let cpus = |name: &str| {
                self.scenario.region.types.iter().find(|facts| facts.name == name).map_or(0, |facts| facts.cpus)
            };
            let account = self.aws.account();
            let of_token = |(token, claims): (&String, &usize)| {
                account
                    .live()
                    .filter(|each| each.token == *token)
                    .take(*claims)
                    .map(|each| cpus(&each.facts.instance_type))
                    .collect::<Vec<_>>()
            };
            let sizes: Vec<i64> = tokens.iter().flat_map(of_token).collect();
            for (name, used) in [("cpu", sizes.iter().sum()), ("nodes", sizes.len() as i64)] {
                over.extend(
                    pool.spec
                        .limits
                        .get(name)
                        .filter(|limit| used > limit.units())
                        .map(|limit| format!("limit: {} has {used} {name}, over {limit}", pool.metadata.name)),
                );
            }
        }
        over.into_iter().for_each(|what| self.violate(what));
    }

    /// Whether the faults have stopped, and the last stalled watch has caught up.
    pub fn is_calm(&self) -> bool {
        let faults = &self.scenario.faults;
        let lag = if faults.stall_watch > 0.0 { crate::controller::LONGEST_STALL } else { Default::default() };
        self.elapsed() > faults.until + lag
    }

    pub fn check_termination(&mut self, id: &str) {
        if self.ledger.strangers.contains(id) {
            self.violate(format!("foreign: {id} is not ours, and was terminated"));
        }
        let host = self.node_of_instance.get(id).and_then(|node| self.scheduler.hosts.get(node.name()));
        let is_undrained = |pod: &&Arc<Pod>| {
            pod.is_reschedulable()
                && pod.deleted.is_none()
                && !tolerates(&pod.spec.tolerations, &names::disrupted_taint())
        };
        if let Some(pod) = host.and_then(|host| host.pods.iter().find(is_undrained)) {
            self.violate(format!("undrained: {id} was terminated under {}", pod.key));
        }
    }

    pub fn check_eviction(&mut self, pod: &Pod) {
        self.ledger.last_activity = self.store.now;
        if pod.is_protected(self.store.now) {
            self.violate(format!("protected: {} was evicted", pod.key));
        }
    }

    pub fn check_pod_deletion(&mut self, pod: &Pod) {
        let has_deadline = |claim: &Arc<NodeClaim>| {
            pod.node.as_deref() == Some(&claim.status.node_name)
                && claim.metadata.annotation(keys::TERMINATION_DEADLINE).is_some()
        };
        if !self.store.claims().any(has_deadline) && !self.has_outlived_its_set(pod) {
            self.violate(format!("budget: {} was deleted, past its PodDisruptionBudget, with no deadline", pod.key));
        }
    }

    /// A claim that is deleted under the disruption taint goes by choice.
    pub fn check_deletion(&mut self, object: &Object) {
        let Object::Claim(claim) = object else { return };
        if claim.status.provider_id.rsplit('/').next().is_some_and(|id| self.ledger.interrupted.contains(id)) {
            return;
        }
        let node = self
            .store
            .node(&claim.status.node_name.as_str().into())
            .filter(|node| node.taints.contains(&names::disrupted_taint()) && !node.metadata.is_deleting());
        let Some(host) = node
            .filter(|_| !claim.metadata.is_deleting())
            .and_then(|node| self.scheduler.hosts.get(node.metadata.name.as_str()))
            .cloned()
        else {
            return;
        };
        self.ledger.disrupted.insert(claim.metadata.uid.clone());
        let is_going = |other: &&Arc<NodeClaim>| {
            other.pool() == claim.pool()
                && self.ledger.disrupted.contains(&other.metadata.uid)
                && !other.status.conditions.is_true("Drained")
        };
        let budgets = self
            .store
            .pools()
            .filter(|pool| pool.metadata.name == claim.pool())
            .flat_map(|pool| &pool.spec.disruption.budgets);
        let most = budgets
            .filter(|budget| budget.schedule.is_none() && budget.reasons.is_none())
            .filter_map(|budget| budget.nodes.parse::<usize>().ok())
            .min();
        let is_dead = |claim: &&Arc<NodeClaim>| {
            self.store.node(&claim.status.node_name.as_str().into()).is_none_or(|node| !node.ready)
        };
        let going = self.store.claims().filter(is_going).filter(|claim| !is_dead(claim)).count();
        if most.is_some_and(|most| going > most) && !self.ledger.had_two_leaders {
            self.violate(format!("budget: {going} nodes of {} are being disrupted at once", claim.pool()));
        }
        for pod in host
            .pods
            .iter()
            .filter(|pod| pod.is_active() && !pod.belongs_to_node() && claim.spec.termination_grace_period.is_none())
        {
            if pod.is_protected(self.store.now) {
                self.violate(format!("protected: the node of {} was disrupted", pod.key));
            } else if !self.scheduler.hosts.values().any(|other| could_hold(other, pod, self.store.now))
                && self.store.pools().all(|pool| pool.metadata.name != claim.pool() || pool.spec.replicas.is_none())
                && self.is_calm()
                && !self.ledger.had_two_leaders
            {
                self.violate(format!("no place: {} has nowhere to go", pod.key));
            }
        }
    }

    pub fn check_end(&mut self) {
        let Some(rest) = self.scenario.rests_for else { return };
        let claims: Vec<&Arc<NodeClaim>> = self.store.claims().collect();
        let mut found = self.feature_violations();
        let live: BTreeSet<String> = self
            .aws
            .account()
            .live()
            .map(|each| each.facts.id.clone())
            .filter(|id| !self.ledger.strangers.contains(id))
            .collect();
        let recorded = |claim: &NodeClaim| claim.status.provider_id.rsplit('/').next().unwrap_or_default().to_owned();
        let leaked = live.iter().filter(|id| claims.iter().filter(|claim| recorded(claim) == **id).count() != 1);
        found.extend(leaked.map(|id| format!("leaked: {id} is not recorded by exactly one claim")));
        // A drain may wait for ever for a protected pod, or for one whose siblings a cap keeps pending.
        let may_stay = |pod: &Arc<Pod>| {
            pod.is_protected(self.store.now)
                || self.is_capped() && self.store.pods().any(|other| other.node.is_none() && other.spec == pod.spec)
        };
        let may_wait = |claim: &NodeClaim| {
            let node = self.node_of_instance.get(&recorded(claim)).map_or("", Key::name);
            self.scheduler.hosts.get(node).is_some_and(|host| host.pods.iter().any(may_stay))
        };
        let is_stuck = |claim: &&&Arc<NodeClaim>| {
            let is_at_rest = if claim.metadata.is_deleting() { may_wait(claim) } else { claim.is_initialized() };
            !is_at_rest || !live.contains(&recorded(claim))
        };
        found.extend(claims.iter().filter(is_stuck).map(|claim| format!("stuck: {}", claim.metadata.name)));
        let is_joiners = |key: &str| key.starts_with("karpenter.sh/") || key.starts_with("joiner.dev/");
        let tainted = self
            .store
            .nodes()
            .filter(|node| !node.metadata.is_deleting() && node.taints.iter().any(|taint| is_joiners(&taint.key)));
        found.extend(tainted.map(|node| format!("tainted: {} has {:?}", node.metadata.name, node.taints)));
        for node in self.store.nodes().filter(|node| !node.metadata.is_deleting()) {
            let is_cordoned = node.cordoned && !self.ledger.cordoned_by_user.contains(&(&node.metadata).into());
            if is_cordoned || node.metadata.annotation("joiner.dev/held-until").is_some() {
                found.push(format!("tainted: {} is still held", node.metadata.name));
            }
        }
        let is_left_behind = |pod: &&Arc<Pod>| crate::surge::is_released(pod) && !is_draining(&self.store, pod);
        found.extend(self.store.pods().filter(is_left_behind).map(|pod| format!("surge: {} has no owner", pod.key)));
        let has_free_pool = self.store.pools().any(|pool| pool.spec.limits.is_empty() && pool.spec.replicas.is_none())
            && !self.is_capped();
        let waiting: Vec<&Key> = self
            .store
            .pods()
            .filter(|pod| !pod.is_daemon() && pod.phase != Phase::Running && (has_free_pool || pod.nominated.is_some()))
            .map(|pod| &pod.key)
            .collect();
        found.extend(
            waiting.first().map(|pod| format!("waiting: {pod} and {} more are not running", waiting.len() - 1)),
        );
        found.extend(
            (self.store.now < self.ledger.last_activity + rest)
                .then(|| "restless: nodes are still being launched or drained".into()),
        );
        found.into_iter().for_each(|what| self.violate(what));
    }
}

fn is_draining(store: &Store, pod: &Pod) -> bool {
    pod.node.as_deref().and_then(|node| store.node(&node.into())).is_some_and(|node| node.metadata.is_deleting())
}

/// Pods that were bound in the last moments are left out: no controller could have seen them.
fn could_hold(host: &Host, pod: &Pod, now: Time) -> bool {
    let settled = host.pods.iter().filter(|other| {
        other.deleted.is_none()
            && (other.phase == Phase::Running || other.created + std::time::Duration::from_secs(2) < now)
    });
    let mut used: Resources = settled.map(|other| &other.spec.requests).sum();
    used += &pod.spec.requests;
    pod.spec.repelled_by(&host.taints).is_none()
        && pod.spec.nodes.matches(&host.name, &host.labels)
        && used.fits_in(&host.allocatable)
}
