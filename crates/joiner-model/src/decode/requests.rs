//! Computes a pod's effective requests as kube-scheduler does.
//!
//! A `PodTemplate` keeps its [`PodResources`], so that a LimitRange's defaults can be applied later.

use joiner_api::Quantities;
use serde::Deserialize;

use crate::{LimitRange, Resources};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(super) struct Requirements {
    pub requests: Quantities,
    pub limits: Quantities,
}

impl Requirements {
    /// A limit without a request is the request.
    pub fn effective(self) -> Quantities {
        let mut all = self.limits;
        all.extend(self.requests);
        all
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    Main,
    Init,
    Sidecar,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct PodResources {
    /// Init containers are in their declared order.
    pub(super) containers: Vec<(Role, Quantities)>,
    pub(super) pod_level: Requirements,
    pub(super) overhead: Quantities,
}

impl PodResources {
    pub fn with_defaults<'a>(&self, ranges: impl Iterator<Item = &'a LimitRange>) -> std::borrow::Cow<'_, Self> {
        let mut filled = std::borrow::Cow::Borrowed(self);
        for (name, amount) in ranges.flat_map(|range| &range.default_requests) {
            for (_, requests) in &mut filled.to_mut().containers {
                requests.entry(name.clone()).or_insert(*amount);
            }
        }
        filled
    }

    pub fn total(&self) -> Resources {
        let mut total = Resources::default();
        let mut sidecars = Resources::default();
        let mut startup_peak = Resources::default();
        for (role, requests) in &self.containers {
            let mut requests = Resources::from(requests);
            match role {
                Role::Main => total += &requests,
                Role::Sidecar => sidecars += &requests,
                Role::Init => {
                    requests += &sidecars;
                    startup_peak.raise_to(&requests);
                }
            }
        }
        total += &sidecars;
        total.raise_to(&startup_peak);
        // A pod-level limit stands in for a request only where no container makes one.
        let limits = self.pod_level.limits.iter().filter(|(name, _)| total.get(name) == 0).collect::<Vec<_>>();
        for (name, amount) in limits.into_iter().chain(&self.pod_level.requests) {
            if name == "cpu" || name == "memory" || name.starts_with("hugepages-") {
                total.set(name, Resources::amount(name, *amount));
            }
        }
        total += &Resources::from(&self.overhead);
        total.pods = 1;
        total
    }
}
