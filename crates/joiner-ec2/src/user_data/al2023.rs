//! AL2023: the user's own parts, then a NodeConfig, which nodeadm lets win.

use joiner_api::nodeclass::ClassSpec;
use serde_json::{Value, json};

use super::{Bootstrap, mime, pairs};

pub const NODE_CONFIG: &str = "application/node.eks.aws";

/// Written as JSON, which is YAML too, so that no label or taint can change the document's structure.
fn node_config(spec: &ClassSpec, node: &Bootstrap) -> Result<String, String> {
    let mut config = json!(node.kubelet(spec)?);
    config.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    config["registerWithTaints"] = json!(node.taints());
    let mut body = json!({
        "cluster": {"name": node.cluster_name, "apiServerEndpoint": node.endpoint, "certificateAuthority": node.ca_bundle, "cidr": node.service_cidr},
        "kubelet": {"config": config, "flags": [format!("--node-labels=\"{}\"", pairs(&node.labels(), '='))]},
    });
    if let Some(strategy) = &spec.instance_store_policy {
        body["instance"] = json!({"localStorage": {"strategy": strategy}});
    }
    Ok(json!({"apiVersion": "node.eks.aws/v1alpha1", "kind": "NodeConfig", "spec": body}).to_string())
}

pub fn render(own: &str, spec: &ClassSpec, node: &Bootstrap) -> Result<String, String> {
    let is_config = !own.trim_start().starts_with("#!")
        && serde_saphyr::from_str::<Value>(own).is_ok_and(|value| value.is_object());
    let mut parts = mime::own_parts(own, if is_config { NODE_CONFIG } else { mime::SHELL_SCRIPT }, true)?;
    parts.push(mime::part(NODE_CONFIG, &node_config(spec, node)?));
    Ok(mime::join(parts))
}
