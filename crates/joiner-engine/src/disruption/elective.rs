//! The reasons for drift that a pool must opt in to.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_api::{NodeClaim, NodePool, keys};
use joiner_model::{Key, Kind, Node, Pod, Resources};

use crate::options::PoolOptions;
use crate::{Engine, names};

impl Engine {
    pub(crate) fn elective_drift(&self, claim: &NodeClaim, pool: &NodePool) -> Option<&'static str> {
        let options = PoolOptions::of(pool);
        if options.replaces_on_rebalance && claim.metadata.annotation(names::AT_RISK).is_some() {
            Some("RebalanceRecommended")
        } else if options.replaces_for_daemons
            && claim.is_initialized()
            && self.crowds_out_daemon(self.cluster.node_of(claim)?)
        {
            Some("DaemonSetDoesNotFit")
        } else {
            self.disruption.excess_spot.contains(&(&claim.metadata).into()).then_some("TooMuchSpot")
        }
    }

    /// Whether a DaemonSet's current pod is not on the node and would not fit, even if it preempted all that it may.
    fn crowds_out_daemon(&self, node: &Arc<Node>) -> bool {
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

    /// Picks spot nodes to replace in each pool that has too few on demand, smallest first. While nodes are starting or
    /// leaving, the choice stands.
    pub(crate) fn choose_excess_spot(&mut self) {
        let mut chosen: BTreeSet<Key> = BTreeSet::new();
        for pool in self.cluster.pools.keys() {
            let Some(mut mix) = self.mix(pool.name()) else { continue };
            let claims = || self.cluster.claims_in(pool.name());
            let is_chosen = |claim: &&Arc<NodeClaim>| self.disruption.excess_spot.contains(&(&claim.metadata).into());
            if claims()
                .any(|claim| !claim.metadata.is_deleting() && (!claim.is_initialized() || !self.is_staying(claim)))
            {
                let standing =
                    claims().filter(is_chosen).filter(|claim| mix.spot_room() < 0 || !self.is_staying(claim));
                chosen.extend(standing.map(|claim| Key::from(&claim.metadata)));
                continue;
            }
            let is_tied = |pod: &Arc<Pod>| {
                let needs_spot = |term: &Vec<joiner_api::Requirement>| {
                    term.iter().any(|test| test.key == keys::CAPACITY_TYPE && !test.admits(Some("on-demand")))
                };
                pod.is_reschedulable() && (!self.will_move(pod) || pod.spec.nodes.terms.iter().all(needs_spot))
            };
            let movable = claims()
                .filter(|claim| self.is_staying(claim) && !self.cluster.pods_on(&claim.status.node_name).any(is_tied));
            let footprints = movable.map(|claim| (self.footprint(claim), Key::from(&claim.metadata)));
            let spot: BTreeSet<(i64, Key)> =
                footprints.filter(|(each, _)| each.is_spot).map(|(each, key)| (each.capacity.cpu, key)).collect();
            for (cpu, key) in spot {
                if mix.spot_room() < 0 {
                    (mix.spot, mix.on_demand) = (mix.spot - cpu, mix.on_demand + cpu);
                    chosen.insert(key);
                }
            }
        }
        let before = std::mem::replace(&mut self.disruption.excess_spot, chosen);
        (&before ^ &self.disruption.excess_spot).iter().for_each(|claim| self.touch(Kind::NodeClaim, claim));
    }
}
