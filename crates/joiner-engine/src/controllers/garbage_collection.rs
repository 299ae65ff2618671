//! Collects *orphans*, which are instances that have no claim, and claims that have no instance.
//!
//! Nothing is removed because of a single read. Two lists of instances must agree, and before an orphan is terminated,
//! the API server itself is asked for all claims and then for all nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{NodeClaim, Time};
use joiner_model::{Kind, Node, Object};

use crate::actions::claims::{delete_claim, fail_claim};
use crate::actions::instances::request_termination;
use crate::cloud::{CloudCall, CloudReply, CloudResult, Instance};
use crate::objects::launch_record::LaunchRecord;
use crate::outbox::Outbox;
use crate::outbox::pending::{CloudPending, KubePending};
use crate::outbox::queue::Task;
use crate::protocol::{KubeCall, KubeReply};
use crate::report::{Report, count, some_of};
use crate::state::State;
use crate::time::{minutes, seconds};
use crate::view::View;

const PERIOD: Duration = minutes(2);

/// The two reads that must agree are at least this far apart.
const SECOND_LOOK: Duration = seconds(30);

/// Another controller records its instance only after the launch, so a young instance is given this long.
const MIN_ORPHAN_AGE: Duration = minutes(2);

#[derive(Default)]
pub struct GarbageCollector {
    is_listing: bool,
    /// The provider IDs that the last list found on one side only, and since when.
    suspects: BTreeMap<String, Time>,
}

impl GarbageCollector {
    pub fn reconcile(&mut self, view: View, out: &mut Outbox) {
        if !self.is_listing && !out.wait_until(out.next_instance_list(), Task::CollectGarbage) {
            self.is_listing = true;
            out.ask_cloud(CloudCall::List { token: None }, CloudPending::InstanceList { asked_at: view.now });
        }
    }

    pub fn on_instances(&mut self, asked_at: Time, result: CloudResult, state: &mut State, out: &mut Outbox) {
        self.is_listing = false;
        out.list_instances_after(if result.is_ok() { PERIOD } else { SECOND_LOOK });
        match result {
            Ok(CloudReply::Instances(instances)) => self.compare(asked_at, instances, state, out),
            Ok(_) => {}
            Err(error) => out.report_throttled(Report::error("could not list instances").detail(error.failure.message)),
        }
    }

    fn compare(&mut self, asked_at: Time, instances: Vec<Instance>, state: &mut State, out: &mut Outbox) {
        let (live, dead): (Vec<Instance>, Vec<Instance>) = instances.into_iter().partition(|instance| instance.is_live);
        store_instances(asked_at, live, state, out);
        let lost = lost_claims(&dead, asked_at, state.view());
        let mut orphans = unclaimed(state.supply.instances.iter(), state.cluster.claims().values());
        state.supply.instances.set_orphans(orphans.len());

        let before = std::mem::take(&mut self.suspects);
        let suspects = orphans
            .iter()
            .map(|instance| &instance.provider_id)
            .chain(lost.iter().map(|claim| &claim.status.provider_id));
        self.suspects = suspects.map(|id| (id.clone(), before.get(id).copied().unwrap_or(state.now))).collect();
        let is_confirmed = |id: &String| before.get(id).is_some_and(|since| asked_at >= *since + SECOND_LOOK);
        if !self.suspects.keys().all(is_confirmed) {
            out.list_instances_after(SECOND_LOOK);
        }
        if state.view().is_paused() || state.view().is_collection_in_doubt() {
            return;
        }

        for claim in lost.iter().filter(|claim| is_confirmed(&claim.status.provider_id)) {
            delete_lost_claim(claim, state, out);
        }
        if orphans.len() > state.settings.max_orphans {
            return report_too_many(&orphans, state.view(), out);
        }
        orphans.retain(|instance| {
            is_confirmed(&instance.provider_id)
                && instance.launched.is_some_and(|launched| asked_at >= launched + MIN_ORPHAN_AGE)
        });
        if !orphans.is_empty() {
            out.ask_kube(KubeCall::List { kind: Kind::NodeClaim, node: None }, KubePending::ClaimsForOrphans(orphans));
        }
    }
}

/// A change of an instance may show that its node has drifted, or that its reservation has ended.
fn store_instances(asked_at: Time, live: Vec<Instance>, state: &mut State, out: &mut Outbox) {
    let before = state.supply.instances.replace(asked_at, live);
    for instance in state.supply.instances.iter() {
        if before.get(&instance.provider_id) != Some(instance) || instance.machine.reservation.is_some() {
            out.enqueue_claims(state.cluster.claims_with(&instance.provider_id));
        }
    }
    let view = state.view();
    out.enqueue_claims(
        view.cluster.claims().values().filter(|claim| !claim.is_registered() && view.is_unlisted(claim)),
    );
}

/// Finds the claims whose instance is dead, or should have been listed and was not. A Ready node outweighs the list.
fn lost_claims(dead: &[Instance], asked_at: Time, view: View) -> Vec<Arc<NodeClaim>> {
    let dead: BTreeSet<&String> = dead.iter().map(|instance| &instance.provider_id).collect();
    let is_lost = |claim: &&Arc<NodeClaim>| {
        let id = &claim.status.provider_id;
        let should_show = claim.is_launched() && asked_at >= view.listed_by(claim);
        let is_missing = dead.contains(id) || should_show && view.supply.instances.get(id).is_none();
        is_missing
            && !claim.metadata.is_deleting()
            && !view.is_shifted(claim)
            && !view.cluster.nodes_with(id).any(|node| node.ready)
    };
    view.cluster.claims().values().filter(is_lost).cloned().collect()
}

/// Finds the instances that no claim records, or may be about to record.
fn unclaimed<'a>(
    instances: impl Iterator<Item = &'a Instance>,
    claims: impl Iterator<Item = &'a Arc<NodeClaim>>,
) -> Vec<Instance> {
    let mut provider_ids: BTreeSet<&String> = BTreeSet::new();
    let mut tokens: BTreeSet<String> = BTreeSet::new();
    for claim in claims {
        if claim.is_launched() {
            provider_ids.insert(&claim.status.provider_id);
        } else if let Some(record) = LaunchRecord::of(claim) {
            tokens.insert(record.token);
        }
    }
    let is_claimed = |instance: &Instance| {
        provider_ids.contains(&instance.provider_id)
            || instance.token.as_ref().is_some_and(|token| tokens.contains(token))
    };
    instances.filter(|instance| !is_claimed(instance)).cloned().collect()
}

fn delete_lost_claim(claim: &NodeClaim, state: &mut State, out: &mut Outbox) {
    let message = format!("its instance {} is gone", claim.status.provider_id);
    if claim.is_registered() {
        delete_claim(
            claim,
            "garbage_collected",
            Report::info("garbage collecting nodeclaim").detail(message),
            state.view(),
            out,
        );
    } else {
        let message = format!("{message} before it joined; a volume's KMS key that the role cannot use does that");
        fail_claim(claim, "garbage_collected", message, state, out);
    }
}

fn report_too_many(orphans: &[Instance], view: View, out: &mut Outbox) {
    let found = orphans.len();
    let names = some_of(orphans.iter().map(|instance| &instance.provider_id));
    let mut report = Report::error("too many orphaned instances").detail(format!(
        "{found} instances have no NodeClaim ({names}), as after a restore of etcd. None is removed: restore the claims, or raise --max-orphans to {found}"
    ));
    // An Event needs some object to be about.
    if let Some(class) = view.cluster.classes().values().next() {
        report = report.about(view.class_kind(), &class.metadata).event("CollectionStopped");
    }
    out.report_throttled(report);
}

/// The reply is a consistent read of all claims.
pub fn on_claims(suspects: &[Instance], reply: &KubeReply, view: View, out: &mut Outbox) {
    let KubeReply::Done(listed) = reply else { return };
    let mut claims: Vec<&Arc<NodeClaim>> = view.cluster.claims().values().collect();
    for (_, object) in listed {
        match object {
            Object::Claim(claim) => claims.push(claim),
            Object::Unreadable(claim) if !claim.is_foreign(view.provider()) => return,
            _ => {}
        }
    }
    let mut without_node = Vec::new();
    for Instance { provider_id, .. } in unclaimed(suspects.iter(), claims.into_iter()) {
        match view.cluster.nodes_with(&provider_id).next() {
            Some(node) => drain_orphan(node, out),
            None => without_node.push(provider_id),
        }
    }
    // The watch may not have shown a node that has pods by now.
    if !without_node.is_empty() {
        out.ask_kube(KubeCall::List { kind: Kind::Node, node: None }, KubePending::NodesForOrphans(without_node));
    }
}

/// The node is deleted under the finalizer. Once it has gone, its instance is an orphan with no node.
fn drain_orphan(node: &Node, out: &mut Outbox) {
    if !node.metadata.is_deleting() {
        out.list_instances_soon();
    }
    let report = Report::error("draining orphaned node").about_node(node).event("Orphaned");
    let detail = format!("no NodeClaim records its instance {}", node.provider_id);
    out.delete_node_with_drain(node, vec![report.detail(detail).into()]);
}

/// The reply is a consistent read of all nodes.
pub fn on_nodes(orphans: &[String], reply: &KubeReply, state: &mut State, out: &mut Outbox) {
    let KubeReply::Done(nodes) = reply else { return };
    for provider_id in orphans.iter().filter(|id| nodes.iter().all(|(_, node)| node.provider_id() != Some(id))) {
        out.emit(Report::info("garbage collecting instance").field("provider-id", provider_id));
        out.emit(count("joiner_orphans_terminated_total", &[]));
        // The list has just shown it running, whatever earlier reads made of it.
        state.in_flight.terminations.forget(provider_id);
        request_termination(provider_id, None, state, out);
    }
}
