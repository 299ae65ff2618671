//! The conditions and deletions of claims, pools, classes and nodes.

use joiner_api::{Condition, Conditions, Meta, keys};
use joiner_model::{Kind, Object};

use super::Gauges;
use crate::report::{count, timing};
use crate::{Engine, Report};

/// The prefixes of a series about this object, each with its own labels. The one without a kind is Karpenter's older form.
fn families(kind: Kind, meta: &Meta) -> Vec<(String, Vec<(&'static str, String)>)> {
    let copied = [
        ("karpenter_sh_nodepool", keys::POOL),
        ("karpenter_k8s_aws_ec2nodeclass", keys::CLASS),
        ("karpenter_sh_initialized", keys::INITIALIZED),
    ];
    let copied = match kind {
        Kind::Node => &copied[..],
        Kind::NodeClaim => &copied[..2],
        _ => &[],
    };
    let own = copied.iter().map(|(name, key)| (*name, meta.label(key).unwrap_or_default().into())).collect();
    let group =
        kind.api_version().split_once('/').map(|(group, _)| vec![("group", group.into()), ("kind", kind.to_string())]);
    [(format!("operator_{kind}_").to_lowercase(), own)]
        .into_iter()
        .chain(group.map(|labels| ("operator_".into(), labels)))
        .collect()
}

fn with<'a>(own: &'a [(&'static str, String)], more: &[(&'static str, &'a str)]) -> Vec<(&'static str, &'a str)> {
    own.iter().map(|(name, value)| (*name, value.as_str())).chain(more.iter().copied()).collect()
}

fn parts(object: &Object) -> Option<(&Meta, &Conditions)> {
    Some(match object {
        Object::Node(node) => (&node.metadata, &node.conditions),
        Object::Claim(claim) => (&claim.metadata, &claim.status.conditions),
        Object::Pool(pool) => (&pool.metadata, &pool.status.conditions),
        Object::Class(class) => (&class.metadata, &class.status.conditions),
        Object::Buffer(buffer) => (&buffer.metadata, &buffer.status.conditions),
        _ => return None,
    })
}

impl Engine {
    pub(super) fn condition_gauges(&self, gauge: Gauges) {
        for kind in [Kind::Node, Kind::NodeClaim, Kind::NodePool, Kind::EC2NodeClass, Kind::CapacityBuffer] {
            for object in self.cluster.keys(kind).iter().filter_map(|key| self.cluster.whole(kind, key)) {
                let Some((meta, conditions)) = parts(&object) else { continue };
                for (prefix, own) in families(kind, meta) {
                    for each in conditions.iter() {
                        let labels = with(
                            &own,
                            &[
                                ("name", &meta.name),
                                ("type", &each.kind),
                                ("status", each.status.as_str()),
                                ("reason", &each.reason),
                            ],
                        );
                        let lasted = self.now.since(each.last_transition_time).as_secs_f64();
                        gauge(&format!("{prefix}status_condition_count"), &labels, 1.0);
                        gauge(&format!("{prefix}status_condition_current_status_seconds"), &labels, lasted);
                    }
                    if let Some(deleted) = meta.deletion_timestamp {
                        let labels = with(&own, &[("name", &meta.name)]);
                        gauge(
                            &format!("{prefix}termination_current_time_seconds"),
                            &labels,
                            self.now.since(deleted).as_secs_f64(),
                        );
                    }
                }
            }
        }
    }

    pub(crate) fn note_transitions(&mut self, kind: Kind, old: Option<&Object>, new: Option<&Object>) {
        let Some((meta, before)) = old.and_then(parts).filter(|_| self.settings.observes_cluster_state) else { return };
        let Some((_, after)) = new.and_then(parts) else { return self.note_removal(kind, meta) };
        for now in after.iter() {
            if let Some(was) = before.get(&now.kind).filter(|was| was.status != now.status) {
                self.note_transition(kind, meta, was, now);
            }
        }
    }

    fn note_transition(&mut self, kind: Kind, meta: &Meta, was: &Condition, now: &Condition) {
        let (from, to) = (was.status.as_str(), now.status.as_str());
        for (prefix, own) in families(kind, meta) {
            let labels = with(&own, &[("type", &now.kind), ("status", to), ("reason", &now.reason)]);
            self.emit(count(format!("{prefix}status_condition_transitions_total"), &labels));
            let (labels, lasted) = (
                with(&own, &[("type", &now.kind), ("status", from)]),
                now.last_transition_time.since(was.last_transition_time),
            );
            self.emit(timing(format!("{prefix}status_condition_transition_seconds"), &labels, lasted));
        }
        let detail = format!("{} went from {from} to {to}, for the reason {}", now.kind, now.reason);
        self.emit(Report::debug(Report::TRANSITION).about(kind, meta).event(now.kind.clone()).detail(detail));
    }

    fn note_removal(&mut self, kind: Kind, meta: &Meta) {
        let Some(deleted) = meta.deletion_timestamp else { return };
        for (prefix, own) in families(kind, meta) {
            self.emit(timing(
                format!("{prefix}termination_duration_seconds"),
                &with(&own, &[]),
                self.now.since(deleted),
            ));
        }
        for finalizer in &meta.finalizers {
            self.emit(
                Report::debug(Report::TRANSITION)
                    .about(kind, meta)
                    .event("Finalized")
                    .detail(format!("{finalizer} was removed")),
            );
        }
    }
}
