use std::collections::BTreeMap;
use std::sync::Arc;

use joiner_api::Labels;

use crate::{Attachment, DaemonSet, Key, Kind, LimitRange, Object, Owner, Pod, Resources, Selector, Storage};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DisruptionBudget {
    pub selector: Selector,
    pub allowed: i32,
    /// Whether its spec rules out every eviction, however healthy the pods are.
    pub never_allows: bool,
    pub evicts_unready: bool,
}

/// The objects that bear on pods and nodes but that Joiner only reads.
#[derive(Clone, Debug, Default)]
pub struct Surroundings {
    pub storage: Arc<Storage>,
    pub namespaces: Arc<BTreeMap<Key, Labels>>,
    pub attach_limits: BTreeMap<Key, Vec<(String, i64)>>,
    pub attachments: BTreeMap<Key, Attachment>,
    budgets: BTreeMap<Key, DisruptionBudget>,
    daemon_sets: BTreeMap<Key, Arc<DaemonSet>>,
    limit_ranges: BTreeMap<Key, Arc<LimitRange>>,
    /// The requests of each DaemonSet's newest pod.
    observed_daemons: BTreeMap<Key, Arc<Pod>>,
}

impl Surroundings {
    /// Stores the object if it is of a kind that belongs here.
    pub fn insert(&mut self, key: Key, object: Object) {
        match object {
            Object::DaemonSet(set) => {
                if self.daemon_sets.get(&key).is_some_and(|old| old.resources != set.resources) {
                    self.observed_daemons.remove(&key);
                }
                self.daemon_sets.insert(key, set);
            }
            Object::Namespace(labels) => drop(Arc::make_mut(&mut self.namespaces).insert(key, labels)),
            Object::LimitRange(range) => drop(self.limit_ranges.insert(key, range)),
            Object::Budget(budget) => drop(self.budgets.insert(key, budget)),
            Object::VolumeClaim(claim) => drop(Arc::make_mut(&mut self.storage).claims.insert(key, claim)),
            Object::Volume(volume) => drop(Arc::make_mut(&mut self.storage).volumes.insert(key, volume)),
            Object::StorageClass(class) => drop(Arc::make_mut(&mut self.storage).classes.insert(key, class)),
            Object::AttachLimits(limits) => drop(self.attach_limits.insert(key, limits)),
            Object::Attachment(attachment) => drop(self.attachments.insert(key, attachment)),
            Object::Pod(pod) => {
                let Owner::DaemonSet(name) = &pod.owner else { return };
                let newest = self.observed_daemons.entry(Key::new(key.namespace(), name)).or_insert_with(|| pod.clone());
                if newest.created <= pod.created {
                    *newest = pod;
                }
            }
            Object::Node(_) | Object::Claim(_) | Object::Pool(_) | Object::Class(_) => {}
        }
    }

    /// Forgets the objects of one kind whose keys fail the test.
    pub fn retain(&mut self, kind: Kind, keep: impl Fn(&Key) -> bool) {
        fn sift<T>(map: &mut BTreeMap<Key, T>, keep: impl Fn(&Key) -> bool) {
            map.retain(|key, _| keep(key));
        }
        match kind {
            Kind::DaemonSet => {
                sift(&mut self.observed_daemons, &keep);
                sift(&mut self.daemon_sets, keep);
            }
            Kind::Namespace => sift(Arc::make_mut(&mut self.namespaces), keep),
            Kind::LimitRange => sift(&mut self.limit_ranges, keep),
            Kind::PodDisruptionBudget => sift(&mut self.budgets, keep),
            Kind::PersistentVolumeClaim => sift(&mut Arc::make_mut(&mut self.storage).claims, keep),
            Kind::PersistentVolume => sift(&mut Arc::make_mut(&mut self.storage).volumes, keep),
            Kind::StorageClass => sift(&mut Arc::make_mut(&mut self.storage).classes, keep),
            Kind::CSINode => sift(&mut self.attach_limits, keep),
            Kind::VolumeAttachment => sift(&mut self.attachments, keep),
            Kind::Pod | Kind::Node | Kind::NodeClaim | Kind::NodePool | Kind::EC2NodeClass => {}
        }
    }

    /// One pod for each DaemonSet, as it will be on a new node.
    pub fn daemons(&self) -> Vec<Arc<Pod>> {
        let expected = self.daemon_sets.iter().map(|(key, set)| {
            let observed: Option<&Resources> = self.observed_daemons.get(key).map(|pod| &pod.spec.requests);
            set.expected_pod(self.limit_ranges_in(key.namespace()), observed)
        });
        expected.filter(|pod| !pod.spec.has_resource_claims).map(Arc::new).collect()
    }

    pub fn limit_ranges_in<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = &'a LimitRange> {
        in_namespace(&self.limit_ranges, namespace).map(|(_, range)| range.as_ref())
    }

    /// The PodDisruptionBudgets that cover a pod.
    pub fn budgets_of<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = (&'a Key, &'a DisruptionBudget)> {
        in_namespace(&self.budgets, &pod.spec.namespace).filter(|(_, budget)| budget.selector.matches(&pod.labels))
    }
}

fn in_namespace<'a, T>(map: &'a BTreeMap<Key, T>, namespace: &'a str) -> impl Iterator<Item = (&'a Key, &'a T)> {
    map.range(Key::new(namespace, "")..).take_while(move |(key, _)| key.namespace() == namespace)
}
