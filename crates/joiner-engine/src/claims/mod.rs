//! A claim's life from its creation until it is deleted.

mod startup;

use std::sync::Arc;
use std::time::Duration;

use joiner_api::{NodeClaim, Status, keys, parse_duration};
use joiner_model::{Key, Kind, Object, Resources};
use serde_json::json;

pub use self::startup::INITIALIZATION_TIMEOUT;
use crate::agenda::{Task, minutes, seconds};
use crate::cloud::Cause;
use crate::cluster::is_draft;
use crate::report::{count_disruption, some_of};
use crate::{Effect, Engine, KubeCall, KubeReply, Report};

const LAUNCH_TIMEOUT: Duration = minutes(5);
/// No node expires before it has worked for this long, or a short `expireAfter` would launch without end.
pub const MIN_WORKING_LIFE: Duration = minutes(1);

impl Engine {
    pub(crate) fn store_claim(&mut self, key: &Key, claim: Option<Arc<NodeClaim>>) {
        let old = self.cluster.set_claim(key, claim.clone());
        let stage = |claim: &Arc<NodeClaim>| {
            (
                claim.is_launched(),
                claim.is_registered(),
                claim.is_initialized(),
                claim.metadata.is_deleting(),
                claim.status.conditions.is_true("InstanceTerminating"),
            )
        };
        let Some(either) =
            claim.as_ref().or(old.as_ref()).filter(|_| old.as_ref().map(stage) != claim.as_ref().map(stage))
        else {
            return;
        };
        self.recount(either.pool());
        self.steer_shortly();
        self.cluster_changed();
        if old.as_ref().is_some_and(|old| !old.metadata.is_deleting())
            && claim.as_ref().is_none_or(|claim| claim.metadata.is_deleting())
        {
            self.provision_at_once();
        }
        self.agenda.now(Task::Acknowledge);
        if claim.is_none() {
            self.release_reservation(either);
            self.agenda.now(Task::Class(either.spec.node_class_ref.name.as_str().into()));
        }
    }

    pub(crate) fn tend_claim(&mut self, key: &Key) {
        if self.record_launch(key) {
            return;
        }
        let Some(claim) = self.cluster.claims.get(key).cloned() else {
            self.launches.progress.remove(key);
            return self.forget_claim(key);
        };
        if is_draft(&claim) {
            return self.create_claim(key, &claim);
        }
        if claim.metadata.is_deleting() {
            return self.finalize_claim(key, &claim);
        }
        let mut next = NodeClaim::clone(&claim);
        if !claim.metadata.has_finalizer(keys::FINALIZER) {
            next.metadata.finalizers.push(keys::FINALIZER.into());
        }
        next.metadata.labels.insert(keys::CLASS.into(), claim.spec.node_class_ref.name.clone());
        if self.interruptions.at_risk.contains(key) {
            next.metadata.annotations.insert(crate::names::AT_RISK.into(), "true".into());
            self.agenda.now(Task::Acknowledge);
        }
        if self.interrupt(&claim)
            || self.save_claim(&claim, &next, Vec::new())
            || self.expire(key, &claim)
            || self.follow_reservation(&claim)
        {
            return;
        }
        let mut news = Vec::new();
        if !claim.is_launched() {
            self.await_launch(key, &mut next);
        } else {
            self.launches.progress.remove(key);
            self.start_up(key, &mut next, &mut news);
            self.check_consistency(&mut next);
            self.mark_disruptable(key, &mut next);
            self.derive_claim_conditions(&mut next);
        }
        self.save_claim(&claim, &next, news);
    }

    pub(crate) fn derive_claim_conditions(&self, claim: &mut NodeClaim) {
        let conditions = &mut claim.status.conditions;
        if conditions.is_true("Launched")
            && conditions.get("Registered").is_none_or(|found| found.reason == "AwaitingReconciliation")
        {
            conditions.set(
                &claim.metadata,
                claim.metadata.created(),
                "Registered",
                Status::Unknown,
                "NodeNotFound",
                startup::NOT_JOINED,
            );
        }
        conditions.observe(&claim.metadata);
        conditions.derive_ready(&claim.metadata, self.now, &["Launched", "Registered", "Initialized"]);
    }

    fn create_claim(&mut self, key: &Key, draft: &Arc<NodeClaim>) {
        let body = json!({"apiVersion": keys::API_VERSION, "kind": "NodeClaim", "metadata": draft.metadata, "spec": draft.spec});
        let (draft, kind) = (draft.clone(), Kind::NodeClaim);
        self.write_then(
            kind,
            key,
            KubeCall::Create { kind, key: key.clone(), body },
            move |engine, reply| match reply {
                KubeReply::Done(created) if matches!(created[..], [(_, Object::Unreadable(_))]) => {
                    engine.back_off_from_creating(draft.pool(), "the NodeClaims that it creates cannot be read back");
                }
                KubeReply::Done(_) => {
                    let types = draft
                        .spec
                        .requirements
                        .iter()
                        .filter(|test| test.key == keys::INSTANCE_TYPE)
                        .flat_map(|test| &test.values);
                    let report = Report::info("created nodeclaim")
                        .about(kind, &draft.metadata)
                        .field("instance-types", some_of(types));
                    engine.emit(report.field("requests", Resources::from(&draft.spec.resources.requests)));
                }
                // Any other refusal may pass, or hide an earlier try that worked.
                KubeReply::Rejected { code: 400 | 422, message } => {
                    engine.back_off_from_creating(draft.pool(), message);
                    engine.store(kind, &(&draft.metadata).into(), None);
                }
                _ => {}
            },
        );
    }

    fn back_off_from_creating(&mut self, pool: &str, message: &str) {
        let now = self.now;
        self.pool_state(pool).exclusions.rest_pool(now, "NodeClaimRejected", message);
        self.exclusions_changed(pool);
    }

    fn await_launch(&mut self, key: &Key, claim: &mut NodeClaim) {
        let failure = self.launches.progress.get(key).and_then(|progress| progress.failure.clone());
        if let Some(why) = self.forbidden_by_pool(claim) {
            self.give_up(claim, "nodepool_changed", Report::info("cancelled nodeclaim").event("Cancelled").detail(why));
        } else if self.is_due(
            claim.metadata.created().max(self.started - LAUNCH_TIMEOUT / 2) + LAUNCH_TIMEOUT,
            Task::Claim(key.clone()),
        ) {
            let cause = failure.map_or("its EC2NodeClass could not be resolved".into(), |failure| failure.message);
            self.fail(claim, "launch_timeout", format!("it was not launched within 5 minutes: {cause}"));
        } else if let Some(failure) = failure.filter(|failure| failure.cause == Cause::Transient) {
            let message: String = failure.message.chars().take(300).collect();
            claim.status.conditions.set(
                &claim.metadata,
                claim.metadata.created(),
                "Launched",
                Status::Unknown,
                failure.reason,
                &message,
            );
            self.derive_claim_conditions(claim);
        }
    }

    /// Deletes a claim, and says why once that is done.
    pub(crate) fn give_up(&mut self, claim: &NodeClaim, reason: &str, report: Report) {
        if claim.is_launched() && self.unreadable_part_of(claim).is_some() {
            return;
        }
        let news: Vec<Effect> =
            vec![report.about(Kind::NodeClaim, &claim.metadata).into(), count_disruption(claim, reason)];
        self.delete(Kind::NodeClaim, &claim.metadata, news);
    }

    /// Gives up a claim in a way that counts against its pool's health.
    pub(crate) fn fail(&mut self, claim: &NodeClaim, reason: &str, message: String) {
        let key = Key::from(&claim.metadata);
        // Its node may have started unseen.
        if claim.is_launched() && (self.unwatched.contains(&Kind::Node) || self.unreadable_part_of(claim).is_some()) {
            return self.agenda.at(self.now + seconds(10), Task::Claim(key));
        }
        if !self.writes.is_busy(Kind::NodeClaim, &key) && self.writes.is_in_first_try(Kind::NodeClaim, &key) {
            self.record_outcome(claim, Err(format!("NodeClaim {key}: {message}")));
        }
        self.give_up(claim, reason, Report::error("giving up on nodeclaim").event("FailedStartup").detail(message));
    }

    fn expire(&mut self, key: &Key, claim: &NodeClaim) -> bool {
        let Some(lifetime) = claim.spec.expire_after.as_deref().and_then(parse_duration) else { return false };
        let conditions = &claim.status.conditions;
        // A node that does not register has a deadline of its own.
        let overdue = conditions.true_since("Registered").map(|since| since + INITIALIZATION_TIMEOUT);
        let Some(started) = conditions.true_since("Initialized").or(overdue) else { return false };
        let expiry = (claim.metadata.created() + lifetime).max(started + MIN_WORKING_LIFE);
        let has_expired = self.is_due(expiry, Task::Claim(key.clone())) && self.unreadable_part_of(claim).is_none();
        if has_expired {
            self.give_up(claim, "expired", Report::info("deleting expired nodeclaim"));
        }
        has_expired
    }

    fn check_consistency(&mut self, claim: &mut NodeClaim) {
        const KIND: &str = "ConsistentStateFound";
        let Some(node) = self.cluster.node_of(claim).filter(|_| claim.is_initialized()) else { return };
        let (expected, requests) =
            (Resources::from(&claim.status.capacity), Resources::from(&claim.spec.resources.requests));
        let lacking = requests
            .iter()
            .map(|(name, _)| name)
            .find(|name| (node.capacity.get(name) as f64) < 0.9 * expected.get(name) as f64);
        let Some(name) = lacking else { return claim.status.conditions.set_true(&claim.metadata, self.now, KIND) };
        let amount = |of: &Resources| Resources::quantity(name, of.get(name));
        let message = format!("expected {} of {name}, but the node has {}", amount(&expected), amount(&node.capacity));
        claim.status.conditions.set(&claim.metadata, self.now, KIND, Status::False, "ConsistencyCheckFailed", &message);
        self.remind(
            Report::error("failed consistency check")
                .about(Kind::NodeClaim, &claim.metadata)
                .event("FailedConsistencyCheck")
                .detail(message),
        );
    }
}
