//! The Bottlerocket settings that Karpenter passes on. It drops any other key of these tables, so a class that works
//! under it may hold misspelled ones, with which a node would refuse to boot.

use toml::{Table, Value};

/// The keys of `settings.kubernetes` that are passed on.
const KUBERNETES: &[&str] = &[
    "allowed-unsafe-sysctls",
    "api-server",
    "cloud-provider",
    "cluster-certificate",
    "cluster-dns-ip",
    "cluster-domain",
    "cluster-name",
    "container-log-max-files",
    "container-log-max-size",
    "container-log-max-workers",
    "container-log-monitor-interval",
    "cpu-cfs-quota-enforced",
    "cpu-manager-policy",
    "cpu-manager-policy-options",
    "cpu-manager-reconcile-period",
    "credential-providers",
    "device-ownership-from-security-context",
    "event-burst",
    "event-qps",
    "eviction-hard",
    "eviction-max-pod-grace-period",
    "eviction-soft",
    "eviction-soft-grace-period",
    "hostname-override-source",
    "ids-per-pod",
    "image-gc-high-threshold-percent",
    "image-gc-low-threshold-percent",
    "kube-api-burst",
    "kube-api-qps",
    "kube-reserved",
    "log-level",
    "max-pods",
    "memory-manager-policy",
    "node-labels",
    "node-taints",
    "pod-pids-limit",
    "registry-burst",
    "registry-qps",
    "seccomp-default",
    "server-tls-bootstrap",
    "shutdown-grace-period",
    "shutdown-grace-period-for-critical-pods",
    "single-process-oom-kill",
    "static-pods",
    "system-reserved",
    "topology-manager-policy",
    "topology-manager-policy-options",
    "topology-manager-scope",
];
const STATIC_POD: &[&str] = &["enabled", "manifest"];
const CREDENTIAL_PROVIDER: &[&str] = &["cache-duration", "enabled", "environment", "image-patterns"];
const BOOTSTRAP_COMMAND: &[&str] = &["commands", "essential", "mode"];

/// Removes the other keys from the table `settings`, and returns their paths.
pub fn drop_unknown(settings: &mut Table) -> Vec<String> {
    let mut dropped = prune_entries(settings, "settings", "bootstrap-commands", BOOTSTRAP_COMMAND);
    if let Some(Value::Table(kubernetes)) = settings.get_mut("kubernetes") {
        let path = "settings.kubernetes";
        dropped.extend(prune(kubernetes, path, KUBERNETES));
        dropped.extend(prune_entries(kubernetes, path, "static-pods", STATIC_POD));
        dropped.extend(prune_entries(kubernetes, path, "credential-providers", CREDENTIAL_PROVIDER));
    }
    dropped
}

fn prune(table: &mut Table, path: &str, known: &[&str]) -> Vec<String> {
    let dropped =
        table.keys().filter(|key| !known.contains(&key.as_str())).map(|key| format!("{path}.{key}")).collect();
    table.retain(|key, _| known.contains(&key));
    dropped
}

/// For a table of tables whose names the user chooses.
fn prune_entries(parent: &mut Table, path: &str, name: &str, known: &[&str]) -> Vec<String> {
    let Some(Value::Table(entries)) = parent.get_mut(name) else { return Vec::new() };
    let mut dropped = Vec::new();
    for (key, entry) in entries.iter_mut() {
        if let Value::Table(entry) = entry {
            dropped.extend(prune(entry, &format!("{path}.{name}.{key}"), known));
        }
    }
    dropped
}
