//! Keeps a new node shut to ordinary pods for a moment: until its DaemonSets' pods have their room, and until steering
//! opens its plan.
//!
//! The hold is a taint, which Karpenter would lift too. If some DaemonSet does not tolerate that taint, it is a cordon,
//! which every DaemonSet tolerates. Holds live in memory, so a new process opens every node that it finds held.

use std::collections::BTreeMap;
use std::time::Duration;

use joiner_api::{NodeClaim, Taint, TaintEffect, Time, keys};
use joiner_model::{Key, Kind, Node, Pod, is_ephemeral, tolerates};

use crate::agenda::{Task, seconds};
use crate::{Engine, names};

/// From registration, whatever else happens. A node may need some pod that Joiner knows nothing of.
const MAX_HOLD: Duration = seconds(45);
/// How long a node that could take other pods waits for those of its DaemonSets.
const MAX_DAEMON_WAIT: Duration = seconds(10);

/// By claim.
pub type Holds = BTreeMap<Key, Hold>;

pub struct Hold {
    until: Time,
    /// `None` until the hold is all that keeps pods off the node.
    daemons_until: Option<Time>,
}

/// Whether the node is Ready, and has lost the taints that it started with.
fn has_started(claim: &NodeClaim, node: &Node) -> bool {
    let is_startup = |taint| claim.spec.startup_taints.iter().any(|listed| listed.same_as(taint));
    node.ready && !node.taints.iter().any(|taint| is_ephemeral(taint) || is_startup(taint))
}

fn is_kept_out_by_taints(daemon: &Pod) -> bool {
    !tolerates(&daemon.spec.tolerations, &names::hold_taint())
}

pub fn lift_hold(node: &mut Node) {
    node.taints.retain(|taint| !names::is_hold(taint));
    if node.metadata.annotations.remove(names::HELD_UNTIL).is_some() {
        node.cordoned = false;
        node.taints.retain(|taint| !taint.same_as(&names::cordon_taint()));
    }
}

impl Engine {
    /// Shuts a node that is about to be registered, if there is a reason to.
    pub(crate) fn begin_hold(&mut self, key: &Key, claim: &NodeClaim, node: &mut Node) {
        if node.cordoned || self.is_stopping || !self.is_gated(key) && !self.awaits_daemon(claim) {
            return;
        }
        let fresh = Hold { until: self.now + MAX_HOLD, daemons_until: None };
        let until = self.provisioning.holds.entry(key.clone()).or_insert(fresh).until;
        // A DaemonSet's selector is not asked, because the label that it wants may arrive later.
        let needs_cordon =
            |daemon: &Pod| is_kept_out_by_taints(daemon) && daemon.spec.repelled_by(&claim.spec.taints).is_none();
        if self.daemons().iter().any(|daemon| needs_cordon(daemon)) {
            node.cordoned = true;
            node.metadata.annotations.insert(names::HELD_UNTIL.into(), until.to_string());
        } else if !node.taints.iter().any(|taint| taint.same_as(&names::hold_taint())) {
            node.taints.push(names::hold_taint());
        }
    }

    /// Whether a DaemonSet's pod has yet to come, and could lose its room to other pods. One that tolerates all the
    /// taints of a starting node comes before them in any case.
    fn awaits_daemon(&self, claim: &NodeClaim) -> bool {
        let mut daemons = self.daemons();
        let unregistered = Taint::new(keys::UNREGISTERED_TAINT, TaintEffect::NoExecute);
        daemons.retain(|daemon| {
            is_kept_out_by_taints(daemon)
                || !tolerates(&daemon.spec.tolerations, &unregistered)
                || daemon.spec.repelled_by(&claim.spec.startup_taints).is_some()
        });
        !daemons.is_empty()
            && self.bare_host_of_claim(claim).is_some_and(|host| daemons.iter().any(|daemon| host.awaits(daemon)))
    }

    /// Ends the hold of a node if its time has come, and otherwise sets the timer for that.
    pub(crate) fn review_hold(&mut self, claim: &NodeClaim, node: &Node) {
        let key = Key::from(&claim.metadata);
        let Some(hold) = self.provisioning.holds.get_mut(&key).filter(|_| names::is_held(node)) else { return };
        if has_started(claim, node) {
            hold.daemons_until.get_or_insert(self.now + MAX_DAEMON_WAIT);
        }
        let (until, daemons_until) = (hold.until, hold.daemons_until.unwrap_or(Time::NEVER));
        let ends = if self.is_stopping {
            self.now
        } else if self.is_gated(&key) {
            until
        } else if self.awaits_daemon(claim) {
            until.min(daemons_until)
        } else {
            self.now
        };
        if self.is_due(ends, Task::Node((&node.metadata).into())) {
            self.provisioning.holds.remove(&key);
        }
    }

    pub(crate) fn end_holds(&mut self, pool: &str) {
        let claims: Vec<Key> = self.cluster.claims_in(pool).map(|claim| (&claim.metadata).into()).collect();
        for claim in claims {
            if self.provisioning.holds.remove(&claim).is_some() {
                self.touch(Kind::NodeClaim, &claim);
            }
        }
    }
}
