//! Says which nodes are worth launching for a class of local volumes.
//!
//! Nothing in a StorageClass says where its volumes come from. Usually that is instance store, but it may be a network
//! disk that the node's user data attaches, so the nodes that serve the class already are the best guide.

use std::collections::BTreeSet;

use joiner_api::{Operator, Requirement, keys};
use joiner_model::{Host, NODE_NAME, NodeRule, Snapshot, Volume};

/// The hosts that have local volumes of a class, or capacity of their own for it.
pub struct ServingHosts<'a> {
    names: Vec<&'a str>,
    /// Whether all of them have instance store. It is `None` if the type of none is known.
    pub have_disks: Option<bool>,
}

impl<'a> ServingHosts<'a> {
    pub fn of(snapshot: &'a Snapshot, class: &str) -> Self {
        let storage = &snapshot.storage;
        let volumes: Vec<&Volume> = storage.volumes_of(class).filter(|volume| volume.only_node().is_some()).collect();
        let mut capacities = storage.capacities_of(class).unwrap_or_default();
        capacities.retain(|capacity| capacity.is_per_node() && capacity.bytes > 0);
        let serves = |host: &&Host| {
            volumes.iter().any(|volume| volume.is_reachable_from(&host.name, &host.labels))
                || capacities.iter().any(|capacity| capacity.nodes.matches(&host.labels))
        };
        let hosts: Vec<&Host> = snapshot.hosts.iter().filter(serves).collect();
        let types: BTreeSet<&String> = hosts.iter().filter_map(|host| host.labels.get(keys::INSTANCE_TYPE)).collect();
        Self {
            names: hosts.iter().map(|host| host.name.as_str()).collect(),
            have_disks: types.iter().filter_map(|name| has_disks(snapshot, name)).min(),
        }
    }

    /// These hosts, and the nodes with so many bytes of instance store.
    pub fn or_with_disks(&self, snapshot: &Snapshot, bytes: i64) -> Option<NodeRule> {
        let label = snapshot.pools.first()?.catalog.provider.labels.local_disk_gb?;
        let terms = vec![
            vec![Requirement::new(label, Operator::Gte, [(bytes / 1_000_000_000).to_string()])],
            vec![Requirement::new(NODE_NAME, Operator::In, self.names.iter().copied())],
        ];
        Some(NodeRule { terms })
    }
}

fn has_disks(snapshot: &Snapshot, instance_type: &str) -> Option<bool> {
    snapshot.pools.iter().find_map(|pool| {
        let catalog = &pool.catalog;
        let offering = catalog.passing(&Requirement::equals(keys::INSTANCE_TYPE, instance_type)).minimum()?;
        Some(catalog.label(offering, catalog.provider.labels.local_disk_gb?).is_some())
    })
}
