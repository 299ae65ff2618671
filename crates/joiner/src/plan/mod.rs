//! `joiner plan`: what would be launched and removed. `forecast` works that out, and `text` and `page` show it.

mod forecast;
mod page;
mod text;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;
use joiner_runtime::terminal::ClusterFlags;

use self::forecast::Forecast;
pub use self::forecast::Move;
use crate::input::{self, Inputs};
use crate::output::{Busy, OutputFlag, counted};
use crate::scene::SceneFlags;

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
    let idle = manifests.workloads.iter().filter(|workload| workload.replicas == 0).count();
    if idle > 0 {
        notes.push(format!("With no replicas: {}. --replicas sets a number for all.", counted(idle, "workload")));
    }
    let ignored: Vec<String> = manifests.ignored.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
    if !ignored.is_empty() {
        notes.push(format!("Not read: {}.", ignored.join(", ")));
    }
    notes
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let replicas = arguments.replicas.map(|count| count as usize);
    let inputs = input::gather(&arguments.paths, &arguments.cluster, arguments.live, replicas)?;
    let busy = Busy::with("planning");
    let mut forecast = Forecast::of(&inputs, &arguments.scene)?;
    forecast.notes.extend(notes(&inputs));
    let mut baseline_actions = Vec::new();
    if let Some(manifests) = inputs.before {
        let unchanged = Forecast::of(&Inputs { manifests, before: None, ..inputs }, &arguments.scene)?;
        baseline_actions = unchanged.actions();
        forecast.without_changes = Some(unchanged.after);
    }
    drop(busy);
    forecast.has_effect = forecast.actions() != baseline_actions;
    if let Some(path) = &arguments.report {
        page::of(&forecast).write(path)?;
    }
    arguments.output.print(&forecast, |is_wide| text::render(&forecast, is_wide))?;
    Ok(ExitCode::from(if arguments.detailed_exitcode && forecast.has_effect { 2 } else { 0 }))
}
