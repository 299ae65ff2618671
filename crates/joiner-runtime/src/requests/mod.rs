//! Carries out the engine's calls to the API server. Retries are the engine's.
//! `executor` hands each call here, where it waits its turn in `lanes`.

mod lanes;
mod node_pods;
#[cfg(test)]
mod tests;

use http::Method;
use joiner_engine::{KubeCall, KubeReply};
use joiner_model::{Key, Kind, Object};
use serde_json::json;
use tokio::time::timeout;

use self::lanes::Lanes;
use self::node_pods::NodePods;
use crate::decoding::SharedDecoder;
use crate::{Api, ApiError};

pub struct Requests {
    lanes: Lanes,
    decoder: SharedDecoder,
    node_pods: NodePods,
}

/// The name of a call's lane, and the call's namespace.
fn lane_of(call: &KubeCall) -> (String, &str) {
    let name = |verb: &str, kind: &Kind| format!("{verb} {}", kind.plural());
    match call {
        KubeCall::Get { kind, key } => (name("get", kind), key.namespace()),
        KubeCall::List { kind, .. } => (name("list", kind), ""),
        KubeCall::CreateClaim(_) => (name("create", &Kind::NodeClaim), ""),
        KubeCall::Patch { kind, key, status: false, .. } => (name("patch", kind), key.namespace()),
        KubeCall::Patch { kind, key, status: true, .. } => (name("patch", kind) + "/status", key.namespace()),
        KubeCall::Delete { kind, key, .. } => (name("delete", kind), key.namespace()),
        KubeCall::Evict { key, .. } => ("create pods/eviction".into(), key.namespace()),
        KubeCall::ReadTemplate { plural, key } => (format!("get {plural}"), key.namespace()),
        KubeCall::Read(_) => ("get other objects".into(), ""),
        KubeCall::Remove(_) => ("delete other objects".into(), ""),
        KubeCall::MaySteer => ("create selfsubjectaccessreviews".into(), ""),
    }
}

impl Requests {
    pub fn new(api: Api, decoder: SharedDecoder) -> Self {
        Self { lanes: Lanes::new(api), node_pods: NodePods::new(decoder.clone()), decoder }
    }

    /// The size of the cluster decides how a node's pods are read.
    pub fn note_pod_count(&self, pods: usize) {
        self.node_pods.note_pod_count(pods);
    }

    pub async fn execute(&self, call: KubeCall) -> KubeReply {
        let (name, namespace) = lane_of(&call);
        let lane = self.lanes.get(&name);
        let Ok(_slot) = timeout(lane.api.limits.queue, lane.enter(namespace)).await else {
            return KubeReply::Unknown(format!("not sent, since the API server is slow to {name}"));
        };
        let is_eviction = matches!(call, KubeCall::Evict { .. });
        // The future is boxed because thousands of calls may be waiting above, and each would carry its size.
        let error = match Box::pin(self.send(&lane.api, call)).await {
            Ok(reply) => return reply,
            Err(error) => error,
        };
        // A PodDisruptionBudget refuses with 429 and may add `Retry-After`, which concerns only its own pods.
        if !(is_eviction && error.code == Some(429)) {
            lane.pause(error.retry_after);
        }
        match error.code {
            Some(code) if code < 500 => KubeReply::Rejected { code, message: error.message },
            _ => KubeReply::Unknown(error.message),
        }
    }

    async fn send(&self, api: &Api, call: KubeCall) -> Result<KubeReply, ApiError> {
        let path = |kind, key: &Key| Api::path(kind, Some(key));
        match call {
            KubeCall::Get { kind, key } => {
                self.reply_with(kind, &api.send(Method::GET, &path(kind, &key), None).await?)
            }
            KubeCall::List { kind, node } => {
                let Ok(listed) = timeout(api.limits.list, self.list(api, kind, node.as_ref())).await else {
                    return Err(ApiError::new(None, format!("the list of {} took too long", kind.plural())));
                };
                Ok(KubeReply::Done(listed?))
            }
            KubeCall::CreateClaim(claim) => {
                let kind = Kind::NodeClaim;
                self.reply_with(kind, &api.send(Method::POST, &Api::path(kind, None), Some(&claim.body())).await?)
            }
            KubeCall::Patch { kind, key, status, body } => {
                let path = path(kind, &key) + if status { "/status" } else { "" };
                self.reply_with(kind, &api.send(Method::PATCH, &path, Some(&body)).await?)
            }
            KubeCall::Delete { kind, key, uid, grace_seconds } => {
                let options = json!({"preconditions": {"uid": uid}, "gracePeriodSeconds": grace_seconds});
                let answer = api.send(Method::DELETE, &path(kind, &key), Some(&options)).await?;
                // A deletion that is complete is answered with a Status.
                if answer.starts_with(br#"{"kind":"Status""#) {
                    return Ok(KubeReply::Done(Vec::new()));
                }
                self.reply_with(kind, &answer)
            }
            KubeCall::Evict { key, uid, resource_version } => {
                let eviction = json!({
                    "apiVersion": "policy/v1",
                    "kind": "Eviction",
                    "metadata": {"name": key.name(), "namespace": key.namespace()},
                    "deleteOptions": {"preconditions": {"uid": uid, "resourceVersion": resource_version}},
                });
                api.send(Method::POST, &(path(Kind::Pod, &key) + "/eviction"), Some(&eviction)).await?;
                Ok(KubeReply::Done(Vec::new()))
            }
            KubeCall::ReadTemplate { plural, key } => {
                let path = format!("/apis/apps/v1/namespaces/{}/{plural}/{}", key.namespace(), key.name());
                self.reply_with(Kind::PodTemplate, &api.send(Method::GET, &path, None).await?)
            }
            KubeCall::Read(path) => Ok(KubeReply::Document(api.json("GET", &path, None).await?)),
            KubeCall::Remove(path) => {
                api.send(Method::DELETE, &path, None).await?;
                Ok(KubeReply::Done(Vec::new()))
            }
            KubeCall::MaySteer => may_steer(api).await,
        }
    }

    async fn list(&self, api: &Api, kind: Kind, node: Option<&Key>) -> Result<Vec<(Key, Object)>, ApiError> {
        match node {
            Some(node) => self.node_pods.read(api, node).await,
            None => self.decoder.list(api, kind, "").await.map(|(objects, _version)| objects),
        }
    }

    fn reply_with(&self, kind: Kind, json: &[u8]) -> Result<KubeReply, ApiError> {
        Ok(KubeReply::Done(vec![self.decoder.decode(kind, json)?]))
    }
}

async fn may_steer(api: &Api) -> Result<KubeReply, ApiError> {
    let review =
        json!({"spec": {"resourceAttributes": {"verb": "patch", "resource": "pods", "subresource": "status"}}});
    let answer = api.json("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", Some(&review)).await?;
    if answer["status"]["allowed"] == true {
        Ok(KubeReply::Done(Vec::new()))
    } else {
        Ok(KubeReply::Rejected { code: 403, message: "may not patch pods/status".into() })
    }
}
