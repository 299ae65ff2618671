//! A read of all nodes, before an instance is terminated without a drain. The watch may be behind, and pods can land on
//! a node as soon as it joins.

use std::collections::BTreeSet;
use std::time::Duration;

use joiner_api::{NodeClaim, Time};
use joiner_model::{Key, Kind, Object};

use crate::agenda::{Task, seconds};
use crate::{Engine, KubeCall, KubeReply};

/// One read serves all the claims that ask within this time of its answer.
const FRESH_FOR: Duration = seconds(2);

#[derive(Default)]
pub(super) struct RollCall {
    is_asking: bool,
    next_read: Time,
    /// The provider IDs of the nodes that the watch had not shown; `None` if the read failed.
    unseen: Option<BTreeSet<String>>,
    waiting: BTreeSet<Key>,
}

impl Engine {
    pub(super) fn surely_has_no_node(&mut self, key: &Key, claim: &NodeClaim) -> bool {
        let state = &mut self.terminations.roll_call;
        if self.now < state.next_read {
            let is_absent = state.unseen.as_ref().is_some_and(|unseen| !unseen.contains(&claim.status.provider_id));
            if !is_absent {
                self.agenda.at(state.next_read, Task::Claim(key.clone()));
            }
            return is_absent;
        }
        state.waiting.insert(key.clone());
        if !std::mem::replace(&mut state.is_asking, true) {
            self.ask_kube(KubeCall::List { kind: Kind::Node, node: None }, Self::nodes_read);
        }
        false
    }

    fn nodes_read(&mut self, reply: KubeReply) {
        let unseen_id = |(key, object): (Key, Object)| {
            let id = object.provider_id()?;
            self.cluster.nodes.get(&key).is_none_or(|known| known.provider_id != id).then(|| id.to_owned())
        };
        let unseen = if let KubeReply::Done(nodes) = reply {
            Some(nodes.into_iter().filter_map(unseen_id).collect())
        } else {
            None
        };
        let fresh = RollCall { next_read: self.now + FRESH_FOR, unseen, ..RollCall::default() };
        for claim in std::mem::replace(&mut self.terminations.roll_call, fresh).waiting {
            self.agenda.now(Task::Claim(claim));
        }
    }
}
