//! Bottlerocket: the user's own TOML settings, with the cluster's written over them.

use std::collections::BTreeMap;

use joiner_api::Labels;
use joiner_api::nodeclass::ClassSpec;
use toml::{Table, Value};

use super::Bootstrap;
use super::bottlerocket_keys::drop_unknown;

/// From this release on, Bottlerocket knows by itself which folders belong on the local disks.
const BINDS_BY_ITSELF: [u32; 2] = [1, 46];

fn table<'a>(parent: &'a mut Table, name: &str) -> Result<&'a mut Table, String> {
    let value = parent.entry(name).or_insert_with(|| Table::new().into());
    value.as_table_mut().ok_or(format!("in spec.userData, {name} must be a table"))
}

fn is_recent(spec: &ClassSpec, image_name: &str) -> bool {
    let version = |text: &str| {
        let numbers: Vec<u32> = text.split('.').map(|number| number.parse().ok()).collect::<Option<_>>()?;
        (numbers.len() == 3).then(|| numbers[..2] >= BINDS_BY_ITSELF[..])
    };
    match spec.alias() {
        Some((_, release)) => release == "latest" || version(release.trim_start_matches('v')) == Some(true),
        None => {
            let mut words = image_name.split('-').filter(|_| image_name.contains("bottlerocket"));
            words.find_map(|word| version(word.strip_prefix('v')?)) == Some(true)
        }
    }
}

fn mount_local_disks(is_recent: bool) -> Table {
    let folders = if is_recent { "" } else { " --dirs /var/lib/containerd /var/lib/kubelet /var/log/pods" };
    let lines = ["apiclient ephemeral-storage init".to_owned(), format!("apiclient ephemeral-storage bind{folders}")];
    let commands: Vec<Vec<&str>> = lines.iter().map(|line| line.split(' ').collect()).collect();
    let fields: [(&str, Value); 3] =
        [("commands", commands.into()), ("mode", "always".into()), ("essential", true.into())];
    fields.into_iter().map(|(name, value)| (name.into(), value)).collect()
}

/// The value for `cluster-dns-ip`, which is one address or a list. `None` leaves the user's.
fn resolvers(kubernetes: &Table, spec: &ClassSpec, node: &Bootstrap) -> Option<Value> {
    match spec.common_kubelet().cluster_dns.as_deref().unwrap_or_default() {
        // Karpenter writes over a single address of the user's, but refuses a list, so no class relies on losing one.
        [] if kubernetes.get("cluster-dns-ip").is_some_and(Value::is_array) => None,
        [] => node.dns.map(Into::into),
        [only] => Some(only.as_str().into()),
        several => Some(several.to_vec().into()),
    }
}

/// The paths of the user's settings that do not reach the node.
pub fn dropped_keys(own: &str) -> Vec<String> {
    let mut document: Table = own.parse().unwrap_or_default();
    table(&mut document, "settings").map(drop_unknown).unwrap_or_default()
}

pub fn render(own: &str, spec: &ClassSpec, node: &Bootstrap) -> Result<String, String> {
    let mut document: Table = own.parse().map_err(|error: toml::de::Error| {
        let line = error.span().and_then(|span| own.get(..span.start)).map_or(1, |before| before.split('\n').count());
        format!("spec.userData must be TOML for Bottlerocket; line {line}: {}", error.message())
    })?;
    document.retain(|name, _| name == "settings");
    let settings = table(&mut document, "settings")?;
    let kubelet = node.kubelet(spec)?;
    drop_unknown(settings);
    let resolvers = resolvers(table(settings, "kubernetes")?, spec, node);
    if spec.instance_store_policy.is_some() {
        let command = mount_local_disks(is_recent(spec, node.image_name));
        table(settings, "bootstrap-commands")?.insert("000-mount-instance-storage".into(), command.into());
    }
    let mut taints: std::collections::BTreeMap<String, Vec<String>> = Default::default();
    for taint in node.taints() {
        taints.entry(taint.key).or_default().push(format!("{}:{}", taint.value, taint.effect));
    }
    let percent = |value: Option<i32>| value.map(|value| value.to_string().into());
    let as_table = |map: Labels| Value::from(BTreeMap::from_iter(map));
    let fields: [(&str, Option<Value>); 15] = [
        ("cluster-name", Some(node.cluster_name.into())),
        ("api-server", Some(node.endpoint.into())),
        ("cluster-certificate", Some(node.ca_bundle.into())),
        ("max-pods", Some(node.sizing.max_pods.into())),
        ("cluster-dns-ip", resolvers),
        ("node-taints", Some(taints.into())),
        ("system-reserved", kubelet.system_reserved.map(as_table)),
        ("kube-reserved", kubelet.kube_reserved.map(as_table)),
        ("eviction-hard", kubelet.eviction_hard.map(as_table)),
        ("eviction-soft", kubelet.eviction_soft.map(as_table)),
        ("eviction-soft-grace-period", kubelet.eviction_soft_grace_period.map(as_table)),
        ("eviction-max-pod-grace-period", kubelet.eviction_max_pod_grace_period.map(Into::into)),
        ("image-gc-high-threshold-percent", percent(kubelet.image_gc_high_threshold_percent)),
        ("image-gc-low-threshold-percent", percent(kubelet.image_gc_low_threshold_percent)),
        ("cpu-cfs-quota-enforced", kubelet.cpu_cfs_quota.map(Into::into)),
    ];
    let kubernetes = table(settings, "kubernetes")?;
    kubernetes.extend(fields.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))));
    table(kubernetes, "node-labels")?.extend(node.labels().into_iter().map(|(key, value)| (key, value.into())));
    toml::to_string(&document).map_err(|error| format!("spec.userData cannot be written as TOML: {error}"))
}
