//! Reads files, a snapshot or a live cluster into manifests, for every command that answers a question.
//!
//! What a cluster has stored is the state *before*. Any other manifest is a change, applied on top of it.
//!
//! `folders` finds the files. `source` reads one, and has `yaml` and `transcode` turn YAML into JSON. `documents` finds
//! the objects in that JSON. `loading` has `typos` and the `Reader` check each object, and `lines` finds the line of a
//! field that they refuse.

mod documents;
mod folders;
mod invisible;
mod limits;
mod lines;
mod loading;
mod source;
mod transcode;
pub mod typos;
mod yaml;

use std::path::PathBuf;

use anyhow::{Context, anyhow, bail};
use clap::Args;
use joiner_api::Time;
use joiner_manifests::{Manifests, Operators, ReaderOptions};
use joiner_runtime::flags::Switch;
use joiner_runtime::terminal::ClusterFlags;

pub use self::documents::{Document, Documents};
pub use self::folders::visible_entries;
pub use self::loading::Loader;
pub use self::source::{Origin, Source};
use crate::output::{counted, some_of};

/// How files are found and read.
#[derive(Args, Default)]
pub struct InputFlags {
    /// Leave out the files and folders that match, by their name or their path
    #[arg(long, value_name = "GLOB", value_parser = pattern)]
    exclude: Vec<glob::Pattern>,
    /// Warn of each manifest that has a mistake, and go on without it
    #[arg(long)]
    pub skip_invalid: bool,
    /// A table that says where more kinds of operators keep their replicas and requests; see docs/plan.md
    #[arg(long, value_name = "FILE")]
    kinds: Vec<PathBuf>,
    /// With no cluster and no nodes, take each node to run aws-node and kube-proxy
    #[arg(long, env = "JOINER_EKS_DAEMON_SETS", switch = true)]
    eks_daemon_sets: bool,
}

/// What is at some paths.
#[derive(Default)]
pub struct Found {
    pub sources: Vec<Source>,
    pub warnings: Vec<String>,
    /// The files that could not be read, and the charts and kustomizations that could not be rendered.
    pub skipped: Vec<PathBuf>,
}

#[derive(Clone)]
pub struct Inputs {
    pub manifests: Manifests,
    /// The manifests without the changes, if there are both changes and stored objects.
    pub before: Option<Manifests>,
    /// Whether the inputs hold a whole cluster, so that what is missing from them does not exist.
    pub is_whole: bool,
    pub now: Time,
    /// The namespace of the kubeconfig's context.
    pub namespace: String,
    /// What was left out, or is likely to be a mistake. Each is a sentence.
    pub warnings: Vec<String>,
}

impl Inputs {
    /// Other manifests of the same moment, taken as they are.
    pub fn with(&self, manifests: Manifests) -> Self {
        Self { manifests, before: None, warnings: Vec::new(), namespace: self.namespace.clone(), ..*self }
    }
}

fn pattern(text: &str) -> Result<glob::Pattern, glob::PatternError> {
    glob::Pattern::new(text.trim_start_matches("./").trim_end_matches('/'))
}

/// Whether the text has a place that a tool or a reader is to fill in, as in `{{ .x }}`, `${x}`, `<<NAME>>` or `{NAME}`.
fn has_placeholder(text: &str) -> bool {
    let is_name = |rest: &str| {
        let name = rest.split(['>', '}']).next().unwrap_or_default();
        (2..rest.len()).contains(&name.len())
            && name.bytes().all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit() || byte == b'_')
    };
    ["{{", "${", "%{"].iter().any(|mark| text.contains(mark)) || text.split(['<', '{']).skip(1).any(is_name)
}

impl InputFlags {
    pub fn find(&self, paths: &[PathBuf]) -> anyhow::Result<Found> {
        let mut all = Found::default();
        for path in paths {
            let mut found = if path.is_dir() {
                folders::read(path, self)?
            } else {
                Found { sources: vec![Source::read(path)?.parsed()?], ..Found::default() }
            };
            if found.sources.iter().flat_map(Source::documents).all(|document| document.get() == "null") {
                let only = found.sources.first().filter(|_| !path.is_dir());
                let name = only.map_or(path.display().to_string(), |only| only.name.clone());
                found.warnings.push(format!("{name} is empty. If a command was to write it, that may have failed."));
            }
            all.sources.extend(found.sources);
            all.warnings.extend(found.warnings);
            all.skipped.extend(found.skipped);
        }
        Ok(all)
    }

    pub fn sources(&self, paths: &[PathBuf], warnings: &mut Vec<String>) -> anyhow::Result<Vec<Source>> {
        let found = self.find(paths)?;
        warnings.extend(found.warnings);
        Ok(found.sources)
    }

    pub fn loader(&self, options: ReaderOptions) -> anyhow::Result<Loader> {
        let mut operators = Operators::default();
        for path in &self.kinds {
            let source = Source::read(path)?.parsed()?;
            let table = source.documents().next().with_context(|| format!("{} is empty", source.name))?;
            let read = joiner_api::unknown::read_with_path(&serde_json::from_str(table.get())?);
            operators
                .extend(read.map_err(|problem| anyhow!("{}: {problem}; docs/plan.md has the format", source.name))?);
        }
        Ok(Loader::new(ReaderOptions { operators, ..options }, self.skip_invalid))
    }

    /// Whether manifests alone are to get the DaemonSets that they would meet on EKS.
    pub fn assumes_eks(&self, documents: &[&Document]) -> bool {
        self.eks_daemon_sets
            && documents.iter().all(|each| each.kind != "Node" && each.taken_at.is_none() && !each.has_uid)
    }

    /// The cluster is read if `is_live`, if a flag names it, or if there are no files.
    pub fn gather(
        &self,
        paths: &[PathBuf],
        cluster: &ClusterFlags,
        is_live: bool,
        options: ReaderOptions,
    ) -> anyhow::Result<Inputs> {
        let mut warnings = Vec::new();
        let mut sources = self.sources(paths, &mut warnings)?;
        let mut namespace = "default".to_owned();
        if is_live || paths.is_empty() || cluster.are_given() {
            let (source, own_namespace) = crate::snapshot::capture(cluster)?;
            sources.push(source);
            namespace = own_namespace;
        }
        let mut inputs = self.read(&sources, options)?;
        inputs.warnings.extend(warnings);
        Ok(Inputs { namespace, ..inputs })
    }

    pub fn read(&self, sources: &[Source], options: ReaderOptions) -> anyhow::Result<Inputs> {
        let Documents { all, taken_at } = Documents::of(sources)?;
        let is_stored = |each: &Document| if taken_at.is_some() { each.taken_at.is_some() } else { each.has_uid };
        let (stored, changes): (Vec<&Document>, Vec<&Document>) = all.iter().partition(|each| is_stored(each));

        let mut loader = self.loader(options)?;
        loader.add_stored(&stored)?;
        let before = (!stored.is_empty() && !changes.is_empty()).then(|| loader.reader.manifests());
        loader.add_written(
            &changes,
            |document| document.source.is_in_checkout,
            |reader, value| reader.add(value, false),
        )?;
        if taken_at.is_none() && stored.is_empty() && self.assumes_eks(&changes) {
            loader.assume_eks_daemon_sets()?;
        }
        let (manifests, mut warnings) = loader.finish();
        if manifests.pools.is_empty() && taken_at.is_none() {
            bail!(
                "the manifests have no NodePool; add a file with one, or --live for the cluster's. `joiner examples` has some"
            );
        }
        warnings.extend(misplaced_workloads(&manifests));
        let now = taken_at.unwrap_or_else(Time::now);
        Ok(Inputs { manifests, before, is_whole: taken_at.is_some(), now, namespace: "default".into(), warnings })
    }
}

/// Warns of workloads that name no namespace, if the cluster runs workloads of their names in another.
pub fn misplaced_workloads(manifests: &Manifests) -> Option<String> {
    let groups = manifests.pods_by_workload();
    let running: std::collections::BTreeMap<(&str, &str), &str> =
        groups.keys().map(|(kind, key)| ((kind.as_str(), key.name()), key.namespace())).collect();
    let mut names = Vec::new();
    let mut likely = None;
    for workload in manifests.workloads.iter().filter(|workload| !workload.has_namespace) {
        let (kind, key) = (workload.kind.to_lowercase(), &workload.template.key);
        if let Some(namespace) =
            running.get(&(&kind, key.name())).filter(|_| !groups.contains_key(&(kind.clone(), key.clone())))
        {
            names.push(key.name().to_owned());
            likely.get_or_insert(*namespace);
        }
    }
    Some(format!(
        "{} with no namespace ({}) counted as new, though the cluster runs namesakes in {}. If they are the same, add -n {2}.",
        counted(names.len(), "workload"),
        some_of(&names),
        likely?
    ))
}
