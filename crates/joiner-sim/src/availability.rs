//! Measures what a run costs its workloads: how long pods wait, how long workloads are down, and how many of them one
//! node or one zone holds whole.

use std::collections::BTreeMap;
use std::time::Duration;

use joiner_api::Time;
use joiner_model::{Exposure, Host, Phase, Pod, Replica};

use crate::Figures;
use crate::scenario::Starved;

/// This is longer than the slowest node takes to boot by default.
const STARVED_AFTER: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Availability {
    pending_pods: i64,
    workloads: BTreeMap<String, ReplicaCounts>,
    down_workloads: i64,
    /// The time up to which the two sums below are complete.
    counted_until: Time,
    pod_seconds_pending: f64,
    outage_seconds: f64,
    /// The exposure at each moment at which some workload had two replicas.
    exposures: Vec<Exposure>,
    starved: Starved,
}

#[derive(Default)]
struct ReplicaCounts {
    running: i64,
    pending: i64,
    /// Whether a replica has run since the workload last had none at all. Until then it is starting, and not down.
    has_run: bool,
    emptied_at: Time,
}

impl ReplicaCounts {
    fn is_down(&self) -> bool {
        self.has_run && self.running == 0 && self.pending > 0
    }

    fn add(&mut self, is_running: bool, change: i64, now: Time) {
        /// A controller replaces a lost pod well within this many seconds.
        const REPLACED_WITHIN: u64 = 1;
        if self.running + self.pending == 0 && now.since(self.emptied_at).as_secs() > REPLACED_WITHIN {
            self.has_run = false;
        }
        if is_running {
            self.running += change;
            self.has_run = true;
        } else {
            self.pending += change;
        }
        if self.running + self.pending == 0 {
            self.emptied_at = now;
        }
    }
}

impl Availability {
    pub fn see_pod(&mut self, old: Option<&Pod>, new: Option<&Pod>, now: Time) {
        self.count_until(now);
        if let Some(pod) = old.filter(|pod| pod.is_active() && new.is_none_or(|new| !new.is_active())) {
            self.count_if_starved(pod, now);
        }
        for (pod, change) in [(old, -1), (new, 1)] {
            let Some(pod) = pod.filter(|pod| pod.is_active() && !pod.belongs_to_node()) else { continue };
            let is_running = pod.phase == Phase::Running;
            if !is_running {
                self.pending_pods += change;
            }
            let Some(workload) = pod.replica_of() else { continue };
            let counts = self.workloads.entry(format!("{}/{}", workload.namespace, workload.name)).or_default();
            self.down_workloads -= i64::from(counts.is_down());
            counts.add(is_running, change, now);
            self.down_workloads += i64::from(counts.is_down());
        }
    }

    fn count_if_starved(&mut self, pod: &Pod, now: Time) {
        let wait = now.since(pod.created);
        if pod.node.is_none() && !pod.belongs_to_node() && wait >= STARVED_AFTER {
            self.starved.pods += 1;
            self.starved.longest_wait_seconds = self.starved.longest_wait_seconds.max(wait.as_secs_f64());
        }
    }

    fn count_until(&mut self, now: Time) {
        let seconds = now.since(self.counted_until).as_secs_f64();
        self.pod_seconds_pending += seconds * self.pending_pods as f64;
        self.outage_seconds += seconds * self.down_workloads as f64;
        self.counted_until = now;
    }

    pub fn sample_exposure<'a>(&mut self, hosts: impl Iterator<Item = &'a Host>) {
        let exposure = Exposure::of(hosts.flat_map(Replica::all_on));
        if exposure.workloads > 0 {
            self.exposures.push(exposure);
        }
    }

    /// `pods` are those that are left at the end.
    pub fn finish<'a>(mut self, now: Time, pods: impl Iterator<Item = &'a Pod>, figures: &mut Figures) {
        self.count_until(now);
        let deleted = self.starved.pods;
        for pod in pods.filter(|pod| pod.is_active()) {
            self.count_if_starved(pod, now);
        }
        figures.starved = Starved { still_pending: self.starved.pods - deleted, ..self.starved };
        figures.pod_seconds_pending = self.pod_seconds_pending.round();
        figures.outage_seconds = self.outage_seconds.round();
        for exposure in &self.exposures {
            let weight = 1.0 / (exposure.workloads * self.exposures.len()) as f64;
            figures.on_one_node += weight * exposure.on_one_node.len() as f64;
            figures.in_one_zone += weight * exposure.in_one_zone.len() as f64;
        }
    }
}
