//! Detects two ways in which a move can break a hard spread that the layout does not show. `trial` rejects such moves.

use joiner_api::keys;
use joiner_model::{PlannedNode, Pod, Spread};

use super::Search;

impl Search<'_> {
    /// The hard spreads of these candidates' pods.
    fn spreads_of<'a>(&'a self, set: &'a [usize]) -> impl Iterator<Item = (&'a Pod, &'a Spread)> {
        let pods = set.iter().flat_map(|index| &self.input.candidates[*index].pods);
        let pods = pods.map(|pod| self.input.snapshot.pods[*pod].as_ref());
        pods.flat_map(|pod| pod.spec.spreads.iter().filter(|spread| spread.required).map(move |spread| (pod, spread)))
    }

    /// The candidates of the moves that will run beside the one being tried.
    fn already_going(&self) -> Vec<usize> {
        let beside = self.moves.iter().filter(|_| self.allowances.is_some());
        beside.flat_map(|each| &each.removes).copied().collect()
    }

    /// A spread that honours taints does not count the pods that stay on a draining node, but the layout does.
    pub(super) fn miscounts_a_spread(&self, set: &[usize]) -> bool {
        let going = [&self.already_going(), set].concat();
        let hosts = || going.iter().map(|index| &self.input.snapshot.hosts[self.input.candidates[*index].host]);
        self.spreads_of(&going).filter(|(_, spread)| spread.honor_taints).any(|(pod, spread)| {
            let mut staying = hosts().flat_map(|host| &host.pods);
            staying.any(|other| other.spec.namespace == pod.spec.namespace && spread.selector.matches(&other.labels))
        })
    }

    /// A node in a new zone lowers a spread's minimum to zero, which the moves that were planned before did not expect.
    pub(super) fn adds_a_domain_for_others(&self, launches: &[PlannedNode]) -> bool {
        let snapshot = &self.input.snapshot;
        let going = self.already_going();
        self.spreads_of(&going).filter(|(_, spread)| spread.key != keys::HOSTNAME).any(|(_, spread)| {
            launches.iter().any(|node| {
                let catalog = &snapshot.pools[node.pool].catalog;
                let custom = node.labels.get(&spread.key).map(String::as_str);
                node.alternatives.iter().filter_map(|id| custom.or(catalog.label(*id, &spread.key))).any(|value| {
                    !snapshot.hosts.iter().any(|host| host.labels.get(&spread.key).is_some_and(|own| own == value))
                })
            })
        })
    }
}
