//! Finds what a change breaks, though nothing need happen at once: pods run on until their nodes go, and only then find that
//! they can get no other.

use std::collections::{BTreeMap, BTreeSet};

use joiner_api::keys;
use joiner_engine::Preview;
use joiner_manifests::identity_of;
use joiner_model::{Key, Placement, Resources};
use serde::Serialize;

use super::settle::Settled;
use crate::input::Inputs;
use crate::output::{amount, counted, rounded, some_of};
use crate::scene::{Scene, fill_buffers};

#[derive(Serialize)]
pub struct Breakage {
    pub code: &'static str,
    pub message: String,
    /// The names of the workloads or the nodes that it hits.
    pub objects: Vec<String>,
}

/// What the pods of the pools would get if all nodes were gone.
pub struct FreshLayout {
    pub usd_per_hour: f64,
    /// What the CronJobs' nodes cost for the share of a month that they run.
    pub cron_usd_per_month: f64,
    /// For each workload with pods that get no node: how many, and why.
    refused: BTreeMap<(String, Key), (usize, String)>,
}

impl FreshLayout {
    pub fn of(scene: &Scene, inputs: &Inputs) -> anyhow::Result<Self> {
        let manifests = inputs.manifests.awakened().unwrap_or_else(|| inputs.manifests.clone());
        let inputs = inputs.with(manifests.without_nodes());
        let mut preview = scene.preview(&inputs)?;
        fill_buffers(&mut preview, &inputs.manifests);
        let (statics, _) = preview.resize_static_pools();
        let snapshot = preview.snapshot();
        let plan = joiner_solver::solve(&snapshot, preview.options());
        let mut refused: BTreeMap<(String, Key), (usize, String)> = BTreeMap::new();
        for (pod, placement) in snapshot.pods.iter().zip(&plan.placements).filter(|(pod, _)| !pod.is_buffer_unit()) {
            if let Placement::Refused(index) = placement {
                refused.entry(identity_of(pod)).or_insert_with(|| (0, plan.refusals[*index].to_string())).0 += 1;
            }
        }
        let fixed: f64 = statics.iter().flat_map(|each| &each.nodes).map(|node| node.price).sum();
        let month = super::month::of(&inputs, &snapshot, preview.options(), plan.price(), fixed);
        let cron_usd_per_month =
            rounded(month.iter().flat_map(|month| &month.cron_jobs).map(|job| job.usd_per_month).sum());
        Ok(Self { usd_per_hour: rounded(fixed + plan.price()), cron_usd_per_month, refused })
    }

    pub fn unplaced_pods(&self) -> usize {
        self.refused.values().map(|(count, _)| count).sum()
    }
}

/// A cluster on one side of a change.
pub struct Side<'a> {
    pub preview: &'a Preview,
    pub fresh: &'a FreshLayout,
}

fn deleted_pools(before: &Preview, after: &Preview) -> Vec<Breakage> {
    let mut found = Vec::new();
    for name in before.cluster().pools().keys().filter(|name| !after.cluster().pools().contains_key(*name)) {
        let claims = before.cluster().claims_in(name.name());
        let nodes: Vec<String> =
            claims.map(|claim| claim.status.node_name.clone()).filter(|node| !node.is_empty()).collect();
        let pods = nodes.iter().flat_map(|node| before.cluster().pods_on(node)).filter(|pod| pod.is_reschedulable());
        if !nodes.is_empty() {
            let (count, pods) = (counted(nodes.len(), "node"), counted(pods.count(), "pod"));
            let message = format!(
                "NodePool {name} is deleted, and with it {count} that run {pods}. They are drained at once, whatever the budgets say."
            );
            found.push(Breakage { code: "PoolDeleted", message, objects: nodes });
        }
    }
    found
}

fn limits_below_use(before: &Preview, after: &Preview) -> Vec<Breakage> {
    let mut found = Vec::new();
    let mut add =
        |message: String, name: String| found.push(Breakage { code: "LimitBelowUse", message, objects: vec![name] });
    for (name, pool) in after.cluster().pools() {
        let old_limits = before.cluster().pools().get(name).map(|old| &old.spec.limits);
        let usage = after.usage(pool);
        for (resource, quantity) in &pool.spec.limits {
            let (limit, used) = (Resources::amount(resource, *quantity), usage.get(resource));
            let is_lowered = old_limits.and_then(|old| old.get(resource)).is_none_or(|old| old > quantity);
            if is_lowered && limit < used {
                let (limit, used) = (amount(resource, limit), amount(resource, used));
                add(
                    format!(
                        "NodePool {name} gets a limit of {limit} on {resource}, and uses {used}. It could launch and replace no node."
                    ),
                    name.to_string(),
                );
            }
        }
    }
    let old_caps = before.caps();
    for cap in after.caps().into_iter().filter(|cap| cap.max < cap.used) {
        if old_caps.iter().all(|old| old.name != cap.name || old.max > cap.max) {
            add(format!("The cap on {} becomes {}, and {} is in use.", cap.name, cap.max, cap.used), cap.name.into());
        }
    }
    found
}

/// A workload that ends up wholly on the nodes of no pool, such as a managed node group's, needs no new node.
fn stranded_workloads(before: &Side, after: &Side, settled: Option<&Settled>) -> Vec<Breakage> {
    let is_foreign = |node: &str| {
        after.preview.cluster().nodes().get(node).is_some_and(|node| node.metadata.label(keys::POOL).is_none())
    };
    let pods = settled.iter().flat_map(|settled| &settled.pods);
    let (elsewhere, in_pools): (Vec<_>, Vec<_>) = pods.partition(|pod| pod.node.as_deref().is_some_and(is_foreign));
    let mut needs_no_pool: BTreeSet<_> = elsewhere.into_iter().map(|pod| identity_of(pod)).collect();
    for pod in in_pools {
        needs_no_pool.remove(&identity_of(pod));
    }
    let mut by_reason: BTreeMap<&str, (usize, Vec<String>)> = BTreeMap::new();
    for (identity, (count, reason)) in &after.fresh.refused {
        let is_worse = before.fresh.refused.get(identity).is_none_or(|(old, _)| old < count);
        if is_worse && !needs_no_pool.contains(identity) {
            let (pods, names) = by_reason.entry(reason).or_default();
            *pods += count;
            names.push(identity.1.to_string());
        }
    }
    let describe = |(reason, (pods, names)): (&str, (usize, Vec<String>))| {
        let (pods, count) = (counted(pods, "pod"), counted(names.len(), "workload"));
        let message = format!("{pods} of {count} could get no new node ({}): {reason}.", some_of(&names));
        Breakage { code: "NoNode", message, objects: names }
    };
    by_reason.into_iter().map(describe).collect()
}

pub fn find(before: &Side, after: &Side, settled: Option<&Settled>) -> Vec<Breakage> {
    let mut found = deleted_pools(before.preview, after.preview);
    found.extend(limits_below_use(before.preview, after.preview));
    found.extend(stranded_workloads(before, after, settled));
    found
}
