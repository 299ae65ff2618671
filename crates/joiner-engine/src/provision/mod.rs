//! Pending pods become claims: batching, the pass through the solver, and committing its plan.

mod commit;
mod holds;
mod hosts;
mod promises;
mod steering;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use joiner_api::Time;
use joiner_model::{Key, Node, Pod, Snapshot};

use self::holds::Holds;
pub use self::holds::lift_hold;
use self::promises::Promises;
pub use self::promises::futile_pause_end;
use self::steering::Steering;
use crate::agenda::{Task, seconds};
use crate::protocol::{Product, Work};
use crate::report::timing;
use crate::{Engine, Report};

/// How often pods that are still waiting are looked at again.
const REPEAT: Duration = seconds(10);

#[derive(Default)]
pub struct Provisioning {
    /// When the open batch got its first trigger, and when it closes.
    window: Option<(Time, Time)>,
    next_repeat: Option<Time>,
    /// How many pods the solver is working on, and since when.
    pub(crate) solving: Option<(usize, Time)>,
    /// Counts the times that room or limits were handed out; a plan from before one may hand them out again.
    pub(crate) commits: u64,
    pub(crate) promises: Promises,
    steering: Steering,
    pub(crate) holds: Holds,
    /// The pods on nodes that are leaving for which the last pass found room on an open node.
    pub(crate) with_room: BTreeSet<Key>,
    /// Nodes that a pending pod is expected to land on, and until when that keeps them from disruption.
    pub(crate) expecting: BTreeMap<Key, Time>,
    /// Of the last pass: the pods that no pool could take, and those that were tried on none.
    pub(crate) unschedulable: usize,
    pub(crate) ignored: usize,
    /// Whether a limit or a cap kept one of them from a node.
    pub(crate) is_at_limit: bool,
}

impl Provisioning {
    /// Whether real pods are about to be planned for. A batch that is still open counts only until one `has_waited`.
    pub fn is_busy(&self, has_waited: bool) -> bool {
        self.solving.is_some() || self.window.is_some() && !has_waited
    }
}

impl Engine {
    /// Opens or extends the batch.
    pub(crate) fn provision_soon(&mut self) {
        let (now, settings) = (self.now, &self.settings);
        let opened = self.provisioning.window.map_or(now, |(opened, _)| opened);
        let closes = (now + settings.batch_idle).min(opened + settings.batch_max);
        self.provisioning.window = Some((opened, closes));
        self.agenda.at(closes, Task::Provision);
    }

    /// For pods that have had their batch already.
    pub(crate) fn provision_at_once(&mut self) {
        self.provision_by(self.now + seconds(1) / 50);
    }

    pub(crate) fn provision_by(&mut self, soon: Time) {
        self.provisioning.next_repeat = Some(self.provisioning.next_repeat.map_or(soon, |next| next.min(soon)));
        self.agenda.at(soon, Task::Provision);
    }

    pub(crate) fn provisioning_sees_pod(&mut self, old: Option<&Pod>, new: Option<&Pod>) {
        if new.is_some_and(|pod| pod.needs_node() && !old.is_some_and(|old| old.needs_node() && old.uid == pod.uid)) {
            self.provision_soon();
        }
        if let Some(old) = old {
            self.follow_promised_pod(old, new);
        }
    }

    pub(crate) fn provision(&mut self) {
        let state = &self.provisioning;
        let Some(due) =
            state.window.map(|(_, closes)| closes).or(state.next_repeat).filter(|_| state.solving.is_none())
        else {
            return;
        };
        if !self.is_due(due, Task::Provision) {
            return;
        }
        // Answers that are on their way would change the plan, but none may hold it up for long.
        let is_early = self.classes_are_loading() && self.now < due + seconds(30)
            || self.launches.is_imminent() && self.now < due + seconds(2);
        if is_early {
            return self.agenda.at(self.now + seconds(1) / 4, Task::Provision);
        }
        (self.provisioning.window, self.provisioning.next_repeat) = (None, None);
        if self.settings.is_shadow {
            return self.provision_in_shadow();
        }
        self.review_promises();
        let (pods, is_anyone_waiting) = self.pods_to_place();
        if is_anyone_waiting {
            self.provisioning.next_repeat = Some(self.now + REPEAT);
            self.agenda.at(self.now + REPEAT, Task::Provision);
        }
        if pods.is_empty() {
            (self.provisioning.unschedulable, self.provisioning.ignored, self.provisioning.is_at_limit) = (0, 0, false);
            return;
        }
        let snapshot = self.snapshot(pods);
        snapshot.pools.iter().for_each(|pool| self.check_for_blanket_denial(pool));
        let basis = self.plan_basis();
        self.provisioning.solving = Some((snapshot.pods.len(), self.now));
        let began = self.now;
        let options =
            joiner_solver::Options { is_steered: self.can_nominate(snapshot.pods.len()), ..self.settings.solver };
        self.compute(Work::Solve(Arc::new(snapshot), options), move |engine, product| {
            engine.provisioning.solving = None;
            engine.agenda.now(Task::Provision);
            let took = engine.now.since(began);
            engine.emit(timing(
                "karpenter_scheduler_scheduling_duration_seconds",
                &[("controller", "provisioner")],
                took,
            ));
            match product {
                Product::Plan(..) if engine.plan_basis() != basis => engine.provision_at_once(),
                Product::Plan(snapshot, plan) => engine.commit(&snapshot, &plan, took),
                _ => engine.remind(
                    Report::error("a scheduling pass failed")
                        .detail("this is a bug in Joiner; the pass will be repeated"),
                ),
            }
        });
    }

    /// What must not change between a snapshot and the commit of its plan.
    pub(crate) fn plan_basis(&self) -> (u64, Vec<(String, i64, bool)>) {
        let pools = self
            .cluster
            .pools
            .values()
            .map(|pool| (pool.metadata.uid.clone(), pool.metadata.generation, pool.metadata.is_deleting()));
        (self.provisioning.commits, pools.collect())
    }

    pub(crate) fn snapshot(&mut self, pods: Vec<Arc<Pod>>) -> Snapshot {
        Snapshot { pods, pools: self.solver_pools(), hosts: self.hosts(), ..self.setting() }
    }

    /// A snapshot with no pods, hosts or pools.
    pub(crate) fn setting(&self) -> Snapshot {
        let supporting = &self.cluster.supporting;
        Snapshot {
            daemons: self.daemons(),
            reservations: self.free_reservations(),
            commitments: self.coverage().commitments,
            min_priority: self.options.min_priority,
            devices: self.settings.features.devices.then(|| supporting.devices.clone()),
            storage: supporting.storage.clone(),
            namespaces: supporting.namespaces.clone(),
            ..Snapshot::default()
        }
    }

    /// The pods that have no place yet, and whether any pod at all is waiting for one.
    pub(crate) fn pods_to_place(&mut self) -> (Vec<Arc<Pod>>, bool) {
        let cluster = &self.cluster;
        // A command has planned for its own pods.
        let is_planned_for =
            |node: &Node| cluster.claim_of(node).is_some_and(|claim| self.disruption.is_removing(&claim.metadata.name));
        let leaving = cluster
            .nodes
            .values()
            .filter(|node| self.is_leaving(node) && !is_planned_for(node))
            .flat_map(|node| cluster.pods_on(&node.metadata.name));
        let pending = cluster.pending.iter().filter_map(|key| cluster.pods.get(key));
        let mut pods: Vec<Arc<Pod>> = pending.chain(leaving.filter(|pod| self.will_move(pod))).cloned().collect();
        let is_anyone_waiting = !pods.is_empty();
        pods.retain(|pod| !self.provisioning.promises.has(&pod.key) && !self.is_preempting(pod));
        self.adopt_promises(&mut pods);
        pods.retain(|pod| !self.is_held_off(pod));
        (pods, is_anyone_waiting)
    }

    /// Whether a pod on a node that is going away will need room elsewhere any time soon.
    pub(crate) fn will_move(&self, pod: &Pod) -> bool {
        let mut budgets = self.cluster.supporting.budgets_of(pod).enumerate();
        let is_pinned =
            pod.is_protected(self.now) || budgets.any(|(index, (_, budget))| index > 0 || budget.never_allows);
        pod.is_reschedulable() && (pod.deleted.is_some() || !is_pinned || self.is_on_doomed_node(pod))
    }
}
