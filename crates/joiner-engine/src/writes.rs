//! Writes to the cluster: one at a time for each object, conflict-checked, and visible to the engine at once.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{Ec2NodeClass, Meta, NodeClaim, NodePool};
use joiner_model::{Key, Kind, Node, Object};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::agenda::{Task, backoff, seconds};
use crate::cluster::is_draft;
use crate::{Effect, Engine, KubeCall, KubeReply, Report};

#[derive(Default)]
pub struct Writes {
    locks: BTreeMap<(Kind, Key), Lock>,
    /// Versions that our own writes produced and that the watch has not shown yet.
    ahead: BTreeMap<(Kind, Key), Ahead>,
}

#[derive(Default)]
struct Lock {
    /// In flight, or backing off.
    is_held: bool,
    failures: u32,
}

struct Ahead {
    version: u64,
    /// Whether the list under way began after the write, and so has the last word.
    precedes_list: bool,
}

impl Writes {
    pub fn is_busy(&self, kind: Kind, key: &Key) -> bool {
        self.locks.get(&(kind, key.clone())).is_some_and(|lock| lock.is_held)
    }

    pub fn is_in_first_try(&self, kind: Kind, key: &Key) -> bool {
        self.locks.get(&(kind, key.clone())).is_none_or(|lock| lock.failures == 0)
    }

    pub fn list_begins(&mut self, kind: Kind) {
        self.ahead.iter_mut().filter(|((of, _), _)| *of == kind).for_each(|(_, ahead)| ahead.precedes_list = true);
    }

    pub fn list_ends(&mut self, kind: Kind) {
        self.ahead.retain(|(of, _), ahead| *of != kind || !ahead.precedes_list);
    }

    /// Whether an observation is older than what our own write returned.
    pub fn is_outdated(&mut self, kind: Kind, key: &Key, version: Option<u64>) -> bool {
        let id = (kind, key.clone());
        let is_outdated =
            self.ahead.get(&id).is_some_and(|ahead| version.is_some_and(|version| version < ahead.version));
        if !is_outdated {
            self.ahead.remove(&id);
        }
        is_outdated
    }
}

/// The JSON merge patch that turns one value into the other.
fn difference(old: &Value, new: Value) -> Value {
    let (Value::Object(old), Value::Object(new)) = (old, &new) else { return new };
    let removed = old.keys().filter(|key| !new.contains_key(*key)).map(|key| (key.clone(), Value::Null));
    let changed = new.iter().filter(|(key, value)| old.get(*key) != Some(value));
    let changed =
        changed.map(|(key, value)| (key.clone(), difference(old.get(key).unwrap_or(&Value::Null), value.clone())));
    Value::Object(removed.chain(changed).collect::<Map<_, _>>())
}

fn metadata_patch(old: &Meta, new: &Meta) -> Value {
    let mut patch = if old == new { json!({}) } else { difference(&json!(old), json!(new)) };
    patch["resourceVersion"] = json!(old.resource_version);
    patch
}

impl Engine {
    /// Sends the call unless the object is busy. Either way its tasks run again afterwards, so they need no memory of
    /// what they wanted. `sequel` sees the reply after it has been stored.
    pub(crate) fn write_then(
        &mut self,
        kind: Kind,
        key: &Key,
        call: KubeCall,
        sequel: impl FnOnce(&mut Engine, &KubeReply) + Send + 'static,
    ) {
        let lock = self.writes.locks.entry((kind, key.clone())).or_default();
        if std::mem::replace(&mut lock.is_held, true) {
            return;
        }
        let (key, based_on) = (key.clone(), self.cluster.version(kind, key));
        let is_eviction = matches!(call, KubeCall::Evict { .. });
        self.ask_kube(call, move |engine, reply| {
            engine.conclude(kind, &key, based_on, &reply, is_eviction);
            sequel(engine, &reply);
        });
    }

    pub(crate) fn write(&mut self, kind: Kind, key: &Key, call: KubeCall, on_success: Vec<Effect>) {
        self.write_then(kind, key, call, |engine, reply| {
            if matches!(reply, KubeReply::Done(_)) {
                engine.effects.extend(on_success);
            }
        });
    }

    fn conclude(&mut self, kind: Kind, key: &Key, based_on: Option<u64>, reply: &KubeReply, is_eviction: bool) {
        let is_unchanged = self.cluster.version(kind, key) == based_on;
        match reply {
            KubeReply::Done(objects) => {
                objects.iter().for_each(|(_, object)| self.store_written(kind, key, object, based_on))
            }
            KubeReply::Document(_) | KubeReply::Rejected { code: 404 | 409, .. } => {}
            KubeReply::Rejected { .. } if is_eviction => {}
            KubeReply::Rejected { message, .. } | KubeReply::Unknown(message) => {
                let task = match kind {
                    Kind::NodeClaim => Task::Claim(key.clone()),
                    Kind::NodePool => Task::Pool(key.clone()),
                    Kind::EC2NodeClass => Task::Class(key.clone()),
                    _ => Task::Node(key.clone()),
                };
                self.emit(crate::report::count(
                    "controller_runtime_reconcile_errors_total",
                    &[("controller", task.controller())],
                ));
                self.remind(Report::error("a write to the cluster failed").detail(format!("{kind} {key}: {message}")));
            }
        }
        let id = (kind, key.clone());
        let has_moved_on = self.cluster.version(kind, key) != based_on;
        if has_moved_on && matches!(reply, KubeReply::Done(_) | KubeReply::Rejected { code: 404 | 409, .. }) {
            self.writes.locks.remove(&id);
            return self.touch(kind, key);
        }
        // Without a newer version to go on, the same write would follow at once. The watch usually brings one.
        let lock = self.writes.locks.entry(id).or_default();
        lock.failures += 1;
        let pause = backoff(lock.failures, Duration::from_millis(100), seconds(10));
        let is_behind = is_unchanged
            && lock.failures > 1
            && matches!(reply, KubeReply::Done(_) | KubeReply::Rejected { code: 404 | 409, .. });
        self.agenda.at(self.now + pause, Task::Retry(kind, key.clone()));
        if is_behind {
            self.refresh(kind, key);
        }
    }

    /// Reads an object that the watch is slow to bring.
    fn refresh(&mut self, kind: Kind, key: &Key) {
        let (key, based_on) = (key.clone(), self.cluster.version(kind, key));
        self.ask_kube(KubeCall::Get { kind, key: key.clone() }, move |engine, reply| match reply {
            KubeReply::Done(objects) => {
                objects.iter().for_each(|(_, object)| engine.store_written(kind, &key, object, based_on))
            }
            KubeReply::Rejected { code: 404, .. }
                if based_on.is_some() && engine.cluster.version(kind, &key) == based_on =>
            {
                engine.store_removal(kind, &key, based_on);
            }
            _ => {}
        });
    }

    fn store_written(&mut self, kind: Kind, key: &Key, object: &Object, based_on: Option<u64>) {
        let (known, version) = (self.cluster.version(kind, key), object.version());
        let is_draft = kind == Kind::NodeClaim && self.cluster.claims.get(key).is_some_and(|claim| is_draft(claim));
        if known.is_none() && !is_draft || known > version {
            return;
        }
        if object.metadata().is_some_and(|meta| meta.is_deleting() && meta.finalizers.is_empty()) {
            return self.store_removal(kind, key, version.max(based_on));
        }
        if let Some(version) = version.filter(|_| known < version) {
            self.writes.ahead.insert((kind, key.clone()), Ahead { version, precedes_list: false });
            self.store(kind, key, Some(object.clone()));
        }
    }

    fn store_removal(&mut self, kind: Kind, key: &Key, last_version: Option<u64>) {
        self.writes
            .ahead
            .insert((kind, key.clone()), Ahead { version: last_version.unwrap_or(0) + 1, precedes_list: false });
        self.store(kind, key, None);
    }

    pub(crate) fn retry_write(&mut self, kind: Kind, key: &Key) {
        let id = (kind, key.clone());
        match self.writes.locks.get_mut(&id) {
            Some(lock) if lock.is_held => {
                lock.is_held = false;
                // Forget the failures if nobody tries again.
                self.agenda.at(self.now + seconds(30), Task::Retry(kind, key.clone()));
                self.touch(kind, key);
                self.agenda.now(Task::Steer);
            }
            _ => drop(self.writes.locks.remove(&id)),
        }
    }

    /// Writes the metadata if it differs, else the status if that does. Returns whether anything differs.
    pub(crate) fn save<S: Serialize + PartialEq>(
        &mut self,
        kind: Kind,
        old: (&Meta, &S),
        new: (&Meta, &S),
        on_success: Vec<Effect>,
    ) -> bool {
        if old == new {
            return false;
        }
        let (key, status) = (Key::from(old.0), old.0 == new.0);
        let mut body = json!({"metadata": metadata_patch(old.0, new.0)});
        if status {
            body["status"] = difference(&json!(old.1), json!(new.1));
        }
        self.write(kind, &key, KubeCall::Patch { kind, key: key.clone(), status, body }, on_success);
        true
    }

    pub(crate) fn save_claim(&mut self, old: &NodeClaim, new: &NodeClaim, on_success: Vec<Effect>) -> bool {
        self.save(Kind::NodeClaim, (&old.metadata, &old.status), (&new.metadata, &new.status), on_success)
    }

    pub(crate) fn save_pool(&mut self, old: &NodePool, new: &NodePool) -> bool {
        self.save(Kind::NodePool, (&old.metadata, &old.status), (&new.metadata, &new.status), Vec::new())
    }

    pub(crate) fn save_class(&mut self, old: &Ec2NodeClass, new: &Ec2NodeClass) -> bool {
        self.save(Kind::EC2NodeClass, (&old.metadata, &old.status), (&new.metadata, &new.status), Vec::new())
    }

    pub(crate) fn save_node(&mut self, old: &Node, new: &Node, on_success: Vec<Effect>) -> bool {
        if old == new {
            return false;
        }
        let (kind, key) = (Kind::Node, Key::from(&old.metadata));
        let mut body = json!({"metadata": metadata_patch(&old.metadata, &new.metadata)});
        if old.taints != new.taints {
            body["spec"]["taints"] = json!(new.taints);
        }
        if old.cordoned != new.cordoned {
            body["spec"]["unschedulable"] = json!(new.cordoned);
        }
        self.write(kind, &key, KubeCall::Patch { kind, key: key.clone(), status: false, body }, on_success);
        true
    }

    pub(crate) fn delete(&mut self, kind: Kind, meta: &Meta, on_success: Vec<Effect>) {
        if !meta.is_deleting() {
            let key = Key::from(meta);
            self.write(
                kind,
                &key,
                KubeCall::Delete { kind, key: key.clone(), uid: meta.uid.clone(), grace_seconds: None },
                on_success,
            );
        }
    }

    /// From here on the claim counts as capacity, though the API server has yet to hear of it.
    pub(crate) fn add_draft(&mut self, claim: NodeClaim) {
        self.store(Kind::NodeClaim, &Key::from(&claim.metadata), Some(Object::Claim(Arc::new(claim))));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_names_only_what_changed() {
        let old = json!({"labels": {"kept": "1", "gone": "1", "edited": "1"}, "finalizers": ["a"], "name": "n"});
        let new = json!({"labels": {"kept": "1", "edited": "2", "added": "1"}, "finalizers": [], "name": "n"});
        assert_eq!(
            difference(&old, new),
            json!({"labels": {"gone": null, "edited": "2", "added": "1"}, "finalizers": []})
        );
    }
}
