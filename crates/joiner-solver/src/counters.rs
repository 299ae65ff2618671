//! Compiles every rule that relates pods to pods into a check on a count of pods by topology domain.
//!
//! `shapes` registers the counters while it groups pods. This module only defines them; `tally` holds their values and
//! evaluates the checks.

use std::collections::BTreeSet;
use std::hash::Hash;
use std::sync::Arc;

use joiner_api::{Labels, Operator, keys};
use joiner_model::{HostPort, NodeRule, Pod, PodTerm, SchedulingSpec, Selector, Snapshot, Spread, Toleration};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

pub type CounterId = usize;
/// A short list of counters.
pub type Counted = SmallVec<[CounterId; 2]>;

/// The index of `kubernetes.io/hostname` among the topology keys.
pub const HOST_KEY: usize = 0;

/// Numbers distinct values in the order of their first appearance.
pub struct Interner<T> {
    pub values: Vec<T>,
    ids: FxHashMap<T, usize>,
}

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self { values: Vec::new(), ids: FxHashMap::default() }
    }
}

impl<T: Clone + Eq + Hash> Interner<T> {
    pub fn id(&mut self, value: T) -> usize {
        *self.ids.entry(value).or_insert_with_key(|value| {
            self.values.push(value.clone());
            self.values.len() - 1
        })
    }

    pub fn find(&self, value: &T) -> Option<usize> {
        self.ids.get(value).copied()
    }
}

/// The nodes that take part in a spread, and the key that divides them.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct SpreadScope<'a> {
    pub key: usize,
    /// The topology keys that a node must have to take part.
    pub needs_keys: SmallVec<[usize; 2]>,
    /// The pod's node affinity, if the spread honours it.
    pub rule: Option<&'a NodeRule>,
    /// The pod's tolerations, if the spread honours taints.
    pub tolerations: Option<&'a [Toleration]>,
}

/// Which pods a counter counts.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Subject<'a> {
    Spread {
        scope: usize,
        namespace: &'a str,
        selector: &'a Selector,
    },
    /// Pods that all of these terms select.
    Selected(SmallVec<[&'a PodTerm; 1]>),
    /// Pods that have this required anti-affinity term.
    Repelling(&'a PodTerm),
    /// Pods with a port that clashes with this one.
    Port(&'a HostPort),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Counter<'a> {
    pub key: usize,
    pub subject: Subject<'a>,
}

/// A condition on counters that a pod must meet in the domain of its node.
#[derive(Clone, Debug)]
pub enum Check {
    /// The domain must hold no counted pod.
    Avoid(CounterId),
    /// Each domain must hold a counted pod, unless there is none anywhere and the pod counts itself.
    Affinity(Counted),
    /// The domain must not get too far ahead of the emptiest one.
    Spread(SpreadCheck),
}

/// A topology spread constraint, compiled.
#[derive(Clone, Debug)]
pub struct SpreadCheck {
    pub counter: CounterId,
    /// An index into the spread scopes.
    pub scope: usize,
    pub max_skew: i32,
    pub min_domains: usize,
}

/// How a pod appears to the counters.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Appearance {
    pub counted_by: Counted,
    /// Counters of the pods whose anti-affinity selects this one.
    pub avoided_by: Counted,
}

/// The pods of a namespace that have a label's key and value. `None` stands for any.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Audience<'a> {
    namespace: Option<&'a str>,
    label: Option<(&'a str, &'a str)>,
}

/// The namespaces in which a term may select pods, in the form of an [`Audience`].
fn namespaces_of(term: &PodTerm) -> BTreeSet<Option<&str>> {
    match term.namespace_selector.0 {
        Some(_) => [None].into(),
        None => term.namespaces.iter().map(|name| Some(name.as_str())).collect(),
    }
}

/// The counters of a problem while it is being compiled.
#[derive(Default)]
pub struct Counters<'a> {
    pub keys: Interner<&'a str>,
    pub scopes: Interner<SpreadScope<'a>>,
    pub all: Interner<Counter<'a>>,
    /// The counters by the pods that they may count, so that a pod is matched against few of them.
    index: FxHashMap<Audience<'a>, Vec<CounterId>>,
    ports: Vec<CounterId>,
}

impl<'a> Counters<'a> {
    pub fn new() -> Self {
        let mut counters = Self::default();
        counters.keys.id(keys::HOSTNAME);
        counters
    }

    fn counter(&mut self, key: &'a str, subject: Subject<'a>) -> CounterId {
        let known = self.all.values.len();
        let key = self.keys.id(key);
        let id = self.all.id(Counter { key, subject: subject.clone() });
        if id == known {
            match subject {
                Subject::Spread { namespace, selector, .. } => {
                    self.add_to_index(id, [Some(namespace)].into(), selector)
                }
                Subject::Selected(terms) => self.add_to_index(id, namespaces_of(terms[0]), &terms[0].selector),
                Subject::Repelling(term) => self.add_to_index(id, namespaces_of(term), &term.selector),
                Subject::Port(_) => self.ports.push(id),
            }
        }
        id
    }

    fn add_to_index(&mut self, id: CounterId, namespaces: BTreeSet<Option<&'a str>>, selector: &'a Selector) {
        let labels = match selector.0.iter().flatten().find(|test| test.operator == Operator::In) {
            Some(test) => test.values.iter().map(|value| Some((test.key.as_str(), value.as_str()))).collect(),
            None => vec![None],
        };
        for namespace in namespaces {
            for &label in &labels {
                self.index.entry(Audience { namespace, label }).or_default().push(id);
            }
        }
    }

    /// Notes a pod, pending or not, that keeps others away.
    pub fn add_anti_affinity(&mut self, spec: &'a SchedulingSpec) {
        for term in spec.anti_affinity.iter().filter(|term| term.weight.is_none()) {
            self.counter(&term.key, Subject::Repelling(term));
        }
    }

    pub fn avoid(&mut self, term: &'a PodTerm) -> Check {
        Check::Avoid(self.counter(&term.key, Subject::Selected([term].into())))
    }

    /// Compiles affinity terms into one check, because kube-scheduler wants one pod that meets all of them.
    pub fn affinity(&mut self, terms: SmallVec<[&'a PodTerm; 1]>) -> Check {
        Check::Affinity(terms.iter().map(|term| self.counter(&term.key, Subject::Selected(terms.clone()))).collect())
    }

    pub fn spread(&mut self, spec: &'a SchedulingSpec, spread: &'a Spread) -> Check {
        let together = spec.spreads.iter().filter(|other| other.required || *other == spread);
        let scope = SpreadScope {
            key: self.keys.id(&spread.key),
            needs_keys: together.map(|other| self.keys.id(&other.key)).collect(),
            rule: spread.honor_affinity.then_some(&spec.nodes),
            tolerations: spread.honor_taints.then_some(&spec.tolerations),
        };
        let scope = self.scopes.id(scope);
        let counter = self
            .counter(&spread.key, Subject::Spread { scope, namespace: &spec.namespace, selector: &spread.selector });
        let min_domains = spread.min_domains.max(1) as usize;
        Check::Spread(SpreadCheck { counter, scope, max_skew: spread.max_skew, min_domains })
    }

    pub fn required_checks(&mut self, spec: &'a SchedulingSpec) -> Vec<Check> {
        let mut checks: Vec<Check> =
            spec.ports.iter().map(|port| Check::Avoid(self.counter(keys::HOSTNAME, Subject::Port(port)))).collect();
        checks.extend(spec.anti_affinity.iter().filter(|term| term.weight.is_none()).map(|term| self.avoid(term)));
        let affinity_terms: SmallVec<_> = spec.affinity.iter().filter(|term| term.weight.is_none()).collect();
        if !affinity_terms.is_empty() {
            checks.push(self.affinity(affinity_terms));
        }
        checks.extend(spec.spreads.iter().filter(|spread| spread.required).map(|spread| self.spread(spec, spread)));
        checks
    }

    /// Finds the counters that concern a pod. Call it only after every counter has been added.
    pub fn appearance(&self, snapshot: &Snapshot, pod: &'a Pod) -> Appearance {
        let mut found = Appearance::default();
        if self.all.values.is_empty() {
            return found;
        }
        let spec: &SchedulingSpec = &pod.spec;
        let labels: &Arc<Labels> = &pod.labels;
        let selects =
            |term: &PodTerm| term.selects(&spec.namespace, snapshot.namespace_labels(&spec.namespace), labels);
        let own_labels = labels.iter().map(|(key, value)| Some((key.as_str(), value.as_str()))).chain([None]);
        let audiences = own_labels
            .flat_map(|label| [Some(spec.namespace.as_str()), None].map(|namespace| Audience { namespace, label }));
        let indexed = audiences.filter_map(|audience| self.index.get(&audience)).flatten();
        for &id in indexed.chain(self.ports.iter().filter(|_| !spec.ports.is_empty())) {
            let counts = match &self.all.values[id].subject {
                // kube-scheduler counts nothing for an empty selector, and never a pod that is terminating.
                Subject::Spread { namespace, selector, .. } => {
                    let narrows = selector.0.as_ref().is_some_and(|tests| !tests.is_empty());
                    narrows && pod.deleted.is_none() && *namespace == spec.namespace && selector.matches(labels)
                }
                Subject::Selected(terms) => terms.iter().all(|term| selects(term)),
                Subject::Port(port) => spec.ports.iter().any(|own| own.clashes_with(port)),
                Subject::Repelling(term) => {
                    if selects(term) {
                        found.avoided_by.push(id);
                    }
                    false
                }
            };
            if counts {
                found.counted_by.push(id);
            }
        }
        for term in spec.anti_affinity.iter().filter(|term| term.weight.is_none()) {
            if let Some(key) = self.keys.find(&term.key.as_str())
                && let Some(id) = self.all.find(&Counter { key, subject: Subject::Repelling(term) })
            {
                found.counted_by.push(id);
            }
        }
        found.counted_by.sort_unstable();
        found.counted_by.dedup();
        found
    }

    pub fn finish(self) -> CounterTable<'a> {
        let row = |counter: &Counter| CounterRow {
            key: counter.key,
            scope: if let Subject::Spread { scope, .. } = counter.subject { Some(scope) } else { None },
            is_port: matches!(counter.subject, Subject::Port(_)),
            is_repelling: matches!(counter.subject, Subject::Repelling(_)),
        };
        CounterTable {
            keys: self.keys.values,
            scope_keys: self.scopes.values.iter().map(|scope| scope.key).collect(),
            rows: self.all.values.iter().map(row).collect(),
        }
    }
}

pub struct CounterRow {
    pub key: usize,
    pub scope: Option<usize>,
    pub is_port: bool,
    /// Whether it counts the pods that have an anti-affinity, so that a check on it is not the checked pod's own rule.
    pub is_repelling: bool,
}

/// What the search still needs to know once every pod has been matched against the counters.
pub struct CounterTable<'a> {
    pub keys: Vec<&'a str>,
    pub scope_keys: Vec<usize>,
    pub rows: Vec<CounterRow>,
}

impl CounterTable<'_> {
    pub fn key_of(&self, counter: CounterId) -> usize {
        self.rows[counter].key
    }

    pub fn scope_of(&self, counter: CounterId) -> Option<usize> {
        self.rows[counter].scope
    }
}

impl Check {
    pub fn counters(&self) -> &[CounterId] {
        match self {
            Self::Avoid(counter) | Self::Spread(SpreadCheck { counter, .. }) => std::slice::from_ref(counter),
            Self::Affinity(counters) => counters,
        }
    }
}
