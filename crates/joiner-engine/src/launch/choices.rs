//! What a claim may be launched as now, or why it must be given up.

use std::collections::BTreeSet;

use joiner_api::{Labels, NodeClaim, Requirement, Template, keys};
use joiner_model::{CapacityType, Catalog, Kind, Offering, OfferingId, Resources, Zone};

use crate::cloud::{Cause, LaunchSpec};
use crate::pools::{ROOMY_SUBNET, pool_hash};
use crate::reservations::reservation_of;
use crate::{Engine, Report, names};

const MAX_TYPES: usize = 60;

pub fn are_alike(a: &LaunchSpec, b: &LaunchSpec) -> bool {
    a.machines == b.machines
        && a.is_ranked == b.is_ranked
        && a.labels == b.labels
        && a.taints == b.taints
        && (&a.devices, a.min_values_relaxed) == (&b.devices, b.min_values_relaxed)
        && a.class.metadata.uid == b.class.metadata.uid
}

impl Engine {
    /// The offerings that suit an unlaunched claim and are not being avoided, cheapest first.
    pub(crate) fn choices(&self, claim: &NodeClaim, catalog: &Catalog) -> Vec<OfferingId> {
        let pool = self.cluster.pool_of(claim);
        let of_pool: Vec<Requirement> = pool
            .iter()
            .flat_map(|pool| pool.spec.template.spec.requirements.iter().cloned())
            .map(Requirement::canonical)
            .collect();
        let of_claim: Vec<Requirement> = claim.spec.requirements.iter().cloned().map(Requirement::canonical).collect();
        let mut allowed = catalog.meeting(of_claim.iter().chain(&of_pool));
        let class = self.usable_class(&claim.spec.node_class_ref.name).ok();
        if let (Some(state), Some(class)) = (self.pools.get(&claim.pool().into()), &class) {
            state.exclusions.apply(catalog, &class.resolved.status.subnets, &mut allowed);
        }
        self.avoid_shifted_zones(catalog, &mut allowed);
        // A claim that holds a reservation has been counted against it already.
        if !catalog.reservations.is_empty() && reservation_of(claim).is_none() {
            let free = self.free_reservations();
            let is_spent =
                |id: &OfferingId| catalog.reservation(*id).is_some_and(|each| free.get(&each.id) <= Some(&0));
            allowed.clone().ones().filter(is_spent).for_each(|id| allowed.remove(id));
        }
        let requests = Resources::from(&claim.spec.resources.requests);
        let max_price: Option<f64> = claim.metadata.annotation(names::MAX_PRICE).and_then(|text| text.parse().ok());
        let suits = |id: &OfferingId| {
            requests.fits_in(&catalog.instance_type(*id).allocatable)
                && max_price.is_none_or(|most| catalog.offerings[*id].price <= most)
        };
        let mut found: Vec<OfferingId> = allowed.ones().filter(suits).collect();
        found.sort_by(|a, b| catalog.offerings[*a].price.total_cmp(&catalog.offerings[*b].price));
        // One request can name only one reservation.
        if let Some(reserved) = found.iter().find(|id| catalog.reservation(**id).is_some()) {
            return vec![*reserved];
        }
        let on_demand =
            found.iter().map(|id| catalog.offerings[*id]).find(|each| each.capacity_type == CapacityType::OnDemand);
        let mut prefer = |test: &dyn Fn(&OfferingId) -> bool| {
            if found.iter().any(test) {
                found.retain(test);
            }
        };
        // A claim that Joiner planned lists only what it wants. Any other is read as Karpenter would read it.
        if max_price.is_none() && claim.spec.requirements.iter().all(|test| test.min_values.is_none()) {
            prefer(&|id| !catalog.instance_type(*id).exotic);
            let is_overpriced = |spot: Offering| on_demand.is_some_and(|cheapest| spot.price > cheapest.price);
            prefer(&|id| {
                catalog.offerings[*id].capacity_type != CapacityType::Spot || !is_overpriced(catalog.offerings[*id])
            });
        }
        // Pods may get their addresses elsewhere, so a low count never blocks a launch.
        let addresses = |zone: &Zone| class.as_ref().map_or(0, |class| class.addresses_in(&zone.name));
        let addresses: Vec<i64> = catalog.zones.iter().map(addresses).collect();
        for wanted in [requests.pods + 1, ROOMY_SUBNET] {
            prefer(&|id| addresses[catalog.offerings[*id].zone] >= wanted);
        }
        let state = self.pools.get(&claim.pool().into());
        for discouraged in state.into_iter().flat_map(|state| state.startups.discouraged_offerings(catalog)) {
            prefer(&|id| !discouraged.contains(*id));
        }
        prefer(&|id| catalog.offerings[*id].capacity_type == CapacityType::Spot);
        let mut types = BTreeSet::new();
        found.retain(|id| {
            let instance_type = catalog.offerings[*id].instance_type;
            types.contains(&instance_type) || types.len() < MAX_TYPES && types.insert(instance_type)
        });
        found
    }

    /// Why an edit of its pool forbids an unlaunched claim.
    pub(crate) fn forbidden_by_pool(&self, claim: &NodeClaim) -> Option<&'static str> {
        let pool = self.cluster.pool_of(claim)?;
        let meta = &claim.metadata;
        let catalog = self.catalog_of(claim)?;
        let tests: Vec<Requirement> =
            pool.spec.template.spec.requirements.iter().cloned().map(Requirement::canonical).collect();
        let has_old_template = meta.annotation(keys::POOL_HASH_VERSION) == Some(Template::HASH_VERSION)
            && meta.annotation(keys::POOL_HASH) != Some(&pool_hash(pool));
        if has_old_template || pool.metadata.is_deleting() {
            Some("its NodePool's template has changed")
        } else if !tests.iter().all(|test| catalog.decides(&test.key) || test.matches(&meta.labels))
            || catalog.meeting(tests.iter().chain(&claim.spec.requirements)).is_clear()
        {
            Some("no instance type meets both its requirements and its NodePool's")
        } else {
            None
        }
    }

    /// `None` if the claim must wait, or has been given up so that its pods can be planned again.
    pub(super) fn needs_or_cancel(&mut self, claim: &NodeClaim) -> Option<LaunchSpec> {
        if claim.metadata.is_deleting()
            || !claim.metadata.has_finalizer(keys::FINALIZER)
            || self.forbidden_by_pool(claim).is_some()
        {
            return None;
        }
        self.pool_state(claim.pool());
        let class = match self.usable_class(&claim.spec.node_class_ref.name) {
            Ok(class) => class,
            Err(class) if class.is_pending => return None,
            Err(class) => {
                self.give_up(claim, "nodeclass_not_ready", Report::info("cancelled nodeclaim").detail(class.message));
                return None;
            }
        };
        let catalog = self.catalog_of(claim)?;
        let choices = self.choices(claim, catalog);
        let (is_ranked, _) = self.overlays.applied(claim.pool(), &choices);
        let mut machines: Vec<_> = choices.into_iter().map(|id| catalog.offering_key(id)).collect();
        let exclusions = &self.pools.get(&claim.pool().into())?.exclusions;
        let Some(cheapest) = machines.first().cloned() else {
            let failure =
                self.launches.progress.get(&(&claim.metadata).into()).and_then(|progress| progress.failure.as_ref());
            let is_capacity = failure
                .is_none_or(|failure| !matches!(failure.cause, Cause::TypeDenied | Cause::ActionDenied | Cause::Other));
            let detail =
                failure.map_or("no offering that it allows is available", |failure| &failure.message).to_owned();
            let (metric, event) = if is_capacity {
                ("insufficient_capacity", "InsufficientCapacityError")
            } else {
                ("launch_failed", "LaunchFailed")
            };
            self.give_up(
                claim,
                metric,
                Report::error("failed launching nodeclaim")
                    .about(Kind::NodeClaim, &claim.metadata)
                    .event(event)
                    .detail(detail),
            );
            return None;
        };
        if let Some(denials) = exclusions.denials.get(&cheapest.capacity_type) {
            let is_proven = denials.is_known_good(&cheapest.instance_type);
            machines.retain(|each| {
                each.instance_type == cheapest.instance_type || is_proven && denials.is_known_good(&each.instance_type)
            });
        }
        let mut labels = claim.metadata.labels.clone();
        labels.extend(chosen_options(claim, class.catalog));
        labels.insert(keys::CAPACITY_TYPE.into(), cheapest.capacity_type.label().into());
        let taints = [&claim.spec.taints[..], &claim.spec.startup_taints].concat();
        let mut resolved = joiner_api::Ec2NodeClass::clone(class.class);
        resolved.status = class.resolved.status.clone();
        resolved.status.subnets.sort_by_key(|subnet| -class.free_addresses(&subnet.id));
        let (requests, mut devices) = (Resources::from(&claim.spec.resources.requests), Resources::default());
        [keys::EFA, keys::ENCLAVE_SLOTS].into_iter().for_each(|name| devices.set(name, requests.get(name).min(1)));
        Some(LaunchSpec {
            class: resolved.into(),
            labels,
            taints,
            machines,
            is_ranked,
            full_subnets: exclusions.full_subnets(),
            devices,
            min_values_relaxed: claim.metadata.annotation(keys::MIN_VALUES_RELAXED) == Some("true"),
        })
    }

    /// What a machine will have for this claim: EFA interfaces are there only if someone asked for them.
    pub(crate) fn as_launched(&self, claim: &NodeClaim, amounts: &Resources) -> Resources {
        let (mut amounts, class) =
            (amounts.clone(), self.cluster.classes.get(&claim.spec.node_class_ref.name.as_str().into()));
        if !claim.spec.resources.requests.contains_key(keys::EFA)
            && class.is_none_or(|class| class.spec.interfaces().is_empty())
        {
            amounts.set(keys::EFA, 0);
        }
        amounts
    }
}

/// The tenancy and partition that the claim's requirements ask for.
pub(super) fn chosen_options(claim: &NodeClaim, catalog: &Catalog) -> Labels {
    let chosen = |(key, values): (&&str, &Vec<String>)| {
        let tests: Vec<&Requirement> = claim.spec.requirements.iter().filter(|test| test.key == *key).collect();
        let value =
            values.iter().find(|value| !tests.is_empty() && tests.iter().all(|test| test.admits(Some(value))))?;
        Some((key.to_string(), value.clone()))
    };
    catalog.options.iter().filter_map(chosen).collect()
}
