//! Reads files, a snapshot or a live cluster into manifests, for every command that answers a question.
//!
//! What a cluster has stored is the state *before*. Any other manifest is a change, applied on top of it.
//!
//! `source` reads a file, and has `yaml` and `transcode` turn YAML into JSON. `documents` finds the objects in that
//! JSON. `typos` and the model's `Reader` check each object, and `lines` finds the line of a field that they refuse.

mod documents;
mod limits;
mod lines;
mod source;
mod transcode;
pub mod typos;
mod yaml;

use std::path::PathBuf;

use anyhow::bail;
use joiner_api::Time;
use joiner_api::admission::Problem;
use joiner_manifests::{Manifests, Reader};
use joiner_runtime::terminal::ClusterFlags;

use self::documents::Document;
pub use self::documents::Documents;
pub use self::source::Source;
use crate::output::{self, counted};

pub struct Inputs {
    pub manifests: Manifests,
    /// The manifests without the changes, if there are both changes and stored objects.
    pub before: Option<Manifests>,
    /// Whether the inputs hold a whole cluster, so that what is missing from them does not exist.
    pub is_whole: bool,
    pub now: Time,
    /// The namespace of the kubeconfig's context.
    pub namespace: String,
}

pub fn sources(paths: &[PathBuf]) -> anyhow::Result<Vec<Source>> {
    let mut files = Vec::new();
    for path in paths {
        if path.is_dir() { source::files_under(path, &mut files)? } else { files.push(path.clone()) }
    }
    files.iter().map(|file| Source::read(file)?.parsed()).collect()
}

/// The cluster is read if `is_live`, if a flag names it, or if there are no files.
pub fn gather(
    paths: &[PathBuf],
    cluster: &ClusterFlags,
    is_live: bool,
    replicas: Option<usize>,
) -> anyhow::Result<Inputs> {
    let mut sources = sources(paths)?;
    let mut namespace = "default".to_owned();
    if is_live || paths.is_empty() || cluster.are_given() {
        let (source, own_namespace) = crate::snapshot::capture(cluster)?;
        sources.push(source);
        namespace = own_namespace;
    }
    let Documents { all, taken_at } = Documents::of(&sources)?;
    let is_stored = |each: &Document| if taken_at.is_some() { each.taken_at.is_some() } else { each.has_uid };
    let (stored, changes): (Vec<&Document>, Vec<&Document>) = all.iter().partition(|each| is_stored(each));

    let mut reader = Reader::new(replicas);
    let flawed = add_all(&mut reader, &stored, true)?;
    if let Some((document, problem)) = flawed.first() {
        output::note(&format!(
            "left out {} of the cluster's, such as {}",
            counted(flawed.len(), "unreadable field"),
            document.locate(problem)
        ));
    }
    let before = (!stored.is_empty() && !changes.is_empty()).then(|| reader.manifests());
    let problems = add_all(&mut reader, &changes, false)?;
    if !problems.is_empty() {
        const SHOWN: usize = 20;
        let mut lines: Vec<String> =
            problems.iter().take(SHOWN).map(|(document, problem)| document.locate(problem)).collect();
        if problems.len() > SHOWN {
            lines.push(format!("and {} more", problems.len() - SHOWN));
        }
        bail!("{}", lines.join("\n"));
    }
    let manifests = reader.finish();
    if manifests.pools.is_empty() && taken_at.is_none() {
        bail!(
            "the manifests have no NodePool; add a file with one, or --live for the cluster's. `joiner examples` has some"
        );
    }
    Ok(Inputs { manifests, before, is_whole: taken_at.is_some(), now: taken_at.unwrap_or_else(Time::now), namespace })
}

/// Returns the problems, in the order of the documents.
fn add_all<'a>(
    reader: &mut Reader,
    documents: &[&'a Document<'a>],
    are_stored: bool,
) -> anyhow::Result<Vec<(&'a Document<'a>, Problem)>> {
    let mut order: Vec<usize> = (0..documents.len()).collect();
    order.sort_by_key(|index| Reader::turn(&documents[*index].kind));
    let _spinner = output::Busy::with("reading objects");
    let mut problems = Vec::new();
    for index in order {
        let value = documents[index].value()?;
        let typos = if are_stored { Vec::new() } else { typos::find(&value) };
        let found = if typos.is_empty() { reader.add(value, are_stored).err().unwrap_or_default() } else { typos };
        problems.extend(found.into_iter().map(|problem| (index, problem)));
    }
    problems.sort_by_key(|(index, _)| *index);
    Ok(problems.into_iter().map(|(index, problem)| (documents[index], problem)).collect())
}
