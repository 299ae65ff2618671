//! CapacityBuffers keep room for pods that do not exist yet.
//!
//! Each *unit* of a buffer is a pod that exists only in plans. Units have a pass of their own (`placement`), after that
//! of the real pods, which never see them. So a real pod takes a unit's room, and the unit is what needs a new node.

mod placement;

use std::time::Duration;

use joiner_api::{CapacityBuffer, ScalableRef, Status, Time};
use joiner_model::{Key, Kind, Object};

use crate::actions::buffers::update_units;
use crate::outbox::Outbox;
use crate::outbox::pending::KubePending;
use crate::outbox::queue::Task;
use crate::protocol::{KubeCall, KubeReply};
use crate::state::State;
use crate::state::in_flight::buffers::{BufferState, Resolution, UnitVerdict};
use crate::time::seconds;
use crate::view::buffers::{MAX_UNITS, is_readable};

pub use self::placement::{on_plan, place_units};

const READ_PERIOD: Duration = seconds(30);
const READ_RETRY: Duration = seconds(5);

/// Brings the buffer's units and its status up to date.
pub fn reconcile(key: &Key, state: &mut State, out: &mut Outbox) {
    let Some(buffer) = state.cluster.buffers().get(key).cloned() else {
        state.in_flight.buffers.remove(key);
        return out.cluster_changed(state.view());
    };
    if let Some(workload) = buffer.spec.scalable_ref.as_ref().filter(|workload| is_readable(workload)) {
        read_workload(key, workload, state, out);
    }
    if let Some(resolution) = update_units(key, &buffer.spec, state, out) {
        write_status(&buffer, state.in_flight.buffers.entry(key), &resolution, state.now, out);
    }
}

/// Workloads are not watched, so the one that a buffer refers to is read now and then.
fn read_workload(key: &Key, workload: &ScalableRef, state: &mut State, out: &mut Outbox) {
    let known = state.in_flight.buffers.entry(key);
    let is_new = known.switch_to(workload);
    if !is_new && out.wait_until(known.next_read(), Task::Buffer(key.clone())) {
        return;
    }
    known.set_next_read(state.now + READ_PERIOD);
    let call = KubeCall::ReadTemplate {
        plural: workload.kind.to_lowercase() + "s",
        key: Key::new(key.namespace(), &workload.name),
    };
    out.ask_kube(call, KubePending::BufferWorkload { buffer: key.clone(), workload: workload.clone() });
}

pub fn on_workload(key: &Key, workload: ScalableRef, reply: KubeReply, state: &mut State, out: &mut Outbox) {
    out.enqueue(Task::Buffer(key.clone()));
    let Some(known) = state.in_flight.buffers.get_mut(key) else { return };
    if let KubeReply::Done(found) = &reply
        && let [(_, Object::Template(template))] = &found[..]
    {
        return known.note_workload(workload, Some(template.clone()));
    }
    let error = match &reply {
        KubeReply::Rejected { code: 404, .. } => return known.note_workload(workload, None),
        KubeReply::Rejected { message, .. } | KubeReply::Unknown(message) => message,
        _ => "its pod template cannot be read",
    };
    known.set_next_read(state.now + READ_RETRY);
    known.note_failed_read(workload, error);
}

fn write_status(buffer: &CapacityBuffer, known: &BufferState, resolution: &Resolution, now: Time, out: &mut Outbox) {
    let meta = &buffer.metadata;
    let units = known.units().len();
    let mut status = buffer.status.clone();
    status.provisioning_strategy.clone_from(&buffer.spec.provisioning_strategy);
    status.pod_template_ref = buffer.spec.pod_template_ref.clone().filter(|_| resolution.is_ok());
    status.pod_template_generation =
        status.pod_template_ref.as_ref().and(resolution.as_ref().ok()).map(|own| own.generation);
    status.replicas = resolution.is_ok().then_some(units as i32);
    let mut set = |kind: &str, truth: Status, reason: &str, message: &str| {
        status.conditions.set(meta, now, kind, truth, reason, message)
    };
    if let Err(problem) = resolution {
        set("ReadyForProvisioning", Status::False, problem.reason, &problem.message);
        set("Provisioning", Status::False, "NotReadyForProvisioning", &problem.message);
    } else {
        let note =
            if units == MAX_UNITS { format!("no buffer has more than {MAX_UNITS} units") } else { String::new() };
        set("ReadyForProvisioning", Status::True, "Resolved", &note);
        match known.verdict() {
            _ if units == 0 => set("Provisioning", Status::False, "BufferEmpty", "it comes to no units"),
            Some(UnitVerdict::Fit) => set("Provisioning", Status::True, "FitsExistingCapacity", ""),
            Some(UnitVerdict::NeedCapacity(message)) => {
                set("Provisioning", Status::False, "RequiresNewCapacity", message)
            }
            None => {}
        }
    }
    out.save(Kind::CapacityBuffer, (meta, &buffer.status), (meta, &status), Vec::new());
}
