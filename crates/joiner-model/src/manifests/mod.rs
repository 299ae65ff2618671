//! Manifests as users write them, and objects as a cluster has stored them.

mod reader;
mod workloads;

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_api::admission::Problem;
use joiner_api::{Ec2NodeClass, NodeClaim, NodePool};
use serde_json::Value;

pub use self::reader::Reader;
pub use self::workloads::Workload;
use crate::{Catalog, Host, Key, Kind, Node, Object, Pod, Pool, Resources, Snapshot, Surroundings};

#[derive(Clone, Debug, Default)]
pub struct Manifests {
    pub pools: Vec<NodePool>,
    pub classes: Vec<Ec2NodeClass>,
    pub claims: Vec<Arc<NodeClaim>>,
    /// A Pod that is neither bound nor stored is a workload of one replica.
    pub workloads: Vec<Workload>,
    pub nodes: Vec<Arc<Node>>,
    /// The other Pods.
    pub pods: Vec<Arc<Pod>>,
    /// Everything else that bears on scheduling; a PodDisruptionBudget with its manifest.
    pub others: Vec<(Kind, Key, Object, Value)>,
    pub surroundings: Surroundings,
    /// How many objects of each other kind there were.
    pub ignored: BTreeMap<String, usize>,
}

impl Manifests {
    /// `replicas` overrides that of every workload. Each problem comes with the index of its document.
    pub fn read(documents: &[Value], replicas: Option<usize>) -> Result<Self, Vec<(usize, Problem)>> {
        let (mut reader, mut problems) = (Reader::new(replicas), Vec::new());
        let mut order: Vec<usize> = (0..documents.len()).collect();
        order.sort_by_key(|index| Reader::goes_last(documents[*index]["kind"].as_str().unwrap_or_default()));
        for index in order {
            let outcome = reader.add(documents[index].clone(), false);
            problems.extend(outcome.err().into_iter().flatten().map(|problem| (index, problem)));
        }
        if problems.is_empty() { Ok(reader.found) } else { Err(problems) }
    }

    /// With every workload's pods pending, and the nodes just as they are written.
    pub fn snapshot(&self, catalog_for: impl Fn(&NodePool) -> Arc<Catalog>) -> Snapshot {
        let host = |node: &Arc<Node>| Host {
            name: node.metadata.name.clone(),
            labels: node.metadata.labels.clone(),
            taints: node.taints.clone(),
            allocatable: node.allocatable.clone(),
            attach_limits: self.surroundings.attach_limits.get(&(&node.metadata).into()).cloned().unwrap_or_default(),
            pods: self.pods.iter().filter(|pod| pod.node.as_deref() == Some(&node.metadata.name)).cloned().collect(),
            closed: node.cordoned || node.metadata.is_deleting(),
        };
        let pool = |pool: &NodePool| {
            let is_own = |node: &&Arc<Node>| node.metadata.label(joiner_api::keys::POOL) == Some(&pool.metadata.name);
            let mut usage: Resources = self.nodes.iter().filter(is_own).map(|node| &node.capacity).sum();
            usage.set("nodes", self.nodes.iter().filter(is_own).count() as i64);
            Pool::new(pool, catalog_for(pool), &usage)
        };
        Snapshot {
            pods: self
                .workloads
                .iter()
                .flat_map(|workload| (0..workload.replicas).map(|ordinal| Arc::new(workload.pod(ordinal))))
                .collect(),
            hosts: self.nodes.iter().map(host).collect(),
            pools: self.pools.iter().filter(|pool| pool.spec.replicas.is_none()).map(pool).collect(),
            daemons: self.surroundings.daemons(),
            reservations: BTreeMap::new(),
            storage: self.surroundings.storage.clone(),
            namespaces: self.surroundings.namespaces.clone(),
        }
    }
}
