//! Says what a claim may be launched as now, or why it cannot be. `controllers::launch` makes its requests from that.

use std::collections::BTreeSet;

use joiner_api::{NodeClaim, Requirement, Template, keys};
use joiner_model::{CapacityType, Catalog, Offering, OfferingId, OfferingKey, Resources, Zone};

use crate::cloud::LaunchSpec;
use crate::names;
use crate::objects::claims::{chosen_options, class_name, device_drivers, max_price, reservation_of};
use crate::objects::pools::pool_hash;
use crate::state::supply::exclusions::Exclusions;
use crate::view::View;
use crate::view::classes::UsableClass;
use crate::view::snapshot::ROOMY_SUBNET;

/// One request names at most this many instance types.
const MAX_TYPES: usize = 60;
/// What is asked for beside a first choice costs at most this many times as much, with its risk weighed in.
const NEAR_FIRST_CHOICE: f64 = 1.25;

/// Why no request can be made for a claim.
pub enum NoLaunch {
    /// The claim or its class is not ready, or the claim is about to be deleted.
    NotYet,
    /// The message says what is wrong with the class.
    ClassUnusable(String),
    /// Every offering that suits the claim is being avoided.
    NoOffering,
}

/// Keeps only the offerings that pass the test, unless none does.
fn prefer(offerings: &mut Vec<OfferingId>, test: impl Fn(&OfferingId) -> bool) {
    if offerings.iter().any(&test) {
        offerings.retain(test);
    }
}

/// A claim that Joiner planned lists only what it wants. Any other claim is read as Karpenter would read it.
fn prefer_as_karpenter(offerings: &mut Vec<OfferingId>, catalog: &Catalog) {
    let on_demand =
        offerings.iter().map(|id| catalog.offerings[*id]).find(|each| each.capacity_type == CapacityType::OnDemand);
    let is_overpriced = |offering: Offering| {
        offering.capacity_type == CapacityType::Spot
            && on_demand.is_some_and(|cheapest| offering.price > cheapest.price)
    };
    prefer(offerings, |id| !catalog.instance_type(*id).exotic);
    prefer(offerings, |id| !is_overpriced(catalog.offerings[*id]));
}

/// While the claim's first choice is to be had, nothing cheaper is asked for, and nothing in another zone. Types of a
/// near price stay, since a cloud that chooses spot by its spare capacity needs some to choose from. If all of these
/// fail, the next request has the rest. The first choice gives way to a `minValues` that they would miss.
fn prefer_first_choice(offerings: &mut Vec<OfferingId>, claim: &NodeClaim, catalog: &Catalog) {
    let Some((instance_type, zone)) =
        claim.metadata.annotation(names::FIRST_CHOICE).and_then(|text| text.split_once('/'))
    else {
        return;
    };
    let is_first =
        |id: &&OfferingId| catalog.instance_type(**id).name == instance_type && catalog.zone_name(**id) == zone;
    let Some(&first_id) = offerings.iter().find(is_first) else { return };
    let first = catalog.offerings[first_id];
    let mut kept = offerings.clone();
    kept.retain(|id| {
        catalog.offerings[*id].zone == first.zone
            && catalog.offerings[*id].price >= first.price
            && catalog.weighed_price(*id) <= NEAR_FIRST_CHOICE * catalog.weighed_price(first_id)
    });
    let keeps_min_values = claim.spec.requirements.iter().all(|test| {
        let values: BTreeSet<_> = kept.iter().map(|id| catalog.label(*id, &test.key)).collect();
        test.min_values.is_none_or(|wanted| values.len() >= wanted)
    });
    if keeps_min_values {
        *offerings = kept;
    }
}

impl View<'_> {
    /// The offerings to ask for, cheapest first.
    pub fn launch_choices(&self, claim: &NodeClaim, catalog: &Catalog) -> Vec<OfferingId> {
        let class = self.usable_class(class_name(claim)).ok();
        let mut found = self.suitable_offerings(claim, class.as_ref(), catalog);
        // One request can name only one reservation.
        if let Some(reserved) = found.iter().find(|id| catalog.reservation(**id).is_some()) {
            return vec![*reserved];
        }
        if max_price(claim).is_none() && claim.spec.requirements.iter().all(|test| test.min_values.is_none()) {
            prefer_as_karpenter(&mut found, catalog);
        }
        // Pods may get their addresses elsewhere, so a low count never blocks a launch.
        let addresses = |zone: &Zone| class.as_ref().map_or(0, |class| class.addresses_in(&zone.name));
        let addresses: Vec<i64> = catalog.zones.iter().map(addresses).collect();
        for wanted in [Resources::from(&claim.spec.resources.requests).pods + 1, ROOMY_SUBNET] {
            prefer(&mut found, |id| addresses[catalog.offerings[*id].zone] >= wanted);
        }
        if let Some(pool) = self.supply.pool(claim.pool()) {
            for discouraged in pool.startups.discouraged_offerings(catalog) {
                prefer(&mut found, |id| !discouraged.contains(*id));
            }
        }
        prefer(&mut found, |id| catalog.offerings[*id].capacity_type == CapacityType::Spot);
        prefer_first_choice(&mut found, claim, catalog);
        let mut types = BTreeSet::new();
        found.retain(|id| {
            let instance_type = catalog.offerings[*id].instance_type;
            types.contains(&instance_type) || types.len() < MAX_TYPES && types.insert(instance_type)
        });
        found
    }

    /// The offerings that suit the claim and its pool and are not being avoided, cheapest first.
    fn suitable_offerings(&self, claim: &NodeClaim, class: Option<&UsableClass>, catalog: &Catalog) -> Vec<OfferingId> {
        let of_pool = self.cluster.pool_of(claim).map_or(&[][..], |pool| &pool.spec.template.spec.requirements);
        let tests: Vec<Requirement> =
            claim.spec.requirements.iter().chain(of_pool).cloned().map(Requirement::canonical).collect();
        let mut allowed = catalog.meeting(&tests);
        match class {
            Some(class) => self.remove_avoided(claim.pool(), class, catalog, &mut allowed),
            None => self.supply.closed_zones.remove_from(catalog, &mut allowed),
        }
        let requests = Resources::from(&claim.spec.resources.requests);
        let max_price = max_price(claim);
        let suits = |id: &OfferingId| {
            requests.fits_in(&catalog.instance_type(*id).allocatable)
                && max_price.is_none_or(|max| catalog.offerings[*id].price <= max)
        };
        let mut found: Vec<OfferingId> = allowed.ones().filter(suits).collect();
        // A claim that holds a reservation has been counted against it already.
        if !catalog.reservations.is_empty() && reservation_of(claim, self.provider()).is_none() {
            let free = self.free_reservations();
            found.retain(|id| catalog.reservation(*id).is_none_or(|each| free.get(&each.id) > Some(&0)));
        }
        found.sort_by(|a, b| catalog.offerings[*a].price.total_cmp(&catalog.offerings[*b].price));
        found
    }

    /// Why an edit of its pool forbids an unlaunched claim.
    pub fn forbidden_by_pool(&self, claim: &NodeClaim) -> Option<&'static str> {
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
            || catalog.meeting(tests.iter().chain(claim.spec.requirements.iter())).is_clear()
        {
            Some("no instance type meets both its requirements and its NodePool's")
        } else {
            None
        }
    }

    /// Says what to ask the cloud for, to launch this claim now.
    pub fn launch_spec(&self, claim: &NodeClaim) -> Result<LaunchSpec, NoLaunch> {
        let meta = &claim.metadata;
        if meta.unknown_value_problem().is_some() {
            return Err(NoLaunch::NotYet);
        }
        if meta.is_deleting() || !meta.has_finalizer(keys::FINALIZER) || self.forbidden_by_pool(claim).is_some() {
            return Err(NoLaunch::NotYet);
        }
        let class = match self.usable_class(class_name(claim)) {
            Ok(class) => class,
            Err(class) if class.is_pending => return Err(NoLaunch::NotYet),
            Err(class) => return Err(NoLaunch::ClassUnusable(class.message)),
        };
        let catalog = self.catalog_of(claim).ok_or(NoLaunch::NotYet)?;
        let choices = self.launch_choices(claim, catalog);
        let mut machines: Vec<OfferingKey> = choices.iter().map(|id| catalog.offering_key(*id)).collect();
        let cheapest = machines.first().cloned().ok_or(NoLaunch::NoOffering)?;
        let exclusions = self.supply.pool(claim.pool()).map(|pool| &pool.exclusions);
        // One denied type can fail a whole request, so after a denial an unproven type is asked for alone.
        if let Some(denials) = exclusions.and_then(|exclusions| exclusions.denials(cheapest.capacity_type)) {
            let is_proven = denials.is_known_good(&cheapest.instance_type);
            machines.retain(|each| {
                each.instance_type == cheapest.instance_type || is_proven && denials.is_known_good(&each.instance_type)
            });
        }
        let mut labels = meta.labels.clone();
        labels.extend(chosen_options(claim, class.catalog));
        labels.insert(keys::CAPACITY_TYPE.into(), cheapest.capacity_type.label().into());
        let full_subnets = exclusions.map(Exclusions::full_subnets).unwrap_or_default();
        let mut subnets: Vec<String> = class.resolved.subnets.iter().map(|subnet| subnet.id.clone()).collect();
        subnets.retain(|id| !full_subnets.contains(id));
        subnets.sort_by_key(|id| -class.free_addresses(id));
        let requests = Resources::from(&claim.spec.resources.requests);
        let mut devices = Resources::default();
        for name in self.provider().launch_resources {
            devices.set(name, requests.get(name).min(1));
        }
        for (driver, name) in self.provider().driver_resources {
            if device_drivers(claim).any(|requested| requested == *driver) {
                devices.set(name, 1);
            }
        }
        Ok(LaunchSpec {
            class: class.class.clone(),
            status: class.resolved.status.clone(),
            labels,
            taints: [&claim.spec.taints[..], &claim.spec.startup_taints].concat(),
            machines,
            is_ranked: self.supply.overlays.marks(claim.pool(), &choices).is_repriced,
            subnets,
            devices,
            min_values_relaxed: meta.annotation(keys::MIN_VALUES_RELAXED) == Some("true"),
            last_good_images: self.last_good_images(claim.pool(), class.resolved).cloned(),
        })
    }

    /// What a machine will have for this claim. An optional resource is there only if someone asked for it.
    pub fn as_launched(&self, claim: &NodeClaim, amounts: &Resources) -> Resources {
        let provider = self.provider();
        let class = self.cluster.classes().get(class_name(claim));
        let mut amounts = amounts.clone();
        for name in provider.optional_resources {
            let is_provided = class.is_some_and(|class| (provider.class_provides)(class, name));
            if !is_provided && !claim.spec.resources.requests.contains_key(*name) {
                amounts.set(name, 0);
            }
        }
        amounts
    }
}
