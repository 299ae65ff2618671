//! Answers each Kubernetes request that `network` lets through. It checks preconditions and permissions, and leaves the
//! objects to `store`.

use joiner_engine::{KubeCall, KubeReply};
use joiner_model::{Key, Kind, Object, Pod, PodTemplate};

use crate::Sabotage;
use crate::world::World;

impl World {
    pub fn answer(&mut self, call: KubeCall) -> KubeReply {
        let rejected = |code: u16| KubeReply::Rejected { code, message: format!("status {code}") };
        let done = |key: Key, object: Option<Object>| {
            object.map_or(rejected(422), |object| KubeReply::Done(vec![(key, object)]))
        };
        let tampered = match self.scenario.sabotage {
            Some(sabotage) => sabotage.tamper(&self.store, call),
            None => Some(call),
        };
        let Some(call) = tampered else { return rejected(500) };
        let (kind, key) = match &call {
            KubeCall::MaySteer => {
                return if self.scenario.may_steer { KubeReply::Done(Vec::new()) } else { rejected(403) };
            }
            KubeCall::List { kind, node } => {
                let is_listed = |object: &Object| {
                    node.as_ref().is_none_or(
                        |node| matches!(object, Object::Pod(pod) if pod.node.as_deref() == Some(node.name())),
                    )
                };
                return KubeReply::Done(
                    self.store
                        .all(*kind)
                        .filter(|(_, object)| is_listed(object))
                        .map(|(key, object)| (key.clone(), object.clone()))
                        .collect(),
                );
            }
            KubeCall::ReadTemplate { key, .. } => {
                let found = self.replicas.iter().map(|each| &each.workload).find(|each| each.template.key == *key);
                let template = found.map(|found| PodTemplate::of_admitted(found.template.clone(), found.replicas));
                return template.map_or(rejected(404), |own| done(key.clone(), Some(Object::Template(own.into()))));
            }
            KubeCall::Remove(_) => return rejected(404),
            KubeCall::Read(path) => return self.read_owner(path).map_or(rejected(404), KubeReply::Document),
            KubeCall::Evict { key, .. } => (Kind::Pod, key.clone()),
            KubeCall::CreateClaim(claim) => (Kind::NodeClaim, claim.key()),
            KubeCall::Get { kind, key } | KubeCall::Patch { kind, key, .. } | KubeCall::Delete { kind, key, .. } => {
                (*kind, key.clone())
            }
        };
        let Some(current) = self.store.get(kind, &key).cloned() else {
            return if let KubeCall::CreateClaim(claim) = call {
                done(key.clone(), self.store.create(kind, &key, claim.body()))
            } else {
                rejected(404)
            };
        };
        let own_uid =
            if let Object::Pod(pod) = &current { &*pod.uid } else { current.metadata().map_or("", |meta| &meta.uid) };
        let checks_versions = self.scenario.sabotage != Some(Sabotage::VersionPrecondition);
        match (call, &current) {
            (KubeCall::Get { .. }, _) => done(key, Some(current)),
            (KubeCall::Delete { uid, .. } | KubeCall::Evict { uid, .. }, _) if uid != own_uid => rejected(409),
            (KubeCall::Patch { body, .. }, _)
                if checks_versions
                    && body["metadata"]["resourceVersion"].as_str().and_then(|text| text.parse().ok())
                        != current.version() =>
            {
                rejected(409)
            }
            (KubeCall::Evict { resource_version: Some(version), .. }, Object::Pod(pod))
                if *version != *pod.resource_version =>
            {
                rejected(409)
            }
            (KubeCall::Evict { .. }, Object::Pod(pod)) => self.evict(pod),
            (KubeCall::Patch { .. }, Object::Pod(_)) if !self.scenario.may_steer => rejected(403),
            (KubeCall::Patch { body, status: false, .. }, Object::Pod(pod)) => {
                done(key, Some(Object::Pod(self.store.put_pod(crate::surge::patched(pod, &body)))))
            }
            (KubeCall::Patch { body, .. }, Object::Pod(pod)) => {
                let nominated = body["status"]["nominatedNodeName"].as_str().map(Into::into);
                done(key, Some(Object::Pod(self.store.put_pod(Pod { nominated, ..Pod::clone(pod) }))))
            }
            (KubeCall::Patch { .. }, Object::Node(node)) if self.unwritable_nodes.contains(&node.metadata.name) => {
                rejected(403)
            }
            (KubeCall::Patch { body, .. }, _) => done(key.clone(), self.store.edit(kind, &key, &body)),
            (KubeCall::Delete { grace_seconds, .. }, Object::Pod(pod)) => {
                self.check(|checker, world| checker.see_pod_deletion(world, pod));
                self.stop_pod(pod, grace_seconds);
                KubeReply::Done(Vec::new())
            }
            (KubeCall::Delete { .. }, Object::Claim(claim))
                if self.undeletable_pools.iter().any(|pool| pool == claim.pool()) =>
            {
                rejected(403)
            }
            (KubeCall::Delete { .. }, _) => done(key.clone(), self.store.delete(kind, &key)),
            _ => rejected(409),
        }
    }
}
