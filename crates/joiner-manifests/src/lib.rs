//! Holds the objects read from files, whether users wrote them or a cluster stored them.
//!
//! `reader` takes the documents one by one, and has `admission` complete their pods. `workloads` works out which pods
//! they amount to, and `controllers` makes and binds the claims of those.

mod admission;
mod controllers;
mod reader;
mod workloads;

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_api::admission::Problem;
use joiner_api::{Ec2NodeClass, NodeClaim, NodePool};
use serde_json::Value;

pub use self::controllers::provisioned_volume;
pub use self::reader::Reader;
pub use self::workloads::Workload;
use joiner_model::{Key, Kind, Node, Object, Pod, SupportingObjects};

#[derive(Clone, Debug, Default)]
pub struct Manifests {
    pub pools: Vec<NodePool>,
    pub classes: Vec<Ec2NodeClass>,
    pub claims: Vec<Arc<NodeClaim>>,
    /// A Pod that is neither bound nor stored is a workload of one replica.
    pub workloads: Vec<Workload>,
    pub nodes: Vec<Arc<Node>>,
    /// The Pods that are bound or stored.
    pub pods: Vec<Arc<Pod>>,
    /// All other objects that bear on scheduling. A PodDisruptionBudget, overlay or buffer keeps its manifest.
    pub others: Vec<(Kind, Key, Object, Value)>,
    pub supporting: SupportingObjects,
    /// How many objects of each other kind there were.
    pub ignored: BTreeMap<String, usize>,
}

impl Manifests {
    /// Reads all documents. `replicas` overrides the count of every workload. Each problem comes with the index of its
    /// document.
    pub fn read(documents: &[Value], replicas: Option<usize>) -> Result<Self, Vec<(usize, Problem)>> {
        let mut reader = Reader::new(replicas);
        let mut problems = Vec::new();
        let mut order: Vec<usize> = (0..documents.len()).collect();
        order.sort_by_key(|index| Reader::turn(documents[*index]["kind"].as_str().unwrap_or_default()));
        for index in order {
            if let Err(found) = reader.add(documents[index].clone(), false) {
                problems.extend(found.into_iter().map(|problem| (index, problem)));
            }
        }
        if problems.is_empty() { Ok(reader.finish()) } else { Err(problems) }
    }
}
