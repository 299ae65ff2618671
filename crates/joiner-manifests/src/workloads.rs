//! Works out which pods the workloads of [`Manifests`] amount to, given the pods that already exist.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use crate::Manifests;
use joiner_model::{Key, Owner, Phase, Pod, SchedulingSpec, VolumeClaim};

/// A workload's kind in lower case, and its key.
pub type Identity = (String, Key);
pub type PodGroups<'a> = BTreeMap<Identity, Vec<&'a Arc<Pod>>>;

/// A pod with no workload is its own. An Argo Rollout names its ReplicaSets as a Deployment does.
pub fn identity_of(pod: &Pod) -> Identity {
    let (kind, name) = pod.workload().unwrap_or(("pod", pod.key.name()));
    let hash = pod.labels.get("rollouts-pod-template-hash");
    let rollout = hash.and_then(|hash| name.strip_suffix(hash.as_str())?.strip_suffix('-'));
    let (kind, name) = rollout.map_or((kind, name), |name| ("rollout", name));
    (kind.into(), Key::new(pod.key.namespace(), name))
}

#[derive(Clone, Debug, Default)]
pub struct Workload {
    pub kind: String,
    pub replicas: usize,
    /// The pod template, which bears the workload's own name.
    pub template: Pod,
    /// A Deployment's `strategy` as it is written, or `Null`.
    pub strategy: serde_json::Value,
    /// A Deployment's `progressDeadlineSeconds` as it is written, or `Null`.
    pub progress_deadline: serde_json::Value,
    /// A StatefulSet's templates of claims, each with its name.
    pub(crate) claim_templates: Vec<(String, VolumeClaim)>,
    /// Whether it leaves its size to something else, such as an autoscaler.
    pub(crate) keeps_its_size: bool,
    /// Whether the pods that it has are as it wants them, whatever its template says.
    pub(crate) is_stored: bool,
    /// The least and the most replicas that an autoscaler gives it.
    pub range: Option<RangeInclusive<usize>>,
    pub schedule: Option<Schedule>,
    /// Whether an operator makes its pods, whose owners are then known only by their names.
    pub(crate) is_operated: bool,
    /// Whether its manifest names a namespace.
    pub has_namespace: bool,
}

/// When a CronJob runs.
#[derive(Clone, Debug)]
pub struct Schedule {
    pub cron: String,
    pub runs_for: Option<Duration>,
}

impl Workload {
    pub fn pod(&self, ordinal: usize) -> Pod {
        let mut pod = self.template.clone();
        let key = &self.template.key;
        if self.kind != "Pod" {
            pod.key = Key::new(key.namespace(), &format!("{}-{ordinal}", key.name()));
        }
        for volume in &self.template.ephemeral_volumes {
            pod.volumes.retain(|name| *name != self.template.claim_name(volume));
        }
        let claims = self.claims_of(&pod);
        pod.volumes.extend(claims.iter().map(|(key, _)| key.name().to_owned()));
        pod
    }

    pub fn with_replicas(&self, replicas: usize) -> Self {
        Self { replicas, ..self.clone() }
    }

    pub fn makes_claims(&self) -> bool {
        !self.claim_templates.is_empty() || !self.template.ephemeral_volumes.is_empty()
    }

    /// The claims that Kubernetes makes for one of the workload's pods.
    pub fn claims_of(&self, pod: &Pod) -> Vec<(Key, VolumeClaim)> {
        let lasting = self.claim_templates.iter().map(|(name, claim)| (format!("{name}-{}", pod.key.name()), claim));
        let ephemeral = pod.ephemeral_volumes.iter().map(|volume| (pod.claim_name(volume), &volume.template));
        lasting.chain(ephemeral).map(|(name, claim)| (Key::new(&pod.spec.namespace, &name), claim.clone())).collect()
    }

    /// A workload that is known only by one of its pods.
    pub(crate) fn of_pods(kind: &str, key: &Key, pod: &Pod, replicas: usize) -> Self {
        Self {
            kind: kind.into(),
            replicas,
            template: Pod { key: key.clone(), node: None, nominated: None, unready: false, ..pod.clone() },
            is_stored: true,
            has_namespace: true,
            ..Self::default()
        }
    }

    pub(crate) fn identity(&self) -> Identity {
        (self.kind.to_lowercase(), self.template.key.clone())
    }

    /// Takes its own pods out of the groups.
    pub(crate) fn take_pods<'a>(&self, groups: &mut PodGroups<'a>) -> Option<Vec<&'a Arc<Pod>>> {
        if !self.is_operated {
            return groups.remove(&self.identity());
        }
        let key = &self.template.key;
        let is_own =
            |pod: &mut &Arc<Pod>| pod.key.name().strip_prefix(key.name()).is_some_and(|rest| rest.starts_with('-'));
        let candidates =
            groups.iter_mut().filter(|((kind, owner), _)| kind != "deployment" && owner.namespace() == key.namespace());
        let own: Vec<&Arc<Pod>> =
            candidates.flat_map(|(_, pods)| pods.extract_if(.., is_own).collect::<Vec<_>>()).collect();
        Some(own).filter(|own| !own.is_empty())
    }

    fn size(&self, existing: usize) -> usize {
        match &self.range {
            Some(range) => existing.clamp(*range.start(), *range.end()),
            None if existing > 0 && (self.keeps_its_size || self.is_stored) => existing,
            None => self.replicas,
        }
    }

    /// Whether the pod is what the template would make, but for what admission and controllers add.
    fn made(&self, pod: &Pod) -> bool {
        let wanted: &SchedulingSpec = &self.template.spec;
        let actual: &SchedulingSpec = &pod.spec;
        let rules = |spec: &SchedulingSpec| {
            let terms = spec.affinity.iter().chain(&spec.anti_affinity).map(|term| (term.key.clone(), term.weight));
            let spreads = spec.spreads.iter().map(|each| (each.key.clone(), each.max_skew, each.required));
            (terms.collect::<Vec<_>>(), spreads.collect::<Vec<_>>())
        };
        self.is_stored
            || (&wanted.requests, &wanted.nodes, &wanted.ports) == (&actual.requests, &actual.nodes, &actual.ports)
                && wanted.tolerations.iter().all(|each| actual.tolerations.contains(each))
                && self.template.labels.iter().all(|(key, value)| pod.labels.get(key) == Some(value))
                && rules(wanted) == rules(actual)
    }
}

impl Manifests {
    /// Active pods by their workload.
    pub fn pods_by_workload(&self) -> PodGroups<'_> {
        let mut groups = PodGroups::new();
        for pod in self.pods.iter().filter(|pod| pod.is_active()) {
            groups.entry(identity_of(pod)).or_default().push(pod);
        }
        groups
    }

    /// The pods once each workload's controller has acted: it keeps those that match its template, up to its size, and
    /// makes pending ones for the rest.
    pub fn reconciled_pods(&self) -> Vec<Arc<Pod>> {
        if self.workloads.is_empty() {
            return self.pods.clone();
        }
        let mut groups = self.pods_by_workload();
        let mut names: BTreeSet<Key> = self.pods.iter().map(|pod| pod.key.clone()).collect();
        let mut all: Vec<Arc<Pod>> = Vec::new();
        for workload in &self.workloads {
            let mut own = workload.take_pods(&mut groups).unwrap_or_default();
            let size = workload.size(own.len());
            for pod in &own {
                names.remove(&pod.key);
            }
            own.retain(|pod| workload.made(pod));
            // Pending pods go first, and then the highest ordinals.
            own.sort_by_key(|pod| {
                (pod.node.is_none() && pod.owner != Owner::StatefulSet, pod.key.name().len(), &pod.key)
            });
            own.truncate(size);
            names.extend(own.iter().map(|pod| pod.key.clone()));
            let kept: BTreeSet<&Key> = own.iter().map(|pod| &pod.key).collect();
            let fresh = (0..).map(|ordinal| workload.pod(ordinal)).filter(|pod| !kept.contains(&pod.key));
            for mut pod in fresh.take(size - own.len()) {
                while !names.insert(pod.key.clone()) {
                    pod.key = format!("{}-{}", pod.key, workload.kind.to_lowercase()).as_str().into();
                }
                all.push(Arc::new(Pod { phase: Phase::Unschedulable, ..pod }));
            }
            all.extend(own.into_iter().cloned());
        }
        let terminating = self.pods.iter().filter(|pod| !pod.is_active());
        terminating.chain(groups.into_values().flatten()).cloned().chain(all).collect()
    }

    /// Removes the nodes, and turns the pods that were on managed nodes or on none into workloads.
    pub fn without_nodes(mut self) -> Self {
        let foreign = self.nodes.iter().filter(|node| node.metadata.label(joiner_api::keys::POOL).is_none());
        let foreign: BTreeSet<&str> = foreign.map(|node| node.metadata.name.as_str()).collect();
        let mut groups = self.pods_by_workload();
        let mut workloads = self.workloads.clone();
        for pods in groups.values_mut() {
            pods.retain(|pod| !pod.belongs_to_node() && pod.node.as_deref().is_none_or(|node| !foreign.contains(node)));
        }
        for workload in &mut workloads {
            workload.replicas = workload.take_pods(&mut groups).map_or(workload.replicas, |pods| match pods.len() {
                0 if workload.is_stored => 0,
                count => workload.size(count),
            });
            workload.range = None;
        }
        for ((kind, key), pods) in groups {
            match pods.iter().max_by_key(|pod| pod.created) {
                Some(newest) if kind != "pod" && pods.iter().all(|pod| pod.volumes == newest.volumes) => {
                    workloads.push(Workload::of_pods("Deployment", &key, newest, pods.len()));
                }
                _ => workloads.extend(pods.iter().map(|pod| Workload::of_pods("Pod", &pod.key, pod, 1))),
            }
        }
        self.workloads = workloads;
        self.pods = Vec::new();
        self.nodes = Vec::new();
        self.claims = Vec::new();
        self
    }
}
