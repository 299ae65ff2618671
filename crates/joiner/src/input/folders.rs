//! Finds the manifests in a folder as it sits in Git. Charts and kustomizations are rendered by the user's own `helm` and
//! `kustomize`, and whatever cannot be rendered is named.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Context;
use glob::Pattern;
use serde_json::Value;

use super::source::{Origin, Source};
use super::{Found, InputFlags};

const KUSTOMIZATIONS: [&str; 3] = ["kustomization.yaml", "kustomization.yml", "Kustomization"];

#[derive(Default)]
struct Contents {
    files: Vec<PathBuf>,
    charts: Vec<PathBuf>,
    /// Each kustomization by its folder.
    kustomizations: BTreeMap<PathBuf, Kustomization>,
}

#[derive(Default)]
struct Kustomization {
    /// The files and folders that it names, by their real paths.
    uses: BTreeSet<PathBuf>,
    /// A component is of no use on its own.
    is_component: bool,
}

fn real(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.into())
}

impl Kustomization {
    /// A file that cannot be read uses nothing, and `kustomize` then says what is wrong with it.
    fn read(file: &Path) -> Self {
        let source = Source::read(file).and_then(Source::parsed).ok();
        let document = source.and_then(|source| serde_json::from_str(source.documents().next()?.get()).ok());
        let document: Value = document.unwrap_or_default();
        let mut found = Self { is_component: document["kind"] == "Component", ..Self::default() };
        found.note_paths(&document, file.parent().unwrap_or(file));
        found
    }

    fn note_paths(&mut self, value: &Value, folder: &Path) {
        match value {
            Value::Array(items) => items.iter().for_each(|item| self.note_paths(item, folder)),
            Value::Object(fields) => fields.values().for_each(|field| self.note_paths(field, folder)),
            // A generator writes `key=path`.
            Value::String(text) => {
                let path = folder.join(text.rsplit('=').next().unwrap_or_default()).canonicalize().ok();
                self.uses.extend(path.filter(|path| *path != real(folder)));
            }
            _ => {}
        }
    }
}

fn is_manifest(path: &Path) -> bool {
    let has_extension = |known: &&str| path.extension().is_some_and(|own| own.eq_ignore_ascii_case(known));
    ["yaml", "yml", "json"].iter().any(has_extension) && path.file_stem() != Some(OsStr::new("values"))
}

/// What a folder holds, in order, but for what is hidden.
pub fn visible_entries(folder: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let entries = std::fs::read_dir(folder).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let entries = entries.with_context(|| format!("cannot read {}", folder.display()))?;
    let visible = entries.iter().filter(|entry| !entry.file_name().to_string_lossy().starts_with('.'));
    let mut paths: Vec<PathBuf> = visible.map(std::fs::DirEntry::path).collect();
    paths.sort();
    Ok(paths)
}

impl Contents {
    fn walk(&mut self, root: &Path, folder: &Path, excluded: &[Pattern]) -> anyhow::Result<()> {
        if folder.join("Chart.yaml").is_file() {
            self.charts.push(folder.into());
            return Ok(());
        }
        for path in visible_entries(folder)? {
            let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let spellings = [Path::new(&name), path.strip_prefix(root).unwrap_or(&path), &path];
            let is_excluded = excluded.iter().any(|pattern| spellings.iter().any(|each| pattern.matches_path(each)));
            if is_excluded || name == "node_modules" {
                continue;
            }
            if path.is_dir() && !path.is_symlink() {
                self.walk(root, &path, excluded)?;
            } else if KUSTOMIZATIONS.contains(&name.as_str()) {
                self.kustomizations.insert(folder.into(), Kustomization::read(&path));
            } else if is_manifest(&path) {
                self.files.push(path);
            }
        }
        Ok(())
    }

    /// The kustomizations that no other one builds on.
    fn roots(&self) -> Vec<&PathBuf> {
        let used: BTreeSet<&PathBuf> = self.kustomizations.values().flat_map(|each| &each.uses).collect();
        let roots =
            self.kustomizations.iter().filter(|(folder, each)| !each.is_component && !used.contains(&real(folder)));
        roots.map(|(folder, _)| folder).collect()
    }

    /// Adds all that a kustomization uses, directly or through others.
    fn cover(&self, folder: &Path, covered: &mut BTreeSet<PathBuf>) {
        let own = self.kustomizations.iter().find(|(other, _)| real(other) == real(folder));
        for path in own.into_iter().flat_map(|(_, each)| &each.uses) {
            if covered.insert(path.clone()) && path.is_dir() {
                self.cover(path, covered);
            }
        }
    }
}

/// Runs the first of these commands that is installed on the folder. An error says why there is no output.
fn render(commands: &[&[&str]], folder: &Path) -> Result<Source, String> {
    for words in commands {
        // The real path begins with a slash, so no folder's name can pass for a flag.
        let output = match Command::new(words[0]).args(&words[1..]).arg(real(folder)).stdin(Stdio::null()).output() {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            other => other.map_err(|error| format!("{} did not start: {error}", words[0]))?,
        };
        if !output.status.success() {
            let complaint = String::from_utf8_lossy(&output.stderr);
            let line = complaint.lines().find(|line| line.starts_with("Error")).or(complaint.lines().next());
            return Err(format!(
                "{} says {}",
                words[0],
                line.unwrap_or("nothing").chars().take(200).collect::<String>()
            ));
        }
        let name = format!("{} (rendered by {})", folder.display(), words[0]);
        let source = Source::new(name, String::from_utf8_lossy(&output.stdout).into_owned());
        return source.with_origin(Origin::Found).parsed().map_err(|error| error.to_string());
    }
    Err(format!("{} is not installed", commands[0][0]))
}

fn render_chart(folder: &Path) -> Result<Source, String> {
    let own_name = real(folder).file_name().and_then(OsStr::to_str).map(str::to_owned);
    let release = own_name.filter(|name| joiner_api::keys::is_object_name(name)).unwrap_or("release".into());
    render(&[&["helm", "template", &release]], folder)
}

/// Reads a folder's files, and then its charts and kustomizations.
pub fn read(root: &Path, flags: &InputFlags) -> anyhow::Result<Found> {
    let (mut warnings, mut skipped) = (Vec::new(), Vec::new());
    let mut contents = Contents::default();
    contents.walk(root, root, &flags.exclude)?;
    let mut rendered = Vec::new();
    let mut covered = BTreeSet::new();
    for folder in contents.roots() {
        match render(&[&["kustomize", "build"], &["kubectl", "kustomize"]], folder) {
            Ok(source) => {
                rendered.push(source);
                covered.insert(real(folder));
                contents.cover(folder, &mut covered);
            }
            Err(why) => {
                let name = folder.display();
                warnings.push(format!(
                    "The kustomization {name} was not rendered, so its files are read as they are: {why}"
                ));
                skipped.push(folder.clone());
            }
        }
    }
    for folder in &contents.charts {
        match render_chart(folder) {
            Ok(source) => rendered.push(source),
            Err(why) => {
                warnings.push(format!("The chart {} was skipped: {why}", folder.display()));
                skipped.push(folder.clone());
            }
        }
    }

    let mut sources = Vec::new();
    let mut unparsed = Vec::new();
    let mut is_checkout = !contents.charts.is_empty() || contents.kustomizations.len() > 1;
    for file in contents.files.iter().filter(|file| !covered.contains(&real(file))) {
        let origin = match contents.kustomizations.keys().rfind(|folder| file.starts_with(folder)) {
            Some(folder) if covered.contains(&real(folder)) => Origin::Unlisted,
            Some(_) => Origin::MaybePatch,
            None => Origin::Found,
        };
        let source = Source::read(file)?.with_origin(origin);
        let is_template = super::has_placeholder(&source.text);
        if !source.text.contains("kind") {
            is_checkout |= source.text.lines().any(|line| line.contains(':') && !line.trim_start().starts_with('#'));
            continue;
        }
        let parsed = source.parsed();
        skipped.extend(parsed.is_err().then(|| file.clone()));
        match parsed {
            Ok(source) => sources.push(source),
            Err(_) if is_template => {
                warnings.push(format!(
                    "The template {} was skipped, since only another tool can fill it in.",
                    file.display()
                ));
                is_checkout = true;
            }
            Err(error) => unparsed.push(error),
        }
    }
    for error in unparsed {
        if !is_checkout && !flags.skip_invalid {
            return Err(error);
        }
        warnings.push(format!("A file was skipped: {error}"));
    }
    sources.extend(rendered);
    for source in &mut sources {
        source.is_in_checkout = is_checkout;
    }
    Ok(Found { sources, warnings, skipped })
}
