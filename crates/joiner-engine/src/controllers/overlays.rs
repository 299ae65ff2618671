//! Writes each NodeOverlay's status. The overlays themselves are applied in `state::supply::overlays`.

use joiner_api::Status;
use joiner_model::{Key, Kind};

use crate::outbox::Outbox;
use crate::view::View;

const VALID: &str = "ValidationSucceeded";

pub fn reconcile(key: &Key, view: View, out: &mut Outbox) {
    // Until every class is known, a conflict may just not show yet.
    let Some(overlay) = view.cluster.overlays().get(key).filter(|_| !view.classes_are_loading()) else { return };
    let meta = &overlay.metadata;
    let mut status = overlay.status.clone();
    match view.supply.overlays.rejected().get(key) {
        Some(problem) => status.conditions.set(meta, view.now, VALID, Status::False, problem.reason, &problem.message),
        None => status.conditions.set_true(meta, view.now, VALID),
    }
    status.conditions.derive_ready(meta, view.now, &[VALID]);
    out.save(Kind::NodeOverlay, (meta, &overlay.status), (meta, &status), Vec::new());
}
