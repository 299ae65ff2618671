//! Finds the workloads that would lose every replica with one node, or with one zone.

use joiner_api::keys;
use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::{Host, Pod, ReplicatedWorkload};

/// A pod, and where it runs or is planned to.
#[derive(Clone, Copy)]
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
        let zone = host.labels.get(keys::ZONE).map(String::as_str);
        host.pods.iter().map(move |pod| Self { pod, node: &host.name, zone })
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

/// Where a workload's first replica is, and whether all the others are there too.
struct Places<'a> {
    first: Replica<'a>,
    replicas: usize,
    has_one_node: bool,
    has_one_zone: bool,
}

impl<'a> Places<'a> {
    fn new(first: Replica<'a>) -> Self {
        Self { first, replicas: 0, has_one_node: true, has_one_zone: true }
    }

    fn add(&mut self, replica: Replica) {
        self.replicas += 1;
        self.has_one_node &= replica.node == self.first.node;
        self.has_one_zone &= replica.zone == self.first.zone;
    }
}

impl Exposure {
    pub fn of<'a>(replicas: impl Iterator<Item = Replica<'a>>) -> Self {
        let mut by_workload: FxHashMap<ReplicatedWorkload, Places> = FxHashMap::default();
        for replica in replicas.filter(|each| each.pod.is_active()) {
            let Some(workload) = replica.pod.replica_of() else { continue };
            by_workload.entry(workload).or_insert_with(|| Places::new(replica)).add(replica);
        }
        let mut replicated: Vec<_> = by_workload.iter().filter(|(_, places)| places.replicas > 1).collect();
        replicated.sort_unstable_by_key(|(workload, _)| *workload);
        let mut exposure = Self { workloads: replicated.len(), ..Self::default() };
        for (workload, places) in replicated {
            let name = || format!("{}/{}", workload.namespace, workload.name);
            if places.has_one_node {
                exposure.on_one_node.push(name());
            }
            if places.has_one_zone && (places.has_one_node || places.first.zone.is_some()) {
                exposure.in_one_zone.push(name());
            }
        }
        exposure
    }
}
