//! Has the cloud resolve each node class, writes the class's status, and holds its finalizer until its claims are gone.
//! The answers are kept in `state::supply::classes`.

use std::sync::Arc;

use joiner_api::{Conditions, NodeClass, NodeClassStatus, Status};
use joiner_model::Key;

use crate::actions::catalogs::class_changed;
use crate::actions::claims::migrate_hash;
use crate::cloud::{CLUSTER_ANNOTATION, CloudCall, CloudReply, CloudResult, Resolved};
use crate::names;
use crate::outbox::Outbox;
use crate::outbox::pending::{ClassRequest, CloudPending};
use crate::outbox::queue::Task;
use crate::report::{Report, some_of};
use crate::state::State;
use crate::state::supply::classes::{ClassState, DRY_RUN, LOOKUPS, PRICES};
use crate::time::seconds;
use crate::view::View;

pub fn reconcile(key: &Key, state: &mut State, out: &mut Outbox) {
    let Some(class) = state.cluster.classes().get(key).cloned() else {
        state.supply.remove_class(key);
        return class_changed(key, state, out);
    };
    if state.supply.class(key.name()).is_none_or(|known| known.uid() != class.metadata.uid) {
        state.supply.insert_class(key, ClassState::new(&class));
    }
    if class.metadata.is_deleting() {
        class_changed(key, state, out);
        return finalize(key, &class, state, out);
    }
    let mut next = NodeClass::clone(&class);
    if !class.metadata.has_finalizer(state.provider().class.finalizer) && !state.settings.is_shadow {
        next.metadata.finalizers.push(state.provider().class.finalizer.into());
        out.save_class(&class, &next);
        return;
    }
    let generation = class.metadata.generation;
    if state.supply.class_mut(key.name()).is_some_and(|known| known.note_generation(generation, state.now)) {
        class_changed(key, state, out);
    }
    let pool = state.view().pools_of_class(key).first().map(ToString::to_string);
    ask(key, CloudCall::Resolve(class.clone(), pool), generation, state, out);
    if !state.settings.is_shadow {
        write_status(key, &class, state.view(), out);
    }
}

fn ask(key: &Key, call: CloudCall, generation: i64, state: &mut State, out: &mut Outbox) {
    let Some(class) = state.supply.class_mut(key.name()) else { return };
    let Some(due) = class.next_request() else { return };
    if !out.wait_until(due, Task::Class(key.clone())) {
        class.note_request();
        let request = ClassRequest { key: key.clone(), uid: class.uid().into(), generation, asked_at: state.now };
        out.ask_cloud(call, CloudPending::Class(request));
    }
}

pub fn on_reply(request: &ClassRequest, result: CloudResult, state: &mut State, out: &mut Outbox) {
    let key = &request.key;
    let Some(class) = state.supply.class_mut(key.name()).filter(|class| class.uid() == request.uid) else { return };
    out.enqueue(Task::Class(key.clone()));
    match result {
        Ok(CloudReply::Resolved(resolved)) => {
            let is_new = |note: &&String| class.resolved().is_none_or(|old| impairments(old).all(|said| said != *note));
            let new_impairments: Vec<String> = impairments(&resolved).filter(is_new).cloned().collect();
            if class.note_resolved(request.generation, request.asked_at, state.now, *resolved) {
                class_changed(key, state, out);
            }
            let Some(class) = state.cluster.classes().get(key) else { return };
            for note in new_impairments {
                out.emit(
                    Report::error("class is impaired")
                        .about(state.view().class_kind(), &class.metadata)
                        .event("Impaired")
                        .detail(note),
                );
            }
        }
        Ok(_) => class.note_released(),
        Err(error) => {
            class.note_failure(state.now, &error.failure.message);
            report_failure(key, &error.failure.message, state, out);
        }
    }
}

/// Whatever waited for the class's first answer must now go on without it.
fn report_failure(key: &Key, message: &str, state: &mut State, out: &mut Outbox) {
    state.supply.overlays.mark_stale();
    if let Some(class) = state.cluster.classes().get(key) {
        let report =
            Report::error(state.provider().unreachable_message).about(state.view().class_kind(), &class.metadata);
        out.report_throttled(report.event("CloudError").detail(message));
    }
    for pool in state.view().pools_of_class(key) {
        out.enqueue(Task::Pool(pool));
    }
    out.enqueue(Task::Launch);
    out.enqueue(Task::Provision);
}

/// Lists all that works less well for the class than it should.
fn impairments(resolved: &Resolved) -> impl Iterator<Item = &String> {
    let problems = [&resolved.price_problem, &resolved.lookup_problem, &resolved.dry_run_problem];
    resolved.notes.iter().chain(problems.into_iter().flatten())
}

fn write_status(key: &Key, class: &NodeClass, view: View, out: &mut Outbox) {
    let Some(known) = view.supply.class(key.name()) else { return };
    let mut next = class.clone();
    if let Some(resolved) = known.resolved_for(class.metadata.generation) {
        next.status = NodeClassStatus {
            conditions: conditions(class, known, resolved, view),
            resolved: resolved.status.as_ref().clone(),
        };
        if let Some(record) = &resolved.cluster_record {
            next.metadata.annotations.insert(CLUSTER_ANNOTATION.into(), record.clone());
        }
        known.corrections().store(&mut next.metadata);
        let hash = view.class_hash(class, resolved);
        if Some(hash.version) == view.provider().class.newer_hash_version {
            next.metadata.annotations.insert(names::TEMPLATE_HASH.into(), hash.value.into());
        }
        if migrate_hash(&mut next.metadata, &view.claims_of_class(key), hash, out) {
            return out.enqueue_after(seconds(1), Task::Class(key.clone()));
        }
    } else if let Some(error) = known.error().filter(|_| !class.status.conditions.is_true("Ready")) {
        next.status.conditions.set(&class.metadata, view.now, "Ready", Status::Unknown, "CloudError", error);
    }
    out.save_class(class, &next);
}

fn conditions(class: &NodeClass, known: &ClassState, resolved: &Resolved, view: View) -> Conditions {
    let now = view.now;
    let meta = &class.metadata;
    let mut conditions = class.status.conditions.clone();
    for (kind, failure) in &resolved.checks {
        match failure {
            Some((reason, message)) => conditions.set(meta, now, kind, Status::False, reason, message),
            None => conditions.set_true(meta, now, kind),
        }
    }
    let advisories = [
        (PRICES, "Estimated", resolved.price_problem.as_deref()),
        (LOOKUPS, "LookupFailed", known.error().or(resolved.lookup_problem.as_deref())),
        (DRY_RUN, "DryRunFailed", resolved.dry_run_problem.as_deref()),
    ];
    for (kind, reason, problem) in advisories {
        match problem {
            Some(problem) => conditions.set(meta, now, kind, Status::False, reason, problem),
            None => conditions.remove(kind),
        }
    }
    let checked: Vec<&str> = resolved.checks.iter().map(|(kind, _)| *kind).collect();
    for kind in view.provider().class.optional_conditions.iter().filter(|kind| !checked.contains(kind)) {
        conditions.remove(kind);
    }
    conditions.derive_ready(meta, now, &checked);
    conditions
}

/// Once the class has no claims, the cloud removes what was created for it, and then the finalizer goes.
fn finalize(key: &Key, class: &Arc<NodeClass>, state: &mut State, out: &mut Outbox) {
    if !class.metadata.has_finalizer(state.provider().class.finalizer) || state.settings.is_shadow {
        return;
    }
    let waiting = Report::info("waiting on nodeclaim termination")
        .about(state.view().class_kind(), &class.metadata)
        .event("WaitingOnNodeClaimTermination");
    let claims = state.view().claims_of_class(key);
    if !claims.is_empty() {
        let names = some_of(claims.iter().map(|claim| &claim.metadata.name));
        return out.report_throttled(waiting.detail(format!("waiting for the NodeClaims {names} to be deleted")));
    }
    // An unknown claim's instance may still use what was created for the class.
    if state.view().are_claims_in_doubt() {
        out.report_throttled(
            waiting.detail("waiting until all NodeClaims can be read, since one of them may use the class"),
        );
        return out.enqueue_after(seconds(10), Task::Class(key.clone()));
    }
    let Some(known) = state.supply.class_mut(key.name()) else { return };
    if known.is_released() {
        let mut next = NodeClass::clone(class);
        next.metadata.finalizers.retain(|each| each != state.provider().class.finalizer);
        out.save_class(class, &next);
    } else {
        if known.error().is_none() {
            known.refresh_by(state.now);
        }
        ask(key, CloudCall::Release(class.clone()), 0, state, out);
    }
}
