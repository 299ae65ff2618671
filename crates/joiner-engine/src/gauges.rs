//! The state of the cluster, as metrics.

use joiner_model::Resources;

use crate::{Engine, Measure, Sample};

fn in_base_units(name: &str, amount: i64) -> f64 {
    amount as f64 / if name == "cpu" { 1000.0 } else { 1.0 }
}

impl Engine {
    pub fn gauges(&self) -> Vec<Sample> {
        let gauge =
            |name, labels: &[(&'static str, &str)], value: f64| Sample::new(Measure::Gauge, name, labels, value);
        let mut all = vec![
            gauge("karpenter_cluster_state_synced", &[], f64::from(self.is_synced())),
            gauge("karpenter_cluster_state_node_count", &[], self.cluster.nodes.len() as f64),
            gauge(
                "karpenter_scheduler_unschedulable_pods_count",
                &[("controller", "provisioner")],
                self.provisioning.unschedulable as f64,
            ),
            gauge("joiner_orphaned_instances", &[], self.collector.orphans as f64),
            gauge("joiner_collection_stopped", &[], f64::from(self.collector.orphans > self.settings.max_orphans)),
        ];
        for (key, pool) in &self.cluster.pools {
            let name = key.name();
            for (metric, amounts) in [
                ("karpenter_nodepools_usage", self.usage(name, false)),
                ("karpenter_nodepools_limit", Resources::from(&pool.spec.limits)),
            ] {
                let series = |(resource, amount): (&str, i64)| {
                    gauge(
                        metric,
                        &[("nodepool", name), ("resource_type", &resource.replace('-', "_"))],
                        in_base_units(resource, amount),
                    )
                };
                all.extend(amounts.iter().map(series));
            }
            let cost = self
                .cluster
                .claims_in(name)
                .filter_map(|claim| self.price_of(claim))
                .fold(0.0, |sum, price| sum + price);
            all.push(gauge("karpenter_nodepools_cost_total", &[("nodepool", name)], cost));
            for (scope, reason, until) in self.pools.get(key).iter().flat_map(|state| state.exclusions.entries()) {
                all.push(gauge(
                    "joiner_exclusion_expiry_timestamp_seconds",
                    &[("nodepool", name), ("scope", &scope), ("reason", reason)],
                    (until.0 / 1000) as f64,
                ));
            }
        }
        all.extend(self.disruption_gauges());
        all
    }
}
