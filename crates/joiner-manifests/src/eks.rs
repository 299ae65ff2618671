//! The DaemonSets that every EKS cluster has unless its owner has removed them, and that no repository lists.

use serde_json::{Value, json};

/// Their names, with the CPU that their pods request by default. They request no memory.
pub const DAEMON_SETS: [(&str, &str); 2] = [("aws-node", "50m"), ("kube-proxy", "100m")];

pub fn daemon_set(name: &str, cpu: &str) -> Value {
    let pod = json!({
        "containers": [{"name": name, "resources": {"requests": {"cpu": cpu}}}],
        "nodeSelector": {joiner_api::keys::OS: "linux"},
        "priorityClassName": "system-node-critical",
        "tolerations": [{"operator": "Exists"}],
    });
    let template = json!({"metadata": {"labels": {"k8s-app": name}}, "spec": pod});
    json!({"kind": "DaemonSet", "metadata": {"name": name, "namespace": "kube-system"}, "spec": {"template": template}})
}
