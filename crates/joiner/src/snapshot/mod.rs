//! `joiner snapshot`: one file of what decisions need. `fields` trims each object, and `anonymize` replaces its names.
//! `input` reads a live cluster by way of a snapshot too, so that both give the same answers.

mod anonymize;
pub mod fields;

use std::path::PathBuf;

use anyhow::bail;
use clap::Args;
use joiner_api::Time;
use joiner_api::aws::AWS;
use joiner_manifests::Reader;
use joiner_model::Kind;
use joiner_runtime::terminal::ClusterFlags;
use joiner_runtime::{Api, ApiError};
use serde_json::Value;

use self::anonymize::Aliases;
use crate::input::{Documents, InputFlags, Source};
use crate::output::{self, Busy, counted};

pub const KIND: &str = "Snapshot";
pub const FORMAT: &str = "joiner.dev/v1";

#[derive(Args)]
#[command(after_help = "Examples:
  joiner snapshot > cluster.json
  joiner snapshot --anonymize -f cluster.json > for-a-bug-report.json")]
pub struct Arguments {
    /// Read an export or another snapshot, in place of the cluster
    #[arg(short, long = "filename", value_name = "FILE|DIR|-", conflicts_with_all = ["kubeconfig", "context"])]
    files: Vec<PathBuf>,
    /// Replace every name, and every label that is not a well-known one
    #[arg(long)]
    anonymize: bool,
    #[command(flatten)]
    cluster: ClusterFlags,
}

/// Writes the snapshot with one object to a line.
fn assemble(taken_at: Time, items: &[String]) -> String {
    format!(
        "{{\"apiVersion\":\"{FORMAT}\",\"kind\":\"{KIND}\",\"takenAt\":\"{taken_at}\",\"items\":[\n{}\n]}}",
        items.join(",\n")
    )
}

/// Returns the trimmed object as JSON, or `None` for a pod that has finished.
fn item(kind: &str, object: Value) -> Option<String> {
    let is_over = kind == "Pod" && ["Succeeded", "Failed"].iter().any(|phase| object["status"]["phase"] == *phase);
    (object.is_object() && !is_over).then(|| fields::trimmed(kind, object).to_string())
}

/// Whether no question can be answered without the kind.
fn is_essential(kind: Kind) -> bool {
    matches!(kind, Kind::Pod | Kind::Node | Kind::NodePool | Kind::NodeClaim | Kind::NodeClass(_))
}

async fn list(api: &Api) -> anyhow::Result<Vec<String>> {
    let kinds = joiner_model::Features::ALL.kinds(&AWS).filter(|kind| *kind != Kind::VolumeAttachment);
    let priorities = ("PriorityClass".into(), "/apis/scheduling.k8s.io/v1/priorityclasses".into(), false);
    let runtimes = ("RuntimeClass".into(), "/apis/node.k8s.io/v1/runtimeclasses".into(), false);
    let progress = Busy::with("reading the cluster");
    let mut items = Vec::new();
    for (kind, path, is_needed) in
        kinds.map(|kind| (kind.to_string(), Api::path(kind, None), is_essential(kind))).chain([priorities, runtimes])
    {
        let each = |json: &str| {
            let object = serde_json::from_str(json).map_err(|error| ApiError::unanswered(&error))?;
            items.extend(item(&kind, object));
            progress.count(items.len());
            Ok(())
        };
        match api.list(&path, "", each).await {
            Ok(_) => {}
            Err(error) if error.code == Some(404) && Kind::named(&kind, &AWS).is_some_and(Kind::is_optional) => {}
            Err(error) if error.code == Some(404) && is_needed => {
                output::note(&format!("the cluster has no CRD for {kind}, so it has none of them"));
            }
            Err(error) if error.code == Some(403) && !is_needed => {
                output::note(&format!("you may not list {kind} objects, so the answer leaves them out"));
            }
            Err(error) => bail!("cannot list {kind} objects at {}: {error}", api.server()),
        }
    }
    // The leases come last, so that they are as fresh as the snapshot's time.
    items.extend(crate::activity::events(api).await.into_iter().filter_map(|event| item("Event", event)));
    items.extend(crate::activity::leases(api).await.into_iter().filter_map(|lease| item("Lease", lease)));
    Ok(items)
}

/// Takes a snapshot of the cluster. Also returns the namespace of the kubeconfig's context.
pub fn capture(cluster: &ClusterFlags) -> anyhow::Result<(Source, String)> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let api = cluster.connect().await?;
        let text = assemble(Time::now(), &list(&api).await?);
        Ok((Source::new("the cluster".into(), text), api.namespace().into()))
    })
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let sources = if arguments.files.is_empty() {
        vec![capture(&arguments.cluster)?.0]
    } else {
        let mut warnings = Vec::new();
        let sources = InputFlags::default().sources(&arguments.files, &mut warnings)?;
        warnings.iter().for_each(|warning| output::note(warning));
        sources
    };
    let Documents { all: documents, taken_at } = Documents::of(&sources)?;
    let mut items = Vec::new();
    let mut workloads = 0;
    for document in documents.iter().filter(|each| fields::of(&each.kind).is_object()) {
        match document.kind.as_str() {
            kind if kind != "Pod" && Reader::is_workload(kind) => workloads += 1,
            // Only those of a live cluster are picked over, and an export's may be about anything.
            "Event" | "Lease" if document.taken_at.is_none() => {}
            kind => items.extend(item(kind, document.value()?)),
        }
    }
    if workloads > 0 {
        output::note(&format!(
            "left out {}: a snapshot holds Pods, not what makes them",
            counted(workloads, "workload")
        ));
    }
    anyhow::ensure!(!items.is_empty(), "there is no pod, node or pool to put in a snapshot");
    if arguments.anonymize {
        let mut aliases = Aliases::default();
        for line in &items {
            aliases.apply(&mut serde_json::from_str(line)?);
        }
        aliases.assign();
        for line in &mut items {
            let mut object = serde_json::from_str(line)?;
            aliases.apply(&mut object);
            *line = object.to_string();
        }
    }
    output::print_data(&assemble(taken_at.unwrap_or_else(Time::now), &items))
}
