//! The checks on the objects that the controller looks after: those that are unreadable, not ready, stuck or orphaned.

use std::collections::BTreeSet;
use std::time::Duration;

use joiner_api::ProviderInfo;
use joiner_api::unknown::{ALL_FIELDS_KNOWN, UnknownField};
use joiner_api::{Conditions, Meta, Status, Time, keys};
use joiner_engine::{describe_unknown, names, unknown_fix};
use joiner_model::{Features, Key, Kind, Object};

use super::{Check, Verdict};
use crate::decoding::SharedDecoder;
use crate::{Api, ApiError, Managed};

/// This is longer than any step of starting a node may take.
const STUCK_AFTER: Duration = Duration::from_secs(16 * 60);

fn advise(check: &mut Check, kind: Kind, meta: &Meta, conditions: &Conditions) {
    let describe = format!("kubectl describe {} {}", kind.to_string().to_lowercase(), meta.name);
    let verdict = if conditions.is_true("Ready") { Verdict::Warning } else { Verdict::Error };
    let is_own_failure = |each: &&joiner_api::Condition| {
        each.status == Status::False
            && !["Ready", ALL_FIELDS_KNOWN].contains(&each.kind.as_str())
            && each.reason != "DependenciesNotReady"
    };
    let failed: Vec<_> = conditions.iter().filter(is_own_failure).collect();
    for each in &failed {
        check.add(
            verdict,
            format!("{kind} {}: {}: {}", meta.name, each.kind, each.message),
            format!("mend what that names; `{describe}` has its Events"),
        );
    }
    if failed.is_empty() && verdict == Verdict::Error {
        let cause = conditions.get("Ready").map_or("no controller has looked at it", |ready| &ready.message);
        check.add(
            verdict,
            format!("{kind} {} is not ready: {cause}", meta.name),
            "see that a controller runs, and read its log",
        );
    }
}

/// Reports what an object has that may be of a newer Karpenter.
fn report_unknown(check: &mut Check, kind: Kind, key: &Key, object: &Object) {
    let protection = match object {
        Object::Pod(pod) => pod.unknown_protection.as_deref(),
        Object::Node(node) => node.metadata.unknown_protection(),
        _ => None,
    };
    if let Some(annotation) = protection {
        let message = format!("{kind} {key}: Joiner does not know the annotation {annotation}, so it keeps the node");
        check.add(Verdict::Warning, message, "remove the annotation, or upgrade Joiner");
    }
    // The check of claims reports theirs, since that depends on their pools.
    if let Some(meta) = object.metadata().filter(|_| kind != Kind::NodeClaim) {
        report_unknown_fields(check, kind, key, &meta.heeded_unknown_fields().collect::<Vec<_>>());
    }
}

/// A default in a newer CRD gives every claim the same field, so each field is reported once.
fn report_unknown_in_claims(check: &mut Check, managed: &Managed) {
    let mut reported = BTreeSet::new();
    for claim in &managed.claims {
        let pool = managed.pools.iter().find(|pool| pool.metadata.name == claim.pool());
        let heeded = claim.metadata.heeded_unknown_fields();
        let mut fields: Vec<_> =
            heeded.filter(|field| pool.is_none_or(|pool| !field.is_ignored_by(&pool.metadata))).collect();
        fields.retain(|field| reported.insert(&field.path));
        report_unknown_fields(check, Kind::NodeClaim, &(&claim.metadata).into(), &fields);
    }
}

fn report_unknown_fields(check: &mut Check, kind: Kind, key: &Key, fields: &[&UnknownField]) {
    if !fields.is_empty() {
        let verdict =
            if fields.iter().all(|field| field.is_budget_reason()) { Verdict::Warning } else { Verdict::Error };
        check.add(verdict, format!("{kind} {key}: {}", describe_unknown(kind, fields)), unknown_fix(fields));
    }
}

pub async fn unreadable(api: &Api, provider: &'static ProviderInfo, check: &mut Check) -> Result<(), ApiError> {
    let decoder = SharedDecoder::default();
    for kind in Features::ALL.kinds(provider) {
        let each = |json: &str| {
            match decoder.decode(kind, json.as_bytes())? {
                (_, Object::Unreadable(object)) => {
                    let fix =
                        "correct that field or upgrade Joiner; until then no node that it could concern is removed";
                    check.add(Verdict::Error, object, fix);
                }
                (key, object) => report_unknown(check, kind, &key, &object),
            }
            Ok(())
        };
        match api.list(&Api::path(kind, None), "", each).await {
            // Another check reports missing CRDs.
            Ok(_) | Err(ApiError { code: Some(404), .. }) => {}
            Err(ApiError { code: Some(403), .. }) if kind.is_optional() => {}
            Err(ApiError { code: Some(403), message, .. }) => {
                check.add(Verdict::Warning, format!("not checked: {message}"), super::READ_EVERYTHING);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

pub async fn pools_and_classes(api: &Api, provider: &'static ProviderInfo, check: &mut Check) -> Result<(), ApiError> {
    let managed = Managed::read(api, provider).await?;
    if managed.pools.is_empty() && !managed.unreadable.iter().any(|object| object.kind == Kind::NodePool) {
        check.add(
            Verdict::Warning,
            "there is no NodePool, so nothing is launched",
            format!("apply one, with its {}", provider.class.kind),
        );
    }
    for class in &managed.classes {
        advise(check, Kind::NodeClass(provider), &class.metadata, &class.status.conditions);
    }
    for pool in &managed.pools {
        advise(check, Kind::NodePool, &pool.metadata, &pool.status.conditions);
    }
    Ok(())
}

pub async fn claims(api: &Api, provider: &'static ProviderInfo, check: &mut Check) -> Result<(), ApiError> {
    let managed = Managed::read(api, provider).await?;
    report_unknown_in_claims(check, &managed);
    let is_long_ago = |since: Time| Time::now() > since + STUCK_AFTER;
    for claim in &managed.claims {
        let name = &claim.metadata.name;
        let cause = Managed::wait_of(claim);
        let delete = format!("kubectl delete nodeclaim {name}");
        if claim.metadata.deletion_timestamp.is_some_and(is_long_ago) {
            check.add(
                Verdict::Error,
                format!("NodeClaim {name} is stuck in deletion: {cause}"),
                "remove what blocks it; leave its finalizer, or its instance runs on",
            );
        } else if !claim.is_initialized() && is_long_ago(claim.metadata.created()) {
            check.add(
                Verdict::Error,
                format!("NodeClaim {name} is stuck starting: {cause}"),
                format!("mend that, or {delete}"),
            );
        } else if !claim.pool().is_empty() && !claim.metadata.is_deleting() && !managed.has_pool(claim.pool()) {
            check.add(
                Verdict::Warning,
                format!("NodeClaim {name} has lost its NodePool {}", claim.pool()),
                format!("create the pool again, or {delete}"),
            );
        }
    }
    for node in managed.nodes.iter().filter(|node| is_long_ago(node.metadata.created())) {
        let name = &node.metadata.name;
        if !managed.has_claim_with(&node.provider_id) {
            check.add(
                Verdict::Error,
                format!("Node {name} has no NodeClaim"),
                "restore the claim, or let the controller collect it: it must not be paused, nor over --max-orphans",
            );
        } else if names::is_held(node) {
            let by_hand = if names::is_held_by_cordon(node) {
                format!("kubectl uncordon {name} && kubectl annotate node {name} {}-", names::HELD_UNTIL)
            } else {
                format!("kubectl taint node {name} {}-", keys::DISRUPTED_TAINT)
            };
            check.add(
                Verdict::Error,
                format!("Node {name} is still held shut"),
                format!("start a controller, or {by_hand}"),
            );
        }
    }
    Ok(())
}
