//! AL2 and Windows: the user's own script, then a call to the image's bootstrap script.

use joiner_api::Labels;
use joiner_api::nodeclass::{ClassSpec, Kubelet};

use super::mime::{self, Part};
use super::{Bootstrap, is_plain, pairs};

/// The bootstrap scripts paste this into a unit file or a command line, past any quoting of ours. So text that is not
/// plain is refused.
fn kubelet_flags(kubelet: &Kubelet, node: &Bootstrap) -> Result<String, String> {
    let taints = node.taints();
    if let Some(taint) = taints.iter().find(|taint| !is_plain(&taint.key) || !is_plain(&taint.value)) {
        return Err(format!(
            "the taint {:?} has characters that Kubernetes does not allow; remove them",
            taint.to_string()
        ));
    }
    let maps = [
        &kubelet.system_reserved,
        &kubelet.kube_reserved,
        &kubelet.eviction_hard,
        &kubelet.eviction_soft,
        &kubelet.eviction_soft_grace_period,
    ];
    if let Some((key, value)) =
        maps.into_iter().flatten().flatten().find(|(key, value)| !is_plain(key) || !is_plain(value))
    {
        return Err(format!("spec.kubelet has {value:?} for {key:?}; write a quantity or a percentage"));
    }
    let quoted = |text: String| format!("\"{text}\"");
    let listed = |map: &Option<Labels>, between| {
        map.as_ref().filter(|map| !map.is_empty()).map(|map| quoted(pairs(map, between)))
    };
    let number = |value: Option<i32>| value.map(|value| value.to_string());
    let flags = [
        ("node-labels", listed(&Some(node.labels()), '=')),
        ("register-with-taints", Some(quoted(taints.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")))),
        ("max-pods", number(kubelet.max_pods_count())),
        // The bootstrap scripts' own option takes only the first address.
        ("cluster-dns", kubelet.cluster_dns.as_ref().filter(|all| all.len() > 1).map(|all| all.join(","))),
        ("pods-per-core", number(kubelet.pods_per_core)),
        ("system-reserved", listed(&kubelet.system_reserved, '=')),
        ("kube-reserved", listed(&kubelet.kube_reserved, '=')),
        ("eviction-hard", listed(&kubelet.eviction_hard, '<')),
        ("eviction-soft", listed(&kubelet.eviction_soft, '<')),
        ("eviction-soft-grace-period", listed(&kubelet.eviction_soft_grace_period, '=')),
        ("eviction-max-pod-grace-period", number(kubelet.eviction_max_pod_grace_period)),
        ("image-gc-high-threshold", number(kubelet.image_gc_high_threshold_percent)),
        ("image-gc-low-threshold", number(kubelet.image_gc_low_threshold_percent)),
        ("cpu-cfs-quota", kubelet.cpu_cfs_quota.map(|is_on| is_on.to_string())),
    ];
    Ok(flags.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value?))).collect::<Vec<_>>().join(" "))
}

fn first_dns(kubelet: &Kubelet) -> Option<&String> {
    kubelet.cluster_dns.as_ref()?.first()
}

pub fn al2(own: &str, spec: &ClassSpec, node: &Bootstrap) -> Result<String, String> {
    let kubelet = node.kubelet(spec)?;
    let quote = |text: &str| format!("'{}'", text.replace('\'', r"'\''"));
    let options = [
        ("apiserver-endpoint", Some(quote(node.endpoint))),
        ("b64-cluster-ca", Some(quote(node.ca_bundle))),
        ("ip-family", first_dns(&kubelet).filter(|dns| dns.contains(':')).map(|_| "ipv6".into())),
        ("dns-cluster-ip", first_dns(&kubelet).map(|dns| quote(dns))),
        ("use-max-pods", Some("false".into())),
        ("kubelet-extra-args", Some(quote(&kubelet_flags(&kubelet, node)?))),
        ("local-disks", spec.instance_store_policy.as_ref().map(|_| "raid0".into())),
    ];
    let options: String =
        options.into_iter().filter_map(|(name, value)| Some(format!(" \\\n--{name} {}", value?))).collect();
    let log = "exec > >(tee /var/log/user-data.log | logger -t user-data -s 2>/dev/console) 2>&1";
    let script = format!("#!/bin/bash -xe\n{log}\n/etc/eks/bootstrap.sh {}{options}", quote(node.cluster_name));
    let mut parts = mime::own_parts(own, mime::SHELL_SCRIPT)?;
    parts.push(Part::new(mime::SHELL_SCRIPT, &script));
    Ok(mime::join(&parts))
}

pub fn windows(own: &str, spec: &ClassSpec, node: &Bootstrap) -> Result<String, String> {
    // PowerShell takes typographic quotes for quotes too.
    let twice = |c: char| std::iter::repeat_n(c, if "'\u{2018}\u{2019}\u{201a}\u{201b}".contains(c) { 2 } else { 1 });
    let kubelet = node.kubelet(spec)?;
    let quote = |text: &str| text.chars().flat_map(twice).collect::<String>();
    let flags = kubelet_flags(&kubelet, node)?;
    let options = [
        ("EKSClusterName", Some(node.cluster_name)),
        ("APIServerEndpoint", Some(node.endpoint)),
        ("Base64ClusterCA", Some(node.ca_bundle)),
        ("KubeletExtraArgs", Some(&flags)),
        ("DNSClusterIP", first_dns(&kubelet).map(String::as_str)),
    ];
    let options: String =
        options.into_iter().filter_map(|(name, value)| Some(format!(" -{name} '{}'", quote(value?)))).collect();
    let own = if own.is_empty() { String::new() } else { format!("{own}\n") };
    Ok(format!(
        "<powershell>\n{own}& \"$env:ProgramFiles\\Amazon\\EKS\\Start-EKSBootstrap.ps1\"{options}\n</powershell>"
    ))
}
