//! `joiner savings`: what Joiner would have saved over a stretch of time. This module gathers each cluster's snapshots.
//! `observations` reads the real bill from them, `replay` has the engine serve the same demand, `estimate` compares the two,
//! and `text` writes the result.

mod estimate;
mod observations;
mod replay;
mod text;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use clap::Args;
use joiner_runtime::terminal::ClusterFlags;
use serde::Serialize;

use self::estimate::{Estimate, Range};
use self::observations::Observation;
use crate::input::{Source, visible_entries};
use crate::output::{self, Busy, OutputFlag, rounded};
use crate::scene::{Scene, SceneFlags};
use crate::simulate::times;

#[derive(Args)]
#[command(after_help = "Examples:
  joiner savings snapshots/prod snapshots/staging --report savings.html     A folder of snapshots for each cluster
  joiner savings --context prod --context staging --for 1d                  Watch them for a day")]
pub struct Arguments {
    /// Snapshots, or folders of them. Those in one folder are of one cluster
    #[arg(value_name = "FILE|DIR", conflicts_with_all = ["kubeconfig", "context", "watch_for"])]
    paths: Vec<PathBuf>,
    /// The kubeconfig file, in place of KUBECONFIG or ~/.kube/config
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// A context to watch; repeat it for a fleet [default: the current one]
    #[arg(long, value_name = "NAME")]
    context: Vec<String>,
    /// How long to watch the contexts [default: take one snapshot]
    #[arg(long = "for", value_name = "DURATION", value_parser = times::flag)]
    watch_for: Option<Duration>,
    /// The time between two snapshots of a context
    #[arg(long, default_value = "1m", value_name = "DURATION", value_parser = times::flag)]
    every: Duration,
    #[command(flatten)]
    scene: SceneFlags,
    /// Also write one page for all the clusters
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    #[command(flatten)]
    output: OutputFlag,
}

/// The JSON output.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Savings {
    /// The sum over the clusters that have a figure.
    saving_usd_per_month: Option<Range>,
    clusters: Vec<Estimate>,
    method: String,
}

/// The snapshots of one cluster so far.
#[derive(Default)]
struct Recording {
    /// It is made from the first snapshot that is read, and prices them all.
    scene: Option<Scene>,
    series: Vec<Observation>,
}

impl Recording {
    fn add(&mut self, source: Source, flags: &SceneFlags) -> anyhow::Result<()> {
        let name = source.name.clone();
        let inputs = flags.input.read(&[source], Default::default());
        let inputs =
            inputs.and_then(|inputs| Some(inputs).filter(|inputs| inputs.is_whole).context("it is no snapshot"));
        let inputs = inputs
            .with_context(|| format!("{name} cannot be used; write it with `joiner snapshot`, or move it away"))?;
        let scene = match &mut self.scene {
            Some(scene) => scene,
            unset => unset.insert(flags.scene(&inputs.manifests)?),
        };
        self.series.push(Observation::of(inputs, scene)?);
        Ok(())
    }

    fn estimate(mut self, name: String) -> anyhow::Result<Estimate> {
        let scene = self.scene.with_context(|| format!("{name} has no snapshot; write some with `joiner snapshot`"))?;
        self.series.sort_by_key(|each| each.at);
        self.series.dedup_by_key(|each| each.at);
        let (first, last) = (&self.series[0], &self.series[self.series.len() - 1]);
        ensure!(last.at.since(first.at) <= times::MAX_DURATION, "{name}: its snapshots span over a year; use fewer");
        ensure!(
            self.series.iter().any(|each| !each.instances.is_empty()),
            "{name}: no NodePool has an instance, so there is no bill to compare with"
        );
        Estimate::of(name, &self.series, &scene)
    }
}

fn snapshots_in(path: &Path) -> anyhow::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let entries = visible_entries(path)?;
    let is_json = |path: &Path| path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
    let wanted = entries.iter().filter(|entry| entry.is_dir() || is_json(entry));
    Ok(wanted.map(|entry| snapshots_in(entry)).collect::<anyhow::Result<Vec<_>>>()?.concat())
}

fn read_files(arguments: &Arguments) -> anyhow::Result<BTreeMap<String, Recording>> {
    let mut clusters: BTreeMap<String, Recording> = BTreeMap::new();
    for path in &arguments.paths {
        let files = snapshots_in(path)?;
        ensure!(!files.is_empty(), "{} has no .json file; write some with `joiner snapshot`", path.display());
        for file in files {
            let folder = file.parent().filter(|folder| !folder.as_os_str().is_empty());
            let name = folder.map_or("the cluster".into(), |folder| folder.display().to_string());
            let source = Source::read(&file)?;
            // A scheduled `joiner snapshot` leaves an empty file whenever the cluster cannot be reached.
            if source.text.trim().is_empty() {
                output::note(&format!("left out {}, which is empty", source.name));
                continue;
            }
            clusters.entry(name).or_default().add(source.parsed()?, &arguments.scene)?;
        }
    }
    Ok(clusters)
}

/// After the first round, a cluster that cannot be read misses a snapshot and nothing more.
fn watch(arguments: &Arguments) -> anyhow::Result<BTreeMap<String, Recording>> {
    ensure!(arguments.every >= Duration::from_secs(1), "--every must be a second or more");
    let contexts: Vec<Option<String>> =
        if arguments.context.is_empty() { vec![None] } else { arguments.context.iter().cloned().map(Some).collect() };
    let mut clusters: BTreeMap<String, Recording> = BTreeMap::new();
    let began = Instant::now();
    let length = arguments.watch_for.unwrap_or_default();
    loop {
        let round = began.elapsed();
        for context in &contexts {
            let name = context.clone().unwrap_or("the cluster".into());
            match crate::snapshot::capture(&ClusterFlags::new(arguments.kubeconfig.clone(), context.clone())) {
                Ok((source, _)) => clusters.entry(name).or_default().add(source, &arguments.scene)?,
                Err(error) if clusters.contains_key(&name) => {
                    output::note(&format!("{name} misses a snapshot: {error:#}"))
                }
                Err(error) => return Err(error.context(name)),
            }
        }
        if round >= length {
            return Ok(clusters);
        }
        std::thread::sleep((round + arguments.every).min(length).saturating_sub(began.elapsed()));
    }
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let recordings = if arguments.paths.is_empty() { watch(arguments)? } else { read_files(arguments)? };
    ensure!(!recordings.is_empty(), "every file is empty; write snapshots with `joiner snapshot`");
    let busy = Busy::with("replaying");
    let clusters =
        recordings.into_iter().map(|(name, recording)| recording.estimate(name)).collect::<anyhow::Result<Vec<_>>>()?;
    drop(busy);
    let add = |a: Range, b: Range| Range {
        low: rounded(a.low + b.low),
        likely: rounded(a.likely + b.likely),
        high: rounded(a.high + b.high),
    };
    let saving_usd_per_month = clusters.iter().filter_map(|each| each.saving_usd_per_month).reduce(add);
    let savings = Savings { saving_usd_per_month, clusters, method: text::method() };
    if let Some(path) = &arguments.report {
        text::write_page(&savings, path)?;
    }
    arguments.output.print(&savings, |_| text::render(&savings))
}
