//! Models how kube-scheduler makes room for a pod that fits no node, by deleting pods of a lower priority.
//! PodDisruptionBudgets play no part in its choice here.

use std::cmp::Reverse;
use std::sync::Arc;

use joiner_model::{Host, Owner, Phase, Pod};

use crate::scheduler::Scheduler;
use crate::world::World;

pub struct Preemption {
    node: Arc<str>,
    victims: Vec<Arc<Pod>>,
}

impl Scheduler {
    /// The pods that must leave the host: first those that are terminating anyway, then the least important and the
    /// youngest.
    pub fn preemption_on(&self, pod: &Pod, host: &Host) -> Option<Preemption> {
        let is_lower = |other: &&Arc<Pod>| other.spec.priority < pod.spec.priority && other.owner != Owner::Node;
        let mut lower: Vec<&Arc<Pod>> = host.pods.iter().filter(is_lower).collect();
        if lower.is_empty() || pod.spec.never_preempts {
            return None;
        }
        lower.sort_by_key(|other| (other.deleted.is_none(), other.spec.priority, Reverse(other.created)));
        let mut emptier = host.clone();
        let mut victims = Vec::new();
        for victim in lower {
            emptier.pods.retain(|other| other.key != victim.key);
            victims.push(victim.clone());
            if self.fits(pod, &emptier) {
                return Some(Preemption { node: host.name.as_str().into(), victims });
            }
        }
        None
    }

    /// Chooses the node whose victims matter least, and then the one with the fewest.
    pub fn preemption_for(&self, pod: &Pod) -> Option<Preemption> {
        if !self.residents.may_have_lower_priority_than(pod) {
            return None;
        }
        let open = self.hosts.values().filter(|host| pod.spec.repelled_by(&host.taints).is_none());
        open.filter_map(|host| self.preemption_on(pod, host)).min_by_key(|preemption| {
            let running = || preemption.victims.iter().filter(|victim| victim.deleted.is_none());
            (running().map(|victim| victim.spec.priority).max(), running().count())
        })
    }
}

impl World {
    /// Ends a failed attempt to schedule the pod. It is nominated to the node of the preemption, or else to none.
    pub fn preempt(&mut self, pod: &Pod, preemption: Option<Preemption>) {
        for victim in preemption.iter().flat_map(|each| &each.victims).filter(|victim| victim.deleted.is_none()) {
            self.stop_pod(victim, None);
        }
        let nominated = preemption.map(|each| each.node);
        if pod.phase != Phase::Unschedulable || pod.nominated != nominated {
            self.store.put_pod(Pod { nominated, phase: Phase::Unschedulable, ..pod.clone() });
        }
    }
}
