//! Judges the moves that consolidation and drift would start together.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_api::{Taint, TaintEffect, keys};
use joiner_model::limits::Footprint;
use joiner_model::{Host, PlannedNode, Pod, Snapshot};

use crate::limits::{Step, judge_limits, judge_spot_shares};
use crate::places::can_place;
use crate::{judge_claim, judge_reservations, new_host, with_daemons};

/// One spot node is replaced by another only if so many types would do.
const MIN_SPOT_TYPES: usize = 15;
/// This many dollars an hour are allowed for rounding.
const ROUNDING: f64 = 1e-6;

/// A node that a move may remove.
#[derive(Clone, Debug, Default)]
pub struct OldNode {
    /// An index into the snapshot's hosts. That host holds only the pods that would not move.
    pub host: usize,
    /// The pods that would move, as indices into the snapshot's pods.
    pub pods: Vec<usize>,
    /// An index into the snapshot's pools, if its own is there.
    pub pool: Option<usize>,
    /// An index into the cluster's budgets.
    pub budget: usize,
    pub footprint: Footprint,
    /// The least that its removal must save, in dollars an hour.
    pub min_saving: f64,
    /// Whether the node has drifted, and so must go at any price.
    pub is_drifted: bool,
}

/// How many more nodes of one pool may be disrupted, for each reason.
#[derive(Clone, Copy, Debug, Default)]
pub struct Budget {
    pub underutilized: usize,
    pub drifted: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Cluster {
    pub snapshot: Snapshot,
    pub nodes: Vec<OldNode>,
    pub budgets: Vec<Budget>,
    pub spot_to_spot: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Move {
    /// Indices into the cluster's nodes.
    pub removes: Vec<usize>,
    pub launches: Vec<PlannedNode>,
    /// What it claims to save, in dollars an hour.
    pub saving: f64,
}

/// Returns the first thing that is wrong. The moves run side by side, and any of them may be called off.
pub fn judge_moves(cluster: &Cluster, moves: &[Move]) -> Result<(), String> {
    let snapshot = &cluster.snapshot;
    judge_budgets(cluster, moves)?;
    for each in moves {
        for node in &each.launches {
            judge_claim(snapshot, node)?;
        }
        if !cluster.is_for_drift(each) {
            judge_saving(cluster, each)?;
            judge_bystanders(cluster, each)?;
            judge_spot_gate(cluster, each)?;
        }
        judge_places(cluster, std::slice::from_ref(each))?;
    }
    judge_places(cluster, moves)?;
    judge_reservations(snapshot, &moves.iter().flat_map(|each| each.launches.clone()).collect::<Vec<_>>())?;
    let steps: Vec<Step> = moves.iter().map(|each| cluster.step(each)).collect();
    judge_limits(snapshot, &steps)?;
    judge_spot_shares(snapshot, &steps)
}

impl Cluster {
    fn removed<'a>(&'a self, each: &'a Move) -> impl Iterator<Item = &'a OldNode> {
        each.removes.iter().map(|index| &self.nodes[*index])
    }

    fn is_for_drift(&self, each: &Move) -> bool {
        self.removed(each).all(|node| node.is_drifted)
    }

    fn step<'a>(&'a self, each: &'a Move) -> Step<'a> {
        Step {
            launches: &each.launches,
            is_for_drift: self.is_for_drift(each),
            removes: self.removed(each).map(|node| (node.pool, &node.footprint)).collect(),
        }
    }
}

/// Every node that is going counts against the budget of each that follows it, whatever its own reason.
fn judge_budgets(cluster: &Cluster, moves: &[Move]) -> Result<(), String> {
    let mut seen = BTreeSet::new();
    let mut going = vec![0; cluster.budgets.len()];
    for index in moves.iter().flat_map(|each| &each.removes) {
        let node = &cluster.nodes[*index];
        let name = &cluster.snapshot.hosts[node.host].name;
        if !seen.insert(index) {
            return Err(format!("{name} is removed twice"));
        }
        going[node.budget] += 1;
        let budget = cluster.budgets[node.budget];
        if going[node.budget] > if node.is_drifted { budget.drifted } else { budget.underutilized } {
            return Err(format!("{name} is over its pool's budget"));
        }
    }
    Ok(())
}

fn judge_saving(cluster: &Cluster, each: &Move) -> Result<(), String> {
    let old_price: f64 = cluster.removed(each).map(|node| node.footprint.price).sum();
    let min_saving: f64 = cluster.removed(each).map(|node| node.min_saving).sum();
    let mut planned_price = 0.0;
    let mut highest_price = 0.0;
    for node in &each.launches {
        let offerings = &cluster.snapshot.pools[node.pool].catalog.offerings;
        planned_price += offerings[node.offering].price;
        highest_price += node.alternatives.iter().map(|id| offerings[*id].price).fold(0.0, f64::max);
    }
    if old_price <= highest_price || old_price - highest_price < min_saving - ROUNDING {
        return Err(format!("a move may save too little: {old_price} becomes up to {highest_price} dollars an hour"));
    }
    if (old_price - planned_price - each.saving).abs() > ROUNDING {
        return Err(format!("a move claims to save {}, and saves {}", each.saving, old_price - planned_price));
    }
    Ok(())
}

/// A node whose pods all go to new nodes of their own must save something by that, whatever the rest of the move saves.
fn judge_bystanders(cluster: &Cluster, each: &Move) -> Result<(), String> {
    for old in cluster.removed(each).filter(|old| !old.pods.is_empty()) {
        let is_only_for_it = |new: &&PlannedNode| new.pods.iter().all(|pod| old.pods.contains(pod));
        let own: Vec<&PlannedNode> = each.launches.iter().filter(is_only_for_it).collect();
        let holds_all = own.iter().map(|new| new.pods.len()).sum::<usize>() == old.pods.len();
        if holds_all && own.iter().map(|new| new.price).sum::<f64>() > old.footprint.price - ROUNDING {
            return Err(format!("{} is replaced for no saving", cluster.snapshot.hosts[old.host].name));
        }
    }
    Ok(())
}

fn judge_spot_gate(cluster: &Cluster, each: &Move) -> Result<(), String> {
    let spot_nodes = cluster.removed(each).filter(|node| node.footprint.is_spot).count();
    if spot_nodes == 0 {
        return Ok(());
    }
    for node in &each.launches {
        let pool = &cluster.snapshot.pools[node.pool];
        let spot = node.alternatives.iter().filter(|id| crate::limits::footprint(pool, **id).is_spot);
        let types: BTreeSet<usize> = spot.map(|id| pool.catalog.offerings[*id].instance_type).collect();
        if !types.is_empty() && !cluster.spot_to_spot {
            return Err("spot replaces spot, and that gate is off".into());
        }
        if spot_nodes == 1 && (1..MIN_SPOT_TYPES).contains(&types.len()) {
            return Err(format!("one spot node is replaced by only {} types", types.len()));
        }
    }
    Ok(())
}

/// The nodes that go stay in the topology, tainted, as they do for the scheduler while they drain.
fn judge_places(cluster: &Cluster, moves: &[Move]) -> Result<(), String> {
    let snapshot = &cluster.snapshot;
    let mut hosts: Vec<Host> = snapshot.hosts.iter().map(|host| with_daemons(snapshot, host.clone())).collect();
    let mut displaced: Vec<Arc<Pod>> = Vec::new();
    for (index, node) in cluster.nodes.iter().enumerate() {
        let pods = node.pods.iter().map(|pod| snapshot.pods[*pod].clone());
        let host = &mut hosts[node.host];
        if moves.iter().any(|each| each.removes.contains(&index)) {
            displaced.extend(pods);
            host.taints.push(Taint::new(keys::DISRUPTED_TAINT, TaintEffect::NoSchedule));
            host.closed = true;
        } else {
            host.pods.extend(pods);
        }
    }
    for node in moves.iter().flat_map(|each| &each.launches) {
        let name = format!("new-{}", hosts.len());
        hosts.push(new_host(snapshot, &snapshot.pools[node.pool], &node.labels, node.offering, &name));
    }
    if can_place(snapshot, hosts, &displaced) {
        return Ok(());
    }
    let names: Vec<String> = displaced.iter().map(|pod| pod.key.to_string()).collect();
    Err(format!("there is no place for all of {}", names.join(", ")))
}
