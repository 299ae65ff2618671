//! Reads the source to enforce the engine's layers, and that no cloud is named outside its provider.

use std::fs;
use std::path::{Path, PathBuf};

use regex_lite::Regex;

/// A module may use those of its own row and of the rows above.
const LAYERS: [&[&str]; 7] = [
    &["time", "settings", "report", "protocol", "cloud", "names", "blocker", "objects", "options"],
    &["state"],
    &["view"],
    &["outbox"],
    &["actions"],
    &["controllers"],
    &["engine", "preview", "lib"],
];

const CLOUD_NEUTRAL_CRATES: [&str; 4] = ["joiner-engine", "joiner-model", "joiner-solver", "joiner-runtime"];

struct Source {
    /// The path below `src`, without its extension.
    path: String,
    /// The text before the file's unit tests.
    text: String,
}

impl Source {
    fn new(path: &str, text: &str) -> Self {
        Self { path: path.into(), text: text.split("#[cfg(test)]\nmod tests {").next().unwrap().into() }
    }

    fn matches(&self, pattern: &str) -> Vec<&str> {
        let pattern = Regex::new(pattern).unwrap();
        pattern.captures_iter(&self.text).map(|found| found.get(1).unwrap().as_str()).collect()
    }
}

fn crate_folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name)
}

fn sources(crate_name: &str) -> Vec<Source> {
    let root = crate_folder(crate_name).join("src");
    let mut found = Vec::new();
    let mut unread = vec![root.clone()];
    while let Some(path) = unread.pop() {
        if path.is_dir() {
            unread.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
        } else if !path.ends_with("tests.rs") {
            let name = path.strip_prefix(&root).unwrap().with_extension("");
            found.push(Source::new(name.to_str().unwrap(), &fs::read_to_string(&path).unwrap()));
        }
    }
    assert!(found.len() > 10, "{crate_name} has only {} files", found.len());
    found
}

fn layer_of(module: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.contains(&module))
}

/// All the ways in which a file of the engine breaks the layering.
fn breaches(source: &Source) -> Vec<String> {
    let path: Vec<&str> = source.path.split('/').collect();
    let Some(layer) = layer_of(path[0]) else { return vec!["is in no layer".into()] };
    let mut found = Vec::new();
    // A grouped import or a re-export would hide which module is meant, so either counts as a breach.
    for used in source.matches(r"\bcrate::(\w+|\{)") {
        if layer_of(used).is_none_or(|other| other > layer) {
            found.push(format!("uses crate::{used}"));
        }
    }
    // `super` must not lead to the crate's root, nor from one controller to the others.
    let depth = path.iter().filter(|part| **part != "mod").count();
    let kept = if path[0] == "controllers" { 2 } else { 1 };
    for climb in source.matches(r"\b((?:super::)+)") {
        if climb.matches("super").count() + kept > depth {
            found.push(format!("leaves its module through {climb}"));
        }
    }
    if path[0] == "controllers" {
        for other in source.matches(r"\bcrate::controllers::(\w+|\{)").into_iter().filter(|name| *name != path[1]) {
            found.push(format!("names the controller {other}"));
        }
    }
    if path[0] != "engine" && !source.matches(r"\b(impl Engine)\b").is_empty() {
        found.push("has an impl Engine".into());
    }
    if path[0] != "engine" && path[0] != "outbox" && !source.matches(r"(\.queue\(\))").is_empty() {
        found.push("takes tasks from the queue".into());
    }
    if path[0] == "view" && !source.matches(r"(&mut State|&mut Supply|&mut InFlight|&mut Cluster)").is_empty() {
        found.push("can change the state".into());
    }
    found
}

/// The names of AWS's own things in the file, and its uses of the constants that hold such names.
fn aws_names(source: &Source) -> Vec<&str> {
    let words = r"(?i)(?:\b|_)(aws|amazon\w*|ec2\w*|amis?|ebs|efa|eks|iam|sqs|ssm|fleet|security.?groups?|instance.?profiles?)(?:\b|_)";
    let constants = r"keys::(CLASS\w*|ZONE_ID|FAMILY|TENANCY|RESERVATION\w*|PLACEMENT_GROUP|PARTITION|PROFILE|ENCLAVE\w*|is_well_known)\b";
    [words, constants, r"(Ec2|Aws|api::nodeclass)"].into_iter().flat_map(|pattern| source.matches(pattern)).collect()
}

#[test]
fn each_layer_uses_only_those_before_it_and_no_controller_names_another() {
    let mut found = Vec::new();
    for source in sources("joiner-engine") {
        found.extend(breaches(&source).into_iter().map(|breach| format!("{} {breach}", source.path)));
    }
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
fn each_kind_of_breach_is_found() {
    let cases = [
        ("state/cluster/mod", "use crate::view::View;"),
        ("view/drift", "use crate::{outbox, state};"),
        ("view/drift", "use crate::Engine;"),
        ("view/drift", "use super::super::outbox::Outbox;"),
        ("view/drift", "fn ask(state: &mut State) {}"),
        ("controllers/repair", "use crate::controllers::launch;"),
        ("controllers/repair", "use super::launch;"),
        ("controllers/steering/mod", "use super::launch;"),
        ("preview", "impl Engine {}"),
        ("controllers/repair", "out.queue().pop();"),
        ("newcomer", ""),
    ];
    for (path, text) in cases {
        assert_eq!(breaches(&Source::new(path, text)).len(), 1, "{path}: {text}");
    }
    for text in ["Ec2NodeClass", "keys::ZONE_ID", "// EC2 is slow.", "aws_region", "status.amis"] {
        assert!(!aws_names(&Source::new("any", text)).is_empty(), "{text}");
    }
}

#[test]
fn only_the_provider_names_aws() {
    let mut found = Vec::new();
    for name in CLOUD_NEUTRAL_CRATES {
        let manifest = fs::read_to_string(crate_folder(name).join("Cargo.toml")).unwrap();
        assert!(!manifest.contains("joiner-ec2") && !manifest.contains("aws"), "{name} depends on the provider");
        for source in sources(name) {
            found.extend(aws_names(&source).into_iter().map(|word| format!("{name}/{}: {word}", source.path)));
        }
    }
    assert!(found.is_empty(), "{found:#?}");
}
