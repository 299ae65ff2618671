//! Tells users of the cluster settings and the objects that Joiner cannot read. `view::doubt` says what such an object
//! blocks.

use joiner_api::{Conditions, Status};
use joiner_model::Kind;
use serde::Serialize;

use crate::actions::catalogs::INVALID_CLUSTER_SETTING;
use crate::outbox::Outbox;
use crate::outbox::queue::Task;
use crate::report::Report;
use crate::time::minutes;
use crate::view::View;

const ADVICE: &str = "nothing that it could concern is deleted; correct that field, or upgrade Joiner";

/// Only the conditions of an unreadable object's status are known. A merge patch leaves the rest alone.
#[derive(PartialEq, Serialize)]
struct KnownStatus {
    conditions: Conditions,
}

pub fn report_cluster_options(view: View, out: &mut Outbox) {
    let problems = &view.supply.options().problems;
    if problems.is_empty() {
        return;
    }
    let detail = format!(
        "{}. Until then its last good value applies; a cap that had none allows no launch",
        problems.join("; ")
    );
    let report = Report::error(INVALID_CLUSTER_SETTING).about(Kind::Namespace, &view.cluster.supporting().system);
    out.report_throttled(report.event("InvalidSetting").detail(detail));
    out.enqueue_after(minutes(5), Task::Options);
}

pub fn report_unreadable(view: View, out: &mut Outbox) {
    for object in view.cluster.unreadable().values() {
        let meta = &object.metadata;
        let message = format!("{object}; {ADVICE}");
        out.report_throttled(
            Report::error("object cannot be read").about(object.kind, meta).event("Unreadable").detail(&message),
        );
        // Conditions that could not be read must not be overwritten.
        if let Some(conditions) = object.conditions.as_ref().filter(|_| has_ready_condition(object.kind)) {
            let old = KnownStatus { conditions: conditions.clone() };
            let mut new = KnownStatus { conditions: conditions.clone() };
            new.conditions.set(meta, view.now, "Ready", Status::False, "Unreadable", &message);
            out.save(object.kind, (meta, &old), (meta, &new), Vec::new());
        }
        out.enqueue_after(minutes(2), Task::Unreadable);
    }
}

fn has_ready_condition(kind: Kind) -> bool {
    matches!(kind, Kind::NodeClaim | Kind::NodePool | Kind::NodeClass(_) | Kind::NodeOverlay)
}
