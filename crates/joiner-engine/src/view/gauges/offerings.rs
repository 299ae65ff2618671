//! Makes the gauges for what the classes can launch, and at what price.

use std::collections::BTreeMap;

use joiner_model::CapacityType;

use super::Gauges;
use crate::view::View;

struct OfferingSeries {
    /// Whether any pool may launch the offering now.
    is_available: bool,
    price: f64,
}

struct TypeSeries {
    cpus: f64,
    mebibytes: f64,
}

impl View<'_> {
    pub(super) fn offering_gauges(&self, gauge: Gauges) {
        for (key, class) in self.supply.classes() {
            let Some(resolved) = class.resolved() else { continue };
            let labels = [("nodeclass", key.name())];
            for (name, value) in &resolved.gauges {
                gauge(name, &labels, *value);
            }
            gauge("joiner_prices_estimated", &labels, f64::from(resolved.price_problem.is_some()));
        }
        let mut offerings: BTreeMap<(&str, &str, CapacityType), OfferingSeries> = BTreeMap::new();
        let mut types: BTreeMap<&str, TypeSeries> = BTreeMap::new();
        let free = self.free_reservations();
        for (key, pool) in self.cluster.pools() {
            let Ok(class) = self.usable_class(&pool.class_ref().name) else { continue };
            let catalog = class.catalog;
            let mut available = catalog.all();
            self.remove_avoided(key.name(), &class, catalog, &mut available);
            for (id, offering) in catalog.offerings.iter().enumerate() {
                let name = catalog.instance_type(id).name.as_str();
                let series = offerings
                    .entry((name, &catalog.zones[offering.zone].name, offering.capacity_type))
                    .or_insert(OfferingSeries { is_available: false, price: offering.price });
                series.is_available |=
                    available.contains(id) && catalog.reservation(id).is_none_or(|each| free.get(&each.id) > Some(&0));
                // The labels have the nominal size, which is more than a node's capacity.
                let number = |key: Option<&str>| catalog.label(id, key?)?.parse().ok();
                let capacity = &catalog.instance_type(id).capacity;
                types.entry(name).or_insert_with(|| TypeSeries {
                    cpus: number(catalog.provider.labels.cpus).unwrap_or(capacity.cpu as f64 / 1000.0),
                    mebibytes: number(catalog.provider.labels.mebibytes).unwrap_or((capacity.memory >> 20) as f64),
                });
            }
        }
        for (name, series) in types {
            let labels = [("instance_type", name)];
            gauge("karpenter_cloudprovider_instance_type_cpu_cores", &labels, series.cpus);
            gauge("karpenter_cloudprovider_instance_type_memory_bytes", &labels, series.mebibytes * f64::from(1 << 20));
        }
        for ((name, zone, capacity_type), series) in offerings {
            let labels = [("instance_type", name), ("capacity_type", capacity_type.label()), ("zone", zone)];
            gauge("karpenter_cloudprovider_instance_type_offering_available", &labels, f64::from(series.is_available));
            gauge("karpenter_cloudprovider_instance_type_offering_price_estimate", &labels, series.price);
        }
    }
}
