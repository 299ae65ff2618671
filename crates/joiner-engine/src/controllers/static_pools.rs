//! Keeps a pool with `replicas` at that many nodes, whatever the pods need. Its outdated nodes are left to disruption.

use joiner_model::Key;

use crate::actions::claims::delete_claim;
use crate::actions::drafts::draft_claim;
use crate::objects::claims::is_draft;
use crate::outbox::Outbox;
use crate::outbox::queue::Task;
use crate::report::Report;
use crate::state::State;
use crate::time::seconds;

/// A larger shortfall is made up in several steps, so that the loop is not held up.
const MAX_AT_ONCE: usize = 200;

pub fn reconcile(key: &Key, state: &mut State, out: &mut Outbox) {
    let view = state.view();
    let Some(pool) = view.cluster.pools().get(key).cloned() else { return };
    let Some(replicas) = view.replicas(&pool) else { return };
    for claim in view.surplus(&pool) {
        if !is_draft(&claim) && view.doubt_about(&claim).is_none() {
            let report =
                Report::info("deleting surplus nodeclaim").detail(format!("its NodePool has {replicas} replicas"));
            delete_claim(&claim, "deprovisioned", report, view, out);
        }
    }
    let nodes = view.staying_claims(key.name()).count();
    if nodes < replicas {
        let plan = view.plan_static(&pool, (replicas - nodes).min(MAX_AT_ONCE), None);
        for node in &plan.nodes {
            draft_claim(&plan.snapshot, node, "provisioned", state, out);
        }
        if let Some(obstacle) = plan.obstacle {
            let report = Report::error("static pool is short of nodes").about_pool(&pool).event("ReplicasMissing");
            out.report_throttled(report.detail(obstacle));
        }
    }
    if nodes != replicas {
        out.enqueue_after(seconds(5), Task::Pool(key.clone()));
    }
}
