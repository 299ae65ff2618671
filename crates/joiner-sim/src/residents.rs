//! Indexes the bound pods for `scheduler`, which would otherwise look at every pod of the cluster for each that it binds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_api::Labels;
use joiner_model::{Pod, PodTerm, Selector};
use rustc_hash::FxHashMap;

/// The bound pods that share one copy of their labels, as a workload's replicas do.
struct Siblings {
    labels: Arc<Labels>,
    by_node: BTreeMap<Arc<str>, usize>,
    /// The selectors of the required anti-affinities that any of them has had.
    repelled: Vec<Selector>,
}

#[derive(Default)]
pub struct Residents {
    by_labels: FxHashMap<*const Labels, Siblings>,
    /// The lowest priority that any bound pod has had.
    lowest_priority: Option<i32>,
}

fn required_selectors(terms: &[PodTerm]) -> impl Iterator<Item = &Selector> {
    terms.iter().filter(|term| term.weight.is_none()).map(|term| &term.selector)
}

impl Residents {
    pub fn add(&mut self, pod: &Pod, node: &Arc<str>) {
        self.lowest_priority = Some(pod.spec.priority.min(self.lowest_priority.unwrap_or(i32::MAX)));
        let first = || Siblings { labels: pod.labels.clone(), by_node: BTreeMap::new(), repelled: Vec::new() };
        let siblings = self.by_labels.entry(Arc::as_ptr(&pod.labels)).or_insert_with(first);
        *siblings.by_node.entry(node.clone()).or_default() += 1;
        for selector in required_selectors(&pod.spec.anti_affinity) {
            if !siblings.repelled.contains(selector) {
                siblings.repelled.push(selector.clone());
            }
        }
    }

    pub fn remove(&mut self, pod: &Pod, node: &str) {
        let Some(siblings) = self.by_labels.get_mut(&Arc::as_ptr(&pod.labels)) else { return };
        match siblings.by_node.get_mut(node) {
            Some(count) if *count > 1 => *count -= 1,
            _ => _ = siblings.by_node.remove(node),
        }
        if siblings.by_node.is_empty() {
            self.by_labels.remove(&Arc::as_ptr(&pod.labels));
        }
    }

    pub fn may_have_lower_priority_than(&self, pod: &Pod) -> bool {
        self.lowest_priority.is_some_and(|lowest| lowest < pod.spec.priority)
    }

    /// How many of the pod's siblings each node has.
    pub fn siblings_of(&self, pod: &Pod) -> impl Iterator<Item = (&str, usize)> {
        let siblings = self.by_labels.get(&Arc::as_ptr(&pod.labels));
        siblings.into_iter().flat_map(|each| &each.by_node).map(|(node, count)| (&**node, *count))
    }

    /// The nodes with a pod that a required rule may relate to this one. Namespaces are ignored, so it finds too many.
    pub fn nodes_that_bear_on(&self, pod: &Pod) -> BTreeSet<&str> {
        let spec = &pod.spec;
        let spreads = spec.spreads.iter().filter(|spread| spread.required).map(|spread| &spread.selector);
        let own: Vec<&Selector> =
            spreads.chain(required_selectors(&spec.affinity)).chain(required_selectors(&spec.anti_affinity)).collect();
        let bears_on_pod = |siblings: &&Siblings| {
            own.iter().any(|selector| selector.matches(&siblings.labels))
                || siblings.repelled.iter().any(|selector| selector.matches(&pod.labels))
        };
        self.by_labels.values().filter(bears_on_pod).flat_map(|each| each.by_node.keys()).map(|node| &**node).collect()
    }
}
