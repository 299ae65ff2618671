//! A pool that asks for drift in stages takes a bad image no further than its canary.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_api::aws::AWS;
use joiner_api::{NodeClaim, NodePool, Time};
use joiner_engine::names;
use joiner_model::{Kind, Node, Object};
use serde_json::Value;

use super::disruption::has_movable_pods;
use super::ledger::{Ledger, instance_of, is_marked};
use super::violation::{Invariant, Violation};
use crate::controller::ControllerId;
use crate::images::ImageFault;
use crate::world::World;

#[derive(Default)]
pub struct Rollouts {
    by_pool: BTreeMap<String, Change>,
}

/// What has happened since a user last changed what a pool's nodes are made from.
struct Change {
    /// The generations of the pool and its class, and how many images have been published.
    versions: (i64, i64, usize),
    since: Time,
    resume: Option<String>,
    /// Whether the user has told the rollout to go on all the same.
    is_resumed: bool,
    /// Whether every node had a bad image before any rollout was stored, so that none shows what works.
    follows_unrecorded_change: bool,
    /// The nodes that a command had taken before the change.
    taken_before: BTreeSet<String>,
    /// When each node on a sound image was disrupted for drift, and by whom, by its claim's name.
    replaced: BTreeMap<String, (Time, ControllerId)>,
}

fn canary_size(world: &World, pool: &NodePool) -> Option<usize> {
    let text = pool.metadata.annotation(names::ROLLOUT_CANARY)?;
    let size = world.store.claims().filter(|claim| claim.pool() == pool.metadata.name).count();
    match text.strip_suffix('%') {
        Some(percent) => Some((percent.parse::<usize>().ok()? * size).div_ceil(100)),
        None => text.parse().ok(),
    }
}

fn is_in_service(world: &World, claim_name: &str) -> bool {
    let claim = world.store.claims().find(|claim| claim.metadata.name == claim_name && !claim.metadata.is_deleting());
    claim.and_then(|claim| world.node_of(claim)).is_some_and(|node| !is_marked(&node))
}

fn has_unrecorded_bad_image(world: &World, pool: &NodePool) -> bool {
    let record = pool.metadata.annotation(names::ROLLOUT_STATE).and_then(|text| text.parse::<Value>().ok());
    let own = || world.store.claims().filter(|claim| claim.pool() == pool.metadata.name && claim.is_launched());
    let is_bad = |claim: &Arc<NodeClaim>| ImageFault::of(&claim.status.image_id).is_some();
    record.is_none_or(|record| record["rollout"].is_null()) && own().any(is_bad) && own().all(is_bad)
}

impl Rollouts {
    pub fn note_config(&mut self, world: &World, ledger: &Ledger) {
        for pool in world.store.pools() {
            let class = world.store.get(Kind::NodeClass(&AWS), &pool.class_ref().name.as_str().into());
            let class_generation = class.and_then(Object::metadata).map_or(0, |meta| meta.generation);
            let versions = (pool.metadata.generation, class_generation, world.aws.account().releases.len());
            let resume = pool.metadata.annotation(names::ROLLOUT_RESUME).map(String::from);
            match self.by_pool.get_mut(&pool.metadata.name).filter(|change| change.versions == versions) {
                Some(change) => change.is_resumed |= change.resume != resume,
                None => {
                    let change = Change {
                        versions,
                        since: world.store.now,
                        resume,
                        is_resumed: false,
                        follows_unrecorded_change: has_unrecorded_bad_image(world, pool),
                        taken_before: world
                            .store
                            .nodes()
                            .filter(|node| ledger.was_marked_since(node, world.horizon()))
                            .map(|node| node.metadata.name.clone())
                            .collect(),
                        replaced: BTreeMap::new(),
                    };
                    self.by_pool.insert(pool.metadata.name.clone(), change);
                }
            }
        }
    }

    /// Called as a node is disrupted by choice for drift. A canary that is lost or has no pods proves nothing, so only the
    /// nodes count that went after the oldest bad one with pods was launched. Two leaders cannot know of each other's
    /// canary.
    pub fn check_drift(
        &mut self,
        world: &World,
        ledger: &Ledger,
        controller: ControllerId,
        claim: &NodeClaim,
        node: &Node,
    ) -> Option<Violation> {
        let canary = canary_size(world, ledger.configs.current().pool(claim.pool())?)?;
        let change = self
            .by_pool
            .get_mut(claim.pool())
            .filter(|change| !change.is_resumed && !change.follows_unrecorded_change)?;
        if world.image_fault_of(&node.metadata.name).is_some()
            || !has_movable_pods(world, node)
            || change.taken_before.contains(&node.metadata.name)
        {
            return None;
        }
        // A request to delete a claim may have been lost, and its node then returned to service.
        change.replaced.retain(|name, _| !is_in_service(world, name));
        change.replaced.insert(claim.metadata.name.clone(), (world.store.now, controller));
        let is_bad = |other: &NodeClaim| {
            other.pool() == claim.pool()
                && !other.metadata.is_deleting()
                && world.node_of(other).is_some_and(|node| has_movable_pods(world, &node))
                && world.is_named_by_a_class(&other.status.image_id)
                && world.image_fault_of(&other.status.node_name).is_some()
        };
        let launches = world
            .store
            .claims()
            .filter(|other| is_bad(other))
            .filter_map(|other| ledger.launches.get(instance_of(other)));

        let first_bad = launches.filter(|launch| launch.at > change.since).map(|launch| launch.at).min()?;
        let is_counted =
            |(at, by): &&(Time, ControllerId)| *at >= first_bad && !ledger.have_overlapped(*by, controller);
        let replaced = change.replaced.values().filter(is_counted).count();
        let detail = || {
            format!(
                "{replaced} nodes of NodePool {} have gone for a bad image, and its canary has {canary}",
                claim.pool()
            )
        };
        (replaced > canary).then(|| world.violation(Invariant::Rollout, detail()))
    }
}
