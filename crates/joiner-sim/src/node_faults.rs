//! The ways in which real nodes differ from what their class says. A timeline sets them, and `nodes` applies them as
//! each instance joins.

use std::sync::Arc;
use std::time::Duration;

use joiner_api::Taint;
use joiner_ec2::api::InstanceFacts;
use joiner_model::{Key, Kind, Owner, Phase, Pod, Resources, SchedulingSpec, Toleration};
use serde_json::json;

use crate::aws::matches;
use crate::events::Event;
use crate::world::World;

const LABEL_DELAY: Duration = Duration::from_secs(5);
/// Static pods have the priority of the class `system-node-critical`.
const STATIC_POD_PRIORITY: i32 = 2_000_001_000;

/// How the nodes that join from now on differ.
#[derive(Clone, Debug, Default)]
pub struct NodeFaults {
    /// The faults hit only this many nodes.
    pub only_next: Option<usize>,
    pub only_zone: Option<String>,
    /// A pattern of instance types, in which `*` stands for any text.
    pub only_types: Option<String>,
    /// They ignore the labels and taints in their user data, as a custom image may.
    pub is_bare: bool,
    /// The share of memory that they lack, beyond the usual.
    pub lost_memory: f64,
    pub extra_taint: Option<Taint>,
    /// An agent lifts `extra_taint` this long after the node joins.
    pub extra_taint_for: Option<Duration>,
    pub never_join: bool,
    pub never_ready: bool,
    /// They never advertise their devices.
    pub lacks_devices: bool,
    /// Their DRA driver gives each GPU to one claim, whatever their class says.
    pub shares_no_gpus: bool,
    /// They never publish their disks as local volumes.
    pub publish_no_disks: bool,
    /// A label that arrives five seconds after the node joins.
    pub late_label: Option<(String, String)>,
    /// The millicores of a static pod that each has from the moment it joins.
    pub static_pod_cpu: Option<i64>,
}

impl NodeFaults {
    /// Whether the next node of this type in this zone will have these faults.
    pub(crate) fn hit(&self, instance_type: &str, zone: &str) -> bool {
        self.only_next != Some(0)
            && self.only_zone.as_ref().is_none_or(|only| only == zone)
            && self.only_types.as_ref().is_none_or(|pattern| matches(pattern, instance_type))
    }

    /// Whether no node that these faults hit is usable within a minute. Faults that hit only a few nodes do not count.
    pub(crate) fn spoil_nodes(&self) -> bool {
        let is_lifted_soon = self.extra_taint_for.is_some_and(|time| time <= Duration::from_secs(60));
        let stays_tainted = self.extra_taint.is_some() && !is_lifted_soon;
        self.only_next.is_none() && (self.never_join || self.never_ready || self.lacks_devices || stays_tainted)
    }

    /// Returns the faults of an instance that has booted, and counts it against `only_next`.
    pub(crate) fn take_for(&mut self, instance: &InstanceFacts) -> NodeFaults {
        if !self.hit(&instance.instance_type, &instance.zone) {
            return NodeFaults::default();
        }
        if let Some(left) = &mut self.only_next {
            *left -= 1;
        }
        self.clone()
    }
}

fn static_pod(node: &Key, cpu: i64) -> Pod {
    let mut requests = Resources::default();
    requests.set("cpu", cpu);
    requests.set("pods", 1);
    let spec = SchedulingSpec {
        namespace: "kube-system".into(),
        requests,
        priority: STATIC_POD_PRIORITY,
        critical: true,
        tolerations: vec![Toleration {
            operator: "Exists".into(),
            effect: "NoExecute".into(),
            ..Toleration::default()
        }],
        ..SchedulingSpec::default()
    };
    Pod {
        key: Key::new("kube-system", &format!("static-{node}")),
        spec: Arc::new(spec),
        owner: Owner::Node,
        node: Some(node.name().into()),
        phase: Phase::Running,
        ..Pod::default()
    }
}

impl World {
    /// Starts what the agents of a node that has just joined will do.
    pub fn start_agents(&mut self, node: &Key, node_faults: &NodeFaults) {
        if let Some(cpu) = node_faults.static_pod_cpu {
            self.store.put_pod(static_pod(node, cpu));
        }
        if let Some((key, value)) = &node_faults.late_label {
            self.after(LABEL_DELAY, Event::EditNode(node.clone(), json!({"metadata": {"labels": {key: value}}})));
        }
        if let (Some(taint), Some(delay)) = (&node_faults.extra_taint, node_faults.extra_taint_for) {
            self.after(delay, Event::LiftTaint(node.clone(), taint.clone()));
        }
    }

    pub fn lift_taint(&mut self, key: &Key, lifted: &Taint) {
        let Some(node) = self.store.node(key) else { return };
        let taints: Vec<&Taint> = node.taints.iter().filter(|taint| !taint.same_as(lifted)).collect();
        self.store.edit(Kind::Node, key, &json!({"spec": {"taints": taints}}));
    }
}
