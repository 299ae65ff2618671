//! Asks for an instance to be followed until it is gone. `controllers::instances` sends the reads and wakes the tasks
//! of its claim and node, which then ask `View::is_instance_gone`.

use std::time::Duration;

use joiner_api::NodeClaim;

use crate::outbox::Outbox;
use crate::outbox::queue::Task;
use crate::state::State;

/// A moment's wait lets the instances of one command share a request.
const GATHERING_TIME: Duration = Duration::from_millis(100);

/// Has the instance read again soon, and leaves it running.
pub fn request_instance_state(provider_id: &str, claim: Option<&NodeClaim>, state: &mut State, out: &mut Outbox) {
    state.in_flight.terminations.follow(provider_id, false, state.now);
    read_until_gone(provider_id, claim, state, out);
}

/// Has the instance terminated. Joiner terminates instances in no other way.
pub fn request_termination(provider_id: &str, claim: Option<&NodeClaim>, state: &mut State, out: &mut Outbox) {
    state.in_flight.terminations.follow(provider_id, true, state.now);
    if let Some(claim) = claim {
        let until = state.view().listed_by(claim);
        state.in_flight.terminations.pursue(provider_id, until);
    }
    read_until_gone(provider_id, claim, state, out);
}

fn read_until_gone(provider_id: &str, claim: Option<&NodeClaim>, state: &mut State, out: &mut Outbox) {
    if (!state.view().is_instance_gone(provider_id, claim) || state.in_flight.terminations.is_pursued(provider_id))
        && let Some(next) = state.in_flight.terminations.plan_read(provider_id, state.now)
    {
        out.enqueue_at(next.max(state.now + GATHERING_TIME), Task::ReadInstances);
    }
}
