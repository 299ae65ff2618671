//! Makes the last check before a command deletes its nodes, since other pods may have taken the room after it was
//! planned.

use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_api::NodeClaim;
use joiner_model::{Key, Placement, Pod, Snapshot};
use joiner_solver::Options;

use super::DisruptionController;
use super::commands::{Blame, existing};
use crate::actions::assignments::release_assignments;
use crate::outbox::Outbox;
use crate::outbox::pending::SolverPending;
use crate::protocol::{Answer, Question};
use crate::state::State;
use crate::state::in_flight::removals::{CommandId, Removal};
use crate::view::View;

impl DisruptionController {
    /// One solve serves all the commands that are waiting, since each takes a snapshot of the whole cluster.
    pub(super) fn check_room(&mut self, waiting: Vec<CommandId>, state: &mut State, out: &mut Outbox) {
        let mut pods = Vec::new();
        let mut commands = Vec::new();
        for id in waiting {
            if has_unusable_replacement(id, state.view()) {
                self.await_replacements_again(id, state, out);
                continue;
            }
            let (Some(command), Some(removal)) =
                (self.commands.get_mut(&id), state.in_flight.removals.get(id).cloned())
            else {
                continue;
            };
            let mut is_in_doubt = command.room_changes != state.in_flight.removals.room_changes();
            for replacement in &removal.replacements {
                let view = state.view();
                command.has_small_replacement |= view.is_too_small(replacement);
                if view.is_overbooked(replacement)
                    || view.has_rival_pods(replacement)
                    || view.lacks_devices(replacement)
                {
                    release_assignments(replacement, state, out);
                    is_in_doubt = true;
                }
            }
            let own = if is_in_doubt && !removal.terminates_first {
                pods_for_existing_nodes(&removal, state.view())
            } else {
                Vec::new()
            };
            if own.is_empty() {
                self.begin_deleting(id, state, out);
            }
            commands.extend(std::iter::repeat_n(id, own.len()));
            pods.extend(own);
        }
        if !pods.is_empty() {
            self.is_checking_room = true;
            // A command that waits here is not called off by a new pause or protection, so its wait is kept short.
            self.next_room_check = state.now + state.view().rest_between_passes() / 2;
            let snapshot = snapshot_of_open_nodes(pods, state.view());
            // Preferences shape only new nodes.
            let options = Options { respect_preferences: false, ..state.settings.solver };
            out.ask_solver(Question::Schedule(Arc::new(snapshot), options), SolverPending::RoomCheck { commands });
        }
    }

    /// Each pod of the snapshot has its command in `commands`.
    pub fn on_room_check(&mut self, commands: &[CommandId], answer: &Answer, state: &mut State, out: &mut Outbox) {
        self.is_checking_room = false;
        let has_place =
            |pod: usize| matches!(answer, Answer::Plan(_, plan) if matches!(plan.placements[pod], Placement::Host(_)));
        let mut has_room: BTreeMap<CommandId, bool> = BTreeMap::new();
        for (pod, id) in commands.iter().enumerate() {
            *has_room.entry(*id).or_insert(true) &= has_place(pod);
        }
        for (id, has_room) in has_room {
            if has_unusable_replacement(id, state.view()) {
                self.await_replacements_again(id, state, out);
            } else if has_room {
                self.begin_deleting(id, state, out);
            } else {
                self.handle_lack_of_room(id, state, out);
            }
        }
    }

    fn handle_lack_of_room(&mut self, id: CommandId, state: &mut State, out: &mut Outbox) {
        let view = state.view();
        let Some(removal) = view.in_flight.removals.get(id) else { return };
        // Other pods, often those of another command, have made good use of such a replacement.
        let is_used = |key: &Key| {
            view.cluster.claims().get(key).is_some_and(|claim| view.cluster.has_workload_on(&claim.status.node_name))
        };
        let was_sound = self.commands.get(&id).is_some_and(|command| !command.has_small_replacement);
        if was_sound && removal.replacements.iter().any(is_used) && view.would_overshoot(removal) {
            // Either the old nodes or the new ones must go, and only the first is progress.
            return self.begin_deleting(id, state, out);
        }
        let are_all_used = removal.replacements.iter().all(is_used);
        let blame = if are_all_used { Blame::ChangedCluster } else { Blame::FailedReplacement };
        self.abort(id, "the room for its pods has been taken", blame, state, out);
    }
}

/// Whether a replacement has gone, or has stopped working, since the command last waited for it.
fn has_unusable_replacement(id: CommandId, view: View) -> bool {
    let is_usable = |key: &Key| view.cluster.claims().get(key).is_some_and(|claim| view.takes_pods(claim));
    view.in_flight.removals.get(id).is_some_and(|removal| !removal.replacements.iter().all(is_usable))
}

/// The pods that the command has not assigned to a replacement.
fn pods_for_existing_nodes(removal: &Removal, view: View) -> Vec<Arc<Pod>> {
    // A static node is replaced one for one, whatever becomes of its pods.
    let is_dynamic =
        |claim: &&Arc<NodeClaim>| view.cluster.pool_of(claim).is_none_or(|pool| pool.spec.replicas.is_none());
    let pods = existing(&removal.claims, view.cluster)
        .filter(is_dynamic)
        .flat_map(|claim| view.cluster.pods_on(&claim.status.node_name));
    pods.filter(|pod| view.will_move(pod) && !view.in_flight.assignments.has(&pod.key)).cloned().collect()
}

/// It has no pools, so the pods can go only to nodes that take pods now, with the volumes that those have now.
fn snapshot_of_open_nodes(pods: Vec<Arc<Pod>>, view: View) -> Snapshot {
    let mut snapshot = Snapshot { pods, hosts: view.hosts(), ..view.empty_snapshot() };
    for host in &mut snapshot.hosts {
        host.closed |= view.claim_of_host(&host.name).is_some_and(|claim| !view.is_open(claim));
        host.is_new = false;
    }
    snapshot
}
