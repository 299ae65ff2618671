//! `joiner check`: what a pull request would do to a cluster, and whether it breaks anything. `changes` compares its two
//! sides, `unread` finds what that misses, `plan`'s modules judge and price them, and `text` writes the verdict.

mod changes;
mod text;
mod unread;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, ValueEnum};
use joiner_engine::Preview;
use joiner_manifests::ReaderOptions;
use joiner_model::Key;
use joiner_runtime::terminal::ClusterFlags;
use serde::Serialize;

use self::changes::{Change, Comparison};
use crate::catalogs::Prices;
use crate::input::{Found, Inputs, Origin};
use crate::output::{self, Busy, HOURS_PER_MONTH, OutputFlag, rounded, some_of};
use crate::plan::breakage::{self, Breakage, FreshLayout, Side};
use crate::plan::settle::{Settled, settle};
use crate::scene::{Scene, SceneFlags};

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Markdown,
    Json,
    Yaml,
}

#[derive(Args)]
#[command(after_help = "Examples:
  joiner check --base main/k8s --head pr/k8s                     Against the cluster
  joiner check --base old.yaml --head new.yaml -f cluster.json -o markdown

It exits with 0 if the change has no effect, 2 if it has one, 3 if it breaks something, and 1 if it could not be checked.")]
pub struct Arguments {
    /// The manifests before the change. Whatever they have and the head lacks is deleted
    #[arg(long, value_name = "FILE|DIR", required = true, num_args = 1..)]
    base: Vec<PathBuf>,
    /// The manifests after the change
    #[arg(long, value_name = "FILE|DIR|-", required = true, num_args = 1..)]
    head: Vec<PathBuf>,
    /// Read an export or a snapshot, in place of the cluster
    #[arg(short, long = "filename", value_name = "FILE", conflicts_with_all = ["kubeconfig", "context"])]
    files: Vec<PathBuf>,
    /// Read no cluster, and take the base for all that runs
    #[arg(long, conflicts_with_all = ["files", "kubeconfig", "context"])]
    no_cluster: bool,
    /// The namespace of the objects that name none
    #[arg(short, long)]
    namespace: Option<String>,
    #[command(flatten)]
    cluster: ClusterFlags,
    #[command(flatten)]
    scene: SceneFlags,
    /// The form of the output
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
enum Verdict {
    NoEffect,
    Changes,
    Breakage,
}

/// The cluster once it has settled, on one side of the change.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Outcome {
    #[serde(flatten)]
    settled: Settled,
    /// The pods of workloads, running or not.
    pods: usize,
    /// What the pools' pods would cost on nodes that were all launched anew.
    fresh_usd_per_hour: f64,
    cron_usd_per_month: f64,
    at_most: Option<AtMost>,
}

/// All-new nodes for the pods, with every autoscaler at its most replicas.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
struct AtMost {
    usd_per_hour: f64,
    unplaced_pods: usize,
}

/// The JSON output.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Check {
    verdict: Verdict,
    breakage: Vec<Breakage>,
    warnings: Vec<String>,
    changes: Vec<Change>,
    /// What differs between the sides, and was not read.
    unchecked: Vec<String>,
    /// The effects that show in no figure. Each is a sentence.
    effects: Vec<String>,
    /// The nodes that the change makes drift.
    drifted: Vec<String>,
    base: Outcome,
    head: Outcome,
    usd_per_month_change: f64,
    prices: Prices,
    notes: Vec<String>,
}

impl Outcome {
    fn of(scene: &Scene, inputs: &Inputs, fresh: &FreshLayout) -> anyhow::Result<Self> {
        let settled = settle(scene, &without_cron_jobs(inputs))?;
        let pods = settled.pods.iter().filter(|pod| !pod.belongs_to_node()).count();
        let is_autoscaled = inputs.manifests.workloads.iter().any(|workload| workload.range.is_some());
        let largest = is_autoscaled.then(|| inputs.manifests.at_most()).flatten();
        let largest = largest.map(|manifests| FreshLayout::of(scene, &inputs.with(manifests))).transpose()?;
        Ok(Self {
            settled,
            pods,
            fresh_usd_per_hour: fresh.usd_per_hour,
            cron_usd_per_month: fresh.cron_usd_per_month,
            at_most: largest
                .map(|each| AtMost { usd_per_hour: each.usd_per_hour, unplaced_pods: each.unplaced_pods() }),
        })
    }

    fn usd_per_month(&self) -> f64 {
        self.settled.bill.usd_per_hour * HOURS_PER_MONTH + self.cron_usd_per_month
    }

    fn is_like(&self, other: &Self) -> bool {
        let figures = |each: &Self| {
            (
                each.settled.bill.nodes,
                each.usd_per_month(),
                each.at_most,
                each.settled.pending_pods,
                each.pods,
                each.fresh_usd_per_hour,
            )
        };
        figures(self) == figures(other) && self.settled.removes == other.settled.removes
    }
}

/// A CronJob's pods must be able to get a node, but run too seldom to belong to the settled state.
fn without_cron_jobs(inputs: &Inputs) -> Inputs {
    let mut steady = inputs.clone();
    steady.manifests.workloads.retain(|workload| workload.schedule.is_none());
    steady
}

fn other_effects(before: &Preview, after: &Preview, changes: &[Change]) -> Vec<String> {
    let mut effects = Vec::new();
    for (name, pool) in after.cluster().pools() {
        let old = before.cluster().pools().get(name);
        if old.is_some_and(|old| old.spec.disruption != pool.spec.disruption) {
            effects.push(format!("NodePool {name} gets other rules for disruption."));
        }
        let is_news = pool.spec.replicas.is_none() && old.is_none_or(|old| before.launch_problem(old).is_none());
        if let Some(problem) = after.launch_problem(pool).filter(|_| is_news) {
            effects.push(format!("NodePool {name} could launch nothing: {problem}."));
        }
    }
    for Change { kind, name, .. } in changes {
        match kind.as_str() {
            "DaemonSet" => effects.push(format!("DaemonSet {name} bears on every node that it matches.")),
            "PodDisruptionBudget" => {
                effects.push(format!("PodDisruptionBudget {name} bears on which nodes can be drained."))
            }
            _ => {}
        }
    }
    effects
}

fn judge(comparison: Comparison, unchecked: Vec<String>, scene: &Scene) -> anyhow::Result<Check> {
    let Comparison { changes, deleted_namespaces, before, after, .. } = comparison;
    let old = Side { preview: &scene.preview(&before)?, fresh: &FreshLayout::of(scene, &before)? };
    let new = Side { preview: &scene.preview(&after)?, fresh: &FreshLayout::of(scene, &after)? };
    let (base, head) = (Outcome::of(scene, &before, old.fresh)?, Outcome::of(scene, &after, new.fresh)?);
    let mut breakage = deleted_namespaces;
    breakage.extend(breakage::find(&old, &new, Some(&head.settled)));
    let effects = other_effects(old.preview, new.preview, &changes);
    let is_drifted = |side: &Side, key: &Key| {
        side.preview.cluster().claims().get(key).is_some_and(|claim| claim.status.conditions.is_true("Drifted"))
    };
    let claims =
        new.preview.cluster().claims().iter().filter(|(key, _)| is_drifted(&new, key) && !is_drifted(&old, key));
    let drifted: Vec<String> = claims.map(|(_, claim)| claim.status.node_name.clone()).collect();
    let verdict = if !breakage.is_empty() {
        Verdict::Breakage
    } else if base.is_like(&head) && [&drifted, &unchecked, &effects].iter().all(|list| list.is_empty()) {
        Verdict::NoEffect
    } else {
        Verdict::Changes
    };
    let known = old.preview.problems();
    let problems = new.preview.problems().into_iter().filter(|problem| !known.contains(problem));
    Ok(Check {
        verdict,
        breakage,
        warnings: after.warnings.into_iter().chain(problems.map(crate::explain::sentence)).collect(),
        changes,
        unchecked,
        effects,
        drifted,
        usd_per_month_change: rounded(head.usd_per_month() - base.usd_per_month()),
        base,
        head,
        prices: scene.prices.clone(),
        notes: after.manifests.assumptions.into_iter().collect(),
    })
}

/// Reads one side. A file that its kustomization does not list is never applied.
fn side(arguments: &Arguments, paths: &[PathBuf]) -> anyhow::Result<(Found, Vec<String>)> {
    let mut found = arguments.scene.input.find(paths)?;
    let unlisted = found.sources.extract_if(.., |source| source.origin == Origin::Unlisted);
    let unlisted = unlisted.map(|source| source.name).collect();
    Ok((found, unlisted))
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let flags = &arguments.scene.input;
    let ((base, _), (head, unlisted)) = (side(arguments, &arguments.base)?, side(arguments, &arguments.head)?);
    let mut warnings = head.warnings;
    anyhow::ensure!(
        warnings.len() <= base.warnings.len() || flags.skip_invalid,
        "less of the head can be read than of the base, so what is missing would count as deleted; mend that, or add --skip-invalid\n{}",
        warnings.join("\n")
    );
    if !unlisted.is_empty() {
        warnings.push(format!("No kustomization lists {}, which is taken not to be applied.", some_of(&unlisted)));
    }
    let cluster = if arguments.files.is_empty() && !arguments.no_cluster {
        vec![crate::snapshot::capture(&arguments.cluster)?.0]
    } else {
        flags.sources(&arguments.files, &mut warnings)?
    };
    let options = ReaderOptions { namespace: arguments.namespace.clone(), ..ReaderOptions::default() };
    let mut comparison = changes::compare(flags, &options, [&cluster, &base.sources, &head.sources])?;
    let mut unchecked = unread::differences(unread::files(&base.skipped)?, unread::files(&head.skipped)?);
    unchecked.append(&mut comparison.changed_repeats);
    anyhow::ensure!(
        unchecked.is_empty() || flags.skip_invalid,
        "the change touches what was left out: {}; name one cluster's folder, install helm or kustomize, or add --exclude or --skip-invalid\n{}",
        some_of(&unchecked),
        [&warnings[..], &comparison.after.warnings].concat().join("\n")
    );
    unchecked.append(&mut comparison.changed_unpriced);
    anyhow::ensure!(
        !comparison.before.manifests.pools.is_empty() || !comparison.after.manifests.pools.is_empty(),
        "there is no NodePool, in the manifests or in the cluster, so there is nothing to check against"
    );
    comparison.after.warnings.splice(0..0, warnings);
    let busy = Busy::with("checking");
    let scene = arguments.scene.scene(&comparison.after.manifests)?;
    let check = judge(comparison, unchecked, &scene)?;
    drop(busy);
    let print_as = |output| OutputFlag { output }.print(&check, |_| text::render(&check));
    match arguments.output {
        Format::Text => print_as(output::Format::Text),
        Format::Json => print_as(output::Format::Json),
        Format::Yaml => print_as(output::Format::Yaml),
        Format::Markdown => output::print(&text::markdown(&check)),
    }?;
    Ok(ExitCode::from(match check.verdict {
        Verdict::NoEffect => 0,
        Verdict::Changes => 2,
        Verdict::Breakage => 3,
    }))
}
