//! The state of the cluster as gauges, and its changes as counts, timings and Events. Gauges are worked out when they
//! are asked for, so they take no memory in between.

mod conditions;
mod nodes;
mod offerings;
mod pods;

use joiner_model::Resources;

pub use self::pods::PodClocks;
use crate::Engine;

/// Takes a gauge's name, labels and value.
pub type Gauges<'a> = &'a mut dyn FnMut(&str, &[(&str, &str)], f64);

/// One series for each resource.
fn by_resource(gauge: Gauges, name: &str, labels: &[(&str, &str)], amounts: &Resources) {
    for (resource, amount) in amounts.iter() {
        let resource_type = resource.to_lowercase().replace('-', "_");
        let in_base_units = amount as f64 / if resource == "cpu" { 1000.0 } else { 1.0 };
        gauge(name, &[labels, &[("resource_type", &resource_type)]].concat(), in_base_units);
    }
}

impl Engine {
    pub fn gauges(&self, gauge: Gauges) {
        let unsynced = if self.is_synced() { 0.0 } else { self.now.since(self.started).as_secs_f64() };
        gauge("karpenter_cluster_state_synced", &[], f64::from(self.is_synced()));
        gauge("karpenter_cluster_state_unsynced_time_seconds", &[], unsynced);
        gauge("karpenter_cluster_state_node_count", &[], self.cluster.nodes.len() as f64);
        gauge("joiner_orphaned_instances", &[], self.collector.orphans as f64);
        gauge("joiner_collection_stopped", &[], f64::from(self.collector.orphans > self.settings.max_orphans));
        for (key, state) in &self.pools {
            for (scope, reason, until) in state.exclusions.entries() {
                let labels = [("nodepool", key.name()), ("scope", &scope), ("reason", reason)];
                gauge("joiner_exclusion_expiry_timestamp_seconds", &labels, (until.0 / 1000) as f64);
            }
        }
        self.scheduler_gauges(gauge);
        self.disruption_gauges(gauge);
        self.offering_gauges(gauge);
        self.shadow_gauges(gauge);
        if self.settings.observes_cluster_state {
            self.pool_gauges(gauge);
            self.node_gauges(gauge);
            self.condition_gauges(gauge);
        }
        if self.settings.observes_cluster_state && !self.settings.lean_metrics {
            self.pod_gauges(gauge);
        }
    }

    fn pool_gauges(&self, gauge: Gauges) {
        for (key, pool) in &self.cluster.pools {
            let labels = [("nodepool", key.name())];
            by_resource(gauge, "karpenter_nodepools_usage", &labels, &self.usage(key.name(), false));
            by_resource(gauge, "karpenter_nodepools_limit", &labels, &Resources::from(&pool.spec.limits));
            let prices = self.cluster.claims_in(key.name()).filter_map(|claim| self.price_of(claim));
            gauge("karpenter_nodepools_cost_total", &labels, prices.fold(0.0, |sum, price| sum + price));
        }
    }
}
