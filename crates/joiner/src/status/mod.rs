//! `joiner status`: the cluster's pools, nodes, pending pods and bill. These structs are its JSON output, which `text`
//! writes for people and `watch` keeps current. `plan` and `explain` describe nodes with the same rows.

mod text;
mod watch;

use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::Args;
use joiner_api::aws::AWS;
use joiner_api::{Meta, NodeClaim, NodePool, Quantities, keys};
use joiner_engine::{Preview, names};
use joiner_model::{Exposure, Node, OfferingKey, Placement, Plan, Replica, Resources, Snapshot};
use joiner_runtime::LeaseState;
use joiner_runtime::terminal::ClusterFlags;
use serde::Serialize;

pub use self::text::against_limits;
use crate::activity::Activity;
use crate::catalogs::Prices;
use crate::output::{OutputFlag, counted, roughly, rounded};
use crate::plan::Bill;
use crate::provisioning_requests::RequestRow;
use crate::rollouts::RolloutRow;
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
    /// The autoscaler's lease, if one can be read.
    #[serde(skip_serializing_if = "Option::is_none")]
    controller: Option<LeaseState>,
    /// What is wrong, with the gravest first.
    warnings: Vec<String>,
    pools: Vec<PoolRow>,
    nodes: Vec<NodeRow>,
    /// Claims that have no node yet, each with what it waits for.
    starting: BTreeMap<String, String>,
    /// The instances of those claims, which are part of the bill.
    unjoined: Bill,
    pending: Vec<Unplaced>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    provisioning_requests: Vec<RequestRow>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    rollouts: Vec<RolloutRow>,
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
        let unjoined = unjoined_instances(preview, |claim| claim.pool() == pool.metadata.name);
        let own = || rows.iter().filter(|row| row.node_pool == pool.metadata.name);
        Self {
            name: pool.metadata.name.clone(),
            nodes: own().count(),
            drifted: own().filter(|row| row.drift.is_some()).count(),
            leaving: own().filter(|row| row.is_leaving()).count(),
            usage: preview.usage(pool).quantities(),
            limits: pool.spec.limits.clone(),
            usd_per_hour: rounded(own().filter_map(|row| row.usd_per_hour).chain(unjoined).sum()),
            problem: preview.launch_problem(pool),
            disruption_problem: preview.allowances(pool).err(),
            exclusions: exclusions(pool),
        }
    }
}

/// The price of each instance that has been launched for one of these claims, and has no node.
pub fn unjoined_instances(preview: &Preview, is_wanted: impl Fn(&NodeClaim) -> bool) -> Vec<f64> {
    let cluster = preview.cluster();
    let is_running = |claim: &NodeClaim| claim.is_launched() && !claim.status.conditions.is_true("InstanceTerminating");
    let claims = cluster
        .claims()
        .values()
        .filter(|claim| cluster.node_of(claim).is_none() && is_running(claim) && is_wanted(claim));
    claims.map(|claim| preview.price_of_claim(claim).unwrap_or(0.0)).collect()
}

/// Says what a pool would do for pending pods, unless the cluster shows that it does not.
fn prospect(preview: &Preview, activity: &Activity, pool: &str) -> String {
    let obstacle =
        preview.cluster().pools().get(pool).and_then(|own| activity.obstacles(preview, own).into_iter().next());
    match (activity.outage(), obstacle) {
        (Some(_), _) => format!("no controller is running; one would launch for it in NodePool {pool}"),
        (None, Some(obstacle)) => format!("it is for NodePool {pool}, whose launches are in trouble. {obstacle}"),
        (None, None) => format!("NodePool {pool} can launch for it"),
    }
}

/// Warns of the pods that need a node, if they have waited for longer than a working controller would let them.
fn overdue_pods(activity: &Activity, snapshot: &Snapshot, plan: &Plan) -> Vec<String> {
    let needy = plan.nodes.iter().flat_map(|node| &node.pods).map(|index| &snapshot.pods[*index]);
    let overdue: Vec<_> = needy.filter_map(|pod| Some((activity.overdue(pod)?, &pod.key))).collect();
    let Some((longest, pod)) = overdue.iter().max() else { return Vec::new() };
    let count = counted(overdue.len(), "pod");
    let warning = format!("No node is on its way for {count} that could have one, after up to {}.", roughly(*longest));
    [warning].into_iter().chain(activity.warnings_about("Pod", pod).into_iter().take(1)).collect()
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

/// The pending pods that no plan has, because they wait for their ProvisioningRequest.
fn consumers(preview: &Preview) -> Vec<Unplaced> {
    let mut groups: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for pod in preview.cluster().pending_pods() {
        if let Some(reason) = preview.consumer_wait(pod) {
            groups.entry(reason).or_default().push(pod.key.to_string());
        }
    }
    groups.into_iter().map(|(reason, pods)| Unplaced { code: "ProvisioningRequest", reason, pods }).collect()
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
    fn of(preview: &mut Preview, activity: &Activity, prices: Prices, arguments: &Arguments) -> Self {
        let mut requests = preview.book_requests();
        requests.retain(|each| {
            arguments.namespace.as_ref().is_none_or(|wanted| each.request.metadata.namespace == *wanted)
        });
        let snapshot = preview.snapshot();
        let plan = joiner_solver::solve(&snapshot, preview.options());
        let prospects: Vec<String> =
            snapshot.pools.iter().map(|pool| prospect(preview, activity, &pool.name)).collect();
        let mut pending = grouped(&snapshot, &plan, |placement| match placement {
            Placement::Host(_) => Some(("HasRoom", "a node that exists or is starting has room".into())),
            Placement::New(node) => Some(("NeedsNode", prospects[plan.nodes[node].pool].clone())),
            Placement::Refused(_) => refusal(&plan, placement),
        });
        pending.extend(consumers(preview));
        let mut warnings: Vec<String> = activity.outage().into_iter().collect();
        warnings.extend(overdue_pods(activity, &snapshot, &plan));
        warnings.extend(preview.problems().into_iter().map(crate::explain::sentence));
        if let Some(namespace) = &arguments.namespace {
            for group in &mut pending {
                group.pods.retain(|pod| pod.split('/').next() == Some(namespace));
            }
            pending.retain(|group| !group.pods.is_empty());
        }
        let cluster = preview.cluster();
        let mut nodes = NodeRow::all(preview);
        let pools = cluster.pools().values().map(|pool| PoolRow::new(preview, pool, &nodes)).collect();
        let is_selected = |meta: &Meta| arguments.selector.iter().all(|(key, value)| meta.label(key) == Some(value));
        let unjoined = unjoined_instances(preview, |claim| is_selected(&claim.metadata));
        let unjoined = Bill { nodes: unjoined.len(), usd_per_hour: rounded(unjoined.iter().sum()) };
        nodes.retain(|row| cluster.nodes().get(row.name.as_str()).is_some_and(|node| is_selected(&node.metadata)));
        nodes.sort_by(|a, b| a.node_pool.cmp(&b.node_pool));
        // The preview's own drafts are in no cluster.
        let nodeless =
            cluster.claims().values().filter(|claim| cluster.node_of(claim).is_none() && !preview.has_drafted(claim));
        Self {
            controller: activity.lease.clone(),
            warnings,
            pools,
            usd_per_hour: rounded(nodes.iter().filter_map(|row| row.usd_per_hour).sum::<f64>() + unjoined.usd_per_hour),
            unjoined,
            nodes,
            starting: nodeless.filter_map(|claim| Some((claim.metadata.name.clone(), awaited(claim)?))).collect(),
            pending,
            provisioning_requests: requests.iter().map(RequestRow::new).collect(),
            rollouts: RolloutRow::all(preview),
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
    let inputs = arguments.scene.input.gather(&arguments.files, &arguments.cluster, false, Default::default())?;
    let scene = arguments.scene.scene(&inputs.manifests)?;
    let activity = Activity::new(&inputs.manifests.leases, &inputs.manifests.events, inputs.now);
    let mut status = Status::of(&mut scene.preview(&inputs)?, &activity, scene.prices, arguments);
    status.warnings.extend(inputs.warnings);
    arguments.output.print(&status, |is_wide| text::render(&status, is_wide))
}
