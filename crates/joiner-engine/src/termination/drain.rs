//! Gets the pods off a node that is being deleted.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{NodeClaim, Time};
use joiner_model::{Key, Kind, Node, Object, Owner, Phase, Pod, tolerates};

use super::surge::Patience;
use crate::agenda::{Task, minutes, seconds};
use crate::report::{count, some_of};
use crate::{Engine, KubeCall, KubeReply, Report, names};

/// A pod this long past its grace period has a dead kubelet, and is not waited for.
const STUCK_AFTER: Duration = minutes(1);

/// A pod that tolerates the taint would only come back, and a static pod cannot leave.
pub fn is_evicted_by_drain(pod: &Pod) -> bool {
    pod.owner != Owner::Node && !tolerates(&pod.spec.tolerations, &names::disrupted_taint())
}

/// The largest pods must come back first, while there is still room for them in one piece. So a planned drain waits
/// half a second for each halving of size, which is long enough for a successor to be bound.
fn head_start_of_larger_pods(pod: &Pod) -> Duration {
    let size = pod.spec.requests.cpu + pod.spec.requests.memory / (1 << 22);
    let halvings = (32_000.0 / size.clamp(125, 32_000) as f64).log2();
    Duration::from_millis(125) * (4.0 * halvings) as u32
}

/// The read of a node's pods that ends its drain.
#[derive(Clone, Copy)]
pub(super) enum LastLook {
    Asked,
    Again(Time),
    /// Since when.
    Clear(Time),
}

impl Engine {
    /// Whether the API server itself shows nothing left to wait for. The watch may be behind.
    pub(super) fn is_surely_drained(&mut self, node: &Key, deadline: Option<Time>) -> bool {
        match self.terminations.last_looks.get(node).copied() {
            Some(LastLook::Clear(_)) => return true,
            Some(LastLook::Asked) => return false,
            Some(LastLook::Again(when)) if !self.is_due(when, Task::Node(node.clone())) => return false,
            _ => self.terminations.last_looks.insert(node.clone(), LastLook::Asked),
        };
        let node = node.clone();
        self.ask_kube(KubeCall::List { kind: Kind::Pod, node: Some(node.clone()) }, move |engine, reply| {
            let lingers = |(_, object): &(Key, Object)| match object {
                Object::Pod(pod) => pod.phase != Phase::Finished && engine.is_waited_for(pod),
                Object::Unreadable(pod) => pod.node.is_some() && deadline.is_none_or(|deadline| engine.now < deadline),
                _ => false,
            };
            let is_clear = matches!(reply, KubeReply::Done(pods) if !pods.iter().any(lingers));
            let look = if is_clear { LastLook::Clear(engine.now) } else { LastLook::Again(engine.now + seconds(2)) };
            engine.terminations.last_looks.insert(node.clone(), look);
            engine.agenda.now(Task::Node(node));
        });
        false
    }

    fn is_waited_for(&self, pod: &Pod) -> bool {
        is_evicted_by_drain(pod) && pod.deleted.is_none_or(|deleted| self.now <= deleted + STUCK_AFTER)
    }

    /// Evicts what may go now. Returns what the drain is waiting for, if anything.
    pub(super) fn drain(&mut self, node: &Node, claim: Option<&NodeClaim>, deadline: Option<Time>) -> Option<String> {
        let task = Task::Node((&node.metadata).into());
        let mut pods: Vec<Arc<Pod>> =
            self.cluster.pods_on(&node.metadata.name).filter(|pod| self.is_waited_for(pod)).cloned().collect();
        pods.sort_by_key(|pod| head_start_of_larger_pods(pod));
        let tier = |pod: &Pod| (pod.spec.critical, pod.is_daemon());
        let first_tier = pods.iter().map(|pod| tier(pod)).min();
        let mut blockers: BTreeSet<String> =
            self.cluster.unreadable_on(Kind::Pod, &node.metadata.name).map(ToString::to_string).collect();
        if !blockers.is_empty() && deadline.is_some_and(|deadline| self.is_due(deadline, task.clone())) {
            blockers.clear();
        }
        if pods.is_empty() && blockers.is_empty() {
            return None;
        }
        let reason = claim
            .and_then(|claim| claim.status.conditions.get("DisruptionReason"))
            .map_or("Forceful Termination", |found| &found.reason);
        let began = claim.and_then(|claim| self.disruption.draining_since(&claim.metadata.name));
        let patience = Patience::of(self.now, node, claim);
        for pod in &pods {
            let grace = seconds(pod.spec.grace_seconds.max(0).unsigned_abs());
            if let Some(deadline) = deadline.filter(|deadline| self.is_due(*deadline - grace, task.clone())) {
                self.delete_for_deadline(pod, deadline);
            } else if pod.deleted.is_none()
                && Some(tier(pod)) == first_tier
                && began.is_none_or(|began| self.is_due(began + head_start_of_larger_pods(pod), task.clone()))
            {
                blockers.extend(self.evict_unless_protected(pod, reason, patience, &task));
            }
            pod.deleted
                .into_iter()
                .for_each(|deleted| self.agenda.at(deleted + STUCK_AFTER + seconds(1), task.clone()));
        }
        if blockers.is_empty() {
            return Some("evicting pods".into());
        }
        let message = format!("blocked by {}", some_of(blockers));
        self.remind(
            Report::error("drain is blocked")
                .about(Kind::Node, &node.metadata)
                .event("FailedDraining")
                .detail(&message),
        );
        Some(message)
    }

    /// Returns what keeps the pod where it is.
    fn evict_unless_protected(
        &mut self,
        pod: &Arc<Pod>,
        reason: &str,
        patience: Patience,
        task: &Task,
    ) -> Option<String> {
        self.report_timed_protection(pod);
        match pod.protected_until() {
            Ok(Some(until)) if !self.is_due(until, task.clone()) => {
                return Some(format!("do-not-disrupt on pod {}", pod.key));
            }
            Err(value) => self.report_invalid_protection(pod, value),
            Ok(_) => {}
        }
        if self.delete_if_unwanted(pod) {
            return None;
        }
        if let Some(blocker) = self.advance_surge(pod, patience, task) {
            return Some(blocker);
        }
        let (evicted, reason) = (pod.clone(), reason.to_owned());
        self.write_then(
            Kind::Pod,
            &pod.key,
            KubeCall::Evict { key: pod.key.clone(), uid: pod.uid.to_string() },
            move |engine, reply| {
                let code = match reply {
                    KubeReply::Done(_) | KubeReply::Document(_) => 200,
                    KubeReply::Rejected { code, .. } => *code,
                    KubeReply::Unknown(_) => 500,
                };
                engine.emit(count("karpenter_pods_eviction_requests_total", &[("code", &code.to_string())]));
                match reply {
                    KubeReply::Done(_) => {
                        engine.emit(count("karpenter_pods_drained_total", &[("reason", &reason)]));
                        engine.emit(
                            Report::debug("evicted pod")
                                .about_pod(&evicted)
                                .event("Evicted")
                                .detail(format!("Evicted pod: {reason}")),
                        );
                    }
                    KubeReply::Rejected { code: 401 | 403, message } => {
                        engine.remind(Report::error("may not evict pods").detail(message))
                    }
                    _ => {}
                }
            },
        );
        let budgets: Vec<_> = self.cluster.supporting.budgets_of(pod).collect();
        let is_refused = budgets.len() > 1 || budgets.iter().any(|(_, budget)| budget.allowed <= 0);
        is_refused.then(|| format!("PodDisruptionBudget {}", some_of(budgets.iter().map(|(key, _)| key))))
    }

    pub(crate) fn report_timed_protection(&mut self, pod: &Pod) {
        let Some(until) = pod.protected_until().ok().flatten().filter(|until| *until != Time::NEVER) else { return };
        let (event, detail) = match self.now < until {
            true => ("DoNotDisruptUntil", format!("it is protected until {until}")),
            false => ("DoNotDisruptGracePeriodElapsed", format!("its protection ended at {until}")),
        };
        self.remind(Report::debug("pod has a timed protection").about_pod(pod).event(event).detail(detail));
    }

    pub(crate) fn report_invalid_protection(&mut self, pod: &Pod, value: &str) {
        let report =
            Report::error("invalid do-not-disrupt annotation").about_pod(pod).event("InvalidDoNotDisruptAnnotation");
        self.remind(report.detail(format!(
            "karpenter.sh/do-not-disrupt is {value:?}; write \"true\" or a duration such as \"30m\", or remove it"
        )));
    }

    fn delete_for_deadline(&mut self, pod: &Pod, deadline: Time) {
        // Never 0, which would let a StatefulSet start a twin while this pod still runs.
        let grace = deadline.since(self.now).as_secs().max(1);
        if pod.deleted.is_none_or(|ends| ends > deadline.max(self.now) + seconds(2)) {
            let call = KubeCall::Delete {
                kind: Kind::Pod,
                key: pod.key.clone(),
                uid: pod.uid.to_string(),
                grace_seconds: Some(grace as i64),
            };
            let report = Report::info("deleted pod for its node's deadline").about_pod(pod).event("Disrupted");
            self.write(
                Kind::Pod,
                &pod.key,
                call,
                vec![report.detail(format!("its node terminates at {deadline}; it has {grace} s to stop")).into()],
            );
        }
    }

    /// The attachments that will detach if given time.
    pub(super) fn attached_volumes(&self, node: &Node) -> Vec<Key> {
        let supporting = &self.cluster.supporting;
        let staying = self.cluster.pods_on(&node.metadata.name).filter(|pod| !self.is_waited_for(pod));
        let in_use: BTreeSet<&str> = staying.flat_map(|pod| supporting.storage.volume_names(pod)).collect();
        let here = supporting.attachments.iter().filter(|(_, each)| each.node == node.metadata.name);
        let unreadable = self.cluster.unreadable_on(Kind::VolumeAttachment, &node.metadata.name);
        here.filter(|(_, each)| each.volume.as_deref().is_some_and(|volume| !in_use.contains(volume)))
            .map(|(key, _)| key.clone())
            .chain(unreadable.map(|attachment| Key::from(&attachment.metadata)))
            .collect()
    }
}
