//! Renders what a node boots from, for `templates`: the user's own user data, merged with what joins the node to the
//! cluster. Each family's format has a module of its own.

mod al2023;
mod bottlerocket;
mod bottlerocket_keys;
mod mime;
mod scripts;

use joiner_api::nodeclass::{ClassSpec, Family, Kubelet, MaxPods};
use joiner_api::{Labels, Taint, TaintEffect, keys, parse_duration};

pub use self::bottlerocket::dropped_keys;

/// EC2 allows this much user data, before base64.
pub const MAX_BYTES: usize = 16384;

/// The kubelet's settings that depend on the instance type, with any expression worked out.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sizing {
    pub max_pods: i64,
    pub kube_reserved: Option<Labels>,
    pub system_reserved: Option<Labels>,
}

pub struct Bootstrap<'a> {
    pub cluster_name: &'a str,
    pub endpoint: &'a str,
    pub ca_bundle: &'a str,
    pub service_cidr: &'a str,
    /// The address of the cluster's DNS Service.
    pub dns: Option<&'a str>,
    pub labels: &'a Labels,
    pub taints: &'a [Taint],
    pub sizing: &'a Sizing,
    pub image_name: &'a str,
}

/// Whether no shell, unit file or list of flags can read anything into it.
fn is_plain(text: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./%+".contains(c))
}

impl Bootstrap<'_> {
    /// The kubelet may not give itself labels in Kubernetes' own domains. What is left out is added at registration.
    fn labels(&self) -> Labels {
        let may_set = |key: &str| !keys::in_domain(key, "kubernetes.io") && !keys::in_domain(key, "k8s.io");
        let own =
            self.labels.clone().into_iter().filter(|(key, value)| may_set(key) && is_plain(key) && is_plain(value));
        own.chain([(keys::DO_NOT_SYNC_TAINTS.into(), "true".into())]).collect()
    }

    fn taints(&self) -> Vec<Taint> {
        let unregistered = Taint::new(keys::UNREGISTERED_TAINT, TaintEffect::NoExecute);
        let taints = self.taints.iter().filter(|taint| !taint.same_as(&unregistered)).chain([&unregistered]);
        taints.map(|taint| Taint { time_added: None, ..taint.clone() }).collect()
    }

    /// The class's settings, with the sizing and the DNS address filled in.
    fn kubelet(&self, spec: &ClassSpec) -> Result<Kubelet, String> {
        let mut kubelet = spec.common_kubelet();
        kubelet.max_pods = i32::try_from(self.sizing.max_pods).ok().map(MaxPods::Count);
        kubelet.kube_reserved.clone_from(&self.sizing.kube_reserved);
        kubelet.system_reserved.clone_from(&self.sizing.system_reserved);
        kubelet.cluster_dns =
            kubelet.cluster_dns.filter(|all| !all.is_empty()).or(self.dns.map(|dns| vec![dns.into()]));
        if let Some(odd) = kubelet.cluster_dns.iter().flatten().find(|text| text.parse::<std::net::IpAddr>().is_err()) {
            return Err(format!("spec.kubelet.clusterDNS has {odd:?}; write an IP address"));
        }
        for (signal, period) in kubelet.eviction_soft_grace_period.iter_mut().flatten() {
            let complaint =
                || format!("spec.kubelet.evictionSoftGracePeriod has {period:?} for {signal}; write it like 1m30s");
            *period = go_duration(parse_duration(period).ok_or_else(complaint)?);
        }
        Ok(kubelet)
    }
}

/// Formats a duration as the kubelet itself writes it.
fn go_duration(span: std::time::Duration) -> String {
    let minutes = span.as_secs() / 60;
    let seconds = (span.as_millis() % 60_000) as f64 / 1000.0;
    match minutes {
        0 => format!("{seconds}s"),
        1..60 => format!("{minutes}m{seconds}s"),
        _ => format!("{}h{}m{seconds}s", minutes / 60, minutes % 60),
    }
}

fn pairs(map: &Labels, between: char) -> String {
    map.iter().map(|(key, value)| format!("{key}{between}{value}")).collect::<Vec<_>>().join(",")
}

/// The error names the field, and its fix.
pub fn render(spec: &ClassSpec, node: &Bootstrap) -> Result<String, String> {
    let own = spec.user_data.as_deref().unwrap_or_default();
    match spec.family() {
        Family::Custom => Ok(own.into()),
        Family::AL2023 => al2023::render(own, spec, node),
        Family::AL2 => scripts::al2(own, spec, node),
        Family::Bottlerocket => bottlerocket::render(own, spec, node),
        Family::Windows2019 | Family::Windows2022 | Family::Windows2025 => scripts::windows(own, spec, node),
    }
}

#[cfg(test)]
mod tests;
