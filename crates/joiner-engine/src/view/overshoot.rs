//! Finds the claims with which Joiner itself has exceeded a limit or a cap: a replacement whose command was called off,
//! or a launch of a second leader. `controllers::disruption::overshoot` takes them back.
//!
//! Each claim records the limits that it was planned under. It is *excess* if those are still in force, and it does not
//! fit in them beside the older claims. So a limit that a user lowers, or a price that rises, removes no node.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{DisruptionReason, NodeClaim, NodePool};
use joiner_model::limits::{CLUSTER_PRICE, Footprint};
use joiner_model::{CapacityType, Key, Offering, Pod, Resources, limits};

use crate::names;
use crate::objects::claims::is_draft;
use crate::options::cluster::Cap;
use crate::state::in_flight::removals::Removal;
use crate::time::minutes;
use crate::view::View;

/// Claims that were created within this time of each other are equally to blame.
const MADE_TOGETHER: Duration = minutes(1);
/// This term of the annotation `joiner.dev/limits` stands for the prices that a claim was planned under.
const SUM_OF_PRICES: &str = "the sum of all prices";

pub struct ExcessClaim {
    pub claim: Arc<NodeClaim>,
    /// The name of the limit that it exceeds.
    pub limit: String,
}

/// Whether a claim that `recorded` these terms was planned under the `limit` as it is `in_force`. Prices matter only to
/// the cap on the bill.
fn is_planned_under(recorded: &str, in_force: &str, limit: &str) -> bool {
    let matters = |term: &&str| limit == CLUSTER_PRICE || !term.starts_with(SUM_OF_PRICES);
    recorded.split(", ").filter(matters).eq(in_force.split(", ").filter(matters))
}

impl View<'_> {
    /// The value of the annotation `joiner.dev/limits` for a new claim of the pool.
    pub fn limits_in_force(&self, pool: &NodePool) -> Option<String> {
        let mut terms: Vec<String> = pool.spec.limits.iter().map(|(name, limit)| format!("{name}={limit}")).collect();
        for &Cap { name, max } in &self.supply.options().caps {
            terms.push(format!("{name}={}", limits::shown(name, max)));
            if name == CLUSTER_PRICE {
                terms.push(format!("{SUM_OF_PRICES}={:.4}", self.sum_of_prices()));
            }
        }
        (!terms.is_empty()).then(|| terms.join(", "))
    }

    /// This sum changes whenever any price does.
    fn sum_of_prices(&self) -> f64 {
        let catalogs = self.cluster.pools().values().filter_map(|pool| {
            self.supply.overlays.catalog(&pool.metadata.name).or_else(|| self.class_catalog(&pool.class_ref().name))
        });
        // Reservations come and go, and raise the price of no node that a claim was planned beside.
        let is_for_sale = |offering: &&Offering| offering.capacity_type != CapacityType::Reserved;
        let mut sums: Vec<f64> =
            catalogs.map(|catalog| catalog.offerings.iter().filter(is_for_sale).map(|each| each.price).sum()).collect();
        // Pools that share their prices count once, so that adding or deleting one changes nothing.
        sums.sort_by(f64::total_cmp);
        sums.dedup();
        sums.iter().sum()
    }

    /// The least that the claim can have counted for when a later one was planned.
    fn min_footprint(&self, claim: &NodeClaim) -> Footprint {
        if !claim.is_launched() {
            return Footprint::default();
        }
        let mut footprint = self.footprint(claim);
        let predicted = Resources::from(&claim.status.capacity);
        for (name, amount) in footprint.capacity.clone().iter() {
            footprint.capacity.set(name, amount.min(predicted.get(name)));
        }
        footprint
    }

    /// The claims that would be excess if those that `counts` accepts were to stay.
    pub fn excess_claims(&self, counts: impl Fn(&NodeClaim) -> bool) -> Vec<ExcessClaim> {
        let has_limits = self.cluster.pools().values().any(|pool| !pool.spec.limits.is_empty());
        if !has_limits && self.supply.options().caps.is_empty() {
            return Vec::new();
        }
        let mut claims: Vec<&Arc<NodeClaim>> = self.cluster.claims().values().filter(|claim| counts(claim)).collect();
        // A choice that has been acted on must stand.
        let is_last = |claim: &NodeClaim| (self.is_taken_back(claim), is_draft(claim));
        claims.sort_by_key(|claim| (is_last(claim), claim.metadata.created()));
        let excess = self.excess_in_order(&claims);
        let must_stay = |claim: &NodeClaim| {
            self.is_kept_by_user(claim) || self.is_paused() && self.cluster.has_workload_on(&claim.status.node_name)
        };
        if !excess.iter().any(|each| must_stay(&each.claim)) {
            return excess;
        }
        // Of claims that were made together, one that may go is better taken back than one that may not.
        let head_start = |claim: &NodeClaim| if must_stay(claim) { MADE_TOGETHER } else { Duration::ZERO };
        claims.sort_by_cached_key(|claim| {
            (is_last(claim), self.is_starting_for_nobody(claim), claim.metadata.created() - head_start(claim))
        });
        self.excess_in_order(&claims)
    }

    /// Such a claim is left by a command that a restart has ended. Whatever its age, it is the least loss.
    fn is_starting_for_nobody(&self, claim: &NodeClaim) -> bool {
        !claim.is_initialized()
            && !self.has_or_awaits_pods(claim)
            && self.units_on(claim).next().is_none()
            && self.request_booked_on(claim).is_none()
            && !self.in_flight.removals.is_replacement(&(&claim.metadata).into())
    }

    /// Whether the claim is excess and its deletion has been asked for, which may take long or keep failing.
    pub fn is_taken_back(&self, claim: &NodeClaim) -> bool {
        self.in_flight.removals.taken_back().contains(claim.metadata.name.as_str())
    }

    /// Whether a protection, a PodDisruptionBudget or a local volume keeps the claim's node from being taken back.
    pub fn is_kept_by_user(&self, claim: &NodeClaim) -> bool {
        let Some(node) = self.cluster.node_of(claim) else { return false };
        let pods: Vec<Arc<Pod>> = self.cluster.pods_on(&node.metadata.name).cloned().collect();
        self.protection(claim, node, &pods, DisruptionReason::Underutilized).is_some()
            || self.exhausted_budget(claim, &pods, DisruptionReason::Underutilized).is_some()
            || self.local_volume(node, &pods).is_some()
    }

    /// The claims that do not fit beside those before them.
    fn excess_in_order(&self, claims: &[&Arc<NodeClaim>]) -> Vec<ExcessClaim> {
        let in_force: BTreeMap<&str, String> = self
            .cluster
            .pools()
            .iter()
            .filter_map(|(key, pool)| Some((key.name(), self.limits_in_force(pool)?)))
            .collect();

        let mut pool_headroom: BTreeMap<&str, Vec<(String, i64)>> = BTreeMap::new();
        for (key, pool) in self.cluster.pools() {
            let limits = pool.spec.limits.iter().map(|(name, limit)| (name.clone(), Resources::amount(name, *limit)));
            pool_headroom.insert(key.name(), limits.collect());
        }
        let mut caps: Vec<(String, i64)> =
            self.supply.options().caps.iter().map(|cap| (cap.name.to_owned(), cap.max)).collect();

        let mut excess = Vec::new();
        for &claim in claims {
            let footprint = self.min_footprint(claim);
            let terms = claim.metadata.annotation(names::LIMITS).zip(in_force.get(claim.pool()));
            let is_current = |limit: &str| terms.is_some_and(|(recorded, now)| is_planned_under(recorded, now, limit));
            let mut headroom: Vec<&mut (String, i64)> =
                pool_headroom.entry(claim.pool()).or_default().iter_mut().chain(&mut caps).collect();
            let exceeded =
                headroom.iter().find(|(name, left)| footprint.charge(name) > (*left).max(0) && is_current(name));
            if let Some((name, _)) = exceeded {
                excess.push(ExcessClaim { claim: claim.clone(), limit: name.clone() });
                continue;
            }
            for (name, left) in &mut headroom {
                *left -= footprint.charge(name);
            }
        }
        excess
    }

    /// Whether one of the removal's replacements would be excess if its claims stayed.
    pub fn would_overshoot(&self, removal: &Removal) -> bool {
        let excess =
            self.excess_claims(|claim| self.is_staying(claim) || removal.claims.contains(&Key::from(&claim.metadata)));
        excess.iter().any(|each| removal.replacements.contains(&Key::from(&each.claim.metadata)))
    }
}
