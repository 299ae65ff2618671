//! Tells users of the cluster settings and the objects that Joiner cannot read, in whole or in part. `view::doubt` and
//! `view::unknown_fields` say what such an object blocks.

use joiner_api::unknown::ALL_FIELDS_KNOWN;
use joiner_api::{Conditions, Status};
use joiner_model::{Key, Kind};
use serde::Serialize;

use crate::actions::catalogs::INVALID_CLUSTER_SETTING;
use crate::outbox::Outbox;
use crate::outbox::queue::Task;
use crate::report::Report;
use crate::time::minutes;
use crate::view::View;
use crate::view::unknown_fields::{describe_unknown, unknown_fix};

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

pub fn report_unknown_fields(kind: Kind, key: &Key, view: View, out: &mut Outbox) {
    let Some(object) = view.cluster.whole(kind, key) else { return };
    let Some((meta, conditions)) = object.metadata().zip(object.conditions()) else { return };
    let old = KnownStatus { conditions: conditions.clone() };
    let mut new = KnownStatus { conditions: conditions.clone() };
    let fields = view.unknown_fields(kind, meta);
    let mut on_success = Vec::new();
    if fields.is_empty() {
        new.conditions.remove(ALL_FIELDS_KNOWN);
    } else {
        let message = format!("{}. To mend this, {}", describe_unknown(kind, &fields), unknown_fix(&fields));
        new.conditions.set(meta, view.now, ALL_FIELDS_KNOWN, Status::False, "UnknownField", &message);
        let report =
            Report::error("object has an unknown field").about(kind, meta).event("UnknownField").detail(message);
        // A new default in a CRD gives every claim the same field, so each says so only once.
        if kind == Kind::NodeClaim {
            on_success.push(report.into());
        } else {
            out.report_throttled(report);
        }
        out.enqueue_after(minutes(2), Task::UnknownFields(kind, key.clone()));
    }
    out.save(kind, (meta, &old), (meta, &new), on_success);
}

fn has_ready_condition(kind: Kind) -> bool {
    matches!(kind, Kind::NodeClaim | Kind::NodePool | Kind::NodeClass(_) | Kind::NodeOverlay)
}
