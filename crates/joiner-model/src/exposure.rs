//! Finds the workloads that would lose every replica with one node, or with one zone.

use std::collections::{BTreeMap, BTreeSet};

use joiner_api::keys;
use serde::Serialize;

use crate::{Host, Pod, ReplicatedWorkload};

/// A pod, and where it runs or is planned to.
pub struct Replica<'a> {
    pub pod: &'a Pod,
    pub node: &'a str,
    pub zone: Option<&'a str>,
}

impl<'a> Replica<'a> {
    pub fn on(pod: &'a Pod, host: &'a Host) -> Self {
        Self { pod, node: &host.name, zone: host.labels.get(keys::ZONE).map(String::as_str) }
    }

    pub fn all_on(host: &'a Host) -> impl Iterator<Item = Self> {
        host.pods.iter().map(move |pod| Self::on(pod, host))
    }
}

/// Workloads are named `namespace/name`. One with a single replica is left out, as no placement can help it.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Exposure {
    /// How many workloads have two or more replicas.
    pub workloads: usize,
    pub on_one_node: Vec<String>,
    /// These include the workloads that are on one node.
    pub in_one_zone: Vec<String>,
}

#[derive(Default)]
struct Places<'a> {
    replicas: usize,
    nodes: BTreeSet<&'a str>,
    zones: BTreeSet<Option<&'a str>>,
}

impl Exposure {
    pub fn of<'a>(replicas: impl Iterator<Item = Replica<'a>>) -> Self {
        let mut by_workload: BTreeMap<ReplicatedWorkload, Places> = BTreeMap::new();
        for Replica { pod, node, zone } in replicas.filter(|each| each.pod.is_active()) {
            let Some(workload) = pod.replica_of() else { continue };
            let places = by_workload.entry(workload).or_default();
            places.replicas += 1;
            places.nodes.insert(node);
            places.zones.insert(zone);
        }
        let mut exposure = Self::default();
        for (workload, places) in by_workload.iter().filter(|(_, places)| places.replicas > 1) {
            let name = || format!("{}/{}", workload.namespace, workload.name);
            exposure.workloads += 1;
            if places.nodes.len() == 1 {
                exposure.on_one_node.push(name());
            }
            if places.zones.len() == 1 && (places.nodes.len() == 1 || !places.zones.contains(&None)) {
                exposure.in_one_zone.push(name());
            }
        }
        exposure
    }
}
