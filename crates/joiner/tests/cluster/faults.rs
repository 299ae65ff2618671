//! A control plane, a network or a rollout that misbehaves.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use joiner_engine::names::LAUNCH;
use joiner_testkit::*;
use serde_json::{Value, json};

use crate::controller::{CLAIMS, CLASSES, PODS, condition, http_get};
use crate::plane::{ControlPlane, eventually};

/// Passes TCP connections on to the API server, as a load balancer does.
struct Relay {
    port: u16,
    /// A connection works only until this changes.
    generation: Arc<AtomicUsize>,
}

impl Relay {
    fn start(server: String) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Self { port: listener.local_addr().unwrap().port(), generation: Arc::default() };
        let generation = relay.generation.clone();
        std::thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Ok(far) = TcpStream::connect(&server) else { return };
                Self::pump(near.try_clone().unwrap(), far.try_clone().unwrap(), generation.clone());
                Self::pump(far, near, generation.clone());
            }
        });
        relay
    }

    fn pump(mut source: TcpStream, mut sink: TcpStream, generation: Arc<AtomicUsize>) {
        let opened_in = generation.load(Ordering::SeqCst);
        std::thread::spawn(move || {
            let mut buffer = [0; 16384];
            loop {
                let length = source.read(&mut buffer).unwrap_or(0);
                if generation.load(Ordering::SeqCst) != opened_in {
                    // The sockets stay open for as long as the test runs.
                    std::mem::forget((source, sink));
                    return;
                }
                if length == 0 || sink.write_all(&buffer[..length]).is_err() {
                    let _ = sink.shutdown(Shutdown::Both);
                    return;
                }
            }
        });
    }

    fn silence_open_connections(&self) {
        self.generation.fetch_add(1, Ordering::SeqCst);
    }
}

impl ControlPlane {
    /// The webhook accepts connections and never answers, for as long as the listener lives.
    async fn add_silent_webhook(&self, resource: &str, operation: &str) -> TcpListener {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hook = json!({
            "name": "policy.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": {"url": format!("https://{}/", listener.local_addr().unwrap())},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": [operation], "resources": [resource]}],
        });
        self.create(&json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": "ValidatingWebhookConfiguration",
            "metadata": {"name": "policy"},
            "webhooks": [hook],
        }))
        .await;
        listener
    }

    /// Makes an account that may use these verbs on everything. Returns the name of its kubeconfig file.
    async fn log_in_with(&self, account: &str, verbs: &[&str]) -> String {
        let group = "rbac.authorization.k8s.io";
        let version = format!("{group}/v1");
        let name = json!({"name": account});
        let rules = json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": verbs}]);
        let subjects = json!([{"kind": "ServiceAccount", "name": account, "namespace": "default"}]);
        let role = json!({"apiGroup": group, "kind": "ClusterRole", "name": account});
        for object in [
            json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": account, "namespace": "default"}}),
            json!({"apiVersion": version, "kind": "ClusterRole", "metadata": name, "rules": rules}),
            json!({"apiVersion": version, "kind": "ClusterRoleBinding", "metadata": name, "subjects": subjects, "roleRef": role}),
        ] {
            self.create(&object).await;
        }
        self.log_in("default", account).await
    }

    async fn has_running_pod(&self, app: &str) {
        let path = format!("{PODS}?labelSelector=app%3D{app}&fieldSelector=status.phase%3DRunning");
        eventually(&format!("a pod of {app} runs"), async || self.list(&path).await.pop()).await;
    }
}

#[tokio::test]
async fn a_silent_webhook_on_evictions_does_not_hold_up_a_launch() {
    let Some(plane) = ControlPlane::with_crds().await else { return };
    let pool = general_pool(&[test("node.kubernetes.io/instance-type", "In", &["m5.4xlarge"])]);
    for object in [class(), pool, deployment("web", 100, "50m", "64Mi")] {
        plane.create(&object).await;
    }
    let _joiner = plane.start_joiner();
    plane.running(100).await;
    let webhook = plane.add_silent_webhook("pods/eviction", "CREATE").await;
    plane.api.json("DELETE", CLAIMS, None).await.unwrap();
    webhook.set_nonblocking(true).unwrap();
    let _call = eventually("an eviction reaches the webhook", async || webhook.accept().ok()).await;
    plane.create(&deployment("urgent", 1, "15", "1Gi")).await;
    plane.has_running_pod("urgent").await;
}

#[tokio::test]
async fn connections_that_go_silent_are_noticed_and_replaced() {
    let Some(plane) = ControlPlane::with_crds().await else { return };
    let relay = Relay::start(plane.api.server().trim_start_matches("https://").trim_end_matches('/').into());
    let account = plane.log_in_with("relayed", &["*"]).await;
    let direct: Value = serde_json::from_slice(&std::fs::read(plane.folder.path().join(account)).unwrap()).unwrap();
    plane.write("relayed", direct.with("/clusters/0/cluster/server", format!("https://127.0.0.1:{}", relay.port)));
    for object in [class(), general_pool(&[]), one_per_node("first", 1)] {
        plane.create(&object).await;
    }
    let joiner = plane.start_as("joiner", &[("KUBECONFIG".into(), "relayed".into())]);
    plane.running(1).await;

    relay.silence_open_connections();
    plane.create(&deployment("second", 1, "30", "1Gi")).await;
    plane.has_running_pod("second").await;
    let log = plane.log();
    assert!(log.contains("cannot watch pods: the watch went silent"), "{log}");
    assert!(!log.contains("lost the lease"), "{log}");
    eventually("it is ready again", async || http_get(joiner.probes, "/readyz").contains("200 OK").then_some(())).await;
    let is_list = |event: &&Value| event["verb"] == "list" && event["responseStatus"]["code"] == 200;
    let audit = plane.audit("default");
    for resource in ["pods", "namespaces", "nodepools"] {
        let lists = audit.iter().filter(is_list).filter(|event| event["objectRef"]["resource"] == resource);
        assert_eq!(lists.count(), 1, "{resource}");
    }
}

#[tokio::test]
async fn a_leader_that_cannot_watch_hands_over_to_a_standby_that_can() {
    let Some(plane) = ControlPlane::with_crds().await else { return };
    let account = plane.log_in_with("blind", &["get", "list", "create", "patch"]).await;
    let first = plane.start_as("first", &[("KUBECONFIG".into(), account)]);
    plane.has_logged("first", "cannot watch pods").await;
    assert!(!http_get(first.probes, "/readyz").contains("200 OK"));
    let _second = plane.start_as("second", &[]);
    plane.has_logged("second", "became leader").await;
    assert_eq!(plane.log_of("first").matches("became leader").count(), 1);
}

#[tokio::test]
async fn a_leader_that_is_told_to_stop_finishes_the_launches_that_it_began() {
    let Some(plane) = ControlPlane::with_crds().await else { return };
    for object in [class(), general_pool(&[]), one_per_node("web", 20)] {
        plane.create(&object).await;
    }
    let is_stamped = |claim: &Value| claim["metadata"]["annotations"][LAUNCH].is_string();
    // At this rate the stamps take a while, so the signal comes between the first and the launch.
    let pace = [("KUBE_CLIENT_QPS".into(), "30".into()), ("KUBE_CLIENT_BURST".into(), "1".into())];
    let mut joiner = plane.start_as("joiner", &pace);
    eventually("a launch begins", async || plane.list(CLAIMS).await.into_iter().find(is_stamped)).await;
    Command::new("kill").arg(joiner.process.0.id().to_string()).status().unwrap();
    assert!(eventually("it exits", async || joiner.process.0.try_wait().unwrap()).await.success());
    for claim in plane.list(CLAIMS).await {
        assert!(!is_stamped(&claim) || claim["status"]["providerID"].is_string(), "{claim}");
    }
    assert!(plane.log().contains(r#""message":"stopping""#));
}

#[tokio::test]
async fn the_simulated_cloud_takes_over_its_own_unlaunched_claim_and_no_other() {
    let Some(plane) = ControlPlane::with_crds().await else { return };
    plane.create(&class()).await;
    let first = plane.start_joiner();
    let is_ready = |class: &Value| condition(class, "Ready")["status"] == "True";
    eventually("the class is ready", async || plane.list(CLASSES).await.into_iter().find(is_ready)).await;
    drop(first);
    let class_ref = json!({"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"});
    let requirements = [test("node.kubernetes.io/instance-type", "In", &["m5.large"])];
    plane
        .create(&json!({
            "apiVersion": "karpenter.sh/v1",
            "kind": "NodeClaim",
            "metadata": {"name": "early"},
            "spec": {"nodeClassRef": class_ref, "requirements": requirements},
        }))
        .await;
    let status = format!("{CLASSES}/default/status");
    let own_subnets = plane.list(CLASSES).await[0]["status"]["subnets"].take();

    let real_subnets = json!([{"id": "subnet-0123456789abcdef0", "zone": "us-east-1a"}]);
    plane.patch(&status, json!({"status": {"subnets": real_subnets}})).await;
    let mut refused = plane.start_as("refused", &[]);
    assert!(!eventually("it exits", async || refused.process.0.try_wait().unwrap()).await.success());
    assert!(plane.log_of("refused").contains("the NodeClaim early"));

    plane.patch(&status, json!({"status": {"subnets": own_subnets}})).await;
    let _second = plane.start_as("second", &[("DISABLE_LEADER_ELECTION".into(), "true".into())]);
    plane.has_logged("second", "launched nodeclaim").await;
}

#[tokio::test]
async fn the_api_server_is_reached_through_a_proxy_unless_it_is_exempt() {
    let Some(plane) = ControlPlane::with_crds().await else { return };
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", proxy.local_addr().unwrap());
    let dry_run = |exemptions: &str| {
        let mut command = plane.joiner("teardown --dry-run");
        command.env("HTTPS_PROXY", &url).env("NO_PROXY", exemptions);
        command
    };
    assert!(dry_run("*.example.com,.example.org,127.0.0.0/8").output().unwrap().status.success());

    let _proxied = Process(dry_run("*.example.com,10.0.0.0/8").spawn().unwrap());
    proxy.set_nonblocking(true).unwrap();
    let (mut connection, _) = eventually("the proxy is used", async || proxy.accept().ok()).await;
    connection.set_nonblocking(false).unwrap();
    let mut start = [0; 17];
    connection.read_exact(&mut start).unwrap();
    assert_eq!(&start, b"CONNECT 127.0.0.1");
}
