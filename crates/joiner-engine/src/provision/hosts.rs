//! Nodes and claims as the solver sees them: as they will be once they have started.

use std::sync::Arc;

use joiner_api::{NodeClaim, Taint, keys};
use joiner_model::{EBS_DRIVER, Host, Key, Kind, Node, Pod, Resources, is_ephemeral};

use crate::claims::INITIALIZATION_TIMEOUT;
use crate::{Engine, names};

impl Engine {
    pub(crate) fn is_leaving(&self, node: &Node) -> bool {
        node.metadata.is_deleting()
            || self
                .cluster
                .claim_of(node)
                .is_some_and(|claim| claim.metadata.is_deleting() || self.disruption.is_removing(&claim.metadata.name))
    }

    pub(crate) fn is_overdue(&self, claim: &NodeClaim) -> bool {
        !claim.is_initialized()
            && claim
                .status
                .conditions
                .true_since("Registered")
                .is_some_and(|since| self.now >= since + INITIALIZATION_TIMEOUT)
    }

    /// A host is named after its node, or after its claim until that is registered.
    pub(crate) fn hosts(&self) -> Vec<Host> {
        let cluster = &self.cluster;
        let unclaimed =
            cluster.nodes.values().filter(|node| cluster.claim_of(node).is_none()).map(|node| self.host_of_node(node));
        let mut hosts: Vec<(bool, Host)> = unclaimed.map(|host| (false, host)).collect();
        hosts.extend(
            cluster.claims.values().filter_map(|claim| Some((!claim.is_initialized(), self.host_of_claim(claim)?))),
        );
        hosts.sort_by_key(|(is_starting, _)| *is_starting);
        hosts.into_iter().map(|(_, host)| host).collect()
    }

    pub(crate) fn host_of_node(&self, node: &Arc<Node>) -> Host {
        let (name, is_leaving) = (&node.metadata.name, self.is_leaving(node));
        let mut taints: Vec<Taint> = node.taints.clone();
        taints.retain(|taint| {
            !names::is_hold(taint) && taint.key != names::DUE_TAINT && !taint.same_as(&names::cordon_taint())
        });
        if node.cordoned && !names::is_held_by_cordon(node) {
            taints.push(names::cordon_taint());
        }
        // A pod with a promise counts where it is going.
        let stays = |pod: &&Arc<Pod>| !(self.provisioning.promises.has(&pod.key) || is_leaving && self.will_move(pod));
        let preempting = self.provisioning.steering.preempting(name).filter_map(|key| self.cluster.pods.get(key));
        Host {
            name: name.clone(),
            labels: node.into(),
            taints,
            allocatable: node.allocatable.clone(),
            attach_limits: self
                .cluster
                .supporting
                .attach_limits
                .get(&name.as_str().into())
                .cloned()
                .unwrap_or_default(),
            pods: self.cluster.pods_on(name).filter(stays).chain(preempting).cloned().collect(),
            closed: is_leaving || self.cluster.unreadable_on(Kind::Pod, name).next().is_some(),
        }
    }

    /// Without the pods that are promised to it.
    pub(super) fn bare_host_of_claim(&self, claim: &NodeClaim) -> Option<Host> {
        let node = self.cluster.node_of(claim);
        let mut host = match node {
            Some(node) => self.host_of_node(node),
            None if claim.is_registered() || claim.metadata.is_deleting() => return None,
            None => Host { name: claim.metadata.name.clone(), ..Host::default() },
        };
        if claim.is_initialized() {
            return Some(host);
        }
        let mut expected = Resources::from(&claim.status.allocatable);
        if let Some((catalog, id)) = self.offering_of(claim) {
            expected = self.as_launched(claim, &catalog.instance_type(id).allocatable);
            host.labels.extend(catalog.labels(id).into_iter().filter(|_| !claim.is_launched()));
            if host.attach_limits.is_empty() {
                host.attach_limits.push((EBS_DRIVER.into(), catalog.instance_type(id).attach_limit));
            }
        }
        host.allocatable.iter().for_each(|(name, amount)| expected.set(name, amount));
        host.allocatable = expected;
        host.labels.extend(claim.metadata.labels.clone());
        host.labels.entry(keys::HOSTNAME.into()).or_insert_with(|| host.name.clone());
        host.labels.extend([keys::REGISTERED, keys::INITIALIZED].map(|key| (key.into(), "true".into())));
        if !claim.is_registered() {
            host.taints.clone_from(&claim.spec.taints);
        }
        host.taints.retain(|taint| {
            !is_ephemeral(taint) && !claim.spec.startup_taints.iter().any(|startup| startup.same_as(taint))
        });
        host.closed |= self.is_overdue(claim);
        Some(host)
    }

    pub(super) fn host_of_claim(&self, claim: &NodeClaim) -> Option<Host> {
        let mut host = self.bare_host_of_claim(claim)?;
        let promised = self.provisioning.promises.pods_of(&Key::from(&claim.metadata));
        host.pods.extend(promised.filter_map(|key| self.cluster.pods.get(key)).cloned());
        Some(host)
    }

    pub(crate) fn claim_of_host(&self, host: &str) -> Option<&Arc<NodeClaim>> {
        match self.cluster.nodes.get(&host.into()) {
            Some(node) => self.cluster.claim_of(node),
            None => self.cluster.claims.get(&host.into()),
        }
    }
}
