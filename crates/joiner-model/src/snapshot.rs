//! The solver's input: the pods to place, the [`Host`]s that may have room and the [`Pool`]s that can launch.
//!
//! A snapshot is a plain value that shares its large parts, so it can be sent to another thread. The answer is a
//! [`crate::Plan`].

use std::collections::BTreeMap;
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use joiner_api::{Labels, NodePool, Requirement, Taint, keys};

use crate::limits::{Commitment, Mix};
use crate::{Catalog, Devices, Key, Pod, Resources, Storage};

/// Everything that one scheduling decision depends on.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    /// The pods to place.
    pub pods: Vec<Arc<Pod>>,
    /// Pods that do not exist yet. They make planned nodes larger, and never cause a launch.
    pub expected: Vec<ExpectedPods>,
    pub hosts: Vec<Host>,
    pub pools: Vec<Pool>,
    /// One pod for each DaemonSet.
    pub daemons: Vec<Arc<Pod>>,
    /// How many more instances each capacity reservation takes, by its ID. All pools share them.
    pub reservations: BTreeMap<String, i64>,
    pub commitments: Vec<Commitment>,
    /// No node is launched for a pending pod of a lower priority.
    pub min_priority: Option<i32>,
    pub choice: NodeChoice,
    /// Zones in which a launch may well fail.
    pub unproven_zones: Vec<String>,
    /// Whether some planned nodes may be left to a later pass, so that a spot node cannot count on an on-demand one.
    pub may_defer_nodes: bool,
    /// The devices and their claims, or `None` while dynamic resource allocation is off.
    pub devices: Option<Arc<Devices>>,
    pub storage: Arc<Storage>,
    pub namespaces: Arc<BTreeMap<Key, Labels>>,
}

/// So many pods like this one are likely to arrive while a node boots.
#[derive(Clone, Debug)]
pub struct ExpectedPods {
    /// It has the mean requests of the latest arrivals, their selectors and tolerations, and no other rule.
    pub pod: Arc<Pod>,
    pub count: usize,
}

/// The user's settings for how nodes are chosen. All are off by default.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct NodeChoice {
    /// Whether a pod's required terms are equal even if they differ in capacity type.
    pub has_equal_terms: bool,
    /// Whether an accelerated type is launched for a pod that needs none, when it is the cheapest.
    pub allows_spare_accelerators: bool,
    /// Whether a workload's replicas are packed with no regard to the nodes and zones that they share.
    pub packs_replicas: bool,
}

/// A node that exists or is on its way.
#[derive(Clone, Debug, Default)]
pub struct Host {
    pub name: String,
    pub labels: Labels,
    /// The taints that it will keep.
    pub taints: Vec<Taint>,
    pub allocatable: Resources,
    /// The most volumes that each CSI driver can attach. Other drivers have no limit.
    pub attach_limits: Vec<(String, i64)>,
    /// Pods that are bound to it or promised to it.
    pub pods: Vec<Arc<Pod>>,
    /// Whether the node takes no more pods. It still counts in the topology.
    pub closed: bool,
    /// Whether the node is so new that its local volumes and its storage capacity may not be published yet.
    pub is_new: bool,
}

/// A NodePool that can launch now.
#[derive(Clone, Debug)]
pub struct Pool {
    pub name: String,
    pub weight: i32,
    pub labels: Labels,
    /// The pool's requirements under canonical keys, with the template's labels among them.
    pub requirements: Vec<Requirement>,
    pub taints: Vec<Taint>,
    pub catalog: Arc<Catalog>,
    /// Offerings that meet the requirements and are not known to fail.
    pub available: FixedBitSet,
    /// Sets of offerings that are used only if need be: where subnets are short of addresses, or nodes have failed to
    /// start. An offering in two sets comes after one in only one.
    pub discouraged: Vec<FixedBitSet>,
    /// What is left of each limit, `nodes` included. The cluster's caps come first, and are the same in every pool.
    pub headroom: Vec<(String, i64)>,
    /// The pool's on-demand share, if it has one. The last entry of `headroom` is then the limit on spot processors.
    pub mix: Option<Mix>,
    /// Whether its nodes may be made larger for the snapshot's expected pods.
    pub takes_expected_pods: bool,
}

impl Host {
    pub fn is_windows(&self) -> bool {
        self.labels.get(keys::OS).is_some_and(|os| os == keys::WINDOWS)
    }

    /// Whether a DaemonSet's pod will come to this node and is not there yet.
    pub fn awaits(&self, daemon: &Pod) -> bool {
        let is_here = |pod: &Arc<Pod>| pod.owner == daemon.owner && pod.spec.namespace == daemon.spec.namespace;
        !self.pods.iter().any(is_here) && self.admits(daemon)
    }

    /// Whether its taints and labels let the pod on.
    pub fn admits(&self, pod: &Pod) -> bool {
        pod.spec.repelled_by(&self.taints).is_none() && pod.spec.nodes.matches(&self.name, &self.labels)
    }
}

impl Pool {
    /// `usage` is the capacity of the pool's nodes, with their number as `nodes`.
    pub fn new(pool: &NodePool, catalog: Arc<Catalog>, usage: &Resources) -> Self {
        let template = &pool.spec.template.spec;
        let labels = pool.node_labels(catalog.provider);
        let from_labels = labels.iter().map(|(key, value)| Requirement::equals(key, value));
        let requirements: Vec<Requirement> =
            template.requirements.iter().cloned().chain(from_labels).map(Requirement::canonical).collect();
        let limits = pool.spec.limits.iter();
        Self {
            name: pool.metadata.name.clone(),
            weight: pool.spec.weight.unwrap_or(0),
            labels,
            taints: template.taints().to_vec(),
            available: catalog.meeting(&requirements),
            discouraged: Vec::new(),
            mix: None,
            takes_expected_pods: false,
            headroom: limits
                .map(|(name, limit)| (name.clone(), Resources::amount(name, *limit) - usage.get(name)))
                .collect(),
            requirements,
            catalog,
        }
    }
}

impl Snapshot {
    /// How many local volumes of a class a new node is expected to bring: as many as the nodes so far, and at least
    /// enough for any one pod.
    pub fn volumes_of_new_node(&self, class: &str) -> usize {
        if !self.storage.comes_with_nodes(class) {
            return 0;
        }
        let claims_of = |pod: &Arc<Pod>| {
            let ready_made = self.storage.needs(pod).flatten().filter_map(|needs| needs.ready_made());
            ready_made.filter(|claim| claim.class == class).count()
        };
        self.pods.iter().map(claims_of).chain(self.storage.fewest_on_a_node(class)).max().unwrap_or(0)
    }

    pub fn namespace_labels(&self, namespace: &str) -> &Labels {
        static NONE: Labels = Labels::new();
        self.namespaces.get(namespace).unwrap_or(&NONE)
    }
}
