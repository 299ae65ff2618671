//! Finds the nodes that a change to their pool or class would drift. `scene` marks their claims, and `snapshot` stores
//! a digest of each class so that this works without its selector terms.

use std::sync::Arc;

use joiner_api::{Ec2NodeClass, NodeClaim, NodePool, Status, Template, Time, fnv, keys};
use joiner_manifests::Manifests;

/// This annotation holds the digest of a class in a snapshot, which lacks the fields that it is computed from.
pub const DIGEST: &str = "joiner.dev/digest";
const REASONS: [&str; 4] = ["NodeClassDrift", "AMIDrift", "SubnetDrift", "SecurityGroupDrift"];

/// Returns one hash for each of the reasons.
pub fn digest(class: &Ec2NodeClass) -> Vec<String> {
    if let Some(stored) = class.metadata.annotation(DIGEST) {
        return stored.split('/').map(Into::into).collect();
    }
    let spec = &class.spec;
    let terms = [
        serde_json::json!(spec.ami_selector_terms),
        serde_json::json!(spec.subnet_selector_terms),
        serde_json::json!(spec.security_group_selector_terms),
    ];
    [spec.drift_hash("")].into_iter().chain(terms.map(|terms| fnv(terms.to_string().as_bytes()).to_string())).collect()
}

fn pool<'a>(manifests: &'a Manifests, claim: &NodeClaim) -> Option<&'a NodePool> {
    manifests.pools.iter().find(|pool| pool.metadata.name == claim.pool())
}

/// Only AWS knows what selector terms select, so any change to them counts.
fn class_changes<'a>(before: &Manifests, after: &'a Manifests) -> Vec<(&'a str, &'static str)> {
    let change = |new: &'a Ec2NodeClass| {
        let old = before.classes.iter().find(|old| old.metadata.name == new.metadata.name && old.spec != new.spec)?;
        let differing = digest(old).into_iter().zip(digest(new)).position(|(old, new)| old != new)?;
        Some((new.metadata.name.as_str(), *REASONS.get(differing)?))
    };
    after.classes.iter().filter_map(change).collect()
}

/// Sets and clears the claims' `Drifted` conditions as the controller would after the changes.
pub fn mark(claims: &mut [Arc<NodeClaim>], before: &Manifests, after: &Manifests, now: Time) {
    let classes = class_changes(before, after);
    for claim in claims.iter_mut().map(Arc::make_mut) {
        let old = pool(before, claim);
        let new = pool(after, claim);
        let stored = claim.status.conditions.get("Drifted").map(|drifted| drifted.reason.as_str());
        let mut reason = None;
        if let Some((old, new)) = old.zip(new).filter(|(old, new)| old.spec != new.spec) {
            if matches!(stored, Some("NodePoolDrifted" | "RequirementsDrifted")) {
                claim.status.conditions.remove("Drifted");
            }
            let annotations = &mut claim.metadata.annotations;
            annotations.entry(keys::POOL_HASH.into()).or_insert_with(|| old.spec.template.drift_hash());
            annotations.entry(keys::POOL_HASH_VERSION.into()).or_insert(Template::HASH_VERSION.into());
            reason = joiner_engine::pool_drift(new, &claim.metadata);
        }
        let of_class =
            classes.iter().find(|(name, _)| *name == claim.spec.node_class_ref.name).map(|(_, reason)| *reason);
        if let Some(reason) = reason.or(of_class).filter(|_| !claim.status.conditions.is_true("Drifted")) {
            claim.status.conditions.set(&claim.metadata, now, "Drifted", Status::True, reason, reason);
        }
    }
}
