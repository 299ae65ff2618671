//! Shows that each invariant can fail, by lying to the engine or tampering with its requests. `controller`,
//! `api_server` and `nodes` call in here, and only tests choose a sabotage.

use std::sync::Arc;

use joiner_api::ProvisioningRequest;
use joiner_engine::{Input, KubeCall, KubeReply, Reply, names};
use joiner_model::{Kind, Object, Phase, Pod, Surge};

use crate::store::Store;
use crate::world::World;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sabotage {
    /// Each fleet request counts as new.
    LaunchToken,
    /// The engine is made to believe a stale list over its own writes.
    WriteOverlay,
    /// Patches ignore the resource version that they name.
    VersionPrecondition,
    /// Other people's instances get the tags of Joiner's.
    TagForeignInstances,
    /// Joiner's instances lose their tags.
    UntagInstances,
    HideLimits,
    HideBudgets,
    HideSpotShare,
    /// The engine sees neither the cluster's caps nor its pause.
    HideClusterSettings,
    HideProtection,
    HideSurge,
    /// Every pod seems to be Ready, and never to have crashed.
    HideFailingPods,
    /// ProvisioningRequests seem to name no deadline of their own.
    HideLaunchTimeouts,
    /// ProvisioningRequests seem to ask for one pod.
    ShrinkRequests,
    /// A ProvisioningRequest seems to have expired as soon as it is provisioned.
    ExpireBookings,
    /// Pods seem to have finished as soon as they run.
    HideRunningPods,
    /// Running pods seem to request next to nothing.
    ShrinkRunningPods,
    /// Every claim seems to expire after two minutes.
    ShortenLives,
    /// Each eviction is sent as a deletion.
    DeleteForEviction,
    RefuseClaimCreation,
    RefuseClaimDeletion,
    RefuseClassStatus,
    RefuseFinalizerRemoval,
    RefuseUntainting,
}

impl Sabotage {
    /// Changes what the engine is told.
    pub(crate) fn distort(self, input: &mut Input) {
        match input {
            Input::Changed(_, _, object) => self.distort_object(object),
            Input::Listed(_, objects) | Input::Replied(_, Reply::Kube(KubeReply::Done(objects))) => {
                for (_, object) in objects {
                    self.distort_object(object);
                }
            }
            _ => {}
        }
    }

    fn distort_object(self, object: &mut Object) {
        match (self, object) {
            (Self::HideLimits, Object::Pool(pool)) => Arc::make_mut(pool).spec.limits.clear(),
            (Self::HideBudgets, Object::Pool(pool)) => Arc::make_mut(pool).spec.disruption.budgets.clear(),
            (Self::HideSpotShare, Object::Pool(pool)) => {
                Arc::make_mut(pool).metadata.annotations.remove(names::MIN_ON_DEMAND);
            }
            (Self::HideClusterSettings, Object::Namespace(meta)) => {
                let meta = Arc::make_mut(meta);
                meta.annotations.clear();
                meta.labels.remove(names::PAUSED);
            }
            (Self::HideProtection, Object::Pod(pod)) => Arc::make_mut(pod).do_not_disrupt = None,
            (Self::HideSurge, Object::Pod(pod)) => Arc::make_mut(pod).surge = Surge::Off,
            (Self::HideRunningPods, Object::Pod(pod)) if pod.phase == Phase::Running => {
                Arc::make_mut(pod).phase = Phase::Finished;
            }
            (Self::ShrinkRunningPods, Object::Pod(pod)) if pod.phase == Phase::Running => {
                let requests = &mut Arc::make_mut(&mut Arc::make_mut(pod).spec).requests;
                requests.cpu = 1;
                requests.memory = 1;
            }
            (Self::HideFailingPods, Object::Pod(pod)) => {
                *pod = Arc::new(Pod { unready: false, restarts: 0, ..Pod::clone(pod) })
            }
            (Self::HideLaunchTimeouts, Object::ProvisioningRequest(request)) => {
                Arc::make_mut(request).spec.parameters.clear()
            }
            (Self::ShrinkRequests, Object::ProvisioningRequest(request)) => {
                for set in &mut Arc::make_mut(request).spec.pod_sets {
                    set.count = 1;
                }
            }
            (Self::ExpireBookings, Object::ProvisioningRequest(request))
                if request.status.conditions.is_true("Provisioned") =>
            {
                let ProvisioningRequest { metadata, status, .. } = Arc::make_mut(request);
                status.conditions.set_true(metadata, metadata.created(), "BookingExpired");
            }
            (Self::ShortenLives, Object::Claim(claim)) => Arc::make_mut(claim).spec.expire_after = Some("2m".into()),
            _ => {}
        }
    }

    /// The request as it reaches the API server, or `None` if it is refused on the way.
    pub(crate) fn tamper(self, store: &Store, call: KubeCall) -> Option<KubeCall> {
        let is_refused = match (self, &call) {
            (Self::DeleteForEviction, KubeCall::Evict { key, uid, .. }) => {
                return Some(KubeCall::Delete {
                    kind: Kind::Pod,
                    key: key.clone(),
                    uid: uid.clone(),
                    grace_seconds: None,
                });
            }
            (Self::RefuseClaimCreation, KubeCall::CreateClaim(_)) => true,
            (Self::RefuseClaimDeletion, KubeCall::Delete { kind, .. }) => *kind == Kind::NodeClaim,
            (Self::RefuseFinalizerRemoval, KubeCall::Patch { kind: Kind::NodeClaim, key, body, .. }) => {
                let meta = store.get(Kind::NodeClaim, key).and_then(Object::metadata);
                body["metadata"].get("finalizers").is_some() && meta.is_some_and(|meta| meta.is_deleting())
            }
            (Self::RefuseClassStatus, KubeCall::Patch { kind: Kind::NodeClass(_), status, .. }) => *status,
            (Self::RefuseUntainting, KubeCall::Patch { kind: Kind::Node, key, body, .. }) => {
                let is_tainted = store.node(key).is_some_and(|node| node.taints.contains(&names::disrupted_taint()));
                is_tainted && body["spec"].get("taints").is_some()
            }
            _ => false,
        };
        (!is_refused).then_some(call)
    }
}

impl World {
    /// Called for each instance that has just been launched.
    pub fn sabotage_tags(&mut self, id: &str) {
        let mut account = self.aws.account();
        let Some(instance) = account.instances.get_mut(id) else { return };
        match self.scenario.sabotage {
            Some(Sabotage::UntagInstances) => instance.facts.tags.clear(),
            Some(Sabotage::TagForeignInstances) => {
                let facts = instance.facts.clone();
                for foreign in
                    account.instances.values_mut().filter(|each| self.foreign_instances.contains(&each.facts.id))
                {
                    foreign.facts = joiner_ec2::api::InstanceFacts { id: foreign.facts.id.clone(), ..facts.clone() };
                    foreign.facts.tags.retain(|key, _| !key.starts_with("joiner.dev/"));
                }
            }
            _ => {}
        }
    }
}
