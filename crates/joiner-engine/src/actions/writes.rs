//! Takes in the reply to a write. What a write returns is stored at once, and older versions from the watch are ignored
//! until that has caught up.

use joiner_model::{Key, Kind, Object};

use crate::actions::observe::store_object;
use crate::objects::claims::is_draft;
use crate::outbox::Outbox;
use crate::outbox::pending::{KubePending, ObjectVersion, WritePurpose};
use crate::outbox::queue::Task;
use crate::protocol::{Effect, KubeCall, KubeReply};
use crate::report::{Report, count};
use crate::state::State;

/// Stores the result, and either frees the object for its next write or backs off.
pub fn conclude_write(
    written: &ObjectVersion,
    purpose: &WritePurpose,
    reply: &KubeReply,
    state: &mut State,
    out: &mut Outbox,
) {
    let ObjectVersion { kind, key, version } = written;
    let was_current = state.cluster.version(*kind, key) == *version;
    let is_answered = matches!(reply, KubeReply::Done(_) | KubeReply::Rejected { code: 404 | 409, .. });
    match reply {
        KubeReply::Done(objects) => store_returned(written, objects, state, out),
        KubeReply::Document(_) | KubeReply::Rejected { code: 404 | 409, .. } => {}
        // A PodDisruptionBudget refuses an eviction in this way, which is no error.
        KubeReply::Rejected { .. } if matches!(purpose, WritePurpose::Evict { .. }) => {}
        KubeReply::Rejected { message, .. } | KubeReply::Unknown(message) => report_failed_write(written, message, out),
    }
    if is_answered && state.cluster.version(*kind, key) != *version {
        out.unlock(*kind, key);
        return out.enqueue_for(*kind, key, state.view());
    }
    // Without a newer version to go on, the same write would follow at once. The watch usually brings one.
    let failures = out.back_off_writes(*kind, key);
    if is_answered && was_current && failures > 1 {
        let known = ObjectVersion { kind: *kind, key: key.clone(), version: state.cluster.version(*kind, key) };
        out.ask_kube(KubeCall::Get { kind: *kind, key: key.clone() }, KubePending::Refresh(known));
    }
}

pub fn conclude_refresh(known: &ObjectVersion, reply: &KubeReply, state: &mut State, out: &mut Outbox) {
    let is_current = known.version.is_some() && state.cluster.version(known.kind, &known.key) == known.version;
    match reply {
        KubeReply::Done(objects) => store_returned(known, objects, state, out),
        KubeReply::Rejected { code: 404, .. } if is_current => store_removal(known, known.version, state, out),
        _ => {}
    }
}

pub fn emit_if_done(on_success: Vec<Effect>, reply: &KubeReply, out: &mut Outbox) {
    if matches!(reply, KubeReply::Done(_)) {
        for effect in on_success {
            out.emit(effect);
        }
    }
}

fn report_failed_write(ObjectVersion { kind, key, .. }: &ObjectVersion, message: &str, out: &mut Outbox) {
    let task = match kind {
        Kind::NodeClaim => Task::Claim(key.clone()),
        Kind::NodePool => Task::Pool(key.clone()),
        Kind::NodeClass(_) => Task::Class(key.clone()),
        _ => Task::Node(key.clone()),
    };
    out.emit(count("controller_runtime_reconcile_errors_total", &[("controller", task.karpenter_controller())]));
    out.report_throttled(Report::error("a write to the cluster failed").detail(format!("{kind} {key}: {message}")));
}

fn store_returned(asked: &ObjectVersion, objects: &[(Key, Object)], state: &mut State, out: &mut Outbox) {
    let Some((_, object)) = objects.first() else { return };
    let (kind, key) = (asked.kind, &asked.key);
    let (known, returned) = (state.cluster.version(kind, key), object.version());
    let is_draft = kind == Kind::NodeClaim && state.cluster.claims().get(key).is_some_and(|claim| is_draft(claim));
    // The watch may have shown a newer version by now, or the object's removal.
    if known > returned || known.is_none() && !is_draft {
        return;
    }
    if object.metadata().is_some_and(|meta| meta.is_deleting() && meta.finalizers.is_empty()) {
        store_removal(asked, returned.max(asked.version), state, out);
    } else if let Some(version) = returned.filter(|_| known < returned) {
        state.watches.note_own_write(kind, key, version);
        store_object(kind, key, Some(object.clone()), state, out);
    }
}

fn store_removal(object: &ObjectVersion, last_version: Option<u64>, state: &mut State, out: &mut Outbox) {
    state.watches.note_own_write(object.kind, &object.key, last_version.unwrap_or(0) + 1);
    store_object(object.kind, &object.key, None, state, out);
}
