//! Pod templates, and the pods that they will give once admission has applied a [`LimitRange`].
//!
//! This is how the pods of DaemonSets and buffers are planned for before they exist.

use std::sync::Arc;

use crate::decode::PodResources;
use crate::{Pod, Resources, Toleration};

/// The pod template of a DaemonSet, a PodTemplate or a workload.
#[derive(Clone, Debug, PartialEq)]
pub struct PodTemplate {
    pub replicas: usize,
    pub generation: i64,
    pub(crate) template: Pod,
    /// The containers' requests before defaults, or `None` if the pod has been through admission.
    pub(crate) resources: Option<PodResources>,
    pub(crate) host_network: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LimitRange {
    /// What admission gives a container that names no request and no limit for a resource.
    pub(crate) default_requests: joiner_api::Quantities,
}

impl PodTemplate {
    pub fn of_admitted(template: Pod, replicas: usize) -> Self {
        Self { replicas, generation: 0, template, resources: None, host_network: false }
    }

    /// Its pod, once admission has given it the defaults of `ranges`.
    pub fn pod<'a>(&self, ranges: impl Iterator<Item = &'a LimitRange>) -> Pod {
        let mut pod = self.template.clone();
        if let Some(resources) = &self.resources {
            Arc::make_mut(&mut pod.spec).requests = resources.with_defaults(ranges).total();
        }
        pod
    }

    /// The pod that this DaemonSet will put on a new node. `observed` is what one of its real pods requests, which
    /// shows the work of any admission that `ranges` do not account for.
    pub(crate) fn daemon_pod<'a>(
        &self,
        ranges: impl Iterator<Item = &'a LimitRange>,
        observed: Option<&Resources>,
    ) -> Pod {
        let mut pod = self.pod(ranges);
        let spec = Arc::make_mut(&mut pod.spec);
        if let Some(observed) = observed {
            spec.requests.raise_to(observed);
        }
        // The DaemonSet controller adds these.
        let mut automatic = vec![("not-ready", "NoExecute"), ("unreachable", "NoExecute")];
        automatic.extend(
            ["disk-pressure", "memory-pressure", "pid-pressure", "unschedulable"].map(|name| (name, "NoSchedule")),
        );
        if self.host_network {
            automatic.push(("network-unavailable", "NoSchedule"));
        }
        spec.tolerations.extend(automatic.into_iter().map(|(name, effect)| Toleration {
            key: format!("node.kubernetes.io/{name}"),
            operator: "Exists".into(),
            value: String::new(),
            effect: effect.into(),
        }));
        pod
    }
}
