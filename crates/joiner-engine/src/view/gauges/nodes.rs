//! Makes the gauges for each node's size and load.

use joiner_model::Resources;

use super::{Gauges, by_resource};
use crate::view::View;

/// A well-known label such as `topology.kubernetes.io/zone` is shown under its last part.
fn short_name(key: &str) -> String {
    key.rsplit('/').next().unwrap_or_default().replace('-', "_")
}

impl View<'_> {
    pub(super) fn node_gauges(&self, gauge: Gauges) {
        let mut all_requests = Resources::default();
        let mut all_room = Resources::default();
        for node in self.cluster.nodes().values() {
            let meta = &node.metadata;
            let well_known = meta.labels.iter().filter(|(key, _)| (self.provider().labels.is_well_known)(key));
            let named: Vec<(String, &str)> = well_known.map(|(key, value)| (short_name(key), value.as_str())).collect();
            let mut labels = vec![
                ("node_name", meta.name.as_str()),
                ("managed", if node.is_managed(self.provider()) { "true" } else { "false" }),
            ];
            labels.extend(named.iter().map(|(key, value)| (key.as_str(), *value)));
            let pods = || self.cluster.pods_on(&meta.name);
            let daemons = || pods().filter(|pod| pod.is_daemon());
            let requests: Resources = pods().map(|pod| &pod.spec.requests).sum();
            let mut overhead = Resources::default();
            for (name, amount) in node.capacity.iter() {
                overhead.set(name, amount - node.allocatable.get(name));
            }
            for (name, amounts) in [
                ("karpenter_nodes_allocatable", &node.allocatable),
                ("karpenter_nodes_total_pod_requests", &requests),
                ("karpenter_nodes_total_pod_limits", &pods().map(|pod| &pod.metrics_info.limits).sum()),
                ("karpenter_nodes_total_daemon_requests", &daemons().map(|pod| &pod.spec.requests).sum()),
                ("karpenter_nodes_total_daemon_limits", &daemons().map(|pod| &pod.metrics_info.limits).sum()),
                ("karpenter_nodes_system_overhead", &overhead),
            ] {
                by_resource(gauge, name, &labels, amounts);
            }
            gauge("karpenter_nodes_current_lifetime_seconds", &labels, self.now.since(meta.created()).as_secs_f64());
            all_requests += &requests;
            all_room += &node.allocatable;
        }
        for (name, room) in all_room.iter() {
            let labels = [("resource_type", &*name.to_lowercase().replace('-', "_"))];
            gauge(
                "karpenter_cluster_utilization_percent",
                &labels,
                100.0 * all_requests.get(name) as f64 / room as f64,
            );
        }
    }
}
