//! Reads HorizontalPodAutoscalers and KEDA's ScaledObjects, and gives their targets a range of replicas.

use std::ops::RangeInclusive;

use joiner_api::admission::Problem;
use joiner_model::Key;
use serde_json::Value;

use crate::workload_reader::MAX_REPLICAS;
use crate::workloads::Identity;
use crate::{Manifests, Workload};

pub const KINDS: [&str; 2] = ["HorizontalPodAutoscaler", "ScaledObject"];
/// KEDA's default for `maxReplicaCount`.
const KEDA_MOST: u64 = 100;

#[derive(Clone)]
pub struct Autoscaler {
    /// Its own kind and key.
    pub title: String,
    target: Identity,
    range: RangeInclusive<usize>,
}

impl Autoscaler {
    pub fn read(kind: &str, key: &Key, spec: &Value) -> Result<Self, Problem> {
        let count = |field: &str, default: Option<u64>| {
            let written = spec.get(field).map_or(default, Value::as_u64);
            written
                .map(|count| count as usize)
                .ok_or(Problem::new(format!("spec.{field}"), "write a whole number, without quotes"))
        };
        let (least, most_field, default_most) = match kind {
            "ScaledObject" if spec.get("idleReplicaCount").is_some() => {
                (count("idleReplicaCount", None)?, "maxReplicaCount", Some(KEDA_MOST))
            }
            "ScaledObject" => (count("minReplicaCount", Some(0))?, "maxReplicaCount", Some(KEDA_MOST)),
            _ => (count("minReplicas", Some(1))?, "maxReplicas", None),
        };
        let most = count(most_field, default_most)?;
        if most < least {
            return Err(Problem::new(
                format!("spec.{most_field}"),
                format!("{most} is below the least, {least}; raise it"),
            ));
        }
        if least as u64 > MAX_REPLICAS {
            return Err(Problem::new(
                "spec",
                format!("its least number of replicas is over {MAX_REPLICAS}; plan fewer"),
            ));
        }
        let target = &spec["scaleTargetRef"];
        let name = target["name"]
            .as_str()
            .ok_or(Problem::new("spec.scaleTargetRef.name", "name the workload that it scales"))?;
        let target_kind = target["kind"].as_str().unwrap_or("Deployment").to_lowercase();
        Ok(Self {
            title: format!("{kind} {key}"),
            target: (target_kind, Key::new(key.namespace(), name)),
            range: least..=most,
        })
    }
}

impl Manifests {
    /// A target that is known only by its pods becomes a workload.
    pub(crate) fn apply_autoscalers(&mut self, autoscalers: &[Autoscaler]) {
        if autoscalers.is_empty() {
            return;
        }
        let mut workloads = std::mem::take(&mut self.workloads);
        let mut places: std::collections::BTreeMap<Identity, usize> =
            workloads.iter().map(Workload::identity).zip(0..).collect();
        let groups = self.pods_by_workload();
        let mut notes = Vec::new();
        for Autoscaler { title, target, range } in autoscalers {
            let (kind, key) = target;
            let pods = groups.get(target).map_or(&[][..], Vec::as_slice);
            if let Some(pod) = pods.first().filter(|_| !places.contains_key(target)) {
                places.insert(target.clone(), workloads.len());
                workloads.push(Workload::of_pods(kind, key, pod, pods.len()));
            }
            match places.get(target).map(|place| &mut workloads[*place]) {
                Some(workload) => {
                    workload.replicas = pods.len().clamp(*range.start(), *range.end());
                    workload.range = Some(range.clone());
                }
                None => notes.push(format!("{title} scales the {kind} {key}, which is not among the manifests.")),
            }
        }
        self.workloads = workloads;
        self.assumptions.extend(notes);
    }

    /// The same, with every autoscaled workload at its most replicas. It is `None` if that is too many pods to plan.
    pub fn at_most(&self) -> Option<Self> {
        self.autoscaled(|_, range| *range.end())
    }

    /// The same, with a pod for each autoscaled workload that has none now and may get one.
    pub fn awakened(&self) -> Option<Self> {
        self.autoscaled(|replicas, range| replicas.max(1).min(*range.end()))
    }

    /// `size` takes a workload's replicas and its range.
    fn autoscaled(&self, size: fn(usize, &RangeInclusive<usize>) -> usize) -> Option<Self> {
        let replicas = |each: &Workload| each.range.as_ref().map_or(each.replicas, |range| size(each.replicas, range));
        if self.workloads.iter().map(replicas).fold(0, usize::saturating_add) as u64 > MAX_REPLICAS {
            return None;
        }
        let mut resized = self.clone();
        for workload in resized.workloads.iter_mut().filter(|workload| workload.range.is_some()) {
            workload.replicas = replicas(workload);
            workload.range = Some(workload.replicas..=workload.replicas);
        }
        resized.run_controllers(Vec::new());
        Some(resized)
    }
}
