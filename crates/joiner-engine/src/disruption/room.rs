//! The last check before a command deletes its nodes: other pods may have taken the room since it was planned.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_model::{Key, Placement, Pod, Snapshot};

use crate::Engine;
use crate::protocol::{Product, Work};

impl Engine {
    /// The pods that the command sends to existing nodes, if anything has happened that could cost them their place.
    fn pods_in_doubt(&mut self, id: u64) -> Vec<Arc<Pod>> {
        let command = &self.disruption.commands[&id];
        let (claims, replacements, room_changes) =
            (command.claims.clone(), command.replacements.clone(), command.room_changes);
        let overbooked = replacements.iter().filter(|claim| self.withdraw_if_overbooked(claim)).count();
        let is_in_doubt = overbooked > 0 || room_changes != self.disruption.room_changes;
        // A static node is replaced one for one, whatever becomes of its pods.
        let claims = claims.iter().filter_map(|key| self.cluster.claims.get(key));
        let dynamic = claims
            .filter(|claim| is_in_doubt && self.cluster.pool_of(claim).is_none_or(|pool| pool.spec.replicas.is_none()));
        let pods = dynamic.flat_map(|claim| self.cluster.pods_on(&claim.status.node_name));
        pods.filter(|pod| self.will_move(pod) && !self.provisioning.promises.has(&pod.key)).cloned().collect()
    }

    /// One solve serves all the commands that are waiting, since each takes a snapshot of the whole cluster.
    pub(super) fn confirm_room(&mut self, waiting: Vec<u64>) {
        let (mut pods, mut owners) = (Vec::new(), Vec::new());
        for id in waiting {
            let own = self.pods_in_doubt(id);
            if own.is_empty() {
                self.proceed(id);
            }
            owners.extend(own.iter().map(|_| id));
            pods.extend(own);
        }
        if pods.is_empty() {
            return;
        }
        let mut snapshot = Snapshot { pods, hosts: self.hosts(), ..self.setting() };
        for host in &mut snapshot.hosts {
            host.closed |= self.claim_of_host(&host.name).is_some_and(|claim| !self.is_open(claim));
        }
        self.disruption.is_confirming = true;
        self.compute(Work::Solve(Arc::new(snapshot), self.settings.solver), move |engine, product| {
            engine.disruption.is_confirming = false;
            let is_refused = |pod: usize| !matches!(&product, Product::Plan(_, plan) if matches!(plan.placements[pod], Placement::Host(_)));
            let failed: BTreeSet<u64> = (0..owners.len()).filter(|pod| is_refused(*pod)).map(|pod| owners[pod]).collect();
            for id in owners.into_iter().collect::<BTreeSet<u64>>() {
                if failed.contains(&id) {
                    engine.handle_lack_of_room(id);
                } else {
                    engine.proceed(id);
                }
            }
        });
    }

    fn handle_lack_of_room(&mut self, id: u64) {
        let Some(command) = self.disruption.commands.get(&id) else { return };
        let is_used = |key: &Key| {
            let claim = self.cluster.claims.get(key);
            claim.is_some_and(|claim| self.cluster.pods_on(&claim.status.node_name).any(|pod| pod.is_reschedulable()))
        };
        // Other pods, often those of another command, have made good use of such a replacement.
        let is_wasted = !command.replacements.iter().all(is_used);
        if !is_wasted && self.would_overshoot(&command.claims, &command.replacements) {
            // Either the old nodes or the new ones must go, and only the first is progress.
            return self.proceed(id);
        }
        self.back_out(id, "the room for its pods has been taken", is_wasted);
    }
}
