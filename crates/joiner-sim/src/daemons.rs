//! The DaemonSet controller, and how the scheduler treats its pods: each is pinned to one node, and may preempt there.

use std::sync::Arc;

use joiner_api::TaintEffect;
use joiner_model::{Host, Key, Kind, NodeRule, Phase, Pod, tolerates};

use crate::world::World;

fn pod_key(daemon: &Pod, node: &str) -> Key {
    Key::new(daemon.key.namespace(), &format!("{}-{node}", daemon.key.name()))
}

/// A NoSchedule taint keeps a new pod away, but does not remove one that exists.
fn may_stay(daemon: &Pod, host: &Host) -> bool {
    let mut evicting = host.taints.iter().filter(|taint| taint.effect == TaintEffect::NoExecute);
    daemon.spec.nodes.matches(&host.name, &host.labels)
        && evicting.all(|taint| tolerates(&daemon.spec.tolerations, taint))
}

/// The node that a DaemonSet's pod was made for.
pub fn pinned_node(pod: &Pod) -> Option<&str> {
    let test = pod.spec.nodes.terms.first().filter(|_| pod.is_daemon())?.first()?;
    test.values.first().map(String::as_str)
}

impl World {
    pub fn run_daemon_sets(&mut self) {
        let mut missing = Vec::new();
        let mut unwanted = Vec::new();
        let changed = std::mem::take(&mut self.nodes_for_daemon_sets);
        for (name, host) in changed.iter().filter_map(|name| self.scheduler.hosts.get_key_value(name)) {
            for daemon in &self.daemons {
                let key = pod_key(daemon, name);
                match self.store.pod(&key) {
                    Some(pod) if pod.deleted.is_none() && !may_stay(daemon, host) => unwanted.push(pod.clone()),
                    None if host.admits(daemon) => {
                        let mut pod = Pod { key, phase: Phase::Pending, ..Pod::clone(daemon) };
                        Arc::make_mut(&mut pod.spec).nodes = NodeRule::only(name);
                        missing.push(pod);
                    }
                    _ => {}
                }
            }
        }
        for pod in self.scheduler.queue.values().filter_map(|key| self.store.pod(key)) {
            if pinned_node(pod).is_some_and(|node| !self.scheduler.hosts.contains_key(node)) {
                unwanted.push(pod.clone());
            }
        }
        for pod in unwanted {
            self.stop_pod(&pod, None);
        }
        for pod in missing {
            self.store.put_pod(pod);
        }
    }

    /// A DaemonSet that changes replaces all of its pods at once.
    pub fn apply_daemon(&mut self, daemon: Arc<Pod>) {
        let is_own = |pod: &&Arc<Pod>| pod.owner == daemon.owner && pod.spec.namespace == daemon.spec.namespace;
        let old: Vec<Key> = self.store.pods().filter(is_own).map(|pod| pod.key.clone()).collect();
        for key in &old {
            self.store.set(Kind::Pod, key, None);
        }
        self.daemons.retain(|other| other.key != daemon.key);
        self.daemons.push(daemon);
        self.nodes_for_daemon_sets.extend(self.scheduler.hosts.keys().cloned());
    }

    /// Binds the pod if it fits on its node, and otherwise deletes pods of a lower priority if that makes it fit.
    pub fn schedule_daemon(&mut self, pod: &Pod, node: &str) {
        let Some(host) = self.scheduler.hosts.get(node) else { return };
        if self.scheduler.fits(pod, host) {
            return self.bind(pod, node.into());
        }
        self.preempt(pod, self.scheduler.preemption_on(pod, host));
    }
}
