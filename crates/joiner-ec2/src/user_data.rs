//! AL2023's user data: the user's own parts, then a NodeConfig, which nodeadm lets win.

use joiner_api::nodeclass::{ClassSpec, Family};
use joiner_api::{Labels, Taint, TaintEffect, keys};
use mail_parser::{MessageParser, MimeHeaders, PartType};
use serde_json::{Value, json};

const NODE_CONFIG: &str = "application/node.eks.aws";
/// EC2's limit, before base64.
const MOST_BYTES: usize = 16384;

pub struct Bootstrap<'a> {
    pub cluster_name: &'a str,
    pub endpoint: &'a str,
    pub ca_bundle: &'a str,
    pub service_cidr: &'a str,
    pub dns: Option<&'a str>,
    pub labels: &'a Labels,
    pub taints: &'a [Taint],
    pub max_pods: i64,
}

/// Pairs of content type and body.
fn own_parts(text: &str) -> Result<Vec<(String, String)>, String> {
    let start = text.trim_start();
    if start.is_empty() {
        return Ok(Vec::new());
    }
    if !start.starts_with("MIME-Version:") && !start.starts_with("Content-Type:") {
        let is_mapping = || serde_saphyr::from_str::<Value>(text).is_ok_and(|value| value.is_object());
        let kind = match start {
            _ if start.starts_with("#cloud-config") => "text/cloud-config",
            _ if !start.starts_with("#!") && is_mapping() => NODE_CONFIG,
            _ => "text/x-shellscript; charset=\"us-ascii\"",
        };
        return Ok(vec![(kind.into(), text.into())]);
    }
    let message = MessageParser::default().parse(start).filter(|message| message.root_part().is_multipart());
    let message =
        message.ok_or("spec.userData starts like MIME, but is not multipart with a boundary that its parts use")?;
    let leaves = message.parts.iter().filter(|part| !matches!(part.body, PartType::Multipart(_)));
    let part = |part: &mail_parser::MessagePart| {
        let kind = part
            .content_type()
            .map_or("text/plain".into(), |kind| format!("{}/{}", kind.ctype(), kind.subtype().unwrap_or("plain")));
        let body = String::from_utf8(part.contents().to_vec())
            .map_err(|_| format!("the {kind} part of spec.userData is not text"))?;
        Ok((kind, body))
    };
    leaves.map(part).collect()
}

/// A reason and a message, if no launch with this user data could work.
pub fn check(spec: &ClassSpec) -> Result<(), (&'static str, String)> {
    let text = spec.user_data.as_deref().unwrap_or_default();
    if text.len() > MOST_BYTES {
        return Err((
            "UserDataSizeLimitExceeded",
            format!("spec.userData has {} bytes, and EC2 takes {MOST_BYTES}", text.len()),
        ));
    }
    if spec.family() == Family::AL2023 {
        own_parts(text).map_err(|message| ("UserDataInvalid", message))?;
    }
    Ok(())
}

/// Written as JSON, which is YAML too, so that no label or taint can change the document's structure.
fn node_config(spec: &ClassSpec, node: &Bootstrap) -> String {
    let mut config = json!(spec.kubelet.clone().unwrap_or_default());
    config.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    config["maxPods"] = json!(node.max_pods);
    if let Some(dns) = node.dns.filter(|_| config["clusterDNS"].is_null()) {
        config["clusterDNS"] = json!([dns]);
    }
    let unregistered = Taint::new(keys::UNREGISTERED_TAINT, TaintEffect::NoExecute);
    let taints = node.taints.iter().filter(|taint| !taint.same_as(&unregistered)).chain([&unregistered]);
    config["registerWithTaints"] = taints.map(|taint| json!(Taint { time_added: None, ..taint.clone() })).collect();

    // The kubelet may not give itself labels in Kubernetes' own domains; they are added at registration.
    let may_set = |key: &str| !keys::in_domain(key, "kubernetes.io") && !keys::in_domain(key, "k8s.io");
    let is_plain = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
    let mut labels: Labels = node
        .labels
        .clone()
        .into_iter()
        .filter(|(key, value)| may_set(key) && is_plain(key) && is_plain(value))
        .collect();
    labels.insert(keys::DO_NOT_SYNC_TAINTS.into(), "true".into());
    let labels: Vec<String> = labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let mut body = json!({
        "cluster": {"name": node.cluster_name, "apiServerEndpoint": node.endpoint, "certificateAuthority": node.ca_bundle, "cidr": node.service_cidr},
        "kubelet": {"config": config, "flags": [format!("--node-labels=\"{}\"", labels.join(","))]},
    });
    if let Some(strategy) = &spec.instance_store_policy {
        body["instance"] = json!({"localStorage": {"strategy": strategy}});
    }
    json!({"apiVersion": "node.eks.aws/v1alpha1", "kind": "NodeConfig", "spec": body}).to_string()
}

pub fn render(spec: &ClassSpec, node: &Bootstrap) -> Result<String, String> {
    let own = spec.user_data.as_deref().unwrap_or_default();
    if spec.family() == Family::Custom {
        return Ok(own.into());
    }
    let mut parts = own_parts(own)?;
    parts.iter_mut().for_each(|(_, body)| body.retain(|c| c != '\r'));
    parts.push((NODE_CONFIG.into(), node_config(spec, node)));
    let mut boundary = "//".to_owned();
    while parts.iter().any(|(_, body)| body.contains(&format!("--{boundary}"))) {
        boundary.push('x');
    }
    let parts: Vec<String> =
        parts.iter().map(|(kind, body)| format!("--{boundary}\nContent-Type: {kind}\n\n{body}\n")).collect();
    Ok(format!(
        "MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary=\"{boundary}\"\n\n{}--{boundary}--\n",
        parts.concat()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts_for(own: &str, taint_value: &str) -> Vec<(String, String)> {
        let spec = ClassSpec { ami_family: Some(Family::AL2023), user_data: Some(own.into()), ..ClassSpec::default() };
        let labels = Labels::from([
            ("team".into(), "a".into()),
            ("node-role.kubernetes.io/x".into(), "y".into()),
            ("odd".into(), "\" $(id)".into()),
        ]);
        let taints = [Taint { value: taint_value.into(), ..Taint::new("k", TaintEffect::NoSchedule) }];
        let node = Bootstrap {
            cluster_name: "c",
            endpoint: "e",
            ca_bundle: "Q0E=",
            service_cidr: "10.0.0.0/16",
            dns: None,
            labels: &labels,
            taints: &taints,
            max_pods: 29,
        };
        own_parts(&render(&spec, &node).unwrap()).unwrap()
    }

    #[test]
    fn users_text_cannot_change_the_structure() {
        let (script, value) = ("#!/bin/sh\necho\n--//\nContent-Type: text/plain\n\nx", "\"\n--//--\nkind: Other");
        let parts = parts_for(script, value);
        assert_eq!((parts.len(), parts[0].1.as_str()), (2, script));
        let kubelet = &serde_saphyr::from_str::<Value>(&parts[1].1).unwrap()["spec"]["kubelet"];
        assert_eq!(kubelet["config"]["registerWithTaints"][0]["value"], value);
        assert_eq!(kubelet["flags"][0], "--node-labels=\"karpenter.sh/do-not-sync-taints=true,team=a\"");
    }

    #[test]
    fn own_parts_are_typed_and_come_first() {
        let kinds = |own: &str| parts_for(own, "").into_iter().map(|(kind, _)| kind).collect::<Vec<_>>();
        assert_eq!(kinds("kind: NodeConfig"), [NODE_CONFIG, NODE_CONFIG]);
        assert_eq!(kinds("#cloud-config\npackages: [x]"), ["text/cloud-config", NODE_CONFIG]);
        let mime = "MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary=\"B\"\n\n--B\nContent-Type: text/x-shellscript\n\necho\n--B--\n";
        assert_eq!(kinds(mime), ["text/x-shellscript", NODE_CONFIG]);
        assert!(own_parts("Content-Type: text/plain\n\nx").is_err());
    }
}
