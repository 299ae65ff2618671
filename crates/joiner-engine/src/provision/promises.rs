//! A pod that was planned onto a starting node keeps that place from pass to pass. Solving again from nothing might not
//! find the same tight packing, and would buy nodes that are not needed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use joiner_api::{NodeClaim, Time};
use joiner_model::{Host, Key, Pod, Resources};
use rustc_hash::FxHashMap;

use crate::agenda::{Task, backoff, minutes};
use crate::{Engine, Report, names};

/// Beyond so many promises none gets an Event, which would be dropped anyway.
const MAX_ANNOUNCED: usize = 2000;

#[derive(Default)]
pub struct Promises {
    claim_by_pod: FxHashMap<Key, Key>,
    pub(super) pods_by_claim: BTreeMap<Key, BTreeSet<Key>>,
    /// Claims whose record of pods this process wrote or has read.
    adopted: BTreeSet<Key>,
    /// By fingerprint.
    futile: BTreeMap<u32, Futile>,
}

/// Launches in a row whose nodes took no pod of one fingerprint.
#[derive(Default)]
struct Futile {
    launches: u32,
    last: Time,
    cause: Option<String>,
}

impl Promises {
    pub fn has(&self, pod: &Key) -> bool {
        self.claim_by_pod.contains_key(pod)
    }

    pub fn claim_of(&self, pod: &Key) -> Option<&Key> {
        self.claim_by_pod.get(pod)
    }

    pub fn pods_of(&self, claim: &Key) -> impl Iterator<Item = &Key> + use<'_> {
        self.pods_by_claim.get(claim).into_iter().flatten()
    }

    pub fn forget_refusals(&mut self) {
        self.futile.clear();
    }

    /// Those whose cause is unknown keep their back-off.
    pub fn forget_explained_refusals(&mut self) {
        self.futile.retain(|_, futile| futile.cause.is_none());
    }

    fn withdraw(&mut self, pod: &Key) -> Option<Key> {
        let claim = self.claim_by_pod.remove(pod)?;
        if self.pods_by_claim.get_mut(&claim).is_some_and(|pods| pods.remove(pod) && pods.is_empty()) {
            self.pods_by_claim.remove(&claim);
        }
        Some(claim)
    }
}

/// When the next launch may follow so many in a row that were of no use. One alone causes no pause.
pub fn futile_pause_end(launches: u32, last: Time) -> Time {
    if launches < 2 { Time::default() } else { last + backoff(launches - 1, minutes(2), minutes(15)) }
}

pub fn write_counts(counts: &BTreeMap<u32, usize>) -> String {
    counts.iter().map(|(fingerprint, count)| format!("{fingerprint:x}:{count}")).collect::<Vec<_>>().join(",")
}

pub fn read_counts(claim: &NodeClaim) -> BTreeMap<u32, usize> {
    let entries =
        claim.metadata.annotation(names::PODS).unwrap_or_default().split(',').filter_map(|entry| entry.split_once(':'));
    entries
        .filter_map(|(fingerprint, count)| Some((u32::from_str_radix(fingerprint, 16).ok()?, count.parse().ok()?)))
        .collect()
}

impl Engine {
    pub(crate) fn promise(&mut self, pod: &Pod, claim: &Key) {
        let promises = &mut self.provisioning.promises;
        promises.withdraw(&pod.key);
        promises.claim_by_pod.insert(pod.key.clone(), claim.clone());
        promises.pods_by_claim.entry(claim.clone()).or_default().insert(pod.key.clone());
        promises.adopted.insert(claim.clone());
        self.agenda.now(Task::Steer);
        if pod.node.is_none() && self.provisioning.promises.claim_by_pod.len() <= MAX_ANNOUNCED {
            self.emit(
                Report::debug("planned pod")
                    .about_pod(pod)
                    .event("Nominated")
                    .detail(format!("Pod should schedule on: nodeclaim/{claim}")),
            );
        }
    }

    pub(super) fn follow_promised_pod(&mut self, old: &Pod, new: Option<&Pod>) {
        let promises = &mut self.provisioning.promises;
        let was_bound = old.node.is_none() && new.is_some_and(|pod| pod.node.is_some());
        if was_bound && !promises.futile.is_empty() {
            promises.futile.remove(&old.fingerprint());
        }
        if !promises.has(&old.key) {
            return;
        }
        if new.is_some_and(|pod| pod.uid == old.uid && pod.node == old.node && pod.is_reschedulable()) {
            if new.is_some_and(|pod| pod.nominated != old.nominated) {
                self.steer_soon();
            }
        } else if let Some(claim) = promises.withdraw(&old.key).filter(|_| was_bound) {
            self.note_binding(&claim);
        }
    }

    /// Withdraws the promises that their claims can no longer keep.
    pub(crate) fn review_promises(&mut self) {
        let (cluster, promises) = (&self.cluster, &self.provisioning.promises);
        let mut broken: Vec<Key> = Vec::new();
        for (claim, pods) in &promises.pods_by_claim {
            let claim =
                cluster.claims.get(claim).filter(|claim| !claim.metadata.is_deleting() && !self.is_overdue(claim));
            let has_place = |pod: &Pod| {
                pod.node
                    .as_deref()
                    .and_then(|name| cluster.nodes.get(&name.into()))
                    .is_some_and(|node| !self.is_leaving(node))
            };
            broken.extend(
                pods.iter()
                    .filter(|pod| claim.is_none() || cluster.pods.get(*pod).is_none_or(|pod| has_place(pod)))
                    .cloned(),
            );
        }
        let promises = &mut self.provisioning.promises;
        for pod in &broken {
            promises.withdraw(pod);
        }
        promises.adopted.retain(|claim| cluster.claims.contains_key(claim));
        promises.futile.retain(|_, futile| self.now < futile.last + minutes(120));
    }

    /// Withdraws a claim's promises if its node turns out smaller than planned, or other pods have taken the room.
    pub(crate) fn withdraw_if_overbooked(&mut self, key: &Key) -> bool {
        let host = self.cluster.claims.get(key).and_then(|claim| self.host_of_claim(claim)).unwrap_or_default();
        let is_overbooked =
            !host.pods.iter().map(|pod| &pod.spec.requests).sum::<Resources>().fits_in(&host.allocatable);
        if is_overbooked {
            self.release_promises(key);
        }
        is_overbooked
    }

    /// After a restart, gives pods the places that the claims of an earlier process recorded for their like.
    pub(super) fn adopt_promises(&mut self, pods: &mut Vec<Arc<Pod>>) {
        let is_unread = |(key, claim): &(&Key, &Arc<NodeClaim>)| {
            let is_recent =
                claim.status.conditions.true_since("Initialized").is_none_or(|since| self.now < since + minutes(1));
            is_recent
                && !self.provisioning.promises.adopted.contains(*key)
                && !claim.metadata.is_deleting()
                && !self.is_overdue(claim)
        };
        let unread: Vec<Arc<NodeClaim>> =
            self.cluster.claims.iter().filter(is_unread).map(|(_, claim)| claim.clone()).collect();
        if unread.is_empty() {
            return;
        }
        let mut alike: BTreeMap<u32, Vec<Arc<Pod>>> = BTreeMap::new();
        pods.iter().for_each(|pod| alike.entry(pod.fingerprint()).or_default().push(pod.clone()));
        let mut starting = Vec::new();
        for claim in unread {
            let (key, mut counts) = (Key::from(&claim.metadata), read_counts(&claim));
            self.provisioning.promises.adopted.insert(key.clone());
            let Host { pods: present, allocatable, .. } = self.bare_host_of_claim(&claim).unwrap_or_default();
            present.iter().for_each(|pod| {
                counts.get_mut(&pod.fingerprint()).into_iter().for_each(|count| *count = count.saturating_sub(1))
            });
            let mut used: Resources = present.iter().map(|pod| &pod.spec.requests).sum();
            for (fingerprint, count) in counts {
                let waiting = alike.entry(fingerprint).or_default();
                for pod in waiting.split_off(waiting.len().saturating_sub(count)) {
                    used += &pod.spec.requests;
                    if used.fits_in(&allocatable) || !claim.is_launched() {
                        self.promise(&pod, &key);
                    }
                }
            }
            starting.extend((!claim.is_registered()).then_some(key));
        }
        self.open_together(starting);
        pods.retain(|pod| !self.provisioning.promises.has(&pod.key));
    }

    /// Ends a claim's promises once the scheduler has had its chance. Returns the pods that it did not bind.
    pub(super) fn release_promises(&mut self, key: &Key) -> Vec<Arc<Pod>> {
        let promised: Vec<Key> = self.provisioning.promises.pods_of(key).cloned().collect();
        promised.iter().for_each(|pod| drop(self.provisioning.promises.withdraw(pod)));
        let left: Vec<Arc<Pod>> = promised
            .iter()
            .filter_map(|pod| self.cluster.pods.get(pod))
            .filter(|pod| pod.needs_node())
            .cloned()
            .collect();
        let Some((claim, node)) =
            self.cluster.claims.get(key).and_then(|claim| Some((claim.clone(), self.cluster.node_of(claim)?.clone())))
        else {
            return left;
        };
        let is_unused = !self.cluster.pods_on(&node.metadata.name).any(|pod| pod.is_reschedulable());
        let planned = read_counts(&claim);
        let refused: BTreeMap<u32, &Arc<Pod>> = left
            .iter()
            .map(|pod| (pod.fingerprint(), pod))
            .filter(|(fingerprint, _)| planned.contains_key(fingerprint))
            .collect();
        for (fingerprint, pod) in refused {
            let cause = self.learn_from_refusal(&claim, &node, pod);
            let futile = self.provisioning.promises.futile.entry(fingerprint).or_default();
            // The nodes of one plan fail together, and count once.
            if is_unused && futile.last < claim.metadata.created() + crate::agenda::seconds(1) {
                *futile = Futile { launches: futile.launches + 1, last: self.now, cause };
            }
        }
        left
    }

    /// Whether nodes were launched for such a pod in vain so often that the next must wait.
    pub(super) fn is_held_off(&mut self, pod: &Pod) -> bool {
        let futile = &self.provisioning.promises.futile;
        let Some(futile) = (!futile.is_empty())
            .then(|| futile.get(&pod.fingerprint()))
            .flatten()
            .filter(|futile| futile.launches >= 2)
        else {
            return false;
        };
        let until = futile_pause_end(futile.launches, futile.last);
        let cause = futile.cause.as_deref().unwrap_or("see the scheduler's own FailedScheduling event for its reason");
        let detail = format!(
            "the scheduler refused the last {} nodes launched for it, so no more are before {until}: {cause}",
            futile.launches
        );
        if self.now < until {
            self.remind(
                Report::error("could not schedule pod")
                    .about_pod(pod)
                    .event("FailedScheduling")
                    .field("reason", "FutileLaunches")
                    .detail(detail),
            );
        }
        self.now < until
    }
}
