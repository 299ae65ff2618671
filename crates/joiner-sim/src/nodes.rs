//! Turns the instances that `aws` launches into nodes, and removes them again, as a kubelet and the cloud controller
//! would. `boot` reads their user data, and `node_faults` says how they misbehave.

use std::sync::Arc;
use std::time::Duration;

use joiner_api::Ec2NodeClass;
use joiner_api::aws::AWS;
use joiner_api::nodeclass::ClassSpec;
use joiner_api::{Taint, TaintEffect, keys};
use joiner_ec2::api::InstanceFacts;
use joiner_ec2::{Overheads, Region, predict};
use joiner_model::{Key, Kind, Node, Object};
use serde_json::{Value, json};

use crate::NodeFaults;
use crate::boot::Boot;
use crate::controller::CLUSTER;
use crate::device_plugins::hide_devices;
use crate::events::Event;
use crate::scheduler::unschedulable_taint;
use crate::world::World;

const NOT_READY: &str = "node.kubernetes.io/not-ready";

/// The Node that an instance registers, already Ready. Without its class, only its user data says what it is like.
pub fn node_manifest(
    region: &Region,
    instance: &InstanceFacts,
    user_data: &str,
    class: Option<&ClassSpec>,
    node_faults: &NodeFaults,
) -> Option<Value> {
    let facts = region.types.iter().find(|facts| facts.name == instance.instance_type)?;
    let Boot { mut labels, mut taints, spec } =
        if node_faults.is_bare { Boot::default() } else { Boot::read(user_data)? };
    let spec = &match class.filter(|_| !node_faults.is_bare) {
        Some(class) if class.common_kubelet().expressions().is_empty() => class.clone(),
        // A node learns the values of expressions from its user data.
        Some(class) => ClassSpec { kubelet: spec.kubelet, ..class.clone() },
        None => spec,
    };
    let name = format!("node-{}", instance.id.trim_start_matches("i-"));
    let own = [
        (keys::HOSTNAME, name.as_str()),
        (keys::OS, if spec.family().is_windows() { "windows" } else { "linux" }),
        (keys::ARCH, if facts.arm { "arm64" } else { "amd64" }),
        (keys::ZONE, &instance.zone),
        (keys::INSTANCE_TYPE, &facts.name),
    ];
    labels.extend(own.map(|(key, value)| (key.into(), value.into())));
    if let Some(taint) = &node_faults.extra_taint {
        taints.push(taint.clone());
    }
    let predicted = predict(facts, spec, Overheads { vm_memory: 0.06 + node_faults.lost_memory, reserved_enis: 0 });
    Some(json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
        "spec": {"providerID": format!("aws:///{}/{}", instance.zone, instance.id), "taints": taints},
        "status": {"capacity": predicted.capacity.quantities(), "allocatable": predicted.allocatable.quantities(), "conditions": [{"type": "Ready", "status": "True"}], "nodeInfo": {"bootID": instance.id}},
    }))
}

impl World {
    /// Adds two instances that Joiner must leave alone: one of another cluster, and one of this cluster's node groups.
    pub fn add_foreign_instances(&mut self) {
        let other_cluster = [("eks:eks-cluster-name", "other"), (keys::POOL, "default"), (keys::CLASS, "default")];
        for tags in [&other_cluster[..], &[("eks:eks-cluster-name", CLUSTER)]] {
            let facts = InstanceFacts {
                tags: tags.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect(),
                ..InstanceFacts::default()
            };
            self.foreign_instances.insert(self.aws.account().add_instance(facts, String::new(), 0.0, String::new()));
        }
    }

    /// Follows up on what the last cloud call launched and terminated.
    pub fn follow_instances(&mut self) {
        let (launched, terminated) = {
            let mut account = self.aws.account();
            (std::mem::take(&mut account.launched), std::mem::take(&mut account.terminated))
        };
        self.check(|checker, world| checker.see_launches(world, &launched));
        for id in launched {
            let boot = self.draw_boot_time();
            self.outcome.figures.launches += 1;
            self.sabotage_tags(&id);
            self.after(boot, Event::Join(id));
        }
        self.follow_reboots();
        for id in terminated {
            self.check(|checker, world| checker.see_termination(world, &id));
            self.after(Duration::from_secs(4), Event::Vanish(id));
        }
    }

    pub fn draw_boot_time(&mut self) -> Duration {
        let is_straggler = self.scenario.stragglers > 0.0 && self.rng.f64() < self.scenario.stragglers;
        let (shortest, longest) =
            if is_straggler { (self.scenario.boot.1, self.scenario.longest_boot()) } else { self.scenario.boot };
        shortest + (longest - shortest).mul_f64(self.rng.f64())
    }

    pub fn join(&mut self, id: &str) {
        let Some(instance) = self.aws.account().instances.get(id).filter(|each| each.stopped.is_none()).cloned() else {
            return;
        };
        let node_faults = self.node_faults.take_for(&instance.facts);
        if node_faults.never_join || node_faults.never_ready || node_faults.lacks_devices {
            self.check(|checker, world| checker.ledger.failed_boots.push(world.store.now));
        }
        if node_faults.never_join {
            return;
        }
        let class = instance
            .facts
            .tags
            .get(keys::CLASS)
            .and_then(|name| self.store.get(Kind::NodeClass(&AWS), &name.as_str().into()));
        let class: Option<Ec2NodeClass> =
            if let Some(Object::Class(class)) = class { class.to_typed().ok() } else { None };
        let spec = class.as_ref().map(|class| &class.spec);
        let Some(mut node) =
            node_manifest(&self.scenario.region, &instance.facts, &instance.user_data, spec, &node_faults)
        else {
            return;
        };
        node["status"]["conditions"][0]["status"] = json!("False");
        if let Some(taints) = node["spec"]["taints"].as_array_mut() {
            taints.push(json!(Taint::new(NOT_READY, TaintEffect::NoSchedule)));
        }
        let key = Key::from(node["metadata"]["name"].as_str().unwrap_or_default());
        if node_faults.lacks_devices {
            hide_devices(&mut node);
        } else if self.scenario.device_plugin.is_some() {
            self.hidden_devices.insert(key.clone(), hide_devices(&mut node));
        }
        self.node_of_instance.insert(id.into(), key.clone());
        self.store.create(Kind::Node, &key, node);
        self.start_agents(&key, &node_faults);
        if let Some(mut class) = class.filter(|_| !node_faults.lacks_devices) {
            if node_faults.shares_no_gpus {
                class.metadata.annotations.clear();
            }
            self.start_device_drivers(&key, &instance.facts.instance_type, &class);
        }
        let publishes = self.has_local_classes() && !node_faults.publish_no_disks;
        let mut with_disks = self.scenario.region.types.iter().filter(|facts| facts.nvme > 0 && publishes);
        if let Some(facts) = with_disks.find(|facts| facts.name == instance.facts.instance_type) {
            let bytes = facts.disk_gb * 1_000_000_000;
            self.after(crate::volumes::PUBLISH_TIME, Event::PublishDisks { node: key.clone(), bytes });
        }
        if !node_faults.never_ready {
            self.after(Duration::from_secs(1), Event::BecomeReady(key));
        }
    }

    /// The node controller mirrors `spec.unschedulable` in a taint, a moment after it changes.
    pub fn taint_cordoned_nodes(&mut self) {
        let taint = unschedulable_taint();
        let is_behind = |node: &&Arc<Node>| node.cordoned != node.taints.contains(&taint);
        let behind: Vec<Arc<Node>> = self.store.nodes().filter(is_behind).cloned().collect();
        for node in behind {
            let mut taints: Vec<&Taint> = node.taints.iter().filter(|other| **other != taint).collect();
            if node.cordoned {
                taints.push(&taint);
            }
            self.store.edit(Kind::Node, &(&node.metadata).into(), &json!({"spec": {"taints": taints}}));
        }
    }

    pub fn is_startup_taint(&self, taint: &Taint) -> bool {
        self.scenario
            .manifests
            .pools
            .iter()
            .flat_map(|pool| pool.spec.template.spec.startup_taints())
            .any(|listed| listed.same_as(taint))
    }

    /// Agents lift the startup taints at the same moment.
    pub fn become_ready(&mut self, key: &Key) {
        let Some(node) = self.store.node(key) else { return };

        let taints: Vec<&Taint> =
            node.taints.iter().filter(|taint| taint.key != NOT_READY && !self.is_startup_taint(taint)).collect();
        let mut patch = json!({"spec": {"taints": taints}});
        if !node.ready {
            patch["status"] = json!({"conditions": [{"type": "Ready", "status": "True"}]});
        }
        self.store.edit(Kind::Node, key, &patch);
    }

    pub fn vanish(&mut self, id: &str) {
        if let Some(key) = self.node_of_instance.remove(id) {
            self.store.edit(
                Kind::Node,
                &key,
                &json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}),
            );
            self.store.delete(Kind::Node, &key);
            self.remove_slices(&key);
        }
    }
}
