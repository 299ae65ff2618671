//! What the classes can launch, and at what price.

use std::collections::BTreeMap;

use joiner_model::CapacityType;

use super::Gauges;
use crate::Engine;

impl Engine {
    pub(super) fn offering_gauges(&self, gauge: Gauges) {
        for (key, resolved) in self.classes.iter().filter_map(|(key, state)| Some((key, state.resolved()?))) {
            let labels = [("nodeclass", key.name())];
            gauge("karpenter_ec2nodeclasses_userdata_bytes", &labels, resolved.user_data_bytes as f64);
            gauge("joiner_prices_estimated", &labels, f64::from(resolved.price_problem.is_some()));
        }
        let mut offerings: BTreeMap<(&str, &str, CapacityType), (bool, f64)> = BTreeMap::new();
        let mut types: BTreeMap<&str, [Option<f64>; 2]> = BTreeMap::new();
        let free = self.free_reservations();
        for (key, pool) in &self.cluster.pools {
            let Ok(class) = self.usable_class(&pool.class_ref().name) else { continue };
            let (catalog, mut available) = (class.catalog, class.catalog.all());
            self.pools
                .get(key)
                .into_iter()
                .for_each(|state| state.exclusions.apply(catalog, &class.resolved.status.subnets, &mut available));
            self.avoid_shifted_zones(catalog, &mut available);
            for (id, offering) in catalog.offerings.iter().enumerate() {
                let name = catalog.instance_type(id).name.as_str();
                let (is_available, _) = offerings
                    .entry((name, &catalog.zones[offering.zone].name, offering.capacity_type))
                    .or_insert((false, offering.price));
                *is_available |=
                    available.contains(id) && catalog.reservation(id).is_none_or(|each| free.get(&each.id) > Some(&0));
                let sizes = ["karpenter.k8s.aws/instance-cpu", "karpenter.k8s.aws/instance-memory"];
                types.entry(name).or_insert_with(|| sizes.map(|key| catalog.label(id, key)?.parse().ok()));
            }
        }
        for (name, [cpus, mebibytes]) in types {
            let labels = [("instance_type", name)];
            gauge("karpenter_cloudprovider_instance_type_cpu_cores", &labels, cpus.unwrap_or(0.0));
            gauge(
                "karpenter_cloudprovider_instance_type_memory_bytes",
                &labels,
                mebibytes.unwrap_or(0.0) * f64::from(1 << 20),
            );
        }
        for ((name, zone, capacity_type), (is_available, price)) in offerings {
            let labels = [("instance_type", name), ("capacity_type", capacity_type.label()), ("zone", zone)];
            gauge("karpenter_cloudprovider_instance_type_offering_available", &labels, f64::from(is_available));
            gauge("karpenter_cloudprovider_instance_type_offering_price_estimate", &labels, price);
        }
    }
}
