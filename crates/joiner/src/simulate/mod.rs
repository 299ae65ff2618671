//! `joiner simulate`: builds a scenario from manifests and a `timeline`, runs it in `joiner-sim`, and has `story` tell
//! it.

mod story;
mod timeline;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use joiner_api::Ec2NodeClass;
use joiner_api::nodeclass::ImageTerm;
use joiner_engine::Report;
use joiner_runtime::flags::duration;
use joiner_runtime::terminal::ClusterFlags;
use joiner_sim::Scenario;
use serde_json::{Map, Value, json};

use crate::output::{self, OutputFlag};
use crate::scene::SceneFlags;

const MAX_DURATION: Duration = Duration::from_secs(366 * 86_400);
const DEFAULT_BOOT: (Duration, Duration) = (Duration::from_secs(30), Duration::from_secs(70));
const DEFAULT_STRAGGLERS: f64 = 0.02;

#[derive(Args)]
#[command(after_help = "Examples:
  joiner simulate examples/shop --timeline examples/sale-day.yaml --report day.html
  joiner simulate cluster.json --duration 10m      What Joiner would build for a snapshot's pods")]
pub struct Arguments {
    /// Manifests, an export or a snapshot: files, folders, or - for standard input
    #[arg(value_name = "FILE|DIR|-", required_unless_present_any = ["live", "kubeconfig", "context"])]
    paths: Vec<PathBuf>,
    /// Take the cluster's pools and pods, and the files as changes to them. Nothing is written
    #[arg(long)]
    live: bool,
    #[command(flatten)]
    cluster: ClusterFlags,
    /// What happens, and when; see docs/simulate.md
    #[arg(long, value_name = "FILE")]
    timeline: Option<PathBuf>,
    /// How much time to simulate [default: until 30m after the timeline's last entry]
    #[arg(long, value_parser = duration)]
    duration: Option<Duration>,
    /// The same seed gives the same run
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The time from a launch until the node joins: a range, or a mean [default: 30s..70s, with stragglers]
    #[arg(long, value_parser = boot_range)]
    boot_time: Option<(Duration, Duration)>,
    /// The time from a pod's binding until it is Ready
    #[arg(long, default_value = "1s", value_parser = duration)]
    pod_start_time: Duration,
    /// Give every workload this many replicas at the start
    #[arg(long)]
    replicas: Option<u16>,
    /// Run under Karpenter's own role, which may not nominate pods
    #[arg(long)]
    stock_role: bool,
    #[command(flatten)]
    scene: SceneFlags,
    /// Also write a page with charts
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    #[command(flatten)]
    output: OutputFlag,
}

fn boot_range(text: &str) -> Result<(Duration, Duration), String> {
    let Some((shortest, longest)) = text.split_once("..") else {
        let mean = duration(text)?.min(2 * MAX_DURATION);
        return Ok((mean.mul_f64(0.85), mean.mul_f64(1.15)));
    };
    let (shortest, longest) = (duration(shortest)?, duration(longest)?);
    if shortest > longest {
        return Err("write the shorter time first, as in 30s..70s".into());
    }
    Ok((shortest, longest))
}

fn entry((at, report): &(Duration, Report)) -> Value {
    let fields: Map<String, Value> =
        report.fields.iter().map(|(name, value)| (name.to_string(), json!(value))).collect();
    let subject = report.subject.as_ref().map(|subject| format!("{} {}", subject.kind, subject.key));
    json!({"seconds": at.as_secs_f64(), "message": report.message, "subject": subject, "detail": report.detail, "fields": fields})
}

/// A snapshot keeps no selector terms and no role, so its classes get those of a plain one.
fn fill_in_selectors(class: &mut Ec2NodeClass) {
    let plain = Ec2NodeClass::plain(&class.metadata.name).spec;
    let spec = &mut class.spec;
    if spec.role.is_none() && spec.instance_profile.is_none() {
        spec.role = plain.role;
        spec.subnet_selector_terms = plain.subnet_selector_terms;
        spec.security_group_selector_terms = plain.security_group_selector_terms;
        if spec.alias().is_none() {
            let image = |arch: &str| ImageTerm { id: Some(format!("ami-{arch}")), ..ImageTerm::default() };
            spec.ami_selector_terms = vec![image("x86_64"), image("arm64")];
        }
    }
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let found =
        crate::input::gather(&arguments.paths, &arguments.cluster, arguments.live, arguments.replicas.map(Into::into))?
            .manifests;
    let (region, prices) = arguments.scene.catalog.load(&found.classes, found.nodes.iter())?;
    arguments.scene.check_classes(&found, &region)?;
    if !found.nodes.is_empty() {
        output::note("a simulation starts with no nodes: the pods of the pools' nodes start as pending");
    }
    let mut manifests = found.without_nodes();
    for class in &mut manifests.classes {
        fill_in_selectors(class);
    }
    let mut steps =
        arguments.timeline.as_deref().map(|path| timeline::read(path, &manifests)).transpose()?.unwrap_or_default();
    let duration = arguments.duration.unwrap_or(
        (steps.last().map(|step| step.at).unwrap_or_default() + Duration::from_secs(1800)).min(MAX_DURATION),
    );
    let boot = arguments.boot_time.unwrap_or(DEFAULT_BOOT);
    if duration < Duration::from_secs(1) || duration.max(boot.1).max(arguments.pod_start_time) > MAX_DURATION {
        bail!("--duration must be from a second to a year, and --boot-time and --pod-start-time no more than that");
    }
    steps.retain(|step| step.at <= duration);
    let settings = arguments.scene.settings_for(&manifests)?;
    let scenario = Scenario {
        timeline: steps.iter().map(|step| (step.at, step.action.clone())).collect(),
        aws_gates: arguments.scene.aws_gates(),
        seed: arguments.seed,
        boot,
        stragglers: if arguments.boot_time.is_none() { DEFAULT_STRAGGLERS } else { 0.0 },
        pod_start: arguments.pod_start_time,
        may_steer: !arguments.stock_role,
        default_spreads: settings.default_spreads.clone(),
        settings,
        ..Scenario::new(manifests, Arc::new(region), duration)
    };
    let bar = ProgressBar::new(duration.as_secs())
        .with_style(ProgressStyle::with_template("simulating {wide_bar} {percent}%")?);
    let outcome = joiner_sim::simulate(scenario, &mut |passed| bar.set_position(passed.as_secs()));
    bar.finish_and_clear();

    let mut figures = json!(outcome.figures);
    figures["seed"] = json!(arguments.seed);
    figures["prices"] = json!(prices);
    figures["journal"] = outcome.journal.iter().map(entry).collect();
    let is_spot = |(name, value): &(&str, String)| *name == "capacity-type" && value == "spot";
    let note = prices.note(outcome.journal.iter().any(|(_, report)| report.fields.iter().any(is_spot)));
    if let Some(path) = &arguments.report {
        story::page(&outcome, &steps, duration, &note).write(path)?;
    }
    arguments.output.print(&figures, |_| story::render(&outcome, &steps, duration, &note))?;
    match outcome.figures.violations.first() {
        Some(first) => bail!(
            "Joiner broke one of its own rules, {first}. Please report this, with the manifests and --seed {}",
            arguments.seed
        ),
        None => Ok(()),
    }
}
