//! The finalizers of claims and nodes. Neither is removed while an instance may still be running.

mod drain;
mod instances;
mod roll_call;
mod surge;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{NodeClaim, Status, Time, keys};
use joiner_model::{Key, Kind, Node};

pub use self::drain::is_evicted_by_drain;
use self::instances::Watched;
use crate::agenda::{Task, seconds};
use crate::report::{claim_label, count, some_of, timing};
use crate::{Effect, Engine, Measure, Report, Sample, names};

/// Long enough to see a pod that was bound just before the taint.
const MINIMUM_DRAIN: Duration = seconds(5);

#[derive(Default)]
pub struct Terminations {
    /// By provider ID.
    watched: BTreeMap<String, Watched>,
    is_inspecting: bool,
    /// By path.
    lookups: BTreeMap<String, surge::Lookup>,
    /// After the API server has refused what a surge needs: until when pods are evicted as usual.
    surges_refused_until: Time,
    /// By UID, the pods that wait to be released, and since when.
    surges_began: BTreeMap<Box<str>, (Key, Time)>,
    roll_call: roll_call::RollCall,
    /// By node.
    last_looks: BTreeMap<Key, drain::LastLook>,
    /// For each claim whose instance lacks its name tags: when to try again, or `None` once it has them.
    pub tagging: BTreeMap<Key, Option<Time>>,
}

pub fn deadline(claim: &NodeClaim) -> Option<Time> {
    Time::parse(claim.metadata.annotation(keys::TERMINATION_DEADLINE)?)
}

/// Whether a user has asked that the claim's drain wait for no surge and no volume.
fn is_impatient(claim: &NodeClaim) -> bool {
    claim.metadata.annotation(names::RETRY).is_some()
}

impl Terminations {
    pub fn forget_instance(&mut self, provider_id: &str) {
        self.watched.remove(provider_id);
    }

    pub fn retry_surges(&mut self) {
        self.surges_refused_until = Time::default();
    }
}

impl Engine {
    pub(crate) fn forget_claim(&mut self, key: &Key) {
        self.terminations.tagging.remove(key);
        self.provisioning.holds.remove(key);
        self.disruption.forget(key);
        self.interruptions.forget(key);
    }

    pub(crate) fn finalize_claim(&mut self, key: &Key, claim: &Arc<NodeClaim>) {
        if !claim.metadata.has_finalizer(keys::FINALIZER) || self.launches.is_unsettled(claim) {
            return;
        }
        let (mut next, deleted) = (NodeClaim::clone(claim), claim.metadata.deletion_timestamp.unwrap_or(self.now));
        if self.force_if_impaired(claim) {
            return;
        }
        if let Some(period) =
            claim.termination_grace_period().filter(|_| deadline(claim).is_none() && claim.is_registered())
        {
            next.metadata.annotations.insert(keys::TERMINATION_DEADLINE.into(), (deleted + period).to_string());
            let report = self.about_node_of(
                claim,
                Report::error("node has a termination deadline").event("TerminationGracePeriodExpiring"),
            );
            self.save_claim(
                claim,
                &next,
                vec![report.detail(format!("all pods will be deleted by {}", deleted + period)).into()],
            );
            return;
        }
        // A node that pods could land on is drained, even if it was never registered.
        let is_open = |node: &&Arc<Node>| !node.taints.iter().any(|taint| taint.key == keys::UNREGISTERED_TAINT);
        let nodes: Vec<Arc<Node>> =
            self.cluster.nodes_with(&claim.status.provider_id).filter(is_open).cloned().collect();
        nodes.iter().for_each(|node| self.delete_with_drain(node, Vec::new()));
        if nodes.iter().any(|node| !node.metadata.is_deleting() || node.metadata.has_finalizer(keys::FINALIZER)) {
            return;
        }
        let is_unseen = claim.is_launched() && self.cluster.nodes_with(&claim.status.provider_id).next().is_none();
        if is_unseen && !claim.status.conditions.is_true("InstanceTerminating") && !self.surely_has_no_node(key, claim)
        {
            return;
        }
        if claim.is_launched() && !self.is_terminated(claim, &mut next) {
            self.save_claim(claim, &next, Vec::new());
            return;
        }
        let mut next = NodeClaim::clone(claim);
        next.metadata.finalizers.retain(|each| each != keys::FINALIZER);
        let labels = [
            ("nodepool", claim.pool()),
            ("capacity_type", claim_label(claim, keys::CAPACITY_TYPE)),
            ("zone", claim_label(claim, keys::ZONE)),
        ];
        let stopping = claim.status.conditions.true_since("InstanceTerminating").unwrap_or(self.now);
        let news = vec![
            Report::info("deleted nodeclaim").about(Kind::NodeClaim, &claim.metadata).into(),
            count("karpenter_nodeclaims_terminated_total", &labels),
            timing("karpenter_nodeclaims_termination_duration_seconds", &labels[..1], self.now.since(deleted)),
            timing(
                "karpenter_nodeclaims_instance_termination_duration_seconds",
                &labels[..1],
                self.now.since(stopping),
            ),
        ];
        self.save_claim(claim, &next, news);
        self.terminations.tagging.remove(key);
    }

    /// Takes two writes if the node lacks the finalizer.
    pub(crate) fn delete_with_drain(&mut self, node: &Node, on_success: Vec<Effect>) {
        let mut next = node.clone();
        if !node.metadata.is_deleting() && !node.metadata.has_finalizer(keys::FINALIZER) {
            next.metadata.finalizers.push(keys::FINALIZER.into());
        }
        next.metadata.labels.entry(keys::CLASS.into()).or_default();
        if !self.save_node(node, &next, Vec::new()) {
            self.delete(Kind::Node, &node.metadata, on_success);
        }
    }

    pub(crate) fn tend_node(&mut self, key: &Key) {
        let Some(node) = self.cluster.nodes.get(key).cloned() else {
            self.terminations.last_looks.remove(key);
            return;
        };
        let claim = self.cluster.claim_of(&node).cloned();
        claim.iter().for_each(|claim| self.repair(&node, claim));
        if !node.metadata.is_deleting() {
            return self.sync_taints(&node, claim.as_deref());
        }
        if !node.metadata.has_finalizer(keys::FINALIZER) || !node.is_managed() {
            return;
        }
        if let Some(claim) = &claim {
            self.delete(Kind::NodeClaim, &claim.metadata, Vec::new());
        }
        let is_dead = !node.ready && self.is_gone(&node.provider_id, claim.as_deref(), false);
        if is_dead || self.wind_down(key, &node, claim.as_ref()) {
            let mut next = Node::clone(&node);
            next.metadata.finalizers.retain(|each| each != keys::FINALIZER);
            let labels = [
                ("nodepool", node.metadata.label(keys::POOL).unwrap_or_default()),
                ("zone", node.metadata.label(keys::ZONE).unwrap_or_default()),
            ];
            let took = self.now.since(node.metadata.deletion_timestamp.unwrap_or(self.now)).as_secs_f64();
            let news = vec![
                Report::info("deleted node").about(Kind::Node, &node.metadata).into(),
                count("karpenter_nodes_terminated_total", &labels),
                Effect::Record(Sample::new(
                    Measure::Summary,
                    "karpenter_nodes_termination_duration_seconds",
                    &labels[..1],
                    took,
                )),
                timing(
                    "karpenter_nodes_lifetime_duration_seconds",
                    &labels[..1],
                    self.now.since(node.metadata.created()),
                ),
            ];
            self.save_node(&node, &next, news);
            if claim.is_none() {
                self.collect_soon();
            }
        }
    }

    /// Taints, drains, waits for volumes and terminates. Returns whether all of that is done.
    fn wind_down(&mut self, key: &Key, node: &Arc<Node>, claim: Option<&Arc<NodeClaim>>) -> bool {
        let mut shut = Node::clone(node);
        if !node.taints.contains(&names::disrupted_taint()) {
            shut.taints.retain(|taint| taint.key != keys::DISRUPTED_TAINT);
            shut.taints.push(names::disrupted_taint());
        }
        shut.metadata.labels.insert(keys::EXCLUDE_FROM_BALANCERS.into(), "karpenter".into());
        if self.save_node(node, &shut, vec![Report::info("tainted node").about(Kind::Node, &node.metadata).into()]) {
            return false;
        }
        let deadline = claim.and_then(|claim| deadline(claim));
        let drain_blocker = self.drain(node, claim.map(Arc::as_ref), deadline);
        let Some(claim) = claim else {
            let began = node.metadata.deletion_timestamp.unwrap_or(self.now);
            return drain_blocker.is_none()
                && self.is_due(began + MINIMUM_DRAIN, Task::Node(key.clone()))
                && self.is_surely_drained(key, None)
                && self.are_unclaimed_volumes_detached(key, node);
        };
        let mut next = NodeClaim::clone(claim);
        let is_done = self.is_drained(key, &mut next, drain_blocker, deadline)
            && self.are_volumes_detached(node, &mut next, deadline)
            && self.is_terminated(claim, &mut next);
        if !is_done {
            let has_drained = next.status.conditions.is_true("Drained") && !claim.status.conditions.is_true("Drained");
            let news = has_drained.then(|| count("karpenter_nodes_drained_total", &[("nodepool", claim.pool())]));
            self.save_claim(claim, &next, news.into_iter().collect());
        }
        is_done
    }

    fn is_drained(
        &mut self,
        node: &Key,
        claim: &mut NodeClaim,
        blocker: Option<String>,
        deadline: Option<Time>,
    ) -> bool {
        let conditions = &mut claim.status.conditions;
        let since = conditions.get("Drained").map_or(self.now, |drained| drained.last_transition_time.min(self.now));
        let is_drained = blocker.is_none()
            && (conditions.is_true("Drained")
                || self.is_due(since + MINIMUM_DRAIN, Task::Node(node.clone()))
                    && self.is_surely_drained(node, deadline));
        match is_drained {
            true => conditions.set_true(&claim.metadata, self.now, "Drained"),
            false => conditions.set(
                &claim.metadata,
                self.now,
                "Drained",
                Status::Unknown,
                "Draining",
                &blocker.unwrap_or("evicting pods".into()),
            ),
        }
        is_drained
    }

    fn are_volumes_detached(&mut self, node: &Node, claim: &mut NodeClaim, deadline: Option<Time>) -> bool {
        const KIND: &str = "VolumesDetached";
        let attached = self.attached_volumes(node);
        let wait = if is_impatient(claim) { Duration::ZERO } else { self.pool_options(claim.pool()).volume_wait };
        let conditions = &mut claim.status.conditions;
        if attached.is_empty() {
            conditions.set_true(&claim.metadata, self.now, KIND);
            return true;
        }
        let message = format!("waiting for the VolumeAttachments {}", some_of(attached));
        let until = conditions.true_since("Drained").unwrap_or(self.now) + wait;
        if self.is_due(until.min(deadline.unwrap_or(Time::NEVER)), Task::Node((&node.metadata).into())) {
            conditions.set(
                &claim.metadata,
                self.now,
                KIND,
                Status::False,
                "TerminationGracePeriodElapsed",
                &format!("gave up {message}"),
            );
            return true;
        }
        let message = format!("{message}, until {until} at the latest");
        conditions.set(&claim.metadata, self.now, KIND, Status::Unknown, "AwaitingVolumeDetachment", &message);
        self.report_volume_wait(node, message);
        false
    }

    /// The same for a node that has no claim to keep the time in.
    fn are_unclaimed_volumes_detached(&mut self, key: &Key, node: &Node) -> bool {
        let attached = self.attached_volumes(node);
        let Some(&drain::LastLook::Clear(drained)) = self.terminations.last_looks.get(key) else { return false };
        let until = drained + self.pool_options(node.metadata.label(keys::POOL).unwrap_or_default()).volume_wait;
        if attached.is_empty() || self.is_due(until, Task::Node(key.clone())) {
            return true;
        }
        let message = format!("waiting for the VolumeAttachments {}, until {until} at the latest", some_of(attached));
        self.report_volume_wait(node, message);
        false
    }

    fn report_volume_wait(&mut self, node: &Node, message: String) {
        self.remind(
            Report::info("awaiting volume detachment")
                .about(Kind::Node, &node.metadata)
                .event("AwaitingVolumeDetachment")
                .detail(message),
        );
    }

    fn is_terminated(&mut self, claim: &NodeClaim, next: &mut NodeClaim) -> bool {
        // The instance of a copied claim belongs to the original.
        if self.cluster.claims_with(&claim.status.provider_id).any(|other| !other.metadata.is_deleting()) {
            return true;
        }
        let is_gone = self.is_gone(&claim.status.provider_id, Some(claim), !self.is_shifted(claim));
        if self.is_stopping(&claim.status.provider_id) {
            next.status.conditions.set_true(&claim.metadata, self.now, "InstanceTerminating");
        }
        is_gone
    }
}
