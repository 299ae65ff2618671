//! Whether a node is no longer what its pool and class would launch.

use joiner_api::{Meta, NodeClaim, NodePool, Template, keys, nodeclass::ClassSpec};
use joiner_model::OfferingKey;

use crate::Engine;
use crate::agenda::minutes;
use crate::pools::pool_hash;

fn hash_differs(claim: &Meta, (hash_key, hash): (&str, &str), (version_key, version): (&str, &str)) -> bool {
    claim.annotation(version_key) == Some(version) && claim.annotation(hash_key).is_some_and(|own| own != hash)
}

/// The reason, if the pool no longer makes claims like this one.
pub fn pool_drift(pool: &NodePool, claim: &Meta) -> Option<&'static str> {
    if hash_differs(claim, (keys::POOL_HASH, &pool_hash(pool)), (keys::POOL_HASH_VERSION, Template::HASH_VERSION)) {
        return Some("NodePoolDrifted");
    }
    let requirements = &pool.spec.template.spec.requirements;
    (!requirements.iter().all(|test| test.admits(claim.label(keys::canonical(&test.key)))))
        .then_some("RequirementsDrifted")
}

impl Engine {
    /// The reason, if any; `None` if it cannot be told now.
    pub(super) fn drift_of(&self, claim: &NodeClaim) -> Option<Option<&'static str>> {
        let (pool, meta) = (self.cluster.pool_of(claim)?, &claim.metadata);
        let stored = claim.status.conditions.get("Drifted").map(|drifted| drifted.reason.as_str());
        if stored == Some("InitializationTimeout") && !self.is_overdue(claim) {
            return Some(None);
        }
        if let Some(reason) = pool_drift(pool, meta).or_else(|| self.elective_drift(claim, pool)) {
            return Some(Some(reason));
        }
        if self.is_overdue(claim) {
            return Some(Some("InitializationTimeout"));
        }
        let class = self.usable_class(&pool.class_ref().name).ok()?;
        let status = &class.resolved.status;
        let is_unknown = OfferingKey::from_labels(&meta.labels)
            .is_some_and(|machine| class.catalog.named(&machine.instance_type).is_none());
        let instance = self.collector.instances.get(&claim.status.provider_id);
        let reason = if hash_differs(
            meta,
            (keys::CLASS_HASH, &class.resolved.hash),
            (keys::CLASS_HASH_VERSION, ClassSpec::HASH_VERSION),
        ) {
            "NodeClassDrift"
        } else if class.resolved.is_stale {
            return None;
        } else if meta.label(keys::PLACEMENT_GROUP).filter(|id| !id.is_empty())
            != class.resolved.placement_group.as_deref()
        {
            "PlacementGroupDrift"
        } else if !claim.status.image_id.is_empty()
            && status.image_for(&meta.labels).is_none_or(|image| image.id != claim.status.image_id)
        {
            "AMIDrift"
        } else if is_unknown && self.now > meta.created() + minutes(60) {
            "InstanceTypeNotFound"
        } else if let Some(instance) = instance {
            let is_listed = |id: &String| status.security_groups.iter().any(|group| group.id == *id);
            let has_other_groups = instance.security_groups.len() != status.security_groups.len()
                || !instance.security_groups.iter().all(is_listed);
            if has_other_groups && !instance.security_groups.is_empty() {
                "SecurityGroupDrift"
            } else if !instance.subnet.is_empty() && !status.subnets.iter().any(|subnet| subnet.id == instance.subnet) {
                "SubnetDrift"
            } else if self.is_in_foreign_reservation(instance, &pool.class_ref().name)? {
                "CapacityReservationDrift"
            } else {
                return Some(None);
            }
        } else {
            // Only a listed instance can confirm or clear these.
            return (!matches!(stored, Some("SecurityGroupDrift" | "SubnetDrift" | "CapacityReservationDrift")))
                .then_some(None);
        };
        Some(Some(reason))
    }
}
