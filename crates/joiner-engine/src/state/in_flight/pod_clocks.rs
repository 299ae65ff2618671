//! Records when each pod that is not ready yet was first seen and first placed. Only metrics read this.

use joiner_api::Time;
use joiner_model::Key;
use rustc_hash::FxHashMap;

use super::shrink_if_sparse;

#[derive(Default)]
pub struct PodClocks(FxHashMap<Key, PodClock>);

#[derive(Clone, Copy)]
pub struct PodClock {
    pub seen: Time,
    /// Whether a pass has looked at the pod.
    pub is_decided: bool,
    /// When a pass first found it a place.
    pub placed: Option<Time>,
}

impl PodClocks {
    pub fn get(&self, pod: &Key) -> Option<PodClock> {
        self.0.get(pod).copied()
    }

    pub fn start(&mut self, pod: &Key, now: Time) {
        self.0.insert(pod.clone(), PodClock { seen: now, is_decided: false, placed: None });
    }

    pub fn note_decision(&mut self, pod: &Key, has_place: bool, now: Time) {
        if let Some(clock) = self.0.get_mut(pod) {
            clock.placed = has_place.then(|| clock.placed.unwrap_or(now));
            clock.is_decided = true;
        }
    }

    pub fn stop(&mut self, pod: &Key) {
        self.0.remove(pod);
        shrink_if_sparse(&mut self.0);
    }
}
