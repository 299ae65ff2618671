//! A real control plane on loopback. `scripts/test` installs its programs and names their folder.

use std::fs::File;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use joiner_runtime::{Api, ApiError};
use joiner_testkit::{Process, free_port, installed};
use serde_json::{Value, json};
use tempfile::TempDir;

pub struct ControlPlane {
    pub api: Api,
    pub processes: Vec<Process>,
    pub folder: TempDir,
}

fn spawn(programs: &Path, folder: &Path, line: &str) -> Process {
    let (name, arguments) = line.split_once(' ').unwrap();
    let log = File::create(folder.join(format!("{name}.log"))).unwrap();
    Process(
        Command::new(programs.join(name))
            .args(arguments.split_whitespace())
            .current_dir(folder)
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .unwrap(),
    )
}

/// Waits generously: the limit is there to end a hang, not to measure.
pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = probe().await {
            return found;
        }
        assert!(began.elapsed() < Duration::from_secs(180), "gave up waiting until {what}");
        tokio::time::sleep((began.elapsed() / 4).clamp(Duration::from_millis(20), Duration::from_millis(250))).await;
    }
}

impl ControlPlane {
    /// `None`, with a warning, where the programs are not installed. Without its controller manager, nodes and pods
    /// stay exactly as a test makes them.
    pub async fn start(has_controllers: bool) -> Option<Self> {
        let programs = installed("JOINER_CONTROL_PLANE")?;
        let folder = TempDir::new().unwrap();
        let write = |name: &str, text: String| std::fs::write(folder.path().join(name), text).unwrap();
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        write("api.crt", identity.cert.pem());
        write("api.key", identity.signing_key.serialize_pem());
        let audited =
            json!([{"level": "Metadata", "userGroups": ["system:serviceaccounts"], "omitStages": ["RequestReceived"]}]);
        write("audit.json", json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": audited}).to_string());
        write("tokens.csv", "admin,admin,1,\"system:masters\"\n".into());
        let (port, etcd, peer) =
            (free_port(), format!("http://127.0.0.1:{}", free_port()), format!("http://127.0.0.1:{}", free_port()));
        let cluster = json!({"server": format!("https://127.0.0.1:{port}"), "certificate-authority": folder.path().join("api.crt")});
        let named = |field: &str, value: Value| json!([{"name": "test", field: value}]);
        let (clusters, users, contexts) = (
            named("cluster", cluster),
            named("user", json!({"token": "admin"})),
            named("context", json!({"cluster": "test", "user": "test"})),
        );
        write("kubeconfig", json!({"apiVersion": "v1", "kind": "Config", "current-context": "test", "clusters": clusters, "users": users, "contexts": contexts}).to_string());

        let start = |line: String| spawn(&programs, folder.path(), &line);
        let mut processes = vec![
            start(format!(
                "etcd --unsafe-no-fsync --listen-client-urls {etcd} --advertise-client-urls {etcd} --listen-peer-urls {peer} --initial-advertise-peer-urls {peer} --initial-cluster default={peer}"
            )),
            start(format!(
                "kube-apiserver --etcd-servers={etcd} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port} \
                 --endpoint-reconciler-type=none --tls-cert-file=api.crt --tls-private-key-file=api.key --token-auth-file=tokens.csv \
                 --service-account-key-file=api.crt --service-account-signing-key-file=api.key --service-account-issuer=https://test \
                 --audit-policy-file=audit.json --audit-log-path=audit.log \
                 --authorization-mode=RBAC --service-cluster-ip-range=10.100.0.0/16 --disable-admission-plugins=ServiceAccount{}",
                if has_controllers { "" } else { ",TaintNodesByCondition" }
            )),
        ];
        let api = Api::from_kubeconfig(Some(&folder.path().join("kubeconfig")), None).await.unwrap();
        // It answers before it has made its own namespaces and roles.
        let binding = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/system:discovery";
        for path in ["/api/v1/namespaces/default", binding] {
            eventually("the API server is set up", async || api.json("GET", path, None).await.ok()).await;
        }
        let client =
            "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0 --kube-api-qps=1000 --kube-api-burst=2000";
        processes.push(start(format!("kube-scheduler {client}")));
        processes.extend(
            has_controllers.then(|| start(format!("kube-controller-manager {client} --node-monitor-period=1s"))),
        );
        Some(Self { api, processes, folder })
    }

    /// The collection that an object belongs in.
    pub fn path(object: &Value) -> String {
        let (version, kind) =
            (object["apiVersion"].as_str().unwrap_or("v1"), object["kind"].as_str().unwrap().to_lowercase());
        let namespace =
            object["metadata"]["namespace"].as_str().map_or(String::new(), |name| format!("/namespaces/{name}"));
        let kind = if kind == "csistoragecapacity" { "csistoragecapacitie" } else { &kind };
        format!(
            "/{}/{version}{namespace}/{kind}{}",
            if version == "v1" { "api" } else { "apis" },
            if kind.ends_with('s') { "es" } else { "s" }
        )
    }

    pub async fn try_create(&self, object: &Value) -> Result<Value, ApiError> {
        self.api.json("POST", &Self::path(object), Some(object)).await
    }

    pub async fn create(&self, object: &Value) -> Value {
        self.try_create(object).await.unwrap_or_else(|error| panic!("{error}: {object}"))
    }
}

impl Drop for ControlPlane {
    fn drop(&mut self) {
        self.processes.clear();
        if std::thread::panicking() {
            self.folder.disable_cleanup(true);
            eprintln!("the logs are in {}", self.folder.path().display());
        }
    }
}
