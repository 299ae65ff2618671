//! Brings a buffer's units up to date. The buffers controller and the preview share this step.

use joiner_api::BufferSpec;
use joiner_model::Key;

use crate::outbox::Outbox;
use crate::state::State;
use crate::state::in_flight::buffers::Resolution;

/// Returns the template that the units were made from. It is `None` while the buffer's workload is being read.
pub fn update_units(key: &Key, spec: &BufferSpec, state: &mut State, out: &mut Outbox) -> Option<Resolution> {
    let resolution = state.view().resolve_buffer(key, spec)?;
    let units = resolution.as_ref().map(|template| state.view().units_of(key, spec, template)).unwrap_or_default();
    if state.in_flight.buffers.entry(key).set_units(units) {
        out.place_units_soon(state.view());
    }
    Some(resolution)
}
