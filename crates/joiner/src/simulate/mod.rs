//! `joiner simulate`.

mod story;
mod timeline;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use joiner_engine::{Report, Settings};
use joiner_runtime::flags::{PolicyFlags, duration};
use joiner_sim::Scenario;
use serde_json::{Map, Value, json};

use crate::catalogs::CatalogFlag;
use crate::output::{self, Format};

const LONGEST: Duration = Duration::from_secs(366 * 86_400);

#[derive(Args)]
pub struct Arguments {
    /// Files or folders with NodePools and workloads, or - for standard input
    #[arg(required = true, value_name = "FILE|DIR|-")]
    paths: Vec<PathBuf>,
    /// What happens, and when; see docs/simulate.md
    #[arg(long, value_name = "FILE")]
    timeline: Option<PathBuf>,
    /// How much time to simulate [default: until 30m after the timeline's last entry]
    #[arg(long, value_parser = duration)]
    duration: Option<Duration>,
    /// The same seed gives the same run
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The mean time from a launch until the node joins
    #[arg(long, default_value = "36s", value_parser = duration)]
    boot_time: Duration,
    /// Give every workload this many replicas at the start
    #[arg(long)]
    replicas: Option<u16>,
    /// Run under Karpenter's own role, which may not nominate pods
    #[arg(long)]
    stock_role: bool,
    #[command(flatten)]
    catalog: CatalogFlag,
    #[command(flatten)]
    policies: PolicyFlags,
    /// The form of the output
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
}

fn entry((at, report): &(Duration, Report)) -> Value {
    let fields: Map<String, Value> =
        report.fields.iter().map(|(name, value)| (name.to_string(), json!(value))).collect();
    let subject = report.subject.as_ref().map(|subject| format!("{} {}", subject.kind, subject.key));
    json!({"seconds": at.as_secs_f64(), "message": report.headline, "subject": subject, "detail": report.detail, "fields": fields})
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let manifests = crate::input::manifests(&arguments.paths, arguments.replicas.map(Into::into))?;
    let mut steps =
        arguments.timeline.as_deref().map(|path| timeline::read(path, &manifests)).transpose()?.unwrap_or_default();
    let duration = arguments
        .duration
        .unwrap_or((steps.last().map(|step| step.at).unwrap_or_default() + Duration::from_secs(1800)).min(LONGEST));
    if duration < Duration::from_secs(1) || duration.max(arguments.boot_time) > LONGEST {
        bail!("--duration must be from a second to a year, and --boot-time no more than that");
    }
    if !manifests.nodes.is_empty() {
        eprintln!("note: a simulation starts with no nodes, so the Nodes and their Pods in the manifests are left out");
    }
    steps.retain(|step| step.at <= duration);
    let (region, prices) = arguments.catalog.load()?;
    let scenario = Scenario {
        timeline: steps.iter().map(|step| (step.at, step.action.clone())).collect(),
        seed: arguments.seed,
        boot: (arguments.boot_time.mul_f64(0.85), arguments.boot_time.mul_f64(1.15)),
        may_steer: !arguments.stock_role,
        settings: Settings { solver: arguments.policies.options(), ..Settings::default() },
        ..Scenario::new(manifests, Arc::new(region), duration)
    };
    let bar = ProgressBar::new(duration.as_secs())
        .with_style(ProgressStyle::with_template("simulating {wide_bar} {percent}%")?);
    let outcome = joiner_sim::simulate(scenario, &mut |passed| bar.set_position(passed.as_secs()));
    bar.finish_and_clear();

    if arguments.output == Format::Json {
        let mut figures = json!(outcome.figures);
        (figures["seed"], figures["prices"], figures["journal"]) =
            (json!(arguments.seed), json!(prices), outcome.journal.iter().map(entry).collect());
        output::print_json(&figures)?;
    } else {
        let uses_spot = outcome
            .journal
            .iter()
            .any(|(_, report)| report.fields.iter().any(|(name, value)| *name == "capacity-type" && value == "spot"));
        output::print(&output::printable(&format!(
            "{}\n{}",
            story::render(&outcome, &steps, duration),
            prices.note(uses_spot)
        )))?;
    }
    match outcome.figures.violations.first() {
        Some(first) => bail!(
            "Joiner broke one of its own rules, {first}. Please report this, with the manifests and --seed {}",
            arguments.seed
        ),
        None => Ok(()),
    }
}
