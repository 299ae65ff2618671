//! Works out what Joiner would do, with the solver and the engine's `Preview`. These structs are the JSON output of
//! `joiner plan`, so their field names must not change.

use std::collections::BTreeMap;

use joiner_api::{Quantities, keys};
use joiner_engine::{DisruptionPreview, NodeVerdict, Preview, RequestPlan};
use joiner_model::{Exposure, OfferingKey, Placement, PlannedNode, Snapshot};
use serde::Serialize;

use super::breakage::Breakage;
use super::month::{self, AtMost, Month};
use super::settle::Settled;
use crate::catalogs::Prices;
use crate::input::Inputs;
use crate::output::{HOURS_PER_MONTH, rounded};
use crate::provisioning_requests::RequestRow;
use crate::report::Tile;
use crate::rollouts::RolloutRow;
use crate::scene::Scene;
use crate::status::{NodeRow, Unplaced, unplaced};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Forecast {
    /// What was left out, or is likely to be a mistake.
    pub warnings: Vec<String>,
    /// What the changes break.
    pub breakage: Vec<Breakage>,
    /// The new nodes for pending pods, and their bill.
    pub nodes: Vec<Node>,
    pub usd_per_hour: f64,
    pub usd_per_month: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub month: Option<Month>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub at_most: Option<AtMost>,
    /// No nodes for the same pods can cost less.
    pub lower_bound_usd_per_hour: f64,
    pub pods_on_existing_nodes: usize,
    pub unplaced: Vec<Unplaced>,
    pub exposure: Exposure,
    /// This is present if there are existing nodes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub consolidation: Option<Consolidation>,
    /// The reason for each drifted node's drift, by the node's name.
    pub drifted: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub provisioning_requests: Vec<RequestRow>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub rollouts: Vec<RolloutRow>,
    pub before: Bill,
    pub after: Bill,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub without_changes: Option<Bill>,
    /// The cluster after as many rounds as it takes, with the changes and without.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub settled: Option<Settled>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub settled_without_changes: Option<Settled>,
    pub has_effect: bool,
    pub prices: Prices,
    pub notes: Vec<String>,
    #[serde(skip)]
    pub existing: BTreeMap<String, NodeRow>,
    /// The new nodes, and then the existing ones.
    #[serde(skip)]
    pub tiles: Vec<Tile>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Bill {
    pub nodes: usize,
    pub usd_per_hour: f64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Node {
    pub node_pool: String,
    #[serde(flatten)]
    pub machine: OfferingKey,
    pub usd_per_hour: f64,
    /// The highest price among the offerings that EC2 may pick instead.
    pub max_usd_per_hour: f64,
    pub instance_types: Vec<String>,
    /// These include the requests of DaemonSets' pods.
    pub requests: Quantities,
    pub allocatable: Quantities,
    pub pods: Vec<String>,
}

#[derive(Serialize)]
pub struct Consolidation {
    /// The first steps; later ones may save more.
    pub moves: Vec<Move>,
    pub kept: Vec<Kept>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Move {
    pub removes: Vec<String>,
    pub launches: Vec<Node>,
    pub evictions: usize,
    pub saves_usd_per_hour: f64,
    /// Whether a static pool has more nodes than replicas.
    #[serde(skip)]
    pub is_surplus: bool,
}

#[derive(Serialize)]
pub struct Kept {
    pub node: String,
    pub code: String,
    pub reason: String,
}

impl Node {
    fn new(snapshot: &Snapshot, node: &PlannedNode) -> Self {
        let pool = &snapshot.pools[node.pool];
        let catalog = &pool.catalog;
        let mut instance_types: Vec<String> = Vec::new();
        for name in node.alternatives.iter().map(|id| &catalog.instance_type(*id).name) {
            if !instance_types.contains(name) {
                instance_types.push(name.clone());
            }
        }
        Self {
            node_pool: pool.name.clone(),
            machine: catalog.offering_key(node.offering),
            usd_per_hour: rounded(node.price),
            max_usd_per_hour: rounded(
                node.alternatives.iter().map(|id| catalog.offerings[*id].price).fold(0.0, f64::max),
            ),
            instance_types,
            requests: node.requests.quantities(),
            allocatable: catalog.instance_type(node.offering).allocatable.quantities(),
            pods: node.pods.iter().map(|pod| snapshot.pods[*pod].key.to_string()).collect(),
        }
    }
}

impl Move {
    pub fn new(preview: &Preview, disruption_preview: &DisruptionPreview, found: &joiner_solver::Move) -> Self {
        let input = &disruption_preview.input;
        let snapshot = &disruption_preview.input.snapshot;
        let removed = || found.removes.iter().map(|index| &input.candidates[*index]);
        let launched: f64 = found.launches.iter().map(|node| node.price).sum();
        let nodes = removed().filter_map(|each| preview.cluster().nodes().get(snapshot.hosts[each.host].name.as_str()));
        let billed: f64 = nodes.filter_map(|node| preview.price(node)).sum();
        let real = removed().flat_map(|each| &each.pods).filter(|pod| !snapshot.pods[**pod].is_buffer_unit());
        Self {
            removes: removed().map(|candidate| snapshot.hosts[candidate.host].name.clone()).collect(),
            launches: found.launches.iter().map(|node| Node::new(snapshot, node)).collect(),
            evictions: real.count(),
            saves_usd_per_hour: rounded(billed - launched),
            is_surplus: false,
        }
    }
}

impl Bill {
    pub fn with(self, launches: usize, removals: usize, change: f64) -> Self {
        Self { nodes: self.nodes + launches - removals, usd_per_hour: rounded(self.usd_per_hour + change) }
    }

    pub fn after(self, step: &Move) -> Self {
        self.with(step.launches.len(), step.removes.len(), -step.saves_usd_per_hour)
    }
}

impl Forecast {
    pub fn of(inputs: &Inputs, scene: &Scene) -> anyhow::Result<Self> {
        let mut preview = scene.preview(inputs)?;
        let mut notes = crate::scene::fill_buffers(&mut preview, &inputs.manifests);
        let (statics, surplus) = preview.resize_static_pools();
        for obstacle in statics.iter().filter_map(|each| each.obstacle.as_ref()) {
            notes.push(format!("A static pool stays short of nodes: {obstacle}."));
        }
        for (name, node) in preview.cluster().nodes().iter() {
            if let Some(repair) = preview.repair(node) {
                notes.push(format!("Node {name}: {repair}."));
            }
        }
        let requests = preview.book_requests();
        let rollouts = RolloutRow::all(&preview);
        let snapshot = preview.snapshot();
        let options = preview.options();
        let plan = joiner_solver::solve(&snapshot, options);
        preview.carry_out(&snapshot, &plan);
        let existing: BTreeMap<String, NodeRow> =
            NodeRow::all(&preview).into_iter().map(|row| (row.name.clone(), row)).collect();
        let fixed = || statics.iter().flat_map(|each| each.nodes.iter().map(|node| (&each.snapshot, node)));
        let requested = || requests.iter().flat_map(|each| each.plan.nodes.iter().map(|node| (&each.snapshot, node)));
        let launches = || fixed().chain(requested()).chain(plan.nodes.iter().map(|node| (&snapshot, node)));
        let is_windows = |(snapshot, node): (&Snapshot, &PlannedNode)| {
            snapshot.pools[node.pool].catalog.label(node.offering, keys::OS) == Some(keys::WINDOWS)
        };
        if launches().any(is_windows) {
            notes.push("Windows nodes are shown at the Linux price. Their licence comes on top.".into());
        }
        let fixed_price = fixed().chain(requested()).fold(0.0, |sum, (_, node)| sum + node.price);
        let excess_of =
            |each: &RequestPlan| each.plan.price() - joiner_solver::lower_bound(&each.snapshot, options, &each.plan);
        let requests_above_bound: f64 = requests.iter().filter(|each| !each.plan.nodes.is_empty()).map(excess_of).sum();
        let mut tiles: Vec<Tile> = launches().map(|(snapshot, node)| Tile::of_planned(snapshot, node)).collect();
        let shrinking = surplus.iter().filter_map(|name| existing.get(name)).map(|row| Move {
            removes: vec![row.name.clone()],
            launches: Vec::new(),
            evictions: row.pods,
            saves_usd_per_hour: row.usd_per_hour.unwrap_or(0.0),
            is_surplus: true,
        });
        let consolidation = (!existing.is_empty()).then(|| {
            let disruption_preview = preview.disruption_preview();
            let moves: Vec<Move> = disruption_preview
                .moves
                .iter()
                .map(|found| Move::new(&preview, &disruption_preview, found))
                .chain(shrinking)
                .collect();
            let replacements = disruption_preview.moves.iter().flat_map(|each| &each.launches);
            tiles.extend(replacements.map(|node| Tile::of_planned(&disruption_preview.input.snapshot, node)));
            let is_removed = |name: &String| {
                matches!(disruption_preview.verdicts.get(name), Some(NodeVerdict::Goes { step: Some(_), .. }))
            };
            let mut hosts = snapshot.hosts.clone();
            for (pod, placement) in snapshot.pods.iter().zip(&plan.placements) {
                if let Placement::Host(host) = placement {
                    hosts[*host].pods.push(pod.clone());
                }
            }
            tiles.extend(hosts.iter().map(|host| Tile { is_leaving: is_removed(&host.name), ..Tile::of_host(host) }));
            let kept = disruption_preview.verdicts.into_iter().filter(|(node, _)| !surplus.contains(node)).filter_map(
                |(node, verdict)| match verdict {
                    NodeVerdict::Stays(blocker) => {
                        Some(Kept { node, code: blocker.code().into(), reason: blocker.to_string() })
                    }
                    NodeVerdict::Goes { .. } => None,
                },
            );
            Consolidation { moves, kept: kept.collect() }
        });
        let before = Bill {
            nodes: existing.len(),
            usd_per_hour: rounded(existing.values().filter_map(|row| row.usd_per_hour).sum()),
        };
        let moves = consolidation.iter().flat_map(|each| &each.moves);
        let removed = moves.clone().flat_map(|each| &each.removes).map(String::as_str).collect();
        Ok(Self {
            warnings: inputs.warnings.clone(),
            breakage: Vec::new(),
            month: month::of(inputs, &snapshot, options, plan.price(), fixed_price),
            at_most: None,
            settled: None,
            settled_without_changes: None,
            nodes: launches().map(|(snapshot, node)| Node::new(snapshot, node)).collect(),
            usd_per_hour: rounded(fixed_price + plan.price()),
            usd_per_month: rounded((fixed_price + plan.price()) * HOURS_PER_MONTH),
            lower_bound_usd_per_hour: rounded(
                fixed_price - requests_above_bound + joiner_solver::lower_bound(&snapshot, options, &plan),
            ),
            pods_on_existing_nodes: snapshot
                .pods
                .iter()
                .zip(&plan.placements)
                .filter(|(pod, place)| !pod.is_buffer_unit() && matches!(place, Placement::Host(_)))
                .count(),
            unplaced: unplaced(&snapshot, &plan),
            exposure: crate::exposure::after(&snapshot, &plan, &removed),
            drifted: existing.values().filter_map(|row| Some((row.name.clone(), row.drift.clone()?))).collect(),
            after: moves.fold(before.with(launches().count(), 0, fixed_price + plan.price()), Bill::after),
            provisioning_requests: requests.iter().map(RequestRow::new).collect(),
            rollouts,
            before,
            consolidation,
            without_changes: None,
            has_effect: false,
            prices: scene.prices.clone(),
            notes,
            existing,
            tiles,
        })
    }

    pub fn moves(&self) -> impl Iterator<Item = &Move> {
        self.consolidation.iter().flat_map(|each| &each.moves)
    }

    /// The result is equal for two forecasts that would do the same to the nodes, and leave as many pods without one.
    pub fn actions(&self) -> Vec<String> {
        let launches = self.nodes.iter().chain(self.moves().flat_map(|each| &each.launches));
        let mut all: Vec<String> = launches.map(|node| format!("launch {} {}", node.node_pool, node.machine)).collect();
        all.extend(self.moves().flat_map(|each| &each.removes).map(|node| format!("remove {node}")));
        all.extend(self.drifted.keys().map(|node| format!("drift {node}")));
        all.extend(self.unplaced.iter().map(|group| format!("refuse {} {}", group.pods.len(), group.code)));
        all.extend(
            self.provisioning_requests
                .iter()
                .filter(|row| ["NoRoom", "Failed"].contains(&row.code))
                .map(|row| format!("refuse {}", row.name)),
        );
        all.sort();
        all
    }
}
