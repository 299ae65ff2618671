//! One input file: its text, its documents as JSON, and the place of a mistake in it. `documents` finds the objects.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, bail};
use encoding_rs_io::DecodeReaderBytesBuilder;
use joiner_api::admission::Problem;
use serde_json::value::RawValue;

use super::limits::{MAX_FILE_BYTES, MAX_OBJECT_BYTES, MAX_OBJECTS, MIB, too_many_objects};
use super::lines::line_of;
use super::{invisible, yaml};

/// How a file came to be read, which decides how much may be wrong with it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// The user has named it.
    Named,
    /// It is in a folder, which may hold other YAML too, and several forms of one object.
    Found,
    /// It is in the folder of a kustomization, and may be a part of an object.
    MaybePatch,
    /// It lies beside a kustomization that was rendered without it.
    Unlisted,
}

pub struct Source {
    pub origin: Origin,
    /// Whether its folder holds more than manifests, as a repository does. Such a folder has examples that nobody applies.
    pub is_in_checkout: bool,
    pub name: String,
    pub text: String,
    /// The documents of a YAML file, as JSON. Those of a JSON file are read from `text` itself.
    converted: Option<Vec<Box<RawValue>>>,
}

impl Source {
    pub fn new(name: String, text: String) -> Self {
        Self { origin: Origin::Named, is_in_checkout: false, name, text, converted: None }
    }

    pub fn with_origin(self, origin: Origin) -> Self {
        Self { origin, ..self }
    }

    /// Reads a file, or standard input if the path is `-`.
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let is_piped = path == Path::new("-");
        let name = if is_piped { "standard input".into() } else { path.display().to_string() };
        let decoded = if is_piped { decode(io::stdin(), 0) } else { decode_file(path) };
        let bytes = match decoded {
            Err(error) if error.kind() == io::ErrorKind::FileTooLarge => {
                bail!("{name}: it is over {} MiB; split it, or use `joiner snapshot`", MAX_FILE_BYTES / MIB)
            }
            other => other.with_context(|| format!("cannot read {name}"))?,
        };
        match String::from_utf8(bytes) {
            Ok(text) => Ok(Self::new(name, text)),
            Err(error) => {
                let line = line_after(&error.as_bytes()[..error.utf8_error().valid_up_to()]);
                bail!("{name}:{line}: this is not UTF-8 text; save it as UTF-8")
            }
        }
    }

    /// Checks the syntax, so that `documents` leaves nothing out.
    pub fn parsed(mut self) -> anyhow::Result<Self> {
        let name = &self.name;
        let after_brace = self.text.trim_start().strip_prefix('{');
        if after_brace.is_some_and(|rest| rest.trim_start().starts_with('"')) {
            let mut values = raw_values(&self.text);
            let error = values.by_ref().take(MAX_OBJECTS).find_map(Result::err);
            match error {
                Some(error) if self.text.len() > MAX_OBJECT_BYTES => {
                    bail!("{name}: this is not valid JSON: {error}; correct it there, or export it again")
                }
                // YAML in flow style can begin just as JSON does.
                Some(_) => {}
                None if values.next().is_some() => bail!("{name}: {}", too_many_objects()),
                None => {
                    drop(values);
                    return Ok(self);
                }
            }
        }
        let documents = match yaml::to_json(&self.text) {
            Ok(documents) => documents,
            Err(error) => bail!("{}: {}{}", self.place(error.line), error.message, self.invisible_cause(error.line)),
        };
        self.converted = Some(documents);
        Ok(self)
    }

    pub fn documents(&self) -> Box<dyn Iterator<Item = &RawValue> + '_> {
        match &self.converted {
            Some(documents) => Box::new(documents.iter().map(|document| &**document)),
            None => Box::new(raw_values(&self.text).map_while(Result::ok)),
        }
    }

    /// Names the file, the line, the object and the problem. `prefix` is the path to the object within its document.
    pub fn locate(&self, document: usize, prefix: &str, object: &str, problem: &Problem) -> String {
        let line = line_of(&self.text, document, &format!("{prefix}{}", problem.field));
        format!("{}: {object}{problem}{}", self.place(line), self.invisible_cause(line))
    }

    fn invisible_cause(&self, line: Option<u64>) -> String {
        invisible::hint(&self.text, line).unwrap_or_default()
    }

    /// Names the file and the line on which `json`, the object at `path` in one of the documents, begins.
    pub fn place_of(&self, json: &RawValue, document: usize, path: &str) -> String {
        if self.converted.is_some() {
            return self.place(line_of(&self.text, document, path));
        }
        // The objects of a JSON file are slices of its text.
        let offset = json.get().as_ptr().addr().checked_sub(self.text.as_ptr().addr());
        self.place(offset.and_then(|offset| self.text.as_bytes().get(..offset)).map(line_after))
    }

    fn place(&self, line: Option<u64>) -> String {
        match line {
            Some(line) => format!("{}:{line}", self.name),
            None => self.name.clone(),
        }
    }
}

/// Refuses an oversized file without reading it.
fn decode_file(path: &Path) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    let size = file.metadata()?.len();
    if size > MAX_FILE_BYTES as u64 {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    decode(file, size as usize)
}

/// Drops a byte order mark, and turns UTF-16, which PowerShell's `>` writes, into UTF-8.
fn decode(input: impl Read, expected_bytes: usize) -> io::Result<Vec<u8>> {
    let mut limited = input.take(MAX_FILE_BYTES as u64 + 1);
    let mut bytes = Vec::with_capacity(expected_bytes);
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(&mut limited).read_to_end(&mut bytes)?;
    if limited.limit() == 0 {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    bytes.shrink_to_fit();
    Ok(bytes)
}

/// The number of the line that holds the byte after `text`.
fn line_after(text: &[u8]) -> u64 {
    1 + text.iter().filter(|byte| **byte == b'\n').count() as u64
}

fn raw_values(json: &str) -> impl Iterator<Item = serde_json::Result<&RawValue>> {
    serde_json::Deserializer::from_str(json).into_iter()
}
