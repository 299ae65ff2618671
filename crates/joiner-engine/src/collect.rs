//! Collects instances that have no claim, and claims that have no instance. Nothing goes on the word of one read.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{NodeClaim, Time};
use joiner_model::{Key, Kind, Node, Object};

use crate::agenda::{Task, minutes, seconds};
use crate::cloud::{CloudCall, CloudReply, Instance};
use crate::launch::{Stamp, VISIBILITY_LAG};
use crate::report::{count, some_of};
use crate::{Engine, KubeCall, KubeReply, Report};

const PERIOD: Duration = minutes(2);
/// The least time between the two reads that must agree.
const SECOND_LOOK: Duration = seconds(30);

#[derive(Default)]
pub struct Collector {
    next_list: Time,
    is_busy: bool,
    /// Provider IDs that the last list found on one side only, and since when.
    suspects: BTreeMap<String, Time>,
    pub orphans: usize,
    /// The live instances of the last list.
    pub instances: BTreeMap<String, Instance>,
    /// When that was asked for.
    pub listed_at: Time,
}

impl Engine {
    pub(crate) fn collect_soon(&mut self) {
        self.collector.next_list = self.collector.next_list.min(self.now + seconds(5));
        self.agenda.now(Task::Collect);
    }

    pub(crate) fn collect(&mut self) {
        if self.collector.is_busy || !self.is_due(self.collector.next_list, Task::Collect) {
            return;
        }
        self.collector.is_busy = true;
        let asked = self.now;
        self.ask_cloud(CloudCall::List { token: None }, move |engine, result| {
            engine.collector.is_busy = false;
            engine.collector.next_list = engine.now + if result.is_ok() { PERIOD } else { SECOND_LOOK };
            engine.agenda.now(Task::Collect);
            match result {
                Ok(CloudReply::Instances(instances)) => engine.compare(asked, instances),
                Ok(_) => {}
                Err(error) => engine.remind(Report::error("could not list instances").detail(error.failure.message)),
            }
        });
    }

    fn compare(&mut self, asked: Time, instances: Vec<Instance>) {
        self.collector.listed_at = asked;
        let (live, dead): (Vec<Instance>, Vec<Instance>) = instances.into_iter().partition(|instance| instance.is_live);
        let known = std::mem::replace(
            &mut self.collector.instances,
            live.into_iter().map(|instance| (instance.provider_id.clone(), instance)).collect(),
        );
        // Its subnet or groups may show that a node has drifted.
        for (id, _) in self
            .collector
            .instances
            .iter()
            .filter(|(id, instance)| known.get(*id) != Some(instance) || instance.machine.reservation.is_some())
        {
            self.cluster.claims_with(id).for_each(|claim| self.agenda.now(Task::Claim((&claim.metadata).into())));
        }
        let dead: BTreeSet<String> = dead.into_iter().map(|instance| instance.provider_id).collect();
        let is_lost = |claim: &&Arc<NodeClaim>| {
            let id = &claim.status.provider_id;
            let should_show =
                claim.status.conditions.true_since("Launched").is_some_and(|since| asked >= since + 2 * VISIBILITY_LAG);
            let is_missing = dead.contains(id) || should_show && !self.collector.instances.contains_key(id);
            is_missing
                && !claim.metadata.is_deleting()
                && !self.is_shifted(claim)
                && !self.cluster.nodes_with(id).any(|node| node.ready)
        };
        let lost: Vec<Arc<NodeClaim>> = self.cluster.claims.values().filter(is_lost).cloned().collect();
        let mut orphans = unclaimed(self.collector.instances.values(), self.cluster.claims.values());
        let before = std::mem::take(&mut self.collector.suspects);
        let suspects = orphans
            .iter()
            .map(|instance| &instance.provider_id)
            .chain(lost.iter().map(|claim| &claim.status.provider_id));
        self.collector.suspects =
            suspects.map(|id| (id.clone(), before.get(id).copied().unwrap_or(self.now))).collect();
        let is_confirmed = |id: &String| before.get(id).is_some_and(|since| asked >= *since + SECOND_LOOK);
        if !self.collector.suspects.keys().all(is_confirmed) {
            self.collector.next_list = self.now + SECOND_LOOK;
        }
        self.collector.orphans = orphans.len();
        if self.is_paused() || self.is_collection_in_doubt() {
            return;
        }
        for claim in lost.iter().filter(|claim| is_confirmed(&claim.status.provider_id)) {
            let message = format!("its instance {} is gone", claim.status.provider_id);
            if claim.is_registered() {
                self.give_up(claim, "garbage_collected", Report::info("garbage collecting nodeclaim").detail(message));
            } else {
                self.fail(
                    claim,
                    "garbage_collected",
                    format!("{message} before it joined; a volume's KMS key that the role cannot use does that"),
                );
            }
        }
        if orphans.len() > self.settings.max_orphans {
            return self.raise_orphan_alarm(&orphans);
        }
        // Another controller records its instance only after the launch, so a young one is given time.
        orphans.retain(|instance| {
            is_confirmed(&instance.provider_id)
                && instance.launched.is_some_and(|launched| asked >= launched + minutes(2))
        });
        if !orphans.is_empty() {
            self.ask_kube(KubeCall::List { kind: Kind::NodeClaim, node: None }, move |engine, reply| {
                if let KubeReply::Done(claims) = reply {
                    engine.confirm_orphans(&orphans, &claims);
                }
            });
        }
    }

    /// `listed` is a consistent read of all claims.
    fn confirm_orphans(&mut self, orphans: &[Instance], listed: &[(Key, Object)]) {
        let mut claims: Vec<&Arc<NodeClaim>> = self.cluster.claims.values().collect();
        for (_, object) in listed {
            match object {
                Object::Claim(claim) => claims.push(claim),
                Object::Unreadable(claim) if !claim.is_foreign => return,
                _ => {}
            }
        }
        let mut without_node = Vec::new();
        for Instance { provider_id, .. } in unclaimed(orphans.iter(), claims.into_iter()) {
            let node = self.cluster.nodes_with(&provider_id).next().cloned();
            match node {
                Some(node) => self.drain_orphan(&node),
                None => without_node.push(provider_id),
            }
        }
        if without_node.is_empty() {
            return;
        }
        // The watch may not have shown a node that has pods by now.
        self.ask_kube(KubeCall::List { kind: Kind::Node, node: None }, move |engine, reply| {
            let KubeReply::Done(nodes) = reply else { return };
            without_node.retain(|id| nodes.iter().all(|(_, node)| node.provider_id() != Some(id)));
            for provider_id in without_node {
                engine.terminate_orphan(&provider_id);
            }
        });
    }

    fn raise_orphan_alarm(&mut self, orphans: &[Instance]) {
        let (found, names) = (orphans.len(), some_of(orphans.iter().map(|instance| &instance.provider_id)));
        let detail = format!(
            "{found} instances have no NodeClaim ({names}), as after a restore of etcd. None is removed: restore the claims, or raise --max-orphans to {found}"
        );
        let report = Report::error("too many orphaned instances").detail(detail);
        let class = self.cluster.classes.values().next().cloned();
        self.remind(class.map_or(report.clone(), |class| {
            report.about(Kind::EC2NodeClass, &class.metadata).event("CollectionStopped")
        }));
    }

    fn terminate_orphan(&mut self, provider_id: &str) {
        self.emit(Report::info("garbage collecting instance").field("provider-id", provider_id));
        self.emit(count("joiner_orphans_terminated_total", &[]));
        // The list has just shown it running, whatever earlier reads made of it.
        self.terminations.forget_instance(provider_id);
        self.is_gone(provider_id, None, true);
    }

    /// The node is deleted under the finalizer. Once it has gone, its instance is an orphan with no node.
    fn drain_orphan(&mut self, node: &Node) {
        if !node.metadata.is_deleting() {
            self.collect_soon();
        }
        let report = Report::error("draining orphaned node").about(Kind::Node, &node.metadata).event("Orphaned");
        let detail = format!("no NodeClaim records its instance {}", node.provider_id);
        self.delete_with_drain(node, vec![report.detail(detail).into()]);
    }
}

/// The instances that no claim records or may be about to.
fn unclaimed<'a>(
    instances: impl Iterator<Item = &'a Instance>,
    claims: impl Iterator<Item = &'a Arc<NodeClaim>>,
) -> Vec<Instance> {
    let marks = |claim: &Arc<NodeClaim>| {
        if claim.is_launched() {
            Some(claim.status.provider_id.clone())
        } else {
            Stamp::of(claim).map(|stamp| stamp.token)
        }
    };
    let known: BTreeSet<Key> = claims.filter_map(marks).map(|mark| mark.as_str().into()).collect();
    let is_known = |mark: &String| known.contains(&mark.as_str().into());
    instances
        .filter(|instance| !is_known(&instance.provider_id) && !instance.token.as_ref().is_some_and(is_known))
        .cloned()
        .collect()
}
