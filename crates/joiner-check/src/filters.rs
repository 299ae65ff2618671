//! Says whether one pod may be bound to one node, by kube-scheduler's filters as its documentation describes them.
//!
//! The judges of plans and of moves build [`Filters`] afresh for every pod that they bind.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_model::{Host, Pod, PodTerm, Snapshot, Spread};

use crate::volumes::VolumeFilter;

/// A topology key and its value.
type Domain<'a> = (&'a str, &'a str);

/// What the rest of the cluster means for one pod.
pub struct Filters<'a> {
    snapshot: &'a Snapshot,
    pod: &'a Pod,
    anti_affinity_domains: BTreeSet<Domain<'a>>,
    affinity_domains: BTreeSet<Domain<'a>>,
    /// Matching pods by domain, for each required spread.
    spreads: Vec<(&'a Spread, BTreeMap<&'a str, i32>)>,
    volumes: VolumeFilter<'a>,
}

fn required(terms: &[PodTerm]) -> impl Iterator<Item = &PodTerm> {
    terms.iter().filter(|term| term.weight.is_none())
}

fn domain<'a>(host: &'a Host, key: &'a str) -> Option<Domain<'a>> {
    Some((key, host.labels.get(key)?))
}

impl<'a> Filters<'a> {
    /// Of the snapshot, only storage and namespaces are read.
    pub fn new(snapshot: &'a Snapshot, pod: &'a Pod, hosts: impl Iterator<Item = &'a Host>) -> Self {
        Self::counting(snapshot, pod, hosts.map(|host| (host, &host.pods[..])))
    }

    /// Works like [`Self::new`], for a caller that leaves out the pods which no rule between pods is about.
    pub fn counting(
        snapshot: &'a Snapshot,
        pod: &'a Pod,
        hosts: impl Iterator<Item = (&'a Host, &'a [Arc<Pod>])>,
    ) -> Self {
        let spreads =
            pod.spec.spreads.iter().filter(|spread| spread.required).map(|spread| (spread, BTreeMap::new())).collect();
        let mut filters = Self {
            snapshot,
            pod,
            anti_affinity_domains: BTreeSet::new(),
            affinity_domains: BTreeSet::new(),
            spreads,
            volumes: VolumeFilter::new(snapshot, pod),
        };
        for (host, pods) in hosts {
            filters.volumes.count(host);
            filters.count_affinities(host, pods);
            filters.count_spreads(host, pods);
        }
        filters
    }

    fn selects(&self, term: &PodTerm, pod: &Pod) -> bool {
        term.selects(&pod.spec.namespace, self.snapshot.namespace_labels(&pod.spec.namespace), &pod.labels)
    }

    fn count_affinities(&mut self, host: &'a Host, pods: &'a [Arc<Pod>]) {
        let pod = self.pod;
        for other in pods {
            for (owner, target) in [(pod, &**other), (other, pod)] {
                for term in required(&owner.spec.anti_affinity) {
                    if self.selects(term, target) {
                        self.anti_affinity_domains.extend(domain(host, &term.key));
                    }
                }
            }
            if !pod.spec.affinity.is_empty() && required(&pod.spec.affinity).all(|term| self.selects(term, other)) {
                self.affinity_domains.extend(required(&pod.spec.affinity).filter_map(|term| domain(host, &term.key)));
            }
        }
    }

    fn count_spreads(&mut self, host: &'a Host, pods: &[Arc<Pod>]) {
        let spec = &self.pod.spec;
        let has_every_key = self.spreads.iter().all(|(spread, _)| host.labels.contains_key(&spread.key));
        for (spread, counts) in self.spreads.iter_mut().filter(|_| has_every_key) {
            if spread.honor_affinity && !spec.nodes.matches(&host.name, &host.labels)
                || spread.honor_taints && spec.repelled_by(&host.taints).is_some()
            {
                continue;
            }
            let selects_all = spread.selector.0.as_ref().is_some_and(Vec::is_empty);
            let peers = pods
                .iter()
                .filter(|other| !selects_all && other.deleted.is_none() && other.spec.namespace == spec.namespace);
            *counts.entry(&host.labels[&spread.key]).or_default() +=
                peers.filter(|other| spread.selector.matches(&other.labels)).count() as i32;
        }
    }

    /// The name of a filter that keeps the pod off this node.
    pub fn objection(&self, host: &Host) -> Option<&'static str> {
        let spec = &self.pod.spec;
        let is_free = |(name, amount): (&str, i64)| {
            host.pods.iter().map(|pod| pod.spec.requests.get(name)).sum::<i64>() + amount <= host.allocatable.get(name)
        };
        let clashes = |port| host.pods.iter().flat_map(|other| &other.spec.ports).any(|taken| taken.clashes_with(port));
        let is_in_domain = |(key, value): &Domain| host.labels.get(*key).is_some_and(|own| own == value);
        let filters: [(&'static str, &dyn Fn() -> bool); 9] = [
            ("NodeUnschedulable", &|| !host.closed),
            ("TaintToleration", &|| spec.repelled_by(&host.taints).is_none()),
            ("NodeAffinity", &|| spec.nodes.matches(&host.name, &host.labels)),
            // The kubelet applies this one, once the pod is bound.
            ("PodOS", &|| spec.os_requirement().is_none_or(|test| test.matches(&host.labels))),
            ("NodeResourcesFit", &|| spec.requests.iter().all(is_free)),
            ("NodePorts", &|| !spec.ports.iter().any(clashes)),
            ("Volumes", &|| self.volumes.suits(host)),
            ("PodTopologySpread", &|| {
                self.spreads.iter().all(|(spread, counts)| self.meets_spread(host, spread, counts))
            }),
            ("InterPodAffinity", &|| !self.anti_affinity_domains.iter().any(is_in_domain) && self.meets_affinity(host)),
        ];
        filters.into_iter().find(|(_, passes)| !passes()).map(|(name, _)| name)
    }

    fn meets_spread(&self, host: &Host, spread: &Spread, counts: &BTreeMap<&str, i32>) -> bool {
        let Some(value) = host.labels.get(&spread.key) else { return false };
        let lowest =
            if (counts.len() as i32) < spread.min_domains { 0 } else { counts.values().copied().min().unwrap_or(0) };
        let own = i32::from(spread.selector.matches(&self.pod.labels));
        counts.get(value.as_str()).copied().unwrap_or(0) + own - lowest <= spread.max_skew
    }

    fn meets_affinity(&self, host: &Host) -> bool {
        let terms = || required(&self.pod.spec.affinity);
        let is_first = self.affinity_domains.is_empty() && terms().all(|term| self.selects(term, self.pod));
        terms().all(|term| {
            domain(host, &term.key).is_some_and(|domain| is_first || self.affinity_domains.contains(&domain))
        })
    }
}
