//! What AWS does to instances of its own accord, and the queue through which it says so. `actions` triggers these, and
//! the checker is told which instances no budget protects any more.

use std::time::Duration;

use serde_json::json;

use crate::events::Event;
use crate::world::World;

pub const BROKEN: &str = "KernelReady";
const WARNING: Duration = Duration::from_secs(120);

impl World {
    pub fn send_message(&mut self, body: String) {
        self.aws.account().send(body);
        for event in self.network.take_long_polls() {
            self.after(Duration::ZERO, event);
        }
    }

    fn some_instances(&mut self, count: usize, only_spot: bool) -> Vec<String> {
        let account = self.aws.account();
        let joined = account.live().filter(|each| self.node_of_instance.contains_key(&each.facts.id));
        self.rng.choose_multiple(
            joined.filter(|each| each.facts.is_spot || !only_spot).map(|each| each.facts.id.clone()),
            count,
        )
    }

    fn mark_interrupted(&mut self, id: &str) {
        self.check(|checker, _| {
            checker.ledger.interrupted.insert(id.into());
        });
    }

    fn announce(&mut self, kind: &str, id: &str) {
        let event = json!({"version": "0", "source": "aws.ec2", "detail-type": kind, "time": self.store.now, "detail": {"instance-id": id}});
        self.send_message(event.to_string());
    }

    pub fn recommend_rebalance(&mut self, count: usize) {
        for id in self.some_instances(count, true) {
            self.announce("EC2 Instance Rebalance Recommendation", &id);
        }
    }

    pub fn break_nodes(&mut self, count: usize) {
        for id in self.some_instances(count, false) {
            let Some(node) = self.store.node(&self.node_of_instance[&id]).filter(|node| node.ready) else { continue };
            let conditions = json!([{"type": "Ready", "status": "True"}, {"type": BROKEN, "status": "False", "lastTransitionTime": self.store.now}]);
            self.store.edit(
                joiner_model::Kind::Node,
                &(&node.metadata).into(),
                &json!({"status": {"conditions": conditions}}),
            );
            if self.scenario.has_legacy_repair() {
                self.mark_interrupted(&id);
            }
        }
    }

    pub fn warn_spot_instances(&mut self, count: usize) {
        for id in self.some_instances(count, true) {
            self.warn_instance(id);
        }
    }

    pub fn warn_instance(&mut self, id: String) {
        self.announce("EC2 Spot Instance Interruption Warning", &id);
        self.mark_interrupted(&id);
        self.after(WARNING, Event::Reclaim(id));
    }

    pub fn fail_status_checks(&mut self, count: usize) {
        for id in self.some_instances(count, false) {
            self.mark_interrupted(&id);
            self.aws.account().impaired.insert(id, self.store.now);
        }
    }

    pub fn reclaim(&mut self, id: &str) {
        if let Some(instance) = self.aws.account().instances.get_mut(id) {
            instance.stopped.get_or_insert(self.store.now);
        }
        self.vanish(id);
    }
}
