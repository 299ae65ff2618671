//! The objects in a file, found without building them.

use anyhow::{Context, bail};
use joiner_api::Time;
use joiner_api::admission::Problem;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::Source;
use super::limits::{MAX_OBJECT_BYTES, oversized_object};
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
}

impl<'a> Header<'a> {
    /// If it is malformed, only its kind; reading the object will say what is wrong.
    fn of(json: &'a RawValue) -> Self {
        #[derive(Deserialize)]
        struct Least {
            kind: Option<String>,
        }
        let least = || serde_json::from_str::<Least>(json.get()).ok().and_then(|least| least.kind);
        let header = Some(json.get()).filter(|text| text.starts_with('{'));
        header.map_or_else(Self::default, |text| {
            serde_json::from_str(text).unwrap_or_else(|_| Self { kind: least(), ..Self::default() })
        })
    }
}

pub struct Document<'a> {
    source: &'a Source,
    /// Its document in the file, and its place in that document's list.
    place: (usize, Option<usize>),
    json: &'a RawValue,
    pub kind: String,
    api_version: Option<String>,
    /// Only an object that a cluster has stored has one.
    pub has_uid: bool,
    /// The time of the snapshot that it is in.
    pub taken_at: Option<Time>,
}

impl Document<'_> {
    /// Of a kind that is not read, only the kind and version.
    pub fn value(&self) -> anyhow::Result<Value> {
        if !joiner_model::Reader::reads(&self.kind) {
            return Ok(json!({"kind": self.kind, "apiVersion": self.api_version}));
        }
        anyhow::ensure!(self.json.get().len() <= MAX_OBJECT_BYTES, "{}: {}", self.source.name, oversized_object());
        let mut value: Value = serde_json::from_str(self.json.get()).with_context(|| self.source.name.clone())?;
        // The items of a PodList, unlike those of a List, do not repeat their kind.
        value.as_object_mut().into_iter().for_each(|fields| _ = fields.insert("kind".into(), json!(self.kind)));
        Ok(value)
    }

    pub fn complaint(&self, problem: &Problem) -> String {
        let object = self.value().unwrap_or_default();
        let title = object["metadata"]["name"].as_str().map_or(String::new(), |name| format!("{} {name}: ", self.kind));
        let prefix = self.place.1.map_or(String::new(), |item| format!("items[{item}]."));
        self.source.complaint(self.place.0, &prefix, &title, problem)
    }
}

/// Lists and snapshots are unpacked. Also returns the time of the snapshot, if there is one.
pub fn documents(sources: &[Source]) -> anyhow::Result<(Vec<Document<'_>>, Option<Time>)> {
    let (mut found, mut snapshot_time) = (Vec::new(), None);
    for (source, index, json) in
        sources.iter().flat_map(|source| source.documents().enumerate().map(move |(index, json)| (source, index, json)))
    {
        let mut add = |json, header: Header, item, usual_kind: &str, taken_at| {
            let kind = header.kind.unwrap_or_else(|| usual_kind.into());
            let has_uid = header.metadata.is_some_and(|meta| meta.uid.is_some());
            found.push(Document {
                source,
                place: (index, item),
                json,
                kind,
                api_version: header.api_version,
                has_uid,
                taken_at,
            });
        };
        let (header, name) = (Header::of(json), &source.name);
        let (kind, version) =
            (header.kind.clone().unwrap_or_default(), header.api_version.as_deref().unwrap_or_default());
        let is_snapshot = kind == snapshot::KIND && version.starts_with("joiner.dev/");
        let mut taken_at = None;
        if is_snapshot {
            if version != snapshot::FORMAT {
                bail!(
                    "{name}: this snapshot has the format {version}, and this release reads {}; upgrade joiner",
                    snapshot::FORMAT
                );
            }
            taken_at = header.taken_at.as_deref().and_then(Time::parse);
            anyhow::ensure!(taken_at.is_some(), "{name}: takenAt is missing or no time; take the snapshot again");
            anyhow::ensure!(snapshot_time.is_none(), "{name}: only one snapshot or cluster can be read at a time");
            snapshot_time = taken_at;
        }
        if !is_snapshot && (!kind.ends_with("List") || header.items.is_none() && kind != "List") {
            if json.get() != "null" {
                add(json, header, None, "", None);
            }
            continue;
        }
        let items: Option<Vec<&RawValue>> =
            header.items.map_or(Some(Vec::new()), |items| serde_json::from_str(items.get()).ok());
        let items =
            items.with_context(|| source.complaint(index, "", "", &Problem::new("items", "expected a list")))?;
        for (position, item) in items.into_iter().enumerate() {
            add(item, Header::of(item), Some(position), kind.strip_suffix("List").unwrap_or_default(), taken_at);
        }
    }
    Ok((found, snapshot_time))
}
