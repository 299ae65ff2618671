//! The conditions and taints that show a node's standing in disruption.

use joiner_api::{NodeClaim, Status, TaintEffect, Time, keys};
use joiner_model::{Key, Node};

use crate::agenda::{Task, seconds};
use crate::provision::lift_hold;
use crate::{Engine, names};

impl Engine {
    /// When the claim's pods will have been still for its pool's `consolidateAfter`; `None` for never.
    pub(super) fn quiet_from(&self, claim: &NodeClaim) -> Option<Time> {
        let pool = self.cluster.pool_of(claim).filter(|pool| pool.spec.replicas.is_none())?;
        let initialized = claim.status.conditions.true_since("Initialized")?;
        let unstored = self.disruption.pod_events.get(&claim.status.node_name.as_str().into()).copied();
        Some(
            claim.status.last_pod_event_time.max(unstored).unwrap_or(initialized)
                + pool.spec.disruption.quiet_period()?,
        )
    }

    pub(crate) fn mark_disruptable(&mut self, key: &Key, claim: &mut NodeClaim) {
        let before = (claim.status.conditions.is_true("Consolidatable"), claim.status.conditions.is_true("Drifted"));
        let unstored = self.disruption.pod_events.get(&claim.status.node_name.as_str().into());
        if let Some(last) =
            unstored.filter(|last| claim.status.last_pod_event_time.is_none_or(|stored| **last >= stored + seconds(10)))
        {
            claim.status.last_pod_event_time = Some(Time(last.0 - last.0 % 1000));
        }
        let is_quiet = self.quiet_from(claim).is_some_and(|from| self.is_due(from, Task::Claim(key.clone())));
        let command = self.disruption.command_removing(key.name());
        let marks = [
            ("Consolidatable", Some(is_quiet.then_some("Consolidatable".into()))),
            ("Drifted", self.drift_of(claim).map(|reason| reason.map(String::from))),
            ("DisruptionReason", Some(command.map(|command| command.reason.to_string()))),
        ];
        for (kind, verdict) in marks {
            match verdict {
                Some(Some(reason)) => claim.status.conditions.set(
                    &claim.metadata,
                    self.now,
                    kind,
                    Status::True,
                    &reason,
                    if reason == kind && kind != "DisruptionReason" { "" } else { &reason },
                ),
                Some(None) => claim.status.conditions.remove(kind),
                None => {}
            }
        }
        if before != (is_quiet, claim.status.conditions.is_true("Drifted")) {
            self.cluster_changed();
        }
    }

    /// Gives a node that is staying exactly the taints of Joiner's that it should have now.
    pub(crate) fn sync_taints(&mut self, node: &Node, claim: Option<&NodeClaim>) {
        if !node.is_managed() || claim.is_some_and(|claim| claim.metadata.is_deleting()) {
            return;
        }
        let key = claim.map(|claim| Key::from(&claim.metadata)).unwrap_or_default();
        let (is_removing, is_due) = (self.disruption.is_removing(key.name()), self.disruption.due.contains(&key));
        if let Some(claim) = claim {
            self.review_hold(claim, node);
        }
        let mut next = node.clone();
        if !self.provisioning.holds.contains_key(&key) {
            lift_hold(&mut next);
        }
        next.taints.retain(|taint| match (taint.key.as_str(), taint.effect) {
            _ if names::is_hold(taint) => true,
            (keys::DISRUPTED_TAINT, TaintEffect::NoSchedule) => is_removing,
            (names::DUE_TAINT, _) => is_due,
            _ => true,
        });
        for taint in [is_removing.then(names::disrupted_taint), is_due.then(names::due_taint)].into_iter().flatten() {
            if !next.taints.iter().any(|present| present.same_as(&taint)) {
                next.taints.push(taint);
            }
        }
        self.save_node(node, &next, Vec::new());
    }
}
