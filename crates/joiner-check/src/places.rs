//! Decides for `moves` whether the displaced pods can all be bound, by trying every node for every pod in every order.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_model::{Host, Pod, Snapshot};

use crate::Filters;

/// The search is exponential. If it has found nothing after so many states, the answer is no.
const MAX_STATES: usize = 50_000;

struct Search<'a> {
    snapshot: &'a Snapshot,
    hosts: Vec<Host>,
    pods: &'a [Arc<Pod>],
    /// For each pod, its host so far.
    places: Vec<Option<usize>>,
    tried: BTreeSet<Vec<Option<usize>>>,
}

pub fn can_place(snapshot: &Snapshot, hosts: Vec<Host>, pods: &[Arc<Pod>]) -> bool {
    let mut pods = pods.to_vec();
    pods.sort_by_key(|pod| std::cmp::Reverse(pod.spec.requests.cpu));
    Search { snapshot, hosts, pods: &pods, places: vec![None; pods.len()], tried: BTreeSet::new() }.finishes()
}

impl Search<'_> {
    fn finishes(&mut self) -> bool {
        let unbound: Vec<usize> = (0..self.pods.len()).filter(|pod| self.places[*pod].is_none()).collect();
        if unbound.is_empty() {
            return true;
        }
        if self.tried.len() == MAX_STATES || !self.tried.insert(self.places.clone()) {
            return false;
        }
        // Only a spread or an affinity can come to be met by binding other pods first.
        let is_hopeless = |pod: &usize| {
            let spec = &self.pods[*pod].spec;
            spec.spreads.is_empty() && spec.affinity.is_empty() && self.feasible_hosts(*pod).is_empty()
        };
        if unbound.iter().any(is_hopeless) {
            return false;
        }
        for pod in unbound {
            for host in self.feasible_hosts(pod) {
                self.hosts[host].pods.push(self.pods[pod].clone());
                self.places[pod] = Some(host);
                if self.finishes() {
                    return true;
                }
                self.places[pod] = None;
                self.hosts[host].pods.pop();
            }
        }
        false
    }

    fn feasible_hosts(&self, pod: usize) -> Vec<usize> {
        let filters = Filters::new(self.snapshot, &self.pods[pod], self.hosts.iter());
        (0..self.hosts.len()).filter(|host| filters.objection(&self.hosts[*host]).is_none()).collect()
    }
}
