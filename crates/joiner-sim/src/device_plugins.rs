//! Extended resources, which a node advertises only while its device plugin reports them.

use std::time::Duration;

use joiner_model::{Key, Kind, Node, Owner, Pod};
use serde_json::{Map, Value, json};

use crate::events::Event;
use crate::world::World;

/// Removes the extended resources from a Node's manifest, and returns the patch that puts them back.
pub fn hide_devices(node: &mut Value) -> Value {
    let mut patch = json!({});
    for field in ["capacity", "allocatable"] {
        let Some(amounts) = node["status"][field].as_object_mut() else { continue };
        let mut hidden = Map::new();
        for (name, amount) in std::mem::take(amounts) {
            if name.contains('/') {
                hidden.insert(name, amount);
            } else {
                amounts.insert(name, amount);
            }
        }
        patch["status"][field] = hidden.into();
    }
    patch
}

/// The name and the count of a device of the node. Network interfaces are left out, since nearly all types have them.
fn first_device(node: &Node) -> Option<(&str, i64)> {
    node.allocatable.iter().find(|(name, _)| name.contains('/') && !name.starts_with("vpc.amazonaws.com/"))
}

impl World {
    /// Called as a pod starts to run.
    pub fn advertise_devices(&mut self, pod: &Pod) {
        let (Owner::DaemonSet(set), Some(node)) = (&pod.owner, &pod.node) else { return };
        let node = Key::from(&**node);
        if self.scenario.device_plugin.as_deref() == Some(set)
            && let Some(patch) = self.hidden_devices.remove(&node)
        {
            self.store.edit(Kind::Node, &node, &patch);
        }
    }

    /// One device of the first node that has any is unhealthy for a while.
    pub fn sicken_device(&mut self, lasts: Duration) {
        let Some(node) = self.store.nodes().find(|node| first_device(node).is_some()).cloned() else { return };
        let Some((name, healthy)) = first_device(&node) else { return };
        let showing = |count: i64| json!({"status": {"allocatable": {name: count.to_string()}}});
        let key = Key::from(&node.metadata);
        self.store.edit(Kind::Node, &key, &showing(healthy - 1));
        self.after(lasts, Event::EditNode(key, showing(node.capacity.get(name))));
    }
}
