//! Gives a scenario of the campaign some of the gates that came with Karpenter 1.15.

use std::time::Duration;

use fastrand::Rng;
use joiner_api::{DisruptionReason, KarpenterVersion, Status};

use super::FAULTY_SECONDS;
use crate::reboots::GPU_CONDITION;
use crate::{Action, Scenario};

/// A reboot clears this error.
const TRANSIENT_XID: u32 = 63;

pub fn add_to(scenario: &mut Scenario, rng: &mut Rng) {
    let settings = &mut scenario.settings;
    if rng.bool() {
        settings.karpenter_version = KarpenterVersion::V1_14;
    }
    if rng.bool() {
        settings.terminates_first_for = vec![DisruptionReason::Drifted, DisruptionReason::Unhealthy];
    }
    let Some(repair) = settings.repair.as_mut().filter(|_| rng.u8(..3) > 0) else { return };
    repair.is_legacy = Some(false);
    repair.grace = Some(Duration::from_secs(60));
    repair.tolerations.get_or_insert_default().push((GPU_CONDITION.into(), Status::False, Duration::from_secs(60)));
    settings.manages_deletion_costs = rng.u8(..4) == 0;
    scenario.aws_gates.reboots = rng.bool();
    scenario.timeline.push((Duration::from_secs(rng.u64(..FAULTY_SECONDS * 3 / 4)), Action::GpuError(TRANSIENT_XID)));
}
