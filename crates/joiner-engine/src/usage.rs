//! What the nodes that are staying take of limits, caps and commitments.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_api::{NodeClaim, keys};
use joiner_model::limits::{Commitment, Footprint, Mix};
use joiner_model::{CapacityType, Catalog, Key, OfferingId, OfferingKey, Resources};

use crate::{Engine, names};

/// A node's part in a commitment.
#[derive(Clone, Copy)]
pub struct Cover {
    pub commitment: usize,
    pub amount: i64,
    /// What the discount takes off its bill, and off its price in decisions.
    pub rebate: f64,
    pub prepaid: f64,
}

#[derive(Default)]
pub struct Coverage {
    /// With what is left of each quantity.
    pub commitments: Vec<Commitment>,
    pub by_claim: BTreeMap<Key, Cover>,
}

impl Engine {
    pub(crate) fn is_staying(&self, claim: &NodeClaim) -> bool {
        !claim.metadata.is_deleting() && !self.disruption.is_removing(&claim.metadata.name)
    }

    /// What the claim was launched as, or is likeliest to be.
    pub(crate) fn offering_of(&self, claim: &NodeClaim) -> Option<(&Arc<Catalog>, OfferingId)> {
        let catalog = self.catalog_of(claim)?;
        let id = match claim.is_launched() {
            true => catalog.find(&OfferingKey::from_labels(&claim.metadata.labels)?)?,
            false => *self.choices(claim, catalog).first()?,
        };
        Some((catalog, id))
    }

    /// Dollars an hour before any commitment, once the claim is launched.
    pub(crate) fn price_of(&self, claim: &NodeClaim) -> Option<f64> {
        let (catalog, id) = self.offering_of(Some(claim).filter(|claim| claim.is_launched())?)?;
        Some(catalog.offerings[id].price)
    }

    /// The same, less its discount.
    pub(crate) fn bill_of(&self, claim: &NodeClaim, coverage: &Coverage) -> Option<f64> {
        Some(self.price_of(claim)? - coverage.by_claim.get(&(&claim.metadata).into()).map_or(0.0, |cover| cover.rebate))
    }

    /// An unlaunched claim counts as the largest and the dearest machine that it allows.
    pub(crate) fn footprint(&self, claim: &NodeClaim) -> Footprint {
        if claim.is_launched() {
            let mut capacity = Resources::from(&claim.status.capacity);
            let reported = self.cluster.node_of(claim).into_iter().flat_map(|node| node.capacity.iter());
            reported.for_each(|(name, amount)| capacity.set(name, amount));
            let is_spot = claim.metadata.label(keys::CAPACITY_TYPE) == Some(CapacityType::Spot.label());
            return Footprint { capacity, price: self.price_of(claim).unwrap_or(0.0), is_spot };
        }
        let (mut worst, Some(catalog)) = (Footprint::default(), self.catalog_of(claim)) else {
            return Footprint::default();
        };
        let most: f64 =
            claim.metadata.annotation(names::MAX_PRICE).and_then(|text| text.parse().ok()).unwrap_or(f64::MAX);
        for id in catalog.meeting(&claim.spec.requirements).ones() {
            worst.capacity.raise_to(&catalog.instance_type(id).capacity);
            worst.price = worst.price.max(catalog.offerings[id].price.min(most));
            worst.is_spot |= catalog.offerings[id].capacity_type == CapacityType::Spot;
        }
        worst
    }

    /// The capacity of the pool's nodes that are staying, with their number as `nodes`. Unlaunched claims count only in
    /// the `worst_case`.
    pub(crate) fn usage(&self, pool: &str, worst_case: bool) -> Resources {
        let (mut total, mut nodes) = (Resources::default(), 0);
        for claim in
            self.cluster.claims_in(pool).filter(|claim| self.is_staying(claim) && (worst_case || claim.is_launched()))
        {
            total += &self.footprint(claim).capacity;
            nodes += 1;
        }
        total.set("nodes", nodes);
        total
    }

    /// Each cap of the cluster with what is left of it. A node counts until it is deleted, as a command may be called off.
    pub(crate) fn cap_headroom(&self) -> Vec<(String, i64)> {
        let mut left: Vec<(String, i64)> =
            self.options.caps.iter().map(|(name, most)| (name.to_string(), *most)).collect();
        for claim in
            self.cluster.claims.values().filter(|claim| !self.options.caps.is_empty() && !claim.metadata.is_deleting())
        {
            let footprint = self.footprint(claim);
            left.iter_mut().for_each(|(name, left)| *left -= footprint.charge(name));
        }
        left
    }

    pub(crate) fn mix(&self, pool: &str) -> Option<Mix> {
        let mut mix = Mix { min_on_demand: self.pool_options(pool).min_on_demand?, on_demand: 0, spot: 0 };
        for footprint in
            self.cluster.claims_in(pool).filter(|claim| self.is_staying(claim)).map(|claim| self.footprint(claim))
        {
            mix.add(footprint.capacity.cpu, footprint.is_spot);
        }
        Some(mix)
    }

    /// AWS applies a discount to whichever instances match. Here the fullest nodes get it, so that what consolidation
    /// saves on the others counts in full.
    pub(crate) fn coverage(&self) -> Coverage {
        let mut found = Coverage { commitments: self.options.commitments.clone(), ..Coverage::default() };
        if found.commitments.is_empty() {
            return found;
        }
        let mut claims: Vec<&Arc<NodeClaim>> =
            self.cluster.claims.values().filter(|claim| self.is_staying(claim)).collect();
        claims.sort_by_cached_key(|claim| {
            let used: i64 = self.cluster.pods_on(&claim.status.node_name).map(|pod| pod.spec.requests.cpu).sum();
            -used.saturating_mul(100) / Resources::from(&claim.status.allocatable).cpu.max(1)
        });
        for claim in claims {
            let Some((catalog, id)) = self.offering_of(claim) else { continue };
            let matching = found
                .commitments
                .iter()
                .enumerate()
                .filter_map(|(at, each)| Some((at, each.amount(catalog, id)?, each.quantity)));
            let Some((commitment, amount, left)) = matching.min_by_key(|(_, amount, left)| (left < amount, *left <= 0))
            else {
                continue;
            };
            let covered =
                (catalog.offerings[id].price - catalog.node_cost) * left.clamp(0, amount) as f64 / amount as f64;
            let (rebate, prepaid) =
                (covered * found.commitments[commitment].discount, covered * (1.0 - Commitment::TOKEN_SHARE));
            found.commitments[commitment].quantity -= amount;
            found.by_claim.insert((&claim.metadata).into(), Cover { commitment, amount, rebate, prepaid });
        }
        found
    }
}
