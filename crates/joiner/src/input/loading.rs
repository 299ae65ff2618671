//! Gives documents to the `Reader`, and decides what becomes of those that it refuses: an error, or a warning.

use std::collections::BTreeMap;

use anyhow::bail;
use joiner_api::admission::Problem;
use joiner_manifests::{Manifests, Reader, ReaderOptions};
use joiner_model::Key;
use serde_json::Value;

use super::source::Origin;
use super::{Document, has_placeholder, typos};
use crate::output::{self, counted, some_of};

const MAX_ERRORS_SHOWN: usize = 20;

pub struct Loader {
    pub reader: Reader,
    skips_invalid: bool,
    /// Where each object that was left out is, and why. One list is for mistakes, and one for second copies.
    invalid: Vec<String>,
    repeated: Vec<String>,
}

fn in_turn<'a, 'b>(documents: &[&'a Document<'b>]) -> Vec<(usize, &'a Document<'b>)> {
    let mut ordered: Vec<_> = documents.iter().copied().enumerate().collect();
    ordered.sort_by_key(|(_, document)| Reader::turn(&document.kind));
    ordered
}

impl Loader {
    pub fn new(options: ReaderOptions, skips_invalid: bool) -> Self {
        Self { reader: Reader::new(options), skips_invalid, invalid: Vec::new(), repeated: Vec::new() }
    }

    /// An object of a cluster's that cannot be read is left out, with a note.
    pub fn add_stored(&mut self, documents: &[&Document]) -> anyhow::Result<()> {
        let _spinner = output::Busy::with("reading objects");
        let mut flawed = Vec::new();
        for (index, document) in in_turn(documents) {
            let problems = self.reader.add(document.value_for(&self.reader)?, true).err().unwrap_or_default();
            flawed.extend(problems.into_iter().map(|problem| (index, problem)));
        }
        if let Some((index, problem)) = flawed.iter().min_by_key(|(index, _)| *index) {
            let count = counted(flawed.len(), "unreadable field");
            output::note(&format!("left out {count} of the cluster's, such as {}", documents[*index].locate(problem)));
        }
        Ok(())
    }

    /// Leaves out each object of a folder that an earlier file has too, as the overlays of one application do.
    pub fn without_repeats<'a, 'b>(&mut self, documents: &[&'a Document<'b>]) -> anyhow::Result<Vec<&'a Document<'b>>> {
        if documents.iter().all(|document| document.source.origin == Origin::Named) {
            return Ok(documents.to_vec());
        }
        let mut by_trust = documents.to_vec();
        by_trust.sort_by_key(|document| document.source.origin);
        let mut first: BTreeMap<(&str, Key), &Document> = BTreeMap::new();
        let mut kept = Vec::new();
        for document in by_trust {
            let value = document.value_for(&self.reader)?;
            let is_read = Reader::reads(&document.kind) || value.get("spec").is_some();
            let key = self.reader.key_of(&value);
            let earlier = *first.entry((&document.kind, key.clone())).or_insert(document);
            if !is_read || document.source.origin == Origin::Named || earlier.source.name == document.source.name {
                kept.push(document);
            } else if earlier.json.get() != document.json.get() && document.kind != "Namespace" {
                self.repeated.push(format!("{} {key} in {}", document.kind, document.source.name));
            }
        }
        Ok(kept)
    }

    /// Checks the manifests that a user wrote, and gives each to `add`. A mistake in one that `is_optional` is a warning.
    pub fn add_written(
        &mut self,
        documents: &[&Document],
        is_optional: impl Fn(&Document) -> bool,
        add: impl Fn(&mut Reader, Value) -> Result<(), Vec<Problem>>,
    ) -> anyhow::Result<()> {
        let _spinner = output::Busy::with("reading objects");
        let documents = self.without_repeats(documents)?;
        let mut errors = Vec::new();
        for (index, document) in in_turn(&documents) {
            let value = document.value_for(&self.reader)?;
            let typos = typos::find(&value);
            let problems =
                if typos.is_empty() { add(&mut self.reader, value).err().unwrap_or_default() } else { typos };
            let is_excused = || match document.source.origin {
                Origin::Named => false,
                Origin::Found => has_placeholder(document.json.get()),
                Origin::MaybePatch | Origin::Unlisted => true,
            };
            match problems.first() {
                Some(problem) if self.skips_invalid || is_optional(document) || is_excused() => {
                    self.invalid.push(document.locate(problem))
                }
                _ => errors.extend(problems.into_iter().map(|problem| (index, problem))),
            }
        }
        if errors.is_empty() {
            return Ok(());
        }
        errors.sort_by_key(|(index, _)| *index);
        let located = errors.iter().take(MAX_ERRORS_SHOWN).map(|(index, problem)| documents[*index].locate(problem));
        let mut lines: Vec<String> = located.map(|line| output::one_line(&line)).collect();
        if errors.len() > MAX_ERRORS_SHOWN {
            lines.push(format!("and {} more", errors.len() - MAX_ERRORS_SHOWN));
        }
        if errors.iter().any(|(index, _)| documents[*index].source.origin != Origin::Named) {
            lines.push("to go on without these, add --skip-invalid, or --exclude their files".into());
        }
        bail!("{}", lines.join("\n"))
    }

    pub fn assume_eks_daemon_sets(&mut self) -> anyhow::Result<()> {
        self.reader.assume_eks_daemon_sets().or_else(|problems| bail!("EKS's own DaemonSets: {}", some_of(&problems)))
    }

    /// Returns the manifests, and a warning for each kind of thing that was left out.
    pub fn finish(self) -> (Manifests, Vec<String>) {
        let manifests = self.reader.finish();
        let mut warnings = Vec::new();
        for (kind, names) in &manifests.unpriced {
            let (count, names) = (names.len(), some_of(names));
            warnings.push(if kind.ends_with(" of apps/v1") || kind.ends_with(" of batch/v1") {
                format!("Not priced: {count} {kind} ({names}). Kubernetes has no such kind there; check its kind and its apiVersion.")
            } else {
                format!("Not priced: {count} {kind} ({names}), which may run pods. --kinds says how to read a kind.")
            });
        }
        if let Some(first) = self.invalid.first() {
            warnings.push(format!(
                "Left out {} with a mistake or a placeholder, such as {first}",
                counted(self.invalid.len(), "object")
            ));
        }
        if !self.repeated.is_empty() {
            warnings.push(format!(
                "Left out {} that an earlier file also has: {}. --exclude picks among them.",
                counted(self.repeated.len(), "object"),
                some_of(&self.repeated)
            ));
        }
        (manifests, warnings)
    }
}
