use joiner_model::Object;
use serde_json::{Value, json};
use tokio::sync::mpsc::{Receiver, channel};

use super::*;
use crate::limits::Limits;
use crate::scripted::{Request, Server, soon};

const LIST: &str = "?limit=";
const PAUSE: Duration = Duration::from_millis(20);

struct Rig {
    server: Server,
    changes: Receiver<Change>,
}

/// No limit is reached unless a test shortens it.
fn limits() -> Limits {
    Limits { shortest_watch: Duration::ZERO, watch_pause: PAUSE, ..Limits::default() }
}

fn node(name: &str, version: &str) -> Value {
    json!({"metadata": {"name": name, "resourceVersion": version}})
}

fn unreadable_node(name: &str, version: &str) -> Value {
    json!({"metadata": {"name": name, "resourceVersion": version, "labels": 7}})
}

fn list(version: &str, items: &[Value]) -> Value {
    json!({"metadata": {"resourceVersion": version}, "items": items})
}

fn send_event(watch: &Request, kind: &str, object: Value) {
    watch.send_chunk(&format!("{}\n", json!({"type": kind, "object": object})));
}

fn describe(key: &Key, object: &Object) -> String {
    if matches!(object, Object::Unreadable(_)) { format!("unreadable {key}") } else { key.to_string() }
}

/// A watcher waits for this answer before it lists again, and a test may not read its changes until later.
async fn answer_relists(mut from_watcher: Receiver<Change>, to_test: Sender<Change>) {
    while let Some(change) = from_watcher.recv().await {
        match change {
            Change::Relist(_, reply) => _ = reply.send(KnownObjects::None),
            other => _ = to_test.send(other).await,
        }
    }
}

impl Rig {
    fn start(kind: Kind, limits: Limits) -> Self {
        let mut server = Server::start();
        server.api.limits = limits;
        let (sender, from_watcher) = channel(1024);
        let (to_test, changes) = channel(1024);
        tokio::spawn(watch(server.api.clone(), kind, sender));
        tokio::spawn(answer_relists(from_watcher, to_test));
        Self { server, changes }
    }

    /// Follows nodes, which have been listed at version 10.
    async fn listed(limits: Limits) -> Self {
        let mut rig = Self::start(Kind::Node, limits);
        rig.server.expect(LIST).await.answer(200, &list("10", &[]));
        rig.hears(&["listed []"]).await;
        rig
    }

    async fn watch_from(&mut self, version: &str) -> Request {
        let request = self.server.expect("?watch=true").await;
        assert!(request.line.ends_with(&format!("resourceVersion={version}")), "{}", request.line);
        request
    }

    async fn accept_watch_from(&mut self, version: &str) -> Request {
        let request = self.watch_from(version).await;
        request.start_stream();
        request
    }

    async fn hears(&mut self, expected: &[&str]) {
        let mut heard = Vec::new();
        while heard.len() < expected.len() {
            heard.push(match soon(self.changes.recv()).await.unwrap() {
                Change::Input(Input::Listed(_, all)) => {
                    let names: Vec<String> = all.iter().map(|(key, object)| describe(key, object)).collect();
                    format!("listed [{}]", names.join(", "))
                }
                Change::Input(Input::Changed(_, key, object)) => format!("changed {}", describe(&key, &object)),
                Change::Input(Input::Removed(_, key, version)) => format!("removed {key} at {version}"),
                Change::Input(Input::Unwatched(_, true)) => "stale".into(),
                Change::Input(Input::Unwatched(_, false)) => "current".into(),
                Change::WatchProblem(_, Some(problem)) => problem,
                Change::WatchProblem(_, None) => "ready".into(),
                _ => continue,
            });
        }
        assert_eq!(heard, expected);
    }
}

#[tokio::test]
async fn a_watch_that_ends_on_time_is_resumed_without_a_list_or_an_alarm() {
    let mut rig = Rig::listed(limits()).await;
    let first = rig.accept_watch_from("10").await;
    assert!(first.line.contains("timeoutSeconds=30&"));
    let event = json!({"type": "ADDED", "object": node("a", "11")}).to_string();
    first.send_chunk(&event[..9]);
    first.send_chunk(&format!("{}\n", &event[9..]));
    send_event(&first, "BOOKMARK", node("", "15"));
    first.send_chunk("");
    send_event(&rig.accept_watch_from("15").await, "DELETED", node("a", "16"));
    rig.hears(&["changed a", "removed a at 16"]).await;
}

#[tokio::test]
async fn a_silent_watch_is_stale_until_its_successor_has_caught_up() {
    let mut rig = Rig::listed(Limits { watch: PAUSE, watch_grace: PAUSE, ..limits() }).await;
    let silent = rig.accept_watch_from("10").await;
    rig.hears(&["stale", "cannot watch nodes: the watch went silent"]).await;
    let next = rig.accept_watch_from("10").await;
    assert_ne!(next.connection, silent.connection);
    send_event(&next, "ADDED", node("missed", "11"));
    send_event(&next, "BOOKMARK", node("", "12"));
    rig.hears(&["changed missed", "current", "ready"]).await;
}

#[tokio::test]
async fn a_watch_that_is_never_accepted_is_given_up() {
    let mut rig = Rig::listed(Limits { watch_start: Duration::from_secs(1), ..limits() }).await;
    let _unanswered = rig.watch_from("10").await;
    rig.hears(&["stale", "cannot watch nodes: the API server did not answer in 1s"]).await;
}

#[test]
fn silence_is_noticed_within_45_seconds() {
    let limits = Limits::default();
    assert!((limits.watch + limits.watch_grace).max(limits.watch_start) <= Duration::from_secs(45));
}

#[tokio::test]
async fn errors_cause_no_list_and_retry_after_is_honoured() {
    let mut rig = Rig::listed(limits()).await;
    for code in [500, 503, 401, 403] {
        rig.watch_from("10").await.answer(code, &json!({"message": "no"}));
    }
    rig.accept_watch_from("10").await.hang_up();
    let throttled = rig.watch_from("10").await;
    throttled.throttle(2);
    let next = rig.watch_from("10").await;
    assert!(next.arrived - throttled.arrived >= Duration::from_secs(2));
}

#[tokio::test]
async fn an_expired_version_is_listed_again_after_a_growing_pause() {
    let mut rig = Rig::listed(limits()).await;
    for factor in [1, 2, 4] {
        let watch = rig.accept_watch_from("10").await;
        send_event(&watch, "ERROR", json!({"code": 410, "message": "too old"}));
        let relist = rig.server.expect(LIST).await;
        assert!(relist.arrived - watch.arrived >= PAUSE * factor);
        relist.answer(200, &list("10", &[]));
    }
    rig.accept_watch_from("10").await.send_chunk("");
    let trouble = "cannot watch nodes: too old";
    rig.hears(&["stale", "listed []", trouble, "listed []", trouble, "listed []", "current", "ready"]).await;
}

#[tokio::test]
async fn a_watch_that_is_closed_at_once_is_retried_after_a_growing_pause() {
    let mut rig = Rig::listed(Limits { shortest_watch: Duration::from_secs(60), ..limits() }).await;
    let mut watch = rig.accept_watch_from("10").await;
    for factor in [1, 2, 4] {
        watch.send_chunk("");
        let next = rig.accept_watch_from("10").await;
        assert!(next.arrived - watch.arrived >= PAUSE * factor);
        watch = next;
    }
    rig.hears(&["stale", "cannot watch nodes: the watch was closed early"]).await;
}

#[tokio::test]
async fn a_kind_whose_watch_stays_broken_is_listed_and_stays_stale() {
    let mut rig = Rig::listed(Limits { relist: PAUSE, ..limits() }).await;
    let refusal = json!({"message": "no"});
    rig.watch_from("10").await.answer(403, &refusal);
    rig.server.expect(LIST).await.answer(200, &list("20", &[node("a", "20")]));
    rig.watch_from("20").await.answer(403, &refusal);
    rig.hears(&["stale", "cannot watch nodes: no", "listed [a]", "cannot watch nodes: no"]).await;
}

#[tokio::test]
async fn a_throttled_page_is_asked_for_again() {
    let mut rig = Rig::start(Kind::Node, limits());
    rig.server.expect(LIST).await.answer(200, &json!({"metadata": {"continue": "two"}, "items": [node("a", "1")]}));
    rig.server.expect("continue=two").await.throttle(1);
    rig.server.expect("continue=two").await.answer(200, &list("10", &[node("b", "2")]));
    rig.hears(&["listed [a, b]"]).await;
}

#[tokio::test]
async fn objects_that_do_not_decode_are_passed_on_and_a_nameless_one_fails_its_list() {
    let mut rig = Rig::start(Kind::Node, limits());
    rig.server.expect(LIST).await.answer(200, &list("9", &[node("a", "1"), json!({"metadata": 7})]));
    rig.hears(&["stale", "cannot watch nodes: the API server sent a Node with no name"]).await;
    rig.server.expect(LIST).await.answer(200, &list("10", &[node("a", "1"), unreadable_node("b", "2")]));
    let watch = rig.accept_watch_from("10").await;
    send_event(&watch, "MODIFIED", unreadable_node("a", "11"));
    send_event(&watch, "DELETED", unreadable_node("b", "12"));
    rig.hears(&["listed [a, unreadable b]", "changed unreadable a", "removed b at 12"]).await;
}

#[tokio::test]
async fn a_kind_that_is_done_without_is_not_left_stale() {
    for (kind, code) in [(Kind::LimitRange, 403), (Kind::NodeOverlay, 404)] {
        let mut rig = Rig::start(kind, limits());
        rig.server.expect(LIST).await.answer(500, &json!({"message": "no"}));
        rig.server.expect(LIST).await.answer(code, &json!({}));
        rig.hears(&["stale", &format!("cannot watch {}: no", kind.plural()), "listed []", "current", "ready"]).await;
    }
}
