//! Says what the fields, values and annotations that Joiner does not know keep it from doing. Any of them may be a newer
//! Karpenter's way to protect a node, so each stops the deletions that it could concern.

use joiner_api::unknown::{IGNORE_FIELDS, UnknownField};
use joiner_api::{Meta, NodeClaim, keys};
use joiner_model::{Key, Kind};

use crate::blocker::Blocker;
use crate::objects::claims::class_name;
use crate::report::some_of;
use crate::view::View;

/// Says what an object has that Joiner does not know, and what follows from that.
pub fn describe_unknown(kind: Kind, fields: &[&UnknownField]) -> String {
    let mut effects = Vec::new();
    if fields.iter().any(|field| field.prevents_launch()) {
        effects.push(if kind == Kind::NodeOverlay { "it is not applied" } else { "nothing is launched for it" });
    } else if fields.iter().any(|field| !field.path.starts_with("spec.disruption")) {
        effects.push("new nodes may differ from what was meant");
    }
    if fields.iter().any(|field| field.is_budget_reason()) {
        effects.push("a budget with an unknown reason applies to every reason");
    }
    match kind {
        _ if fields.iter().all(|field| field.is_budget_reason()) => {}
        Kind::NodePool => effects.push("none of its nodes is disrupted, repaired or expired"),
        Kind::NodeClaim => effects.push("its node is not disrupted, repaired or expired"),
        Kind::NodeClass(_) => effects.push("its nodes do not drift, and no pod is moved off them by choice"),
        _ => {}
    }
    format!("Joiner does not know {}, so {}", some_of(fields), effects.join("; "))
}

pub fn unknown_fix(fields: &[&UnknownField]) -> String {
    if fields.iter().all(|field| field.is_dropped) {
        "change that, or upgrade Joiner".into()
    } else {
        format!("remove that, upgrade Joiner, or list the field's name in the annotation {IGNORE_FIELDS}")
    }
}

fn blocker(kind: Kind, meta: &Meta, field: &UnknownField) -> Blocker {
    Blocker::UnknownField(format!("{kind} {} has {field}", meta.name))
}

impl View<'_> {
    /// The object's unknown fields, but for those that the user lets Joiner ignore. A claim goes by its pool too.
    pub fn unknown_fields<'m>(&self, kind: Kind, meta: &'m Meta) -> Vec<&'m UnknownField> {
        let pool = || self.cluster.pool_named(meta.label(keys::POOL)?).filter(|_| kind == Kind::NodeClaim);
        meta.heeded_unknown_fields()
            .filter(|field| pool().is_none_or(|pool| !field.is_ignored_by(&pool.metadata)))
            .collect()
    }

    /// Finds something unknown that could be meant to keep the claim's node.
    pub fn unknown_protection(&self, claim: &NodeClaim) -> Option<Blocker> {
        let pool = self.cluster.pool_of(claim).map(|pool| (Kind::NodePool, &pool.metadata));
        for (kind, meta) in pool.into_iter().chain([(Kind::NodeClaim, &claim.metadata)]) {
            if let Some(field) = self.unknown_fields(kind, meta).into_iter().find(|field| !field.is_budget_reason()) {
                return Some(blocker(kind, meta, field));
            }
        }
        let node = self.cluster.node_of(claim)?;
        if let Some(key) = node.metadata.unknown_protection() {
            return Some(Blocker::UnknownField(format!("the node has the annotation {key}")));
        }
        let mut pods = self.cluster.pods_on(&node.metadata.name).filter(|pod| pod.is_active());
        let (pod, key) = pods.find_map(|pod| Some((&pod.key, pod.unknown_protection.as_ref()?)))?;
        Some(Blocker::UnknownField(format!("pod {pod} has the annotation {key}")))
    }

    /// Finds a field of the claim's class that a replacement of its node would lack.
    pub fn unknown_in_class(&self, claim: &NodeClaim) -> Option<Blocker> {
        let class = self.cluster.classes().get(&Key::from(class_name(claim)))?;
        Some(blocker(self.class_kind(), &class.metadata, class.metadata.heeded_unknown_fields().next()?))
    }
}
