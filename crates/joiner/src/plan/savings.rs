//! The consolidation that existing nodes would get, budgets and waiting times aside.

use std::sync::Arc;

use joiner_api::{ConsolidationPolicy, Time, keys};
use joiner_model::{Machine, Manifests, Market, Pod, Snapshot};
use joiner_solver::{Allowance, Candidate, Options, Survey};
use serde::Serialize;

use super::{Node, rounded};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Savings {
    /// The first steps; later ones may save more.
    pub moves: Vec<Move>,
    /// Nodes that are not considered, each with the reason.
    pub kept: Vec<(String, String)>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Move {
    pub removes: Vec<String>,
    pub(super) launches: Vec<Node>,
    pub evictions: usize,
    pub saves_usd_per_hour: f64,
}

/// The candidate without its pods, or why the node stays.
fn candidate(manifests: &Manifests, snapshot: &Snapshot, host: usize) -> Result<Candidate, String> {
    let (node, pods) = (&manifests.nodes[host], &snapshot.hosts[host].pods);
    let name = node.metadata.label(keys::POOL).ok_or("no NodePool manages it")?;
    let pool = snapshot
        .pools
        .iter()
        .position(|pool| pool.name == name)
        .ok_or(format!("its NodePool {name} is static, or not among the manifests"))?;
    let settings = &manifests
        .pools
        .iter()
        .find(|pool| pool.metadata.name == name)
        .ok_or("its NodePool is missing")?
        .spec
        .disruption;
    let is_empty = !pods.iter().any(|pod| pod.is_reschedulable());
    if settings.quiet_period().is_none() || settings.consolidation_policy == ConsolidationPolicy::WhenEmpty && !is_empty
    {
        return Err("its NodePool's disruption settings rule it out".into());
    }
    if node.metadata.annotation(keys::DO_NOT_DISRUPT) == Some("true") {
        return Err("it has do-not-disrupt".into());
    }
    for pod in pods {
        let pinning = manifests.surroundings.budgets_of(pod).find(|(_, budget)| budget.never_allows);
        if let Some(blocker) = pod
            .is_protected(Time::now())
            .then(|| "do-not-disrupt".to_owned())
            .or(pinning.map(|(key, _)| format!("PodDisruptionBudget {key}")))
        {
            return Err(format!("pod {} is pinned by {blocker}", pod.key));
        }
    }
    let catalog = &snapshot.pools[pool].catalog;
    let offering = Machine::from_labels(&node.metadata.labels).and_then(|machine| catalog.find(&machine));
    let offering = catalog.offerings
        [offering.ok_or("its instance type, zone and capacity type have no price in the catalogue")?];
    Ok(Candidate {
        host,
        pool: Some(pool),
        capacity: node.capacity.clone(),
        price: offering.price,
        is_spot: offering.market == Market::Spot,
        ..Candidate::default()
    })
}

pub fn find(manifests: &Manifests, snapshot: Snapshot, options: Options) -> Savings {
    let unlimited = Allowance { at_most: usize::MAX, to_save: usize::MAX, to_update: usize::MAX };
    let mut survey = Survey { allowances: vec![unlimited; snapshot.pools.len()], snapshot, ..Survey::default() };
    let mut kept = Vec::new();
    for host in 0..survey.snapshot.hosts.len() {
        match candidate(manifests, &survey.snapshot, host) {
            Ok(candidate) => {
                let snapshot = &mut survey.snapshot;
                let moving: Vec<Arc<Pod>> =
                    snapshot.hosts[host].pods.extract_if(.., |pod| pod.is_reschedulable()).collect();
                let pods = (snapshot.pods.len()..snapshot.pods.len() + moving.len()).collect();
                snapshot.pods.extend(moving);
                survey.candidates.push(Candidate { pods, allowance: candidate.pool.unwrap_or(0), ..candidate });
            }
            Err(reason) => kept.push((survey.snapshot.hosts[host].name.clone(), reason)),
        }
    }
    let describe = |found: &joiner_solver::Move| {
        let removed = || found.removes.iter().map(|index| &survey.candidates[*index]);
        Move {
            removes: removed().map(|candidate| survey.snapshot.hosts[candidate.host].name.clone()).collect(),
            launches: found.launches.iter().map(|node| Node::new(&survey.snapshot, node)).collect(),
            evictions: removed().map(|candidate| candidate.pods.len()).sum(),
            saves_usd_per_hour: rounded(found.saving),
        }
    };
    Savings { moves: joiner_solver::consolidate(&survey, options).moves.iter().map(describe).collect(), kept }
}
