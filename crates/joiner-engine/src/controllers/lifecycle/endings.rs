//! Deletes a claim with no regard to budgets, for an interruption, its expiry, or the end of its capacity reservation.
//! Each function returns whether it has taken over the claim.

use joiner_api::{Labels, NodeClaim, Time, keys, parse_duration};
use joiner_model::{CapacityType, Kind, Node};

use crate::actions::claims::delete_claim;
use crate::actions::notices::{instance_id, take_notice};
use crate::objects::claims::{INITIALIZATION_TIMEOUT, MIN_WORKING_LIFE, class_name, reservation_of};
use crate::outbox::Outbox;
use crate::outbox::queue::Task;
use crate::report::Report;
use crate::state::State;
use crate::time::minutes;
use crate::view::View;

pub fn end_if_interrupted(claim: &NodeClaim, state: &mut State, out: &mut Outbox) -> bool {
    if let Some(notice) = state.in_flight.interruptions.take_early(instance_id(claim, state.provider())) {
        take_notice(claim, notice, state, out);
    }
    let Some(notice) = state.in_flight.interruptions.notice_of(claim) else { return false };
    let report = Report::error("deleting interrupted nodeclaim")
        .event("TerminatingOnInterruption")
        .detail(notice.description(state.provider()));
    let mut on_success = vec![state.view().about_claim_and_node(claim, report).into()];
    on_success.extend(state.view().count_disruption(claim, notice.metric_name()));
    out.delete(Kind::NodeClaim, &claim.metadata, on_success);
    true
}

pub fn end_if_expired(claim: &NodeClaim, view: View, out: &mut Outbox) -> bool {
    let Some(expiry) = expiry(claim) else { return false };
    if out.wait_until(expiry, Task::claim(claim)) || view.unreadable_part_of(claim).is_some() {
        return false;
    }
    if view.unknown_protection(claim).is_some() {
        out.enqueue_after(minutes(1), Task::claim(claim));
        return false;
    }
    delete_claim(claim, "expired", Report::info("deleting expired nodeclaim"), view, out);
    true
}

/// A claim that has not registered does not expire, since it has a deadline of its own.
fn expiry(claim: &NodeClaim) -> Option<Time> {
    let lifetime = parse_duration(claim.spec.expire_after.as_deref()?)?;
    let conditions = &claim.status.conditions;
    let overdue = conditions.true_since("Registered").map(|since| since + INITIALIZATION_TIMEOUT);
    let started = conditions.true_since("Initialized").or(overdue)?;
    Some((claim.metadata.created() + lifetime).max(started + MIN_WORKING_LIFE))
}

/// Deletes a claim whose capacity block is ending, and relabels one whose instance runs on demand now.
pub fn follow_reservation(claim: &NodeClaim, view: View, out: &mut Outbox) -> bool {
    let Some(id) = reservation_of(claim, view.provider()).filter(|_| claim.is_launched()) else { return false };
    if let Some(class) = view.supply.class(class_name(claim)) {
        let mut listed = class.resolved().into_iter().flat_map(|resolved| &resolved.selected_reservations);
        match listed.find(|each| each.id == id) {
            Some(reservation) if reservation.is_expiring => {
                let report =
                    Report::info("deleting nodeclaim of an expiring capacity block").event("CapacityBlockExpiring");
                delete_claim(
                    claim,
                    "capacity_block_expired",
                    report.detail(format!("{id} ends within 40 minutes")),
                    view,
                    out,
                );
                return true;
            }
            None if !view.are_instances_newer_than_reservations(class) => out.list_instances_soon(),
            _ => {}
        }
    }
    let instance = view.supply.instances.get(&claim.status.provider_id);
    instance.is_some_and(|instance| instance.machine.capacity_type == CapacityType::OnDemand)
        && relabel_as_on_demand(claim, id, view, out)
}

fn relabel_as_on_demand(claim: &NodeClaim, reservation: &str, view: View, out: &mut Outbox) -> bool {
    let relabel = |labels: &mut Labels| {
        labels.retain(|key, _| !view.provider().labels.is_of_reservations(key));
        labels.insert(keys::CAPACITY_TYPE.into(), CapacityType::OnDemand.label().into());
    };
    // The node goes first. Once the claim is relabelled, nothing is left to show that the node must be.
    if let Some(node) = view.cluster.node_of(claim) {
        let mut next = Node::clone(node);
        relabel(&mut next.metadata.labels);
        if out.save_node(node, &next, Vec::new()) {
            return true;
        }
    }
    let mut next = claim.clone();
    relabel(&mut next.metadata.labels);
    let report = Report::info("reserved node runs on demand now").about_claim(claim);
    out.save_claim(claim, &next, vec![report.detail(format!("its reservation {reservation} has ended")).into()])
}
