//! Makes the gauges for the conditions and deletions of claims, pools, classes, buffers and nodes. `actions::timings`
//! uses the same series families for its counters.

use joiner_api::{Conditions, Meta, ProviderInfo, keys};
use joiner_model::{Kind, Object};

use super::Gauges;
use crate::view::View;

/// A prefix of the series about an object, and the labels that go with that prefix.
pub struct SeriesFamily {
    pub prefix: String,
    labels: Vec<(&'static str, String)>,
}

impl SeriesFamily {
    /// Each series comes under a prefix with the object's kind, and in Karpenter's older form without.
    pub fn all_of(kind: Kind, meta: &Meta, provider: &ProviderInfo) -> Vec<Self> {
        let copied = [
            ("karpenter_sh_nodepool", keys::POOL),
            (provider.class.metric_label, provider.class.label),
            ("karpenter_sh_initialized", keys::INITIALIZED),
        ];
        let copied = match kind {
            Kind::Node => &copied[..],
            Kind::NodeClaim => &copied[..2],
            _ => &[],
        };
        let labels = copied.iter().map(|(name, key)| (*name, meta.label(key).unwrap_or_default().into())).collect();
        let mut families = vec![Self { prefix: format!("operator_{kind}_").to_lowercase(), labels }];
        if let Some((group, _)) = kind.api_version().split_once('/') {
            families.push(Self {
                prefix: "operator_".into(),
                labels: vec![("group", group.into()), ("kind", kind.to_string())],
            });
        }
        families
    }

    pub fn labels_with<'a>(&'a self, more: &[(&'static str, &'a str)]) -> Vec<(&'static str, &'a str)> {
        self.labels.iter().map(|(name, value)| (*name, value.as_str())).chain(more.iter().copied()).collect()
    }
}

pub fn metadata_and_conditions(object: &Object) -> Option<(&Meta, &Conditions)> {
    Some(match object {
        Object::Node(node) => (&node.metadata, &node.conditions),
        Object::Claim(claim) => (&claim.metadata, &claim.status.conditions),
        Object::Pool(pool) => (&pool.metadata, &pool.status.conditions),
        Object::Class(class) => (&class.metadata, &class.status.conditions),
        Object::Buffer(buffer) => (&buffer.metadata, &buffer.status.conditions),
        _ => return None,
    })
}

impl View<'_> {
    pub(super) fn condition_gauges(&self, gauge: Gauges) {
        for kind in [Kind::Node, Kind::NodeClaim, Kind::NodePool, self.class_kind(), Kind::CapacityBuffer] {
            for object in self.cluster.keys(kind).iter().filter_map(|key| self.cluster.whole(kind, key)) {
                let Some((meta, conditions)) = metadata_and_conditions(&object) else { continue };
                for family in SeriesFamily::all_of(kind, meta, self.provider()) {
                    self.object_gauges(&family, meta, conditions, gauge);
                }
            }
        }
    }

    fn object_gauges(&self, family: &SeriesFamily, meta: &Meta, conditions: &Conditions, gauge: Gauges) {
        let prefix = &family.prefix;
        for each in conditions.iter() {
            let labels = family.labels_with(&[
                ("name", &meta.name),
                ("type", &each.kind),
                ("status", each.status.as_str()),
                ("reason", &each.reason),
            ]);
            let lasted = self.now.since(each.last_transition_time).as_secs_f64();
            gauge(&format!("{prefix}status_condition_count"), &labels, 1.0);
            gauge(&format!("{prefix}status_condition_current_status_seconds"), &labels, lasted);
        }
        if let Some(deleted) = meta.deletion_timestamp {
            let labels = family.labels_with(&[("name", &meta.name)]);
            gauge(&format!("{prefix}termination_current_time_seconds"), &labels, self.now.since(deleted).as_secs_f64());
        }
    }
}
