//! The commands that need no cluster, run as a user runs them.

mod check;
mod checkouts;
mod docs;
mod explain;
mod features;
mod files;
mod fuzz;
mod limits;
mod moves;
mod outages;
mod plan;
mod provisioning_requests;
mod regions;
mod report;
mod resilience;
mod rollouts;
mod rules;
mod savings;
mod series;
mod shell;
mod simulate;
mod snapshot;
mod status;
mod stored_files;
mod versions;
mod volumes;
mod workloads;

use std::io::Write;
use std::process::{Command, Output, Stdio};

use joiner_testkit::*;
use serde_json::Value;

const POOLS: &str = "examples/shop/nodepools.yaml";
/// A Monday, ten hours after everything in a stored cluster was created.
const NOW: &str = "2026-01-05T10:00:00Z";

const WEB: &str = "kind: Deployment
metadata: {name: web}
spec:
  replicas: 3
  template:
    spec:
      containers:
        - resources:
            requests: {cpu: 1, memory: 1Gi}
";

fn command(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_joiner"));
    command
        .args(line.split(' '))
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
        .env("KUBECONFIG", "no-such-file")
        // Most tests fill nodes to the brim. `workloads` tests what these DaemonSets change.
        .env("JOINER_EKS_DAEMON_SETS", "false")
        .env("NO_PROXY", "127.0.0.1");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn run(line: &str, input: impl AsRef<[u8]>) -> Output {
    let mut child = command(line).spawn().unwrap();
    // It may refuse its arguments before it reads.
    let _ = child.stdin.take().unwrap().write_all(input.as_ref());
    child.wait_with_output().unwrap()
}

/// The output if it succeeds, and the errors if not.
fn joiner(line: &str, input: impl AsRef<[u8]>) -> Result<String, String> {
    let (output, text) = (run(line, input), |bytes: Vec<u8>| String::from_utf8(bytes).unwrap());
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn json(line: &str, input: impl AsRef<[u8]>) -> Value {
    serde_json::from_str(&joiner(&format!("{line} -o json"), input).unwrap()).unwrap()
}

fn lines_of(documents: &[Value]) -> String {
    documents.iter().map(Value::to_string).collect::<Vec<_>>().join("\n")
}

/// A temporary folder of files.
struct Folder(tempfile::TempDir);

impl Folder {
    fn with(files: &[(&str, &str)]) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        for (name, text) in files {
            folder.write(name, text);
        }
        folder
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        let path = self.0.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    }

    /// Runs a command in the folder. Returns its exit code, and its output followed by its errors.
    fn run(&self, line: &str) -> (i32, String) {
        self.run_with_tools(line, "")
    }

    fn run_with_tools(&self, line: &str, tools: impl AsRef<std::ffi::OsStr>) -> (i32, String) {
        let output = command(line).current_dir(self.0.path()).env("PATH", tools).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    }

    fn json(&self, line: &str) -> Value {
        let output = command(&format!("{line} -o json")).current_dir(self.0.path()).output().unwrap();
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)))
    }
}

/// The plan for these documents, as JSON.
struct Planned(Value);

impl Planned {
    fn of(documents: &[Value]) -> Self {
        Self::with_flags("plan -", documents)
    }

    fn with_flags(line: &str, documents: &[Value]) -> Self {
        Self(json(line, lines_of(documents)))
    }

    /// One field of each item of a list, sorted.
    fn column(list: &Value, field: &str) -> Vec<String> {
        let items = list.as_array().into_iter().flatten();
        let mut values: Vec<String> = items.map(|item| item[field].as_str().unwrap().to_owned()).collect();
        values.sort();
        values
    }

    fn launches(&self, field: &str) -> Vec<String> {
        Self::column(&self.0["nodes"], field)
    }

    fn refusals(&self) -> Vec<String> {
        Self::column(&self.0["unplaced"], "code")
    }

    fn kept(&self) -> Vec<String> {
        Self::column(&self.0["consolidation"]["kept"], "code")
    }

    fn moves(&self) -> &[Value] {
        self.0["consolidation"]["moves"].as_array().unwrap()
    }
}

/// A node of the pool in zone a, with pods of a Deployment on it, as a user would write them.
fn written_node(
    name: &str,
    pool: &Value,
    instance_type: &str,
    pods: &[(&Value, std::ops::Range<usize>)],
) -> Vec<Value> {
    let mut machine = StoredMachine::new(name, pool, instance_type, "us-east-1a");
    for (deployment, ordinals) in pods {
        machine = machine.running(deployment, ordinals.clone());
    }
    [vec![machine.node], machine.pods].concat()
}

/// What `joiner snapshot` makes of a cluster, at a fixed time.
fn taken(cluster: &Stored) -> String {
    let mut text = joiner("snapshot -f -", cluster.export().to_string()).unwrap();
    let time = text.find("takenAt").unwrap() + "takenAt\":\"".len();
    text.replace_range(time..time + NOW.len(), NOW);
    text
}

fn web() -> Value {
    deployment("web", 6, "1900m", "1Gi")
}

/// Three full nodes, which nothing cheaper could replace.
fn settled() -> Stored {
    let machine = |index: usize| {
        StoredMachine::new(&format!("node-{index}"), &general_pool(&[]), "c6a.xlarge", "us-east-1a")
            .running(&web(), 2 * index..2 * index + 2)
    };
    Stored { machines: (0..3).map(machine).collect(), others: vec![class(), general_pool(&[])] }
}
