//! The state of the cluster as gauges, and its changes as counts, timings and Events. Gauges are worked out when they
//! are asked for, so they take no memory in between.

mod conditions;
mod nodes;
mod offerings;
mod pods;

use joiner_model::{Resources, limits};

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
        self.cap_gauges(gauge);
        self.unreadable_gauges(gauge);
        if self.settings.observes_cluster_state {
            self.pool_gauges(gauge);
            self.node_gauges(gauge);
            self.condition_gauges(gauge);
        }
        if self.settings.observes_cluster_state && !self.settings.lean_metrics {
            self.pod_gauges(gauge);
        }
    }

    fn cap_gauges(&self, gauge: Gauges) {
        gauge("joiner_cluster_settings_invalid", &[], self.options.problems.len() as f64);
        for ((name, most), (_, left)) in self.options.caps.iter().zip(self.cap_headroom()) {
            let resource = match *name {
                limits::CLUSTER_NODES => "nodes",
                limits::CLUSTER_CPU => "cpu",
                _ => "usd_per_hour",
            };
            gauge("joiner_cluster_cap", &[("resource_type", resource)], limits::shown(name, *most));
            gauge("joiner_cluster_cap_usage", &[("resource_type", resource)], limits::shown(name, most - left));
        }
    }

    fn pool_gauges(&self, gauge: Gauges) {
        let coverage = self.coverage();
        for (index, (all, left)) in self.options.commitments.iter().zip(&coverage.commitments).enumerate() {
            let used = 1.0 - left.quantity.max(0) as f64 / all.quantity.max(1) as f64;
            gauge("joiner_commitment_used_ratio", &[("index", &index.to_string())], used);
        }
        for (key, pool) in &self.cluster.pools {
            let labels = [("nodepool", key.name())];
            by_resource(gauge, "karpenter_nodepools_usage", &labels, &self.usage(key.name(), false));
            by_resource(gauge, "karpenter_nodepools_limit", &labels, &Resources::from(&pool.spec.limits));
            let prices = self.cluster.claims_in(key.name()).filter_map(|claim| self.bill_of(claim, &coverage));
            gauge("karpenter_nodepools_cost_total", &labels, prices.fold(0.0, |sum, price| sum + price));
        }
    }
}
