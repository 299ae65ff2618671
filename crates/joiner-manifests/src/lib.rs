//! Holds the objects read from files, whether users wrote them or a cluster stored them.
//!
//! `reader` takes the documents one by one, and has `admission` complete their pods. `operators` turns
//! the kinds of operators into workloads, and `autoscalers` gives workloads their ranges. `workloads` works out which pods
//! they amount to, and `controllers` makes and binds the claims of those.

mod admission;
mod autoscalers;
mod controllers;
mod eks;
mod operators;
mod reader;
mod workload_reader;
mod workloads;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_api::admission::Problem;
use joiner_api::{Ec2NodeClass, NodeClaim, NodePool};
use serde_json::Value;

pub use self::controllers::provisioned_volume;
pub use self::operators::Operators;
pub use self::reader::{MAX_STATIC_NODES, Reader, ReaderOptions, text};
pub use self::workloads::{Schedule, Workload, identity_of};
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
    /// The names of the objects that may run pods and were not read, by their kind.
    pub unpriced: BTreeMap<String, Vec<String>>,
    /// What was assumed in reading, each as a sentence.
    pub assumptions: BTreeSet<String>,
    /// The Leases and Events, which tell what a controller is doing.
    pub leases: Vec<Value>,
    pub events: Vec<Value>,
}

impl Manifests {
    /// Reads all documents. `replicas` overrides the count of every workload. Each problem comes with the index of its
    /// document.
    pub fn read(documents: &[Value], replicas: Option<usize>) -> Result<Self, Vec<(usize, Problem)>> {
        let mut reader = Reader::new(ReaderOptions { replicas, ..ReaderOptions::default() });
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
