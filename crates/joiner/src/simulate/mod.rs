//! `joiner simulate`: builds a scenario from manifests and a `timeline`, runs it in `joiner-sim`, and has `story` tell
//! it.

mod series;
mod story;
mod timeline;
pub mod times;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use joiner_api::Ec2NodeClass;
use joiner_api::nodeclass::ImageTerm;
use joiner_engine::Report;
use joiner_manifests::{MAX_STATIC_NODES, Manifests, ReaderOptions};
use joiner_runtime::flags::duration;
use joiner_runtime::terminal::ClusterFlags;
use joiner_sim::Scenario;
use serde_json::{Map, Value, json};

use self::times::MAX_DURATION;
use crate::output::{self, OutputFlag};
use crate::report::Page;
use crate::scene::{Scene, SceneFlags};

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
    /// The namespace of the objects that name none
    #[arg(short, long)]
    namespace: Option<String>,
    /// What happens, and when; or replica counts, as CSV or from Prometheus. See docs/simulate.md
    #[arg(long, value_name = "FILE")]
    timeline: Option<PathBuf>,
    /// How much time to simulate [default: until 30m after the timeline's last entry]
    #[arg(long, value_parser = times::flag)]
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

/// A scenario for manifests that have no nodes, with the usual boot times.
pub fn scenario(mut manifests: Manifests, scene: &Scene, duration: Duration) -> anyhow::Result<Scenario> {
    if let Some(pool) =
        manifests.pools.iter().find(|pool| pool.spec.replicas.is_some_and(|replicas| replicas > MAX_STATIC_NODES))
    {
        bail!(
            "NodePool {}: spec.replicas: no cluster has over {MAX_STATIC_NODES} nodes; simulate fewer",
            pool.metadata.name
        );
    }
    for class in &mut manifests.classes {
        fill_in_selectors(class);
    }
    Ok(Scenario {
        aws_gates: scene.gates,
        boot: DEFAULT_BOOT,
        stragglers: DEFAULT_STRAGGLERS,
        default_spreads: scene.settings.default_spreads.clone(),
        settings: scene.settings.clone(),
        ..Scenario::new(manifests, Arc::new(scene.region.clone()), duration)
    })
}

/// What a simulation does otherwise than the manifests say.
fn simplifications(manifests: &Manifests) -> Vec<String> {
    let count = |is_meant: fn(&joiner_manifests::Workload) -> bool| {
        manifests.workloads.iter().filter(|each| is_meant(each)).count()
    };
    let all = [
        (
            count(|each| each.range.is_some()),
            "autoscaled workload",
            "stays at its first size, unless the timeline scales it",
        ),
        (count(|each| each.schedule.is_some()), "CronJob", "runs all the time, unless the timeline scales it to 0"),
    ];
    let applying = all.into_iter().filter(|(count, ..)| *count > 0);
    applying.map(|(count, noun, what)| format!("Of {}, each {what}.", output::counted(count, noun))).collect()
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let replicas = arguments.replicas.map(Into::into);
    let options = ReaderOptions { replicas, namespace: arguments.namespace.clone(), ..ReaderOptions::default() };
    let inputs = arguments.scene.input.gather(&arguments.paths, &arguments.cluster, arguments.live, options)?;
    let (found, mut warnings) = (inputs.manifests, inputs.warnings);
    let scene = arguments.scene.scene(&found)?;
    if !found.nodes.is_empty() {
        output::note("a simulation starts with no nodes: the pods of the pools' nodes start as pending");
    }
    warnings.extend(simplifications(&found));
    let manifests = found.without_nodes();
    let mut steps =
        arguments.timeline.as_deref().map(|path| timeline::read(path, &manifests)).transpose()?.unwrap_or_default();
    let duration = arguments.duration.unwrap_or(
        (steps.last().map(|step| step.at).unwrap_or_default() + Duration::from_secs(1800)).min(MAX_DURATION),
    );
    let boot = arguments.boot_time.unwrap_or(DEFAULT_BOOT);
    if duration < Duration::from_secs(1) || duration.max(boot.1).max(arguments.pod_start_time) > MAX_DURATION {
        bail!("--duration must be from a second to a year, and --boot-time and --pod-start-time no more than that");
    }
    if let Some(last) = steps.iter().map(|step| step.at).max().filter(|last| *last > duration) {
        let rest = output::roughly(last - duration);
        warnings.push(format!("The timeline goes on for {rest} after the end of --duration, and that was not played."));
    }
    steps.retain(|step| step.at <= duration);
    let scenario = Scenario {
        timeline: steps.iter().map(|step| (step.at, step.action.clone())).collect(),
        seed: arguments.seed,
        boot,
        stragglers: if arguments.boot_time.is_none() { DEFAULT_STRAGGLERS } else { 0.0 },
        pod_start: arguments.pod_start_time,
        may_steer: !arguments.stock_role,
        ..scenario(manifests, &scene, duration)?
    };
    steps.retain(|step| !step.description.is_empty());
    let bar = ProgressBar::new(duration.as_secs())
        .with_style(ProgressStyle::with_template("simulating {wide_bar} {percent}%")?);
    let outcome = joiner_sim::simulate(scenario, &mut |passed| bar.set_position(passed.as_secs()));
    bar.finish_and_clear();

    let mut figures = json!(outcome.figures);
    figures["seed"] = json!(arguments.seed);
    figures["prices"] = json!(scene.prices);
    warnings.splice(0..0, story::starvation(&outcome));
    figures["warnings"] = json!(warnings);
    figures["journal"] = outcome.journal.iter().map(entry).collect();
    let is_spot = |(name, value): &(&str, String)| *name == "capacity-type" && value == "spot";
    let note = scene.prices.note(outcome.journal.iter().any(|(_, report)| report.fields.iter().any(is_spot)));
    if let Some(path) = &arguments.report {
        Page { warnings: warnings.clone(), ..story::page(&outcome, &steps, duration, &note) }.write(path)?;
    }
    arguments.output.print(&figures, |_| {
        output::paragraphs([output::warning_lines(&warnings), story::render(&outcome, &steps, duration, &note)])
    })?;
    match outcome.figures.violations.first() {
        Some(first) => bail!(
            "Joiner broke one of its own rules, {first}. Please report this, with the manifests and --seed {}",
            arguments.seed
        ),
        None => Ok(()),
    }
}
