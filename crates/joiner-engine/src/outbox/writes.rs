//! Sends the writes to the cluster. Each object has at most one in flight, and each names the version that it is based
//! on.
//!
//! A write to an object that is busy is dropped. The object's tasks run again after the reply in any case, so they need
//! no memory of what they wanted. `actions::writes` takes in the replies.

use std::collections::BTreeMap;
use std::time::Duration;

use joiner_api::{Meta, NodeClaim, NodeClass, NodePool, keys};
use joiner_model::{Key, Kind, Node, Pod};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::outbox::Outbox;
use crate::outbox::pending::{KubePending, ObjectVersion, WritePurpose};
use crate::outbox::queue::Task;
use crate::protocol::{Effect, KubeCall};
use crate::report::Report;
use crate::time::{backoff, seconds};
use crate::view::View;

/// The failures of an object are forgotten if nobody writes to it again within this time.
const FAILURE_MEMORY: Duration = seconds(30);
/// Fewer failures in a row may be mere conflicts with another writer.
const LASTING_FAILURES: u32 = 5;

#[derive(Default)]
pub struct WriteLocks(BTreeMap<(Kind, Key), Lock>);

#[derive(Default)]
struct Lock {
    /// Whether a write is in flight, or backing off.
    is_held: bool,
    failures: u32,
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

impl ObjectVersion {
    pub fn of(kind: Kind, meta: &Meta) -> Self {
        Self { kind, key: meta.into(), version: meta.resource_version.parse().ok() }
    }

    pub fn of_pod(pod: &Pod) -> Self {
        Self { kind: Kind::Pod, key: pod.key.clone(), version: pod.resource_version.parse().ok() }
    }
}

/// Each `save` returns whether the two objects differ. If so, the caller should go on only when it is run again.
impl Outbox {
    pub fn write(&mut self, object: ObjectVersion, call: KubeCall, purpose: WritePurpose) {
        let lock = self.write_locks.0.entry((object.kind, object.key.clone())).or_default();
        if !lock.is_held {
            lock.is_held = true;
            self.ask_kube(call, KubePending::Write(object, purpose));
        }
    }

    /// Writes the metadata if it differs, and otherwise the status.
    pub fn save<S: Serialize + PartialEq>(
        &mut self,
        kind: Kind,
        old: (&Meta, &S),
        new: (&Meta, &S),
        on_success: Vec<Effect>,
    ) -> bool {
        if old == new {
            return false;
        }
        let ((old_meta, old_status), (new_meta, new_status)) = (old, new);
        let is_status = old_meta == new_meta;
        let mut body = json!({"metadata": metadata_patch(old_meta, new_meta)});
        if is_status {
            body["status"] = difference(&json!(old_status), json!(new_status));
        }
        let call = KubeCall::Patch { kind, key: old_meta.into(), status: is_status, body };
        self.write(ObjectVersion::of(kind, old_meta), call, WritePurpose::Plain { on_success });
        true
    }

    pub fn save_claim(&mut self, old: &NodeClaim, new: &NodeClaim, on_success: Vec<Effect>) -> bool {
        self.save(Kind::NodeClaim, (&old.metadata, &old.status), (&new.metadata, &new.status), on_success)
    }

    pub fn save_pool(&mut self, old: &NodePool, new: &NodePool) -> bool {
        self.save(Kind::NodePool, (&old.metadata, &old.status), (&new.metadata, &new.status), Vec::new())
    }

    pub fn save_class(&mut self, old: &NodeClass, new: &NodeClass) -> bool {
        self.save(
            Kind::NodeClass(self.provider),
            (&old.metadata, &old.status),
            (&new.metadata, &new.status),
            Vec::new(),
        )
    }

    pub fn save_node(&mut self, old: &Node, new: &Node, on_success: Vec<Effect>) -> bool {
        if old == new {
            return false;
        }
        let mut body = json!({"metadata": metadata_patch(&old.metadata, &new.metadata)});
        if old.taints != new.taints {
            body["spec"]["taints"] = json!(new.taints);
        }
        if old.cordoned != new.cordoned {
            body["spec"]["unschedulable"] = json!(new.cordoned);
        }
        let call = KubeCall::Patch { kind: Kind::Node, key: (&old.metadata).into(), status: false, body };
        self.write(ObjectVersion::of(Kind::Node, &old.metadata), call, WritePurpose::Plain { on_success });
        true
    }

    pub fn delete(&mut self, kind: Kind, meta: &Meta, on_success: Vec<Effect>) {
        if !meta.is_deleting() {
            let call = KubeCall::Delete { kind, key: meta.into(), uid: meta.uid.clone(), grace_seconds: None };
            self.write(ObjectVersion::of(kind, meta), call, WritePurpose::Plain { on_success });
        }
    }

    /// Deletes a pod with no eviction, so no PodDisruptionBudget is asked.
    pub fn delete_pod(&mut self, pod: &Pod, grace_seconds: Option<i64>, on_success: Report) {
        let call = KubeCall::Delete { kind: Kind::Pod, key: pod.key.clone(), uid: pod.uid.to_string(), grace_seconds };
        self.write(ObjectVersion::of_pod(pod), call, WritePurpose::Plain { on_success: vec![on_success.into()] });
    }

    /// Deletes a node under the finalizer, so that it is drained. That takes two writes if it lacks the finalizer.
    pub fn delete_node_with_drain(&mut self, node: &Node, on_success: Vec<Effect>) {
        let mut next = node.clone();
        if !node.metadata.is_deleting() && !node.metadata.has_finalizer(keys::FINALIZER) {
            next.metadata.finalizers.push(keys::FINALIZER.into());
        }
        next.metadata.labels.entry(self.provider.class.label.into()).or_default();
        if !self.save_node(node, &next, Vec::new()) {
            self.delete(Kind::Node, &node.metadata, on_success);
        }
    }
}

/// These methods keep the locks.
impl Outbox {
    /// Whether a write to the object would be dropped now.
    pub fn is_writing(&self, kind: Kind, key: &Key) -> bool {
        self.write_locks.0.get(&(kind, key.clone())).is_some_and(|lock| lock.is_held)
    }

    pub fn has_failed_write(&self, kind: Kind, key: &Key) -> bool {
        self.write_locks.0.get(&(kind, key.clone())).is_some_and(|lock| lock.failures > 0)
    }

    pub fn do_writes_keep_failing(&self, kind: Kind, key: &Key) -> bool {
        self.write_locks.0.get(&(kind, key.clone())).is_some_and(|lock| lock.failures >= LASTING_FAILURES)
    }

    pub fn unlock(&mut self, kind: Kind, key: &Key) {
        self.write_locks.0.remove(&(kind, key.clone()));
    }

    /// Keeps the object locked for a while, and returns how many of its writes have failed in a row.
    pub fn back_off_writes(&mut self, kind: Kind, key: &Key) -> u32 {
        let lock = self.write_locks.0.entry((kind, key.clone())).or_default();
        lock.failures += 1;
        let failures = lock.failures;
        self.enqueue_after(
            backoff(failures, Duration::from_millis(100), seconds(10)),
            Task::RetryWrite(kind, key.clone()),
        );
        failures
    }

    /// Ends the back-off of an object's writes, and lets its tasks try again.
    pub fn retry_write(&mut self, kind: Kind, key: &Key, view: View) {
        let Some(lock) = self.write_locks.0.get_mut(&(kind, key.clone())).filter(|lock| lock.is_held) else {
            return self.unlock(kind, key);
        };
        lock.is_held = false;
        self.enqueue_after(FAILURE_MEMORY, Task::RetryWrite(kind, key.clone()));
        self.enqueue_for(kind, key, view);
        self.enqueue(Task::Steer);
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
