//! Finds the objects in each [`Source`] without building them, and checks their number and size.
//!
//! An object stays JSON text until [`Document::value`] is called, so only one is a tree in memory at a time.

use std::fmt;

use anyhow::{Context, anyhow, bail, ensure};
use joiner_api::Time;
use joiner_api::admission::Problem;
use joiner_manifests::Reader;
use serde::de::{IgnoredAny, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::limits::{MAX_OBJECT_BYTES, MAX_OBJECTS, oversized_object, too_many_objects};
use super::source::{Origin, Source};
use crate::snapshot;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Header<'a> {
    api_version: Option<String>,
    kind: Option<String>,
    metadata: Option<Identity>,
    taken_at: Option<String>,
    #[serde(borrow)]
    items: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Identity {
    uid: Option<IgnoredAny>,
    name: Option<Value>,
}

impl<'a> Header<'a> {
    /// Of a malformed header only the kind is kept, because reading the whole object will say what is wrong.
    fn of(json: &'a RawValue) -> Self {
        #[derive(Deserialize)]
        struct KindOnly {
            kind: Option<String>,
        }
        let text = json.get();
        if !text.starts_with('{') {
            return Self::default();
        }
        serde_json::from_str(text).unwrap_or_else(|_| {
            let kind = serde_json::from_str::<KindOnly>(text).ok().and_then(|header| header.kind);
            Self { kind, ..Self::default() }
        })
    }

    fn kind(&self) -> &str {
        self.kind.as_deref().unwrap_or_default()
    }

    fn is_list(&self) -> bool {
        self.kind() == "List" || self.kind().ends_with("List") && self.items.is_some()
    }

    /// Returns `None` unless this is the header of a snapshot.
    fn snapshot_time(&self, file: &str) -> anyhow::Result<Option<Time>> {
        let version = self.api_version.as_deref().unwrap_or_default();
        if self.kind() != snapshot::KIND || !version.starts_with("joiner.dev/") {
            return Ok(None);
        }
        ensure!(
            version == snapshot::FORMAT,
            "{file}: this snapshot has the format {version}, and this release reads {}; upgrade joiner",
            snapshot::FORMAT
        );
        let taken_at = self.taken_at.as_deref().and_then(Time::parse);
        ensure!(taken_at.is_some(), "{file}: takenAt is missing or no time; take the snapshot again");
        Ok(taken_at)
    }
}

/// Collects the items of a list. It keeps only one more than a file may have, so that a longer list takes no memory.
struct Items;

impl<'de> Visitor<'de> for Items {
    type Value = Vec<&'de RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = list.next_element()? {
            if items.len() <= MAX_OBJECTS {
                items.push(item);
            }
        }
        Ok(items)
    }
}

/// Where an object is in its file.
#[derive(Clone, Copy)]
struct Position {
    document: usize,
    /// The object's index, if the document is a list.
    item: Option<usize>,
}

impl Position {
    fn path_prefix(self) -> String {
        self.item.map_or(String::new(), |item| format!("items[{item}]."))
    }
}

pub struct Document<'a> {
    pub source: &'a Source,
    position: Position,
    pub json: &'a RawValue,
    pub kind: String,
    api_version: Option<String>,
    name: Option<Value>,
    /// Only an object that a cluster has stored has a UID.
    pub has_uid: bool,
    /// The time of the snapshot that holds the object.
    pub taken_at: Option<Time>,
}

impl<'a> Document<'a> {
    fn new(source: &'a Source, position: Position, json: &'a RawValue, header: Header, default_kind: &str) -> Self {
        Self {
            source,
            position,
            json,
            kind: header.kind.unwrap_or_else(|| default_kind.into()),
            api_version: header.api_version,
            has_uid: header.metadata.as_ref().is_some_and(|meta| meta.uid.is_some()),
            name: header.metadata.and_then(|meta| meta.name),
            taken_at: None,
        }
    }

    /// Whether it is some other YAML or JSON that lies among the manifests of a folder.
    fn is_foreign(&self) -> bool {
        let is_object = if self.kind.is_empty() {
            self.api_version.is_some() && self.name.is_some()
        } else {
            self.api_version.is_some() || Reader::reads(&self.kind)
        };
        self.source.origin != Origin::Named && !is_object
    }

    fn check_size(&self) -> anyhow::Result<()> {
        let text = self.json.get();
        if text.len() <= MAX_OBJECT_BYTES {
            return Ok(());
        }
        // Indentation alone can take a large CRD past the limit. That does no harm in a kind that is never built.
        let unindented = || text.lines().map(|line| line.trim_start().len()).sum::<usize>();
        if Reader::reads(&self.kind) || unindented() > MAX_OBJECT_BYTES {
            bail!("{}: {}", self.place(), oversized_object());
        }
        Ok(())
    }

    pub fn place(&self) -> String {
        self.source.place_of(self.json, self.position.document, &self.position.path_prefix())
    }

    /// Builds the object. Of a kind that the reader does not read, it builds only the kind, the version and the name.
    pub fn value_for(&self, reader: &Reader) -> anyhow::Result<Value> {
        if Reader::reads(&self.kind) || reader.is_operated(self.api_version.as_deref().unwrap_or_default(), &self.kind)
        {
            return self.value();
        }
        Ok(json!({"kind": self.kind, "apiVersion": self.api_version, "metadata": {"name": self.name}}))
    }

    pub fn value(&self) -> anyhow::Result<Value> {
        let mut value: Value = serde_json::from_str(self.json.get()).map_err(|error| {
            anyhow!("{}: this {} cannot be read: {error} of it; correct it, or remove it", self.place(), self.kind)
        })?;
        // The items of a PodList, unlike those of a List, do not repeat their kind.
        if let Some(fields) = value.as_object_mut() {
            fields.insert("kind".into(), json!(self.kind));
        }
        Ok(value)
    }

    /// Names the file, the line, the object and the problem.
    pub fn locate(&self, problem: &Problem) -> String {
        let name = self.name.as_ref().and_then(Value::as_str).filter(|_| !self.kind.is_empty());
        let title = name.map_or(String::new(), |name| format!("{} {name}: ", self.kind));
        self.source.locate(self.position.document, &self.position.path_prefix(), &title, problem)
    }
}

#[derive(Default)]
pub struct Documents<'a> {
    pub all: Vec<Document<'a>>,
    /// When the snapshot was taken, if one of the sources is a snapshot.
    pub taken_at: Option<Time>,
}

impl<'a> Documents<'a> {
    /// Unpacks lists and snapshots into their items.
    pub fn of(sources: &'a [Source]) -> anyhow::Result<Self> {
        let mut found = Self::default();
        for source in sources {
            let max_len = found.all.len() + MAX_OBJECTS;
            for (index, json) in source.documents().enumerate() {
                found.unpack(source, index, json, max_len)?;
            }
        }
        found.all.retain(|document| !document.is_foreign());
        for document in &found.all {
            document.check_size()?;
        }
        Ok(found)
    }

    fn unpack(&mut self, source: &'a Source, index: usize, json: &'a RawValue, max_len: usize) -> anyhow::Result<()> {
        let name = &source.name;
        let header = Header::of(json);
        let taken_at = header.snapshot_time(name)?;
        if taken_at.is_some() {
            ensure!(self.taken_at.is_none(), "{name}: only one snapshot or cluster can be read at a time");
            self.taken_at = taken_at;
        } else if !header.is_list() {
            ensure!(self.all.len() < max_len, "{name}: {}", too_many_objects());
            if json.get() != "null" {
                self.all.push(Document::new(source, Position { document: index, item: None }, json, header, ""));
            }
            return Ok(());
        }

        let Some(items) = header.items else { return Ok(()) };
        let not_a_list = || source.locate(index, "", "", &Problem::new("items", "expected a list"));
        let items = items.deserialize_seq(Items).ok().with_context(not_a_list)?;
        ensure!(self.all.len() + items.len() <= max_len, "{name}: {}", too_many_objects());
        let item_kind = header.kind().strip_suffix("List").unwrap_or_default();
        for (item, json) in items.into_iter().enumerate() {
            let position = Position { document: index, item: Some(item) };
            self.all.push(Document { taken_at, ..Document::new(source, position, json, Header::of(json), item_kind) });
        }
        Ok(())
    }
}
