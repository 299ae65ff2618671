//! AL2023: the user's own parts, then a NodeConfig, which nodeadm lets win.

use joiner_api::nodeclass::{ClassSpec, KubeletConfiguration};
use serde_json::{Value, json};

use super::mime::{self, Part};
use super::{Bootstrap, pairs};

pub const NODE_CONFIG: &str = "application/node.eks.aws";

/// Written as JSON, which is YAML too, so that no label or taint can change the document's structure.
fn node_config(spec: &ClassSpec, node: &Bootstrap) -> Result<String, String> {
    let mut config = KubeletConfiguration::from(&node.kubelet(spec)?).fields().clone();
    config.extend(spec.kubelet.iter().flat_map(KubeletConfiguration::others));
    config.insert("registerWithTaints".into(), json!(node.taints()));
    let mut body = json!({
        "cluster": {"name": node.cluster_name, "apiServerEndpoint": node.endpoint, "certificateAuthority": node.ca_bundle, "cidr": node.service_cidr},
        "kubelet": {"config": config, "flags": [format!("--node-labels=\"{}\"", pairs(&node.labels(), '='))]},
    });
    if let Some(strategy) = &spec.instance_store_policy {
        body["instance"] = json!({"localStorage": {"strategy": strategy}});
    }
    Ok(json!({"apiVersion": "node.eks.aws/v1alpha1", "kind": "NodeConfig", "spec": body}).to_string())
}

/// nodeadm reads only the first YAML document, so a `---` after it does no harm.
fn is_node_config(text: &str) -> bool {
    let documents = serde_saphyr::from_multiple::<Value>(text).unwrap_or_default();
    !text.trim_start().starts_with("#!") && documents.first().is_some_and(Value::is_object)
}

pub fn render(own: &str, spec: &ClassSpec, node: &Bootstrap) -> Result<String, String> {
    let mut parts = Vec::new();
    for part in mime::own_parts(own, if is_node_config(own) { NODE_CONFIG } else { mime::SHELL_SCRIPT })? {
        // Karpenter drops the other headers too, and a file name would change the order in which scripts run. nodeadm
        // does not heed a base64 transfer encoding.
        parts.push(part.bare().decoded_if(NODE_CONFIG)?);
    }
    parts.push(Part::new(NODE_CONFIG, &node_config(spec, node)?));
    Ok(mime::join(&parts))
}
