//! Compares the manifests of a pull request's base and head, and lays both over the cluster.

use std::collections::{BTreeMap, BTreeSet};

use joiner_api::Time;
use joiner_manifests::{Reader, ReaderOptions, identity_of};
use joiner_model::Key;
use serde::Serialize;
use serde_json::{Value, json};

use super::unread::differences;
use crate::input::{Document, Documents, InputFlags, Inputs, Loader, Source, misplaced_workloads};
use crate::output::{counted, some_of};
use crate::plan::breakage::Breakage;
use crate::snapshot::fields;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Added,
    Changed,
    Deleted,
}

#[derive(Serialize)]
pub struct Change {
    pub action: Action,
    pub kind: String,
    pub name: String,
}

pub struct Comparison {
    /// The changes to objects that bear on nodes.
    pub changes: Vec<Change>,
    /// The changed objects that were left out because an earlier file has them too.
    pub changed_repeats: Vec<String>,
    /// The changed objects that may run pods, and are of kinds that are not read.
    pub changed_unpriced: Vec<String>,
    pub deleted_namespaces: Vec<Breakage>,
    pub before: Inputs,
    /// Its warnings are those of the whole comparison.
    pub after: Inputs,
}

type Indexed<'a> = BTreeMap<(String, Key), (&'a Document<'a>, Value)>;

/// The part of an object that can bear on nodes, so that a new image tag is no change.
fn essence(kind: &str, object: Value) -> Value {
    let annotations = object["metadata"]["annotations"].clone();
    match kind {
        "NodePool" | "EC2NodeClass" | "CronJob" => json!([object["spec"], annotations]),
        _ if fields::of(kind).is_object() => {
            let rest = json!([object["spec"]["workloadRef"], object["spec"]["suspend"]]);
            let mut known = fields::trimmed(kind, object);
            // The key says what the namespace comes to, whether or not it is written.
            if let Some(metadata) = known["metadata"].as_object_mut() {
                metadata.remove("namespace");
            }
            json!([known, rest])
        }
        _ => object["spec"].clone(),
    }
}

fn index<'a>(documents: &[&'a Document<'a>], reader: &Reader) -> anyhow::Result<Indexed<'a>> {
    let mut indexed = Indexed::new();
    for document in documents {
        let object = document.value_for(reader)?;
        let identity = (document.kind.clone(), reader.key_of(&object));
        let essence = if object.is_object() { essence(&document.kind, object) } else { Value::Null };
        indexed.insert(identity, (document, essence));
    }
    Ok(indexed)
}

/// The documents of `all` that are not among `kept`, each with its essence.
fn repeats(all: &[Document], kept: &[&Document], reader: &Reader) -> anyhow::Result<Vec<(String, String)>> {
    let kept: BTreeSet<*const Document> = kept.iter().map(|document| std::ptr::from_ref(*document)).collect();
    let mut found = Vec::new();
    for document in all.iter().filter(|each| each.kind != "Namespace" && !kept.contains(&std::ptr::from_ref(*each))) {
        let object = document.value_for(reader)?;
        let name = format!("{} {} in {}", document.kind, reader.key_of(&object), document.source.name);
        found.push((name, essence(&document.kind, object).to_string()));
    }
    Ok(found)
}

fn unpriced(documents: &[Document], reader: &Reader) -> anyhow::Result<Vec<(String, String)>> {
    let mut found = Vec::new();
    for document in documents.iter().filter(|document| !Reader::reads(&document.kind)) {
        let object = document.value()?;
        if reader.is_unpriced(object["apiVersion"].as_str().unwrap_or_default(), &document.kind) {
            let name = format!("{} {}", document.kind, reader.key_of(&object));
            found.push((name.clone(), format!("{name}{}", object["spec"])));
        }
    }
    Ok(found)
}

/// What deleting a namespace takes with it, if it still has pods.
fn casualties(reader: &Reader, namespace: &str) -> Option<Breakage> {
    let pods = reader.manifests().pods;
    let own = pods.iter().filter(|pod| pod.key.namespace() == namespace);
    let workloads: BTreeSet<String> = own.map(|pod| identity_of(pod).1.to_string()).collect();
    let objects: Vec<String> = workloads.into_iter().collect();
    let message = format!(
        "Namespace {namespace} is deleted, and with it {} that the change does not delete ({}).",
        counted(objects.len(), "workload"),
        some_of(&objects)
    );
    (!objects.is_empty()).then_some(Breakage { code: "NamespaceDeleted", message, objects })
}

fn inputs(loader: Loader, taken_at: Option<Time>, now: Time) -> Inputs {
    let (manifests, warnings) = loader.finish();
    Inputs { manifests, before: None, is_whole: taken_at.is_some(), now, namespace: "default".into(), warnings }
}

/// Only what differs between `base` and `head` changes the cluster. Their other objects fill in what it lacks.
pub fn compare(
    flags: &InputFlags,
    options: &ReaderOptions,
    [cluster, base, head]: [&[Source]; 3],
) -> anyhow::Result<Comparison> {
    let Documents { all: stored, taken_at } = Documents::of(cluster)?;
    let (whole_base, whole_head) = (Documents::of(base)?.all, Documents::of(head)?.all);
    let stored: Vec<&Document> = stored.iter().collect();
    let now = taken_at.unwrap_or_else(Time::now);
    let mut old = flags.loader(options.clone())?;
    let mut new = flags.loader(options.clone())?;
    let base = old.without_repeats(&whole_base.iter().collect::<Vec<_>>())?;
    let head = new.without_repeats(&whole_head.iter().collect::<Vec<_>>())?;
    let (in_base, in_head) = (index(&base, &old.reader)?, index(&head, &new.reader)?);
    let changed_repeats =
        differences(repeats(&whole_base, &base, &old.reader)?, repeats(&whole_head, &head, &new.reader)?);
    let changed_unpriced = differences(unpriced(&whole_base, &old.reader)?, unpriced(&whole_head, &new.reader)?);

    let mut changes = Vec::new();
    let mut note = |action, (kind, key): &(String, Key)| {
        changes.push(Change { action, kind: kind.clone(), name: key.to_string() })
    };
    let is_unchanged = |identity: &(String, Key)| {
        in_base.get(identity).zip(in_head.get(identity)).is_some_and(|(old, new)| old.1 == new.1)
    };
    for identity in in_head
        .iter()
        .filter(|(identity, (_, essence))| !essence.is_null() && !is_unchanged(identity))
        .map(|(identity, _)| identity)
    {
        note(if in_base.contains_key(identity) { Action::Changed } else { Action::Added }, identity);
    }
    let mut deleted = Vec::new();
    for (identity, (document, essence)) in &in_base {
        if !essence.is_null() && !in_head.contains_key(identity) {
            note(Action::Deleted, identity);
            deleted.push(*document);
        }
    }

    old.add_stored(&stored)?;
    // A pull request may be the one that mends a mistake in its base, and is not to blame for one that it leaves there.
    old.add_written(&base, |_| true, Reader::add_applied)?;
    let old_texts: BTreeSet<&str> = base.iter().map(|document| document.json.get()).collect();
    new.add_stored(&stored)?;
    deleted.sort_by_key(|document| document.kind == "Namespace");
    let mut deleted_namespaces = Vec::new();
    for document in deleted {
        let object = document.value()?;
        if document.kind == "Namespace" {
            deleted_namespaces.extend(casualties(&new.reader, new.reader.key_of(&object).name()));
        }
        // An object with a mistake was never applied.
        let _ = new.reader.delete(object);
    }
    new.add_written(
        &head,
        |document| old_texts.contains(document.json.get()),
        |reader, object| {
            let identity = (object["kind"].as_str().unwrap_or_default().to_owned(), reader.key_of(&object));
            if is_unchanged(&identity) { reader.add_applied(object) } else { reader.add(object, false) }
        },
    )?;
    if stored.is_empty() && flags.assumes_eks(&head) {
        old.assume_eks_daemon_sets()?;
        new.assume_eks_daemon_sets()?;
    }
    let before = inputs(old, taken_at, now);
    let mut after = inputs(new, taken_at, now);
    after.warnings.extend(misplaced_workloads(&after.manifests));
    after.before = Some(before.manifests.clone());
    Ok(Comparison { changes, changed_repeats, changed_unpriced, deleted_namespaces, before, after })
}
