//! Says whether a node is no longer what its pool and class would launch. It asks the provider's `DriftRules` too, and
//! `controllers::lifecycle` writes the answer to the claim.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_api::{NodeClaim, NodePool, Requirement, Status, keys};
use joiner_model::{Key, OfferingKey, Pod};

use crate::names;
use crate::objects::pools::{pool_drift, pool_drift_from};
use crate::options::pool::PoolOptions;
use crate::time::minutes;
use crate::view::View;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Drift {
    /// It cannot be told now, so the claim's condition stays as it is.
    Undecided,
    InSync,
    /// The reason is that of the condition `Drifted`.
    Drifted(&'static str),
}

const NEVER_INITIALIZED: &str = "InitializationTimeout";

const RESERVATION_DRIFT: &str = "CapacityReservationDrift";
const UNKNOWN_TYPE: &str = "InstanceTypeNotFound";
const REBALANCE: &str = "RebalanceRecommended";
const CROWDED_OUT_DAEMON: &str = "DaemonSetDoesNotFit";
const EXCESS_SPOT: &str = "TooMuchSpot";

/// Whether this reason for drift comes from a change of the pool or its class, and not from one node's own fate.
fn is_of_revision(reason: &str) -> bool {
    ![NEVER_INITIALIZED, RESERVATION_DRIFT, UNKNOWN_TYPE, REBALANCE, CROWDED_OUT_DAEMON, EXCESS_SPOT].contains(&reason)
}

/// Whether the claim's condition says that it is made from an earlier revision of its pool or class.
pub fn is_marked_old(claim: &NodeClaim) -> bool {
    let drifted = claim.status.conditions.get("Drifted");
    drifted.is_some_and(|drifted| drifted.status == Status::True && is_of_revision(&drifted.reason))
}

impl View<'_> {
    pub fn drift(&self, claim: &NodeClaim) -> Drift {
        let Some(pool) = self.cluster.pool_of(claim) else { return Drift::Undecided };
        let stored = claim.status.conditions.get("Drifted").map(|drifted| drifted.reason.as_str());
        if pool.metadata.unknown_value_problem().is_some() {
            Drift::Undecided
        } else if stored == Some(NEVER_INITIALIZED) && !self.is_overdue(claim) {
            Drift::InSync
        } else if let Some(reason) = pool_drift(pool, &claim.metadata).or_else(|| self.opt_in_drift(claim, pool)) {
            Drift::Drifted(reason)
        } else if self.is_overdue(claim) {
            Drift::Drifted(NEVER_INITIALIZED)
        } else {
            self.class_drift(claim, &pool.class_ref().name, stored)
        }
    }

    /// Whether a launched claim is made from an earlier revision of its pool or class. It is `None` if that cannot be
    /// told now.
    pub fn is_of_old_revision(&self, claim: &NodeClaim, pool: &NodePool, pool_hash: &str) -> Option<bool> {
        if pool_drift_from(pool, pool_hash, &claim.metadata).is_some() {
            return Some(true);
        }
        let stored = claim.status.conditions.get("Drifted").map(|drifted| drifted.reason.as_str());
        match self.class_drift(claim, &pool.class_ref().name, stored) {
            Drift::Undecided => None,
            Drift::InSync => Some(false),
            Drift::Drifted(reason) => Some(is_of_revision(reason)),
        }
    }

    fn class_drift(&self, claim: &NodeClaim, class_name: &str, stored: Option<&str>) -> Drift {
        let Ok(class) = self.usable_class(class_name) else { return Drift::Undecided };
        let meta = &claim.metadata;
        // An unknown field may select other images or subnets than Joiner has found.
        if class.class.metadata.heeded_unknown_fields().next().is_some() {
            return Drift::Undecided;
        }
        if self.class_hash(class.class, class.resolved).differs_from(meta) {
            return Drift::Drifted("NodeClassDrift");
        }
        if class.resolved.is_stale {
            return Drift::Undecided;
        }
        let rules = class.resolved.drift_rules.as_ref();
        if let Some(reason) = rules.and_then(|rules| rules.claim_drift(claim)) {
            return Drift::Drifted(reason);
        }
        let is_unknown = OfferingKey::from_labels(&meta.labels, self.provider())
            .is_some_and(|machine| class.catalog.named(&machine.instance_type).is_none());
        if is_unknown && self.now > meta.created() + minutes(60) {
            return Drift::Drifted(UNKNOWN_TYPE);
        }
        let Some(instance) = self.supply.instances.get(&claim.status.provider_id) else {
            // Only a listed instance can confirm or clear these.
            let needs_instance = stored.is_some_and(|reason| {
                reason == RESERVATION_DRIFT || rules.is_some_and(|rules| rules.is_instance_drift(reason))
            });
            return if needs_instance { Drift::Undecided } else { Drift::InSync };
        };
        if let Some(reason) = rules.and_then(|rules| rules.instance_drift(instance)) {
            return Drift::Drifted(reason);
        }
        let is_selected = |id: &String| class.resolved.selected_reservations.iter().any(|each| each.id == *id);
        if instance.machine.reservation.as_ref().is_none_or(is_selected) {
            Drift::InSync
        } else if self.supply.class(class_name).is_some_and(|class| self.are_instances_newer_than_reservations(class)) {
            Drift::Drifted(RESERVATION_DRIFT)
        } else {
            Drift::Undecided
        }
    }

    /// The reasons for drift that a pool must opt in to.
    pub fn opt_in_drift(&self, claim: &NodeClaim, pool: &NodePool) -> Option<&'static str> {
        let options = PoolOptions::of(pool);
        if options.replaces_on_rebalance && claim.metadata.annotation(names::AT_RISK).is_some() {
            Some(REBALANCE)
        } else if options.replaces_for_daemons
            && claim.is_initialized()
            && self.crowds_out_daemon(self.cluster.node_of(claim)?)
        {
            Some(CROWDED_OUT_DAEMON)
        } else {
            self.in_flight.candidates.is_excess_spot(claim).then_some(EXCESS_SPOT)
        }
    }

    /// The spot claims to replace, in all the pools that have too small a share on demand.
    pub fn excess_spot(&self) -> BTreeSet<Key> {
        self.cluster.pools().keys().flat_map(|pool| self.excess_spot_of(pool.name())).collect()
    }

    /// The smallest of the nodes that nothing keeps go first. While nodes are starting or leaving, the last choice stands.
    fn excess_spot_of(&self, pool: &str) -> Vec<Key> {
        let Some(mut mix) = self.mix(pool) else { return Vec::new() };
        let is_changing = |claim: &Arc<NodeClaim>| {
            !claim.metadata.is_deleting() && (!claim.is_initialized() || !self.is_staying(claim))
        };
        if self.cluster.claims_in(pool).any(is_changing) {
            let chosen = self.cluster.claims_in(pool).filter(|claim| self.in_flight.candidates.is_excess_spot(claim));
            let standing = chosen.filter(|claim| mix.spot_room() < 0 || !self.is_staying(claim));
            return standing.map(|claim| Key::from(&claim.metadata)).collect();
        }
        if mix.spot_room() >= 0 {
            return Vec::new();
        }
        let mut by_size: BTreeSet<(bool, i64, Key)> = BTreeSet::new();
        for claim in self.staying_claims(pool) {
            let footprint = self.footprint(claim);
            if footprint.is_spot && !self.cluster.pods_on(&claim.status.node_name).any(|pod| self.is_tied_to_spot(pod))
            {
                let is_kept = self.is_kept_by_user(claim) || self.settled_node(claim).is_err();
                by_size.insert((is_kept, footprint.capacity.cpu, Key::from(&claim.metadata)));
            }
        }
        let mut chosen = Vec::new();
        for (_, cpu, key) in by_size {
            if mix.spot_room() < 0 {
                mix.spot -= cpu;
                mix.on_demand += cpu;
                chosen.push(key);
            }
        }
        chosen
    }

    /// Whether the pod cannot be moved, or not to a node on demand.
    fn is_tied_to_spot(&self, pod: &Pod) -> bool {
        let needs_spot = |term: &Vec<Requirement>| {
            term.iter().any(|test| test.key == keys::CAPACITY_TYPE && !test.admits(Some("on-demand")))
        };
        pod.is_reschedulable() && (!self.will_move(pod) || pod.spec.nodes.terms.iter().all(needs_spot))
    }
}
