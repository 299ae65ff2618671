//! A cluster that is cheap enough to simulate at Kubernetes' ceiling. It keeps objects as JSON text, and pods as a few
//! numbers from which their JSON is made. Its scheduler knows only processors, pools and taints.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use joiner_api::{Time, keys};
use joiner_model::{Key, Kind, Node};
use joiner_sim::merge;
use serde_json::{Value, json};

pub const REPLICAS: usize = 30;
/// The pods of services from this number on take most of a node.
pub const HUGE: usize = 1_000_000;

#[derive(Clone)]
pub struct PodRecord {
    pub service: usize,
    pub node: Option<Key>,
    version: u64,
}

struct Seat {
    pool: usize,
    room: i64,
    /// 0 if it is shut, 1 if it has a soft taint, and otherwise 2.
    appeal: u8,
    pods: BTreeSet<Key>,
}

#[derive(Default)]
pub struct World {
    pub now: Time,
    pub pools: usize,
    version: u64,
    documents: BTreeMap<(Kind, Key), String>,
    pub pods: BTreeMap<Key, PodRecord>,
    pub pending: BTreeSet<Key>,
    seats: BTreeMap<Key, Seat>,
    /// By pool, appeal and room.
    ranking: BTreeSet<(usize, u8, i64, Key)>,
    /// What the watches have yet to show: each object that has changed, with the version if that removed it.
    pub changes: VecDeque<(Kind, Key, Option<u64>)>,
}

/// They average 520, so that 30 fill a node of 16 CPUs.
fn millicores(service: usize) -> i64 {
    if service >= HUGE { 12_000 } else { [260, 520, 780][service % 3] }
}

impl World {
    pub fn text(&self, kind: Kind, key: &Key) -> Option<String> {
        if kind != Kind::Pod {
            return self.documents.get(&(kind, key.clone())).cloned();
        }
        let PodRecord { service, node, version } = self.pods.get(key)?;
        let name = key.name();
        let cpu = millicores(*service);
        let pool = service / 3 % self.pools;
        let spread = match service % 4 {
            0 => format!(
                r#"{{"topologyKey":"{}","maxSkew":5,"whenUnsatisfiable":"ScheduleAnyway","labelSelector":{{"matchLabels":{{"app":"svc-{service}"}}}}}}"#,
                keys::ZONE
            ),
            _ => String::new(),
        };
        let status = match node {
            Some(_) => r#""phase":"Running","conditions":[{"type":"Ready","status":"True"}]"#,
            None => {
                r#""phase":"Pending","conditions":[{"type":"PodScheduled","status":"False","reason":"Unschedulable"}]"#
            }
        };
        Some(format!(
            r#"{{"metadata":{{"name":"{name}","namespace":"default","uid":"0000000000-{name}","resourceVersion":"{version}",
            "labels":{{"app":"svc-{service}","pod-template-hash":"5d8f7c9b64"}},
            "ownerReferences":[{{"apiVersion":"apps/v1","kind":"ReplicaSet","name":"svc-{service}-5d8f7c9b64"}}]}},
            "spec":{{"nodeName":"{}","nodeSelector":{{"{}":"pool-{pool}"}},"topologySpreadConstraints":[{spread}],
            "containers":[{{"name":"main","image":"example/svc-{service}","resources":{{"requests":{{"cpu":"{cpu}m","memory":"{cpu}Mi"}}}}}}]}},
            "status":{{{status}}}}}"#,
            node.as_ref().map_or("", Key::name),
            keys::POOL,
        ))
    }

    pub fn keys(&self, kind: Kind, node: Option<&Key>) -> Vec<Key> {
        match (kind, node) {
            (Kind::Pod, Some(node)) => self.seats.get(node).into_iter().flat_map(|seat| &seat.pods).cloned().collect(),
            (Kind::Pod, None) => self.pods.keys().cloned().collect(),
            _ => self
                .documents
                .range((kind, Key::default())..)
                .take_while(|((of, _), _)| *of == kind)
                .map(|((_, key), _)| key.clone())
                .collect(),
        }
    }

    pub fn document(&self, kind: Kind, key: &Key) -> Option<Value> {
        serde_json::from_str(self.documents.get(&(kind, key.clone()))?).ok()
    }

    /// Creates or patches. Returns the object as it was written, even if that completed its deletion.
    pub fn write(&mut self, kind: Kind, key: &Key, patch: &Value) -> String {
        self.version += 1;
        let fresh = || json!({"metadata": {"uid": format!("uid-{}", self.version), "creationTimestamp": self.now}});
        let mut document = self.document(kind, key).unwrap_or_else(fresh);
        let generation =
            document["metadata"]["generation"].as_u64().unwrap_or(0) + u64::from(patch.get("spec").is_some());
        merge(&mut document, patch);
        merge(
            &mut document["metadata"],
            &json!({"resourceVersion": self.version.to_string(), "generation": generation}),
        );
        let text = document.to_string();
        let meta = &document["metadata"];
        if meta.get("deletionTimestamp").is_some() && meta["finalizers"].get(0).is_none() {
            self.documents.remove(&(kind, key.clone()));
            self.changes.push_back((kind, key.clone(), Some(self.version)));
        } else {
            self.documents.insert((kind, key.clone()), text.clone());
            self.changes.push_back((kind, key.clone(), None));
        }
        text
    }

    fn reseat(&mut self, node: &Key, change: impl FnOnce(&mut Seat)) {
        let Some(seat) = self.seats.get_mut(node) else { return };
        self.ranking.remove(&(seat.pool, seat.appeal, seat.room, node.clone()));
        change(seat);
        if seat.appeal > 0 {
            self.ranking.insert((seat.pool, seat.appeal, seat.room, node.clone()));
        }
    }

    pub fn see_node(&mut self, key: &Key, node: Option<&Node>) {
        let Some(node) = node else {
            self.reseat(key, |seat| seat.appeal = 0);
            return drop(self.seats.remove(key));
        };
        let pool = node.metadata.label(keys::POOL).and_then(|name| name.strip_prefix("pool-")?.parse().ok());
        let fresh = || Seat {
            pool: pool.expect("its user data names its pool"),
            room: node.allocatable.cpu,
            appeal: 0,
            pods: BTreeSet::new(),
        };
        self.seats.entry(key.clone()).or_insert_with(fresh);
        let appeal =
            node.taints.iter().map(|taint| u8::from(taint.effect == joiner_api::TaintEffect::PreferNoSchedule)).min();
        self.reseat(key, |seat| seat.appeal = appeal.unwrap_or(2));
    }

    fn put_pod(&mut self, key: &Key, service: usize, node: Option<Key>) {
        self.version += 1;
        self.pods.insert(key.clone(), PodRecord { service, node, version: self.version });
        self.changes.push_back((Kind::Pod, key.clone(), None));
    }

    pub fn add_pod(&mut self, service: usize) {
        let key = Key::new("default", &format!("svc-{service}-5d8f7c9b64-{:05x}", self.version));
        if !self.bind(&key, service) {
            self.put_pod(&key, service, None);
            self.pending.insert(key);
        }
    }

    /// Returns its service.
    pub fn remove_pod(&mut self, key: &Key) -> Option<usize> {
        let PodRecord { service, node, .. } = self.pods.remove(key)?;
        self.pending.remove(key);
        for node in node.iter() {
            self.reseat(node, |seat| seat.room += millicores(service) * i64::from(seat.pods.remove(key)));
        }
        self.version += 1;
        self.changes.push_back((Kind::Pod, key.clone(), Some(self.version)));
        Some(service)
    }

    /// To the node with the most room, as kube-scheduler would.
    fn bind(&mut self, key: &Key, service: usize) -> bool {
        let pool = service / 3 % self.pools;
        let need = millicores(service);
        let best = |appeal: u8| {
            self.ranking
                .range((pool, appeal, need, Key::default())..(pool, appeal, i64::MAX, Key::default()))
                .next_back()
        };
        let Some((.., node)) = best(2).or(best(1)).cloned() else { return false };
        self.reseat(&node, |seat| seat.room -= need * i64::from(seat.pods.insert(key.clone())));
        self.put_pod(key, service, Some(node));
        true
    }

    pub fn schedule(&mut self) {
        let mut waiting: Vec<(usize, Key)> =
            std::mem::take(&mut self.pending).into_iter().map(|key| (self.pods[&key].service, key)).collect();
        waiting.sort_by_key(|(service, _)| -millicores(*service));
        for (service, key) in waiting {
            if !self.bind(&key, service) {
                self.pending.insert(key);
            }
        }
    }
}
