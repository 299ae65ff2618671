//! Where real nodes differ from the prediction, the prediction is corrected. Lessons are kept in an annotation, so that
//! they outlive both the node and the process.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use joiner_api::{Ec2NodeClass, Meta, NodeClaim, NodePool, Quantities, Taint, TaintEffect, Time, keys};
use joiner_model::{Catalog, Key, Kind, Node, Pod, Resources, is_ephemeral};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::agenda::{Task, minutes};
use crate::cloud::Resolved;
use crate::{Engine, Report, names};

/// A taint that nobody declared may still be one that an agent lifts. After this long it is taken to stay.
pub const TAINT_PATIENCE: Duration = minutes(3);
/// With no node left to show otherwise, a taint is doubted again after this long.
const TAINT_MEMORY: Duration = minutes(360);

fn read<T: DeserializeOwned>(meta: &Meta) -> Option<T> {
    serde_json::from_str(meta.annotation(names::LEARNED)?).ok()
}

fn write(meta: &mut Meta, lessons: Option<&impl Serialize>) {
    match lessons {
        Some(lessons) => meta.annotations.insert(names::LEARNED.into(), serde_json::json!(lessons).to_string()),
        None => meta.annotations.remove(names::LEARNED),
    };
}

/// Allocatable amounts by resource, in the units of [`Resources`].
type Room = BTreeMap<String, i64>;

/// A resource that a node does not report may only be waiting for its device plugin, so nothing is learned from that.
fn least_room(known: Option<&Room>, predicted: &Resources, seen: &Resources) -> Room {
    let mut room = known.cloned().unwrap_or_default();
    for (name, amount) in seen.iter().filter(|(name, _)| predicted.get(name) > 0 && *name != keys::EFA) {
        room.entry(name.into()).and_modify(|least| *least = amount.min(*least)).or_insert(amount);
    }
    room
}

#[derive(Default, Serialize, Deserialize)]
pub struct ClassLessons {
    /// The images and settings that they hold for.
    basis: String,
    /// The least that a node of each type had allocatable.
    types: BTreeMap<String, Room>,
}

impl ClassLessons {
    pub fn stored(class: &Ec2NodeClass) -> Self {
        read(&class.metadata).unwrap_or_default()
    }

    pub fn store(&self, meta: &mut Meta) {
        write(meta, Some(self).filter(|lessons| !lessons.types.is_empty()));
    }

    pub fn keep_for(&mut self, resolved: &Resolved) {
        let images: Vec<String> = resolved.status.amis.iter().map(|image| image.id.clone()).collect();
        let basis = joiner_model::digest::of_class(&resolved.hash, &images);
        if self.basis != basis {
            *self = Self { basis, types: BTreeMap::new() };
        }
    }

    /// A shortfall is assumed for the type's unseen peers too, or each would cost a futile launch of its own.
    pub fn apply(&self, predicted: &Arc<Catalog>) -> Arc<Catalog> {
        if self.types.is_empty() {
            return predicted.clone();
        }
        let mut shortfalls: BTreeMap<(i64, i64), (i64, i64)> = BTreeMap::new();
        for (known, seen) in predicted.types.iter().filter_map(|each| Some((each, self.types.get(&each.name)?))) {
            let worst = shortfalls.entry((known.capacity.cpu, known.capacity.memory)).or_default();
            let lack = |name: &str| seen.get(name).map_or(0, |amount| known.allocatable.get(name) - amount.max(&0));
            *worst = (worst.0.max(lack("cpu")), worst.1.max(lack("memory")));
        }
        let mut catalog = Catalog::clone(predicted);
        for each in &mut catalog.types {
            let room = &mut each.allocatable;
            if let Some(seen) = self.types.get(&each.name) {
                seen.iter().for_each(|(name, amount)| room.set(name, *amount.clamp(&0, &Resources::MOST)));
            } else if let Some((cpu, memory)) = shortfalls.get(&(each.capacity.cpu, each.capacity.memory)) {
                (room.cpu, room.memory) = (room.cpu - cpu, room.memory - memory);
            }
        }
        Arc::new(catalog)
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PoolLessons {
    basis: String,
    /// Taints that its nodes keep though the template does not list them, and when each was last seen.
    taints: Vec<(Taint, Time)>,
    /// By DaemonSet: what its template requests, and what admission made of that.
    daemons: BTreeMap<String, (Quantities, Quantities)>,
    /// Offerings that were interrupted, and until when the pool has asked to avoid them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub interrupted: Vec<(joiner_model::Machine, Time)>,
}

impl PoolLessons {
    pub fn stored(pool: &NodePool, basis: String) -> Self {
        read(&pool.metadata)
            .filter(|lessons: &Self| lessons.basis == basis)
            .unwrap_or(Self { basis, ..Self::default() })
    }

    pub fn store(&self, meta: &mut Meta) {
        write(
            meta,
            Some(self).filter(|lessons| {
                !lessons.taints.is_empty() || !lessons.daemons.is_empty() || !lessons.interrupted.is_empty()
            }),
        );
    }

    pub fn taints(&mut self, now: Time) -> Vec<Taint> {
        self.taints.retain(|(_, seen)| now < *seen + TAINT_MEMORY);
        self.taints.iter().map(|(taint, _)| taint.clone()).collect()
    }
}

/// The taints that keep pods off a node, and that neither its claim nor Kubernetes accounts for.
pub fn undeclared_taints<'a>(claim: &'a NodeClaim, node: &'a Node) -> impl Iterator<Item = &'a Taint> {
    node.taints.iter().filter(|taint| {
        let is_declared =
            claim.spec.taints.iter().chain(&claim.spec.startup_taints).any(|listed| listed.same_as(taint));
        let is_system =
            is_ephemeral(taint) || taint.key.starts_with("node.kubernetes.io/") || taint.key == keys::DISRUPTED_TAINT;
        !is_declared && !is_system && taint.effect != TaintEffect::PreferNoSchedule
    })
}

impl Engine {
    /// One pod for each DaemonSet, as large as it has been seen to be.
    pub(crate) fn daemons(&self) -> Vec<Arc<Pod>> {
        let mut daemons = self.cluster.surroundings.daemons();
        for (name, (declared, admitted)) in self.pools.values().flat_map(|state| &state.lessons.daemons) {
            let is_unchanged =
                |daemon: &&mut Arc<Pod>| daemon.key == name.as_str().into() && daemon.spec.requests == declared.into();
            if let Some(daemon) = daemons.iter_mut().find(is_unchanged) {
                Arc::make_mut(&mut Arc::make_mut(daemon).spec).requests = admitted.into();
            }
        }
        daemons
    }

    pub(crate) fn learn_from_node(&mut self, claim: &NodeClaim, node: &Node) {
        let class = Key::from(claim.spec.node_class_ref.name.as_str());
        let Ok(usable) = self.usable_class(class.name()) else { return };
        // What an overlay adds, such as huge pages, holds only for its own pools.
        let is_current = claim.metadata.annotation(keys::CAPACITY_OVERLAID).is_none()
            && claim.metadata.annotation(keys::CLASS_HASH) == Some(&usable.resolved.hash)
            && usable.resolved.status.amis.iter().any(|image| image.id == claim.status.image_id);
        let (Some(name), Some(state)) =
            (claim.metadata.label(keys::INSTANCE_TYPE).filter(|_| is_current), self.classes.get_mut(&class))
        else {
            return;
        };
        let known = state.lessons.types.get(name);
        let predicted = state.resolved().and_then(|resolved| resolved.catalog.named(name));
        let least = predicted.map(|predicted| least_room(known, &predicted.allocatable, &node.allocatable));
        if let Some(least) = least.filter(|least| known != Some(least) && !least.is_empty()) {
            state.lessons.types.insert(name.into(), least);
            state.relearn();
            self.overlays.is_stale = true;
            self.agenda.at(self.now + Duration::from_secs(1), Task::Class(class));
        }
        let lessons = &mut self.pool_state(claim.pool()).lessons;
        let before = lessons.taints.len();
        lessons.taints.retain(|(taint, learned)| {
            node.taints.iter().any(|present| present.same_as(taint))
                || claim.metadata.created() + minutes(30) < *learned
        });
        if lessons.taints.len() < before {
            self.recount(claim.pool());
            self.provision_soon();
        }
    }

    /// Finds out why a node did not take a pod that it was launched for, and returns that if it can tell.
    pub(crate) fn learn_from_refusal(&mut self, claim: &NodeClaim, node: &Node, pod: &Pod) -> Option<String> {
        let taints: Vec<Taint> =
            undeclared_taints(claim, node).map(|taint| Taint { time_added: None, ..taint.clone() }).collect();
        let (declared, admitted) = (self.cluster.surroundings.declared_daemons(), self.cluster.surroundings.daemons());
        let grown: Vec<(&Arc<Pod>, &Arc<Pod>)> = declared
            .iter()
            .zip(&admitted)
            .filter(|(declared, admitted)| declared.spec.requests != admitted.spec.requests)
            .collect();
        let (now, lessons) = (self.now, &mut self.pool_state(claim.pool()).lessons);
        lessons.daemons.extend(grown.iter().map(|(declared, admitted)| {
            (declared.key.to_string(), (declared.spec.requests.quantities(), admitted.spec.requests.quantities()))
        }));
        let predicted = Resources::from(&claim.status.allocatable);
        let cause = if let Some(taint) = pod.spec.repelled_by(&taints) {
            lessons.taints.retain(|(known, _)| !known.same_as(taint));
            lessons.taints.push((taint.clone(), now));
            format!("it has the taint {taint}, which its NodePool does not list under taints or startupTaints")
        } else if let Some((name, _)) =
            pod.spec.requests.iter().find(|(name, _)| node.allocatable.get(name) < predicted.get(name))
        {
            let amount = |of: &Resources| Resources::quantity(name, of.get(name));
            format!(
                "it has {} of {name} allocatable, not the {} predicted",
                amount(&node.allocatable),
                amount(&predicted)
            )
        } else {
            let (_, admitted) = grown.first()?;
            format!(
                "the pods of DaemonSet {} request {}, more than its template says",
                admitted.key, admitted.spec.requests
            )
        };
        self.recount(claim.pool());
        let report = Report::error("node differs from the prediction")
            .about(Kind::NodeClaim, &claim.metadata)
            .event("PredictionCorrected");
        self.remind(report.detail(format!("the node could not take pod {}: {cause}", pod.key)));
        Some(cause)
    }
}
