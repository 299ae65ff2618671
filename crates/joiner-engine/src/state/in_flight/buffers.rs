//! Holds the units of each CapacityBuffer, and the hosts that keep room for them. A *unit* is a pod that exists only in
//! plans. `controllers::buffers` places them.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_api::{ScalableRef, Time};
use joiner_model::{Key, Pod, PodTemplate};

use super::unused_launches::UnusedStreak;
use crate::report::Problem;
use crate::time::{minutes, seconds};

/// A buffer's pod template, or why it has none.
pub type Resolution = Result<Arc<PodTemplate>, Problem>;

/// The units on each host, by the host's name.
pub type UnitPlacements = BTreeMap<String, Vec<Arc<Pod>>>;

#[derive(Default)]
pub struct Buffers {
    states: BTreeMap<Key, BufferState>,
    placements: UnitPlacements,
}

/// What the last pass found for a buffer's units.
#[derive(Clone)]
pub enum UnitVerdict {
    Fit,
    /// The message says whether nodes are being launched, or why not.
    NeedCapacity(String),
}

#[derive(Default)]
pub struct BufferState {
    /// The last answer about the workload that the buffer refers to.
    workload: Option<(ScalableRef, Resolution)>,
    next_read: Time,
    units: Vec<Arc<Pod>>,
    /// It is `None` until a pass has seen these units.
    verdict: Option<UnitVerdict>,
    unused_launches: UnusedStreak,
}

/// The buffer that a unit belongs to.
pub fn buffer_of(unit: &Pod) -> Key {
    Key::new(unit.key.namespace(), unit.key.name().split('#').next().unwrap_or_default())
}

impl Buffers {
    pub fn is_empty(&self) -> bool {
        self.states.is_empty()
    }

    pub fn get(&self, buffer: &Key) -> Option<&BufferState> {
        self.states.get(buffer)
    }

    pub fn get_mut(&mut self, buffer: &Key) -> Option<&mut BufferState> {
        self.states.get_mut(buffer)
    }

    /// A buffer that has no state yet gets an empty one.
    pub fn entry(&mut self, buffer: &Key) -> &mut BufferState {
        self.states.entry(buffer.clone()).or_default()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&Key, &mut BufferState)> {
        self.states.iter_mut()
    }

    pub fn remove(&mut self, buffer: &Key) {
        self.states.remove(buffer);
        for units in self.placements.values_mut() {
            units.retain(|unit| buffer_of(unit) != *buffer);
        }
    }

    pub fn units(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.states.values().flat_map(|state| &state.units)
    }

    /// The units that the last pass left on a host.
    pub fn on(&self, host: &str) -> &[Arc<Pod>] {
        self.placements.get(host).map_or(&[], Vec::as_slice)
    }

    pub fn place(&mut self, host: &str, unit: Arc<Pod>) {
        self.placements.entry(host.into()).or_default().push(unit);
    }

    pub fn placements(&self) -> &UnitPlacements {
        &self.placements
    }

    pub fn take_placements(&mut self) -> UnitPlacements {
        std::mem::take(&mut self.placements)
    }

    /// Until when no node is launched for this unit's buffer.
    pub fn paused_until(&self, unit: &Pod, now: Time) -> Option<Time> {
        self.states.get(&buffer_of(unit))?.unused_launches.paused_until(now)
    }

    pub fn forget_unused_launches(&mut self) {
        for state in self.states.values_mut() {
            state.unused_launches.reset();
        }
    }
}

impl BufferState {
    pub fn units(&self) -> &[Arc<Pod>] {
        &self.units
    }

    /// Returns whether a pass has yet to see these units.
    pub fn set_units(&mut self, units: Vec<Arc<Pod>>) -> bool {
        if self.units != units {
            self.units = units;
            self.verdict = None;
        }
        self.verdict.is_none()
    }

    pub fn verdict(&self) -> Option<&UnitVerdict> {
        self.verdict.as_ref()
    }

    pub fn set_verdict(&mut self, verdict: UnitVerdict) {
        self.verdict = Some(verdict);
    }

    pub fn resolution_of(&self, workload: &ScalableRef) -> Option<&Resolution> {
        self.workload.as_ref().filter(|(known, _)| known == workload).map(|(_, resolution)| resolution)
    }

    /// Whether the workload has been asked for, and nothing is known of it yet.
    pub fn awaits_first_read(&self) -> bool {
        self.workload.is_none() && self.next_read > Time::default() && self.verdict.is_none() && self.units.is_empty()
    }

    /// Forgets the answer about any other workload, and returns whether there was one.
    pub fn switch_to(&mut self, workload: &ScalableRef) -> bool {
        self.workload.take_if(|(known, _)| known != workload).is_some()
    }

    pub fn next_read(&self) -> Time {
        self.next_read
    }

    pub fn set_next_read(&mut self, when: Time) {
        self.next_read = when;
    }

    /// The `template` is `None` if there is no such workload.
    pub fn note_workload(&mut self, workload: ScalableRef, template: Option<Arc<PodTemplate>>) {
        let missing = || {
            Problem::new(
                "ScalableRefNotFound",
                format!("spec.scalableRef: there is no {} {}", workload.kind, workload.name),
            )
        };
        let resolution = template.ok_or_else(missing);
        self.workload = Some((workload, resolution));
    }

    /// The last answer stands meanwhile, so that a passing failure costs no node.
    pub fn note_failed_read(&mut self, workload: ScalableRef, error: &str) {
        let problem = Problem::new("ResolutionFailed", format!("spec.scalableRef: {error}"));
        self.workload.get_or_insert((workload, Err(problem)));
    }

    pub fn note_unused_launch(&mut self, now: Time, launched: Time) {
        let last = self.unused_launches.last();
        if last < launched + seconds(1) && now >= last + minutes(60) {
            self.unused_launches.reset();
        }
        self.unused_launches.note_launch(now, launched, None);
    }
}
