//! Adds up what the nodes take of limits, caps and commitments. `snapshot` passes what is left on to the solver.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_api::{NodeClaim, keys};
use joiner_model::limits::{Commitment, Footprint, Mix};
use joiner_model::{CapacityType, Catalog, Key, OfferingId, OfferingKey, Resources, limits};

use crate::objects::claims::max_price;
use crate::options::cluster::Cap;
use crate::view::View;

/// A node's part in a commitment.
#[derive(Clone, Copy)]
pub struct Cover {
    /// An index into the cluster's commitments.
    pub commitment: usize,
    pub amount: i64,
    /// What the discount takes off the node's bill.
    pub rebate: f64,
    /// What is paid for in any case, and so comes off the node's price in decisions.
    pub prepaid: f64,
}

#[derive(Default)]
pub struct Coverage {
    /// Each commitment has what is left of its quantity.
    pub commitments: Vec<Commitment>,
    pub by_claim: BTreeMap<Key, Cover>,
}

/// A cap on the whole cluster, in the unit that users write it in.
pub struct CapUsage {
    pub name: &'static str,
    pub used: f64,
    pub max: f64,
}

impl<'a> View<'a> {
    /// What the claim was launched as, or is likeliest to be.
    pub fn offering_of(&self, claim: &NodeClaim) -> Option<(&'a Arc<Catalog>, OfferingId)> {
        let catalog = self.catalog_of(claim)?;
        let id = if claim.is_launched() {
            catalog.find(&OfferingKey::from_labels(&claim.metadata.labels, self.provider())?)?
        } else {
            *self.launch_choices(claim, catalog).first()?
        };
        Some((catalog, id))
    }

    /// What a launched claim costs in dollars an hour, before any commitment. If its class can no longer launch the like,
    /// that is the cloud's own price, with no overlay.
    pub fn price_of(&self, claim: &NodeClaim) -> Option<f64> {
        if !claim.is_launched() {
            return None;
        }
        if let Some((catalog, id)) = self.offering_of(claim) {
            return Some(catalog.offerings[id].price);
        }
        let offering = OfferingKey::from_labels(&claim.metadata.labels, self.provider())?;
        let price_list = self.supply.classes().values().find_map(|class| class.resolved()?.price_list.as_ref())?;
        price_list.price(&offering)
    }

    /// The claim's price, less its discount.
    pub fn bill_of(&self, claim: &NodeClaim, coverage: &Coverage) -> Option<f64> {
        Some(
            self.price_of(claim)?
                - coverage.by_claim.get(&Key::from(&claim.metadata)).map_or(0.0, |cover| cover.rebate),
        )
    }

    /// Returns what the claim counts for against limits. An unlaunched claim counts as the largest and the most
    /// expensive offering that it allows.
    pub fn footprint(&self, claim: &NodeClaim) -> Footprint {
        if claim.is_launched() {
            let capacity = self.launched_capacity(claim);
            let is_spot = claim.metadata.label(keys::CAPACITY_TYPE) == Some(CapacityType::Spot.label());
            return Footprint { capacity, price: self.price_of(claim).unwrap_or(0.0), is_spot };
        }
        let mut worst = Footprint::default();
        let Some(catalog) = self.catalog_of(claim) else { return worst };
        let max_price = max_price(claim).unwrap_or(f64::MAX);
        for id in catalog.meeting(claim.spec.requirements.iter()).ones() {
            worst.capacity.raise_to(&catalog.instance_type(id).capacity);
            worst.price = worst.price.max(catalog.offerings[id].price.min(max_price));
            worst.is_spot |= catalog.offerings[id].capacity_type == CapacityType::Spot;
        }
        worst
    }

    /// What the node reports, and for the rest what its claim predicted.
    fn launched_capacity(&self, claim: &NodeClaim) -> Resources {
        let mut capacity = Resources::from(&claim.status.capacity);
        if let Some(node) = self.cluster.node_of(claim) {
            for (name, amount) in node.capacity.iter() {
                capacity.set(name, amount);
            }
        }
        capacity
    }

    pub fn staying_claims<'p>(&self, pool: &'p str) -> impl Iterator<Item = &'a Arc<NodeClaim>> + use<'a, 'p> {
        let view = *self;
        self.cluster.claims_in(pool).filter(move |claim| view.is_staying(claim))
    }

    /// The capacity of the pool's launched nodes that are staying, with their number as `nodes`.
    pub fn usage(&self, pool: &str) -> Resources {
        self.total_capacity(self.staying_claims(pool).filter(|claim| claim.is_launched()))
    }

    /// Returns the pool's usage, with the most that its unlaunched claims may add.
    pub fn worst_case_usage(&self, pool: &str) -> Resources {
        self.total_capacity(self.staying_claims(pool))
    }

    fn total_capacity(&self, claims: impl Iterator<Item = &'a Arc<NodeClaim>>) -> Resources {
        let mut total = Resources::default();
        let mut nodes = 0;
        for claim in claims {
            total += &if claim.is_launched() { self.launched_capacity(claim) } else { self.footprint(claim).capacity };
            nodes += 1;
        }
        total.set("nodes", nodes);
        total
    }

    /// Each cap of the cluster with what is left of it. A node counts until it is deleted, as a command may be called
    /// off.
    pub fn cap_headroom(&self) -> Vec<(String, i64)> {
        let mut headroom: Vec<(String, i64)> =
            self.supply.options().caps.iter().map(|cap| (cap.name.to_owned(), cap.max)).collect();
        if headroom.is_empty() {
            return headroom;
        }
        for claim in self.cluster.claims().values().filter(|claim| !claim.metadata.is_deleting()) {
            let footprint = self.footprint(claim);
            for (name, left) in &mut headroom {
                *left -= footprint.charge(name);
            }
        }
        headroom
    }

    pub fn cap_usage(&self) -> Vec<CapUsage> {
        let caps = self.supply.options().caps.iter().zip(self.cap_headroom());
        caps.map(|(&Cap { name, max }, (_, left))| CapUsage {
            name,
            used: limits::shown(name, max - left),
            max: limits::shown(name, max),
        })
        .collect()
    }

    /// The pool's processors on spot and on demand, if it has asked for a share on demand.
    pub fn mix(&self, pool: &str) -> Option<Mix> {
        let mut mix = Mix { min_on_demand: self.pool_options(pool).min_on_demand?, on_demand: 0, spot: 0 };
        for claim in self.staying_claims(pool) {
            let footprint = self.footprint(claim);
            mix.add(footprint.capacity.cpu, footprint.is_spot);
        }
        Some(mix)
    }

    /// The cloud applies a discount to whichever instances match. Here the fullest nodes get it, so that what
    /// consolidation saves on the others counts in full.
    pub fn coverage(&self) -> Coverage {
        let mut found = Coverage { commitments: self.supply.options().commitments.clone(), ..Coverage::default() };
        if found.commitments.is_empty() {
            return found;
        }
        let mut claims: Vec<&Arc<NodeClaim>> =
            self.cluster.claims().values().filter(|claim| self.is_staying(claim)).collect();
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
