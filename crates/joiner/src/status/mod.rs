//! `joiner status`: the cluster's pools, nodes, pending pods and bill. These structs are its JSON output, which `text`
//! writes for people and `watch` keeps current. `plan` and `explain` describe nodes with the same rows.

mod text;
mod watch;

use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::Args;
use joiner_api::aws::AWS;
use joiner_api::{NodeClaim, NodePool, Quantities, keys};
use joiner_engine::{Preview, names};
use joiner_model::{Exposure, Node, OfferingKey, Placement, Plan, Replica, Resources, Snapshot};
use joiner_runtime::terminal::ClusterFlags;
use serde::Serialize;

pub use self::text::against_limits;
use crate::catalogs::Prices;
use crate::output::{OutputFlag, rounded};
use crate::scene::SceneFlags;

#[derive(Args)]
#[command(after_help = "Examples:
  joiner status
  joiner status --watch
  joiner status -f cluster.json -o wide")]
pub struct Arguments {
    /// Read an export or a snapshot, in place of the cluster
    #[arg(short, long = "filename", value_name = "FILE|DIR|-")]
    files: Vec<PathBuf>,
    /// Keep the view current, until q is pressed
    #[arg(short, long, conflicts_with = "files")]
    watch: bool,
    /// Show only this namespace's pending pods and exposed workloads
    #[arg(short, long)]
    namespace: Option<String>,
    /// Show only the nodes with these labels
    #[arg(short = 'l', long, value_name = "KEY=VALUE,...", value_delimiter = ',', value_parser = label)]
    selector: Vec<(String, String)>,
    #[command(flatten)]
    cluster: ClusterFlags,
    #[command(flatten)]
    scene: SceneFlags,
    #[command(flatten)]
    output: OutputFlag,
}

fn label(text: &str) -> Result<(String, String), String> {
    let pair = text.split_once('=').filter(|(key, _)| !key.ends_with('!'));
    pair.map(|(key, value)| (key.into(), value.trim_start_matches('=').into())).ok_or("write key=value".into())
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    pools: Vec<PoolRow>,
    nodes: Vec<NodeRow>,
    /// Claims that have no node yet, each with what it waits for.
    starting: BTreeMap<String, String>,
    pending: Vec<Unplaced>,
    exposure: Exposure,
    usd_per_hour: f64,
    prices: Prices,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PoolRow {
    name: String,
    nodes: usize,
    drifted: usize,
    leaving: usize,
    usage: Quantities,
    limits: Quantities,
    usd_per_hour: f64,
    /// Why the pool launches nothing.
    problem: Option<String>,
    /// Why none of its nodes is disrupted.
    disruption_problem: Option<String>,
    exclusions: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeRow {
    pub name: String,
    /// This is empty for a node of no pool.
    pub node_pool: String,
    #[serde(flatten)]
    pub machine: Option<OfferingKey>,
    pub usd_per_hour: Option<f64>,
    /// DaemonSets' pods are not counted.
    pub pods: usize,
    pub requests: Quantities,
    pub allocatable: Quantities,
    pub state: NodeState,
    pub drift: Option<String>,
    node_claim: Option<String>,
    age_seconds: Option<u64>,
}

#[derive(Serialize)]
pub struct Unplaced {
    pub code: &'static str,
    pub reason: String,
    pub pods: Vec<String>,
}

#[derive(Clone, Copy)]
pub enum NodeState {
    Draining,
    Replacing,
    Starting,
    NotReady,
    Cordoned,
    Drifted,
    Ready,
}

impl NodeState {
    fn of(node: &Node, claim: Option<&NodeClaim>) -> Self {
        let is_true = |condition: &str| claim.is_some_and(|claim| claim.status.conditions.is_true(condition));
        if node.metadata.is_deleting() || claim.is_some_and(|claim| claim.metadata.is_deleting()) {
            Self::Draining
        } else if is_true("DisruptionReason") {
            Self::Replacing
        } else if claim.is_some_and(|claim| !claim.is_initialized()) {
            Self::Starting
        } else if !node.ready {
            Self::NotReady
        } else if node.cordoned && !names::is_held_by_cordon(node) {
            Self::Cordoned
        } else if is_true("Drifted") {
            Self::Drifted
        } else {
            Self::Ready
        }
    }

    fn as_str(self) -> &'static str {
        match self {
            Self::Draining => "Draining",
            Self::Replacing => "Replacing",
            Self::Starting => "Starting",
            Self::NotReady => "NotReady",
            Self::Cordoned => "Cordoned",
            Self::Drifted => "Drifted",
            Self::Ready => "Ready",
        }
    }
}

impl Serialize for NodeState {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl NodeRow {
    pub fn all(preview: &Preview) -> Vec<Self> {
        preview.cluster().nodes().values().map(|node| Self::new(preview, node)).collect()
    }

    pub fn new(preview: &Preview, node: &Node) -> Self {
        let meta = &node.metadata;
        let claim = preview.cluster().claim_of(node);
        let pods = || preview.cluster().pods_on(&meta.name);
        let drifted = claim.filter(|claim| claim.status.conditions.is_true("Drifted"));
        Self {
            name: meta.name.clone(),
            node_pool: meta.label(keys::POOL).unwrap_or_default().into(),
            machine: node.offering_key(&AWS),
            usd_per_hour: preview.price(node).map(rounded),
            pods: pods().filter(|pod| !pod.belongs_to_node()).count(),
            requests: pods().map(|pod| &pod.spec.requests).sum::<Resources>().quantities(),
            allocatable: node.allocatable.quantities(),
            state: NodeState::of(node, claim.map(|claim| &**claim)),
            drift: drifted.and_then(|claim| Some(claim.status.conditions.get("Drifted")?.reason.clone())),
            node_claim: claim.map(|claim| claim.metadata.name.clone()),
            age_seconds: meta.creation_timestamp.map(|created| preview.now().since(created).as_secs()),
        }
    }

    pub fn machine_text(&self) -> String {
        self.machine.as_ref().map_or("of an unknown type".into(), ToString::to_string)
    }

    fn is_leaving(&self) -> bool {
        matches!(self.state, NodeState::Draining | NodeState::Replacing)
    }
}

impl PoolRow {
    fn new(preview: &Preview, pool: &NodePool, rows: &[NodeRow]) -> Self {
        let own = || rows.iter().filter(|row| row.node_pool == pool.metadata.name);
        Self {
            name: pool.metadata.name.clone(),
            nodes: own().count(),
            drifted: own().filter(|row| row.drift.is_some()).count(),
            leaving: own().filter(|row| row.is_leaving()).count(),
            usage: preview.usage(pool).quantities(),
            limits: pool.spec.limits.clone(),
            usd_per_hour: rounded(own().filter_map(|row| row.usd_per_hour).sum()),
            problem: preview.launch_problem(pool),
            disruption_problem: preview.allowances(pool).err(),
            exclusions: exclusions(pool),
        }
    }
}

pub fn exclusions(pool: &NodePool) -> Option<String> {
    pool.status
        .conditions
        .get(names::LAUNCHABLE)
        .map(|found| if found.message.is_empty() { &found.reason } else { &found.message }.clone())
}

/// What a claim that is starting or leaving waits for, as in "for its launch", and why.
pub fn awaited(claim: &NodeClaim) -> Option<String> {
    let steps: &[(&str, &str)] = if claim.metadata.is_deleting() {
        &[("Drained", "its node to drain"), ("VolumesDetached", "its volumes to detach"), ("", "its instance to end")]
    } else {
        &[("Launched", "its launch"), ("Registered", "its node to join"), ("Initialized", "its node to become usable")]
    };
    let (condition, wait) = steps.iter().find(|(condition, _)| !claim.status.conditions.is_true(condition))?;
    let cause = claim.status.conditions.get(condition).filter(|found| !found.message.is_empty());
    Some(format!("for {wait}{}", cause.map_or(String::new(), |found| format!(": {}", found.message))))
}

/// Groups the pods by what `describe` says of each placement.
fn grouped(
    snapshot: &Snapshot,
    plan: &Plan,
    describe: impl Fn(Placement) -> Option<(&'static str, String)>,
) -> Vec<Unplaced> {
    let mut groups: BTreeMap<(&'static str, String), Vec<String>> = BTreeMap::new();
    for (pod, placement) in snapshot.pods.iter().zip(&plan.placements) {
        if let Some(group) = describe(*placement) {
            groups.entry(group).or_default().push(pod.key.to_string());
        }
    }
    groups.into_iter().map(|((code, reason), pods)| Unplaced { code, reason, pods }).collect()
}

fn refusal(plan: &Plan, placement: Placement) -> Option<(&'static str, String)> {
    let Placement::Refused(index) = placement else { return None };
    Some((plan.refusals[index].code(), plan.refusals[index].to_string()))
}

pub fn unplaced(snapshot: &Snapshot, plan: &Plan) -> Vec<Unplaced> {
    grouped(snapshot, plan, |placement| refusal(plan, placement))
}

fn exposure(preview: &Preview, namespace: Option<&str>) -> Exposure {
    let cluster = preview.cluster();
    let pods = cluster.pods().values().filter(|pod| namespace.is_none_or(|wanted| pod.spec.namespace == wanted));
    Exposure::of(pods.filter_map(|pod| {
        let meta = &cluster.node_of_pod(pod)?.metadata;
        Some(Replica { pod, node: &meta.name, zone: meta.label(keys::ZONE) })
    }))
}

impl Status {
    fn of(preview: &mut Preview, prices: Prices, arguments: &Arguments) -> Self {
        let snapshot = preview.snapshot();
        let plan = joiner_solver::solve(&snapshot, preview.options());
        let mut pending = grouped(&snapshot, &plan, |placement| match placement {
            Placement::Host(_) => Some(("HasRoom", "a node that exists or is starting has room".into())),
            Placement::New(node) => Some((
                "NeedsNode",
                format!("NodePool {} can launch for it", snapshot.pools[plan.nodes[node].pool].name),
            )),
            Placement::Refused(_) => refusal(&plan, placement),
        });
        if let Some(namespace) = &arguments.namespace {
            for group in &mut pending {
                group.pods.retain(|pod| pod.split('/').next() == Some(namespace));
            }
            pending.retain(|group| !group.pods.is_empty());
        }
        let cluster = preview.cluster();
        let mut nodes = NodeRow::all(preview);
        let pools = cluster.pools().values().map(|pool| PoolRow::new(preview, pool, &nodes)).collect();
        let is_selected =
            |node: &Node| arguments.selector.iter().all(|(key, value)| node.metadata.label(key) == Some(value));
        nodes.retain(|row| cluster.nodes().get(&row.name.as_str().into()).is_some_and(|node| is_selected(node)));
        nodes.sort_by(|a, b| a.node_pool.cmp(&b.node_pool));
        let nodeless = cluster.claims().values().filter(|claim| cluster.node_of(claim).is_none());
        Self {
            pools,
            usd_per_hour: rounded(nodes.iter().filter_map(|row| row.usd_per_hour).sum()),
            nodes,
            starting: nodeless.filter_map(|claim| Some((claim.metadata.name.clone(), awaited(claim)?))).collect(),
            pending,
            exposure: exposure(preview, arguments.namespace.as_deref()),
            prices,
        }
    }
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    if arguments.watch {
        return tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()?
            .block_on(watch::run(arguments));
    }
    let (mut preview, prices) =
        arguments.scene.stage(&crate::input::gather(&arguments.files, &arguments.cluster, false, None)?)?;
    let status = Status::of(&mut preview, prices, arguments);
    arguments.output.print(&status, |is_wide| text::render(&status, is_wide))
}
