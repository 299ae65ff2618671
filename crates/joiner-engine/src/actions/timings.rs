//! Reports how long pods take to start and conditions take to change. `observe` calls it for each change of an object,
//! and `view::gauges` has the matching gauges.

use joiner_api::{Condition, Meta};
use joiner_model::{Key, Kind, Object, Phase, Pod};

use crate::outbox::Outbox;
use crate::report::{Report, count, summary, timing};
use crate::state::State;
use crate::view::View;
use crate::view::gauges::conditions::{SeriesFamily, metadata_and_conditions};
use crate::view::gauges::pods::{dynamic_resources, is_ready};

pub fn time_pod(key: &Key, old: Option<&Pod>, new: Option<&Pod>, state: &mut State, out: &mut Outbox) {
    let (clocks, now) = (&mut state.in_flight.pod_clocks, state.now);
    let Some(pod) = new.filter(|pod| pod.is_active() && state.settings.observes_cluster_state) else {
        return clocks.stop(key);
    };
    if old.is_none_or(|old| old.uid != pod.uid) && pod.phase != Phase::Running {
        clocks.start(key, now);
    }
    let Some(clock) = clocks.get(key) else { return };
    if pod.node.is_some() && old.is_some_and(|old| old.node.is_none()) {
        out.emit(timing("karpenter_pods_bound_duration_seconds", &[dynamic_resources(pod)], now.since(pod.created)));
        if let Some(placed) = clock.placed {
            out.emit(timing(
                "karpenter_pods_provisioning_bound_duration_seconds",
                &[dynamic_resources(pod)],
                now.since(placed),
            ));
        }
    }
    if is_ready(pod) {
        clocks.stop(key);
        out.emit(summary("karpenter_pods_startup_duration_seconds", &[], now.since(pod.created)));
        if let Some(placed) = clock.placed {
            out.emit(timing("karpenter_pods_provisioning_startup_duration_seconds", &[], now.since(placed)));
        }
    }
}

pub fn time_decision(pod: &Pod, has_place: bool, state: &mut State, out: &mut Outbox) {
    let clocks = &mut state.in_flight.pod_clocks;
    if let Some(clock) = clocks.get(&pod.key).filter(|clock| !clock.is_decided) {
        out.emit(timing("karpenter_pods_scheduling_decision_duration_seconds", &[], state.now.since(clock.seen)));
    }
    clocks.note_decision(&pod.key, has_place, state.now);
}

/// Reports how the `new` object differs from the one that is still stored under its key.
pub fn report_transitions(kind: Kind, key: &Key, new: Option<&Object>, view: View, out: &mut Outbox) {
    if !view.settings.observes_cluster_state {
        return;
    }
    let old = view.cluster.whole(kind, key);
    let Some((meta, before)) = old.as_ref().and_then(metadata_and_conditions) else { return };
    let Some((_, after)) = new.and_then(metadata_and_conditions) else {
        return report_removal(kind, meta, view, out);
    };
    for condition in after.iter() {
        if let Some(was) = before.get(&condition.kind).filter(|was| was.status != condition.status) {
            report_transition(kind, meta, was, condition, view, out);
        }
    }
}

fn report_transition(kind: Kind, meta: &Meta, old: &Condition, new: &Condition, view: View, out: &mut Outbox) {
    let (from, to) = (old.status.as_str(), new.status.as_str());
    let lasted = new.last_transition_time.since(old.last_transition_time);
    for family in SeriesFamily::all_of(kind, meta, view.provider()) {
        let labels = family.labels_with(&[("type", &new.kind), ("status", to), ("reason", &new.reason)]);
        out.emit(count(format!("{}status_condition_transitions_total", family.prefix), &labels));
        let labels = family.labels_with(&[("type", &new.kind), ("status", from)]);
        out.emit(timing(format!("{}status_condition_transition_seconds", family.prefix), &labels, lasted));
    }
    let detail = format!("{} went from {from} to {to}, for the reason {}", new.kind, new.reason);
    out.emit(Report::debug(Report::TRANSITION).about(kind, meta).event(new.kind.clone()).detail(detail));
}

fn report_removal(kind: Kind, meta: &Meta, view: View, out: &mut Outbox) {
    let Some(deleted) = meta.deletion_timestamp else { return };
    for family in SeriesFamily::all_of(kind, meta, view.provider()) {
        out.emit(timing(
            format!("{}termination_duration_seconds", family.prefix),
            &family.labels_with(&[]),
            view.now.since(deleted),
        ));
    }
    for finalizer in &meta.finalizers {
        let report = Report::debug(Report::TRANSITION).about(kind, meta).event("Finalized");
        out.emit(report.detail(format!("{finalizer} was removed")));
    }
}
