use std::sync::Arc;
use std::time::{Duration, Instant};

use joiner_engine::NewClaim;
use joiner_model::Object;
use serde_json::Value;
use tokio::task::JoinHandle;

use super::lanes::MAX_OPEN_PER_NAMESPACE;
use super::*;
use crate::Pacer;
use crate::scripted::{Request, Server, soon};

struct Rig {
    server: Server,
    requests: Arc<Requests>,
}

impl Rig {
    fn start(adjust: impl FnOnce(&mut Api)) -> Self {
        let mut server = Server::start();
        adjust(&mut server.api);
        Self { requests: Arc::new(Requests::new(server.api.clone(), SharedDecoder::default())), server }
    }

    fn call(&self, call: KubeCall) -> JoinHandle<KubeReply> {
        let requests = self.requests.clone();
        tokio::spawn(async move { requests.execute(call).await })
    }

    /// Makes far more such calls than may be open. Returns those that were sent.
    async fn flood(&mut self, call: &KubeCall) -> Vec<Request> {
        for _ in 0..100 {
            self.call(call.clone());
        }
        let mut open = Vec::new();
        while open.len() < MAX_OPEN_PER_NAMESPACE {
            open.push(self.server.next().await);
        }
        open
    }

    async fn answered(&mut self, call: KubeCall, body: &Value) -> KubeReply {
        let reply = self.call(call);
        self.server.next().await.answer(200, body);
        soon(reply).await.unwrap()
    }
}

fn evict(key: &str) -> KubeCall {
    KubeCall::Evict { key: key.into(), uid: "1".into(), resource_version: None }
}

fn patch(kind: Kind, key: &str, status: bool) -> KubeCall {
    KubeCall::Patch { kind, key: key.into(), status, body: json!({}) }
}

fn create_claim() -> KubeCall {
    KubeCall::CreateClaim(NewClaim(Default::default()))
}

#[tokio::test]
async fn no_kind_of_request_waits_for_another_that_gets_no_answer() {
    let mut rig = Rig::start(|_| {});
    let delete = |kind, key: &str| KubeCall::Delete { kind, key: key.into(), uid: "1".into(), grace_seconds: None };
    let mut unanswered = Vec::new();
    for (call, line) in [
        (evict("a/p"), "POST /api/v1/namespaces/a/pods/p/eviction"),
        (evict("b/p"), "POST /api/v1/namespaces/b/pods/p/eviction"),
        (patch(Kind::Pod, "a/p", true), "PATCH /api/v1/namespaces/a/pods/p/status"),
        (patch(Kind::Pod, "a/p", false), "PATCH /api/v1/namespaces/a/pods/p"),
        (delete(Kind::Pod, "a/p"), "DELETE /api/v1/namespaces/a/pods/p"),
        (patch(Kind::Node, "n", false), "PATCH /api/v1/nodes/n"),
        (delete(Kind::NodeClaim, "c"), "DELETE /apis/karpenter.sh/v1/nodeclaims/c"),
        (KubeCall::List { kind: Kind::Pod, node: None }, "GET /api/v1/pods?limit=500&continue="),
        (patch(Kind::NodeClaim, "c", true), "PATCH /apis/karpenter.sh/v1/nodeclaims/c/status"),
        (create_claim(), "POST /apis/karpenter.sh/v1/nodeclaims"),
    ] {
        for request in rig.flood(&call).await {
            assert_eq!(request.line, line);
            unanswered.push(request);
        }
    }
}

#[tokio::test]
async fn a_call_that_is_unanswered_or_never_sent_ends_as_unknown() {
    let mut rig = Rig::start(|api| api.limits.queue = Duration::from_millis(50));
    let _open = rig.flood(&evict("a/p")).await;
    let reply = soon(rig.call(evict("a/late"))).await.unwrap();
    assert!(matches!(&reply, KubeReply::Unknown(message) if message.starts_with("not sent")), "{reply:?}");

    let rig = Rig::start(|api| {
        api.limits.request = Duration::from_millis(50);
        api.limits.list = Duration::from_millis(50);
    });
    for call in [create_claim(), KubeCall::List { kind: Kind::Node, node: None }] {
        assert!(matches!(soon(rig.call(call)).await.unwrap(), KubeReply::Unknown(_)));
    }
}

#[tokio::test]
async fn one_time_out_discards_every_pooled_connection() {
    let mut rig = Rig::start(|_| {});
    let replies: Vec<_> = (0..4).map(|_| rig.call(evict("a/p"))).collect();
    let mut pooled = Vec::new();
    for _ in &replies {
        pooled.push(rig.server.next().await);
    }
    for request in &pooled {
        request.answer(201, &json!({}));
    }
    for reply in replies {
        soon(reply).await.unwrap();
    }
    let mut impatient = rig.server.api.clone();
    impatient.limits.request = Duration::from_millis(200);
    assert_eq!(impatient.json("GET", "/version", None).await.unwrap_err().code, None);
    rig.call(create_claim());
    let mut next = rig.server.next().await;
    if next.line == "GET /version" {
        next = rig.server.next().await;
    }
    assert!(pooled.iter().all(|request| request.connection != next.connection));
}

#[tokio::test]
async fn retry_after_pauses_its_own_lane_and_no_other() {
    let mut rig = Rig::start(|_| {});
    let reply = rig.call(patch(Kind::Node, "n", false));
    rig.server.next().await.throttle(60);
    assert!(matches!(soon(reply).await.unwrap(), KubeReply::Rejected { code: 429, .. }));
    rig.call(patch(Kind::Node, "other", false));
    let reply = rig.call(create_claim());
    let throttled = rig.server.expect("nodeclaims").await;
    throttled.throttle(1);
    soon(reply).await.unwrap();
    rig.call(create_claim());
    assert!(rig.server.expect("nodeclaims").await.arrived - throttled.arrived >= Duration::from_secs(1));
}

#[tokio::test]
async fn a_refused_eviction_pauses_nothing() {
    let mut rig = Rig::start(|_| {});
    let reply = rig.call(evict("a/guarded"));
    rig.server.next().await.throttle(60);
    assert!(matches!(soon(reply).await.unwrap(), KubeReply::Rejected { code: 429, .. }));
    assert!(matches!(rig.answered(evict("a/free"), &json!({})).await, KubeReply::Done(_)));
}

#[tokio::test]
async fn all_lanes_share_one_rate_and_take_turns_at_it() {
    let began = Instant::now();
    let mut rig = Rig::start(|api| *api = api.paced(Pacer::new(1, 10)));
    for _ in 0..1000 {
        rig.call(patch(Kind::Pod, "a/p", true));
    }
    rig.call(create_claim());
    rig.call(evict("a/p"));
    let mut sent = Vec::new();
    for _ in 0..12 {
        sent.push(rig.server.next().await);
    }
    assert!(began.elapsed() >= Duration::from_millis(1100));
    assert_eq!(sent.iter().filter(|request| request.line.ends_with("/status")).count(), 10);
}

#[tokio::test]
async fn a_reply_never_leaves_out_an_object_that_does_not_decode() {
    let mut rig = Rig::start(|_| {});
    let pod = json!({"metadata": {"name": "p", "namespace": "a"}, "spec": {"nodeName": "n", "containers": 7}});
    let list = KubeCall::List { kind: Kind::Pod, node: Some("n".into()) };
    let get = KubeCall::Get { kind: Kind::Pod, key: "a/p".into() };
    for (call, body) in [
        (list.clone(), json!({"metadata": {}, "items": [pod]})),
        (get.clone(), pod.clone()),
        (patch(Kind::Pod, "a/p", true), pod.clone()),
    ] {
        let reply = rig.answered(call, &body).await;
        assert!(matches!(&reply, KubeReply::Done(all) if matches!(all[..], [(_, Object::Unreadable(_))])), "{reply:?}");
    }
    for (call, body) in [(list, json!({"metadata": {}, "items": [pod, 7]})), (get, json!(7))] {
        assert!(matches!(rig.answered(call, &body).await, KubeReply::Unknown(_)));
    }
}

fn pods_of(node: &str) -> KubeCall {
    KubeCall::List { kind: Kind::Pod, node: Some(node.into()) }
}

fn list_of_one_pod() -> Value {
    json!({"metadata": {}, "items": [{"metadata": {"name": "p", "namespace": "a"}, "spec": {"containers": []}}]})
}

impl Rig {
    fn in_large_cluster() -> Self {
        let rig = Self::start(|_| {});
        rig.requests.note_pod_count(60_000);
        rig
    }

    /// Answers the request for the latest version with 77, and returns the read of the cache that follows.
    async fn cached_read(&mut self) -> Request {
        self.server.expect("pods?limit=1").await.answer(200, &json!({"metadata": {"resourceVersion": "77"}}));
        self.server.expect("resourceVersion=77&resourceVersionMatch=NotOlderThan").await
    }
}

#[tokio::test]
async fn in_a_large_cluster_a_nodes_pods_are_read_from_a_cache_that_has_caught_up() {
    let mut rig = Rig::in_large_cluster();
    let reply = rig.call(pods_of("n"));
    let read = rig.cached_read().await;
    assert!(read.line.contains("fieldSelector=spec.nodeName%3Dn"), "{}", read.line);
    read.answer(200, &list_of_one_pod());
    assert!(matches!(soon(reply).await.unwrap(), KubeReply::Done(pods) if pods[0].0.as_str() == "a/p"));

    // An answer that is no list must not pass for a node with no pods.
    let reply = rig.call(pods_of("n"));
    rig.cached_read().await.answer(200, &json!({}));
    assert!(matches!(soon(reply).await.unwrap(), KubeReply::Unknown(_)));
}

#[tokio::test]
async fn while_the_cache_is_behind_only_one_read_at_a_time_scans_all_pods() {
    let mut rig = Rig::in_large_cluster();
    let behind = json!({"message": "Timeout: Too large resource version: 77, current: 70"});
    let first = rig.call(pods_of("first"));
    rig.cached_read().await.answer(504, &behind);
    rig.server.expect("NotOlderThan").await.answer(504, &behind);
    let scan = rig.server.expect("limit=500&continue=&fieldSelector=spec.nodeName%3Dfirst").await;

    let second = rig.call(pods_of("second"));
    rig.cached_read().await.answer(504, &behind);
    // The second read sends nothing more while the scan is open, so the next request is another call's.
    tokio::time::sleep(Duration::from_millis(100)).await;
    rig.call(create_claim());
    let _unanswered = rig.server.expect("POST").await;

    scan.answer(200, &list_of_one_pod());
    rig.server.expect("NotOlderThan").await.answer(200, &list_of_one_pod());
    for reply in [first, second] {
        assert!(matches!(soon(reply).await.unwrap(), KubeReply::Done(pods) if pods.len() == 1));
    }
}
