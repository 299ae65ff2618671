//! The heartbeat leases of deleted nodes. One that a kubelet renewed after its node was gone has no owner, and would stay.

use joiner_model::{Key, Kind};

use crate::{Engine, KubeCall, KubeReply, Report};

impl Engine {
    pub(crate) fn collect_lease(&mut self, node: &Key) {
        if !self.settings.collects_node_leases || self.cluster.version(Kind::Node, node).is_some() {
            return;
        }
        let path = format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{node}");
        self.ask_kube(KubeCall::Remove(path), |engine, reply| {
            if matches!(reply, KubeReply::Rejected { code: 403, .. })
                && std::mem::take(&mut engine.settings.collects_node_leases)
            {
                engine.emit(
                    Report::info("not collecting node leases")
                        .detail("the role may not delete leases in kube-node-lease"),
                );
            }
        });
    }
}
