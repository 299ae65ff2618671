use std::sync::Arc;

use crate::decode::PodResources;
use crate::{Pod, Resources, Spec, Toleration};

#[derive(Clone, Debug, PartialEq)]
pub struct DaemonSet {
    pub(crate) template: Pod,
    pub(crate) resources: PodResources,
    pub(crate) host_network: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LimitRange {
    /// What admission gives a container that names no request and no limit for a resource.
    pub(crate) default_requests: joiner_api::Quantities,
}

impl DaemonSet {
    /// The pod that this DaemonSet will put on a new node. `observed` is what one of its real pods requests, which
    /// shows the work of any admission that `ranges` do not account for.
    pub fn expected_pod<'a>(&self, ranges: impl Iterator<Item = &'a LimitRange>, observed: Option<&Resources>) -> Pod {
        let mut spec = Spec::clone(&self.template.spec);
        spec.requests = self.resources.with_defaults(ranges).total();
        if let Some(observed) = observed {
            spec.requests.raise_to(observed);
        }
        // The DaemonSet controller adds these.
        let mut automatic = vec![("not-ready", "NoExecute"), ("unreachable", "NoExecute")];
        automatic.extend(
            ["disk-pressure", "memory-pressure", "pid-pressure", "unschedulable"].map(|name| (name, "NoSchedule")),
        );
        automatic.extend(self.host_network.then_some(("network-unavailable", "NoSchedule")));
        spec.tolerations.extend(automatic.into_iter().map(|(name, effect)| Toleration {
            key: format!("node.kubernetes.io/{name}"),
            operator: "Exists".into(),
            value: String::new(),
            effect: effect.into(),
        }));
        Pod { spec: Arc::new(spec), ..self.template.clone() }
    }
}
