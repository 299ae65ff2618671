//! Learns the pods that come with a pool's nodes, where the DaemonSets' templates do not foretell them: a DaemonSet
//! that selects a label which nodes get only after joining, static pods, and requests that admission has raised.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{NodeClaim, Operator, Quantities, Requirement, Time, keys};
use joiner_model::{Key, Node, NodeRule, Owner, Pod, Resources, SchedulingSpec, Toleration};
use serde::{Deserialize, Serialize};

use crate::time::minutes;

/// A correction lasts this long after the last node that showed it has gone.
const LIFETIME: Duration = minutes(6 * 60);

/// The time of the last sighting is stored no more often than this, since each change costs a write.
const REFRESH_PERIOD: Duration = minutes(30);

/// A node of this age has had the time to get its labels and its static pods.
const SETTLING_TIME: Duration = minutes(5);

/// Once this many instance types have the pods, it is their launch time that sets the other nodes apart, not their type.
const TYPES_THAT_SHOW_A_CHANGE: usize = 3;

/// The evidence for pods that the pool's nodes were not expected to have.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Unforeseen {
    /// The first two nodes that had them.
    nodes: BTreeSet<String>,
    /// The instance types that had them, and those of the settled nodes that do not.
    seen_on: BTreeSet<String>,
    absent_from: BTreeSet<String>,
    last_seen: Time,
    /// For static pods, what they request together.
    #[serde(skip_serializing_if = "Quantities::is_empty")]
    requests: Quantities,
    /// The two newest nodes that had them, the older first. They are not stored, or each launch would cost a write.
    #[serde(skip)]
    newest: Vec<Sighting>,
    /// When the oldest node that had them was launched.
    #[serde(skip)]
    first_launch: Option<Time>,
}

struct Sighting {
    launched: Time,
    node: String,
    requests: Resources,
}

/// A node that is evidence for or against such pods.
pub struct Witness<'a> {
    claim: &'a NodeClaim,
    node: &'a Node,
    /// Whether the node would have the pods by now, if it were to get them.
    is_settled: bool,
    /// What the node's static pods request in each namespace.
    static_pods: BTreeMap<String, Resources>,
}

impl<'a> Witness<'a> {
    pub fn new<'p>(claim: &'a NodeClaim, node: &'a Node, pods: impl Iterator<Item = &'p Arc<Pod>>, now: Time) -> Self {
        let is_settled = claim.is_initialized()
            && now >= node.metadata.created() + SETTLING_TIME
            && !claim.metadata.is_deleting()
            && !claim.status.conditions.is_true("Drifted");
        let mut static_pods: BTreeMap<String, Resources> = BTreeMap::new();
        for pod in pods.filter(|pod| pod.owner == Owner::Node) {
            *static_pods.entry(pod.spec.namespace.clone()).or_default() += &pod.spec.requests;
        }
        Self { claim, node, is_settled, static_pods }
    }

    fn instance_type(&self) -> String {
        self.claim.metadata.label(keys::INSTANCE_TYPE).unwrap_or_default().into()
    }
}

/// A DaemonSet whose pods request more than its template does.
pub struct GrownDaemon {
    pub declared: Arc<Pod>,
    pub admitted: Arc<Pod>,
}

impl Unforeseen {
    /// `with` has each node that has the pods, and what they request there.
    fn record(&mut self, now: Time, with: &[(&Witness, Resources)], without: &[&Witness]) {
        for (witness, requests) in with {
            let node = &witness.node.metadata.name;
            if self.nodes.len() < 2 {
                self.nodes.insert(node.clone());
            }
            self.seen_on.insert(witness.instance_type());
            let launched = witness.claim.metadata.created();
            self.first_launch = Some(self.first_launch.map_or(launched, |first| first.min(launched)));
            self.newest.retain(|known| known.node != *node);
            self.newest.push(Sighting { launched, node: node.clone(), requests: requests.clone() });
            self.newest.sort_by(|a, b| (a.launched, &a.node).cmp(&(b.launched, &b.node)));
            self.newest.drain(..self.newest.len().saturating_sub(2));
        }
        // A node may be from before whatever brings the pods, so it cannot outweigh two later ones.
        let confirmed = if let [older, _] = &self.newest[..] { older.launched } else { Time::default() };
        let changed = self.first_launch.filter(|_| self.seen_on.len() >= TYPES_THAT_SHOW_A_CHANGE).unwrap_or_default();
        let is_outweighed = |each: &Witness| {
            let launched = each.claim.metadata.created();
            launched < changed || launched < confirmed && self.seen_on.contains(&each.instance_type())
        };
        let absent = without.iter().filter(|each| each.is_settled && !is_outweighed(each));
        self.absent_from = absent.map(|each| each.instance_type()).collect();
        let smallest = self.newest.iter().map(|each| &each.requests).min_by_key(|own| (own.cpu, own.memory));
        if let Some(smallest) = smallest {
            self.requests = smallest.quantities();
        }
        if !with.is_empty() && now >= self.last_seen + REFRESH_PERIOD {
            self.last_seen = now;
        }
    }

    /// The nodes that are expected to have the pods: the whole pool, unless some of its nodes show otherwise.
    fn scope(&self, pool: &str) -> Option<Vec<Requirement>> {
        let mut tests = vec![Requirement::equals(keys::POOL, pool)];
        if !self.absent_from.is_empty() {
            tests.push(Requirement::new(keys::INSTANCE_TYPE, Operator::In, self.seen_on.difference(&self.absent_from)));
        }
        self.is_believed().then_some(tests)
    }

    fn is_believed(&self) -> bool {
        self.nodes.len() >= 2 && !self.seen_on.is_subset(&self.absent_from)
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DaemonCorrections {
    /// Each DaemonSet here has what its template requests, and what admission made of that.
    daemons: BTreeMap<String, (Quantities, Quantities)>,
    /// When a pod last showed the raised requests.
    #[serde(skip_serializing_if = "Option::is_none")]
    daemons_seen: Option<Time>,
    /// The evidence for the DaemonSets that select a label which nodes get late, by the DaemonSet's key.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    late_daemons: BTreeMap<String, Unforeseen>,
    /// The evidence for static pods, by their namespace.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    static_pods: BTreeMap<String, Unforeseen>,
}

impl DaemonCorrections {
    pub fn is_empty(&self) -> bool {
        self.daemons.is_empty() && self.late_daemons.is_empty() && self.static_pods.is_empty()
    }

    pub fn describe(&self) -> Vec<String> {
        let mut phrases = Vec::new();
        for (name, (_, admitted)) in &self.daemons {
            phrases.push(format!("the pods of DaemonSet {name} request {}", Resources::from(admitted)));
        }
        for (name, _) in self.late_daemons.iter().filter(|(_, evidence)| evidence.is_believed()) {
            phrases.push(format!("DaemonSet {name} selects a label that nodes get after joining"));
        }
        for (namespace, evidence) in self.static_pods.iter().filter(|(_, evidence)| evidence.is_believed()) {
            phrases.push(format!("static pods in {namespace} request {}", Resources::from(&evidence.requests)));
        }
        phrases
    }

    /// Raises each DaemonSet's requests to what admission has made of them, unless its template has changed since.
    pub fn correct_requests(&self, daemons: &mut [Arc<Pod>]) {
        for (name, (declared, admitted)) in &self.daemons {
            let is_unchanged =
                |daemon: &&mut Arc<Pod>| daemon.key == name.as_str().into() && daemon.spec.requests == declared.into();
            if let Some(daemon) = daemons.iter_mut().find(is_unchanged) {
                Arc::make_mut(&mut Arc::make_mut(daemon).spec).requests = admitted.into();
            }
        }
    }

    /// Lets late DaemonSets select the pool's nodes, and adds its static pods.
    pub fn add_unforeseen(&self, pool: &str, daemons: &mut Vec<Arc<Pod>>) {
        for (name, evidence) in &self.late_daemons {
            let daemon = daemons.iter_mut().find(|daemon| daemon.key == name.as_str().into());
            if let (Some(daemon), Some(scope)) = (daemon, evidence.scope(pool)) {
                Arc::make_mut(&mut Arc::make_mut(daemon).spec).nodes.terms.push(scope);
            }
        }
        for (namespace, evidence) in &self.static_pods {
            if let Some(scope) = evidence.scope(pool) {
                daemons.push(static_pod(namespace, pool, &evidence.requests, scope));
            }
        }
    }

    pub fn note_grown(&mut self, GrownDaemon { declared, admitted }: &GrownDaemon) {
        let requests = (declared.spec.requests.quantities(), admitted.spec.requests.quantities());
        self.daemons.insert(declared.key.to_string(), requests);
    }

    /// Checks the corrections against the nodes that the pool has now.
    pub fn review(&mut self, now: Time, witnesses: &[Witness], declared: &[Arc<Pod>], is_admission_current: bool) {
        self.review_late_daemons(now, witnesses, declared);
        self.review_static_pods(now, witnesses);
        self.expire(now, is_admission_current);
    }

    fn review_late_daemons(&mut self, now: Time, witnesses: &[Witness], daemons: &[Arc<Pod>]) {
        let is_selective = |daemon: &&Arc<Pod>| daemon.spec.nodes.terms.iter().all(|term| !term.is_empty());
        for daemon in daemons.iter().filter(is_selective) {
            let rule = &daemon.spec.nodes;
            let (with, without): (Vec<&Witness>, Vec<&Witness>) = witnesses
                .iter()
                .filter(|each| !rule.matches(&each.node.metadata.name, &each.claim.metadata.labels))
                .filter(|each| daemon.spec.repelled_by(&each.claim.spec.taints).is_none())
                .partition(|each| rule.matches(&each.node.metadata.name, &each.node.metadata.labels));
            let name = daemon.key.to_string();
            if !with.is_empty() || self.late_daemons.contains_key(&name) {
                let with: Vec<_> = with.into_iter().map(|witness| (witness, Resources::default())).collect();
                self.late_daemons.entry(name).or_default().record(now, &with, &without);
            }
        }
    }

    fn review_static_pods(&mut self, now: Time, witnesses: &[Witness]) {
        for namespace in witnesses.iter().flat_map(|witness| witness.static_pods.keys()) {
            self.static_pods.entry(namespace.clone()).or_default();
        }
        for (namespace, evidence) in &mut self.static_pods {
            let mut with = Vec::new();
            let mut without = Vec::new();
            for witness in witnesses {
                match witness.static_pods.get(namespace) {
                    Some(requests) => with.push((witness, requests.clone())),
                    None => without.push(witness),
                }
            }
            evidence.record(now, &with, &without);
        }
    }

    fn expire(&mut self, now: Time, is_admission_current: bool) {
        self.late_daemons.retain(|_, evidence| now < evidence.last_seen + LIFETIME);
        self.static_pods.retain(|_, evidence| now < evidence.last_seen + LIFETIME);
        if self.daemons.is_empty() {
            return;
        }
        let seen = self.daemons_seen.get_or_insert(now);
        if is_admission_current && now >= *seen + REFRESH_PERIOD {
            *seen = now;
        } else if now >= *seen + LIFETIME {
            self.daemons.clear();
            self.daemons_seen = None;
        }
    }
}

/// One pod that stands for all the static pods of a namespace.
fn static_pod(namespace: &str, pool: &str, requests: &Quantities, scope: Vec<Requirement>) -> Arc<Pod> {
    let spec = SchedulingSpec {
        namespace: namespace.into(),
        requests: requests.into(),
        nodes: NodeRule { terms: vec![scope] },
        tolerations: vec![Toleration { operator: "Exists".into(), ..Toleration::default() }],
        ..SchedulingSpec::default()
    };
    let key = Key::new(namespace, &format!("static-pods-of-{pool}"));
    Arc::new(Pod { key, owner: Owner::Node, spec: Arc::new(spec), ..Pod::default() })
}
