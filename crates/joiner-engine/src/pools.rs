//! NodePools: their hash, conditions and usage, and how the solver gets to see them.

use std::collections::VecDeque;
use std::sync::Arc;

use joiner_api::{Meta, NodeClaim, NodePool, Operator, Requirement, Status, Template, keys};
use joiner_model::{Key, Kind, Pool, Resources};

use crate::agenda::{Task, seconds};
use crate::classes::Usable;
use crate::cluster::is_draft;
use crate::disruption::pool_problem;
use crate::exclusions::Exclusions;
use crate::learning::PoolLessons;
use crate::options::PoolOptions;
use crate::startups::Startups;
use crate::{Engine, names};
use joiner_model::limits::SPOT_CPU;

const HEALTH: &str = "NodeRegistrationHealthy";
pub const NO_STATIC_POOLS: &str = "spec.replicas needs the feature gate StaticCapacity";
const APPLIED: &str = "SettingsApplied";
const DISRUPTABLE: &str = "DisruptionSettingsValid";
pub const PREDICTED: &str = "NodesAsPredicted";
const PROCEEDING: &str = "DisruptionProceeding";
/// Below any weight that a pool can have.
const LAST_RESORT_WEIGHT: i32 = -1;
/// Addresses enough for a node with a usual number of pods.
pub const ROOMY_SUBNET: i64 = 64;

#[derive(Default)]
pub struct PoolState {
    pub exclusions: Exclusions,
    pub lessons: PoolLessons,
    pub startups: Startups,
    /// The pool's UID and generation, its class's generation and the retry annotation that the rest applies to.
    basis: (String, i64, i64, String),
    /// Whether each of the last few claims got a working node.
    outcomes: VecDeque<bool>,
    health: Option<Result<(), String>>,
}

impl PoolState {
    /// How the pool's nodes are known to differ from what its objects say. Empty if they do not.
    pub fn predictions(&self) -> String {
        let mut phrases = self.lessons.describe();
        phrases.extend(self.startups.describe());
        phrases.join("; ")
    }
}

impl Engine {
    pub(crate) fn store_pool(&mut self, key: &Key, pool: Option<Arc<NodePool>>) {
        let old = self.cluster.set_pool(key, pool.clone());
        let gist = |pool: &Arc<NodePool>| {
            (pool.metadata.generation, pool.metadata.is_deleting(), pool.metadata.annotations.clone())
        };
        if old.as_ref().map(gist) != pool.as_ref().map(gist) {
            let claims: Vec<Key> = self.cluster.claims_in(key.name()).map(|claim| (&claim.metadata).into()).collect();
            claims.iter().for_each(|claim| self.touch(Kind::NodeClaim, claim));
            self.overlays.is_stale = true;
            self.review_lessons_soon(key.name());
            self.provision_soon();
            self.cluster_changed();
        }
    }

    /// Standalone claims share the state of the empty name.
    pub(crate) fn pool_state(&mut self, name: &str) -> &mut PoolState {
        self.pools.entry(name.into()).or_default()
    }

    /// Clears the state of each pool of whatever an edit of the pool or its class may have cured.
    pub(crate) fn refresh_pool_states(&mut self) {
        for key in self.cluster.pools.keys().cloned().collect::<Vec<Key>>() {
            self.refresh_pool_state(&key);
        }
    }

    fn refresh_pool_state(&mut self, key: &Key) {
        let state = self.pools.entry(key.clone()).or_default();
        let Some(pool) = self.cluster.pools.get(key) else { return };
        let class = self.cluster.classes.get(&pool.class_ref().name.as_str().into());
        let class_generation = class.map_or(0, |class| class.metadata.generation);
        let retry = pool.metadata.annotation(names::RETRY).unwrap_or_default().to_owned();
        let basis = (pool.metadata.uid.clone(), pool.metadata.generation, class_generation, retry);
        if state.basis != basis {
            let stored = pool.status.conditions.get(HEALTH).filter(|health| {
                state.basis.0.is_empty()
                    && health.observed_generation == basis.1
                    && pool.status.node_class_observed_generation == basis.2
            });
            let (outcomes, health) = match stored.map(|health| (health.status, &health.message)) {
                Some((Status::True, _)) => ([true].into(), Some(Ok(()))),
                Some((Status::False, message)) => ([false, false].into(), Some(Err(message.clone()))),
                _ => (VecDeque::new(), None),
            };
            let lessons = PoolLessons::stored(pool, class_generation);
            let mut exclusions = Exclusions::default();
            for (machine, until) in lessons.interrupted.iter().filter(|(_, until)| self.now < *until) {
                exclusions.avoid_interrupted(self.now, machine.clone(), *until);
                self.agenda.now(Task::Exclusions);
            }
            *state = PoolState { exclusions, lessons, startups: Startups::default(), basis, outcomes, health };
        }
    }

    /// Notes whether a claim got a working node. What keeps failing is tried last.
    pub(crate) fn record_outcome(&mut self, claim: &NodeClaim, outcome: Result<(), String>) {
        let is_own =
            |pool: &Arc<NodePool>| claim.metadata.owner_references.iter().any(|owner| owner.uid == pool.metadata.uid);
        if !self.cluster.pool_of(claim).is_some_and(is_own) {
            return;
        }
        let others: Vec<Arc<NodeClaim>> =
            self.cluster.claims_in(claim.pool()).filter(|_| outcome.is_err()).cloned().collect();
        let (now, state) = (self.now, self.pool_state(claim.pool()));
        match outcome {
            Ok(()) => state.startups.note_success(claim),
            Err(_) => state.startups.note_failure(now, claim, others.iter().map(Arc::as_ref)),
        }
        state.outcomes.push_back(outcome.is_ok());
        if state.outcomes.len() > 4 {
            state.outcomes.pop_front();
        }
        match (outcome, state.outcomes.iter().filter(|worked| !**worked).count() >= 2) {
            (Ok(()), false) => state.health = Some(Ok(())),
            (Err(message), true) => state.health = Some(Err(message)),
            _ => {}
        }
        self.recount(claim.pool());
    }

    pub(crate) fn recount(&mut self, pool: &str) {
        self.agenda.at(self.now + seconds(1), Task::Pool(pool.into()));
    }

    /// The pools that may launch for pods.
    pub(crate) fn solver_pools(&mut self) -> Vec<Pool> {
        let pools: Vec<Arc<NodePool>> =
            self.cluster.pools.values().filter(|pool| pool.spec.replicas.is_none()).cloned().collect();
        let caps = self.cap_headroom();
        pools.iter().filter_map(|pool| self.solver_pool(pool, &caps)).collect()
    }

    /// The pool's class, or why the pool launches nothing at all.
    pub(crate) fn class_for_launch(&self, pool: &NodePool) -> Result<Usable<'_>, String> {
        if pool.metadata.is_deleting() {
            return Err("it is being deleted".into());
        }
        pool.problems().first().map_or(Ok(()), |problem| Err(problem.to_string()))?;
        self.usable_class(&pool.class_ref().name).map_err(|class| class.message)
    }

    /// `caps` is what is left of the cluster's.
    pub(crate) fn solver_pool(&mut self, pool: &NodePool, caps: &[(String, i64)]) -> Option<Pool> {
        let (name, now) = (&pool.metadata.name, self.now);
        let learned_taints = self.pool_state(name).lessons.taints.believed(now);
        let class = self.class_for_launch(pool).ok()?;
        let catalog = self.overlays.catalog(name).unwrap_or(class.catalog);
        let usage = if pool.spec.limits.is_empty() { Resources::default() } else { self.usage(name, true) };
        let mut usable = Pool::new(pool, catalog.clone(), &usage);
        usable.taints.extend(learned_taints);
        usable.mix = self.mix(name);
        usable.headroom.splice(..0, caps.iter().cloned());
        usable.headroom.extend(usable.mix.map(|mix| (SPOT_CPU.into(), mix.spot_room().max(0))));
        if let Some(state) = self.pools.get(&name.as_str().into()) {
            state.exclusions.apply(catalog, &class.resolved.status.subnets, &mut usable.available);
            usable.discouraged = state.startups.discouraged_offerings(catalog);
            if state.startups.is_pool_discouraged() {
                usable.weight = LAST_RESORT_WEIGHT;
            }
        }
        self.avoid_shifted_zones(catalog, &mut usable.available);
        let crowded = catalog.zones.iter().filter(|zone| class.addresses_in(&zone.name) < ROOMY_SUBNET);
        let crowded = Requirement::new(keys::ZONE, Operator::In, crowded.map(|zone| &zone.name));
        if !crowded.values.is_empty() {
            usable.discouraged.push(catalog.passing(&crowded));
        }
        // Where all are alike there is nothing to steer, and consolidation must see true prices.
        usable.discouraged.retain(|set| !usable.available.is_subset(set));
        Some(usable)
    }

    pub(crate) fn tend_pool(&mut self, key: &Key) {
        let Some(pool) = self.cluster.pools.get(key).cloned() else {
            self.pools.retain(|name, _| name != key || name.name().is_empty());
            return;
        };
        if self.pool_state(key.name()).lessons.awaits_retry(&pool) {
            self.retry_pool(&pool);
        }
        self.resize_static_pool(&pool);
        let mut next = NodePool::clone(&pool);
        let claims: Vec<Arc<NodeClaim>> = self.cluster.claims_in(key.name()).cloned().collect();
        let hash = pool_hash(&pool);
        if !self.stamp_hash(
            &mut next.metadata,
            &claims,
            (keys::POOL_HASH, &hash),
            (keys::POOL_HASH_VERSION, Template::HASH_VERSION),
            Task::Pool(key.clone()),
        ) {
            return;
        }
        if !pool.spec.template.hash_is_portable() {
            next.metadata.annotations.insert(names::TEMPLATE_HASH.into(), pool.spec.template.drift_hash());
        }
        self.pool_state(key.name()).lessons.store(&mut next.metadata);
        self.set_pool_conditions(&mut next);
        let usage = self.usage(key.name(), false);
        next.status.nodes = usage.get("nodes");
        next.status.resources = usage.quantities();
        for name in ["cpu", "memory", "pods", "ephemeral-storage", "nodes"] {
            next.status.resources.entry(name.into()).or_default();
        }
        self.save_pool(&pool, &next);
    }

    /// Acts on a new value of `joiner.dev/retry`. The pool's own state has been started afresh by then.
    fn retry_pool(&mut self, pool: &NodePool) {
        let (name, now) = (&pool.metadata.name, self.now);
        self.pool_state(name).lessons.note_retry(now);
        self.forget_capacity(&pool.class_ref().name.as_str().into());
        self.provisioning.promises.forget_refusals();
        self.buffers.forget_futile_launches();
        self.end_holds(name);
        self.end_backoffs(name);
        self.retry_launches(name);
        self.terminations.retry_surges();
        self.provision_at_once();
    }

    fn set_pool_conditions(&mut self, pool: &mut NodePool) {
        let problems: Vec<String> = pool.problems().iter().map(ToString::to_string).collect();
        let (class, disruption_problem) =
            (self.usable_class(&pool.class_ref().name).err(), pool_problem(pool, self.now));
        let mut idle = PoolOptions::of(pool).problems();
        idle.extend(
            (pool.spec.replicas.is_some() && !self.settings.features.static_pools).then(|| NO_STATIC_POOLS.into()),
        );
        let backoff = self.report_backoff(&pool.metadata.name);
        let (now, state) = (self.now, self.pool_state(&pool.metadata.name));
        let (meta, conditions) = (&pool.metadata, &mut pool.status.conditions);
        match problems.is_empty() {
            true => conditions.set_true(meta, now, "ValidationSucceeded"),
            false => conditions.set(
                meta,
                now,
                "ValidationSucceeded",
                Status::False,
                "NodePoolValidationFailed",
                &problems.join("; "),
            ),
        }
        match class {
            None => conditions.set_true(meta, now, "NodeClassReady"),
            // A restart must not make a working pool look broken.
            Some(class)
                if class.is_pending
                    && conditions.is_true("NodeClassReady")
                    && pool.status.node_class_observed_generation == state.basis.2 => {}
            Some(class) => conditions.set(meta, now, "NodeClassReady", Status::False, class.reason, &class.message),
        }
        match &state.health {
            None => conditions.set(
                meta,
                now,
                HEALTH,
                Status::Unknown,
                "AwaitingReconciliation",
                "no node has been launched since the last edit",
            ),
            Some(Ok(())) => conditions.set_true(meta, now, HEALTH),
            Some(Err(message)) => conditions.set(meta, now, HEALTH, Status::False, "RegistrationFailed", message),
        }
        match state.exclusions.summary() {
            Some((reason, message)) => conditions.set(meta, now, names::LAUNCHABLE, Status::False, reason, &message),
            None => conditions.remove(names::LAUNCHABLE),
        }
        match state.predictions() {
            phrases if phrases.is_empty() => conditions.remove(PREDICTED),
            phrases => conditions.set(meta, now, PREDICTED, Status::False, "Learned", &phrases),
        }
        match backoff {
            Some(message) => conditions.set(meta, now, PROCEEDING, Status::False, "BackingOff", &message),
            None => conditions.remove(PROCEEDING),
        }
        match disruption_problem {
            Some(problem) => conditions.set(
                meta,
                now,
                DISRUPTABLE,
                Status::False,
                "InvalidSetting",
                &format!("no node is disrupted by choice: {problem}"),
            ),
            None => conditions.remove(DISRUPTABLE),
        }
        match idle.is_empty() {
            true => conditions.remove(APPLIED),
            false => conditions.set(meta, now, APPLIED, Status::False, "InvalidSetting", &idle.join("; ")),
        }
        conditions.derive_ready(meta, now, &["ValidationSucceeded", "NodeClassReady"]);
        pool.status.node_class_observed_generation = state.basis.2;
    }

    /// Sets a hash on its owner. A hash of another version cannot be compared, so the claims get the new one first;
    /// until they all have it, this returns false.
    pub(crate) fn stamp_hash(
        &mut self,
        owner: &mut Meta,
        claims: &[Arc<NodeClaim>],
        hash: (&str, &str),
        version: (&str, &str),
        task: Task,
    ) -> bool {
        let mut is_done = true;
        let is_behind = |claim: &&Arc<NodeClaim>| {
            !is_draft(claim) && claim.metadata.annotation(version.0).is_some_and(|old| old != version.1)
        };
        for claim in claims.iter().filter(is_behind).filter(|_| owner.annotation(version.0) != Some(version.1)) {
            let mut next = NodeClaim::clone(claim);
            next.metadata.annotations.insert(version.0.into(), version.1.into());
            if claim.status.conditions.get("Drifted").is_none() {
                next.metadata.annotations.insert(hash.0.into(), hash.1.into());
            }
            self.save_claim(claim, &next, Vec::new());
            self.agenda.at(self.now + seconds(1), task.clone());
            is_done = false;
        }
        owner.annotations.extend([hash, version].map(|(key, value)| (key.to_owned(), value.to_owned())));
        is_done
    }
}

/// A hash that Joiner cannot reproduce stands for as long as the template does not change.
pub fn pool_hash(pool: &NodePool) -> String {
    let (meta, own) = (&pool.metadata, pool.spec.template.drift_hash());
    let stands = !pool.spec.template.hash_is_portable()
        && meta.annotation(keys::POOL_HASH_VERSION) == Some(Template::HASH_VERSION)
        && meta.annotation(names::TEMPLATE_HASH).is_none_or(|seen| seen == own);
    meta.annotation(keys::POOL_HASH).filter(|_| stands).map_or(own, str::to_owned)
}
