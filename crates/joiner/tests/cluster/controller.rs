//! Starts `joiner run --simulated-cloud`, and watches what it does.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Command;

use joiner_testkit::{Process, free_port};
use serde_json::Value;

use crate::plane::{ControlPlane, eventually};

pub const CLAIMS: &str = "/apis/karpenter.sh/v1/nodeclaims";
pub const CLASSES: &str = "/apis/karpenter.k8s.aws/v1/ec2nodeclasses";
pub const PODS: &str = "/api/v1/namespaces/default/pods";
pub const POOLS: &str = "/apis/karpenter.sh/v1/nodepools";

pub struct Joiner {
    pub process: Process,
    pub probes: u16,
    pub metrics: u16,
}

pub fn http_get(port: u16, path: &str) -> String {
    let mut reply = String::new();
    if let Ok(mut stream) = std::net::TcpStream::connect(("127.0.0.1", port)) {
        write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
        stream.read_to_string(&mut reply).unwrap();
    }
    reply
}

pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    object["status"]["conditions"]
        .as_array()
        .and_then(|all| all.iter().find(|each| each["type"] == kind))
        .unwrap_or(&Value::Null)
}

impl ControlPlane {
    pub async fn with_crds() -> Option<Self> {
        let plane = Self::start(true).await?;
        for crd in joiner_api::crd::all() {
            plane.create(&crd).await;
        }
        for path in [CLAIMS, POOLS, CLASSES] {
            eventually("the CRDs are served", async || plane.api.json("GET", path, None).await.ok()).await;
        }
        Some(plane)
    }

    pub fn joiner(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_joiner"));
        command.args(arguments.split(' ')).current_dir(self.folder.path()).env("KUBECONFIG", "kubeconfig");
        command
    }

    pub fn start_joiner(&self) -> Joiner {
        self.start_as("joiner", &[])
    }

    /// It logs to a file of this name.
    pub fn start_as(&self, name: &str, variables: &[(String, String)]) -> Joiner {
        let (probes, metrics) = (free_port(), free_port());
        let log =
            File::options().create(true).append(true).open(self.folder.path().join(format!("{name}.log"))).unwrap();
        let mut command =
            self.joiner("run --simulated-cloud --bind-address=127.0.0.1 --machines-kubeconfig=kubeconfig");
        command
            .envs(variables.iter().cloned())
            .env("HEALTH_PROBE_PORT", probes.to_string())
            .env("METRICS_PORT", metrics.to_string());
        Joiner {
            process: Process(command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap()),
            probes,
            metrics,
        }
    }

    pub fn log(&self) -> String {
        self.log_of("joiner")
    }

    pub fn log_of(&self, name: &str) -> String {
        std::fs::read_to_string(self.folder.path().join(format!("{name}.log"))).unwrap()
    }

    pub async fn has_logged(&self, name: &str, text: &str) {
        eventually(&format!("{name} says {text}"), async || self.log_of(name).contains(text).then_some(())).await;
    }

    pub async fn list(&self, path: &str) -> Vec<Value> {
        self.api.items(path).await.unwrap()
    }

    pub async fn running(&self, count: usize) -> Vec<Value> {
        let are_running =
            |pods: &Vec<Value>| pods.len() == count && pods.iter().all(|pod| pod["status"]["phase"] == "Running");
        eventually("every pod runs", async || Some(self.list(PODS).await).filter(are_running)).await
    }

    pub async fn patch(&self, path: &str, patch: Value) {
        self.api.json("PATCH", path, Some(&patch)).await.unwrap();
    }
}
