//! Pods' states, and how long they take to be placed, bound and ready.

use std::collections::{BTreeMap, BTreeSet};

use joiner_api::{Labels, Time, keys};
use joiner_model::{Key, Phase, Pod};
use rustc_hash::FxHashMap;

use super::Gauges;
use crate::report::timing;
use crate::{Effect, Engine, Measure, Sample};

/// For each pod that is not ready yet.
pub type PodClocks = FxHashMap<Key, Clock>;

pub struct Clock {
    seen: Time,
    is_decided: bool,
    /// When a pass first found it a place.
    placed: Option<Time>,
}

fn is_ready(pod: &Pod) -> bool {
    pod.phase == Phase::Running && !pod.unready
}

impl Engine {
    pub(crate) fn time_pod(&mut self, key: &Key, old: Option<&Pod>, new: Option<&Pod>) {
        let Some(pod) = new.filter(|pod| pod.is_active() && self.settings.observes_cluster_state) else {
            self.pod_clocks.remove(key);
            return;
        };
        if old.is_none_or(|old| old.uid != pod.uid) && pod.phase != Phase::Running {
            self.pod_clocks.insert(key.clone(), Clock { seen: self.now, is_decided: false, placed: None });
        }
        let Some(placed) = self.pod_clocks.get(key).map(|clock| clock.placed) else { return };
        let (age, wait) = (self.now.since(pod.created), placed.map(|placed| self.now.since(placed)));
        if pod.node.is_some() && old.is_some_and(|old| old.node.is_none()) {
            self.emit(timing("karpenter_pods_bound_duration_seconds", &[], age));
            self.effects
                .extend(wait.map(|wait| timing("karpenter_pods_provisioning_bound_duration_seconds", &[], wait)));
        }
        if is_ready(pod) {
            self.pod_clocks.remove(key);
            self.emit(Effect::Record(Sample::new(
                Measure::Summary,
                "karpenter_pods_startup_duration_seconds",
                &[],
                age.as_secs_f64(),
            )));
            self.effects
                .extend(wait.map(|wait| timing("karpenter_pods_provisioning_startup_duration_seconds", &[], wait)));
        }
    }

    pub(crate) fn time_decision(&mut self, pod: &Pod, has_place: bool) {
        let Some(clock) = self.pod_clocks.get_mut(&pod.key) else { return };
        clock.placed = clock.placed.or(Some(self.now)).filter(|_| has_place);
        if !std::mem::replace(&mut clock.is_decided, true) {
            self.effects.push(timing(
                "karpenter_pods_scheduling_decision_duration_seconds",
                &[],
                self.now.since(clock.seen),
            ));
        }
    }

    pub(super) fn pod_gauges(&self, gauge: Gauges) {
        let truth = |is_so: bool| if is_so { "true" } else { "false" };
        for pod in self.cluster.pods.values() {
            let node = pod.node.as_deref().and_then(|name| self.cluster.nodes.get(&name.into()));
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
                ("managed", truth(node.is_some_and(|node| node.is_managed()))),
            ];
            gauge("karpenter_pods_state", &labels, 1.0);
            let Some(clock) = self.pod_clocks.get(&pod.key) else { continue };
            let if_unbound = |since: Option<Time>| since.filter(|_| pod.node.is_none());
            for (name, since) in [
                ("karpenter_pods_unstarted_time_seconds", Some(pod.created)),
                ("karpenter_pods_unbound_time_seconds", if_unbound(Some(pod.created))),
                ("karpenter_pods_provisioning_unstarted_time_seconds", clock.placed),
                ("karpenter_pods_provisioning_unbound_time_seconds", if_unbound(clock.placed)),
                (
                    "karpenter_pods_provisioning_scheduling_undecided_time_seconds",
                    (pod.needs_node() && !clock.is_decided).then_some(clock.seen),
                ),
            ] {
                since.into_iter().for_each(|since| gauge(name, &labels[..2], self.now.since(since).as_secs_f64()));
            }
        }
    }

    pub(super) fn scheduler_gauges(&self, gauge: Gauges) {
        let (state, labels) = (&self.provisioning, [("controller", "provisioner")]);
        let (pods, began) = state.solving.unwrap_or((0, self.now));
        gauge("karpenter_scheduler_queue_depth", &labels, pods as f64);
        gauge("karpenter_scheduler_unfinished_work_seconds", &labels, self.now.since(began).as_secs_f64());
        gauge("karpenter_scheduler_unschedulable_pods_count", &labels, state.unschedulable as f64);
        gauge("karpenter_scheduler_ignored_pods_count", &[], state.ignored as f64);
        let catalogs = self.classes.values().filter_map(|state| state.resolved());
        let zones: BTreeSet<&str> =
            catalogs.flat_map(|each| &each.catalog.zones).map(|zone| zone.name.as_str()).collect();
        let zones: Vec<(&str, Labels)> =
            zones.into_iter().map(|zone| (zone, [(keys::ZONE.into(), zone.into())].into())).collect();
        let mut pending: BTreeMap<&str, usize> = BTreeMap::new();
        for terms in self.cluster.pending.iter().filter_map(|key| Some(&self.cluster.pods.get(key)?.spec.nodes.terms)) {
            let mut allowed = zones.iter().filter(|(_, labels)| {
                terms.iter().any(|term| term.iter().all(|test| test.key != keys::ZONE || test.matches(labels)))
            });
            let zone = match (allowed.next(), allowed.next()) {
                (None, _) => "none",
                (Some((zone, _)), None) => zone,
                _ => "flexible",
            };
            *pending.entry(zone).or_default() += 1;
        }
        for (zone, pods) in pending {
            gauge(
                "karpenter_scheduler_pending_pods_by_effective_zone_count",
                &[labels[0], ("zone", zone)],
                pods as f64,
            );
        }
    }
}
