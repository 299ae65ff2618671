//! Asks the API server directly for pods and nodes, since the watch may be behind. `nodes` and `claims` terminate an
//! instance only after such a read.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use joiner_api::Time;
use joiner_model::{Key, Kind, Node, Object, Phase};

use crate::objects::nodes::has_unregistered_taint;
use crate::outbox::Outbox;
use crate::outbox::pending::KubePending;
use crate::outbox::queue::Task;
use crate::protocol::{KubeCall, KubeReply};
use crate::time::seconds;
use crate::view::View;

const POD_CHECK_RETRY: Duration = seconds(2);
/// One read of all nodes serves the claims that ask within this time of its answer.
const NODE_CHECK_LIFETIME: Duration = seconds(2);

/// Reads a node's pods, before its drain counts as done.
#[derive(Default)]
pub struct LivePodChecks {
    by_node: BTreeMap<Key, LivePodCheck>,
}

#[derive(Clone, Copy)]
enum LivePodCheck {
    Asked,
    RetryAt(Time),
    EmptySince(Time),
}

impl LivePodChecks {
    pub fn empty_since(&self, node: &Key) -> Option<Time> {
        match self.by_node.get(node)? {
            LivePodCheck::EmptySince(since) => Some(*since),
            _ => None,
        }
    }

    pub fn request(&mut self, node: &Key, deadline: Option<Time>, out: &mut Outbox) {
        let is_due = match self.by_node.get(node) {
            Some(LivePodCheck::Asked | LivePodCheck::EmptySince(_)) => false,
            Some(LivePodCheck::RetryAt(when)) => !out.wait_until(*when, Task::Node(node.clone())),
            None => true,
        };
        if is_due {
            self.by_node.insert(node.clone(), LivePodCheck::Asked);
            let call = KubeCall::List { kind: Kind::Pod, node: Some(node.clone()) };
            out.ask_kube(call, KubePending::PodsForDrain { node: node.clone(), deadline });
        }
    }

    pub fn on_reply(&mut self, node: Key, deadline: Option<Time>, reply: &KubeReply, view: View, out: &mut Outbox) {
        let lingers = |(_, object): &(Key, Object)| match object {
            Object::Pod(pod) => pod.phase != Phase::Finished && view.is_waited_for(pod),
            Object::Unreadable(pod) => pod.node.is_some() && deadline.is_none_or(|deadline| view.now < deadline),
            _ => false,
        };
        let check = match reply {
            KubeReply::Done(pods) if !pods.iter().any(lingers) => LivePodCheck::EmptySince(view.now),
            _ => LivePodCheck::RetryAt(view.now + POD_CHECK_RETRY),
        };
        self.by_node.insert(node.clone(), check);
        out.enqueue(Task::Node(node));
    }

    pub fn forget(&mut self, node: &Key) {
        self.by_node.remove(node);
    }
}

/// Reads all nodes, before an instance is terminated without a drain. Pods can land on a node as soon as it joins, or as
/// soon as another leader has registered it.
#[derive(Default)]
pub struct LiveNodeCheck {
    is_asking: bool,
    /// Until when the last answer stands, and no other read is made.
    next_read: Time,
    /// The provider IDs of the nodes that the watch had not shown, or not as open. It is `None` if the read failed.
    unseen: Option<BTreeSet<String>>,
    /// The claims that wait for the answer.
    waiting: BTreeSet<Key>,
}

impl LiveNodeCheck {
    pub fn confirms_absence(&self, provider_id: &str, now: Time) -> bool {
        now < self.next_read && self.unseen.as_ref().is_some_and(|unseen| !unseen.contains(provider_id))
    }

    pub fn request(&mut self, claim: &Key, out: &mut Outbox) {
        if out.wait_until(self.next_read, Task::Claim(claim.clone())) {
            return;
        }
        self.waiting.insert(claim.clone());
        if !self.is_asking {
            self.is_asking = true;
            out.ask_kube(KubeCall::List { kind: Kind::Node, node: None }, KubePending::NodesForTermination);
        }
    }

    pub fn on_reply(&mut self, reply: &KubeReply, view: View, out: &mut Outbox) {
        let unseen_id = |(key, object): &(Key, Object)| {
            let id = object.provider_id()?;
            let is_open = !matches!(object, Object::Node(node) if has_unregistered_taint(node));
            let is_outdated = |known: &Arc<Node>| known.provider_id != id || is_open && has_unregistered_taint(known);
            view.cluster.nodes().get(key).is_none_or(is_outdated).then(|| id.to_owned())
        };
        self.unseen = match reply {
            KubeReply::Done(nodes) => Some(nodes.iter().filter_map(unseen_id).collect()),
            _ => None,
        };
        self.is_asking = false;
        self.next_read = view.now + NODE_CHECK_LIFETIME;
        for claim in std::mem::take(&mut self.waiting) {
            out.enqueue(Task::Claim(claim));
        }
    }
}
