//! Turns a planned node into a *draft*: a claim that counts as capacity at once, though the API server has yet to hear
//! of it. `controllers::lifecycle` creates it. Joiner chooses its name, so a repeated create is harmless.

use std::sync::Arc;

use joiner_api::{ClaimResources, ClaimSpec, Labels, Meta, NodeClaim, NodePool, Template, keys};
use joiner_model::{Key, Kind, Object, PlannedNode, Pod, Snapshot};

use crate::actions::observe::store_object;
use crate::names;
use crate::objects::claims::{PodCounts, format_planned_pods};
use crate::objects::pools::pool_hash;
use crate::outbox::Outbox;
use crate::report::{Report, count};
use crate::state::State;
use crate::state::cluster::Cluster;
use crate::view::View;

/// Kubernetes' own alphabet for generated names, which spells no words.
const NAME_LETTERS: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";

/// Returns the draft's key, unless the pool has gone meanwhile. The `reason` is for the metric of created claims.
pub fn draft_claim(
    snapshot: &Snapshot,
    node: &PlannedNode,
    reason: &str,
    state: &mut State,
    out: &mut Outbox,
) -> Option<Key> {
    draft_annotated_claim(snapshot, node, reason, Labels::new(), state, out)
}

/// Works like [`draft_claim`], and gives the claim `more_annotations`.
pub fn draft_annotated_claim(
    snapshot: &Snapshot,
    node: &PlannedNode,
    reason: &str,
    more_annotations: Labels,
    state: &mut State,
    out: &mut Outbox,
) -> Option<Key> {
    let view = state.view();
    let pool_name = &snapshot.pools[node.pool].name;
    let pool = view.cluster.pool_named(pool_name)?;
    let template = &pool.spec.template.spec;
    let metadata = Meta {
        name: unused_name(pool_name, view.cluster, out.rng()),
        creation_timestamp: Some(view.now),
        labels: node.labels.clone(),
        annotations: annotations(snapshot, node, pool, view).into_iter().chain(more_annotations).collect(),
        finalizers: vec![keys::FINALIZER.into()],
        owner_references: vec![pool.metadata.as_owner("NodePool")],
        ..Meta::default()
    };
    let spec = ClaimSpec {
        requirements: Arc::new(node.requirements.clone()),
        node_class_ref: pool.class_ref().clone(),
        taints: template.taints().to_vec(),
        startup_taints: template.startup_taints().to_vec(),
        termination_grace_period: template.termination_grace_period.clone(),
        expire_after: template.expire_after.clone(),
        resources: ClaimResources { requests: node.requests.quantities() },
    };
    let key = Key::from(&metadata);
    let priority = node.pods.iter().map(|pod| snapshot.pods[*pod].spec.priority).max();
    state.in_flight.passes.outdate_plans();
    state.in_flight.launches.set_priority(&key, priority.unwrap_or(0));
    let draft = NodeClaim { metadata, spec, ..NodeClaim::default() };
    store_object(Kind::NodeClaim, &key, Some(Object::Claim(Arc::new(draft))), state, out);
    let relaxed = node.min_values_relaxed.to_string();
    out.emit(count(
        "karpenter_nodeclaims_created_total",
        &[("reason", reason), ("nodepool", pool_name), ("min_values_relaxed", &relaxed)],
    ));
    Some(key)
}

fn unused_name(pool: &str, cluster: &Cluster, rng: &mut fastrand::Rng) -> String {
    // A claim's name must fit in a label's value.
    let prefix: String = pool.chars().take(57).collect();
    loop {
        let suffix: String = (0..5).map(|_| char::from(NAME_LETTERS[rng.usize(..NAME_LETTERS.len())])).collect();
        let name = format!("{}-{suffix}", prefix.trim_end_matches('.'));
        if !cluster.claims().contains_key(name.as_str()) {
            return name;
        }
    }
}

fn annotations(snapshot: &Snapshot, node: &PlannedNode, pool: &NodePool, view: View) -> Labels {
    let usable = &snapshot.pools[node.pool];
    let mut pods = PodCounts::new();
    for pod in &node.pods {
        *pods.entry(snapshot.pods[*pod].fingerprint()).or_default() += 1;
    }
    let max_price = node.alternatives.iter().map(|id| usable.catalog.offerings[*id].price).fold(0.0, f64::max);
    let mut annotations = pool.spec.template.metadata.annotations.clone().unwrap_or_default();
    annotations.extend([
        (keys::POOL_HASH.into(), pool_hash(pool)),
        (keys::POOL_HASH_VERSION.into(), Template::HASH_VERSION.into()),
        (keys::MIN_VALUES_RELAXED.into(), node.min_values_relaxed.to_string()),
        (names::MAX_PRICE.into(), format!("{:.6}", max_price + 1e-6)),
        (names::PODS.into(), format_planned_pods(&pods)),
    ]);
    if node.has_first_choice {
        let offering = usable.catalog.offering_key(node.offering);
        annotations.insert(names::FIRST_CHOICE.into(), format!("{}/{}", offering.instance_type, offering.zone));
    }
    if !node.device_drivers.is_empty() {
        annotations.insert(keys::DEVICE_DRIVERS.into(), node.device_drivers.join(","));
    }
    if node.expected_pods > 0 {
        annotations.insert(names::EXPECTED_PODS.into(), node.expected_pods.to_string());
    }
    // A static node is for no pods in particular, and may cost anything unless its type or a limit says otherwise.
    if pool.spec.replicas.is_some() {
        annotations.remove(keys::MIN_VALUES_RELAXED);
        annotations.remove(names::PODS);
        let is_type_open =
            node.requirements.iter().all(|test| test.key != keys::INSTANCE_TYPE || usable.requirements.contains(test));
        if is_type_open && usable.headroom.iter().all(|(name, _)| name == "nodes") {
            annotations.remove(names::MAX_PRICE);
        }
    }
    if let Some(limits) = view.limits_in_force(pool) {
        annotations.insert(names::LIMITS.into(), limits);
    }
    let marks = view.supply.overlays.marks(&usable.name, &node.alternatives);
    if marks.is_repriced {
        annotations.insert(keys::PRICE_OVERLAID.into(), "true".into());
    }
    if marks.is_resized {
        annotations.insert(keys::CAPACITY_OVERLAID.into(), "true".into());
    }
    annotations
}

/// Charges a node that must be launched for pods which consolidation has just moved against that move's saving.
pub fn charge_launch_to_move<'a>(
    pods: impl Iterator<Item = &'a Arc<Pod>>,
    price: f64,
    state: &mut State,
    out: &mut Outbox,
) {
    let Some(missed) = state.in_flight.moves.charge_launch(pods, price, state.now) else { return };
    let detail = format!(
        "predicted {:.4} USD an hour and saved {:.4}, as its pods needed another node; backing off",
        missed.predicted, missed.achieved
    );
    out.emit(Report::info("consolidation missed its saving").detail(detail));
    out.emit(count("joiner_consolidation_misses_total", &[]));
    for pool in &missed.pools {
        state.in_flight.backoffs.note_missed_saving(pool, state.now);
        out.update_pool_soon(pool);
    }
}
