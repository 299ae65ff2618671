//! Says which pods new nodes are expected to come with, for the snapshots.

use std::sync::Arc;

use joiner_api::{NodeClaim, Taint, TaintEffect, keys};
use joiner_model::{Node, Pod, Resources};

use crate::names;
use crate::state::supply::corrections::daemons::GrownDaemon;
use crate::view::View;

impl View<'_> {
    /// One pod for each DaemonSet, as large as it has been seen to be.
    pub fn admitted_daemons(&self) -> Vec<Arc<Pod>> {
        let mut daemons = self.cluster.supporting().daemons();
        for pool in self.supply.pools().values() {
            pool.corrections.daemons.correct_requests(&mut daemons);
        }
        daemons
    }

    /// The same, with the DaemonSets and static pods that only real nodes have shown.
    pub fn daemons(&self) -> Vec<Arc<Pod>> {
        let mut daemons = self.admitted_daemons();
        for (key, pool) in self.supply.pools() {
            pool.corrections.daemons.add_unforeseen(key.name(), &mut daemons);
        }
        daemons
    }

    pub fn grown_daemons(&self) -> Vec<GrownDaemon> {
        let supporting = self.cluster.supporting();
        let pairs = supporting.declared_daemons().into_iter().zip(supporting.daemons());
        pairs
            .filter(|(declared, admitted)| declared.spec.requests != admitted.spec.requests)
            .map(|(declared, admitted)| GrownDaemon { declared, admitted })
            .collect()
    }

    /// Whether a DaemonSet's pod has yet to come to the claim's node, and could lose its room to other pods. One that
    /// tolerates all the taints of a starting node comes before them in any case.
    pub fn awaits_daemon(&self, claim: &NodeClaim) -> bool {
        let mut daemons = self.daemons();
        let starting_taints = [names::hold_taint(), Taint::new(keys::UNREGISTERED_TAINT, TaintEffect::NoExecute)];
        daemons.retain(|daemon| {
            daemon.spec.repelled_by(&starting_taints).or(daemon.spec.repelled_by(&claim.spec.startup_taints)).is_some()
        });
        !daemons.is_empty()
            && self.bare_host_of_claim(claim).is_some_and(|host| daemons.iter().any(|daemon| host.awaits(daemon)))
    }

    /// Whether a DaemonSet's current pod is not on the node and would not fit, even if it preempted all that it may.
    pub fn crowds_out_daemon(&self, node: &Arc<Node>) -> bool {
        let mut host = self.host_of_node(node);
        host.taints.retain(|taint| taint.key != keys::DISRUPTED_TAINT);
        let is_of = |pod: &Pod, daemon: &Pod| pod.owner == daemon.owner && pod.spec.namespace == daemon.spec.namespace;
        let pods = || self.cluster.pods_on(&host.name).filter(|pod| pod.is_active());
        let is_current =
            |daemon: &Pod| pods().any(|pod| is_of(pod, daemon) && daemon.spec.requests.fits_in(&pod.spec.requests));
        let mut lacking: Vec<Arc<Pod>> = self.admitted_daemons();
        lacking.retain(|daemon| host.admits(daemon) && !is_current(daemon));
        let Some(priority) = lacking.iter().map(|daemon| daemon.spec.priority).min() else { return false };
        let staying =
            pods().filter(|pod| pod.spec.priority >= priority && !lacking.iter().any(|daemon| is_of(pod, daemon)));
        !staying.chain(&lacking).map(|pod| &pod.spec.requests).sum::<Resources>().fits_in(&host.allocatable)
    }
}
