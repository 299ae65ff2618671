//! Tells a pool's old nodes from its new ones, and says what its staged rollout keeps from disruption.
//! `controllers::rollouts` moves the rollout on.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_api::{NodeClaim, NodePool, Time, keys};
use joiner_model::Key;

use crate::blocker::Blocker;
use crate::cloud::{ImageChoice, Resolved};
use crate::objects::pods::is_steadily_ready;
use crate::objects::pools::{pool_drift_from, pool_hash};
use crate::objects::rollout_record::{Phase, Rollout, RolloutRecord};
use crate::options::pool::PoolOptions;
use crate::options::rollout::RolloutOptions;
use crate::state::in_flight::rollouts::{Permit, PermitState};
use crate::view::View;
use crate::view::drift::is_marked_old;

/// A pool's launched claims, by what they are made from.
#[derive(Default)]
pub struct RolloutNodes<'a> {
    /// The claims of an earlier revision that are staying.
    pub old: Vec<&'a Arc<NodeClaim>>,
    /// The claims of an earlier revision that are being disrupted or deleted.
    pub leaving: Vec<&'a Arc<NodeClaim>>,
    /// The claims of the present revision that are staying.
    pub current: Vec<&'a Arc<NodeClaim>>,
    /// Whether a command, which may yet be called off, is removing a claim of the present revision.
    pub is_removing_current: bool,
    /// Whether only its stored condition told what some claim is made from.
    pub is_in_doubt: bool,
}

impl<'a> RolloutNodes<'a> {
    /// The claims that put the revision to the test. Older ones may be unaffected by the change.
    pub fn new_in(&self, rollout: &Rollout) -> Vec<&'a Arc<NodeClaim>> {
        self.current.iter().copied().filter(|claim| claim.metadata.created() > rollout.after).collect()
    }

    /// The old claims that are a measure for the new ones, since no unfinished rollout has launched them.
    pub fn sound_old_in(&self, rollout: &Rollout) -> Vec<&'a Arc<NodeClaim>> {
        self.old_until(rollout.sound_until)
    }

    pub fn old_until(&self, created_by: Time) -> Vec<&'a Arc<NodeClaim>> {
        self.old.iter().copied().filter(|claim| claim.metadata.created() <= created_by).collect()
    }

    /// The old claims that are staying, and those that would if their commands were called off.
    pub fn undeleted_old(&self) -> impl Iterator<Item = &'a Arc<NodeClaim>> {
        self.old.iter().chain(&self.leaving).copied().filter(|claim| !claim.metadata.is_deleting())
    }

    pub fn old_by_zone(&self) -> BTreeMap<&'a str, usize> {
        let mut counts = BTreeMap::new();
        for claim in &self.old {
            *counts.entry(claim.metadata.label(keys::ZONE).unwrap_or_default()).or_default() += 1;
        }
        counts
    }

    /// What the record allows. The `rollout` is `None` if the record's is not for the present revision.
    pub fn permit(&self, record: &RolloutRecord, rollout: Option<&Rollout>, options: &RolloutOptions) -> Permit {
        let old = self.old.iter().chain(&self.leaving).map(|claim| Key::from(&claim.metadata)).collect();
        let Some(rollout) = rollout else { return Permit { old, ..Permit::default() } };
        let state = match &rollout.phase {
            Phase::Replacing { leaves } => {
                let nodes =
                    self.old.len().saturating_sub(*leaves).min(options.size_of(rollout.wave, rollout.pool_size));
                PermitState::Open { nodes, zone: rollout.zone.clone() }
            }
            Phase::Baking { .. } => PermitState::Baking { until: rollout.since + options.bake },
            Phase::Finishing | Phase::RollingBack => PermitState::Unstaged,
            Phase::Halted { reason, message } => PermitState::Halted {
                reason: reason.clone(),
                message: message.clone(),
                after: rollout.after,
                last_good_images: record.last_good.as_ref().and_then(|good| good.images.clone()),
            },
        };
        Permit { state, old, suspects: rollout.suspects.clone(), wave: Some(rollout.wave) }
    }
}

impl<'a> View<'a> {
    pub fn rollout_nodes(&self, pool: &NodePool) -> RolloutNodes<'a> {
        let hash = pool_hash(pool);
        let mut nodes = RolloutNodes::default();
        for claim in self.cluster.claims_in(&pool.metadata.name).filter(|claim| claim.is_launched()) {
            let is_old = self.is_of_old_revision(claim, pool, &hash);
            nodes.is_in_doubt |= is_old.is_none();
            match (is_old.unwrap_or_else(|| is_marked_old(claim)), self.is_staying(claim)) {
                (true, true) => nodes.old.push(claim),
                (true, false) => nodes.leaving.push(claim),
                (false, true) => nodes.current.push(claim),
                (false, false) => nodes.is_removing_current |= !claim.metadata.is_deleting(),
            }
        }
        nodes
    }

    /// A digest of all that the pool's new nodes are made from. It is `None` while the class cannot launch.
    pub fn revision_of(&self, pool: &NodePool) -> Option<String> {
        let class = self.usable_class(&pool.class_ref().name).ok()?.resolved;
        let parts =
            serde_json::json!([pool_hash(pool), pool.spec.template.spec.requirements, class.hash, class.revision]);
        Some(format!("{:016x}", joiner_api::fnv(parts.to_string().as_bytes())))
    }

    /// A digest of what the pool's new nodes boot from. Other subnets or requirements leave it as it is.
    pub fn boot_digest_of(&self, pool: &NodePool) -> String {
        let class = self.usable_class(&pool.class_ref().name).ok().map(|class| class.resolved);
        let images = class.map(|class| BTreeSet::from_iter(&class.images));
        let parts = serde_json::json!([pool_hash(pool), class.map(|class| &class.hash), images]);
        format!("{:016x}", joiner_api::fnv(parts.to_string().as_bytes()))
    }

    /// The nodes that the class's other pools have launched since the rollout began. A node's replacement may come from
    /// any pool, and these put a change of the class to the test just as well.
    fn new_in_other_pools(&self, pool: &NodePool, rollout: &Rollout) -> Vec<&'a Arc<NodeClaim>> {
        let shares_class = |other: &&Arc<NodePool>| {
            other.metadata.name != pool.metadata.name && other.class_ref().name == pool.class_ref().name
        };
        let others = self.cluster.pools().values().filter(shares_class);
        others.flat_map(|other| self.rollout_nodes(other).new_in(rollout)).collect()
    }

    /// The nodes that put the rollout's revision to the test.
    pub fn new_nodes(&self, pool: &NodePool, nodes: &RolloutNodes<'a>, rollout: &Rollout) -> Vec<&'a Arc<NodeClaim>> {
        let hash = pool_hash(pool);
        let has_pool_changed = nodes.old.iter().any(|claim| pool_drift_from(pool, &hash, &claim.metadata).is_some());
        let mut new = nodes.new_in(rollout);
        if !has_pool_changed {
            new.extend(self.new_in_other_pools(pool, rollout));
        }
        new
    }

    /// What the pool's rollout says against disrupting the claim now.
    pub fn rollout_blocker(&self, claim: &NodeClaim, options: &PoolOptions) -> Option<Blocker> {
        options.rollout?;
        let waits = |what: String| Some(Blocker::RolloutWaits(what));
        let Some(permit) = self.permit_for_old(claim) else {
            return if is_marked_old(claim) || self.may_hide_old_revision(claim) {
                waits("its rollout has yet to take it in".into())
            } else {
                waits("its rollout watches a pod on it that is not Ready".into()).filter(|_| self.is_evidence(claim))
            };
        };
        match &permit.state {
            PermitState::NotBegun => waits("its rollout has yet to begin".into()),
            PermitState::Baking { until } => waits(format!("its rollout watches the new nodes until {until} or later")),
            PermitState::Open { zone: Some(zone), .. } if claim.metadata.label(keys::ZONE) != Some(zone) => {
                waits(format!("its rollout is at the zone {zone}"))
            }
            PermitState::Open { nodes: 0, .. } => waits("its rollout's present stage has all its nodes".into()),
            PermitState::Open { .. } | PermitState::Unstaged => None,
            PermitState::Halted { message, .. } => Some(Blocker::RolloutHalted(message.clone())),
        }
    }

    /// Another reason for drift, such as a rebalance, hides whether a claim is old for as long as its class cannot be
    /// resolved in full. Such a claim must not go out of turn during a rollout, or ahead of one.
    fn may_hide_old_revision(&self, claim: &NodeClaim) -> bool {
        let Some(pool) = self.cluster.pool_of(claim) else { return false };
        let is_changing = |record: RolloutRecord| {
            let last_good = record.last_good.map(|good| good.revision);
            record.rollout.is_some() || self.revision_of(pool).is_some_and(|revision| Some(revision) != last_good)
        };
        claim.status.conditions.is_true("Drifted")
            && self.is_of_old_revision(claim, pool, &pool_hash(pool)) != Some(false)
            && RolloutRecord::of(pool).ok().is_none_or(is_changing)
    }

    /// Whether a new node may be about to halt the rollout. Consolidating it would make that look like a pass.
    fn is_evidence(&self, claim: &NodeClaim) -> bool {
        let state = self.in_flight.rollouts.permit(claim.pool()).map(|permit| &permit.state);
        let mut pods = self.cluster.pods_on(&claim.status.node_name).filter(|pod| pod.is_active());
        matches!(state, Some(PermitState::Open { .. } | PermitState::Baking { .. }))
            && !claim.status.conditions.is_true("Drifted")
            && pods.any(|pod| !is_steadily_ready(pod, self.now))
    }

    fn permit_for_old(&self, claim: &NodeClaim) -> Option<&'a Permit> {
        self.in_flight.rollouts.permit(claim.pool()).filter(|permit| permit.old.contains(&Key::from(&claim.metadata)))
    }

    /// Whether a halted rollout keeps the claim even if it is empty, as a place that pods are known to work in.
    pub fn is_kept_by_halt(&self, claim: &NodeClaim) -> bool {
        let state = self.permit_for_old(claim).map(|permit| &permit.state);
        matches!(state, Some(PermitState::Halted { after, .. }) if claim.metadata.created() <= *after)
    }

    /// How many more nodes the pool's wave may replace, if it may replace any.
    pub fn left_of_wave(&self, pool: &str) -> Option<usize> {
        match self.in_flight.rollouts.permit(pool)?.state {
            PermitState::Open { nodes, .. } if nodes > 0 => Some(nodes),
            _ => None,
        }
    }

    /// Whether pods have failed on the claim's node, and so halted a rollout.
    pub fn is_suspect(&self, claim: &NodeClaim) -> bool {
        self.in_flight
            .rollouts
            .permit(claim.pool())
            .is_some_and(|permit| permit.suspects.contains(&claim.metadata.name))
    }

    /// The images for the pool's new nodes, if its rollout is halted and they differ from the class's own.
    pub fn last_good_images(&self, pool: &str, class: &Resolved) -> Option<&'a ImageChoice> {
        let PermitState::Halted { last_good_images, .. } = &self.in_flight.rollouts.permit(pool)?.state else {
            return None;
        };
        let current = class.image_choice.as_ref()?;
        // Whoever edits the terms has said which images are wanted, and may have had a good reason to drop the old ones.
        last_good_images.as_ref().filter(|good| good.terms == current.terms && good.images != current.images)
    }
}
