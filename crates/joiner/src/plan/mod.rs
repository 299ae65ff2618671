//! `joiner plan`. The structs here are its JSON output.

mod savings;
mod text;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use joiner_api::{Ec2NodeClass, NodePool, Quantities};
use joiner_ec2::{Overheads, Region};
use joiner_model::{Catalog, Machine, Manifests, Placement, PlannedNode, Snapshot};
use joiner_runtime::flags::PolicyFlags;
use serde::Serialize;

use crate::catalogs::{CatalogFlag, Prices};
use crate::output::{self, Format, HOURS_PER_MONTH, counted};

#[derive(Args)]
pub struct Arguments {
    /// Files or folders with NodePools and workloads, or - for standard input
    #[arg(required = true, value_name = "FILE|DIR|-")]
    paths: Vec<PathBuf>,
    /// Give every workload this many replicas
    #[arg(long, value_parser = clap::value_parser!(u32).range(..=200_000))]
    replicas: Option<u32>,
    #[command(flatten)]
    catalog: CatalogFlag,
    #[command(flatten)]
    policies: PolicyFlags,
    /// The form of the output
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    nodes: Vec<Node>,
    usd_per_hour: f64,
    usd_per_month: f64,
    /// No nodes for the same pods can cost less.
    lower_bound_usd_per_hour: f64,
    pods_on_existing_nodes: usize,
    unplaced: Vec<Unplaced>,
    /// Present if there are existing nodes.
    #[serde(skip_serializing_if = "Option::is_none")]
    consolidation: Option<savings::Savings>,
    prices: Prices,
    notes: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Node {
    node_pool: String,
    #[serde(flatten)]
    machine: Machine,
    usd_per_hour: f64,
    /// The dearest of the offerings that EC2 may pick instead.
    max_usd_per_hour: f64,
    instance_types: Vec<String>,
    /// DaemonSets' pods included.
    requests: Quantities,
    allocatable: Quantities,
    pods: Vec<String>,
}

#[derive(Serialize)]
struct Unplaced {
    code: &'static str,
    reason: String,
    pods: Vec<String>,
}

impl Node {
    fn new(snapshot: &Snapshot, node: &PlannedNode) -> Self {
        let (pool, catalog) = (&snapshot.pools[node.pool], &snapshot.pools[node.pool].catalog);
        let mut instance_types: Vec<String> = Vec::new();
        for name in node.alternatives.iter().map(|id| &catalog.instance_type(*id).name) {
            instance_types.extend((!instance_types.contains(name)).then(|| name.clone()));
        }
        Self {
            node_pool: pool.name.clone(),
            machine: catalog.machine(node.offering),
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

fn rounded(dollars: f64) -> f64 {
    (dollars * 1e6).round() / 1e6
}

fn catalog_of(manifests: &Manifests, region: &Region, pool: &NodePool) -> Catalog {
    let name = &pool.class_ref().name;
    let class = manifests
        .classes
        .iter()
        .find(|class| class.metadata.name == *name)
        .cloned()
        .unwrap_or_else(|| Ec2NodeClass::plain(name));
    joiner_ec2::catalog(region, &class.spec, None, Overheads::default())
}

/// What the plan assumed or left out.
fn notes(manifests: &Manifests) -> Vec<String> {
    let mut notes = Vec::new();
    for pool in &manifests.pools {
        let (name, class_name) = (&pool.metadata.name, &pool.class_ref().name);
        match manifests.classes.iter().find(|class| class.metadata.name == *class_name) {
            None => notes.push(format!("EC2NodeClass {class_name} is not among the manifests; NodePool {name} is planned with AL2023's defaults.")),
            Some(class) => {
                notes.extend(joiner_ec2::idle_settings(&class.spec).iter().map(|note| format!("In EC2NodeClass {class_name}, {note}.")));
                let needs_aws = class.spec.capacity_reservation_selector_terms.is_some() || class.spec.placement_group_selector.is_some();
                notes.extend(needs_aws.then(|| format!("NodePool {name} is planned without the reservations and placement group of its class, which only AWS knows.")));
            }
        }
        notes.extend(pool.spec.replicas.map(|_| format!("NodePool {name} is static, and launches nothing for pods.")));
    }
    let idle = manifests.workloads.iter().filter(|workload| workload.replicas == 0).count();
    notes.extend(
        (idle > 0)
            .then(|| format!("With no replicas: {}. --replicas sets a number for all.", counted(idle, "workload"))),
    );
    let ignored: Vec<String> = manifests.ignored.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
    notes.extend((!ignored.is_empty()).then(|| format!("Not read: {}.", ignored.join(", "))));
    notes
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let manifests = crate::input::manifests(&arguments.paths, arguments.replicas.map(|count| count as usize))?;
    let ((region, prices), options) = (arguments.catalog.load()?, arguments.policies.options());
    let mut catalogs: BTreeMap<&str, Arc<Catalog>> = BTreeMap::new();
    for pool in &manifests.pools {
        catalogs.entry(&pool.class_ref().name).or_insert_with(|| Arc::new(catalog_of(&manifests, &region, pool)));
    }
    let snapshot = manifests.snapshot(|pool| catalogs[pool.class_ref().name.as_str()].clone());
    let plan = joiner_solver::solve(&snapshot, options);

    let mut unplaced: Vec<Unplaced> = Vec::new();
    let reasons: Vec<String> = plan.refusals.iter().map(ToString::to_string).collect();
    let mut group_of: BTreeMap<&str, usize> = BTreeMap::new();
    for (pod, placement) in snapshot.pods.iter().zip(&plan.placements) {
        if let Placement::Refused(index) = *placement {
            let group = *group_of.entry(&reasons[index]).or_insert_with(|| {
                unplaced.push(Unplaced {
                    code: plan.refusals[index].code(),
                    reason: reasons[index].clone(),
                    pods: Vec::new(),
                });
                unplaced.len() - 1
            });
            unplaced[group].pods.push(pod.key.to_string());
        }
    }
    let report = Report {
        nodes: plan.nodes.iter().map(|node| Node::new(&snapshot, node)).collect(),
        usd_per_hour: rounded(plan.price()),
        usd_per_month: rounded(plan.price() * HOURS_PER_MONTH),
        lower_bound_usd_per_hour: rounded(joiner_solver::lower_bound(&snapshot, options, &plan)),
        pods_on_existing_nodes: plan
            .placements
            .iter()
            .filter(|placement| matches!(placement, Placement::Host(_)))
            .count(),
        unplaced,
        consolidation: (!snapshot.hosts.is_empty()).then(|| savings::find(&manifests, snapshot, options)),
        prices,
        notes: notes(&manifests),
    };
    match arguments.output {
        Format::Json => output::print_json(&report),
        Format::Text => output::print(&output::printable(&text::render(&report))),
    }
}
