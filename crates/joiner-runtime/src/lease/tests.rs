use super::*;
use crate::scripted::{Request, Server, soon};

const PAUSE: Duration = Duration::from_millis(10);

fn lease(server: &Server) -> Lease {
    Lease {
        provider: &joiner_api::ProviderInfo::PLAIN,
        api: server.api.clone(),
        health: Health::default(),
        timing: Timing { renew_pause: PAUSE, retry_pause: PAUSE, unwatched: Duration::ZERO, ..TIMING },
        collection: "/leases".into(),
        name: "l".into(),
        identity: "me".into(),
    }
}

fn stored(holder: &str, annotations: Value) -> Value {
    json!({"metadata": {"resourceVersion": "1", "annotations": annotations}, "spec": {"holderIdentity": holder}})
}

/// Serves one read and the patch that follows it.
async fn serve_write(server: &mut Server, current: &Value) -> Request {
    server.expect("GET /leases/l").await.answer(200, current);
    let patch = server.expect("PATCH /leases/l").await;
    patch.answer(200, current);
    patch
}

async fn acquire(lease: &Lease, server: &mut Server) -> Term {
    let free = stored("", json!({}));
    tokio::join!(lease.acquire(), serve_write(server, &free)).0
}

#[tokio::test]
async fn a_dead_connection_does_not_cost_the_lease() {
    let mut server = Server::start();
    let mut lease = lease(&server);
    lease.timing.request = Duration::from_secs(2);
    let _term = acquire(&lease, &mut server).await;
    let unanswered = server.expect("GET").await;
    let renewal = serve_write(&mut server, &stored("me", json!({}))).await;
    assert_ne!(renewal.connection, unanswered.connection);
    assert_eq!(renewal.body["spec"]["holderIdentity"], "me");
    assert!(TIMING.renew_pause + TIMING.request + TIMING.retry_pause < TIMING.renew_deadline);
}

#[tokio::test]
async fn a_term_ends_when_the_lease_is_taken_or_cannot_be_renewed() {
    let mut server = Server::start();
    let mut lease = lease(&server);
    let mut term = acquire(&lease, &mut server).await;
    server.expect("GET").await.answer(200, &stored("other", json!({})));
    soon(term.lost()).await;

    lease.timing.renew_deadline = Duration::from_secs(2);
    let mut term = acquire(&lease, &mut server).await;
    soon(term.lost()).await;
}

#[tokio::test]
async fn a_leader_heeds_an_offer_only_while_it_cannot_watch() {
    let mut server = Server::start();
    let lease = lease(&server);
    let term = acquire(&lease, &mut server).await;
    let offered = stored("me", json!({SUCCESSOR: "other"}));
    assert_eq!(serve_write(&mut server, &offered).await.body["metadata"]["annotations"], no_annotations());

    lease.health.set_watch_problem(Kind::Pod, Some("broken".into()));
    for _ in 0..2 {
        let renewal = serve_write(&mut server, &stored("me", json!({}))).await;
        assert_eq!(renewal.body["metadata"]["annotations"], json!({UNWATCHED: "Pod"}));
    }
    assert!(timeout(PAUSE, term.successor.notified()).await.is_err());
    serve_write(&mut server, &offered).await;
    soon(term.successor.notified()).await;
}

#[tokio::test]
async fn a_standby_offers_itself_only_if_its_own_watch_works() {
    let mut server = Server::start();
    server.api.limits.shortest_watch = Duration::ZERO;
    let lease = lease(&server);
    for works in [false, true] {
        let serve = async {
            server.expect("pods?limit=1").await.answer(200, &json!({"metadata": {"resourceVersion": "5"}}));
            let watch = server.expect("pods?watch=true").await;
            watch.start_stream();
            if !works {
                watch.hang_up();
                return;
            }
            watch.send_chunk("");
            let offer = server.expect("PATCH /leases/l").await;
            assert_eq!(offer.body, json!({"metadata": {"annotations": {SUCCESSOR: "me"}}}));
            offer.answer(200, &json!({}));
        };
        let (outcome, ()) = tokio::join!(soon(lease.offer_if_able_to_watch(vec![Kind::Pod])), serve);
        assert_eq!(outcome.is_ok(), works);
    }
}
