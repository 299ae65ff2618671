//! Takes back the claims with which Joiner itself has exceeded a limit or a cap: a replacement whose command was called
//! off, or a launch of a second leader.
//!
//! Each claim records the limits that it was planned under. It is *excess* if those are still in force, and it does not
//! fit in them beside the older claims. So a limit that a user lowers, or a price that rises, removes no node.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{DisruptionReason, NodeClaim, NodePool, Time};
use joiner_model::limits::{CLUSTER_PRICE, Footprint, shown};
use joiner_model::{Key, Kind, Resources};

use crate::agenda::seconds;
use crate::cluster::is_draft;
use crate::{Engine, Report, names};

/// A claim that has pods waits this long, since ordinary disruption may yet remove the node that it was to replace.
const GRACE: Duration = seconds(45);

/// By claim: since when it has been excess.
pub type Overshoot = BTreeMap<Key, Time>;

impl Engine {
    /// The value of the annotation `joiner.dev/limits` for a new claim of the pool.
    pub(crate) fn limits_in_force(&self, pool: &NodePool) -> Option<String> {
        let mut terms: Vec<String> = pool.spec.limits.iter().map(|(name, limit)| format!("{name}={limit}")).collect();
        for (name, cap) in &self.options.caps {
            terms.push(format!("{name}={}", shown(name, *cap)));
            if *name == CLUSTER_PRICE {
                terms.push(format!("the sum of all prices={:.4}", self.sum_of_prices()));
            }
        }
        (!terms.is_empty()).then(|| terms.join(", "))
    }

    /// It changes whenever any price does.
    fn sum_of_prices(&self) -> f64 {
        let catalogs = self.cluster.pools.values().filter_map(|pool| {
            self.overlays.catalog(&pool.metadata.name).or_else(|| self.class_catalog(&pool.class_ref().name))
        });
        let mut sums: Vec<f64> =
            catalogs.map(|catalog| catalog.offerings.iter().map(|each| each.price).sum()).collect();
        // Pools that share their prices count once, so that adding or deleting one changes nothing.
        sums.sort_by(f64::total_cmp);
        sums.dedup();
        sums.iter().sum()
    }

    /// The least that the claim can have counted for when a later one was planned.
    fn least_footprint(&self, claim: &NodeClaim) -> Footprint {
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

    /// Each excess claim with the limit that it exceeds, if the claims that `counts` accepts were to stay.
    fn excess_claims(&self, counts: impl Fn(&NodeClaim) -> bool) -> Vec<(Arc<NodeClaim>, String)> {
        let mut pools: BTreeMap<&str, (String, Vec<(String, i64)>)> = BTreeMap::new();
        for pool in self.cluster.pools.values() {
            let limits = pool.spec.limits.iter().map(|(name, limit)| (name.clone(), Resources::amount(name, *limit)));
            if let Some(terms) = self.limits_in_force(pool) {
                pools.insert(&pool.metadata.name, (terms, limits.collect()));
            }
        }
        if pools.is_empty() {
            return Vec::new();
        }
        let mut caps: Vec<(String, i64)> =
            self.options.caps.iter().map(|(name, cap)| (name.to_string(), *cap)).collect();
        let mut claims: Vec<&Arc<NodeClaim>> = self.cluster.claims.values().filter(|claim| counts(claim)).collect();
        claims.sort_by_key(|claim| (is_draft(claim), claim.metadata.created()));
        let mut excess = Vec::new();
        for claim in claims {
            let footprint = self.least_footprint(claim);
            let (is_current, limits) = match pools.get_mut(claim.pool()) {
                Some((terms, limits)) => (claim.metadata.annotation(names::LIMITS) == Some(terms), &mut limits[..]),
                None => (false, &mut [][..]),
            };
            let mut headroom: Vec<&mut (String, i64)> = limits.iter_mut().chain(&mut caps).collect();
            let exceeded = headroom.iter().find(|(name, left)| footprint.charge(name) > (*left).max(0));
            if let Some((name, _)) = exceeded.filter(|_| is_current) {
                excess.push((claim.clone(), name.clone()));
                continue;
            }
            for (name, left) in &mut headroom {
                *left -= footprint.charge(name);
            }
        }
        excess
    }

    /// Whether one of the replacements would be excess if the `removed` claims stayed.
    pub(crate) fn would_overshoot(&self, removed: &[Key], replacements: &[Key]) -> bool {
        let excess = self.excess_claims(|claim| self.is_staying(claim) || removed.contains(&(&claim.metadata).into()));
        excess.iter().any(|(claim, _)| replacements.contains(&(&claim.metadata).into()))
    }

    pub(crate) fn remove_overshoot(&mut self) {
        if self.settings.is_shadow {
            return;
        }
        let before = std::mem::take(&mut self.overshoot);
        let mut has_evicted = false;
        for (claim, limit) in self.excess_claims(|claim| self.is_staying(claim)) {
            let key = Key::from(&claim.metadata);
            let since = before.get(&key).copied().unwrap_or(self.now);
            self.overshoot.insert(key.clone(), since);
            if is_draft(&claim) || self.disruption.awaits(&key) || self.doubt_about(&claim).is_some() {
                continue;
            }
            let detail = format!("it takes its NodePool or the cluster over the limit on {limit}");
            let is_in_use = self.is_in_use(&claim);
            // One node with pods goes in each round, so that the budgets see it before the next.
            if is_in_use && (has_evicted || self.now < since + GRACE || !self.may_evict_for_limit(&claim)) {
                self.look_again_at(self.now + GRACE / 3);
                let report = Report::info("nodeclaim is over a limit").about(Kind::NodeClaim, &claim.metadata);
                self.remind(
                    report.event("OverLimit").detail(format!("{detail}, and goes once its pods may be evicted")),
                );
                continue;
            }
            has_evicted |= is_in_use;
            self.give_up(
                &claim,
                "over_limit",
                Report::info("deleting nodeclaim over a limit").event("OverLimit").detail(detail),
            );
        }
    }

    /// Whether it has pods, or is where the pods of a node that is leaving are to go.
    fn is_in_use(&self, claim: &NodeClaim) -> bool {
        let mut promised = self.provisioning.promises.pods_of(&(&claim.metadata).into());
        let is_marked = self
            .cluster
            .node_of(claim)
            .is_some_and(|node| node.metadata.annotation(joiner_api::keys::DO_NOT_DISRUPT) == Some("true"));
        is_marked
            || self.cluster.pods_on(&claim.status.node_name).any(|pod| pod.is_reschedulable())
            || promised.any(|pod| self.cluster.pods.get(pod).is_some_and(|pod| pod.node.is_some()))
    }

    fn may_evict_for_limit(&self, claim: &NodeClaim) -> bool {
        let (Some(pool), Some(node)) = (self.cluster.pool_of(claim), self.cluster.node_of(claim)) else { return false };
        let pods: Vec<_> = self.cluster.pods_on(&node.metadata.name).cloned().collect();
        let reason = DisruptionReason::Underutilized;
        !self.is_paused()
            && !self.is_shifted(claim)
            && !self.disruption.is_busy_with(claim.pool())
            && self
                .available_disruptions(pool)
                .iter()
                .any(|(reason, nodes)| *reason != DisruptionReason::Empty && *nodes > 0)
            && self.protection(claim, node, &pods, reason).is_none()
            && self.exhausted_budget(claim, &pods, reason).is_none()
    }
}
