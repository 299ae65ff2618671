//! `joiner plan`: what would be launched and removed. `forecast` works out the first round, `settle` the later ones, `month`
//! the cost of demand that varies, and `breakage` what a change breaks. `text` and `page` show it.

pub mod breakage;
mod forecast;
mod month;
mod page;
pub mod settle;
mod text;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;
use joiner_manifests::ReaderOptions;
use joiner_runtime::terminal::ClusterFlags;

use self::breakage::{FreshLayout, Side};
use self::forecast::Forecast;
pub use self::forecast::{Bill, Move};
use self::month::AtMost;
use self::settle::settle;
use crate::input::Inputs;
use crate::output::{Busy, OutputFlag, counted};
use crate::scene::{Scene, SceneFlags};

/// For more nodes than this, settling takes long enough that it is left to `joiner check`.
const MAX_NODES_TO_SETTLE: usize = 200;

#[derive(Args)]
#[command(after_help = "Examples:
  joiner plan nodepools.yaml workloads/          What these would get on an empty cluster
  joiner plan --live                             What Joiner would do to the cluster now
  joiner plan cluster.json changed-pool.yaml     What a change would do to a snapshot")]
pub struct Arguments {
    /// Manifests, an export or a snapshot: files, folders, or - for standard input
    #[arg(value_name = "FILE|DIR|-", required_unless_present_any = ["live", "kubeconfig", "context"])]
    paths: Vec<PathBuf>,
    /// Start from the cluster, and take the files as changes to it. Nothing is written
    #[arg(long)]
    live: bool,
    #[command(flatten)]
    cluster: ClusterFlags,
    /// The namespace of the objects that name none
    #[arg(short, long)]
    namespace: Option<String>,
    /// Give every workload this many replicas
    #[arg(long, value_parser = clap::value_parser!(u32).range(..=200_000))]
    replicas: Option<u32>,
    #[command(flatten)]
    scene: SceneFlags,
    /// Exit with 2 if the plan does something; with changes, if they make a difference
    #[arg(long)]
    detailed_exitcode: bool,
    /// Also write a page with charts
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    #[command(flatten)]
    output: OutputFlag,
}

/// What the plan assumed or left out.
fn notes(inputs: &Inputs) -> Vec<String> {
    let manifests = &inputs.manifests;
    let mut notes = Vec::new();
    for pool in &manifests.pools {
        let name = &pool.metadata.name;
        let class_name = &pool.class_ref().name;
        match manifests.classes.iter().find(|class| class.metadata.name == *class_name) {
            None if inputs.is_whole => notes.push(format!("EC2NodeClass {class_name} does not exist, so NodePool {name} launches nothing.")),
            None => notes.push(format!("EC2NodeClass {class_name} is not among the manifests; NodePool {name} is planned with AL2023's defaults.")),
            Some(class) => {
                notes.extend(joiner_ec2::idle_settings(&class.spec).iter().map(|note| format!("In EC2NodeClass {class_name}, {note}.")));
                let needs_aws = class.spec.capacity_reservation_selector_terms.is_some() || class.spec.placement_group_selector.is_some();
                if needs_aws {
                    notes.push(format!("NodePool {name} is planned without the reservations and placement group of its class, which only AWS knows."));
                }
            }
        }
        if pool.spec.replicas.is_some() {
            notes.push(format!("NodePool {name} is static, and launches nothing for pods."));
        }
    }
    notes.extend(manifests.assumptions.iter().cloned());
    let idle = manifests.workloads.iter().filter(|workload| workload.replicas == 0 && workload.range.is_none()).count();
    if idle > 0 {
        notes.push(format!("With no replicas: {}. --replicas sets a number for all.", counted(idle, "workload")));
    }
    let ignored: Vec<String> = manifests.ignored.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
    if !ignored.is_empty() {
        notes.push(format!("Not read: {}.", ignored.join(", ")));
    }
    notes
}

fn add_most_replicas(forecast: &mut Forecast, inputs: &Inputs, scene: &Scene) -> anyhow::Result<()> {
    if inputs
        .manifests
        .workloads
        .iter()
        .all(|each| each.range.as_ref().is_none_or(|range| *range.end() == each.replicas))
    {
        return Ok(());
    }
    let Some(manifests) = inputs.manifests.at_most() else {
        forecast.notes.push("The autoscalers' most replicas are too many to plan.".into());
        return Ok(());
    };
    let largest = Forecast::of(&Inputs { manifests, ..inputs.clone() }, scene)?;
    forecast.at_most = Some(AtMost {
        pods: largest.nodes.iter().map(|node| node.pods.len()).sum(),
        unplaced_pods: largest.unplaced.iter().map(|group| group.pods.len()).sum(),
        nodes: largest.nodes.len(),
        usd_per_hour: largest.usd_per_hour,
        usd_per_month: largest.month.map_or(largest.usd_per_month, |month| month.usd),
    });
    Ok(())
}

/// Returns what would be done without the changes.
fn add_comparison(
    forecast: &mut Forecast,
    inputs: &Inputs,
    unchanged: &Inputs,
    scene: &Scene,
) -> anyhow::Result<Vec<String>> {
    let baseline = Forecast::of(unchanged, scene)?;
    forecast.without_changes = Some(baseline.after);
    let can_settle = forecast.before.nodes <= MAX_NODES_TO_SETTLE;
    let settled = can_settle.then(|| settle(scene, inputs)).transpose()?;
    let before = Side { preview: &scene.preview(unchanged)?, fresh: &FreshLayout::of(scene, unchanged)? };
    let after = Side { preview: &scene.preview(inputs)?, fresh: &FreshLayout::of(scene, inputs)? };
    forecast.breakage = breakage::find(&before, &after, settled.as_ref());
    // With no move on either side, the first round says it all.
    let has_moves = forecast.moves().chain(baseline.moves()).next().is_some();
    if can_settle && has_moves {
        forecast.settled = settled;
        forecast.settled_without_changes = Some(settle(scene, unchanged)?);
    }
    Ok(baseline.actions())
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let replicas = arguments.replicas.map(|count| count as usize);
    let options = ReaderOptions { replicas, namespace: arguments.namespace.clone(), ..ReaderOptions::default() };
    let inputs = arguments.scene.input.gather(&arguments.paths, &arguments.cluster, arguments.live, options)?;
    let busy = Busy::with("planning");
    let scene = arguments.scene.scene(&inputs.manifests)?;
    let mut forecast = Forecast::of(&inputs, &scene)?;
    forecast.notes.extend(notes(&inputs));
    add_most_replicas(&mut forecast, &inputs, &scene)?;
    let mut baseline_actions = Vec::new();
    if let Some(manifests) = inputs.before.clone() {
        baseline_actions = add_comparison(&mut forecast, &inputs, &inputs.with(manifests), &scene)?;
    }
    drop(busy);
    forecast.has_effect = forecast.actions() != baseline_actions || !forecast.breakage.is_empty();
    if let Some(path) = &arguments.report {
        page::of(&forecast).write(path)?;
    }
    arguments.output.print(&forecast, |is_wide| text::render(&forecast, is_wide))?;
    Ok(ExitCode::from(if arguments.detailed_exitcode && forecast.has_effect { 2 } else { 0 }))
}
