//! GPU errors, and the reboots that clear them. `actions` brings the errors, and `nodes` follows each call to the cloud.

use std::time::Duration;

use joiner_model::Kind;
use serde_json::json;

use crate::events::Event;
use crate::world::World;

pub const GPU_CONDITION: &str = "AcceleratedHardwareReady";
const SHUTDOWN: Duration = Duration::from_secs(10);

impl World {
    /// The first node reports this error of NVIDIA's, as a node monitoring agent would.
    pub fn report_gpu_error(&mut self, xid: u32) {
        let Some(node) = self.store.nodes().find(|node| node.ready).cloned() else { return };
        let error = json!({
            "type": GPU_CONDITION,
            "status": "False",
            "reason": format!("NvidiaXID{xid}Error"),
            "lastTransitionTime": self.store.now,
        });
        let patch = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}, error]}});
        self.store.edit(Kind::Node, &(&node.metadata).into(), &patch);
    }

    /// A node that has rebooted has a new boot ID and no fault. It stays away while new nodes would never join.
    pub fn follow_reboots(&mut self) {
        let rebooted = std::mem::take(&mut self.aws.account().rebooted);
        for id in rebooted {
            let Some(node) = self.node_of_instance.get(&id).cloned() else { continue };
            let now = self.store.now;
            let down = json!({"conditions": [{"type": "Ready", "status": "Unknown", "lastTransitionTime": now}]});
            self.after(SHUTDOWN, Event::EditNode(node.clone(), json!({"status": down})));
            if !self.node_faults.never_join {
                let up = json!({"conditions": [{"type": "Ready", "status": "True"}], "nodeInfo": {"bootID": now}});
                let boot = self.draw_boot_time();
                self.after(SHUTDOWN + boot, Event::EditNode(node, json!({"status": up})));
            }
        }
    }
}
