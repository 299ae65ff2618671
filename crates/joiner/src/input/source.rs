//! One file of a user's, and where in it a mistake is.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail};
use joiner_api::admission::Problem;
use serde_json::value::RawValue;

use super::limits::{Gauge, MAX_FILE_BYTES, MAX_OBJECT_BYTES, MIB};
use super::lines::line_of;

pub struct Source {
    pub name: String,
    pub text: String,
    /// The text's documents, if it is YAML.
    json: Option<String>,
}

impl Source {
    pub fn new(name: String, text: String) -> Self {
        Self { name, text, json: None }
    }

    /// `-` is standard input.
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let is_piped = path == Path::new("-");
        let name = if is_piped { "standard input".into() } else { path.display().to_string() };
        let (mut bytes, most) = (Vec::new(), MAX_FILE_BYTES as u64);
        let size = if is_piped {
            std::io::stdin().take(most + 1).read_to_end(&mut bytes).map(|size| size as u64)
        } else {
            std::fs::File::open(path).and_then(|file| match file.metadata()?.len() {
                size if size > most => Ok(size),
                _ => file.take(most + 1).read_to_end(&mut bytes).map(|size| size as u64),
            })
        };
        if size.with_context(|| format!("cannot read {name}"))? > most {
            bail!("{name}: it is over {} MiB; split it, or use `joiner snapshot`", MAX_FILE_BYTES / MIB);
        }
        // PowerShell's `>` writes UTF-16.
        let wide = |unit: fn([u8; 2]) -> u16| {
            char::decode_utf16(bytes[2..].as_chunks().0.iter().copied().map(unit)).collect::<Result<String, _>>().ok()
        };
        let text = match bytes[..] {
            [0xff, 0xfe, ..] => wide(u16::from_le_bytes),
            [0xfe, 0xff, ..] => wide(u16::from_be_bytes),
            _ => String::from_utf8(bytes).ok(),
        };
        let mut text = text.with_context(|| format!("{name}: this is not UTF-8 text; save it as UTF-8"))?;
        text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
        Ok(Self::new(name, text))
    }

    /// Checks the syntax and the limits, so that `documents` has them all.
    pub fn parsed(mut self) -> anyhow::Result<Self> {
        let (name, start) = (&self.name, self.text.trim_start());
        if start.starts_with('{') && start[1..].trim_start().starts_with('"') {
            Gauge::default().measure(self.text.as_bytes()).map_err(|excess| anyhow!("{name}: {excess}"))?;
            let flaw = raw_values(&self.text).find_map(Result::err);
            match flaw {
                None => return Ok(self),
                Some(error) if self.text.len() > MAX_OBJECT_BYTES => bail!("{name}: this is not valid JSON: {error}"),
                Some(_) => {}
            }
        }
        let json = super::yaml::to_json(&self.text).map_err(|problem| match self.template_line() {
            Some(line) => anyhow!("{name}:{line}: this is a Helm template; pipe in the output of `helm template`"),
            None => anyhow!("{name}: {problem}"),
        });
        if json.as_ref().is_ok_and(String::is_empty) {
            crate::output::note(&format!("{name} is empty"));
        }
        self.json = Some(json?);
        Ok(self)
    }

    fn template_line(&self) -> Option<usize> {
        let is_action = |line: &str| {
            let before = line.split_once("{{").map(|(before, _)| before.trim());
            before.is_some_and(|before| !before.starts_with('#') && !before.contains(['"', '\'']))
                && line.contains("}}")
        };
        self.text.lines().position(is_action).map(|index| index + 1)
    }

    pub fn documents(&self) -> impl Iterator<Item = &RawValue> {
        raw_values(self.json.as_ref().unwrap_or(&self.text)).map_while(Result::ok)
    }

    /// `prefix` is the path to the object within its document.
    pub fn complaint(&self, document: usize, prefix: &str, object: &str, problem: &Problem) -> String {
        let line = line_of(&self.text, document, &format!("{prefix}{}", problem.field))
            .map_or(String::new(), |line| format!(":{line}"));
        format!("{}{line}: {object}{problem}", self.name)
    }
}

fn raw_values(json: &str) -> impl Iterator<Item = serde_json::Result<&RawValue>> {
    serde_json::Deserializer::from_str(json).into_iter()
}

/// Files in a folder are taken by their extension, in order, with its subfolders.
pub fn files_under(path: &Path, found: &mut Vec<PathBuf>) -> anyhow::Result<()> {
    let entries = std::fs::read_dir(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let mut entries = entries.with_context(|| format!("cannot read {}", path.display()))?;
    entries.sort_by_key(std::fs::DirEntry::path);
    let is_manifest =
        |extension: &std::ffi::OsStr| ["yaml", "yml", "json"].iter().any(|known| extension.eq_ignore_ascii_case(known));
    for entry in entries.iter().filter(|entry| !entry.file_name().to_string_lossy().starts_with('.')) {
        if entry.file_type()?.is_dir() {
            files_under(&entry.path(), found)?;
        } else if entry.path().extension().is_some_and(is_manifest) && !is_companion(&entry.path()) {
            found.push(entry.path());
        }
    }
    Ok(())
}

/// Files that lie among manifests and are none.
fn is_companion(path: &Path) -> bool {
    path.file_stem().is_some_and(|stem| ["kustomization", "Chart", "values"].iter().any(|name| stem == *name))
}
