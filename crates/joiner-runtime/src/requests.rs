//! Carries out the engine's calls to the API server.

use http::Method;
use joiner_engine::{KubeCall, KubeReply};
use joiner_model::{Key, Kind};
use serde_json::json;
use tokio::sync::Semaphore;

use crate::watch::SharedDecoder;
use crate::{Api, ApiError, Pacer};

/// A rate, and a bound on open connections.
struct Lane(Pacer, Semaphore);

pub struct Requests {
    api: Api,
    decoder: SharedDecoder,
    ordinary: Lane,
    /// Nominations come by the thousand, and must not hold up claims and nodes.
    nominations: Lane,
}

impl Requests {
    pub fn new(api: Api, decoder: SharedDecoder, burst: u32, per_second: u32) -> Self {
        let lane = |factor: u32| {
            Lane(Pacer::new(burst.saturating_mul(factor), per_second.saturating_mul(factor)), Semaphore::new(16))
        };
        Self { api, decoder, ordinary: lane(1), nominations: lane(2) }
    }

    pub async fn execute(&self, call: KubeCall) -> KubeReply {
        let Lane(pacer, slots) =
            if matches!(call, KubeCall::Patch { kind: Kind::Pod, .. }) { &self.nominations } else { &self.ordinary };
        pacer.wait().await;
        let _slot = slots.acquire().await;
        match self.send(call).await {
            Ok(reply) => reply,
            Err(ApiError { code: Some(code), message }) if code < 500 => KubeReply::Rejected { code, message },
            Err(error) => KubeReply::Unknown(error.message),
        }
    }

    async fn send(&self, call: KubeCall) -> Result<KubeReply, ApiError> {
        let path = |kind, key: &Key| Api::path(kind, Some(key));
        let (kind, method, path, body) = match call {
            KubeCall::Get { kind, key } => (Some(kind), Method::GET, path(kind, &key), None),
            KubeCall::Create { kind, body, .. } => (Some(kind), Method::POST, Api::path(kind, None), Some(body)),
            KubeCall::Patch { kind, key, status, body } => {
                (Some(kind), Method::PATCH, path(kind, &key) + if status { "/status" } else { "" }, Some(body))
            }
            KubeCall::Delete { kind, key, uid, grace_seconds } => (
                Some(kind),
                Method::DELETE,
                path(kind, &key),
                Some(json!({"preconditions": {"uid": uid}, "gracePeriodSeconds": grace_seconds})),
            ),
            KubeCall::Evict { key, uid } => {
                let metadata = json!({"name": key.name(), "namespace": key.namespace()});
                let body = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata, "deleteOptions": {"preconditions": {"uid": uid}}});
                (None, Method::POST, path(Kind::Pod, &key) + "/eviction", Some(body))
            }
            KubeCall::List { kind, node } => {
                let query = node.map_or(String::new(), |node| format!("&fieldSelector=spec.nodeName%3D{node}"));
                return Ok(KubeReply::Done(self.decoder.list(&self.api, kind, &query).await?.0));
            }
            KubeCall::ReadTemplate { plural, key } => {
                let path = format!("/apis/apps/v1/namespaces/{}/{plural}/{}", key.namespace(), key.name());
                (Some(Kind::PodTemplate), Method::GET, path, None)
            }
            KubeCall::Remove(path) => (None, Method::DELETE, path, None),
            KubeCall::MaySteer => return self.may_steer().await.map(|()| KubeReply::Done(Vec::new())),
            KubeCall::Read(path) => return self.api.json("GET", &path, None).await.map(KubeReply::Document),
        };
        let bytes = self.api.send(method, &path, body.as_ref()).await?;
        // A deletion that is complete is answered with a Status.
        let is_status = bytes.starts_with(br#"{"kind":"Status""#);
        Ok(KubeReply::Done(
            kind.filter(|_| !is_status).and_then(|kind| self.decoder.decode(kind, &bytes)).into_iter().collect(),
        ))
    }

    async fn may_steer(&self) -> Result<(), ApiError> {
        let review =
            json!({"spec": {"resourceAttributes": {"verb": "patch", "resource": "pods", "subresource": "status"}}});
        let answer =
            self.api.json("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", Some(&review)).await?;
        if answer["status"]["allowed"] == true {
            Ok(())
        } else {
            Err(ApiError { code: Some(403), message: "may not patch pods/status".into() })
        }
    }
}
