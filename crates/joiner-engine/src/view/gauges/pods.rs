//! Makes the gauges for pods' states, for how long they have waited, and for the scheduling pass.

use std::collections::{BTreeMap, BTreeSet};

use joiner_api::{Requirement, Time, keys};
use joiner_model::{Phase, Pod};

use super::Gauges;
use crate::state::in_flight::passes::RunningPass;
use crate::state::in_flight::pod_clocks::PodClock;
use crate::state::supply::classes::ClassState;
use crate::view::View;

pub fn is_ready(pod: &Pod) -> bool {
    pod.phase == Phase::Running && !pod.unready
}

/// The label that tells the pods with resource claims from the others, since they take longer to bind.
pub fn dynamic_resources(pod: &Pod) -> (&'static str, &'static str) {
    ("dynamic_resources", if pod.device_claims.is_empty() { "false" } else { "true" })
}

impl View<'_> {
    pub(super) fn pod_gauges(&self, gauge: Gauges) {
        let truth = |is_so: bool| if is_so { "true" } else { "false" };
        for pod in self.cluster.pods().values() {
            let node = self.cluster.node_of_pod(pod);
            let of_node = |key: &str| node.and_then(|node| node.metadata.label(key)).unwrap_or_default();
            let labels = [
                ("name", pod.key.name()),
                ("namespace", pod.key.namespace()),
                ("owner", &pod.metrics_info.owner_path),
                ("node", pod.node.as_deref().unwrap_or_default()),
                ("scheduled", truth(pod.node.is_some())),
                ("nodepool", of_node(keys::POOL)),
                ("zone", of_node(keys::ZONE)),
                ("arch", of_node(keys::ARCH)),
                ("capacity_type", of_node(keys::CAPACITY_TYPE)),
                ("instance_type", of_node(keys::INSTANCE_TYPE)),
                ("phase", &pod.metrics_info.phase),
                ("ready", truth(is_ready(pod))),
                ("managed", truth(node.is_some_and(|node| node.is_managed(self.provider())))),
            ];
            gauge("karpenter_pods_state", &labels, 1.0);
            if let Some(clock) = self.in_flight.pod_clocks.get(&pod.key) {
                self.waiting_gauges(pod, clock, gauge);
            }
        }
    }

    fn waiting_gauges(&self, pod: &Pod, clock: PodClock, gauge: Gauges) {
        let labels = [("name", pod.key.name()), ("namespace", pod.key.namespace())];
        let if_unbound = |since: Option<Time>| since.filter(|_| pod.node.is_none());
        let undecided = (pod.needs_node() && !clock.is_decided).then_some(clock.seen);
        for (name, since) in [
            ("karpenter_pods_unstarted_time_seconds", Some(pod.created)),
            ("karpenter_pods_unbound_time_seconds", if_unbound(Some(pod.created))),
            ("karpenter_pods_provisioning_unstarted_time_seconds", clock.placed),
            ("karpenter_pods_provisioning_unbound_time_seconds", if_unbound(clock.placed)),
            ("karpenter_pods_provisioning_scheduling_undecided_time_seconds", undecided),
        ] {
            if let Some(since) = since {
                let of_binding = name.ends_with("unbound_time_seconds").then(|| dynamic_resources(pod));
                gauge(name, &[&labels[..], of_binding.as_slice()].concat(), self.now.since(since).as_secs_f64());
            }
        }
    }

    pub(super) fn scheduler_gauges(&self, gauge: Gauges) {
        let passes = &self.in_flight.passes;
        let labels = [("controller", "provisioner")];
        let running = passes.running().unwrap_or(RunningPass { pods: 0, began: self.now });
        gauge("karpenter_scheduler_queue_depth", &labels, running.pods as f64);
        gauge("karpenter_scheduler_unfinished_work_seconds", &labels, self.now.since(running.began).as_secs_f64());
        gauge("karpenter_scheduler_unschedulable_pods_count", &labels, passes.last().unschedulable as f64);
        gauge("karpenter_scheduler_ignored_pods_count", &[], passes.last().ignored as f64);
        for (zone, pods) in self.pending_pods_by_zone() {
            gauge(
                "karpenter_scheduler_pending_pods_by_effective_zone_count",
                &[labels[0], ("zone", zone)],
                pods as f64,
            );
        }
    }

    /// A pod counts under its zone if only one suits it, and otherwise as `flexible` or `none`.
    fn pending_pods_by_zone(&self) -> BTreeMap<&str, usize> {
        let catalogs = self.supply.classes().values().filter_map(ClassState::catalog);
        let zones: BTreeSet<&str> =
            catalogs.flat_map(|catalog| &catalog.zones).map(|zone| zone.name.as_str()).collect();
        let mut counts = BTreeMap::new();
        for pod in self.cluster.pending_pods() {
            let admits = |term: &[Requirement], zone: &str| {
                term.iter().all(|test| test.key != keys::ZONE || test.admits(Some(zone)))
            };
            let mut allowed = zones.iter().filter(|zone| pod.spec.nodes.terms.iter().any(|term| admits(term, zone)));
            let zone = match (allowed.next(), allowed.next()) {
                (None, _) => "none",
                (Some(zone), None) => zone,
                _ => "flexible",
            };
            *counts.entry(zone).or_default() += 1;
        }
        counts
    }
}
