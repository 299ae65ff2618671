//! Deletes the heartbeat leases of deleted nodes. A lease that a kubelet renewed after its node was gone has no owner,
//! so Kubernetes would keep it for ever.

use joiner_model::{Key, Kind};

use crate::outbox::Outbox;
use crate::outbox::pending::KubePending;
use crate::protocol::{KubeCall, KubeReply};
use crate::report::Report;
use crate::view::View;

#[derive(Default)]
pub struct LeaseCollector {
    is_forbidden: bool,
}

impl LeaseCollector {
    pub fn collect(&self, node: &Key, view: View, out: &mut Outbox) {
        if !self.is_forbidden && view.cluster.version(Kind::Node, node).is_none() {
            let path = format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{node}");
            out.ask_kube(KubeCall::Remove(path), KubePending::LeaseDeletion);
        }
    }

    pub fn on_reply(&mut self, reply: &KubeReply, out: &mut Outbox) {
        if reply.is_forbidden() && !self.is_forbidden {
            self.is_forbidden = true;
            out.emit(
                Report::info("not collecting node leases").detail("the role may not delete leases in kube-node-lease"),
            );
        }
    }
}
