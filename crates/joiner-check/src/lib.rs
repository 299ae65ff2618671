//! A naive judge of plans and of consolidation's moves. It shares no code with the solver: it binds one pod at a time
//! by kube-scheduler's filters, and counts everything afresh for each.
//!
//! [`judge`] checks a plan, and [`judge_moves`] a set of moves. Both rest on `filters`, which says whether one pod may
//! go on one node, and on `limits`. For moves, `places` searches for a way to bind the displaced pods.

mod filters;
mod limits;
mod moves;
mod places;
mod volumes;

use std::collections::BTreeSet;

use joiner_api::{Labels, keys};
use joiner_model::{Host, OfferingId, Placement, Plan, PlannedNode, Pool, Reservation, Resources, Snapshot};

pub use crate::filters::Filters;
use crate::limits::{Step, judge_limits, judge_spot_shares};
pub use crate::moves::{Budget, Cluster, Move, OldNode, judge_moves};

/// A node as it will be once launched as this offering, with its DaemonSet pods.
fn new_host(snapshot: &Snapshot, pool: &Pool, labels: &Labels, offering: OfferingId, name: &str) -> Host {
    let instance_type = pool.catalog.instance_type(offering);
    let mut labels: Labels = pool.catalog.labels(offering).into_iter().chain(labels.clone()).collect();
    labels.extend(
        [(keys::HOSTNAME, name), (keys::REGISTERED, "true"), (keys::INITIALIZED, "true")]
            .map(|(key, value)| (key.into(), value.into())),
    );
    let attach_limits = pool.catalog.attach_limits(offering);
    let host = Host {
        name: name.into(),
        labels,
        taints: pool.taints.clone(),
        allocatable: instance_type.allocatable.clone(),
        attach_limits,
        is_new: true,
        ..Host::default()
    };
    with_daemons(snapshot, host)
}

fn with_daemons(snapshot: &Snapshot, mut host: Host) -> Host {
    let missing: Vec<_> = snapshot.daemons.iter().filter(|daemon| host.awaits(daemon)).cloned().collect();
    host.pods.extend(missing);
    host
}

/// The snapshot's hosts, then the plan's nodes, before any pending pod is bound.
pub fn hosts_of(snapshot: &Snapshot, plan: &Plan) -> Vec<Host> {
    let planned = plan.nodes.iter().enumerate();
    let new = planned.map(|(index, node)| {
        new_host(snapshot, &snapshot.pools[node.pool], &node.labels, node.offering, &format!("new-{index}"))
    });
    snapshot.hosts.iter().map(|host| with_daemons(snapshot, host.clone())).chain(new).collect()
}

/// Every node that could be launched on top of the plan, in pools without `minValues`. A custom label takes each value
/// that its pool lists.
pub fn candidates(snapshot: &Snapshot, plan: &Plan) -> Vec<Host> {
    let mut found = Vec::new();
    for (index, pool) in snapshot
        .pools
        .iter()
        .enumerate()
        .filter(|(_, pool)| pool.requirements.iter().all(|test| test.min_values.is_none()))
    {
        let mut labelings = vec![pool.labels.clone()];
        for test in pool.requirements.iter().filter(|test| !pool.catalog.decides(&test.key)) {
            let with = |labels: &Labels, value: &String| {
                labels.clone().into_iter().chain([(test.key.clone(), value.clone())]).collect()
            };
            labelings =
                labelings.iter().flat_map(|labels| test.values.iter().map(move |value| with(labels, value))).collect();
        }
        let is_affordable = |id: &OfferingId| {
            let has_room = |reservation: &Reservation| reserved_room(snapshot, &plan.nodes, &reservation.id) > 0;
            pool.catalog.reservation(*id).is_none_or(has_room) && is_within_limits(snapshot, plan, index, *id)
        };
        for offering in pool.available.ones().filter(is_affordable) {
            found.extend(labelings.iter().map(|labels| new_host(snapshot, pool, labels, offering, "candidate")));
        }
    }
    found
}

/// Whether one more node would be within limits, caps and shares, if each planned one is launched as it was sized.
fn is_within_limits(snapshot: &Snapshot, plan: &Plan, pool: usize, offering: OfferingId) -> bool {
    let as_sized = |pool: usize, offering: OfferingId| PlannedNode {
        pool,
        offering,
        price: 0.0,
        commitment: None,
        alternatives: vec![offering],
        labels: Labels::new(),
        requirements: Vec::new(),
        min_values_relaxed: false,
        has_first_choice: false,
        expected_pods: 0,
        device_drivers: Default::default(),
        requests: Resources::default(),
        pods: Vec::new(),
    };
    let mut launches: Vec<PlannedNode> = plan.nodes.iter().map(|node| as_sized(node.pool, node.offering)).collect();
    launches.push(as_sized(pool, offering));
    judge_launches(snapshot, &launches).is_ok()
}

fn judge_launches(snapshot: &Snapshot, launches: &[PlannedNode]) -> Result<(), String> {
    let steps = [Step { launches, removes: Vec::new(), is_for_drift: false }];
    judge_limits(snapshot, &steps)?;
    judge_spot_shares(snapshot, &steps)
}

/// Binds the plan's pods in its order. Returns the cluster after that, or the first thing that is wrong.
pub fn judge(snapshot: &Snapshot, plan: &Plan) -> Result<Vec<Host>, String> {
    let placed: BTreeSet<usize> =
        (0..plan.placements.len()).filter(|pod| !matches!(plan.placements[*pod], Placement::Refused(_))).collect();
    if plan.placements.len() != snapshot.pods.len()
        || plan.order.len() != placed.len()
        || !plan.order.iter().all(|pod| placed.contains(pod))
    {
        return Err("the placements and the order do not cover each pod once".into());
    }
    let mut hosts = hosts_of(snapshot, plan);
    for &index in &plan.order {
        let pod = &snapshot.pods[index];
        let at = match plan.placements[index] {
            Placement::Host(host) => host,
            Placement::New(node) if plan.nodes[node].pods.contains(&index) => snapshot.hosts.len() + node,
            _ => return Err(format!("{} is missing from its node's list", pod.key)),
        };
        if let Some(filter) = Filters::new(snapshot, pod, hosts.iter()).objection(&hosts[at]) {
            return Err(format!("{} cannot be bound to {}: {filter}", pod.key, hosts[at].name));
        }
        hosts[at].pods.push(pod.clone());
    }
    for (index, node) in plan.nodes.iter().enumerate() {
        judge_claim(snapshot, node).map_err(|problem| format!("new-{index}: {problem}"))?;
    }
    judge_launches(snapshot, &plan.nodes)?;
    judge_reservations(snapshot, &plan.nodes)?;
    Ok(hosts)
}

fn judge_reservations(snapshot: &Snapshot, nodes: &[PlannedNode]) -> Result<(), String> {
    let mut held = nodes.iter().filter_map(|node| snapshot.pools[node.pool].catalog.reservation(node.offering));
    match held.find(|reservation| reserved_room(snapshot, nodes, &reservation.id) < 0) {
        Some(reservation) => Err(format!("{} is over-committed", reservation.id)),
        None => Ok(()),
    }
}

/// What these nodes leave of a reservation.
fn reserved_room(snapshot: &Snapshot, nodes: &[PlannedNode], id: &str) -> i64 {
    let held = nodes.iter().filter_map(|node| snapshot.pools[node.pool].catalog.reservation(node.offering));
    snapshot.reservations.get(id).unwrap_or(&0) - held.filter(|reservation| reservation.id == id).count() as i64
}

/// Whatever the claim's requirements let EC2 launch must hold its pods.
fn judge_claim(snapshot: &Snapshot, node: &PlannedNode) -> Result<(), String> {
    let pool = &snapshot.pools[node.pool];
    let launchable = pool.catalog.meeting(&node.requirements);
    if node.pods.is_empty() || !node.alternatives.contains(&node.offering) {
        return Err("it has no pods, or does not list its own offering".into());
    }
    if !node.alternatives.iter().all(|id| launchable.contains(*id) && pool.available.contains(*id)) {
        return Err("an alternative is unavailable or outside its requirements".into());
    }
    for offering in launchable.ones() {
        let host = new_host(snapshot, pool, &node.labels, offering, "alternative");
        let pods = || node.pods.iter().map(|pod| &snapshot.pods[*pod]);
        let requests: Resources = host.pods.iter().chain(pods()).map(|pod| &pod.spec.requests).sum();
        // As in kube-scheduler, a resource that is short stops only the pods that request it.
        let has_room = |(name, _): (&str, i64)| requests.get(name) <= host.allocatable.get(name);
        let suits = pods()
            .all(|pod| pod.spec.nodes.matches(&host.name, &host.labels) && pod.spec.requests.iter().all(has_room));
        if !suits || !pool.requirements.iter().all(|test| test.matches(&host.labels)) {
            return Err(format!("{} would not do", pool.catalog.offering_key(offering)));
        }
    }
    let is_exempt =
        node.min_values_relaxed || node.commitment.is_some() || pool.catalog.reservation(node.offering).is_some();
    for test in pool.requirements.iter().filter(|test| pool.catalog.defines(&test.key) && !is_exempt) {
        let values: BTreeSet<_> = node.alternatives.iter().map(|id| pool.catalog.label(*id, &test.key)).collect();
        if values.len() < test.min_values.unwrap_or(0) {
            return Err(format!("too few values of {}", test.key));
        }
    }
    Ok(())
}
