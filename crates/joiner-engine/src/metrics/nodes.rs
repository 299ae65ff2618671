//! Each node's size and load.

use joiner_api::keys;
use joiner_model::{Node, Pod, Resources};

use super::{Gauges, by_resource};
use crate::Engine;

impl Engine {
    fn load(&self, node: &Node, only_daemons: bool, amounts: fn(&Pod) -> &Resources) -> Resources {
        self.cluster
            .pods_on(&node.metadata.name)
            .filter(|pod| pod.is_daemon() || !only_daemons)
            .map(|pod| amounts(pod))
            .sum()
    }

    pub(super) fn node_gauges(&self, gauge: Gauges) {
        let (mut all_requests, mut all_room) = (Resources::default(), Resources::default());
        for node in self.cluster.nodes.values() {
            let meta = &node.metadata;
            let well_known = meta.labels.iter().filter(|(key, _)| keys::is_well_known(key));
            let short = |key: &str| key.rsplit('/').next().unwrap_or_default().replace('-', "_");
            let named: Vec<(String, &str)> = well_known.map(|(key, value)| (short(key), value.as_str())).collect();
            let own =
                [("node_name", meta.name.as_str()), ("managed", if node.is_managed() { "true" } else { "false" })];
            let labels: Vec<(&str, &str)> =
                own.into_iter().chain(named.iter().map(|(key, value)| (key.as_str(), *value))).collect();
            let (requests, mut overhead) = (self.load(node, false, |pod| &pod.spec.requests), Resources::default());
            node.capacity.iter().for_each(|(name, amount)| overhead.set(name, amount - node.allocatable.get(name)));
            for (name, amounts) in [
                ("karpenter_nodes_allocatable", &node.allocatable),
                ("karpenter_nodes_total_pod_requests", &requests),
                ("karpenter_nodes_total_pod_limits", &self.load(node, false, |pod| &pod.metrics_info.limits)),
                ("karpenter_nodes_total_daemon_requests", &self.load(node, true, |pod| &pod.spec.requests)),
                ("karpenter_nodes_total_daemon_limits", &self.load(node, true, |pod| &pod.metrics_info.limits)),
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
