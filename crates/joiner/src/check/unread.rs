//! Finds the differences between a base and a head in what could not be read, so that they never pass for no change.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Context;

use crate::input::visible_entries;

/// Names the things of the head that the base lacks; or, if there are none, those of the base that the head lacks. Each is a
/// name with its content, and only the content is compared.
pub fn differences<T: Ord>(base: Vec<(String, T)>, head: Vec<(String, T)>) -> Vec<String> {
    let mut unmatched: BTreeMap<T, Vec<String>> = BTreeMap::new();
    for (name, content) in base {
        unmatched.entry(content).or_default().push(name);
    }
    let mut names = Vec::new();
    for (name, content) in head {
        if unmatched.get_mut(&content).and_then(Vec::pop).is_none() {
            names.push(name);
        }
    }
    if names.is_empty() { unmatched.into_values().flatten().collect() } else { names }
}

/// Every file at or below these paths, with its bytes. A link to a folder is not followed.
pub fn files(paths: &[PathBuf]) -> anyhow::Result<Vec<(String, Vec<u8>)>> {
    let mut found = Vec::new();
    for path in paths {
        if path.is_file() {
            let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
            found.push((path.display().to_string(), bytes));
        } else if path.is_dir() && !path.is_symlink() {
            found.extend(files(&visible_entries(path)?)?);
        }
    }
    Ok(found)
}
