//! Reads users' files, and says where in them a mistake is.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, anyhow, bail};
use joiner_api::admission::Problem;
use joiner_model::Manifests;
use serde_json::Value;

use crate::lines::line_of;

pub struct Source {
    pub name: String,
    pub text: String,
}

pub fn yaml_options() -> serde_saphyr::Options {
    let mut options = serde_saphyr::Options::default();
    // An export of a large cluster is legitimate; runaway aliases are still bounded.
    (options.budget, options.with_snippet) = (None, false);
    options
}

impl Source {
    /// `-` is standard input.
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let is_piped = path == Path::new("-");
        let name = if is_piped { "standard input".into() } else { path.display().to_string() };
        let mut bytes = Vec::new();
        let result = if is_piped {
            std::io::stdin().read_to_end(&mut bytes)
        } else {
            std::fs::File::open(path).and_then(|mut file| file.read_to_end(&mut bytes))
        };
        result.with_context(|| format!("cannot read {name}"))?;
        // PowerShell's `>` writes UTF-16.
        let wide = |unit: fn([u8; 2]) -> u16| {
            String::from_utf16(&bytes[2..].as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
        };
        let text = match bytes[..] {
            [0xff, 0xfe, ..] => wide(u16::from_le_bytes),
            [0xfe, 0xff, ..] => wide(u16::from_be_bytes),
            _ => String::from_utf8(bytes).ok(),
        };
        let text = text.with_context(|| format!("{name}: this is not UTF-8 text; save it as UTF-8"))?;
        Ok(Self { name, text: text.trim_start_matches('\u{feff}').into() })
    }

    pub fn documents(&self) -> anyhow::Result<Vec<Value>> {
        if let Ok(document) = serde_json::from_str(&self.text) {
            return Ok(vec![document]);
        }
        serde_saphyr::from_multiple_with_options(&self.text, yaml_options()).map_err(|error| {
            let hint = if self.text.contains("{{") {
                "; if this is a Helm chart, pipe in the output of `helm template`"
            } else {
                ""
            };
            anyhow!("{}: this is not valid YAML: {error}{hint}", self.name)
        })
    }

    /// `prefix` is the path to the object within its document.
    pub fn complaint(&self, document: usize, prefix: &str, object: &str, problem: &Problem) -> String {
        let line = line_of(&self.text, document, &format!("{prefix}{}", problem.field))
            .map_or(String::new(), |line| format!(":{line}"));
        format!("{}{line}: {object}{problem}", self.name)
    }
}

/// Files in a folder are taken by their extension, in order, with its subfolders.
fn files_under(path: &Path, found: &mut Vec<PathBuf>) -> anyhow::Result<()> {
    let entries = std::fs::read_dir(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let mut entries = entries.with_context(|| format!("cannot read {}", path.display()))?;
    entries.sort_by_key(std::fs::DirEntry::path);
    for entry in entries.iter().filter(|entry| !entry.file_name().to_string_lossy().starts_with('.')) {
        if entry.file_type()?.is_dir() {
            files_under(&entry.path(), found)?;
        } else if entry
            .path()
            .extension()
            .is_some_and(|extension| ["yaml", "yml", "json"].iter().any(|known| extension.eq_ignore_ascii_case(known)))
        {
            found.push(entry.path());
        }
    }
    Ok(())
}

pub fn manifests(paths: &[PathBuf], replicas: Option<usize>) -> anyhow::Result<Manifests> {
    let mut files = Vec::new();
    for path in paths {
        if path.is_dir() { files_under(path, &mut files)? } else { files.push(path.clone()) }
    }
    let (mut objects, mut origins) = (Vec::new(), Vec::new());
    for file in &files {
        let source = Rc::new(Source::read(file)?);
        for (index, mut document) in
            source.documents()?.into_iter().enumerate().filter(|(_, document)| !document.is_null())
        {
            let kind = document["kind"].as_str().unwrap_or_default().to_owned();
            let Some(items) =
                document.get_mut("items").and_then(Value::as_array_mut).filter(|_| kind.ends_with("List"))
            else {
                objects.push(document);
                origins.push((source.clone(), index, String::new()));
                continue;
            };
            for (position, mut item) in std::mem::take(items).into_iter().enumerate() {
                // The items of a PodList, unlike those of a List, do not repeat their kind.
                item.as_object_mut()
                    .into_iter()
                    .for_each(|fields| _ = fields.entry("kind").or_insert(kind.trim_end_matches("List").into()));
                objects.push(item);
                origins.push((source.clone(), index, format!("items[{position}].")));
            }
        }
    }
    let manifests = Manifests::read(&objects, replicas).map_err(|problems| {
        const SHOWN: usize = 20;
        let describe = |(index, problem): &(usize, Problem)| {
            let ((source, document, prefix), object) = (&origins[*index], &objects[*index]);
            let title = object["kind"]
                .as_str()
                .zip(object["metadata"]["name"].as_str())
                .map_or(String::new(), |(kind, name)| format!("{kind} {name}: "));
            source.complaint(*document, prefix, &title, problem)
        };
        let more = (problems.len() > SHOWN).then(|| format!("and {} more", problems.len() - SHOWN));
        anyhow!("{}", problems.iter().take(SHOWN).map(describe).chain(more).collect::<Vec<_>>().join("\n"))
    })?;
    if manifests.pools.is_empty() {
        bail!("the manifests have no NodePool; add a file with one, such as examples/shop/nodepools.yaml");
    }
    Ok(manifests)
}
